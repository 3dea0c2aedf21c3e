"""Replaces blocks by plain statements, keeping what their reduce axes permit as a mark on loops."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.accesses import accesses
from tir.analysis.answers import PROVED
from tir.analysis.dependences import race_free
from tir.codegen.passes.nests import REORDERABLE, is_marked, stores
from tir.codegen.passes.padding import padded
from tir.codegen.passes.rebuild import Rebuilder, by_atom, guarded
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import FALSE, Var
from tir.ir.stmt import Allocate, AxisKind, Block, Body, For, Func, LoopKind, Stmt, cached_fact
from tir.ir.visit import allocated_buffers, children, loaded_buffers, stored_buffers


def erase_blocks(func: Func, target: Target) -> Func:
    return replace(func, root=Block(func.root.name, (), _Eraser(func).stmt(func.root)))


class _Eraser(Rebuilder):
    def __init__(self, func: Func) -> None:
        super().__init__()
        self._func = func

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Block):
            return self._block(stmt)
        if isinstance(stmt, Allocate):
            return self.allocate(stmt.buffer, padded)
        if isinstance(stmt, For):
            kind = LoopKind.SERIAL if is_marked(stmt) and self._shares_scratch(stmt) else stmt.kind
            reorderable = stmt.var in _reduce_vars(stmt) and _updates_are_reductions(stmt)
            stmt = For(stmt.var, stmt.extent, stmt.body, kind, stmt.start, {REORDERABLE: 1} if reorderable else {})
        return super().stmt(stmt)

    def _block(self, block: Block) -> Body:
        predicate = self.expr(block.predicate)
        if predicate is FALSE:
            return ()
        body = [let for axis in block.axes for let in self.let(axis.var, self.expr(axis.binding))]
        body += self.body(tuple(map(Allocate, block.allocs)))
        if block.init:
            firsts = [self.expr(build.eq(axis.var, axis.start)) for axis in block.axes_of(AxisKind.REDUCE)]
            body += guarded(build.all_of(part for first in firsts for part in by_atom(first)), self.body(block.init))
        return guarded(predicate, (*body, *self.body(block.body)))

    def _shares_scratch(self, loop: For) -> bool:
        """Does the mark rest on a temporary being private, though that is not allocated inside the loop?"""
        for buffer in stored_buffers(loop):
            if buffer not in allocated_buffers(loop) and buffer not in self._func.params:
                group = [access for access in accesses(self._func, buffer) if access.under(loop.var)]
                if group and race_free(group, [outer.var for outer in group[0].loops].index(loop.var)) is not PROVED:
                    return True
        return False


@cached_fact
def _reduce_vars(stmt: Stmt) -> frozenset[Var]:
    """The variables that feed the reduce axes of the blocks in a statement."""
    own = [axis.binding.vars for axis in stmt.axes_of(AxisKind.REDUCE)] if isinstance(stmt, Block) else []
    return frozenset[Var]().union(*own, *map(_reduce_vars, children(stmt)))


@cached_fact
def _updates_are_reductions(stmt: Stmt) -> bool:
    """Is each store that reads its own buffer in a block whose reduce axes alone leave it on the same element?"""
    if isinstance(stmt, Block) and not any(isinstance(child, For | Block) for child in stmt.body):
        updates = not stored_buffers(stmt).keys().isdisjoint(loaded_buffers(stmt))
        spatial = {axis.var for axis in stmt.axes if axis.kind is not AxisKind.REDUCE and axis.var.lo != axis.var.hi}
        indexed = [{var for index in store.indices for var in index.vars} for store in stores(stmt)]
        return not updates or (bool(stmt.axes_of(AxisKind.REDUCE)) and all(spatial <= used for used in indexed))
    if not children(stmt):
        return stored_buffers(stmt).keys().isdisjoint(loaded_buffers(stmt))
    return all(map(_updates_are_reductions, children(stmt)))
