"""Reaches a block through traced steps, so that a postprocessor's work replays."""

from __future__ import annotations

from tir.ir.errors import ScheduleError
from tir.ir.stmt import Block
from tir.schedule.schedule import Schedule
from tir.schedule.site import all_blocks, find_block
from tir.schedule.step import BlockRef


def handle_of(sch: Schedule, block: Block) -> BlockRef:
    """By name where that is unique, else by its place in the enclosing block."""
    if sum(other.name == block.name for other in all_blocks(sch.func)) == 1:
        named: BlockRef = sch.get_block(block.name)
        return named
    siblings: list[BlockRef] = sch.get_child_blocks(handle_of(sch, find_block(sch.func, block.id).scope.node))
    for handle in siblings:
        if handle.id is block.id:
            return handle
    raise ScheduleError(f"no step can reach block {block.name}: it is in an init, and another block has its name")
