"""Whatever its candidates, its executor and its database do, the tuner returns a right schedule."""

import json
import os
import signal
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.kernels import python_process

import tir
from tir import cli, te
from tir.search import tuning, tuning_trials
from tir.search.tuning_bench import Outcome, Task, _compared
from tir.search.tuning_database import Database, Record
from tir.search.tuning_history import digest

CPU = tuning_trials.processor(tir.Target.host())


def product(rows=24):
    A, B = te.placeholder((rows, 40)), te.placeholder((40, 48))
    C = te.einsum("ir,rj->ij", A, B)
    return te.function(A, B, C)


def assert_right(sch, rows=24):
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype("float32") for shape in [(rows, 40), (40, 48)])
    np.testing.assert_array_equal(tir.build(sch)(a, b), a @ b)


def records(path):
    lines = path.read_text().splitlines(keepends=True)[1:] if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def benches(marker):
    """The live processes that run trials, among those that have `marker` in their environment."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if b"tuning_bench" in (folder / "cmdline").read_bytes():
                found += [folder.name] * (f"TIR_TEST={marker}\0".encode() in (folder / "environ").read_bytes())
        except OSError:  # It has ended meanwhile.
            continue
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trials.jsonl"


@pytest.fixture
def trials(monkeypatch):
    """Ends a run after so many candidates, so that no test depends on the machine's speed."""
    following = tuning._Run._next

    def allow(count):
        allowed = iter(range(count))
        monkeypatch.setattr(
            tuning._Run, "_next", lambda *args: None if next(allowed, None) is None else following(*args)
        )

    return allow


class Scripted(Executor):
    """Runs no kernel. `speeds` are the relative times of the trials in turn, and `final` gives those of a final."""

    def __init__(self, speeds=(), final=None):
        self.speeds, self.final, self.tried = iter(speeds), final, []

    def submit(self, job, *args):
        future = Future()
        if job is not tuning_trials.try_out:
            future.set_result(job() if job is tuning_trials.host else "")
            return future
        names = [digest(program.func.script()) for program in args[1]]
        if names[0] in self.tried or args[2] > tuning._TRIAL_SECONDS:
            speeds = self.final or [0.5] * len(names)
        else:
            speeds = [next(self.speeds, 2.0)]
            self.tried += names
        future.set_result((CPU, [Outcome("ok", "", speed * 1e-3, speed, speed < 0.98) for speed in speeds]))
        return future


def test_a_real_run(path, tmp_path, trials, monkeypatch):
    monkeypatch.setenv("TIR_TEST", str(tmp_path))
    trials(3)
    assert_right(tir.tune(product(te.size("n")), 100, path, estimates={"n": 24}, plot=tmp_path / "run.png"), 31)
    assert [record["status"] for record in records(path)][:3] == ["ok"] * 3
    assert all(record["seconds"] > 0 and record["cpu"] == CPU for record in records(path))
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert benches(tmp_path) == []


def test_the_winner_of_the_final_is_returned_now_and_later(path, trials):
    trials(4)
    executor = Scripted([0.5, 1.2, 0.6, 0.7], final=[0.9, 0.8, 1.1])
    best = tir.tune(product(), 100, path, executor)
    assert digest(best.func.script()) == executor.tried[2]
    assert tir.tune(product(), 0, path, Scripted()).trace == best.trace
    assert_right(best)


def test_a_lucky_trial_does_not_displace_autoschedule(path, trials):
    trials(2)
    expected = tir.autoschedule(product()).trace
    assert tir.tune(product(), 100, path, Scripted([0.3, 0.5], final=[1.1, 0.99])).trace == expected
    assert tir.tune(product(), 0, path, Scripted()).trace == expected
    assert tir.tune(product(), 0).trace == expected


@pytest.mark.parametrize(
    ("times", "is_clear"),
    [
        ([0.9] * 3, True),
        ([0.5, 0.5, 1.1], False),
        ([0.99] * 99, False),
        ([0.9] * 55 + [2] * 45, False),
        ([0.9] * 65 + [2] * 35, True),
    ],
)
def test_a_win_must_be_beyond_chance(times, is_clear):
    assert _compared(times, [1] * len(times)).is_clear_win == is_clear


def test_a_later_run_repeats_nothing_and_mutates_the_best(path, trials, monkeypatch):
    trials(8)
    best = tir.tune(product(), 100, path, first := Scripted([1.5, 0.4]))
    before, parents, mutations = path.read_bytes(), [], tir.search.Search.mutations
    monkeypatch.setattr(tir.search.Search, "mutations", lambda *args: parents.append(args[1]) or mutations(*args))
    trials(16)
    tir.tune(product(), 100, path, second := Scripted())
    assert second.tried and not set(first.tried) & set(second.tried)
    assert path.read_bytes().startswith(before)
    assert best.trace in [parent.schedule.trace for parent in parents]


def test_records_serve_only_their_program_and_processor(path, trials):
    trials(1)
    best = tir.tune(product(), 100, path, Scripted([0.4]))
    assert best.trace != tir.autoschedule(product()).trace
    assert tir.tune(product(25), 0, path, Scripted()).trace == tir.autoschedule(product(25)).trace
    path.write_text(path.read_text().replace(json.dumps(CPU), '"another"'))
    assert tir.tune(product(), 0, path, Scripted()).trace == tir.autoschedule(product()).trace


@pytest.mark.parametrize("change", [{"trace": [[["Nonsense"]], []]}, {"trace": [[], []]}, {"relative": "fast"}])
def test_a_damaged_record_is_passed_over(path, trials, change):
    trials(1)
    tir.tune(product(), 100, path, Scripted([0.4]))
    header = path.read_text().splitlines()[0]
    path.write_text("\n".join([header, *(json.dumps(record | change) for record in records(path)), "[" * 9999, "\0"]))
    assert tir.tune(product(), 0, path, Scripted()).trace == tir.autoschedule(product()).trace


def record(name):
    return Record("program", "cpu", name, "ok", 1.0, 1.0, "x" * 20000, None, None)


def test_a_torn_line_costs_only_itself(path):
    Database(path).add(record("first"))
    whole = path.read_bytes()
    for length in (0, 5, whole.index(b"\n"), len(whole) - 9, len(whole) - 1):
        path.write_bytes(whole[:length])
        Database(path).add(record("second"))
        found = [each.schedule for each in Database(path).news("program", "cpu")]
        assert found == ["first"] * (length == len(whole) - 1) + ["second"]


def test_concurrent_writers_see_each_other(path):
    def write(name):
        database, seen = Database(path), []
        for number in range(30):
            database.add(record(f"{name}{number}"))
            seen += database.news("program", "cpu")
        return database, seen

    with ThreadPoolExecutor(4) as pool:
        for database, seen in list(pool.map(write, "abcd")):
            names = [each.schedule for each in seen + database.news("program", "cpu")]
            assert len(names) == len(set(names)) == 120


@pytest.mark.parametrize(
    ("text", "message"),
    [("import numpy\n", "not a tuning database"), ('{"format": "tir tuning database", "version": 2}\n', "version 2")],
)
def test_another_file_is_refused_and_left_alone(path, text, message):
    path.write_text(text)
    with pytest.raises(tir.ArgumentError, match=message):
        tir.tune(product(), 1, path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "options",
    [{"seconds": -1}, {"seconds": "9"}, {"database": 3}, {"executor": 3}, {"workers": 0}, {"plot": "a.b"}, {"bean": 1}],
)
def test_bad_options(options):
    with pytest.raises(tir.Error):
        tir.tune(product(), **options)


def test_without_a_compiler(path, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(tir.BuildError, match="absent-cc"):
        tir.tune(product(), 100, path)
    assert records(path) == []


def test_candidates_that_are_wrong_or_hang_or_crash(tmp_path, monkeypatch):
    def program(count, step):
        loop = f"for i in range({count}): X[0] = X[0] * X[0] + {step}"
        return tir.parse(f'def main(X: T.Buffer((1,), "int32")):\n    {loop}')

    def outcome(candidate, flags=""):
        (tmp_path / "flags").write_text(flags)
        return tuning_trials.try_out(task, [candidate], 0.01, 100)[1][0]

    (tmp_path / "cc").write_text(f'#!/bin/sh\nexec cc "$@" $(cat {tmp_path}/flags)')
    (tmp_path / "cc").chmod(0o700)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setenv("TIR_TEST", str(tmp_path))
    monkeypatch.setattr(tuning_trials, "HANG_SECONDS", 1.0)
    task = Task(str(tmp_path), program(9, 1), program(9, 1), tir.Target.host(), 1, {})
    wrong = outcome(program(9, 2))
    assert (wrong.status, wrong.relative, wrong.detail[:7]) == ("wrong", None, "X[0] is")
    assert outcome(program(9, 3), "-Dreturn=__builtin_trap();return").status == "crashed"
    assert outcome(program(9, 4), "-Dreturn=]").status == "failed"
    assert outcome(program("T.int64(1000000000000)", 1)).status == "hung"
    assert outcome(program(9, 1)).status == "ok"
    tuning_trials.finish(task)
    assert benches(tmp_path) == []


def test_a_build_that_is_cut_short_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "sh -c 'touch $TMPDIR/started; sleep 600'")
    task = Task(str(tmp_path), product(), product(), tir.Target.host(), 1, {})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tuning_trials.try_baseline, task, 100)
        wait_until(lambda: list(tmp_path.rglob("started")))
        tuning_trials.finish(task)
    assert [path.name for path in tmp_path.glob("*/*")] == ["timing.lock"]


def test_a_broken_executor_leaves_autoschedules_choice(monkeypatch):
    monkeypatch.setattr(tuning, "_machine_of", lambda *_: tir.Target.host())
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, pytest.warns(UserWarning, match="lost a trial"):
        pool.submit(os._exit, 1)
        assert tir.tune(product(), 100, executor=pool).trace == tir.autoschedule(product()).trace


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_leaves_its_trials_and_no_process(path, tmp_path, how):
    (tmp_path / "product.py").write_text(product().script())
    script = "import signal, tir.cli; signal.signal(2, signal.default_int_handler); exit(tir.cli.main(sys.argv[1:]))"
    command = ["tune", tmp_path / "product.py", "--database", path, "-o", tmp_path / "best.json"]
    process = python_process(script, *command, TIR_TEST=str(tmp_path))
    try:
        wait_until(lambda: records(path) or process.poll())
        assert benches(tmp_path)
        process.send_signal(how)
        assert (process.communicate(timeout=50)[0], process.returncode) == ("", 130 if how == signal.SIGINT else -how)
    finally:
        process.kill()
    wait_until(lambda: not benches(tmp_path))
    kept = records(path)
    assert cli.main([*map(str, command), "--seconds", "0"]) == 0
    tir.Trace.load(tmp_path / "best.json").apply(sch := tir.Schedule(product()))
    assert records(path) == kept
    assert_right(sch)


@mock.patch.dict(os.environ)  # Dask changes it.
def test_a_dask_cluster_that_loses_a_worker(path, tmp_path, trials):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    trials(5)
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):
        workers = client.run(os.getpid)

        def kill_a_busy_worker():
            wait_until(lambda: records(path))
            while not (busy := [address for address, jobs in client.processing().items() if jobs]):
                assert len(records(path)) < 5
            os.kill(workers[busy[0]], signal.SIGKILL)
            return len(records(path))

        killing = background.submit(kill_a_busy_worker)
        best = tir.tune(product(), 200, path, client.get_executor(), workers=2)
    assert killing.result() < 5
    assert [record["status"] for record in records(path)][:5] == ["ok"] * 5
    assert_right(best)
