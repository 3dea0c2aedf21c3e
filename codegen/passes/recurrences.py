"""Speeds up a scalar loop in which each iteration needs what an earlier one stored, as a running sum does."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.strides import step
from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import (
    each_loop,
    eager_loads,
    has_loop,
    is_independent,
    is_innermost,
    place,
    usual_extent,
    weight,
)
from tir.codegen.passes.rebuild import Rebuilder, counter, guarded, over, with_replaced
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import ZERO, Buffer, Const, Load, Var
from tir.ir.index import at_least_zero, linear
from tir.ir.stmt import Allocate, Body, For, Let, LoopKind, Stmt, Store
from tir.ir.visit import free_vars, own_exprs

_LONGEST_MEMORY = 4  # Iterations.
_ROWS = 4  # As many as the cycles that a multiply-add takes.
_HEAVIEST_ROW = 48


@unless_small
def carry_values(body: Body, target: Target) -> Body:
    """Keeps the last few values in registers, and runs several independent rows side by side."""
    return each_loop(body, lambda loop: _carried(loop) if is_innermost(loop) else _side_by_side(loop))


def _history(loop: For) -> list[Load]:
    """What the loop's one store wrote 1, 2... iterations ago, as far back as each iteration reads them all."""
    store = loop.body[-1] if loop.body else None
    if loop.kind is not LoopKind.SERIAL or not isinstance(store, Store) or store.value.dtype.lanes > 1:
        return []
    if not all(isinstance(stmt, Let) for stmt in loop.body[:-1]) or any(i.has_load for i in store.indices):
        return []
    at = place(store)
    if not at.vars <= free_vars(loop) | {loop.var} or not any(step(linear(i), loop.var) for i in at.indices):
        return []
    needed, found = eager_loads([expr for stmt in loop.body for expr in own_exprs(stmt)]), list[Load]()
    for age in range(1, _LONGEST_MEMORY + 1):
        earlier = Rebuilder({loop.var: (linear(loop.var) - age).expr}).expr(at)
        if not isinstance(earlier, Load) or earlier not in needed:
            break
        found.append(earlier)
    return found


def _carried(loop: For) -> Body | None:
    before, new = _with_registers(loop)
    return guarded(at_least_zero(linear(loop.extent) - 1), (*before, new)) if before else None


def _with_registers(loop: For) -> tuple[Body, For]:
    """What must run before the loop, if that runs at all, and the loop."""
    history = _history(loop)
    if not history:
        return (), loop
    last = Buffer(f"{history[0].buffer.name}_last", (Const(len(history)),), history[0].dtype, "register")
    slots, body = [Load(last, (Const(age),)) for age in range(len(history))], loop.body
    for load, slot in zip(history, slots):
        body = with_replaced(body, load, slot)
    *lets, store = body
    assert isinstance(store, Store)
    value, first = Var(store.buffer.name.lower(), store.value.dtype), Rebuilder({loop.var: loop.start})
    moves = [Store(last, slot.indices, newer) for slot, newer in zip(slots, [value, *slots])]
    before = (Allocate(last), *[Store(last, slot.indices, first.expr(load)) for load, slot in zip(history, slots)])
    return before, replace(loop, body=(*lets, Let(value, store.value), replace(store, value=value), *moves[::-1]))


def _side_by_side(rows: For) -> Body | None:
    """For a loop whose body ends with a recurrence, and has no other loop."""
    *start, sweep = rows.body
    if not isinstance(sweep, For) or any(map(has_loop, start)) or not is_innermost(sweep) or not _history(sweep):
        return None
    if not all(bound.vars <= free_vars(rows) and not bound.has_load for bound in own_exprs(sweep)):
        return None
    if usual_extent(rows) < _ROWS or weight(rows) > _HEAVIEST_ROW or not is_independent(rows):
        return None
    first, extent = linear(rows.start), linear(build.maximum(rows.extent, 0))
    strip = counter(f"{rows.var.name}_o", ZERO, (extent // _ROWS).expr)
    starts, loaded, steps = list[Stmt](), list[Stmt](), list[Stmt]()
    for n in range(_ROWS):
        copy = Rebuilder({rows.var: (first + linear(strip) * _ROWS + n).expr})
        starts += copy.body(tuple(start))
        before, row = _with_registers(replace(sweep, body=copy.body(sweep.body)))
        loaded += before
        steps += row.body
    together = guarded(at_least_zero(linear(sweep.extent) - 1), (*loaded, replace(sweep, body=tuple(steps))))
    strips = replace(rows, var=strip, start=ZERO, extent=(extent // _ROWS).expr, body=(*starts, *together))
    rest = over(replace(rows, kind=LoopKind.SERIAL), first + extent // _ROWS * _ROWS, extent % _ROWS)
    return (*Rebuilder().stmt(strips), *each_loop(rest, lambda loop: _carried(loop) if is_innermost(loop) else None))
