"""Splits a reduction into partial results, one for each iteration of a loop, and a block that joins them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tir.analysis.accesses import accesses, reads, writes
from tir.analysis.algebra import (
    Reduction,
    identity,
    may_restart_from,
    reduction_of,
    regroupable,
    stored_values,
    updates_commute,
)
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.sources import includes, self_contained
from tir.analysis.stages import inits_run, inputs, outer_variables, runs_whole_points, terms_in_order
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Expr, Load, Var
from tir.ir.index import simplify
from tir.ir.stmt import Axis, AxisKind, Block, Body, For, Func, Let, Stmt, Store, loop_var
from tir.ir.visit import clone, free_vars, loads_in, redirect, stored_buffers, substitute, substitute_in
from tir.schedule.domains import own_top
from tir.schedule.edits import loop_type, nest, with_allocation
from tir.schedule.refusal import require, whole_number
from tir.schedule.site import Site, child_blocks, describe, find_block, find_loop
from tir.schedule.step import BlockRef, LoopRef


def rfactor(func: Func, loop: LoopRef, factor_axis: int) -> tuple[Func, BlockRef]:
    """Gives each iteration of a reduce loop its own partial result, along a new dimension at `factor_axis`."""
    factored = find_loop(func, loop).node
    action = f"factor {describe(factored)} out of its reduction"
    blocks = child_blocks(factored.body)
    if len(blocks) != 1 or (found := reduction_of(blocks[0])) is None:
        raise ScheduleError(f"cannot {action}: the loop must hold one block, and that a plain reduction")
    site = find_block(func, blocks[0].id)
    block, loops = site.node, _own_loops(site, factored, action)
    top = find_loop(func, loops[0].var)
    term_loops = [other for other in loops if loop_type(other) is AxisKind.REDUCE or other is factored]
    if not isinstance(reduction := regroupable(found), Reduction):
        require(reduction, action)
        raise AssertionError("a reduction that is not regroupable comes with the reason")
    if any(other.length != 1 for other in term_loops[: term_loops.index(factored)]):
        require(updates_commute(block), f"{action}, as that interleaves the terms")
    # Under a consumer's loops, a point may be computed again in another of their iterations.
    again = runs_whole_points(block, site.context, top.depth) is not PROVED and own_top(site).depth > top.depth
    depth = own_top(site).depth if again else top.depth
    require(runs_whole_points(block, site.context, depth), action)

    rank = min(len(target.indices) for target in reduction.targets)
    at = whole_number(factor_axis, "factor_axis", -rank - 1, rank + 1) % (rank + 1)
    partials = {
        old: Buffer(f"{old.name}.rf", _inserted(old.dims, at, factored.extent), old.dtype, old.scope)
        for old in [target.buffer for target in reduction.targets]
    }
    (first,) = clone(nest(loops, (_partial_block(block, reduction, partials, at, factored, term_loops, action),)))
    gone = {other.var: other.start for other in term_loops if other is not factored}
    joining = _joining_block(block, reduction, partials, at, factored, gone)
    kept = find_loop(site.replaced(joining), top.node.var)
    after = with_allocation(kept.replaced(first, *_without(kept.node, gone)), site.scope.node.id, *partials.values())

    new = find_block(after, child_blocks([first])[0].id)
    last = find_block(after, block.id)
    require(all_proved(terms_in_order(part.node, part.context, depth) for part in (new, last)), action)
    require(inits_run(last.node, last.context, depth), f"{action}, as the init would not run")
    for buffer in partials.values():
        require(self_contained(accesses(after, buffer), top.depth), action)
        # The update may skip a load that cannot matter; the partial result still counts as joined.
        joined = [replace(read, context=last.context.in_block(last.node)) for read in reads(after, buffer)[-1:]]
        require(all_proved(includes(j, write, top.depth) for j in joined for write in writes(after, buffer)), action)
    return after, BlockRef(new.node.id)


def _own_loops(site: Site[Block], factored: For, action: str) -> list[For]:
    """The loops that the partial results get copies of: all, unless the block needs what they compute."""
    block, loops = site.node, site.loops
    between = site.ancestors[len(site.scope.ancestors) + 1 :]
    alone = 0
    while alone < len(between) and isinstance(inner := between[-alone - 1], For) and len(inner.body) == 1:
        alone += 1
    shared = loops[: len(loops) - alone]
    for other in loops:
        feeds = {axis.kind is AxisKind.REDUCE for axis in block.axes if other.var in axis.binding.vars}
        if len(feeds) > 1 or (other is factored and False in feeds):
            raise ScheduleError(f"cannot {action}: loop {other.var.name} runs over a spatial axis")
        if other in shared and (other is factored or (True in feeds and other.length != 1)):
            raise ScheduleError(f"cannot {action}: reduce loop {other.var.name} holds more than the block")
    variables = {other.var for other in loops}
    if any(other.end.has_load or variables & other.end.vars for other in loops[len(shared) :]):
        raise ScheduleError(f"cannot {action}: the bounds of its loops must not change as it runs")
    if block.allocs or variables & outer_variables(block) or not factored.extent.vars <= set(site.func.sizes):
        raise ScheduleError(f"cannot {action}: block {block.name} uses more than its axes and the sizes")
    movable = len(between) == len(loops) and not any(b in stored_buffers(loops[0]) for b in inputs(block))
    if shared and movable and free_vars(block) <= variables | free_vars(loops[0]):
        return loops
    return loops[len(shared) :]


def _inserted(values: Sequence[Expr], at: int, value: Expr) -> tuple[Expr, ...]:
    return (*values[:at], value, *values[at:])


def _axis_for(loop: For, kind: AxisKind) -> Axis:
    return Axis(loop_var(f"v{loop.var.name}", loop.extent, loop.start), kind, loop.extent, loop.var, loop.start)


def _partial_block(
    block: Block,
    reduction: Reduction,
    partials: dict[Buffer, Buffer],
    at: int,
    factored: For,
    term_loops: Sequence[For],
    action: str,
) -> Block:
    """Axes that use the factored loop, or share a loop with one that does, give way to one axis for each loop."""
    tangled = {factored.var}
    for _ in block.axes:
        tangled.update(*[a.binding.vars for a in block.axes_of(AxisKind.REDUCE) if tangled & a.binding.vars])
    tangled &= {other.var for other in term_loops}
    own = _axis_for(factored, AxisKind.SPATIAL)
    axes, by_loop, values = [own], {factored.var: own.var}, {}
    for axis in block.axes:
        if tangled.isdisjoint(axis.binding.vars):
            axes.append(axis)
            continue
        for other in term_loops:
            if other.var in axis.binding.vars and other.var not in by_loop:
                axes.append(_axis_for(other, AxisKind.REDUCE))
                by_loop[other.var] = axes[-1].var
        values[axis.var] = substitute(axis.binding, by_loop)
    init = tuple(Store(t.buffer, t.indices, v) for t, v in zip(reduction.targets, _start(block, reduction, action)))
    body: Body = (replace(block, name=f"{block.name}_rf", axes=tuple(axes), init=init, storage=None),)
    place = build.sub(own.var, factored.start)
    for old, new in partials.items():
        body = redirect(body, old, new, partial(_inserted, at=at, value=simplify(place)))
    (result,) = substitute_in(body, values)
    assert isinstance(result, Block)
    return result


def _start(block: Block, reduction: Reduction, action: str) -> Sequence[Expr]:
    """What each partial result begins as: the init if it may be counted again, else the operator's identity."""
    stored = stored_values(block.init) or {}
    values = [stored[target] for target in reduction.targets if target in stored]
    terms = {axis.var for axis in block.axes_of(AxisKind.REDUCE)}
    plain = len(values) == len(stored) == len(reduction.targets) and not any(terms & value.vars for value in values)
    if plain and not any(load in stored for load in loads_in(*values)):
        answer = may_restart_from(reduction, values)
        if answer is PROVED:
            return values
        if not reduction.operator:
            require(answer, action)
    if not reduction.operator:
        raise ScheduleError(f"cannot {action}: its init gives no value for the partial results to start from")
    return [identity(reduction.operator, reduction.targets[0].dtype)]


def _joining_block(
    block: Block, reduction: Reduction, partials: dict[Buffer, Buffer], at: int, factored: For, gone: dict[Var, Expr]
) -> Block:
    own = _axis_for(factored, AxisKind.REDUCE)
    place = simplify(build.sub(own.var, factored.start))
    terms = [Load(partials[target.buffer], _inserted(target.indices, at, place)) for target in reduction.targets]
    values: Sequence[Expr] = reduction.apply(reduction.targets, terms)
    lets = [Let(Var(f"v_{t.buffer.name}", t.dtype), v) for t, v in zip(reduction.targets, values) if len(values) > 1]
    values = [let.var for let in lets] or values
    starts = {axis.var: axis.start for axis in block.axes_of(AxisKind.REDUCE)}
    return replace(
        block,
        axes=(own, *[axis for axis in block.axes if axis.var not in starts]),
        init=substitute_in(block.init, starts),
        body=(*lets, *[Store(target.buffer, target.indices, v) for target, v in zip(reduction.targets, values)]),
        predicate=simplify(substitute(block.predicate, gone)),
        reads=None,
    )


def _without(stmt: Stmt, gone: dict[Var, Expr]) -> Body:
    if not isinstance(stmt, For):
        return (stmt,)
    body = tuple(inner for child in stmt.body for inner in _without(child, gone))
    return substitute_in(body, {stmt.var: stmt.start}) if stmt.var in gone else (replace(stmt, body=body),)
