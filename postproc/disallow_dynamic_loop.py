"""Rejects schedules that have a loop of unknown extent."""

from __future__ import annotations

from tir.ir.stmt import For
from tir.ir.visit import walk
from tir.postproc.base import Postproc
from tir.schedule.schedule import Schedule


class DisallowDynamicLoop(Postproc):
    def rewrite(self, sch: Schedule) -> bool:
        return all(stmt.length is not None for stmt in walk(sch.func.root) if isinstance(stmt, For))
