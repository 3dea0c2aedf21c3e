"""Boxes around the elements that accesses touch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tir.analysis.accesses import Access
from tir.analysis.bounds import holds, lower_bound, upper_bound
from tir.analysis.context import Context
from tir.analysis.inverse import guarded_range
from tir.ir import build
from tir.ir.expr import Expr, Op
from tir.ir.index import Linear, at_least_zero, linear
from tir.ir.stmt import For
from tir.ir.visit import substitute


@dataclass(frozen=True, slots=True)
class Interval:
    """From `lo` to `hi`, both included."""

    lo: Linear
    hi: Linear

    @property
    def extent(self) -> Linear:
        return self.hi - self.lo + 1

    def hull(self, other: Interval) -> Interval:
        return Interval(_pick(Op.MIN, self.lo, other.lo), _pick(Op.MAX, self.hi, other.hi))

    def meet(self, other: Interval) -> Interval:
        return Interval(_pick(Op.MAX, self.lo, other.lo), _pick(Op.MIN, self.hi, other.hi))

    def conditions(self, value: Linear) -> list[Expr]:
        """That `value` lies in it."""
        return [at_least_zero(value - self.lo), at_least_zero(self.hi - value)]


def _pick(op: Op, a: Linear, b: Linear) -> Linear:
    if a == b:
        return a
    for smaller, larger in ((a, b), (b, a)):
        if holds(at_least_zero(larger - smaller), quick=True):
            return smaller if op is Op.MIN else larger
    return linear(build.binary(op, a.expr, b.expr))


def span(start: Expr, extent: Expr) -> Interval:
    return Interval(linear(start), linear(start) + linear(extent) - 1)


def access_box(access: Access, depth: int, guarded: bool = False) -> list[Interval]:
    """Bounds, per dimension, on what `access` touches in one iteration of its outer `depth` loops.

    Guards are ignored, so the box may stick out of the buffer; with `guarded`, those that trim the inner loops by
    a constant are used.
    """
    inner = [_with_resolved_bounds(loop, access.context) for loop in access.loops[depth:]]
    box = []
    for index in access.indices:
        interval = Interval(lower_bound(index, inner), upper_bound(index, inner))
        if guarded and access.guards:
            moving, fixed = index.partition(set(access.varying(depth)))
            lo, hi = guarded_range(moving, access.guards)
            if (lo, hi) != (moving.lo, moving.hi):
                interval = interval.meet(Interval(fixed + lo, fixed + hi))
        box.append(interval)
    return box


def _with_resolved_bounds(loop: For, context: Context) -> For:
    """A loop inside a block may be bounded by its axes, which mean nothing outside it."""
    if all(context.values.keys().isdisjoint(bound.vars) for bound in (loop.start, loop.extent)):
        return loop
    return For(loop.var, substitute(loop.extent, context.values), (), start=substitute(loop.start, context.values))


def bounding_box(group: Sequence[Access], depth: int, guarded: bool = False) -> list[Interval]:
    """The hull of `access_box` over accesses that share their outer `depth` loops."""
    boxes = [access_box(access, depth, guarded) for access in group]
    return [reduce(Interval.hull, intervals) for intervals in zip(*boxes)]
