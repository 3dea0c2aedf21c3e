"""Chooses which parallel loops get the threads."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

from tir.analysis.bounds import upper_bound
from tir.codegen.passes.effort import work
from tir.codegen.passes.nests import each_loop, on_loops, weight
from tir.codegen.passes.rebuild import fused
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import FALSE, TRUE, Const, Expr
from tir.ir.index import linear
from tir.ir.stmt import Body, For, LoopKind, Stmt, cached_fact
from tir.ir.visit import children, free_vars, map_bodies, transform, walk

_LEAST_WORK = 8192  # Instructions: about the cost of waking the threads and waiting for them.
_COARSE_TASK = 1 << 18  # Instructions.
_FEW_TASKS_PER_CORE = 8


@on_loops
def assign_threads(body: Body, target: Target) -> Body:
    """Leaves at most one parallel loop in each nest: the outermost, fused with the next if it has few iterations."""

    def serial(stmt: Stmt) -> Stmt | None:
        return replace(stmt, kind=LoopKind.SERIAL) if _is_parallel(stmt) else None

    def threaded(loop: For) -> Body | None:
        if loop.kind is not LoopKind.PARALLEL:
            return None
        return (map_bodies(_collapsed(loop, target), lambda inner: transform(inner, serial, starts_threads)),)

    return each_loop(body, threaded)


def _is_parallel(stmt: Stmt) -> TypeGuard[For]:
    return isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL


@cached_fact
def starts_threads(stmt: Stmt) -> bool:
    return _is_parallel(stmt) or any(map(starts_threads, children(stmt)))


def _collapsed(loop: For, target: Target) -> For:
    while loop.length and loop.length < _FEW_TASKS_PER_CORE * target.cores and loop.length % target.cores:
        inner = loop.body[0]
        if len(loop.body) > 1 or not isinstance(inner, For) or inner.kind is not LoopKind.PARALLEL:
            break
        if inner.extent.lo < 1 or loop.var in inner.extent.vars | inner.start.vars:
            break
        loop = fused(loop, inner, LoopKind.PARALLEL)
    return loop


@on_loops
def serialize_small_work(body: Body, target: Target) -> Body:
    def rule(stmt: Stmt) -> Stmt | None:
        return replace(stmt, kind=LoopKind.SERIAL) if _is_parallel(stmt) and worth_threads(stmt) is FALSE else None

    return transform(body, rule, starts_threads)


def worth_threads(loop: For) -> Expr:
    """The condition, on what is known before it starts, that a loop has enough work to repay waking threads."""
    known, heaviest = free_vars(loop), []
    for loops, instructions in _nests(loop, ()):
        extents = [upper_bound(linear(inner.extent), loops[:depth]).expr for depth, inner in enumerate(loops)]
        extents = [extent if extent.vars <= known and not extent.has_load else Const(extent.hi) for extent in extents]
        total: Expr = Const(instructions)
        for extent in extents:  # Capping each product keeps it from overflowing.
            total = linear(build.minimum(build.mul(total, build.minimum(extent, _LEAST_WORK)), _LEAST_WORK)).expr
        heaviest.append(total)
    if sum(total.lo for total in heaviest) >= _LEAST_WORK:
        return TRUE
    if sum(total.hi for total in heaviest) < _LEAST_WORK:
        return FALSE
    most = max(heaviest, key=lambda total: (total.hi, total.lo))
    return build.le(_LEAST_WORK // min(len(heaviest), 4), most)


def is_coarse(loop: For) -> bool:
    """Are its iterations so long that threads should take them one at a time, and so even out their shares?"""
    return sum(map(work, loop.body)) >= _COARSE_TASK


def _nests(stmt: Stmt, outer: tuple[For, ...]) -> list[tuple[tuple[For, ...], int]]:
    """Each innermost loop's nest, with the weight of its body."""
    if not isinstance(stmt, For):
        return [nest for child in children(stmt) for nest in _nests(child, outer)]
    if not any(isinstance(inner, For) for inner in walk(*stmt.body)):
        return [((*outer, stmt), weight(stmt))]
    return [nest for child in stmt.body for nest in _nests(child, (*outer, stmt))]
