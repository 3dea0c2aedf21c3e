"""From a function to its C entry points, by way of the cache."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tir.codegen import loader
from tir.codegen.cache import Cache, key_of
from tir.codegen.compiler import Compiler
from tir.codegen.program import Program, function_of, original_of, trailing_sizes
from tir.codegen.target import Target
from tir.ir.dtype import DType
from tir.ir.errors import ArgumentError, BuildError
from tir.ir.stmt import Func, Scalar, cached_fact

if TYPE_CHECKING:
    from tir.codegen.emit import CSource

_ENTRY = "tir_kernel"
_HUGE_PAGE = 2 << 20


class _Workspace(threading.local):
    """One for each thread that calls."""

    size, address = 0, 0

    def grow(self, size: int) -> None:
        self.size, self._memory = 0, None  # So that the old and the new are never held together.
        padding = _HUGE_PAGE * (size > _HUGE_PAGE // 8)
        try:
            self._memory = mmap.mmap(-1, size + 2 * padding, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise ArgumentError(f"there is no memory for the kernel's temporaries, which need {size:,} bytes") from None
        self.size, self.address = size, ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if padding:  # In a huge page, a packed operand spreads evenly over the cache's sets and needs one TLB entry.
            self.address += -self.address % _HUGE_PAGE
            with suppress(OSError, AttributeError):  # The system has none.
                self._memory.madvise(mmap.MADV_HUGEPAGE)


class Library:
    def __init__(self, func: Func, handle: ctypes.CDLL, notes: dict[str, Any]) -> None:
        types = [_ctype(param.dtype) if isinstance(param, Scalar) else ctypes.c_void_p for param in func.params]
        types += [ctypes.c_int64] * len(trailing_sizes(func))
        self.source: str = notes["source"]
        self._handle, self._failures, self._size_positions = handle, notes["failures"], notes["size_positions"]
        self._workspace, self.needs_workspace = _Workspace(), notes["needs_workspace"]
        self._workspace_bytes, entry = handle[f"{_ENTRY}_workspace"], handle[_ENTRY]
        self._workspace_bytes.argtypes = [types[position] for position in self._size_positions]
        self._workspace_bytes.restype = ctypes.c_size_t
        entry.argtypes = [*types, ctypes.c_void_p]
        self.entry = loader.guarded(entry, self._size_positions) if notes["openmp"] else entry

    def run(self, *values: int | float) -> None:
        """`values` are those of the C entry, but for the workspace."""
        if status := self.entry(*values, self.workspace(*values) if self.needs_workspace else None):
            raise self.failure(status)

    def workspace(self, *values: int | float) -> int:
        """The address of this thread's. Its size is asked each time, since it depends on OpenMP's threads."""
        needed = self._workspace_bytes(*[values[position] for position in self._size_positions])
        if self._workspace.size < needed:
            self._workspace.grow(needed)
        return self._workspace.address

    def failure(self, status: int) -> ArgumentError:
        return ArgumentError(self._failures[str(status)])


def compiled(program: Program, target: Target, fma: bool) -> Library:
    if not target.runs_on(host := Target.host()):
        raise BuildError(f"this machine is {host.name}, and cannot run code for {target.name}: use tir.emit_c")
    func, compiler, cache = function_of(program), Compiler.find(), Cache()
    # What a user's own pass does is known only by running it.
    c = _emitted(program, target, fma) if _has_foreign_passes() else None
    made_from = c.source if c else (_text(func), _text(original_of(program)), [size.name for size in func.sizes])
    key = key_of(made_from, vars(target), fma, compiler.identity)
    notes = cache.notes(key)
    if notes is None:
        with cache.workshop() as folder, compiler.warmed_up(target, fma, _is_small(func), folder) as shared_library:
            c = c or _emitted(program, target, fma)
            cache.add(key, shared_library(c.source, c.flags), notes := notes_on(c))
    return Library(func, loader.load(cache.path(key), compiler.identity, notes["openmp"]), notes)


def notes_on(c: CSource) -> dict[str, Any]:
    """What a `Library` needs to know of its C, as JSON can keep it."""
    return {
        "source": c.source,
        "failures": {str(status): message for status, message in c.failures.items()},
        "size_positions": c.size_positions,
        "needs_workspace": c.needs_workspace,
        "openmp": "-fopenmp" in c.flags,
    }


def _emitted(program: Program, target: Target, fma: bool) -> CSource:
    from tir.codegen.emit import emit_c  # A cached kernel needs neither lowering nor the solver.

    return emit_c(program, _ENTRY, target, fma)


def _is_small(func: Func) -> bool:
    from tir.codegen.passes.effort import gets_small_code

    return gets_small_code(func)


def _has_foreign_passes() -> bool:
    passes = getattr(sys.modules.get("tir.codegen.lower"), "LOWERING", ())
    return not all(step.__module__.startswith("tir.codegen.") for step in passes)


@cached_fact
def _text(func: Func) -> str:
    return func.script()


def _ctype(dtype: DType) -> Any:
    special = {"bool": "bool", "float16": "uint16", "float32": "float", "float64": "double"}
    return getattr(ctypes, f"c_{special.get(dtype, dtype)}")
