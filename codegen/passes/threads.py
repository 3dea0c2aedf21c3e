"""Chooses which parallel loops get the threads."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.bounds import upper_bound
from tir.codegen.passes.effort import work
from tir.codegen.passes.nests import on_loops, weight
from tir.codegen.passes.rebuild import fused
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import FALSE, TRUE, Const, Expr
from tir.ir.index import linear
from tir.ir.stmt import Body, For, LoopKind, Stmt, cached_fact
from tir.ir.visit import children, free_vars, map_bodies, walk

_LEAST_WORK = 8192  # Instructions: about the cost of waking the threads and waiting for them.
_COARSE_TASK = 1 << 18  # Instructions.
_FEW_TASKS_PER_CORE = 8


@on_loops
def assign_threads(body: Body, target: Target) -> Body:
    """Leaves at most one parallel loop in each nest: the outermost, fused with the next if it has few iterations."""

    def visit(body: Body, threaded: bool) -> Body:
        return tuple(statement(stmt, threaded) if _has_parallel(stmt) else stmt for stmt in body)

    def statement(stmt: Stmt, threaded: bool) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL:
            if threaded:
                stmt = replace(stmt, kind=LoopKind.SERIAL)
            else:
                stmt, threaded = _collapsed(stmt, target), True
        return map_bodies(stmt, lambda inner: visit(inner, threaded))

    return visit(body, False)


@cached_fact
def _has_parallel(stmt: Stmt) -> bool:
    return (isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL) or any(map(_has_parallel, children(stmt)))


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
    def statement(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL:
            return replace(stmt, kind=LoopKind.SERIAL) if worth_threads(stmt) is FALSE else stmt
        return map_bodies(stmt, lambda inner: tuple(map(statement, inner))) if _has_parallel(stmt) else stmt

    return tuple(map(statement, body))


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
