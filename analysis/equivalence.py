"""Proves that two programs leave the same values in their parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tir.analysis.algebra import identity, may_restart_from
from tir.analysis.answers import PROVED, Answer, Unknown
from tir.analysis.bounds import holds
from tir.analysis.dataflow import Dataflow, Fold, Version
from tir.analysis.regions import span
from tir.analysis.unrolled import same_when_unrolled
from tir.analysis.values import same_integers
from tir.analysis.verifier import verify_program
from tir.analysis.writers import OutOfReach
from tir.ir import build
from tir.ir.dtype import BOOL, INDEX
from tir.ir.expr import FALSE, ONE, TRUE, ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import Axis, Func, Scalar, Store, loop_var
from tir.ir.visit import stored_buffers, substitute

_MAX_COMPARISONS = 50_000
_MAX_DEPTH = 120
_MAX_PAIRINGS = 150
_COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.EQ, Op.NE, Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR})
_Given = tuple[Expr, ...]
_Point = dict[Var, Expr]


def equivalent(before: Func, after: Func) -> Answer:
    """Never a counterexample: finding one takes running them. Their parameters must have the same types."""
    names = dict(zip(after.buffers, before.buffers))
    variables: dict[Var, Expr] = dict(zip(after.sizes, before.sizes))
    for new, old in zip(after.params, before.params):
        if isinstance(new, Scalar) and isinstance(old, Scalar):
            variables[new.var] = old.var
    unsure = verify_program(after)
    if unsure.doubted or not all(_is_gather(node) for nodes in unsure.checked.values() for node in nodes):
        return Unknown("an access of the second may be out of bounds")
    try:
        if any(buffer not in func.root.allocs for func in (before, after) for buffer in verify_program(func).zeroed):
            raise OutOfReach("a temporary inside a loop may be read before it is written")
        flows = Dataflow(before, {old: old for old in before.buffers}, {}), Dataflow(after, names, variables)
        prover = _Prover(*flows)
        for new, old in names.items():
            if old in stored_buffers(before.root) or new in stored_buffers(after.root):
                element = [loop_var("index", dim) for dim in old.dims]
                if not prover.same(flows[0].final(old, element), flows[1].final(new, element), _within(element, old)):
                    raise OutOfReach(f"their formulas for {old.name} do not match")
    except OutOfReach as reason:
        unrolled = not unsure.checked and same_when_unrolled(before, after, names, variables)
        return PROVED if unrolled else Unknown(str(reason))
    return PROVED


def _is_gather(node: Load | Store) -> bool:
    return any(index.has_load for index in node.indices)


def _within(element: Sequence[Var], buffer: Buffer) -> _Given:
    return tuple(build.lt(var, dim) for var, dim in zip(element, buffer.dims) if dim.vars)


def _on_indices(expr: Expr) -> bool:
    return expr.dtype in (INDEX, BOOL) and not expr.has_load and all(var.dtype is INDEX for var in expr.vars)


class _Prover:
    """Compares a formula of the first program with one of the second, looking into versions only as needed."""

    def __init__(self, first: Dataflow, second: Dataflow) -> None:
        self._versions = {version.buffer: version for version in first.versions + second.versions}
        self._known: dict[tuple[Expr, Expr, _Given], bool] = {}
        self._alike: dict[tuple[Version, Version], bool] = {}
        self._depth = 0
        # In program order, each pair rests on those before it, so a long pipeline needs no deep recursion.
        namesakes = {version.buffer.name: version for version in second.versions}
        for version in {version.buffer.name: version for version in first.versions}.values():
            if version.buffer.name in namesakes:
                self._versions_alike(version, namesakes[version.buffer.name])

    def same(self, a: Expr, b: Expr, given: _Given) -> bool:
        if a is b:
            return True
        if (a, b, given) not in self._known:
            if len(self._known) > _MAX_COMPARISONS or self._depth > _MAX_DEPTH:
                raise OutOfReach("their formulas are too large to compare")
            self._depth += 1
            try:
                self._known[a, b, given] = a.dtype is b.dtype and self._same(self._copied(a), self._copied(b), given)
            finally:
                self._depth -= 1
        return self._known[a, b, given]

    def _all_same(self, a: Sequence[Expr], b: Sequence[Expr], given: _Given) -> bool:
        return len(a) == len(b) and all(self.same(x, y, given) for x, y in zip(a, b))

    def _version(self, expr: Expr) -> Version | None:
        return self._versions.get(expr.buffer) if isinstance(expr, Load) else None

    def _opened(self, expr: Expr) -> Expr | Fold:
        return version.at(expr.args) if (version := self._version(expr)) else expr

    def _copied(self, expr: Expr) -> Expr:
        """What a chain of copies leads back to."""
        while (version := self._version(expr)) and isinstance(version.formula, Load | Const):
            assert isinstance(opened := version.at(expr.args), Expr)
            expr = opened
        return expr

    def _same(self, a: Expr, b: Expr, given: _Given) -> bool:
        if a is b:
            return True
        if _on_indices(a) and _on_indices(b):
            agree = build.eq(a, b) if a.dtype is INDEX else build.select(a, b, build.negate(b))
            return holds(agree, given)
        ours, theirs = self._version(a), self._version(b)
        if ours and theirs and self._versions_alike(ours, theirs) and self._all_same(a.args, b.args, given):
            return True
        x, y = self._opened(a), self._opened(b)
        if isinstance(x, Fold) and isinstance(y, Fold):
            return self._same_folds(x, y, given)
        x, y = (a if isinstance(x, Fold) else x), (b if isinstance(y, Fold) else y)
        if x is not a or y is not b:
            return self.same(x, y, given)
        return self._same_operation(a, b, given) or self._same_by_cases(a, b, given) or same_integers(a, b)

    def _same_operation(self, a: Expr, b: Expr, given: _Given) -> bool:
        if isinstance(a, Load) and isinstance(b, Load):
            return a.buffer is b.buffer and self._all_same(a.args, b.args, given)
        if not (isinstance(a, Apply) and isinstance(b, Apply) and a.op is b.op):
            return False
        if _choice(a) and _choice(b):
            return False
        swaps = a.op in _COMMUTATIVE or (a.op in (Op.MIN, Op.MAX) and not a.dtype.is_float)
        return self._all_same(a.args, b.args, given) or (swaps and self._all_same(a.args, b.args[::-1], given))

    def _same_by_cases(self, a: Expr, b: Expr, given: _Given) -> bool:
        if (condition := _choice(a) or _choice(b)) is None:
            return False
        for side, case in ((1, condition), (2, build.negate(condition))):
            inner = (*given, *build.conjuncts(simplify(case)))
            pair = (a.args[side], b) if _choice(a) else (a, b.args[side])
            if not holds(FALSE, inner) and not self.same(*pair, inner):
                return False
        return True

    def _versions_alike(self, a: Version, b: Version) -> bool:
        """Are they one function of the indices?"""
        if (a, b) not in self._alike:
            self._alike[a, b] = False
            if a.buffer.dtype is b.buffer.dtype and [*map(simplify, a.buffer.dims)] == [*map(simplify, b.buffer.dims)]:
                with suppress(OutOfReach):  # Either may yet turn out not to reach an output.
                    x, y = (self._copied(Load(version.buffer, a.indices)) for version in (a, b))
                    self._alike[a, b] = self._same(x, y, _within(a.indices, a.buffer))
        return self._alike[a, b]

    def _same_folds(self, a: Fold, b: Fold, given: _Given) -> bool:
        regroups = a.declared or not any(var.dtype.is_float for var in a.reduction.accumulators)
        if not regroups and b.declared:
            return False
        if self._same_terms(a, b, given, regroups):
            return True
        flat = (self._flattened(a), self._flattened(b)) if regroups else (a, b)
        return (flat[0] is not a or flat[1] is not b) and self._same_terms(*flat, given, regroups)

    def _same_terms(self, a: Fold, b: Fold, given: _Given, regroups: bool) -> bool:
        if a.which != b.which or not self._all_same(a.starts, b.starts, given):
            return False
        if regroups and _same_update(a, b):
            parts = a.terms, b.terms
        else:
            own = dict(zip(b.reduction.accumulators, a.reduction.accumulators))
            parts = a.steps, tuple(substitute(step, own) for step in b.steps)
        for ours, theirs in _pairings(a.axes, b.axes, regroups and a.commutes and b.commutes):
            if holds(build.le(_count(ours), _count(theirs)), given):
                bounds, b_point, a_point, a_exists = _numbered_alike(theirs, ours)
                exists: tuple[Expr, Expr] = a_exists, TRUE
            elif holds(build.le(_count(theirs), _count(ours)), given):
                bounds, a_point, b_point, b_exists = _numbered_alike(ours, theirs)
                exists = TRUE, b_exists
            else:
                return False
            x, y = (
                [simplify(substitute(expr, point)) for expr in (build.all_of([there, *fold.conditions]), *values)]
                for fold, values, point, there in zip((a, b), parts, (a_point, b_point), exists)
            )
            inside = (*given, *bounds)
            if self.same(x[0], y[0], inside) and self._all_same(x[1:], y[1:], (*inside, *build.conjuncts(x[0]))):
                return True
        return False

    def _flattened(self, fold: Fold) -> Fold:
        """A reduction of partial results as one reduction of all their terms."""
        parts = [self._opened(self._copied(term)) for term in fold.terms]
        inner = parts[0] if parts else None
        if not isinstance(inner, Fold) or not inner.associative or (fold.declared and not inner.declared):
            return fold
        whole = [(n, inner.starts, inner.terms, inner.reduction) for n in range(len(inner.starts))]
        if whole != [(p.which, p.starts, p.terms, p.reduction) if isinstance(p, Fold) else p for p in parts]:
            return fold
        starts, operator = [self._copied(start) for start in inner.starts], inner.reduction.operator
        neutral = operator and starts[0] is identity(operator, starts[0].dtype)
        repeated = operator is Op.ADD or starts == [self._copied(start) for start in fold.starts]
        if not _same_update(fold, inner):
            return fold
        if not neutral and not (repeated and may_restart_from(inner.reduction, starts) is PROVED):
            return fold
        inner = self._flattened(inner)
        axes, conditions = fold.axes + inner.axes, fold.conditions + inner.conditions
        steps = fold.reduction.apply(fold.reduction.accumulators, inner.terms)
        return replace(fold, axes=axes, conditions=conditions, terms=inner.terms, steps=steps)


def _choice(expr: Expr) -> Expr | None:
    """The condition, if it is a choice that the indices alone make."""
    chooses = build.is_op(expr, Op.IF_THEN_ELSE) or build.is_op(expr, Op.SELECT)
    return expr.args[0] if chooses and _on_indices(expr.args[0]) else None


def _same_update(a: Fold, b: Fold) -> bool:
    ours, theirs = a.reduction, b.reduction
    types = [[var.dtype for var in r.accumulators + r.operands] for r in (ours, theirs)]
    if types[0] != types[1] or len(ours.operands) != len(theirs.operands):
        return False
    return bool(ours.operator and ours.operator is theirs.operator) or (
        theirs.apply(ours.accumulators, ours.operands) == ours.update
    )


def _pairings(a: Sequence[Axis], b: Sequence[Axis], any_order: bool) -> Iterator[tuple[Sequence[Axis], Sequence[Axis]]]:
    """Orders in which to number the points of each side. Unit axes go last, where they change no number."""

    def orders(axes: Sequence[Axis]) -> Iterator[Sequence[Axis]]:
        moving, units = [x for x in axes if x.extent is not ONE], [x for x in axes if x.extent is ONE]
        return ([*order, *units] for order in (itertools.permutations(moving) if any_order else [moving]))

    return itertools.islice(((ours, theirs) for ours in orders(a) for theirs in orders(b)), _MAX_PAIRINGS)


def _count(axes: Sequence[Axis]) -> Expr:
    count: Expr = ONE
    for axis in axes:
        count = build.mul(count, build.binary(Op.MAX, axis.extent, ZERO))
    return simplify(count)


def _numbered_alike(larger: Sequence[Axis], smaller: Sequence[Axis]) -> tuple[list[Expr], _Point, _Point, Expr]:
    """The bounds on a point of `larger`; the point; that of `smaller` with the same number; and that there is one."""
    point: _Point = {axis.var: loop_var(axis.var.name, axis.extent, axis.start) for axis in larger}
    bounds = [part for x in larger for part in span(x.start, x.extent).conditions(linear(point[x.var]))]
    offsets = [build.sub(point[axis.var], axis.start) for axis in larger]
    if [axis.extent for axis in larger] == [axis.extent for axis in smaller]:
        return bounds, point, {axis.var: build.add(at, axis.start) for axis, at in zip(smaller, offsets)}, TRUE
    number: Expr = ZERO
    for axis, offset in zip(larger, offsets):
        number = build.add(build.mul(number, axis.extent), offset)
    exists, other = build.lt(number, _count(smaller)), {}
    for axis in reversed(smaller):
        digit = number if axis is smaller[0] else build.floormod(number, axis.extent)
        other[axis.var], number = build.add(digit, axis.start), build.floordiv(number, axis.extent)
    return bounds, point, other, exists
