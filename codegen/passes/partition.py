"""Parts the steady state from borders and tails, so that tiles are whole there, and clamps and padding tests vanish."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import gcd

from tir.analysis.bounds import lower_bound, upper_bound
from tir.analysis.regions import span
from tir.analysis.strides import step
from tir.codegen.passes.effort import by_effort, unless_small
from tir.codegen.passes.nests import (
    BORDER,
    accumulated,
    full_extent,
    has_loop,
    is_extreme,
    is_innermost,
    lanes_for,
    usual_extent,
    weight,
)
from tir.codegen.passes.rebuild import Rebuilder, guarded, narrowed, over
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import COMPARISONS, FALSE, TRUE, Apply, Const, Expr, Op, Var
from tir.ir.index import Linear, at_least_zero, constant, linear
from tir.ir.stmt import Body, For, If, Let, LoopKind, Stmt, cached_fact
from tir.ir.visit import children, free_vars, map_bodies, own_exprs, postorder, transform, walk

_MAX_COPIES = 8  # Of any statement, from cutting off partial tiles.
_MAX_WEIGHT = 4000  # Of the code that is copied.
_SHORT = 12
_SHORT_VECTORS = 8
_LARGE_SIZE = 4096


@dataclass
class _SteadyState:
    """Where all `forms` are at least 0, each key of `assumed` equals its value."""

    forms: list[Linear] = field(default_factory=list)
    assumed: dict[Expr, Expr] = field(default_factory=dict)

    def require(self, form: Linear) -> None:
        """Of forms that differ by a constant, only the strongest is kept."""
        if form.lo < 0:
            alike = [other.const for other in self.forms if other.terms == form.terms]
            self.forms = [other for other in self.forms if other.terms != form.terms]
            self.forms.append(Linear(form.terms, min([form.const, *alike])))

    @property
    def condition(self) -> Expr:
        return build.all_of(map(at_least_zero, self.forms))


def _chosen(extreme: Expr, side: Expr) -> Linear:
    """The form that is at least 0 where a min or max equals `side`."""
    other = extreme.args[extreme.args[0] is side]
    return (linear(other) - linear(side)) * (1 if build.is_op(extreme, Op.MIN) else -1)


def _split(loop: For, steady: _SteadyState, edge: Body, granule: int = 1) -> tuple[Body, Body, Body]:
    """The iterations before, in and after the steady state, which lasts whole granules. The others run `edge`."""
    start, end = linear(loop.start), linear(loop.end)
    bounds = narrowed(span(loop.start, loop.extent), loop.var, steady.forms)
    first = start + (bounds.lo - start + (granule - 1)) // granule * granule
    count = linear(build.maximum(((bounds.hi + 1 - first) // granule).expr, 0)) * granule
    border = replace(loop, body=edge, annotations={**loop.annotations, BORDER: 1})
    before = over(border, start, linear(build.minimum(first.expr, end.expr)) - start)
    return before, over(loop, first, count, steady.assumed), over(border, first + count, end - first - count)


def _can_split(loop: For, steady: _SteadyState) -> bool:
    """Threads would wait for each other between the parts of a parallel loop, so that one branches instead."""
    return loop.kind is not LoopKind.PARALLEL and all(step(form, loop.var) for form in steady.forms)


@unless_small
def separate_partial_tiles(body: Body, target: Target) -> Body:
    """Gives the whole tiles code of their own, in which the loops that will be unrolled have constant extents."""
    result: list[Stmt] = []
    for stmt in body:
        result += _whole_tiles((stmt,), None, target, _MAX_COPIES, []) if has_loop(stmt) else (stmt,)
    return tuple(result)


@cached_fact
def _has_reduction(stmt: Stmt) -> bool:
    return (isinstance(stmt, For) and bool(accumulated(stmt))) or any(map(_has_reduction, children(stmt)))


@cached_fact
def _has_ragged_loop(stmt: Stmt) -> bool:
    return (isinstance(stmt, For) and stmt.length is None) or any(map(_has_ragged_loop, children(stmt)))


def _ragged_tiles(body: Body, target: Target, reducing: bool) -> Iterator[dict[Expr, Expr]]:
    """For each loop that should have a constant extent, the sides of its mins and maxes that give it one."""
    for stmt in filter(_has_ragged_loop, body):
        if isinstance(stmt, For) and stmt.length is None and (full := full_extent(stmt)):
            if stmt.kind is LoopKind.VECTORIZED:
                most = (target.registers if reducing else _SHORT_VECTORS) * lanes_for(stmt, target)
            else:
                most = 32 if stmt.kind is LoopKind.UNROLLED or (reducing and not _has_reduction(stmt)) else 0
            if full[0] <= most:
                yield full[1]
        yield from _ragged_tiles(
            children(stmt), target, reducing or (isinstance(stmt, For) and bool(accumulated(stmt)))
        )


def _whole_tile_state(body: Body, var: Var | None, target: Target, done: list[Linear], reducing: bool) -> _SteadyState:
    """For one dimension whose edge depends on `var`, and on nothing that is bound in `body`."""
    steady = _SteadyState()
    known = frozenset[Var]().union(*map(free_vars, body)).difference(s.var for s in body if isinstance(s, Let))
    for sides in _ragged_tiles(body, target, reducing):
        forms = {atom: _chosen(atom, side) for atom, side in sides.items()}
        for atom, form in forms.items():
            if not atom.vars <= known or (var is not None and var not in form.vars) or form.hi < 0:
                continue
            same_edge = not steady.forms or form.terms in (steady.forms[0].terms, (-steady.forms[0]).terms)
            if same_edge and not any(form.terms == other.terms for other in done):
                steady.require(form)
                steady.assumed[atom] = sides[atom]
    return steady


def _whole_tiles(
    body: Body, var: Var | None, target: Target, copies: int, done: list[Linear], reducing: bool = False
) -> Body:
    """Branches on the edges that `var` decides, in the body of its loop, and then goes on to the loops inside."""
    if copies < 2 or not any(map(_has_ragged_loop, body)):
        return body
    steady = _whole_tile_state(body, var, target, done, reducing)
    if steady.assumed and sum(map(weight, body)) * 2 <= _MAX_WEIGHT:
        versions = Rebuilder(assumed=steady.assumed).body(body), _with_known_remainders(body, steady)
        whole, partial = (_whole_tiles(v, var, target, copies // 2, done + steady.forms, reducing) for v in versions)
        return guarded(steady.condition, whole, partial)
    return tuple(new for stmt in body for new in _whole_tiles_in(stmt, target, copies, done, reducing))


def _whole_tiles_in(stmt: Stmt, target: Target, copies: int, done: list[Linear], reducing: bool) -> Body:
    if isinstance(stmt, If):
        return (
            map_bodies(stmt, lambda b: tuple(n for s in b for n in _whole_tiles_in(s, target, copies, done, reducing))),
        )
    if not isinstance(stmt, For) or not any(map(_has_ragged_loop, stmt.body)):
        return (stmt,)
    reducing = reducing or bool(accumulated(stmt))
    steady = _whole_tile_state(stmt.body, stmt.var, target, done, reducing)
    if copies < 2 or len(steady.forms) != 1 or not _can_split(stmt, steady) or weight(stmt) * 2 > _MAX_WEIGHT:
        return (map_bodies(stmt, lambda body: _whole_tiles(body, stmt.var, target, copies, done, reducing)),)
    parts = sum(_split(stmt, steady, _with_known_remainders(stmt.body, steady)), ())
    return tuple(new for part in parts for new in _within(part, target, copies // 2, done, reducing))


def _within(stmt: Stmt, target: Target, copies: int, done: list[Linear], reducing: bool) -> Body:
    if isinstance(stmt, For) and BORDER in stmt.annotations:
        return (
            map_bodies(stmt, lambda b: tuple(n for s in b for n in _whole_tiles_in(s, target, copies, done, reducing))),
        )
    return _whole_tiles_in(stmt, target, copies, done, reducing)


def _with_known_remainders(body: Body, steady: _SteadyState) -> Body:
    """Off the steady state, an extent such as `min(6, 509 - 6 * i)` can only be 5, unless the tile is empty."""
    if len(steady.forms) != 1:
        return body

    def rule(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, For):
            return None
        extent = linear(stmt.extent)
        atom = next((atom for atom in extent.terms if atom in steady.assumed), None)
        if atom is None:
            return None
        sides = sorted(atom.args, key=lambda side: side is not steady.assumed[atom])
        whole, left = (extent + (linear(side) - linear(atom)) * extent.terms[atom] for side in sides)
        if whole.terms or left - whole != steady.forms[0]:
            return None
        period, least = gcd(*left.terms.values()), max(left.lo, 1)
        values = range(least + (left.const - least) % period, whole.lo, period)
        if len(values) != 1:
            return None
        return guarded(at_least_zero(left - 1), over(stmt, linear(stmt.start), constant(values[0])))

    return Rebuilder().body(transform(body, rule))


@by_effort
def separate_borders(body: Body, target: Target, small: bool) -> Body:
    """Splits the innermost long loops where the clamps and tests inside them change."""
    return _without_borders(body, (), target, small)


def _without_borders(body: Body, outer: tuple[For, ...], target: Target, small: bool) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if not has_loop(stmt) or not _has_test(stmt):
            result.append(stmt)
        elif not isinstance(stmt, For):
            result.append(map_bodies(stmt, lambda inner: _without_borders(inner, outer, target, small)))
        else:
            whole = _is_short(stmt, target) or (small and stmt.kind is not LoopKind.VECTORIZED)
            tests = [] if whole else list(_tests(stmt.body, (), is_innermost(stmt), target))
            loop = replace(stmt, body=_without_borders(stmt.body, (*outer, stmt), target, small))
            result += _partitioned(loop, dict.fromkeys(tests), outer, target) if tests else (loop,)
    return tuple(result)


@cached_fact
def _own_tests(stmt: Stmt) -> list[Apply]:
    """The comparisons, mins and maxes of indices in a statement's own expressions, operands first."""
    nodes = [] if isinstance(stmt, For) else postorder(*own_exprs(stmt), enter=lambda e: e.vars)
    tests = [e for e in nodes if isinstance(e, Apply) and (e.op in COMPARISONS or is_extreme(e))]
    return [test for test in tests if test.args[0].dtype is INDEX and not test.has_load]


@cached_fact
def _has_test(stmt: Stmt) -> bool:
    return bool(_own_tests(stmt)) or any(map(_has_test, children(stmt)))


def _is_short(loop: For, target: Target) -> bool:
    """Is it part of a tile, which is best kept whole?"""
    if loop.kind is LoopKind.VECTORIZED:
        moving = any(loop.var in test.vars for stmt in walk(loop) for test in _own_tests(stmt))
        most = (4 if moving else target.registers // 2) * lanes_for(loop, target)
        return usual_extent(loop) <= most and full_extent(loop) is not None
    if accumulated(loop) and not is_innermost(loop):
        return True
    return usual_extent(loop) <= (32 if loop.kind is LoopKind.UNROLLED else _SHORT)


def _tests(body: Body, inner: tuple[For, ...], hot: bool, target: Target) -> Iterator[tuple[Apply, tuple[For, ...]]]:
    """The tests in innermost code that only short loops surround, with those loops."""
    for stmt in filter(_has_test, body):
        if not isinstance(stmt, For):
            yield from ((test, inner) for test in (_own_tests(stmt) if hot else ()))
            yield from _tests(children(stmt), inner, hot, target)
        elif _is_short(stmt, target):
            yield from _tests(stmt.body, (*inner, stmt), hot or is_innermost(stmt) or bool(accumulated(stmt)), target)


def _partitioned(
    loop: For, tests: Iterable[tuple[Apply, tuple[For, ...]]], outer: tuple[For, ...], target: Target
) -> Body:
    assumed: dict[Expr, Expr] = {}
    moving, fixed = _SteadyState([], assumed), _SteadyState()
    known = free_vars(loop) | {loop.var}
    for test, inner in tests:
        outcome = _usual_outcome(test, Rebuilder(assumed=assumed), (*outer, loop, *inner))
        least = outcome and lower_bound(outcome[0], inner)
        lanes = [each.var for each in (loop, *inner) if is_innermost(each)]
        if not outcome or not least or least.hi < 0 or not least.vars <= known:
            continue
        hoists = is_extreme(test) and test.vars.isdisjoint(lanes)
        alternates = loop.var in least.vars and is_innermost(loop) and not step(least, loop.var)
        common = least.lo + least.hi >= 0 or least.hi >= _LARGE_SIZE or is_innermost(loop)
        if common and not hoists and not alternates:
            (moving if loop.var in least.vars else fixed).require(least)
            assumed[test] = outcome[1]
            if test.vars.isdisjoint(each.var for each in (loop, *inner)):
                fixed.assumed[test] = outcome[1]
    if not assumed or weight(loop) > (_MAX_WEIGHT if is_innermost(loop) else _MAX_WEIGHT // 8):
        return (loop,)
    if not moving.forms:
        fast = Rebuilder(assumed=assumed).stmt(loop)
    elif _can_split(loop, moving):
        granule = lanes_for(loop, target) if loop.kind is LoopKind.VECTORIZED else 1
        before, middle, after = _split(loop, moving, Rebuilder(assumed=fixed.assumed).body(loop.body), granule)
        if not middle:
            return (loop,)
        fast = before + middle + after
    else:
        both = _SteadyState(fixed.forms + moving.forms).condition
        return (replace(loop, body=guarded(both, Rebuilder(assumed=assumed).body(loop.body), loop.body)),)
    return guarded(fixed.condition, fast, (replace(loop, annotations={**loop.annotations, BORDER: 1}),))


def _usual_outcome(test: Apply, so_far: Rebuilder, loops: tuple[For, ...]) -> tuple[Linear, Expr] | None:
    """(form, value): in most iterations the form is at least 0, and then the test has that value."""
    a, b = (linear(so_far.expr(arg)) for arg in test.args)
    outcomes: list[tuple[Linear, Expr]]
    if test.op in (Op.EQ, Op.NE):
        apart = TRUE if test.op is Op.NE else FALSE
        outcomes = [(b - a - 1, apart), (a - b - 1, apart)]
    elif is_extreme(test):
        low, high = test.args if test.op is Op.MIN else test.args[::-1]
        outcomes = [(b - a, low), (a - b, high)]
    else:
        form = b - a - int(test.op is Op.LT)
        outcomes = [(form, TRUE), (-form - 1, FALSE)]
    form = outcomes[0][0]
    ends = lower_bound(form, loops) + upper_bound(form, loops)
    large = {var: Const(min(max(var.lo, _LARGE_SIZE), var.hi)) for var in ends.vars if var.dtype is INDEX}
    middle = ends.substitute(large)
    return None if middle.terms else outcomes[middle.const < 0]
