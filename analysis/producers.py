"""Stages whose elements have one value throughout a run of a loop, whichever iteration computes them.

Such a stage may compute an element earlier, or skip one that it has computed before: all that is then left to
prove is that each read follows a write.
"""

from __future__ import annotations

from dataclasses import dataclass

from tir.analysis.accesses import Access, accesses, accesses_in, shared_depth
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.dependences import stays_before
from tir.analysis.levels import compute_depth
from tir.analysis.sources import includes, self_contained
from tir.analysis.stages import (
    inputs,
    instances,
    outer_variables,
    outputs,
    own_nest,
    runs_once,
    runs_whole_points,
    serial_axes,
    stage_of,
)
from tir.ir.expr import Buffer
from tir.ir.stmt import AxisKind, Block, BlockId, Func
from tir.ir.visit import allocated_buffers


@dataclass(frozen=True, eq=False)
class Producer:
    """The blocks that write some buffers, all at the same indices: one block, or an init and its updates."""

    buffers: tuple[Buffer, ...]
    blocks: tuple[BlockId, ...]
    inputs: tuple[Buffer, ...]
    compute_depth: int  # The loops that it shares with its nearest consumer.
    private_depth: int  # Each iteration of so many loops writes all that it reads. 0 if anything else sees the values.
    fresh_depth: int  # The same, for the reads inside those loops alone.
    fixed_depth: int  # Its body uses no variable of a loop at this depth or deeper.

    def writes(self, func: Func) -> list[Access]:
        """For each block, a write that is made exactly when the block runs. `func` may be a later version."""
        found = {a.block.id: a for a in accesses(func, self.buffers[0]) if a.block and _is_direct(a, a.block)}
        return [found[block] for block in self.blocks if block in found]

    def uses(self, func: Func) -> list[Access]:
        """Its consumers' reads."""
        group = [access for buffer in self.buffers for access in accesses(func, buffer)]
        return [access for access in group if access.block is None or access.block.id not in self.blocks]


def _is_direct(access: Access, block: Block) -> bool:
    return access.is_write and any(stmt is access.stmt for stmt in block.body)


class Producers:
    """The stages of one function, each worked out when it is first asked for."""

    def __init__(self, func: Func) -> None:
        self._func = func
        self._known: dict[Buffer, Producer | Unknown] = {}
        self._steady: dict[tuple[Producer, int], Answer] = {}

    def of(self, buffer: Buffer) -> Producer | Unknown:
        if buffer not in self._known:
            found = self._known[buffer] = _producer(self._func, buffer)
            if isinstance(found, Producer):
                self._known.update(dict.fromkeys(found.buffers, found))
        return self._known[buffer]

    def written_inside(self, stage: Producer, depth: int) -> list[Buffer]:
        """The inputs of a stage that its loop at `depth` writes."""
        loop = stage.writes(self._func)[0].loops[depth].var
        return [b for b in stage.inputs if any(a.is_write and a.under(loop) for a in accesses(self._func, b))]

    def feeding(self, stages: list[Producer], depth: int) -> list[Producer]:
        """`stages`, and those in their loop at `depth` that feed them, however indirectly. Consumers come first."""
        found, pending = dict.fromkeys(stages), list(stages)
        while pending:
            for source in map(self.of, self.written_inside(pending.pop(), depth)):
                if isinstance(source, Producer) and source not in found and depth < source.compute_depth:
                    found[source] = None
                    pending.append(source)
        return sorted(found, key=lambda stage: stage.writes(self._func)[-1].position, reverse=True)

    def steady(self, stage: Producer, depth: int) -> Answer:
        """Does each element have one value throughout a run of the stage's loop at `depth`?"""
        if (stage, depth) not in self._steady:
            for each in reversed(self.feeding([stage], depth)):
                if (each, depth) not in self._steady:
                    self._steady[each, depth] = self._steady_given_sources(each, depth)
        return self._steady[stage, depth]

    def _steady_given_sources(self, stage: Producer, depth: int) -> Answer:
        name, loop = stage.buffers[0].name, stage.writes(self._func)[0].loops[depth].var.name
        if depth < stage.fixed_depth:
            return Unknown(f"{name} uses the variable of loop {loop}, or of one inside it, other than as its index")
        if stage.fresh_depth < depth:
            return Unknown(f"elements of {name} are read before loop {loop} computes them")
        for buffer in self.written_inside(stage, depth):
            source = self.of(buffer)
            if not isinstance(source, Producer) or self._steady.get((source, depth)) is not PROVED:
                return Unknown(f"{name} reads {buffer.name}, whose elements may change as loop {loop} runs")
        return PROVED


def _producer(func: Func, buffer: Buffer) -> Producer | Unknown:
    group = accesses(func, buffer)
    blocks = list(dict.fromkeys(access.block for access in group if access.is_write and access.block))
    if not blocks or any(access.is_write and access.block is None for access in group):
        return Unknown(f"{buffer.name} is written outside a block")
    buffers = outputs(blocks[0])
    groups = [accesses(func, each) for each in buffers]
    everything = [access for each in groups for access in each]
    writers = {access.block for access in everything if access.is_write}
    if buffer not in buffers or writers != set(blocks) or any(set(outputs(b)) != set(buffers) for b in blocks):
        return Unknown(f"the blocks that write {buffer.name} do not all write the same buffers")
    writes = list({a.block: a for a in group if a.block and _is_direct(a, a.block)}.values())
    if len(writes) < len(blocks) or not all(map(_is_pointwise, blocks)):
        return Unknown(f"{buffer.name} is not written one element per point of its blocks, as in a scatter or a scan")
    if any(write.data or not write.context.certain for write in writes):
        return Unknown(f"which elements of {buffer.name} are computed depends on the data")
    depth = compute_depth(everything)
    uses = [access for access in everything if access.block not in blocks]
    if any(use.position < writes[-1].position for use in uses) or _runs_whole(blocks, writes, depth) is not PROVED:
        return Unknown(f"an iteration does not finish each element of {buffer.name} before it is read")
    loops = [loop.var for loop in writes[0].loops]
    outside = frozenset().union(*map(outer_variables, blocks))
    named = {var for write in writes for var in write.context.values}
    inner = {loop.var for write in writes for loop in write.loops[depth:]}
    fixed = max([level + 1 for level, var in enumerate(loops) if var in outside], default=0)
    # Reads outside the outermost loop are left out: they come after all the writes.
    near = [[access for access in each if shared_depth(access, writes[0])] for each in groups]
    fresh = min(depth, shared_depth(writes[0], *[access for each in near for access in each]))
    while fresh and not all(self_contained(each, fresh) is PROVED for each in near):
        fresh -= 1
    is_seen = any(each in func.params for each in buffers)
    local = {each for block in blocks for each in allocated_buffers(block)}
    return Producer(
        tuple(buffers),
        tuple(block.id for block in blocks),
        tuple(dict.fromkeys(each for block in blocks for each in inputs(block) if each not in local)),
        depth,
        0 if is_seen or shared_depth(*everything) < fresh else fresh,
        fresh,
        fixed if outside.isdisjoint(named | inner) else depth,
    )


def _is_pointwise(block: Block) -> bool:
    """Does each spatial point touch one element of the outputs, which no other point does?"""
    nest = own_nest(block)
    group = [access for buffer in outputs(block) for access in accesses_in(nest, buffer)]
    serial = {axis.var for axis in serial_axes(block)}
    if not group or any(access.indices != group[0].indices for access in group):
        return False
    return all(serial.isdisjoint(index.vars) for index in group[0].indices) and stage_of(block).independent is PROVED


def _runs_whole(blocks: list[Block], writes: list[Access], depth: int) -> Answer:
    """Does an iteration of the outer `depth` loops that starts an element take it through each block in turn?"""
    if stage_of(blocks[0]).pure is not PROVED:
        return stage_of(blocks[0]).pure
    answer = all_proved(runs_whole_points(block, write.context, depth) for block, write in zip(blocks, writes))
    for block, earlier, later in zip(blocks[1:], writes, writes[1:]):
        if answer is PROVED and not serial_axes(block):
            answer = runs_once(instances(block, later.context, block.axes_of(AxisKind.SPATIAL)), depth)
        if answer is PROVED:
            answer = all_proved(includes(a, b, depth) for a, b in ((earlier, later), (later, earlier)))
        if answer is PROVED:
            answer = stays_before([earlier], [later], depth)
    return answer
