"""How primitives say no."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tir.analysis.answers import PROVED, Answer
from tir.ir.errors import Counterexample, ScheduleError


def require(answer: Answer, action: str, hint: str = "") -> None:
    """Refuses with "cannot <action>: <why>" unless `answer` is a proof."""
    if answer is not PROVED:
        found = answer if isinstance(answer, Counterexample) else None
        raise ScheduleError(f"cannot {action}: {answer}" + (f". {hint}" if hint else ""), found)


def whole_number(value: Any, what: str, least: int | None = None, below: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ScheduleError(f"{what} must be an integer, not {value!r:.80}") from None
    if least is not None and number < least:
        raise ScheduleError(f"{what} must be at least {least}, not {number}")
    if below is not None and number >= below:
        raise ScheduleError(f"{what} must be less than {below}, not {number}")
    return number


def listed(value: Any, what: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise ScheduleError(f"{what} must be a list, not {value!r:.80}")
    return value
