"""Moves what runs only in a loop's first iteration, such as the init of a reduction, out in front of it."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.nests import accumulated, is_independent, may_pass, on_loops, usual_extent
from tir.codegen.passes.rebuild import Rebuilder, guarded, is_guard, tightened
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import Expr, Op, Var
from tir.ir.index import at_least_zero, linear
from tir.ir.stmt import Body, For, If, Stmt, cached_fact
from tir.ir.visit import children, map_bodies, walk


@on_loops
def hoist_inits(body: Body, target: Target) -> Body:
    return _hoisted(body, {})


def _hoisted(body: Body, reducing: dict[Var, For]) -> Body:
    """`reducing` holds the enclosing loops that an init could still be moved out of."""
    result: list[Stmt] = []
    for stmt in body:
        if not _has_equality(stmt):
            result.append(stmt)
        elif not isinstance(stmt, For):
            result.append(map_bodies(stmt, lambda inner: _hoisted(inner, reducing)))
        elif accumulated(stmt):
            result += _out_of(replace(stmt, body=_hoisted(stmt.body, {**reducing, stmt.var: stmt})))
        else:
            result += _distributed(replace(stmt, body=_hoisted(stmt.body, reducing)), reducing)
    return tuple(result)


@cached_fact
def _has_equality(stmt: Stmt) -> bool:
    if isinstance(stmt, If) and any(build.is_op(part, Op.EQ) for part in build.conjuncts(stmt.condition)):
        return True
    return any(map(_has_equality, children(stmt)))


def _first_of(loop: For) -> Expr:
    return build.eq(loop.var, loop.start)


def _is_first_only(stmt: Stmt, loop: For) -> bool:
    return isinstance(stmt, If) and is_guard(stmt) and _first_of(loop) in build.conjuncts(stmt.condition)


def _out_of(loop: For) -> Body:
    moved: list[Stmt] = []
    kept: list[Stmt] = []
    for stmt in loop.body:
        (moved if _is_first_only(stmt, loop) and may_pass(stmt, tuple(kept)) else kept).append(stmt)
    if not moved:
        return (loop,)
    runs = at_least_zero(linear(loop.extent) - 1)
    first = [new for stmt in moved for new in guarded(runs, Rebuilder({loop.var: loop.start}).stmt(stmt))]
    return (*first, *tightened(replace(loop, body=tuple(kept))))


def _distributed(loop: For, reducing: dict[Var, For]) -> Body:
    """Gives the inits in a spatial loop a copy of it, whose guard can then move outwards."""
    moved: list[Stmt] = []
    kept: list[Stmt] = []
    for stmt in loop.body:
        is_init = any(_is_first_only(stmt, outer) for outer in reducing.values())
        (moved if is_init and may_pass(stmt, tuple(kept)) else kept).append(stmt)
    if not moved or not kept or _starts_large_tiles(kept) or not is_independent(loop):
        return tightened(loop)
    return (*Rebuilder().stmt(replace(loop, body=tuple(moved))), *tightened(replace(loop, body=tuple(kept))))


def _starts_large_tiles(updates: list[Stmt]) -> bool:
    """Is each init followed by enough work to hide its test? Then it stays, and leaves its tile in the cache."""
    inner = [stmt for stmt in walk(*updates) if isinstance(stmt, For)]
    long_reduction = any(accumulated(stmt) and usual_extent(stmt) >= 32 for stmt in inner)
    return long_reduction and any(not accumulated(stmt) for stmt in inner)
