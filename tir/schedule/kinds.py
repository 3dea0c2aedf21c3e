"""Primitives that mark a loop or block."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tir.analysis.answers import PROVED
from tir.analysis.dependences import independent
from tir.analysis.levels import markable
from tir.ir.errors import ScheduleError
from tir.ir.stmt import AnnotationValue, AxisKind, For, Func, LoopKind
from tir.schedule.edits import loop_type
from tir.schedule.refusal import require
from tir.schedule.site import Site, describe, find, find_loop
from tir.schedule.step import BlockRef, IntRef, LoopRef


def _make_concurrent(site: Site[For], kind: LoopKind) -> Func:
    answer = independent(site.func, site.node)
    if answer is not PROVED:
        require(answer, f"make {describe(site.node)} {kind.value}", _neighbouring_step(site, kind))
    return site.replaced(replace(site.node, kind=kind))


def _neighbouring_step(site: Site[For], kind: LoopKind) -> str:
    around = [*reversed(site.loops), *[stmt for stmt in site.node.body if isinstance(stmt, For)]]
    legal = [loop for loop in around if loop.length != 1 and markable(site.func, loop, quick=True) is PROVED]
    hints = [f"Loop {legal[0].var.name} can be {kind.value}."] if legal else []
    if loop_type(site.node) is AxisKind.REDUCE:
        hints.append("To spread a reduction, rfactor the loop first.")
    return " ".join(hints)


def parallel(func: Func, loop: LoopRef) -> tuple[Func, None]:
    """Runs a loop's iterations on threads."""
    return _make_concurrent(find_loop(func, loop), LoopKind.PARALLEL), None


def vectorize(func: Func, loop: LoopRef) -> tuple[Func, None]:
    """Runs a loop's iterations in vector lanes. Any extent will do."""
    return _make_concurrent(find_loop(func, loop), LoopKind.VECTORIZED), None


def unroll(func: Func, loop: LoopRef) -> tuple[Func, None]:
    """Asks for one copy of the body per iteration."""
    site = find_loop(func, loop)
    return site.replaced(replace(site.node, kind=LoopKind.UNROLLED)), None


def _annotation(value: Any, depth: int = 0) -> AnnotationValue:
    if isinstance(value, int | float | str):
        return int(value) if isinstance(value, bool) else value
    if depth < 16 and isinstance(value, list | tuple):
        return [_annotation(item, depth + 1) for item in value]
    if depth < 16 and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _annotation(item, depth + 1) for key, item in value.items()}
    raise ScheduleError(f"an annotation is a number, a string, or a list or dict of them, not {value!r:.80}")


def annotate(
    func: Func, block_or_loop: BlockRef | LoopRef, ann_key: str, ann_val: AnnotationValue | IntRef
) -> tuple[Func, None]:
    """Attaches a value to a block or loop. A key that is already there keeps its value."""
    site = find(func, block_or_loop)
    if not isinstance(ann_key, str):
        raise ScheduleError(f"an annotation's key is a string, not {ann_key!r:.80}")
    if ann_key in site.node.annotations:
        return func, None
    return site.replaced(replace(site.node, annotations={**site.node.annotations, ann_key: _annotation(ann_val)})), None


def unannotate(func: Func, block_or_loop: BlockRef | LoopRef, ann_key: str) -> tuple[Func, None]:
    """Removes an annotation."""
    site = find(func, block_or_loop)
    kept = {key: value for key, value in site.node.annotations.items() if key != ann_key}
    if len(kept) == len(site.node.annotations):
        raise ScheduleError(f"{describe(site.node)} has no annotation {ann_key!r:.80}")
    return site.replaced(replace(site.node, annotations=kept)), None
