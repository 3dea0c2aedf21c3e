"""A compiled program that Python can call."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from tir.codegen import arguments
from tir.codegen.arguments import Array, Shape
from tir.codegen.library import compiled
from tir.codegen.program import Program, function_of, original_of, trailing_sizes
from tir.codegen.target import Target
from tir.ir.errors import ArgumentError, ProgramError
from tir.ir.expr import ZERO, Buffer, Var
from tir.ir.stmt import Block, Func, Scalar
from tir.ir.visit import clone, reallocate, stored_buffers, substitute

_first_byte: Callable[[Any], Any] = ctypes.c_char.from_buffer  # Refuses what is read-only, strided or empty.
_address = ctypes.addressof


def build(program: Program, target: Target | None = None, fma: bool = True) -> Kernel:
    """Compiles a function or a schedule, or finds it in the cache. Without `fma`, every product is rounded."""
    return Kernel(_Snapshot(function_of(program), original_of(program)), target, fma)


@dataclass(frozen=True)
class _Snapshot:
    """A schedule as it was when it was built."""

    func: Func
    original: Func


class _Call(NamedTuple):
    """What follows from the shapes of the arguments."""

    sizes: dict[Var, int]
    trailing: tuple[int, ...]
    lengths: tuple[int, ...]  # Of each array, in bytes.


class Kernel:
    """Call it with an argument for each parameter, and it writes its outputs in place.

    Call it with only its inputs, and it returns the outputs: one array, or a tuple of several.
    """

    def __init__(self, program: _Snapshot, target: Target | None, fma: bool) -> None:
        self.func = func = program.func
        self.target = target or Target.host()
        self._program, self._fma = program, fma
        self._library = compiled(program, self.target, fma)
        self._written = [buffer for buffer in func.buffers if buffer in stored_buffers(func.root)]
        self._dtypes = [np.dtype(str(param.dtype)) if isinstance(param, Buffer) else None for param in func.params]
        self._size_parameters = [
            param.var for param in func.params if isinstance(param, Scalar) and param.var in func.sizes
        ]
        outputs = [func.params.index(buffer) for buffer in self._written]
        arrays = [position for position, dtype in enumerate(self._dtypes) if dtype is not None]
        self._rivals = [(a, b) for a in outputs for b in arrays if b not in outputs or b < a]
        self._call_for = lru_cache(maxsize=256)(partial(_plan_call, func))
        self._workspace = threading.local()
        self._empty: dict[tuple[Var, ...], Kernel] = {}

    @property
    def source(self) -> str:
        """The C that it was compiled from."""
        return self._library.source

    def __call__(self, *args: Any) -> Any:
        if len(args) != len(self._dtypes):
            return self._call_with_inputs(args)
        if not self._call_directly(args):
            self._call_through_copies(args)
        return None

    def _call_directly(self, args: Sequence[Any]) -> bool:
        """The usual case, kept short: dense, writable numpy arrays that lie apart. False if it does not apply."""
        values: list[Any] = []
        shapes: list[Any] = []
        for arg, dtype, param in zip(args, self._dtypes, self.func.params):
            if type(arg) is np.ndarray and arg.dtype is dtype:
                try:
                    address = _address(_first_byte(arg))
                except (TypeError, ValueError):
                    return False
                if address % arg.itemsize:
                    return False
                values.append(address)
                shapes.append(arg.shape)
            elif isinstance(param, Scalar):
                values.append(arguments.as_number(param, arg))
                shapes.append(values[-1] if param.var in self._size_parameters else None)
            else:
                return False
        sizes, trailing, lengths = self._call_for(*shapes)
        for a, b in self._rivals:
            if -lengths[b] < values[b] - values[a] < lengths[a]:
                return False
        if 0 in sizes.values():
            return False
        self._run(*values, *trailing)
        return True

    def _call_through_copies(self, args: Sequence[Any]) -> None:
        given = dict(zip(self.func.params, args))
        arrays, numbers = self._checked(given)
        shapes = [self._shape(param, arrays, numbers) for param in self.func.params]
        sizes, trailing, _ = self._call_for(*shapes)
        if empty := tuple(size for size, value in sizes.items() if value == 0):
            self._without(empty)(*[arg for param, arg in given.items() if getattr(param, "var", None) not in empty])
            return
        dense = arguments.dense_and_distinct(arrays, self._written)
        self._run(*[dense[p].ctypes.data if isinstance(p, Buffer) else numbers[p] for p in given], *trailing)
        for buffer in self._written:
            if dense[buffer] is not arrays[buffer]:
                arrays[buffer][...] = dense[buffer]

    def _call_with_inputs(self, args: Sequence[Any]) -> Array | tuple[Array, ...]:
        params, results = self.func.params, self._results
        inputs = [param for param in params if param not in results]
        if len(args) != len(inputs):
            alone = f", or only its inputs ({', '.join(param.name for param in inputs)})" if results else ""
            names = ", ".join(param.name for param in params)
            raise ArgumentError(f"the kernel takes {len(params)} arguments ({names}){alone}, but was given {len(args)}")
        given = dict(zip(inputs, args))
        arrays, numbers = self._checked(given)
        sizes = self._call_for(*[self._shape(param, arrays, numbers) for param in params]).sizes
        for buffer in results:
            given[buffer] = arguments.aligned_zeros(arguments.shape_at(buffer, sizes), str(buffer.dtype))
        self(*[given[param] for param in params])
        outputs: list[Array] = [given[buffer] for buffer in results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @cached_property
    def _results(self) -> list[Buffer]:
        return arguments.results_of(self.func)

    def _checked(self, given: dict[Buffer | Scalar, Any]) -> tuple[dict[Buffer, Array], dict[Scalar, int | float]]:
        arrays = {
            p: arguments.as_array(p, arg, p in self._written) for p, arg in given.items() if isinstance(p, Buffer)
        }
        return arrays, {p: arguments.as_number(p, arg) for p, arg in given.items() if isinstance(p, Scalar)}

    def _shape(self, param: Buffer | Scalar, arrays: dict[Buffer, Array], numbers: dict[Scalar, Any]) -> Any:
        if isinstance(param, Scalar):
            return numbers[param] if param.var in self._size_parameters else None
        return arrays[param].shape if param in arrays else None

    def _run(self, *values: int | float) -> None:
        library, address = self._library, None
        if library.workspace_parameters is not None:
            # Asked each time, since it depends on how many threads OpenMP would start now.
            needed = library.workspace_bytes(*[values[position] for position in library.workspace_parameters])
            own = self._workspace
            if getattr(own, "size", 0) < needed:
                own.size, own.memory = 0, None  # So that the old and the new are never held together.
                own.memory = _allocate(needed)
                own.size, own.address = needed, own.memory.ctypes.data
            address = own.address
        if status := library.entry(*values, address):
            raise ArgumentError(library.failure(status))

    def _without(self, empty: tuple[Var, ...]) -> Kernel:
        """Proofs take each size to be at least 1, so a size of 0 gets a kernel of its own, with no schedule."""
        if empty not in self._empty:
            try:
                self._empty[empty] = build(_specialised(self._program.original, empty), self.target, self._fma)
            except ProgramError as error:
                raise ArgumentError(f"the program cannot run where {empty[0].name} is 0: {error}") from None
        return self._empty[empty]

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[Any, ...]]:
        # One for this machine is built again for the machine that unpickles it.
        return Kernel, (self._program, None if self.target == Target.host() else self.target, self._fma)

    def __repr__(self) -> str:
        return (
            f"<kernel {self.func.name}({', '.join(param.name for param in self.func.params)}) for {self.target.name}>"
        )


def _plan_call(func: Func, *shapes: Shape | int | None) -> _Call:
    """From the shape of each array that is given, and the value of each scalar parameter that is a size."""
    pairs = list(zip(func.params, shapes))
    arrays = {p: shape for p, shape in pairs if isinstance(p, Buffer) and isinstance(shape, tuple)}
    given = {p.var: value for p, value in pairs if isinstance(p, Scalar) and isinstance(value, int)}
    sizes = arguments.read_sizes(func, arrays, given)
    lengths = [math.prod(shape) * p.dtype.bytes if isinstance(shape, tuple) else 0 for p, shape in pairs]
    return _Call(sizes, tuple(sizes[size] for size in trailing_sizes(func)), tuple(lengths))


def _allocate(size: int) -> Array:
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise ArgumentError(f"there is no memory for the kernel's temporaries, which need {size:,} bytes") from None


def _specialised(func: Func, zeros: Sequence[Var]) -> Func:
    values = dict.fromkeys(zeros, ZERO)
    body = clone((func.root,), values)
    params: list[Buffer | Scalar] = []
    for param in func.params:
        if isinstance(param, Buffer):
            params.append(resized := replace(param, dims=tuple(substitute(dim, values) for dim in param.dims)))
            body = reallocate(body, param, resized)
        elif param.var not in values:
            params.append(param)
    return replace(func, params=tuple(params), root=cast(Block, body[0]))
