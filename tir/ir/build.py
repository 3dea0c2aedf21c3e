"""Constructors of expressions. They check types, fold integer constants and keep one canonical form.

In that form, int32 and int64 arithmetic on loop variables, sizes and constants is exact `index` arithmetic under
a single cast, wherever that cannot change the value. Float arithmetic is never touched.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence

from tir.ir.dtype import BOOL, INDEX, INT32, INT64, DType
from tir.ir.errors import ProgramError
from tir.ir.expr import (
    BINARY_LIBRARY_MATH,
    COMPARISONS,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    exact_bounds,
)
from tir.ir.limits import MAX_SIZE_INT32

_RING = frozenset({Op.ADD, Op.SUB, Op.MUL})
_INDEX_OPS = _RING | COMPARISONS | {Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX}
_BITWISE = frozenset({Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR})
_INTEGER_ONLY = _BITWISE | {Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD, Op.SHL, Op.SHR}
_FLOAT_ONLY = frozenset({Op.DIV, Op.POW, *BINARY_LIBRARY_MATH})
_FOLD: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.FLOORMOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}


def const(value: int | float, dtype: DType) -> Expr:
    """`value` converted to `dtype`, in every lane."""
    scalar = dtype.scalar
    if scalar.is_float:
        value = _rounded(value, scalar.bits)
    elif scalar is BOOL:
        value = value != 0
    elif isinstance(value, float):
        value = 0 if math.isnan(value) else int(min(max(value, scalar.lo), scalar.hi))
    else:
        value = scalar.wrap(value)
    return broadcast(Const(value, scalar), dtype.lanes)


def _rounded(value: int | float, bits: int) -> float:
    code = {16: "<e", 32: "<f", 64: "<d"}[bits]
    try:
        return float(struct.unpack(code, struct.pack(code, float(value)))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def as_expr(value: Expr | int) -> Expr:
    return Const(value) if isinstance(value, int) else value


def is_op(expr: Expr, op: Op) -> bool:
    return isinstance(expr, Apply) and expr.op is op


def fits(expr: Expr, dtype: DType) -> bool:
    """Is every value of an integer expression a value of `dtype`?"""
    if dtype.lo <= expr.lo and expr.hi <= dtype.hi:
        return True
    if dtype is not INT64 or expr.dtype is not INDEX or expr.depth > 50:
        return False
    # Sizes count elements of real arrays, so their products fit in 64 bits. Only large constants can overflow.
    lo, hi = _bounds_at_modest_sizes(expr)
    return dtype.lo <= lo and hi <= dtype.hi


def _bounds_at_modest_sizes(expr: Expr) -> tuple[int, int]:
    if isinstance(expr, Var) and expr.lo > INT32.lo and expr.hi >= MAX_SIZE_INT32 // 1024:
        return expr.lo, 1 << 15
    if isinstance(expr, Apply) and expr.op in _INDEX_OPS:
        return exact_bounds(expr.op, [_bounds_at_modest_sizes(arg) for arg in expr.args]) or (expr.lo, expr.hi)
    return expr.lo, expr.hi


def _under_cast(expr: Expr) -> Expr | None:
    """The index expression that an int32 or int64 expression equals modulo its width, if it has one."""
    if isinstance(expr, Const):
        return Const(expr.lo)
    if isinstance(expr, Apply) and expr.op is Op.CAST and expr.args[0].dtype is INDEX:
        return expr.args[0]
    return None


def cast(dtype: DType, value: Expr) -> Expr:
    """`value` converted to `dtype`, whose lanes are ignored."""
    dtype = dtype.with_lanes(value.dtype.lanes)
    if dtype is value.dtype:
        return value
    # An integer too large for a double would be rounded twice.
    if isinstance(value, Const) and not (dtype.is_float and abs(value.lo) > 1 << 53):
        return const(value.value, dtype)
    if isinstance(value, Apply) and value.op is Op.CAST and dtype.is_integer and value.dtype.is_integer:
        inner = value.args[0]
        if inner.dtype.is_integer and fits(inner, value.dtype):
            return cast(dtype, inner)
    return Apply(Op.CAST, (value,), dtype)


def address(value: Expr) -> Expr:
    """An integer as an index, extent or binding. One that is in bounds cannot have wrapped, so it is exact."""
    if value.dtype.is_float:
        raise ProgramError(f"an index must be an integer, not {value.dtype}")
    exact = _under_cast(value) if value.dtype is INT32 or value.dtype is INT64 else None
    if exact is not None and not exact.has_load and (fits(exact, value.dtype) or _has_size(exact)):
        return exact
    return cast(INDEX, value)


def _has_size(expr: Expr) -> bool:
    return any(var.hi >= MAX_SIZE_INT32 // 1024 for var in expr.vars)


def binary(op: Op, a: Expr, b: Expr) -> Expr:
    """An operator on two values of one scalar type. A scalar beside a vector is broadcast."""
    dtype = a.dtype
    if dtype is not b.dtype:
        a, b = _same_lanes(a, b)
        dtype = a.dtype
        if dtype is not b.dtype:
            raise ProgramError(f"{op.value} needs operands of one type, not {dtype} and {b.dtype}")
    if dtype is INDEX and op in _INDEX_OPS:
        return _index_binary(op, a, b)
    if op is Op.AND or op is Op.OR:
        return _logical(op, a, b)
    if dtype.is_float:
        if op in _INTEGER_ONLY:
            raise ProgramError(f"{op.value} needs integers, not {dtype}")
    elif op in _FLOAT_ONLY:
        raise ProgramError(f"{op.value} needs floats, not {dtype}" + ("; use // for integers" * (op is Op.DIV)))
    elif dtype.kind == "bool":
        if op not in COMPARISONS and op not in _BITWISE and op is not Op.MIN and op is not Op.MAX:
            raise ProgramError(f"{op.value} needs numbers, not bool")
    elif isinstance(a, Const) and isinstance(b, Const) and op in _FOLD:
        return const(_FOLD[op](a.lo, b.lo), BOOL if op in COMPARISONS else dtype)
    elif (dtype is INT32 or dtype is INT64) and (exact := _exact_binary(op, a, b)) is not None:
        return exact
    return Apply(op, (a, b), BOOL.with_lanes(dtype.lanes) if op in COMPARISONS else dtype)


def _exact_binary(op: Op, a: Expr, b: Expr) -> Expr | None:
    x, y, dtype = _under_cast(a), _under_cast(b), a.dtype
    if x is None or y is None:
        return None
    if op not in _RING and not (fits(x, dtype) and fits(y, dtype)):
        return None
    if op in _INDEX_OPS:
        exact = _index_binary(op, x, y)
    elif op in (Op.TRUNCDIV, Op.TRUNCMOD) and x.lo >= 0 and y.lo >= 0:
        exact = _index_binary(Op.FLOORDIV if op is Op.TRUNCDIV else Op.FLOORMOD, x, y)
    elif op in (Op.SHL, Op.SHR) and isinstance(y, Const):
        exact = _index_binary(Op.MUL if op is Op.SHL else Op.FLOORDIV, x, Const(1 << y.lo % dtype.bits))
    elif op is Op.BIT_AND and isinstance(y, Const) and y.lo >= 0 and y.lo & (y.lo + 1) == 0:
        exact = _index_binary(Op.FLOORMOD, x, Const(y.lo + 1))
    else:
        return None
    if op in COMPARISONS:
        return exact
    return cast(dtype, exact) if fits(exact, INT64) else None


def _index_binary(op: Op, a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const):
        if isinstance(a, Const):
            return Const(int(_FOLD[op](a.lo, b.lo)), BOOL if op in COMPARISONS else INDEX)
        if (b is ZERO and (op is Op.ADD or op is Op.SUB)) or (b is ONE and (op is Op.MUL or op is Op.FLOORDIV)):
            return a
    elif (a is ZERO and op is Op.ADD) or (a is ONE and op is Op.MUL):
        return b
    return Apply(op, (a, b), BOOL if op in COMPARISONS else INDEX)


def _logical(op: Op, a: Expr, b: Expr) -> Expr:
    if a.dtype.kind != "bool":
        raise ProgramError(f"{op.value} needs conditions, not {a.dtype}")
    neutral, decisive = (TRUE, FALSE) if op is Op.AND else (FALSE, TRUE)
    if a is decisive or b is neutral or a is b:
        return a
    return b if a is neutral or b is decisive else Apply(op, (a, b), a.dtype)


def _same_lanes(*values: Expr) -> list[Expr]:
    lanes = max(value.dtype.lanes for value in values)
    return [broadcast(value, lanes) for value in values]


def unary(op: Op, value: Expr) -> Expr:
    """`not`, negation or a math function."""
    dtype = value.dtype
    if op is Op.NOT:
        if dtype.kind != "bool":
            raise ProgramError(f"not needs a condition, not {dtype}")
        return Const(1 - value.lo, BOOL) if isinstance(value, Const) else Apply(op, (value,), dtype)
    if op is Op.NEG:
        if not dtype.is_float:
            return binary(Op.SUB, const(0, dtype), value)
        if isinstance(value, Const):
            return Const(-value.value, dtype)
    elif not dtype.is_float:
        if op in (Op.FLOOR, Op.CEIL, Op.ROUND):
            return value
        if op is not Op.ABS or not dtype.is_integer:
            raise ProgramError(f"{op.value} needs a float, not {dtype}")
    return Apply(op, (value,), dtype)


def select(condition: Expr, a: Expr, b: Expr, op: Op = Op.SELECT) -> Expr:
    """SELECT or IF_THEN_ELSE. A scalar condition may choose between vectors."""
    if condition.dtype.lanes > 1:
        condition, a, b = _same_lanes(condition, a, b)
    a, b = _same_lanes(a, b)
    if condition.dtype.kind != "bool" or a.dtype is not b.dtype:
        raise ProgramError(f"{op.value} needs a condition and two values of one type")
    if isinstance(condition, Const):
        return a if condition.lo else b
    if a.dtype is INT32 or a.dtype is INT64:
        x, y = _under_cast(a), _under_cast(b)
        if x is not None and y is not None and not condition.has_load:
            return cast(a.dtype, Apply(op, (condition, x, y), INDEX))
    return Apply(op, (condition, a, b), a.dtype)


def load(buffer: Buffer, indices: Sequence[Expr | int]) -> Load:
    if len(indices) != len(buffer.dims):
        raise ProgramError(f"{buffer.name} has {len(buffer.dims)} dimensions but is given {len(indices)} indices")
    return Load(buffer, tuple(map(as_expr, indices)))


def reinterpret(dtype: DType, value: Expr) -> Expr:
    if dtype.bits * dtype.lanes != value.dtype.bits * value.dtype.lanes or "bool" in (dtype.kind, value.dtype.kind):
        raise ProgramError(f"cannot reinterpret {value.dtype} as {dtype}")
    return value if dtype is value.dtype else Apply(Op.REINTERPRET, (value,), dtype)


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.dtype.lanes == lanes:
        return value
    if value.dtype.lanes != 1:
        raise ProgramError(f"cannot mix vectors of {value.dtype.lanes} and {lanes} lanes")
    return Apply(Op.BROADCAST, (value,), value.dtype.with_lanes(lanes))


def ramp(base: Expr, stride: Expr, lanes: int) -> Expr:
    return base if lanes == 1 else Apply(Op.RAMP, (base, stride), base.dtype.with_lanes(lanes))


def shuffle(a: Expr, b: Expr, picks: Sequence[int]) -> Expr:
    if a.dtype is not b.dtype or not all(0 <= pick < 2 * a.dtype.lanes for pick in picks):
        raise ProgramError("Shuffle needs two vectors of one type, and lanes that they have")
    return Apply(Op.SHUFFLE, (a, b, *map(Const, picks)), a.dtype.with_lanes(len(picks)))


def with_args(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` over other operands, which may be vectors where the old ones were scalars."""
    if args == expr.args:
        return expr
    if isinstance(expr, Load):
        return Load(expr.buffer, args)
    assert isinstance(expr, Apply)
    op = expr.op
    if op is Op.CAST:
        return cast(expr.dtype, args[0])
    if op is Op.SELECT or op is Op.IF_THEN_ELSE:
        return select(args[0], args[1], args[2], op)
    if op is Op.REINTERPRET:
        lanes = expr.dtype.lanes * args[0].dtype.lanes // expr.args[0].dtype.lanes
        return reinterpret(expr.dtype.with_lanes(lanes), args[0])
    if op is Op.RAMP or op is Op.BROADCAST or op is Op.SHUFFLE:
        return Apply(op, args, expr.dtype)
    return binary(op, args[0], args[1]) if len(args) == 2 else unary(op, args[0])


def _on_indices(op: Op) -> Callable[[Expr | int, Expr | int], Expr]:
    return lambda a, b: binary(op, as_expr(a), as_expr(b))


# Shorthands that also take Python ints, as indices.
add, sub, mul = _on_indices(Op.ADD), _on_indices(Op.SUB), _on_indices(Op.MUL)
floordiv, floormod = _on_indices(Op.FLOORDIV), _on_indices(Op.FLOORMOD)
minimum, maximum = _on_indices(Op.MIN), _on_indices(Op.MAX)
lt, le, eq, ne = _on_indices(Op.LT), _on_indices(Op.LE), _on_indices(Op.EQ), _on_indices(Op.NE)


def ceildiv(a: Expr | int, b: Expr | int) -> Expr:
    return floordiv(add(a, sub(b, 1)), b)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = binary(Op.AND, result, condition)
    return result


def any_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = FALSE
    for condition in conditions:
        result = binary(Op.OR, result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The operands of a chain of `and`, in order; none for TRUE."""
    found, pending = [], [condition]
    while pending:
        part = pending.pop()
        if is_op(part, Op.AND):
            pending += reversed(part.args)
        elif part is not TRUE:
            found.append(part)
    return found


def negate(condition: Expr) -> Expr:
    """`not condition`, pushed into integer comparisons."""
    if isinstance(condition, Apply) and condition.depth < 100:
        op, args = condition.op, condition.args
        if op is Op.NOT:
            return args[0]
        if op is Op.AND or op is Op.OR:
            return binary(Op.OR if op is Op.AND else Op.AND, negate(args[0]), negate(args[1]))
        if op is Op.EQ or op is Op.NE:
            return binary(Op.NE if op is Op.EQ else Op.EQ, *args)
        if op in COMPARISONS and not args[0].dtype.is_float:
            return binary(Op.LE if op is Op.LT else Op.LT, args[1], args[0])
    return unary(Op.NOT, condition)
