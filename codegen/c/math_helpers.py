"""Helpers for the math functions, within 4 ulp with or without fused multiply-add.

float32 has inline polynomials: minimax fits over the interval named beside each, lowest power first. A scalar is one
lane of a vector, so a loop's tail agrees with its steady state. The rarer functions call the C library.
"""

from __future__ import annotations

from tir.codegen.c import double_math, x86
from tir.codegen.c.float_helpers import UNARY, library_call
from tir.codegen.c.helpers import family, function, left_to_library, polynomial
from tir.codegen.c.syntax import listed, suffix
from tir.codegen.target import Target
from tir.ir.dtype import DType
from tir.ir.expr import BINARY_LIBRARY_MATH, UNARY_LIBRARY_MATH

_EXP = (1.0, 0.9999997, 0.49999148, 0.16667649, 0.041898247, 0.008289685)  # e^r, |r| <= ln(2) / 2
_EXP2 = (1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406)  # 2^r, |r| <= 1 / 2
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696)  # (e^r - 1 - r) / r^2, |r| <= ln(2) / 2
# (log(1 + r) - r) / r^2, |r| <= 1 / 3
_LOG = (-0.49999937, 0.333332, -0.2500775, 0.20011073, -0.1641703, 0.13997135, -0.15383598, 0.14020583)
# erf(x) / x - 1 in s = x^2, |x| <= 1
_ERF = (0.12837912, -0.37612325, 0.11280175, -0.026711227, 0.004917484, -0.00056312163)
# log2(1 - erf(1 + t)), 0 <= t <= 3
_ERFC = (-2.6684167, -3.807215, -1.216503, -0.059225854, 0.013057148, -0.0016708013)
_SIN = (1.0, -0.1666666, 0.008333069, -0.00019809768, 2.6060538e-06)  # sin(r) / r in s = r^2, |r| <= pi / 2

_ROUNDER = "0x1.8p23f"  # Adding it rounds to an integer, and leaves that in the low bits.
_SIGN = "(($U)x & 0x80000000u)"


def _exp_reduction(x: str) -> list[str]:
    """x = n ln(2) + r. The first part of ln(2) is short, so its product with n is exact."""
    return [
        f"$T shifted = {x} * 1.442695f + {_ROUNDER}, n = shifted - {_ROUNDER};",
        f"$T r = ({x} - n * 0x1.62e4p-1f) - n * 0x1.7f7d1cp-20f;",
    ]


def _exp_minus_one() -> list[str]:
    return [*polynomial("q", "r", _EXPM1), "q = q * (r * r) + r;"]


def _exp() -> list[str]:
    return [
        "x = at_most_$t(at_least_$t(x, splat_$t(-104.0f)), splat_$t(89.0f));",
        *_exp_reduction("x"),
        *polynomial("p", "r", _EXP),
        "return scale_$t(p, n);",
    ]


def _sigmoid() -> list[str]:
    return [
        "$T a = at_least_$t(-abs_$t(x), splat_$t(-104.0f));",
        *_exp_reduction("a"),
        *_exp_minus_one(),
        "$T e = scale_$t(q + 1.0f, n);",
        "return select_$t(x < 0.0f, e, splat_$t(1.0f)) / (e + 1.0f);",
    ]


def _tanh() -> list[str]:
    return [
        "$T a = at_most_$t(abs_$t(x), splat_$t(10.0f)) * 2.0f;",
        *_exp_reduction("a"),
        *_exp_minus_one(),
        "$T power = ($T)((($U)shifted + 127) << 23), e = power * q + (power - 1.0f);",
        f"return ($T)(($U)(e / (e + 2.0f)) | {_SIGN});",
    ]


def _log() -> list[str]:
    return [
        "$I tiny = x < 0x1p-126f;",
        "$U bits = ($U)select_$t(tiny, x * 0x1p23f, x) - 0x3f2aaaab;",
        "$T n = __builtin_convertvector((($I)bits >> 23) - (tiny & 23), $T);",
        "$T r = ($T)((bits & 0x7fffff) + 0x3f2aaaab) - 1.0f;",
        *polynomial("p", "r", _LOG),
        "$T y = n * 0.6931472f + (p * (r * r) + r);",
        "y = select_$t(x < __builtin_inff(), y, x);",
        "y = select_$t(x == 0.0f, splat_$t(-__builtin_inff()), y);",
        'return select_$t(x < 0.0f, splat_$t(__builtin_nanf("")), y);',
    ]


def _erf() -> list[str]:
    return [
        "$T s = x * x, t = at_most_$t(abs_$t(x), splat_$t(4.0f)) - 1.0f;",
        *polynomial("inner", "s", _ERF),
        *polynomial("y", "t", _ERFC),
        f"$T shifted = y + {_ROUNDER}, r = y - (shifted - {_ROUNDER});",
        *polynomial("p", "r", _EXP2),
        "$T outer = 1.0f - ($T)(($U)p + (($U)shifted << 23));",
        f"return select_$t(s > 1.0f, ($T)(($U)outer | {_SIGN}), inner * x + x);",
    ]


def _sine(name: str) -> list[str]:
    """x = n pi + r, where n is whole for the sine and lies halfway for the cosine."""
    half = name == "cos"
    return [
        "$D wide = __builtin_convertvector(x, $D);",
        f"$D n = (wide * 0.3183098861837907{' + 0.5' * half} + 0x1.8p52) - 0x1.8p52;",
        f"$U sign = ($U)(__builtin_convertvector(n, $T) + {_ROUNDER}) << 31;",
        *["n -= 0.5;"] * half,
        "$T r = __builtin_convertvector((wide - n * 0x1.921fb544p+1) - n * 0x1.0b4611a626331p-33, $T), s = r * r;",
        *polynomial("p", "s", _SIN),
        "$T result = ($T)(($U)(p * r) ^ sign);",
        *left_to_library("abs_$t(x) > 0x1p20f", f"(float)__builtin_{name}(x[k])"),
    ]


def _pow() -> list[str]:
    """2^(y log2(x)), with the logarithm from the series of atanh, in float64."""
    return [
        "$U bits = ($U)x - 0x3f3504f3;",
        "$D m = __builtin_convertvector(($T)((bits & 0x7fffff) + 0x3f3504f3), $D);",
        "$D z = (m - 1.0) / (m + 1.0), s = z * z;",
        "$D series = ((((s * (1.0 / 11) + 1.0 / 9) * s + 1.0 / 7) * s + 1.0 / 5) * s + 1.0 / 3) * s + 1.0;",
        "$D power = series * z * 2.8853900817779268 + __builtin_convertvector(($I)bits >> 23, $D);",
        "power *= __builtin_convertvector(y, $D);",
        f"$T rough = __builtin_convertvector(power, $T), n = (rough + {_ROUNDER}) - {_ROUNDER};",
        "$T r = __builtin_convertvector(power - __builtin_convertvector(n, $D), $T);",
        *polynomial("p", "r", _EXP2),
        "$T result = scale_$t(p, n);",
        *left_to_library(
            "~((x >= 0x1p-126f) & (x < __builtin_inff()) & (abs_$t(rough) < 200.0f))", "__builtin_powf(x[k], y[k])"
        ),
    ]


_FLOAT32 = {
    "exp": _exp(),
    "sigmoid": _sigmoid(),
    "tanh": _tanh(),
    "log": _log(),
    "erf": _erf(),
    "sin": _sine("sin"),
    "cos": _sine("cos"),
    "pow": _pow(),
}


@family(*_FLOAT32)
def _math(name: str, dtype: DType, target: Target) -> str:
    args = ("x", "y") if name == "pow" else ("x",)
    signature = "$T $NAME($T x, $T y)" if name == "pow" else UNARY
    lines = (_FLOAT32 if dtype.bits == 32 else double_math.FLOAT64).get(name)
    if lines is None:
        return function(signature, *library_call(name, dtype, *args))
    if dtype.lanes > 1:
        return function(signature, *lines)
    vector = suffix(dtype.with_lanes(128 // dtype.bits))
    return function(signature, f"return {name}_{vector}({listed(f'splat_{vector}({arg})' for arg in args)})[0];")


@family(*[op.value for op in UNARY_LIBRARY_MATH])
def _unary_from_library(name: str, dtype: DType, target: Target) -> str:
    return function(UNARY, *library_call(name, dtype, "x"))


@family(*[op.value for op in BINARY_LIBRARY_MATH])
def _binary_from_library(name: str, dtype: DType, target: Target) -> str:
    return function("$T $NAME($T x, $T y)", *library_call(name, dtype, "x", "y"))


@family("scale")
def _scale(name: str, dtype: DType, target: Target) -> str:
    rounder, bias, shift = (_ROUNDER, 127, 23) if dtype.bits == 32 else (double_math.ROUNDER, 1023, 52)
    lines = [
        f"$U both = ($U)(n + ({rounder} + {2 * bias})), first = both >> 1 << {shift};",
        f"return x * ($T)first * ($T)((both << {shift}) - first);",
    ]
    if x86.register_bits(dtype, target) == 512:
        lines = x86.guarded(512, [f"return {x86.float_builtin('scalef', dtype, 'x', 'n')};"], lines)
    return function(
        "$T $NAME($T x, $T n)", *lines, comment="x * 2^n for a whole n, where 2^n alone may not be a float."
    )
