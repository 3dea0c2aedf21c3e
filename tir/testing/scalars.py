"""The meaning of each operator on Python numbers, for the interpreter."""

from __future__ import annotations

import math
import operator
import re
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tir.ir.dtype import DType
from tir.ir.expr import LIBRARY_MATH, Op

Function = Callable[..., Any]


@cache
def narrowing(dtype: DType) -> Function | None:
    """Rounds or wraps an exact or double result to `dtype`; None if there is nothing to do."""
    if dtype.kind in ("index", "bool") or dtype == "float64":
        return None
    if dtype.is_integer:
        lo, count = dtype.lo, 1 << dtype.bits
        return lambda x: (x - lo) % count + lo
    layout = struct.Struct("<f" if dtype.bits == 32 else "<e")
    pack, unpack = layout.pack, layout.unpack

    def rounded(x: float) -> Any:
        try:
            return unpack(pack(x))[0]
        except OverflowError:
            return math.copysign(math.inf, x)

    return rounded


def _ieee(quick: Function, careful: Function) -> Function:
    """Python raises where IEEE gives an infinity or a NaN; numpy does not."""

    def function(*args: float) -> Any:
        try:
            return quick(*args)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(careful(*args))

    return function


def _truncdiv(a: int, b: int) -> int:
    return 0 if b == 0 else a // b if (a < 0) == (b < 0) else -(-a // b)


def _to_integral(rounding: Callable[[float], int]) -> Function:
    return lambda x: math.copysign(rounding(x), x) if math.isfinite(x) else x


_divide, _sqrt, _exp = _ieee(operator.truediv, np.divide), _ieee(math.sqrt, np.sqrt), _ieee(math.exp, np.exp)
_EXACT: dict[Op, Function] = {
    Op.MIN: lambda a, b: a if a < b or a != a else b,
    Op.MAX: lambda a, b: a if a > b or a != a else b,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.NOT: operator.not_,
    Op.NEG: operator.neg,
    Op.BIT_AND: operator.and_,
    Op.BIT_OR: operator.or_,
    Op.BIT_XOR: operator.xor,
    Op.FLOORMOD: lambda a, b: a % b if b else 0,
    Op.TRUNCMOD: lambda a, b: a - _truncdiv(a, b) * b if b else 0,
    Op.SELECT: lambda condition, a, b: a if condition else b,
    Op.FLOOR: _to_integral(math.floor),
    Op.CEIL: _to_integral(math.ceil),
    Op.ROUND: _to_integral(round),
}
_NARROWED: dict[Op, Function] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: _divide,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.TRUNCDIV: _truncdiv,
    Op.ABS: abs,
    Op.SQRT: _sqrt,
    Op.RSQRT: lambda x: _divide(1.0, _sqrt(x)),
    Op.EXP: _exp,
    Op.LOG: _ieee(math.log, np.log),
    Op.TANH: math.tanh,
    Op.SIGMOID: lambda x: _exp(x) / (1.0 + _exp(x)) if x < 0 else 1.0 / (1.0 + _exp(-x)),
    Op.ERF: math.erf,
    Op.SIN: _ieee(math.sin, np.sin),
    Op.COS: _ieee(math.cos, np.cos),
    Op.POW: _ieee(math.pow, np.power),
    **{op: _ieee(getattr(math, op.value), getattr(np, re.sub("^a", "arc", op.value))) for op in LIBRARY_MATH},
}


def operation(op: Op, dtype: DType) -> tuple[Function, Function | None]:
    """The operator whose result has the scalar type `dtype`, and what must then be applied to that result."""
    if op in _EXACT:
        return _EXACT[op], None
    bits = dtype.bits
    if op is Op.SHL:
        return (lambda a, b: a << b % bits), narrowing(dtype)
    if op is Op.SHR:
        return (lambda a, b: a >> b % bits), None
    return _NARROWED[op], narrowing(dtype)


@cache
def conversion(source: DType, target: DType) -> Function:
    narrow = narrowing(target)
    if target.kind == "bool":
        return lambda x: x != 0
    if target.is_float:
        if target.bits == 32 and source.is_integer and source.bits == 64:  # Through a double, it would round twice.
            return lambda x: float(np.array(x, np.int64 if x < 0 else np.uint64).astype(np.float32))
        return (lambda x: narrow(float(x))) if narrow else float
    if source.is_float:
        lo, hi = target.lo, target.hi
        return lambda x: 0 if x != x else lo if x <= lo else hi if x >= hi else int(x)
    return narrow or int


def numpy_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype("int64" if dtype.kind == "index" else str(dtype.scalar))
