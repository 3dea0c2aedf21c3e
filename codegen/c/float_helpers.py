"""Helpers for floats whose results are exact: extremes, rounding, roots and conversions."""

from __future__ import annotations

from tir.codegen.c import x86
from tir.codegen.c.helpers import family, function
from tir.codegen.c.integer_helpers import choice, integer_abs, integer_extreme
from tir.codegen.c.syntax import c_type, listed, literal, retyped, suffix
from tir.codegen.target import Target
from tir.ir.dtype import DType, dtype_of

UNARY = "$T $NAME($T x)"


def library_call(name: str, dtype: DType, *args: str) -> list[str]:
    """Lines that return the C library's function of each lane."""
    callee = f"__builtin_{name}{'f' * (dtype.bits == 32)}"
    if dtype.lanes == 1:
        return [f"return {callee}({listed(args)});"]
    lanes = listed(f"{arg}[k]" for arg in args)
    return [f"for (int k = 0; k < $N; k++) {args[0]}[k] = {callee}({lanes});", f"return {args[0]};"]


@family("at_least", "at_most")
def _bounded(name: str, dtype: DType, target: Target) -> str:
    instruction, beyond = ("max", "bound > x") if name == "at_least" else ("min", "bound < x")
    lines = [f"return {choice(dtype, beyond, 'bound', 'x')};"]
    if bits := x86.register_bits(dtype, target):
        lines = x86.guarded(bits, [f"return {x86.float_builtin(instruction, dtype, 'bound', 'x')};"], lines)
    return function("$T $NAME($T x, $T bound)", *lines, comment="A NaN in x stays.")


@family("min", "max")
def _extreme(name: str, dtype: DType, target: Target) -> str:
    if not dtype.is_float:
        return integer_extreme(name, dtype)
    bounded = f"{'at_least' if name == 'max' else 'at_most'}_$t(a, b)"
    lines = [f"return b != b ? b : {bounded};" if dtype.lanes == 1 else f"return ($T)(($I){bounded} | (b != b));"]
    if x86.register_bits(dtype, target) == 512:
        numbers = f"__builtin_ia32_cmpp{'s' if dtype.bits == 32 else 'd'}512_mask(b, b, 7, -1, 4)"
        masked = x86.float_builtin(name, dtype, "b", "a", mask=numbers)
        portable = f"select_$t((b {'>' if name == 'max' else '<'} a) | (b != b), b, a)"
        lines = x86.guarded(512, [f"return {masked};"], [f"return {portable};"])
    return function("$T $NAME($T a, $T b)", *lines, comment="NaN if either is.")


@family("abs")
def _abs(name: str, dtype: DType, target: Target) -> str:
    if not dtype.is_float:
        return integer_abs(dtype)
    if dtype.lanes == 1:
        return function(UNARY, *library_call("fabs", dtype, "x"))
    return function(UNARY, "return ($T)(($I)x & INT${BITS}_MAX);")


@family("floor", "ceil", "round", "sqrt")
def _one_instruction(name: str, dtype: DType, target: Target) -> str:
    lines = library_call("rint" if name == "round" else name, dtype, "x")
    if bits := x86.register_bits(dtype, target):
        if name == "sqrt":
            lines = x86.guarded(bits, [f"return {x86.float_builtin('sqrt', dtype, 'x')};"], lines)
        else:
            mode = str(8 + ("round", "floor", "ceil").index(name))
            rounded = x86.float_builtin("rndscale" if bits == 512 else "round", dtype, "x", mode)
            lines = x86.guarded(bits, [f"return {rounded};"], lines, needs="__SSE4_1__")
    return function(UNARY, *lines)


_POWERS = {"square": "x * x", "cube": "x * x * x", "fourth": "square_$t(x * x)", "rsqrt": "1 / sqrt_$t(x)"}
_POWERS |= {"inverse": "1 / x", "inverse_square": "square_$t(1 / x)", "inverse_root": "1 / root_$t(x)"}


@family(*_POWERS)
def _power(name: str, dtype: DType, target: Target) -> str:
    return function(UNARY, f"return {_POWERS[name]};")


@family("root")
def _root(name: str, dtype: DType, target: Target) -> str:
    result = choice(dtype, "x == -($S)__builtin_inf()", "-x", "sqrt_$t(x + 0)")
    return function(UNARY, f"return {result};", comment="Unlike sqrt, pow(x, 0.5) is positive at -0 and -infinity.")


@family(*(f"{kind}{bits}_from" for kind in "iu" for bits in (8, 16, 32, 64)))
def _saturating(name: str, dtype: DType, target: Target) -> str:
    """A vector comes back with lanes as wide as the float's."""
    result = dtype_of(f"{'u' * (name[0] == 'u')}int{name[1:].removesuffix('_from')}")
    lo, limit = (literal(float(bound), dtype.scalar).text for bound in (result.lo, result.hi + 1))
    least, most, note = literal(result.lo, result).text, literal(result.hi, result).text, "Saturates; NaN gives 0."
    if dtype.lanes == 1:
        chosen = f"x != x ? 0 : x <= {lo} ? {least} : x >= {limit} ? {most} : ({c_type(result)})x"
        return function(f"{c_type(result)} $NAME($T x)", f"return {chosen};", comment=note)
    lines = [f"x = at_least_$t(($T)(($I)x & (x == x)), splat_$t({lo}));"]
    if result.bits < dtype.bits:
        hi = literal(float(result.hi), dtype.scalar).text
        lines.append(f"return __builtin_convertvector(at_most_$t(x, splat_$t({hi})), $I);")
        return function("$I $NAME($T x)", *lines, comment=note)
    held = c_type(result.with_lanes(dtype.lanes))
    lines += [
        f"$I over = x >= {limit};",
        f"return __builtin_convertvector(($T)(($I)x & ~over), {held}) | (({held})over & {most});",
    ]
    return function(f"{held} $NAME($T x)", *lines, comment=note)


def _through_vector(name: str, dtype: DType, result: DType) -> str:
    wide = suffix(dtype.with_lanes(4))
    return function(f"{c_type(result)} $NAME($T x)", f"return {name}_{wide}(({wide}){{x}})[0];")


def _half_instruction(name: str, dtype: DType, target: Target, portable: list[str]) -> list[str]:
    """F16C's conversion, where the float32 side fills a register. Its float16 side is never below 8 lanes."""
    lanes = dtype.lanes
    bits = x86.register_bits(retyped(dtype, bits=32), target)
    if not bits or not target.has_fma:
        return portable
    size, mask = {128: "", 256: "256", 512: "512_mask"}[bits], ", -1" * (bits == 512)
    if name == "f32_from":
        halves = f"(i16x{lanes})x" if lanes > 4 else f"(i16x8)__builtin_shufflevector(x, x, {listed(range(8))})"
        special = f"__builtin_ia32_vcvtph2ps{size}({halves}{', (f32x16){0}, -1, 4' * bool(mask)})"
        return x86.guarded(bits, [f"return {special};"], portable, needs="__F16C__")
    lines = [f"i16x{max(lanes, 8)} h = __builtin_ia32_vcvtps2ph{size}(x, 0{', (i16x16){0}, -1' * bool(mask)});"]
    lines.append("return (f16x$N)h;" if lanes > 4 else "return (f16x4)__builtin_shufflevector(h, h, 0, 1, 2, 3);")
    return x86.guarded(bits, lines, portable, needs="__F16C__")


@family("f32_from")
def _from_half(name: str, dtype: DType, target: Target) -> str:
    if dtype.lanes == 1:
        return _through_vector(name, dtype, retyped(dtype, bits=32))
    portable = [
        "u32x$N h = __builtin_convertvector(x, u32x$N), rest = h & 0x7fff;",
        "f32x$N normal = (f32x$N)(((rest << 13) + 0x38000000) | ((u32x$N)(rest >= 0x7c00) & 0x7f800000));",
        "f32x$N tiny = __builtin_convertvector((i32x$N)rest, f32x$N) * 0x1p-24f;",
        "return (f32x$N)((u32x$N)select_f32x$N(rest < 0x400, tiny, normal) | (h ^ rest) << 16);",
    ]
    return function("f32x$N $NAME($T x)", *_half_instruction(name, dtype, target, portable))


@family("f16_from")
def _to_half(name: str, dtype: DType, target: Target) -> str:
    if dtype.lanes == 1:
        return _through_vector(name, dtype, retyped(dtype, bits=16))
    if dtype.bits == 64:
        return function(
            "f16x$N $NAME($T x)",
            "$U bits = ($U)x, lost = bits & 0x1fffffff;",
            "bits = (bits ^ lost) | (($U)(lost != 0) & 0x20000000);",
            "return f16_from_f32x$N(__builtin_convertvector(($T)bits, f32x$N));",
            comment="Rounds to an odd float32 first, so that the second rounding is right.",
        )
    portable = [
        "$I rest = ($I)x & 0x7fffffff;",
        "$I normal = ($I)((($U)rest - 0x37fff001 + (($U)rest >> 13 & 1)) >> 13);",
        "$I tiny = ($I)(($T)rest + 0.5f) & 0x7ff;",
        "$I h = select_$I(rest < 0x38800000, tiny, normal);",
        "h = select_$I(rest >= 0x47800000, 0x7c00 | ((rest > 0x7f800000) & 0x200), h);",
        "return __builtin_convertvector(h | (($I)x >> 16 & 0x8000), f16x$N);",
    ]
    return function("f16x$N $NAME($T x)", *_half_instruction(name, dtype, target, portable))
