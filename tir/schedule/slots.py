"""Where an index map sends each point of a domain, and the shape that holds them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tir.analysis.accesses import Access, accesses_in
from tir.analysis.bounds import holds
from tir.analysis.inverse import Inverse
from tir.analysis.regions import bounding_box, span
from tir.analysis.stages import runs_once
from tir.ir import build
from tir.ir.dtype import BOOL, INDEX
from tir.ir.errors import ScheduleError
from tir.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Op, Var
from tir.ir.index import Linear, at_least_zero, linear, simplify
from tir.ir.limits import MAX_RANK, MAX_SIZE
from tir.ir.stmt import Axis, For, Store
from tir.ir.visit import substitute
from tir.schedule.edits import nest
from tir.schedule.index_map import IndexMap
from tir.schedule.refusal import require


def as_index_map(given: IndexMap | Callable[..., Any], rank: int, action: str) -> IndexMap:
    if not callable(given):
        raise ScheduleError(f"cannot {action}: the index map must be a function, not {given!r:.80}")
    mapping = given if isinstance(given, IndexMap) else IndexMap.from_func(given, rank)
    if len(mapping.variables) != rank:
        raise ScheduleError(f"cannot {action}: the index map takes {len(mapping.variables)} indices, not {rank}")
    if len(mapping.indices) > MAX_RANK:
        raise ScheduleError(f"cannot {action}: the index map gives more than the limit of {MAX_RANK} indices")
    return mapping


def slots_of(known: Collection[Var], name: str, axes: Sequence[Axis], indices: tuple[Expr, ...], action: str) -> Access:
    """A write to `name[indices]` at each point of `axes`. Refuses if two points would share a slot."""
    usable = {*known, *[axis.var for axis in axes]}
    if not all(index.vars <= usable and not index.has_load and index.dtype is INDEX for index in indices):
        raise ScheduleError(f"cannot {action}: the new indices must be integer formulas of the old ones and the sizes")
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
    require_room_for(dims, action)
    return tuple(dims)


def require_room_for(dims: Sequence[Expr], action: str) -> None:
    if math.prod(max(dim.lo, 1) for dim in dims) > MAX_SIZE:
        raise ScheduleError(f"cannot {action}: the new shape has more than the limit of {MAX_SIZE} elements")


def preimage(slots: Access, loops: Sequence[For], action: str) -> tuple[dict[Var, Expr], Expr]:
    """The point that goes to the slot which `loops` stand at, and the condition that there is one."""
    places = [linear(loop.var) for loop in loops]
    guess = Inverse(slots.indices, places, [loop.var for loop in slots.loops]).guess()
    point = {loop.var: simplify(guess.get(loop.var, loop.start)) for loop in slots.loops}
    back = {loop.var: index.expr for loop, index in zip(loops, slots.indices)}
    if not holds(build.all_of(build.eq(substitute(value, back), var) for var, value in point.items()), slots.guards):
        raise ScheduleError(f"cannot {action}: no inverse of the index map was found")
    wanted = [build.eq(index.substitute(point).expr, place.expr) for index, place in zip(slots.indices, places)]
    wanted += [part for k in slots.loops for part in span(k.start, k.extent).conditions(linear(point[k.var]))]
    given = [build.lt(loop.var, loop.extent) for loop in loops]
    return point, build.all_of(simplify(condition) for condition in wanted if not holds(condition, given))


def within(buffer: Buffer, indices: Iterable[Linear]) -> Expr:
    """That `indices` are in bounds."""
    return build.all_of(part for dim, index in zip(buffer.dims, indices) for part in span(ZERO, dim).conditions(index))
