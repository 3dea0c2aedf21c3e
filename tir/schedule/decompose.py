"""Separates a reduction's init from its update."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.accesses import accesses
from tir.analysis.bounds import holds
from tir.analysis.dependences import stays_before
from tir.analysis.inverse import Inverse
from tir.analysis.regions import span
from tir.analysis.sources import self_contained
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Expr, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import AxisKind, Block, BlockId, Check, For, Func, If, Stmt, loop_var
from tir.ir.visit import (
    changes_in,
    clone,
    free_vars,
    loaded_buffers,
    read_buffers,
    stored_buffers,
    substitute,
    walk,
    write_buffers,
)
from tir.schedule.edits import nest
from tir.schedule.refusal import require
from tir.schedule.site import Site, find_block, find_loop
from tir.schedule.step import BlockRef, LoopRef


def decompose_reduction(func: Func, block: BlockRef, loop: LoopRef) -> tuple[Func, BlockRef]:
    """Moves a block's init into a block `<name>_init` just before `loop`. The rest becomes `<name>_update`."""
    site, top = find_block(func, block), find_loop(func, loop)
    old = site.node
    action = f"decompose block {old.name} at loop {top.node.var.name}"
    if not old.init:
        raise ScheduleError(f"cannot {action}: it has no init")
    if top.node not in site.loops:
        raise ScheduleError(f"cannot {action}: the loop is not around it")
    for outer in top.loops:
        if outer.length != 1 and any(outer.var in axis.binding.vars for axis in old.axes_of(AxisKind.REDUCE)):
            raise ScheduleError(f"cannot {action}: reduce loop {outer.var.name} is outside it. Decompose there instead")
    init, made = hoisted_init(site, top, action)
    top = find_loop(site.replaced(replace(without_init(old), name=f"{old.name}_update")), loop)
    return top.replaced(init, top.node), BlockRef(made)


def without_init(block: Block) -> Block:
    """The update alone, which lists its output as its first read."""
    accumulated = [buffer for buffer in write_buffers(block) if buffer in loaded_buffers(block)]
    return replace(block, init=(), reads=tuple(dict.fromkeys([*accumulated, *read_buffers(block)])))


def hoisted_init(site: Site[Block], top: Site[For], action: str) -> tuple[Stmt, BlockId]:
    """A nest that is proved to do the work of the block's init if it runs just before `top`, and its block."""
    block = site.node
    for buffer in {b: None for stmt in block.init for b in (*stored_buffers(stmt), *loaded_buffers(stmt))}:
        group = [access for access in accesses(site.func, buffer) if access.under(top.node.var)]
        moved = [access for access in group if access.context.in_init and access.inside(block)]
        others = [access for access in group if access not in moved]
        if buffer in block.allocs:  # Each of the two blocks gets its own.
            require(self_contained(others, site.depth), f"{action}, as its init fills {buffer.name} for its body")
        else:
            require(stays_before(moved, others, top.depth), action)
    return _init_nest(site, top, action)


def _init_nest(site: Site[Block], top: Site[For], action: str) -> tuple[Stmt, BlockId]:
    """Copies of the loops that the spatial axes use, around the init. The others stand where the init runs."""
    block = site.node
    between = site.ancestors[len(top.ancestors) :]
    reduce_axes = block.axes_of(AxisKind.REDUCE)
    spatial = tuple(axis for axis in block.axes if axis not in reduce_axes)
    first = [build.eq(axis.binding, axis.start) for axis in reduce_axes]
    runs = site.context.in_block(block).in_init_of(block).guards
    used = frozenset[Var]().union(*[axis.binding.vars for axis in spatial], *map(free_vars, block.init))
    values: dict[Var, Expr] = {axis.var: axis.start for axis in reduce_axes}
    idle = [stmt.var for stmt in between if isinstance(stmt, For) and stmt.var not in used]
    firsts = Inverse([linear(a.binding) for a in reduce_axes], [linear(a.start) for a in reduce_axes], idle).guess()
    loops, conditions = [], []
    for stmt, child in zip(between, (*between[1:], block)):
        if isinstance(stmt, If):
            conditions.append(stmt.condition if child in stmt.body else build.negate(stmt.condition))
        elif isinstance(stmt, For):
            start, extent = (simplify(substitute(bound, values)) for bound in (stmt.start, stmt.extent))
            if stmt.var in used:
                values[stmt.var] = var = loop_var(f"{stmt.var.name}_init", extent, start)
                loops.append(replace(stmt, var=var, start=start, extent=extent))
            elif holds(build.eq(stmt.var, stmt.start), runs):
                values[stmt.var] = start
                conditions.append(build.lt(0, extent))
            elif free_vars(top.node) >= firsts[stmt.var].vars and holds(build.eq(stmt.var, firsts[stmt.var]), runs):
                values[stmt.var] = firsts[stmt.var]
                conditions += span(start, extent).conditions(linear(firsts[stmt.var]))
            else:
                raise ScheduleError(f"cannot {action}: the init runs in more than one iteration of {stmt.var.name}")
    predicate = simplify(substitute(build.all_of([*conditions, block.predicate, *first]), values))
    init = Block(f"{block.name}_init", spatial, block.init, allocs=block.allocs, annotations=block.annotations)
    (copy,) = clone((init,), values)
    assert isinstance(copy, Block)
    (result,) = nest(loops, (replace(copy, predicate=predicate, storage=block.storage),))
    visible = free_vars(top.node)
    if not site.context.in_block(block).certain and not _decided_beforehand(between, predicate):
        raise ScheduleError(f"cannot {action}: whether the init runs depends on data that the loop may change")
    if not free_vars(result) <= visible:
        raise ScheduleError(f"cannot {action}: the init uses a value that is defined inside the loop")
    return result, copy.id


def _decided_beforehand(between: tuple[Stmt, ...], predicate: Expr) -> bool:
    """Can the predicate and the loops' bounds be read before the first of `between`? No branch may guard a bound."""
    bounds = [stmt.end for stmt in between if isinstance(stmt, For) and stmt.end.has_load]
    guarded = any(isinstance(stmt, Check) or (bounds and isinstance(stmt, If)) for stmt in walk(between[0]))
    return not guarded and not changes_in(between[0], predicate, *bounds)
