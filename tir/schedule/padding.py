"""Separates the border of a padding stage from its inside."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.accesses import accesses
from tir.analysis.answers import all_proved
from tir.analysis.bounds import holds
from tir.analysis.regions import Interval, span
from tir.analysis.sources import covered
from tir.analysis.stages import stage_of
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Apply, Expr, Load, Op, Var
from tir.ir.index import linear, simplify, slack
from tir.ir.stmt import Axis, Block, Body, For, Func, If, Stmt, Store, loop_var
from tir.ir.visit import clone, free_vars, substitute
from tir.schedule.domains import own_loops
from tir.schedule.edits import nest, rebind
from tir.schedule.formulas import formula_of
from tir.schedule.refusal import require
from tir.schedule.site import Site, child_blocks, find_block, find_loop
from tir.schedule.step import BlockRef, LoopRef


def decompose_padding(func: Func, block: BlockRef, loop: LoopRef) -> tuple[Func, BlockRef]:
    """Of a block that stores `if_then_else(inside, value, pad)`, leaves only the inside.

    A new block `<name>_pad_const`, just before `loop`, first fills the whole region with the pad.
    """
    site, top = find_block(func, block), find_loop(func, loop)
    old = site.node
    action = f"decompose the padding of block {old.name} at loop {top.node.var.name}"
    if not site.ancestors or top.node not in site.loops:
        raise ScheduleError(f"cannot {action}: the loop is not around it")
    target, value = formula_of(site, action)
    inside, kept, pad = _sides(value, action)
    require(stage_of(old).pure, action)
    group = [access for access in accesses(func, target.buffer) if access.under(top.node.var)]
    own = [access for access in group if access.is_write and access.inside(old)]
    others = [access for access in group if not access.inside(old)]
    if any(access.is_write for access in others):
        raise ScheduleError(f"cannot {action}: something else under the loop writes {target.buffer.name}")
    require(all_proved(covered(read, own, top.depth) for read in others), f"{action}, as the pad would be read")

    fill = _fill_nest(site, top, Store(target.buffer, target.indices, pad), action)
    loops = [other for other in own_loops(site) if other not in top.loops]
    rest = _inside_nest(site, loops, inside, target, kept)
    first = find_loop(func, loops[0].var) if loops else site
    if first.node is not top.node:
        top = find_loop(first.replaced(*rest), loop)
        rest = (top.node,)
    return top.replaced(*fill, *rest), BlockRef(child_blocks(fill)[0].id)


def _sides(value: Expr, action: str) -> tuple[Expr, Expr, Expr]:
    """The condition of the inside, the value there, and the pad."""
    if isinstance(value, Apply) and value.op in (Op.IF_THEN_ELSE, Op.SELECT) and not value.args[0].has_load:
        condition, then, orelse = value.args
        if not orelse.has_load:
            return condition, then, orelse
        if not then.has_load:
            return build.negate(condition), orelse, then
    raise ScheduleError(f"cannot {action}: it must store if_then_else(a condition on its axes, a value, a constant)")


def _fill_nest(site: Site[Block], top: Site[For], store: Store, action: str) -> Body:
    """Copies of the loops and branches from `top` down, around a block that makes `store`."""
    block = site.node
    body: Body = (Block(f"{block.name}_pad_const", block.axes, (store,), predicate=block.predicate),)
    between = site.ancestors[len(top.ancestors) :]
    for stmt, child in reversed(list(zip(between, (*between[1:], block)))):
        if isinstance(stmt, If):
            body = (If(stmt.condition if child in stmt.body else build.negate(stmt.condition), body),)
        elif isinstance(stmt, For):
            body = (For(stmt.var, stmt.extent, body, start=stmt.start),)
    if not site.context.in_block(block).certain or not free_vars(body[0]) <= free_vars(top.node):
        raise ScheduleError(f"cannot {action}: where it runs depends on values that are computed inside the loop")
    return clone(body)


def _inside_nest(site: Site[Block], loops: list[For], inside: Expr, target: Load, value: Expr) -> Body:
    """The axes count from the corner of the inside. A loop that is an axis's whole binding shrinks with it."""
    block = site.node
    bindings = {axis.var: axis.binding for axis in block.axes}
    tied = frozenset[Var]().union(*[loop.end.vars for loop in loops])
    shrinkable = {loop.var: loop for loop in loops if loop.var not in tied}
    shifted: dict[Var, Expr] = {}
    shrunk: dict[Var, For] = {}
    axes = []
    for axis in block.axes:
        side = _side_of(axis, inside, frozenset(site.func.sizes))
        binding = linear(axis.binding) - side.lo
        if isinstance(axis.binding, Var) and (loop := shrinkable.pop(axis.binding, None)):
            part = side.meet(span(loop.start, loop.extent))
            var = loop_var(loop.var.name, part.extent.expr)
            shrunk[loop.var] = replace(loop, var=var, start=build.as_expr(0), extent=part.extent.expr)
            shifted[loop.var] = (linear(var) + part.lo).expr
        axes.append(Axis(loop_var(axis.var.name, side.extent.expr), axis.kind, side.extent.expr, binding.expr))
        shifted[axis.var] = (linear(axes[-1].var) + side.lo).expr
    new_loops = [shrunk.get(loop.var, loop) for loop in loops]
    context = (find_loop(site.func, loops[0].var) if loops else site).context
    for loop in new_loops:
        context = context.in_loop(loop)
    parts = [*build.conjuncts(block.predicate), *build.conjuncts(substitute(inside, bindings))]
    parts = [simplify(substitute(part, shifted)) for part in parts]
    predicate = build.all_of(part for part in parts if not holds(context.resolve(part), context.guards, quick=True))
    body: tuple[Stmt, ...] = (Store(target.buffer, target.indices, value),)
    return nest(new_loops, rebind((replace(block, axes=tuple(axes), body=body, predicate=predicate),), shifted))


def _side_of(axis: Axis, inside: Expr, sizes: frozenset[Var]) -> Interval:
    """The part of an axis's domain that the inequalities of `inside` leave."""
    side = span(axis.start, axis.extent)
    for part in build.conjuncts(inside):
        if (form := slack(part)) is None or not (c := form.terms.get(axis.var, 0)):
            continue
        rest = form - linear(axis.var) * c
        if rest.vars <= sizes:
            side = side.meet(Interval(-(rest // c), side.hi) if c > 0 else Interval(side.lo, rest // -c))
    return side
