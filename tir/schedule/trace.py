"""A recorded schedule."""

from __future__ import annotations

from dataclasses import dataclass

from tir.schedule.step import Step


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()
