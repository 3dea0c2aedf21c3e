"""Primitives that move a block under a loop of its consumer or producer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tir.analysis.accesses import Access, accesses, accesses_in, mentions, reads, writes
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.inverse import Inverse
from tir.analysis.sources import covered, includes, self_contained
from tir.analysis.stages import (
    inputs,
    instances,
    outer_variables,
    outputs,
    own_nest,
    runs_once,
    runs_whole_points,
    serial_axes,
    stage_of,
    terms_in_order,
)
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Expr, Var
from tir.ir.index import linear
from tir.ir.stmt import Block, For, Func
from tir.ir.visit import (
    loaded_buffers,
    substitute,
)
from tir.schedule.domains import Boxes, boxes_of, consuming_domain, nest_over, own_top, producing_domain
from tir.schedule.gathers import gathered_boxes
from tir.schedule.inlining import compute_inline
from tir.schedule.moves import Move, last_round, movable, moved_to
from tir.schedule.refusal import require, whole_number
from tir.schedule.reverse_inlining import reverse_compute_inline
from tir.schedule.site import Site, describe, find_block, find_loop
from tir.schedule.step import BlockRef, LoopRef
from tir.schedule.trials import reusing_trial


def compute_at(
    func: Func, block: BlockRef, loop: LoopRef, preserve_unit_loops: bool = False, index: int = -1
) -> tuple[Func, None]:
    """Computes, in each iteration of `loop`, the part of a producer that the consumers under it read."""
    if isinstance(loop, LoopRef) and isinstance(loop.var, str):
        return compute_inline(func, block) if loop.var == "inline" else (func, None)
    site, target = find_block(func, block), find_loop(func, loop)
    key = (compute_at, site.node, target.node, bool(preserve_unit_loops), whole_number(index, "index"))
    return reusing_trial(func, key, lambda: _compute_at(site, target, preserve_unit_loops, index)), None


def _compute_at(site: Site[Block], target: Site[For], keep_units: bool, index: int) -> Func:
    action = f"compute block {site.node.name} at {describe(target.node)}"
    site, target = movable(site, target, action)
    func, block = site.func, site.node
    require(stage_of(block).pure, action)
    wanted = {b: [read for read in _others(func, b, block) if read.under(target.node.var)] for b in outputs(block)}
    read_there = not loaded_buffers(target.node).keys().isdisjoint(wanted)
    if not read_there and any(b in func.params or _others(func, b, block) for b in wanted):
        raise ScheduleError(f"cannot {action}: nothing under the loop reads what it writes")
    for buffer in outputs(block):
        if other := next((write for write in writes(func, buffer) if not write.inside(block)), None):
            raise ScheduleError(f"cannot {action}: {_owner(other)} also writes {buffer.name}")
    named = {b: [a for a in mentions(func, b) if not a.is_write and a.under(target.node.var)] for b in wanted}
    boxes = boxes_of(named, target)

    def attempt(needed: Boxes) -> Func:
        moved = nest_over(block, producing_domain(block, needed), target, keep_units)
        return _proved_producer(moved_to(site, target, moved, index, action), target, wanted, action)

    if gathered := gathered_boxes(named, target.context.in_loop(target.node)):
        with suppress(ScheduleError):  # The whole of each gathered dimension may yet do.
            return attempt({**boxes, **gathered})
    return attempt(boxes)


def _proved_producer(move: Move, target: Site[For], wanted: dict[Buffer, list[Access]], action: str) -> Func:
    site, func, block = move.old, move.old.func, move.old.node
    old, new = instances(block, site.context), instances(move.new.node, move.new.context)
    whole = runs_whole_points(block, site.context, move.depth)
    # A point that ran in another iteration is safe to run in this one, unless the body can tell them apart.
    depths = (move.depth, 0) if outer_variables(block) <= set(func.sizes) else (move.depth,)
    if whole is not PROVED or not any(includes(old, new, depth) is PROVED for depth in depths):
        move = move.skipping_as_before(action)
        new = instances(move.new.node, move.new.context)
    if whole is not PROVED:
        # The same terms in the same order give the same result, if the init is among them.
        own = [[a for a in accesses(move.new.func, b) if a.inside(block)] for b in outputs(block)]
        checks = [runs_once(old, move.depth), terms_in_order(block, site.context, move.depth)]
        checks += [self_contained(group, target.depth + 1) for group in own]
        shared = {loop.var for loop in old.loops[: move.depth]}
        spans_iterations = any(shared & old.context.resolve(axis.var).vars for axis in serial_axes(block))
        require(whole if spans_iterations or all_proved(checks) is not PROVED else PROVED, action)
    for buffer in outputs(block):
        after = _others(move.new.func, buffer, block)
        inside = [read for read in after if read.under(target.node.var)]
        require(all_proved(covered(read, writes(func, buffer), move.depth) for read in wanted[buffer]), action)
        require(all_proved(covered(read, writes(move.new.func, buffer), target.depth + 1) for read in inside), action)
        if buffer in func.params or len(inside) < len(after):
            require(includes(new, old, move.depth), f"{action}, since {buffer.name} is also needed outside the loop")
            move.require_same_neighbours(buffer, action, lambda access: not access.under(target.node.var))
    for buffer in inputs(block):
        move.require_same_neighbours(buffer, action, lambda access: access.is_write)
    return move.new.func


def reverse_compute_at(
    func: Func, block: BlockRef, loop: LoopRef, preserve_unit_loops: bool = False, index: int = -1
) -> tuple[Func, None]:
    """Computes, in each iteration of `loop`, the part of a consumer that the producers under it have made ready."""
    if isinstance(loop, LoopRef) and isinstance(loop.var, str):
        return reverse_compute_inline(func, block) if loop.var == "inline" else (func, None)
    site, target = find_block(func, block), find_loop(func, loop)
    action = f"compute block {site.node.name} at {describe(target.node)}"
    site, target = movable(site, target, action)
    func, node, index = site.func, site.node, whole_number(index, "index")
    require(stage_of(node).independent, action)
    ready = {b: [write for write in writes(func, b) if write.under(target.node.var)] for b in inputs(node)}
    if not any(ready.values()) and any(w.position < site.position for b in ready for w in writes(func, b)):
        raise ScheduleError(f"cannot {action}: nothing under the loop writes what it reads")
    domain = consuming_domain(node, boxes_of(ready, target))
    move = moved_to(site, target, nest_over(node, domain, target, preserve_unit_loops), index, action)
    old = instances(node, site.context)
    if includes(old, instances(move.new.node, move.new.context), move.depth) is not PROVED:
        move = move.skipping_as_before(action)
    try:
        return _proved_consumer(move, {}, action), None
    except ScheduleError as refusal:
        for guarded, when in _guarded_moves(move, ready, target.depth + 1):
            with suppress(ScheduleError):
                return _proved_consumer(guarded, when, action), None
        raise refusal from None


def _guarded_moves(move: Move, ready: dict[Buffer, list[Access]], depth: int) -> Iterator[tuple[Move, dict[Var, Expr]]]:
    """A run of a fused loop is no box: it may leave corners of its box unready, or finish it only at its end."""
    if when := _writing_iteration(move, ready, depth):
        inside = move.new.context.in_block(move.new.node)
        yield move.only_where(build.all_of(build.eq(var, inside.resolve(value)) for var, value in when.items())), when
    last = last_round(move.new, move.depth, in_runs=True)
    if stage_of(move.new.node).pure is PROVED and last != last_round(move.new, move.depth):
        yield move.only_where(build.all_of(last)), {}


def _writing_iteration(move: Move, ready: dict[Buffer, list[Access]], depth: int) -> dict[Var, Expr]:
    """In the block's axes, the values of the outer `depth` loops at which what it reads is written."""
    block, found = move.old.node, dict[Var, Expr]()
    for buffer, sources in ready.items():
        own = [read for read in accesses_in(own_nest(block), buffer) if len(read.loops) == len(block.axes)]
        if sources and own and not any(access.data for access in sources + own):
            write = sources[-1]
            places = {
                Var("index", lo=index.lo, hi=index.hi): at.expr for index, at in zip(write.indices, own[0].indices)
            }
            solved = Inverse(write.indices, [*map(linear, places)], write.varying(move.depth), write.guards).solved
            outer = [loop.var for loop in write.loops[move.depth : depth] if loop.var in solved]
            found |= {var: substitute(solved[var].expr, places) for var in outer}
    return found


def _proved_consumer(move: Move, when: dict[Var, Expr], action: str) -> Func:
    """`when` may say, for some outer loops, in which iteration to look for each point."""
    site, node = move.old, move.old.node
    pure = stage_of(node).pure is PROVED
    for buffer in inputs(node):
        move.require_same_neighbours(buffer, action, lambda access: access.is_write, last_round_only=pure)
    for buffer in outputs(node):
        move.require_same_neighbours(buffer, action, lambda access: True)
    old, new = instances(node, site.context), instances(move.new.node, move.new.context)
    found = replace(new, indices=(*map(linear, when), *new.indices))
    sought = replace(old, indices=(*[linear(old.context.resolve(value)) for value in when.values()], *old.indices))
    require(includes(found, sought, move.depth), action)
    for place, points in ((site, old), (move.new, new)):
        # A pure point may be computed again, as long as it is computed whole each time.
        if not pure or (
            serial_axes(node) and runs_whole_points(place.node, place.context, own_top(place).depth) is not PROVED
        ):
            require(runs_once(points, move.depth), action)
            require(terms_in_order(place.node, place.context, move.depth), action)
    return move.new.func


def _owner(access: Access) -> str:
    return f"block {access.block.name}" if access.block else "another statement"


def _others(func: Func, buffer: Buffer, block: Block) -> list[Access]:
    return [read for read in reads(func, buffer) if not read.inside(block)]
