"""Fuses a short innermost loop with those around it where memory runs on across them, so that vectors are full."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.c.layout import distance
from tir.codegen.passes.nests import (
    REORDERABLE,
    data_nodes,
    full_extent,
    has_loop,
    is_extreme,
    is_independent,
    is_innermost,
    is_marked,
    lanes_for,
    on_loops,
    only_store,
    perfect_nest,
    place,
    places,
    usual_extent,
    weight,
)
from tir.codegen.passes.rebuild import Rebuilder, counter, fused
from tir.codegen.passes.shuffles import MOST_INTERLEAVED
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import ZERO, Const, Load, Op
from tir.ir.index import constant, linear
from tir.ir.stmt import Body, For, LoopKind, Stmt, Store
from tir.ir.visit import free_vars, loaded_buffers, own_exprs, postorder, transform, walk

_FEW_VECTORS = 4
_HEAVIEST_CHANNEL = 200


@on_loops
def coalesce_loops(body: Body, target: Target) -> Body:
    def rule(stmt: Stmt) -> For | None:
        if not isinstance(stmt, For) or len(nest := perfect_nest(stmt)) != 2 or not is_innermost(nest[1]):
            return None
        outer, inner = nest
        if inner.kind is not LoopKind.PARALLEL and _are_channels(outer, inner):
            outer, inner = replace(inner, body=(swapped := replace(outer, body=inner.body),)), swapped
        return _rejoined(*nest) or _as_one(outer, inner, target) or _side_by_side(outer, inner)

    return transform(body, rule, has_loop)


def _as_one(outer: For, inner: For, target: Target) -> For | None:
    lanes = lanes_for(inner, target)
    if not inner.length or inner.length % lanes == 0 or inner.length >= _FEW_VECTORS * lanes:
        return None
    if outer.var in inner.start.vars or not _only_in_indices(outer, inner):
        return None
    whole = fused(outer, inner, LoopKind.PARALLEL if outer.kind is LoopKind.PARALLEL else LoopKind.VECTORIZED)
    if any(distance(at, whole.var) != constant(1) for at in places(whole) if whole.var in at.vars):
        return None
    if all(REORDERABLE in loop.annotations and not is_marked(loop) for loop in (outer, inner)):
        return replace(whole, kind=LoopKind.SERIAL, annotations=inner.annotations)
    return whole if is_independent(inner) and is_independent(outer) else None


def _are_channels(short: For, long: For) -> bool:
    """Do the stores of a few iterations of `short` take turns along a row that `long` sweeps? Either is outer."""
    count, inner = short.length or 0, long if short.body == (long,) else short
    if not 2 <= count <= MOST_INTERLEAVED or short.kind is LoopKind.PARALLEL or usual_extent(long) <= count:
        return False
    if not (store := only_store(inner)) or store.buffer in loaded_buffers(store):
        return False
    if any(
        not bound.vars.isdisjoint((short.var, long.var)) or bound.has_load
        for k in (short, long)
        for bound in own_exprs(k)
    ):
        return False
    steps = [distance(place(store), loop.var) for loop in (short, long)]
    plain = store.value.dtype.lanes == 1 and not any(index.has_load for index in store.indices)
    return plain and steps == [constant(1), constant(count)] and weight(store) <= _HEAVIEST_CHANNEL


def _side_by_side(outer: For, inner: For) -> For | None:
    """With the channels unrolled, shuffles can weave their vectors together."""
    if not _are_channels(inner, outer):
        return None
    channels = [Rebuilder({inner.var: (linear(inner.start) + n).expr}).body(inner.body) for n in range(inner.extent.hi)]
    return replace(outer, body=sum(channels, ()), kind=outer.kind if is_marked(outer) else LoopKind.VECTORIZED)


def _rejoined(outer: For, inner: For) -> For | None:
    """Undoes a split that would make a border, or a tail, as wide as a tile."""
    full, nodes = full_extent(inner), postorder(*[e for stmt in walk(*inner.body) for e in own_exprs(stmt)])
    if not full or outer.kind is LoopKind.PARALLEL or outer.start is not ZERO or inner.start is not ZERO:
        return None
    width, clamped = full[0], any(is_extreme(node) and inner.var in node.vars for node in nodes)
    if inner.length:
        total = linear(outer.extent) * width
    elif build.is_op(inner.extent, Op.MIN) and inner.extent.args[1] is Const(width):
        total = linear(inner.extent.args[0]) + linear(outer.var) * width
    else:
        return None
    if (
        (inner.length and not clamped)
        or outer.var in total.vars
        or (total + (width - 1)) // width != linear(outer.extent)
    ):
        return None
    var = counter(outer.var.name, ZERO, total.expr)
    body = Rebuilder({inner.var: (linear(var) - linear(outer.var) * width).expr}).body(inner.body)
    if any(outer.var in free_vars(stmt) for stmt in body):
        return None
    kind = inner.kind if inner.kind is LoopKind.VECTORIZED and is_independent(outer) else LoopKind.SERIAL
    return For(
        var, total.expr, body, kind, ZERO, {k: v for k, v in outer.annotations.items() if k in inner.annotations}
    )


def _only_in_indices(outer: For, inner: For) -> bool:
    values = [stmt.value for stmt in inner.body if isinstance(stmt, Store)]
    nodes = data_nodes(*values)
    operands = [arg for node in nodes if not isinstance(node, Load) for arg in node.args if arg.dtype.kind == "index"]
    scalar = all(node.dtype.lanes == 1 for node in nodes)
    return (
        scalar and len(values) == len(inner.body) and all(e.vars.isdisjoint((outer.var, inner.var)) for e in operands)
    )
