"""What a refusal says, and what it leaves."""

import pytest

import tir

SHIFT = """
@T.prim_func
def main(A: T.Buffer((9, 9), "int32")):
    for i, j in T.grid(8, 8):
        with T.block("A"):
            vi, vj = T.axis.remap("SS", [i, j])
            A[vi + 1, vj] = A[vi, vj + {}] + 1
"""


def shifted(columns):
    sch = tir.Schedule(tir.parse(SHIFT.format(columns)))
    return sch, *sch.get_loops("A")


def test_a_race_names_the_loop_both_iterations_and_a_legal_neighbour():
    sch, i, _ = shifted(0)
    before, steps = sch.func, len(sch.steps)
    with pytest.raises(tir.ScheduleError) as refusal:
        sch.parallel(i)
    found, message = refusal.value.counterexample, str(refusal.value)
    assert "loop i of block A" in message and "loop j" in message.lower().split(str(found).lower())[1]
    assert found.element == (found.first["i"] + 1, found.first["j"]) == (found.second["i"], found.second["j"])
    assert sch.func is before and len(sch.steps) == steps


def test_a_later_step_may_not_make_a_parallel_loop_race():
    sch, i, j = shifted(0)
    sch.parallel(j)
    sch.reorder(j, i)
    sch, i, j = shifted(1)
    sch.parallel(j)
    with pytest.raises(tir.ScheduleError):
        sch.reorder(j, i)


def test_stale_and_foreign_handles_are_refused():
    sch, i, j = shifted(0)
    sch.split(i, [2, 4])
    with pytest.raises(tir.ScheduleError, match="no longer exists"):
        sch.unroll(i)
    with pytest.raises(tir.ScheduleError, match="another schedule"):
        shifted(0)[0].unroll(j)


@pytest.mark.parametrize("factors", [[None, None], [0, None], [2, 3], ["4", None], 4, [None, 2.5]])
def test_bad_factors_are_schedule_errors(factors):
    sch, i, _ = shifted(0)
    with pytest.raises(tir.ScheduleError):
        sch.split(i, factors)


@pytest.mark.parametrize("value", [-1, "many", 1.5])
def test_an_odd_annotation_does_not_hang_the_postprocessors(value):
    sch, _, _ = shifted(0)
    sch.annotate(sch.get_block("root"), "meta_schedule.parallel", value)
    before = sch.func
    assert "meta_schedule" not in sch.func.script() if tir.postproc.apply(sch) else sch.func is before


def test_dynamic_loops_are_rejected_only_on_request():
    X = tir.te.placeholder(tir.te.size("n"))
    sch = tir.Schedule(tir.te.function(X, tir.te.compute(X.shape, lambda i: X[i])))
    assert not tir.postproc.DisallowDynamicLoop().apply(sch)
    assert tir.postproc.apply(sch)
