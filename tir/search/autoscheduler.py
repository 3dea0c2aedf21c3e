"""`autoschedule`, and the search behind it."""

from __future__ import annotations

import gc
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

from tir.analysis.verifier import verify_program
from tir.codegen.passes.effort import SMALL_CODE
from tir.ir.errors import ScheduleError
from tir.ir.stmt import Func
from tir.schedule.refusal import whole_number
from tir.schedule.schedule import Schedule
from tir.search.beam import Beam, Costs, State, structural_hash
from tir.search.dialogue import ask, chooser
from tir.search.features import FEATURES, Featurizer, Layout
from tir.search.memory import temporary_bytes
from tir.search.moves import Moves
from tir.search.options import Options
from tir.search.pipeline import Pipeline, Stage
from tir.search.plans import Nest, Plan
from tir.search.steps import Refused, Steps

_log = logging.getLogger(__name__)
_DESCENTS = 24  # Starting points, times the stages.
_LONG_PIPELINE = 16  # Stages. The default effort for each stage falls beyond it.
_MOST_REFUSALS = 12


@dataclass(frozen=True, eq=False)
class Candidate:
    schedule: Schedule
    cost: float  # The predicted seconds.
    plan: Plan
    features: dict[str, dict[str, float]]  # By stage, for those that are not inlined.


def autoschedule(program: Func | Schedule, **options: Any) -> Schedule:
    """A fast schedule, found without running anything. A Schedule is finished in a copy. See `Options`."""
    return Search(program, **options).best(1)[0].schedule


class Search:
    """The schedules of one program, cheapest first. It takes the options of `autoschedule`."""

    def __init__(self, program: Func | Schedule, **options: Any) -> None:
        self.options = chosen = Options.given(options)
        deadline = time.monotonic() + (math.inf if chosen.seconds is None else chosen.seconds)
        self._start = program.copy() if isinstance(program, Schedule) else Schedule(program, chosen.seed)
        func, self.target = self._start.func, chosen.machine()
        verify_program(self._start.original)
        self._pipeline = Pipeline(func, chosen.sizes(func), self.target)
        featurizer = Featurizer(self._pipeline, self.target)
        self._refused: dict[tuple[Stage, str], set[object]] = {}
        self._costs = Costs(featurizer, chosen.cost_model(), self._allows)
        self._moves = Moves(featurizer, chosen.subtiling, chosen.memory_limit is not None)
        self._is_long = len(self._pipeline.stages) > _LONG_PIPELINE
        size = chosen.beam_size or (2 if self._is_long else 6)
        self._beam = Beam(self._costs, self._moves, size, Random(chosen.seed), chosen.dropout, deadline)
        if chosen.interactive:
            self._beam.choose = chooser(self._pipeline, chosen.interactive if callable(chosen.interactive) else ask)
        self._best: list[Candidate] = []
        self._tried: set[object] = set()

    def best(self, count: int = 1) -> list[Candidate]:
        """Up to `count` different schedules, and at least one."""
        count = whole_number(count, "count", 1)
        if not self._best:
            self._best.append(self._first())
        if count > len(self._best):
            self._best += islice(self._candidates(self._ranked()), count - len(self._best))
        return self._best[:count]

    def mutations(self, candidate: Candidate, count: int, rng: Random, spread: float = 0.15) -> list[Candidate]:
        """Up to `count` schedules near one, none given before. Those that the model likes are the likelier."""
        near = [
            state
            for own in self._costs.states([candidate.plan])
            for number in range(len(own.plan))
            for state in self._costs.states(self._moves.neighbours(own.layout, number))
        ]
        near.sort(key=lambda state: state.cost * rng.lognormvariate(0, spread))
        return list(islice(self._candidates(near), count))

    def _first(self) -> Candidate:
        limit = self.options.memory_limit
        if limit is None:
            return self._winner()
        # Lowering pads rows, so a plan that fits by the search's count may still be too large.
        for budget in dict.fromkeys((limit, limit * 3 // 4, 0)):
            self._costs.memory_limit = budget
            self._costs.finished.clear()
            candidate = self._winner()
            if not budget and self._memory(candidate) > limit:  # Small code packs no operands of its own.
                candidate.schedule.annotate(candidate.schedule.get_block(self._start.func.root.name), SMALL_CODE, 1)
            if (needed := self._memory(candidate)) <= limit:
                return candidate
        raise ScheduleError(
            f"no schedule of {self._pipeline.func.name} fits in a memory limit of {limit} bytes: "
            f"the least that would do is {needed} bytes"
        )

    def _memory(self, candidate: Candidate) -> int:
        return temporary_bytes(candidate.schedule.func, self.target, self._pipeline.value)

    def _winner(self) -> Candidate:
        """After a refusal the search runs again without that choice, which is quick, as all else is remembered."""
        for _ in range(_MOST_REFUSALS):
            states = self._searched()
            if states and (candidate := self._proved(states[0])):
                return candidate
            self._costs.finished.clear()
            if not states or self._beam.is_late:
                break
        func = self._start.func
        as_written = Pipeline(func, self.options.sizes(func), self.target, keep=func.root.body)
        sch = Steps(self._start.copy(), as_written, Layout((), [], [], []), self.target.cores).take()
        return Candidate(sch, math.inf, (), {})

    def _searched(self) -> list[State]:
        chosen, beam = self.options, self._beam
        passes = 1 if beam.choose else chosen.passes or (1 if beam.size == 1 or self._is_long else 2)
        shown = chosen.progress
        if shown is None:
            shown = not beam.choose and sys.stderr is not None and sys.stderr.isatty()
        with _progress(passes * len(self._pipeline.stages), shown) as beam.advance, _without_collection():
            states = beam.search(passes)
            if chosen.dropout < 100 or beam.choose:  # A descent would undo what chance or the user chose.
                return states
            rounds = 2 if self._is_long else 4
            starts = {structural_hash(state.layout, 1): state for state in reversed(states)}
            firsts = sorted(starts.values(), key=lambda state: state.cost)[
                : max(_DESCENTS // max(len(self._pipeline.stages), 4), 1)
            ]
            hopeful = [state for state in firsts if state.cost < 2 * firsts[0].cost]
            return sorted([beam.descend(state, rounds) for state in hopeful or firsts], key=lambda state: state.cost)

    def _ranked(self) -> list[State]:
        """The best of each structure comes before the second best of any that is not far cheaper."""
        seen: dict[object, int] = {}
        ranked = []
        for state in sorted(self._costs.finished.values(), key=lambda state: state.cost):
            structure = structural_hash(state.layout, 2)
            seen[structure] = seen.get(structure, -1) + 1
            ranked.append((state.cost * 1.1 ** min(seen[structure], 50), state))
        return [state for _, state in sorted(ranked, key=lambda pair: pair[0])]

    def _candidates(self, states: Sequence[State]) -> Iterator[Candidate]:
        for state in states:
            if _identity(state.layout) not in self._tried and self._allows(state.layout):
                candidate, limit = self._proved(state), self.options.memory_limit
                if candidate and (limit is None or self._memory(candidate) <= limit):
                    yield candidate

    def _proved(self, state: State) -> Candidate | None:
        self._tried.add(_identity(state.layout))
        try:
            sch = Steps(self._start.copy(), self._pipeline, state.layout, self.target.cores).take()
        except Refused as refusal:
            _log.debug("the %s of %s was refused: %s", refusal.what, refusal.stage.name, refusal)
            nest = state.layout.nests[self._pipeline.stages.index(refusal.stage)]
            choices = _choices(nest)
            kind = refusal.what if refusal.what in choices else "order"
            self._refused.setdefault((refusal.stage, kind), set()).add(choices[kind])
            return None
        members = [pair for group in state.layout.groups for pair in zip(group.members, group.rows)]
        features = {member.nest.stage.name: dict(zip(FEATURES, map(float, row))) for member, row in members}
        return Candidate(sch, state.cost, state.plan, features)

    def _allows(self, layout: Layout) -> bool:
        """A stage that was refused one kind of step in several ways takes no step of that kind."""
        for (stage, kind), ways in self._refused.items():
            number = self._pipeline.stages.index(stage)
            choices = _choices(layout.nests[number]) if number < len(layout.nests) else {}
            if kind in choices and (choices[kind] in ways or (len(ways) > 1 and kind != "order")):
                return False
        return True


@contextmanager
def _without_collection() -> Iterator[None]:
    """The search keeps nearly all that it makes, so the garbage collector would only walk it again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _progress(total: int, shown: bool) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc="autoschedule", unit="stage", leave=False) as bar:
        yield bar.update


def _choices(nest: Nest | None) -> dict[str, object]:
    """The kinds of step that a stage takes, each with what the plans that would be refused it too have in common."""
    if nest is None:
        return {"inline": None}
    around = tuple((loop.owner, loop.cut.axis) for loop in nest.loops[: nest.depth])
    own = tuple(loop.cut.axis for loop in nest.loops[nest.depth :])
    choices = {"place": around, "loops": own, "slide": nest.window and around}
    vector = nest.decision.vector
    return {"copy": None, "order": vector} | {kind: (how, vector) for kind, how in choices.items() if how}


def _identity(layout: Layout) -> object:
    """Equal for plans that give the same steps."""
    members = [member for group in layout.groups for member in group.members]
    return tuple((m.nest.stage, m.nest.loops, m.nest.depth, m.nest.window, m.tile, *m.inner) for m in members)
