"""`tune`: times the search's best schedules and their mutations, and keeps the fastest."""

from __future__ import annotations

import math
import numbers
import os
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from typing import Any

from tqdm import tqdm

from tir.codegen.program import Snapshot, function_of
from tir.codegen.target import Target
from tir.inputs import example_sizes
from tir.ir.errors import ArgumentError, Error
from tir.ir.stmt import Func
from tir.schedule.refusal import whole_number
from tir.schedule.schedule import Schedule
from tir.search import tuning_trials as trials
from tir.search.autoscheduler import Candidate, Search
from tir.search.tuning_bench import Outcome, Task
from tir.search.tuning_database import Database
from tir.search.tuning_history import History, digest, name_of
from tir.search.tuning_plot import plotter

_LOCAL_WORKERS, _REMOTE_WORKERS = 4, 8
_TRIAL_SECONDS, _FINAL_SECONDS = 0.06, 0.7  # Of timing.
_OPENING, _FINALISTS = 6, 4  # Candidates.
_SPREADS = 0.15, 0.5  # How far a mutation may stray from what the model likes.
_BEYOND_NOISE = 0.85  # What one trial must show, where there was no time for a final.
_MOST_LOST = 8


def tune(
    program: Func | Schedule,
    seconds: float = 60,
    database: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    *,
    workers: int | None = None,
    inputs: Mapping[str, Any] | None = None,
    plot: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Schedule:
    """The fastest schedule found in `seconds`: autoschedule's, unless another clearly beats it.

    `database` keeps the trials, and a later run goes on from them. `executor` runs them, `workers` at a time.
    `inputs` gives arguments by name in place of random ones, and `plot` names an image to draw the run in.
    The other options are those of `autoschedule`.
    """
    func = function_of(program)
    if not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise ArgumentError(f"seconds must be a number of at least 0, not {seconds!r:.80}")
    if executor is not None and not hasattr(executor, "submit") or hasattr(executor, "get_executor"):
        raise ArgumentError("executor must be a concurrent.futures.Executor, such as Dask's client.get_executor()")
    deadline = time.monotonic() + float(seconds)
    usual = _REMOTE_WORKERS if executor else min(Target.host().cores, _LOCAL_WORKERS)
    workers = usual if workers is None else whole_number(workers, "workers", 1)
    store, draw = Database(database), plot and plotter(plot)
    if inputs and not options.get("estimates"):
        options["estimates"] = {size.name: value for size, value in example_sizes(func, inputs).items()}

    machine = _machine_of(executor, float(seconds)) if executor else Target.host()
    search = Search(program, **options | {"target": options.get("target") or machine})
    baseline, target = search.best(1)[0], search.target
    sizes = {size.name: value for size, value in search.options.sizes(func).items()}
    chosen = os.environ.get("OMP_NUM_THREADS", "")  # Dask sets it to 1, even in the client.
    threads = int(chosen) if chosen.isdecimal() and int(chosen) and not executor else target.cores
    original = baseline.schedule.original
    setting = sizes, target.name, target.cores, threads, search.options.memory_limit
    history = History(store, original, digest(original.script(), func.script(), setting), trials.processor(machine))
    task = Task(uuid.uuid4().hex, func, Snapshot.of(baseline.schedule), target, threads, sizes | dict(inputs or {}))

    with ExitStack() as stack:
        if executor is None:
            stack.callback((executor := ThreadPoolExecutor(workers)).shutdown, cancel_futures=True)
        stack.callback(trials.finish, task)
        run = _Run(search, history, task, executor, deadline)
        stack.callback(run.cancel)
        shown = search.options.progress
        hidden = not (sys.stderr and sys.stderr.isatty() if shown is None else shown)
        look = "tune: {percentage:3.0f}%|{bar}| {desc}"
        with tqdm(total=float(seconds), disable=hidden, leave=False, bar_format=look) as bar:
            run.explore(workers, bar)
            best = run.final() or run.best_on_record()
    if draw:
        draw(func.name, list(history.records.values()))
    return best.schedule


def _machine_of(executor: Executor, seconds: float) -> Target:
    """That of its workers, or this one if none answers."""
    try:
        future = executor.submit(trials.host)
        if futures.wait([future], seconds).done:
            return future.result()
        future.cancel()
    except Exception as error:  # An executor may raise anything.
        raise ArgumentError(f"the executor cannot run tir: {type(error).__name__}: {error}") from error
    if seconds:
        warnings.warn(f"the executor ran nothing in {seconds:g} s, so no schedule was timed", stacklevel=3)
    return Target.host()


class _Run:
    def __init__(self, search: Search, history: History, task: Task, executor: Executor, deadline: float) -> None:
        self._search, self._history, self._task, self._executor = search, history, task, executor
        self._baseline, self._deadline = search.best(1)[0], deadline
        self._pending: dict[Future[Any], Candidate | None] = {}  # None for the baseline's check.
        self._offered = {name_of(self._baseline)}
        self._ranked = 1  # How many of the model's best have been taken.
        self._exhausted: set[Candidate | None] = set()  # Those with no more mutations; None for the model's ranking.
        self._rng = Random()  # Unseeded, so that runs that share a database try different things.
        self._done = self._lost = 0

    def explore(self, workers: int, bar: tqdm[Any]) -> None:
        left = self._deadline - (started := time.monotonic())
        end = self._deadline - min(max(0.1 * left, 0.6), 0.4 * left, 5)  # The rest is for the final.
        if left > 0:
            self._submit(None, trials.try_baseline, end - time.monotonic())
        while (left := end - time.monotonic()) > 0 and self._lost < _MOST_LOST:
            candidate = None
            # A trial that is cut short takes its process with it, which the final would then have to start again.
            if len(self._pending) < workers and left > self._usual_trial(started, workers):
                with trials.machine_turn(False, end):
                    candidate = self._next(end)
            if candidate:
                programs = [Snapshot.of(candidate.schedule)]
                self._submit(candidate, trials.try_out, programs, _TRIAL_SECONDS, end - time.monotonic())
            elif not self._pending:
                break
            wait = 0 if candidate else min(left, 0.5)
            for future in futures.wait(self._pending, wait, futures.FIRST_COMPLETED).done:
                self._collect(future)
            scores = [record.score for record in self._history.records.values()]
            bar.n = min(time.monotonic() - started, bar.total or 0)
            bar.set_description_str(f"{len(scores)} trials, best {1 / min(1, 1, *scores):.2f}x autoschedule")
        self.cancel()

    def _usual_trial(self, started: float, workers: int) -> float:
        return (time.monotonic() - started) * workers / self._done if self._done > workers else 0

    def _next(self, end: float) -> Candidate | None:
        """One that nobody has tried: of the model's best at first, and then mostly near the fastest so far."""
        self._history.refresh()
        while time.monotonic() < end:
            ranking = [(record.score, candidate) for record, candidate in self._history.fastest(4)]
            ranking = sorted([*ranking, (1.0, self._baseline)], key=lambda pair: pair[0])
            parents = [candidate for _, candidate in ranking if candidate.plan and candidate not in self._exhausted]
            is_opening = len(self._history.records) + len(self._pending) <= _OPENING
            if None not in self._exhausted and (is_opening or not parents or self._rng.random() < 0.25):
                self._ranked += 1
                parent, found = None, self._search.best(self._ranked)[self._ranked - 1 :]
            elif parents:
                (parent,) = self._rng.choices(parents, [0.4**rank for rank in range(len(parents))])
                found = self._search.mutations(parent, 1, self._rng, self._rng.choice(_SPREADS))
            else:
                break
            if not found:
                self._exhausted.add(parent)
            elif (name := name_of(found[0])) not in self._offered and name not in self._history.records:
                self._offered.add(name)
                return found[0]
        return None

    def _submit(self, candidate: Candidate | None, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any]
        try:
            future = self._executor.submit(job, self._task, *arguments)
        except Exception as error:  # It is broken, or has been shut down.
            (future := Future()).set_exception(error)
        self._pending[future] = candidate
        return future

    def _result(self, future: Future[Any]) -> Any:
        """None if the executor lost the job."""
        del self._pending[future]
        error = futures.CancelledError() if future.cancelled() else future.exception()
        if isinstance(error, Error):
            raise error
        self._lost = self._lost + 1 if error else 0
        if error:
            warnings.warn(f"the executor lost a trial: {type(error).__name__}: {error}", stacklevel=1)
        return None if error else future.result()

    def _collect(self, future: Future[Any]) -> None:
        candidate, result = self._pending[future], self._result(future)
        self._done += 1
        if result and candidate is None:
            warnings.warn(f"the unscheduled program differs from autoschedule's: its {result}", stacklevel=1)
        elif result and candidate:
            cpu, (outcome,) = result
            if outcome.status != "late":
                self._history.add(candidate, cpu, outcome)
            if outcome.status in ("wrong", "crashed", "failed"):
                warnings.warn(f"a candidate was dropped as {outcome.status}: {outcome.detail}", stacklevel=1)

    def cancel(self) -> None:
        while self._pending:
            self._pending.popitem()[0].cancel()

    def final(self) -> Candidate | None:
        """The fastest of many trials was also lucky, so the few best are timed again, and for longer."""
        self._history.refresh()
        left = self._deadline - time.monotonic()
        finalists = [candidate for record, candidate in self._history.fastest(_FINALISTS) if record.score < 1]
        if left <= 0 or not finalists or self._lost >= _MOST_LOST:
            return None
        programs = [Snapshot.of(candidate.schedule) for candidate in finalists]
        future = self._submit(None, trials.try_out, programs, _FINAL_SECONDS, left)
        if not futures.wait([future], left).done or not (result := self._result(future)):
            return None
        cpu, outcomes = result
        if not any(outcome.status in ("ok", "wrong") for outcome in outcomes):
            return None
        for candidate, outcome in zip(finalists, outcomes):
            self._history.add(candidate, cpu, outcome)
        seconds = next((each.seconds / each.relative for each in outcomes if each.relative), None)
        winners = [pair for pair in zip(finalists, outcomes) if pair[1].is_clear_win]
        unbeaten = self._baseline, Outcome("ok", "", seconds, seconds and 1.0)
        best, how = min(winners, key=lambda pair: pair[1].relative, default=unbeaten)
        self._history.add(best, cpu, how._replace(status="won"))
        return best

    def best_on_record(self) -> Candidate:
        history = self._history
        winner = history.records.get(history.winner or "")
        best = winner and winner.relative and history.candidate(winner)
        to_beat = winner.score if winner and best else 1
        for record, candidate in history.fastest(1):
            if record.schedule in history.untested and record.score < _BEYOND_NOISE * to_beat:
                return candidate
        return best or self._baseline
