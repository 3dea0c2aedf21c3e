"""Changes where a buffer keeps each of its elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tir.analysis.accesses import Access, accesses, writes
from tir.analysis.bounds import holds
from tir.analysis.sources import touches
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import FALSE, Buffer, Expr
from tir.ir.index import linear, simplify
from tir.ir.stmt import Axis, AxisKind, Block, For, Func, Stmt, Store, loop_var
from tir.ir.visit import allocated_buffers, reallocate
from tir.schedule.buffers import BufferChoice, chosen_buffer
from tir.schedule.domains import axes_over
from tir.schedule.edits import nest
from tir.schedule.index_map import IndexMap
from tir.schedule.site import find_block, site_at
from tir.schedule.slots import as_index_map, shape_of, slots_of, within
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
    axes = axes_over(old.dims, [var.name for var in mapping.variables])
    slots = slots_of(func, old.name, axes, mapping([axis.var for axis in axes]), action)
    new = Buffer(old.name, shape_of(slots, mapping.indices, action), old.dtype, old.scope)
    for access in accesses(func, old):
        if access.data and not holds(
            within(old, access.indices), [*access.guards, _mapped_inside(new, mapping, access)]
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


def _mapped_inside(new: Buffer, mapping: IndexMap, access: Access) -> Expr:
    return within(new, map(linear, mapping([index.expr for index in access.indices])))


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
