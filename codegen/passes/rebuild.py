"""Copies block-free code with values put in, and tidies it on the way: the edit that most passes are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tir.analysis.regions import Interval, span
from tir.analysis.strides import step
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import COMPARISONS, FALSE, ONE, TRUE, ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, at_least_zero, linear, simplify, slack, weighted_sum
from tir.ir.stmt import Allocate, Body, Check, For, If, Let, LoopKind, Stmt, Store
from tir.ir.visit import loaded_buffers, map_exprs, map_own_exprs, postorder, rewrite, stored_buffers

_RECURSION_DEPTH = 40
_MAX_INLINED_NODES = 500


class Rebuilder:
    """Replaces variables by `values`, and each key of `assumed` by its value, which is then rebuilt in turn.

    The copy binds fresh variables and buffers. Its indices are in normal form, it has no loop of one iteration,
    and a guard around a loop's whole body has become its bounds or moved outside it.
    """

    def __init__(self, values: Mapping[Var, Expr] | None = None, assumed: Mapping[Expr, Expr] | None = None) -> None:
        self._known: dict[Expr, Expr] = dict((values or {}).items())
        self._assumed = assumed or {}
        self._buffers: dict[Buffer, Buffer] = {}

    def bind(self, var: Var, value: Expr) -> None:
        """Before any use of `var` is rebuilt."""
        self._known[var] = value

    def expr(self, expr: Expr) -> Expr:
        known = self._known.get(expr)
        if known is not None:
            return known
        if expr.depth > _RECURSION_DEPTH:
            for node in postorder(*expr.args, enter=lambda e: e not in self._known):
                self._known[node] = self._node(node)
        result = self._known[expr] = self._node(expr)
        return result

    def _node(self, expr: Expr) -> Expr:
        if expr in self._assumed:
            return self.expr(self._assumed[expr])
        if isinstance(expr, Load):
            return Load(self._buffers.get(expr.buffer, expr.buffer), tuple(map(self.expr, expr.args)))
        if not isinstance(expr, Apply):
            return expr
        if expr.dtype is INDEX:
            form = linear(expr)
            if expr not in form.terms:
                if all(self.expr(atom) is atom for atom in form.terms):
                    return form.expr
                return weighted_sum([(linear(self.expr(atom)), c) for atom, c in form.terms.items()], form.const).expr
            return linear(build.with_args(expr, tuple(map(self.expr, expr.args)))).expr
        args = tuple(map(self.expr, expr.args))
        if expr.op is Op.AND and (TRUE in args or FALSE in args):
            return both(*args)
        result = build.with_args(expr, args)
        return decided(result) if expr.op in COMPARISONS else result

    def body(self, body: Body) -> Body:
        return joined([new for stmt in body for new in self.stmt(stmt)])

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Store):
            buffer = self._buffers.get(stmt.buffer, stmt.buffer)
            return (Store(buffer, tuple(map(self.expr, stmt.indices)), self.expr(stmt.value)),)
        if isinstance(stmt, For):
            return self.loop(stmt, self.expr(stmt.start), self.expr(stmt.extent))
        if isinstance(stmt, If):
            condition = self.expr(stmt.condition)
            if condition.dtype.lanes == 1:
                condition = build.all_of(test for part in build.conjuncts(condition) for test in by_atom(part))
            if isinstance(condition, Const):
                return self.body(stmt.body if condition.lo else stmt.orelse)
            return guarded(condition, self.body(stmt.body), self.body(stmt.orelse))
        if isinstance(stmt, Let):
            return self.let(stmt.var, self.expr(stmt.value))
        if isinstance(stmt, Allocate):
            return self.allocate(stmt.buffer)
        assert isinstance(stmt, Check)
        condition = self.expr(stmt.condition)
        return () if condition is TRUE else (Check(condition, stmt.message),)

    def allocate(self, old: Buffer, change: Callable[[Buffer], Buffer] = lambda buffer: buffer) -> Body:
        new = self._buffers[old] = change(replace(old, dims=tuple(map(self.expr, old.dims))))
        return (Allocate(new),)

    def let(self, var: Var, value: Expr) -> Body:
        """`value` is already rebuilt. Index arithmetic is put in place, where the analyses can see it."""
        exact = value.args[0] if build.is_op(value, Op.CAST) and value.dtype.is_integer else value
        is_small = value.nodes <= _MAX_INLINED_NODES  # A chain of lets that each use the last twice would double.
        if not value.has_load and (not value.args or (exact.dtype is INDEX and is_small)):
            self.bind(var, value)
            return ()
        self.bind(var, fresh := Var(var.name, value.dtype, value.lo, value.hi))
        return (Let(fresh, value),)

    def loop(self, loop: For, start: Expr, extent: Expr) -> Body:
        """`loop` over another range, which is already rebuilt."""
        if extent.hi <= 0:
            return ()
        if start.has_load or extent.has_load:  # The body may overwrite what its bounds were read from.
            names = [Var(f"{loop.var.name}_{part}") for part in ("start", "extent")]
            lets = [let for name, value in zip(names, (start, extent)) for let in self.let(name, value)]
            return (*lets, *self.loop(loop, *map(self.expr, names)))
        if extent.hi == 1:
            self.bind(loop.var, start)
            return guarded(at_least_zero(linear(extent) - 1), self.body(loop.body))
        self.bind(loop.var, var := counter(loop.var.name, start, extent))
        return tightened(For(var, extent, self.body(loop.body), loop.kind, start, loop.annotations))


def counter(name: str, start: Expr, extent: Expr) -> Var:
    last = min((linear(start) + linear(extent)).hi, start.hi + extent.hi) - 1
    return Var(name, INDEX, start.lo, max(last, start.lo))


def over(loop: For, start: Linear, extent: Linear, assumed: Mapping[Expr, Expr] | None = None) -> Body:
    """A copy of `loop` that runs over another range."""
    return Rebuilder(assumed=assumed).loop(loop, start.expr, extent.expr)


def relocated(stmt: Stmt, place: Callable[[Buffer, tuple[Expr, ...]], Load | None]) -> Stmt:
    """With each of its own accesses moved to the element that `place` gives, if it gives one."""

    def load(expr: Expr) -> Expr | None:
        return place(expr.buffer, expr.args) if isinstance(expr, Load) else None

    stmt = map_own_exprs(stmt, lambda expr: rewrite(expr, load, lambda e: e.has_load) if expr.has_load else expr)
    if isinstance(stmt, Store) and (at := place(stmt.buffer, stmt.indices)):
        return Store(at.buffer, at.indices, stmt.value)
    return stmt


def with_replaced(body: Body, old: Expr, new: Expr) -> Body:
    return map_exprs(body, lambda expr: rewrite(expr, lambda e: new if e is old else None, lambda e: e.has_load))


def decided(comparison: Expr) -> Expr:
    """In normal form, or a scalar constant if the ranges of its integer operands settle every lane."""
    if not isinstance(comparison, Apply) or comparison.op not in COMPARISONS:
        return comparison
    a, b = comparison.args
    if a.dtype is INDEX:
        form = slack(comparison)
        return simplify(comparison) if form is None else at_least_zero(form)
    if a.dtype.lanes > 1 and a.dtype.is_integer and comparison.op in (Op.LT, Op.LE):
        strict = comparison.op is Op.LT
        return TRUE if a.hi + strict <= b.lo else FALSE if a.lo + strict > b.hi else comparison
    return comparison


def by_atom(equality: Expr) -> list[Expr]:
    """`k0 * 16 + k1 == 0` as `k0 == 0` and `k1 == 0`."""
    if build.is_op(equality, Op.EQ) and equality.args[0].dtype is INDEX:
        form = linear(equality.args[0]) - linear(equality.args[1])
        if form.lo == 0:
            return [build.eq(atom, atom.lo if c > 0 else atom.hi) for atom, c in form.terms.items()]
    return [equality]


def both(a: Expr, b: Expr) -> Expr:
    """`a and b`, where a scalar constant may stand beside a vector."""
    if a is FALSE or b is TRUE:
        return a
    return b if a is TRUE or b is FALSE else build.binary(Op.AND, a, b)


def is_guard(stmt: Stmt) -> bool:
    """Is it an `if` on one scalar condition, with no `else`?"""
    return isinstance(stmt, If) and not stmt.orelse and stmt.condition.dtype.lanes == 1


def guarded(condition: Expr, body: Body, orelse: Body = ()) -> Body:
    if isinstance(condition, Const):
        return body if condition.lo else orelse
    if not body:
        return guarded(build.negate(condition), orelse) if orelse else ()
    if not orelse and len(body) == 1 and isinstance(inner := body[0], If) and is_guard(inner):
        parts = dict.fromkeys(build.conjuncts(condition) + build.conjuncts(inner.condition))
        return (If(build.all_of(parts), inner.body),)
    return (If(condition, body, orelse),)


def _same_guard(a: If, b: If) -> bool:
    return a.condition is b.condition and is_guard(a) and is_guard(b) and not a.condition.has_load


def joined(statements: Iterable[Stmt]) -> Body:
    """With neighbours under the same guard put under one."""
    result: list[Stmt] = []
    for stmt in statements:
        last = result[-1] if result else None
        if isinstance(stmt, If) and isinstance(last, If) and _same_guard(stmt, last):
            result[-1] = If(stmt.condition, last.body + stmt.body)
        else:
            result.append(stmt)
    return tuple(result)


def at_least_zero_forms(condition: Expr) -> list[Linear]:
    """Forms that are all at least 0 exactly when `condition` holds; none if it is no comparison of indices."""
    if condition.has_load:
        return []
    if build.is_op(condition, Op.EQ) and condition.args[0].dtype is INDEX:
        difference = linear(condition.args[0]) - linear(condition.args[1])
        return [difference, -difference]
    return [] if (form := slack(condition)) is None else [form]


def narrowed(bounds: Interval, var: Var, forms: Iterable[Linear]) -> Interval:
    """The values of `var` within `bounds` at which each form, being affine in it, is at least 0."""
    for form in forms:
        c, rest = form.terms[var], form.partition((var,))[1]
        bounds = bounds.meet(Interval(-(rest // c), bounds.hi) if c > 0 else Interval(bounds.lo, rest // -c))
    return bounds


def tightened(loop: For) -> Body:
    """Moves a guard around the whole body out of the loop, or into its bounds."""
    if not loop.body:
        return ()
    guard = loop.body[0]
    if isinstance(guard, Check) and loop.var not in guard.condition.vars:
        if stored_buffers(loop).keys().isdisjoint(loaded_buffers(guard)):
            rest = tightened(replace(loop, body=loop.body[1:]))
            return guarded(at_least_zero(linear(loop.extent) - 1), (guard, *rest))
        return (loop,)
    *scratch, guard = loop.body
    if not isinstance(guard, If) or not is_guard(guard) or not all(isinstance(stmt, Allocate) for stmt in scratch):
        return (loop,)
    outside, inside, limits = [], [], []
    for part in build.conjuncts(guard.condition):
        forms = at_least_zero_forms(part)
        if loop.var not in part.vars and not part.has_load:
            outside.append(part)
        elif forms and step(forms[0], loop.var):
            limits += forms
        else:
            inside.append(part)
    if not outside and not limits:
        return (loop,)
    loop = replace(loop, body=(*scratch, *guarded(build.all_of(inside), guard.body)))
    result: Body = (loop,)
    if limits:
        bounds = narrowed(span(loop.start, loop.extent), loop.var, limits)
        if bounds.extent.terms and bounds.extent.hi > 1:
            result = (replace(loop, start=bounds.lo.expr, extent=_as_minimum(bounds.extent)),)
        else:
            result = over(loop, bounds.lo, bounds.extent)
    return guarded(build.all_of(outside), result)


def _as_minimum(extent: Linear) -> Expr:
    """`min(a, b) + 1` as `min(a + 1, b + 1)`, which shows the whole tile and the edge."""
    atom = (extent - extent.const).as_atom()
    if atom is None or not build.is_op(atom, Op.MIN):
        return extent.expr
    return linear(build.minimum(*[_as_minimum(linear(side) + extent.const) for side in atom.args])).expr


def strips(loop: For, width: int) -> tuple[For, Linear, Expr]:
    """An empty serial loop over strips of `loop`, with the first iteration and the length of each."""
    extent = linear(loop.extent)
    count = ((extent + (width - 1)) // width).expr
    strip = counter(f"{loop.var.name}_o", ZERO, count)
    offset = linear(strip) * width if count.hi > 1 else linear(ZERO)
    left = extent - offset
    length = Const(width) if extent % width == linear(ZERO) else linear(build.minimum(left.expr, width)).expr
    return For(strip, count, (), LoopKind.SERIAL, ZERO, loop.annotations), linear(loop.start) + offset, length


def strip_mined(loop: For, width: int) -> tuple[For, For]:
    """(outer, inner): a serial loop over strips, and `loop` within one, which starts at 0 and is the outer's body."""
    outer, first, length = strips(loop, width)
    var = counter(f"{loop.var.name}_i", ZERO, length)
    body = Rebuilder({loop.var: (first + linear(var)).expr}).body(loop.body)
    inner = For(var, length, body, loop.kind, ZERO, loop.annotations)
    return replace(outer, body=(inner,)), inner


def fused(outer: For, inner: For, kind: LoopKind) -> For:
    """One loop for two that are perfectly nested, where the inner one's extent is fixed and positive."""
    extent = linear(build.mul(outer.extent, inner.extent)).expr
    var = counter(f"{outer.var.name}_{inner.var.name}", ZERO, extent)
    high, low = build.floordiv(var, inner.extent), build.floormod(var, inner.extent)
    values = {loop.var: linear(build.add(loop.start, digit)).expr for loop, digit in ((outer, high), (inner, low))}
    return For(var, extent, Rebuilder(values).body(inner.body), kind)


def holding(loop: For, body: Body) -> Body:
    """`loop` around another body. One that runs once, and whose variable the body does not use, is left out."""
    return body if loop.extent is ONE else (replace(loop, body=body),)
