"""The beam search: coarse-to-fine passes over partial plans, and then a descent from the best whole ones."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from tir.ir.errors import ScheduleError
from tir.search.features import FEATURES, Featurizer, Layout, Row
from tir.search.model import CostModel
from tir.search.moves import Moves
from tir.search.plans import INLINE, ROOT, Decision, Plan

_LEAST_EFFORT, _EFFORT_PER_STAGE = 2500, 60  # For one pass or descent.
_UNBLESSED = 10
_NEAR_BEST = 1.2
_LEAST_GAIN = 0.001
_COST_OF_PART = 0.012
_REACH = 10  # A change makes the descent look again at so many stages on each side.
_COST_OF_EXCESS = 1e6  # For each byte over the memory limit. Pruning instead could empty the beam.


class State(NamedTuple):
    cost: float
    layout: Layout

    @property
    def plan(self) -> Plan:
        return self.layout.plan


class Costs:
    """Prices plans in batches, and remembers the whole ones."""

    def __init__(self, featurizer: Featurizer, model: CostModel, allows: Callable[[Layout], bool]) -> None:
        self.featurizer, self._model, self._allows = featurizer, model, allows
        self._seconds: dict[int, float] = {}  # By the identity of a row, which the featurizer keeps alive.
        self.memory_limit = math.inf
        self.finished: dict[Plan, State] = {}

    def states(self, plans: Iterable[Plan]) -> list[State]:
        """Those that are not pruned, cheapest first."""
        layouts = [layout for plan in dict.fromkeys(plans) if (layout := self.featurizer.layout(plan))]
        layouts = list(filter(self._allows, layouts))
        rows = [[row for group in layout.groups for row in group.rows] for layout in layouts]
        self._price({id(row): row for own in rows for row in own if id(row) not in self._seconds})
        whole = len(self.featurizer.pipeline.stages)
        costs = [sum([self._seconds[id(row)] for row in own]) for own in rows]
        # Of two plans that are about as fast, the plainer is better.
        parts = [sum([1 + len(nest.decision.cuts) for nest in layout.nests if nest]) for layout in layouts]
        costs = [cost * (1 + _COST_OF_PART * count / max(whole, 1)) for cost, count in zip(costs, parts)]
        if self.memory_limit < math.inf:
            excess = [max(layout.memory - self.memory_limit, 0) for layout in layouts]
            costs = [cost + _COST_OF_EXCESS * over for cost, over in zip(costs, excess)]
        states = list(map(State, costs, layouts))
        self.finished.update((state.plan, state) for state in states if len(state.plan) == whole)
        return sorted(states, key=lambda state: state.cost)

    def _price(self, rows: dict[int, Row]) -> None:
        if not rows:
            return
        seconds = np.asarray(self._model(np.array(list(rows.values()), float).reshape(-1, len(FEATURES))))
        if seconds.shape != (len(rows),) or seconds.dtype.kind not in "fiu" or not np.isfinite(seconds).all():
            raise ScheduleError(f"the cost model must give one finite number for each of the {len(rows)} rows")
        self._seconds.update(zip(rows, seconds.tolist()))


def structural_hash(layout: Layout, depth: int, count: int | None = None) -> tuple[object, ...]:
    """What the first `count` decisions have in common with similar ones. A greater depth tells more apart."""
    parts: list[object] = []
    for nest in layout.nests[:count]:
        # Copies would crowd out the other vector axes, which look dearer until every copy is paid for.
        if nest is None or (nest.stage.copies and depth < 2):
            parts.append(None)
            continue
        own = nest.loops[nest.depth :]
        lanes = nest.decision.vector if nest.stage.serial else None
        shape = (nest.depth, nest.window is None, nest.decision.vector, *[loop.cut.axis for loop in own])
        parts.append((nest.depth > 0, lanes, shape, own, nest.decision)[: depth + 1])
    return tuple(parts)


@dataclass
class Beam:
    costs: Costs
    moves: Moves
    size: int
    rng: Random
    dropout: float = 100
    deadline: float = math.inf
    choose: Callable[[Sequence[State]], int] | None = None
    advance: Callable[[], object] = lambda: None

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def _is_spent(self, start: float, stages: int) -> bool:
        """In a large group each change moves every stage, so the effort would grow with the square of its size."""
        allowed = _LEAST_EFFORT + _EFFORT_PER_STAGE * stages
        return self.costs.featurizer.effort - start > allowed * max(self.size / 6, 1)

    def search(self, passes: int) -> list[State]:
        """The last beam of each pass, cheapest first."""
        found: list[State] = []
        blessed: set[object] | None = None
        for number in range(passes):
            if number and self.is_late:
                break
            beam = self._pass(number, blessed)
            found += beam
            near = [state for state in beam if state.cost <= _NEAR_BEST * min(s.cost for s in beam)]
            blessed = {structural_hash(s.layout, number, n + 1) for s in near for n in range(len(s.plan))}
        return sorted(found, key=lambda state: state.cost)

    def _pass(self, number: int, blessed: set[object] | None) -> list[State]:
        stages = self.costs.featurizer.pipeline.stages
        survival = (self.dropout / 100) ** (1 / max(len(stages), 1))
        beam = self.costs.states([()])
        start = self.costs.featurizer.effort
        for done in range(len(stages)):
            late = self.is_late or (not self.choose and self._is_spent(start, done))
            beam = beam[:1] if late else beam
            retiled = set[object]()
            plans: list[Plan] = []
            for rank, state in enumerate(beam):
                # New tilings are many, so only the best state of each kind tries them.
                kind = structural_hash(state.layout, 1)
                retile = not late and kind not in retiled and len(retiled) * 2 <= self.size - 1
                retiled.add(kind)
                plans += self.moves.children(state.layout, retile)
                if rank and self.is_late:
                    break
            children = self.costs.states(plans) or self.costs.states(self._plainly(state.plan) for state in beam)
            if not children:
                return []
            if self.choose:
                beam = [children[self.choose(children)]]
            else:
                kept = [child for child in children if survival == 1 or self.rng.random() < survival]
                beam = self._diverse(kept or children[-1:], number, blessed)
            self.advance()
        return beam

    def _plainly(self, plan: Plan) -> Plan:
        return (*plan, Decision(INLINE if self.costs.featurizer.pipeline.stages[len(plan)].copies else ROOT))

    def _diverse(self, children: list[State], number: int, blessed: set[object] | None) -> list[State]:
        """The n-th state of one structure counts as n times as costly, and more if the last pass did not like it."""
        seen, ranked = Counter[object](), []
        for child in children:
            structure = structural_hash(child.layout, number + 1)
            seen[structure] += 1
            unblessed = blessed is not None and structural_hash(child.layout, number - 1) not in blessed
            ranked.append((child.cost * (seen[structure] + _UNBLESSED * unblessed), child))
        return [child for _, child in sorted(ranked, key=lambda pair: pair[0])[: self.size]]

    def descend(self, state: State, rounds: int) -> State:
        """Changes one choice at a time while that helps. The beam made each before it knew the later ones."""
        settled, start = set[int](), self.costs.featurizer.effort
        for _ in range(rounds):
            for number in range(len(state.plan)):
                while not (number in settled or self.is_late or self._is_spent(start, len(state.plan))):
                    settled.add(number)
                    better = self.costs.states(self.moves.neighbours(state.layout, number))[:1]
                    if better and better[0].cost < state.cost - abs(state.cost) * _LEAST_GAIN:
                        state = better[0]
                        settled = {other for other in settled if abs(other - number) > _REACH}
        return state
