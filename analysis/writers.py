"""A program as a list of writers: statements that each give the elements of a buffer by one formula."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tir.analysis.accesses import Access, accesses_in
from tir.analysis.algebra import reduction_of, stored_values
from tir.analysis.answers import PROVED
from tir.analysis.context import Context, depends_on_data
from tir.analysis.inverse import determined
from tir.analysis.stages import instances, outer_variables, runs_once, runs_whole_points
from tir.ir.expr import Const, Expr, Load, Var
from tir.ir.index import linear
from tir.ir.stmt import Allocate, Axis, AxisKind, Block, Body, Check, For, Func, Let, Scalar, Stmt, Store
from tir.ir.visit import loads_in, substitute_in


class OutOfReach(Exception):
    """The program is of a kind that this way of proving does not cover."""


@dataclass(frozen=True, eq=False)
class Writer:
    """Straight-line code, as a block whose body uses only its axes. It has no init: that is a writer of its own."""

    block: Block
    context: Context  # Inside the block.
    position: tuple[int, ...]
    stored: Mapping[Load, Expr]
    conditions: tuple[Expr, ...] = ()  # On the axes: which terms of a reduction there are.
    declared: bool = True  # Its reduce axes are the program's own, and so license regrouping.

    @property
    def terms(self) -> list[Axis]:
        return self.block.axes_of(AxisKind.REDUCE)

    @property
    def run_depth(self) -> int:
        """How many loops are outside all those over its terms."""
        moving = {var for axis in self.terms for var in self.context.resolve(axis.var).vars if var.lo != var.hi}
        loops = self.context.loops
        return next((depth for depth, loop in enumerate(loops) if loop.var in moving), len(loops))

    def runs_once(self, depth: int) -> bool:
        inside = replace(self.context, blocks=(self.block,))
        return runs_once(instances(self.block, inside), depth) is PROVED

    def accesses(self, target: Load, value: Expr, of: Load) -> list[Access]:
        """Those of the buffer of `of`, in `target = value`."""
        return accesses_in(Store(target.buffer, target.indices, value), of.buffer, self.context, self.position)


def writers_of(func: Func) -> list[Writer]:
    """In program order."""
    given = {*func.sizes, *[param.var for param in func.params if isinstance(param, Scalar)]}
    return list(_writers(func.root, Context(), (), given))


def _writers(stmt: Stmt, context: Context, position: tuple[int, ...], given: set[Var]) -> Iterator[Writer]:
    if isinstance(stmt, Check) or not context.certain:
        raise OutOfReach("which statements run depends on the data")
    if isinstance(stmt, Block) and position and _is_straight(stmt.body) and _is_straight(stmt.init):
        yield from _of_block(stmt, context, position, given)
    elif isinstance(stmt, For) and _is_straight(stmt.body) and not any(isinstance(s, Store) for s in stmt.body[:-1]):
        yield _over_loops(stmt.var.name, stmt.body, context.in_loop(stmt), (*position, 0), False)
    elif isinstance(stmt, Store):
        yield _over_loops(stmt.buffer.name, (stmt,), context, position, False)
    elif not isinstance(stmt, Let | Allocate):
        for number, (child, inner) in enumerate(context.children_of(stmt)):
            yield from _writers(child, inner, (*position, number), given)


def _is_straight(body: Body) -> bool:
    return stored_values(body) is not None


def _of_block(block: Block, outer: Context, position: tuple[int, ...], given: set[Var]) -> Iterator[Writer]:
    inside = outer.in_block(block)
    update = Writer(replace(block, init=()), inside, (*position, 1), stored_values(block.body) or {})
    by_axes = inside.certain and outer_variables(block) <= given
    if block.init:
        first = substitute_in(block.init, {axis.var: axis.start for axis in update.terms})
        init = Block(block.name, tuple(axis for axis in block.axes if axis not in update.terms), first)
        if by_axes:
            yield Writer(init, inside.in_init_of(block), (*position, 0), stored_values(first) or {})
        else:
            yield _over_loops(block.name, first, inside.in_init_of(block), (*position, 0), False)
    if update.terms:
        by_axes = by_axes and bool(reduction_of(block)) and runs_whole_points(block, outer, update.run_depth) is PROVED
    yield update if by_axes else _over_loops(block.name, block.body, inside, (*position, 1), bool(update.terms))


def _over_loops(name: str, body: Body, context: Context, position: tuple[int, ...], declared: bool) -> Writer:
    """With the loops as its axes. Those that the target does not determine are the terms, if it accumulates."""
    values = {**context.values, **{k.var: Const(k.var.lo) for k in context.loops if k.var.lo == k.var.hi}}
    body = substitute_in(substitute_in(body, context.values), values)
    stored = stored_values(body)
    if not stored or not context.certain or any(depends_on_data(v) for e in stored.values() for v in e.vars):
        raise OutOfReach(f"what {name} computes is not one formula")
    variables = [loop.var for loop in context.loops]
    fixed = determined([linear(index) for index in next(iter(stored)).indices], variables, context.guards)
    accumulates = any(load in stored for load in loads_in(*stored.values()))
    axes = []
    for loop in context.loops:
        var, kind = loop.var, AxisKind.REDUCE if accumulates and loop.var not in fixed else AxisKind.SPATIAL
        if loop.end.vars.isdisjoint(variables):
            axes.append(Axis(var, kind, loop.extent, var, loop.start))
        else:
            axes.append(Axis(var, kind, Const(var.hi - var.lo + 1), var, Const(var.lo)))
    terms = {axis.var for axis in axes if axis.kind is AxisKind.REDUCE}
    conditions = tuple(guard for guard in context.guards if terms & guard.vars)
    return Writer(Block(name, tuple(axes), body), context, position, stored, conditions, declared)
