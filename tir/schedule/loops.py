"""Primitives that reshape a loop nest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

from tir.analysis.bounds import holds
from tir.analysis.dependences import reorderable
from tir.analysis.levels import move_storage_level
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.errors import Counterexample, ScheduleError
from tir.ir.expr import ONE, TRUE, ZERO, Const, Expr, Var
from tir.ir.index import linear, simplify, weighted_sum
from tir.ir.limits import MAX_SIZE
from tir.ir.stmt import For, Func, loop_var
from tir.ir.visit import changes_in
from tir.schedule.edits import guard, nest, rebind, require_room
from tir.schedule.refusal import listed, require, whole_number
from tir.schedule.site import Site, describe, find, find_loop
from tir.schedule.step import BlockRef, IntRef, LoopRef

_MAX_NAME = 200  # Splitting a loop and fusing its parts doubles the length of its name.


def require_plain(loop: For, verb: str) -> None:
    if loop.annotations:
        raise ScheduleError(f"cannot {verb} {describe(loop)}: it has annotations; unannotate it first")
    if changes_in(loop, loop.start, loop.extent):
        raise ScheduleError(f"cannot {verb} {describe(loop)}: it changes what its bounds are read from")


def _product(factors: Sequence[Expr]) -> Expr:
    return simplify(reduce(build.mul, factors)) if factors else ONE


def split(
    func: Func,
    loop: LoopRef,
    factors: Sequence[int | IntRef | None],
    preserve_unit_iters: bool = True,
    disable_predication: bool = False,
) -> tuple[Func, list[LoopRef]]:
    """Splits a loop into one per factor, outermost first. One factor may be None. A ragged tail gets a predicate."""
    site = find_loop(func, loop)
    old = site.node
    require_plain(old, "split")
    require_room(site, len(listed(factors, "factors")) - 1)
    extents = _split_extents(site, factors)
    loops = [For(loop_var(f"{old.var.name}_{n}", extent), extent, ()) for n, extent in enumerate(extents)]
    position: Expr = ZERO
    for new in loops:
        position = build.add(build.mul(position, new.extent), new.var)
    inside = simplify(build.lt(position, old.extent))
    if inside is not TRUE:
        if holds(build.le(_product(extents), old.extent), site.context.guards, quick=not disable_predication):
            inside = TRUE
        elif disable_predication and old.length is not None:  # A size may yet be ragged, so there the predicate stays.
            extra = {old.var.name: old.start.lo + old.length}
            why = Counterexample(f"it would also run iteration {old.var.name}={extra[old.var.name]}", extra)
            require(why, f"split {describe(old)} without a predicate")
    if inside.has_load:  # Proofs ignore conditions on data, and still need the old variable's range.
        inside = build.all_of([simplify(build.lt(position, old.extent.hi)), inside])
    body = rebind(old.body, {old.var: build.add(position, old.start)}, preserve_unit_iters)
    body = move_storage_level(guard(body, inside), old.var, loops[-1].var)
    return site.replaced(*nest(loops, body)), [LoopRef(new.var) for new in loops]


def _split_extents(site: Site[For], factors: Sequence[object]) -> list[Expr]:
    loop = site.node
    given: list[Expr] = [Const(whole_number(f, "a split factor", 1)) for f in factors if f is not None]
    if len(factors) - len(given) > 1 or not factors:
        raise ScheduleError(f"cannot split {describe(loop)}: give at least one factor, and None for at most one")
    known = _product(given)
    if known.lo > MAX_SIZE:
        raise ScheduleError(f"cannot split {describe(loop)}: the product of the factors is above {MAX_SIZE}")
    if len(given) < len(factors):
        given.insert(list(factors).index(None), simplify(build.ceildiv(loop.extent, known)))
    elif loop.extent.hi > known.lo and not holds(build.le(loop.extent, known), site.context.guards):
        raise ScheduleError(
            f"cannot split {describe(loop)}: the factors cover {known.lo} of its {loop.extent!r} iterations. "
            "Give None for one, and it is worked out"
        )
    return given


def fuse(func: Func, *loops: LoopRef, preserve_unit_iters: bool = True) -> tuple[Func, LoopRef]:
    """Makes one loop of perfectly nested ones, given outermost first."""
    if not loops:
        raise ScheduleError("fuse needs at least one loop")
    site = find_loop(func, loops[0])
    band = [site.node, *[find_loop(func, loop).node for loop in loops[1:]]]
    for outer, inner in itertools.pairwise(band):
        if outer.body != (inner,):
            raise ScheduleError(f"cannot fuse {describe(inner)}: it is not the whole body of loop {outer.var.name}")
    for old in band:
        require_plain(old, "fuse")
        if (old.end.has_load and (old is not band[0] or old.start.has_load)) or any(
            other.var in old.start.vars | old.extent.vars for other in band
        ):
            raise ScheduleError(f"cannot fuse {describe(old)}: its bounds depend on another of the loops or on memory")
    extent = _product([simplify(build.maximum(old.extent, 0)) for old in band])
    var = loop_var("_".join(old.var.name for old in band)[:_MAX_NAME] + "_fused", extent)
    values: dict[Var, Expr] = {}
    rest: Expr = var
    for old in reversed(band):
        radix = simplify(build.maximum(old.extent, 1))
        digit = rest if old is band[0] and old.length != 1 else build.floormod(rest, radix)
        values[old.var] = weighted_sum([(linear(digit), 1), (linear(old.start), 1)]).expr
        rest = build.floordiv(rest, radix)
    body = move_storage_level(rebind(band[-1].body, values, preserve_unit_iters), band[-1].var, var)
    return site.replaced(For(var, extent, body)), LoopRef(var)


def reorder(func: Func, *ordered_loops: LoopRef) -> tuple[Func, None]:
    """Puts loops of one perfect nest in the order given. Loops between them stay in place."""
    sites = [find_loop(func, loop) for loop in ordered_loops]
    given = [site.node for site in sites]
    if len(set(given)) < len(given):
        raise ScheduleError("cannot reorder: a loop is given twice")
    if len(given) < 2:
        return func, None
    action = f"reorder {', '.join(loop.var.name for loop in given[:-1])} and {describe(given[-1])}"
    top, bottom = min(sites, key=lambda site: len(site.ancestors)), max(sites, key=lambda site: len(site.ancestors))
    band = [top.node]
    while band[-1] is not bottom.node:
        inner = band[-1].body
        if len(inner) != 1 or not isinstance(inner[0], For):
            raise ScheduleError(f"cannot {action}: {describe(band[-1])} holds something besides the next of them")
        band.append(inner[0])
    if not all(loop in band for loop in given):
        raise ScheduleError(f"cannot {action}: they are not in one nest")
    waiting = iter(given)
    order = [next(waiting) if loop in given else loop for loop in band]
    for level, loop in enumerate(order):
        if any(inner.var in loop.start.vars | loop.extent.vars for inner in order[level:]):
            raise ScheduleError(
                f"cannot {action}: the bounds of {describe(loop)} depend on one that would be inside it"
            )
        passed = [outer for outer in band[: band.index(loop)] if outer in order[level:]]
        if changes_in(top.node, loop.end) or (loop.end.has_load and any(outer.extent.lo < 1 for outer in passed)):
            raise ScheduleError(f"cannot {action}: the bounds of {describe(loop)} could not be read in its new place")
    require(reorderable(func, band, [loop.var for loop in order]), action)
    return top.replaced(*nest(order, bottom.node.body)), None


def add_unit_loop(func: Func, block_or_loop: BlockRef | LoopRef) -> tuple[Func, LoopRef]:
    """Wraps a block or loop in a loop of one iteration."""
    site = find(func, block_or_loop)
    if not site.ancestors:
        raise ScheduleError("cannot add a loop around the root block")
    require_room(site, 1)
    var = Var("u", INDEX, 0, 0)
    return site.replaced(For(var, ONE, (site.node,))), LoopRef(var)
