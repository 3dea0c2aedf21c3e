"""Bounds of indices, and proofs of conditions on them: exact arithmetic first, then z3."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from tir.analysis.accesses import Datum
from tir.analysis.answers import PROVED
from tir.analysis.solver import find_model
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import TRUE, Apply, Const, Expr, Op, Var
from tir.ir.index import Linear, constant, linear, product, simplify, slack, weighted_sum
from tir.ir.stmt import For

_SEARCH_DEPTH = 4
_SEARCH_STEPS = 60


def holds(claim: Expr, given: Sequence[Expr] = (), quick: bool = False) -> bool:
    """Is `claim` proved wherever the conditions `given` hold? With `quick`, z3 is not asked.

    Loads in them must not change between the places where they are evaluated.
    """
    open_parts = [part for part in build.conjuncts(simplify(claim)) if not _evident(part, given)]
    if not open_parts:
        return True
    return not quick and find_model([*given, build.negate(build.all_of(open_parts))]) is PROVED


def _evident(claim: Expr, given: Sequence[Expr]) -> bool:
    if claim is TRUE or claim in given:
        return True
    if build.is_op(claim, Op.OR):
        return any(holds(side, given, quick=True) for side in claim.args)
    goals = _inequalities(claim)
    if not goals and build.is_op(claim, Op.NE) and claim.args[0].dtype is INDEX:
        return _evident(build.lt(*claim.args), given) or _evident(build.lt(*reversed(claim.args)), given)
    facts = [form for condition in given for form in _inequalities(condition)]
    return bool(goals) and all(_nonnegative(goal, facts, _SEARCH_DEPTH, [_SEARCH_STEPS]) for goal in goals)


def _inequalities(condition: Expr) -> list[Linear]:
    """Forms that are all at least 0 exactly when `condition` holds; none if it is of another kind."""
    if (form := slack(condition)) is not None:
        return [form.without_units()]
    if build.is_op(condition, Op.EQ) and condition.args[0].dtype is INDEX:
        difference = (linear(condition.args[0]) - linear(condition.args[1])).without_units()
        return [difference, -difference]
    return []


def _nonnegative(goal: Linear, facts: list[Linear], depth: int, steps: list[int]) -> bool:
    """Cancels one atom at a time against a known inequality, until the ranges of the atoms decide."""
    if goal.lo >= 0:
        return True
    steps[0] -= 1
    if depth == 0 or steps[0] < 0 or goal.hi < 0:
        return False
    for atom, c in goal.terms.items():
        if abs(c) == 1 and build.is_op(atom, Op.FLOORDIV) and atom.args[1].vars and atom.args[1].lo > 0:
            # A quotient by a size is compared by multiplying out, as `x // n < m` exactly when `x < m * n`.
            dividend, divisor, rest = *map(linear, atom.args), goal - linear(atom) * c
            cleared = dividend + product(rest, divisor) if c > 0 else product(rest + 1, divisor) - dividend - 1
            if _nonnegative(cleared, facts, depth, steps):
                return True
    options = []
    for atom, c in goal.terms.items():
        for fact in (*facts, *_axioms(atom)):
            if (k := fact.terms.get(atom, 0)) * c > 0:
                scale, weight = abs(k) // gcd(k, c), abs(c) // gcd(k, c)
                options.append(weighted_sum(((goal, scale), (fact, -weight)), scale - 1))
    if any(option.lo >= 0 for option in options):
        return True
    for atom, c in goal.terms.items():
        if build.is_op(atom, Op.MIN if c > 0 else Op.MAX):
            cases = [goal + (linear(side) - linear(atom)) * c for side in atom.args]
            return all(_nonnegative(case, facts, depth, steps) for case in cases)
    options = sorted(dict.fromkeys(options), key=lambda option: len(option.terms))
    return any(_nonnegative(option, facts, depth - 1, steps) for option in options[:4])


def _axioms(atom: Expr) -> list[Linear]:
    if not isinstance(atom, Apply) or len(atom.args) != 2 or atom.args[0].dtype is not INDEX:
        return []
    value, a, b = Linear({atom: 1}), linear(atom.args[0]), linear(atom.args[1])
    if atom.op is Op.MIN:
        return [a - value, b - value]
    if atom.op is Op.MAX:
        return [value - a, value - b]
    if atom.op is Op.FLOORDIV and b.lo > 0:
        multiple = product(value, b)
        return [a - multiple, multiple + b - a - 1]
    return [b - value - 1] if atom.op is Op.FLOORMOD and b.terms and b.lo > 0 else []


def lower_bound(form: Linear, loops: Sequence[For]) -> Linear:
    """At most `form` in every iteration of `loops` (outermost first), and free of their variables and of data."""
    return _bound(form, {loop.var: loop for loop in loops}, False)


def upper_bound(form: Linear, loops: Sequence[For]) -> Linear:
    return _bound(form, {loop.var: loop for loop in loops}, True)


def _varies(expr: Expr, loops: dict[Var, For]) -> bool:
    return expr.has_load or any(var in loops or isinstance(var, Datum) for var in expr.vars)


def _bound(form: Linear, loops: dict[Var, For], upper: bool) -> Linear:
    parts = [(_atom_bound(atom, loops, upper == (c > 0)), c) for atom, c in form.terms.items()]
    return weighted_sum(parts, form.const)


def _atom_bound(atom: Expr, loops: dict[Var, For], upper: bool) -> Linear:
    if not _varies(atom, loops):
        return Linear({atom: 1})
    if isinstance(atom, Var) and atom in loops:
        return _bound(linear(loops[atom].end) - 1 if upper else linear(loops[atom].start), loops, upper)
    if isinstance(atom, Apply) and atom.args[-1].dtype is INDEX and len(atom.args) > 1:
        op, (a, b) = atom.op, map(linear, atom.args[-2:])
        if op in (Op.MIN, Op.MAX, Op.SELECT, Op.IF_THEN_ELSE):
            pick = op if len(atom.args) == 2 else Op.MAX if upper else Op.MIN
            return linear(build.binary(pick, _bound(a, loops, upper).expr, _bound(b, loops, upper).expr))
        if op is Op.MUL and a.lo >= 0 and b.lo >= 0:
            ends = _bound(a, loops, upper), _bound(b, loops, upper)
            if upper or min(ends[0].lo, ends[1].lo) >= 0:
                return product(*ends)
        if op in (Op.FLOORDIV, Op.FLOORMOD) and b.lo > 0 and not _varies(b.expr, loops):
            first, last = (linear(build.floordiv(_bound(a, loops, end).expr, b.expr)) for end in (False, True))
            if op is Op.FLOORDIV:
                return last if upper else first
            if first == last:
                return linear(build.floormod(_bound(a, loops, upper).expr, b.expr))
            if upper and not isinstance(b.expr, Const):
                return b - 1
    return constant(atom.hi if upper else atom.lo)
