"""Loads compiled kernels, and keeps the OpenMP runtime that comes with them out of its two traps."""

from __future__ import annotations

import _ctypes
import ctypes
import math
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tir.codegen.target import Target
from tir.ir.errors import BuildError

# An idle thread spins this often before it sleeps: long enough to bridge back-to-back calls. By default it spins for
# milliseconds, and so keeps a core from the very thread that it waits for, if another process has taken the other.
_SPIN_COUNT = 2000
_STALL_SECONDS, _TOO_SHORT_FOR_THREADS = 1e-3, 3e-6
_OMP_PAUSE_SOFT = 1
_runtimes: dict[str, ctypes.CDLL] = {}  # For each compiler, a kernel that is never unloaded and so pins its runtime.
_spinning: list[ctypes.CDLL] = []  # libgomp, if another library such as PyTorch loaded it first, as it is by default.
_first_load = threading.Lock()


def load(path: Path, compiler: str, uses_openmp: bool) -> ctypes.CDLL:
    """The library is unloaded with the object returned."""
    try:
        if uses_openmp and compiler not in _runtimes:
            with _first_load, _runtime_settings():
                library = _runtimes[compiler] = ctypes.CDLL(str(path))
            return library
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load the compiled kernel: {error}") from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


@contextmanager
def _runtime_settings() -> Iterator[None]:
    """libgomp reads the environment once, as it is loaded. The user's own settings win."""
    settings = {"OMP_NUM_THREADS": str(Target.host().cores)}
    if "OMP_WAIT_POLICY" not in os.environ:
        settings["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    if not _runtimes and "GOMP_SPINCOUNT" in settings and "GOMP_SPINCOUNT" not in os.environ:
        with suppress(OSError):
            _spinning.append(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def guarded(entry: Callable[..., int], size_positions: Sequence[int]) -> Callable[..., int]:
    """A parallel kernel's entry, kept from stalling where it was too late to shorten the runtime's spinning."""
    return _AloneWhenCrowded(entry, size_positions, _spinning[0]) if _spinning else entry


class _AloneWhenCrowded:
    """After calls in which a thread lost its core and the others waited long for it, runs on one thread a while."""

    _alone_until = 0.0  # Of all kernels.

    def __init__(self, entry: Callable[..., int], size_positions: Sequence[int], runtime: ctypes.CDLL) -> None:
        self._entry, self._size_positions, self._runtime = entry, size_positions, runtime
        self._sizes: list[int] = []
        self._fastest = math.inf  # At those sizes.

    def __call__(self, *values: Any) -> int:
        if self._size_positions and (sizes := [values[position] for position in self._size_positions]) != self._sizes:
            self._sizes, self._fastest = sizes, math.inf
        if self._fastest < _TOO_SHORT_FOR_THREADS:
            return self._entry(*values)
        start, threads = time.perf_counter(), self._runtime.omp_get_max_threads()
        if start < _AloneWhenCrowded._alone_until:
            self._runtime.omp_set_num_threads(1)
            try:
                return self._entry(*values)
            finally:
                self._runtime.omp_set_num_threads(threads)
        preemptions = _preemptions()
        status = self._entry(*values)
        end = time.perf_counter()
        lost = end - start - threads * self._fastest  # Beyond what one thread would have taken.
        if lost > _STALL_SECONDS and _preemptions() > preemptions:
            is_repeated = start < _AloneWhenCrowded._alone_until + 0.03
            _AloneWhenCrowded._alone_until = end + is_repeated * min(20 * lost, 0.1)
        self._fastest = min(self._fastest, end - start)
        return status


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _before_fork() -> None:
    """A child has only the thread that forked, and would wait forever for that thread's workers: so end them."""
    _first_load.acquire()
    for library in _runtimes.values():
        if pause := getattr(library, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_before_fork, after_in_parent=_first_load.release, after_in_child=_first_load.release)
