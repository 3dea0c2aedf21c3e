"""Helpers for integers. Signed arithmetic goes through unsigned types, in which C lets it wrap."""

from __future__ import annotations

from tir.codegen.c import x86
from tir.codegen.c.helpers import family, function
from tir.codegen.c.syntax import c_type, listed, retyped
from tir.codegen.target import Target
from tir.ir.dtype import DType

_BINARY = "$T $NAME($T a, $T b)"


def choice(dtype: DType, condition: str, a: str, b: str) -> str:
    return f"{condition} ? {a} : {b}" if dtype.lanes == 1 else f"select_$t({condition}, {a}, {b})"


@family("add", "sub", "mul")
def _wrapping(name: str, dtype: DType, target: Target) -> str:
    operator = {"add": "+", "sub": "-", "mul": "*"}[name]
    return function(_BINARY, f"return ($T)(($U)a {operator} ($U)b);")


@family("add_dot2", "add_dot4")
def _add_dot(name: str, dtype: DType, target: Target) -> str:
    width = 32 // int(name[-1])
    a, b = (f"(($T)(($U){word} << k) >> {32 - width})" for word in "ab")
    a = a if width == 16 else "($T)(($U)a << k >> 24)"
    lines = [f"for (int k = 0; k < 32; k += {width}) sum = ($T)(($U)sum + ($U)({a} * {b}));", "return sum;"]
    if bits := x86.register_bits(dtype, target):
        lines = x86.add_dot(bits, width, target, lines)
    fields = "signed halves of a and b" if width == 16 else "unsigned bytes of a and the signed bytes of b"
    return function("$T $NAME($T sum, $T a, $T b)", *lines, comment=f"Adds the products of the {fields}.")


@family(*(f"widen{bits}" for bits in (16, 32, 64)))
def _widen(name: str, dtype: DType, target: Target) -> str:
    """gcc makes one instruction of a list of lanes that fits a register, and of nothing else."""
    wide, value = retyped(dtype, bits=int(name[5:])), "x"
    if x86.register_bits(wide, target):
        value = f"({c_type(wide)}){{{listed(f'x[{lane}]' for lane in range(dtype.lanes))}}}"
    else:
        for bits in (16, 32, 64):
            if dtype.bits < bits <= wide.bits:
                value = f"__builtin_convertvector({value}, {c_type(retyped(dtype, bits=bits))})"
    return function(f"{c_type(wide)} $NAME($T x)", f"return {value};")


@family("shl", "shr")
def _shift(name: str, dtype: DType, target: Target) -> str:
    count = f"(b & {dtype.bits - 1})"
    return function(_BINARY, f"return ($T)(($U)a << ($U){count});" if name == "shl" else f"return a >> {count};")


@family("floordiv_positive", "floormod_positive")
def _by_positive(name: str, dtype: DType, target: Target) -> str:
    signature = "$T $NAME($T a, $S b)"
    if name.startswith("floormod"):
        return function(signature, "return ($T)(($U)a - ($U)floordiv_positive_$t(a, b) * (uint${BITS}_t)b);")
    lines = [f"$T sign = a >> {dtype.bits - 1};", "return ($T)(($U)(a ^ sign) / (uint${BITS}_t)b) ^ sign;"]
    if dtype.bits == 8 and dtype.lanes >= 4:  # gcc divides bytes one at a time, but not their pairs.
        pairs, sign = f"u16x{dtype.lanes // 2}", "{0}" if dtype.kind == "uint" else "a >> 7"
        lines = [f"$T sign = {sign};", f"{pairs} both = ({pairs})(a ^ sign);"]
        lines.append("return ($T)((both & 255) / (uint16_t)b | (both >> 8) / (uint16_t)b << 8) ^ sign;")
    return function(signature, *lines, comment="For a negative a, the floor of a / b is ~(~a / b).")


@family("floordiv", "floormod", "truncdiv", "truncmod")
def _division(name: str, dtype: DType, target: Target) -> str:
    if dtype.lanes > 1:
        lanes = f"for (int k = 0; k < $N; k++) a[k] = {name}_{dtype.kind[0]}$BITS(a[k], b[k]);"
        return function(_BINARY, lanes, "return a;")
    operator = "/" if name.endswith("div") else "%"
    if dtype.kind == "uint":
        return function(_BINARY, f"return b ? a {operator} b : 0;")
    result = {
        "floordiv": "a / b - (a % b != 0 && (a < 0) != (b < 0))",
        "floormod": "a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
    }.get(name, f"a {operator} b")
    special = "($T)(($U)a * ($U)b)" if operator == "/" else "0"
    return function(_BINARY, f"if (b == 0 || b == -1) return {special};", f"return {result};")


def integer_extreme(name: str, dtype: DType) -> str:
    return function(_BINARY, f"return {choice(dtype, 'a < b' if name == 'min' else 'a > b', 'a', 'b')};")


def integer_abs(dtype: DType) -> str:
    result = "x" if dtype.kind == "uint" else choice(dtype, "x < 0", "($T)-($U)x", "x")
    return function("$T $NAME($T x)", f"return {result};")
