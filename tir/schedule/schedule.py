"""The Schedule: a function, its trace, and one method per primitive."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tir.ir.errors import ScheduleError
from tir.ir.stmt import Func
from tir.schedule import (
    allocation,
    block_layout,
    caches,
    decompose,
    einsum,
    enclosing,
    epilogue,
    expression_sort,
    grouping,
    index_cache,
    inlining,
    kinds,
    layout,
    loops,
    padding,
    partition,
    placement,
    queries,
    reindexing,
    reverse_inlining,
    rfactor,
    sampling,
)
from tir.schedule.site import find
from tir.schedule.state import ScheduleState, primitive
from tir.schedule.step import BlockRef, Handle, IntRef, LoopRef
from tir.schedule.storage import rolling_buffer, store_at

if TYPE_CHECKING:
    from tir.schedule.trace import Trace


def enter_postproc(func: Func) -> tuple[Func, None]:
    """Marks where a trace's own steps end and the postprocessors' begin."""
    return func, None


class Schedule(ScheduleState):
    """Rewrites a function step by step. Each step is proved, or raises ScheduleError and changes nothing."""

    @property
    def trace(self) -> Trace:
        from tir.schedule.trace import Trace

        return Trace(tuple(self.steps))

    def __repr__(self) -> str:
        return self.func.nest()

    def _repr_html_(self) -> str:
        from tir.ir.html import code_html, folded_html

        folded = folded_html("TVMScript", self.func.script()) + folded_html("Trace", str(self.trace))
        return code_html(self.func.nest()) + folded

    def get(self, handle: Handle) -> Any:
        """The block, loop or number that a handle stands for now."""
        return handle.value if isinstance(handle, IntRef) else find(self.func, handle).node

    def can_decompose_padding(self, block: BlockRef | str, loop: LoopRef) -> bool:
        try:
            self.copy().decompose_padding(block, loop)  # type: ignore[arg-type]
        except ScheduleError:
            return False
        return True

    def copy(self) -> Schedule:
        """An independent schedule at the same point. Handles made so far work in both."""
        other = copy.copy(self)
        other.steps, other._handles, other._random = list(self.steps), set(self._handles), copy.copy(self._random)
        return other

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undoes the steps taken inside if an exception leaves it."""
        func, count = self.func, len(self.steps)
        try:
            yield
        except BaseException:
            self.restore(func, count)
            raise

    get_block = get_sblock = primitive(queries.get_block)
    get_loops = primitive(queries.get_loops)
    get_child_blocks = primitive(queries.get_child_blocks)
    get_producers = primitive(queries.get_producers)
    get_consumers = primitive(queries.get_consumers)
    get_output_blocks = primitive(queries.get_output_blocks)
    enter_postproc = primitive(enter_postproc)

    sample_categorical = primitive(sampling.sample_categorical)
    sample_perfect_tile = primitive(sampling.sample_perfect_tile)
    sample_partitioned_tile = primitive(sampling.sample_partitioned_tile)
    sample_compute_location = primitive(sampling.sample_compute_location)

    split = primitive(loops.split, keeps_marks=True)
    fuse = primitive(loops.fuse, keeps_marks=True)
    reorder = primitive(loops.reorder)
    loop_partition = primitive(partition.loop_partition)
    blockize = primitive(enclosing.blockize)
    add_unit_loop = primitive(loops.add_unit_loop, keeps_marks=True)

    parallel = primitive(kinds.parallel, keeps_marks=True)
    vectorize = primitive(kinds.vectorize, keeps_marks=True)
    unroll = primitive(kinds.unroll, keeps_marks=True)
    annotate = primitive(kinds.annotate, keeps_marks=True)
    unannotate = primitive(kinds.unannotate, keeps_marks=True)

    compute_at = primitive(placement.compute_at)
    reverse_compute_at = primitive(placement.reverse_compute_at)
    compute_inline = primitive(inlining.compute_inline)
    reverse_compute_inline = primitive(reverse_inlining.reverse_compute_inline)

    merge = primitive(grouping.merge)
    compute_with = primitive(grouping.compute_with)
    inline_at = primitive(expression_sort.inline_at)

    cache_read = primitive(caches.cache_read)
    cache_write = primitive(caches.cache_write)
    cache_inplace = primitive(caches.cache_inplace)
    cache_index = primitive(index_cache.cache_index)
    reindex = primitive(reindexing.reindex)
    reindex_cache_read = primitive(reindexing.reindex_cache_read)
    reindex_cache_write = primitive(reindexing.reindex_cache_write)
    set_scope = primitive(allocation.set_scope, keeps_marks=True)
    storage_align = primitive(allocation.storage_align, keeps_marks=True)

    transform_layout = primitive(layout.transform_layout, keeps_marks=True)
    transform_block_layout = primitive(block_layout.transform_block_layout)
    reorder_block_iter_var = primitive(block_layout.reorder_block_iter_var, keeps_marks=True)

    store_at = primitive(store_at, keeps_marks=True)
    rolling_buffer = primitive(rolling_buffer, keeps_marks=True)

    decompose_reduction = primitive(decompose.decompose_reduction)
    decompose_padding = primitive(padding.decompose_padding)
    pad_einsum = primitive(einsum.pad_einsum)
    fuse_reduction_epilogue = primitive(epilogue.fuse_reduction_epilogue)
    rfactor = primitive(rfactor.rfactor)
