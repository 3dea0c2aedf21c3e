"""Blocks as stages of a pipeline: what is needed to run one's instances elsewhere, again, or in another order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tir.analysis.accesses import Access, accesses_in, reads, shared_depth, writes
from tir.analysis.algebra import updates_commute
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.context import Context, depends_on_data
from tir.analysis.dependences import agreed_loops, race_free, stays_before
from tir.analysis.instances import Pair, lexically_before
from tir.analysis.solver import find_model
from tir.analysis.sources import covered, includes, self_contained
from tir.ir import build
from tir.ir.dtype import BOOL
from tir.ir.expr import TRUE, Buffer, Var
from tir.ir.index import linear
from tir.ir.stmt import Axis, AxisKind, Block, For, Func, Stmt, Store
from tir.ir.visit import allocated_buffers, free_vars, loaded_buffers, stored_buffers, substitute


@dataclass(frozen=True)
class Stage:
    """What a block does at one spatial point: the run of all its other axes, in their order."""

    independent: Answer  # Points share no element that one of them writes.
    pure: Answer  # Also, a point reads nothing it writes before writing it, so running it again changes nothing.


def outputs(block: Block) -> list[Buffer]:
    return [buffer for buffer in stored_buffers(block) if buffer not in allocated_buffers(block)]


def inputs(block: Block) -> list[Buffer]:
    return [b for b in loaded_buffers(block) if b not in stored_buffers(block) and b not in allocated_buffers(block)]


def serial_axes(block: Block) -> list[Axis]:
    return [axis for axis in block.axes if axis.kind is not AxisKind.SPATIAL]


def own_nest(block: Block) -> Stmt:
    """The block under one loop per axis, spatial ones outermost, whose variables are the axes' own."""
    axes = tuple(replace(axis, binding=axis.var) for axis in block.axes)
    nest: Stmt = replace(block, axes=axes, predicate=TRUE)
    for axis in reversed(block.axes_of(AxisKind.SPATIAL) + serial_axes(block)):
        nest = For(axis.var, axis.extent, (nest,), start=axis.start)
    return nest


def stage_of(block: Block) -> Stage:
    # Loop primitives rebuild a block but keep its body, so the answer is kept there.
    facts = block.body[0].facts if block.body else {}
    key = (stage_of, block.init, block.body, *[(axis.var, axis.kind) for axis in block.axes])
    if key not in facts:
        nest, spatial = own_nest(block), len(block.axes_of(AxisKind.SPATIAL))
        groups = [group for buffer in outputs(block) if (group := accesses_in(nest, buffer))]
        own = {axis.var for axis in block.axes_of(AxisKind.SPATIAL)}
        tangled = [group for group in groups if not own <= set(agreed_loops(group, 0))]
        independent = all_proved(race_free(group, depth) for group in tangled for depth in range(spatial))
        pure = all_proved([independent, *(self_contained(group, spatial) for group in groups)])
        facts[key] = Stage(independent, pure)
    stage: Stage = facts[key]
    return stage


def outer_variables(block: Block) -> frozenset[Var]:
    """What the block's body takes from outside other than through its axes."""
    return free_vars(own_nest(block))


def instances(block: Block, context: Context, axes: Sequence[Axis] | None = None) -> Access:
    """The instances of a block that runs in `context`, as writes to an array named after it, indexed by `axes`."""
    axes = block.axes if axes is None else axes
    inside = context if context.blocks and context.blocks[-1] is block else context.in_block(block)
    marker = Store(Buffer(block.name, tuple(axis.extent for axis in axes), BOOL), tuple(a.var for a in axes), TRUE)
    indices = tuple(linear(inside.resolve(axis.var)).without_units() for axis in axes)
    return Access(marker.buffer, marker, marker, indices, inside, ())


def runs_once(points: Access, depth: int) -> Answer:
    """Does each of `instances` run at most once in an iteration of the outer `depth` loops?"""
    agreed = agreed_loops([points], depth)
    if all(loop.var in agreed for loop in points.loops[depth:]):
        return PROVED
    pair = Pair(points, points, depth)
    model = find_model([*pair.conditions, pair.ahead_in(pair.shared)])
    return pair.describe(model, ", and ", " it again") if isinstance(model, dict) else model


def terms_in_order(block: Block, context: Context, depth: int) -> Answer:
    """Does each spatial point meet its other axes in their order, or start with its init and not mind the order?"""
    points = instances(block, context, block.axes_of(AxisKind.SPATIAL))
    values = [points.context.resolve(axis.var) for axis in serial_axes(block)]
    commute = updates_commute(block) is PROVED
    if not values or (commute and not block.init):
        return PROVED
    if commute:
        first = replace(points, context=points.context.in_init_of(block), position=(0,))
        return stays_before([first], [replace(points, position=(1,))], depth)
    pair = Pair(points, points, depth)
    backwards = lexically_before([substitute(value, pair.copies) for value in values], values)
    model = find_model([*pair.conditions, pair.ahead_in(pair.shared), backwards])
    return pair.describe(model, " before ", " it, against the order of its axes") if isinstance(model, dict) else model


def inits_run(block: Block, context: Context, depth: int) -> Answer:
    """Does each spatial point that runs in an iteration of the outer `depth` loops run its init there?"""
    points = instances(block, context, block.axes_of(AxisKind.SPATIAL))
    return includes(replace(points, context=points.context.in_init_of(block)), points, depth) if block.init else PROVED


def runs_whole_points(block: Block, context: Context, depth: int) -> Answer:
    """Does an iteration of the outer `depth` loops that starts a spatial point finish it, with each term once?"""
    serial = serial_axes(block)
    if not serial:
        return PROVED
    points = instances(block, context)
    others = {axis.var: Var(axis.var.name, axis.var.dtype, axis.var.lo, axis.var.hi) for axis in serial}
    indices = tuple(linear(others[a.var]) if a.var in others else i for a, i in zip(block.axes, points.indices))
    inside = points.context.assuming(
        *[build.le(a.start, others[a.var]) for a in serial],
        *[build.lt(others[a.var], a.end) for a in serial],
    )
    answer = includes(points, replace(points, indices=indices, context=inside), depth)
    if answer is PROVED:
        answer = runs_once(points, depth)
    return terms_in_order(block, context, depth) if answer is PROVED else answer


def settled(func: Func, group: Sequence[Access], sources: Sequence[Access], depth: int) -> Answer:
    """Do the reads `group` get the last value that `sources` give in an iteration of the outer `depth` loops?

    They do if no source writes the element later, or if it only recomputes the same value.
    """
    if stays_before(sources, group, depth, quick=True) is PROVED or _recomputed_alike(func, group, sources, depth):
        return PROVED
    return stays_before(sources, group, depth)


def _recomputed_alike(func: Func, group: Sequence[Access], sources: Sequence[Access], depth: int) -> bool:
    block = sources[-1].block
    if block is None or any(w.block is not block for w in sources) or stage_of(block).pure is not PROVED:
        return False
    taken = [sources[-1].context.resolve(var) for var in outer_variables(block)]  # Such as an outer block's axes.
    if any(depends_on_data(e) or loop.var in e.vars for e in taken for loop in sources[-1].loops[depth:]):
        return False
    for read in group:
        level = shared_depth(read, *sources)
        if read.is_write or read.position < sources[-1].position or covered(read, sources, level) is not PROVED:
            return False
        if serial_axes(block) and not _finished(block, sources[-1], level):
            return False
    for buffer in inputs(block):
        own = [read for read in reads(func, buffer) if read.inside(block)]
        near = [write for write in writes(func, buffer) if own and shared_depth(write, own[0]) >= depth]
        earlier = [write for write in near if write.position < own[0].position]
        later = near[len(earlier) :]
        if settled(func, own, earlier, depth) is not PROVED or stays_before(own, later, depth) is not PROVED:
            return False
    return True


def _finished(block: Block, write: Access, depth: int) -> bool:
    direct = any(stmt is write.stmt for stmt in block.body)
    return direct and runs_whole_points(block, write.context, depth) is PROVED


@dataclass(frozen=True)
class Neighbours:
    """Some accesses of one buffer that a step moves, and the other accesses, which stay, in program order."""

    func: Func
    moved: Sequence[Access]
    others: Sequence[Access]


def keeps_neighbours(old: Neighbours, new: Neighbours, depth: int) -> Answer:
    """Do the accesses that stay fall on the same side of the moved ones, both before and after the step?

    The move must be within one iteration of the outer `depth` loops.
    """
    if not old.moved or not new.moved:
        return PROVED
    if len(old.others) != len(new.others):
        return Unknown(f"the step changes other accesses of {old.moved[0].buffer.name}")
    count = sum(other.position < old.moved[0].position for other in old.others)
    for side in (new, old):
        earlier, later = (
            [other for other in part if shared_depth(other, *side.moved) >= depth]
            for part in (side.others[:count], side.others[count:])
        )
        answer = settled(side.func, side.moved, earlier, depth)
        if answer is PROVED:
            answer = stays_before(side.moved, [other for other in later if other.is_write], depth)
        if answer is PROVED and (stores := [access for access in side.moved if access.is_write]):
            answer = settled(side.func, [other for other in later if not other.is_write], stores, depth)
        if answer is not PROVED:
            return answer
    return PROVED
