"""Estimates how often a statement runs. For reports only: nothing is proved from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tir.ir.expr import Apply, Const, Expr, Op, Var
from tir.ir.stmt import Block, For, If, Let, Stmt
from tir.ir.visit import children, fold

_SAMPLES = 1 << 16
_ON_ARRAYS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.FLOORDIV: np.floor_divide,
    Op.FLOORMOD: np.mod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.NOT: np.logical_not,
    Op.SELECT: np.where,
    Op.IF_THEN_ELSE: np.where,
    Op.CAST: np.asarray,
}


def runs_per_point(path: Sequence[Stmt], sizes: Mapping[Var, int]) -> float | None:
    """How many times the block that ends `path` runs for each point of its domain; None if that depends on data.

    `path` leads down from the root. Random descents through its loops are weighed by the extents that they meet.
    """
    rng, values = np.random.default_rng(0), dict[Var, Any](sizes)
    weights = np.ones(_SAMPLES)

    def evaluate(root: Expr) -> Any:
        def node(expr: Expr, args: list[Any]) -> Any:
            if isinstance(expr, Const | Var):
                return expr.value if isinstance(expr, Const) else values.get(expr)
            if not isinstance(expr, Apply) or expr.op not in _ON_ARRAYS or any(arg is None for arg in args):
                return None
            return _ON_ARRAYS[expr.op](*args)

        with np.errstate(all="ignore"):
            return fold(root, node)

    for stmt, child in zip(path, [*path[1:], None]):
        factors = []
        if isinstance(stmt, For):
            start, extent = evaluate(stmt.start), evaluate(stmt.extent)
            if start is None or extent is None:
                return None
            values[stmt.var] = start + rng.integers(0, np.maximum(extent, 1), _SAMPLES)
            factors = [np.maximum(extent, 0)]
        elif isinstance(stmt, If | Block):
            holds = evaluate(stmt.condition if isinstance(stmt, If) else stmt.predicate)
            extents = [evaluate(axis.extent) for axis in stmt.axes] if isinstance(stmt, Block) and not child else []
            if holds is None or any(extent is None for extent in extents):
                return None
            factors = [
                holds != (isinstance(stmt, If) and child in stmt.orelse),
                *[1 / np.maximum(e, 1) for e in extents],
            ]
            if isinstance(stmt, Block):
                values.update({axis.var: evaluate(axis.binding) for axis in stmt.axes})
        for factor in factors:
            weights = weights * factor
        for let in children(stmt):
            if isinstance(let, Let):
                values[let.var] = evaluate(let.value)
    return float(weights.mean())
