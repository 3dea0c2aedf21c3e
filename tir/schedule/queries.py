"""Steps that find blocks and loops."""

from __future__ import annotations

import difflib

from tir.ir.errors import ScheduleError
from tir.ir.stmt import Block, Func
from tir.ir.visit import allocated_buffers, children, loaded_buffers, read_buffers, stored_buffers, write_buffers
from tir.schedule.site import Site, all_blocks, child_blocks, find, find_block
from tir.schedule.step import BlockRef, LoopRef


def _refs(blocks: list[Block]) -> list[BlockRef]:
    return [BlockRef(block.id) for block in blocks]


def get_block(func: Func, name: str, func_name: str | None = None) -> tuple[Func, BlockRef]:
    """The one block called `name`."""
    blocks = all_blocks(func)
    matches = [block for block in blocks if block.name == name]
    if len(matches) > 1:
        raise ScheduleError(f"{len(matches)} blocks are called {name}")
    if not matches:
        near = difflib.get_close_matches(str(name), [block.name for block in blocks], 1)
        raise ScheduleError(f"there is no block {name!r:.80}" + (f"; did you mean {near[0]!r}?" if near else ""))
    return func, BlockRef(matches[0].id)


def get_loops(func: Func, block: BlockRef) -> tuple[Func, list[LoopRef]]:
    """The loops around a block, outermost first, up to the enclosing block."""
    site = find_block(func, block)
    return func, [LoopRef(loop.var) for loop in site.loops] if site.ancestors else []


def get_child_blocks(func: Func, block_or_loop: BlockRef | LoopRef) -> tuple[Func, list[BlockRef]]:
    """The outermost blocks inside a block or loop, in program order."""
    return func, _refs(child_blocks(find(func, block_or_loop).node.body))


def producers(site: Site[Block]) -> list[Block]:
    """The earlier writers of what a block reads, in the order of its reads, then those of what it writes."""
    buffers = read_buffers(site.node) + write_buffers(site.node)
    earlier = _siblings(site, after=False)
    return list(dict.fromkeys(block for buffer in buffers for block in earlier if buffer in stored_buffers(block)))


def consumers(site: Site[Block]) -> list[Block]:
    """The later readers and writers of what a block writes, in program order."""
    own = stored_buffers(site.node).keys()
    later = _siblings(site, after=True)
    return [b for b in later if not (own.isdisjoint(loaded_buffers(b)) and own.isdisjoint(stored_buffers(b)))]


def _siblings(site: Site[Block], after: bool) -> list[Block]:
    """The other blocks of its scope on one side, leaving out nests that share no buffer with it."""
    if not site.ancestors:
        return []
    used = (loaded_buffers(site.node) | stored_buffers(site.node)).keys()
    tops = children(site.scope.node)
    near = [t for t in tops if not (used.isdisjoint(stored_buffers(t)) and used.isdisjoint(loaded_buffers(t)))]
    blocks = child_blocks(near if used else tops)
    at = blocks.index(site.node)
    return blocks[at + 1 :] if after else blocks[:at]


def get_producers(func: Func, block: BlockRef) -> tuple[Func, list[BlockRef]]:
    """The earlier blocks that write what this one reads or writes."""
    return func, _refs(producers(find_block(func, block)))


def get_consumers(func: Func, block: BlockRef) -> tuple[Func, list[BlockRef]]:
    """The later blocks that read or write what this one writes."""
    return func, _refs(consumers(find_block(func, block)))


def get_output_blocks(func: Func, scope_block: BlockRef) -> tuple[Func, list[BlockRef]]:
    """The blocks in `scope_block` that write a buffer which outlives it."""
    scope = find_block(func, scope_block).node
    inside = allocated_buffers(scope)
    return func, _refs([b for b in child_blocks(scope.body) if any(out not in inside for out in stored_buffers(b))])
