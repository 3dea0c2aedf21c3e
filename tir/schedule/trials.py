"""Sampling a location tries the very step that follows it, which need not then be proved again."""

from __future__ import annotations

from collections.abc import Callable

from tir.ir.stmt import Func


def reusing_trial(func: Func, step: object, take: Callable[[], Func]) -> Func:
    """The result of `take`, or that of the last trial on `func` if that was of the same step."""
    tried, result = func.facts.get(reusing_trial, (None, func))
    if tried != step:
        result = take()
        func.facts[reusing_trial] = step, result
    assert isinstance(result, Func)
    return result


def forget_trial(func: Func) -> None:
    """Once a step is taken. Otherwise the first function of a schedule would keep all the later ones alive."""
    func.facts.pop(reusing_trial, None)
