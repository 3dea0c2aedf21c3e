"""Puts a producer's formula into its readers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tir.analysis.accesses import Access, guarded_loads, reads, shared_depth, writes
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.bounds import bounds_of, holds
from tir.analysis.checks import bounds_checks
from tir.analysis.sources import covered
from tir.analysis.stages import Neighbours, inputs, keeps_neighbours
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Expr, Load, Var
from tir.ir.index import simplify
from tir.ir.stmt import Block, Body, Func, Let, Stmt, Store
from tir.ir.visit import (
    LARGE_EXPRESSION,
    allocated_buffers,
    holders,
    loaded_buffers,
    map_own_exprs,
    rewrite,
    stored_buffers,
    substitute,
    substitute_in,
    transform,
)
from tir.schedule.domains import through_axes
from tir.schedule.edits import without_allocation
from tir.schedule.formulas import axes_from, formula_of, require_fresh, require_temporary, within_limits
from tir.schedule.refusal import require
from tir.schedule.site import Site, find_block, site_at
from tir.schedule.step import BlockRef
from tir.schedule.trials import reusing_trial


def compute_inline(func: Func, block: BlockRef) -> tuple[Func, None]:
    """Replaces each read of what a block writes by its formula, and removes the block and its buffer."""
    site = find_block(func, block)
    return reusing_trial(func, (compute_inline, site.node), lambda: _compute_inline(site)), None


def _compute_inline(site: Site[Block]) -> Func:
    action = f"inline block {site.node.name}"
    site = through_axes(site, action)
    func, block = site.func, site.node
    target, value = formula_of(site, action)
    buffer = target.buffer
    require_temporary(func, buffer, block, action)
    require_fresh(block, buffer, value, action)
    places, axes = axes_from(block, target, value.vars, action)
    users, sources = reads(func, buffer), writes(func, buffer)
    if site.scope.ancestors and not all(read.inside(site.scope.node) for read in users):
        raise ScheduleError(f"cannot {action}: {buffer.name} is read outside block {site.scope.node.name}")
    for depth in dict.fromkeys((shared_depth(*users, *sources), site.scope.depth)):
        if (answer := all_proved(covered(read, sources, depth) for read in users)) is PROVED:
            break
    require(answer, action)

    def axes_at(load: Expr) -> dict[Var, Expr]:
        element = dict(zip(places, load.args))
        return {var: simplify(substitute(found, element)) for var, found in axes.items() if var in value.vars}

    def expand(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.buffer is buffer:
            return simplify(substitute(value, {var: new for var, new in axes_at(expr).items() if new is not var}))
        return None

    def expanded(stmt: Stmt) -> Stmt:
        return map_own_exprs(stmt, lambda e: within_limits(rewrite(e, expand, lambda e: e.has_load), action))

    unchecked = _losing_their_checks(users, target, value)

    def rule(stmt: Stmt) -> Body:
        if isinstance(stmt, Block) and stmt.reads and buffer in stmt.reads:
            stmt = replace(stmt, reads=None)
        checks = bounds_checks(stmt, unchecked) if unchecked else []
        return tuple(map(expanded, (*checks, stmt)))

    after = site.removed()
    if (
        value.nodes > LARGE_EXPRESSION
        and len(users) == 1
        and users[0].block
        and isinstance(users[0].node, Load)
        and not unchecked
    ):
        after = _adopting_axes(find_block(after, users[0].block.id), axes_at(users[0].node))
    for number in holders(loaded_buffers, buffer, after.root):
        top = site_at(after, [number])
        after = top.replaced(*transform((top.node,), rule, lambda stmt: buffer in loaded_buffers(stmt)))
    after = without_allocation(after, buffer)
    for source in inputs(block):
        if sources and max(holders(stored_buffers, source, func.root), default=-1) >= sources[0].position[0]:
            old = Neighbours(func, [read for read in reads(func, source) if read.inside(block)], writes(func, source))
            new = Neighbours(after, _new_reads(func, after, source, users), writes(after, source))
            require(keeps_neighbours(old, new, depth), action)
    return after


def _losing_their_checks(users: list[Access], target: Load, value: Expr) -> list[Load | Store]:
    """The reads that may be out of bounds, unless the formula would then read out of bounds as well."""
    doubtful = [read for read in users if not holds(build.all_of(bounds_of(read)), read.guards)]
    if not doubtful:
        return []
    certain = [load for load, conditions in guarded_loads(Let(Var("value", value.dtype), value)) if not conditions]
    kept = {side for load in certain for side in zip(load.indices, load.buffer.dims)}
    sides = list(zip(target.indices, target.buffer.dims))
    if all(isinstance(index, Var) and (index, dim) in kept for index, dim in sides):
        return []
    return [read.node for read in doubtful]


def _adopting_axes(reader: Site[Block], values: Mapping[Var, Expr]) -> Func:
    """Where a removed block's axes only get other names, its one reader takes them, and the formula need not change."""
    own = {axis.var: axis for axis in reader.node.axes}
    renamed = {new: var for var, new in values.items() if new in own and (new.lo, new.hi) == (var.lo, var.hi)}
    swaps: dict[Var, Expr] = {old: renamed[old] for old in own if old in renamed}
    if len(swaps) < len(values) or allocated_buffers(reader.node):
        return reader.func
    (block,) = substitute_in((reader.node,), swaps)
    assert isinstance(block, Block)
    return reader.replaced(replace(block, axes=tuple(replace(a, var=renamed.get(a.var, a.var)) for a in block.axes)))


def _new_reads(before: Func, after: Func, buffer: Buffer, users: list[Access]) -> list[Access]:
    """The reads of `buffer` in the statements that inlining changed."""
    kept = {read.stmt for read in reads(before, buffer)} - {read.stmt for read in users}
    return [read for read in reads(after, buffer) if read.stmt not in kept]
