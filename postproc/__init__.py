"""Postprocessors finish a schedule with checked primitives, or reject it."""

from __future__ import annotations

from collections.abc import Sequence

from tir.postproc.base import Postproc
from tir.postproc.disallow_dynamic_loop import DisallowDynamicLoop
from tir.postproc.layout import RewriteLayout
from tir.postproc.parallel_vectorize_unroll import RewriteParallelVectorizeUnroll
from tir.postproc.reduction_block import RewriteReductionBlock
from tir.schedule.schedule import Schedule

__all__ = [
    "DEFAULTS",
    "DisallowDynamicLoop",
    "Postproc",
    "RewriteLayout",
    "RewriteParallelVectorizeUnroll",
    "RewriteReductionBlock",
    "apply",
]

DEFAULTS: list[Postproc] = [RewriteParallelVectorizeUnroll(), RewriteReductionBlock(), RewriteLayout()]


class _InTurn(Postproc):
    def __init__(self, postprocs: Sequence[Postproc]) -> None:
        self.postprocs = postprocs

    def rewrite(self, sch: Schedule) -> bool:
        if not any(step.name == "enter_postproc" for step in sch.steps):
            sch.enter_postproc()
        return all(postproc.apply(sch) for postproc in self.postprocs)


def apply(sch: Schedule, postprocs: Sequence[Postproc] | None = None) -> bool:
    """Runs `postprocs`, or else `DEFAULTS`, in order. If one rejects the schedule, it is left as it was."""
    return _InTurn(DEFAULTS if postprocs is None else postprocs).apply(sch)
