"""A block as one formula for one element, which both ways of inlining need."""

from __future__ import annotations

from tir.analysis.accesses import writes
from tir.analysis.algebra import stored_values
from tir.analysis.inverse import Inverse
from tir.analysis.stages import outer_variables
from tir.ir.errors import ScheduleError
from tir.ir.expr import ONE, Buffer, Expr, Load, Var
from tir.ir.index import linear
from tir.ir.limits import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_NODES
from tir.ir.stmt import AxisKind, Block, Func, Scalar
from tir.ir.visit import (
    loads_in,
)
from tir.schedule.site import Site


def formula_of(site: Site[Block], action: str) -> tuple[Load, Expr]:
    """The one element that each instance of a block stores, and the value."""
    block, func = site.node, site.func
    if _has_terms(block):
        raise ScheduleError(f"cannot {action}: block {block.name} is a reduction")
    stored = stored_values(block.init + block.body) if site.ancestors and not block.allocs else None
    if not stored or len(stored) != 1:
        raise ScheduleError(f"cannot {action}: block {block.name} does more than store one value")
    everywhere = {*func.sizes, *[param.var for param in func.params if isinstance(param, Scalar)]}
    everywhere.update(axis.var for outer in site.ancestors if isinstance(outer, Block) for axis in outer.axes)
    if stray := sorted(var.name for var in outer_variables(block) - everywhere):
        raise ScheduleError(f"cannot {action}: block {block.name} uses {stray[0]} directly, not through an axis")
    return next(iter(stored.items()))


def _has_terms(block: Block) -> bool:
    """Without more than one, the init simply runs before the body."""
    return bool(block.init) and any(axis.extent is not ONE for axis in block.axes_of(AxisKind.REDUCE))


def axes_from(block: Block, element: Load, used: frozenset[Var], action: str) -> tuple[list[Var], dict[Var, Expr]]:
    """Variables for the indices of `element`, and the block's axes in terms of them."""
    forms = [linear(index) for index in element.indices]
    places = [Var("index", lo=form.lo, hi=form.hi) for form in forms]
    axes = [axis.var for axis in block.axes]
    solved = Inverse(forms, [linear(place) for place in places], axes).solved
    missing = [var.name for var in axes if var in used and var not in solved]
    if missing or any(index.has_load for index in element.indices):
        raise ScheduleError(
            f"cannot {action}: the indices of {element!r} do not determine {', '.join(missing) or 'it'}"
        )
    # An axis with one value stays a variable, as in TVM, where `reindex` gives it a dimension.
    same = {index: place for index, place in zip(element.indices, places) if isinstance(index, Var) and index in solved}
    return places, {var: value.expr for var, value in solved.items()} | same


def require_temporary(func: Func, buffer: Buffer, writer: Block, action: str) -> None:
    if buffer in func.params:
        raise ScheduleError(f"cannot {action}: {buffer.name} is a parameter, so it must still be written")
    if not all(write.inside(writer) for write in writes(func, buffer)):
        raise ScheduleError(f"cannot {action}: block {writer.name} is not the only writer of {buffer.name}")


def require_fresh(writer: Block, buffer: Buffer, formula: Expr, action: str) -> None:
    """The formula of a store under an `if` has the old value on its other side."""
    if any(load.buffer is buffer for load in loads_in(formula)):
        raise ScheduleError(f"cannot {action}: block {writer.name} reads or keeps old values of {buffer.name}")


def within_limits(expr: Expr, action: str) -> Expr:
    if expr.nodes > MAX_EXPRESSION_NODES or expr.depth > MAX_EXPRESSION_DEPTH:
        raise ScheduleError(
            f"cannot {action}: an expression would pass {MAX_EXPRESSION_NODES} nodes or {MAX_EXPRESSION_DEPTH} levels"
        )
    return expr
