"""Joins neighbouring nests that sweep the same data, so that it is loaded once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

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
from tir.ir.visit import allocated_buffers, loaded_buffers, map_bodies, stored_buffers, used_buffers

_HEAVIEST = 128
_LONGEST_TASK = 16  # Statements.
_MOST_OUTPUTS = 3  # Each takes a way of the L1 cache, and a share of the registers once rows are jammed.


@unless_small
def join_siblings(body: Body, target: Target) -> Body:
    return _joined(body, target, _as_one)


@unless_small
def join_parallel_loops(body: Body, target: Target) -> Body:
    """A thread then finds in its cache what it has just used, and waits for the others once."""
    return _joined(body, target, _as_one_task)


def _joined(body: Body, target: Target, join: Callable[[For, For, Target], For | None]) -> Body:
    result: list[Stmt] = []
    last = None  # The position of the latest nest.
    for stmt in body:
        if has_loop(stmt):
            stmt = map_bodies(stmt, lambda inner: _joined(inner, target, join))
            first = None if last is None else result[last]
            both = isinstance(first, For) and isinstance(stmt, For) and join(first, stmt, target)
            if last is not None and both and all(may_pass(s, (result[last],)) for s in result[last + 1 :]):
                del result[last]
                stmt = both
            last = len(result)
        result.append(stmt)
    return tuple(result)


def _as_one_task(first: For, second: For, target: Target) -> For | None:
    if first.kind is not LoopKind.PARALLEL or _range(first) != _range(second) or len(first.body) > _LONGEST_TASK:
        return None
    loop = replace(first, body=first.body + Rebuilder({second.var: first.var}).body(second.body))
    outside = [at for stmt in loop.body for at in places(stmt) if at.buffer not in allocated_buffers(loop)]
    # What every iteration of one loop reads must not drive that of the other out of the cache.
    reread = {at.buffer for at in outside if loop.var not in at.vars}
    if sum(prod(dim.hi for dim in buffer.dims) * buffer.dtype.bytes for buffer in reread) > target.caches[0] // 2:
        return None
    if any(at.indices[1:] and loop.var in at.indices[-1].vars for at in outside):
        return None
    shared = used_buffers(first).keys() & used_buffers(second).keys()
    return loop if shared and _keeps_order(loop, first, second) else None


def _keeps_order(loop: For, first: For, second: For) -> bool:
    """`loop` runs the bodies of both. Do they meet, where one of them writes, only within one iteration?"""
    between = [b for b in stored_buffers(first) if b in loaded_buffers(second) or b in stored_buffers(second)]
    between += [b for b in stored_buffers(second) if b in loaded_buffers(first)]
    return all(carries_nothing(loop, buffer) for buffer in between)


def _as_one(first: For, second: For, target: Target) -> For | None:
    upper, lower = perfect_nest(first), perfect_nest(second)
    if list(map(_range, upper)) != list(map(_range, lower)) or not _gains(upper[-1], lower[-1], target):
        return None
    moved = Rebuilder({b.var: a.var for a, b in zip(upper, lower)}).body(lower[-1].body)
    if set(places(upper[-1])).isdisjoint(at for stmt in moved for at in places(stmt) if upper[-1].var in at.vars):
        return None
    if not _is_sweep(upper) or not _is_sweep(lower):
        return None
    body = upper[-1].body + moved
    for a, b in zip(reversed(upper), reversed(lower)):
        kind = a.kind if a.kind is b.kind else LoopKind.SERIAL
        loop = replace(a, body=body, kind=kind, annotations={**a.annotations, **b.annotations})
        if not _keeps_order(loop, first, second):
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
