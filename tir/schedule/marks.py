"""Keeps parallel and vector loops legal as later steps change the program."""

from __future__ import annotations

from tir.analysis.dependences import independent
from tir.ir.stmt import For, Func, LoopKind, Stmt, cached_fact
from tir.ir.visit import loaded_buffers, stored_buffers, walk
from tir.schedule.refusal import require
from tir.schedule.site import describe

CONCURRENT = (LoopKind.PARALLEL, LoopKind.VECTORIZED)


@cached_fact
def _marked_loops(top: Stmt) -> list[For]:
    return [stmt for stmt in walk(top) if isinstance(stmt, For) and stmt.kind in CONCURRENT]


def recheck_marks(before: Func, after: Func, keeps_marks: bool) -> None:
    if keeps_marks:
        return
    unchanged = set(before.root.body)
    changed = [top for top in after.root.body if top not in unchanged]
    # A new use of a temporary, anywhere, can end its privacy.
    used = {buffer for top in changed for buffer in (*loaded_buffers(top), *stored_buffers(top))}
    for top in after.root.body:
        for loop in _marked_loops(top):
            if top not in unchanged or not used.isdisjoint(stored_buffers(loop)):
                require(independent(after, loop), f"take this step, as {describe(loop)} is {loop.kind.value}")
