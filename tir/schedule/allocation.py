"""Primitives that change how a temporary is allocated, and nothing that the program computes."""

from __future__ import annotations

from dataclasses import replace

from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer
from tir.ir.limits import MAX_ALIGNMENT
from tir.ir.stmt import Block, Func
from tir.ir.visit import reallocate
from tir.schedule.buffers import buffer_at, scope_name
from tir.schedule.refusal import whole_number
from tir.schedule.site import find_block, with_root
from tir.schedule.state import Noted
from tir.schedule.step import BlockRef


def set_scope(func: Func, block: BlockRef, buffer_index: int | str | Buffer, storage_scope: str) -> tuple[Func, Noted]:
    """Relabels a temporary that the block writes. On a CPU every scope is ordinary memory."""
    old, number = buffer_at(find_block(func, block).node, "write", buffer_index)
    if scope_name(storage_scope) != old.scope:
        name = f"{old.name}_{storage_scope}"
        func = _reallocated(func, old, replace(old, name=name, scope=storage_scope), f"set the scope of {old.name}")
    return func, Noted(None, {"buffer_index": number})


def storage_align(
    func: Func, block: BlockRef, buffer_index: int, axis: int, factor: int, offset: int
) -> tuple[Func, Noted]:
    """Pads the stride of one axis of a temporary that the block writes, until `stride % factor == offset`."""
    old, number = buffer_at(find_block(func, block).node, "write", buffer_index)
    rank = len(old.dims)
    axis = whole_number(axis, f"an axis of {old.name}", -rank, rank) % rank
    factor = whole_number(factor, "the factor", 1, MAX_ALIGNMENT + 1)
    alignment = (axis, factor, whole_number(offset, "the offset") % factor)
    new = replace(old, alignments=(*[other for other in old.alignments if other[0] != axis], alignment))
    return _reallocated(func, old, new, f"align {old.name}"), Noted(None, {"buffer_index": number})


def _reallocated(func: Func, old: Buffer, new: Buffer, action: str) -> Func:
    if old in func.params:
        raise ScheduleError(f"cannot {action}: it is a parameter, which the caller allocates")
    (root,) = reallocate((func.root,), old, new)
    assert isinstance(root, Block)
    return with_root(func, root)
