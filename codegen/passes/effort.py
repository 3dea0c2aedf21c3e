"""Tells small programs from large ones. A small one runs in microseconds, so it gets code that is quick to build."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

from tir.codegen.passes.nests import Pass, on_loops, plain_body, usual_extent, weight, with_body
from tir.codegen.target import Target
from tir.ir.stmt import Body, For, Func, Stmt, cached_fact
from tir.ir.visit import children

SMALL_CODE = "small_code"  # 0 or 1, as an attribute of the function or an annotation of its root block.
SMALL_TILE = 8  # Accumulators: just enough to keep the multipliers busy.
LARGE_WORK = 1 << 21  # Scalar instructions.


def choose_effort(func: Func, target: Target) -> Func:
    small = gets_small_code(func)
    return func if small == is_small(func) else replace(func, attrs={**func.attrs, SMALL_CODE: int(small)})


def gets_small_code(func: Func) -> bool:
    chosen = func.root.annotations.get(SMALL_CODE, func.attrs.get(SMALL_CODE))
    return not func.sizes and work(func.root) < LARGE_WORK if chosen is None else bool(chosen)


@cached_fact
def work(stmt: Stmt) -> int:
    """Roughly how many instructions a statement runs."""
    inner = sum(map(work, children(stmt)))
    return inner * usual_extent(stmt) if isinstance(stmt, For) else inner or weight(stmt)


def is_small(func: Func) -> bool:
    return bool(func.attrs.get(SMALL_CODE))


def unless_small(change: Callable[[Body, Target], Body]) -> Pass:
    """Like `on_loops`, for an edit that only trades size for speed."""
    step = on_loops(change)
    return wraps(change)(lambda func, target: func if is_small(func) else step(func, target))


def by_effort(change: Callable[[Body, Target, bool], Body]) -> Pass:
    """Like `on_loops`, for an edit that is told whether the program is small."""

    @wraps(change)
    def run(func: Func, target: Target) -> Func:
        return with_body(func, change(plain_body(func, change.__name__), target, is_small(func)))

    return run
