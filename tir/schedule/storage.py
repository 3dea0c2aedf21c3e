"""Primitives that keep a producer's values beyond the loop that computes them. Lowering slides and folds it."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.accesses import accesses
from tir.analysis.levels import compute_depth, level_holds, stored_blocks
from tir.analysis.stages import outputs
from tir.analysis.windows import repeats
from tir.ir.errors import ScheduleError
from tir.ir.expr import Var
from tir.ir.stmt import Block, Func, Storage
from tir.ir.visit import stored_buffers
from tir.schedule.buffers import buffer_at
from tir.schedule.refusal import require
from tir.schedule.site import Site, describe, find_block, find_loop
from tir.schedule.step import BlockRef, LoopRef


def store_at(func: Func, block: BlockRef, loop: LoopRef | None, memory: str = "auto") -> tuple[Func, None]:
    """Keeps what a block writes for one iteration of `loop`, or throughout if that is None.

    Each iteration of the loops between there and the block's consumers then computes only what is new, and the
    buffer holds only what is still needed. With `memory="register"` the window moves, and its indices stay fixed.
    """
    if not isinstance(memory, str) or memory not in ("auto", "register"):
        raise ScheduleError(f'memory is "auto" or "register", not {memory!r:.80}')
    site = find_block(func, block)
    at_root = loop is None or (isinstance(loop, LoopRef) and loop.var == "root")
    level = None if loop is None or at_root else find_loop(func, loop).node
    storage = Storage(level.var if level else None, "auto" if memory == "auto" else "register")
    return _marked(site, storage, f"store block {site.node.name} at {describe(level) if level else 'the root'}"), None


def rolling_buffer(func: Func, block: BlockRef, write_buffer_index: int) -> tuple[Func, None]:
    """`store_at`, just outside the outermost loop whose neighbouring iterations compute some element twice."""
    site = find_block(func, block)
    buffer, _ = buffer_at(site.node, "write", write_buffer_index)
    action = f"make {buffer.name} a rolling buffer"
    group = accesses(func, buffer)
    own = [access for access in group if access.is_write and access.inside(site.node)]
    depth = next((depth for depth in range(compute_depth(group) if own else 0) if repeats(own[-1], depth)), None)
    if depth is None:
        raise ScheduleError(
            f"cannot {action}: no loop that block {site.node.name} shares with a consumer computes an element "
            "twice. Use compute_at first"
        )
    level: Var | None = own[-1].loops[depth - 1].var if depth else None
    return _marked(site, Storage(level), action), None


def _marked(site: Site[Block], storage: Storage, action: str) -> Func:
    """A buffer has one level, so the other blocks that write it lose theirs."""
    block, made = site.node, outputs(site.node)
    if not site.ancestors or not made:
        raise ScheduleError(f"cannot {action}: it is not a stage that writes a buffer")
    func = site.replaced(replace(block, storage=storage))
    for other in stored_blocks(func.root):
        if not stored_buffers(other).keys().isdisjoint(made) and other.id is not block.id:
            place = find_block(func, other.id)
            func = place.replaced(replace(place.node, storage=None))
    require(level_holds(func, find_block(func, block.id).node), action)
    return func
