"""Does what the verifier left to run time: checks indices that depend on data, and zeroes doubtful temporaries."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.checks import OUT_OF_BOUNDS, bounds_checks
from tir.analysis.verifier import verify_program
from tir.codegen.passes.nests import with_body
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import Buffer
from tir.ir.stmt import Allocate, Block, Body, Check, For, Func, Stmt, Store, cached_fact, loop_var
from tir.ir.visit import child_facts, map_bodies, transform


def is_bounds_check(stmt: Stmt) -> bool:
    return isinstance(stmt, Check) and stmt.message.endswith(OUT_OF_BOUNDS)


def insert_checks(func: Func, target: Target) -> Func:
    obligations = verify_program(func)
    if not (obligations.checked or obligations.zeroed or obligations.doubted):
        return func

    def protected(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            result += bounds_checks(stmt, obligations.checked.get(stmt, []))
            if isinstance(stmt, Block) and stmt in obligations.doubted:
                result.append(Check(obligations.doubted[stmt], f"an axis of {stmt.name} {OUT_OF_BOUNDS}"))
            stmt = map_bodies(stmt, protected)
            if isinstance(stmt, Block) and (fills := [_zero_fill(b) for b in stmt.allocs if b in obligations.zeroed]):
                stmt = _starting_with(stmt, tuple(fills))
            result.append(stmt)
            if isinstance(stmt, Allocate) and stmt.buffer in obligations.zeroed:
                result.append(_zero_fill(stmt.buffer))
        return tuple(result)

    (root,) = protected((func.root,))
    assert isinstance(root, Block)
    return replace(func, root=root)


@cached_fact
def _has_checks(stmt: Stmt) -> bool:
    return is_bounds_check(stmt) or any(child_facts(_has_checks, stmt))


def without_checks(func: Func) -> Func:
    """After a failed check the results do not count, so proofs about temporaries may take each check to pass."""
    if not _has_checks(func.root):
        return func
    return with_body(func, transform(func.root.body, lambda stmt: () if is_bounds_check(stmt) else None))


def _starting_with(block: Block, first: Body) -> Block:
    if not block.init:
        return replace(block, body=first + block.body)
    inner = replace(block, allocs=())
    return Block(f"{block.name}_scope", (), (*first, inner), allocs=block.allocs)


def _zero_fill(buffer: Buffer) -> Stmt:
    variables = [loop_var(f"z{n}", dim) for n, dim in enumerate(buffer.dims)]
    stmt: Stmt = Store(buffer, tuple(variables), build.const(0, buffer.dtype))
    for var, dim in zip(reversed(variables), reversed(buffer.dims)):
        stmt = For(var, dim, (stmt,))
    return stmt
