"""Takes two terms at a time of a sum of products of narrow integers, which x86 does in one instruction."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import has_loop, is_innermost, place, usual_extent
from tir.codegen.passes.rebuild import Rebuilder, counter, over
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INT32, dtype_of
from tir.ir.expr import ZERO, Const, Expr, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import Body, For, Let, LoopKind, Stmt, Store
from tir.ir.visit import loads_in, map_bodies, stored_buffers, substitute

_HALF = dtype_of("int16")
_LEAST_TERMS = 4


@unless_small
def pair_products(body: Body, target: Target) -> Body:
    return _paired(body) if target.is_x86 else body


def _paired(body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and is_innermost(stmt):
            result += _in_pairs(stmt)
        else:
            result.append(map_bodies(stmt, _paired) if has_loop(stmt) else stmt)
    return tuple(result)


def _updates(loop: For) -> list[tuple[Store, Expr]]:
    """Each store with the product that it adds, in which the lets are put back. Empty if the loop does more."""
    named: dict[Var, Expr] = {}
    updates = []
    for stmt in loop.body:
        if isinstance(stmt, Let):
            named[stmt.var] = substitute(stmt.value, named)
            continue
        if not isinstance(stmt, Store) or stmt.buffer.scope != "register" or stmt.buffer.dtype is not INT32:
            return []
        if stmt.value.dtype.lanes < 4 or not build.is_op(stmt.value, Op.ADD) or stmt.value.args[0] is not place(stmt):
            return []
        term = substitute(stmt.value.args[1], named)
        if not build.is_op(term, Op.MUL) or not all(_HALF.lo <= arg.lo and arg.hi <= _HALF.hi for arg in term.args):
            return []
        if term.nodes > 200 or place(stmt).vars or any(at.buffer in stored_buffers(loop) for at in loads_in(term)):
            return []
        updates.append((stmt, term))
    return updates


def _in_pairs(loop: For) -> Body:
    updates = _updates(loop) if loop.kind is LoopKind.SERIAL and usual_extent(loop) >= _LEAST_TERMS else []
    factors = dict.fromkeys(factor for _, term in updates for factor in term.args)
    if not updates or len(updates) < len(factors):  # Joining a factor takes as long as it saves in one product.
        return (loop,)
    extent = linear(build.maximum(loop.extent, 0))
    pair = counter(loop.var.name, ZERO, (extent // 2).expr)
    even, odd = (Rebuilder({loop.var: (linear(loop.start) + linear(pair) * 2 + n).expr}) for n in (0, 1))
    names: dict[Expr, Var] = {}
    body: list[Stmt] = []
    for store, term in updates:
        for factor in term.args:
            if factor not in names:
                names[factor] = Var("pair", factor.dtype)
                body.append(Let(names[factor], _joined(even.expr(factor), odd.expr(factor))))
        products = sum_of_halves(*[names[factor] for factor in term.args])
        body.append(replace(store, value=build.binary(Op.ADD, place(store), products)))
    pairs = For(pair, (extent // 2).expr, tuple(body))
    return (pairs, *over(loop, linear(loop.start) + extent // 2 * 2, extent % 2))


def _joined(low: Expr, high: Expr) -> Expr:
    if build.is_op(low, Op.BROADCAST) and build.is_op(high, Op.BROADCAST):
        return build.broadcast(_joined(low.args[0], high.args[0]), low.dtype.lanes)
    low = low if low.lo >= 0 else build.binary(Op.BIT_AND, low, Const(0xFFFF, INT32))
    return build.binary(Op.BIT_OR, low, _shifted(Op.SHL, high))


def _shifted(op: Op, value: Expr) -> Expr:
    return build.binary(op, value, Const(16, INT32))


def sum_of_halves(a: Expr, b: Expr) -> Expr:
    """The product of the low halves of each lane, plus that of the high halves."""
    low = build.binary(Op.MUL, *[_shifted(Op.SHR, _shifted(Op.SHL, pair)) for pair in (a, b)])
    return build.binary(Op.ADD, low, build.binary(Op.MUL, _shifted(Op.SHR, a), _shifted(Op.SHR, b)))


def as_sum_of_halves(expr: Expr) -> tuple[Expr, Expr] | None:
    """The operands from which `sum_of_halves` makes `expr`, if it does."""
    if expr.dtype.scalar is not INT32 or not build.is_op(expr, Op.ADD) or not build.is_op(expr.args[1], Op.MUL):
        return None
    if not all(build.is_op(half, Op.SHR) for half in expr.args[1].args):
        return None
    a, b = (half.args[0] for half in expr.args[1].args)
    return (a, b) if sum_of_halves(a, b) is expr else None
