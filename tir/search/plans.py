"""A plan is one decision for each stage; a nest is where a decision puts a stage's loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, TypeAlias

from tir.search.accesses import Array, Box, Extents
from tir.search.formulas import Formula
from tir.search.pipeline import Cut, Stage

INLINE, ROOT = -1, 0
SCALAR = -1


class Decision(NamedTuple):
    depth: int  # INLINE, ROOT, or the number of its consumers' loops that the stage is computed in.
    cuts: tuple[Cut, ...] = ()  # Its outer loops, in which producers may be computed.
    vector: int = SCALAR  # The axis that gets the lanes. A temporary keeps it innermost in memory.
    tile: int = 0  # The rank of its register tile, among those that suit its box.
    columns_first: bool = False  # The tiles along the vector axis are the outermost.
    slides: bool = False  # It keeps what the last iteration of its loop computed.


Plan: TypeAlias = tuple[Decision, ...]  # For the first stages of a pipeline, or for all.


class Loop(NamedTuple):
    owner: Stage
    number: int  # Among its owner's cuts.
    cut: Cut
    extent: int  # Of the box that it cuts up.

    @property
    def trips(self) -> int:
        return -(-self.extent // self.cut.size)


@dataclass(frozen=True, eq=False)
class Nest:
    formula: Formula
    decision: Decision
    loops: tuple[Loop, ...]  # Those around it, and then its own cuts.
    boxes: tuple[Box, ...]  # What it computes in a typical iteration of the first 0, 1, 2... of them.
    depth: int  # How many of them are not its own.

    @property
    def stage(self) -> Stage:
        return self.formula.stage

    @property
    def root(self) -> Stage:
        """The stage at the root whose loops it is in."""
        return self.loops[0].owner if self.depth else self.stage

    @cached_property
    def extents(self) -> list[Extents]:
        whole = self.stage.extents
        return [tuple([min(hi - lo + 1, most) for (lo, hi), most in zip(box, whole)]) for box in self.boxes]

    @cached_property
    def runs(self) -> list[float]:
        """How often each of `boxes` is computed. A ragged piece counts for its share."""
        result = [1.0]
        for loop in self.loops:
            result.append(result[-1] * loop.extent / loop.cut.size)
        return result

    @cached_property
    def window(self) -> tuple[int, int] | None:
        """If it slides: along which axis, and by how much in each iteration."""
        if not self.decision.slides or not self.depth or not self.stage.movable:
            return None
        outer, inner, loop = self.extents[self.depth - 1], self.extents[self.depth], self.loops[self.depth - 1]
        moving = [axis for axis, (a, b) in enumerate(zip(outer, inner)) if a != b]
        if len(moving) != 1:
            return None
        (axis,) = moving
        step = max(round((outer[axis] - inner[axis]) / (loop.extent / loop.cut.size - 1)), 1)
        return (axis, step) if step < inner[axis] else None

    @cached_property
    def computed(self) -> tuple[Extents, float]:
        """The box inside its innermost cut, and how often that is computed."""
        extents = self.extents[-1]
        if self.window is None:
            return extents, self.runs[-1]
        axis, step = self.window
        runs = self.runs[self.depth - 1] * self.extents[self.depth - 1][axis] / step
        return (*extents[:axis], step, *extents[axis + 1 :]), runs * self.runs[-1] / self.runs[self.depth]

    @property
    def recomputation(self) -> float:
        extents, runs = self.computed
        return prod(extents) * runs / self.stage.points


def shared_loops(nests: Sequence[Nest]) -> tuple[Loop, ...]:
    loops = nests[0].loops if nests else ()
    for nest in nests[1:]:
        count = next((n for n, (a, b) in enumerate(zip(loops, nest.loops)) if a != b), len(nest.loops))
        loops = loops[:count]
    return loops


def hosting_loops(stage: Stage, consumers: Sequence[Nest]) -> tuple[Loop, ...]:
    """The loops that a stage may be computed in. An output's consumers start with its partner."""
    if stage.movable:
        return shared_loops(consumers)
    if not stage.partner:
        return ()
    # It must be computed exactly once, so consumers in these loops may need only the partner's own box.
    leader, *others = consumers
    inside = [nest for nest in others if nest.loops[:1] == leader.loops[:1]]
    loops = shared_loops([leader, *inside])
    readers = [nest for nest in (leader, *inside) if not stage.writes.keys().isdisjoint(nest.formula.reads)]
    levels = range(1, len(loops) + 1)
    exact = all(_needed(stage, [nest], level) == leader.boxes[level] for nest in readers for level in levels)
    return loops if exact and not leader.depth else ()


def place(formula: Formula, decision: Decision, consumers: Sequence[Nest]) -> Nest:
    stage = formula.stage
    loops = list(hosting_loops(stage, consumers)[: decision.depth]) if decision.depth else []
    depth = len(loops)
    boxes = [tuple((0, extent - 1) for extent in stage.extents)]
    boxes += [_needed(stage, consumers, n) if stage.movable else consumers[0].boxes[n] for n in range(1, depth + 1)]
    for number, cut in enumerate(decision.cuts):
        box = boxes[-1]
        lo, hi = box[cut.axis]
        loop = Loop(stage, number, cut, min(hi - lo + 1, stage.extents[cut.axis]))
        if cut.size < loop.extent:
            # A piece off the diagonal shows how far apart the reads of `A[i, j]` and `A[j, i]` are.
            lo += (loop.trips - 1) * (1 + cut.axis % 2) // 3 * cut.size
            boxes.append((*box[: cut.axis], (lo, lo + cut.size - 1), *box[cut.axis + 1 :]))
            loops.append(loop)
    return Nest(formula, decision, tuple(loops), tuple(boxes), depth)


def _needed(stage: Stage, consumers: Sequence[Nest], level: int) -> Box:
    made = stage.writes
    images = [reach.image(c.boxes[level]) for c in consumers for reach in c.formula.loads if reach.array in made]
    hull = images[0] if len(images) == 1 else [(min(d)[0], max([hi for _, hi in d])) for d in zip(*images)]
    return tuple([hull[dim] if dim >= 0 else (0, extent - 1) for dim, extent in zip(stage.dim_of, stage.extents)])


class Home(NamedTuple):
    """Where and how a temporary is stored."""

    depth: int  # The number of loops around its allocation.
    shape: Extents
    last: int  # The dimension that is innermost in memory.
    is_copy: bool = False
    slides: bool = False

    @staticmethod
    def of(nest: Nest) -> Home:
        stage, vector = nest.stage, nest.decision.vector
        shape = tuple(extent for dim, extent in sorted(zip(stage.dim_of, nest.extents[nest.depth])) if dim >= 0)
        last = stage.dim_of[vector] if vector != SCALAR and stage.dim_of[vector] >= 0 else len(shape) - 1
        return Home(nest.depth - bool(nest.window), shape, last, stage.block is None, bool(nest.window))

    @staticmethod
    def whole(array: Array) -> Home:
        return Home(ROOT, array.shape, len(array.shape) - 1)
