import io
import json
import random
import re
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tir
from tir import te
from tir.ir.stmt import Block, For, LoopKind
from tir.ir.visit import walk
from tir.schedule.site import find_block
from tir.search import FEATURES, Search
from tir.search.memory import temporary_bytes
from tir.testing.assertions import difference, results
from tir.testing.random_values import random_arguments

TARGET = tir.Target("x86-64-v3", cores=4)


def pointwise():
    X = te.placeholder((256, 256))
    f = te.compute(X.shape, lambda y, x: X[y, x] * 2)
    g = te.compute(X.shape, lambda y, x: f[y, x] + 1)
    o = te.compute(X.shape, lambda y, x: g[y, x] * g[y, x])
    return te.function(X, o)


def costly_stencil():
    X = te.placeholder((258, 258))
    f = te.compute(X.shape, lambda y, x: te.sin(X[y, x]) * te.exp(X[y, x]))
    o = te.compute((256, 256), lambda y, x: sum(f[y + v, x + u] for v in range(3) for u in range(3)))
    return te.function(X, o)


def short_reduction():
    X, r = te.placeholder((257, 258)), te.reduce_axis(3, "r")
    f = te.compute((257, 256), lambda y, x: te.sum(X[y, x + r], r))
    o = te.compute((256, 256), lambda y, x: f[y, x] + f[y + 1, x])
    return te.function(X, o)


def product(subscripts="ir,rj->ij", a=(200, 300), b=(300, 136)):
    A, B = te.placeholder(a), te.placeholder(b)
    C = te.einsum(subscripts, A, B)
    return te.function(A, B, C)


def chain(stages, side=300):
    X = last = te.placeholder((side + 2 * stages,) * 2)
    for _ in range(stages):
        shape = [extent - 2 for extent in last.shape]
        last = te.compute(shape, lambda y, x, f=last: (f[y, x + 1] + f[y + 1, x] + f[y + 2, x + 2]) * 0.3)
    return te.function(X, last)


def blocks(sch):
    return [stmt.name for stmt in walk(*sch.func.root.body) if isinstance(stmt, Block)]


def loops(sch, name):
    return find_block(sch.func, sch.copy().get_block(name)).loops


def kinds(sch, name):
    return [loop.kind for loop in loops(sch, name)]


def steps(sch):
    return {step.name for step in sch.steps}


def assert_right(sch, arguments=None):
    func = sch.original
    arguments = arguments or random_arguments(func, random.Random(0))
    assert difference(func, *[results(tir.build(p, fma=False), arguments) for p in (func, sch)]) is None


def test_a1_pointwise_stages_become_one_vectorized_parallel_nest():
    sch = tir.autoschedule(pointwise(), target=TARGET)
    assert blocks(sch) == ["o"]
    assert (kinds(sch, "o")[0], kinds(sch, "o")[-1]) == (LoopKind.PARALLEL, LoopKind.VECTORIZED)
    assert loops(sch, "o")[0].length >= TARGET.cores
    assert LoopKind.PARALLEL not in kinds(tir.autoschedule(pointwise(), target=TARGET, cores=1), "o")


@pytest.mark.parametrize("beam_size", [None, 1])
def test_a2_a_costly_producer_is_stored_for_each_tile(beam_size):
    sch, again = (tir.autoschedule(costly_stencil(), target=TARGET, beam_size=beam_size) for _ in range(2))
    assert loops(sch, "f")[0] is loops(sch, "o")[0] and kinds(sch, "f")[0] is LoopKind.PARALLEL
    assert str(sch.trace) == str(again.trace)
    assert_right(sch)


def test_a3_a_reduction_is_computed_for_each_tile_with_vectors_along_its_rows():
    (best,) = Search(short_reduction(), target=TARGET).best()
    sch = best.schedule
    assert loops(sch, "f")[0] is loops(sch, "o")[0]
    innermost, x = loops(sch, "f")[-1], sch.get(sch.get_block("f")).axes[1]
    assert innermost.kind is LoopKind.VECTORIZED and innermost.var in x.binding.vars
    assert {name: tuple(row) for name, row in best.features.items()} == {"o": FEATURES, "f": FEATURES}
    assert best.features["f"]["terms"] == 3 and best.features["o"]["points"] == 256 * 256


def test_a4_too_little_memory_is_an_error_that_names_what_would_do():
    with pytest.raises(tir.ScheduleError, match="least that would do") as caught:
        tir.autoschedule(short_reduction(), target=TARGET, memory_limit=0)
    least = int(re.search(r"would do is (\d+)", str(caught.value))[1])
    assert 0 < least <= 256
    assert_right(tir.autoschedule(short_reduction(), target=TARGET, memory_limit=least))
    with pytest.raises(tir.ScheduleError, match=f"would do is {least} "):
        tir.autoschedule(short_reduction(), target=TARGET, memory_limit=least - 1)


@pytest.mark.parametrize("limit", [2000, 20000])
def test_every_candidate_keeps_to_the_memory_limit(limit):
    for candidate in Search(costly_stencil(), target=TARGET, memory_limit=limit).best(3):
        assert 0 < temporary_bytes(candidate.schedule.func, TARGET, lambda size: size.hi) <= limit


def test_a5_a_missing_estimate_is_an_error_that_names_the_stage():
    func = product(a=(te.size("n"), k := te.size("k")), b=(k, 48))
    with pytest.raises(tir.ScheduleError, match="block C needs an estimate of the size k"):
        tir.autoschedule(func, estimates={"n": 500})
    sch = tir.autoschedule(func, estimates={"n": 500, "k": 400}, cores=2)
    assert "parallel" in steps(sch)
    for n, k in [(1, 1), (77, 530)]:
        assert_right(sch, [np.random.default_rng(n).random(shape, "float32") for shape in [(n, k), (k, 48), (n, 48)]])


def test_a5_a_partly_scheduled_program_is_finished_in_a_copy():
    start = tir.Schedule(costly_stencil())
    start.split(start.get_loops("o")[0], [None, 7])
    before = str(start.trace)
    sch = tir.autoschedule(start, target=TARGET)
    assert str(start.trace) == before and str(sch.trace).startswith(before)
    assert [loop.length for loop in loops(sch, "o")] == [37, 7, 256]
    assert kinds(sch, "o")[0] is kinds(sch, "f")[0] is LoopKind.PARALLEL
    assert_right(sch)


def test_a6_dropout_follows_the_seed():
    found = [tir.autoschedule(costly_stencil(), target=TARGET, dropout=1, seed=seed) for seed in (0, 1, 2, 3, 0)]
    traces = [str(sch.trace) for sch in found]
    assert traces[0] == traces[-1] and len(set(traces)) > 1
    for sch in found[:-1]:
        assert_right(sch)


def test_the_best_are_distinct_and_their_traces_replay():
    func = product("ir,jr->ij", b=(136, 300))
    search = Search(func, target=TARGET)
    found = search.best(4)
    found += search.mutations(found[0], 2, random.Random(0))
    assert len({str(candidate.schedule.trace) for candidate in found}) == 6
    assert found[0].cost < 1.01 * min(candidate.cost for candidate in found)
    for candidate in found:
        replayed = tir.Schedule(func)
        tir.Trace.from_json(json.loads(json.dumps(candidate.schedule.trace.to_json()))).apply(replayed)
        assert replayed.func == candidate.schedule.func


def sum_of_squares():
    X, r = te.placeholder(1 << 20), te.reduce_axis(1 << 20)
    total = te.compute((), lambda: te.sum(X[r] * X[r], r))
    return te.function(X, total)


def two_outputs():
    X = te.placeholder((1000, 1024))
    small, large = te.compute(X.shape, lambda i, j: X[i, j] - 1), te.compute(X.shape, lambda i, j: X[i, j] + 1)
    return te.function(X, small, large)


@pytest.mark.parametrize(
    ("func", "wanted"),
    [
        (product("ir,jr->ij", (250, 72), (264, 72)), {"cache_read", "transform_layout"}),
        (sum_of_squares(), {"rfactor", "parallel"}),
        (two_outputs(), {"compute_with"}),
    ],
    ids=["packed operand", "parallel reduction", "siblings"],
)
def test_choices_follow_from_strides_and_reuse(func, wanted):
    sch = tir.autoschedule(func, target=TARGET)
    assert wanted <= steps(sch)
    assert_right(sch)


def test_a_model_that_dislikes_recomputation_and_memory_gets_a_sliding_window():
    def model(rows):
        column = dict(zip(FEATURES, rows.T))
        return (column["multiplies"] + column["arithmetic"]) * 1e-9 + column["allocation"] * 1e-9

    sch = tir.autoschedule(costly_stencil(), target=TARGET, cores=1, model=model)
    assert "store_at" in steps(sch)
    assert_right(sch)


@pytest.mark.parametrize("refused", ["compute_at", "compute_inline", "reorder", "split", "parallel", "cache_read"])
def test_a_refused_step_does_not_fail_the_search(refused, monkeypatch):
    def refuse(*args, **kwargs):
        raise tir.ScheduleError("not today")

    A, B = te.placeholder((64, 96)), te.placeholder((80, 96))
    dot = te.einsum("ir,jr->ij", A, B)
    twice = te.compute(dot.shape, lambda i, j: dot[i, j] * 2)
    Y = te.compute(dot.shape, lambda i, j: twice[i, j] + 1)
    monkeypatch.setattr(tir.Schedule, refused, refuse)
    assert_right(tir.autoschedule(te.function(A, B, Y), target=TARGET))


def test_with_no_time_the_rest_is_decided_greedily_and_still_in_parallel():
    priced = Counter()

    def counting(name):
        return lambda rows: (priced.update({name: len(rows)}), tir.search.model.default_model()(rows))[1]

    sch = tir.autoschedule(chain(4), target=TARGET, seconds=0, model=counting("hurried"))
    tir.autoschedule(chain(4), target=TARGET, model=counting("full"))
    assert priced["hurried"] * 5 < priced["full"]
    assert all(stmt.kind is LoopKind.PARALLEL for stmt in sch.func.root.body if isinstance(stmt, For))
    assert_right(sch)


def test_interactive_mode_asks_until_the_answer_is_a_choice(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("what\n-1\n9999\n0\n0\n"))
    tir.autoschedule(costly_stencil(), target=TARGET, interactive=True)
    shown = capsys.readouterr().out
    assert shown.count("Choose 0 to") == 5 and "f in o's loops over" in shown and "recomputation" in shown
    with pytest.raises(tir.ScheduleError, match="input ended"):
        tir.autoschedule(costly_stencil(), interactive=True)


def test_a_function_may_take_the_decisions():
    def choose(choices):
        return next((number for number, choice in enumerate(choices) if choice.startswith("f at the root")), 0)

    assert len(tir.autoschedule(costly_stencil(), target=TARGET, interactive=choose).func.root.body) == 2


def test_the_progress_bar_is_drawn_only_on_a_terminal(monkeypatch, capsys):
    tir.autoschedule(pointwise())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    tir.autoschedule(pointwise())
    assert "autoschedule" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beamsize": 3}, "no option beamsize.*beam_size"),
        ({"beam_size": 0}, "beam_size must be at least 1"),
        ({"cores": "many"}, "cores must be an integer"),
        ({"dropout": 0}, "percentage"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"target": "avx2"}, "tir.Target"),
        ({"estimates": {"n": 4}}, "has no size n"),
        ({"model": "missing.npz"}, "cannot read a cost model"),
        ({"model": __file__}, "cannot read a cost model"),
        ({"model": lambda rows: 1.0}, "one finite number for each"),
        ({"interactive": lambda choices: len(choices)}, "the choice must be less than"),
    ],
)
def test_a_bad_option_is_a_clear_error(options, message):
    with pytest.raises(tir.ScheduleError, match=message):
        tir.autoschedule(pointwise(), **options)


def test_random_programs_keep_their_answers(monkeypatch):
    monkeypatch.syspath_prepend(fuzz := Path(__file__).parents[2] / "fuzz")
    trial, tally = runpy.run_path(str(fuzz / "autoschedule.py"))["trial"], Counter()
    for seed in range(80):
        trial(seed, seed % 20 == 0, tally)
    assert {"extent of 0", "extent of 1", "compute_at", "compute_inline", "parallel"} <= set(tally)
