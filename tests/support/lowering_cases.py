"""Small programs of every shape that lowering treats apart, and seeded random schedules of them."""

import random
from dataclasses import replace

import numpy as np

import tir
from tir.ir.index import linear
from tir.ir.stmt import Block
from tir.ir.visit import substitute, walk

TARGETS = [tir.Target(name, cores=2) for name in ("x86-64-v4", "x86-64-v3", "aarch64")]
DOTS = tir.Target.host() if tir.Target.host().has_dot_products else tir.Target("x86-64-v4", 2, cpu="avx512_vnni")


def stage(name, extents, value, kinds=None, init=None, target=None):
    """A block over i, j, k, l, m that stores `value`; `kinds` has S or R for each, and `@` stands for the element."""
    kinds = kinds or "S" * len(extents)
    names = list("ijklm"[: len(extents)])
    loops = ", ".join(f"{name}_" for name in names)
    element = target or f"{name}[{', '.join(n for n, kind in zip(names, kinds) if kind == 'S') or '()'}]"
    lines = [
        f"for {loops} in T.grid({', '.join(map(str, extents))}):",
        f'    with T.block("{name}"):',
        f'        {", ".join(names)} = T.axis.remap("{kinds}", [{loops}])',
        *(["        with T.init():", f"            {element} = {init}"] if init else []),
        f"        {element} = {value.replace('@', element)}",
    ]
    return "\n".join(lines)


def program(params, temporaries, *stages, dtype="float32"):
    """Shapes may use the sizes h and w. A shape that ends in a string has that dtype."""

    def declared(shape):
        own = shape and str(shape[-1]).startswith(("int", "uint", "float", "bool"))
        dims = shape[:-1] if own else shape
        return f'({"".join(f"{dim}, " for dim in dims)}), "{shape[-1] if own else dtype}"'

    lines = ["h = T.int32()", "w = T.int32()"]
    lines += [f"{name} = T.match_buffer(p{name}, {declared(shape)})" for name, shape in params.items()]
    lines += [f"{name} = T.alloc_buffer({declared(shape)})" for name, shape in temporaries.items()]
    body = "\n".join([*lines, *stages]).replace("\n", "\n    ")
    return tir.parse(f"@T.prim_func\ndef main({', '.join(f'p{name}: T.handle' for name in params)}):\n    {body}\n")


def matmul(h, w, k=9):
    update = stage("C", (h, w, k), "@ + A[i, k] * B[k, j]", "SSR", "T.float32(0)")
    return program({"A": (h, k), "B": (k, w), "C": (h, w)}, {}, update)


def quantized(h, w, k=9):
    value = '@ + T.Cast("int32", A[i, k] - T.int16(2)) * T.Cast("int32", B[k, j] - T.int8(3))'
    params = {"A": (h, k, "int16"), "B": (k, w, "int8"), "C": (h, w, "int32")}
    return program(params, {}, stage("C", (h, w, k), value, "SSR", "0"))


def byte_product(h, w, k=23, types=("int8", "int8"), transposed=False):
    value = f'@ + T.Cast("int32", A[i, k]) * T.Cast("int32", B[{"j, k" if transposed else "k, j"}])'
    params = {"A": (h, k, types[0]), "B": (*((w, k) if transposed else (k, w)), types[1]), "C": (h, w, "int32")}
    return program(params, {}, stage("C", (h, w, k), value, "SSR", "0"))


def byte_rows(h, w):
    return byte_product(h, 3, w, ("uint8", "uint8"), transposed=True)


def byte_conv(h, w):
    padded = "T.if_then_else(0 < i + k, X[i + k - 1, l], T.int8(-3))"
    value = f'@ + T.Cast("int32", {padded}) * T.Cast("int32", W[j, l, k])'
    params = {"X": (h, 9, "int8"), "W": (w, 9, 2, "int8"), "Y": (h, w, "int32")}
    return program(params, {}, stage("Y", (h, w, 2, 9), value, "SSRR", "0"))


def planes(h, w):
    moved = stage("Y", (h, 3, w), "X[k, i, j] + T.if_then_else(0 < i, X[k, i - 1, j], T.float32(3))")
    pooled = stage("S", (w, h, 3), "@ + X[i, j, k]", "SRR", "T.float32(0)")
    return program({"X": (w, h, 3), "Y": (h, 3, w), "S": (w,)}, {}, moved, pooled)


def dense(h, w, k=19):
    return program(
        {"A": (h, k), "B": (w, k), "Y": (h, w)},
        {"D": (h, w)},
        stage("D", (h, w, k), "@ + A[i, k] * B[j, k]", "SSR", "T.float32(1)"),
        stage("Y", (h, w), "T.max(D[i, j], T.float32(0))"),
    )


def padded_conv(h, w):
    inside = f"1 <= i and i < {h} + 1 and 1 <= j and j < {w} + 1"
    return program(
        {"X": (h, w), "W": (3, 3), "Y": (h, w)},
        {"P": (f"{h} + 2", f"{w} + 2")},
        stage("P", (f"{h} + 2", f"{w} + 2"), f"T.if_then_else({inside}, X[i - 1, j - 1], T.float32(0))"),
        stage("Y", (h, w, 3, 3), "@ + P[i + k, j + l] * W[k, l]", "SSRR", "T.float32(0)"),
    )


def clamped_blur(h, w):
    return program(
        {"X": (h, w), "Y": (h, w)},
        {"E": (f"{h} + 2", f"{w} + 4"), "V": (h, f"{w} + 4")},
        stage("E", (f"{h} + 2", f"{w} + 4"), f"X[T.max(T.min(i - 1, {h} - 1), 0), T.max(T.min(j - 2, {w} - 1), 0)]"),
        stage("V", (h, f"{w} + 4"), "E[i, j] + E[i + 2, j]"),
        stage("Y", (h, w), "(V[i, j] + V[i, j + 1] + V[i, j + 4]) // T.uint16(3)"),
        dtype="uint16",
    )


def normalize(h, w):
    return program(
        {"X": (h, w), "Y": (h, w)},
        {"M": (h,), "D": (h, w), "S": (h,)},
        stage("M", (h, w), "T.max(@, X[i, j])", "SR", "T.float32(-100)"),
        stage("D", (h, w), "X[i, j] - M[i]"),
        stage("S", (h, w), "@ + D[i, j] * D[i, j]", "SR", "T.float32(0)"),
        stage("Y", (h, w), "D[i, j] * S[i]"),
    )


def resample(h, w):
    value = f'X[i // 2, j // 2] + X[{h} - 1 - i, {w} - 1 - j] + Z[i, 2 * j + 1] + T.Cast("float32", i * j % 7)'
    return program({"X": (h, w), "Z": (h, f"2 * {w}"), "Y": (h, w)}, {}, stage("Y", (h, w), value))


def padded_stride(h, w):
    value = f"T.if_then_else(1 <= 2 * j + k and 2 * j + k < 2 * {w} and 0 < i, X[i - 1, 2 * j + k - 1], T.float32(5))"
    update = stage("Y", (h, w, 3), f"@ + {value}", "SSR", "T.float32(0)")
    return program({"X": (h, f"2 * {w} - 1"), "Y": (h, w)}, {}, update)


def transpose(h, w):
    stages = stage("U", (w, h), "X[j, i]"), stage("Y", (h, w), "U[j, i] + U[0, i]")
    return program({"X": (h, w), "Y": (h, w)}, {"U": (w, h)}, *stages)


def channels(h, w):
    return program(
        {"X": (h, w, 3, "uint8"), "Y": (h, w, 3, "int32"), "G": (h, w, "int32")},
        {},
        stage("Y", (h, w, 3), 'T.Cast("int32", X[i, j, k]) * 3'),
        stage("G", (h, w, 3), "@ + Y[i, j, k]", "SSR", "0"),
    )


def interleave(h, w):
    pixels = stage("Y", (h, w, 3), "X[k, i, j] * B[k]")
    doubled = stage("Z", (h, w, 2), "X[k, i, j]", target="Z[i, 2 * j + k]")
    return program({"X": (3, h, w), "B": (3,), "Y": (h, w, 3), "Z": (h, f"2 * {w}")}, {}, pixels, doubled)


def branching(h, w):
    value = f"T.if_then_else(j <= i or X[i, j] > T.float32(1), L[I[i, j]], T.if_then_else(j + 1 < {w}, X[i, j + 1], @))"
    params = {"X": (h, w), "I": (h, w, "uint8"), "L": (256,), "Y": (h, w)}
    return program(params, {}, stage("Y", (h, w), value))


def checked_gather(h, w):
    params = {"I": (h, "int32"), "X": (4, w), "Y": (h, w)}
    return program(
        params, {"G": (h, w)}, stage("G", (h, w), "X[I[i] % 4 + I[i] // 9, j]"), stage("Y", (h, w), "-G[i, j]")
    )


def scan(h, w):
    rows = stage("Y", (h, w), "T.if_then_else(0 < i, Y[i - 1, j], T.float32(0)) + X[i, j]")
    columns = stage("Z", (h, w), "T.if_then_else(0 < j, Z[i, j - 1], T.float32(0)) + X[i, j]")
    return program({"X": (h, w), "Y": (h, w), "Z": (h, w)}, {}, rows, columns)


def recursive_filter(h, w):
    value = "T.if_then_else(1 < j, Y[i, j - 1] - Y[i, j - 2] * 3, 1) + X[i, j]"
    backwards = stage("Z", (h, w), f"T.if_then_else(0 < j, Z[i, {w} - j], 0) + Y[i, j]", target=f"Z[i, {w} - 1 - j]")
    return program({"X": (h, w), "Y": (h, w), "Z": (h, w)}, {}, stage("Y", (h, w), value), backwards, dtype="int32")


def totals(h, w):
    columns = stage("C", (h, w), "@ + X[i, j]", "RS", "T.float64(2)")
    whole = stage("S", (h, w), "T.min(@, X[i, j] + C[j])", "RR", "T.float64(50)")
    return program({"X": (h, w), "C": (w,), "S": ()}, {}, columns, whole, dtype="float64")


def gradients(h, w):
    shape = f"{h} + 1", w
    return program(
        {"X": (f"{h} + 3", f"{w} + 2"), "Y": (h, w)},
        {"G": shape, "H": shape},
        stage("G", shape, "X[i, j] + X[i + 1, j] + X[i + 2, j] - X[i + 1, j + 2]"),
        stage("H", shape, "X[i, j] - X[i + 2, j + 1] + G[i, j]"),
        stage("Y", (h, w), "G[i, j] * H[i + 1, j] + T.if_then_else(0 < i, G[i - 1, j], H[i, j]) + G[i + 1, j]"),
    )


def overwriting(h, w):
    stages = [stage("U", (h, w), "X[i, j] + X[i, j]"), stage("X", (h, w), f"@ + U[i, T.min(j + 1, {w} - 1)]")]
    stages += [stage("Y", (h, w), f"X[i, j] + U[{h} - 1 - i, j]"), stage("U", (h, w), "Y[i, j] - @")]
    return program({"X": (h, w), "U": (h, w), "Y": (h, w)}, {}, *stages)


PROGRAMS = [matmul, dense, padded_conv, clamped_blur, normalize, resample, transpose, channels, branching]
PROGRAMS += [interleave, checked_gather, scan, totals, gradients, overwriting, quantized, padded_stride]
PROGRAMS += [byte_product, byte_rows, byte_conv, planes, recursive_filter]


def arrays_for(func, sizes, seed=0):
    """Small whole numbers, so that sums of floats are exact in any order. Bytes take every value."""
    rng = np.random.default_rng(seed)
    values = {var: tir.ir.build.as_expr(sizes[var.name]) for var in func.sizes}
    shapes = [[linear(substitute(dim, values)).const for dim in buffer.dims] for buffer in func.buffers]
    ranges = [256 if buffer.dtype.bits == 8 and buffer.dtype.is_integer else 5 for buffer in func.buffers]
    return [
        np.array(rng.integers(0, n, shape)).astype(str(b.dtype)) for n, shape, b in zip(ranges, shapes, func.buffers)
    ]


def _random_step(sch, rng):
    names = [stmt.name for stmt in walk(*sch.func.root.body) if isinstance(stmt, Block)]
    block = sch.get_block(rng.choice(names))
    loops = sch.get_loops(block)
    kind = rng.choice("ssssrrrfpvvuaabicd" if loops else "i")
    loop = rng.choice(loops or [None])
    if kind == "s":
        sch.split(loop, [None, rng.choice([2, 3, 4, 6, 8, 16, 32])])
    elif kind == "r":
        sch.reorder(*rng.sample(loops, min(len(loops), rng.choice([2, 3]))))
    elif kind == "f":
        sch.fuse(*loops[(first := loops.index(loop)) : first + 2])
    elif kind in "pu":
        (sch.parallel if kind == "p" else sch.unroll)(loop)
    elif kind == "v":
        sch.vectorize(rng.choice([loop, loops[-1]]))
    elif kind in "ab":
        for other in (sch.get_producers if kind == "a" else sch.get_consumers)(block)[:1]:
            (sch.compute_at if kind == "a" else sch.reverse_compute_at)(other, loop)
    elif kind == "i":
        sch.compute_inline(block)
    elif kind == "c":
        rng.choice([sch.cache_read, sch.cache_write])(block, 0, "global")
    else:
        sch.decompose_reduction(block, loop)


def as_if_large(func):
    """Lowering then spends on a small program the code that it keeps for large ones."""
    return replace(func, attrs={**func.attrs, "small_code": 0})


def random_case(seed):
    """(program, a random schedule of it, a target, arguments)."""
    rng = random.Random(seed)
    sizes = {"h": rng.choice([1, 2, 5, 7, 8, 13, 18]), "w": rng.choice([1, 3, 8, 16, 19, 32, 37, 70, 96])}
    func = rng.choice(PROGRAMS)(*[name if rng.random() < 0.3 else size for name, size in sizes.items()])
    sch = tir.Schedule(as_if_large(func) if seed % 4 else func)
    for _ in range(rng.randrange(14)):
        try:
            _random_step(sch, rng)
        except tir.ScheduleError:
            continue
    return func, sch, rng.choice([*TARGETS, DOTS]), arrays_for(func, sizes, seed)


def results(program, arrays):
    copies = [array.copy() for array in arrays]
    tir.interpret(program, *copies)
    return copies


def assert_every_pass_is_right(program, target, arrays):
    seen = [getattr(program, "func", program)]
    expected = results(getattr(program, "original", program), arrays)

    def check(name, func):
        if func is not seen[-1]:
            seen.append(func)
            parsed = tir.parse(func.script())
            assert parsed == func, f"the output of {name} parses to another program"
            np.testing.assert_equal(results(parsed, arrays), expected, f"after {name}")

    tir.lower(program, target, dump=check)
