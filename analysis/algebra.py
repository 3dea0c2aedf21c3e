"""The Algebra question: may the terms of a reduction be regrouped, and may they be reordered?"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tir.analysis.answers import PROVED, Answer, Unknown
from tir.analysis.inverse import determined
from tir.analysis.values import always_equal
from tir.ir import build
from tir.ir.dtype import DType
from tir.ir.expr import Apply, Const, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import AxisKind, Block, Body, If, Let, Store, cached_fact
from tir.ir.visit import loads_in, postorder, rewrite, substitute

_MONOIDS = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR})
_MAX_TUPLE = 4


@dataclass(frozen=True, slots=True)
class Reduction:
    """A block's body as `targets = update(accumulators, operands)`, where `operands` stand for `terms`."""

    targets: tuple[Load, ...]  # The elements accumulated into, in the order stored.
    accumulators: tuple[Var, ...]
    operands: tuple[Var, ...]
    terms: tuple[Expr, ...]  # What one iteration contributes; none depends on a target.
    update: tuple[Expr, ...]

    @property
    def operator(self) -> Op | None:
        """The associative and commutative operator, if the update is simply `accumulator op term`."""
        update = self.update[0]
        plain = len(self.update) == len(self.operands) == 1 and isinstance(update, Apply) and update.op in _MONOIDS
        return update.op if plain and isinstance(update, Apply) and set(update.args) == update.vars else None

    def apply(self, accumulators: Sequence[Expr], terms: Sequence[Expr]) -> tuple[Expr, ...]:
        values = dict(zip(self.accumulators + self.operands, [*accumulators, *terms], strict=True))
        return tuple(substitute(value, values) for value in self.update)


def stored_values(body: Body) -> dict[Load, Expr] | None:
    """What straight-line code leaves in each element that it stores, in terms of the memory before it.

    None if it has loops or blocks, or uses a buffer that it stores at two different places.
    """
    stored: dict[Load, Expr] = {}
    if not _run(body, {}, stored):
        return None
    places = {target.buffer: target for target in stored}
    loads = loads_in(*stored.values(), *stored)
    return stored if all(places.get(load.buffer, load) is load for load in loads) else None


def _run(body: Body, lets: dict[Var, Expr], stored: dict[Load, Expr]) -> bool:
    def now(expr: Expr) -> Expr:
        if stored:
            expr = rewrite(expr, lambda e: stored.get(e) if isinstance(e, Load) else None, lambda e: e.has_load)
        return substitute(expr, lets)

    for stmt in body:
        if isinstance(stmt, Let) and not any(stmt.var in e.vars for e in stored):
            lets[stmt.var] = now(stmt.value)
        elif isinstance(stmt, Store) and not any(var in lets for index in stmt.indices for var in index.vars):
            stored[Load(stmt.buffer, stmt.indices)] = now(stmt.value)
        elif isinstance(stmt, If):
            condition, then, orelse = now(stmt.condition), dict(stored), dict(stored)
            if not (_run(stmt.body, lets, then) and _run(stmt.orelse, lets, orelse)):
                return False
            for target in then | orelse:
                sides = then.get(target, target), orelse.get(target, target)
                stored[target] = sides[0] if sides[0] is sides[1] else build.select(condition, *sides, Op.IF_THEN_ELSE)
        else:
            return False
    return True


@cached_fact
def reduction_of(block: Block) -> Reduction | None:
    """None unless each spatial point of the block accumulates into elements of its own, along the reduce axes."""
    stored = stored_values(block.body)
    spatial = [axis.var for axis in block.axes if axis.kind is not AxisKind.REDUCE]
    reduce = {axis.var for axis in block.axes_of(AxisKind.REDUCE) if axis.var.lo != axis.var.hi}
    if not stored or not block.axes_of(AxisKind.REDUCE):
        return None
    for target in stored:
        if not reduce.isdisjoint(target.vars) or any(index.has_load for index in target.indices):
            return None
        if len(determined([linear(index) for index in target.indices], spatial)) < len(spatial):
            return None
    accumulators = {target: Var(target.buffer.name, target.dtype) for target in stored}
    update = [
        rewrite(value, lambda e: accumulators.get(e) if isinstance(e, Load) else None) for value in stored.values()
    ]
    names = tuple(accumulators.values())
    if len(update) == 1 and (chain := _as_chain(update[0], names[0])):
        operand = Var("term", names[0].dtype)
        return Reduction(tuple(stored), names, (operand,), (chain[1],), (build.binary(chain[0], names[0], operand),))
    nodes = postorder(*update, enter=lambda e: not e.vars.isdisjoint(names))
    outside = [e for e in (*[arg for node in nodes for arg in node.args], *update) if e.vars.isdisjoint(names)]
    terms = list(dict.fromkeys(term for term in outside if not isinstance(term, Const)))
    operands = {term: Var(f"term{n}", term.dtype) for n, term in enumerate(terms)}
    rebuilt: dict[Expr, Expr] = dict(operands.items())
    for node in nodes:
        rebuilt[node] = build.with_args(node, tuple(rebuilt.get(arg, arg) for arg in node.args))
    return Reduction(
        tuple(stored), names, tuple(operands.values()), tuple(terms), tuple(rebuilt.get(u, u) for u in update)
    )


def _as_chain(update: Expr, accumulator: Var) -> tuple[Op, Expr] | None:
    """(op, term), where the update only joins the accumulator to other values with one operator."""
    op, parts = None, []
    while isinstance(update, Apply) and len(update.args) == 2:
        inner, other = update.args if accumulator in update.args[0].vars else update.args[::-1]
        negated = update.op is Op.SUB and inner is update.args[0]
        joint = Op.ADD if negated else update.op
        if accumulator in other.vars or joint not in _MONOIDS or joint is not (op or joint):
            return None
        op, update = joint, inner
        parts.append(build.unary(Op.NEG, other) if negated else other)
    if update is not accumulator or op is None:
        return None
    term = parts.pop()
    while parts:
        term = build.binary(op, term, parts.pop())
    return op, term


def _like(variables: Sequence[Var], prefix: str) -> list[Var]:
    return [Var(prefix if len(variables) == 1 else f"{prefix}{n}", var.dtype) for n, var in enumerate(variables)]


@cached_fact
def updates_commute(block: Block) -> Answer:
    """Is the result the same in whatever order the terms are taken?"""
    reduction = reduction_of(block)
    if reduction is None:
        return Unknown(f"block {block.name} is not a plain reduction")
    if reduction.operator:
        return PROVED
    a, x, y = reduction.accumulators, _like(reduction.operands, "x"), _like(reduction.operands, "y")
    apply = reduction.apply
    return always_equal(apply(apply(a, x), y), apply(apply(a, y), x), "terms x and y may be taken in either order")


def regroupable(reduction: Reduction) -> Reduction | Answer:
    """The reduction with term k typed like accumulator k, so that `apply` also joins partial results.

    If its update is not proved associative, the reason.
    """
    if reduction.operator:
        return reduction
    answer: Answer = Unknown("its update does not join the accumulators with one term each")
    count = len(reduction.accumulators)
    for order in itertools.permutations(range(count)) if len(reduction.operands) == count <= _MAX_TUPLE else ():
        operands, terms = tuple(reduction.operands[k] for k in order), tuple(reduction.terms[k] for k in order)
        if any(a.dtype is not x.dtype for a, x in zip(reduction.accumulators, operands)):
            continue
        matched = Reduction(reduction.targets, reduction.accumulators, operands, terms, reduction.update)
        a, x, y, apply = matched.accumulators, _like(operands, "x"), _like(operands, "y"), matched.apply
        answer = always_equal(apply(apply(a, x), y), apply(a, apply(x, y)), "the update is associative")
        if answer is PROVED:
            return matched
    return answer


def identity(op: Op, dtype: DType) -> Expr:
    """The value that `Reduction.operator` ignores."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else (dtype.lo, dtype.hi)
    values = {Op.MUL: 1, Op.AND: 1, Op.BIT_AND: -1, Op.MIN: greatest, Op.MAX: least, Op.ADD: -0.0}
    return build.const(values.get(op, 0), dtype)


def may_restart_from(reduction: Reduction, start: Sequence[Expr]) -> Answer:
    """May each partial result of a regroupable reduction begin at `start`, as the whole does?"""
    first, x, apply = start[0], _like(reduction.operands, "x"), reduction.apply
    if op := reduction.operator:
        if op not in (Op.ADD, Op.MUL, Op.BIT_XOR) or (isinstance(first, Const) and first.value == int(op is Op.MUL)):
            return PROVED
        return Unknown("its init is not the identity of its update")
    once = apply(start, x)
    return always_equal([*apply(start, start), *apply(once, start)], [*start, *once], "the init may be counted twice")
