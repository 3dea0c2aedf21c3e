"""Puts a consumer's formula into its producer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tir.analysis.accesses import Access, accesses, reads, shared_depth, writes
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.bounds import holds
from tir.analysis.context import Context
from tir.analysis.dependences import stays_before
from tir.analysis.regions import span
from tir.analysis.sources import covered, includes
from tir.analysis.stages import Neighbours, inputs, instances, keeps_neighbours, runs_once, stage_of
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Expr, Load
from tir.ir.index import linear, simplify
from tir.ir.stmt import Block, Func, If, Store
from tir.ir.visit import (
    loaded_buffers,
    loads_in,
    rewrite,
    stored_buffers,
    substitute,
    transform,
    used_buffers,
)
from tir.schedule.domains import through_axes
from tir.schedule.edits import without_allocation
from tir.schedule.formulas import axes_from, formula_of, require_fresh, require_temporary, within_limits
from tir.schedule.refusal import require
from tir.schedule.site import Site, find_block
from tir.schedule.step import BlockRef


def reverse_compute_inline(func: Func, block: BlockRef) -> tuple[Func, None]:
    """Folds a pointwise block into the last of its producers, and removes the block and the buffer between them."""
    site = find_block(func, block)
    action = f"inline block {site.node.name} into its producer"
    site = through_axes(site, action)
    func, consumer = site.func, site.node
    formula_of(site, action)
    earlier = [w for buffer in inputs(consumer) for w in writes(func, buffer) if w.position < site.position]
    source = max(earlier, key=lambda write: write.position, default=None)
    if source is None or source.block is None:
        raise ScheduleError(f"cannot {action}: no block produces what it reads")
    buffer, producer = source.buffer, find_block(func, source.block.id)
    if (bound := through_axes(producer, action)) is not producer:
        return reverse_compute_inline(bound.func, block)
    require_temporary(func, buffer, producer.node, action)
    users = [read for read in reads(func, buffer) if not read.inside(producer.node)]
    others = [read for read in users if not read.inside(consumer)]
    require(all_proved(covered(read, [], 0) for read in others), f"{action}, as {buffer.name} has other readers")
    if site.scope.node not in producer.ancestors or others:
        raise ScheduleError(f"cannot {action}: {buffer.name} has other readers, or is written in another scope")
    merged, store = _merged(site, producer, source, action)
    require(stage_of(producer.node).pure, action)
    after = without_allocation(find_block(site.removed(), merged.id).replaced(merged), buffer)
    for outer in producer.ancestors[len(site.scope.ancestors) + 1 :]:
        if isinstance(outer, Block):
            place = find_block(after, outer.id)
            after = place.replaced(replace(place.node, reads=None, writes=None))
    depths = dict.fromkeys((shared_depth(source, *users), site.scope.depth))
    answers = [merge_is_right(site, producer, after, store.buffer, buffer, depth) for depth in depths]
    require(PROVED if PROVED in answers else answers[0], action)
    return after, None


def _merged(consumer: Site[Block], producer: Site[Block], source: Access, action: str) -> tuple[Block, Store]:
    """The producer, making the consumer's store in place of its own. Also gives that store."""
    block, old = replace(producer.node, reads=None, writes=None, storage=None), source.node
    own = [access for access in accesses(producer.func, source.buffer) if access.inside(block)]
    if not block.init and len(own) == 1 and block.body != (old,):
        if shared := [b for b in stored_buffers(block) if b is not source.buffer and b in used_buffers(consumer.node)]:
            raise ScheduleError(f"cannot {action}: it also uses {shared[0].name}, which block {block.name} writes")
        assert isinstance(old, Store)
        store, wanted = at_producer(consumer, source.context, Load(old.buffer, old.indices), old.value, action)
        new = If(build.all_of(wanted), (store,)) if wanted else store
        return replace(block, body=transform(block.body, lambda stmt: new if stmt is old else None)), store
    made, formula = formula_of(producer, action)
    require_fresh(block, source.buffer, formula, action)
    store, wanted = at_producer(consumer, producer.context.in_block(block), made, formula, action)
    bindings = {axis.var: axis.binding for axis in block.axes}
    predicate = build.all_of([block.predicate, *[simplify(substitute(part, bindings)) for part in wanted]])
    return replace(block, init=(), body=(store,), predicate=predicate), store


def at_producer(
    consumer: Site[Block], inside: Context, made: Load, formula: Expr, action: str
) -> tuple[Store, list[Expr]]:
    """The consumer's store in the context `inside`, with `formula` for the element `made`, and when it is wanted."""
    block, buffer = consumer.node, made.buffer
    target, value = formula_of(consumer, action)
    require(stage_of(block).independent, action)
    loads = [load for load in loads_in(value, *target.indices) if load.buffer is buffer]
    if len({simplify(load) for load in loads}) != 1:
        raise ScheduleError(f"cannot {action}: it reads {buffer.name} at more than one place")
    places, axes = axes_from(block, loads[0], frozenset(axis.var for axis in block.axes), action)
    element = dict(zip(places, made.indices))
    axes = {var: simplify(substitute(found, element)) for var, found in axes.items()}

    def moved(expr: Expr) -> Expr:
        expr = rewrite(
            substitute(expr, axes), lambda e: formula if isinstance(e, Load) and e.buffer is buffer else None
        )
        return within_limits(simplify(expr), action)

    wanted = [c for a in block.axes for c in span(a.start, a.extent).conditions(linear(axes[a.var]))]
    for (place, index), written in zip(element.items(), loads[0].indices):
        wanted += [build.le(place.lo, index), build.le(index, place.hi), build.eq(substitute(written, axes), index)]
    needed = [c for c in dict.fromkeys(map(simplify, wanted)) if not holds(inside.resolve(c), inside.guards)]
    return Store(target.buffer, tuple(map(moved, target.indices)), moved(value)), needed


def merge_is_right(
    consumer: Site[Block], producer: Site[Block], after: Func, output: Buffer, between: Buffer, depth: int
) -> Answer:
    before, old_block, merged = consumer.func, consumer.node, producer.node

    def split(func: Func, buffer: Buffer, block: Block) -> Neighbours:
        group = [access for access in accesses(func, buffer) if not access.inside(old_block) or block is old_block]
        others = [a for a in group if not a.inside(block) and not a.inside(merged) and (a.is_write or buffer is output)]
        return Neighbours(func, [access for access in group if access.inside(block)], others)

    def questions() -> Iterator[Answer]:
        old, new = split(before, output, old_block), split(after, output, merged)
        old_stores, new_stores = ([a for a in side.moved if a.is_write] for side in (old, new))
        for store in old_stores:
            yield includes(new_stores[0], store, depth) if new_stores else Unknown("the producer never runs")
        for store in new_stores:
            yield includes(old_stores[0], store, depth) if old_stores else Unknown("it never runs")
        yield from (covered(read, writes(before, between), depth) for read in reads(before, between))
        yield stays_before([a for a in new.moved if not a.is_write], new_stores, depth)
        yield stays_before([a for a in reads(before, output) if a.inside(merged)], old_stores, depth)
        if output in loaded_buffers(old_block):
            yield runs_once(instances(old_block, consumer.context), depth)
        yield keeps_neighbours(old, new, depth)
        for buffer in inputs(old_block):
            if buffer is not between and writes(before, buffer):
                yield keeps_neighbours(split(before, buffer, old_block), split(after, buffer, merged), depth)
        for buffer in inputs(merged):  # The producer may run more than once, and must give one value each time.
            if writes(before, buffer):
                yield keeps_neighbours(split(before, buffer, merged), split(after, buffer, merged), depth)

    return all_proved(questions())
