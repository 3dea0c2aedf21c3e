"""Does what the verifier left to run time: checks indices that depend on data, and zeroes doubtful temporaries."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.accesses import guarded_loads
from tir.analysis.verifier import verify_program
from tir.codegen.passes.nests import with_body
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import TRUE, Buffer, Expr, Load
from tir.ir.stmt import Allocate, Block, Body, Check, For, Func, Stmt, Store, cached_fact, loop_var
from tir.ir.visit import child_facts, loads_in, map_bodies, transform

_OUT_OF_BOUNDS = "is out of bounds"


def is_bounds_check(stmt: Stmt) -> bool:
    return isinstance(stmt, Check) and stmt.message.endswith(_OUT_OF_BOUNDS)


def insert_checks(func: Func, target: Target) -> Func:
    obligations = verify_program(func)
    if not (obligations.checked or obligations.zeroed or obligations.doubted):
        return func

    def protected(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            result += _checks(stmt, obligations.checked.get(stmt, []))
            if isinstance(stmt, Block) and stmt in obligations.doubted:
                result.append(Check(obligations.doubted[stmt], f"an axis of {stmt.name} {_OUT_OF_BOUNDS}"))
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


def _checks(stmt: Stmt, nodes: list[Load | Store]) -> list[Check]:
    if not nodes:
        return []
    found = [(load, conditions) for load, conditions in guarded_loads(stmt) if load in nodes]
    if isinstance(stmt, Block):
        early = loads_in(stmt.predicate)
        found = [(load, conditions if load in early else (stmt.predicate, *conditions)) for load, conditions in found]
    # A check may itself load, so those loads are checked before it.
    found.sort(key=lambda item: len(loads_in(*item[0].indices, *item[1])))
    checks = [_check(load, conditions) for load, conditions in found]
    return checks + ([_check(stmt, ())] if isinstance(stmt, Store) and stmt in nodes else [])


def _check(node: Load | Store, conditions: tuple[Expr, ...]) -> Check:
    within: Expr = TRUE
    for index, dim in zip(node.indices, node.buffer.dims):
        if index.lo < 0 or index.hi >= dim.lo:
            within = build.all_of([within, build.le(0, index), build.lt(index, dim)])
    condition = _in_every_lane(build.any_of([*map(build.negate, conditions), within]))
    return Check(condition, f"an index of {node.buffer.name} {_OUT_OF_BOUNDS}")


def _in_every_lane(condition: Expr) -> Expr:
    lanes = condition.dtype.lanes
    return condition if lanes == 1 else build.all_of(build.shuffle(condition, condition, [k]) for k in range(lanes))
