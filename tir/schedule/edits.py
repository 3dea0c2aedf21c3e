"""Small tree edits that several primitives share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, Buffer, Expr, Var
from tir.ir.index import linear, simplify
from tir.ir.limits import MAX_LOOP_DEPTH
from tir.ir.stmt import AxisKind, Block, BlockId, Body, For, Func, If, Stmt, cached_fact
from tir.ir.visit import (
    child_facts,
    children,
    free_vars,
    loaded_buffers,
    map_bodies,
    map_own_exprs,
    stored_buffers,
    substitute,
    transform,
)
from tir.schedule.site import Site, child_blocks, find_block


def nest(loops: Sequence[For], body: Body) -> Body:
    """`body` inside `loops`, outermost first, whose own bodies are dropped."""
    for loop in reversed(loops):
        body = (For(loop.var, loop.extent, body, loop.kind, loop.start, loop.annotations),)
    return body


def rebind(body: Body, values: Mapping[Var, Expr], keep_units: bool = True) -> Body:
    """Puts `values` in for loop variables, and simplifies. A storage level follows a loop replaced by a variable."""
    replaced = values.keys()

    def change(expr: Expr) -> Expr:
        if replaced.isdisjoint(expr.vars):
            return expr
        if expr.dtype is INDEX and not expr.has_load:
            form = linear(expr).substitute(values)
            return (form if keep_units else form.without_units()).expr
        return simplify(substitute(expr, values))

    def visit(stmts: Body) -> Body:
        result = []
        for stmt in stmts:
            if not isinstance(stmt, Block) or any(not replaced.isdisjoint(free_vars(s)) for s in children(stmt)):
                stmt = map_bodies(stmt, visit)
            new = map_own_exprs(stmt, change)
            if isinstance(stmt, Block) and isinstance(new, Block):
                new = _with_lost_units(stmt, new, values) if keep_units else _without_units(new)
            result.append(new)
        return tuple(result)

    return visit(body)


def _without_units(block: Block) -> Block:
    """TVM drops every unit loop from the bindings, not only those that the step made."""
    return replace(block, axes=tuple(replace(a, binding=linear(a.binding).without_units().expr) for a in block.axes))


def _with_lost_units(old: Block, new: Block, values: Mapping[Var, Expr]) -> Block:
    """A unit loop that simplifying took out of every binding goes back into one, so that it keeps its type."""
    axes = list(new.axes)
    for var, value in values.items():
        units = [unit for unit in value.vars if unit.lo == unit.hi == 0]
        users = [n for n, axis in enumerate(old.axes) if var in axis.binding.vars] if units else []
        for unit in sorted(units, key=lambda unit: unit.rank):
            if users and not any(unit in axis.binding.vars for axis in axes):
                axis = axes[users[-1]]
                axes[users[-1]] = replace(axis, binding=(linear(axis.binding) + linear(unit)).expr)
    return new if axes == list(new.axes) else replace(new, axes=tuple(axes))


def guard(body: Body, condition: Expr) -> Body:
    """Runs `body` only if `condition` holds: as the blocks' predicate where that is enough, else under an `if`."""
    if condition is TRUE:
        return body
    if not all(isinstance(stmt, For | Block) for stmt in body):
        return (If(condition, body),)
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Block):
            result.append(replace(stmt, predicate=build.all_of([condition, *build.conjuncts(stmt.predicate)])))
        elif isinstance(stmt, For) and not stmt.end.has_load and _bounds_ignore(stmt, condition):
            result.append(replace(stmt, body=guard(stmt.body, condition)))
        else:
            result.append(If(condition, (stmt,)))
    return tuple(result)


def _bounds_ignore(loop: For, condition: Expr) -> bool:
    """A loop's variable keeps to its range only where the variables in its bounds keep to theirs."""
    return all(var.lo >= 1 for var in loop.end.vars & condition.vars)


def with_allocation(func: Func, scope: BlockId, *buffers: Buffer) -> Func:
    site = find_block(func, scope)
    return site.replaced(replace(site.node, allocs=(*site.node.allocs, *buffers)))


def without_allocation(func: Func, buffer: Buffer) -> Func:
    """Unless the buffer is still named: proofs leave out statements that never run."""
    if any(buffer in loaded_buffers(top) or buffer in stored_buffers(top) for top in func.root.body):
        return func

    def rule(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Block) and buffer in stmt.allocs:
            return replace(stmt, allocs=tuple(other for other in stmt.allocs if other is not buffer))
        return None

    root = rule(func.root) or transform((func.root,), rule)[0]
    assert isinstance(root, Block)
    return Site(func, (), func.root).replaced(root)


def loop_type(loop: For) -> AxisKind:
    """TVM's label: spatial if it feeds only spatial axes or none, reduce if only reduce axes, else opaque."""
    kinds = {axis.kind for block in child_blocks(loop.body) for axis in block.axes if loop.var in axis.binding.vars}
    if kinds <= {AxisKind.SPATIAL}:
        return AxisKind.SPATIAL
    return AxisKind.REDUCE if kinds == {AxisKind.REDUCE} else AxisKind.OPAQUE


def require_room(site: Site[Stmt], more_loops: int) -> None:
    if len(site.ancestors) + _height(site.node) + more_loops > MAX_LOOP_DEPTH:
        raise ScheduleError(f"the step would nest loops and blocks more than {MAX_LOOP_DEPTH} deep")


@cached_fact
def _height(stmt: Stmt) -> int:
    return max(child_facts(_height, stmt), default=-1) + 1
