"""Tells small programs from large ones. A small one runs in microseconds, so it gets code that is quick to build."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

from tir.codegen.c.layout import address_of
from tir.codegen.passes.nests import Pass, has_loop, on_loops, places, plain_body, usual_extent, weight, with_body
from tir.codegen.target import Target
from tir.ir.dtype import FLOAT32
from tir.ir.stmt import Body, For, Func, If, Stmt, cached_fact
from tir.ir.visit import children

SMALL_CODE = "small_code"  # 0 or 1, as an attribute of the function or an annotation of its root block.
SMALL_TILE = 8  # Accumulators: just enough to keep the multipliers busy.
LARGE_WORK = 1 << 21  # Scalar instructions.
_NOTICEABLE = 100_000  # Instructions: some ten microseconds.
_SLOWDOWN = 9
_STALL = 20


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


def runs_slowly(lowered: Func, source: Func, target: Target) -> bool:
    """Did `source` get small code by default, and came that out several times slower than its arithmetic need be?"""
    if SMALL_CODE in source.attrs or SMALL_CODE in source.root.annotations:
        return False
    return _cost(lowered.root) > max(_NOTICEABLE, _SLOWDOWN * work(source.root) // target.lanes(FLOAT32))


@cached_fact
def _cost(stmt: Stmt) -> int:
    """Like `work`, with each lane of a gather or scatter counted."""
    if has_loop(stmt):
        return sum(map(_cost, children(stmt))) * (usual_extent(stmt) if isinstance(stmt, For) else 1)
    vectors = [at for at in places(stmt) if at.dtype.lanes > 1 and at.buffer.scope != "register"]
    apart = [(address_of(at.buffer, at.indices), at.dtype.lanes) for at in vectors]
    moves = sum((6 if at.scattered else 3) * lanes for at, lanes in apart if at.constant_step not in range(1, 5))
    # A load cannot take its lanes from a masked store, and so waits for it.
    return weight(stmt) + moves + _STALL * (isinstance(stmt, If) and stmt.condition.dtype.lanes > 1)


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
