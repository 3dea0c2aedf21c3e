"""Bounds of indices, and proofs of conditions on them: exact arithmetic first, then z3."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd

from tir.analysis.accesses import Access
from tir.analysis.answers import PROVED
from tir.analysis.context import Datum
from tir.analysis.inverse import multiple_within
from tir.analysis.solver import find_model
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import TRUE, Apply, Const, Expr, Op, Var
from tir.ir.index import (
    Linear,
    at_least_zero,
    constant,
    digit_of,
    exact_quotient,
    factors_of,
    linear,
    monomial,
    multiplied,
    product,
    simplify,
    slack,
    weighted_sum,
)
from tir.ir.stmt import For
from tir.ir.visit import postorder, rewrite

_QUICK_SEARCH = 4, 60  # Depth and steps.
_LONG_SEARCH = 9, 600  # For products of unknowns, on which z3 mostly gives up.


def holds(claim: Expr, given: Sequence[Expr] = (), quick: bool = False) -> bool:
    """Is `claim` proved wherever the conditions `given` hold? With `quick`, z3 is not asked.

    Loads in them must not change between the places where they are evaluated.
    """
    open_parts = _open_parts(claim, given, _QUICK_SEARCH)
    if open_parts and not quick and any(map(multiplied, postorder(*open_parts))):
        open_parts = _open_parts(_reduced(build.all_of(open_parts), given), given, _LONG_SEARCH)
    if not open_parts:
        return True
    return not quick and find_model([*given, build.negate(build.all_of(open_parts))]) is PROVED


def _open_parts(claim: Expr, given: Sequence[Expr], effort: tuple[int, int]) -> list[Expr]:
    return [part for part in build.conjuncts(simplify(claim)) if not _evident(part, given, effort)]


def _reduced(claim: Expr, given: Sequence[Expr]) -> Expr:
    """Without the divisions by a size of values that are below it."""

    def rule(expr: Expr) -> Expr | None:
        expr = simplify(expr)
        if multiplied(expr) and not build.is_op(expr, Op.MUL):
            below = build.all_of([build.le(0, expr.args[0]), build.lt(*expr.args)])
            if not _open_parts(below, given, _LONG_SEARCH):
                return expr.args[0] if build.is_op(expr, Op.FLOORMOD) else Const(0)
        return expr

    return rewrite(claim, rule)


def _evident(claim: Expr, given: Sequence[Expr], effort: tuple[int, int]) -> bool:
    if claim is TRUE or claim in given:
        return True
    if build.is_op(claim, Op.OR):
        return any(not _open_parts(side, given, effort) for side in claim.args)
    goals = _inequalities(claim)
    if not goals and build.is_op(claim, Op.NE) and claim.args[0].dtype is INDEX:
        return any(_evident(build.lt(*sides), given, effort) for sides in (claim.args, claim.args[::-1]))
    facts = [form for condition in given for form in _inequalities(condition)]
    depth, steps = effort
    return bool(goals) and all(_nonnegative(goal, facts, depth, [steps]) for goal in goals)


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
    for scale, count, rest in _common_factors(goal):
        # As with digits: if `count` is at least 1, `scale * count + rest` is at least `scale + rest`.
        for least in (1, 0):
            if all(_nonnegative(part, facts, depth - 1, steps) for part in (count - least, scale * least + rest)):
                return True
    options = []
    for atom, c in goal.terms.items():
        for fact in (*facts, *_axioms(atom), *_multiplied_facts(atom, facts)):
            if (k := fact.terms.get(atom, 0)) * c > 0:
                times, weight = abs(k) // gcd(k, c), abs(c) // gcd(k, c)
                options.append(weighted_sum(((goal, times), (fact, -weight)), times - 1))
    if any(option.lo >= 0 for option in options):
        return True
    for atom, c in goal.terms.items():
        if build.is_op(atom, Op.MIN if c > 0 else Op.MAX):
            cases = [goal + (linear(side) - linear(atom)) * c for side in atom.args]
            return all(_nonnegative(case, facts, depth, steps) for case in cases)
    options = sorted(dict.fromkeys(options), key=_complexity)
    return any(_nonnegative(option, facts, depth - 1, steps) for option in options[:4])


def _complexity(form: Linear) -> tuple[int, int]:
    """Products are best brought out from under divisions, where they can cancel."""
    hidden = [atom for atom in form.terms if digit_of(atom)[0] is not atom and any(map(multiplied, postorder(atom)))]
    return len(hidden), len(form.terms)


def _common_factors(form: Linear) -> Iterator[tuple[Linear, Linear, Linear]]:
    """Ways to write `form` as `scale * count + rest`, with a scale of at least 0 that several products share."""
    products = {atom: factors_of(atom) for atom in form.terms if build.is_op(atom, Op.MUL)}
    for factor in {factor: None for factors in products.values() for factor in factors}:
        multiples = Linear({atom: form.terms[atom] for atom, factors in products.items() if factor in factors})
        if len(multiples.terms) > 1 and (count := exact_quotient(multiples, linear(factor))) and count.terms:
            scale = linear(factor) + (multiple_within(count, form - multiples) or 0)  # As for a size `m + 2`.
            if scale.lo >= 0:
                yield scale, count, form - product(scale, count)


def _multiplied_facts(atom: Expr, facts: list[Linear]) -> Iterator[Linear]:
    """For a product, what is known of each factor times the others, if those are not negative."""
    factors = factors_of(atom)
    for number, factor in enumerate(factors if len(factors) > 1 else ()):
        yield from _axioms(factor)
        if (others := monomial(factors[:number] + factors[number + 1 :])).lo >= 0:
            ends = linear(factor) - factor.lo, -linear(factor) + factor.hi
            yield from (product(fact, others) for fact in (*facts, *_axioms(factor), *ends) if factor in fact.terms)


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


def bounds_of(access: Access) -> list[Expr]:
    """That it is in bounds, less what arithmetic shows."""
    ends = [linear(access.context.resolve(dim)) for dim in access.buffer.dims]
    parts = [at_least_zero(side) for index, end in zip(access.indices, ends) for side in (index, end - index - 1)]
    return [part for part in parts if not holds(part, access.guards, quick=True)]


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
