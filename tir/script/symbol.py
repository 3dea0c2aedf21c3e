"""Expressions with Python's operators, for programs and index maps that are written as lambdas."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from tir.ir.errors import ProgramError
from tir.ir.expr import Expr, Op
from tir.script import operators
from tir.script.expressions import within_limits

_LOGICAL = {Op.BIT_AND: Op.AND, Op.BIT_OR: Op.OR}


def unwrapped(value: object) -> object:
    """The `Expr` of a symbol; a plain Python number for numpy's."""
    if isinstance(value, Symbol):
        return value.expr
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def combined(op: Op, a: object, b: object) -> Symbol:
    """As in numpy, a Python number takes the type of the value beside it, and `&` and `|` join conditions."""
    x, y = operators.unify(unwrapped(a), unwrapped(b), keeps_narrow=True)
    return Symbol(operators.binary(_LOGICAL.get(op, op) if x.dtype.kind == "bool" else op, x, y))


def _forward(op: Op) -> Callable[[Symbol, object], Symbol]:
    return lambda a, b: combined(op, a, b)


def _reflected(op: Op) -> Callable[[Symbol, object], Symbol]:
    return lambda a, b: combined(op, b, a)


class Symbol:
    __slots__ = ("expr",)
    __array_ufunc__ = None  # So that numpy's scalars leave `np.float32(2) * symbol` to us.

    def __init__(self, expr: Expr) -> None:
        self.expr = within_limits(expr)

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    def astype(self, dtype: Any) -> Symbol:
        return Symbol(operators.convert(operators.to_dtype(dtype_name(dtype)), self.expr))

    __add__ = _forward(Op.ADD)
    __sub__, __rsub__ = _forward(Op.SUB), _reflected(Op.SUB)
    __mul__, __rmul__ = _forward(Op.MUL), _reflected(Op.MUL)
    __truediv__, __rtruediv__ = _forward(Op.DIV), _reflected(Op.DIV)
    __floordiv__, __rfloordiv__ = _forward(Op.FLOORDIV), _reflected(Op.FLOORDIV)
    __mod__, __rmod__ = _forward(Op.FLOORMOD), _reflected(Op.FLOORMOD)
    __lshift__, __rlshift__ = _forward(Op.SHL), _reflected(Op.SHL)
    __rshift__, __rrshift__ = _forward(Op.SHR), _reflected(Op.SHR)
    __and__, __rand__ = _forward(Op.BIT_AND), _reflected(Op.BIT_AND)
    __or__, __ror__ = _forward(Op.BIT_OR), _reflected(Op.BIT_OR)
    __xor__, __rxor__ = _forward(Op.BIT_XOR), _reflected(Op.BIT_XOR)
    __lt__, __gt__ = _forward(Op.LT), _reflected(Op.LT)
    __le__, __ge__ = _forward(Op.LE), _reflected(Op.LE)
    __eq__, __ne__ = _forward(Op.EQ), _forward(Op.NE)  # type: ignore[assignment]
    __rpow__ = _reflected(Op.POW)

    def __radd__(self, other: object) -> Symbol:
        starts_a_sum = type(other) is int and other == 0  # Python's own `sum` starts from 0.
        return self if starts_a_sum else combined(Op.ADD, other, self)

    def __pow__(self, exponent: object) -> Symbol:
        return self * self if type(exponent) is int and exponent == 2 else combined(Op.POW, self, exponent)

    def __neg__(self) -> Symbol:
        return Symbol(operators.to_expr(operators.negative(self.expr)))

    def __invert__(self) -> Symbol:
        return Symbol(operators.invert(self.expr))

    def __abs__(self) -> Symbol:
        return Symbol(operators.to_expr(operators.FUNCTIONS["abs"](self.expr)))

    def __bool__(self) -> bool:
        raise ProgramError(
            f"{self} is not known yet: use &, |, ~, te.where and te.maximum for and, or, not, if and max"
        )

    def __float__(self) -> float:
        raise ProgramError(f"{self} is not known yet: use te.exp and its like, not those of math, and .astype")

    def __repr__(self) -> str:
        return repr(self.expr)


def dtype_name(dtype: Any) -> object:
    """numpy's dtypes and scalar types by name; anything else as it is."""
    return getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype)
