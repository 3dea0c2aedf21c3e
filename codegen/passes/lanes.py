"""Chooses the loops that get the vector lanes, and makes each of them innermost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from math import prod

from tir.codegen.c.layout import distance
from tir.codegen.passes.effort import by_effort, work
from tir.codegen.passes.nests import (
    accumulated,
    extra_moves,
    has_loop,
    has_masks,
    is_dot_product,
    is_independent,
    is_innermost,
    lanes_for,
    only_store,
    perfect_nest,
    place,
    places,
    stores,
    usual_extent,
    weight,
)
from tir.codegen.passes.partial_sums import has_partial_sums, share_partial_sums, with_partial_sums
from tir.codegen.passes.rebuild import Rebuilder, holding, relocated, strip_mined
from tir.codegen.passes.words import without_casts
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX, INT64
from tir.ir.expr import Buffer, Const, Expr, Load, Var
from tir.ir.index import constant
from tir.ir.stmt import Allocate, Body, Check, For, If, Let, LoopKind, Stmt, Store, cached_fact
from tir.ir.visit import (
    allocated_buffers,
    children,
    free_vars,
    map_bodies,
    own_exprs,
    stored_buffers,
    substitute_in,
    transform,
)

_VECTORS_IN_FLIGHT = 4  # Beside a reduction, whose updates would otherwise wait for each other.
_FEW_TERMS = 9  # The processor overlaps such short reductions by itself.
_LARGEST_SCRATCH = 1024  # Elements of a temporary of which each lane may get a copy.
_MARK_DISCOUNT = 0.25  # An unmarked loop takes the lanes from a marked one only if it is this much cheaper.


@dataclass(frozen=True)
class _Choice:
    body: Body
    cost: float  # Instructions run.
    settled: bool  # Then no enclosing loop could do much better with the lanes.
    marked: bool = False
    reduction: tuple[For, ...] = ()  # The loops that share partial sums, if those are the whole choice,
    joins: int = 0  # and the part of the cost that goes on joining them.


@by_effort
def choose_vector_loops(body: Body, target: Target, small: bool) -> Body:
    """Afterwards the loops marked vectorized are innermost, and hold only stores, lets and branches."""
    return _best(body, target, small).body


def _best(body: Body, target: Target, small: bool) -> _Choice:
    choices = [_best_for(stmt, target, small) for stmt in body]
    if len(body) == 1 and isinstance(body[0], For):
        return choices[0]
    nests = [choice for stmt, choice in zip(body, choices) if has_loop(stmt)]
    settled = bool(nests) and max(nests, key=lambda choice: choice.cost).settled
    new = tuple(stmt for choice in choices for stmt in choice.body)
    return _Choice(new, sum(choice.cost for choice in choices), settled, any(choice.marked for choice in nests))


def _best_for(stmt: Stmt, target: Target, small: bool) -> _Choice:
    if isinstance(stmt, For):
        return _best_for_loop(stmt, target, small)
    if not isinstance(stmt, If) or not has_loop(stmt):
        return _Choice((stmt,), weight(stmt), False)
    then, orelse = _best(stmt.body, target, small), _best(stmt.orelse, target, small)
    return replace(then, body=(If(stmt.condition, then.body, orelse.body),), cost=then.cost + orelse.cost)


def _best_for_loop(loop: For, target: Target, small: bool) -> _Choice:
    inner, extent = _best(loop.body, target, small), usual_extent(loop)
    marked = loop.kind is LoopKind.VECTORIZED
    plain = replace(loop, kind=LoopKind.SERIAL) if marked else loop
    fallback = replace(inner, body=(map_bodies(plain, lambda _: inner.body),), cost=inner.cost * extent, reduction=())
    if inner.reduction and share_partial_sums(nest := (loop, *inner.reduction)):
        sums = with_partial_sums(nest, lanes_for(loop, target), has_masks(loop, target))
        return replace(inner, body=sums, cost=(inner.cost - inner.joins) * extent + inner.joins, reduction=nest)
    reduces = bool(accumulated(loop)) and not marked
    tile = prod(map(usual_extent, perfect_nest(loop)[1:]))
    has_tile = reduces and not small and not inner.marked and 1 < tile < target.registers
    if (
        (inner.settled and (inner.marked or not marked) and not has_tile)
        or not _has_vector_form(loop)
        or _is_lookup(loop)
    ):
        return fallback
    lanes = lanes_for(loop, target)
    used = min(lanes, extent)
    vectors = -(-extent // lanes)
    cost = sum(_vector_cost(stmt, loop.var, used) for stmt in loop.body) * vectors
    settled = used * 2 >= lanes and cost * used <= 2 * extent * sum(map(work, loop.body))
    if small and not marked and (cost * 2 > fallback.cost or (extent < lanes and allocated_buffers(loop))):
        return fallback
    if reduces:
        cost += (joins := 4 * lanes.bit_length() * tile)
        if cost < fallback.cost and (tile == 1 or has_tile) and extent * 2 >= lanes and has_partial_sums(loop):
            sums = with_partial_sums([loop], lanes, has_masks(loop, target))
            return _Choice(sums, cost, settled and extent >= 4 * lanes, reduction=(loop,), joins=joins)
        return fallback
    if marked:
        cost *= _MARK_DISCOUNT
    elif not is_innermost(loop):
        cost *= 1.25
    if (cost < fallback.cost or (marked and is_innermost(loop))) and _can_sink(loop, loop.var) and is_independent(loop):
        new = _vector_nest(loop, lanes)
        return fallback if new is None else _Choice(new, cost, settled or (marked and used * 2 >= lanes), marked)
    return fallback


def _is_lookup(loop: For) -> bool:
    """Does it only copy from a table? Moving lanes in and out of vectors then takes longer than plain loads do."""
    if not (store := only_store(loop)) or not isinstance(table := without_casts(store.value), Load):
        return False
    return any(isinstance(at := without_casts(index), Load) and loop.var in at.vars for index in table.indices)


@cached_fact
def _has_vector_form(stmt: Stmt) -> bool:
    if isinstance(stmt, Allocate):
        size = 1
        for dim in stmt.buffer.dims:
            size *= dim.hi if isinstance(dim, Const) else _LARGEST_SCRATCH + 1
        return size <= _LARGEST_SCRATCH and stmt.buffer.scope != "register"
    if isinstance(stmt, Check) or any(expr.dtype.lanes > 1 for expr in own_exprs(stmt)):
        return False
    if any(load.dtype.lanes > 1 for load in places(stmt)) if isinstance(stmt, Store | Let) else False:
        return False
    return all(map(_has_vector_form, children(stmt)))


def _vector_cost(stmt: Stmt, var: Var, lanes: int) -> float:
    if has_loop(stmt):
        inner = sum(_vector_cost(child, var, lanes) for child in children(stmt))
        return inner * usual_extent(stmt) if isinstance(stmt, For) else inner
    written = list(map(place, stores(stmt)))

    def price(at: Load) -> int:
        """A gather of what was just scattered waits for every store."""
        return 2 if at in written else 4 if at.buffer in stored_buffers(stmt) else 1

    moved = [
        at for at in places(stmt) if not is_dot_product(stmt) or distance(at, var) != constant(4 // at.dtype.bytes)
    ]
    return weight(stmt) + sum(extra_moves(at, var, lanes) * price(at) for at in moved)


def _can_sink(stmt: Stmt, var: Var) -> bool:
    """Do all lanes agree on the control flow around the loops inside?"""
    named = {child.var for child in children(stmt) if isinstance(child, Let)}
    for child in filter(has_loop, children(stmt)):
        if any(var in expr.vars or expr.has_load for expr in own_exprs(child)) or not _can_sink(child, var):
            return False
        if isinstance(child, For) and child.kind is LoopKind.PARALLEL or named and _in_control(child, named):
            return False
    return True


def _in_control(stmt: Stmt, names: set[Var]) -> bool:
    if not has_loop(stmt):
        return False
    return any(not names.isdisjoint(e.vars) for e in own_exprs(stmt)) or any(
        _in_control(c, names) for c in children(stmt)
    )


def _vector_nest(loop: For, lanes: int) -> Body | None:
    vector = replace(loop, kind=LoopKind.VECTORIZED, annotations={})
    if is_innermost(loop) and not allocated_buffers(loop) and loop.kind is not LoopKind.PARALLEL:
        return (vector,)
    reduces = prod(usual_extent(inner) for inner in _loops_in(loop.body) if accumulated(inner)) > _FEW_TERMS
    several = (reduces and weight(loop) < 64) or (loop.kind is LoopKind.PARALLEL and is_innermost(loop))
    outer, inner = strip_mined(vector, lanes * (_VECTORS_IN_FLIGHT if several else 1))
    if not _can_sink(inner, inner.var):  # The copy is tidied, which can move a guard outwards.
        return None
    if loop.kind is LoopKind.PARALLEL:
        outer = replace(outer, kind=LoopKind.PARALLEL)
    return holding(outer, _sunk(inner, _with_own_copies(inner)))


def _loops_in(body: Body) -> list[For]:
    return [loop for s in body for loop in ([s] if isinstance(s, For) else []) + _loops_in(children(s))]


def _with_own_copies(loop: For) -> Body:
    """The body, with each temporary given one more dimension, for the lanes, and allocated at the front."""
    body = _lets_as_buffers(loop.body)
    temporaries = [buffer for stmt in body for buffer in allocated_buffers(stmt)]
    wider = {old: replace(old, dims=(*old.dims, Const(loop.extent.hi)), alignments=()) for old in temporaries}

    def own_lane(buffer: Buffer, indices: tuple[Expr, ...]) -> Load | None:
        return Load(wider[buffer], (*indices, loop.var)) if buffer in wider else None

    body = transform(body, lambda stmt: () if isinstance(stmt, Allocate) else relocated(stmt, own_lane))
    return (*map(Allocate, wider.values()), *body)


def _lets_as_buffers(body: Body) -> Body:
    """A value that must last across an inner loop is kept in a temporary."""
    if not any(map(has_loop, body)):
        return body
    for number, stmt in enumerate(body):
        if isinstance(stmt, Let) and any(stmt.var in free_vars(later) for later in body[number + 1 :]):
            buffer, value = _cell(stmt)
            rest = substitute_in(body[number + 1 :], {stmt.var: value})
            stored = Store(buffer, (), build.cast(buffer.dtype, stmt.value))
            return _lets_as_buffers((*body[:number], Allocate(buffer), stored, *rest))
    return tuple(map_bodies(stmt, _lets_as_buffers) for stmt in body)


def _cell(let: Let) -> tuple[Buffer, Expr]:
    buffer = Buffer(let.var.name, (), INT64 if let.var.dtype is INDEX else let.var.dtype)
    return buffer, build.cast(let.var.dtype, Load(buffer, ()))


def _sunk(loop: For, body: Body) -> Body:
    """`body` with a copy of `loop` around each run of statements that has no loop."""
    result: list[Stmt] = []
    for outside, run in groupby(body, key=lambda stmt: has_loop(stmt) or isinstance(stmt, Allocate)):
        if outside:
            result += [map_bodies(_serial(stmt), lambda inner: _sunk(loop, inner)) for stmt in run]
        else:
            result += Rebuilder().stmt(replace(loop, body=tuple(run)))
    return tuple(result)


def _serial(stmt: Stmt) -> Stmt:
    return replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED else stmt
