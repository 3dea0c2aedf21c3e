"""Helpers that move lanes about: broadcasts, selects, and loads and stores that are not contiguous."""

from __future__ import annotations

from tir.codegen.c import x86
from tir.codegen.c.helpers import family, function
from tir.codegen.c.syntax import c_type, listed
from tir.codegen.target import Target
from tir.ir.dtype import DType


@family("splat")
def _splat(name: str, dtype: DType, target: Target) -> str:
    return function("$T $NAME($S x)", f"return ($T){{{listed('x' * dtype.lanes)}}};")


@family("select")
def _select(name: str, dtype: DType, target: Target) -> str:
    return function("$T $NAME($I mask, $T a, $T b)", "return ($T)((mask & ($I)a) | (~mask & ($I)b));")


@family("once")
def _once(name: str, dtype: DType, target: Target) -> str:
    comment = "Keeps gcc from loading a vector again for each use."
    if not x86.register_bits(dtype, target):
        return function("$T $NAME($T x)", "return x;")
    hidden = ["#if defined(__AVX2__) && !defined(__clang__)", '__asm__("" : "+v"(x));', "#endif"]
    if dtype.bits * dtype.lanes == 512:
        hidden[0] = hidden[0].replace("AVX2", "AVX512BW")
    return function("$T $NAME($T x)", *hidden, "return x;", comment=comment)


@family("doubled")
def _doubled(name: str, dtype: DType, target: Target) -> str:
    picks, wide = listed([*range(dtype.lanes), *[-1] * dtype.lanes]), c_type(dtype.with_lanes(2 * dtype.lanes))
    return function(f"{wide} $NAME($T x)", f"return __builtin_shufflevector(x, x, {picks});")


@family("reverse")
def _reverse(name: str, dtype: DType, target: Target) -> str:
    return function("$T $NAME($T x)", f"return __builtin_shufflevector(x, x, {listed(range(dtype.lanes)[::-1])});")


@family("load_every2", "load_every3", "load_every4")
def _load_every(name: str, dtype: DType, target: Target) -> str:
    step, lanes = int(name[-1]), dtype.lanes
    wanted = [lane * step for lane in range(lanes)]
    lines, held = ["$T x = *($T *)p;"], list(range(lanes))
    for part in range(1, step):
        start = min(part * lanes, wanted[-1] + 1 - lanes)
        both = held + list(range(start, start + lanes))
        picks = [both.index(offset) if offset in both else lane for lane, offset in enumerate(wanted)]
        lines.append(f"x = __builtin_shufflevector(x, *($T *)&p[{start}], {listed(picks)});")
        held = [both[pick] for pick in picks]
    return function("$T $NAME(const $S *p)", *lines, "return x;", comment="Reads nothing beyond the last lane.")


def _lane_offsets(name: str, dtype: DType) -> tuple[str, list[str]]:
    """The parameter that places the lanes, and the offset of each."""
    if name.endswith("strided"):
        return "int64_t step", [f"{lane} * step" for lane in range(dtype.lanes)]
    return f"i{name[-2:]}x$N at", [f"at[{lane}]" for lane in range(dtype.lanes)]


def _rows(items: list[str], separator: str) -> list[str]:
    return [separator.join(items[start : start + 4]) for start in range(0, len(items), 4)]


@family("load_strided", "load_at32", "load_at64")
def _gather(name: str, dtype: DType, target: Target) -> str:
    parameter, offsets = _lane_offsets(name, dtype)
    rows = [f"  {row}" for row in _rows([f"p[{offset}]," for offset in offsets], " ")]
    return function(f"$T $NAME(const $S *p, {parameter})", "return ($T){", *rows, "};")


@family("store_strided", "store_at32", "store_at64")
def _scatter(name: str, dtype: DType, target: Target) -> str:
    parameter, offsets = _lane_offsets(name, dtype)
    stores = [f"p[{offset}] = x[{lane}];" for lane, offset in enumerate(offsets)]
    return function(f"void $NAME($S *p, {parameter}, $T x)", *_rows(stores, " "))


@family("any")
def _any(name: str, dtype: DType, target: Target) -> str:
    lanes = dtype.lanes
    if lanes == 2:
        return function("int $NAME($T mask)", "return mask[0] | mask[1];")
    low, high = (f"__builtin_shufflevector(mask, mask, {listed(range(s, s + lanes // 2))})" for s in (0, lanes // 2))
    return function("int $NAME($T mask)", f"return any_i${{BITS}}x{lanes // 2}({low} |", f"  {high});")


@family(*(f"{verb}_{how}_if" for verb in ("load", "store") for how in ("run", "strided", "at32", "at64")))
def _masked(name: str, dtype: DType, target: Target) -> str:
    """The start comes apart from the array, since with no lane active it may lie outside."""
    verb, how, _ = name.split("_")
    parameter, offset = {"run": ("", "k"), "strided": (", int64_t step", "k * step")}.get(
        how, (f", i{how[2:]}x$N at", "at[k]")
    )
    lane = "$S" if how == "run" else "volatile $S"  # gcc 12 can crash when it vectorizes these loops.
    if verb == "load":
        signature = f"$T $NAME($I mask, const {lane} *p, int64_t start{parameter}, $T x)"
        lines = [f"for (int k = 0; k < $N; k++) if (mask[k]) x[k] = p[start + {offset}];", "return x;"]
    else:
        signature = f"void $NAME($I mask, {lane} *p, int64_t start{parameter}, $T x)"
        lines = [f"for (int k = 0; k < $N; k++) if (mask[k]) p[start + {offset}] = x[k];"]
    return function(signature, *(x86.masked_move(verb, dtype, target, lines) if how == "run" else lines))
