"""A compiled program that Python can call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, cast

from tir.codegen import arguments
from tir.codegen.arguments import Array
from tir.codegen.direct_call import direct_call
from tir.codegen.library import compiled
from tir.codegen.program import Program, Snapshot, outputs_of, trailing_sizes
from tir.codegen.target import Target
from tir.ir.errors import ArgumentError, ProgramError
from tir.ir.expr import ZERO, Buffer, Var
from tir.ir.stmt import Block, Func, Scalar
from tir.ir.visit import clone, reallocate, substitute


def build(program: Program, target: Target | None = None, fma: bool = True) -> Kernel:
    """Compiles a function or a schedule, or finds it in the cache. Without `fma`, every product is rounded."""
    return Kernel(Snapshot.of(program), target, fma)


class Kernel:
    """Call it with an argument for each parameter, and it writes its outputs in place.

    Call it with only its inputs, and it returns the outputs: one array, or a tuple of several.
    """

    def __init__(self, program: Snapshot, target: Target | None, fma: bool) -> None:
        self.func = func = program.func
        self.target = target or Target.host()
        self._program, self._fma = program, fma
        self._library = compiled(program, self.target, fma)
        self._call_directly = direct_call(func, self._library)
        self._sizes_for = lru_cache(256)(lambda shapes, given: arguments.read_sizes(func, dict(shapes), dict(given)))
        self._empty: dict[tuple[Var, ...], Kernel] = {}

    @property
    def source(self) -> str:
        """The C that it was compiled from."""
        return self._library.source

    def __call__(self, *args: Any) -> Any:
        if self._call_directly(args):
            return None
        return self._call_through_copies(args) if len(args) == len(self.func.params) else self._call_with_inputs(args)

    def _call_through_copies(self, args: Sequence[Any]) -> Any:
        given = dict(zip(self.func.params, args))
        arrays, numbers, sizes = self._checked(given)
        if empty := tuple(size for size, value in sizes.items() if value == 0):
            return self._without(empty)(*[arg for p, arg in given.items() if getattr(p, "var", None) not in empty])
        outputs = outputs_of(self.func)
        dense = arguments.dense_and_distinct(arrays, outputs)
        values = [dense[param].ctypes.data if isinstance(param, Buffer) else numbers[param] for param in given]
        self._library.run(*values, *[sizes[size] for size in trailing_sizes(self.func)])
        for buffer in outputs:
            if dense[buffer] is not arrays[buffer]:
                arrays[buffer][...] = dense[buffer]
        return None

    def _call_with_inputs(self, args: Sequence[Any]) -> Array | tuple[Array, ...]:
        params, results = self.func.params, self._results
        inputs = [param for param in params if param not in results]
        if len(args) != len(inputs):
            alone = f", or only its inputs ({', '.join(param.name for param in inputs)})" if results else ""
            names = ", ".join(param.name for param in params)
            raise ArgumentError(f"the kernel takes {len(params)} arguments ({names}){alone}, but was given {len(args)}")
        given = dict(zip(inputs, args))
        *_, sizes = self._checked(given)
        for buffer in results:
            given[buffer] = arguments.aligned_zeros(arguments.shape_at(buffer, sizes), str(buffer.dtype))
        self(*[given[param] for param in params])
        outputs: list[Array] = [given[buffer] for buffer in results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @cached_property
    def _results(self) -> list[Buffer]:
        return arguments.results_of(self.func)

    def _checked(
        self, given: dict[Buffer | Scalar, Any]
    ) -> tuple[dict[Buffer, Array], dict[Scalar, int | float], dict[Var, int]]:
        outputs = outputs_of(self.func)
        arrays = {p: arguments.as_array(p, arg, p in outputs) for p, arg in given.items() if isinstance(p, Buffer)}
        numbers = {p: arguments.as_number(p, arg) for p, arg in given.items() if isinstance(p, Scalar)}
        shapes = tuple([(buffer, array.shape) for buffer, array in arrays.items()])
        sizes = tuple([(p.var, value) for p, value in numbers.items() if p.var in self.func.sizes])
        return arrays, numbers, self._sizes_for(shapes, sizes)

    def _without(self, empty: tuple[Var, ...]) -> Kernel:
        """Proofs take each size to be at least 1, so a size of 0 gets a kernel of its own, with no schedule."""
        if empty not in self._empty:
            try:
                self._empty[empty] = build(_specialised(self._program.original, empty), self.target, self._fma)
            except ProgramError as error:
                raise ArgumentError(f"the program cannot run where {empty[0].name} is 0: {error}") from None
        return self._empty[empty]

    def __reduce__(self) -> tuple[type[Kernel], tuple[Any, ...]]:
        # One for this machine is built again for the machine that unpickles it.
        return Kernel, (self._program, None if self.target == Target.host() else self.target, self._fma)

    def __repr__(self) -> str:
        return f"<kernel {self.func.name}({', '.join(p.name for p in self.func.params)}) for {self.target.name}>"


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
