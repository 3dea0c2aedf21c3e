"""Storage folding: a window keeps only the elements that are still needed.

Rows take turns in their slots, by an index modulo the window. Where that would put a `%` in an innermost loop, or
registers were asked for, the surviving values move along instead and the indices stay fixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import cast

from tir.analysis.accesses import Access, accesses, shared_depth
from tir.analysis.answers import PROVED
from tir.analysis.bounds import holds
from tir.analysis.regions import Interval, bounding_box
from tir.analysis.sources import self_contained
from tir.analysis.windows import greatest, live_span, span_behind, stepped
from tir.codegen.passes.checks import without_checks
from tir.codegen.passes.compact import fitted
from tir.codegen.passes.narrow import find_loop, with_loop
from tir.codegen.passes.nests import with_body
from tir.codegen.passes.rebuild import guarded
from tir.ir import build
from tir.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Load
from tir.ir.index import Linear, at_least_zero, linear, simplify
from tir.ir.stmt import Allocate, Block, Body, For, Func, LoopKind, Stmt, Store, loop_var
from tir.ir.visit import allocated_buffers, loaded_buffers, reallocate, redirect, stored_buffers, transform

_LARGEST_WINDOW = 1 << 16
_MOST_MOVES = 64  # In one step, unless registers were asked for or the step computes as many.
_MOST_REGISTERS = 1024
_MOST_STEPS = 4  # Of different lengths, each of which has its own moves.


@dataclass(frozen=True)
class Front:
    """In each iteration of the loop at `depth`, the furthest index that is computed in `dim`, times `sign`."""

    depth: int
    dim: int
    sign: int
    at: Linear


@dataclass
class Window:
    """A buffer that has a storage level, and what lowering has made of it."""

    buffer: Buffer
    in_registers: bool
    storage_depth: int
    compute_depth: int
    depths: list[int] = field(default_factory=list)  # Of the loops that reuse earlier iterations' values.
    fronts: list[Front] = field(default_factory=list)
    box: list[Interval] = field(default_factory=list)  # What one run of the first of those loops writes.
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def slid_along(self, depth: int, box: list[Interval]) -> None:
        self.box = self.box or box
        self.depths.append(depth)


def folded(func: Func, windows: Sequence[Window]) -> Func:
    for window in windows:
        func = _fold(func, window)
    return func


def _fold(func: Func, window: Window) -> Func:
    buffer = window.buffer
    group = accesses(without_checks(func), buffer)
    if buffer in func.params:
        window.note("it is not folded, since it is the caller's array")
    if buffer in func.params or not any(access.is_write for access in group):
        return func
    loops, shared = group[0].loops, min(shared_depth(*group), window.compute_depth)
    depth = min([shared, *window.depths])
    while not window.depths and depth > window.storage_depth and self_contained(group, depth) is not PROVED:
        depth -= 1
    if depth == shared:
        if window.depths:
            window.note("it is not folded, since it is read after the loop")
        elif depth > window.storage_depth and _is_a_few_scalars(group, depth):
            (root,) = reallocate((func.root,), buffer, replace(buffer, scope="register"))
            return replace(func, root=cast(Block, root))
        return func
    # Code that never runs has no accesses, but must still be in the scope of the allocation.
    elsewhere = with_loop(func, loops[depth].var, ()).root
    if buffer in (*allocated_buffers(loops[depth]), *loaded_buffers(elsewhere), *stored_buffers(elsewhere)):
        return func
    box = window.box or bounding_box(group, depth, guarded=True)
    known = {*func.sizes, *(loop.var for loop in loops[:depth])}
    fits = [fitted(dim, side, loops[:depth], known) for dim, side in zip(buffer.dims, box)]
    origins, dims = [origin for origin, _ in fits], [size for _, size in fits]
    cyclic: set[int] = set()
    shift = _shift(window, group, dims, loops[depth:shared])
    if shift:
        front, size = shift.front, shift.size
        origins[front.dim] = (front.at - (size - 1) if front.sign > 0 else -front.at).expr
        dims[front.dim] = Const(size)
        window.note(f"dimension {front.dim} is a window of {size}, whose values move along")
    for dim in range(0 if shift else len(dims)):
        if slots := _cycle(window, group, dim, range(depth, shared), dims[dim]):
            cyclic.add(dim)
            origins[dim], dims[dim] = ZERO, Const(slots)
            window.note(f"dimension {dim} is folded to {slots}")
    if not shift and not cyclic:
        window.note("it is not folded, since no smaller window holds all that is still needed")

    def indices(old: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(build.floormod(i, dims[d]) if d in cyclic else build.sub(i, origins[d]) for d, i in enumerate(old))

    new = replace(buffer, dims=tuple(dims), scope="register" if shift else buffer.scope)
    func = with_loop(_undeclared(func, buffer), loops[depth].var, (Allocate(new), find_loop(func, loops[depth].var)))
    func = with_body(func, redirect(func.root.body, buffer, new, indices))
    if shift:
        loop = find_loop(func, loops[shift.front.depth].var)
        func = with_loop(func, loop.var, (replace(loop, body=_moves(new, shift) + loop.body),))
    return func


def _is_a_few_scalars(group: list[Access], depth: int) -> bool:
    """Is the buffer computed for one element of its consumers at a time? Then it stays so, whatever lowering widens."""
    if any(loop.length != 1 for access in group if not access.is_write for loop in access.loops[depth:]):
        return False
    return prod(side.extent.hi for side in bounding_box(group, depth)) <= _MOST_MOVES


def _undeclared(func: Func, buffer: Buffer) -> Func:
    def rule(stmt: Stmt) -> Stmt | Body | None:
        if isinstance(stmt, Block) and buffer in stmt.allocs:
            return replace(stmt, allocs=tuple(other for other in stmt.allocs if other is not buffer))
        return () if isinstance(stmt, Allocate) and stmt.buffer is buffer else None

    return replace(func, root=cast(Block, transform((func.root,), rule, lambda s: buffer in allocated_buffers(s))[0]))


def _cycle(window: Window, group: list[Access], dim: int, depths: range, extent: Expr) -> int | None:
    """The number of slots in which a dimension's elements can take turns, if that is fewer than it has."""
    loops = [loop.var for loop in group[0].loops[depths.start : depths.stop]]
    if extent.hi < 2 or all(access.indices[dim].vars.isdisjoint(loops) for access in group):
        return None
    for sign in [front.sign for front in window.fronts if front.dim == dim][:1] or (1, -1):
        if size := live_span(group, dim, depths, sign, min(extent.hi - 1, _LARGEST_WINDOW)):
            return size
    return None


@dataclass(frozen=True)
class _Shift:
    """A window of `size` that ends at `front`. It moves by one of `steps` where that one's condition holds."""

    front: Front
    size: int
    steps: dict[int, Expr]


def _shift(window: Window, group: list[Access], dims: list[Expr], loops: Sequence[For]) -> _Shift | None:
    """How the values move along as `loops` run, if that is how the buffer is best folded."""
    front = window.fronts[-1] if window.fronts else None
    if front and front.depth < shared_depth(*group) and (window.in_registers or _is_innermost(group, front.dim)):
        loops = [loop for loop in loops if loop in group[0].loops[: front.depth + 1]]
        rows = prod(dim.hi for number, dim in enumerate(dims) if number != front.dim)
        limit = min(dims[front.dim].hi, _LARGEST_WINDOW)
        size = span_behind(group, front.dim, front.at, front.sign, limit)
        if size and (steps := _steps(front, loops, size)) is not None:
            least = min(steps, default=0)
            if rows * (size - least) <= (_MOST_REGISTERS if window.in_registers else max(_MOST_MOVES, rows * least)):
                return _Shift(front, size, steps)
    if window.in_registers:
        window.note("it is not in registers, which need a small window that advances in steady steps")
    return None


def _advance(front: Front, loops: Sequence[For]) -> tuple[Linear, Expr] | None:
    """How far the front has come since the last iteration of a nest, and the condition that there was one.

    None unless that is proved never to be backwards.
    """
    if any(inner not in outer.body or inner.extent.lo < 1 for outer, inner in pairwise(loops)):
        return None
    step: Expr | None = None
    for depth, loop in enumerate(loops):
        last = front.at
        for inner in reversed(loops[depth + 1 :]):
            last = last.substitute({inner.var: build.sub(inner.end, 1)})
        if loop.var.lo != loop.var.hi:
            moved = (front.at - stepped(last, loop.var, -1)).expr
            step = moved if step is None else build.select(build.lt(loop.start, loop.var), moved, step)
    step = step or ZERO
    later = build.any_of(build.lt(loop.start, loop.var) for loop in loops)
    within = [part for loop in loops for part in (build.le(loop.start, loop.var), build.lt(loop.var, loop.end))]
    known = simplify(build.all_of([later, *within]))
    return (linear(step), known) if holds(build.le(0, step), build.conjuncts(known)) else None


def _steps(front: Front, loops: Sequence[For], size: int) -> dict[int, Expr] | None:
    """The steps after which some value survives. None if there are too many kinds."""
    if not (advance := _advance(front, loops)):
        return None
    step, known = advance
    given = build.conjuncts(known)
    most = greatest(step, given, 0, _LARGEST_WINDOW)
    if most is not None and holds(at_least_zero(step - most), given):
        return {most: TRUE} if most else {}  # Moving unwritten values in the first iteration does no harm.
    lengths = range(1, size if most is None else min(size, most + 1))
    return {n: build.eq(step.expr, n) for n in lengths} if len(lengths) <= _MOST_STEPS else None


def _is_innermost(group: list[Access], dim: int) -> bool:
    """Does an innermost loop change the index?"""
    lasts = [(access, [loop.var for loop in access.loops if loop.length != 1][-1:]) for access in group]
    return any(not access.indices[dim].vars.isdisjoint(last) for access, last in lasts)


def _moves(buffer: Buffer, shift: _Shift) -> Body:
    """Moves the values that survive a step to their new slots, the hindmost first."""
    along, sign = shift.front.dim, shift.front.sign
    moves: list[Stmt] = []
    for step, condition in shift.steps.items():
        extents = [Const(shift.size - step) if dim == along else extent for dim, extent in enumerate(buffer.dims)]
        slots = [loop_var("slot", extent) for extent in extents]
        to = [build.sub(shift.size - 1, var) if dim == along and sign < 0 else var for dim, var in enumerate(slots)]
        source = [build.add(index, step * sign) if dim == along else index for dim, index in enumerate(to)]
        body: Body = (Store(buffer, tuple(to), Load(buffer, tuple(source))),)
        for var, extent in zip(slots[::-1], extents[::-1]):
            body = (For(var, extent, body, LoopKind.UNROLLED),)
        moves += guarded(condition, body) if step < shift.size else ()
    return tuple(moves)
