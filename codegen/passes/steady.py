"""Clears the bookkeeping of sliding windows out of innermost loops: warm-up tests, and the `%` that picks a row."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.nests import BORDER, has_loop, is_innermost, on_loops, usual_extent
from tir.codegen.passes.rebuild import over
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import Expr, Op, Var
from tir.ir.index import constant, linear, slack
from tir.ir.stmt import Body, For, If, Let, LoopKind, Stmt
from tir.ir.visit import free_vars, map_bodies, map_exprs, own_exprs, postorder, rewrite, walk


@on_loops
def peel_warm_up(body: Body, target: Target) -> Body:
    """Gives the iterations before 0 a loop of their own, unless each iteration is long enough not to feel a test."""

    def statement(stmt: Stmt) -> Body:
        if not has_loop(stmt):
            return (stmt,)
        if isinstance(stmt, For) and _has_warm_up(stmt) and _is_tight(stmt, target):
            start, end = linear(stmt.start), linear(stmt.end)
            early = over(replace(stmt, annotations={**stmt.annotations, BORDER: 1}), start, -start)
            return visit(early + over(stmt, constant(0), end))
        return (map_bodies(stmt, visit),)

    def visit(body: Body) -> Body:
        return tuple(new for stmt in body for new in statement(stmt))

    return visit(body)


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


@on_loops
def hoist_remainders(body: Body, target: Target) -> Body:
    """Names each `%` that an innermost loop does not change, before the loop."""

    def visit(body: Body) -> Body:
        result: list[Stmt] = []
        names: dict[Expr, Var] = {}
        for stmt in body:
            if isinstance(stmt, For) and is_innermost(stmt) and (found := _fixed_remainders(stmt)):
                for expr in found:
                    if expr not in names:
                        names[expr] = Var("slot", INDEX, expr.lo, expr.hi)
                        result.append(Let(names[expr], expr))
                stmt = replace(stmt, body=map_exprs(stmt.body, lambda expr: rewrite(expr, names.get)))
            elif has_loop(stmt):
                stmt = map_bodies(stmt, visit)
            elif names:
                (stmt,) = map_exprs((stmt,), lambda expr: rewrite(expr, names.get))
            result.append(stmt)
        return tuple(result)

    return visit(body)


def _fixed_remainders(loop: For) -> list[Expr]:
    known = free_vars(loop)
    nodes = postorder(*[expr for stmt in walk(*loop.body) for expr in own_exprs(stmt)], enter=lambda e: e.vars)
    return [e for e in nodes if build.is_op(e, Op.FLOORMOD) and e.dtype is INDEX and e.vars <= known and not e.has_load]
