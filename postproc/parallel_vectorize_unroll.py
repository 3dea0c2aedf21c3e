"""Turns the root block's `meta_schedule.*` annotations into parallel loops, vector loops and unroll pragmas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tir.ir.errors import ScheduleError
from tir.ir.stmt import AxisKind, For
from tir.postproc.base import Postproc, if_legal
from tir.postproc.contiguity import contiguous_loops
from tir.postproc.handles import handle_of
from tir.schedule.edits import loop_type
from tir.schedule.schedule import Schedule
from tir.schedule.site import find_block
from tir.schedule.step import BlockRef, LoopRef

_KEYS = ("parallel", "vectorize", "unroll_explicit", "unroll_implicit")


@dataclass(frozen=True)
class _Budgets:
    parallel: int | None = None
    vectorize: int | None = None
    unroll_explicit: int | None = None
    unroll_implicit: int | None = None


class RewriteParallelVectorizeUnroll(Postproc):
    def rewrite(self, sch: Schedule) -> bool:
        annotations = sch.func.root.annotations
        given = {key: annotations[f"meta_schedule.{key}"] for key in _KEYS if f"meta_schedule.{key}" in annotations}
        if not given:
            return True
        if not all(isinstance(value, int) for value in given.values()):
            raise ScheduleError("the root's meta_schedule annotations must be integers")
        budgets = _Budgets(**{key: value for key, value in given.items() if isinstance(value, int) and value >= 0})
        if budgets.unroll_explicit is not None and budgets.unroll_implicit is not None:
            raise ScheduleError("unrolling is either explicit or implicit")
        root = handle_of(sch, sch.func.root)
        for key in given:
            sch.unannotate(root, f"meta_schedule.{key}")
        for block in sch.get_child_blocks(root):
            if handles := sch.get_loops(block):
                _mark(sch, block, handles, budgets)
                _add_unroll_pragmas(sch, block, handles, budgets)
        return True


def _is_open(loop: For) -> bool:
    return not loop.annotations and loop.length is not None and loop_type(loop) is AxisKind.SPATIAL


def _parallel_count(loops: list[For], budget: int | None) -> int | None:
    count, size = 0, 1
    for loop in loops if budget is not None else ():
        if not _is_open(loop):
            break
        count, size = count + 1, size * (loop.length or 0)
        if size > (budget or 0) or len(loop.body) > 1:
            break
    return None if size == 1 else count


def _vector_count(loops: list[For], budget: int | None) -> int | None:
    count, size = 0, 1
    for loop in reversed(loops) if budget is not None else ():
        if not _is_open(loop) or len(loop.body) > 1:
            break
        size *= loop.length or 0
        if size > (budget or 0):
            break
        count += 1
    return None if size == 1 else count


def _mark(sch: Schedule, block: BlockRef, handles: list[LoopRef], budgets: _Budgets) -> None:
    """Keeps `handles` up to date with the loops that it fuses."""
    site = find_block(sch.func, block)
    loops, total = site.loops, len(handles)
    contiguous = contiguous_loops(site.node, loops) if budgets.vectorize is not None else 0
    outer = _parallel_count(loops, budgets.parallel)
    inner = _vector_count(loops[total - contiguous :], budgets.vectorize)
    if outer is not None and inner is not None:
        if contiguous == total and all(_is_open(loop) and len(loop.body) == 1 for loop in loops):
            with if_legal(sch):
                threads, lanes = sch.split(sch.fuse(*handles), [None, budgets.vectorize])
                sch.parallel(threads)
                sch.vectorize(lanes)
                handles[:] = [threads, lanes]
                return
        outer = min(outer, total - inner)
    # An illegal mark is skipped, and tried on fewer loops.
    for count in range(outer or 0, 0, -1):
        if _fuse_and_mark(sch, handles, slice(count), sch.parallel):
            break
    for count in range(inner or 0, 0, -1):
        if _fuse_and_mark(sch, handles, slice(-count, None), sch.vectorize):
            break


def _fuse_and_mark(sch: Schedule, handles: list[LoopRef], band: slice, mark: Callable[[LoopRef], object]) -> bool:
    with if_legal(sch):
        fused = sch.fuse(*handles[band])
        mark(fused)
        handles[band] = [fused]
        return True
    return False


def _add_unroll_pragmas(sch: Schedule, block: BlockRef, handles: list[LoopRef], budgets: _Budgets) -> None:
    steps = budgets.unroll_explicit or budgets.unroll_implicit
    if steps and any(axis.kind is not AxisKind.SPATIAL for axis in sch.get(block).axes):
        sch.annotate(handles[0], "pragma_auto_unroll_max_step", steps)
        sch.annotate(handles[0], "pragma_unroll_explicit", int(budgets.unroll_explicit is not None))
