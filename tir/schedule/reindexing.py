"""Primitives that give a block a copy of a buffer, indexed by the block's own axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tir.analysis.accesses import Access, accesses, reads, shared_depth, writes
from tir.analysis.answers import all_proved
from tir.analysis.bounds import holds
from tir.analysis.dependences import same_element, stays_before
from tir.analysis.regions import span
from tir.analysis.sources import includes, self_contained
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, Buffer, Expr, Load, Op, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import Axis, AxisKind, Block, For, Func, If, Stmt, Store, loop_var
from tir.ir.visit import clone, free_vars, redirect, substitute, substitute_in
from tir.schedule.buffers import BufferChoice, buffer_at, chosen_buffer, scope_name
from tir.schedule.domains import nest_given, own_top
from tir.schedule.edits import nest
from tir.schedule.gaps import Gap, scope_and_accesses
from tir.schedule.index_map import IndexMap
from tir.schedule.refusal import require
from tir.schedule.site import Site, child_blocks, find_block, site_at
from tir.schedule.slots import as_index_map, shape_of, slots_of, within
from tir.schedule.state import Noted
from tir.schedule.step import BlockRef


def reindex(func: Func, block: BlockRef, buffer: BufferChoice) -> tuple[Func, Noted]:
    """Makes the block use `<buffer>_reindex`, with one dimension for each axis in the indices of `buffer`."""
    site = find_block(func, block)
    old, choice = chosen_buffer(site.node, buffer)
    use = _Use.of(site, old, choice[0] == "write", f"reindex {old.name} for block {site.node.name}")
    slots = tuple(simplify(build.sub(axis.var, axis.start)) for axis in use.axes(()))
    cache = use.cache(f"{old.name}_reindex", old.scope, slots, slots)
    copy = use.copy_block(cache, slots, cache.name + "_reindex" * (not use.writing))
    top = site_at(func, site.position[: len(site.scope.position) + 1])
    if not isinstance(top.node, For) or any(top.holds(a) for a in use.others if a.is_write or use.writing):
        top = own_top(site)
    gap = Gap(site.scope, top, not use.writing)
    shared = any(loop.var in axis.binding.vars for loop in top.loops for axis in copy.axes)
    placed = under_same_loops(copy, site, gap, use.action) if shared else nest_given(copy, {}, ())
    after, made = use.through(cache, slots, gap, placed)
    return after, Noted(made, {"buffer": choice})


def reindex_cache_read(
    func: Func, block: BlockRef, read_buffer_index: int, storage_scope: str, index_map: IndexMap | Callable[..., Any]
) -> tuple[Func, Noted]:
    """Like `cache_read` for this block alone, which finds each element at `index_map(its axes)` of the copy."""
    return _reindex_cache(find_block(func, block), "read", read_buffer_index, storage_scope, index_map)


def reindex_cache_write(
    func: Func, block: BlockRef, write_buffer_index: int, storage_scope: str, index_map: IndexMap | Callable[..., Any]
) -> tuple[Func, Noted]:
    """Like `cache_write`, where the block keeps each element at `index_map(its axes)` of the copy."""
    return _reindex_cache(find_block(func, block), "write", write_buffer_index, storage_scope, index_map)


def _reindex_cache(
    site: Site[Block], side: str, index: int, storage_scope: str, index_map: IndexMap | Callable[..., Any]
) -> tuple[Func, Noted]:
    old, number = buffer_at(site.node, side, index)
    use = _Use.of(site, old, side == "write", f"cache {old.name} for block {site.node.name}")
    mapping = as_index_map(index_map, len(site.node.axes), use.action)
    slots = mapping([axis.var for axis in site.node.axes])
    cache = use.cache(f"{old.name}_{scope_name(storage_scope)}", storage_scope, slots, mapping.indices)
    if use.writing:
        gap = Gap.between(use.own[-1], [access.position for access in use.others], site.scope)
    else:
        earlier = [access for access in use.others if access.is_write and access.position < site.position]
        gap = Gap.between(earlier[-1], [site.position], site.scope) if earlier else Gap.first(site.scope)
    copy = under_same_loops(use.copy_block(cache, slots, cache.name), site, gap, use.action)
    after, made = use.through(cache, slots, gap, copy)
    return after, Noted(made, {f"{side}_buffer_index": number, "index_map": mapping})


def under_same_loops(copy: Block, site: Site[Block], gap: Gap, action: str) -> Stmt:
    """The copy under those of the block's loops, inside the gap, that its axes use."""
    inner = site.context.loops[gap.depth :]
    used = frozenset[Var]().union(*[axis.binding.vars for axis in copy.axes])
    for loop in reversed(inner):
        used |= loop.end.vars if loop.var in used else set()
    # A variable's range may rest on a branch that is not copied, so each is made anew.
    context, loops, fresh = gap.beside.context, [], dict[Var, Var]()
    for loop in [loop for loop in inner if loop.var in used]:
        start, extent = substitute(loop.start, fresh), substitute(loop.extent, fresh)
        fresh[loop.var] = loop_var(loop.var.name, extent, start)
        loops.append(For(fresh[loop.var], extent, (), start=start))
        context = context.in_loop(loops[-1])
    unused = {loop.var for loop in inner} - used
    kept = [part for part in build.conjuncts(site.node.predicate) if not part.has_load and not part.vars & unused]
    parts = [substitute(part, fresh) for part in kept]
    (bound,) = child_blocks(substitute_in((copy,), fresh))
    given = context.assuming(*parts).guards
    inside = [part for a in bound.axes for part in span(a.start, a.extent).conditions(linear(a.binding))]
    parts += [part for part in inside if not holds(context.resolve(part), given)]
    (result,) = nest(loops, (replace(bound, predicate=build.all_of(parts)),))
    data = any(axis.binding.has_load for axis in copy.axes) or any(loop.end.has_load for loop in loops)
    if data or not free_vars(result) <= gap.visible:
        raise ScheduleError(f"cannot {action}: its axes are bound to values that are not known beforehand")
    return result


@dataclass(frozen=True)
class _Use:
    """A block's accesses of one buffer, all at `indices`: its loads, or with `writing` its stores too."""

    site: Site[Block]
    buffer: Buffer
    writing: bool
    indices: tuple[Expr, ...]
    own: list[Access]
    others: list[Access]
    action: str

    @staticmethod
    def of(site: Site[Block], buffer: Buffer, writing: bool, action: str) -> _Use:
        _, group = scope_and_accesses(site, buffer, action)
        own = [access for access in group if site.holds(access) and (writing or not access.is_write)]
        places = {tuple(map(simplify, access.node.indices)) for access in own}
        if not places or (writing and not any(access.is_write for access in own)):
            raise ScheduleError(f"cannot {action}: it never {'writes' if writing else 'reads'} it")
        if len(places) > 1:
            require(
                all_proved(same_element(own[0], other) for other in own[1:]),
                f"{action}, as the copy has one slot for both",
            )
        if any(index.has_load for index in own[0].node.indices):
            raise ScheduleError(f"cannot {action}: an index depends on the data")
        indices = tuple(map(simplify, own[0].node.indices))
        return _Use(site, buffer, writing, indices, own, [a for a in group if a not in own], action)

    def axes(self, slots: Sequence[Expr]) -> list[Axis]:
        return [axis for axis in self.site.node.axes if any(axis.var in e.vars for e in (*self.indices, *slots))]

    def cache(self, name: str, scope: str, slots: tuple[Expr, ...], written: Sequence[Expr]) -> Buffer:
        func, axes = self.site.func, self.axes(slots)
        sizes = func.integers
        outer = Gap.first(self.site.scope).visible
        if not all(index.vars <= {*outer, *[axis.var for axis in axes]} for index in self.indices):
            raise ScheduleError(f"cannot {self.action}: its indices use a loop directly, not through an axis")
        if not all(axis.end.vars <= set(sizes) for axis in axes):
            raise ScheduleError(f"cannot {self.action}: the extent of an axis changes as the program runs")
        if self.writing:  # Two points that meet in the buffer would not meet in the copy.
            slots_of(outer, self.buffer.name, axes, self.indices, self.action)
        shape = shape_of(slots_of(sizes, name, axes, slots, self.action), written, self.action)
        return Buffer(name, shape, self.buffer.dtype, scope)

    def copy_block(self, cache: Buffer, slots: tuple[Expr, ...], name: str) -> Block:
        """Where the block guards its access, the copy leaves out the points that fall outside the buffer."""
        axes = tuple(replace(axis, kind=AxisKind.SPATIAL) for axis in self.axes(slots))
        ends = Load(self.buffer, self.indices), Load(cache, slots)
        target, source = ends if self.writing else reversed(ends)
        given = [part for a in axes for part in span(a.start, a.extent).conditions(linear(a.var))]
        inside = build.conjuncts(within(self.buffer, map(linear, self.indices)))
        guard = build.all_of(part for part in inside if not holds(part, given))
        value = source if self.writing else build.select(guard, source, build.const(0, cache.dtype), Op.IF_THEN_ELSE)
        store = Store(target.buffer, target.indices, value)
        return Block(name, axes, (If(guard, (store,)) if self.writing and guard is not TRUE else store,))

    def through(self, cache: Buffer, slots: tuple[Expr, ...], gap: Gap, copy: Stmt) -> tuple[Func, BlockRef]:
        """The function in which the block uses `cache`, with `copy` in the gap."""
        site, old, action = self.site, self.buffer, self.action
        changed = site.replaced(*redirect((site.node,), old, cache, lambda _: slots, stores=self.writing))
        after, made = gap.filled(changed, clone((copy,))[0], cache)
        place, group = find_block(after, made), accesses(after, cache)
        require(self_contained(group, min(gap.depth, shared_depth(*group))), action)
        if self.writing:
            copied = [read for read in reads(after, cache) if place.holds(read)]
            if not copied:
                raise ScheduleError(f"cannot {action}: it never writes it")
            require(all_proved(includes(copied[0], write, gap.depth) for write in writes(after, cache)), action)
        else:
            behind = [write for write in self.others if write.is_write and write.position >= gap.position]
            for read in self.own:
                depth = min(gap.depth, shared_depth(read, *group))
                rivals = [write for write in behind if shared_depth(write, read) >= depth]
                require(stays_before([read], rivals, depth), f"{action}, as the copy would be out of date")
        return after, BlockRef(made)
