"""Chains, strides, edges and sizes beyond the classic cases; and the programs that must not slide."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support.pipelines import BOX, F2, F, box, counts, line, pipeline, place, sum3
from support.random_pipelines import trial

import tir
from tir.ir.stmt import Block, For, Func, If
from tir.ir.visit import allocated_buffers, walk

ROOT = Path(__file__).parents[2]
SUM = sum3("P")
CLAMPED = "P[T.max(x - 1, 0)] + P[x] + P[T.min(x + 1, 19)]"
UP = "P[x // 2] + P[x // 2 + 1]"
DOWN = "P[2 * x] + P[2 * x + 1] + P[2 * x + 2]"
CHAINS = {  # How b reads a and o reads b, the extents of a, b and o, and the figures for a and b.
    "clamped": (CLAMPED, CLAMPED, (20, 20, 20), (20, 3), (20, 3)),
    "upsampled twice": (UP, UP, (7, 11, 20), (7, 2), (11, 2)),
    "upsampled last": (SUM, UP, (13, 11, 20), (13, 3), (11, 2)),
    "strided twice": (DOWN, DOWN, (43, 21, 10), (43, 5), (21, 3)),
    "reversed twice": ("P[11 - x] + P[13 - x]", "P[9 - x] + P[11 - x]", (14, 12, 10), (14, 3), (12, 3)),
    "every other element": ("P[2 * x]", SUM, (24, 12, 10), (12, 1), (12, 3)),
    "wide": ("P[x] + P[x + 100]", SUM, (112, 12, 10), (112, 101), (12, 3)),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("tiled", ["", "split", "unrolled"])
def test_a_chain_computes_each_element_once_and_keeps_only_live_ones(name, tiled):
    first, second, extents, *best = CHAINS[name]
    values = F, first.replace("P", "a"), second.replace("P", "b")
    sch = tir.Schedule(pipeline(*[(stage, (n,), value) for stage, n, value in zip("abo", extents, values)]))
    (x,) = sch.get_loops("o")
    if tiled:
        _, x = sch.split(x, [None, 4])
    if tiled == "unrolled":
        sch.unroll(x)
    found = counts(place(place(sch, "b", x), "a", x))
    assert [found["a"], found["b"]] == best


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (11, 5)])
@pytest.mark.parametrize("strips", [None, [None, 4], [3, None]])
def test_symbolic_sizes(size, strips):
    stages = ("a", ("m + 4", "n + 4"), F2), ("b", ("m + 2", "n + 2"), BOX.replace("f", "a"))
    sch = tir.Schedule(pipeline(*stages, ("o", ("m", "n"), BOX.replace("f", "b"))))
    strip, row = None, sch.get_loops("o")[0]
    (m, n), count = size, 1
    if strips:
        strip, row = sch.split(row, strips)
        sch.parallel(strip)
        count = -(-m // (strips[1] or -(-m // 3)))
    place(place(sch, "b", row, strip), "a", row, strip)
    found = counts(sch, [np.zeros(size, "int32")], compiled=size == (11, 5))
    assert found["a"][1] == 3 * (n + 4) and found["b"][1] == 3 * (n + 2)
    if strips != [3, None] or count == 3:  # An empty strip may still compute a halo.
        assert found["b"][0] == (m + 2 * count) * (n + 2)


def test_a_producer_slides_under_two_consumers_that_share_a_loop():
    stages = ("g", (10,), sum3("f")), ("h", (8,), "f[x + 1] * f[x + 3]"), ("o", (8,), "g[x + 2] + h[7 - x]")
    sch = tir.Schedule(pipeline(("f", (12,), F), *stages))
    (x,) = sch.get_loops("g")
    sch.compute_with("h", x)
    assert counts(place(sch, "f", x))["f"] == (12, 4)


def test_a_stage_with_consumers_at_two_depths():
    sch = tir.Schedule(
        tir.parse("""
@T.prim_func
def main(g: T.Buffer((4, 10), "int32"), h: T.Buffer((4,), "int32")):
    f = T.alloc_buffer((4, 12), "int32")
    for y in range(4):
        for x in range(10):
            for k in range(3):
                with T.block("f"):
                    u = T.axis.spatial(4, y)
                    v = T.axis.spatial(12, x + k)
                    T.block_attr({"tir.store_at": y})
                    f[u, v] = u + v * v
            g[y, x] = f[y, x] + f[y, x + 2]
        h[y] = f[y, 5]
""")
    )
    assert counts(sch)["f"] == (48, 12)


def test_a_symbolic_row_is_not_allocated_at_the_limit_on_sizes():
    sch = tir.Schedule(pipeline(("f", ("m + 2", "n + 8"), F2), ("g", ("m", "n"), "f[y, x] + f[y + 2, x + 6]")))
    place(sch, "f", sch.get_loops("g")[1])
    sch.split(sch.get_loops("f")[-1], [None, 4])
    assert counts(sch, [np.zeros((4, 5), "int32")])["f"] == (66, 39)


def test_a_consumer_that_trails_its_producer_is_only_folded():
    sch = line(12, sum3("f"))
    sch.reverse_compute_at("g", sch.get_loops("f")[0])
    sch.store_at("f", None)
    assert counts(sch)["f"][1] == 3


def test_a_checked_gather_slides():
    sch = tir.Schedule(pipeline(("f", (12,), "A[A[x]]"), ("g", (10,), sum3("f")), source=(12,)))
    place(sch, "f", sch.get_loops("g")[0])
    indices, out = np.arange(12, dtype="int32")[::-1].copy(), np.zeros(10, "int32")
    assert counts(sch, [indices, out], compiled=True)["f"] == (12, 3)
    indices[1] = 12  # In the warm-up.
    with pytest.raises(tir.Error, match="out of bounds"):
        tir.build(sch)(indices, out)


def written(producer="f[v] = A[v] * 3", after="", end="", loop="range(10)", more=""):
    return tir.Schedule(
        tir.parse(f"""
@T.prim_func
def main(A: T.Buffer((16,), "int32"), g: T.Buffer((16,), "int32"), n: T.int32):
    f = T.alloc_buffer((16,), "int32")
    e = T.alloc_buffer((16,), "int32")
    for x in {loop}:
        for k in range(3):
            with T.block("f"):
                v = T.axis.spatial(16, x + k)
                T.block_attr({{"tir.store_at": None}})
                {producer}
                {more}
        g[x] = {sum3("f")}
        {after}
    {end}
""")
    )


def figures(sch, n=0):
    found = counts(sch, [np.arange(16, dtype="int32") ** 2, np.zeros(16, "int32"), n], compiled=True)
    return found.get("f", (0, 0))


def reason(sch):
    return tir.explain(sch).stages["f"].notes["sliding"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"after": "A[x + 1] = g[x]"}, "reads A, whose elements may change"),
        ({"producer": "f[v] = A[v] + x"}, "uses the variable of loop x"),
        ({"after": "f[x + 1] = 0"}, "written outside a block"),
        ({"producer": "f[x + 2 - k] = A[v]"}, "not written one element per point"),
    ],
)
def test_a_stage_whose_elements_change_recomputes_and_says_why(change, why):
    sch = written(**change)
    assert figures(sch)[0] >= 30
    assert why in reason(sch)


def test_a_buffer_that_is_read_afterwards_slides_but_stays_whole():
    sch = written(end="g[15] = f[0]")
    assert figures(sch) == (12, 12)
    assert "read after the loop" in reason(sch)


def test_a_stage_with_two_outputs():
    sch = written(more="e[v] = A[v] + 1", after="g[x] = g[x] + e[x + 1]")
    assert figures(sch) == (12, 3)


@pytest.mark.parametrize(("n", "evaluations"), [(-3, 0), (2, 0), (3, 3), (30, 12)])
def test_a_loop_that_starts_late_and_may_be_empty(n, evaluations):
    assert figures(written(loop="range(2, T.max(T.min(n, 12), 0))"), n)[0] == evaluations


def test_an_output_slides_but_is_not_folded():
    text = line(12, sum3("f")).func.script()
    text = re.sub(r"\n *f = T.alloc_buffer.*", "", text).replace("main(", 'main(f: T.Buffer((12,), "int32"), ')
    sch = tir.Schedule(tir.parse(text))
    assert counts(place(sch, "f", sch.get_loops("g")[0]))["f"] == (12, 0)


def test_explain_says_what_slid_and_what_did_not():
    sch = box()
    place(sch, "f", sch.get_loops("g")[0])
    assert reason(sch) == "it slides up dimension 0 along loop g_y; dimension 0 is folded to 3"
    assert "loop g_y cannot be parallel: it is between" in tir.explain(sch).stages["g"].notes["threads"]
    sch = line(20, "f[2 * x] + f[2 * x + 1]")
    assert "share no element" in reason(place(sch, "f", sch.get_loops("g")[0]))


def innermost_loops(func):
    loops = [stmt for stmt in walk(func.root) if isinstance(stmt, For)]
    return [loop for loop in loops if not any(isinstance(stmt, For) for stmt in walk(*loop.body))]


def assert_clean_steady_state(sch, target=None):
    lowered = tir.lower(sch, target=target)
    steady = [loop for loop in innermost_loops(lowered) if "border" not in loop.annotations]
    assert steady
    for loop in steady:
        text = Func("loop", (), Block("root", (), loop.body)).script()
        assert "%" not in text and "T.Ramp" in text
        assert not any(isinstance(stmt, If) for stmt in walk(loop))
    return lowered


def test_a_window_along_a_row_stays_vectorized_with_no_remainder_or_test():
    sch = tir.Schedule(pipeline(("f", (1026,), "A[x] * 3"), ("g", (1024,), sum3("f")), source=(1026,)))
    outer, inner = sch.split(sch.get_loops("g")[0], [None, 16])
    sch.vectorize(inner)
    assert_clean_steady_state(place(sch, "f", outer))
    assert counts(sch, compiled=True)["f"] == (1026, 18)


@pytest.mark.parametrize("name", ["blur", "harris", "stencil_chain"])
def test_the_examples_are_right_and_keep_a_few_rows(name):
    schedule = runpy.run_path(str(ROOT / "examples" / "sliding_windows.py"))["SCHEDULES"][name]
    func = tir.load(ROOT / "benchmarks" / "workloads" / f"{name}.py")
    sch = schedule(func, tir.Target.host())
    for buffer in allocated_buffers(assert_clean_steady_state(sch).root):
        assert np.prod(buffer.shape) <= 6 * func.params[0].shape[1]
    source = np.random.default_rng(0).integers(0, 200, func.params[0].shape).astype(str(func.params[0].dtype))
    got, want = (np.zeros(func.params[1].shape, source.dtype) for _ in range(2))
    tir.build(sch, fma=False)(source, got)
    tir.build(func, fma=False)(source, want)
    np.testing.assert_array_equal(got, want)


def test_random_pipelines_keep_their_answers_lowered_and_compiled():
    notes = [note for seed in range(30) for note in trial(seed, compiled=seed % 3 == 0)]
    for kind in ("slides up", "slides down", "is folded to", "values move along", "tested for being new"):
        assert any(kind in note for note in notes), kind
