"""Computes several rows of a stencil in one sweep, so that what neighbouring rows share is loaded or computed once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby

from tir.codegen.c.layout import distance, element_count
from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import (
    BORDER,
    data_nodes,
    each_loop,
    has_loop,
    instructions,
    is_independent,
    is_innermost,
    lanes_for,
    loads,
    usual_extent,
)
from tir.codegen.passes.rebuild import Rebuilder, at_least_zero_forms, counter, guarded, holding, over, strips
from tir.codegen.passes.vectorize import split_tail
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import TRUE, ZERO, Const, Expr, Load, Var
from tir.ir.index import at_least_zero, linear
from tir.ir.stmt import Body, For, If, LoopKind, Stmt, Store
from tir.ir.visit import children, map_bodies, own_exprs, stored_buffers

LONG_ROW = 2048  # Bytes. The prefetcher loses track of a sweep along several rows that share a page.
_HEIGHTS = (2, 4, 8)
_WORTH_MORE_ROWS = 0.92  # The cost of a row must fall to this.
_MOST_COST = 800
_TASKS_PER_CORE = 8


@unless_small
def jam_rows(body: Body, target: Target) -> Body:
    """The innermost loop that gains is taken, unless its rows are short and the one around it gains too."""

    def jammed(loop: For) -> Body:
        if is_innermost(loop) or BORDER in loop.annotations:
            return (loop,)
        if any(_has_short_rows(inner, target) for inner in loop.body) and (new := _in_strips(loop, target)) != (loop,):
            return new
        inside = map_bodies(loop, lambda inner: each_loop(inner, jammed))
        return _in_strips(loop, target) if inside is loop else (inside,)

    return each_loop(body, jammed)


def _has_short_rows(rows: Stmt, target: Target) -> bool:
    if not isinstance(rows, For) or is_innermost(rows):
        return False
    far = [at for at in loads(rows) if element_count(at.buffer).lo * at.dtype.bytes > target.caches[1]]
    steps = [apart.hi * at.dtype.bytes for at in far if (apart := distance(at, rows.var))]
    return any(0 < step < LONG_ROW for step in steps)


def _in_strips(rows: For, target: Target) -> Body:
    sweeps = _sweeps(rows.body, rows.var)
    height = max((_best_height(rows, sweep, target) for sweep in sweeps), default=1)
    if height == 1 or not is_independent(rows):
        return (rows,)
    outer, first, length = strips(rows, height)
    strip = _Strip(rows, first.expr, length, height, sweeps, target)
    kind = LoopKind.PARALLEL if rows.kind is LoopKind.PARALLEL else LoopKind.SERIAL
    return holding(replace(outer, kind=kind), strip.body(rows.body, at_least_zero(linear(length) - height)))


def _sweeps(body: Body, row: Var) -> list[For]:
    """The vector loops that read several rows of a buffer, and that the loop over `row` can sink into."""
    if not all(isinstance(stmt, For | If | Store) for stmt in body):
        return []
    found: list[For] = []
    for stmt in filter(has_loop, body):
        if isinstance(stmt, If):
            found += _sweeps(stmt.body, row) if _is_convex(stmt.condition, row) else []
        elif not isinstance(stmt, For) or not _can_enter(stmt, row):
            continue
        elif not is_innermost(stmt):
            found += _sweeps(stmt.body, row)
        elif stmt.kind is LoopKind.VECTORIZED and _spans_rows(stmt, row):
            found.append(stmt)
    return found


def _can_enter(loop: For, row: Var) -> bool:
    fixed = not any(row in bound.vars or bound.has_load for bound in own_exprs(loop))
    return fixed and BORDER not in loop.annotations and loop.kind is not LoopKind.PARALLEL


def _is_convex(condition: Expr, row: Var) -> bool:
    """Does it hold for all rows between two for which it holds?"""
    moving = [at_least_zero_forms(part) for part in build.conjuncts(condition) if row in part.vars]
    affine = all(forms and forms[0].partition((row,))[0].terms.keys() == {row} for forms in moving)
    return affine and not condition.has_load


def _spans_rows(sweep: For, row: Var) -> bool:
    moving = [load for load in loads(sweep) if row in load.vars and load.buffer not in stored_buffers(sweep)]
    rows = {(load.buffer, *[index for index in load.indices if row in index.vars]) for load in moving}
    return len(rows) > len({load.buffer for load in moving}) and not any(map(children, sweep.body))


def _best_height(rows: For, sweep: For, target: Target) -> int:
    if rows.kind is LoopKind.UNROLLED and usual_extent(sweep) <= 2 * lanes_for(sweep, target):
        return 1  # Unrolling will put them side by side.
    most = usual_extent(rows) // (_TASKS_PER_CORE * target.cores if rows.kind is LoopKind.PARALLEL else 1)
    first = Var("first", lo=rows.var.lo, hi=max(rows.var.hi - _HEIGHTS[-1], rows.var.lo + 1))
    copies: list[Stmt] = []
    best, least = 1, float(_cost(sweep.body))
    for height in _HEIGHTS:
        if height > most:
            break
        copies += _copies(sweep.body, rows.var, first, range(height // 2 if copies else 0, height))
        cost = _cost(tuple(copies))
        if cost > _MOST_COST:
            break
        if cost / height <= least * _WORTH_MORE_ROWS:
            best, least = height, cost / height
    return best


def _cost(body: Body) -> int:
    """In half cycles. Most of a stencil's loads cross a cache line, while a multiply and an add go as one."""
    nodes = data_nodes(*[expr for stmt in body for expr in own_exprs(stmt)])
    return 2 * len(body) + sum([4 if isinstance(node, Load) else instructions(node) for node in nodes])


def _copies(body: Body, row: Var, first: Expr, offsets: range) -> Body:
    return tuple(stmt for n in offsets for stmt in Rebuilder({row: (linear(first) + n).expr}).body(body))


@dataclass(frozen=True)
class _Strip:
    """`length` iterations of `rows`, from `first`. Where there are `height` of them, they share each of `sweeps`."""

    rows: For
    first: Expr
    length: Expr
    height: int
    sweeps: list[For]
    target: Target

    def body(self, body: Body, whole: Expr) -> Body:
        result: list[Stmt] = []
        for shared, statements in groupby(body, key=self._has_sweep):
            run = tuple(statements)
            result += [new for stmt in run for new in self._stmt(stmt, whole)] if shared else self._by_row(run)
        return tuple(result)

    def _has_sweep(self, stmt: Stmt) -> bool:
        return stmt in self.sweeps or any(map(self._has_sweep, children(stmt)))

    def _stmt(self, stmt: Stmt, whole: Expr) -> Body:
        if isinstance(stmt, If):
            ends = [(linear(self.first) + n).expr for n in (0, self.height - 1)]
            tests = [Rebuilder({self.rows.var: end}).expr(stmt.condition) for end in ends]
            everywhere = build.all_of(dict.fromkeys(part for test in (whole, *tests) for part in build.conjuncts(test)))
            return guarded(everywhere, Rebuilder().body(self.body(stmt.body, TRUE)), self._by_row((stmt,)))
        assert isinstance(stmt, For)
        if stmt not in self.sweeps:
            return (replace(stmt, body=self.body(stmt.body, whole)),)
        start, (vectors, tail) = linear(stmt.start), split_tail(stmt, self.target)
        together = replace(stmt, body=_copies(stmt.body, self.rows.var, self.first, range(self.height)))
        apart = () if whole is TRUE else self._by_row(over(stmt, start, vectors))
        return (*guarded(whole, over(together, start, vectors), apart), *self._by_row(tail))

    def _by_row(self, body: Body) -> Body:
        row = counter(self.rows.var.name, ZERO, Const(self.height))
        inner = Rebuilder({self.rows.var: (linear(self.first) + linear(row)).expr}).body(body)
        return (For(row, self.length, inner, annotations={BORDER: 1}),) if inner else ()
