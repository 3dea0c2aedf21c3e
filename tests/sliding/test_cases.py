"""The classic cases of sliding windows, by evaluations and elements allocated. Halide's figures are no lower."""

import numpy as np
import pytest
from support.pipelines import F2, F, box, counts, line, pipeline, place, sum3

import tir

ONE_LOOP = {
    "S1": (12, sum3("f"), (12, 3)),
    "S4": (12, "f[9 - x] + f[10 - x] + f[11 - x]", (12, 3)),
    "S5": (21, "f[2 * x] + f[2 * x + 1] + f[2 * x + 2]", (21, 3)),
    "S6": (6, "f[x // 2] + f[x // 2 + 1]", (6, 2)),
    "S7": (10, "f[T.max(x - 1, 0)] + f[x] + f[T.min(x + 1, 9)]", (10, 3)),
    "S7 two-sided": (10, " + ".join(f"f[T.max(T.min(x + {d}, 9), 0)]" for d in (-1, 0, 1)), (10, 3)),
    "S13": (4, "f[0] + f[3] + x", (4, 4)),
    "S14": (20, "f[2 * x] + f[2 * x + 1]", (20, 2)),
    "S18": (5, "f[x % 4] + f[x % 4 + 1]", (5, 5)),
    "S19": (20, "f[9 - x] + f[10 + x]", (20, 20)),
    "S20": (13, " + ".join(f"f[x * x // 8 + {d}]" for d in range(3)), (13, 3)),
}


@pytest.mark.parametrize("case", ONE_LOOP)
def test_a_producer_under_one_loop(case):
    extent, value, best = ONE_LOOP[case]
    sch = line(extent, value)
    assert counts(place(sch, "f", sch.get_loops("g")[0]))["f"] == best


def test_without_a_storage_level_the_producer_recomputes():
    sch = line(12, sum3("f"))
    sch.compute_at("f", sch.get_loops("g")[0])
    stats = tir.interpret(sch, np.zeros(10, "int32"))
    assert stats.stores["f"] == 30


@pytest.mark.parametrize("level", [0, 1])
def test_s2_rows_slide_at_either_level(level):
    sch = box()
    assert counts(place(sch, "f", sch.get_loops("g")[level]))["f"] == (80, 30)


def test_s3_a_window_for_each_row():
    sch = box()
    y, x = sch.get_loops("g")
    assert counts(place(sch, "f", x, y))["f"] == (180, 9)


def test_s8_each_window_of_a_chain_stays_tight():
    stages = ("f", (16,), F), ("g", (14,), sum3("f")), ("h", (12,), sum3("g")), ("o", (10,), sum3("h"))
    sch = tir.Schedule(pipeline(*stages))
    for name in "hgf":
        place(sch, name, sch.get_loops("o")[0])
    assert counts(sch) == {"f": (16, 3), "g": (14, 3), "h": (12, 3), "o": (10, 0)}


def test_s9_two_consumers():
    stages = ("g", (10,), "f[x] + f[x + 1]"), ("h", (10,), "f[x + 1] * f[x + 3]"), ("o", (10,), "g[x] + h[x]")
    sch = tir.Schedule(pipeline(("f", (13,), F), *stages))
    (x,) = sch.get_loops("o")
    sch.compute_at("h", x)
    sch.compute_at("g", x)
    assert counts(place(sch, "f", x)) == {"f": (13, 4), "g": (10, 1), "h": (10, 1), "o": (10, 0)}


def test_s10_the_producer_of_a_slid_stage_shrinks_with_it():
    sch = tir.Schedule(pipeline(("f", (12,), F), ("g", (12,), "f[x] + 1"), ("o", (10,), sum3("g"))))
    (x,) = sch.get_loops("o")
    place(sch, "g", x).compute_at("f", x)
    assert counts(sch) == {"f": (12, 1), "g": (12, 3), "o": (10, 0)}


@pytest.mark.parametrize("decompose_at", [None, 1, 2])
def test_s11_an_init_is_narrowed_with_its_update(decompose_at):
    sch = tir.Schedule(pipeline(("f", (12,), "x * r", 4), ("g", (10,), sum3("f"))))
    place(sch, "f", sch.get_loops("g")[0])
    if decompose_at:
        sch.decompose_reduction("f", sch.get_loops("f")[decompose_at])
    assert counts(sch)["f"] == (60, 3)


def test_s12_a_stage_with_a_scatter_is_refused():
    scatter = 'for r in range(4):\n        with T.block("more"):\n            f[r] = f[r] + 1\n    for g_x'
    sch = tir.Schedule(tir.parse(line(12, sum3("f")).func.script().replace("for g_x", scatter)))
    with pytest.raises(tir.ScheduleError, match="also writes f"):
        sch.compute_at("f", sch.get_loops("g")[0])


def test_s15_a_diagonal_window_slides_by_the_difference_of_boxes():
    sch = tir.Schedule(pipeline(("f", (11, 11), F2), ("g", (10,), "f[x, x] + f[x + 1, x + 1]")))
    assert counts(place(sch, "f", sch.get_loops("g")[0]))["f"] == (31, 4)


@pytest.mark.parametrize("mark", ["parallel", "vectorize"])
@pytest.mark.parametrize("mark_first", [False, True])
def test_s16_a_concurrent_loop_between_the_levels_is_refused(mark, mark_first):
    sch = line(12, sum3("f"))
    (x,) = sch.get_loops("g")
    sch.compute_at("f", x)
    steps = [lambda: sch.store_at("f", None), lambda: getattr(sch, mark)(x)]
    steps[mark_first]()
    with pytest.raises(tir.ScheduleError, match="between where f is stored and computed") as refusal:
        steps[not mark_first]()
    assert refusal.value.counterexample.buffer == "f"


def test_s17_a_window_for_each_parallel_strip():
    sch = box()
    outer, inner = sch.split(sch.get_loops("g")[0], [None, 3])
    place(sch, "f", inner, outer).parallel(outer)
    assert counts(sch, compiled=True)["f"] == (100, 30)


def test_s21_registers():
    sch = line(12, sum3("f"))
    place(sch, "f", sch.get_loops("g")[0], memory="register")
    assert counts(sch, compiled=True)["f"] == (12, 3)
    text = tir.lower(sch).script()
    assert "f[0] = f[1]" in text and "f[1] = f[2]" in text and "f[0] + f[1] + f[2]" in text


@pytest.mark.parametrize("producer_too", [False, True])
def test_s22_a_vectorized_dimension_folds(producer_too):
    sch = line(18, sum3("f"), 16)
    outer, inner = sch.split(sch.get_loops("g")[0], [None, 4])
    sch.vectorize(inner)
    place(sch, "f", outer)
    if producer_too:
        sch.vectorize(sch.split(sch.get_loops("f")[-1], [None, 4])[1])
    assert counts(sch, compiled=True)["f"] == (18, 6)


def test_s23_two_loops_slide_one_dimension():
    sch = line(14, sum3("f"), 12)
    _, inner = sch.split(sch.get_loops("g")[0], [None, 4])
    assert counts(place(sch, "f", inner))["f"] == (14, 3)


def test_s24_a_chain_with_different_storage_levels():
    a = "3 * (x - 2) * (x - 2) + 5 * (y - 2) * (y - 2) + (x - 2) * (y - 2) + 100"
    o = "a[y + 1, x + 1] + a[y + 3, x + 3] + b[y, x] + 3 * b[y + 2, x + 2]"
    sch = tir.Schedule(pipeline(("a", (8, 8), a), ("b", (6, 6), "a[y, x] + 2 * a[y + 2, x + 2]"), ("o", (4, 4), o)))
    y, x = sch.get_loops("o")
    place(place(sch, "b", x), "a", x, y)
    assert counts(sch)["b"] == (36, 18)
    out = np.zeros((4, 4), "int32")
    tir.build(sch)(out)
    assert out[0].tolist() == [1670, 1782, 1978, 2258]


def test_s25_a_guarded_tail():
    sch = line(12, sum3("f"))
    outer, _ = sch.split(sch.get_loops("g")[0], [None, 4])
    assert counts(place(sch, "f", outer))["f"] == (12, 6)
