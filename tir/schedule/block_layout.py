"""Primitives that change a block's axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tir.analysis.accesses import Access
from tir.analysis.answers import PROVED, all_proved
from tir.analysis.bounds import holds
from tir.analysis.dependences import retimable
from tir.analysis.sources import includes
from tir.analysis.stages import instances, runs_once, stage_of, terms_in_order
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import ONE, Expr, Var
from tir.ir.stmt import Axis, AxisKind, Block, For, Func, loop_var
from tir.ir.visit import free_vars, substitute
from tir.schedule.domains import own_loops, own_top
from tir.schedule.edits import nest, rebind, require_room
from tir.schedule.index_map import IndexMap
from tir.schedule.refusal import listed, require, whole_number
from tir.schedule.site import Site, find_block
from tir.schedule.slots import as_index_map, preimage, shape_of, slots_of
from tir.schedule.state import Noted
from tir.schedule.step import BlockRef


def reorder_block_iter_var(func: Func, block: BlockRef, new_order: Sequence[int]) -> tuple[Func, None]:
    """Lists a block's axes in another order. The loops stay as they are."""
    site = find_block(func, block)
    axes = site.node.axes
    order = [whole_number(number, "a position") for number in listed(new_order, "new_order")]
    if sorted(order) != list(range(len(axes))):
        raise ScheduleError(
            f"cannot reorder the axes of block {site.node.name}: new_order must hold each number below {len(axes)} once"
        )
    return site.replaced(replace(site.node, axes=tuple(axes[number] for number in order))), None


def transform_block_layout(func: Func, block: BlockRef, index_map: IndexMap | Callable[..., Any]) -> tuple[Func, Noted]:
    """Gives a block the axes `index_map(axes)`, and a new loop `ax<n>` for each in place of its own loops."""
    site = find_block(func, block)
    old = site.node
    action = f"lay the axes of block {old.name} out anew"
    if not site.ancestors:
        raise ScheduleError(f"cannot {action}: it is the root")
    mapping = as_index_map(index_map, len(old.axes), action)
    indices = mapping([axis.var for axis in old.axes])
    slots = slots_of(func.sizes, old.name, old.axes, indices, action)
    extents = shape_of(slots, mapping.indices, action)
    loops = [For(loop_var(f"ax{n}", extent), extent, ()) for n, extent in enumerate(extents)]
    require_room(site, len(loops) - len(own_loops(site)))

    # The same block under the new loops: the engine compares its instances with the old ones.
    moved = find_block(own_top(site).replaced(*nest(loops, (_rebound(site, slots, loops, action),))), old.id)
    _require_same_instances(site, moved, indices, action)

    axes = tuple(
        Axis(loop_var(f"v{n}", loop.extent), _kind(old, index, loop, action), loop.extent, loop.var)
        for n, (index, loop) in enumerate(zip(indices, loops))
    )
    new = _with_axes(moved.node, axes)
    firsts = [moved.context.in_block(form).in_init_of(form).guards for form in (moved.node, new)]
    if old.init and not (holds(build.all_of(firsts[0]), firsts[1]) and holds(build.all_of(firsts[1]), firsts[0])):
        raise ScheduleError(f"cannot {action}: the first term of the reduction must stay first")
    return moved.replaced(new), Noted(None, {"index_map": mapping})


def _rebound(site: Site[Block], slots: Access, loops: Sequence[For], action: str) -> Block:
    """The block with its axes bound to the inverse of the map, and skipping the slots that no point takes."""
    block = site.node
    inverse, taken = preimage(slots, loops, action)
    gone = {loop.var for loop in own_loops(site)}
    values = {a.binding: inverse[a.var] for a in block.axes if isinstance(a.binding, Var) and a.binding in gone}
    kept = [part for part in build.conjuncts(block.predicate) if part.has_load or part.vars & gone <= values.keys()]
    axes = tuple(replace(axis, binding=inverse[axis.var]) for axis in block.axes)
    (new,) = rebind((replace(block, axes=axes, predicate=build.all_of([taken, *kept])),), values)
    assert isinstance(new, Block)
    if stray := sorted(var.name for var in free_vars(new) & gone):
        raise ScheduleError(f"cannot {action}: it uses {stray[0]} directly, not through an axis")
    return new


def _require_same_instances(old: Site[Block], new: Site[Block], indices: Sequence[Expr], action: str) -> None:
    depth, loops = own_top(old).depth, own_loops(old)
    if any(loop.end.has_load for loop in loops):
        raise ScheduleError(f"cannot {action}: the bounds of its loops are read from memory")
    before, after = instances(old.node, old.context), instances(new.node, new.context)
    require(runs_once(before, depth), action)
    require(includes(after, before, depth), action)
    require(includes(before, after, depth), f"{action}, since it would compute points that it skips now")
    in_order = (terms_in_order(site.node, site.context, depth) for site in (old, new))
    if loops and not (stage_of(old.node).independent is PROVED and all_proved(in_order) is PROVED):
        bindings = {axis.var: before.context.resolve(axis.var) for axis in old.node.axes}
        require(retimable(old.func, loops, [substitute(index, bindings) for index in indices]), action)


def _kind(block: Block, index: Expr, loop: For, action: str) -> AxisKind:
    kinds = {axis.kind for axis in block.axes if axis.var in index.vars and axis.extent is not ONE}
    if len(kinds) > 1:
        raise ScheduleError(f"cannot {action}: the index {index!r} mixes axes of different kinds")
    return kinds.pop() if kinds and loop.length != 1 else AxisKind.SPATIAL


def _with_axes(block: Block, axes: tuple[Axis, ...]) -> Block:
    """With `axes`, each bound to one loop, in place of axes that are bound to expressions of those loops."""
    by_loop = {axis.binding: axis.var for axis in axes if isinstance(axis.binding, Var)}
    values = by_loop | {axis.var: substitute(axis.binding, by_loop) for axis in block.axes}
    return replace(block, axes=axes, init=rebind(block.init, values), body=rebind(block.body, values))
