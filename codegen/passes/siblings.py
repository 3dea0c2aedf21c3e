"""Joins neighbouring nests that sweep the same data, so that it is loaded once."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import (
    accumulated,
    carries_nothing,
    has_loop,
    is_independent,
    lanes_for,
    may_pass,
    perfect_nest,
    places,
    usual_extent,
    weight,
)
from tir.codegen.passes.partial_sums import has_partial_sums
from tir.codegen.passes.rebuild import Rebuilder
from tir.codegen.target import Target
from tir.ir.stmt import Body, For, LoopKind, Stmt, Store
from tir.ir.visit import loaded_buffers, map_bodies, stored_buffers

_HEAVIEST = 128
_MOST_OUTPUTS = 3  # Each takes a way of the L1 cache, and a share of the registers once rows are jammed.


@unless_small
def join_siblings(body: Body, target: Target) -> Body:
    return _joined(body, target)


def _joined(body: Body, target: Target) -> Body:
    result: list[Stmt] = []
    last = None  # The position of the latest nest.
    for stmt in body:
        if has_loop(stmt):
            stmt = map_bodies(stmt, lambda inner: _joined(inner, target))
            both = None if last is None else _as_one(result[last], stmt, target)
            if last is not None and both and all(may_pass(s, (result[last],)) for s in result[last + 1 :]):
                del result[last]
                stmt = both
            last = len(result)
        result.append(stmt)
    return tuple(result)


def _as_one(first: Stmt, second: Stmt, target: Target) -> For | None:
    if not isinstance(first, For) or not isinstance(second, For):
        return None
    upper, lower = perfect_nest(first), perfect_nest(second)
    if list(map(_range, upper)) != list(map(_range, lower)) or not _gains(upper[-1], lower[-1], target):
        return None
    moved = Rebuilder({b.var: a.var for a, b in zip(upper, lower)}).body(lower[-1].body)
    if set(places(upper[-1])).isdisjoint(at for stmt in moved for at in places(stmt) if upper[-1].var in at.vars):
        return None
    if not _is_sweep(upper) or not _is_sweep(lower):
        return None
    between = [b for b in stored_buffers(first) if b in loaded_buffers(second) or b in stored_buffers(second)]
    between += [b for b in stored_buffers(second) if b in loaded_buffers(first)]
    body = upper[-1].body + moved
    for a, b in zip(reversed(upper), reversed(lower)):
        kind = a.kind if a.kind is b.kind else LoopKind.SERIAL
        loop = replace(a, body=body, kind=kind, annotations={**a.annotations, **b.annotations})
        if not all(carries_nothing(loop, buffer) for buffer in between):
            return None
        body = (loop,)
    return loop


def _range(loop: For) -> object:
    return loop.start, loop.extent, loop.kind is LoopKind.PARALLEL


def _gains(a: For, b: For, target: Target) -> bool:
    if not all(isinstance(stmt, Store) for stmt in a.body + b.body) or len(a.body + b.body) > _MOST_OUTPUTS:
        return False
    lanes = lanes_for(a, target)
    return lanes == lanes_for(b, target) and usual_extent(a) >= 4 * lanes and weight(a) + weight(b) <= _HEAVIEST


def _is_sweep(nest: list[For]) -> bool:
    """Will its innermost loop get the lanes, and run along rows?"""
    *outer, inner = nest
    if any(inner.var in index.vars for at in places(inner) for index in at.indices[:-1]):
        return False
    vectorizes = has_partial_sums(inner) if accumulated(inner) else is_independent(inner)
    return vectorizes and all(map(is_independent, outer))
