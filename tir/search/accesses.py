"""Accesses as integer arithmetic on a stage's axes, which is all that the search knows of indices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

from tir.ir import build
from tir.ir.expr import Const, Expr, Op, Var
from tir.ir.index import linear

Extents: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]  # The first and last value of each axis or dimension.


@dataclass(frozen=True, eq=False)
class Array:
    name: str
    shape: Extents
    item_bytes: int
    is_parameter: bool

    @property
    def bytes(self) -> int:
        return prod(self.shape) * self.item_bytes


class Form(NamedTuple):
    """How an index moves: a sum of multiples of axes, plus up to `spread` that depends on the axes `loose`."""

    terms: tuple[tuple[int, float], ...]
    spread: int = 0
    loose: tuple[int, ...] = ()
    held: tuple[tuple[int, int], ...] = ()  # Each axis that is divided, with its divisor.

    def step(self, axis: int) -> float:
        return dict(self.terms).get(axis, 0)

    def uses(self, axis: int) -> bool:
        return axis in self.loose or self.step(axis) != 0


Pattern: TypeAlias = tuple[Form, ...]
Offsets: TypeAlias = tuple[float, ...]
Uses: TypeAlias = dict[Pattern, frozenset[Offsets]]  # The distinct accesses to one array.


def along(axis: int) -> Form:
    return Form(((axis, 1),))


def _form(terms: Mapping[int, float], spread: float, loose: Iterable[int], held: Mapping[int, int]) -> Form:
    steps, runs = (tuple(sorted((a, c) for a, c in pairs.items() if c)) for pairs in (terms, held))
    return Form(steps, int(spread), tuple(sorted(set(loose))), tuple((axis, int(run)) for axis, run in runs if run > 1))


def held_for(pattern: Pattern, axis: int) -> int:
    """For how many steps along an axis the access stays on one element."""
    return min([1 if axis in f.loose else dict(f.held).get(axis, 1) for f in pattern if f.uses(axis)], default=1)


def summary(index: Expr, axes: Mapping[Var, int], extent: int) -> tuple[Form, float]:
    """The form and offset of an index into a dimension of `extent`. A clamp counts as its steady state."""
    terms: dict[int, float] = {}
    loose: list[int] = []
    offset = spread = 0.0
    held: dict[int, int] = {}
    pending = [(index, 1.0, 1)]
    while pending:
        expr, scale, divisor = pending.pop()
        form = linear(expr)
        offset += form.const * scale
        for atom, c in form.terms.items():
            moving = [arg for arg in atom.args if arg.vars]
            if isinstance(atom, Var) and atom in axes:
                terms[axes[atom]] = terms.get(axes[atom], 0) + c * scale
                held[axes[atom]] = min(held.get(axes[atom], divisor), divisor // abs(c))
            elif is_clamp(atom) and len(moving) == 1 and not atom.has_load:
                pending.append((moving[0], c * scale, divisor))
            elif build.is_op(atom, Op.FLOORDIV) and isinstance(atom.args[1], Const) and atom.args[1].lo > 0:
                pending.append((atom.args[0], c * scale / atom.args[1].lo, atom.args[1].lo))
            else:
                ends = (atom.lo * c * scale, atom.hi * c * scale)
                offset, spread = offset + min(ends), spread + max(ends) - min(ends)
                loose += [axes[var] for var in atom.vars if var in axes]
    if spread >= extent - 1 > 0:
        return _form({}, extent - 1, [*loose, *terms], {}), 0
    return _form(terms, spread, loose, held), offset


def is_clamp(expr: Expr) -> bool:
    return build.is_op(expr, Op.MIN) or build.is_op(expr, Op.MAX)


def composed(inner: Uses, outer: Uses, dim_of: Sequence[int]) -> Uses:
    """The accesses `inner` of a formula that is inlined at the accesses `outer`. Its axis n is dimension dim_of[n]."""
    result: Uses = {}
    for site, origins in outer.items():
        for pattern, offsets in inner.items():
            forms = tuple(_through(form, site, dim_of) for form in pattern)
            shifts = {
                tuple(sum([c * origin[dim_of[a]] for a, c in form.terms]) for form in pattern) for origin in origins
            }
            moved = frozenset(tuple(map(sum, zip(shift, offset))) for shift in shifts for offset in offsets)
            result[forms] = result.get(forms, frozenset()) | moved
    return result


def _through(form: Form, site: Pattern, dim_of: Sequence[int]) -> Form:
    terms: dict[int, float] = {}
    held: dict[int, int] = {}
    spread: float = form.spread
    loose = [a for axis in form.loose for a in (*site[dim_of[axis]].loose, *dict(site[dim_of[axis]].terms))]
    for axis, scale in form.terms:
        given = site[dim_of[axis]]
        spread += abs(scale) * given.spread
        loose += given.loose
        for a, c in given.terms:
            terms[a] = terms.get(a, 0) + c * scale
            held[a] = dict(given.held).get(a, 1) * (dict(form.held).get(axis, 1) if c == 1 else 1)
    return _form(terms, spread, loose, held)


def united(a: Uses, b: Uses) -> Uses:
    return {pattern: a.get(pattern, frozenset()) | b.get(pattern, frozenset()) for pattern in a | b}


@lru_cache(4096)
def axes_in(pattern: Pattern) -> frozenset[int]:
    return frozenset(axis for form in pattern for axis in (*form.loose, *dict(form.terms)))


def distinct(pattern: Pattern, offsets: frozenset[Offsets], unrolled: Iterable[tuple[int, int, int]]) -> int:
    """How many different accesses there are once each (axis, copies, step) is unrolled."""
    if len(offsets) == 1 and all(len(form.terms) < 2 and not form.loose and not form.held for form in pattern):
        used = axes_in(pattern)
        return prod([copies for axis, copies, _ in unrolled if axis in used])
    factor = 1
    for axis, copies, step in unrolled:
        if any(axis in form.loose for form in pattern) and not any(form.step(axis) for form in pattern):
            factor *= min(copies, prod([form.spread + 1 for form in pattern if axis in form.loose]))
        elif (run := held_for(pattern, axis)) > step and len(offsets) == 1:
            factor *= -(-copies * step // run)
        elif any(move := [form.step(axis) * step for form in pattern]):
            offsets = frozenset(
                tuple([o + m * n for o, m in zip(offset, move)]) for offset in offsets for n in range(copies)
            )
    return len(offsets) * factor


class Reach(NamedTuple):
    """The accesses of one pattern, with the least and greatest offset in each dimension."""

    array: Array
    pattern: Pattern
    low: Offsets
    high: Offsets

    @staticmethod
    def of(array: Array, pattern: Pattern, offsets: frozenset[Offsets]) -> Reach:
        columns = list(zip(*offsets))
        high = tuple(max(column) + form.spread for column, form in zip(columns, pattern))
        return Reach(array, pattern, tuple(map(min, columns)), high)

    def image(self, box: Box) -> Box:
        result = []
        for form, lo, hi in zip(self.pattern, self.low, self.high):
            for axis, c in form.terms:
                first, last = box[axis]
                lo, hi = (lo + c * first, hi + c * last) if c > 0 else (lo + c * last, hi + c * first)
            result.append((int(lo // 1), int(hi // 1)))
        return tuple(result)

    def touched(self, extents: Sequence[int]) -> list[int]:
        """How many places of each dimension a box of `extents` touches."""
        result = []
        for form, lo, hi, size in zip(self.pattern, self.low, self.high, self.array.shape):
            width = hi - lo
            if form.spread:
                width += min(form.spread, prod([extents[axis] for axis in form.loose]) - 1) - form.spread
            for axis, c in form.terms:
                width += abs(c) * (extents[axis] - 1)
            result.append(int(width) + 1 if width < size else size)
        return result
