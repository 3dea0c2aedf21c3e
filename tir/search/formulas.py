"""What a stage computes at one point, with the stages that are inlined into it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tir.search.accesses import Array, Reach, Uses, composed, united
from tir.search.pipeline import Stage

_MOST_LOADS = 256
_MOST_NODES = 4000  # Proofs and lowering take time in proportion to the formula as a tree.


@dataclass(eq=False)
class Formula:
    stage: Stage
    reads: dict[Array, Uses]
    mentions: Counter[Array]
    nodes: int
    inlined: tuple[tuple[Stage, Uses], ...] = ()  # Each with the points at which it is evaluated.
    _extended: dict[Stage, Formula | None] = field(default_factory=dict)

    @staticmethod
    def of(stage: Stage) -> Formula:
        return Formula(stage, stage.reads, stage.mentions, stage.nodes)

    def inlining(self, producer: Stage) -> Formula | None:
        """None if the formula would grow too large."""
        if producer not in self._extended:
            self._extended[producer] = self._with(producer)
        return self._extended[producer]

    def _with(self, producer: Stage) -> Formula | None:
        (array,) = producer.writes
        calls, sites = self.mentions[array], self.reads[array]
        nodes = self.nodes + calls * producer.nodes
        if not producer.copies and nodes > _MOST_NODES * (1 if calls > 1 else 4):
            return None
        reads = {other: uses for other, uses in self.reads.items() if other is not array}
        mentions = self.mentions.copy()
        for source, uses in producer.reads.items():
            reads[source] = united(reads.get(source, {}), composed(uses, sites, producer.dim_of))
            mentions[source] += calls * producer.mentions[source]
        if producer.copies:
            return Formula(self.stage, reads, mentions, self.nodes, self.inlined)
        if sum(len(offsets) for uses in reads.values() for offsets in uses.values()) >= _MOST_LOADS:
            return None
        return Formula(self.stage, reads, mentions, nodes, (*self.inlined, (producer, sites)))

    def runs_on(self, axis: int, length: int) -> int | None:
        """The axis before `axis`, if memory runs on across both, so that lowering makes one loop of them."""
        stage = self.stage
        alike = [other for other in stage.loop_axes if (other in stage.serial) == (axis in stage.serial)]
        if alike[-1] != axis or len(alike) < 2 or (stage.serial and not stage.is_plain_reduction):
            return None
        outer = alike[-2]
        for array, pattern, low, high in (*self.stores, *self.loads):
            moving = [form for form in pattern if form.uses(axis) or form.uses(outer)]
            last = [form for form in pattern[-2:] if (form.step(outer), form.step(axis)) in ((1, 0), (0, 1))]
            dense = moving == last and len(last) == 2 and last[1].uses(axis) and array.shape[-1] == length
            if moving and not (dense and low[-1] == high[-1]):
                return None
        return outer

    @cached_property
    def guarded(self) -> list[int]:
        """The free axes at whose ends a test or a clamp of an index takes effect."""
        forms = [site[p.dim_of[axis]] for p, sites in self.inlined for site in sites for axis in p.guarded]
        return [axis for axis in self.stage.free if axis in self.stage.guarded or any(f.uses(axis) for f in forms)]

    @cached_property
    def widest(self) -> int:
        return max([self.stage.widest, *[stage.widest for stage, _ in self.inlined]])

    @cached_property
    def loads(self) -> Sequence[Reach]:
        return _reaches(self.reads)

    @cached_property
    def stores(self) -> Sequence[Reach]:
        return _reaches(self.stage.writes)


def _reaches(accesses: dict[Array, Uses]) -> list[Reach]:
    return [Reach.of(array, *item) for array, uses in accesses.items() for item in uses.items()]
