"""Stencil pipelines from benchmarks/workloads, scheduled with sliding windows.

Each thread takes strips of rows. Every stage computes one new row for each row of the output, and keeps the last
few: `tir.build(SCHEDULES["blur"](func, target))`.
"""

import tir


def in_strips(sch, target, stages, columns=None):
    """Slides `stages`, given last first, down strips of Y. With `columns`, a strip is no wider than that."""
    y, x = sch.get_loops("Y")
    strip, row = sch.split(y, [4 * target.cores, None])
    if columns:
        band, x = sch.split(x, [None, columns])
        sch.reorder(band, row)
        strip = sch.fuse(strip, band)
    for name in stages:
        sch.compute_at(name, row)
        sch.store_at(name, strip)
        sch.vectorize(sch.get_loops(name)[-1])
    sch.vectorize(x)
    sch.parallel(strip)
    return sch


def blur(func, target):
    return in_strips(tir.Schedule(func), target, ["blur_x"])


def harris(func, target):
    sch = tir.Schedule(func)
    for name in ("gxx", "gyy", "gxy", "sxx", "syy", "sxy"):
        sch.compute_inline(name)
    return in_strips(sch, target, ["gx", "gy"])


def stencil_chain(func, target):
    return in_strips(tir.Schedule(func), target, [f"step{n}" for n in range(7, 0, -1)])


SCHEDULES = {"blur": blur, "harris": harris, "stencil_chain": stencil_chain}
