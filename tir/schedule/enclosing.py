"""Wraps loops or blocks in a new block, whose axes say which tile they work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.bounds import holds, lower_bound, upper_bound
from tir.analysis.context import Context
from tir.analysis.inverse import Inverse
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import ONE, ZERO, Var
from tir.ir.index import Linear, constant, exact_quotient, linear, product, simplify
from tir.ir.stmt import Axis, AxisKind, Block, Body, For, Func, Stmt, loop_var
from tir.ir.visit import children, free_vars, map_bodies, transform, walk
from tir.schedule.decompose import hoisted_init, without_init
from tir.schedule.edits import rebind, require_room
from tir.schedule.refusal import listed
from tir.schedule.site import Site, child_blocks, describe, find_block, find_loop, site_at
from tir.schedule.step import BlockRef, LoopRef


def blockize(
    func: Func, target: LoopRef | Sequence[BlockRef], preserve_unit_iters: bool = True
) -> tuple[Func, BlockRef]:
    """Makes a block `<name>_o` of a loop, or a block `outer_<names>_` of neighbouring blocks and their loops."""
    if not isinstance(target, LoopRef):
        return _around_blocks(func, [find_block(func, block) for block in listed(target, "the target")])
    top = find_loop(func, target)
    action = f"make a block of {describe(top.node)}"
    blocks = child_blocks(top.node.body)
    if len(blocks) != 1:
        raise ScheduleError(f"cannot {action}: it must hold one block. To enclose several, give a list of them")
    require_room(top, 2)
    site = find_block(func, blocks[0].id)
    tile = _Tile(top, (top.node,))
    init: Body = ()
    if site.node.init:
        init = (hoisted_init(site, top, action)[0],)
        top = find_loop(site.replaced(without_init(site.node)), target)
    body = tile.divided((top.node,))
    init = transform(tile.divided(_as_init(init[0], tile, action)), _without_idle_loop) if init else ()
    outer = tile.block(f"{site.node.name}_o", body, init)
    return top.replaced(outer), BlockRef(outer.id)


def _around_blocks(func: Func, sites: list[Site[Block]]) -> tuple[Func, BlockRef]:
    if not sites or any(not site.ancestors or site.scope.node is not sites[0].scope.node for site in sites):
        raise ScheduleError("cannot make a block of these blocks: give one or more from the same scope")
    action = f"make a block of {', '.join(site.node.name for site in sites)}"
    positions = sorted(site.position for site in sites)
    level = next((n for n, (a, b) in enumerate(zip(positions[0], positions[-1])) if a != b), len(positions[0]) - 1)
    first = site_at(func, positions[0][: level + 1])
    parent = first.parent
    stmts = children(parent.node)[positions[0][level] : positions[-1][level] + 1]
    if child_blocks(stmts) != [site.node for site in sorted(sites, key=lambda site: site.position)]:
        raise ScheduleError(f"cannot {action}: other blocks lie between them")
    if not all(isinstance(stmt, For | Block) for stmt in stmts):
        raise ScheduleError(f"cannot {action}: other statements lie between them")
    require_room(parent, 1)
    tile = _Tile(first, stmts)
    outer = tile.block(f"outer_{''.join(f'{site.node.name}_' for site in sites)}", tile.divided(stmts), ())

    def spliced(body: Body) -> Body:
        if stmts[0] in body and stmts[-1] not in body:
            raise ScheduleError(f"cannot {action}: they are in different branches")
        return tuple(outer if stmt is stmts[0] else stmt for stmt in body if stmt not in stmts[1:])

    return parent.replaced(map_bodies(parent.node, spliced)), BlockRef(outer.id)


class _Tile:
    """Collects the axes of the new block, as it writes each binding as `outer axis * extent + inner axis`."""

    def __init__(self, place: Site[Stmt], stmts: Body) -> None:
        self.place, self.axes = place, dict[object, Axis]()
        self.outside = {loop.var for loop in place.loops}
        self.visible = frozenset[Var]().union(*map(free_vars, stmts))
        # With one block, what its predicate says of the outer loops alone holds for the whole tile.
        while len(stmts) == 1 and isinstance(stmts[0], For):
            stmts = stmts[0].body
        parts = build.conjuncts(stmts[0].predicate) if len(stmts) == 1 and isinstance(stmts[0], Block) else []
        self.conditions = [part for part in parts if not part.has_load and part.vars <= self.visible]
        self.context: Context = place.context.assuming(*self.conditions)

    def divided(self, body: Body, loops: tuple[For, ...] = ()) -> Body:
        def visit(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Block):
                return self._inner_block(stmt, loops)
            return map_bodies(
                stmt, lambda inner: self.divided(inner, (*loops, stmt) if isinstance(stmt, For) else loops)
            )

        return tuple(map(visit, body))

    def _inner_block(self, block: Block, loops: Sequence[For]) -> Block:
        axes, values, inside = [], {}, {loop.var for loop in loops}
        for axis in block.axes:
            inner, outer = linear(axis.binding).partition(inside)
            separable = self.outside.isdisjoint(inner.vars) and axis.binding.vars - inside <= self.visible
            if not separable or axis.binding.has_load or (block.init and axis.kind is AxisKind.REDUCE):
                axes.append(axis)
                continue
            least = lower_bound(inner, [*self.place.loops, *loops])
            extent = upper_bound(inner, [*self.place.loops, *loops]) - least + 1
            corner = outer + least
            number = exact_quotient(corner, extent) if extent.lo > 0 else None
            number, scale = (corner, constant(1)) if number is None else (number, extent)
            tile = self._outer_axis(axis, number, scale)
            value = product(linear(tile.var), scale)
            if extent.expr is not ONE:
                axes.append(
                    Axis(loop_var(f"{axis.var.name}_i", extent.expr), axis.kind, extent.expr, (inner - least).expr)
                )
                value = value.without_units() + linear(axes[-1].var)
            values[axis.var] = value.expr
        predicate = build.all_of(part for part in build.conjuncts(block.predicate) if part not in self.conditions)
        init, body = rebind(block.init, values), rebind(block.body, values)
        return replace(block, axes=tuple(axes), predicate=predicate, init=init, body=body)

    def _outer_axis(self, axis: Axis, binding: Linear, scale: Linear) -> Axis:
        key = (binding, axis.kind, axis.var.name if not binding.terms else None)
        if key not in self.axes:
            start = lower_bound(binding, self.place.loops)
            extent = (upper_bound(binding, self.place.loops) - start + 1).expr
            tiles = simplify(build.ceildiv(axis.extent, scale.expr))
            inside = build.all_of([build.le(0, binding.expr), build.lt(binding.expr, tiles)])
            if extent is not ONE and axis.start is ZERO and holds(self.context.resolve(inside), self.context.guards):
                start, extent = constant(0), tiles
            var = loop_var(f"{axis.var.name}_o", extent, start.expr)
            self.axes[key] = Axis(var, axis.kind, extent, binding.expr, start.expr)
        return self.axes[key]

    def block(self, name: str, body: Body, init: Body) -> Block:
        """Where the axes determine an outer loop, what is inside uses them instead, so that it can be moved."""
        axes = tuple(self.axes.values())
        forms = [linear(axis.binding) for axis in axes]
        solved = Inverse(forms, [linear(axis.var) for axis in axes], self.outside, self.context.guards).solved
        used = frozenset[Var]().union(*map(free_vars, init + body))
        values = {var: value.expr for var, value in solved.items() if var in used}
        return Block(name, axes, rebind(body, values), rebind(init, values), build.all_of(self.conditions))


def _without_idle_loop(stmt: Stmt) -> Body | None:
    idle = isinstance(stmt, For) and stmt.length == 1 and not any(stmt.var in free_vars(s) for s in stmt.body)
    return children(stmt) if idle else None


def _as_init(nest: Stmt, tile: _Tile, action: str) -> Body:
    """The hoisted init, less the conditions that being the init of the new block now stands for."""
    (block,) = child_blocks([nest])
    context = tile.context
    for loop in walk(nest):
        context = context.in_loop(loop) if isinstance(loop, For) and block in walk(loop) else context
    first = [build.eq(axis.binding, axis.start) for axis in tile.axes.values() if axis.kind is AxisKind.REDUCE]
    if not holds(context.resolve(build.all_of(first)), context.in_block(block).guards):
        raise ScheduleError(f"cannot {action}: the init does not run in the first tile of the reduction")
    given = context.assuming(*first)
    parts = [part for part in build.conjuncts(block.predicate) if not holds(given.resolve(part), given.guards)]
    trimmed = replace(block, predicate=build.all_of(parts))
    return transform((nest,), lambda stmt: trimmed if stmt is block else None)
