"""How many inner loops TVM would take to be contiguous, blind spots included, so that its loop nests come out."""

from __future__ import annotations

from collections.abc import Sequence

from tir.analysis.accesses import accesses_in
from tir.analysis.regions import bounding_box
from tir.analysis.stages import own_nest
from tir.analysis.strides import element_strides
from tir.ir.expr import Buffer, Var
from tir.ir.index import Linear, linear
from tir.ir.stmt import Block, For
from tir.ir.visit import read_buffers, write_buffers


def contiguous_loops(block: Block, loops: Sequence[For]) -> int:
    """Counted from the inside, for the block's least contiguous buffer."""
    count, nest = len(loops), own_nest(block)
    bindings = {axis.var: axis.binding for axis in block.axes}
    for buffers, written in ((read_buffers(block), False), (write_buffers(block), True)):
        for buffer in buffers:
            if group := [access for access in accesses_in(nest, buffer) if access.is_write == written]:
                corner = [side.lo for side in bounding_box(group, len(block.axes))]
                if len(group) == 1 and not group[0].varying(len(block.axes)):
                    corner = [linear(group[0].context.resolve(i)) for i in group[0].node.indices]  # With unit axes.
                count = min(count, _run_length(buffer, [index.substitute(bindings) for index in corner], loops))
    return count


def _seen_step(index: Linear, var: Var) -> int:
    """TVM sees a variable only in a sum with nothing subtracted, and never under `//` or `%`."""
    if index.const < 0 or any(c < 0 for c in index.terms.values()):
        return 0
    return index.terms.get(var, 0)


def _run_length(buffer: Buffer, indices: list[Linear], loops: Sequence[For]) -> int:
    dimensions = list(zip(indices, element_strides(buffer)))[::-1]
    expected: int | None = None
    for count, loop in enumerate(reversed(loops)):
        stride = next((size * step for index, size in dimensions if (step := _seen_step(index, loop.var))), None)
        if stride is None:
            if any(dim.vars for dim in buffer.dims):
                return 0
            continue
        if stride.terms:
            return 0
        if stride.const != (expected if expected is not None else 1 if count else stride.const):
            return count
        expected = stride.const * (loop.length or 0)
    return len(loops)
