"""The normal form of indices keeps values and bounds, and what arithmetic proves, z3 and enumeration confirm."""

import itertools
import operator
import random

import pytest

from tir.analysis.answers import PROVED
from tir.analysis.bounds import holds, lower_bound, upper_bound
from tir.analysis.inverse import Inverse, determined
from tir.analysis.solver import find_model
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import Apply, Const, Op, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import For
from tir.ir.visit import fold

MEANINGS = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
}
SEEDS = pytest.mark.parametrize("seed", range(4))


def value(expr, point):
    return fold(expr, lambda e, args: MEANINGS[e.op](*args) if args else point.get(e, e.lo))


def variables(rng):
    starts = [rng.choice([0, 0, 0, -2, 1]) for _ in range(3)]
    return [Var(name, INDEX, lo, lo + rng.choice([0, 1, 2, 3, 5, 7])) for name, lo in zip("ijk", starts)]


def points(names):
    return [dict(zip(names, at)) for at in itertools.product(*[range(var.lo, var.hi + 1) for var in names])]


def index(rng, names, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(names) if rng.random() < 0.8 else Const(rng.randint(-3, 9))
    op = rng.choice([Op.ADD, Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX])
    right = index(rng, names, depth - 1)
    if op in (Op.MUL, Op.FLOORDIV, Op.FLOORMOD) and (right.lo < 1 or rng.random() < 0.5):
        right = Const(rng.choice([2, 4, 3, 8, 6, -2]))
    return Apply(op, (index(rng, names, depth - 1), right), INDEX)


def condition(rng, names):
    return build.binary(rng.choice([Op.LT, Op.LT, Op.LE, Op.EQ, Op.NE]), index(rng, names, 2), index(rng, names, 1))


@SEEDS
def test_simplifying_keeps_values_and_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(250):
        names = variables(rng)
        expr, claim = index(rng, names, 4), condition(rng, names)
        form, loops = linear(expr), [For(var, Const(var.hi - var.lo + 1), (), start=Const(var.lo)) for var in names[1:]]
        least, greatest = lower_bound(form, loops).expr, upper_bound(form, loops).expr
        for point in rng.choices(points(names), k=12):
            exact = value(expr, point)
            assert value(form.expr, point) == exact, expr
            assert max(expr.lo, form.lo, value(least, point)) <= exact <= min(expr.hi, form.hi, value(greatest, point))
            assert value(simplify(claim), point) == value(claim, point), claim


@SEEDS
def test_arithmetic_z3_and_enumeration_agree(seed):
    rng, quick_proofs = random.Random(seed), 0
    for _ in range(100):
        names = variables(rng)
        given, claim = simplify(condition(rng, names)), condition(rng, names)
        true = all(value(claim, point) for point in points(names) if value(given, point))
        model = find_model([given, build.negate(claim)])
        if model is PROVED or isinstance(model, dict):
            assert (model is PROVED) == true, (given, claim)
        if isinstance(model, dict):
            assert value(given, model) and not value(claim, model)
        if holds(claim, [given], quick=True):
            quick_proofs += 1
            assert true, (given, claim)
    assert quick_proofs > 10


@SEEDS
def test_what_the_inverse_solves_for_is_determined_and_right(seed):
    rng, solved_count = random.Random(seed), 0
    for _ in range(200):
        names = variables(rng)
        forms, guard = [linear(index(rng, names, 2)) for _ in range(2)], simplify(condition(rng, names))
        targets = [Var("target", INDEX, form.lo, form.hi) for form in forms]
        solved = Inverse(forms, [linear(target) for target in targets], names, [guard]).solved
        fixed, seen = determined(forms, names, [guard]), {}
        solved_count += sum(var.lo != var.hi for var in solved)
        for point in points(names):
            if value(guard, point):
                element = tuple(value(form.expr, point) for form in forms)
                assert all(seen.setdefault((element, var), point[var]) == point[var] for var in fixed), (forms, guard)
                assert all(value(v.expr, dict(zip(targets, element))) == point[var] for var, v in solved.items())
    assert solved_count > 50


@SEEDS
def test_digits_of_a_tiled_index_keep_their_values(seed):
    rng = random.Random(seed)
    for _ in range(250):
        names, total = variables(rng), Const(rng.randint(-9, 9))
        for var in names:
            total = Apply(Op.ADD, (total, Apply(Op.MUL, (var, Const(rng.choice([1, 4, 8, 6, 16, -1]))), INDEX)), INDEX)
        expr = Apply(rng.choice([Op.FLOORDIV, Op.FLOORMOD]), (total, Const(rng.choice([8, 16, 12, 32]))), INDEX)
        assert all(value(simplify(expr), at) == value(expr, at) for at in rng.choices(points(names), k=8)), expr


def sized_index(rng, names, sizes, depth=3):
    """Sums, and products and divisions by sizes, such as fusing and splitting symbolic loops make."""
    if depth == 0:
        return rng.choice([*names, *names, *sizes, Const(rng.randint(0, 2))])
    size, inner = rng.choice([*sizes, Const(2)]), sized_index(rng, names, sizes, depth - 1)
    quotient, remainder = build.floordiv(inner, size), build.floormod(inner, size)
    other = sized_index(rng, names, sizes, rng.randrange(depth))
    joined = [build.add(build.mul(high, size), low) for high in (inner, quotient) for low in (other, remainder)]
    return rng.choice([inner, quotient, remainder, build.add(inner, other), build.mul(inner, size), *joined])


@SEEDS
def test_what_is_proved_of_products_with_sizes_is_true(seed):
    rng, proofs = random.Random(seed), 0
    n, m = Var("n", INDEX, 1, 3), Var("m", INDEX, 1, 4)
    names, sizes = [Var("i", INDEX, 0, 2), Var("j", INDEX, 0, 5)], [n, m, build.add(m, 2)]
    given = [build.lt(names[0], n), build.lt(names[1], sizes[2])]
    inside = [point for point in points([*names, n, m]) if all(value(part, point) for part in given)]
    for _ in range(60):
        a, b = (sized_index(rng, names, sizes, depth) for depth in (3, 2))
        assert all(value(simplify(a), point) == value(a, point) for point in inside), a
        slack = min(value(b, point) - value(a, point) for point in inside)
        proofs += holds(build.le(build.add(a, slack), b), given, quick=True)
        assert not holds(build.lt(build.add(a, slack), b), given), (a, b)
    assert proofs > 5


def test_digits_of_a_fused_loop_join_up_again():
    fused = Var("fused", INDEX, 0, 23)
    digits = linear(fused) // 12, linear(fused) // 4 % 3, linear(fused) % 4
    assert (digits[0] * 12 + digits[1] * 4 + digits[2]).expr is fused


def test_a_quotient_by_a_size_is_bounded_without_z3():
    n, m, fused = Var("n", INDEX, 1, 1 << 30), Var("m", INDEX, 1, 1 << 30), Var("fused", INDEX, 0, 1 << 62)
    given = [simplify(build.lt(fused, build.mul(build.add(n, 2), m)))]
    assert holds(build.lt(build.floordiv(fused, build.add(n, 2)), m), given, quick=True)
    assert not holds(build.lt(build.floordiv(fused, build.add(n, 1)), m), given)
