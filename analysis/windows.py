"""How the elements that a stage touches move along a loop: what repeats, in which direction, and over what span."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tir.analysis.accesses import Access
from tir.analysis.answers import PROVED, Answer
from tir.analysis.bounds import holds, lower_bound, upper_bound
from tir.analysis.instances import Pair
from tir.analysis.regions import Interval
from tir.analysis.solver import Model, find_model, value_in
from tir.analysis.sources import includes, touches
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import TRUE, Apply, Const, Expr, Op, Var
from tir.ir.index import Linear, at_least_zero, digit_of, linear, simplify, slack
from tir.ir.stmt import For
from tir.ir.visit import postorder, rewrite, substitute

_EAGER_GUESSES = 2
_MIDWAY_OF_A_SIZE = 4  # Twice this for a size, which starts at 1, so that its loops reach their midway.


def stepped(form: Linear, var: Var, steps: int) -> Linear:
    """`form`, so many iterations later."""
    return form.substitute({var: build.add(var, steps)})


def restricted(access: Access, *conditions: Expr) -> Access:
    return replace(access, context=access.context.assuming(*conditions))


def earlier(access: Access, depth: int, distance: int) -> Access:
    """The instances of `distance` iterations ago, of the loop at `depth`, as if they were in this one."""
    loop = access.loops[depth]
    back = {loop.var: build.sub(loop.var, distance)}
    context = replace(access.context, guards=()).assuming(
        build.le(loop.start, back[loop.var]), *[substitute(guard, back) for guard in access.guards]
    )
    return replace(access, indices=tuple(index.substitute(back) for index in access.indices), context=context)


def repeats(write: Access, depth: int, distance: int = 1) -> bool:
    """May iterations of the loop at `depth` that are `distance` apart write one element?"""
    before = earlier(write, depth, distance)
    if not write.data:
        again = [*write.guards, touches(before, depth + 1, write.indices)]
        inner = Linear(dict.fromkeys(write.varying(depth + 1), 1))
        if any(_example(again, corner) is not None for corner in (-inner, inner)):
            return True
    return find_model(Pair(write, before, depth + 1).conditions) is not PROVED


def _example(conditions: Sequence[Expr], towards: Linear, *shown: Linear) -> Model | None:
    """Tries one point before z3 is asked: the variables of `towards` at their far ends, and the others midway."""
    variables = frozenset[Var]().union(*[each.vars for each in conditions], *[form.vars for form in shown])
    if any(var.dtype is not INDEX for var in variables):
        return None
    model = {var: min((var.lo + var.hi + 1) // 2, var.lo + _MIDWAY_OF_A_SIZE * (1 + (var.lo > 0))) for var in variables}
    model |= {var: var.hi if towards.terms[var] > 0 else var.lo for var in variables if var in towards.terms}
    values = {var: Const(value) for var, value in model.items()}
    return model if all(simplify(substitute(condition, values)) is TRUE for condition in conditions) else None


def periods(write: Access, depth: int) -> list[int]:
    """The numbers of iterations of the loop at `depth` after which a `%` in the indices comes round."""
    var = write.loops[depth].var
    digits = map(digit_of, postorder(*[index.expr for index in write.indices], enter=lambda e: var in e.vars))
    return sorted({below * radix for _, below, radix in digits if radix})


def written_before(write: Access, depth: int, skipped: Expr) -> Answer:
    """Did the previous iteration of the loop at `depth` write the element of each instance that is `skipped`?"""
    return includes(earlier(write, depth, 1), restricted(write, skipped), depth + 1)


def sharpened(form: Linear, given: Sequence[Expr]) -> Linear:
    """Without the mins and maxes whose outcome follows from the conditions `given`."""

    def rule(expr: Expr) -> Expr | None:
        if isinstance(expr, Apply) and expr.op in (Op.MIN, Op.MAX) and expr.dtype is INDEX:
            quick = not any(build.is_op(node, Op.SELECT) for node in postorder(expr))
            for smaller, larger in (expr.args, expr.args[::-1]):
                if holds(build.le(smaller, larger), given, quick):
                    return smaller if expr.op is Op.MIN else larger
        return None

    return linear(rewrite(form.expr, rule))


def unclamped(interval: Interval, var: Var) -> Interval:
    """Without the mins and maxes that stop it at an edge as `var` grows, so that it moves in even steps."""

    def rule(expr: Expr) -> Expr | None:
        moving = [side for side in expr.args if var in side.vars]
        return moving[0] if len(moving) == 1 and (build.is_op(expr, Op.MIN) or build.is_op(expr, Op.MAX)) else None

    lo, hi = (sharpened(linear(rewrite(end.expr, rule)), ()) for end in (interval.lo, interval.hi))
    return Interval(lo, hi)


def likely_box(group: Sequence[Access], depth: int, *more: Expr) -> list[Interval]:
    """A box for one iteration of the outer `depth` loops, as simple as all the guards make it. Prove it before use."""
    given = list(dict.fromkeys([*[guard for access in group for guard in access.guards], *map(simplify, more)]))

    def sharp(interval: Interval) -> Interval:
        return Interval(sharpened(interval.lo, given), sharpened(interval.hi, given))

    distinct = {(access.indices, access.guards, access.loops): access for access in group}.values()
    guarded = [_over_guarded_axes(access, depth) for access in distinct]
    sides = zip(*[[_swept(index, access.loops[depth:]) for index in access.indices] for access in guarded])
    return [reduce(lambda a, b: sharp(a.hull(b)), map(sharp, side)) for side in sides]


def _swept(index: Linear, loops: Sequence[For]) -> Interval:
    """Takes one loop at a time, innermost first, so that a moving start cancels against the extent."""
    lo, hi = lower_bound(index, ()), upper_bound(index, ())
    for loop in reversed(loops):
        lo, hi = lower_bound(lo, (loop,)), upper_bound(hi, (loop,))
    return Interval(lo.without_units(), hi.without_units())


def _over_guarded_axes(access: Access, depth: int) -> Access:
    """Each axis of the block that guards cut down, as one more loop over the range that they leave it."""
    context, inner = access.context, set(access.varying(depth))
    limits = [form.without_units().partition(inner) for guard in access.guards if (form := slack(guard)) is not None]
    loops, values = [], dict(context.values)
    for axis in access.block.axes if access.block and limits else ():
        binding = linear(context.resolve(axis.var)).without_units()
        moving, fixed = binding.partition(inner)
        whole = left = _swept(binding, access.loops[depth:])
        for part, rest in limits if moving.terms else ():
            if part == moving:
                left = left.meet(Interval(fixed - rest, left.hi))
            elif part == -moving and rest.terms:  # A fixed end of the axis would only blur the front.
                left = left.meet(Interval(left.lo, fixed + rest))
        if left != whole:
            values[axis.var] = var = Var(axis.var.name, INDEX, binding.lo, binding.hi)
            loops.append(For(var, left.extent.expr, (), start=left.lo.expr))
    if not loops or any(index.dtype is not INDEX for index in access.node.indices):
        return access
    context = replace(context, loops=(*context.loops, *loops), values=values)
    indices = tuple(linear(context.resolve(index)).without_units() for index in access.node.indices)
    return replace(access, indices=indices, context=context)


def direction(interval: Interval, var: Var, given: Sequence[Expr]) -> int:
    """1 if the low end never falls as `var` grows, else -1 if the high end never rises, else 0."""
    claims = {
        sign: at_least_zero((end - stepped(end, var, -1)) * sign) for sign, end in ((1, interval.lo), (-1, interval.hi))
    }
    for quick in (True, False):
        for sign, claim in claims.items():
            if holds(claim, given, quick):
                return sign
    return 0


def greatest(form: Linear, given: Sequence[Expr], least: int, limit: int, towards: Linear | None = None) -> int | None:
    """A proved upper bound on `form` from `least` to `limit`: the smallest, unless z3 gives up on that.

    `towards` says in which corner the greatest value is likely to be, if `form` itself does not.
    """
    if form.hi > least and (example := _example(given, towards or form, form)) is not None:
        least = max(least, value_in(example, form))
    if least > limit:
        return None
    if form.hi <= least:
        return least
    bound, guesses = form.hi if form.hi <= limit else None, 0
    while bound is None or least < bound:
        # The value in a model is most often the greatest. Failing that, halve the range.
        trial = least if guesses < _EAGER_GUESSES else limit if bound is None else (least + bound) // 2
        within = at_least_zero(-form + trial)
        model = PROVED if holds(within, given, quick=True) else find_model([*given, build.negate(within)])
        guesses += 1
        if model is PROVED:
            bound = trial
        else:
            least = max(trial + 1, value_in(model, form) if isinstance(model, dict) else 0)
            if least > limit:
                return None
    return bound


def outermost(group: Sequence[Access], dim: int, sign: int) -> list[Access]:
    """Of accesses whose indices in one dimension differ by a constant, only the one furthest towards `sign`."""
    ordered = sorted(group, key=lambda access: access.indices[dim].const * sign)
    loops = [tuple(loop.var for loop in access.loops) for access in ordered]
    return list({(a.indices[dim] - a.indices[dim].const, a.guards, v): a for a, v in zip(ordered, loops)}.values())


def live_span(group: Sequence[Access], dim: int, loops: range, sign: int, limit: int) -> int | None:
    """An F such that no access is F or more behind a write of its own or an earlier iteration of `loops` (depths).

    Behind means lower in dimension `dim`, or higher if `sign` is -1. Taking that index modulo F then clobbers
    nothing: an element that shares a slot with a live one would be F ahead of its read, or F behind its write.
    """
    most: int | None = 0
    for write in outermost([access for access in group if access.is_write], dim, sign):
        for access in outermost(group, dim, -sign)[::-1]:
            pair = Pair(replace(access, indices=()), write, loops.start)
            order = [var for var in pair.shared[: len(loops)] if var.lo != var.hi]
            in_time = pair.ahead_in(order, second_ahead=True, if_equal=True)
            if len(order) == 1:  # In this form, arithmetic can use it.
                in_time = build.le(pair.copies[order[0]], order[0])
            lead = (write.indices[dim].substitute(pair.copies) - access.indices[dim]) * sign
            if most is not None:
                at_once = lead.substitute({pair.copies[var]: var for var in order})
                most = greatest(lead, [*pair.conditions, in_time], most, limit - 1, at_once)
    return None if most is None else most + 1


def span_behind(group: Sequence[Access], dim: int, front: Linear, sign: int, limit: int) -> int | None:
    """An F such that each access is at `front`, or less than F behind it. `front` is an index times `sign`."""
    for access in outermost(group, dim, sign):
        if not holds(at_least_zero(front - access.indices[dim] * sign), access.guards):
            return None
    most: int | None = 0
    for access in outermost(group, dim, -sign):
        if most is not None:
            most = greatest(front - access.indices[dim] * sign, access.guards, most, limit - 1)
    return None if most is None else most + 1
