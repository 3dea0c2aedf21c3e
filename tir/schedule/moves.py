"""A block before and after it is moved into a loop, and what both ways of moving one must prove."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tir.analysis.accesses import Access, accesses, accesses_at, writes
from tir.analysis.bounds import holds
from tir.analysis.context import Context
from tir.analysis.sources import touches
from tir.analysis.stages import (
    Neighbours,
    inputs,
    instances,
    keeps_neighbours,
    outer_variables,
    outputs,
)
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import ZERO, Buffer, Expr, Op
from tir.ir.index import linear, simplify
from tir.ir.stmt import Block, For, Let, Stmt
from tir.ir.visit import (
    children,
    holders,
    loaded_buffers,
    postorder,
    stored_buffers,
    used_buffers,
)
from tir.schedule.domains import through_axes
from tir.schedule.edits import require_room
from tir.schedule.refusal import require
from tir.schedule.site import Site, find_block, find_loop


def movable(site: Site[Block], target: Site[For], action: str) -> tuple[Site[Block], Site[For]]:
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
    if (site := through_axes(site, action, target.ancestors)).node is not block:
        target = find_loop(site.func, target.node.var)
    require_room(target, len(site.node.axes))
    return site, target


@dataclass(frozen=True)
class Move:
    old: Site[Block]
    new: Site[Block]
    depth: int  # The number of loops around both places.

    def skipping_as_before(self, action: str) -> Move:
        """With a predicate that leaves out exactly the points at which the block did not run."""
        old, block = instances(self.old.node, self.old.context), self.new.node
        exact = old.context.certain and not old.data and holds(touches(old, self.depth, old.indices), old.guards)
        if not exact:
            raise ScheduleError(f"cannot {action}: which of its points run is not known, or depends on the data")
        return self.only_where(touches(old, self.depth, [linear(axis.binding) for axis in block.axes]))

    def only_where(self, condition: Expr) -> Move:
        block = self.new.node
        inside = self.new.context.in_block(block)
        needed = [
            part for part in build.conjuncts(simplify(condition)) if not holds(inside.resolve(part), inside.guards)
        ]
        after = self.new.replaced(replace(block, predicate=build.all_of([block.predicate, *needed])))
        return Move(self.old, find_block(after, block.id), self.depth)

    def require_same_neighbours(
        self, buffer: Buffer, action: str, matters: Callable[[Access], bool], last_round_only: bool = False
    ) -> None:
        """`matters` picks among the accesses that stay. Of a buffer that the block only reads, only writes can."""
        written = buffer in stored_buffers(self.old.node)

        def side(site: Site[Block]) -> Neighbours:
            group = (accesses if written else writes)(site.func, buffer)
            others = [access for access in group if not access.inside(site.node) and matters(access)]
            moved = accesses_at(site.func, buffer, site.position)
            if last_round_only and (last := last_round(site, self.depth)):
                moved = [replace(access, context=access.context.assuming(*last)) for access in moved]
            return Neighbours(site.func, moved, others)

        if written or self._crosses_write(buffer):
            require(keeps_neighbours(side(self.old), side(self.new), self.depth), action)

    def _crosses_write(self, buffer: Buffer) -> bool:
        """Does a statement of the root from the old place to the new write it?"""
        first, last = sorted(site.position[0] for site in (self.old, self.new))
        return any(first <= number <= last + 1 for number in holders(stored_buffers, buffer, self.old.func.root))


def moved_to(site: Site[Block], target: Site[For], moved: Stmt, index: int, action: str) -> Move:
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
    return Move(site, find_block(after, block.id), depth)


def _comes_first(site: Site[Stmt], other: Site[Stmt]) -> bool:
    ours, theirs = (*site.ancestors, site.node), (*other.ancestors, other.node)
    level = next(n for n, (a, b) in enumerate(zip(ours, theirs)) if a is not b)
    siblings = children(ours[level - 1])
    return siblings.index(ours[level]) < siblings.index(theirs[level])


def last_round(site: Site[Block], depth: int, in_runs: bool = False) -> list[Expr]:
    """That the loops which only repeat a block are at their end, and with `in_runs` the low digits that do."""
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
        elif in_runs and (run := _run_length(loop, uses)) > 1:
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
