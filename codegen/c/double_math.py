"""The bodies of the math functions on vectors of float64, within 4 ulp with or without fused multiply-add."""

from __future__ import annotations

from math import factorial

from tir.codegen.c.helpers import left_to_library, polynomial

_EXPM1 = tuple(1 / factorial(k) for k in range(2, 14))  # (e^r - 1 - r) / r^2, |r| <= ln(2) / 2
_ATANH = tuple(2 / k for k in range(3, 23, 2))  # (2 atanh(z) / z - 2) / s in s = z^2, |z| <= 0.172
_SIN = tuple((-1) ** k / factorial(2 * k + 1) for k in range(11))  # sin(r) / r in s = r^2, |r| <= pi / 2
# Least-squares fits: erf(x) / x - 1 in s = x^2 for |x| <= 1, and log(erfc(1 + t)) for 0 <= t <= 5, weighted by erfc.
_ERF = (
    *(0.12837916709551256, -0.37612638903183543, 0.1128379167094513, -0.026866170643256995, 0.005223977607269946),
    *(-0.0008548325982543225, 0.00012055295112667001, -1.4924740785377576e-05, 1.6447471190594618e-06),
    *(-1.6208829856810202e-07, 1.3721520406351094e-08, -7.798543850549947e-10),
)
_ERFC = (
    *(-1.8496055099332485, -2.6389675142347175, -0.8431072563625583, -0.04156109795967665, 0.01003382448308591),
    *(-0.0019778968400512775, 0.0002372987531629881, 2.6344789703465896e-05, -2.7292312971824786e-05),
    *(9.800620284955943e-06, -2.26230088874583e-06, 3.010507222949905e-07, 6.210056805499698e-09),
    *(-1.3348554964366889e-08, 3.1038831331662608e-09, -3.517103098716695e-10, 1.684532261522023e-11),
)

# All parts but the last are short, so their products with a small whole number are exact.
_LN2 = ("0x1.62e42feep-1", "0x1.a39ef35793c76p-33")
_PI = ("0x1.921fb544p+1", "0x1.0b4611a6p-33", "0x1.3198a2ep-68", "0x1.b839a252049c1p-103")
ROUNDER = "0x1.8p52"  # Adding it rounds to an integer, and leaves that in the low bits.
_SIGN = "(($U)x >> 63 << 63)"


def _exp_minus_one(x: str) -> list[str]:
    """q = e^r - 1, where x = n ln(2) + r."""
    return [
        f"$T shifted = {x} * 1.4426950408889634 + {ROUNDER}, n = shifted - {ROUNDER};",
        f"$T r = ({x} - n * {_LN2[0]}) - n * {_LN2[1]};",
        *polynomial("q", "r", _EXPM1, ""),
        "q = q * (r * r) + r;",
    ]


def _exp() -> list[str]:
    return [
        "x = at_most_$t(at_least_$t(x, splat_$t(-746.0)), splat_$t(710.0));",
        *_exp_minus_one("x"),
        "return scale_$t(q + 1.0, n);",
    ]


def _tanh() -> list[str]:
    return [
        "$T a = at_most_$t(abs_$t(x), splat_$t(20.0)) * 2.0;",
        *_exp_minus_one("a"),
        "$T power = ($T)((($U)shifted + 1023) << 52), e = power * q + (power - 1.0);",
        f"return ($T)(($U)(e / (e + 2.0)) | {_SIGN});",
    ]


def _log() -> list[str]:
    """x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2."""
    return [
        "$I tiny = x < 0x1p-1022;",
        "$U bits = ($U)select_$t(tiny, x * 0x1p54, x) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);",
        f"$T n = ($T)((bits >> 52) - ($U)(tiny & 54) + ($U)splat_$t({ROUNDER})) - ({ROUNDER} + 1023);",
        "$T f = ($T)((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1.0, z = f / (f + 2.0), s = z * z;",
        *polynomial("p", "s", _ATANH, ""),
        f"$T y = n * {_LN2[0]} + (f - (z * (f - s * p) - n * {_LN2[1]}));",
        "y = select_$t(x < __builtin_inf(), y, x);",
        "y = select_$t(x == 0.0, splat_$t(-__builtin_inf()), y);",
        'return select_$t(x < 0.0, splat_$t(__builtin_nan("")), y);',
    ]


def _erf() -> list[str]:
    return [
        "$T s = x * x, t = at_most_$t(abs_$t(x), splat_$t(6.0)) - 1.0;",
        *polynomial("inner", "s", _ERF, ""),
        *polynomial("y", "t", _ERFC, ""),
        f"return select_$t(s > 1.0, ($T)(($U)(1.0 - exp_$t(y)) | {_SIGN}), inner * x + x);",
    ]


def _sine(name: str) -> list[str]:
    """x = n pi + r, where n is whole for the sine and lies halfway for the cosine."""
    half = name == "cos"
    return [
        f"$T shifted = (x * 0.3183098861837907{' + 0.5' * half}) + {ROUNDER};",
        f"$T n = shifted - {ROUNDER}{' - 0.5' * half}, r = x;",
        *[f"r -= n * {part};" for part in _PI],
        "$T s = r * r;",
        *polynomial("p", "s", _SIN, ""),
        "$T result = ($T)(($U)(p * r) ^ (($U)shifted << 63));",
        *left_to_library("abs_$t(x) > 0x1p20", f"__builtin_{name}(x[k])"),
    ]


FLOAT64 = {
    "exp": _exp(),
    "sigmoid": ["$T e = exp_$t(-abs_$t(x));", "return select_$t(x < 0.0, e, splat_$t(1.0)) / (e + 1.0);"],
    "tanh": _tanh(),
    "log": _log(),
    "erf": _erf(),
    "sin": _sine("sin"),
    "cos": _sine("cos"),
}
