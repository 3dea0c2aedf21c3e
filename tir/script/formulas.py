"""Functions of TVMScript that the IR lacks, each as a formula of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable

from tir.ir import build
from tir.ir.dtype import FLOAT32, FLOAT64, INT32, INT64, dtype_of
from tir.ir.errors import ProgramError
from tir.ir.expr import Expr, Op
from tir.script.operators import binary, convert, math_function, select, to_expr


def _in_float64(formula: Callable[[Expr], Expr]) -> Callable[[object], Expr]:
    """The extra digits absorb the rounding of the formula's steps."""

    def function(x: object) -> Expr:
        expr = to_expr(x)
        return build.cast(expr.dtype if expr.dtype.is_float else FLOAT32, formula(build.cast(FLOAT64, expr)))

    return function


def _truncated(x: object) -> Expr:
    return select(Op.SELECT, binary(Op.LT, x, 0), math_function(Op.CEIL, x), math_function(Op.FLOOR, x))


def _unsigned(value: object, name: str) -> Expr:
    expr = to_expr(value)
    if not expr.dtype.is_integer:
        raise ProgramError(f"{name} needs an integer, not {expr.dtype}")
    return build.cast(dtype_of(f"uint{expr.dtype.bits}"), expr)


def _set_bits(value: object) -> Expr:
    """Counts within pairs, then fours, then bytes, and adds the bytes up with one product."""
    x = _unsigned(value, "popcount")
    dtype = x.dtype
    for shift, pattern in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        mask = build.const(dtype.hi // 255 * pattern, dtype)
        x = binary(Op.ADD, binary(Op.BIT_AND, x, mask), binary(Op.BIT_AND, binary(Op.SHR, x, shift), mask))
    total = binary(Op.MUL, x, build.const(dtype.hi // 255, dtype))
    return build.cast(to_expr(value).dtype, binary(Op.SHR, total, dtype.bits - 8))


def _leading_zeros(value: object) -> Expr:
    x = _unsigned(value, "clz")
    length = _bit_length(x)
    if x.dtype.bits == 64:
        high = binary(Op.SHR, x, 32)
        length = select(Op.SELECT, binary(Op.EQ, high, 0), length, binary(Op.ADD, _bit_length(high), 32))
    return binary(Op.SUB, x.dtype.bits, length)


def _bit_length(x: Expr) -> Expr:
    """Of the low 32 bits. It is in the exponent of `x + 1/2`, which a double holds exactly."""
    shifted = binary(Op.ADD, build.cast(FLOAT64, build.cast(dtype_of("uint32"), x)), 0.5)
    exponent = binary(Op.SHR, build.reinterpret(INT64.with_lanes(x.dtype.lanes), shifted), 52)
    return binary(Op.SUB, build.cast(INT32, exponent), 1022)


def _fixed_point_product(x: object, y: object, left: object, right: object, fraction_bits: object) -> Expr:
    """`x * y * 2^(left - right - fraction_bits)` in 64 bits, rounded half up."""
    shift = convert(INT64, binary(Op.ADD, right, fraction_bits))
    product = binary(Op.MUL, binary(Op.SHL, convert(INT64, x), convert(INT64, left)), convert(INT64, y))
    half = binary(Op.SHL, convert(INT64, 1), binary(Op.SUB, shift, 1))
    return build.cast(INT32, binary(Op.SHR, binary(Op.ADD, product, half), shift))


FORMULAS: dict[str, Callable[..., Expr]] = {
    "isnan": lambda x: binary(Op.NE, x, x),
    "isinf": lambda x: binary(Op.EQ, math_function(Op.ABS, x), math.inf),
    "isfinite": lambda x: binary(Op.LT, math_function(Op.ABS, x), math.inf),
    "trunc": _truncated,
    "fma": lambda a, b, c: binary(Op.ADD, binary(Op.MUL, a, b), c),
    "exp2": lambda x: binary(Op.POW, 2.0, x),
    "exp10": lambda x: binary(Op.POW, 10.0, x),
    "log2": _in_float64(lambda x: binary(Op.DIV, math_function(Op.LOG, x), math.log(2))),
    "log10": _in_float64(lambda x: binary(Op.DIV, math_function(Op.LOG, x), math.log(10))),
    "tan": _in_float64(lambda x: binary(Op.DIV, math_function(Op.SIN, x), math_function(Op.COS, x))),
    "popcount": _set_bits,
    "clz": _leading_zeros,
    "q_multiply_shift": lambda x, y, q, s: _fixed_point_product(
        x, y, binary(Op.MAX, s, 0), binary(Op.MAX, binary(Op.SUB, 0, s), 0), q
    ),
    "q_multiply_shift_per_axis": lambda x, y, left, right, q, shifts_left, shifts_right: _fixed_point_product(
        x, y, select(Op.SELECT, shifts_left, left, 0), right, q
    ),
}
