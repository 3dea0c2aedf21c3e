"""store_at and rolling_buffer as steps: what they refuse, and how their mark fares under later steps."""

import pytest
from support.pipelines import F2, box, counts, line, pipeline, place, sum3

import tir


def refuses(sch, step, message):
    before = sch.func, len(sch.steps)
    with pytest.raises(tir.ScheduleError, match=message) as refusal:
        step()
    assert sch.func is before[0] and len(sch.steps) == before[1]
    return refusal.value


def test_bad_levels_and_arguments_are_refused():
    sch = box()
    y, x = sch.get_loops("g")
    refuses(sch, lambda: sch.store_at("f", y), "is not around the block")
    sch.compute_at("f", y)
    own = sch.get_loops("f")[1]
    refuses(sch, lambda: sch.store_at("f", x), "cannot be inside the compute level")
    refuses(sch, lambda: sch.store_at("f", own), "used outside loop ax0")
    refuses(sch, lambda: sch.store_at("g", y), "g is a parameter")
    refuses(sch, lambda: sch.store_at("f", None, "stack"), 'memory is "auto" or "register"')
    refuses(sch, lambda: sch.store_at("f", None, ["auto"]), 'memory is "auto" or "register"')
    refuses(sch, lambda: sch.store_at("f", 0), "expected a loop")
    refuses(sch, lambda: sch.store_at("root", None), "not a stage")


def test_a_value_that_outlives_the_level_is_a_counterexample():
    sch = line(12, sum3("f"))
    (x,) = sch.get_loops("f")
    sch.reverse_compute_at("g", x)
    assert refuses(sch, lambda: sch.store_at("f", x), "not written before it").counterexample.buffer == "f"


def test_the_root_may_be_chosen_before_compute_at():
    sch = line(12, sum3("f"))
    sch.store_at("f", None)
    sch.compute_at("f", sch.get_loops("g")[0])
    assert counts(sch)["f"] == (12, 3)


def test_a_later_level_replaces_the_first():
    sch = box()
    y, x = sch.get_loops("g")
    place(sch, "f", x).store_at("f", y)
    sch.parallel(y)
    assert counts(sch)["f"] == (180, 9)


def test_the_level_follows_its_loop_through_a_split():
    sch = box()
    y, x = sch.get_loops("g")
    sch.parallel(place(sch, "f", x, y).split(y, [None, 4])[0])
    assert counts(sch)["f"] == (180, 9)


def test_later_steps_cannot_break_the_level():
    sch = box()
    y, x = sch.get_loops("g")
    outer, inner = sch.split(y, [None, 3])
    place(sch, "f", x, inner).parallel(outer)
    refuses(sch, lambda: sch.reorder(inner, outer), "parallel loop g_y_0 is between")
    refuses(sch, lambda: sch.fuse(inner, x), "loop g_y_1 is not around the block")
    refuses(sch, lambda: sch.vectorize(x), "vectorized loop g_x is between")


def test_the_mark_survives_text_and_traces():
    sch = box()
    y, x = sch.get_loops("g")
    place(sch, "f", x, y, "register")
    assert tir.parse(sch.func.script()) == sch.func
    for trace in (tir.Trace.from_json(sch.trace.to_json()), tir.Trace.parse(str(sch.trace))):
        again = tir.Schedule(sch.original)
        trace.apply(again)
        assert again.func == sch.func
    assert tir.parse(tir.lower(sch).script()) == tir.lower(sch)


def test_a_false_mark_in_the_text_is_a_program_error():
    sch = line(12, sum3("f"))
    text = place(sch, "f", sch.get_loops("g")[0]).func.script().replace("range(10)", "T.parallel(10)")
    with pytest.raises(tir.ProgramError, match="block f has a storage level, but parallel loop g_x is between"):
        tir.lower(tir.parse(text))


def test_rolling_buffer_rolls_along_the_outermost_loop_with_an_overlap():
    sch = box()
    refuses(sch, lambda: sch.rolling_buffer("f", 0), "Use compute_at first")
    y, x = sch.get_loops("g")
    sch.compute_at("f", x)
    refuses(sch, lambda: sch.rolling_buffer("f", 1), "no such buffer")
    sch.rolling_buffer("f", 0)
    assert counts(sch)["f"] == (80, 30)
    assert refuses(sch, lambda: sch.parallel(y), "is between").counterexample


def test_rolling_buffer_leaves_an_outer_loop_without_overlap_free_to_be_parallel():
    sch = tir.Schedule(pipeline(("f", (6, 10), F2), ("g", (6, 8), "f[y, x] + f[y, x + 2]")))
    y, x = sch.get_loops("g")
    sch.compute_at("f", x)
    sch.rolling_buffer("f", 0)
    sch.parallel(y)
    assert counts(sch)["f"] == (60, 3)
