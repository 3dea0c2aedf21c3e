"""Splits fused loops back into nests, so that inner loops have no `//` or `%`."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.nests import (
    accumulated,
    each_loop,
    is_independent,
    is_innermost,
    lanes_for,
    loads,
    on_loops,
    stores,
)
from tir.codegen.passes.rebuild import Rebuilder, counter
from tir.codegen.passes.shuffles import MOST_INTERLEAVED
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import TRUE, ZERO, Apply, Const, Expr, Op, Var
from tir.ir.index import Linear, exact_quotient, linear, product
from tir.ir.stmt import Body, For, If, LoopKind, Stmt, cached_fact
from tir.ir.visit import children, free_vars, own_exprs, postorder

_TASKS_PER_CORE = 32  # With so many, an uneven share no longer matters.
_LONGEST_NAME = 20


@on_loops
def unfuse_loops(body: Body, target: Target) -> Body:
    def unfused(loop: For) -> Body | None:
        if not _divisions(loop):
            return (loop,)
        new = _merged(loop) or _split(loop, target)
        return each_loop(new, unfused) if new else None

    return each_loop(body, unfused)


def _divisions_in(*roots: Expr) -> list[Apply]:
    nodes = [e for e in postorder(*roots, enter=lambda e: e.vars) if isinstance(e, Apply) and e.dtype is INDEX]
    return [e for e in nodes if e.op in (Op.FLOORDIV, Op.FLOORMOD) and e.args[1].lo > 0]


@cached_fact
def _divisions(stmt: Stmt) -> list[Apply]:
    inner = [division for child in children(stmt) for division in _divisions(child)]
    return list(dict.fromkeys(_divisions_in(*own_exprs(stmt)) + inner))


def _merged(outer: For) -> Body:
    """Undoes a split that cut across the digits of a fused loop, as in `(i * 64 + j) % 100`."""
    inner = outer.body[0]
    if len(outer.body) > 1 or not isinstance(inner, For) or outer.start is not ZERO or inner.start is not ZERO:
        return ()
    bases = [linear(d.args[0]).terms for d in _divisions(inner)]
    width = next((terms[outer.var] for terms in bases if terms.get(inner.var) == 1 and outer.var in terms), 0)
    if width < inner.extent.hi or (outer.kind is LoopKind.PARALLEL and not is_independent(inner)):
        return ()
    extent = (linear(outer.extent) * width).expr
    var = counter(outer.var.name, ZERO, extent)
    within: Expr = TRUE
    if inner.extent is not Const(width):
        sides = inner.extent.args if build.is_op(inner.extent, Op.MIN) else (inner.extent,)
        within = build.all_of(build.lt(inner.var, side) for side in sides)
    values = {outer.var: build.floordiv(var, width), inner.var: build.floormod(var, width)}
    body = Rebuilder({old: linear(new).expr for old, new in values.items()}).stmt(If(within, inner.body))
    kind = outer.kind if outer.kind is LoopKind.PARALLEL else LoopKind.SERIAL
    shared = {key: value for key, value in outer.annotations.items() if key in inner.annotations}
    merged = For(var, extent, body, kind, ZERO, shared)
    if any(d.args == (var, Const(width)) for d in _divisions(merged)):
        return ()
    return Rebuilder().stmt(merged)


def _split(loop: For, target: Target) -> Body:
    """Takes the lowest digit of the loop's variable out into an inner loop."""
    var = loop.var
    divisions = [d for d in _divisions(loop) if d.args[0] is var and d.args[1].vars <= free_vars(loop)]
    if loop.start is not ZERO or not divisions:
        return ()
    if not accumulated(loop):
        # A load such as `A[x // 2]` is better served by a shuffle than by a loop of two iterations.
        stored = _divisions_in(*[index for store in stores(loop) for index in store.indices])
        if is_innermost(loop):  # No shuffle serves lanes that take turns among rows.
            rows = _divisions_in(*[index for load in loads(loop) for index in load.indices[:-1]])
            stored += [d for d in rows if d.op is Op.FLOORMOD and d.args[1].hi <= MOST_INTERLEAVED]
        wide = lanes_for(loop, target) if is_innermost(loop) else 2
        divisions = [d for d in divisions if d in stored or d.args[1].hi >= wide]
        # An index that is only taken modulo something is that of a folded buffer.
        if not any(d.op is Op.FLOORDIV for d in divisions) and not is_innermost(loop):
            return ()
    if not divisions:
        return ()
    radix = min((d.args[1] for d in divisions), key=lambda divisor: (divisor.hi, divisor.nodes))
    extent, size = linear(loop.extent), linear(radix)
    exact = exact_quotient(extent, size)
    count = exact or linear(build.ceildiv(loop.extent, radix))
    if loop.kind is LoopKind.PARALLEL and not _worth_splitting(loop, count, target):
        return ()
    name = var.name if len(var.name) <= _LONGEST_NAME else "fused"
    high, low = counter(name, ZERO, count.expr), counter(name, ZERO, radix)
    value = (product(linear(high), size) + linear(low)).expr
    assumed = {d: _digit(d, high, low, size) for d in _divisions(loop) if d.args[0] is var and size.terms}
    known: dict[Expr, Expr] = {d: digit for d, digit in assumed.items() if digit is not None}
    body = Rebuilder({var: value}, known).stmt(If(TRUE if exact else build.lt(var, loop.extent), loop.body))
    inner_kind = LoopKind.SERIAL if loop.kind is LoopKind.PARALLEL else loop.kind
    outer_kind = LoopKind.SERIAL if loop.kind is LoopKind.VECTORIZED else loop.kind
    inner = replace(loop, var=low, extent=radix, body=body, kind=inner_kind)
    return Rebuilder().stmt(replace(loop, var=high, extent=count.expr, body=(inner,), kind=outer_kind))


def _digit(division: Apply, high: Var, low: Var, size: Linear) -> Expr | None:
    """A division of `high * size + low` by a multiple of the symbolic `size`, which the normal form cannot see into."""
    factor = exact_quotient(linear(division.args[1]), size)
    if factor is None:
        return None
    if division.op is Op.FLOORDIV:
        return build.floordiv(high, factor.expr)
    return build.add(build.mul(build.floormod(high, factor.expr), size.expr), low)


def _worth_splitting(loop: For, tasks: Linear, target: Target) -> bool:
    """Does a parallel loop keep enough tasks without its lowest digit, or is that digit needed for the lanes?"""
    if tasks.lo >= _TASKS_PER_CORE * target.cores:
        return True
    outside = free_vars(loop) | {loop.var}
    last = [store.indices[-1] for store in stores(loop) if store.indices]
    return any(loop.var in index.vars and index.vars <= outside for index in last) and tasks.hi >= target.cores
