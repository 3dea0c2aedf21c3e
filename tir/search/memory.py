"""The memory that a schedule's temporaries take, as lowering allocates them."""

from __future__ import annotations

from collections.abc import Callable

from tir.codegen.c.layout import element_count
from tir.codegen.lower import lower, pass_names
from tir.codegen.target import Target
from tir.ir.expr import Expr
from tir.ir.stmt import Allocate, For, Func, LoopKind, Stmt
from tir.ir.visit import children


def temporary_bytes(func: Func, target: Target, value: Callable[[Expr], int]) -> int:
    """Each thread has its own copy of what is allocated in a parallel loop. `value` works out a size."""

    def allocated(stmt: Stmt, copies: int) -> int:
        if isinstance(stmt, Allocate):
            return value(element_count(stmt.buffer).expr) * stmt.buffer.dtype.bytes * copies
        threaded = isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL
        return sum(allocated(child, target.cores if threaded else copies) for child in children(stmt))

    passes = pass_names()
    return allocated(lower(func, target, passes[: passes.index("group_products") + 1]).root, 1)
