"""Moves a stage out of a loop in each iteration of which it would compute the same values."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.nests import has_loop, on_loops
from tir.codegen.passes.rebuild import guarded
from tir.codegen.target import Target
from tir.ir.expr import Buffer
from tir.ir.index import at_least_zero, linear
from tir.ir.stmt import Allocate, Body, Check, For, Let, LoopKind, Stmt
from tir.ir.visit import allocated_buffers, free_vars, loaded_buffers, stored_buffers, transform, walk


@on_loops
def hoist_stages(body: Body, target: Target) -> Body:
    def rule(stmt: Stmt) -> Body | None:
        # Each thread has a copy in its own cache, and none waits while one makes it.
        return _out_of(stmt) if isinstance(stmt, For) and stmt.kind is not LoopKind.PARALLEL else None

    return transform(body, rule, lambda stmt: has_loop(stmt) and allocated_buffers(stmt))


def _out_of(loop: For) -> Body:
    fixed = _fixed_temporaries(loop)
    if not fixed or any(isinstance(stmt, Check) for stmt in walk(loop)):
        return (loop,)
    moved = [stmt for stmt in loop.body if _defines(stmt, fixed)]
    kept = replace(loop, body=tuple(stmt for stmt in loop.body if not _defines(stmt, fixed)))
    return guarded(at_least_zero(linear(loop.extent) - 1), (*moved, kept) if kept.body else ())


def _outputs(stmt: Stmt) -> set[Buffer]:
    return {stmt.buffer} if isinstance(stmt, Allocate) else stored_buffers(stmt).keys() - allocated_buffers(stmt)


def _defines(stmt: Stmt, buffers: set[Buffer]) -> bool:
    return not buffers.isdisjoint(_outputs(stmt))


def _fixed_temporaries(loop: For) -> set[Buffer]:
    """Those that get the same values in each iteration, and have them all before anything else reads them."""
    fixed = {stmt.buffer for stmt in loop.body if isinstance(stmt, Allocate)}
    changing = {loop.var, *(stmt.var for stmt in loop.body if isinstance(stmt, Let))}
    while fixed:
        count, read = len(fixed), set[Buffer]()
        for stmt in loop.body:
            if not _defines(stmt, fixed):
                read.update(loaded_buffers(stmt))
                continue
            outputs, inputs = _outputs(stmt), loaded_buffers(stmt).keys() - allocated_buffers(stmt) - fixed
            varies = not changing.isdisjoint(free_vars(stmt)) or not inputs.isdisjoint(stored_buffers(loop))
            if varies or not outputs <= fixed - read or not inputs.isdisjoint(allocated_buffers(loop)):
                fixed -= outputs
        if len(fixed) == count:
            break
    return fixed
