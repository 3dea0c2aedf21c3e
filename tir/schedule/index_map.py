"""Maps from old indices to new ones, as the layout primitives take them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tir.ir import build
from tir.ir.dtype import FLOAT32, INDEX
from tir.ir.errors import ProgramError, ScheduleError
from tir.ir.expr import ONE, Buffer, Expr, Var
from tir.ir.index import simplify
from tir.ir.visit import substitute
from tir.script.operators import to_expr
from tir.script.symbol import Symbol, unwrapped


@dataclass(frozen=True, eq=False)
class IndexMap:
    variables: tuple[Var, ...]
    indices: tuple[Expr, ...]
    inverse: IndexMap | None = None  # A claim, kept for the trace; never trusted.

    def __call__(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        values = dict(zip(self.variables, indices, strict=True))
        return tuple(simplify(substitute(index, values)) for index in self.indices)

    @staticmethod
    def from_func(
        function: Callable[..., Any], ndim: int | None = None, inverse_index_map: Callable[..., Any] | None = None
    ) -> IndexMap:
        """Calls `function` on symbolic indices. `ndim` is needed only if it takes `*indices`."""
        try:
            parameters = inspect.signature(function).parameters.values()
            names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL and p.default is p.empty]
            for rest in [p for p in parameters if p.kind is p.VAR_POSITIONAL]:
                names += [f"{rest.name}_{n}" for n in range((ndim or 0) - len(names))]
            variables = tuple(Var(name) for name in names)
            result = function(*map(Symbol, variables))
            indices = tuple(map(_expr, result if isinstance(result, tuple | list) else [result]))
        except (TypeError, ValueError, ProgramError) as error:
            raise ScheduleError(f"cannot read the index map: {error}") from None
        inverse = inverse_index_map and IndexMap.from_func(inverse_index_map, len(indices))
        return IndexMap(variables, indices, inverse)


def named_buffer(name: str, rank: int) -> Buffer:
    """What a loaded padding value reads. It stands for the buffer of that name which is being laid out."""
    return Buffer(name, (ONE,) * rank, FLOAT32)


def _expr(value: object) -> Expr:
    """Integers are exact. Anything else stays as it is, for a map that gives a padding value."""
    expr = to_expr(unwrapped(value))
    return build.cast(INDEX, expr) if expr.dtype.is_integer else expr
