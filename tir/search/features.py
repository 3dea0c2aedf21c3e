"""Works out what a plan means: each stage's nest, each group's threads, and the features of each stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tir.codegen.target import Target
from tir.search.accesses import Array
from tir.search.formulas import Formula
from tir.search.instructions import Tile, Work
from tir.search.kernels import Kernels, as_lowered, inner_cuts, is_register_tile, suits
from tir.search.pipeline import Cut, Pipeline
from tir.search.plans import INLINE, SCALAR, Decision, Home, Loop, Nest, Plan, place, shared_loops
from tir.search.traffic import Footprints

# Counts for the busiest core. The model's estimate is built from these.
TERMS = (
    *Work._fields,
    *("l2_read", "l2_written", "l2_runs", "l3_read", "l3_written", "l3_runs", "memory_bytes", "memory_runs"),
    *("ragged", "window_moves", "handed_over", "shared_rows", "launches", "boxes"),
)
# What else may change the price of a count.
TRAITS = (
    *(
        "points",
        "recomputation",
        "row_length",
        "terms",
        "tile_rows",
        "factored",
        "tile_vectors",
        "inlined",
        "formula_size",
    ),
    *("step_size", "box_size", "depth", "slides", "is_copy", "allocation", "working_set", "tasks", "speedup"),
)
MACHINE = ("vector_bytes", "registers", "l1_bytes", "l2_bytes", "l3_bytes", "cores")
FEATURES = TERMS + TRAITS + MACHINE

_MOST_RECOMPUTATION = 8
_LARGEST_GROUP = 20  # Stages in one nest. Beyond that, fusing saves little, and each change moves them all.
_LEAST_THREADED_WORK = 12_000
_FEW_TASKS_PER_CORE = 8
_COST_OF_GUARD = 0.04  # Of each loop with a ragged end, as a share of the work.
_COST_OF_PARTS = 0.05  # Partial results are joined in a sweep of their own.
_COST_OF_LUMPS = 0.01  # With one task each, no core can take work off one that is held up.
# A cache neither holds all of its size nor fails at once, so each is tried at two capacities: (level, share).
_CAPACITIES = ((0, 0.6), (0, 1.1), (1, 0.45), (1, 0.9))

Row = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Placed:
    """A stage in its nest, given where its arrays are."""

    nest: Nest
    tile: Tile
    inner: list[Cut]
    work: Work
    footprints: Footprints
    allocation: int
    windows: int  # How many of its arrays slide.


class Group(NamedTuple):
    """A stage at the root, and those in its loops."""

    members: tuple[Placed, ...]
    parallel: int  # How many of the outer loops are.
    rows: tuple[Row, ...]
    memory: int


@dataclass(frozen=True, eq=False)
class Layout:
    """All that follows from a plan."""

    plan: Plan
    nests: list[Nest | None]  # None for an inlined stage.
    consumers: list[list[int]]  # For each stage with a decision, and the next.
    groups: list[Group]

    @cached_property
    def memory(self) -> int:
        return sum(group.memory for group in self.groups)


class Featurizer:
    """Plans share most of their parts, so each part is worked out once."""

    def __init__(self, pipeline: Pipeline, target: Target) -> None:
        self.pipeline, self.target, self.kernels = pipeline, target, Kernels(target)
        self._formulas = [Formula.of(stage) for stage in pipeline.stages]
        self._capacities = [target.caches[level] * share for level, share in _CAPACITIES]
        self._machine = (target.vector_bytes, target.registers, *target.caches[:3], target.cores)
        self._parameter_bytes = sum(pipeline.array(buffer).bytes for buffer in pipeline.func.buffers)
        self._inlinings: dict[tuple[bool, ...], tuple[list[Formula], list[list[int]]] | None] = {}
        self._nests: dict[object, tuple[Nest, Home | None]] = {}
        self._placed: dict[object, Placed] = {}
        self._groups: dict[tuple[Placed, ...], Group] = {}
        self._rows: dict[object, Row] = {}
        self.effort = 0.0  # In stages placed. Unlike time, it is the same in every run.

    def formulas(self, inlined: tuple[bool, ...]) -> tuple[list[Formula], list[list[int]]] | None:
        """Each stage's formula and consumers, given which of the first are inlined. None if one is too large."""
        if inlined in self._inlinings:
            return self._inlinings[inlined]
        formulas, consumers = list(self._formulas), list[list[int]]()
        readers: dict[Array, list[int]] = {}
        for number, stage in enumerate(self.pipeline.stages[: len(inlined) + 1]):
            consumers.append(sorted({reader for array in stage.writes for reader in readers.get(array, ())}))
            if stage.partner:
                consumers[-1].insert(0, self.pipeline.stages.index(stage.partner))
            gone = number < len(inlined) and inlined[number]
            for reader in consumers[-1] if gone else ():
                if (formula := formulas[reader].inlining(stage)) is None:
                    self._inlinings[inlined] = None
                    return None
                formulas[reader] = formula
            for array in stage.reads:
                readers.setdefault(array, []).extend(consumers[-1] if gone else [number])
        self._inlinings[inlined] = formulas, consumers
        return formulas, consumers

    def layout(self, plan: Plan) -> Layout | None:
        """None if the plan is pruned."""
        known = self.formulas(tuple([decision.depth == INLINE for decision in plan]))
        if known is None:
            return None
        formulas, consumers = known
        self.effort += len(plan) / 80
        nests: list[Nest | None] = []
        homes: list[Home | None] = []
        for formula, decision, readers in zip(formulas, plan, consumers):
            nest = home = None
            if decision.depth != INLINE:
                nest, home = self._nest(formula, decision, [n for r in readers if decision.depth and (n := nests[r])])
                if nest.recomputation > _MOST_RECOMPUTATION and nest.stage.block:
                    return None
            nests.append(nest)
            homes.append(home)
        groups: dict[object, list[Placed]] = {}
        for nest in filter(None, nests):
            if (placed := self._place(nest, homes)) is None:
                return None
            groups.setdefault(nest.root, []).append(placed)
        if any(len(members) > _LARGEST_GROUP for members in groups.values()):
            return None
        return Layout(plan, nests, consumers, [self._group(tuple(members)) for members in groups.values()])

    def _nest(self, formula: Formula, decision: Decision, consumers: list[Nest]) -> tuple[Nest, Home | None]:
        key = (formula, decision, *consumers)
        if key not in self._nests:
            nest = place(formula, decision, consumers)
            same = (formula, decision, nest.loops, nest.boxes)
            self._nests[key] = self._nests.setdefault(same, (nest, Home.of(nest) if nest.stage.movable else None))
        return self._nests[key]

    def _place(self, nest: Nest, homes: list[Home | None]) -> Placed | None:
        formula, producer = nest.formula, self.pipeline.producer
        arrays = (*nest.stage.writes, *formula.reads)
        key = (nest, *[homes[producer[array]] for array in arrays if producer.get(array, len(homes)) < len(homes)])
        if key in self._placed:
            return self._placed[key]
        self.effort += 1
        # An array whose stage has no decision yet is taken to cost nothing.
        known = {array: Home.whole(array) for array in arrays if array not in producer}
        known |= {a: home for a in arrays if producer.get(a, len(homes)) < len(homes) and (home := homes[producer[a]])}
        extents, runs = nest.computed
        tiles = self.kernels.tiles(formula, extents, nest.decision.vector)
        tiles = [tile for tile in tiles if suits(nest, tile)]
        if not tiles:
            return None
        tile = tiles[min(nest.decision.tile, len(tiles) - 1)]
        inner = inner_cuts(nest.stage, tile, extents, nest.decision.columns_first)
        lasts = {array: known[array].last if array in known else None for array in arrays}
        work = Work(*[count * runs for count in self.kernels.work(formula, extents, tile, lasts)])
        in_registers = [array for array, home in known.items() if home.depth and self._fits_registers(array, home)]
        if any(array in formula.reads for array in in_registers) and not nest.stage.serial:  # Then it is unrolled.
            work = work._replace(loads=max(work.loads - work.stores, 0), steps=0, entries=0, tails=0)
        elif in_registers:
            work = work._replace(stores=0, entries=0, tails=max(work.tails - work.stores / 2, 0))
        size = sum(prod(known[a].shape) * a.item_bytes for a in nest.stage.writes if not a.is_parameter)
        cuts = as_lowered(formula, tile, inner, lasts)
        footprints = Footprints(nest, cuts, known, self._capacities[0], is_register_tile(nest.stage, tile))
        slid = sum(home.slides for home in known.values())
        self._placed[key] = Placed(nest, tile, inner, work, footprints, size, slid)
        return self._placed[key]

    def _fits_registers(self, array: Array, home: Home) -> bool:
        stage = self.pipeline.stages[self.pipeline.producer[array]]
        room = self.target.registers * self.target.vector_bytes // 2
        return bool(stage.serial) and prod(home.shape) * array.item_bytes <= room

    def _group(self, members: tuple[Placed, ...]) -> Group:
        if members in self._groups:
            return self._groups[members]
        self.effort += len(members) / 12
        parallel, speedup = self._threads(members)
        spaces: dict[Loop, dict[Array, int]] = {}
        for member in members:
            for loop, own in zip(member.nest.loops, member.footprints.spaces[1:]):
                found = spaces.setdefault(loop, {})
                found.update({array: space for array, space in own.items() if space > found.get(array, 0)})
        totals = {loop: sum(found.values()) for loop, found in spaces.items()}
        rows = []
        users: dict[Array, Nest] = {}
        for member in members:
            arrays = member.footprints.outside
            fetched = tuple([len(shared_loops([users[a], member.nest])) if a in users else 0 for a in arrays])
            users.update(dict.fromkeys(arrays, member.nest))
            sizes = [totals[loop] for loop in member.nest.loops]
            crowded = tuple([1 + sum([size > capacity for size in sizes]) for capacity in self._capacities])
            key = (member, crowded, fetched, parallel, speedup)
            if key not in self._rows:
                self._rows[key] = self._row(*key)
            rows.append(self._rows[key])
        threads = self.target.cores if parallel else 1
        memory = sum(member.allocation * (threads if member.nest.depth else 1) for member in members)
        self._groups[members] = Group(members, parallel, tuple(rows), memory)
        return self._groups[members]

    def _threads(self, members: Sequence[Placed]) -> tuple[int, float]:
        """How many loops to make parallel, and how many times faster that is. Lowering fuses them as needed."""
        root, cores = members[0].nest, self.target.cores
        if cores == 1 or sum(member.work.slots for member in members) < _LEAST_THREADED_WORK:
            return 0, 1.0
        limit = min([member.nest.depth - bool(member.nest.window) for member in members[1:]], default=len(root.loops))
        best, stage, vector = (0, 1.0), root.stage, root.decision.vector
        # Partial results are laid out as the result is in the program.
        may_factor = stage.reorderable and (
            vector not in stage.free or stage.dim_of[vector:][:1] == (len(stage.free) - 1,)
        )
        for count, loop in enumerate(root.loops[:limit], 1):
            if loop.cut.axis in root.stage.serial and not (count == 1 and may_factor):
                break
            speedup = _speedup(root.loops[:count], cores) * (1 - _COST_OF_PARTS * (loop.cut.axis in stage.serial))
            if speedup > best[1] * 1.01:
                best = (count, speedup)
            tasks = prod(outer.trips for outer in root.loops[:count])
            if tasks % cores == 0 or tasks >= _FEW_TASKS_PER_CORE * cores or loop.cut.axis in root.stage.serial:
                break
        return best

    def _row(
        self, member: Placed, crowded: tuple[int, ...], fetched: tuple[int, ...], parallel: int, speedup: float
    ) -> Row:
        nest, tile, stage = member.nest, member.tile, member.nest.stage
        misses = [
            member.footprints.traffic(capacity, level, fetched) for capacity, level in zip(self._capacities, crowded)
        ]
        near, far = [[(a + b) / 2 for a, b in zip(*pair)] for pair in (misses[:2], misses[2:])]
        share = min(
            max((self._parameter_bytes + 2 * member.footprints.temporaries) / self.target.caches[2] - 0.5, 0), 1
        )
        extents, runs = nest.computed
        work = member.work
        awkward = (work.operations * _ragged_share(nest, tile), (work.loads + work.stores) * bool(member.windows))
        terms = [
            count / speedup
            for count in (*work, *near[:3], *far[:3], share * (far[0] + far[1]), share * far[2], *awkward)
        ]
        terms.append(far[3] / speedup if self.target.cores > 1 else 0)
        tasks = prod([loop.trips for loop in nest.loops[:parallel]])
        last = len(stage.free) - 1
        side_by_side = (
            not nest.depth and stage.dim_of and any(stage.dim_of[k.cut.axis] == last for k in nest.loops[:parallel])
        )
        # Cores that write parts of the same rows take lines from each other.
        sweeps = prod([loop.trips for loop in nest.loops if loop.cut.axis in stage.serial]) if side_by_side else 0
        terms.append(prod([stage.extents[axis] for axis in stage.free[:-1]]) * sweeps)
        if parallel and not nest.depth and nest.loops[0].cut.axis in stage.serial:
            terms[TERMS.index("loads")] += tasks * prod([stage.extents[axis] for axis in stage.free])
        return (
            *terms,
            float(bool(parallel) and not nest.depth),
            runs / speedup,
            stage.points,
            nest.recomputation,
            extents[tile.vector] / tile.lanes if extents else 1,
            prod([extents[axis] for axis in stage.serial]),
            tile.height,
            bool(tile.factored),
            tile.vectors,
            len(nest.formula.inlined),
            nest.formula.nodes,
            work.slots / max(work.steps + work.entries, runs),
            work.slots / runs,
            nest.depth,
            bool(nest.window),
            stage.block is None,
            member.allocation,
            sum(member.footprints.spaces[-1].values()),
            tasks,
            speedup,
            *self._machine,
        )


def _ragged_share(nest: Nest, tile: Tile) -> float:
    """How many of its tiles the end of a loop's last piece cuts short. Their code is slower."""
    sizes, share = {**dict(tile.rows), tile.vector: tile.width}, 0.0
    share += _COST_OF_GUARD * sum(loop.extent % loop.cut.size > 0 for loop in nest.loops)
    if nest.stage.serial and tile.rows and (length := nest.extents[-1][tile.vector]) % tile.lanes:
        share += min(tile.width / length, 1) / 2  # The last vector is masked.
    for loop, outer, inner in zip(nest.loops, nest.extents, nest.extents[1:]):
        for axis, size in sizes.items():
            if axis != SCALAR and outer[axis] != inner[axis] and size and loop.extent % loop.cut.size % size:
                share += min(size / outer[axis], 0.5)
    return share


def _speedup(loops: Sequence[Loop], cores: int) -> float:
    """The busiest thread takes the largest number of iterations, and these are the whole ones."""
    whole, rest = divmod(loops[0].extent, loops[0].cut.size)
    if len(loops) == 1 and whole >= cores and not whole % cores:  # Long tasks go to whichever thread is free.
        return loops[0].extent / (whole // cores * loops[0].cut.size + rest) * (1 - _COST_OF_LUMPS * cores / whole)
    left, share = -(-prod(loop.trips for loop in loops) // cores), 0.0
    for number in range(len(loops)):
        whole, left = divmod(left, prod(inner.trips for inner in loops[number + 1 :]))
        share += whole * prod(outer.cut.size / outer.extent for outer in loops[: number + 1])
    return min(1 / min(share, 1), cores) * (1 - _COST_OF_LUMPS * min(cores / prod(loop.trips for loop in loops), 1))
