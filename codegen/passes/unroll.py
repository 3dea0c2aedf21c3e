"""Unrolls marked loops, the loops over a tile's registers, and very short loops, within a budget of code."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tir.codegen.passes.effort import SMALL_TILE, by_effort
from tir.codegen.passes.nests import accumulated, has_loop, is_innermost, loads, place, places, stores, weight
from tir.codegen.passes.rebuild import Rebuilder, joined
from tir.codegen.target import Target
from tir.ir.expr import Buffer
from tir.ir.index import linear
from tir.ir.stmt import Body, For, LoopKind, Stmt
from tir.ir.visit import allocated_buffers, map_bodies, walk

# The most weight that unrolling may give a loop, by the reason for it.
_MARKED = 2400
_ACCUMULATING = 800
_BESIDE_A_TILE = 300
_SHORT_REDUCTION = 240
_SHORT = 48


@by_effort
def unroll_loops(body: Body, target: Target, small: bool) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        tiles = {buffer for inner in walk(stmt) if isinstance(inner, For) for buffer in accumulated(inner)}
        tiles.update(buffer for buffer in allocated_buffers(stmt) if _fits_registers(buffer, target))
        result += _unrolled((stmt,), tiles, set(), target, small)
    return tuple(result)


def _fits_registers(buffer: Buffer, target: Target) -> bool:
    return prod(dim.hi for dim in buffer.dims) * buffer.dtype.bytes * 4 <= 3 * target.registers * target.vector_bytes


def _unrolled(body: Body, tiles: set[Buffer], accumulating: set[Buffer], target: Target, small: bool) -> Body:
    """`accumulating` holds the buffers that an enclosing loop accumulates in."""
    result: list[Stmt] = []
    for stmt in body:
        if has_loop(stmt):
            inside = accumulating.union(accumulated(stmt)) if isinstance(stmt, For) else accumulating
            stmt = map_bodies(stmt, lambda inner: _unrolled(inner, tiles, inside, target, small))  # noqa: B023
        if not isinstance(stmt, For):
            result.append(stmt)
        elif stmt.length and stmt.length * (weight(stmt) - 1) <= _budget(
            stmt, stmt.length, tiles, accumulating, target, small
        ):
            for n in range(stmt.length):
                result += Rebuilder({stmt.var: (linear(stmt.start) + n).expr}).body(stmt.body)
        else:
            result.append(replace(stmt, kind=LoopKind.SERIAL) if stmt.kind is LoopKind.UNROLLED else stmt)
    return joined(result)


def is_large_tile(accumulators: int, target: Target) -> bool:
    return 2 * accumulators > target.registers


def _shares_loads(loop: For, length: int) -> bool:
    moving = {load for load in loads(loop) if loop.var in load.vars}
    later = [Rebuilder({loop.var: (linear(loop.var) + n).expr}) for n in range(1, length)]
    return any(shifted.expr(load) in moving for shifted in later for load in moving)


def _budget(loop: For, length: int, tiles: set[Buffer], accumulating: set[Buffer], target: Target, small: bool) -> int:
    if loop.kind is LoopKind.UNROLLED:
        return _MARKED if is_innermost(loop) else _BESIDE_A_TILE
    if loop.kind is not LoopKind.SERIAL or not is_innermost(loop):
        return 0
    if small:
        in_tile = any(store.buffer in accumulating for store in stores(loop)) and not accumulated(loop)
        return _ACCUMULATING if in_tile and length * len(stores(loop)) <= SMALL_TILE else 0
    if accumulated(loop):
        # The compiler keeps what unrolled terms share in registers, and would spill a large tile for that.
        is_large = is_large_tile(len(set(map(place, stores(loop)))), target)
        return _SHORT_REDUCTION if length <= 7 and not (is_large and _shares_loads(loop, length)) else 0
    moving = [at for at in places(loop) if loop.var in at.vars and at.buffer in tiles]
    if moving and length * len({(store.buffer, store.indices) for store in stores(loop)}) <= target.registers:
        return _ACCUMULATING if any(at.buffer in accumulating for at in moving) else _BESIDE_A_TILE
    return _SHORT if length <= 4 else 0
