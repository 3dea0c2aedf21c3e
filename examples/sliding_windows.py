"""Stencil pipelines from benchmarks/workloads, scheduled with sliding windows.

Each takes a function and a target, and returns a schedule: `tir.build(SCHEDULES["blur"](func, target))`.
"""

import tir

ROWS = 4  # Computed in one step, so that they share their loads. A 3x3 stencil then keeps 6.


def slide(sch, stages, computed_at, stored_at, memory="auto"):
    """`stages` are given consumers first."""
    for name in stages:
        sch.compute_at(name, computed_at)
        sch.store_at(name, stored_at, memory)
        sch.vectorize(sch.get_loops(name)[-1])
    sch.vectorize(sch.get_loops("Y")[-1])


def blur(func, target):
    """The window is three vectors in registers, and slides down a short column."""
    sch = tir.Schedule(func)
    y, x = sch.get_loops("Y")
    strip, row = sch.split(y, [None, 8])
    column, _ = sch.split(x, [None, target.vector_bytes // 2])
    sch.reorder(column, row)
    slide(sch, ["blur_x"], row, column, memory="register")
    sch.unroll(row)
    sch.parallel(strip)
    return sch


def harris(func, target):
    """The gradients slide both ways: down a thread's strip, and along it, so they are used while in the L1 cache."""
    sch = tir.Schedule(func)
    for name in ("gxx", "gyy", "gxy", "sxx", "syy", "sxy"):
        sch.compute_inline(name)
    y, x = sch.get_loops("Y")
    strip, _, row = sch.split(y, [target.cores, None, ROWS])
    tile, _ = sch.split(x, [None, target.vector_bytes])
    sch.reorder(tile, row)
    slide(sch, ["gx", "gy"], tile, strip)
    sch.parallel(strip)
    return sch


def stencil_chain(func, target):
    """All seven stages slide down a thread's strip together, each a little ahead of the next."""
    sch = tir.Schedule(func)
    strip, step, _ = sch.split(sch.get_loops("Y")[0], [target.cores, None, ROWS])
    slide(sch, [f"step{n}" for n in range(7, 0, -1)], step, strip)
    sch.parallel(strip)
    return sch


SCHEDULES = {"blur": blur, "harris": harris, "stencil_chain": stencil_chain}
