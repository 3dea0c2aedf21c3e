"""The innermost loops of a stage: its register tile, and the instructions that they run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tir.codegen.target import Target
from tir.search.accesses import Array, Extents, Offsets, Pattern, distinct
from tir.search.formulas import Formula
from tir.search.pipeline import Stage
from tir.search.plans import SCALAR, Cut

_IN_FLIGHT = 8  # The updates that must be independent to keep two units with a latency of four cycles busy.
_UNROLLED_TERMS = 7
_LARGEST_JAM = 800
_LINE = 64


class Tile(NamedTuple):
    """What one step of the innermost loop does: `vectors` along the vector axis, for each of some rows."""

    vector: int
    lanes: int
    vectors: int = 1  # 0 for a reduction that sweeps whole rows of accumulators in memory.
    rows: tuple[Cut, ...] = ()
    factored: int = 0  # The partial results of each element, where a step makes them and not lowering.

    @property
    def width(self) -> int:
        return self.factored or self.vectors * self.lanes

    @property
    def height(self) -> int:
        return prod([size for _, size in self.rows])


class Work(NamedTuple):
    """Instructions and events."""

    multiplies: float = 0  # With an addition or without. Some processors have separate units for them.
    arithmetic: float = 0
    guards: float = 0
    shuffles: float = 0
    stalls: float = 0
    loads: float = 0
    split_loads: float = 0  # Those that cross a cache line.
    stores: float = 0
    gathers: float = 0  # Elements moved one at a time.
    steps: float = 0
    entries: float = 0  # Starts of the innermost loop.
    tails: float = 0
    joins: float = 0  # Of partial sums.

    @property
    def operations(self) -> float:
        return self.multiplies + self.arithmetic

    @property
    def jam_cost(self) -> float:
        return self.operations + 4 * self.loads + 2 * self.stores

    @property
    def slots(self) -> float:
        """A rough total, for ranking tiles."""
        alu = self.operations + self.guards / 4 + self.shuffles + self.stalls
        memory = self.loads + self.split_loads + 2 * self.stores + 2 * self.gathers
        return max(alu, memory) + min(alu, memory) / 4 + self.steps / 2 + 6 * self.entries + 24 * self.joins


def inner_cuts(stage: Stage, tile: Tile, extents: Extents, columns_first: bool) -> list[Cut]:
    """The loops inside a stage's own cuts, outermost first. An axis that is cut twice is split."""
    vector = tile.vector
    if vector == SCALAR:
        return [Cut(axis, 1) for axis in stage.loop_axes]
    heights = dict(tile.rows if stage.serial else ())  # Lowering takes a stencil's rows together by itself.
    others = [Cut(axis, heights.get(axis, 1)) for axis in stage.loop_axes if axis != vector]
    terms = [cut for cut in others if cut.axis in stage.serial]
    outer, rows = [cut for cut in others if cut not in terms], [Cut(axis, 1) for axis in heights]
    if not stage.serial or vector in stage.serial:
        return [*outer, *rows, *terms, *[Cut(vector, tile.width)] * bool(tile.factored), Cut(vector, 1)]
    columns = [Cut(vector, tile.width)] * (0 < tile.width < extents[vector])
    return [*(columns + outer if columns_first else outer + columns), *terms, *rows, Cut(vector, 1)]


def as_lowered(formula: Formula, tile: Tile, cuts: list[Cut], lasts: Mapping[Array, int | None]) -> list[Cut]:
    """Lowering takes several rows of a stencil at a time, and a square of what is read across its rows."""
    if formula.stage.serial or tile.vector == SCALAR:
        return cuts
    heights = dict(tile.rows)
    for array, pattern, _, _ in formula.loads if formula.is_light else ():
        last = lasts[array]
        if pattern and last is not None and not pattern[last].uses(tile.vector):
            across = any(form.uses(tile.vector) for form in pattern)
            heights |= {axis: min(tile.lanes, 16) for axis, _ in pattern[last].terms if across}
    return [*[Cut(axis, heights.get(axis, size)) for axis, size in cuts[:-1]], Cut(tile.vector, tile.lanes)]


def _heights(extent: int, most: int) -> set[int]:
    """The tallest tile, the one that cuts `extent` most evenly into as many, and the tallest that divides it."""
    largest = min(most, extent, 16)
    exact = next(rows for rows in range(largest, 0, -1) if extent % rows == 0)
    return {largest, -(-extent // -(-extent // largest)), exact}


def _pieces(extent: int, size: int) -> float:
    """A ragged piece runs less efficiently than a whole one."""
    whole, rest = divmod(extent, size)
    return whole + (0.4 + 0.6 * rest / size if rest else 0)


@dataclass
class Kernels:
    target: Target
    _tiles: dict[tuple[Formula, Extents, int], list[Tile]] = field(default_factory=dict)
    _steps: dict[object, tuple[Work, Work]] = field(default_factory=dict)

    def lanes(self, formula: Formula) -> int:
        return self.target.vector_bytes // formula.widest

    def tiles(self, formula: Formula, extents: Extents, vector: int) -> list[Tile]:
        """Best first."""
        key = (formula, extents, vector)
        if key not in self._tiles:
            tiles = list(dict.fromkeys(self._shapes(formula, extents, vector)))
            if len(tiles) > 1:
                tiles.sort(key=lambda tile: self.work(formula, extents, tile, {}).slots)
            self._tiles[key] = tiles
        return self._tiles[key]

    def _shapes(self, formula: Formula, extents: Extents, vector: int) -> Iterator[Tile]:
        stage, lanes = formula.stage, self.lanes(formula)
        row_axes = [axis for axis in stage.free if axis != vector and extents[axis] > 1]
        if vector == SCALAR:
            yield Tile(vector, 1)
        elif not stage.serial:
            yield self._jammed(formula, extents, Tile(vector, lanes), row_axes)
        elif vector in stage.serial:
            yield from [Tile(vector, lanes)] * stage.is_plain_reduction
            yield from self._of_partial_sums(stage, extents, Tile(vector, lanes), row_axes)
        else:
            yield Tile(vector, lanes, 0)
            yield from self._of_accumulators(stage, extents, Tile(vector, lanes), row_axes) if stage.dim_of else ()

    def _jammed(self, formula: Formula, extents: Extents, single: Tile, row_axes: list[int]) -> Tile:
        """As lowering does: the innermost axis whose rows share enough, and as many rows as repay it."""
        best = single
        if any(len(offsets) > 1 for uses in formula.reads.values() for offsets in uses.values()):
            least = self._step(formula, single, 1, {})[0].jam_cost
            for axis in reversed(row_axes):
                for tile in [single._replace(rows=(Cut(axis, n),)) for n in (2, 4, 8) if n <= extents[axis]]:
                    if (cost := self._step(formula, tile, 1, {})[0].jam_cost) > _LARGEST_JAM:
                        break
                    if cost / tile.height <= 0.92 * least:
                        best, least = tile, cost / tile.height
                if best is not single:
                    break
        return best

    def _of_accumulators(self, stage: Stage, extents: Extents, single: Tile, row_axes: list[int]) -> Iterator[Tile]:
        registers = self.target.registers
        room, across = (registers - 1) // len(stage.writes), -(-extents[single.vector] // single.lanes)
        yield from (single._replace(vectors=n) for n in sorted(_heights(across, max(room // 2 + 1, 1))))
        for vectors in range(1, min(across, registers // 8 + 3) + 1):
            for axis in row_axes[-3:] if (most := room // vectors - 1) > 1 else ():
                heights = sorted(_heights(extents[axis], most) - {1})
                yield from (single._replace(vectors=vectors, rows=(Cut(axis, rows),)) for rows in heights)

    def _of_partial_sums(self, stage: Stage, extents: Extents, single: Tile, row_axes: list[int]) -> Iterator[Tile]:
        room = (self.target.registers - 1) // len(stage.writes)
        lanes, length = single.lanes, extents[single.vector]
        # Partial results can be computed a tile at a time only if they all have as many terms.
        widths = [n for n in range(4 * lanes, lanes // 2 - 1, -1) if n > 1 and length % n == 0]
        if not widths or len(stage.writes) > 2:
            return
        if len(stage.serial) > 1 or not stage.is_plain_reduction:
            width = max(widths, key=lambda n: n / (-(-n // lanes) + 0.5))
            yield single._replace(vectors=-(-width // lanes), factored=width)
        single = single._replace(factored=next((n for n in widths if n <= lanes), 0))
        if not row_axes or not stage.is_plain_reduction or len(stage.reads) < 2 or not 0 < single.factored < length:
            return
        *others, last = row_axes
        for rows in sorted(_heights(extents[last], 4)):
            heights = sorted(_heights(extents[others[-1]], room // rows - 1)) if others else []
            yield from (single._replace(rows=(Cut(others[-1], n), Cut(last, rows))) for n in heights if n > 1 < rows)
        yield from (single._replace(rows=(Cut(axis, min(extents[axis], 8)),)) for axis in row_axes[-2:])

    def work(self, formula: Formula, extents: Extents, tile: Tile, lasts: Mapping[Array, int | None]) -> Work:
        """For one box. `lasts` gives each array's innermost dimension; one that is missing lies as suits best."""
        stage, vector = formula.stage, tile.vector
        if vector == SCALAR:
            step, _ = self._step(formula, tile, 1, lasts)
            points = prod(extents)
            stalls = max(_IN_FLIGHT - step.operations, 0) if stage.serial[-1:] == stage.loop_axes[-1:] else 0
            entries = points / extents[stage.loop_axes[-1]] if extents else 0
            return Work(*[n * points for n in step])._replace(stalls=stalls * points, entries=entries)
        length = extents[vector]
        if length % tile.lanes and length < 4 * tile.lanes and (outer := formula.runs_on(vector, length)) is not None:
            length *= extents[outer]
        across, joins = -(-length // tile.lanes), 0.0
        sweeps = prod(extents) / length * prod([_pieces(extents[a], n) / extents[a] for a, n in tile.rows])
        terms = prod([extents[axis] for axis in stage.serial])
        if stage.serial and vector not in stage.serial and tile.vectors:
            last = extents[stage.serial[-1]]
            unrolled = last if last <= _UNROLLED_TERMS and tile.height * tile.vectors * last <= 80 else 1
            step, once = self._step(formula, tile, unrolled, lasts)
            entries = sweeps / terms * _pieces(across, tile.vectors)
            steps = entries * terms / unrolled
            # The processor overlaps short reductions with each other.
            stalls = max(_IN_FLIGHT * unrolled - step.operations, 0) * min(terms / 32, 1) * steps
            tails = entries * terms / last if terms > last else 0
        else:
            step, once = self._step(formula, tile, 1, lasts)
            entries, steps, stalls = sweeps, sweeps * (length / tile.factored if tile.factored else across), 0
            tails = entries * tile.height * (length % tile.width > 0 if tile.vectors else length % tile.lanes > 0)
            if vector in stage.serial:
                stalls = max(_IN_FLIGHT / (1 if tile.factored else min(across, 4)) - step.operations, 0) * steps
                joins = prod(extents) / terms if tile.factored else entries
                joins *= 1 if stage.is_plain_reduction else tile.width / 2
        total = Work(*[a * steps + b * entries for a, b in zip(step, once)])
        return total._replace(stalls=stalls, entries=entries, tails=tails, joins=joins)

    def _step(self, formula: Formula, tile: Tile, terms: int, lasts: Mapping[Array, int | None]) -> tuple[Work, Work]:
        """What each iteration of the innermost loop runs, and what runs once around it."""
        key = (formula, tile, terms, *lasts.values())
        if key not in self._steps:
            self._steps[key] = _Step(formula, tile, terms, self.target).counted(lasts)
        return self._steps[key]


class _Step:
    def __init__(self, formula: Formula, tile: Tile, terms: int, target: Target) -> None:
        self.formula, self.tile, self.target = formula, tile, target
        stage = formula.stage
        self.in_registers = bool(stage.serial) and tile.vector != SCALAR and tile.vectors > 0
        copies = [*[(axis, size, 1) for axis, size in tile.rows], (tile.vector, tile.vectors, tile.lanes)]
        copies += [(axis, terms, 1) for axis in stage.serial[-1:]]
        self.unrolled = [copy for copy in copies if copy[1] > 1]
        self.each, self.once = dict.fromkeys(Work._fields, 0.0), dict.fromkeys(Work._fields, 0.0)

    def counted(self, lasts: Mapping[Array, int | None]) -> tuple[Work, Work]:
        formula, stage = self.formula, self.formula.stage
        points = prod(copies for _, copies, _ in self.unrolled)
        self.each["steps"] = 1
        self._compute(self.each, stage, points)
        for producer, sites in formula.inlined:
            for pattern, offsets in sites.items():
                self._compute(self._where(pattern), producer, distinct(pattern, offsets, self.unrolled))
        for array, uses in formula.reads.items():
            for pattern, offsets in uses.items():
                self._move(self._where(pattern), "loads", array, pattern, offsets, lasts.get(array))
        for array, uses in stage.writes.items():
            for pattern, offsets in uses.items():
                counts = self.once if self.in_registers else self.each
                for kind in ("stores", "loads")[: 1 + bool(stage.serial and not self.in_registers)]:
                    self._move(counts, kind, array, pattern, offsets, lasts.get(array))
        return Work(**self.each), Work(**self.once)

    def _compute(self, counts: dict[str, float], stage: Stage, points: int) -> None:
        counts["multiplies"] += stage.multiplies * points
        counts["arithmetic"] += stage.operations * points
        counts["guards"] += stage.guards * points

    def _where(self, pattern: Pattern) -> dict[str, float]:
        """What the innermost loop does not change is hoisted out of it."""
        stage, vector = self.formula.stage, self.tile.vector
        moving = stage.serial if self.in_registers and vector not in stage.serial else (vector,)
        return self.each if vector == SCALAR or any(form.uses(a) for form in pattern for a in moving) else self.once

    def _move(
        self,
        counts: dict[str, float],
        kind: str,
        array: Array,
        pattern: Pattern,
        offsets: frozenset[Offsets],
        last: int | None,
    ) -> None:
        vector, lanes = self.tile.vector, self.tile.lanes
        count = distinct(pattern, offsets, self.unrolled)
        counts[kind] += count
        dims = [dim for dim, form in enumerate(pattern) if form.uses(vector)]
        if not dims:
            return
        last = dims[-1] if last is None else last
        form = pattern[last]
        step = form.step(vector)
        moves = count * lanes * (2 if kind == "stores" else 1)
        if len(dims) > 1 or (vector in pattern[dims[0]].loose and pattern[dims[0]].spread > 4):
            counts["gathers"] += moves
        elif dims != [last]:
            stride = array.shape[last] if dims[0] == last - 1 else lanes
            if stride <= 4:
                counts["shuffles"] += count * (stride - 1) * (2 if kind == "loads" else 4)
                counts[kind] += count * (stride - 1)
            elif kind == "loads" and form.terms and self.formula.is_light:
                counts["shuffles"] += count * lanes.bit_length()
            else:
                counts["gathers"] += moves
        elif abs(step) > 4:
            counts["gathers"] += moves
        elif step != 1:
            counts["shuffles"] += count * max(abs(step) - 1, 1)
            counts[kind] += count * max(abs(step) - 1, 0)
        else:
            width = lanes * array.item_bytes
            skewed = array.is_parameter and last > 0 and array.shape[last] * array.item_bytes % width
            origin = 0 if array.is_parameter else min(offset[last] for offset in offsets)
            shifted = sum((offset[last] - origin) % lanes != 0 for offset in offsets) / len(offsets)
            counts["split_loads"] += count * (0.9 if skewed or len(form.terms) > 1 else shifted) * width / _LINE
