"""The jobs that the tuner gives an executor. Wherever one runs, it watches over a bench in a process of its own."""

from __future__ import annotations

import fcntl
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tir.codegen.cache import Cache
from tir.codegen.program import Program
from tir.codegen.target import Target
from tir.ir.errors import BuildError, Error
from tir.search.tuning_bench import STOP_SECONDS, Outcome, Task

BUILD_SECONDS = 60.0
HANG_SECONDS = 2.0  # A kernel gets this long, and `_HANG_FACTOR` times as long as the baseline takes.
_HANG_FACTOR = 100
_WINNERS_FACTOR = 4  # One that seems to win is timed this much longer.
_IDLE_SECONDS, _PATIENCE_SECONDS = 5.0, 5.0


class _Stopped(Exception):
    """Its arguments are a status and a detail."""


class _Process:
    def __init__(self, task: Task) -> None:
        self.task_id, self.baseline_seconds = task.id, 0.0
        self.idle: threading.Timer | None = None
        settings = {"OMP_NUM_THREADS": str(task.threads), "OPENBLAS_NUM_THREADS": "1"}
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        script = "from tir.search.tuning_bench import serve; serve()"
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", script],
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            process_group=0,  # Ctrl-C is for the tuner, which then ends this.
        )

    def ask(self, request: str, *arguments: Any, limit: float, deadline: float) -> Any:
        """Past `limit` seconds it has hung; past the deadline it is merely late."""
        assert self._child.stdin and self._child.stdout
        left = deadline - time.monotonic()
        if left <= 0:
            raise _Stopped("late", "")
        try:
            pickle.dump((request, arguments), self._child.stdin)
            self._child.stdin.flush()
            with selectors.DefaultSelector() as selector:
                selector.register(self._child.stdout, selectors.EVENT_READ)
                if not selector.select(min(limit, left, 1e6)):
                    raise _Stopped(*(("hung", f"no answer in {limit:.3g} s") if limit < left else ("late", "")))
            reply = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _Stopped("crashed", self._last_words()) from None
        if isinstance(reply, Error):
            raise _Stopped("failed", str(reply)[:2000]) from reply
        return reply

    def _last_words(self) -> str:
        status = self.stop()
        self._errors.seek(0)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"{cause}\n{self._errors.read()[-2000:].decode(errors='replace')}".strip()

    def stop(self) -> int:
        assert self._child.stdin
        with suppress(OSError, ValueError):  # It has ended already.
            self._child.stdin.write(pickle.dumps(None))
            self._child.stdin.flush()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(STOP_SECONDS)
        self._child.kill()
        status = self._child.wait()
        with suppress(Error):  # Then it had no cache to build in.
            Cache().clear_up_after(self._child.pid)
        return status

    def close(self) -> None:
        self.stop()
        with suppress(OSError), self._errors, self._child:
            pass


class _Processes:
    """They are kept between jobs, since starting one takes longer than a trial."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: list[_Process] = []
        self._finished: set[str] = set()

    @contextmanager
    def one_for(self, task: Task) -> Iterator[_Process]:
        with self._lock:
            if task.id in self._finished:
                raise _Stopped("late", "")
            process = next((each for each in self._all if each.idle and each.task_id == task.id), None)
            if process and process.idle:
                process.idle.cancel()
                process.idle = None
            else:
                self._all.append(process := _Process(task))
        try:
            yield process
        except BaseException:
            self._close(process)
            raise
        with self._lock:
            process.idle = threading.Timer(_IDLE_SECONDS, self._close, [process, True])
            process.idle.daemon = True
            process.idle.start()

    def _close(self, process: _Process, only_if_idle: bool = False) -> None:
        with self._lock:
            if process not in self._all or (only_if_idle and not process.idle):
                return
            self._all.remove(process)
        process.close()

    def finish(self, task: Task) -> None:
        with self._lock:
            self._finished.add(task.id)
            own = [process for process in self._all if process.task_id == task.id]
        for process in own:
            process.stop()  # If a job has it, the job closes it.
            self._close(process, only_if_idle=True)


_processes = _Processes()
os.register_at_fork(after_in_child=lambda: _Processes.__init__(_processes))


def finish(task: Task) -> None:
    """Ends the task's benches that this process started. Those elsewhere end when they have been idle a while."""
    _processes.finish(task)


@contextmanager
def machine_turn(alone: bool, deadline: float) -> Iterator[None]:
    """All tuners on a machine may prepare together, but each times alone. None waits long for another."""
    patience = min(deadline, time.monotonic() + _PATIENCE_SECONDS)
    with (Cache().folder / "timing.lock").open("a+b") as file:
        while time.monotonic() < patience:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_NB | (fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
                break
            time.sleep(0.002 if alone else 0.01)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def host() -> Target:
    return Target.host()


def try_baseline(task: Task, seconds: float) -> str:
    """How the baseline differs from the unscheduled program."""
    deadline = time.monotonic() + seconds
    try:
        with _processes.one_for(task) as process, machine_turn(False, deadline):
            _prepare(process, task, deadline)
            difference: str = process.ask("check_baseline", seconds / 20, limit=seconds / 4, deadline=deadline)
            return difference
    except _Stopped:
        return ""


def try_out(
    task: Task, programs: Sequence[Program], timing_seconds: float, seconds: float
) -> tuple[str, list[Outcome]]:
    """This machine's processor, and an outcome for each program."""
    deadline = time.monotonic() + seconds
    try:
        with _processes.one_for(task) as process:
            with machine_turn(False, deadline):
                _prepare(process, task, deadline)
                limit = HANG_SECONDS + _HANG_FACTOR * process.baseline_seconds * len(programs)
                process.ask("load", programs, limit=BUILD_SECONDS * len(programs), deadline=deadline)
                differences = process.ask("check", limit=limit, deadline=deadline)
            with machine_turn(True, deadline):
                most = min(_WINNERS_FACTOR * timing_seconds, 0.7 * (deadline - time.monotonic()))
                timed = process.ask("time", min(timing_seconds, most), most, limit=4 * limit + most, deadline=deadline)
        outcomes = [Outcome("wrong", problem) if problem else each for problem, each in zip(differences, timed)]
    except _Stopped as stop:
        outcomes = [Outcome(*stop.args)] * len(programs)
    return processor(Target.host()), outcomes


def _prepare(process: _Process, task: Task, deadline: float) -> None:
    """If the baseline cannot run, no candidate is to blame and nothing can be tuned: that raises."""
    try:
        if not process.baseline_seconds:
            process.baseline_seconds = process.ask("prepare", task, limit=float("inf"), deadline=deadline)
    except _Stopped as stop:
        if stop.args[0] == "late":
            raise
        raise stop.__cause__ or BuildError(f"the process that runs the candidates crashed: {stop.args[1]}") from None


def processor(machine: Target) -> str:
    return f"{machine.cpu.partition(':')[0] or 'a processor'} ({machine.name}, caches {list(machine.caches)})"
