"""Lets a producer follow a gather: where data picks the rows that are read, it computes only those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tir.analysis.accesses import Access
from tir.analysis.bounds import holds
from tir.analysis.context import Context, Datum
from tir.analysis.regions import Interval, bounding_box
from tir.ir import build
from tir.ir.dtype import INT64
from tir.ir.expr import Buffer, Expr, Load, Var
from tir.ir.index import linear, simplify
from tir.ir.visit import substitute


def gathered_boxes(wanted: Mapping[Buffer, Sequence[Access]], inside: Context) -> dict[Buffer, list[Interval]]:
    """Boxes around the reads in one iteration of the loops of `inside`, in terms of loads that can be made there."""
    depth, boxes = len(inside.loops), {}
    for buffer, group in wanted.items():
        steady = [datum for read in group for datum in read.steady_data(depth)]
        loads = {datum: datum.load for datum in steady if datum.load and _is_safe(datum.load, inside)}
        if loads:
            boxes[buffer] = _box(buffer, group, depth, loads)
    return boxes


def _is_safe(load: Load, inside: Context) -> bool:
    parts = [
        part
        for index, dim in zip(load.indices, load.buffer.dims)
        for part in (build.le(0, index), build.lt(index, dim))
    ]
    return holds(build.all_of(parts), inside.guards)


def _box(buffer: Buffer, group: Sequence[Access], depth: int, loads: Mapping[Datum, Load]) -> list[Interval]:
    """A side that moves with the data is pushed back inside the buffer. A read beyond it is an error anyway."""
    names: dict[Var, Var] = {datum: Var(datum.name, datum.dtype, datum.lo, datum.hi) for datum in loads}
    values: dict[Var, Expr] = {names[datum]: load for datum, load in loads.items()}
    fixed = [replace(read, indices=tuple(index.substitute(names) for index in read.indices)) for read in group]
    box = []
    for side, plain, dim in zip(bounding_box(fixed, depth), bounding_box(group, depth), buffer.dims):
        follows = not values.keys().isdisjoint(side.lo.vars) and INT64.lo <= side.lo.lo and side.lo.hi <= INT64.hi
        if not follows or side.extent.terms or side.extent.const > dim.lo:
            box.append(plain)
            continue
        first = simplify(build.maximum(build.minimum(side.lo.expr, build.sub(dim, side.extent.const)), 0))
        start = linear(substitute(first, values))
        box.append(Interval(start, start + side.extent - 1))
    return box
