"""Turns a plan into steps of the checked primitives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tir.codegen.passes.effort import SMALL_CODE, gets_small_code
from tir.ir.errors import ScheduleError
from tir.ir.stmt import AxisKind, Block, For, LoopKind, Stmt
from tir.ir.visit import read_buffers, walk
from tir.schedule.edits import loop_type
from tir.schedule.schedule import Schedule
from tir.schedule.site import all_blocks, child_blocks, find_block
from tir.schedule.step import BlockRef, LoopRef
from tir.search.features import Group, Layout, Placed
from tir.search.kernels import scatters
from tir.search.pipeline import Cut, Pipeline, Stage
from tir.search.plans import SCALAR, Home, Loop, Nest


class Refused(ScheduleError):
    """A primitive refused what a plan decided for one stage."""

    def __init__(self, stage: Stage, what: str, cause: ScheduleError) -> None:
        super().__init__(str(cause), cause.counterexample)
        self.stage, self.what = stage, what


@dataclass
class Steps:
    sch: Schedule
    pipeline: Pipeline
    layout: Layout
    cores: int
    _blocks: dict[Stage, BlockRef] = field(default_factory=dict)
    _loops: dict[Loop, LoopRef] = field(default_factory=dict)
    _vector_loops: list[LoopRef] = field(default_factory=list)
    _children: list[BlockRef] = field(default_factory=list)

    def take(self) -> Schedule:
        """Raises Refused. Marks come last, so that no other step has to prove them again."""
        sch, stages = self.sch, list(zip(self.pipeline.stages, self.layout.nests))
        self._blocks.update((stage, self._handle(stage.block)) for stage, _ in stages if stage.block)
        kept = [[self._handle(block) for block in child_blocks([stmt])] for stmt in self.pipeline.others]
        stages = [(stage, nest) for stage, nest in stages if not self._is_left_to_lowering(stage)]
        for stage, nest in stages:
            if stage.copies and nest:
                with _blaming(stage, "copy"):
                    reader = self._blocks[stage.copies[0]]
                    index = read_buffers(sch.get(reader)).index(stage.copies[1])
                    self._blocks[stage] = sch.cache_read(reader, index, "local", [reader])
        for stage, nest in stages:
            if stage.block and not nest:
                with _blaming(stage, "inline"):
                    sch.compute_inline(self._blocks[stage])
        members = {member.nest.stage: (member, group) for group in self.layout.groups for member in group.members}
        placed = [members[stage] for stage, nest in stages if nest]
        widths = {member.nest.stage: _panel_width(member.nest, members) for member, _ in placed}
        for member, group in placed:
            self._arrange(member, group, widths[member.nest.stage])
        for member, _ in placed:
            self._store(member.nest, widths[member.nest.stage])
        for group in [group for member, group in placed if member is group.members[0]]:
            with _blaming(group.members[0].nest.stage, "loops"):
                for loop in group.members[0].nest.loops[: group.parallel]:
                    sch.parallel(self._loops[loop])
        for ref in self._vector_loops:
            with suppress(ScheduleError):  # Lowering then chooses the lanes.
                sch.vectorize(ref)
        for stmt, blocks in zip(self.pipeline.others, kept):
            self._finish(stmt, blocks)
        if gets_small_code(sch.func):  # Whoever waits for a search wants the faster code, not the quicker build.
            sch.annotate(self._handle(sch.func.root), SMALL_CODE, 0)
        return sch

    def _is_left_to_lowering(self, stage: Stage) -> bool:
        """Lowering packs narrow factors in words, as early as it can, so a plain copy of them would be wasted."""
        if not stage.copies or not stage.copies[0].word:
            return False
        guests = [nest for nest in self.layout.nests if nest and nest.stage is not stage]
        return not any(loop.owner is stage for nest in guests for loop in nest.loops)

    def _handle(self, block: Block) -> BlockRef:
        sch = self.sch
        if sum(other.name == block.name for other in all_blocks(sch.func)) == 1:
            handle: BlockRef = sch.get_block(block.name)
            return handle
        self._children = self._children or sch.get_child_blocks(sch.get_block(sch.func.root.name))
        return next(child for child in self._children if child.id is block.id)

    def _arrange(self, member: Placed, group: Group, panel: int) -> None:
        sch, nest, stage, tile = self.sch, member.nest, member.nest.stage, member.tile
        block, order, host = self._blocks[stage], stage.loop_axes, nest.depth - 1
        if nest.depth and stage.movable:
            with _blaming(stage, "place"):
                sch.compute_at(block, self._loops[nest.loops[host]], preserve_unit_loops=True)
            order = tuple(range(len(order)))
        if not order:
            return
        # An output gets loops like its partner's, and then shares them.
        own = nest.loops[nest.depth if stage.movable else 0 :]
        cuts = [*[loop.cut for loop in own], *[Cut(tile.vector, panel)] * bool(panel), *member.inner]
        with _blaming(stage, "loops"):
            loops, current = self._split(dict(zip(order, sch.get_loops(block)[-len(order) :])), cuts)
            if not nest.depth and group.parallel and own[0].cut.axis in stage.serial:
                block = self._blocks[stage] = sch.rfactor(loops[0], 0)
                cloned = dict(zip(current, sch.get_loops(block), strict=True))
                loops, current = [cloned[loop] for loop in loops], list(cloned.values())
            if (wanted := list(dict.fromkeys(loops))) != current:
                sch.reorder(*wanted)
            if tile.factored:
                tiled = len(loops) - len(tile.rows) - len(stage.serial) - 1
                around = [*[self._loops[loop] for loop in nest.loops[: nest.depth]], *loops[:tiled]]
                with suppress(ScheduleError), sch.all_or_nothing():  # Lowering then makes what partial sums it can.
                    self._factor(loops[-1], around)
            elif scatters(stage, tile) and (tiled := len(loops) - len(tile.rows) - len(stage.serial) - 1):
                self._accumulate_apart(block, loops[tiled - 1], stage.dim_of[tile.vector], len(stage.writes))
        if nest.depth and not stage.movable:
            with _blaming(stage, "place"):
                sch.compute_with(block, self._loops[nest.loops[host]])
        self._loops = dict(zip(own, loops)) | self._loops
        if tile.vector != SCALAR and tile.vector not in stage.serial and loops[-1] not in loops[:-1]:
            self._vector_loops.append(loops[-1])

    def _accumulate_apart(self, block: BlockRef, loop: LoopRef, dim: int, outputs: int) -> None:
        """In a tile of its own with `dim` innermost, which is copied to the output in each iteration of `loop`."""
        for number in range(outputs):
            self.sch.reverse_compute_at(self.sch.cache_write(block, number, "local"), loop)
            self.sch.transform_layout(block, ("write", number), lambda *at: (*at[:dim], *at[dim + 1 :], at[dim]))

    def _factor(self, lanes: LoopRef, around: list[LoopRef]) -> None:
        """Gives each lane its own partial results, for one tile at a time."""
        sch = self.sch
        partial = sch.rfactor(lanes, -1)
        if around:
            sch.compute_at(partial, around[-1], preserve_unit_loops=True)
        loops = sch.get_loops(partial)[-len(sch.get(partial).axes) if around else 0 :]
        lane = next(loop for loop in loops if sch.get(loop).var in sch.get(partial).axes[0].binding.vars)
        sch.reorder(*sorted(loops, key=lambda loop: (loop is lane, loop_type(sch.get(loop)) is not AxisKind.SPATIAL)))
        self._vector_loops.append(lane)

    def _split(self, by_axis: dict[int, LoopRef], cuts: list[Cut]) -> tuple[list[LoopRef], list[LoopRef]]:
        """The loop of each cut, and all of the loops as they are nested now."""
        chains: dict[int, list[LoopRef]] = {axis: [] for axis in by_axis}
        sizes: dict[int, int] = {}
        loops = []
        for axis, size in cuts:
            if size < sizes.get(axis, size + 1):
                sizes[axis], loop = size, by_axis[axis]
                if size > 1:
                    loop, by_axis[axis] = self.sch.split(loop, [None, size])
                chains[axis].append(loop)
            loops.append(chains[axis][-1])
        return loops, [loop for chain in chains.values() for loop in chain]

    def _store(self, nest: Nest, panel: int) -> None:
        stage, block = nest.stage, self._blocks[nest.stage]
        if not stage.movable:
            return
        home = Home.of(nest)
        last, rank = home.last, len(home.shape)

        def laid_out(*indices: Any) -> tuple[Any, ...]:
            others, vector = (*indices[:last], *indices[last + 1 :]), indices[last]
            return (vector // panel, *others, vector % panel) if panel else (*others, vector)

        with _blaming(stage, "layout"):
            for number in range(len(stage.writes)) if panel or last < rank - 1 else ():
                self.sch.transform_layout(block, ("write", number), laid_out)
        if nest.window:
            with _blaming(stage, "slide"):
                self.sch.store_at(block, self._loops[nest.loops[home.depth - 1]] if home.depth else None)

    def _finish(self, stmt: Stmt, blocks: Sequence[BlockRef]) -> None:
        """A nest that keeps its loops gets threads on the outermost that may have them, unless it has some."""
        if self.cores == 1 or any(isinstance(s, For) and s.kind is LoopKind.PARALLEL for s in walk(stmt)):
            return
        tried: set[object] = set()
        for block in blocks:
            if any(loop.kind is LoopKind.PARALLEL for loop in find_block(self.sch.func, block).loops):
                continue
            tasks = 1
            for ref in self.sch.get_loops(block):
                loop = self.sch.get(ref)
                if loop.kind is LoopKind.SERIAL and loop.var not in tried and tasks < 8 * self.cores:
                    tried.add(loop.var)
                    with suppress(ScheduleError):
                        if (extent := self.pipeline.value(loop.extent)) > 1:
                            self.sch.parallel(ref)
                            tasks *= extent


@contextmanager
def _blaming(stage: Stage, what: str) -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        raise Refused(stage, what, error) from None


def _panel_width(nest: Nest, members: dict[Stage, tuple[Placed, Group]]) -> int:
    """A copy that is wider than its reader's tile is stored as panels, one for each column of tiles. 0 if not."""
    if not nest.stage.copies:
        return 0
    reader, _ = members[nest.stage.copies[0]]
    (reach,) = [reach for reach in reader.nest.formula.loads if reach.array in nest.stage.writes]
    axis, dim, width = reader.tile.vector, nest.decision.vector, reader.tile.width
    if axis in reader.nest.stage.serial or not 0 < width < nest.extents[-1][dim]:
        return 0
    if reach.pattern[dim].terms != ((axis, 1),) or reach.low[dim] or reach.high[dim]:
        return 0
    whole = (0, reader.nest.stage.extents[axis] - 1)
    sides = [box[axis] for box in reader.nest.boxes] + [box[dim] for box in nest.boxes]
    return width if all((lo, hi) == whole or lo % width == (hi + 1) % width == 0 for lo, hi in sides) else 0
