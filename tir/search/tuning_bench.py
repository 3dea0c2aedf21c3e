"""The process in which the tuner's candidates are built, checked and timed. It may crash or hang without harm."""

from __future__ import annotations

import math
import os
import pickle
import queue
import signal
import statistics
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tir.codegen.arguments import results_of
from tir.codegen.kernel import Kernel, build
from tir.codegen.program import Program, outputs_of
from tir.codegen.target import Target
from tir.inputs import example_arguments
from tir.ir.errors import Error
from tir.ir.stmt import Func
from tir.testing.assertions import TOLERANCE

STOP_SECONDS = 10
_BURST_SECONDS = 0.002
_HOPELESS = 1.3  # Times the baseline's time. Timing such a kernel stops early.
_CLEAR_WIN, _LEAST_ROUNDS = 0.98, 3
_UNSCHEDULED_SLOWDOWN = 200


class Task(NamedTuple):
    """What the trials of one run share."""

    id: str
    unscheduled: Func
    baseline: Program
    target: Target
    threads: int
    inputs: Mapping[str, Any]


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    seconds: float | None = None
    relative: float | None = None
    is_clear_win: bool = False


class Bench:
    """Each public method is a request, and raises only `tir.Error`."""

    def __init__(self) -> None:
        self.building = threading.Lock()

    def prepare(self, task: Task) -> float:
        """Returns the time of the baseline's first call."""
        target, self._task = task.target, task
        # A machine may differ a little from the one that the target describes.
        self._target = target if target.runs_on(Target.host()) else Target(target.name, target.cores, target.caches)
        func = task.unscheduled
        self._arguments = example_arguments(func, task.inputs)
        arguments = dict(zip(func.params, self._arguments))
        self._outputs = {buffer.name: arguments[buffer] for buffer in outputs_of(func)}
        self._initial = {name: array.copy() for name, array in self._outputs.items()}
        self._updated = self._outputs.keys() - {buffer.name for buffer in results_of(func)}
        self._baseline = self._build(task.baseline)
        self._expected = {name: array.copy() for name, array in self._result(self._baseline).items()}
        return self._burst(self._baseline)

    def check_baseline(self, seconds: float) -> str:
        """How it differs from the unscheduled program, if there is time to run that."""
        if self._burst(self._baseline) * _UNSCHEDULED_SLOWDOWN > seconds:
            return ""
        return self._difference(self._build(self._task.unscheduled))

    def load(self, programs: Sequence[Program]) -> None:
        self._kernels = list(map(self._build, programs))

    def check(self) -> list[str]:
        """How each kernel's result differs from the baseline's."""
        return [self._difference(kernel) for kernel in self._kernels]

    def time(self, seconds: float, most_seconds: float) -> list[Outcome]:
        """The kernels and the baseline take turns, so that what disturbs one disturbs all. A winner gets longer."""
        kernels, started = [self._baseline, *self._kernels], time.perf_counter()
        times: list[list[float]] = [[] for _ in kernels]
        while True:
            for kernel, own in list(zip(kernels, times))[:: -1 if len(times[0]) % 2 else 1]:
                own.append(self._burst(kernel))
            outcomes = [_compared(own, times[0]) for own in times[1:]]
            best = min(outcome.relative or math.inf for outcome in outcomes)
            allowed = 0 if best > _HOPELESS else most_seconds if best < _CLEAR_WIN else seconds
            if len(times[0]) >= _LEAST_ROUNDS and time.perf_counter() - started > allowed:
                return outcomes

    def _build(self, program: Program) -> Kernel:
        with self.building:
            return build(program, self._target)

    def _burst(self, kernel: Kernel) -> float:
        """The quickest of a few calls; the first finds the caches as another kernel left them."""
        best, calls, deadline = math.inf, 0, time.perf_counter() + _BURST_SECONDS
        while time.perf_counter() < deadline or calls < (2 if best < 10 * _BURST_SECONDS else 1):
            for name in self._updated:
                self._outputs[name][...] = self._initial[name]
            started = time.perf_counter()
            kernel(*self._arguments)
            best, calls = min(best, time.perf_counter() - started), calls + 1
        return best

    def _result(self, kernel: Kernel) -> dict[str, Any]:
        for name, array in self._outputs.items():
            array[...] = self._initial[name]
        kernel(*self._arguments)
        return self._outputs

    def _difference(self, kernel: Kernel) -> str:
        for name, got in self._result(kernel).items():
            expected = self._expected[name]
            same = got == expected
            if got.dtype.kind == "f" and not same.all():
                scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
                same = np.isclose(got, expected, 0, scale * TOLERANCE[got.itemsize], equal_nan=True)
            if not same.all():
                where = tuple(map(int, np.unravel_index(np.argmin(same), np.shape(same))))
                return f"{name}{list(where)} is {got[where]}, not {expected[where]}"
        return ""


def _compared(times: Sequence[float], baseline: Sequence[float]) -> Outcome:
    """A clear win is by a margin, and in two standard deviations more rounds than chance would give, or in all."""
    ratios = [ours / theirs for ours, theirs in zip(times, baseline)]
    relative, wins = statistics.median(ratios), sum(ratio < 1 for ratio in ratios)
    is_beyond_chance = wins >= min(len(ratios) / 2 + math.sqrt(len(ratios)), len(ratios))
    return Outcome("ok", "", statistics.median(times), relative, relative < _CLEAR_WIN and is_beyond_chance)


def serve() -> None:
    """Answers each pickled request on standard input. None or the input's end stops it, whatever it is doing."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        try:
            with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
                while request := pickle.load(pipe):
                    requests.put(request)
        finally:
            if not bench.building.acquire(blocking=False):  # A build must stop its compiler and clear up.
                signal.pthread_kill(main_thread, signal.SIGINT)
                bench.building.acquire(timeout=STOP_SECONDS)
            os._exit(0)

    bench, main_thread = Bench(), threading.get_ident()
    with suppress(KeyboardInterrupt):
        threading.Thread(target=listen, daemon=True).start()
        while True:
            name, arguments = requests.get()
            try:
                reply = getattr(bench, name)(*arguments)
            except Error as error:
                reply = error
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)
