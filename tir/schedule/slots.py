"""Where an index map sends each point of a domain, and the shape that holds them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tir.analysis.accesses import Access, accesses_in
from tir.analysis.bounds import holds
from tir.analysis.regions import bounding_box, span
from tir.analysis.stages import runs_once
from tir.ir import build
from tir.ir.dtype import BOOL
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Op
from tir.ir.index import Linear, at_least_zero
from tir.ir.limits import MAX_RANK
from tir.ir.stmt import Axis, For, Func, Scalar, Store
from tir.schedule.edits import nest
from tir.schedule.index_map import IndexMap
from tir.schedule.refusal import require


def as_index_map(given: IndexMap | Callable[..., Any], rank: int, action: str) -> IndexMap:
    if not callable(given):
        raise ScheduleError(f"cannot {action}: the index map must be a function, not {given!r:.80}")
    mapping = given if isinstance(given, IndexMap) else IndexMap.from_func(given, rank)
    if len(mapping.variables) != rank:
        raise ScheduleError(f"cannot {action}: the index map takes {len(mapping.variables)} indices, not {rank}")
    if not 0 < len(mapping.indices) <= MAX_RANK:
        raise ScheduleError(f"cannot {action}: the index map must give from 1 to {MAX_RANK} indices")
    return mapping


def slots_of(func: Func, name: str, axes: Sequence[Axis], indices: tuple[Expr, ...], action: str) -> Access:
    """A write to `name[indices]` at each point of `axes`. Refuses if two points would share a slot."""
    known = {*[axis.var for axis in axes], *func.sizes, *[p.var for p in func.params if isinstance(p, Scalar)]}
    if not all(index.vars <= known and not index.has_load for index in indices):
        raise ScheduleError(f"cannot {action}: the new indices may use only the old ones and the sizes")
    marker = Buffer(name, indices, BOOL)
    (stmt,) = nest([For(a.var, a.extent, (), start=a.start) for a in axes], (Store(marker, indices, TRUE),))
    found = accesses_in(stmt, marker)
    if not found:
        raise ScheduleError(f"cannot {action}: it is empty")
    require(runs_once(found[0], 0), f"{action}, as two elements would share a slot")
    return found[0]


def shape_of(slots: Access, written: Sequence[Expr], action: str) -> tuple[Expr, ...]:
    """An index `written` as a remainder gets its whole range, as in TVM, even where too few points fill it."""
    dims = []
    for text, index, side in zip(written, slots.indices, bounding_box([slots], 0)):
        if not holds(at_least_zero(index), slots.guards):
            raise ScheduleError(f"cannot {action}: the index {text!r} can be negative")
        whole = build.is_op(text, Op.FLOORMOD) and isinstance(text.args[1], Const) and text.args[1].lo > 0
        dims.append(text.args[1] if whole else (side.hi + 1).expr)
    return tuple(dims)


def within(buffer: Buffer, indices: Iterable[Linear]) -> Expr:
    """That `indices` are in bounds."""
    return build.all_of(part for dim, index in zip(buffer.dims, indices) for part in span(ZERO, dim).conditions(index))
