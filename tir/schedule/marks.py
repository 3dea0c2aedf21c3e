"""Keeps parallel loops, vector loops and storage levels legal as later steps change the program."""

from __future__ import annotations

from tir.analysis.dependences import independent
from tir.analysis.levels import CONCURRENT, level_holds, stored_blocks
from tir.ir.stmt import For, Func, Stmt, cached_fact
from tir.ir.visit import loaded_buffers, stored_buffers, walk
from tir.schedule.refusal import require
from tir.schedule.site import describe


@cached_fact
def _marked_loops(top: Stmt) -> list[For]:
    return [stmt for stmt in walk(top) if isinstance(stmt, For) and stmt.kind in CONCURRENT]


def recheck_marks(before: Func, after: Func, keeps_marks: bool) -> None:
    if keeps_marks and not any(map(stored_blocks, before.root.body)):
        return
    unchanged = set(before.root.body)
    changed = [top for top in after.root.body if top not in unchanged]
    # A new use of a temporary, anywhere, can end its privacy.
    used = {buffer for top in changed for buffer in (*loaded_buffers(top), *stored_buffers(top))}
    for top in after.root.body:
        for block in stored_blocks(top):
            if top not in unchanged or not used.isdisjoint(stored_buffers(block)):
                require(level_holds(after, block, keeps_marks), f"take this step, as {describe(block)} has a store_at")
        for loop in () if keeps_marks else _marked_loops(top):
            if top not in unchanged or not used.isdisjoint(stored_buffers(loop)):
                require(independent(after, loop), f"take this step, as {describe(loop)} is {loop.kind.value}")
