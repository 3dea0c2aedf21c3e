"""From a function to its C entry points, by way of the cache."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

from tir.codegen import loader
from tir.codegen.cache import Cache, key_of
from tir.codegen.compiler import Compiler
from tir.codegen.program import Program, function_of, original_of, trailing_sizes
from tir.codegen.target import Target
from tir.ir.dtype import DType
from tir.ir.errors import BuildError
from tir.ir.stmt import Func, Scalar, cached_fact

if TYPE_CHECKING:
    from tir.codegen.emit import CSource

_ENTRY = "tir_kernel"


class Library:
    def __init__(self, func: Func, handle: ctypes.CDLL, notes: dict[str, Any]) -> None:
        types = [_ctype(param.dtype) if isinstance(param, Scalar) else ctypes.c_void_p for param in func.params]
        types += [ctypes.c_int64] * len(trailing_sizes(func))
        self._handle, self._failures = handle, notes["failures"]
        self.source: str = notes["source"]
        self.workspace_parameters: list[int] | None = notes["workspace_parameters"]
        self.entry, self.workspace_bytes = handle[_ENTRY], handle[f"{_ENTRY}_workspace"]
        self.entry.argtypes = [*types, ctypes.c_void_p]
        self.workspace_bytes.argtypes = [types[position] for position in self.workspace_parameters or ()]
        self.workspace_bytes.restype = ctypes.c_size_t

    def failure(self, status: int) -> str:
        return str(self._failures[str(status)])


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
        c = c or _emitted(program, target, fma)
        notes = {
            "source": c.source,
            "failures": {str(status): message for status, message in c.failures.items()},
            "workspace_parameters": c.workspace_parameters,
            "openmp": "-fopenmp" in c.flags,
        }
        with cache.workshop() as folder:
            cache.add(key, compiler.shared_library(c.source, c.flags, folder), notes)
    return Library(func, loader.load(cache.path(key), compiler.identity, notes["openmp"]), notes)


def _emitted(program: Program, target: Target, fma: bool) -> CSource:
    from tir.codegen.emit import emit_c  # A cached kernel needs neither lowering nor the solver.

    return emit_c(program, _ENTRY, target, fma)


def _has_foreign_passes() -> bool:
    passes = getattr(sys.modules.get("tir.codegen.lower"), "LOWERING", ())
    return not all(step.__module__.startswith("tir.codegen.") for step in passes)


@cached_fact
def _text(func: Func) -> str:
    return func.script()


def _ctype(dtype: DType) -> Any:
    special = {"bool": "bool", "float16": "uint16", "float32": "float", "float64": "double"}
    return getattr(ctypes, f"c_{special.get(dtype, dtype)}")
