"""The edits that sliding is made of: joining a split loop, starting a loop early, and cutting a stage down."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tir.analysis.accesses import Access
from tir.analysis.bounds import holds
from tir.analysis.levels import move_storage_level, stored_blocks
from tir.analysis.producers import Producer
from tir.analysis.regions import Interval, span
from tir.analysis.strides import step
from tir.analysis.windows import greatest
from tir.codegen.passes.checks import without_checks
from tir.codegen.passes.nests import with_body
from tir.codegen.passes.rebuild import guarded
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import ZERO, Buffer, Expr, Op, Var
from tir.ir.index import Linear, at_least_zero, linear, simplify, slack
from tir.ir.stmt import Block, BlockId, Body, For, Func, If, LoopKind, Stmt, Store, cached_fact, loop_var
from tir.ir.visit import (
    allocated_buffers,
    child_facts,
    children,
    free_vars,
    holders,
    map_bodies,
    map_exprs,
    map_own_exprs,
    own_exprs,
    stored_buffers,
    substitute,
    substitute_in,
    transform,
    walk,
)


@cached_fact
def _loop_vars(stmt: Stmt) -> frozenset[Var]:
    return frozenset([stmt.var] if isinstance(stmt, For) else []).union(*child_facts(_loop_vars, stmt))


def find_loop(func: Func, var: Var) -> For:
    stmt: Stmt = func.root
    while not (isinstance(stmt, For) and stmt.var is var):
        stmt = children(stmt)[holders(_loop_vars, var, stmt)[0]]
    return stmt


def with_loop(func: Func, var: Var, new: Body) -> Func:
    def rule(stmt: Stmt) -> Body | None:
        return new if isinstance(stmt, For) and stmt.var is var else None

    return with_body(func, transform(func.root.body, rule, lambda stmt: var in _loop_vars(stmt)))


def _shapes_a_buffer(loop: For) -> bool:
    return any(loop.var in dim.vars for buffer in allocated_buffers(loop) for dim in buffer.dims)


def with_splits_undone(func: Func) -> Func:
    """Where a window would slide along both halves of a split serial loop, it gets the one loop back."""

    def rule(outer: Stmt) -> Stmt | None:
        if not isinstance(outer, For) or len(outer.body) > 1 or not isinstance(inner := outer.body[0], For):
            return None
        levels = {block.storage.loop for block in stored_blocks(outer) if block.storage}
        if levels <= {stmt.var for stmt in walk(outer) if isinstance(stmt, For)} or outer.var in levels:
            return None
        is_plain = all(loop.kind is LoopKind.SERIAL and loop.start is ZERO for loop in (outer, inner))
        if (
            not is_plain
            or not inner.length
            or len(inner.body) < 2
            or _shapes_a_buffer(outer)
            or _shapes_a_buffer(inner)
        ):
            return None
        extent = (linear(outer.extent) * inner.length).expr
        var = loop_var(outer.var.name.removesuffix("_0"), extent)
        rest = {inner.var: (linear(var) - linear(outer.var) * inner.length).expr}
        body = map_exprs(inner.body, lambda e: simplify(substitute(e, rest)) if inner.var in e.vars else e)
        if any(outer.var in free_vars(stmt) for stmt in body):
            return None
        return For(var, extent, move_storage_level(body, inner.var, var))

    return with_body(func, transform(func.root.body, rule))


def started_early(func: Func, var: Var, start: Expr, blocks: Collection[BlockId]) -> Func:
    """Starts a loop at `start`. In the added iterations `blocks` repeat the first one, and nothing else runs.

    The function comes back as it is if the statements around the blocks cannot be run again.
    """
    loop = find_loop(func, var)

    def is_moved(stmt: Stmt) -> bool:
        return isinstance(stmt, Block) and stmt.id in blocks

    def holds_moved(stmt: Stmt) -> bool:
        return any(map(is_moved, walk(stmt)))

    for stmt in walk(loop):
        if holds_moved(stmt) and not is_moved(stmt):
            is_plain = all(isinstance(child, For | Block | If | Store) for child in children(stmt))
            if not is_plain or (isinstance(stmt, Block) and stmt.init) or any(e.has_load for e in own_exprs(stmt)):
                return func
    if _shapes_a_buffer(loop):
        return func
    early = Var(var.name, INDEX, min(start.lo, var.lo), var.hi)
    held = {var: build.maximum(early, loop.start)}

    def extended(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if is_moved(stmt):
                result += substitute_in((stmt,), held)
            elif holds_moved(stmt):
                result.append(map_bodies(map_own_exprs(stmt, lambda expr: substitute(expr, held)), extended))
            else:
                result.append(If(build.le(loop.start, early), substitute_in((stmt,), {var: early})))
        return tuple(result)

    extent = simplify(build.sub(loop.end, start))
    longer = replace(loop, var=early, start=start, extent=extent, body=extended(loop.body))
    return with_loop(func, var, guarded(at_least_zero(linear(loop.extent) - 1), (longer,)))


def narrowed_stage(
    func: Func,
    stage: Producer,
    depth: int,
    sides: Mapping[int, Interval],
    element: Sequence[Var],
    condition: Expr,
    passengers: Mapping[Buffer, int],
) -> Func:
    """Runs a stage only where its `element` is within `sides`, by dimension, and meets `condition`.

    `sides` are fixed in an iteration of the loop at `depth`. A buffer in `passengers` is private to each iteration
    of so many loops: if the stage is all that shares those with it, it may be skipped along with the stage.
    """
    for block in stage.blocks:
        for dim, side in sides.items():
            for write in replace(stage, blocks=(block,)).writes(without_checks(func)):
                parts = [p for p in side.conditions(write.indices[dim]) if not holds(p, write.guards, quick=True)]
                if parts:
                    shorter = _with_shorter_loop(func, stage, write, depth, write.indices[dim], side, passengers)
                    func = shorter or _with_predicate(func, write, parts)
    for write in stage.writes(without_checks(func)):
        parts = build.conjuncts(substitute(condition, {var: i.expr for var, i in zip(element, write.indices)}))
        func = _with_predicate(func, write, [part for part in parts if not holds(part, write.guards, quick=True)])
    return func


def _with_predicate(func: Func, write: Access, parts: list[Expr]) -> Func:
    def rule(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Block) and write.block and stmt.id is write.block.id:
            return replace(stmt, predicate=build.all_of([*map(simplify, parts), *build.conjuncts(stmt.predicate)]))
        return None

    return (
        with_body(func, transform(func.root.body, rule, lambda s: write.buffer in stored_buffers(s))) if parts else func
    )


def _with_shorter_loop(
    func: Func,
    stage: Producer,
    write: Access,
    depth: int,
    index: Linear,
    side: Interval,
    passengers: Mapping[Buffer, int],
) -> Func | None:
    """Where one loop of the stage's own sweeps `index`, that loop runs over `side` instead."""
    sweeping = [level for level in range(depth + 1, len(write.loops)) if write.loops[level].var in index.vars]
    if len(sweeping) != 1 or (level := sweeping[0]) < stage.compute_depth:
        return None
    loop = find_loop(func, write.loops[level].var)
    others = [b for b in stored_buffers(loop) if b not in stage.buffers and b not in allocated_buffers(loop)]
    if step(index, loop.var) != 1 or any(passengers.get(buffer, 0) <= level for buffer in others):
        return None
    same_sweep = [w for w in stage.writes(without_checks(func)) if w.under(loop.var)]
    if any(w.indices != write.indices for w in same_sweep) or loop.end.has_load or _shapes_a_buffer(loop):
        return None
    most = greatest(side.extent, (), 1, loop.extent.hi)
    if most is None:
        return None
    var = Var(loop.var.name, INDEX, 0, most - 1)
    value = side.lo + linear(var) - index.partition({loop.var})[1]
    limits = [case for part in span(loop.start, loop.extent).conditions(value) for case in _cases(part)]
    limits = list(dict.fromkeys(limits))
    for limit in limits[:]:
        if holds(limit, [build.lt(var, side.extent.expr), *(c for c in limits if c is not limit)], quick=True):
            limits.remove(limit)
    body = guarded(build.all_of(limits), substitute_in(loop.body, {loop.var: value.expr}))
    return with_loop(func, loop.var, (replace(loop, var=var, start=ZERO, extent=side.extent.expr, body=body),))


def _cases(condition: Expr) -> list[Expr]:
    """`max(a, b) <= c` as `a <= c` and `b <= c`."""
    form = slack(condition)
    for atom, c in form.terms.items() if form else ():
        if form and build.is_op(atom, Op.MIN if c > 0 else Op.MAX):
            parts = [at_least_zero(form + (linear(side) - linear(atom)) * c) for side in atom.args]
            return [case for part in parts for case in _cases(part)]
    return [condition]
