"""Cuts a loop into consecutive pieces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import ZERO, Const, Expr, Var
from tir.ir.index import simplify
from tir.ir.limits import MAX_LOOP_DEPTH
from tir.ir.stmt import AxisKind, Block, For, Func, Stmt, loop_var
from tir.ir.visit import clone, transform
from tir.schedule.edits import require_room
from tir.schedule.loops import require_plain
from tir.schedule.refusal import listed, whole_number
from tir.schedule.site import child_blocks, describe, find_loop
from tir.schedule.step import IntRef, LoopRef


def loop_partition(
    func: Func, loop: LoopRef, factors: Sequence[int | IntRef | None], preserve_unit_iters: bool = True
) -> tuple[Func, list[LoopRef]]:
    """Makes one loop of each length in `factors`. None takes what is left; without it, a last loop does."""
    site = find_loop(func, loop)
    old = site.node
    require_plain(old, "partition")
    require_room(site, 2)
    pieces = [
        _piece(old, n, first, end, set(func.sizes))
        for n, (first, end) in enumerate(itertools.pairwise([ZERO, *_cuts(old, factors)]))
    ]
    stem = "".join(block.name for block in child_blocks(old.body)[:1]) + f"_{old.var.name}"
    parts = tuple(Block(f"{stem}{n}_partition", (), (piece,)) for n, piece in enumerate(pieces))
    return site.replaced(Block(f"{stem}_common", (), parts)), [LoopRef(piece.var) for piece in pieces]


def _cuts(loop: For, factors: Sequence[object]) -> list[Expr]:
    """How many iterations are done at the end of each piece. A short symbolic loop leaves some pieces empty."""
    lengths = [None if f is None else whole_number(f, "a length", 1) for f in listed(factors, "factors")]
    lengths += [None] * (None not in lengths)
    if lengths.count(None) > 1 or len(lengths) > MAX_LOOP_DEPTH:
        raise ScheduleError(
            f"cannot partition {describe(loop)}: give fewer than {MAX_LOOP_DEPTH} lengths, and None for at most one"
        )
    total = sum(length or 0 for length in lengths)
    if total >= loop.extent.hi:
        raise ScheduleError(f"cannot partition {describe(loop)}: the lengths add up to {total}, and leave no rest")
    rest = build.maximum(build.sub(loop.extent, total), 0)
    sums = itertools.accumulate([rest if length is None else Const(length) for length in lengths[:-1]], build.add)
    return [*[simplify(build.minimum(cut, loop.extent)) for cut in sums], loop.extent]


def _piece(loop: For, number: int, first: Expr, end: Expr, sizes: set[Var]) -> For:
    """A spatial axis that is bound to the loop takes the domain of the piece."""
    start, extent = simplify(build.add(loop.start, first)), simplify(build.sub(end, first))
    var = loop_var(f"{loop.var.name}{number}", extent, start)

    def narrowed(stmt: Stmt) -> Stmt | None:
        if not isinstance(stmt, Block) or not {*start.vars, *extent.vars} <= sizes:
            return None
        whole = [a for a in stmt.axes if a.binding is loop.var and a.kind is AxisKind.SPATIAL]
        return replace(stmt, axes=tuple(replace(a, start=start, extent=extent) if a in whole else a for a in stmt.axes))

    def renamed(stmt: Stmt) -> Stmt | None:
        return replace(stmt, name=f"{stmt.name}_{var.name}") if isinstance(stmt, Block) else None

    return For(var, extent, transform(clone(transform(loop.body, narrowed), {loop.var: var}), renamed), start=start)
