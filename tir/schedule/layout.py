"""Changes where a buffer keeps each of its elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tir.analysis.accesses import Access, accesses, accesses_in, writes
from tir.analysis.bounds import holds
from tir.analysis.regions import bounding_box, span
from tir.analysis.sources import touches
from tir.analysis.stages import runs_once
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import FALSE, ZERO, Buffer, Const, Expr, Load, Op
from tir.ir.index import at_least_zero, linear, simplify
from tir.ir.limits import MAX_RANK
from tir.ir.stmt import Axis, AxisKind, Block, For, Func, Stmt, Store, loop_var
from tir.ir.visit import allocated_buffers, reallocate
from tir.schedule.buffers import BufferChoice, chosen_buffer
from tir.schedule.edits import nest
from tir.schedule.index_map import IndexMap
from tir.schedule.refusal import require
from tir.schedule.site import find_block, site_at
from tir.schedule.state import Noted
from tir.schedule.step import BlockRef


def transform_layout(
    func: Func,
    block: BlockRef,
    buffer: BufferChoice,
    index_map: IndexMap | Callable[..., Any],
    pad_value: int | float | IndexMap | Callable[..., Any] | None = None,
    assume_injective_transform: bool = False,
) -> tuple[Func, Noted]:
    """Keeps element `indices` of a buffer at `index_map(indices)`. Slots that no element takes get `pad_value`.

    That no two elements share a slot is proved, whatever `assume_injective_transform` says.
    """
    old, choice = chosen_buffer(find_block(func, block).node, buffer)
    action = f"lay {old.name} out anew"
    mapping = as_index_map(index_map, len(old.dims), action)
    if not mapping.indices or len(mapping.indices) > MAX_RANK:
        raise ScheduleError(f"cannot {action}: the index map must give from 1 to {MAX_RANK} indices")
    if not all(index.vars <= {*mapping.variables, *func.sizes} and not index.has_load for index in mapping.indices):
        raise ScheduleError(f"cannot {action}: the index map may use only its own indices and the sizes")
    slots = _slots(old, mapping)
    require(runs_once(slots, 0), f"{action}, as two elements would share a slot")
    new = Buffer(old.name, _shape(slots, mapping, action), old.dtype, old.scope)
    for access in accesses(func, old):
        if access.data and not holds(
            _inside(old, access.indices), [*access.guards, _mapped_inside(new, mapping, access)]
        ):
            raise ScheduleError(f"cannot {action}: an index that depends on the data could no longer be checked")
    (root,) = reallocate((func.root,), old, new, mapping)
    assert isinstance(root, Block)
    after = Func(func.name, tuple(new if param is old else param for param in func.params), root, func.attrs)
    if not set(func.sizes) <= {dim for param in after.buffers for dim in param.dims} and old in func.params:
        raise ScheduleError(f"cannot {action}: a size could no longer be read from the arrays")
    if callable(pad_value):
        pad_value = as_index_map(pad_value, len(new.dims), action)
    if pad_value is not None:
        after = _padded(after, new, slots, pad_value, action)
    return after, Noted(None, {"buffer": choice, "index_map": mapping, "pad_value": pad_value})


def as_index_map(given: IndexMap | Callable[..., Any], rank: int, action: str) -> IndexMap:
    if not callable(given):
        raise ScheduleError(f"cannot {action}: the index map must be a function, not {given!r:.80}")
    mapping = given if isinstance(given, IndexMap) else IndexMap.from_func(given, rank)
    if len(mapping.variables) != rank:
        raise ScheduleError(f"cannot {action}: the index map takes {len(mapping.variables)} indices, not {rank}")
    return mapping


def _slots(buffer: Buffer, mapping: IndexMap) -> Access:
    """A write to the new place of each element."""
    loops = [For(loop_var(var.name, dim), dim, ()) for var, dim in zip(mapping.variables, buffer.dims)]
    indices = tuple(loop.var for loop in loops)
    laid_out = Buffer(buffer.name, mapping.indices, buffer.dtype)
    (stmt,) = nest(loops, (Store(laid_out, mapping(indices), Load(buffer, indices)),))
    found = accesses_in(stmt, laid_out)
    if not found:
        raise ScheduleError(f"cannot lay {buffer.name} out anew: it has no elements")
    return found[0]


def _shape(slots: Access, mapping: IndexMap, action: str) -> tuple[Expr, ...]:
    """A remainder gets its whole range, as in TVM, even where the buffer is too short to fill it."""
    dims = []
    for written, index, side in zip(mapping.indices, slots.indices, bounding_box([slots], 0)):
        if not holds(at_least_zero(index), slots.guards):
            raise ScheduleError(f"cannot {action}: the index {written!r} can be negative")
        whole = build.is_op(written, Op.FLOORMOD) and isinstance(written.args[1], Const) and written.args[1].lo > 0
        dims.append(written.args[1] if whole else (side.hi + 1).expr)
    return tuple(dims)


def _inside(buffer: Buffer, indices: Any) -> Expr:
    return build.all_of(part for dim, index in zip(buffer.dims, indices) for part in span(ZERO, dim).conditions(index))


def _mapped_inside(new: Buffer, mapping: IndexMap, access: Access) -> Expr:
    return _inside(new, map(linear, mapping([index.expr for index in access.indices])))


def _padded(func: Func, buffer: Buffer, slots: Access, pad_value: Any, action: str) -> Func:
    """With a block that fills the unused slots, after the last statement that writes the buffer."""
    loops = [For(loop_var(f"axis{n}", dim), dim, ()) for n, dim in enumerate(buffer.dims)]
    unused = simplify(build.negate(touches(slots, 0, [linear(loop.var) for loop in loops])))
    written = writes(func, buffer)
    if unused is FALSE or not written:
        return func
    if not holds(touches(slots, 0, slots.indices), slots.guards):
        raise ScheduleError(f"cannot {action}: the slots that no element takes are too irregular to pad")
    axes = tuple(Axis(loop_var(f"v_{k.var.name}", k.extent), AxisKind.SPATIAL, k.extent, k.var) for k in loops)
    indices = tuple(axis.var for axis in axes)
    fill = Block(f"buffer_{buffer.name}_padding", axes, (Store(buffer, indices, _pad(pad_value, buffer, indices)),))
    level = 1
    while buffer in allocated_buffers(site_at(func, written[-1].position[:level]).node):
        level += 1
    last = site_at(func, written[-1].position[:level])
    added: tuple[Stmt, ...] = nest(loops, (replace(fill, predicate=unused),))
    return last.replaced(last.node, *added)


def _pad(value: Any, buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    if isinstance(value, IndexMap) and len(value.indices) == 1:
        return build.cast(buffer.dtype, value(indices)[0])
    if isinstance(value, int | float):
        return build.const(value, buffer.dtype)
    raise ScheduleError(f"pad_value must be a number, or a function that gives one, not {value!r:.80}")
