"""The normal form of index arithmetic: a constant plus multiples of atoms.

An atom is a variable, a digit `x // a % b`, or something opaque with bounds: a min, a max, a product, a division
by a size, a load. The form is cached on each expression, and needs no context because variables carry their ranges.
A variable with one value stays a term: TVM's traces depend on which unit loops a binding mentions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from math import gcd
from weakref import WeakSet

from tir.ir import build
from tir.ir.dtype import BOOL, INDEX
from tir.ir.expr import COMPARISONS, FALSE, TRUE, Apply, Const, Expr, Load, Op, Var
from tir.ir.visit import LARGE_EXPRESSION, postorder, rewrite, substitute

_MAX_PRODUCT_TERMS = 64
_simple: WeakSet[Expr] = WeakSet()  # The large results of `simplify`.


class Linear:
    """`const + sum(coefficient * atom)`. Treat it as immutable. No coefficient is 0."""

    __slots__ = ("_expr", "const", "terms")

    def __init__(self, terms: dict[Expr, int], const: int = 0) -> None:
        self.terms, self.const = terms, const
        self._expr: Expr | None = None

    @property
    def lo(self) -> int:
        return self.const + sum([c * (atom.lo if c > 0 else atom.hi) for atom, c in self.terms.items()])

    @property
    def hi(self) -> int:
        return self.const + sum([c * (atom.hi if c > 0 else atom.lo) for atom, c in self.terms.items()])

    @property
    def vars(self) -> frozenset[Var]:
        return frozenset[Var]().union(*[atom.vars for atom in self.terms])

    @property
    def expr(self) -> Expr:
        """The canonical expression: equal forms give one object."""
        if self._expr is None:
            self._expr = _expression(self)
            self._expr.linear = self._expr.linear or self
        return self._expr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and self.const == other.const and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.const, frozenset(self.terms.items())))

    def __repr__(self) -> str:
        return repr(self.expr)

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.const + other)
        return weighted_sum(((self, 1), (other, 1)))

    def __sub__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.const - other)
        return weighted_sum(((self, 1), (other, -1)))

    def __mul__(self, factor: int) -> Linear:
        if factor == 1:
            return self
        return Linear({atom: c * factor for atom, c in self.terms.items()} if factor else {}, self.const * factor)

    def __neg__(self) -> Linear:
        return self * -1

    def __floordiv__(self, divisor: int) -> Linear:
        """By a positive constant."""
        whole, rest = self._split_multiples(divisor)
        if (quotient := rest.lo // divisor) == rest.hi // divisor:
            return whole + quotient
        if coarse := rest._coarsened(divisor):
            step, high, _ = coarse
            return whole + high // (divisor // step)
        if digit := rest.as_digit():
            base, below, radix = digit
            if radix is None and below > 1:
                return whole + linear(base) // (below * divisor)
            if radix is not None and radix % divisor == 0:
                return whole + linear(base) // (below * divisor) % (radix // divisor)
        return whole + _atom(Apply(Op.FLOORDIV, (rest.expr, Const(divisor)), INDEX))

    def __mod__(self, divisor: int) -> Linear:
        """By a positive constant."""
        _, rest = self._split_multiples(divisor)
        if (quotient := rest.lo // divisor) == rest.hi // divisor:
            return rest - quotient * divisor
        if coarse := rest._coarsened(divisor):
            step, high, low = coarse
            return high % (divisor // step) * step + low
        for atom, c in rest.terms.items():
            if (radix := _constant_divisor(atom, Op.FLOORMOD)) and c * radix % divisor == 0:
                return (rest + (linear(atom.args[0]) - _atom(atom)) * c) % divisor
        return _atom(Apply(Op.FLOORMOD, (rest.expr, Const(divisor)), INDEX))

    def _split_multiples(self, divisor: int) -> tuple[Linear, Linear]:
        """(whole, rest) with self == whole * divisor + rest."""
        whole, rest = Linear({}, self.const // divisor), Linear({}, self.const % divisor)
        for atom, c in self.terms.items():
            if c % divisor == 0:
                whole.terms[atom] = c // divisor
            elif atom.lo != 0 or atom.hi != 0:
                rest.terms[atom] = c
        return whole, rest

    def _coarsened(self, divisor: int) -> tuple[int, Linear, Linear] | None:
        """(step, high, low) with self == high * step + low, 0 <= low < step, and step a factor of `divisor`."""
        for step in sorted({gcd(c, divisor) for c in self.terms.values()} - {1}, reverse=True):
            high, low = self._split_multiples(step)
            if (carry := low.lo // step) == low.hi // step:
                return step, high + carry, low - carry * step
        return None

    def as_atom(self) -> Expr | None:
        if self.const == 0 and len(self.terms) == 1:
            ((atom, c),) = self.terms.items()
            return atom if c == 1 else None
        return None

    def as_digit(self) -> tuple[Expr, int, int | None] | None:
        atom = self.as_atom()
        return None if atom is None else digit_of(atom)

    def partition(self, variables: Collection[Var]) -> tuple[Linear, Linear]:
        """(the terms that mention any of `variables`, the others with the constant)."""
        inside, outside = Linear({}), Linear({}, self.const)
        for atom, c in self.terms.items():
            mentions = atom in variables if isinstance(atom, Var) else any(v in variables for v in atom.vars)
            (inside if mentions else outside).terms[atom] = c
        return inside, outside

    def without_units(self) -> Linear:
        """With each atom that has one value replaced by it."""
        if all(atom.lo != atom.hi for atom in self.terms):
            return self
        fixed = sum(c * atom.lo for atom, c in self.terms.items() if atom.lo == atom.hi)
        return Linear({atom: c for atom, c in self.terms.items() if atom.lo != atom.hi}, self.const + fixed)

    def substitute(self, values: Mapping[Var, Expr]) -> Linear:
        replaced = values.keys()
        if all(replaced.isdisjoint(atom.vars) for atom in self.terms):
            return self
        return weighted_sum([(linear(substitute(atom, values)), c) for atom, c in self.terms.items()], self.const)


def constant(value: int) -> Linear:
    return Linear({}, value)


def _atom(expr: Expr) -> Linear:
    return Linear({expr: 1})


def _constant_divisor(expr: Expr, op: Op) -> int | None:
    if isinstance(expr, Apply) and expr.op is op and isinstance(expr.args[1], Const) and expr.args[1].lo > 0:
        return expr.args[1].lo
    return None


def digit_of(atom: Expr) -> tuple[Expr, int, int | None]:
    """An atom as (base, a, b), meaning `base // a % b`; b is None where there is no `%`."""
    if radix := _constant_divisor(atom, Op.FLOORMOD):
        atom = atom.args[0]
    if below := _constant_divisor(atom, Op.FLOORDIV):
        atom = atom.args[0]
    return atom, below or 1, radix


def weighted_sum(parts: Iterable[tuple[Linear, int]], const: int = 0) -> Linear:
    terms: dict[Expr, int] = {}
    for part, weight in parts:
        const += part.const * weight
        for atom, c in part.terms.items():
            if total := terms.get(atom, 0) + c * weight:
                terms[atom] = total
            else:
                terms.pop(atom, None)
    return _digits_joined(Linear(terms, const)) if len(terms) > 1 else Linear(terms, const)


def _digits_joined(form: Linear) -> Linear:
    """Turns `x // b * b + x % b` back into x, and likewise for any two neighbouring digits."""
    for low, c in form.terms.items():
        if isinstance(low, Var):
            continue
        if (radix := _constant_divisor(low, Op.FLOORMOD)) is None:
            if joined := _joined_in_products(form, low):
                return joined
            continue
        for high, high_c in form.terms.items():
            if high_c != c * radix or not high.vars <= low.vars:
                continue
            whole, top = linear(low.args[0]), _constant_divisor(high, Op.FLOORMOD)
            if (whole // radix if top is None else whole // radix % top).as_atom() is high:
                rest = Linear({atom: k for atom, k in form.terms.items() if atom not in (low, high)}, form.const)
                return rest + (whole if top is None else whole % (radix * top)) * c
    return form


def _joined_in_products(form: Linear, term: Expr) -> Linear | None:
    """The same where `term` is a remainder by a size, or any remainder times other atoms."""
    factors = factors_of(term)
    for number, low in enumerate(factors):
        if build.is_op(low, Op.FLOORMOD) and low.args[1].lo > 0:
            scale = monomial(factors[:number] + factors[number + 1 :]) * form.terms[term]
            high = product(product(linear(build.floordiv(*low.args)), linear(low.args[1])), scale)
            if high.terms and all(form.terms.get(atom) == c for atom, c in high.terms.items()):
                rest = {atom: c for atom, c in form.terms.items() if atom is not term and atom not in high.terms}
                return Linear(rest, form.const - high.const) + product(linear(low.args[0]), scale)
    return None


def _term_order(term: tuple[Expr, int]) -> tuple[bool, int, int, int, int]:
    atom, c = term
    return c < 0, -abs(c), atom.rank, atom.nodes, atom.hi


def _expression(form: Linear) -> Expr:
    terms, const = sorted(form.terms.items(), key=_term_order), form.const
    result: Expr | None = None
    if not terms or terms[0][1] < 0:
        result, const = Const(const), 0
    for atom, c in terms:
        term = atom if abs(c) == 1 else Apply(Op.MUL, (atom, Const(abs(c))), INDEX)
        result = term if result is None else Apply(Op.ADD if c > 0 else Op.SUB, (result, term), INDEX)
    assert result is not None
    return Apply(Op.ADD if const > 0 else Op.SUB, (result, Const(abs(const))), INDEX) if const else result


def linear(expr: Expr) -> Linear:
    """The normal form of a scalar index expression."""
    if expr.linear is None:
        if expr.depth > 20:  # Deep sums are done from the leaves up, without recursion.
            for node in postorder(*expr.args, enter=lambda e: e.linear is None and e.dtype is INDEX):
                node.linear = _normal_form(node)
        expr.linear = _normal_form(expr)
    return expr.linear


def _normal_form(expr: Expr) -> Linear:
    if isinstance(expr, Const):
        return constant(expr.lo)
    if not isinstance(expr, Apply):
        return _atom(expr)
    op = expr.op
    if op is Op.SELECT or op is Op.IF_THEN_ELSE:
        chosen = build.select(simplify(expr.args[0]), linear(expr.args[1]).expr, linear(expr.args[2]).expr, op)
        return _atom(chosen) if build.is_op(chosen, op) else linear(chosen)
    if len(expr.args) != 2 or expr.args[0].dtype is not INDEX:
        return _atom(expr)
    a, b = linear(expr.args[0]), linear(expr.args[1])
    if op is Op.ADD:
        return a + b
    if op is Op.SUB:
        return a - b
    if op is Op.MUL:
        return product(a, b)
    if op is Op.MIN or op is Op.MAX:
        return _extreme(op, a, b)
    if (op is Op.FLOORDIV or op is Op.FLOORMOD) and not b.terms:
        if b.const > 0:
            return a // b.const if op is Op.FLOORDIV else a % b.const
        if b.const < 0:
            return -a // -b.const if op is Op.FLOORDIV else -(-a % -b.const)
        return b
    if (op is Op.FLOORDIV or op is Op.FLOORMOD) and b.lo > 0:
        return _divided_by_size(op, a, b)
    return _atom(Apply(op, (a.expr, b.expr), INDEX))


def _divided_by_size(op: Op, a: Linear, size: Linear) -> Linear:
    """Takes the whole multiples of a positive `size` out first, if that leaves fewer terms."""
    leading = Linear(dict([min(size.terms.items(), key=_term_order)]))
    whole = weighted_sum([(q, 1) for atom, c in a.terms.items() if (q := exact_quotient(Linear({atom: c}), leading))])
    rest = a - product(whole, size)
    if not rest.terms.keys() < a.terms.keys() or (rest.const and not a.const):
        whole, rest = constant(0), a
    atom = rest.as_atom()
    if rest == constant(0) or (atom and build.is_op(atom, Op.FLOORMOD) and atom.args[1] is size.expr):
        return whole if op is Op.FLOORDIV else rest
    part = _atom(Apply(op, (rest.expr, size.expr), INDEX))
    return whole + part if op is Op.FLOORDIV else part


def _extreme(op: Op, a: Linear, b: Linear) -> Linear:
    difference = a - b
    if difference.hi <= 0:
        return a if op is Op.MIN else b
    if difference.lo >= 0:
        return b if op is Op.MIN else a
    if not a.terms:
        a, b = b, a
    return _atom(Apply(op, (a.expr, b.expr), INDEX))


def factors_of(atom: Expr) -> list[Expr]:
    return [*factors_of(atom.args[0]), *factors_of(atom.args[1])] if build.is_op(atom, Op.MUL) else [atom]


def multiplied(expr: Expr) -> list[Expr]:
    """The factors of a product of unknown indices, or an unknown divisor."""
    if not isinstance(expr, Apply) or expr.dtype is not INDEX or len(expr.args) != 2 or not expr.args[1].vars:
        return []
    if expr.op is Op.MUL and expr.args[0].vars:
        return list(expr.args)
    return [expr.args[1]] if expr.op in (Op.FLOORDIV, Op.FLOORMOD) else []


def monomial(factors: list[Expr]) -> Linear:
    if not factors:
        return constant(1)
    result, *others = sorted(factors, key=lambda factor: (factor.rank, factor.nodes))
    for factor in others:
        result = Apply(Op.MUL, (result, factor), INDEX)
    return _atom(result)


def product(a: Linear, b: Linear) -> Linear:
    if not a.terms or not b.terms:
        return b * a.const if b.terms else a * b.const
    if len(a.terms) * len(b.terms) > _MAX_PRODUCT_TERMS or a.expr.nodes + b.expr.nodes > 4 * _MAX_PRODUCT_TERMS:
        return _atom(Apply(Op.MUL, (a.expr, b.expr), INDEX))
    crossed = [(monomial(factors_of(x) + factors_of(y)), c * d) for x, c in a.terms.items() for y, d in b.terms.items()]
    return weighted_sum([*crossed, (a, b.const), (b, a.const)], -a.const * b.const)


def exact_quotient(a: Linear, b: Linear) -> Linear | None:
    """The q with a == q * b, if b is a constant or one product of atoms and divides each term."""
    if a == b:
        return constant(1)
    if not b.terms:
        return a // b.const if b.const > 0 and a % b.const == constant(0) else None
    if a.const or b.const or len(b.terms) > 1:
        return None
    ((divisor, d),) = b.terms.items()
    parts = []
    for atom, c in a.terms.items():
        left = factors_of(atom)
        for factor in factors_of(divisor):
            if factor not in left or c % d:
                return None
            left.remove(factor)
        parts.append((monomial(left), c // d))
    return weighted_sum(parts)


def slack(condition: Expr) -> Linear | None:
    """For `<` or `<=` on indices, the form that is at least 0 exactly when the condition holds."""
    if isinstance(condition, Apply) and condition.op in (Op.LT, Op.LE) and condition.args[0].dtype is INDEX:
        return linear(condition.args[1]) - linear(condition.args[0]) - int(condition.op is Op.LT)
    return None


def at_least_zero(form: Linear) -> Expr:
    """The canonical condition `form >= 0`."""
    if form.lo >= 0:
        return TRUE
    if form.hi < 0:
        return FALSE
    positive, negative = _by_sign(form)
    if not negative.terms:
        return build.le(-form.const, positive.expr)
    return build.lt(negative.expr, (positive + (form.const + 1)).expr)


def _by_sign(form: Linear) -> tuple[Linear, Linear]:
    terms = form.terms.items()
    return Linear({a: c for a, c in terms if c > 0}), Linear({a: -c for a, c in terms if c < 0})


def _comparison(expr: Apply) -> Expr:
    if (form := slack(expr)) is not None:
        return at_least_zero(form)
    difference = linear(expr.args[0]) - linear(expr.args[1])
    lo, hi = difference.lo, difference.hi
    if lo > 0 or hi < 0 or lo == hi:
        return Const(int((lo == hi == 0) == (expr.op is Op.EQ)), BOOL)
    if all(c < 0 for c in difference.terms.values()):
        difference = -difference
    positive, negative = _by_sign(difference)
    return build.binary(expr.op, positive.expr, (negative - difference.const).expr)


def simplify(expr: Expr) -> Expr:
    """Puts each index and each comparison of indices in normal form. Arithmetic on data is left alone."""
    if expr.dtype is INDEX and not expr.has_load:
        return linear(expr).expr
    return _simplified(expr)


@lru_cache(maxsize=256)  # Each walk of a nest meets the same guards.
def _simplified(expr: Expr) -> Expr:
    result = rewrite(expr, _simplified_node, lambda e: e.args and (e.nodes <= LARGE_EXPRESSION or e not in _simple))
    if result.nodes > LARGE_EXPRESSION:
        _simple.add(result)
    return result


def _simplified_node(expr: Expr) -> Expr | None:
    if expr.dtype is INDEX and not isinstance(expr, Load):
        return linear(expr).expr
    if isinstance(expr, Apply) and expr.op in COMPARISONS and expr.args[0].dtype is INDEX:
        return _comparison(expr)
    return None
