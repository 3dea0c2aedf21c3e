"""Keeps parallel loops, vector loops and storage levels legal as later steps change the program."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import filterfalse

from tir.analysis.dependences import independent
from tir.analysis.levels import CONCURRENT, level_holds, stored_blocks
from tir.ir.expr import Buffer
from tir.ir.stmt import Block, Body, Check, For, Func, Let, Stmt, Store, cached_fact
from tir.ir.visit import child_facts, children, holders, loads_in, own_exprs, stored_buffers, used_buffers
from tir.schedule.refusal import require
from tir.schedule.site import describe


def recheck_marks(before: Func, after: Func, keeps_marks: bool) -> None:
    """A mark is a claim about each buffer written under it, so it is proved again for those whose accesses changed."""
    if not (any(child_facts(stored_blocks, before.root)) if keeps_marks else _has_marks(after.root)):
        return
    changed = {buffer: None for stmt in _changes(before.root.body, after.root.body) for buffer in used_buffers(stmt)}
    for top in [after.root.body[n] for buffer in changed for n in holders(_picking_buffers, buffer, after.root)]:
        changed |= stored_buffers(top)  # A proof may have rested on an index from data staying the same.
    marks: dict[Stmt, list[Buffer]] = {}
    for buffer in changed:
        for stmt in _marks_around_writes(after.root, buffer):
            marks.setdefault(stmt, []).append(buffer)
    for stmt, buffers in marks.items():
        if isinstance(stmt, Block):
            require(level_holds(after, stmt, keeps_marks), f"take this step, as {describe(stmt)} has a store_at")
        elif isinstance(stmt, For) and not keeps_marks:
            require(independent(after, stmt, only=buffers), f"take this step, as {describe(stmt)} is {stmt.kind.value}")


@cached_fact
def _picking_buffers(stmt: Stmt) -> frozenset[Buffer]:
    """Those whose contents give an index or an axis its value."""
    places = [index for load in loads_in(*own_exprs(stmt)) for index in load.indices]
    places += stmt.indices if isinstance(stmt, Store) else own_exprs(stmt) if isinstance(stmt, Block) else ()
    return frozenset([load.buffer for load in loads_in(*places)]).union(*child_facts(_picking_buffers, stmt))


def _is_marked(stmt: Stmt) -> bool:
    return stmt.kind in CONCURRENT if isinstance(stmt, For) else isinstance(stmt, Block) and stmt.storage is not None


@cached_fact
def _has_marks(stmt: Stmt) -> bool:
    return _is_marked(stmt) or any(child_facts(_has_marks, stmt))


def _marks_around_writes(parent: Stmt, buffer: Buffer) -> Iterator[Stmt]:
    inner = children(parent)
    for number in holders(stored_buffers, buffer, parent):
        if _is_marked(inner[number]):
            yield inner[number]
        if _has_marks(inner[number]):
            yield from _marks_around_writes(inner[number], buffer)


def _changes(old: Body, new: Body) -> Iterator[Stmt]:
    """The statements that come, go, or run at another time or under other conditions."""
    differing = set(old).symmetric_difference(new)
    gone, added = (list(filter(differing.__contains__, body)) for body in (old, new))
    loops = {_header(stmt): stmt for stmt in gone if isinstance(stmt, For)}
    rebuilt = {loops[_header(s)]: s for s in added if isinstance(s, For) and _header(s) in loops}
    differing.difference_update(rebuilt, rebuilt.values())
    stayed = list(filterfalse(differing.__contains__, old))
    for loop, successor in rebuilt.items():
        stayed[stayed.index(loop)] = successor
    if stayed != list(filterfalse(differing.__contains__, new)) or not {Let, Check}.isdisjoint(map(type, differing)):
        yield from (*old, *new)
        return
    yield from filter(differing.__contains__, gone + added)
    for loop, successor in rebuilt.items():
        yield from _changes(loop.body, successor.body)


def _header(loop: For) -> tuple[object, ...]:
    return loop.var, loop.start, loop.extent, loop.kind
