"""Shapes the spatial loops inside a reduction into a tile whose accumulators fit the vector registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from tir.analysis.inverse import determined
from tir.analysis.strides import step
from tir.codegen.passes.effort import SMALL_TILE, by_effort, unless_small
from tir.codegen.passes.nests import (
    accumulated,
    each_loop,
    full_extent,
    lanes_for,
    loads,
    nested,
    perfect_nest,
    place,
    stores,
    usual_extent,
    weight,
)
from tir.codegen.passes.partial_sums import terms_commute
from tir.codegen.passes.rebuild import Rebuilder, counter, strips
from tir.codegen.target import Target
from tir.ir.expr import ZERO, Expr, Var
from tir.ir.index import linear
from tir.ir.stmt import Body, For, Let, LoopKind, Store
from tir.ir.visit import stored_buffers

_UPDATES_IN_FLIGHT = 8  # Two multiply-add units, with a latency of four cycles.
_SHORT_REDUCTION = 32
_WIDEST_WINDOW = 11
_HEAVIEST_TERM = 12


@dataclass(frozen=True)
class _Nest:
    """Perfectly nested loops. Each point of the spatial ones updates elements of its own, so they may go anywhere."""

    around: list[For]  # Spatial.
    reduce: list[For]
    tile: list[For]  # Spatial; the last is vectorized.
    lanes: int

    def units(self, loop: For) -> int:
        """The iterations of a spatial loop that one register holds."""
        return self.lanes if loop is self.tile[-1] else 1

    def count(self, loop: For) -> int:
        return -(-usual_extent(loop) // self.units(loop))


@by_effort
def shape_tiles(body: Body, target: Target, small: bool) -> Body:
    """Cuts up a tile that is too large, and enlarges one that is too small with the loops around it."""
    return _reshaped(body, target, _small_factors if small else _best_factors, windows=not small)


@unless_small
def shape_edge_tiles(body: Body, target: Target) -> Body:
    """A tile's loop whose extent is not known moves outside the reduction, so that the rest stays in registers."""
    return _reshaped(body, target, _edge_factors)


def _reshaped(
    body: Body, target: Target, choose: Callable[[_Nest, Target], dict[For, int] | None], windows: bool = False
) -> Body:
    def reshaped(loop: For) -> Body | None:
        if not (nest := _as_nest(loop, target)):
            return None
        if windows and (shared := _with_shared_rows(nest, target)):
            return shared
        factors = choose(nest, target)
        return _tiled(nest, factors) if factors else (loop,)

    return each_loop(body, reshaped)


def _as_nest(top: For, target: Target) -> _Nest | None:
    loops = perfect_nest(top)
    last = loops[-1]
    if last.kind is not LoopKind.VECTORIZED or any(loop.kind is LoopKind.PARALLEL for loop in loops):
        return None
    depths = [depth for depth, loop in enumerate(loops) if accumulated(loop)]
    if not depths or depths[-1] - depths[0] >= len(depths) or not all(isinstance(s, Store | Let) for s in last.body):
        return None
    nest = _Nest(
        loops[: depths[0]], loops[depths[0] : depths[-1] + 1], loops[depths[-1] + 1 :], lanes_for(last, target)
    )
    names = {loop.var for loop in loops}
    if not nest.tile or any(not names.isdisjoint(loop.start.vars | loop.extent.vars) for loop in loops):
        return None
    spatial = [loop.var for loop in nest.around + nest.tile]
    targets = {store.buffer: place(store) for store in stores(last)}
    local = {stmt.var for stmt in last.body if isinstance(stmt, Let)}.union(loop.var for loop in nest.reduce)
    if any(targets.get(at.buffer, at) is not at for at in (*loads(last), *map(place, stores(last)))):
        return None
    for at in targets.values():
        if not local.isdisjoint(at.vars) or any(index.has_load for index in at.indices):
            return None
        if len(determined([linear(index) for index in at.indices], spatial)) < len(spatial):
            return None
    return nest


def _with_shared_rows(nest: _Nest, target: Target) -> Body:
    """In a convolution, neighbouring rows of the tile load the same vectors for neighbouring terms.

    With those terms innermost and unrolled, each vector is loaded once.
    """
    vector = nest.tile[-1]
    indices = [linear(index) for load in loads(vector) if vector.var in load.vars for index in load.indices]
    room = (target.registers - 2) // 2 // len(stored_buffers(vector))  # As many loads are live as accumulators.
    for window, rows in product(reversed(nest.reduce), nest.tile[:-1]):
        slides = any(step(index, rows.var) == 1 and step(index, window.var) in (1, -1) for index in indices)
        if not slides or not 3 <= (window.length or 0) <= _WIDEST_WINDOW or not full_extent(rows):
            continue
        count = nest.count(rows)
        height = max([n for n in range(1, room + 1) if count % n == 0], default=0)
        if height < 3 or weight(vector) > _HEAVIEST_TERM:
            continue
        if window is nest.reduce[-1] or all(map(terms_commute, nest.reduce)):
            width = max(n for n in range(1, room // height + 1) if n == 1 or nest.count(vector) % n == 0)
            reduce = [*(loop for loop in nest.reduce if loop is not window), replace(window, kind=LoopKind.UNROLLED)]
            return _tiled(replace(nest, reduce=reduce), {rows: height, vector: width})
    return ()


def _edge_factors(nest: _Nest, target: Target) -> dict[For, int] | None:
    unknown = [loop for loop in nest.tile if loop.length is None and loop.extent.hi > nest.units(loop)]
    if not unknown or not all(map(full_extent, unknown)):
        return None
    return {loop: 1 if loop in unknown else nest.count(loop) for loop in nest.tile}


def _small_factors(nest: _Nest, target: Target) -> dict[For, int] | None:
    """Just enough accumulators, in tiles that are all alike."""
    room, factors = SMALL_TILE // len(stored_buffers(nest.tile[-1])), {}
    for loop in reversed(nest.around[-2:] + nest.tile):
        count = nest.count(loop) if loop.length and loop.length % nest.units(loop) == 0 else 1
        factors[loop] = max([factor for factor in range(1, room + 1) if count % factor == 0], default=1)
        room //= factors[loop]
    same = all(factor == (nest.count(loop) if loop in nest.tile else 1) for loop, factor in factors.items())
    return None if same else factors


def _best_factors(nest: _Nest, target: Target) -> dict[For, int] | None:
    outputs = len(stored_buffers(nest.tile[-1]))
    present = prod(map(nest.count, nest.tile)) * outputs
    bounded = all(map(full_extent, nest.tile))
    terms = prod(map(usual_extent, nest.reduce))
    if bounded and target.registers * 3 // 8 <= present < target.registers - 1 or terms < 4:
        return None
    # Strips of a long row would each sweep the whole of a long reduction's input.
    if (not bounded or present > 4 * target.registers) and terms > _SHORT_REDUCTION:
        return None
    loops = nest.around[-2:] + nest.tile
    operands = [load for load in loads(nest.tile[-1]) if load.buffer not in stored_buffers(nest.tile[-1])]
    uses = [[n for n, loop in enumerate(loops) if loop.var in load.vars] for load in operands]
    counts = list(map(nest.count, loops))

    def cost(factors: tuple[int, ...]) -> float:
        size, fetched = prod(factors) * outputs, [prod([factors[n] for n in used]) for used in uses]
        if size + sum(fetched) - max(fetched, default=0) + 1 > target.registers:
            return float("inf")
        tiles = prod([-(-count // factor) for count, factor in zip(counts, factors)])
        ragged = sum([count % factor > 0 for count, factor in zip(counts, factors)])
        # Whole vectors may come from beyond the L1 cache, while neighbouring scalars share a line.
        traffic = sum([count * (1 if len(loops) - 1 in used else 0.25) for count, used in zip(fetched, uses)])
        cycles = max(size, sum(fetched), _UPDATES_IN_FLIGHT) + traffic + 2 * size / terms
        return tiles * cycles * (1 + ragged / 8)

    best = min(_shapes(counts, (target.registers - 2) // outputs), key=cost, default=None)
    current = (*[1] * (len(loops) - len(nest.tile)), *map(nest.count, nest.tile))
    if best is None or (bounded and cost(best) > 0.9 * cost(current)):
        return None
    return dict(zip(loops, best))


def _shapes(counts: list[int], room: int) -> Iterator[tuple[int, ...]]:
    if not counts:
        yield ()
        return
    for factor in range(1, min(counts[0], room) + 1):
        if counts[0] % factor == 0 or factor in (2, 3, 4, 6):
            yield from ((factor, *rest) for rest in _shapes(counts[1:], room // factor))


def _tiled(nest: _Nest, factors: dict[For, int]) -> Body:
    """With `factors[loop]` registers' worth of each spatial loop inside the reduction, and the rest outside."""
    outside, inside, values = [], [], dict[Var, Expr]()
    for loop in nest.around + nest.tile:
        width = factors.get(loop, 1) * nest.units(loop)
        if width == 1:
            outside.append(replace(loop, kind=LoopKind.SERIAL))
        elif width >= usual_extent(loop) and full_extent(loop):
            inside.append(loop)
        else:
            outer, first, length = strips(loop, width)
            var = counter(f"{loop.var.name}_i", ZERO, length)
            values[loop.var] = (first + linear(var)).expr
            outside.append(outer)
            inside.append(For(var, length, (), loop.kind))
    return Rebuilder().body(nested(outside + nest.reduce + inside, Rebuilder(values).body(nest.tile[-1].body)))
