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
_LINE = 64


class Tile(NamedTuple):
    """One step of the innermost loop does `rows` of the axis `row_axis`, and `vectors` along the vector axis."""

    vector: int
    lanes: int
    vectors: int = 1  # 0 for a reduction that sweeps whole rows of accumulators in memory.
    row_axis: int = SCALAR
    rows: int = 1


class Work(NamedTuple):
    """Instructions and events."""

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
    def slots(self) -> float:
        """A rough total, for ranking tiles."""
        alu = self.arithmetic + self.guards / 4 + self.shuffles + self.stalls
        memory = self.loads + self.split_loads + 2 * self.stores + 2 * self.gathers
        return max(alu, memory) + min(alu, memory) / 4 + self.steps / 2 + 6 * self.entries + 24 * self.joins


def inner_cuts(stage: Stage, tile: Tile, extents: Extents, columns_first: bool) -> list[Cut]:
    """The loops inside a stage's own cuts, outermost first. An axis that is cut twice is split."""
    vector, rows = tile.vector, [Cut(tile.row_axis, 1)] * (tile.rows > 1)
    if vector == SCALAR:
        return [Cut(axis, 1) for axis in stage.loop_axes]
    outer = [Cut(axis, tile.rows if axis == tile.row_axis else 1) for axis in stage.loop_axes]
    terms = [cut for cut in outer if cut.axis in stage.serial and cut.axis != vector]
    outer = [cut for cut in outer if cut.axis not in stage.serial and cut.axis != vector]
    width = tile.vectors * tile.lanes
    if not stage.serial or vector in stage.serial:
        return [*outer, *terms, *[Cut(vector, width)] * bool(rows), *rows, Cut(vector, 1)]
    columns = [Cut(vector, width)] * (0 < width < extents[vector])
    return [*(columns + outer if columns_first else outer + columns), *terms, *rows, Cut(vector, 1)]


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
        stage, lanes, registers = formula.stage, self.lanes(formula), self.target.registers
        if vector == SCALAR or vector in stage.serial:
            yield Tile(vector, 1 if vector == SCALAR else lanes)
            return
        row_axes = [axis for axis in stage.free if axis != vector and extents[axis] > 1]
        if not stage.serial:
            yield Tile(vector, lanes)
            if row_axes and any(len(offsets) > 1 for uses in formula.reads.values() for offsets in uses.values()):
                counts = [rows for rows in (2, 4) if rows <= extents[row_axes[-1]] and rows * formula.nodes < 4000]
                yield from (Tile(vector, lanes, 1, row_axes[-1], rows) for rows in counts)
            return
        yield Tile(vector, lanes, 0)
        if not stage.dim_of:
            return
        room, across = (registers - 1) // len(stage.writes), -(-extents[vector] // lanes)
        yield from (Tile(vector, lanes, n) for n in {min(across, room * 3 // 4), min(across, 8)} if 0 < n < room)
        for vectors in range(1, min(across, registers // 8 + 2) + 1):
            most = room // vectors - 1
            for axis in row_axes[-3:] if most > 1 else ():
                largest = min(most, extents[axis], 16)
                even = -(-extents[axis] // -(-extents[axis] // largest))
                exact = next(rows for rows in range(largest, 0, -1) if extents[axis] % rows == 0)
                yield from (Tile(vector, lanes, vectors, axis, rows) for rows in (largest, even, exact) if rows > 1)

    def work(self, formula: Formula, extents: Extents, tile: Tile, lasts: Mapping[Array, int | None]) -> Work:
        """For one box. `lasts` gives each array's innermost dimension; one that is missing lies as suits best."""
        stage, vector = formula.stage, tile.vector
        if vector == SCALAR:
            step, _ = self._step(formula, tile, 1, lasts)
            points = prod(extents)
            stalls = max(_IN_FLIGHT - step.arithmetic, 0) if stage.serial[-1:] == stage.loop_axes[-1:] else 0
            entries = points / extents[stage.loop_axes[-1]] if extents else 0
            return Work(*[n * points for n in step])._replace(stalls=stalls * points, entries=entries)
        across, ragged = -(-extents[vector] // tile.lanes), extents[vector] % tile.lanes > 0
        rows = _pieces(extents[tile.row_axis], tile.rows) if tile.rows > 1 else 1
        others = [n for axis, n in enumerate(extents) if axis != vector and axis != tile.row_axis]
        if stage.serial and vector not in stage.serial and tile.vectors:
            terms, last = prod([extents[axis] for axis in stage.serial]), extents[stage.serial[-1]]
            unrolled = last if last <= _UNROLLED_TERMS and tile.rows * tile.vectors * last <= 80 else 1
            step, once = self._step(formula, tile, unrolled, lasts)
            entries = prod(others) / terms * rows * _pieces(across, tile.vectors)
            steps = entries * terms / unrolled
            # The processor overlaps short reductions with each other.
            stalls = max(_IN_FLIGHT * unrolled - step.arithmetic, 0) * min(terms / 32, 1) * steps
            tails = entries * terms / last if terms > last else 0
        else:
            step, once = self._step(formula, tile, 1, lasts)
            entries = prod(others) * rows
            steps, tails = entries * across, entries * ragged
            stalls = max(_IN_FLIGHT / min(across, 4) - step.arithmetic, 0) * steps if vector in stage.serial else 0
        total = Work(*[a * steps + b * entries for a, b in zip(step, once)])
        return total._replace(stalls=stalls, entries=entries, tails=tails, joins=entries * (vector in stage.serial))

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
        copies = [(tile.row_axis, tile.rows, 1), (tile.vector, tile.vectors, tile.lanes)]
        copies += [(axis, terms, 1) for axis in stage.serial[-1:]]
        self.unrolled = [copy for copy in copies if copy[1] > 1]
        self.each, self.once = dict.fromkeys(Work._fields, 0.0), dict.fromkeys(Work._fields, 0.0)

    def counted(self, lasts: Mapping[Array, int | None]) -> tuple[Work, Work]:
        formula, stage = self.formula, self.formula.stage
        points = prod(copies for _, copies, _ in self.unrolled)
        self.each.update(arithmetic=stage.operations * points, guards=stage.guards * points, steps=1)
        for producer, sites in formula.inlined:
            for pattern, offsets in sites.items():
                counts, count = self._where(pattern), distinct(pattern, offsets, self.unrolled)
                counts["arithmetic"] += producer.operations * count
                counts["guards"] += producer.guards * count
        for array, uses in formula.reads.items():
            for pattern, offsets in uses.items():
                self._move(self._where(pattern), "loads", array, pattern, offsets, lasts.get(array))
        for array, uses in stage.writes.items():
            for pattern, offsets in uses.items():
                counts = self.once if self.in_registers else self.each
                for kind in ("stores", "loads")[: 1 + bool(stage.serial and not self.in_registers)]:
                    self._move(counts, kind, array, pattern, offsets, lasts.get(array))
        return Work(**self.each), Work(**self.once)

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
        if len(dims) > 1 or pattern[dims[0]].spread and vector in pattern[dims[0]].loose:
            counts["gathers"] += count * lanes
        elif dims != [last]:
            stride = array.shape[last] if dims[0] == last - 1 else lanes
            is_light = kind == "loads" and not self.formula.stage.serial and self.formula.nodes < 40
            if stride <= 4:
                counts["shuffles"] += count * (2 * stride - 2)
            elif is_light and form.terms:
                counts["shuffles"] += count * lanes.bit_length()
            else:
                counts["gathers"] += count * lanes
        elif abs(step) > 4:
            counts["gathers"] += count * lanes
        elif step != 1:
            counts["shuffles"] += count * max(abs(step) - 1, 1)
            counts[kind] += count * max(abs(step) - 1, 0)
        else:
            width = lanes * array.item_bytes
            skewed = array.is_parameter and last > 0 and array.shape[last] * array.item_bytes % width
            origin = 0 if array.is_parameter else min(offset[last] for offset in offsets)
            shifted = sum((offset[last] - origin) % lanes != 0 for offset in offsets) / len(offsets)
            counts["split_loads"] += count * (0.9 if skewed or len(form.terms) > 1 else shifted) * width / _LINE
