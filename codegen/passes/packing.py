"""Computes an operand once, into a dense temporary, where enclosing loops would gather the same values many times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from tir.analysis.bounds import holds, upper_bound
from tir.analysis.inverse import determined
from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import (
    accumulated,
    extra_moves,
    has_loop,
    is_innermost,
    is_lazy,
    lanes_for,
    nested,
    usual_extent,
)
from tir.codegen.passes.rebuild import Rebuilder, guarded, with_replaced
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import Buffer, Const, Expr, Load, Var
from tir.ir.index import linear
from tir.ir.stmt import Allocate, Body, Check, For, Let, LoopKind, Stmt, Store
from tir.ir.visit import (
    allocated_buffers,
    free_vars,
    loads_in,
    map_bodies,
    own_exprs,
    postorder,
    stored_buffers,
    substitute,
)

_LEAST_REUSE = 8
_LEAST_REUSE_IN_A_TASK = 32
_LEAST_MOVES = 4
_LONGEST_TILE = 1 << 12


@unless_small
def pack_gathers(body: Body, target: Target) -> Body:
    return with_copies(body, target, _packed)


def _packed(loop: For, site: Site) -> Body | None:
    if loop.kind is not LoopKind.VECTORIZED or not is_innermost(loop):
        return None
    lanes, site = min(lanes_for(loop, site.target), usual_extent(loop)), site.entering([loop])
    result: Body = (loop,)
    for load in postorder(*[e for stmt in loop.body for e in own_exprs(stmt)], enter=lambda e: not is_lazy(e)):
        if isinstance(load, Load) and extra_moves(load, loop.var, lanes) >= _LEAST_MOVES:
            depth = site.depth_of_copy(load, modest=True)
            if depth is not None:
                result = with_replaced(result, load, site.copy(f"{load.buffer.name}_packed", load, depth, loop.var))
    return result


def with_copies(body: Body, target: Target, change: Callable[[For, Site], Body | None]) -> Body:
    """`change` gets each loop, outermost first, and gives its replacement or None."""
    sizes = frozenset[Var]().union(*map(free_vars, body)).difference(s.var for s in body if isinstance(s, Let))

    def visit(body: Body, loops: tuple[For, ...] = (), fronts: tuple[list[Stmt], ...] = ()) -> Body:
        if any(isinstance(stmt, Check) for stmt in body):
            loops, fronts = (), ()
        result: list[Stmt] = []
        for stmt in body:
            if not isinstance(stmt, For):
                result.append(map_bodies(stmt, visit) if has_loop(stmt) else stmt)
                continue
            site = Site(target, sizes, loops, (*fronts, []))
            new = change(stmt, site)
            if new is None:
                inner = visit(stmt.body, (*loops, stmt), site.fronts)
                new = (stmt if inner == stmt.body else replace(stmt, body=inner),)
            result += (*site.fronts[-1], *new)
        return tuple(result)

    return visit(body)


@dataclass(frozen=True)
class Site:
    """Code that each iteration of `loops` is sure to reach. Copies go to `fronts`, which run before the first few."""

    target: Target
    sizes: frozenset[Var]
    loops: tuple[For, ...]
    fronts: tuple[list[Stmt], ...]

    def entering(self, nest: Sequence[For]) -> Site:
        return replace(self, loops=(*self.loops, *nest))

    def reuse(self, value: Expr, depth: int = 0) -> int:
        moving = self._moving(value, depth)
        return prod(usual_extent(loop) for loop in self.loops[depth:] if loop not in moving)

    def depth_of_copy(self, value: Expr, modest: bool) -> int | None:
        """Before which loop a copy serves most often, if one repays itself. A `modest` one is small and unshared."""
        if any(index.has_load for load in loads_in(value) for index in load.indices):
            return None
        found = [depth for depth in range(len(self.fronts)) if self._repays(value, depth, modest)]
        for depth in found:  # With one task each, threads do best to fill their own caches.
            tasks = [loop for loop in self.loops[found[0] : depth] if loop.kind is LoopKind.PARALLEL]
            if tasks and usual_extent(tasks[0]) <= self.target.cores:
                return depth if self.reuse(value, depth) >= _LEAST_REUSE_IN_A_TASK else found[0]
        return next(iter(found), None)

    def _repays(self, value: Expr, depth: int, modest: bool) -> bool:
        top, inside = self.loops[depth], self.loops[depth:]
        moving, sources = self._moving(value, depth), loads_in(value)
        size = prod(loop.extent.hi for loop in moving) * value.dtype.bytes
        # Outside a short reduction a copy serves no more often, but leaves the tile's nest whole.
        is_early = top in moving and depth + 1 < len(self.fronts)
        if is_early and not (accumulated(top) and size <= self.target.caches[0] // 2):
            return False
        if self.reuse(value, depth) < _LEAST_REUSE:
            return False
        if any(load.buffer in stored_buffers(top) or load.buffer in allocated_buffers(top) for load in sources):
            return False
        known, bounds = free_vars(top).union(k.var for k in inside), [e for k in inside for e in own_exprs(k)]
        if not all(expr.vars <= known for expr in (value, *bounds)) or any(bound.has_load for bound in bounds):
            return False
        if modest and any(loop.kind is LoopKind.PARALLEL for loop in inside):
            return False
        if size > self.target.caches[1] // 2:
            # Then it must be no larger than its source.
            if modest or not self.can_allocate(moving):
                return False
            if len(determined([linear(i) for i in sources[0].indices], [loop.var for loop in moving])) < len(moving):
                return False
        return self._all_start([loop for loop in inside if loop not in moving], quick=modest)

    def _all_start(self, loops: list[For], quick: bool) -> bool:
        """Do they reach their first iterations, whatever the others do? Else a copy would read more than they do."""
        facts = [t for k in self.loops if k not in loops for t in (build.le(k.start, k.var), build.lt(k.var, k.end))]
        firsts: dict[Var, Expr] = {}
        for loop in loops:
            if loop.extent.lo < 1 and not holds(build.lt(0, substitute(loop.extent, firsts)), facts, quick):
                return False
            firsts[loop.var] = substitute(loop.start, firsts)
        return True

    def _moving(self, value: Expr, depth: int, kept: Sequence[For] = ()) -> list[For]:
        """The loops on which a value depends, and those on which their bounds do."""
        needed, found = set(value.vars), []
        for loop in reversed(self.loops[depth:]):
            if loop.var in needed or loop in kept:
                needed.update(loop.start.vars, loop.extent.vars)
                found.append(loop)
        return found[::-1]

    def can_allocate(self, loops: Sequence[For]) -> bool:
        """Is the size of an array over these loops known when the kernel is called?"""
        return all(self._dim(loop).vars <= self.sizes for loop in loops)

    def _dim(self, loop: For) -> Expr:
        bound = linear(build.maximum(upper_bound(linear(loop.extent), self.loops).expr, 1)).expr
        is_short = loop.extent.hi <= (_LONGEST_TILE if bound.vars <= self.sizes else self.target.caches[1])
        return Const(max(loop.extent.hi, 1)) if is_short else bound

    def copy(self, name: str, value: Expr, depth: int, last: Var) -> Load:
        """Where `value` is kept from the loop at `depth` on. Neighbours there differ in `last`."""
        moving = self._moving(value, depth)
        element = self._element(name, value, sorted(moving, key=lambda loop: loop.var is last))
        nest = [loop if loop.var is last and loop.kind is LoopKind.VECTORIZED else _plain(loop) for loop in moving]
        self._fill(element, depth, nest, (Store(element.buffer, element.indices, value),))
        return element

    def total(self, name: str, value: Expr, depth: int, terms: Sequence[For]) -> Load:
        """The same for the sum of `value` over some of the loops."""
        moving = [loop for loop in self._moving(value, depth, terms) if loop not in terms]
        at = self._element(name, value, moving)
        first, update = (Store(at.buffer, at.indices, new) for new in (Const(0, at.dtype), build.add(at, value)))
        self._fill(at, depth, list(map(_plain, moving)), (first, *nested(list(map(_plain, terms)), (update,))))
        return at

    def _element(self, name: str, value: Expr, moving: Sequence[For]) -> Load:
        buffer = Buffer(name, tuple(map(self._dim, moving)), value.dtype)
        return Load(buffer, tuple((linear(loop.var) - linear(loop.start)).expr for loop in moving))

    def _fill(self, element: Load, depth: int, nest: list[For], body: Body) -> None:
        if nest[1:] and any(loop.kind is LoopKind.PARALLEL for loop in self.loops[depth:]):
            nest[0] = replace(nest[0], kind=LoopKind.PARALLEL)
        # A total may be needed where no copy was found safe, and must not read for a nest that is empty.
        empty = [loop for loop in self.loops[depth:] if loop.extent.lo < 1 and depth + 1 == len(self.fronts)]
        runs = build.all_of(build.lt(0, loop.extent) for loop in empty)
        self.fronts[depth].extend([Allocate(element.buffer), *Rebuilder().body(guarded(runs, nested(nest, body)))])


def _plain(loop: For) -> For:
    return replace(loop, kind=LoopKind.SERIAL, annotations={})
