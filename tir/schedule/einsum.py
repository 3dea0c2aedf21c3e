"""Rounds the extents of a block up, on padded copies of its buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tir.analysis.accesses import Access, accesses, accesses_at, accesses_in, mentions
from tir.analysis.algebra import reduction_of
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.bounds import bounds_of, holds
from tir.analysis.sources import includes, self_contained
from tir.analysis.stages import outer_variables, own_nest
from tir.analysis.values import always_equal
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import simplify
from tir.ir.limits import MAX_SIZE
from tir.ir.stmt import Axis, AxisKind, Block, Body, For, Func, Let, Stmt, Store, loop_var
from tir.ir.visit import (
    allocated_buffers,
    loaded_buffers,
    loads_in,
    postorder,
    read_buffers,
    redirect,
    rewrite,
    stored_buffers,
    substitute_in,
    used_buffers,
    walk,
    write_buffers,
)
from tir.schedule.domains import axes_over, nest_given, own_loops, own_top
from tir.schedule.edits import nest, with_allocation
from tir.schedule.refusal import listed, require, whole_number
from tir.schedule.site import Site, find_block, site_at
from tir.schedule.slots import require_room_for
from tir.schedule.step import BlockRef

_FINITE = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.CAST, Op.ABS, Op.MIN, Op.MAX)


def pad_einsum(func: Func, block: BlockRef, padding: Sequence[int]) -> tuple[Func, None]:
    """Rounds each axis up to a multiple of its entry in `padding`. Buffers are copied to and from `<name>_pad`."""
    site = find_block(func, block)
    old = site.node
    action = f"pad block {old.name}"
    if len(listed(padding, "padding")) != len(old.axes):
        raise ScheduleError(f"cannot {action}: padding needs one number for each of its {len(old.axes)} axes")
    grown: dict[Var, Expr] = {}
    for axis, given in zip(old.axes, padding):
        multiple = whole_number(given, "a multiple to pad to", 1, MAX_SIZE)
        if (extent := simplify(build.mul(build.ceildiv(axis.extent, multiple), multiple))) is not simplify(axis.extent):
            grown[axis.var] = extent
    if not grown:
        return func, None
    lengthened = _with_own_loops(site, grown, action)
    block_guard = build.all_of(_reduce_guard(old, axis, action) for axis in lengthened)
    used = dict.fromkeys([*read_buffers(old), *write_buffers(old), *loaded_buffers(old)])
    shapes = {buffer: _padded_shape(old, buffer, grown, action) for buffer in used}
    shapes = {buffer: (dims, real) for buffer, (dims, real) in shapes.items() if dims != real}
    top, alone = _outermost_place(site, {buffer: real for buffer, (_, real) in shapes.items()}), own_top(site)
    guarded = replace(old, predicate=build.all_of([old.predicate, block_guard]))
    lengthened_nest = _with_extents(own_loops(site), guarded, grown, lengthened)
    body: Body = (site_at(alone.replaced(*lengthened_nest), top.position).node,)

    fills, drains, pads = [], [], []
    for buffer, (dims, real) in shapes.items():
        require_room_for(dims, action)
        pads.append(pad := Buffer(f"{buffer.name}_pad", dims, buffer.dtype, buffer.scope))
        body = redirect(body, buffer, pad)
        here = [access for access in accesses(func, buffer) if top.holds(access)]
        drain = _copy(pad, buffer, real, real, pad.name) if buffer in stored_buffers(top.node) else None
        drains += [drain] if drain else []
        if not drain or not _overwrites(here, accesses_in(drain, buffer, top.context), top.depth):
            fills.append(_copy(buffer, pad, dims, real, pad.name))
        elif self_contained(accesses_in(body[0], pad, top.context), top.depth) is not PROVED:
            fills.append(_zeros(pad))  # A producer in the nest writes only the real part.
    after = with_allocation(top.replaced(*fills, *body, *drains), site.scope.node.id, *pads)
    new = find_block(after, old.id)
    widened = {axis.var for axis, before in zip(new.node.axes, old.axes) if before.var in grown}
    if name := next(_outgrown(new.node, widened), None):
        raise ScheduleError(f"cannot {action}: an added point would take {name} out of its range")
    for buffer in used_buffers(new.node):
        if not all(holds(build.all_of(bounds_of(a)), a.guards) for a in accesses_at(after, buffer, new.position)):
            raise ScheduleError(f"cannot {action}: an added point might go outside {buffer.name}")
    return after, None


def _outermost_place(site: Site[Block], copied: Mapping[Buffer, tuple[Expr, ...]]) -> Site[Stmt]:
    """The statement that the copies go around. All in it use them, which is right if they hold the whole buffers."""
    place, whole = own_top(site), all(real == buffer.dims for buffer, real in copied.items())
    group = [access for buffer in copied for access in mentions(site.func, buffer)]
    while isinstance((outer := place.parent).node, For) and copied.keys().isdisjoint(allocated_buffers(outer.node)):
        if not all(site.holds(a) or (whole and not a.data and not bounds_of(a)) for a in group if outer.holds(a)):
            break
        place = outer
    return place


def _with_extents(loops: Sequence[For], block: Stmt, grown: Mapping[Var, Expr], lengthened: Sequence[Axis]) -> Body:
    """Variables carry their ranges, so those that grow are made anew."""
    assert isinstance(block, Block)
    extents = {**grown, **{loop: grown[axis.var] for axis in lengthened for loop in axis.binding.vars}}
    fresh = {var: loop_var(var.name, extent, Const(var.lo)) for var, extent in extents.items()}
    axes = tuple(replace(a, var=fresh[a.var], extent=extents[a.var]) if a.var in fresh else a for a in block.axes)
    longer = [replace(k, var=fresh[k.var], extent=extents[k.var]) if k.var in fresh else k for k in loops]
    return nest(longer, substitute_in((replace(block, axes=axes),), fresh))


def _outgrown(block: Block, widened: set[Var]) -> Iterator[str]:
    """The variables bound inside the block that follow a `widened` axis. Index arithmetic trusts their old ranges."""
    for stmt in walk(block):
        if isinstance(stmt, For | Let) and _may_leave_range(stmt, widened):
            yield stmt.var.name
        elif isinstance(stmt, Block) and stmt is not block:
            yield from (a.var.name for a in stmt.axes if widened & (a.binding.vars | a.start.vars | a.extent.vars))


def _may_leave_range(stmt: For | Let, widened: set[Var]) -> bool:
    if isinstance(stmt, For):
        return not widened.isdisjoint(stmt.start.vars | stmt.extent.vars)
    return stmt.value.lo < stmt.var.lo or stmt.var.hi < stmt.value.hi


def _with_own_loops(site: Site[Block], grown: Mapping[Var, Expr], action: str) -> list[Axis]:
    """The axes that gain points, as each has a loop to itself. The others only gain a wider domain."""
    block, loops, lengthened = site.node, own_loops(site), []
    used = outer_variables(block).union(*[loop.end.vars for loop in loops])
    for axis in [axis for axis in block.axes if axis.var in grown]:
        loop = next((loop for loop in loops if loop.var is axis.binding), None)
        shared = loop and (loop.var in used or sum(loop.var in other.binding.vars for other in block.axes) > 1)
        if loop and not shared and (loop.start, loop.extent) == (axis.start, axis.extent):
            lengthened.append(axis)
        if axis.start.vars or axis.start.lo < 0 or not axis.extent.vars <= set(site.func.integers):
            raise ScheduleError(
                f"cannot {action}: axis {axis.var.name} must have a fixed start, and end at a number or a size"
            )
    if not site.context.in_block(block).certain or block.allocs:
        raise ScheduleError(f"cannot {action}: it allocates buffers, or the data decides whether it runs")
    return lengthened


def _reduce_guard(block: Block, axis: Axis, action: str) -> Expr:
    """Proves that the added points of an axis change nothing. Gives the predicate that this needs, mostly TRUE."""
    if axis.kind is not AxisKind.REDUCE:
        if all(axis.var in store.indices for store in walk(block) if isinstance(store, Store)):
            return TRUE
        raise ScheduleError(f"cannot {action}: axis {axis.var.name} is not an index of all that it writes")
    if (reduction := reduction_of(block)) is None:
        raise ScheduleError(f"cannot {action}: it is not a plain reduction")

    def zeroed(expr: Expr) -> Expr | None:
        return build.const(0, expr.dtype) if isinstance(expr, Load) and axis.var in expr.indices else None

    terms = [rewrite(term, zeroed) for term in reduction.terms]
    values = {load: Var(load.buffer.name, load.dtype) for load in loads_in(*terms)}
    free = [rewrite(term, lambda e: values.get(e) if isinstance(e, Load) else None) for term in terms]
    before = reduction.accumulators
    require(always_equal(reduction.apply(before, free), before, "padding with zeros leaves the result alone"), action)
    # Over the reals 0 * x is 0, but not where x is infinite.
    floats = [node for node in postorder(*free) if node.dtype.is_float]
    finite = all(
        math.isfinite(n.value) if isinstance(n, Const) else isinstance(n, Apply) and n.op in _FINITE for n in floats
    )
    return TRUE if finite else build.lt(axis.binding, axis.end)


def _padded_shape(
    block: Block, buffer: Buffer, grown: Mapping[Var, Expr], action: str
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The shape of a buffer's padded copy, and how much of it is real."""
    dims, real, group = list(buffer.dims), list(buffer.dims), accesses_in(own_nest(block), buffer)
    for number in range(len(dims)):
        indices = [access.node.indices[number] for access in group]
        axes = [axis for axis in block.axes if axis.var in grown and axis.var in indices]
        if axes:
            end = axes[0].end
            real[number] = end if holds(build.le(end, dims[number])) else simplify(build.minimum(end, dims[number]))
            dims[number] = simplify(reduce(build.maximum, [build.add(axis.start, grown[axis.var]) for axis in axes]))
        for access, index in zip(group, indices):
            plain = index in grown or (grown.keys().isdisjoint(index.vars) and not (index.has_load and axes))
            inside = not axes or holds(build.lt(access.context.resolve(index), real[number]), access.guards)
            if not plain or not inside or any(axis.end is not axes[0].end for axis in axes):
                raise ScheduleError(f"cannot {action}: the index {index!r} of {buffer.name} is not simply an axis")
    return tuple(dims), tuple(real)


def _overwrites(group: Sequence[Access], copied: Sequence[Access], depth: int) -> bool:
    """Does the block write all that is copied back, before it reads any of it?"""
    whole = any(all_proved(includes(w, part, depth) for part in copied) is PROVED for w in group if w.is_write)
    return whole and self_contained(group, depth) is PROVED


def _copy(source: Buffer, target: Buffer, extents: Sequence[Expr], real: Sequence[Expr], name: str) -> Stmt:
    axes = axes_over(extents)
    indices = tuple(axis.var for axis in axes)
    inside = build.all_of(build.lt(var, end) for var, end, extent in zip(indices, real, extents) if end is not extent)
    value = build.select(inside, Load(source, indices), build.const(0, source.dtype), Op.IF_THEN_ELSE)
    return nest_given(Block(name, axes, (Store(target, indices, value),)), {}, ())


def _zeros(target: Buffer) -> Stmt:
    axes = axes_over(target.dims)
    store = Store(target, tuple(axis.var for axis in axes), build.const(0, target.dtype))
    return nest_given(Block(target.name, axes, (store,)), {}, ())
