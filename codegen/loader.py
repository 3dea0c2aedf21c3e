"""Loads compiled kernels, and keeps the OpenMP runtime that comes with them out of its two traps."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tir.codegen.target import Target
from tir.ir.errors import BuildError

# An idle thread spins this often before it sleeps: long enough to bridge back-to-back calls. By default it spins for
# milliseconds, and so keeps a core from the very thread that it waits for, if another process has taken the other.
_SPIN_COUNT = 2000
_OMP_PAUSE_SOFT = 1
_runtimes: dict[str, ctypes.CDLL] = {}  # For each compiler, a kernel that is never unloaded and so pins its runtime.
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
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _before_fork() -> None:
    """A child has only the thread that forked, and would wait forever for that thread's workers: so end them."""
    _first_load.acquire()
    for library in _runtimes.values():
        if pause := getattr(library, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_before_fork, after_in_parent=_first_load.release, after_in_child=_first_load.release)
