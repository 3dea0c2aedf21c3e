"""The three answers of the engine. Only `Proved` lets a step through."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tir.ir.errors import Counterexample


@dataclass(frozen=True)
class Proved:
    pass


@dataclass(frozen=True)
class Unknown:
    reason: str

    def __str__(self) -> str:
        return self.reason


Answer: TypeAlias = Proved | Counterexample | Unknown
PROVED = Proved()


def all_proved(answers: Iterable[Answer]) -> Answer:
    """The first answer that is not a proof. Pass a generator, and later questions are never asked."""
    return next((answer for answer in answers if answer is not PROVED), PROVED)
