"""Gathers an operand once, into a dense temporary, where enclosing loops would gather the same lanes many times."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import extra_moves, has_loop, is_innermost, is_lazy, lanes_for, usual_extent
from tir.codegen.passes.rebuild import Rebuilder, with_replaced
from tir.codegen.target import Target
from tir.ir.expr import Buffer, Const, Load
from tir.ir.index import linear
from tir.ir.stmt import Allocate, Body, For, LoopKind, Stmt, Store
from tir.ir.visit import allocated_buffers, map_bodies, own_exprs, postorder, stored_buffers

_LEAST_REUSE = 8
_LEAST_MOVES = 4


@unless_small
def pack_gathers(body: Body, target: Target) -> Body:
    return _packed(body, target)


def _packed(body: Body, target: Target) -> Body:
    """The outermost loop goes first, since a copy made there serves most often."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For):
            while found := next((each for each in _gathers(stmt, (), target) if _repays(*each, target)), None):
                *copy, stmt = _with_copy(*found)
                assert isinstance(stmt, For)
                result += copy
        result.append(map_bodies(stmt, lambda inner: _packed(inner, target)) if has_loop(stmt) else stmt)
    return tuple(result)


def _gathers(loop: For, outer: tuple[For, ...], target: Target) -> Iterator[tuple[Load, tuple[For, ...]]]:
    """The gathers that each iteration of the loops around them is sure to make, with those loops."""
    if loop.kind is LoopKind.PARALLEL or not all(isinstance(stmt, For | Store | Allocate) for stmt in loop.body):
        return
    loops = (*outer, loop)
    if loop.kind is LoopKind.VECTORIZED and is_innermost(loop):
        lanes = min(lanes_for(loop, target), usual_extent(loop))
        nodes = postorder(*[e for stmt in loop.body for e in own_exprs(stmt)], enter=lambda e: not is_lazy(e))
        loads = [node for node in nodes if isinstance(node, Load) and not any(i.has_load for i in node.indices)]
        yield from ((load, loops) for load in loads if extra_moves(load, loop.var, lanes) >= _LEAST_MOVES)
    for inner in loop.body:
        if isinstance(inner, For):
            yield from _gathers(inner, loops, target)


def _repays(load: Load, loops: tuple[For, ...], target: Target) -> bool:
    top, names = loops[0], {loop.var for loop in loops}
    if top.var in load.vars or load.buffer in stored_buffers(top) or load.buffer in allocated_buffers(top):
        return False
    moving = {loop.var for loop in loops if loop.var in load.vars}
    for loop in loops:
        for bound in own_exprs(loop):
            if bound.has_load or not (bound.vars & names <= moving if loop.var in moving else loop.extent.lo > 0):
                return False
    size = prod(loop.extent.hi for loop in loops if loop.var in moving) * load.dtype.bytes
    reuse = prod(usual_extent(loop) for loop in loops if loop.var not in moving)
    return size <= target.caches[1] // 2 and reuse >= _LEAST_REUSE


def _with_copy(load: Load, loops: tuple[For, ...]) -> Body:
    """Ends with the first of `loops`."""
    moving = [loop for loop in loops if loop.var in load.vars]
    dense = Buffer(f"{load.buffer.name}_packed", tuple(Const(loop.extent.hi) for loop in moving), load.dtype)
    element = Load(dense, tuple((linear(loop.var) - linear(loop.start)).expr for loop in moving))
    copy: Stmt = Store(dense, element.indices, load)
    for loop in reversed(moving):
        copy = For(loop.var, loop.extent, (copy,), loop.kind if loop is loops[-1] else LoopKind.SERIAL, loop.start)
    (user,) = with_replaced(loops[:1], load, element)
    return (Allocate(dense), *Rebuilder().stmt(copy), user)
