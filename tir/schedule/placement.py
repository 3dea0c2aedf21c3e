"""Primitives that move a block under a loop of its consumer or producer."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tir.analysis.accesses import Access, Context, accesses, accesses_at, accesses_in, mentions, reads, writes
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.bounds import holds
from tir.analysis.inverse import Inverse
from tir.analysis.sources import covered, includes, self_contained, touches
from tir.analysis.stages import (
    Neighbours,
    inputs,
    instances,
    keeps_neighbours,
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
from tir.ir.expr import ZERO, Buffer, Expr, Op, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import Block, For, Func, Let, Stmt
from tir.ir.visit import (
    children,
    holders,
    loaded_buffers,
    postorder,
    stored_buffers,
    substitute,
    used_buffers,
)
from tir.schedule.domains import Boxes, boxes_of, consuming_domain, nest_over, own_top, producing_domain, with_axes_for
from tir.schedule.edits import require_room
from tir.schedule.gathers import gathered_boxes
from tir.schedule.inlining import compute_inline, reverse_compute_inline
from tir.schedule.refusal import require, whole_number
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
    site, target = _movable(site, target, action)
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
    boxes = boxes_of(named, target.depth + 1)

    def attempt(needed: Boxes) -> Func:
        moved = nest_over(block, producing_domain(block, needed), target, keep_units)
        return _proved_producer(_move(site, target, moved, index, action), target, wanted, action)

    if gathered := gathered_boxes(named, target.context.in_loop(target.node)):
        with suppress(ScheduleError):  # The whole of each gathered dimension may yet do.
            return attempt({**boxes, **gathered})
    return attempt(boxes)


def _proved_producer(move: _Move, target: Site[For], wanted: dict[Buffer, list[Access]], action: str) -> Func:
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
    site, target = _movable(site, target, action)
    func, node, index = site.func, site.node, whole_number(index, "index")
    require(stage_of(node).independent, action)
    ready = {b: [write for write in writes(func, b) if write.under(target.node.var)] for b in inputs(node)}
    if not any(ready.values()) and any(w.position < site.position for b in ready for w in writes(func, b)):
        raise ScheduleError(f"cannot {action}: nothing under the loop writes what it reads")
    domain = consuming_domain(node, boxes_of(ready, target.depth + 1))
    move = _move(site, target, nest_over(node, domain, target, preserve_unit_loops), index, action)
    old = instances(node, site.context)
    if includes(old, instances(move.new.node, move.new.context), move.depth) is not PROVED:
        move = move.skipping_as_before(action)
    try:
        _require_same_result(move, {}, action)
    except ScheduleError as refusal:
        # A tile that is no box, such as a run of a fused loop, leaves corners of its box unready.
        if not (when := _writing_iteration(move, ready, target.depth + 1)):
            raise
        inside = move.new.context.in_block(move.new.node)
        move = move.only_where(build.all_of(build.eq(var, inside.resolve(value)) for var, value in when.items()))
        try:
            _require_same_result(move, when, action)
        except ScheduleError:
            raise refusal from None
    return move.new.func, None


def _writing_iteration(move: _Move, ready: dict[Buffer, list[Access]], depth: int) -> dict[Var, Expr]:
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


def _require_same_result(move: _Move, when: dict[Var, Expr], action: str) -> None:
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


def _last_round(site: Site[Block], depth: int) -> list[Expr]:
    """That the loops, or their low digits, which only repeat a pure block are at their end. The last run counts."""
    block, points = site.node, instances(site.node, site.context)
    own = [access for b in used_buffers(block) for access in accesses_at(site.func, b, site.position)]
    if not points.context.certain or any(a.data or (a.is_write and not a.context.certain) for a in own):
        return []
    conditions, direct = [], outer_variables(block)
    for loop in site.context.loops[depth:]:
        guards = [guard for guard in points.guards if guard not in Context().in_loop(loop).guards]
        uses = [*[index.expr for index in points.indices], *guards]
        if loop.length == 1 or loop.var in direct:
            continue
        if not any(loop.var in use.vars for use in uses):
            conditions.append(build.eq(loop.var, build.sub(loop.end, 1)))
        elif (run := _run_length(loop, uses)) > 1:
            conditions.append(build.eq(build.floormod(loop.var, run), run - 1))
    return conditions


def _run_length(loop: For, uses: list[Expr]) -> int:
    """For how many iterations at a time `uses` stay the same, since they only take quotients of the variable."""
    parents = [node for node in postorder(*uses) if loop.var in node.args]
    if loop.var in uses or loop.start is not ZERO or not all(build.is_op(node, Op.FLOORDIV) for node in parents):
        return 1
    extent, divisors = linear(loop.extent), [linear(node.args[1]) for node in parents]
    fixed = not any(divisor.terms for divisor in divisors)
    return math.gcd(extent.const, *extent.terms.values(), *[divisor.const for divisor in divisors]) if fixed else 1


def _owner(access: Access) -> str:
    return f"block {access.block.name}" if access.block else "another statement"


def _others(func: Func, buffer: Buffer, block: Block) -> list[Access]:
    return [read for read in reads(func, buffer) if not read.inside(block)]


def _movable(site: Site[Block], target: Site[For], action: str) -> tuple[Site[Block], Site[For]]:
    """The same two, once the block has an axis for each loop that it uses directly and would leave."""
    block = site.node
    if not site.ancestors or site.scope.node is not target.scope.node:
        raise ScheduleError(f"cannot {action}: they are not directly in the same block")
    if target.node in site.ancestors:
        raise ScheduleError(f"cannot {action}: it is already under the loop")
    free = outer_variables(block)
    around = site.ancestors[len(site.scope.ancestors) :] if free else ()
    if lets := [s.var.name for stmt in around for s in children(stmt) if isinstance(s, Let) and s.var in free]:
        raise ScheduleError(f"cannot {action}: its body uses {lets[0]} directly, not through an axis")
    if left := [loop for loop in site.loops if loop.var in free and loop not in target.ancestors]:
        site = site.rebuilt(with_axes_for(block, left, site.loops, action))
        target = find_loop(site.func, target.node.var)
    require_room(target, len(site.node.axes))
    return site, target


@dataclass(frozen=True)
class _Move:
    old: Site[Block]
    new: Site[Block]
    depth: int  # The number of loops around both places.

    def skipping_as_before(self, action: str) -> _Move:
        """With a predicate that leaves out exactly the points at which the block did not run."""
        old, block = instances(self.old.node, self.old.context), self.new.node
        exact = old.context.certain and not old.data and holds(touches(old, self.depth, old.indices), old.guards)
        if not exact:
            raise ScheduleError(f"cannot {action}: which of its points run is not known, or depends on the data")
        return self.only_where(touches(old, self.depth, [linear(axis.binding) for axis in block.axes]))

    def only_where(self, condition: Expr) -> _Move:
        block = self.new.node
        inside = self.new.context.in_block(block)
        needed = [
            part for part in build.conjuncts(simplify(condition)) if not holds(inside.resolve(part), inside.guards)
        ]
        after = self.new.replaced(replace(block, predicate=build.all_of([block.predicate, *needed])))
        return _Move(self.old, find_block(after, block.id), self.depth)

    def require_same_neighbours(
        self, buffer: Buffer, action: str, matters: Callable[[Access], bool], last_round_only: bool = False
    ) -> None:
        """`matters` picks among the accesses that stay. Of a buffer that the block only reads, only writes can."""
        written = buffer in stored_buffers(self.old.node)

        def side(site: Site[Block]) -> Neighbours:
            group = (accesses if written else writes)(site.func, buffer)
            others = [access for access in group if not access.inside(site.node) and matters(access)]
            moved = accesses_at(site.func, buffer, site.position)
            if last_round_only and (last := _last_round(site, self.depth)):
                moved = [replace(access, context=access.context.assuming(*last)) for access in moved]
            return Neighbours(site.func, moved, others)

        if written or self._crosses_write(buffer):
            require(keeps_neighbours(side(self.old), side(self.new), self.depth), action)

    def _crosses_write(self, buffer: Buffer) -> bool:
        """Does a statement of the root from the old place to the new write it?"""
        first, last = sorted(site.position[0] for site in (self.old, self.new))
        return any(first <= number <= last + 1 for number in holders(stored_buffers, buffer, self.old.func.root))


def _move(site: Site[Block], target: Site[For], moved: Stmt, index: int, action: str) -> _Move:
    block = site.node
    depth = sum(isinstance(stmt, For) and stmt in target.ancestors for stmt in site.ancestors)
    body = target.node.body
    if _comes_first(site, target):
        consuming = [n for buffer in outputs(block) for n in holders(loaded_buffers, buffer, target.node)]
        first, last = 0, min(consuming, default=len(body))
    else:
        producing = [n for buffer in inputs(block) for n in holders(stored_buffers, buffer, target.node)]
        first, last = max(producing, default=-1) + 1, len(body)
    at = {-1: last, -2: first}.get(index, index)
    if not 0 <= at <= len(body):  # The proofs refuse a place on the wrong side of a neighbour.
        raise ScheduleError(f"cannot {action}: index must be -1, -2, or from {first} to {last}")
    after = find_loop(site.removed(), target.node.var).inserted(at, moved)
    return _Move(site, find_block(after, block.id), depth)


def _comes_first(site: Site[Stmt], other: Site[Stmt]) -> bool:
    ours, theirs = (*site.ancestors, site.node), (*other.ancestors, other.node)
    level = next(n for n, (a, b) in enumerate(zip(ours, theirs)) if a is not b)
    siblings = children(ours[level - 1])
    return siblings.index(ours[level]) < siblings.index(theirs[level])
