"""Single x86 instructions that portable vector code does not reliably become.

They are reached through the compilers' builtins, since <immintrin.h> takes longer to compile than most kernels.
"""

from __future__ import annotations

from tir.codegen.target import Target
from tir.ir.dtype import DType

_GCC_AVX512 = "defined(__AVX512BW__) && !defined(__clang__)"  # clang spells these differently, and needs them less.


def register_bits(dtype: DType, target: Target) -> int | None:
    """The size of the x86 register that a vector fills, if there is one."""
    bits = dtype.bits * dtype.lanes
    return bits if target.is_x86 and 128 <= bits <= target.vector_bytes * 8 else None


def guarded(bits: int, special: list[str], portable: list[str], needs: str = "__SSE2__") -> list[str]:
    """Lines that use builtins for registers of this size where the compiler has them."""
    wide = {256: "defined(__AVX2__)", 512: _GCC_AVX512}
    return _either(
        wide[bits] if bits == 512 or (bits == 256 and "SSE" in needs) else f"defined({needs})", special, portable
    )


def _either(condition: str, special: list[str], portable: list[str]) -> list[str]:
    return [f"#if {condition}", *special, "#else", *portable, "#endif"]


def float_builtin(name: str, dtype: DType, *args: str, mask: str = "-1") -> str:
    """A call of the instruction on a whole register. With AVX-512, lanes outside `mask` keep the first argument's."""
    bits, stem = dtype.bits * dtype.lanes, f"__builtin_ia32_{name}p{'s' if dtype.bits == 32 else 'd'}"
    if bits < 512:
        return f"{stem}{'256' * (bits == 256)}({', '.join(args)})"
    size = "" if name == "rndscale" else "512"
    return f"{stem}{size}_mask({', '.join(args)}, {args[0]}, {mask}, 4)"  # 4 keeps the rounding mode.


def add_dot(bits: int, width: int, target: Target, portable: list[str]) -> list[str]:
    """Lines that return `sum` plus the products of the fields of `a` and `b`, which have `width` bits.

    The compilers name these builtins differently, and gcc copies the sum to another register around each.
    """
    is_wide = target.vector_bytes == 64
    if target.has_dot_products:
        needs = "defined(__AVX512VNNI__) && defined(__AVX512VL__)" if is_wide else "defined(__AVXVNNI__)"
        name, kind = "%{vex%} " * (not is_wide) + ("vpdpbusd" if width == 8 else "vpdpwssd"), "v" if is_wide else "x"
        fused = f'__asm__("{name} %2, %1, %0" : "+{kind}"(sum) : "{kind}"(a), "{kind}"(b));'
        return _either(needs, [fused, "return sum;"], portable)
    if width == 8:
        return portable
    needs = {128: "__SSE2__", 256: "__AVX2__", 512: "__AVX512BW__"}[bits]
    lines = ['__asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));']
    if bits == 128:
        lines = ["typedef short halves __attribute__((vector_size(16)));"]
        lines.append("a = ($T)__builtin_ia32_pmaddwd128((halves)a, (halves)b);")
    return _either(f"defined({needs})", [*lines, "return ($T)(($U)sum + ($U)a);"], portable)


def masked_move(verb: str, dtype: DType, target: Target, portable: list[str]) -> list[str]:
    """Lines that load or store `x` at `p + start` under `mask`."""
    bits, avx512 = register_bits(dtype, target), target.vector_bytes == 64
    if not bits or not (avx512 or (target.vector_bytes == 32 and dtype.bits >= 32)):
        return portable
    lane = {8: "char", 16: "short", 32: "float", 64: "double"}[dtype.bits]
    mask_lane = {32: "int", 64: "long long"}.get(dtype.bits, lane)
    size, pointer = f"__attribute__((vector_size({bits // 8})))", "(void *)(p + start)"
    lines = [f"typedef {lane} lanes {size};", f"typedef {mask_lane} flags {size};"]
    if avx512:
        stem = f"__builtin_ia32_{verb}{ {8: 'dquqi', 16: 'dquhi', 32: 'ups', 64: 'upd'}[dtype.bits] }{bits}_mask"
        letter = {8: "b", 16: "w", 32: "d", 64: "q"}[dtype.bits]
        move = f"{stem}({pointer}, (lanes)x, __builtin_ia32_cvt{letter}2mask{bits}((flags)mask))"
        lines.append(f"return ($T){move};" if verb == "load" else f"{move};")
        return _either("defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)", lines, portable)
    stem = f"__builtin_ia32_mask{verb}p{lane[0].replace('f', 's')}{'256' * (bits == 256)}"
    if verb == "load":
        lines.append(f"lanes loaded = {stem}({pointer}, (flags)mask);")
        lines.append("return ($T)(($I)loaded | (~mask & ($I)x));")
    else:
        lines.append(f"{stem}({pointer}, (flags)mask, (lanes)x);")
    return _either("defined(__AVX2__)", lines, portable)
