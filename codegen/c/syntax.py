"""The pieces of C: type names, literals, and expressions that know their precedence."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from tir.ir.dtype import DType, dtype_of


class Binds(IntEnum):
    """How tightly C's operators bind, loosest first."""

    CHOICE = 0
    OR = 1
    AND = 2
    BITS = 3
    COMPARISON = 4
    SHIFT = 5
    SUM = 6
    PRODUCT = 7
    PREFIX = 8
    POSTFIX = 9


class Code(NamedTuple):
    """A C expression. `dtype` is the type that holds it: for a vector of bools, a mask of integers."""

    text: str
    dtype: DType
    binds: Binds = Binds.POSTFIX

    def at(self, least: int) -> str:
        """The text, in brackets unless it binds at least so tightly."""
        return self.text if self.binds >= least else f"({self.text})"


# (its own level, that of its left operand, that of its right), with the brackets that -Wparentheses asks for.
_INFIX = {
    **dict.fromkeys(("*", "/", "%"), (Binds.PRODUCT, Binds.PRODUCT, Binds.PREFIX)),
    **dict.fromkeys(("+", "-"), (Binds.SUM, Binds.SUM, Binds.PRODUCT)),
    **dict.fromkeys(("<<", ">>"), (Binds.SHIFT, Binds.PREFIX, Binds.PREFIX)),
    **dict.fromkeys(("<", "<=", "==", "!="), (Binds.COMPARISON, Binds.SUM, Binds.SUM)),
    **dict.fromkeys(("&", "|", "^"), (Binds.BITS, Binds.PREFIX, Binds.PREFIX)),
    "&&": (Binds.AND, Binds.AND, Binds.BITS),
    "||": (Binds.OR, Binds.BITS, Binds.BITS),
}


def infix(a: Code, operator: str, b: Code, dtype: DType) -> Code:
    binds, left, right = _INFIX[operator]
    chained = operator == "||" and a.binds is binds
    return Code(f"{a.text if chained else a.at(left)} {operator} {b.at(right)}", dtype, binds)


def prefix(operator: str, value: Code) -> Code:
    return Code(operator + value.at(Binds.POSTFIX), value.dtype, Binds.PREFIX)


def c_cast(dtype: DType, value: Code) -> Code:
    """C's own cast: it converts a scalar, and keeps the bits of a vector."""
    return Code(f"({c_type(dtype)}){value.at(Binds.PREFIX)}", dtype, Binds.PREFIX)


def call(helper: str, *args: Code, of: DType | None = None, gives: DType | None = None) -> Code:
    """A call of the helper for the type `of`, which is by default that of the first argument and of the result."""
    of = of or args[0].dtype
    return Code(f"{helper}_{suffix(of)}({', '.join([arg.text for arg in args])})", gives or of)


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def retyped(dtype: DType, kind: str | None = None, bits: int | None = None) -> DType:
    """A type with the same lanes, and another kind or width."""
    return dtype_of(f"{kind or dtype.kind}{bits or dtype.bits}").with_lanes(dtype.lanes)


@cache
def suffix(dtype: DType) -> str:
    """Such as f32 or u8x16. It names a vector type, and ends the name of each helper."""
    letter = "u" if dtype.kind == "bool" else dtype.kind[0]
    return f"{letter}{dtype.bits}" + (f"x{dtype.lanes}" if dtype.lanes > 1 else "")


@cache
def c_type(dtype: DType) -> str:
    """A float16 is held as its bits, since not every compiler has such a type."""
    if dtype.lanes > 1:
        return suffix(dtype)
    special = {"bool": "bool", "index": "int64_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
    return special.get(dtype) or f"{dtype}_t"


def literal(value: int | float, dtype: DType) -> Code:
    text = _float_text(value, dtype.bits) if dtype.is_float else _integer_text(int(value), dtype)
    return Code(text, dtype, Binds.PREFIX if text[0] == "-" else Binds.POSTFIX)


def _integer_text(value: int, dtype: DType) -> str:
    if dtype.kind == "bool":
        return "true" if value else "false"
    if dtype.kind == "index":
        value = dtype_of("int64").wrap(value)
    if value == dtype.lo < 0:
        return f"INT{dtype.bits}_MIN"
    return str(value) + {"uint32": "u", "int64": "l", "uint64": "ul"}.get(dtype, "")


def _float_text(value: float, bits: int) -> str:
    if bits == 16:
        return f"0x{struct.pack('>e', value).hex()} /* {value:g} */"
    mark = "f" if bits == 32 else ""
    if math.isnan(value):
        return f'__builtin_nan{mark}("")'
    if math.isinf(value):
        return f"{'-' * (value < 0)}__builtin_inf{mark}()"
    if bits == 32:
        candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        value = next(
            c for c in candidates if abs(c) < 3.4028235677e38 and struct.pack("f", c) == struct.pack("f", value)
        )
    return f"{value!r}{mark}"
