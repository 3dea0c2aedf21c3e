"""Sliding windows: a stage that is stored outside a loop computes, in each iteration, only what is new.

Loops are taken outermost first, and the stages in one from consumer to producer. Each stage is first cut down to
what its consumers now read, and then loses what the previous iteration computed. The loop starts a few iterations
early, so that a chain of stages fills up one step at a time and each window stays as small as in the steady state.

Boxes only suggest the conditions. One is used when the engine has proved it, and otherwise the stage recomputes.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace

from tir.analysis.accesses import Access, accesses
from tir.analysis.answers import PROVED
from tir.analysis.bounds import holds, upper_bound
from tir.analysis.levels import compute_depth, depth_inside, stored_blocks
from tir.analysis.producers import Producer, Producers
from tir.analysis.regions import Interval, bounding_box
from tir.analysis.sources import touches
from tir.analysis.stages import outputs
from tir.analysis.windows import (
    direction,
    earlier,
    likely_box,
    periods,
    repeats,
    restricted,
    sharpened,
    stepped,
    unclamped,
    written_before,
)
from tir.codegen.passes.checks import without_checks
from tir.codegen.passes.fold import Front, Window, folded
from tir.codegen.passes.narrow import narrowed_stage, started_early, with_splits_undone
from tir.codegen.passes.nests import with_body
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import FALSE, TRUE, Buffer, Expr, Var
from tir.ir.index import Linear, at_least_zero, linear, simplify, slack
from tir.ir.stmt import Block, Func, cached_fact
from tir.ir.visit import transform

_LONGEST_WARM_UP = 1024
_LARGEST_TEST = 200  # Nodes. A longer one would cost more than most stages.
_SHORT_PERIOD = 8  # Up to this, an iteration looks back at each earlier one of the period.


def slide_windows(func: Func, target: Target) -> Func:
    return slid(func)[0]


@cached_fact
def slid(func: Func) -> tuple[Func, list[Window]]:
    """The function with its storage levels carried out, and what became of each buffer that has one."""
    if not stored_blocks(func.root):
        return func, []
    slider = _Slider(with_splits_undone(func))
    for depth in range(max([window.compute_depth for window in slider.windows.values()], default=0)):
        slider.slide_at(depth)
    windows = list(slider.windows.values())
    return folded(slider.func, windows), windows


@dataclass
class _Kept:
    """The instances of a stage that stay: those whose element is within `sides`, and that meet `conditions`."""

    write: Access
    sides: dict[int, Interval] = field(default_factory=dict)
    conditions: list[Expr] = field(default_factory=list)  # On loop variables and `element`.

    def __post_init__(self) -> None:
        self.element = [Var("element") for _ in self.write.indices]

    @property
    def instances(self) -> Access:
        return restricted(self.write, _within(self.sides, self.write))


def _within(sides: dict[int, Interval], access: Access) -> Expr:
    return build.all_of(part for dim, side in sides.items() for part in side.conditions(access.indices[dim]))


def _oriented(interval: Interval, sign: int) -> Interval:
    return interval if sign > 0 else Interval(-interval.hi, -interval.lo)


def _moving(box: list[Interval], var: Var) -> dict[int, Interval]:
    return {dim: side for dim, side in enumerate(box) if var in side.lo.vars | side.hi.vars}


def _proved_sides(model: list[Access], users: list[Access], depth: int) -> dict[int, Interval]:
    """The sides that move, of a box like that of `model` that holds all `users` in each iteration of their loop."""
    var, sides = model[0].loops[depth].var, {}
    for dim, side in _moving(likely_box(model, depth + 1), var).items():
        even = unclamped(side, var)
        options = [even, Interval(even.lo, side.hi), Interval(side.lo, even.hi), side]
        for option in dict.fromkeys(options):
            if all(holds(_within({dim: option}, user), user.guards) for user in users):
                sides[dim] = option
                break
    return sides


def _moves_inside(stage: Producer, write: Access, depth: int) -> bool:
    inner = [loop.var for loop in write.loops[depth + 1 : stage.compute_depth]]
    return any(write.loops[depth].var in index.vars and not index.vars.isdisjoint(inner) for index in write.indices)


def _warm_up(write: Access, depth: int) -> int:
    """How many iterations earlier the front of the window is behind all that the first one computes."""
    loop = write.loops[depth]
    moving = _moving(likely_box([write], depth + 1), loop.var)
    if len(moving) != 1 or loop.end.has_load:
        return 0
    (side,) = moving.values()
    sign = direction(side, loop.var, earlier(write, depth, 1).guards)
    if not sign:
        return 0
    rear, front = _oriented(side, sign).lo, _oriented(unclamped(side, loop.var), sign).hi

    def is_behind(steps: int) -> bool:
        gap = rear - stepped(front, loop.var, -steps - 1) - 1
        return holds(at_least_zero(gap.substitute({loop.var: loop.start})), write.guards, quick=True)

    return bisect_left(range(_LONGEST_WARM_UP), True, key=is_behind) % _LONGEST_WARM_UP


class _Slider:
    def __init__(self, func: Func) -> None:
        original = without_checks(func)
        self.producers = Producers(original)
        self.windows: dict[Buffer, Window] = {}
        for block in stored_blocks(original.root):
            assert block.storage
            for buffer in outputs(block):
                group = accesses(original, buffer)
                if write := next((a for a in group if a.is_write and a.inside(block)), None):
                    depths = depth_inside(write.loops, block.storage.loop), compute_depth(group)
                    self.windows[buffer] = Window(buffer, block.storage.memory == "register", *depths)
        body = transform(func.root.body, lambda s: replace(s, storage=None) if isinstance(s, Block) else None)
        self.func = with_body(func, body)

    def _write(self, stage: Producer) -> Access | None:
        """None once nothing is left of the stage."""
        return next(iter(stage.writes(without_checks(self.func))), None)

    def _windows_of(self, stage: Producer) -> list[Window]:
        return [self.windows[buffer] for buffer in stage.buffers if buffer in self.windows]

    def _note(self, stage: Producer, text: str) -> None:
        for window in self._windows_of(stage):
            window.note(text)

    def slide_at(self, depth: int) -> None:
        by_loop: dict[Var, dict[Producer, None]] = {}
        for buffer, window in self.windows.items():
            if not window.storage_depth <= depth < window.compute_depth:
                continue
            stage = self.producers.of(buffer)
            if not isinstance(stage, Producer):
                window.note(f"it does not slide, since {stage}")
            elif (write := self._write(stage)) and (loop := write.loops[depth]).var.lo != loop.var.hi:
                if not any(repeats(write, depth, distance) for distance in (1, *periods(write, depth))):
                    window.note(f"neighbouring iterations of loop {loop.var.name} share no element")
                elif (answer := self.producers.steady(stage, depth)) is not PROVED:
                    window.note(f"it does not slide along loop {loop.var.name}, since {answer}")
                else:
                    by_loop.setdefault(loop.var, {})[stage] = None
        for stages in by_loop.values():
            self._slide_loop(list(stages), depth)

    def _slide_loop(self, sliding: list[Producer], depth: int) -> None:
        stages = self.producers.feeding(sliding, depth)
        writes = {stage: write for stage in sliding if (write := self._write(stage))}
        loop = next(iter(writes.values())).loops[depth]
        # Where an inner loop moves the same dimension, it warms up instead, in smaller steps.
        is_finest = not any(_moves_inside(stage, write, depth) for stage, write in writes.items())
        if is_finest and (steps := max(_warm_up(write, depth) for write in writes.values())):
            start = build.sub(loop.start, steps)
            restarts = {self._restart(stage, write, depth) for stage, write in writes.items()}
            start = simplify(build.select(build.any_of(restarts) if len(restarts) == 1 else TRUE, start, loop.start))
            self.func = started_early(self.func, loop.var, start, {b for stage in stages for b in stage.blocks})
        for stage in stages:
            if not (write := self._write(stage)):
                continue
            kept = self._needed(stage, write, depth, loop.start)
            if stage not in sliding:
                kept.conditions.append(self._wanted(stage, depth))
            elif self._drop_repeats(stage, kept, depth):
                for window in self._windows_of(stage):
                    window.slid_along(depth, bounding_box([writes[stage]], depth, guarded=True))
            inner = [s for s in stages if s not in sliding and self._private_depth(s) > depth]
            passengers = {buffer: each.private_depth for each in inner for buffer in each.buffers}
            condition = build.all_of(kept.conditions)
            self.func = narrowed_stage(self.func, stage, depth, kept.sides, kept.element, condition, passengers)

    def _private_depth(self, stage: Producer) -> int:
        slid_at = [window.depths[0] for window in self._windows_of(stage) if window.depths]
        return min([stage.private_depth, *slid_at])

    def _restart(self, stage: Producer, write: Access, depth: int) -> Expr:
        """When the loop at `depth` starts on an empty window: not where an outer one moves the same dimension."""
        moving = _moving(likely_box([write], depth + 1), write.loops[depth].var)
        fronts = [front for window in self._windows_of(stage)[:1] for front in window.fronts if front.dim in moving]
        return build.all_of(build.eq(write.loops[f.depth].var, write.loops[f.depth].start) for f in fronts)

    def _needed(self, stage: Producer, write: Access, depth: int, first: Expr) -> _Kept:
        """Limits a stage to a box around what this iteration reads, or failing that to its own box."""
        var = write.loops[depth].var
        started = build.le(first, var)
        uses = [use for use in stage.uses(without_checks(self.func)) if use.under(var)]
        if uses and self._private_depth(stage) > depth and (sides := _proved_sides(uses, uses, depth)):
            return _Kept(write, sides)
        # Something else needs the values too, so the stage may lose only instances of the warm-up.
        users = [restricted(write, started), *[restricted(use, build.negate(started)) for use in uses]]
        return _Kept(write, _proved_sides(users[:1], [user for user in users if FALSE not in user.guards], depth))

    def _wanted(self, stage: Producer, depth: int) -> Expr:
        """A condition on the loops around a stage without which nothing reads what it computes."""
        level = self._private_depth(stage)
        if level <= depth or not (write := self._write(stage)):
            return TRUE
        ways: dict[Expr, None] = {}
        for use in stage.uses(without_checks(self.func)):
            inner = use.loops[level:]
            parts = [guard for guard in use.guards if guard.vars.isdisjoint(loop.var for loop in inner)]
            forms = [form for guard in use.guards if guard not in parts and (form := slack(guard)) is not None]
            parts += [at_least_zero(upper_bound(form, inner)) for form in forms]
            ways[build.all_of(p for p in dict.fromkeys(parts) if not holds(p, write.guards, quick=True))] = None
        for way in list(ways):
            if any(other is not way and holds(other, build.conjuncts(way), quick=True) for other in ways):
                del ways[way]
        return build.any_of(ways)

    def _drop_repeats(self, stage: Producer, kept: _Kept, depth: int) -> bool:
        """Takes out of `kept` what earlier iterations computed, and says whether there is any."""
        write = kept.instances
        loop = write.loops[depth]
        cycles = periods(write, depth)
        distances = [1, *range(2, min(max(cycles, default=0), _SHORT_PERIOD)), *cycles]
        distances = [distance for distance in dict.fromkeys(distances) if repeats(write, depth, distance)]
        if not distances:
            self._note(stage, f"neighbouring iterations of loop {loop.var.name} share no element")
            return False
        moving = _moving(likely_box([write], depth + 1), loop.var) | kept.sides
        if len(moving) == 1 and (front := _advance(kept, depth, *next(iter(moving.items())))):
            for window in self._windows_of(stage):
                window.fronts.append(front)
            way = "up" if front.sign > 0 else "down"
            self._note(stage, f"it slides {way} dimension {front.dim} along loop {loop.var.name}")
            return True
        if not moving and written_before(write, depth, build.lt(loop.start, loop.var)) is PROVED:
            kept.conditions.append(build.eq(loop.var, loop.start))
            self._note(stage, f"it is computed in the first iteration of loop {loop.var.name} only")
            return True
        element = list(map(linear, kept.element))
        old = [touches(earlier(write, depth, distance), depth + 1, element) for distance in distances]
        tests = [test for each in old if (test := build.negate(simplify(each))).nodes <= _LARGEST_TEST]
        if all(test is TRUE for test in tests):
            self._note(stage, f"it does not slide along loop {loop.var.name}, since no simple test tells what is new")
            return False
        kept.conditions += tests
        why = "several dimensions move" if len(moving) > 1 else "its box does not advance steadily"
        self._note(stage, f"along loop {loop.var.name} {why}, so each element is tested for being new")
        return True


def _advance(kept: _Kept, depth: int, dim: int, side: Interval) -> Front | None:
    """Keeps only what lies beyond the previous iteration's front, if all the rest was computed there."""
    write = kept.instances
    loop = write.loops[depth]
    later = build.lt(loop.start, loop.var)
    sign = direction(side, loop.var, restricted(write, later).guards)
    if not sign:
        return None
    side, index = _oriented(side, sign), write.indices[dim] * sign
    rear = stepped(side.hi, loop.var, -1) + 1
    behind = at_least_zero(rear - index - 1)
    if not holds(at_least_zero(side.hi - index), write.guards):
        return None
    if written_before(write, depth, build.all_of([later, behind])) is not PROVED:
        return None
    whole = side.lo if holds(at_least_zero(index - side.lo), write.guards) else Linear({}, index.lo)
    if not holds(at_least_zero(rear - whole), write.guards):
        rear = sharpened(linear(build.maximum(rear.expr, whole.expr)), write.guards)
    if not holds(later, restricted(write, behind).guards):
        rear = linear(build.select(later, rear.expr, whole.expr))
    kept.sides[dim] = _oriented(Interval(rear, side.hi), sign)
    return Front(depth, dim, sign, side.hi)
