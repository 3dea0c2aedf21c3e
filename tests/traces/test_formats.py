import json
from pathlib import Path

import pytest

import tir
from tir.ir.expr import Const
from tir.schedule.index_map import IndexMap
from tir.schedule.state import PRIMITIVES, primitive
from tir.schedule.trace import RepairWarning

DATA = Path(__file__).parents[1] / "data/tvm"
MATMUL = (DATA / "database/matmul.py").read_text()
LOOPS = 'b0 = sch.get_block(name="C")\nl1, l2, l3 = sch.get_loops(block=b0)\n'
LOOPS_JSON = [["GetBlock", [], ["C", "main"], ["b0"]], ["GetLoops", ["b0"], [], ["l1", "l2", "l3"]]]


@pytest.fixture
def sch():
    return tir.Schedule(tir.parse(MATMUL))


@pytest.fixture
def echo():
    """A user's primitive that keeps what it is given."""
    calls = []

    def echo(func, *extras, value=None):
        calls.append((extras[1:], value))
        return func, None

    yield primitive(echo), calls
    del PRIMITIVES["echo"]


def test_both_forms_of_tvms_traces_agree_and_are_written_as_tvm_writes_them():
    for record in map(json.loads, (DATA / "traces.jsonl").read_text().splitlines()):
        trace = tir.Trace.from_json(record["trace"])
        assert tir.Trace.parse(record["python"]) == trace == tir.Trace.parse(str(trace))
        assert tir.Trace.from_json(json.dumps(trace.to_json())) == trace
        if "lambda" not in record["python"]:
            assert trace.to_json() == record["trace"]


def test_a_trace_as_a_person_writes_it(sch):
    text = """\ufeff
        import tvm
        def apply_trace(sch):
        \t'''Tiles it.'''
        \tTILE = 8
        \ti, _, k = sch.get_loops(sch.get_block("C"))  # Three loops.

        \touter, inner = sch.split(i, [None, TILE * 2])
        \tsch.reorder(k, inner); sch.parallel(outer)
    """
    tir.Trace.parse(text.replace("\n", "\r\n")).apply(sch)
    assert "parallel i_0:4\n    for k:48, j:96, i_1:16" in sch.func.nest()


def test_instructions_of_old_versions_take_todays_defaults():
    old = [*LOOPS_JSON, ["Split", ["l1", "None", 8], [1], ["l4", "l5"]], ["ComputeAt", ["b0", "l4"], [True], []]]
    new = "l4, l5 = sch.split(l1, [None, 8])\nsch.compute_at(b0, l4, preserve_unit_loops=True)"
    assert tir.Trace.from_json([old, []]) == tir.Trace.parse(LOOPS + new)


OLD_GRAPH = {
    "root": 1,
    "nodes": [
        {"type_key": ""},
        {"type_key": "tir.IndexMap", "attrs": {"initial_indices": "2", "final_indices": "5", "inverse_index_map": "0"}},
        {"type_key": "Array", "data": [3]},
        {"type_key": "tir.Var", "attrs": {"dtype": "int32", "name": "4", "span": "0"}},
        {"type_key": "runtime.String", "repr_str": "i"},
        {"type_key": "Array", "data": [6, 8]},
        {"type_key": "tir.FloorDiv", "attrs": {"a": "3", "b": "7", "dtype": "int32"}},
        {"type_key": "IntImm", "attrs": {"dtype": "int32", "value": "4"}},
        {"type_key": "tir.FloorMod", "attrs": {"a": "3", "b": "7", "dtype": "int32"}},
    ],
}
GRAPH_WITH_INLINE_NUMBERS = {
    "root_index": 7,
    "nodes": [
        {"type": "None"},
        {"type": "ffi.String", "data": "i"},
        {"type": "tir.Var", "data": {"dtype": "int64", "name": 1}},
        {"type": "ir.IntImm", "data": {"dtype": "int64", "value": 4}},
        {"type": "tir.FloorDiv", "data": {"dtype": "int64", "a": 2, "b": 3}},
        {"type": "tir.FloorMod", "data": {"dtype": "int64", "a": 2, "b": 3}},
        {"type": "ffi.Array", "data": [4, 5]},
        {"type": "tir.IndexMap", "data": {"initial_indices": 8, "final_indices": 6, "inverse_index_map": 0}},
        {"type": "ffi.Array", "data": [2]},
    ],
}


@pytest.mark.parametrize("graph", [OLD_GRAPH, GRAPH_WITH_INLINE_NUMBERS])
def test_index_maps_of_old_versions(graph):
    before_0_12 = ["TransformLayout", ["b0"], [0, 1, json.dumps(graph), None], []]
    expected = 'sch.transform_layout(b0, ("write", 0), lambda i: (i // 4, i % 4))'
    assert tir.Trace.from_json([[*LOOPS_JSON, before_0_12], []]) == tir.Trace.parse(LOOPS + expected)


def test_an_index_map_may_use_a_sampled_number(sch, echo):
    text = LOOPS + "v4 = sch.sample_categorical([2, 8], [0.5, 0.5], decision=1)\nsch.echo(b0, lambda i: i // v4)"
    tir.Trace.from_json(tir.Trace.parse(text).to_json()).apply(sch)
    ((index_map,), _) = echo[1][0]
    assert index_map([Const(17)]) == (Const(2),)


def test_a_registered_primitive_is_saved_and_replayed(sch, echo):
    method, calls = echo
    block = sch.get_block("C")
    method(sch, block, "b0", None, 1.5, IndexMap.from_func(lambda i: (i + 1,)), value={block: ["None", '"']})
    for trace in (tir.Trace.parse(str(sch.trace)), tir.Trace.from_json(json.dumps(sch.trace.to_json()))):
        other = tir.Schedule(sch.original)
        trace.apply(other)
        extras, value = calls[-1]
        assert extras[:3] == ("b0", None, 1.5) and extras[3]([Const(1)]) == (Const(2),)
        assert value == {other.steps[0].outputs[0]: ["None", '"']}


def test_repairs_are_reported():
    trace = tir.Trace.parse(
        LOOPS + "v4, v5 = sch.sample_perfect_tile(l1, 2, decision=[4, 16])\nsch.split(l1, [v4, v5])"
    )
    assert trace.apply(tir.Schedule(tir.parse(MATMUL))) == []
    with pytest.warns(RepairWarning, match=r"step 2 \(sample_perfect_tile\).*\[4, 16\] to \[1, 40\]"):
        (repair,) = trace.apply(tir.Schedule(tir.parse(MATMUL.replace("64", "40"))))
    assert (repair.position, repair.used) == (2, [1, 40])


def test_postprocessor_steps_that_a_repair_has_stranded_are_left_out(sch):
    text = LOOPS + "v4, v5 = sch.sample_perfect_tile(l1, 2, decision=[4, 16])\nsch.enter_postproc()\n"
    trace = tir.Trace.parse(text + "sch.unroll(l2)\nsch.split(l1, [4, 16])")
    assert trace.apply(sch) == []
    larger = tir.Schedule(tir.parse(MATMUL.replace("64", "80")))
    with pytest.warns(RepairWarning):
        repairs = trace.apply(larger)
    assert [(repair.position, repair.drops_postproc) for repair in repairs] == [(2, False), (3, True)]
    assert larger.func is larger.original and len(larger.steps) == 3


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("Bind", "bind"),
        ("Tensorize", "tensorize"),
        ("UnsafeSetDType", "unsafe_set_dtype"),
        ("AnnotateBufferAccess", "annotate_buffer_access"),
    ],
)
def test_unsupported_steps_are_named_with_their_position(sch, kind, method):
    from_json = tir.Trace.from_json([[*LOOPS_JSON, ["EnterPostproc", [], [], []], [kind, ["l1"], ["x"], []]], []])
    for trace in (from_json, tir.Trace.parse(f"{LOOPS}sch.enter_postproc()\nsch.{method}(l1, whatever)")):
        with pytest.raises(tir.ScheduleError, match=rf"step 3 \({method}\).*{kind}"):
            trace.apply(sch)
        trace.apply(sch, remove_postproc=True)


def test_a_refused_replay_changes_nothing_and_keeps_its_counterexample(sch):
    with pytest.raises(tir.ScheduleError, match=r"<text>:4:1: step 3 \(parallel\): cannot make loop k") as caught:
        tir.Trace.parse(LOOPS + "sch.unroll(l1)\nsch.parallel(l3)").apply(sch)
    assert caught.value.counterexample.buffer == "C"
    assert sch.func is sch.original and not sch.trace.steps


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sch.splt(l1, [None, 2])", r"3:1: step 2 \(splt\).*did you mean split"),
        ("sch.split(l1, factor=[None, 2])", "did you mean factors"),
        ("sch.split(l9, [None, 2])", "3:11: no earlier step makes l9"),
        ("sch.parallel()", "needs the argument loop"),
        ("sch.parallel(l1, l2)", "too many"),
        ("l4, l5 = sch.get_loops(b0)", r"has 3 results for this program \(loops i, j, k\)"),
        ("open('made', 'w')", "never executed"),
        ("sch.annotate(b0, 'k', open('made', 'w'))", "open is not supported"),
        ("for loop in (l1, l2): sch.unroll(loop)", "never executed"),
    ],
)
def test_bad_python(sch, line, message):
    with pytest.raises(tir.ScheduleError, match=message):
        tir.Trace.parse(LOOPS + line).apply(sch)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "instructions, decisions"),
        ("[[],\n [],]", "2:5: not JSON"),
        ("[" * 100_000, "not JSON"),
        ([[], [[0, 1]]], "a decision is"),
        ([[["Split"]], []], "step 0"),
        ([[["Splt", [], [], []]], []], "did you mean Split"),
        ([[["Parallel", ["l1"], [], []]], []], "no earlier step makes l1"),
        ([[*LOOPS_JSON, ["Parallel", ["l1"], [], []]], [[2, 0]]], "no argument decision"),
        ([[*LOOPS_JSON, ["TransformBlockLayout", ["b0"], ['{"nodes": 3}'], []]], []], "index map is malformed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_json(data, message):
    with pytest.raises(tir.ScheduleError, match=message):
        tir.Trace.from_json(data)


def test_diff_shows_what_each_step_changes(sch):
    lines = tir.Trace.parse(LOOPS + "sch.vectorize(l2)").diff(sch.func).splitlines()
    assert lines[2] == "sch.vectorize(loop=l2)"
    assert "  -  for i:64, j:96, k:48" in lines and "  +    vectorized j:96" in lines


@pytest.mark.parametrize("pad", [0.1, 10**30, 2])
def test_a_padding_value_keeps_its_digits(pad):
    sch = tir.Schedule(tir.parse(MATMUL.replace("float32", "float64")))
    sch.transform_layout("C", ("write", 0), lambda i, j: (i // 5, j, i % 5), pad_value=pad)
    for trace in (tir.Trace.parse(str(sch.trace)), tir.Trace.from_json(json.dumps(sch.trace.to_json()))):
        trace.apply(other := tir.Schedule(sch.original))
        assert other.func == sch.func


def test_a_printed_index_map_also_runs_as_python(sch):
    T = tir.T  # noqa: N806
    plain = sch.copy()
    plain.transform_layout("C", ("write", 0), lambda i, j: (i // 4, j, i % 4))
    sch.transform_layout("C", ("write", 0), lambda i, j: (T.Cast("int64", i) // T.int64(4), j, i % T.int32(4)))
    assert sch.func == plain.func
