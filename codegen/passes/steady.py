"""Clears the bookkeeping of sliding windows out of innermost loops: warm-up tests, and the `%` that picks a row."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.nests import BORDER, each_loop, has_loop, on_loops, places, usual_extent
from tir.codegen.passes.rebuild import over
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import Expr, Op, Var
from tir.ir.index import constant, linear, slack
from tir.ir.stmt import Body, For, If, Let, LoopKind, Stmt
from tir.ir.visit import free_vars, map_bodies, map_exprs, postorder, rewrite, walk


@on_loops
def peel_warm_up(body: Body, target: Target) -> Body:
    """Gives the iterations before 0 a loop of their own, where the others would feel their tests."""

    def peeled(loop: For) -> Body | None:
        if not _has_warm_up(loop) or not (_is_tight(loop, target) or _is_ragged(loop)):
            return None
        start, end = linear(loop.start), linear(loop.end)
        early = over(replace(loop, annotations={**loop.annotations, BORDER: 1}), start, -start)
        return each_loop(early + over(loop, constant(0), end), peeled)

    return each_loop(body, peeled)


def _has_warm_up(loop: For) -> bool:
    if loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED) or loop.start.lo >= 0 or BORDER in loop.annotations:
        return False
    tests = [part for stmt in walk(*loop.body) if isinstance(stmt, If) for part in build.conjuncts(stmt.condition)]
    return loop.start.hi <= 0 <= linear(loop.end).lo and linear(loop.var) in map(slack, tests)


def _is_tight(loop: For, target: Target) -> bool:
    """Will the loops inside become straight code?"""
    inner = [stmt for stmt in walk(*loop.body) if isinstance(stmt, For)]
    return all(
        usual_extent(stmt) <= target.vector_bytes and stmt.extent.hi <= 4 * target.vector_bytes for stmt in inner
    )


def _is_ragged(loop: For) -> bool:
    """Does a loop inside run only in part while the window fills?"""
    return any(isinstance(s, For) and loop.var in s.start.vars and s.extent.hi > 1 for s in walk(*loop.body))


@on_loops
def hoist_remainders(body: Body, target: Target) -> Body:
    """Names each `%` before the outermost loop that does not change it."""

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        names: dict[Expr, Var] = {}
        for stmt in body:
            for expr in _fixed_remainders(stmt) if isinstance(stmt, For) else ():
                if expr not in names:
                    names[expr] = Var("slot", INDEX, expr.lo, expr.hi)
                    result.append(Let(names[expr], expr))
            if names:
                (stmt,) = map_exprs((stmt,), lambda expr: rewrite(expr, names.get))
            result.append(map_bodies(stmt, visit) if has_loop(stmt) else stmt)
        return tuple(result)

    return visit(body)


def _fixed_remainders(loop: For) -> list[Expr]:
    indices = [index for at in places(loop) for index in at.indices if not index.has_load]
    nodes = postorder(*indices, enter=lambda e: e.vars)
    return [e for e in nodes if build.is_op(e, Op.FLOORMOD) and e.dtype is INDEX and e.vars <= free_vars(loop)]
