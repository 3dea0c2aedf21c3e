"""TVMScript's operators and functions, with its implicit conversions."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

from tir.ir import build
from tir.ir.dtype import BOOL, FLOAT32, INDEX, INT32, INT64, DType, dtype_of
from tir.ir.errors import ProgramError
from tir.ir.expr import BINARY_LIBRARY_MATH, COMPARISONS, UNARY_LIBRARY_MATH, Buffer, Const, Expr, Op

Number: TypeAlias = int | float
Operand: TypeAlias = Expr | Number

MAX_LITERAL_BITS = 1100  # Enough for any float64 written out in full.
_NOT_FINITE = ("inf", "+inf", "-inf", "nan", "-nan")
_KEEP_NARROW = COMPARISONS | {Op.SHL, Op.SHR, Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR}
_UINT64 = dtype_of("uint64")
_LARGEST_FLOAT = {16: 65504.0, 32: 3.4028234663852886e38, 64: sys.float_info.max}
_ON_NUMBERS: dict[Op, Callable[[Any, Any], Number]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.POW: operator.pow,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.BIT_AND: operator.and_,
    Op.BIT_OR: operator.or_,
    Op.BIT_XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}


def describe(value: object) -> str:
    if isinstance(value, Buffer):
        return f"the buffer {value.name}"
    return f"a value of type {value.dtype}" if isinstance(value, Expr) else f"a {type(value).__name__}"


def to_dtype(name: object) -> DType:
    if not isinstance(name, str):
        raise ProgramError(f'expected a dtype such as "float32", not {describe(name)}')
    return dtype_of(name)


def to_int(value: object) -> int:
    if isinstance(value, Const) and value.dtype.is_integer:
        return value.lo
    if not isinstance(value, int):
        raise ProgramError(f"expected a constant integer, not {describe(value)}")
    return int(value)


def to_expr(value: object, beside: DType | None = None) -> Expr:
    """A bare number takes the type `beside` if that can hold it; otherwise int32, int64 or float32."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        return Const(value, BOOL)
    if not isinstance(value, int | float):
        raise ProgramError(f"expected a number or an expression, not {describe(value)}")
    if beside and beside.is_float:
        return build.const(value, beside.scalar)
    if isinstance(value, float):
        return build.const(value, FLOAT32)
    for dtype in (beside.scalar if beside and beside.is_integer else INT32, INT32, INT64, _UINT64):
        if dtype.lo <= value <= dtype.hi:
            return Const(value, dtype)
    raise ProgramError("the integer does not fit in 64 bits")


def to_index(value: object) -> Expr:
    if type(value) is int and INT64.lo <= value <= INT64.hi:
        return Const(value)
    return build.address(to_expr(value))


def to_condition(value: object) -> Expr:
    return build.cast(BOOL, to_expr(value))


def convert(dtype: DType, value: object) -> Expr:
    if isinstance(value, str) and dtype.is_float and value in _NOT_FINITE:
        value = float(value)
    if isinstance(value, int | float):
        return build.const(value, dtype)
    converted = build.cast(dtype, to_expr(value))
    return build.broadcast(converted, dtype.lanes) if dtype.lanes > 1 else converted


def _dominance(dtype: DType) -> tuple[bool, bool, bool, int, bool]:
    return dtype.is_float, dtype.kind == "index", dtype.is_integer, dtype.bits, dtype.kind == "uint"


def _literal_beside(number: object, other: object, keeps_narrow: bool) -> Expr:
    """As in TVM, arithmetic with a bare number widens a type of under 32 bits: uint8 + 1 is an int32."""
    if not isinstance(other, Expr):
        return to_expr(number)
    widens = other.dtype.bits < 32 and not keeps_narrow and other.dtype.is_float == isinstance(number, float)
    return to_expr(number, None if widens else other.dtype)


def unify(a: object, b: object, keeps_narrow: bool = False) -> tuple[Expr, Expr]:
    x = a if isinstance(a, Expr) else _literal_beside(a, b, keeps_narrow)
    y = b if isinstance(b, Expr) else _literal_beside(b, x, keeps_narrow)
    if x.dtype is y.dtype:
        return x, y
    dtype = max(x.dtype, y.dtype, key=_dominance)
    return build.cast(dtype, x), build.cast(dtype, y)


def binary(op: Op, a: object, b: object) -> Expr:
    if op is Op.AND or op is Op.OR:
        return build.binary(op, to_condition(a), to_condition(b))
    return build.binary(op, *unify(a, b, op in _KEEP_NARROW))


def infix(op: Op, a: object, b: object) -> Operand:
    """As `binary`, but two bare numbers give what they would in Python."""
    if not (isinstance(a, int | float) and isinstance(b, int | float) and op in _ON_NUMBERS):
        return binary(op, a, b)
    if op in (Op.POW, Op.SHL) and b > MAX_LITERAL_BITS:
        raise ProgramError("the constant is too large")
    try:
        result = _ON_NUMBERS[op](a, b)
    except (ArithmeticError, TypeError, ValueError) as problem:
        raise ProgramError(f"cannot compute this constant: {problem}") from None
    if isinstance(result, complex) or (isinstance(result, int) and result.bit_length() > MAX_LITERAL_BITS):
        raise ProgramError("the constant is too large, or is not real")
    return result


def negative(value: object) -> Operand:
    return -value if isinstance(value, int | float) else build.unary(Op.NEG, to_expr(value))


def logical_not(value: object) -> Expr:
    return build.unary(Op.NOT, to_condition(value))


def invert(value: object) -> Expr:
    expr = to_expr(value)
    return logical_not(expr) if expr.dtype.kind == "bool" else binary(Op.BIT_XOR, expr, build.const(-1, expr.dtype))


def select(op: Op, condition: object, true_value: object, false_value: object) -> Expr:
    return build.select(to_condition(condition), *unify(true_value, false_value), op)


def math_function(op: Op, value: object) -> Expr:
    expr = to_expr(value)
    keeps_integers = op in (Op.ABS, Op.FLOOR, Op.CEIL, Op.ROUND)
    return build.unary(op, expr if keeps_integers or expr.dtype.is_float else build.cast(FLOAT32, expr))


def _on_floats(op: Op, a: object, b: object) -> Expr:
    return build.binary(op, *[x if x.dtype.is_float else build.cast(FLOAT32, x) for x in unify(a, b)])


def _chain(op: Op, first: object, *others: object) -> Expr:
    return to_expr(reduce(partial(binary, op), others, first))


def _divide(a: object, b: object) -> Expr:
    x, y = unify(a, b)
    return build.binary(Op.DIV if x.dtype.is_float else Op.TRUNCDIV, x, y)


def _remainder(a: object, b: object) -> Expr:
    x, y = unify(a, b)
    return build.binary(Op.FMOD if x.dtype.is_float else Op.TRUNCMOD, x, y)


def _extreme(sign: int, name: object) -> Expr:
    dtype = to_dtype(name)
    if dtype.is_float:
        return build.const(sign * _LARGEST_FLOAT[dtype.bits], dtype)
    return build.const(dtype.hi if sign > 0 else dtype.lo, dtype)


def _infinity(dtype: object) -> Expr:
    if not to_dtype(dtype).is_float:
        raise ProgramError(f"{dtype} has no infinity")
    return build.const(math.inf, to_dtype(dtype))


def _lanes(count: object) -> int:
    if not 2 <= (lanes := to_int(count)) < 1000:
        raise ProgramError("a vector has from 2 to 999 lanes")
    return lanes


def _ramp(base: object, stride: object, lanes: object, dtype: object = INDEX) -> Expr:
    scalar = to_dtype(dtype)
    start, step = (to_index(value) if scalar is INDEX else convert(scalar, value) for value in (base, stride))
    if start.dtype.lanes > 1 or step.dtype.lanes > 1 or scalar is BOOL:
        raise ProgramError("Ramp needs a scalar base and stride")
    return build.ramp(start, step, _lanes(lanes))


def _shuffle(vectors: object, picks: object) -> Expr:
    if not (isinstance(vectors, list) and isinstance(picks, list) and len(vectors) in (1, 2)):
        raise ProgramError("Shuffle needs a list of one or two vectors, and a list of lanes")
    return build.shuffle(to_expr(vectors[0]), to_expr(vectors[-1]), [to_int(pick) for pick in picks])


def _float(value: object) -> Operand:
    if isinstance(value, str) and value in _NOT_FINITE:
        return float(value)
    return infix(Op.MUL, 1.0, value)


_BINARY_NAMES = {
    Op.ADD: ("Add", "add"),
    Op.SUB: ("Sub", "subtract"),
    Op.MUL: ("Mul", "multiply"),
    Op.FLOORDIV: ("FloorDiv", "floordiv", "indexdiv"),
    Op.FLOORMOD: ("FloorMod", "floormod", "indexmod"),
    Op.TRUNCDIV: ("truncdiv",),
    Op.SHL: ("shift_left",),
    Op.SHR: ("shift_right",),
    Op.BIT_AND: ("bitwise_and",),
    Op.BIT_OR: ("bitwise_or",),
    Op.BIT_XOR: ("bitwise_xor",),
    Op.POW: ("pow", "power"),
    Op.LT: ("LT",),
    Op.LE: ("LE",),
    Op.EQ: ("EQ",),
    Op.NE: ("NE",),
}
_CHAIN_NAMES = {Op.MIN: ("min", "Min"), Op.MAX: ("max", "Max"), Op.AND: ("And", "all"), Op.OR: ("Or", "any")}
_MATH = (
    Op.ABS,
    Op.FLOOR,
    Op.CEIL,
    Op.ROUND,
    Op.SQRT,
    Op.RSQRT,
    Op.EXP,
    Op.LOG,
    Op.TANH,
    Op.SIGMOID,
    Op.ERF,
    Op.SIN,
    Op.COS,
)

# The functions whose `dtype` argument counts. Older text passes one to the others as well.
TAKE_DTYPE = frozenset({"Cast", "cast", "reinterpret", "Ramp", "ramp", "min_value", "max_value", "infinity", "const"})
FUNCTIONS: dict[str, Callable[..., Operand]] = {
    **{name: partial(binary, op) for op, names in _BINARY_NAMES.items() for name in names},
    **{name: partial(_chain, op) for op, names in _CHAIN_NAMES.items() for name in names},
    **{op.value: partial(math_function, op) for op in _MATH + UNARY_LIBRARY_MATH},
    **{op.value: partial(_on_floats, op) for op in BINARY_LIBRARY_MATH},
    **dict.fromkeys(("Mod", "truncmod"), _remainder),
    "fabs": partial(math_function, Op.ABS),
    "nearbyint": partial(math_function, Op.ROUND),
    "Select": partial(select, Op.SELECT),
    "if_then_else": lambda cond, t, f: select(Op.IF_THEN_ELSE, cond, t, f),
    "Div": _divide,
    "div": _divide,
    "GT": lambda a, b: binary(Op.LT, b, a),
    "GE": lambda a, b: binary(Op.LE, b, a),
    "Not": logical_not,
    "bitwise_not": invert,
    "ceildiv": lambda a, b: binary(Op.FLOORDIV, binary(Op.ADD, a, infix(Op.SUB, b, 1)), b),
    "likely": to_condition,
    "Cast": lambda dtype, value: convert(to_dtype(dtype), value),
    "cast": lambda value, dtype: convert(to_dtype(dtype), value),
    "const": lambda value, dtype=None: to_expr(value) if dtype is None else convert(to_dtype(dtype), value),
    "IntImm": lambda dtype, value: convert(to_dtype(dtype), value),
    "FloatImm": lambda dtype, value: convert(to_dtype(dtype), value),
    "reinterpret": lambda dtype, value: build.reinterpret(to_dtype(dtype), to_expr(value)),
    "min_value": lambda dtype: _extreme(-1, dtype),
    "max_value": lambda dtype: _extreme(1, dtype),
    "infinity": _infinity,
    "undef": lambda dtype="int32": convert(to_dtype(dtype), 0),
    "Ramp": _ramp,
    "ramp": _ramp,
    "Broadcast": lambda value, lanes: build.broadcast(to_expr(value), _lanes(lanes)),
    "broadcast": lambda value, lanes: build.broadcast(to_expr(value), _lanes(lanes)),
    "Shuffle": _shuffle,
    "float": _float,
}
