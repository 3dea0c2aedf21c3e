"""Storage levels: whether what a block writes may live for one iteration of the loop that its mark names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from tir.analysis.accesses import Access, accesses, shared_depth
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.dependences import independent, race_free
from tir.analysis.sources import private
from tir.analysis.stages import outputs
from tir.ir.errors import Counterexample
from tir.ir.expr import Buffer, Var
from tir.ir.stmt import Block, Body, For, Func, LoopKind, Stmt, cached_fact
from tir.ir.visit import allocated_buffers, child_facts, transform

CONCURRENT = (LoopKind.PARALLEL, LoopKind.VECTORIZED)


@cached_fact
def stored_blocks(stmt: Stmt) -> list[Block]:
    """The blocks in a statement that have a storage level."""
    own = [stmt] if isinstance(stmt, Block) and stmt.storage else []
    return [*own, *chain.from_iterable(filter(None, child_facts(stored_blocks, stmt)))]


def move_storage_level(body: Body, old: Var, new: Var) -> Body:
    def rule(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Block) and stmt.storage and stmt.storage.loop is old:
            return replace(stmt, storage=replace(stmt.storage, loop=new))
        return None

    return transform(body, rule) if any(map(stored_blocks, body)) else body


def compute_depth(group: Sequence[Access]) -> int:
    """How many loops the writes of a buffer share with the nearest read by a block that does not write it."""
    written = [access for access in group if access.is_write]
    writers = {write.block for write in written if write.block}
    return max([shared_depth(read, *written) for read in group if read.block not in writers], default=0)


def depth_inside(loops: Sequence[For], level: Var | None) -> int:
    """How many of `loops` are around the body of `level`. The root has none."""
    return 0 if level is None else [loop.var for loop in loops].index(level) + 1


def level_holds(func: Func, block: Block, same_uses: bool = False) -> Answer:
    """Is the storage level of a block legal? `same_uses` says that it was, before a step that only recut loops."""
    assert block.storage
    return all_proved(_holds_for(func, block, buffer, block.storage.loop, same_uses) for buffer in outputs(block))


def markable(func: Func, loop: For, quick: bool = False) -> Answer:
    """Could a loop be made parallel or vectorized? It must be independent, and no window may slide along it."""
    for block in stored_blocks(loop):
        for buffer in outputs(block):
            group = accesses(func, buffer)
            for own in [access for access in group if access.inside(block)][:1]:
                first = depth_inside(own.loops, block.storage.loop if block.storage else None)
                if loop.length != 1 and any(each.var is loop.var for each in own.loops[first : compute_depth(group)]):
                    return Unknown(f"it is between where {buffer.name} is stored and computed")
    return independent(func, loop, quick)


def _holds_for(func: Func, block: Block, buffer: Buffer, level: Var | None, same_uses: bool) -> Answer:
    group = accesses(func, buffer)
    own = next((access for access in group if access.is_write and access.inside(block)), None)
    if own is None:
        return PROVED if level is None else Unknown(f"the block never writes {buffer.name}")
    if level is not None:
        if not own.under(level):
            return Unknown(f"loop {level.name} is not around the block, and storage cannot be inside the compute level")
        if buffer in func.params:
            return Unknown(f"{buffer.name} is a parameter, so it is the caller's array")
        if not same_uses and (answer := private(func, buffer, level)) is not PROVED:
            return answer
    for depth in range(depth_inside(own.loops, level), compute_depth(group)):
        loop = own.loops[depth]
        if buffer in allocated_buffers(loop):
            return Unknown(f"the program allocates {buffer.name} inside loop {loop.var.name}")
        if loop.kind in CONCURRENT and loop.length != 1:
            race = race_free([access for access in group if access.under(loop.var)], depth)
            text = f"{loop.kind.value} loop {loop.var.name} is between where {buffer.name} is stored and computed"
            return replace(race, description=f"{text}: {race}") if isinstance(race, Counterexample) else Unknown(text)
    return PROVED
