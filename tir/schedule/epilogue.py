"""Folds a pointwise block into the reduction whose result it reads."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.accesses import accesses, reads, shared_depth, writes
from tir.analysis.algebra import stored_values
from tir.analysis.answers import PROVED
from tir.analysis.dependences import stays_before
from tir.analysis.stages import runs_whole_points, stage_of
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, Expr, Load
from tir.ir.index import simplify
from tir.ir.stmt import AxisKind, Block, Func, If, Store
from tir.ir.visit import loaded_buffers, redirect, stored_buffers
from tir.schedule.edits import without_allocation
from tir.schedule.refusal import require
from tir.schedule.reverse_inlining import at_producer, merge_is_right
from tir.schedule.site import Site, find_block
from tir.schedule.step import BlockRef


def fuse_reduction_epilogue(func: Func, reduction_block: BlockRef, epilogue_block: BlockRef) -> tuple[Func, None]:
    """Makes the reduction do the epilogue's work right after each last term, and removes the epilogue.

    The epilogue sees only finished results, so it may be any formula, and no float is regrouped.
    """
    producer, consumer = find_block(func, reduction_block), find_block(func, epilogue_block)
    block = producer.node
    action = f"fuse block {consumer.node.name} into block {block.name}"
    terms = block.axes_of(AxisKind.REDUCE)
    results = [load for load in stored_values(block.body) or () if load.buffer in loaded_buffers(consumer.node)]
    if not terms or len(results) != 1:
        raise ScheduleError(f"cannot {action}: the first must read one result of the second, a reduction")
    if not consumer.ancestors or producer.scope.node is not consumer.scope.node:
        raise ScheduleError(f"cannot {action}: they are not directly in the same block")
    (result,) = results
    store, wanted = at_producer(consumer, producer.context.in_block(block), result, result, action)
    if store.buffer in stored_buffers(block):
        raise ScheduleError(f"cannot {action}: both write {store.buffer.name}")
    last = [simplify(build.eq(axis.var, build.sub(axis.end, 1))) for axis in terms]
    when = build.all_of([*last, *wanted])
    merged = replace(block, body=(*block.body, store if when is TRUE else If(when, (store,))), storage=None)
    after = find_block(consumer.removed(), block.id).replaced(merged)

    depth = sum(a is b for a, b in zip(producer.context.loops, consumer.context.loops))
    old_reads = [read for read in reads(func, result.buffer) if consumer.holds(read)]
    new_reads = [read for read in reads(after, result.buffer) if read.stmt is store]
    for version, group in ((func, old_reads), (after, new_reads)):
        sources = [write for write in writes(version, result.buffer) if group and shared_depth(write, *group) >= depth]
        if not all(write.inside(block) for write in sources):
            raise ScheduleError(f"cannot {action}: block {block.name} is not the only writer of {result.buffer.name}")
        require(stays_before(sources, group, depth), f"{action}, as the result would not be finished")
    require(merge_is_right(consumer, producer, after, store.buffer, result.buffer, depth), action)
    return after if wanted else _in_place(find_block(after, block.id), result, store), None


def _in_place(site: Site[Block], result: Load, store: Store) -> Func:
    """Accumulates in the epilogue's output instead, where nothing can tell."""
    func, block, old, new = site.func, site.node, result.buffer, store.buffer
    outermost = site.context.loops[0].var if site.context.loops else None
    if (
        old in func.params
        or old.dtype is not new.dtype
        or any(index.has_load for index in store.indices)
        or not all(access.inside(block) for access in accesses(func, old))
        or any(a.node is not store and (outermost is None or a.under(outermost)) for a in accesses(func, new))
        or stage_of(block).pure is not PROVED
        or runs_whole_points(block, site.context, 0) is not PROVED
    ):
        return func

    def place(_: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return store.indices

    return without_allocation(site.replaced(*redirect((replace(block, writes=None),), old, new, place)), old)
