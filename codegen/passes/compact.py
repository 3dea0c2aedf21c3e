"""Allocates each temporary inside the innermost loop to which it is private, at the size used there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tir.analysis.accesses import Access, accesses
from tir.analysis.answers import PROVED
from tir.analysis.bounds import holds, upper_bound
from tir.analysis.context import depends_on_data
from tir.analysis.regions import Interval, bounding_box
from tir.analysis.sources import self_contained
from tir.analysis.windows import greatest
from tir.codegen.passes.checks import without_checks
from tir.codegen.passes.nests import full_extent
from tir.codegen.passes.rebuild import relocated
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import ZERO, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, at_least_zero, constant, linear
from tir.ir.stmt import Allocate, Block, For, Func, Stmt, Store
from tir.ir.visit import allocated_buffers, children, loads_in, own_exprs, transform, walk

_LARGEST_TILE = 1 << 20  # A larger constant extent comes from the limit on a size, which is no size to allocate.


@dataclass(frozen=True)
class _Placement:
    buffer: Buffer
    origin: tuple[Expr, ...]  # The old indices of the new buffer's first element.
    loop: Var | None  # None if it stays with its block.

    def indices(self, old: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(index if first is ZERO else build.sub(index, first) for index, first in zip(old, self.origin))


def compact_buffers(func: Func, target: Target) -> Func:
    statements = list(walk(func.root))
    temporaries = [buffer for stmt in statements if isinstance(stmt, Block) for buffer in stmt.allocs]
    unchecked = without_checks(func)
    around: dict[Buffer, tuple[Var, ...]] = {}
    _note_loops_around(func.root, (), around)
    sizes, used = func.sizes, [buffer for buffer in temporaries if buffer in around]
    plans = {b: plan for b in used if (plan := _placement(b, accesses(unchecked, b), len(around[b]), sizes))}
    if not plans:
        return func
    homes: dict[Var | None, list[Stmt]] = {}
    for plan in plans.values():
        homes.setdefault(plan.loop, []).append(Allocate(plan.buffer))

    def place(buffer: Buffer, indices: tuple[Expr, ...]) -> Load | None:
        plan = plans.get(buffer)
        return Load(plan.buffer, plan.indices(indices)) if plan else None

    def rule(stmt: Stmt) -> Stmt:
        stmt = relocated(stmt, place)
        if isinstance(stmt, For) and stmt.var in homes:
            return replace(stmt, body=(*homes[stmt.var], *stmt.body))
        if isinstance(stmt, Block):
            kept = [plans[b].buffer if b in plans else b for b in stmt.allocs if b not in plans or not plans[b].loop]
            return replace(stmt, allocs=tuple(kept), reads=None, writes=None, storage=None)
        return stmt

    (root,) = transform((func.root,), rule)
    assert isinstance(root, Block)
    return replace(func, root=root)


def _note_loops_around(stmt: Stmt, loops: tuple[Var, ...], around: dict[Buffer, tuple[Var, ...]]) -> None:
    """Finds the loops that hold every mention of each buffer, even one in code that can never run."""
    mentioned = [load.buffer for load in loads_in(*own_exprs(stmt))]
    for buffer in mentioned + ([stmt.buffer] if isinstance(stmt, Store) else []):
        around[buffer] = tuple(var for var, other in zip(loops, around.get(buffer, loops)) if var is other)
    for child in children(stmt):
        _note_loops_around(child, (*loops, stmt.var) if isinstance(stmt, For) else loops, around)


def _placement(buffer: Buffer, group: list[Access], depth: int, sizes: list[Var]) -> _Placement | None:
    if not any(access.is_write for access in group):
        return None
    loops = group[0].loops
    declared = sum(buffer in allocated_buffers(loop) for loop in loops)
    while depth > declared and not _is_private(group, depth):
        depth -= 1
    # Where a temporary is private, what is read lies within what is written.
    used = [access for access in group if access.is_write] if depth > declared else group
    known = {*sizes, *(loop.var for loop in loops[:depth])}
    parts = [
        fitted(dim, interval, loops[:depth], known)
        for dim, interval in zip(buffer.dims, bounding_box(used, depth, guarded=True))
    ]
    origin, dims = tuple(first for first, _ in parts), tuple(size for _, size in parts)
    if depth == declared and dims == buffer.dims:
        return None
    return _Placement(replace(buffer, dims=dims), origin, loops[depth - 1].var if depth > declared else None)


def _is_private(group: list[Access], depth: int) -> bool:
    """z3 is spared the loops that plainly carry a value: those along which an element is updated in place."""
    if self_contained(group, depth, quick=True) is PROVED:
        return True
    var, first = group[0].loops[depth - 1].var, group[0]
    only_in_init = first.context.in_init and var.lo != var.hi and not any(var in i.vars for i in first.indices)
    if only_in_init and any(var in guard.vars and build.is_op(guard, Op.EQ) for guard in first.guards):
        return False
    return self_contained(group, depth) is PROVED


def fitted(dim: Expr, used: Interval, outer: Sequence[For], known: set[Var]) -> tuple[Expr, Expr]:
    """(origin, extent) of one dimension. It stays whole unless a smaller extent serves every iteration."""
    if depends_on_data(used.lo.expr) or not used.lo.vars <= known or not used.hi.vars <= known:
        return ZERO, dim
    extent = _largest(used.extent, outer)
    if extent.hi < 1:
        extent = constant(1)
    if dim.vars and extent.lo > _LARGEST_TILE:
        return ZERO, dim
    if holds(at_least_zero(extent - linear(dim)), quick=True) or (extent.terms and extent.lo < 1 and extent.hi > 4096):
        return ZERO, dim
    return used.lo.expr, extent.expr if extent.lo >= 1 else Const(extent.hi)


def _largest(extent: Linear, outer: Sequence[For]) -> Linear:
    """An upper bound in terms of the sizes. A tile cut off at an edge counts as whole."""
    if extent.terms:
        full = full_extent(For(Var("tile"), extent.expr, ()))
        if full and holds(at_least_zero(-extent + full[0]), quick=True):
            return constant(full[0])
    bound = upper_bound(extent, outer)
    # Where both ends move, as with clamped or divided indices, bounding each by itself is far too loose.
    if sum(any(loop.var in atom.vars for loop in outer) for atom in extent.terms) > 1:
        return bound if (most := greatest(extent, (), 1, min(bound.hi, 4096))) is None else constant(most)
    return bound
