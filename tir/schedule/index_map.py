"""Maps from old indices to new ones, as the layout primitives take them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.errors import ProgramError, ScheduleError
from tir.ir.expr import Const, Expr, Op, Var
from tir.ir.index import simplify
from tir.ir.visit import substitute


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
            result = function(*map(_Symbol, variables))
            indices = tuple(map(_expr, result if isinstance(result, tuple | list) else [result]))
        except (TypeError, ValueError, ProgramError) as error:
            raise ScheduleError(f"cannot read the index map: {error}") from None
        inverse = inverse_index_map and IndexMap.from_func(inverse_index_map, len(indices))
        return IndexMap(variables, indices, inverse)


def _expr(value: Any) -> Expr:
    if isinstance(value, _Symbol):
        return value.expr
    if isinstance(value, Expr):
        return build.cast(INDEX, value)
    return Const(operator.index(value))


def _operator(op: Op, reflected: bool = False) -> Callable[[_Symbol, object], _Symbol]:
    return lambda a, b: _Symbol(build.binary(op, *map(_expr, (b, a) if reflected else (a, b))))


@dataclass(frozen=True)
class _Symbol:
    expr: Expr

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, True)
    __floordiv__, __mod__ = _operator(Op.FLOORDIV), _operator(Op.FLOORMOD)

    def __neg__(self) -> _Symbol:
        return _Symbol(build.sub(0, self.expr))
