"""Solves index equations for loop variables by reading off mixed-radix digits.

This is the arithmetic shortcut in front of z3. A variable that it solves for is determined by the element, which
settles most Order questions; its value is the iteration that wrote an element, which settles most Source questions.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import lru_cache

from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import Const, Expr, Op, Var
from tir.ir.index import Linear, constant, digit_of, exact_quotient, linear, multiplied, product, slack, weighted_sum


def multiple_within(part: Linear, form: Linear) -> int | None:
    """The k for which `form` has each term of `part` times k."""
    atom, c = next(iter(part.terms.items()))
    k, remainder = divmod(form.terms.get(atom, 0), c)
    return k if k and not remainder and all(form.terms.get(a) == d * k for a, d in part.terms.items()) else None


def _trimmed(forms: Sequence[Linear], guards: Sequence[Expr]) -> tuple[list[Linear], list[tuple[Linear, Var]]]:
    """Replaces each sum that a guard bounds by a variable with the tighter range. Also gives (sum, variable)."""
    limits = [form.without_units() for guard in guards if (form := slack(guard)) is not None]
    limits.sort(key=lambda form: len(form.terms))
    forms, named = list(forms), []
    while limits:
        limit = limits.pop(0)
        total = Linear({atom: -c for atom, c in limit.terms.items()})  # total <= limit.const
        if not total.terms or not total.lo <= limit.const < total.hi:
            continue
        if any(multiple_within(total, form) for form in forms):
            var = Var("sum", INDEX, total.lo, limit.const)
            named.append((total, var))
            forms, limits = [_named(f, total, var) for f in forms], [_named(f, total, var) for f in limits]
    return forms, named


def _named(form: Linear, total: Linear, var: Var) -> Linear:
    k = multiple_within(total, form)
    if k is None:
        return form
    return Linear({**{atom: c for atom, c in form.terms.items() if atom not in total.terms}, var: k}, form.const)


def guarded_range(form: Linear, guards: Sequence[Expr]) -> tuple[int, int]:
    """Constant bounds on `form` where `guards` hold."""
    (trimmed,), _ = _trimmed([form], guards)
    return trimmed.lo, trimmed.hi


class Inverse:
    """Solves `forms[k] == targets[k]` for the `unknowns`, where `guards` hold."""

    def __init__(
        self, forms: Sequence[Linear], targets: Sequence[Linear], unknowns: Collection[Var], guards: Sequence[Expr] = ()
    ) -> None:
        trimmed, named = _trimmed(forms, guards) if guards else (forms, [])
        self._unknowns = {var for var in unknowns if var.lo != var.hi}
        self._sums: dict[Expr, Linear] = {}
        for total, var in named:
            self._sums[var] = total
            self._unknowns.add(var)
        self._values: dict[Expr, Linear] = {var: constant(var.lo) for var in unknowns if var.lo == var.hi}
        self._digits: dict[Expr, list[Expr]] = {}  # The solved digits of each base that is not solved yet.
        self._joined: set[Expr] = set()
        self._equations = list(zip(trimmed, targets))
        self._solve()

    @property
    def solved(self) -> dict[Var, Linear]:
        """Each variable that has at most one possible value, with that value."""
        return {var: value for var, value in self._values.items() if isinstance(var, Var) and var not in self._sums}

    def guess(self) -> dict[Var, Expr]:
        """A value for every unknown, taking the least for whatever is left open. The caller must check it."""
        while self._divide_by_size():
            self._solve()
        for atom, value in list(self._values.items()):
            # Of a quotient and a remainder by a size, the one that is left open is taken as 0.
            if multiplied(atom) and not build.is_op(atom, Op.MUL) and self._is_open(atom.args[0]):
                scale = linear(atom.args[1]) if build.is_op(atom, Op.FLOORDIV) else constant(1)
                if not self._is_open(atom.args[1]):
                    self._equations.append((linear(atom.args[0]), product(value, scale)))
                    self._solve()
        while self._digits:
            base, digits = self._digits.popitem()
            self._joined.add(base)
            known = weighted_sum([(self._values[digit], digit_of(digit)[1]) for digit in digits])
            self._equations.append((linear(base), known))
            self._solve()
        solved = {var: value.expr for var, value in self.solved.items()}
        return {var: Const(var.lo) for var in self._unknowns if var not in self._sums} | solved

    def _divide_by_size(self) -> bool:
        """Reads one equation `high * size + low == target` as if `low` were below `size`, or a multiple of it."""
        for number, (form, target) in enumerate(self._equations):
            factors = [arg for atom in form.terms if build.is_op(atom, Op.MUL) for arg in atom.args]
            if size := next((arg for arg in factors if arg.lo > 0 and self._unknowns.isdisjoint(arg.vars)), None):
                low = Linear({a: c for a, c in form.terms.items() if not exact_quotient(linear(a), linear(size))})
                step = linear(size) * math.gcd(*(form - low).terms.values())
                if high := exact_quotient(form - low, step):
                    quotient, remainder = (
                        linear(op(target.expr, step.expr)) for op in (build.floordiv, build.floormod)
                    )
                    self._equations[number : number + 1] = [(high, quotient), (low, remainder)]
                    return True
        return False

    def _is_open(self, atom: Expr) -> bool:
        if atom in self._values or self._unknowns.isdisjoint(atom.vars):
            return False
        return isinstance(atom, Var) or any(var in self._unknowns and var not in self._values for var in atom.vars)

    def _known_part(self, form: Linear) -> Linear:
        parts = [(self._values.get(a) or self._evaluated(a), c) for a, c in form.terms.items() if not self._is_open(a)]
        return weighted_sum(parts, form.const)

    def _evaluated(self, atom: Expr) -> Linear:
        """An atom whose unknowns, if it has any, are all solved."""
        return Linear({atom: 1}).substitute({var: self._values[var].expr for var in self._unknowns & atom.vars})

    def _solve(self) -> None:
        while True:
            before = len(self._values), len(self._joined)
            equations, self._equations = self._equations, []
            for form, target in equations:
                self._peel(form, target)
            for base in list(self._digits):
                self._join(base)
            if not self._equations or before == (len(self._values), len(self._joined)):
                return

    def _peel(self, form: Linear, target: Linear) -> None:
        """The largest term is determined if it outweighs everything that the smaller ones can add up to."""
        terms = sorted([term for term in form.terms.items() if self._is_open(term[0])], key=lambda t: abs(t[1]))
        target = target - self._known_part(form)
        spread = sum([abs(c) * (atom.hi - atom.lo) for atom, c in terms])
        least = sum([c * (atom.lo if c > 0 else atom.hi) for atom, c in terms])
        while terms:
            atom, c = terms[-1]
            spread -= abs(c) * (atom.hi - atom.lo)
            least -= c * (atom.lo if c > 0 else atom.hi)
            if spread >= abs(c):
                self._equations.append((Linear(dict(terms)), target))
                return
            terms.pop()
            steps, target = (target - least) // abs(c), (target - least) % abs(c) + least
            self._learn(atom, steps if c > 0 else -steps)

    def _learn(self, atom: Expr, value: Linear) -> None:
        self._values[atom] = value
        if atom in self._sums:
            self._equations.append((self._sums[atom], value))
        elif (base := digit_of(atom)[0]) is not atom:
            if base not in self._joined:
                self._digits.setdefault(base, []).append(atom)
        elif build.is_op(atom, Op.FLOORDIV) or build.is_op(atom, Op.FLOORMOD):
            base, size = atom.args
            quotient, remainder = (self._values.get(op(base, size)) for op in (build.floordiv, build.floormod))
            if quotient and remainder and size.lo > 0 and not self._is_open(size):
                self._equations.append((linear(base), product(quotient, linear(size)) + remainder))

    def _join(self, base: Expr) -> None:
        """Once every digit of `base` is known, so is `base`."""
        form, place, value = linear(base), 1, constant(0)
        digits = sorted([(*digit_of(atom)[1:], atom) for atom in self._digits[base]], key=lambda digit: digit[0])
        below, radix, atom = digits[0]
        moving = Linear({part: c for part, c in form.terms.items() if self._is_open(part)})
        if below == 1 and radix and moving.hi - moving.lo < radix:  # It cannot come round, as in a folded buffer.
            del self._digits[base]
            self._joined.add(base)
            offset = self._values[atom] - self._known_part(form) - moving.lo
            self._equations.append((moving, offset % radix + moving.lo))
            return
        for below, radix, atom in [*digits, (0, None, base)]:
            if below % place == 0 and below != place:
                # Simplifying may have rewritten the digits in between, or the top ones, over another base.
                missing = form // place % (below // place) if below else form // place
                if any(self._is_open(part) for part in missing.terms):
                    return
                value, place = value + self._known_part(missing) * place, below
            if below != place:
                continue
            if below:
                value = value + self._values[atom] * place
            if radix is None:
                del self._digits[base]
                self._joined.add(base)
                self._equations.append((form, value))
                return
            place *= radix


def determined(forms: Sequence[Linear], unknowns: Collection[Var], guards: Sequence[Expr] = ()) -> Collection[Var]:
    """The unknowns that agree in any two iterations that meet `guards` and give `forms` the same values."""
    return _determined(tuple(forms), tuple(unknowns), tuple(guards))


@lru_cache(maxsize=256)  # Steps that only mark or move loops ask the same again.
def _determined(forms: tuple[Linear, ...], unknowns: tuple[Var, ...], guards: tuple[Expr, ...]) -> Collection[Var]:
    return Inverse(forms, [constant(0)] * len(forms), unknowns, guards).solved.keys()
