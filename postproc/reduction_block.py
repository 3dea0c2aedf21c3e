"""Moves each reduction's init out of its reduce loops."""

from __future__ import annotations

from tir.ir.stmt import AxisKind, Block
from tir.postproc.base import Postproc, if_legal
from tir.postproc.handles import handle_of
from tir.schedule.edits import loop_type
from tir.schedule.schedule import Schedule
from tir.schedule.site import all_blocks, find_block


class RewriteReductionBlock(Postproc):
    def rewrite(self, sch: Schedule) -> bool:
        for block in all_blocks(sch.func):
            if block.init:
                _decompose(sch, block)
        return True


def _decompose(sch: Schedule, block: Block) -> None:
    """At the outermost loop that is not spatial, or failing that at the next one in which it is legal."""
    for level, loop in enumerate(find_block(sch.func, block.id).loops):
        if loop_type(loop) is not AxisKind.SPATIAL:
            with if_legal(sch):
                handle = handle_of(sch, block)
                sch.decompose_reduction(handle, sch.get_loops(handle)[level])
                return
