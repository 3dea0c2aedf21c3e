"""Hand-written schedules for the programs in benchmarks/workloads, for any vector width and any sizes.

Each takes a function and a target, and returns a schedule: `tir.build(SCHEDULES["matmul"](func, target))`.
"""

import tir


def register_tile(target):
    """(rows, columns) of float32 accumulators that leave room for one row of the other operand."""
    lanes = target.vector_bytes // 4
    return (6, 4 * lanes) if target.registers >= 32 else (6, 2 * lanes)


def vectorize_rows(sch, *blocks):
    for block in blocks:
        sch.vectorize(sch.get_loops(block)[-1])


def inline(sch, *names):
    for name in names:
        sch.compute_inline(sch.get_block(name))


def tile_product(sch, block, i, j, r, target):
    """Orders the three innermost loops of a product as: columns of tiles, rows of tiles, terms, one tile."""
    rows, columns = register_tile(target)
    i0, i1 = sch.split(i, [None, rows])
    j0, j1 = sch.split(j, [None, columns])
    sch.reorder(j0, i0, r, i1, j1)
    sch.vectorize(j1)
    return j0, i0


def matmul(func, target):
    """Each task copies a narrow panel of B, which stays in the L2 cache while the rows of A stream past it."""
    sch = tir.Schedule(func)
    block = sch.get_block("C")
    j0, i0 = tile_product(sch, block, *sch.get_loops(block), target)
    # Where there are too few panels to go round, each core takes some rows of each.
    width = func.params[1].shape[1]
    panels = width // register_tile(target)[1] if isinstance(width, int) else target.cores
    if panels % target.cores and panels < 8 * target.cores or not panels:
        j0 = sch.fuse(j0, sch.split(i0, [target.cores, None])[0])
    sch.compute_at(sch.cache_read(block, 1, "local"), j0)
    sch.parallel(j0)
    return sch


def dense_gelu(func, target):
    """The lanes run over rows of X, so that W, which is far larger, is read in place and only once."""
    sch = tir.Schedule(func)
    dot, biased, out = map(sch.get_block, ("dot", "biased", "Y"))
    packed = sch.cache_read(dot, 0, "global")
    columns = register_tile(target)[1]
    sch.transform_layout(packed, ("write", 0), lambda i, r: (i // columns, r, i % columns))
    i, r = sch.get_loops(packed)
    sch.reorder(r, sch.split(i, [None, columns])[1])
    sch.transform_layout(dot, ("write", 0), lambda i, j: (j, i))
    i, j = sch.get_loops(out)
    j0, j1 = sch.split(j, [None, 48])
    sch.reorder(j0, i, j1)
    sch.compute_at(biased, j0)
    sch.compute_at(dot, j0)
    _, i, j, r = sch.get_loops(dot)
    tile_product(sch, dot, j, i, r, target)
    vectorize_rows(sch, packed, biased, out)
    sch.parallel(j0)
    sch.parallel(sch.get_loops(packed)[0])
    return sch


def attention(func, target):
    """A few rows of scores at a time go through the softmax and the second product while they are in the L1 cache."""
    sch = tir.Schedule(func)
    inline(sch, "scaled")
    qk, top, weight, mix, total, out = map(sch.get_block, ("qk", "top", "weight", "mix", "total", "Y"))
    head, i, _ = sch.get_loops(out)
    i0, _ = sch.split(i, [None, 2 * register_tile(target)[0]])
    for block in (total, mix, weight, top, qk):
        sch.compute_at(block, i0)
    keys = sch.cache_read(qk, 1, "local")
    sch.compute_at(keys, head)
    sch.transform_layout(keys, ("write", 0), lambda a, j, r: (a, r, j))
    sch.reorder(*reversed(sch.get_loops(keys)[-2:]))
    for block in (qk, mix):
        tile_product(sch, block, *sch.get_loops(block)[-3:], target)
    vectorize_rows(sch, keys, weight, out)
    sch.parallel(head)
    return sch


def conv_relu(func, target):
    sch = tir.Schedule(func)
    padded, conv, out = map(sch.get_block, ("padded", "conv", "Y"))
    lanes = target.vector_bytes // 4
    pixels, channels = (14, 2 * lanes) if target.registers >= 32 else (4, 2 * lanes)
    y, x, o = sch.get_loops(out)
    y0, y1 = sch.split(y, [None, 4])
    x0, x1 = sch.split(x, [None, pixels])
    o0, o1 = sch.split(o, [None, channels])
    sch.reorder(o0, y1, x0, x1, o1)
    sch.compute_at(conv, x0)
    x1, o1, *terms = sch.get_loops(conv)[-5:]
    sch.reorder(*terms, x1, o1)
    sch.compute_at(padded, y0)
    vectorize_rows(sch, padded, conv, out)
    sch.parallel(y0)
    return sch


def depthwise(func, target):
    """The padding is inlined: lowering takes its tests out of all but the border pixels."""
    sch = tir.Schedule(func)
    inline(sch, "padded")
    conv, out = sch.get_block("conv"), sch.get_block("Y")
    y, x, o = sch.get_loops(out)
    x0, x1 = sch.split(x, [None, 4])
    o0, o1 = sch.split(o, [None, target.vector_bytes // 2])
    sch.reorder(x0, o0, x1, o1)
    sch.compute_at(conv, o0)
    x1, o1, ry, rx = sch.get_loops(conv)[-4:]
    sch.reorder(ry, rx, x1, o1)
    vectorize_rows(sch, conv, out)
    sch.parallel(y)
    return sch


def by_rows(sch, *names):
    """Computes the stages, last first, within each row of Y. Lowering gives their reductions vector partial sums."""
    row = sch.get_loops(sch.get_block("Y"))[0]
    for name in names:
        sch.compute_at(sch.get_block(name), row)
    sch.parallel(row)
    return sch


def softmax(func, target):
    return by_rows(tir.Schedule(func), "total", "weight", "top")


def layernorm(func, target):
    sch = tir.Schedule(func)
    inline(sch, "centred")
    return by_rows(sch, "scale", "squares", "total", "residual")


def in_bands(sch, rows, *names):
    band, _ = sch.split(sch.get_loops(sch.get_block("Y"))[0], [None, rows])
    for name in names:
        sch.compute_at(sch.get_block(name), band)
    sch.parallel(band)
    return sch


def blur(func, target):
    """Lowering computes several rows in one sweep, so they share most of the inlined stage."""
    sch = tir.Schedule(func)
    inline(sch, "blur_x")
    return by_rows(sch)


def harris(func, target):
    sch = tir.Schedule(func)
    inline(sch, "gxx", "gyy", "gxy", "sxx", "syy", "sxy")
    return in_bands(sch, 16, "gx", "gy")


def unsharp(func, target):
    sch = tir.Schedule(func)
    inline(sch, "edge", "blur_x")
    return in_bands(sch, 4, "blur_y")


def stencil_chain(func, target):
    """All stages slide down each thread's strip, four rows at a time."""
    sch = tir.Schedule(func)
    strip, step, _ = sch.split(sch.get_loops(sch.get_block("Y"))[0], [target.cores, None, 4])
    for block in [sch.get_block(f"step{n}") for n in range(7, 0, -1)]:
        sch.compute_at(block, step)
        sch.store_at(block, strip)
    sch.parallel(strip)
    return sch


SCHEDULES = {
    "matmul": matmul,
    "matmul_odd": matmul,
    "dense_gelu": dense_gelu,
    "attention": attention,
    "conv_relu": conv_relu,
    "depthwise": depthwise,
    "softmax": softmax,
    "layernorm": layernorm,
    "blur": blur,
    "harris": harris,
    "unsharp": unsharp,
    "stencil_chain": stencil_chain,
}
