"""Primitives that put a copy between a block and one of its buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tir.analysis.accesses import Access, accesses, accesses_in, mentions, reads, shared_depth, writes
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.dependences import stays_before
from tir.analysis.regions import Interval, bounding_box
from tir.analysis.sources import covered, includes, self_contained, touches
from tir.analysis.stages import own_nest
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, Buffer, Load
from tir.ir.index import linear, simplify
from tir.ir.stmt import Block, Func, Stmt, Store
from tir.ir.visit import children, redirect, transform, write_buffers
from tir.schedule.buffers import buffer_at, scope_name
from tir.schedule.domains import axes_over, nest_given
from tir.schedule.edits import require_room, with_allocation
from tir.schedule.gaps import Gap, scope_and_accesses
from tir.schedule.refusal import listed, require
from tir.schedule.site import Site, child_blocks, find_block, site_at
from tir.schedule.state import Noted
from tir.schedule.step import BlockRef


def cache_read(
    func: Func,
    block: BlockRef,
    read_buffer_index: int | str | Buffer,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRef] | None = None,
) -> tuple[Func, Noted]:
    """Copies a buffer that the block reads into a new one, which its readers, or else `consumer_blocks`, then use."""
    site = find_block(func, block)
    buffer, number = buffer_at(site.node, "read", read_buffer_index)
    action = f"cache {buffer.name} for block {site.node.name}"
    scope, group = scope_and_accesses(site, buffer, action)
    readers = _consumers(site, consumer_blocks, action)
    first = min([reader.position for reader in readers] or [site.position])
    earlier = [access for access in group if access.is_write and access.position < first]
    readers = readers or _readers_of_same_values(site, group)
    wanted = [access for access in group if not access.is_write and any(reader.holds(access) for reader in readers)]
    gap = Gap.between(earlier[-1], [reader.position for reader in readers], scope) if earlier else Gap.first(scope)
    for read in wanted:
        depth = min(gap.depth, shared_depth(read, earlier[-1])) if earlier else gap.depth
        behind = [w for w in group if w.is_write and w.position >= gap.position and shared_depth(w, read) >= depth]
        require(stays_before([read], behind, depth), f"{action}, as the copy would be out of date")

    cache = _cache_of(buffer, storage_scope)
    changed = _redirected(func, readers, buffer, cache, stores=False)
    for touched in _regions_to_copy(site, gap, earlier, wanted):
        after, copy = gap.filled(changed, _copy_nest(buffer, cache, cache.name, gap, touched), cache)
        fill = writes(after, cache)
        answer = all_proved(covered(read, fill, shared_depth(read, *fill)) for read in reads(after, cache))
        if answer is PROVED:
            break
    require(answer, action)
    return after, Noted(BlockRef(copy), {"read_buffer_index": number, "consumer_blocks": list(consumer_blocks or ())})


def _readers_of_same_values(site: Site[Block], group: Sequence[Access]) -> list[Site[Block]]:
    """The block and its siblings between the same two writes. Those beyond a write keep to the buffer."""
    stores = [access for access in group if access.is_write]
    since = max([store.position for store in stores if store.position < site.position], default=())
    until = min([store.position for store in stores if store.position > site.position], default=None)
    between = [a for a in group if a.position > since and (until is None or a.position < until)]
    owners = {a.context.blocks[len(_blocks_around(site))].id for a in between if _in_child_block(a, site)}
    owners |= {a.stmt.id for a in between if isinstance(a.stmt, Block)}  # It reads the buffer to bind an axis.
    siblings = [b for b in child_blocks(children(site.scope.node)) if b.id in owners or b is site.node]
    readers = [find_block(site.func, block.id) for block in siblings]
    return [reader for reader in readers if reader.node is site.node or not any(map(reader.holds, stores))]


def _regions_to_copy(
    site: Site[Block], gap: Gap, earlier: Sequence[Access], wanted: Sequence[Access]
) -> Iterator[Sequence[Access]]:
    """TVM's choice, and then wider ones in case the readers need more. No accesses stand for the whole buffer."""
    made = [write for write in earlier if gap.parent.holds(write)]
    near = [read for read in wanted if gap.parent.holds(read)]
    own = [read for read in near if site.holds(read)]
    level = len(_blocks_around(site)) + 1
    if made:
        yield made
    elif len({read.guards for read in own}) == 1 and any(
        b.predicate is not TRUE for b in own[0].context.blocks[level:]
    ):
        yield own
    yield made + near if made or site.scope.ancestors else []


def cache_write(
    func: Func,
    block: BlockRef,
    write_buffer_index: int | str | Buffer,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRef] | None = None,
) -> tuple[Func, Noted]:
    """Makes the block write a new buffer, which a new block copies back. `consumer_blocks` read the new one."""
    site = find_block(func, block)
    buffer, number = buffer_at(site.node, "write", write_buffer_index)
    action = f"cache {buffer.name} for block {site.node.name}"
    scope, group = scope_and_accesses(site, buffer, action)
    readers = [reader for reader in _consumers(site, consumer_blocks, action) if reader.node is not site.node]
    if not any(access.is_write and site.holds(access) for access in group):
        raise ScheduleError(f"cannot {action}: it never writes it")
    writers: list[Site[Stmt]] = [site, *_bare_stores_before(site, group)]
    own = [access for access in group if access.is_write and any(writer.holds(access) for writer in writers)]

    def goes_to_cache(access: Access) -> bool:
        return any(user.holds(access) for user in (writers if access.is_write else [*writers, *readers]))

    moved = list(filter(goes_to_cache, group))
    others = [access for access in group if access not in moved]
    users = [access for access in mentions(func, buffer) if scope.holds(access) and not goes_to_cache(access)]
    gap = Gap.between(own[-1], [access.position for access in users], scope)
    # With a second writer, the cache and the buffer agree only from the block's own write to the copy.
    rivals = [access for access in others if access.is_write]
    depth = gap.depth if rivals else scope.depth
    wanted = [access for access in moved if not access.is_write]
    require(all_proved(covered(read, own, depth) for read in wanted), f"{action}, as the cache starts out empty")
    behind = [write for write in rivals if write.position > site.position]
    require(stays_before([read for read in wanted if read.position > own[-1].position], behind, depth), action)

    cache = _cache_of(buffer, storage_scope)
    changed = _redirected(_redirected(func, writers, buffer, cache, stores=True), readers, buffer, cache, stores=False)
    for exactly in (False, True):
        after, copy = gap.filled(changed, _copy_nest(cache, buffer, cache.name, gap, own, exactly), cache)
        sources, place = writes(after, cache), find_block(after, copy)
        copied = [read for read in reads(after, cache) if place.holds(read)]
        answer = all_proved(covered(read, sources, gap.depth) for read in copied)
        if answer is PROVED:
            break
    require(answer, f"{action}, as the copy would go beyond what the block writes")
    if not copied:
        raise ScheduleError(f"cannot {action}: what it writes is not a region that can be copied")
    require(all_proved(includes(copied[0], write, gap.depth) for write in sources), action)
    return after, Noted(BlockRef(copy), {"write_buffer_index": number, "consumer_blocks": list(consumer_blocks or ())})


def cache_inplace(
    func: Func, block: BlockRef, read_buffer_index: int | str | Buffer, storage_scope: str
) -> tuple[Func, Noted]:
    """Makes a block that updates a buffer work on a copy, which new blocks fill just before it and empty after."""
    site = find_block(func, block)
    buffer, number = buffer_at(site.node, "read", read_buffer_index)
    action = f"cache {buffer.name} in place for block {site.node.name}"
    scope, group = scope_and_accesses(site, buffer, action)
    own = [access for access in group if site.holds(access)]
    if buffer not in write_buffers(site.node):
        raise ScheduleError(f"cannot {action}: it never writes it")
    cache, gap = _cache_of(buffer, storage_scope), Gap(scope, site, True)
    require_room(site, len(cache.dims))
    drain = _copy_nest(cache, buffer, cache.name, gap, [access for access in own if access.is_write])
    # What the block leaves alone in the box that it writes must come back as it was, which may take a wider fill.
    for touched in ([access for access in own if not access.is_write], own, []):
        fill = _copy_nest(buffer, cache, cache.name, gap, touched)
        changed = site.replaced(fill, *redirect((site.node,), buffer, cache), drain)
        after = with_allocation(changed, scope.node.id, cache)
        if (answer := self_contained(accesses(after, cache), site.depth)) is PROVED:
            break
    require(answer, action)
    outputs = [BlockRef(copy.id) for copy in child_blocks([fill, drain])]
    return after, Noted(outputs, {"read_buffer_index": number})


def _bare_stores_before(site: Site[Block], group: Sequence[Access]) -> list[Site[Stmt]]:
    """The stores outside any block that give the buffer its first values, if nothing else in the scope uses it."""
    others = [access for access in group if not site.holds(access)]
    body = Gap.first(site.scope).position
    if all(isinstance(a.stmt, Store) and a.stmt.buffer is a.buffer and not _in_child_block(a, site) for a in others):
        stores = [site_at(site.func, access.position[:-1]) for access in others if access.is_write]
        if all(isinstance(store.node, Store) and body <= store.position < site.position for store in stores):
            return stores
    return []


def _blocks_around(site: Site[Block]) -> list[Block]:
    return [stmt for stmt in site.ancestors[1:] if isinstance(stmt, Block)]


def _in_child_block(access: Access, sibling: Site[Block]) -> bool:
    return len(access.context.blocks) > len(_blocks_around(sibling))


def _consumers(site: Site[Block], blocks: Sequence[BlockRef] | None, action: str) -> list[Site[Block]]:
    found = [find_block(site.func, block) for block in listed(blocks or (), "consumer_blocks")]
    for other in found:
        if not other.ancestors or site.scope.node not in other.ancestors:
            raise ScheduleError(f"cannot {action}: block {other.node.name} is outside its scope")
    return found


def _cache_of(buffer: Buffer, storage_scope: str) -> Buffer:
    return Buffer(f"{buffer.name}_{scope_name(storage_scope)}", buffer.dims, buffer.dtype, storage_scope)


def _redirected(func: Func, users: Sequence[Site[Stmt]], old: Buffer, new: Buffer, stores: bool) -> Func:
    for user in users:
        site = site_at(func, user.position)
        func = site.replaced(*redirect((site.node,), old, new, stores=stores))
    return func


def copy_block(source: Buffer, target: Buffer, name: str) -> Block:
    """Copies one element. Each axis is bound to itself until the block is given loops."""
    axes = axes_over(source.dims)
    indices = tuple(axis.var for axis in axes)
    return Block(name, axes, (Store(target, indices, Load(source, indices)),))


def _copy_nest(
    source: Buffer, target: Buffer, name: str, gap: Gap, touched: Sequence[Access], exactly: bool = False
) -> Stmt:
    """Copies the box around `touched`, or everything if there are none; with `exactly`, only what they touch."""
    block, depth = copy_block(source, target, name), gap.depth
    if gap.scope.ancestors and touched:
        # Inside a block, bounds are written in its axes, so that it can still be moved.
        stmts = {access.stmt for access in touched}
        inner = accesses_in(own_nest(gap.scope.node), touched[0].buffer)
        touched = [a for a in inner if a.stmt in stmts and a.is_write in {b.is_write for b in touched}]
        depth += len(gap.scope.node.axes) - gap.scope.depth
    box = _box(touched, depth) if touched else []
    nest = nest_given(block, {axis.var: side for axis, side in zip(block.axes, box)}, gap.beside.context.guards)
    if not exactly or any(access.data or not access.context.certain for access in touched):
        return nest

    def trimmed(stmt: Stmt) -> Stmt | None:
        if not isinstance(stmt, Block):
            return None
        element = [linear(axis.binding) for axis in stmt.axes]
        written = build.any_of(touches(access, depth, element) for access in touched)
        return replace(stmt, predicate=simplify(build.all_of([stmt.predicate, written])))

    return transform((nest,), trimmed)[0]


def _box(touched: Sequence[Access], depth: int) -> list[Interval]:
    box = bounding_box(touched, depth, guarded=True)
    return [Interval(side.lo.without_units(), side.hi.without_units()) for side in box]
