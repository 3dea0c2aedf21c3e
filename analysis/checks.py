"""The run-time checks for accesses that are not proved to be in bounds."""

from __future__ import annotations

from tir.analysis.accesses import guarded_loads
from tir.ir import build
from tir.ir.expr import TRUE, Expr, Load
from tir.ir.stmt import Check, Stmt, Store
from tir.ir.visit import loads_in

OUT_OF_BOUNDS = "is out of bounds"


def bounds_checks(stmt: Stmt, nodes: list[Load | Store]) -> list[Check]:
    """What must run just before `stmt`, for those of `nodes` that it holds itself."""
    if not nodes:
        return []
    found = [(load, conditions) for load, conditions in guarded_loads(stmt) if load in nodes]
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
    return Check(condition, f"an index of {node.buffer.name} {OUT_OF_BOUNDS}")


def _in_every_lane(condition: Expr) -> Expr:
    lanes = condition.dtype.lanes
    return condition if lanes == 1 else build.all_of(build.shuffle(condition, condition, [k]) for k in range(lanes))
