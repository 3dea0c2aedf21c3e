"""Words: int32 values that hold four bytes or two halves, of which x86 takes the dot product in one instruction.

They are written as plain shifts and products, so that every pass's output still prints, parses and interprets.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from tir.ir import build
from tir.ir.dtype import INT32, DType, dtype_of
from tir.ir.expr import Const, Expr, Op


class Dot(NamedTuple):
    """The sum of the products of the `size` fields of two words. All are signed but the bytes of `a`."""

    a: Expr
    b: Expr
    size: int

    @property
    def expr(self) -> Expr:
        a, b, size = self
        return reduce(
            build.add, [build.mul(_field(a, n, size, size == 2), _field(b, n, size, True)) for n in range(size)]
        )


def field_type(count: int, signed: bool = False) -> DType:
    return dtype_of(f"{'int' if signed else 'uint'}{32 // count}")


def _shifted(op: Op, value: Expr, bits: int) -> Expr:
    return build.binary(op, value, Const(bits, INT32)) if bits else value


def _field(word: Expr, number: int, count: int, signed: bool) -> Expr:
    bits = 32 // count
    if isinstance(word, Const):
        return Const(field_type(count, signed).wrap(word.lo >> number * bits), INT32)
    if signed:
        return _shifted(Op.SHR, _shifted(Op.SHL, word, 32 - (number + 1) * bits), 32 - bits)
    return build.binary(Op.BIT_AND, _shifted(Op.SHR, word, number * bits), Const((1 << bits) - 1, INT32))


def _unbroadcast(value: Expr) -> Expr:
    return value.args[0] if build.is_op(value, Op.BROADCAST) else value


def as_dot(expr: Expr) -> Dot | None:
    if expr.dtype.kind != "int" or expr.dtype.bits != 32 or not build.is_op(expr, Op.ADD):
        return None
    return _as_dot(expr) if build.is_op(expr.args[1], Op.MUL) else None


@lru_cache(maxsize=256)
def _as_dot(expr: Expr) -> Dot | None:
    a, b = map(_unbroadcast, expr.args[1].args)
    count = 4 if build.is_op(expr.args[0], Op.ADD) else 2
    words = []
    for top in (a.args[0] if build.is_op(a, Op.BIT_AND) else a, b):
        if not isinstance(top, Const) and not build.is_op(top, Op.SHR):
            return None
        words.append(word_of([top] * count) if isinstance(top, Const) else top.args[0])
    dot = Dot(words[0], words[1], count)
    return dot if dot.expr is expr else None


def word_of(fields: Sequence[Expr]) -> Expr:
    """The low bits of some integers, side by side."""
    bits = 32 // len(fields)
    parts = [build.cast(INT32, build.cast(field_type(len(fields)), field)) for field in fields]
    if all(isinstance(part, Const) for part in parts):
        return build.const(sum(part.lo << n * bits for n, part in enumerate(parts)), INT32)
    shifted = [_shifted(Op.SHL, part, n * bits) for n, part in enumerate(parts)]
    return reduce(lambda low, high: build.binary(Op.BIT_OR, low, high), shifted)


def fields_of(word: Expr) -> list[Expr]:
    """What `word_of` makes `word` from; nothing if it does not."""
    parts, rest = list[Expr](), word
    while build.is_op(rest, Op.BIT_OR) and build.is_op(rest.args[1], Op.SHL) and len(parts) < 4:
        rest, parts = rest.args[0], [rest.args[1].args[0], *parts]
    if word.dtype.scalar is not INT32 or len(parts) not in (1, 3):
        return []
    fields = [without_casts(part) for part in (rest, *parts)]
    return fields if all(field.dtype.is_integer for field in fields) and word_of(fields) is word else []


def without_casts(value: Expr) -> Expr:
    while build.is_op(value, Op.CAST):
        value = value.args[0]
    return value
