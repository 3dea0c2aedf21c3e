"""Gives a value to the slots of a new layout that no element takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tir.analysis.accesses import Access, accesses, writes
from tir.analysis.answers import PROVED
from tir.analysis.sources import self_contained
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, ZERO, Buffer, Expr, Op, Var
from tir.ir.index import simplify
from tir.ir.stmt import Axis, AxisKind, Block, Body, For, Func, Stmt, Store, loop_var
from tir.ir.visit import allocated_buffers, redirect, substitute, substitute_in, walk
from tir.schedule.edits import nest, rebind
from tir.schedule.index_map import IndexMap
from tir.schedule.site import Site, child_blocks, find_loop, site_at
from tir.schedule.slots import preimage


def padded(before: Func, after: Func, old: Buffer, new: Buffer, slots: Access, value: Any, action: str) -> Func:
    """Writers that sweep the buffer sweep the new shape instead. Failing that, a new block fills the spare slots."""
    padding = _Padding.of(new, slots, value, action)
    if padding.taken is TRUE:
        return after
    written = writes(before, old)
    if not written:
        # The caller pads an input. Nothing here relies on it, but TVM's traces may name this block.
        promise = padding.nest(f"buffer_{new.name}_assumptions", False)
        return replace(after, root=replace(after.root, body=(*promise, *after.root.body)))
    bands = {band[0].var: band for write in written if (band := _sweep(before, write))}
    swept = after
    for var, band in bands.items():
        swept = _Padding.of(new, slots, value, action).swept(find_loop(swept, var), band)
    if bands and (not padding.value.has_load or self_contained(_in_writers(swept, new), 0) is PROVED):
        return swept
    level = 1
    while new in allocated_buffers(site_at(after, written[-1].position[:level]).node):
        level += 1
    last = site_at(after, written[-1].position[:level])
    return last.replaced(last.node, *padding.nest(f"buffer_{new.name}_padding", True))


def _in_writers(func: Func, buffer: Buffer) -> list[Access]:
    """The stores, and the loads that they make of the same buffer."""
    return [a for a in accesses(func, buffer) if isinstance(a.stmt, Store) and a.stmt.buffer is buffer]


def _sweep(func: Func, write: Access) -> list[For]:
    """The loops, one per dimension and in order, in which nothing happens but an update of each element in turn."""
    variables = [write.context.resolve(index) for index in write.node.indices]
    band = [loop for loop in write.loops if loop.var in variables]
    if not band or [(k.var, k.start, k.extent) for k in band] != [
        (var, ZERO, dim) for var, dim in zip(variables, write.buffer.dims)
    ]:
        return []
    if any(outer.body != (inner,) for outer, inner in zip(band, band[1:])) or len(child_blocks(band[:1])) > 1:
        return []
    group = [access for access in accesses(func, write.buffer) if access.under(band[0].var)]
    plain = all(_always_runs(stmt, write.buffer, variables) for stmt in walk(*band[-1].body))
    return band if plain and all(access.indices == write.indices for access in group) else []


def _always_runs(stmt: Stmt, buffer: Buffer, swept: Sequence[Expr]) -> bool:
    """Would it be harmless, and reach the stores, at a slot that is only padding?"""
    if isinstance(stmt, For):
        return stmt.extent.lo > 0 and not stmt.end.has_load and stmt.end.vars.isdisjoint(swept)
    if isinstance(stmt, Block):
        whole = [axis for axis in stmt.axes if axis.binding in swept and axis.kind is AxisKind.SPATIAL]
        others = [axis.binding for axis in stmt.axes if axis not in whole]
        apart = all(not binding.has_load and binding.vars.isdisjoint(swept) for binding in others)
        flat = all(isinstance(inner, Store) for inner in stmt.init + stmt.body)
        return apart and flat and stmt.predicate is TRUE and not stmt.allocs and not stmt.storage
    return isinstance(stmt, Store) and stmt.buffer is buffer


@dataclass(frozen=True)
class _Padding:
    buffer: Buffer
    loops: list[For]  # Over the new shape. The rest is in their variables.
    element: list[Expr]  # The old indices.
    taken: Expr
    value: Expr

    @staticmethod
    def of(buffer: Buffer, slots: Access, value: Any, action: str) -> _Padding:
        loops = [For(loop_var(f"axis{n}", dim), dim, ()) for n, dim in enumerate(buffer.dims)]
        element, taken = preimage(slots, loops, action)
        if isinstance(value, IndexMap) and len(value.indices) == 1:
            value = build.cast(buffer.dtype, value([loop.var for loop in loops])[0])
        elif isinstance(value, int | float):
            value = build.const(value, buffer.dtype)
        else:
            raise ScheduleError(f"pad_value must be a number, or a function that gives one, not {value!r:.80}")
        return _Padding(buffer, loops, list(element.values()), taken, value)

    def axes(self) -> tuple[Axis, ...]:
        return tuple(Axis(loop_var(f"v_{k.var.name}", k.extent), AxisKind.SPATIAL, k.extent, k.var) for k in self.loops)

    def nest(self, name: str, fills: bool) -> Body:
        axes = self.axes()
        store = Store(self.buffer, tuple(axis.var for axis in axes), substitute(self.value, _by_loop(axes)))
        return nest(self.loops, (Block(name, axes, (store,) * fills, predicate=simplify(build.negate(self.taken))),))

    def swept(self, top: Site[For], band: Sequence[For]) -> Func:
        inner = find_loop(top.func, band[-1].var).node.body
        old = {loop.var: index for loop, index in zip(band, self.element)}
        return top.replaced(*nest(self.loops, tuple(self._widened(stmt, old, {}) for stmt in inner)))

    def _widened(self, stmt: Stmt, old: dict[Var, Expr], names: dict[Var, Expr]) -> Stmt:
        """`old` has the old variables in the new loops, and `names` those loops as the enclosing block's axes."""
        if isinstance(stmt, For):
            return replace(stmt, body=tuple(self._widened(inner, old, names) for inner in stmt.body))
        if isinstance(stmt, Block):
            axes = self.axes()
            old = old | {a.var: old[a.binding] for a in stmt.axes if isinstance(a.binding, Var) and a.binding in old}
            init, body = (tuple(self._widened(s, old, _by_loop(axes)) for s in b) for b in (stmt.init, stmt.body))
            return replace(stmt, axes=(*axes, *[a for a in stmt.axes if a.var not in old]), init=init, body=body)
        slot = tuple(loop.var for loop in self.loops)
        (store,) = redirect(rebind((stmt,), old), self.buffer, self.buffer, lambda _: slot)
        assert isinstance(store, Store)
        value = build.select(self.taken, store.value, self.value, Op.IF_THEN_ELSE)
        return substitute_in((replace(store, value=value),), names)[0]


def _by_loop(axes: Sequence[Axis]) -> dict[Var, Expr]:
    return {axis.binding: axis.var for axis in axes if isinstance(axis.binding, Var)}
