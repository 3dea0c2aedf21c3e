"""Fuses a short innermost loop with those around it where memory runs on across them, so that vectors are full."""

from __future__ import annotations

from tir.analysis.strides import stride
from tir.codegen.passes.nests import (
    data_nodes,
    full_extent,
    has_loop,
    is_extreme,
    is_independent,
    is_innermost,
    lanes_for,
    on_loops,
    perfect_nest,
    places,
)
from tir.codegen.passes.rebuild import Rebuilder, counter, fused
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import ZERO, Const, Load, Op
from tir.ir.index import constant, linear
from tir.ir.stmt import Body, For, LoopKind, Stmt, Store
from tir.ir.visit import free_vars, map_bodies, own_exprs, postorder, walk

_FEW_VECTORS = 4


@on_loops
def coalesce_loops(body: Body, target: Target) -> Body:
    return tuple(_coalesced(stmt, target) for stmt in body)


def _coalesced(stmt: Stmt, target: Target) -> Stmt:
    if not has_loop(stmt):
        return stmt
    stmt = map_bodies(stmt, lambda body: tuple(_coalesced(inner, target) for inner in body))
    if not isinstance(stmt, For) or len(nest := perfect_nest(stmt)) != 2 or not is_innermost(inner := nest[1]):
        return stmt
    if rejoined := _rejoined(stmt, inner):
        return rejoined
    lanes = lanes_for(inner, target)
    if not inner.length or inner.length % lanes == 0 or inner.length >= _FEW_VECTORS * lanes:
        return stmt
    if stmt.var in inner.start.vars or not _only_in_indices(stmt, inner):
        return stmt
    whole = fused(stmt, inner, LoopKind.PARALLEL if stmt.kind is LoopKind.PARALLEL else LoopKind.VECTORIZED)
    moving = [at for at in places(whole) if whole.var in at.vars]
    if any(stride(at.buffer, list(map(linear, at.indices)), whole.var) != constant(1) for at in moving):
        return stmt
    dense = not any(at.buffer.alignments for at in moving)
    return whole if dense and is_independent(inner) and is_independent(stmt) else stmt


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
