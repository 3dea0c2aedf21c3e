"""The choices: how a partial plan can go on, and what lies near a whole one."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from tir.search.accesses import Extents
from tir.search.features import Featurizer, Layout
from tir.search.formulas import Formula
from tir.search.pipeline import Cut
from tir.search.plans import INLINE, ROOT, SCALAR, Decision, Nest, Plan, hosting_loops, place

_ROW_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_VECTOR_COUNTS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 1024)
_MOST_CUTS = 6
_FIRST_TILES, _OTHER_TILES = 2, 6  # Tiles are ranked without a thought for the caches, so a few are tried.


class Moves:
    def __init__(self, featurizer: Featurizer, subtiling: bool, frugal: bool) -> None:
        self._featurizer, self._subtiling = featurizer, subtiling
        self._frugal = frugal  # Also offer the smallest tiles, which are slow.
        self._stages, self._cores = featurizer.pipeline.stages, featurizer.target.cores

    def children(self, layout: Layout, retile: bool) -> Iterator[Plan]:
        """Each way to decide the next stage. With `retile`, also in new tilings of the stage that would host it."""
        plan, number = layout.plan, len(layout.plan)
        formula = self._formula(layout, number)
        if formula.stage.inlinable:
            yield (*plan, Decision(INLINE))
            if self._must_inline(layout, number):
                return
        consumers = self._consumers(layout, number)
        for vector in self._vectors(formula, consumers):
            for rank in range(_FIRST_TILES if formula.stage.serial else 1):
                for cuts in self._for_threads(formula, vector, rank):
                    yield (*plan, Decision(ROOT, cuts, vector, rank))
            if not consumers:
                continue
            depths = range(1, len(hosting_loops(formula.stage, consumers)) + 1)
            yield from ((*plan, new) for depth in depths for new in self._at(depth, vector, formula, consumers))
            for other in self._retilings(layout, consumers, formula) if retile else ():
                if retiled := self._featurizer.layout(other):
                    hosts = self._consumers(retiled, number)
                    deepest = len(hosting_loops(formula.stage, hosts))
                    for depth in range(1 if formula.stage.copies else max(deepest, 1), deepest + 1):
                        yield from ((*other, new) for new in self._at(depth, vector, formula, hosts))

    def _at(self, depth: int, vector: int, formula: Formula, consumers: list[Nest]) -> Iterator[Decision]:
        yield Decision(depth, (), vector)
        sliding = Decision(depth, (), vector, slides=True)
        is_stored = not formula.stage.writes.keys().isdisjoint(consumers[0].formula.reads)
        if is_stored and not formula.stage.serial and place(formula, sliding, consumers).window:
            yield sliding

    def _formula(self, layout: Layout, number: int) -> Formula:
        known = self._featurizer.formulas(tuple(decision.depth == INLINE for decision in layout.plan))
        assert known is not None
        return known[0][number]

    def _consumers(self, layout: Layout, number: int) -> list[Nest]:
        """None for a stage that must stay at the root."""
        stage = self._stages[number]
        return [
            nest for n in layout.consumers[number] if (nest := layout.nests[n]) and (stage.movable or stage.partner)
        ]

    def _must_inline(self, layout: Layout, number: int) -> bool:
        """Nothing is gained by storing what is read once, by the one stage that reads it."""
        stage, consumers = self._stages[number], self._consumers(layout, number)
        reaches = [reach for nest in consumers for reach in nest.formula.loads if reach.array in stage.writes]
        if stage.copies or len(reaches) != 1 or reaches[0].low != reaches[0].high:
            return False
        small = consumers[0].formula.nodes + stage.nodes < 400
        return small and consumers[0].stage.points <= stage.points and stage.widest == consumers[0].formula.widest

    def _vectors(self, formula: Formula, consumers: list[Nest]) -> list[int]:
        """The axes along which something is contiguous, or could be made so by a copy."""
        stage, lanes = formula.stage, self._featurizer.kernels.lanes(formula)
        if stage.copies:
            (reader,) = consumers
            ((pattern,),) = [reader.stage.reads[array] for array in stage.writes]
            dims = [dim for dim, form in enumerate(pattern) if form.uses(reader.decision.vector)]
            return dims[-1:] or [len(stage.extents) - 1]
        ends = [reach.pattern[-1] for reach in (*formula.stores, *formula.loads) if reach.pattern]
        axes = [axis for form in ends for axis, c in form.terms if abs(c) <= 4]
        for nest in consumers if stage.movable else ():  # They were priced as if it lay along their lanes.
            patterns = [reach.pattern for reach in nest.formula.loads if reach.array in stage.writes]
            moving = {
                dim for pattern in patterns for dim, form in enumerate(pattern) if form.uses(nest.decision.vector)
            }
            axes += [axis for axis in stage.free if stage.dim_of[axis] in moving]
        if stage.serial:
            copied = [reach for reach in formula.loads if reach.array in self._featurizer.pipeline.producer]
            axes += [axis for reach in copied for form in reach.pattern for axis, _ in form.terms if axis in stage.free]
        if not any(stage.extents[axis] >= lanes for axis in axes[:1]):
            axes += reversed(stage.free)
        axes = [axis for axis in dict.fromkeys(axes) if axis not in stage.serial or stage.reorderable]
        if (
            stage.serial and not stage.reorderable and not stage.movable
        ):  # Each step would scatter and gather its state.
            axes = [axis for axis in axes if all(form.uses(axis) for r in formula.stores for form in r.pattern[-1:])]
        lengths = {axis: self._featurizer.kernels.run_length(formula, stage.extents, axis) for axis in axes}
        long = [axis for axis in axes if lengths[axis] >= lanes]
        long += [axis for axis in axes if axis in stage.serial and 2 * lengths[axis] >= lanes]
        first = [axis for axis in axes[:1] if stage.extents[axis] > 1]
        found = list(dict.fromkeys(first + long))[:3] or sorted(axes, key=lambda axis: -stage.extents[axis])[:1]
        return found + [SCALAR] * (not found or bool(stage.serial and not stage.reorderable))

    def _for_threads(self, formula: Formula, vector: int, rank: int = 0) -> Iterator[tuple[Cut, ...]]:
        """A few tilings that give each core its share of a stage alone."""
        stage = formula.stage
        yield ()
        if self._cores == 1:
            return
        units = {}
        for tile in self._featurizer.kernels.tiles(formula, stage.extents, vector)[: rank + 1][-1:]:
            units = {**dict(tile.rows), vector: stage.serial and tile.width or 4 * tile.lanes}
        free = [axis for axis in stage.loop_axes if axis not in stage.serial and stage.extents[axis] > 1]
        cuts = [Cut(axis, units.get(axis, 1)) for axis in free]
        if cuts:
            yield tuple(cuts[:-1][:3] or [self._share(stage.extents, *cuts[0])])
        yield from ((self._share(stage.extents, *cut),) for cut in cuts)
        if stage.reorderable and prod(stage.extents[axis] for axis in free) * 8 < stage.points:
            axis = next((axis for axis in stage.serial if stage.extents[axis] > 1), stage.serial[0])
            yield (self._share(stage.extents, axis, units.get(axis, 1)),)

    def _share(self, extents: Extents, axis: int, unit: int) -> Cut:
        return Cut(axis, -(-extents[axis] // (self._cores * unit)) * unit)

    def _retilings(self, layout: Layout, consumers: list[Nest], guest: Formula) -> Iterator[Plan]:
        if not self._subtiling:
            return
        owners = {nest.root for nest in (consumers if guest.stage.movable else consumers[:1])}
        number = self._stages.index(owners.pop())
        if owners or (root := layout.nests[number]) is None:
            return
        members = [n for n, nest in enumerate(layout.nests) if nest and nest.depth and nest.root is root.stage]
        nests = [nest for n in members if (nest := layout.nests[n])]
        heavy = [root.formula, *[nest.formula for nest in nests], guest]
        for cuts in dict.fromkeys(self._tilings(root, any(formula.stage.serial for formula in heavy))):
            plan = list(layout.plan)
            plan[number] = root.decision._replace(cuts=cuts)
            for member, nest in zip(members, nests):
                above = len(root.loops) - nest.depth
                plan[member] = nest.decision._replace(depth=max(len(cuts) - above, 1))
            yield tuple(plan)

    def _tilings(self, root: Nest, reduces: bool) -> Iterator[tuple[Cut, ...]]:
        """Bands of rows, panels of columns and tiles of both, with the axes before them taken one at a time."""
        stage, extents, vector = root.stage, root.stage.extents, root.decision.vector
        free = [axis for axis in stage.loop_axes if axis not in stage.serial and extents[axis] > 1]
        lanes, registers = self._featurizer.kernels.lanes(root.formula), self._featurizer.target.registers
        narrow = lanes * registers // 8

        def real(*cuts: Cut) -> tuple[Cut, ...]:
            return tuple(cut for cut in cuts if cut.size < extents[cut.axis])

        rows = [axis for axis in free if axis != vector]
        columns = [Cut(vector, width) for width in ((narrow, 256) if reduces else (64 * lanes,)) if vector in free]
        for position, axis in enumerate(rows):
            before = [Cut(outer, 1) for outer in rows[:position]]
            for size in (1, 4, 12, 48) if reduces else (1, 8, 32):
                yield real(*before, Cut(axis, size))
                if before and size < 12:
                    yield real(Cut(axis, size))
                if axis == rows[-1] and size > 1:
                    yield from (real(*before, Cut(axis, size), column) for column in columns)
            if reduces and axis == rows[-1]:
                if vector in free:  # A register tile.
                    yield from (real(*before, Cut(axis, size), Cut(vector, 2 * lanes)) for size in (4, registers // 4))
                for column in columns:
                    yield real(*before, column)
                    yield real(*before, column, Cut(axis, 6))
                    yield real(*before, self._share(extents, axis, 6), column)
            if axis in rows[-2:] and not reduces:
                strips = real(*before, self._share(extents, axis, 2))
                yield from ((*strips, *real(*column), Cut(axis, 8)) for column in ([], columns[-1:]))
        if self._frugal:
            yield from (real(*[Cut(axis, 1) for axis in rows], Cut(vector, n)) for n in (1, lanes) if vector in free)
        if not rows and vector in free:
            yield from (real(Cut(vector, lanes * count)) for count in (4, 32, 256))

    def neighbours(self, layout: Layout, number: int) -> Iterator[Plan]:
        """The plans that differ in one choice of one stage."""
        plan, stage = layout.plan, self._stages[number]
        decision, nest, formula = plan[number], layout.nests[number], self._formula(layout, number)
        consumers = self._consumers(layout, number)
        vectors = self._vectors(formula, consumers)
        choices = [Decision(INLINE)] * stage.inlinable
        for vector in vectors if nest is None or stage.copies else [decision.vector]:
            choices += [Decision(ROOT, cuts, vector) for cuts in self._for_threads(formula, vector)]
            for depth in range(1, len(hosting_loops(stage, consumers)) + 1):
                choices += self._at(depth, vector, formula, consumers)
        if nest:
            choices += [decision._replace(vector=vector, tile=0) for vector in vectors]
            tiles = self._featurizer.kernels.tiles(formula, nest.computed[0], decision.vector)
            choices += [decision._replace(tile=rank) for rank in range(min(len(tiles), _OTHER_TILES))]
            choices += [decision._replace(columns_first=not decision.columns_first)] * bool(stage.serial)
        yield from ((*plan[:number], new, *plan[number + 1 :]) for new in choices if new != decision)
        if nest and self._subtiling and (not nest.depth or stage.serial) and not stage.copies:
            yield from self._recut(layout, number, nest)

    def _recut(self, layout: Layout, number: int, nest: Nest) -> Iterator[Plan]:
        own = nest.loops[nest.depth :]
        cuts = [loop.cut for loop in own]
        guests = {
            n: other.depth - nest.depth
            for n, other in enumerate(layout.nests)
            if other and n != number and own and other.loops[nest.depth : other.depth][:1] == own[:1]
        }

        def changed(new: list[Cut], beyond: int = 0, by: int = 0) -> Plan:
            """The stages inside more than `beyond` of its cuts move by `by` levels."""
            plan = list(layout.plan)
            plan[number] = nest.decision._replace(cuts=tuple(new))
            for n, level in guests.items():
                plan[n] = plan[n]._replace(depth=nest.depth + level + by * (level > beyond))
            return tuple(plan)

        for at, loop in enumerate(own):
            sizes = self._sizes(nest, loop.cut.axis, loop.extent)
            near = [s for s in sizes if s < loop.cut.size][-3:] + [s for s in sizes if s > loop.cut.size][:3]
            yield from (changed([*cuts[:at], Cut(loop.cut.axis, size), *cuts[at + 1 :]]) for size in near)
            yield changed(cuts[:at] + cuts[at + 1 :], at, -1)
            if at and cuts[at - 1].axis != loop.cut.axis:
                yield changed([*cuts[: at - 1], cuts[at], cuts[at - 1], *cuts[at + 1 :]])
        if len(cuts) >= _MOST_CUTS or not (guests or nest.stage.serial):
            return
        stage = nest.stage
        axes = stage.free + [axis for axis in stage.serial if stage.reorderable and stage.extents[axis] >= 64][:1]
        for at in dict.fromkeys((0, len(cuts))):
            extents = nest.extents[nest.depth + at]
            for axis in axes:
                least = max([cut.size for cut in cuts[at:] if cut.axis == axis], default=0)
                sizes = [size for size in self._sizes(nest, axis, extents[axis]) if size > least]
                for size in sizes[:: -max(len(sizes) // 3, 1)] if at else sizes[-1:]:
                    new = [*cuts[:at], Cut(axis, size), *cuts[at:]]
                    yield changed(new, at - 1, 1)
                    if at and len(guests) > 1:
                        yield changed(new)

    def _sizes(self, nest: Nest, axis: int, extent: int) -> list[int]:
        if axis == nest.decision.vector:
            unit = self._featurizer.kernels.lanes(nest.formula)
            sizes = {unit * count for count in _VECTOR_COUNTS}
        else:
            unit = 6 if extent > 100 and axis not in nest.stage.serial else 1
            sizes = {*_ROW_SIZES, *[size for size in range(5, 30) if extent % size == 0]}
        if self._cores > 1 and extent == nest.stage.extents[axis]:
            sizes.add(self._share(nest.stage.extents, axis, unit).size)
        return sorted(size for size in sizes if size * 1.5 < extent)
