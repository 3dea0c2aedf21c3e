"""Counts the instructions in one step of a stage's innermost loop, as lowering would emit them."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from tir.codegen.passes.jam import LONG_ROW
from tir.search.accesses import Array, Form, Offsets, Pattern, axes_in, distinct, held_for
from tir.search.formulas import Formula
from tir.search.pipeline import Cut, Stage
from tir.search.plans import SCALAR

CACHE_LINE = 64
_LARGE = 1 << 18
_LONGEST_SHUFFLED_STRIDE = 4


class Tile(NamedTuple):
    """What one step of the innermost loop does: `vectors` along the vector axis, for each of some rows."""

    vector: int
    lanes: int
    vectors: int = 1  # 0 for a reduction that sweeps whole rows of accumulators in memory.
    rows: tuple[Cut, ...] = ()
    factored: int = 0  # The partial results of each element, where a step makes them and not lowering.
    beside: int | None = None  # An axis that joins the vector axis inside a sweep, for lowering to fuse them.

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
    broadcasts: float = 0  # The loads of one element into all lanes.
    split_loads: float = 0  # Those that cross a cache line.
    streamed_loads: float = 0  # Vectors from large parameters, whose addresses may clash with each other's.
    stores: float = 0
    gathers: float = 0  # Elements moved one at a time.
    borders: float = 0  # Instructions in the steps that keep their guards.
    spills: float = 0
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
        alu = self.operations + self.spills + self.borders + self.guards / 8 + self.shuffles + self.stalls
        memory = self.loads + self.split_loads + 2 * self.stores + 2 * self.gathers
        return max(alu, memory) + min(alu, memory) / 4 + self.steps / 2 + 6 * self.entries + 24 * self.joins


_NOTHING = dict.fromkeys(Work._fields, 0.0)


def counted(
    formula: Formula, tile: Tile, terms: int, lasts: Mapping[Array, int | None], registers: int
) -> tuple[Work, Work]:
    """What each step runs, with `terms` of a reduction unrolled, and what runs once around the loop."""
    stage, vector = formula.stage, tile.vector
    in_registers = bool(stage.serial) and vector != SCALAR and tile.vectors > 0
    copies = [*[(axis, size, 1) for axis, size in tile.rows], (vector, tile.vectors, tile.lanes)]
    unrolled = [copy for copy in (*copies, *[(axis, terms, 1) for axis in stage.serial[-1:]]) if copy[1] > 1]
    moving = stage.serial if in_registers and vector not in stage.serial else (vector,)
    each, once = _NOTHING | {"steps": 1.0}, _NOTHING.copy()

    def where(pattern: Pattern) -> dict[str, float]:
        """What the innermost loop does not change is hoisted out of it."""
        return once if vector != SCALAR and axes_in(pattern).isdisjoint(moving) else each

    def compute(counts: dict[str, float], stage: Stage, points: int) -> None:
        counts["multiplies"] += stage.multiplies * points
        counts["arithmetic"] += stage.operations * points
        counts["guards"] += stage.guards * points

    def move(counts: dict[str, float], kind: str, array: Array, pattern: Pattern, offsets: frozenset[Offsets]) -> None:
        count = distinct(pattern, offsets, unrolled)
        counts[kind] += count
        if vector in axes_in(pattern) and held_for(pattern, vector) % tile.lanes:
            if kind == "loads" and array.is_parameter and array.bytes > _LARGE:
                is_narrow = array.shape[-1] * array.item_bytes < LONG_ROW
                crowded = is_narrow and any(form.uses(axis) for axis, _ in tile.rows for form in pattern[-2:-1])
                counts["streamed_loads"] += count * (1 + (crowded and vector not in stage.serial))
            for name, more in _extras(formula, tile, kind, array, pattern, offsets, lasts.get(array)).items():
                counts[name] += count * more
        elif vector != SCALAR and kind == "loads":
            counts["broadcasts"] += count

    compute(each, stage, prod([count for _, count, _ in unrolled]))
    for producer, sites in formula.inlined:
        for pattern, offsets in sites.items():
            compute(where(pattern), producer, distinct(pattern, offsets, unrolled))
    for array, uses in formula.reads.items():
        for pattern, offsets in uses.items():
            move(where(pattern), "loads", array, pattern, offsets)
    for array, uses in stage.writes.items():
        for pattern, offsets in uses.items():
            for kind in ("stores", "loads") if stage.serial and not in_registers else ("stores",):
                move(once if in_registers else each, kind, array, pattern, offsets)
    sizes = {**dict(tile.rows), vector: tile.width or tile.lanes}
    at_borders = min(sum([2 * sizes.get(axis, 1) / stage.extents[axis] for axis in formula.guarded]), 1)
    each["borders"] = at_borders * (each["guards"] + each["loads"]) * (2 if vector in formula.guarded else 0.5)
    size, held = tile.height * tile.vectors, (each["loads"] - each["broadcasts"]) / terms
    if in_registers and 2 * held <= size:  # The rows share vectors, which stay in registers while they pass.
        each["spills"] = terms * max(size + held + 1 - registers, 0)
    return Work(*each.values()), Work(*once.values())


def _has_long_run(stage: Stage, form: Form) -> bool:
    """Do a reduction's last terms follow each other in memory, enough of them to fill the side of a square?"""
    return form.step(stage.serial[-1]) == 1 and stage.extents[stage.serial[-1]] > _LONGEST_SHUFFLED_STRIDE


def _extras(
    formula: Formula,
    tile: Tile,
    kind: str,
    array: Array,
    pattern: Pattern,
    offsets: frozenset[Offsets],
    last: int | None,
) -> dict[str, float]:
    """What a vector of an access takes beyond one aligned load or store."""
    vector, lanes, is_store = tile.vector, tile.lanes, kind == "stores"
    dim, *others = [dim for dim, form in enumerate(pattern) if form.uses(vector)]
    last = dim if last is None else last
    form, one_by_one = pattern[last], {"gathers": lanes * (1.0 + 3 * is_store)}
    if others or (vector in pattern[dim].loose and pattern[dim].spread > _LONGEST_SHUFFLED_STRIDE):
        return one_by_one
    if (word := formula.stage.word) and not is_store and vector != word.axis and dim == last and array.is_parameter:
        return {"shuffles": 2 * word.size, kind: word.size - 1}  # Each field is widened and shifted into place.
    if dim != last and formula.stage.extents[vector] < lanes // 2:
        return one_by_one
    if dim != last:
        if dim == last - 1 and (stride := array.shape[last]) <= _LONGEST_SHUFFLED_STRIDE:
            if not is_store:
                return {"shuffles": stride - 1, kind: stride - 1}
            return {"shuffles": stride - 1} if tile.rows or not formula.stage.serial else one_by_one
        stage = formula.stage
        in_squares = stage.reorderable and tile.rows if is_store else not stage.serial or _has_long_run(stage, form)
        return (
            {"shuffles": lanes.bit_length() + lanes // 5, "loads": 1, "stores": 1}
            if form.terms and in_squares
            else one_by_one
        )
    step = form.step(vector)
    if abs(step) > _LONGEST_SHUFFLED_STRIDE:
        return one_by_one
    width = lanes * array.item_bytes
    if step != 1:
        more = max(abs(step) - 1, 0)
        return {"shuffles": max(more, 1), kind: more, "split_loads": 1.5 * more * width / CACHE_LINE}
    if len(form.terms) > 1 or (array.is_parameter and last > 0 and array.shape[last] * array.item_bytes % width):
        return {"split_loads": 0.9 * width / CACHE_LINE}
    starts = [offset[last] for offset in offsets]
    origin = 0 if array.is_parameter else min(starts)
    return {"split_loads": sum([(start - origin) % lanes != 0 for start in starts]) / len(starts) * width / CACHE_LINE}
