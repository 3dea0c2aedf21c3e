"""The loops that a moved block gets: which of its points go with a box of a buffer.

This only shapes the nest, as TVM would. The step is proved afterwards, on the exact accesses.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from tir.analysis.accesses import Access, accesses_in
from tir.analysis.bounds import holds, lower_bound, upper_bound
from tir.analysis.inverse import Inverse
from tir.analysis.regions import Interval, bounding_box, span
from tir.analysis.stages import outer_variables, own_nest
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import ONE, ZERO, Buffer, Expr, Var
from tir.ir.index import Linear, digit_of, linear, simplify
from tir.ir.stmt import Axis, AxisKind, Block, For, Stmt, loop_var
from tir.ir.visit import allocated_buffers, postorder
from tir.schedule.edits import nest, rebind
from tir.schedule.site import Site

Boxes = Mapping[Buffer, Sequence[Interval]]
Domain = dict[Var, Interval]  # An axis that is left out runs in full.


def boxes_of(groups: Mapping[Buffer, Sequence[Access]], loop: Site[For]) -> Boxes:
    """What each group of accesses touches in one iteration of `loop`. Guards count only within blocks of blocks."""
    plain = len(loop.context.blocks) + 1
    return {
        buffer: bounding_box(group, loop.depth + 1, guarded=all(len(a.context.blocks) > plain for a in group))
        for buffer, group in groups.items()
        if group
    }


def producing_domain(block: Block, wanted: Boxes) -> Domain:
    """The points that write what is `wanted`."""
    domain = _domain(block, wanted, consuming=False)
    return {axis.var: domain[axis.var] for axis in block.axes_of(AxisKind.SPATIAL) if axis.var in domain}


def consuming_domain(block: Block, ready: Boxes) -> Domain:
    """The points whose last read is among what is `ready`."""
    return _domain(block, ready, consuming=True)


def _domain(block: Block, theirs: Boxes, consuming: bool) -> Domain:
    domain: Domain = {}
    axes = [axis.var for axis in block.axes]
    for buffer, sides in theirs.items():
        own = [access for access in accesses_in(own_nest(block), buffer) if access.is_write != consuming]
        if not own:
            continue
        box = [
            span(ZERO, dim) if _uses_floats(side) else Interval(side.lo.without_units(), side.hi.without_units())
            for side, dim in zip(sides, buffer.dims)
        ]
        footprint = bounding_box(own, len(axes), guarded=True)
        # An axis with one value is gone from the footprint, yet it should run only where the box holds that value.
        units = {var: side for var in axes for index, side in zip(own[0].node.indices, box) if _only(var, index, own)}
        for var, interval in (units | _solve(footprint, box, axes, consuming)).items():
            domain[var] = domain[var].hull(interval) if var in domain else interval
    return domain


def _uses_floats(side: Interval) -> bool:
    """No proof could follow such an index."""
    return any(node.dtype.is_float for node in postorder(*side.lo.terms, *side.hi.terms))


def _only(var: Var, index: Expr, group: Sequence[Access]) -> bool:
    return index is var and var.lo == var.hi and all(a.node.indices == group[0].node.indices for a in group)


def _solve(footprint: list[Interval], box: list[Interval], axes: list[Var], consuming: bool) -> Domain:
    found: Domain = {}
    for own, wanted in zip(footprint, box):
        if own.lo.terms != own.hi.terms or len(own.lo.terms) != 1:
            continue
        ((atom, c),) = own.lo.terms.items()
        base, below, radix = digit_of(atom)
        if not isinstance(base, Var) or base not in axes or radix:
            continue
        lo, hi = wanted.lo - own.hi.const, wanted.hi - (own.hi if consuming else own.lo).const
        lo, hi = (lo, hi) if c > 0 else (-hi, -lo)
        interval = Interval((lo + (abs(c) - 1)) // abs(c) * below, hi // abs(c) * below + (below - 1))
        found[base] = found[base].hull(interval) if base in found else interval
    plain = all(len(own.lo.terms) <= 1 and all(isinstance(a, Var) for a in own.lo.terms) for own in footprint)
    if not plain and all(own.lo == own.hi for own in footprint):
        found |= _through_layout([own.lo for own in footprint], box, axes)
    return found


def _through_layout(indices: list[Linear], box: list[Interval], axes: list[Var]) -> Domain:
    """Where the indices are a tiled or fused layout of the axes, the points at the two corners of the box."""
    offsets = [Var("index", lo=index.lo, hi=index.hi) for index in indices]
    inverse = Inverse(indices, [linear(offset) for offset in offsets], axes).solved
    loops = [For(var, side.extent.expr, (), start=side.lo.expr) for var, side in zip(offsets, box)]
    return {var: Interval(lower_bound(value, loops), upper_bound(value, loops)) for var, value in inverse.items()}


def axes_over(extents: Sequence[Expr], names: Sequence[str] = ()) -> tuple[Axis, ...]:
    """Spatial axes, `v<n>` unless named. Each is bound to itself until its block is given loops."""
    variables = [loop_var(names[n] if names else f"v{n}", extent) for n, extent in enumerate(extents)]
    return tuple(Axis(var, AxisKind.SPATIAL, extent, var) for var, extent in zip(variables, extents))


def _with_axes_for(block: Block, used: Sequence[For], around: Sequence[For], action: str) -> Block:
    """With a new spatial axis in place of each of the loops `used` in its body."""
    axes, variables = [], {loop.var for loop in used}
    for loop in used:
        start = lower_bound(linear(loop.var), around)
        extent = (upper_bound(linear(loop.var), around) - start + 1).expr
        axes.append(
            Axis(loop_var(f"v{loop.var.name}", extent, start.expr), AxisKind.SPATIAL, extent, loop.var, start.expr)
        )
    domains = [axis.end for axis in block.axes] + [dim for buffer in allocated_buffers(block) for dim in buffer.dims]
    if stray := sorted(var.name for extent in domains for var in extent.vars & variables):
        raise ScheduleError(f"cannot {action}: the extent of one of its axes or buffers changes with loop {stray[0]}")
    values: dict[Var, Expr] = {loop.var: axis.var for loop, axis in zip(used, axes)}
    return replace(block, axes=(*axes, *block.axes), init=rebind(block.init, values), body=rebind(block.body, values))


def through_axes(site: Site[Block], action: str, kept: Container[Stmt] = ()) -> Site[Block]:
    """The same block, with an axis for each loop around it that it uses directly, but for those `kept`."""
    free = outer_variables(site.node)
    used = [loop for loop in site.loops if loop.var in free and loop not in kept]
    return site.rebuilt(_with_axes_for(site.node, used, site.loops, action)) if used else site


def own_top(site: Site[Stmt]) -> Site[Stmt]:
    """The outermost loop that holds nothing but this statement, or else the statement."""
    while isinstance(parent := site.ancestors[-1], For) and len(parent.body) == 1:
        site = site.parent
    return site


def own_loops(site: Site[Stmt]) -> list[For]:
    """The loops from `own_top` down."""
    return site.loops[len(own_top(site).loops) :]


def nest_over(block: Block, domain: Domain, target: Site[For], keep_units: bool) -> Stmt:
    """`nest_given`, for a place directly in the loop `target`."""
    return nest_given(block, domain, target.context.in_loop(target.node).guards, keep_units)


def nest_given(block: Block, domain: Domain, given: Sequence[Expr], keep_units: bool = True) -> Stmt:
    """The block under a loop `ax<n>` for each axis, with a predicate where the domain sticks out of the axis's."""
    loops: list[For] = []
    axes = []
    conditions: list[Expr] = []
    for axis in block.axes:
        whole = span(axis.start, axis.extent)
        interval = _trimmed(domain.get(axis.var, whole), whole, given)
        extent, binding = interval.extent.expr, interval.lo
        if keep_units or extent is not ONE:
            loops.append(For(loop_var(f"ax{len(loops)}", extent), extent, ()))
            binding = binding + linear(loops[-1].var)
        inside = [*given, *[build.lt(loop.var, loop.extent) for loop in loops[-1:]]]
        conditions += [part for part in whole.conditions(binding) if not holds(part, inside, quick=True)]
        axes.append(replace(axis, binding=binding.expr))
    return nest(loops, (replace(block, axes=tuple(axes), predicate=simplify(build.all_of(conditions))),))[0]


def _trimmed(wanted: Interval, whole: Interval, given: Sequence[Expr]) -> Interval:
    """A box that moves keeps its extent; one that stands still, or that spans the axis, is cut to it."""
    if wanted == whole or all(
        holds(c, given, quick=True) for end in (whole.lo, whole.hi) for c in wanted.conditions(end)
    ):
        return whole
    common = wanted.meet(whole)
    if common.lo.terms or common.hi.terms:
        return wanted
    return common if common.extent.const > 0 else whole
