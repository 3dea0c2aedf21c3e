"""Changes where a buffer keeps each of its elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tir.analysis.accesses import Access, accesses
from tir.analysis.bounds import holds
from tir.analysis.checks import bounds_checks
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.printer import identifier
from tir.ir.stmt import Block, Func, Scalar
from tir.ir.visit import loads_in, postorder, reallocate, substitute, transform
from tir.schedule.buffers import BufferChoice, chosen_buffer
from tir.schedule.domains import axes_over
from tir.schedule.index_map import IndexMap
from tir.schedule.layout_padding import padded
from tir.schedule.marks import recheck_marks
from tir.schedule.site import find_block, with_root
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
    given, mapping = mapping, mapping if old in func.params else _with_positive_divisors(mapping)
    known = func.sizes if old in func.params else func.integers
    slots = slots_of(known, old.name, axes, mapping([axis.var for axis in axes]), action)
    new = Buffer(old.name, shape_of(slots, mapping.indices, action), old.dtype, old.scope)
    # A bad index from data must not land in the padding, or wrap round, and so pass its check.
    unchecked = [
        access.node
        for access in accesses(func, old)
        if access.data
        and not holds(within(old, access.indices), [*access.guards, _mapped_inside(new, mapping, access)])
    ]
    if unchecked:
        body = transform(func.root.body, lambda stmt: (*bounds_checks(stmt, unchecked), stmt))
        func = with_root(func, replace(func.root, body=body))
    (root,) = reallocate((func.root,), old, new, mapping)
    assert isinstance(root, Block)
    after = Func(func.name, tuple(new if param is old else param for param in func.params), root, func.attrs)
    if _readable(func) - _readable(after):
        raise ScheduleError(f"cannot {action}: a size could no longer be read from the arrays")
    if callable(pad_value):
        pad_value = as_index_map(pad_value, len(new.dims), action)
    if pad_value is not None:
        after = padded(func, after, old, new, slots, _reading_from(new, mapping, pad_value, action), action)
        recheck_marks(func, after, keeps_marks=False)
    return after, Noted(None, {"buffer": choice, "index_map": given, "pad_value": pad_value})


def _with_positive_divisors(mapping: IndexMap) -> IndexMap:
    """A scalar parameter may be 0 or less. No caller sees the layout of a temporary, so there it counts as 1."""
    divisors = [node.args[1] for node in postorder(*mapping.indices) if build.is_op(node, Op.FLOORDIV)]
    scalars = [var for var in divisors if isinstance(var, Var) and var not in mapping.variables]
    values = {var: build.maximum(var, 1) for var in scalars}
    return IndexMap(mapping.variables, tuple(substitute(index, values) for index in mapping.indices))


def _reading_from(new: Buffer, mapping: IndexMap, pad_value: Any, action: str) -> Any:
    """A padding value may be an element of the buffer itself, by its old indices."""
    if not isinstance(pad_value, IndexMap) or not loads_in(*pad_value.indices):
        return pad_value
    element, *others = loads_in(*pad_value.indices)
    same = (identifier(element.buffer.name), len(element.indices)) == (identifier(new.name), len(mapping.variables))
    if others or not same or pad_value.indices != (element,):
        raise ScheduleError(f"cannot {action}: a pad_value that reads memory must be one element of {new.name}")
    return IndexMap(pad_value.variables, (Load(new, mapping(element.indices)),))


def _readable(func: Func) -> set[Var]:
    """The variables that a call can tell: scalars, and sizes that make a dimension alone or with constants."""
    forms = [linear(dim) for param in func.buffers for dim in param.dims]
    alone = {atom for form in forms if len(form.terms) == 1 for atom in form.terms if isinstance(atom, Var)}
    return alone | {param.var for param in func.params if isinstance(param, Scalar)}


def _mapped_inside(new: Buffer, mapping: IndexMap, access: Access) -> Expr:
    return within(new, map(linear, mapping([index.expr for index in access.indices])))
