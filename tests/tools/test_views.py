import pytest

import tir
from tir import te

TARGET = tir.Target("x86-64-v3", cores=2)


def blur(height=512, width=512):
    X = te.placeholder((height + 2, width))
    twice = te.compute(X.shape, lambda y, x: X[y, x] * 2)
    rows = te.compute(X.shape, lambda y, x: twice[y, x] + 1)
    Y = te.compute((height, width), lambda y, x: rows[y, x] + rows[y + 1, x] + rows[y + 2, x])
    return tir.Schedule(te.function(X, Y))


def test_explain_finds_threads_vectors_storage_and_recomputation():
    sch = blur()
    sch.compute_inline("twice")
    outer, _ = sch.split(sch.get_loops("Y")[0], [None, 4])
    sch.compute_at("rows", outer)
    sch.parallel(outer)
    report = tir.explain(sch, TARGET)
    rows, output = report.stages["rows"], report.stages["Y"]
    assert report.inlined == ["twice"]
    assert (rows.is_parallel, rows.lanes, rows.is_slid) == (True, 8, False)
    assert (rows.computed, output.computed) == pytest.approx((6 * 128 / 514, 1))
    assert rows.notes["storage"] == "float32[6, 512], 12 KiB, inside loop y_0"
    assert "  parallel y_0:128\n    allocate rows: float32[6, 512]" in report.nest


def test_explain_says_what_slides_and_what_does_not():
    sch = blur()
    y, _ = sch.get_loops("Y")
    for name in ("rows", "twice"):
        sch.compute_at(name, y)
    sch.store_at("rows", None)
    sch.store_at("twice", y)
    rows, twice = (tir.explain(sch, TARGET).stages[name] for name in ("rows", "twice"))
    assert rows.is_slid and rows.computed == pytest.approx(1, abs=0.02)
    assert "slides up dimension 0 along loop y" in rows.notes["sliding"]
    assert not twice.is_slid and twice.notes["sliding"].startswith("none")


def test_moves_within_a_window_are_not_work():
    sch = blur(64, 8)
    sch.compute_inline("twice")
    sch.compute_at("rows", sch.get_loops("Y")[0])
    sch.store_at("rows", None, memory="register")
    rows = tir.explain(sch, TARGET).stages["rows"]
    assert rows.computed == pytest.approx(1, abs=0.02)
    assert rows.notes["storage"] == "24 elements at a time in registers"


def test_a_ragged_split_is_not_recomputation():
    sch = blur(10, 10)
    sch.split(sch.get_loops("Y")[0], [None, 8])
    assert tir.explain(sch, TARGET).stages["Y"].computed == pytest.approx(1, abs=0.02)


def test_explain_says_why_not():
    scan = "def main(A: T.Buffer((64, 64))):\n  for i, j in T.grid(64, 63):\n    A[i, j + 1] = A[i, j] * 2"
    notes = tir.explain(tir.parse(scan), TARGET).stages["A"].notes
    assert "loop i can be parallel" in notes["threads"]
    assert "loop j cannot be vectorized: iteration i=0, j=" in notes["vectors"]


def test_the_profile_finds_the_stage_with_nearly_all_the_work():
    X, k = te.placeholder((8, 4096)), te.reduce_axis(4096)
    heavy = te.compute((8, 64), lambda i, j: te.sum(te.tanh(X[i, k] + j), k))
    light = te.compute(8, lambda i: heavy[i, 0] + heavy[i, 63])
    stages = tir.explain(te.function(X, light), profile=True).stages
    assert stages["heavy"].time_share > stages["light"].time_share


def test_a_loop_shows_as_its_text():
    sch = blur(4, 8)
    assert repr(sch.get(sch.get_loops("Y")[1])).startswith('for x in range(8):\n    with T.block("Y"):')


def test_html_keeps_users_text_as_text():
    text = 'def main(A: T.Buffer((9,))):\n for i in range(8):\n  with T.block("<script>"):\n   A[i + 1] = A[i]'
    sch = tir.Schedule(tir.parse(text))
    with pytest.raises(tir.ScheduleError) as caught:
        sch.parallel(sch.get_loops("<script>")[0])
    for shown in (sch.func, sch, sch.trace, tir.explain(sch), sch.func.nest(), sch.trace.diff(sch.func)):
        assert "<script" not in shown._repr_html_() and "&lt;" in shown._repr_html_()
    assert "<th>element</th><td>A[" in caught.value.counterexample._repr_html_()
