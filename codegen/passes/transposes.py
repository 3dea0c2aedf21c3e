"""Where lanes run down the columns of a buffer, loads a square of it by rows, and transposes that with shuffles."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.c.layout import distance
from tir.codegen.passes.effort import by_effort
from tir.codegen.passes.nests import (
    MASKED,
    accumulated,
    each_loop,
    has_masks,
    is_independent,
    is_lazy,
    lanes_for,
    nested,
    perfect_nest,
    places,
    usual_extent,
    weight,
)
from tir.codegen.passes.rebuild import Rebuilder, counter, fused, strips, with_replaced
from tir.codegen.passes.shuffles import transpose
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import ONE, ZERO, Buffer, Const, Expr, Load, Var
from tir.ir.index import Linear, constant, linear
from tir.ir.stmt import Allocate, Body, For, Let, LoopKind, Stmt, Store
from tir.ir.visit import free_vars, loads_in, own_exprs, postorder, stored_buffers

_SMALLEST_SQUARE, _LARGEST_SQUARE = 4, 16
_LONGEST_SHUFFLED_STRIDE = 4
_MOST_SQUARES = 3
_HEAVIEST_UNROLLED = 16


@by_effort
def tile_transposes(body: Body, target: Target, small: bool) -> Body:
    return each_loop(body, lambda loop: _in_squares(perfect_nest(loop), target, small))


def _in_squares(nest: list[For], target: Target, small: bool) -> Body | None:
    """The first of `nest`, with those that continue it in memory, runs along the rows that the last cuts across."""
    if len(nest) < 2 or nest[-1].kind is not LoopKind.VECTORIZED or not _gathers(nest[-1]):
        return None
    bounds = [bound for loop in nest for bound in own_exprs(loop)]
    if any(bound.has_load or not bound.vars.isdisjoint(loop.var for loop in nest) for bound in bounds):
        return None
    if any(loop.kind is LoopKind.PARALLEL for loop in nest[1:]) or not _may_tile(nest):
        return None
    lanes = min(lanes_for(nest[-1], target), _LARGEST_SQUARE)
    along, *middle = nest if small else perfect_nest(_with_runs_fused(nest, lanes))
    if not middle or not (values := [v for v in _gathers(middle[-1]) if _runs_along(v, along.var)][:_MOST_SQUARES]):
        return None
    across = middle.pop()
    tall = usual_extent(along) if has_masks(across, target) else usual_extent(along) // 2 + 1
    side = min(lanes, 1 << (min(tall, usual_extent(across)) - 1).bit_length())
    if side < (lanes if small else min(_SMALLEST_SQUARE, lanes)) or across.kind is not LoopKind.VECTORIZED:
        return None
    if along.kind is LoopKind.PARALLEL and usual_extent(along) < 4 * side * target.cores:
        return None
    (bands, top, height), (pieces, left, width) = strips(along, side), strips(across, side)
    row, lane = counter(along.var.name, ZERO, height), counter(across.var.name, ZERO, width)
    # A last square is moved back to be whole, or else repeats its last column.
    first = (
        top
        if along.extent.lo < side or linear(along.extent) % side == linear(ZERO)
        else _at_most(top, linear(along.end) - side)
    )
    body, before = across.body, list[Stmt]()
    for value in values:
        square = Buffer(f"{loads_in(value)[0].buffer.name}_square", (Const(side), Const(side)), value.dtype)
        before += _filled(square, value, along, first, across, left)
        body = with_replaced(body, value, Load(square, ((top - first + linear(row)).expr, lane)))
    body = Rebuilder({along.var: (top + linear(row)).expr, across.var: (left + linear(lane)).expr}).body(body)
    rows = For(row, height, (For(lane, width, body, LoopKind.VECTORIZED),))
    if weight(across) <= _HEAVIEST_UNROLLED:  # Then the square stays in registers.
        rows = replace(rows, kind=LoopKind.UNROLLED)
    kind = LoopKind.PARALLEL if along.kind is LoopKind.PARALLEL else LoopKind.SERIAL
    return Rebuilder().body(nested([replace(bands, kind=kind), *middle, pieces], (*before, rows)))


def _may_tile(nest: list[For]) -> bool:
    """The first loop is independent, or else takes the terms of reductions that the others keep apart."""
    totals = accumulated(nest[0])
    if not totals:
        return is_independent(nest[0])
    own = [at.buffer for at in places(nest[0]) if at.buffer in stored_buffers(nest[0])]
    known = free_vars(nest[0]).union(loop.var for loop in nest)
    fixed = all(at.vars <= known for at in places(nest[0]) if at.buffer in totals)
    return fixed and sorted(map(id, own)) == sorted(map(id, totals)) and all(map(is_independent, nest[1:]))


def _at_most(a: Linear, b: Linear) -> Linear:
    return linear(build.minimum(a.expr, b.expr))


def _gathers(loop: For) -> list[Expr]:
    """The loads, with any padding around them, that each lane is sure to make from a row of its own."""
    if not all(isinstance(stmt, Store | Let) for stmt in loop.body):
        return []

    def is_gather(load: Load) -> bool:
        if load.buffer in stored_buffers(loop) or load.dtype.kind == "bool" or any(i.has_load for i in load.indices):
            return False
        apart = distance(load, loop.var)
        return apart is not None and (bool(apart.terms) or abs(apart.const) > _LONGEST_SHUFFLED_STRIDE)

    roots, known = [expr for stmt in loop.body for expr in own_exprs(stmt)], free_vars(loop) | {loop.var}
    nodes = postorder(*roots, enter=lambda e: e.has_load, operands=lambda e: () if is_lazy(e) else e.args)
    values = [e for e in nodes if (isinstance(e, Load) or is_lazy(e)) and e.vars <= known and e.dtype.lanes == 1]
    return [
        value for value in values if value.dtype.kind not in ("bool", "index") and all(map(is_gather, loads_in(value)))
    ]


def _runs_along(value: Expr, var: Var) -> bool:
    return all(distance(load, var) == linear(ONE) for load in loads_in(value))


def _with_runs_fused(nest: list[For], lanes: int) -> For:
    """Makes one loop of two where that fills more squares, and every access still moves evenly."""
    inner = nest[-1]
    for outer in reversed(nest[:-1]):
        loop = replace(outer, body=(inner,))
        is_across = inner.kind is LoopKind.VECTORIZED
        if inner.length and inner.length % lanes and outer.kind is not LoopKind.PARALLEL and is_independent(outer):
            whole = fused(outer=loop, inner=inner, kind=inner.kind if is_across else LoopKind.SERIAL)
            is_even = all(distance(at, whole.var) is not None for at in places(whole))
            is_plain = not any(is_lazy(value) for value in _gathers(nest[-1]))
            loop = whole if is_even and is_plain and is_independent(inner) else loop
        inner = loop
    return inner


def _filled(square: Buffer, value: Expr, along: For, top: Linear, across: For, left: Linear) -> list[Stmt]:
    """Sets `square[r, c]` to the value at `top + r` and `left + c`, or at the last iteration if that is sooner."""
    side, name = square.dims[0].lo, square.name.removesuffix("_square")
    rows, lanes = replace(square, name=f"{name}_rows"), build.ramp(ZERO, ONE, side)
    result: list[Stmt] = [Allocate(rows), Allocate(square)]
    count = constant(side) if along.extent.lo >= side else _at_most(linear(along.end) - top, constant(side))
    down, is_ragged = counter("down", ZERO, count.expr), linear(across.extent) % side != linear(ZERO)
    for n in range(side):
        column = _at_most(left + n, linear(across.end) - 1) if n and is_ragged else left + n
        element = Rebuilder({along.var: (top + linear(down)).expr, across.var: column.expr}).expr(value)
        row = For(down, count.expr, (Store(rows, (Const(n), down), element),), LoopKind.VECTORIZED)
        if count.lo < side:
            result.append(Store(rows, (Const(n), lanes), build.const(0, value.dtype.with_lanes(side))))
            row = replace(row, annotations={MASKED: side})
        result += Rebuilder().stmt(row)
    columns = transpose([Load(rows, (Const(n), lanes)) for n in range(side)], result)
    return result + [Store(square, (Const(n), lanes), column) for n, column in enumerate(columns[: along.extent.hi])]
