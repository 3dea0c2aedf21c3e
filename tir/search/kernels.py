"""The innermost loops of a stage: the register tiles that suit it, and how often each instruction then runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod

from tir.codegen.passes.unroll import is_large_tile
from tir.codegen.target import Target
from tir.search.accesses import Array, Extents
from tir.search.formulas import Formula
from tir.search.instructions import Tile, Work, counted
from tir.search.pipeline import Cut, Stage
from tir.search.plans import SCALAR, Nest

_IN_FLIGHT = 8  # The updates that must be independent to keep two units with a latency of four cycles busy.
_SLACK = 2  # With just so many in a tile, every late load holds the units up.
_UNROLLED_TERMS = 7
_LARGEST_JAM = 800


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
        if tile.factored:
            return [*outer, *rows, *terms, Cut(vector, tile.width), Cut(vector, 1)]
        return [*outer, *terms, Cut(vector, 1), *rows]
    if tile.beside is not None:
        return [*[cut for cut in outer if cut.axis != tile.beside], *terms, Cut(tile.beside, 1), Cut(vector, 1)]
    columns = [Cut(vector, tile.width)] * (0 < tile.width < extents[vector])
    return [*(columns + outer if columns_first else outer + columns), *terms, *rows, Cut(vector, 1)]


def scatters(stage: Stage, tile: Tile) -> bool:
    """Do the lanes of a reduction run down the columns of an output, whose layout is fixed?"""
    if not stage.reorderable or stage.movable or not stage.dim_of or tile.vector == SCALAR:
        return False
    return 0 <= stage.dim_of[tile.vector] < max(stage.dim_of)


def suits(nest: Nest, tile: Tile) -> bool:
    """A tile that is accumulated apart needs all of its terms, and must not reach into the next piece of a cut."""
    stage, own = nest.stage, nest.loops[nest.depth :]
    if tile.factored:
        terms = [loop for loop in own if loop.cut.axis in stage.serial]
        return not terms or (terms == [own[0]] and not nest.depth and terms[0].extent % terms[0].cut.size == 0)
    if not scatters(stage, tile):
        return True
    sizes = {**dict(tile.rows), tile.vector: tile.width}
    if not tile.vectors or any(loop.cut.axis in stage.serial for loop in own):
        return False
    return not any(loop.cut.size % sizes.get(loop.cut.axis, 1) for loop in own)


def as_lowered(formula: Formula, tile: Tile, cuts: list[Cut], lasts: Mapping[Array, int | None]) -> list[Cut]:
    """Lowering takes several rows of a stencil at a time, and a square of what is read across its rows."""
    if formula.stage.serial or tile.vector == SCALAR:
        return cuts
    heights = dict(tile.rows)
    for array, pattern, _, _ in formula.loads:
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


def is_register_tile(stage: Stage, tile: Tile) -> bool:
    return bool(stage.serial) and tile.vector not in stage.serial and tile.vectors > 0


def _in_words(stage: Stage, extents: Extents) -> Extents:
    if not stage.word:
        return extents
    axis, size = stage.word
    return (*extents[:axis], sum(divmod(extents[axis], size)), *extents[axis + 1 :])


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

    def run_length(self, formula: Formula, extents: Extents, axis: int) -> int:
        """Lowering fuses a short loop with the one around it, where memory runs on across both."""
        length, lanes = extents[axis], self.lanes(formula)
        outer = formula.runs_on(axis, length) if length % lanes and length < 4 * lanes else None
        return length if outer is None else length * extents[outer]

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
            yield from self._of_partial_sums(stage, extents, Tile(vector, lanes), row_axes)
        else:
            is_fused = self.run_length(formula, extents, vector) > extents[vector]
            yield Tile(vector, lanes, 0, beside=formula.runs_on(vector, extents[vector]) if is_fused else None)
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
        for vectors in range(1, min(across, registers // 8 + 2) + 1):
            for axis in (
                row_axes[:-4:-1] if (most := min((room - 1) // vectors - 1, (room + 1) * 3 // 4 // vectors)) > 1 else ()
            ):
                heights = sorted((_heights(extents[axis], most) | _heights(extents[axis], max(most // 2, 2))) - {1})
                yield from (single._replace(vectors=vectors, rows=(Cut(axis, rows),)) for rows in heights)

    def _of_partial_sums(self, stage: Stage, extents: Extents, single: Tile, row_axes: list[int]) -> Iterator[Tile]:
        room, lanes, length = self.target.registers - 1, single.lanes, extents[single.vector]
        if not stage.is_plain_reduction:
            # A step makes these partial results, and they must all have as many terms.
            widths = [n for n in range(4 * lanes, lanes // 2 - 1, -1) if n > 1 and length % n == 0]
            if widths and len(stage.writes) <= 2:
                width = max(widths, key=lambda n: n / (-(-n // lanes) + 0.5))
                single = single._replace(vectors=-(-width // lanes), factored=width)
                # With a vector's worth of rows, their partial results are joined side by side.
                yield from (single._replace(rows=(Cut(a, lanes),)) for a in row_axes[-1:] if extents[a] >= lanes)
                yield single
            return
        yield single
        if not row_axes or len(stage.reads) < 2 or _in_words(stage, extents)[single.vector] <= lanes:
            return
        *others, last = row_axes
        for rows in sorted(_heights(extents[last], 4)):
            heights = sorted(_heights(extents[others[-1]], (room - 1) // rows - 1)) if others else []
            yield from (single._replace(rows=(Cut(others[-1], n), Cut(last, rows))) for n in heights if n > 1 < rows)
        yield from (single._replace(rows=(Cut(axis, min(extents[axis], 8)),)) for axis in row_axes[-2:])

    def work(self, formula: Formula, extents: Extents, tile: Tile, lasts: Mapping[Array, int | None]) -> Work:
        """For one box. `lasts` gives each array's innermost dimension; one that is missing lies as suits best."""
        stage, vector, extents = formula.stage, tile.vector, _in_words(formula.stage, extents)
        if vector == SCALAR:
            step, _ = self._step(formula, tile, 1, lasts)
            points = prod(extents)
            stalls = max(_IN_FLIGHT - step.operations, 0) if stage.serial[-1:] == stage.loop_axes[-1:] else 0
            entries = points / extents[stage.loop_axes[-1]] if extents else 0
            return Work(*[n * points for n in step])._replace(stalls=stalls * points, entries=entries)
        length = (
            extents[vector]
            if tile.factored or is_register_tile(stage, tile)
            else self.run_length(formula, extents, vector)
        )
        across, joins = -(-length // tile.lanes), 0.0
        sweeps = prod(extents) / length * prod([_pieces(extents[a], n) / extents[a] for a, n in tile.rows])
        terms = prod([extents[axis] for axis in stage.serial])
        if is_register_tile(stage, tile):
            last = extents[stage.serial[-1]]
            unrolled = last if self._is_unrolled(formula, tile, last, lasts) else 1
            step, once = self._step(formula, tile, unrolled, lasts)
            entries = sweeps / terms * _pieces(across, tile.vectors)
            steps = entries * terms / unrolled
            # The processor overlaps short reductions with each other.
            stalls = (
                max((_IN_FLIGHT + _SLACK * (terms >= 32)) * unrolled - step.operations, 0) * min(terms / 32, 1) * steps
            )
            # A tile's accumulators are set and stored while nothing else runs.
            tails = entries * (once.stores / 2 + (terms / last / 8 if terms > last else 0))
        else:
            step, once = self._step(formula, tile, 1, lasts)
            entries, steps, stalls = sweeps, sweeps * (length / tile.factored if tile.factored else across), 0
            tails = entries * tile.height * (length % tile.width > 0 if tile.vectors else length % tile.lanes > 0)
            if vector in stage.serial:
                stalls = (
                    max(_IN_FLIGHT / (1 if tile.factored or tile.rows else min(across, 4)) - step.operations, 0) * steps
                )
                joins = prod(extents) / terms
                joins *= 1 if stage.is_plain_reduction else tile.width / 2 / min(tile.height, 4)
        total = Work(*[a * steps + b * entries for a, b in zip(step, once)])
        return total._replace(stalls=stalls, entries=entries, tails=tails, joins=joins)

    def _is_unrolled(self, formula: Formula, tile: Tile, terms: int, lasts: Mapping[Array, int | None]) -> bool:
        """As lowering does: a few terms are, unless what they share would crowd a large tile out of the registers."""
        size = tile.height * tile.vectors
        if terms > _UNROLLED_TERMS or size * terms > 80:
            return False
        one, together = (self._step(formula, tile, count, lasts)[0] for count in (1, terms))
        return not is_large_tile(size, self.target) or together.loads >= terms * one.loads

    def _step(self, formula: Formula, tile: Tile, terms: int, lasts: Mapping[Array, int | None]) -> tuple[Work, Work]:
        """What each iteration of the innermost loop runs, and what runs once around it."""
        key = (formula, tile, terms, *lasts.values())
        if key not in self._steps:
            self._steps[key] = counted(formula, tile, terms, lasts, self.target.registers)
        return self._steps[key]
