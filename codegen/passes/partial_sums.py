"""Vectorizes a reduction along its own axis: each lane keeps a partial result, and they are joined at the end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from tir.analysis.algebra import identity, reduction_of
from tir.codegen.passes.nests import (
    MASKED,
    REORDERABLE,
    accumulated,
    carries_nothing,
    is_independent,
    is_innermost,
    nested,
    only_store,
    perfect_nest,
    place,
    stores,
    usual_extent,
    weight,
)
from tir.codegen.passes.rebuild import Rebuilder, counter, over
from tir.ir import build
from tir.ir.expr import ONE, ZERO, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, constant, linear
from tir.ir.stmt import Allocate, Annotations, Axis, AxisKind, Block, Body, For, If, Let, LoopKind, Stmt, Store
from tir.ir.visit import (
    allocated_buffers,
    free_vars,
    loads_in,
    own_exprs,
    redirect,
    stored_buffers,
    substitute_in,
    transform,
    walk,
)

_LONGEST_TILE = 16


def _update(store: Store, loop: For) -> tuple[Op, Expr] | None:
    """(operator, term), if the store joins a term to its element with an associative, commutative operator."""
    reduction = reduction_of(Block("update", (Axis(loop.var, AxisKind.REDUCE, loop.extent, loop.var),), (store,)))
    return (reduction.operator, reduction.terms[0]) if reduction and reduction.operator else None


def terms_commute(loop: For) -> bool:
    """May a loop's reductions take their terms in any order? None may look at what another has so far."""
    if REORDERABLE not in loop.annotations:
        return False
    updates = [_update(store, loop) for store in stores(loop)]
    others = [expr for stmt in walk(loop) if not isinstance(stmt, Store) for expr in own_exprs(stmt)]
    seen = loads_in(*others, *[update[1] for update in updates if update])
    single = len(updates) == len(stored_buffers(loop))
    return single and all(updates) and not any(load.buffer in stored_buffers(loop) for load in seen)


def has_partial_sums(loop: For) -> bool:
    """Is a loop independent, but for reductions that may be reordered and that nothing in it looks at?

    It is innermost, or holds only a tile of such reductions.
    """
    totals, (_, *tile) = accumulated(loop), perfect_nest(loop)
    if loop.kind is LoopKind.PARALLEL or not (_is_tile(tile, loop) if tile else is_innermost(loop)):
        return False
    for buffer in totals:
        store, *others = [store for store in stores(loop) if store.buffer is buffer]
        if others or not place(store).vars <= free_vars(loop).union(k.var for k in tile) or not _update(store, loop):
            return False
        if buffer.dtype.is_float and (REORDERABLE not in loop.annotations or buffer.dtype.bits < 32):
            return False
        readers = [s for s in walk(loop) if any(load.buffer is buffer for load in loads_in(*own_exprs(s)))]
        if readers != [store] or not _is_in_bounds(store, (loop, *tile)[-1]):
            return False
    return all(buffer in totals or carries_nothing(loop, buffer) for buffer in stored_buffers(loop))


def _is_tile(tile: list[For], loop: For) -> bool:
    known = free_vars(loop)
    fixed = all(bound.vars <= known and not bound.has_load for inner in tile for bound in own_exprs(inner))
    if not fixed or not only_store(loop) or not accumulated(loop):
        return False
    return all(
        inner.kind is not LoopKind.PARALLEL and inner.extent.hi <= _LONGEST_TILE and is_independent(inner)
        for inner in tile
    )


def _is_in_bounds(store: Store, loop: For) -> bool:
    """May its element be touched even if no iteration reaches the store?"""
    return store in loop.body or all(i.lo >= 0 and i.hi < dim.lo for i, dim in zip(store.indices, store.buffer.dims))


def share_partial_sums(nest: Sequence[For]) -> bool:
    """May the partial results of the last of some nested loops be joined only after the first?"""
    *around, loop = nest
    exact = not any(buffer.dtype.is_float for buffer in accumulated(loop))
    plain = all(outer.kind is LoopKind.SERIAL and (exact or REORDERABLE in outer.annotations) for outer in around)
    same = all(accumulated(outer) == accumulated(loop) for outer in around) and not allocated_buffers(loop)
    same &= all(e.vars <= free_vars(nest[0]) for inner in perfect_nest(loop)[1:] for e in own_exprs(inner))
    return plain and same and all(each.extent.lo > 0 for each in nest) and has_partial_sums(loop)


def with_partial_sums(nest: Sequence[For], lanes: int, masks: bool) -> Body:
    """For the last loop of `nest`. Without `masks`, the terms that do not fill a vector are taken one by one."""
    *around, loop = nest
    tile = [replace(inner, kind=LoopKind.UNROLLED) for inner in perfect_nest(loop)[1:]]
    usual, point = usual_extent(loop), tuple((linear(inner.var) - linear(inner.start)).expr for inner in tile)
    while lanes > usual:
        lanes //= 2
    # Several vectors hide the latency of the operator, unless the terms take long enough to do so.
    limit = min(max(4 // prod(map(usual_extent, tile)), 1) if weight(loop) < 24 else 1, max(usual // (2 * lanes), 1))
    vectors = next((n for n in range(limit, 1, -1) if usual % (n * lanes) == 0), limit)
    width, lane = vectors * lanes, counter("lane", ZERO, Const(vectors * lanes))
    before: list[Stmt] = []
    after: list[Stmt] = []
    totals = accumulated(loop)

    def rule(stmt: Stmt) -> Stmt | Body | None:
        if isinstance(stmt, Allocate):
            return ()
        if not isinstance(stmt, Store) or stmt.buffer not in totals:
            return None
        update = _update(stmt, loop)
        assert update is not None
        op, term = update
        dims, at = (*[Const(inner.extent.hi) for inner in tile], Const(width)), (*point, lane)
        partial = Buffer(f"{stmt.buffer.name}_partial", dims, stmt.buffer.dtype)
        clear = For(lane, Const(width), (Store(partial, at, identity(op, partial.dtype)),), LoopKind.VECTORIZED)
        before.extend([Allocate(partial), *Rebuilder().body(nested(tile, (clear,)))])
        parts = [Load(partial, (*point, build.ramp(Const(n * lanes), ONE, lanes))) for n in range(vectors)]
        after.extend(Rebuilder().body(nested(tile, _joined(stmt, op, parts))))
        return Store(partial, at, build.binary(op, Load(partial, at), term))

    body = transform((loop, *tile)[-1].body, rule)
    for old in allocated_buffers(loop):
        new = replace(old, dims=(*old.dims, Const(width)), alignments=())
        body = redirect(body, old, new, lambda indices: (*indices, lane))
        before.append(Allocate(new))

    def groups(count: Linear, first: Linear, size: Linear, marks: Annotations) -> Body:
        """`count` runs of `size` terms, each into the first lanes."""
        group = counter(f"{loop.var.name}_o", ZERO, count.expr)
        term = first + linear(group) * size.hi + linear(lane)
        inner = For(lane, size.expr, substitute_in(body, {loop.var: term.expr}), LoopKind.VECTORIZED, ZERO, marks)
        return Rebuilder().stmt(For(group, count.expr, nested(tile, (inner,)), annotations=loop.annotations))

    start, extent = linear(loop.start), linear(build.maximum(loop.extent, 0))
    rest, left = start + extent // lanes * lanes, extent % lanes
    terms = groups(extent // width, start, constant(width), {})
    terms += groups(extent % width // lanes, start + extent // width * width, constant(lanes), {})
    if masks and left.hi > 1:
        terms += groups(constant(1), rest, left, {MASKED: lanes})
    else:
        terms += over(replace(loop, kind=LoopKind.SERIAL), rest, left)
    result = (*before, *nested(around, terms), *after)
    return result if loop.extent.lo > 0 else (If(build.lt(0, loop.extent), result),)


def _joined(store: Store, op: Op, parts: Sequence[Expr]) -> Body:
    """Joins the vectors, then the halves of what is left, and at last the element that `store` updates."""
    while len(parts) > 1:
        parts = [*parts[2:], build.binary(op, parts[0], parts[1])]
    value, result = parts[0], list[Stmt]()
    # A scalar min or max of floats compiles to branches, which the data would make unpredictable.
    stays_wide, left = op in (Op.MIN, Op.MAX), value.dtype.lanes
    while left > 1:
        var = Var(f"{store.buffer.name}_x{left}", value.dtype)
        result.append(Let(var, value))
        left //= 2
        low = var if stays_wide else build.shuffle(var, var, range(left))
        value = build.binary(op, low, build.shuffle(var, var, [lane ^ left for lane in range(low.dtype.lanes)]))
    value = build.binary(op, place(store), value)
    if stays_wide:
        result.append(Let(var := Var(f"{store.buffer.name}_x1", value.dtype), value))
        value = build.shuffle(var, var, [0])
    return (*result, replace(store, value=value))
