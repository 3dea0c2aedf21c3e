"""Every load and store of a buffer, with the loops and conditions under which it runs."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tir.analysis.context import Context, Datum
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import FALSE, TRUE, Apply, Buffer, Expr, Load, Op, Var
from tir.ir.index import Linear, linear, weighted_sum
from tir.ir.stmt import Block, For, Func, If, Stmt, Store, cached_fact
from tir.ir.visit import (
    LONG_BODY,
    children,
    holders,
    loaded_buffers,
    own_exprs,
    stored_buffers,
    used_buffers,
)

_RING = (Op.ADD, Op.SUB, Op.MUL)


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    """A load or store in the text. It has one instance for each iteration of `loops` that meets `guards`."""

    buffer: Buffer
    node: Load | Store  # As written.
    stmt: Stmt  # The statement that holds it.
    indices: tuple[Linear, ...]  # In terms of loop variables, sizes and `Datum`s, without unit loops.
    context: Context
    position: tuple[int, ...]  # Sorts in program order. A prefix is the path of child numbers to a statement.

    @property
    def is_write(self) -> bool:
        return isinstance(self.node, Store)

    @property
    def loops(self) -> tuple[For, ...]:
        return self.context.loops

    @property
    def guards(self) -> tuple[Expr, ...]:
        return self.context.guards

    @property
    def block(self) -> Block | None:
        return self.context.blocks[-1] if self.context.blocks else None

    @property
    def data(self) -> list[Datum]:
        found = [var for index in self.indices for var in index.vars if isinstance(var, Datum)]
        return sorted(set(found), key=lambda var: var.rank)

    def steady_data(self, depth: int) -> list[Datum]:
        """The data that stay the same throughout an iteration of the outer `depth` loops."""
        inner = [loop.var for loop in self.loops[depth:]]
        return [datum for datum in self.data if datum.loops is not None and datum.loops.isdisjoint(inner)]

    def varying(self, depth: int) -> list[Var]:
        """What can change within one iteration of the outer `depth` loops."""
        return [*[loop.var for loop in self.loops[depth:]], *self.data]

    def under(self, loop: Var) -> bool:
        return any(outer.var is loop for outer in self.loops)

    def inside(self, block: Block) -> bool:
        return any(outer.id is block.id for outer in self.context.blocks)


def shared_depth(*group: Access) -> int:
    """How many loops enclose them all."""
    depth = 0
    for loops in zip(*[access.loops for access in group]):
        if any(loop.var is not loops[0].var for loop in loops):
            break
        depth += 1
    return depth


@cached_fact
def guarded_loads(stmt: Stmt) -> list[tuple[Load, tuple[Expr, ...]]]:
    """The loads that a statement makes itself, each with the conditions under which it is evaluated."""
    seen: dict[tuple[Expr, tuple[Expr, ...]], None] = {}
    pending: list[tuple[Expr, tuple[Expr, ...]]] = [(expr, ()) for expr in reversed(own_exprs(stmt))]
    if isinstance(stmt, Block) and stmt.predicate is not TRUE:  # The axes are bound only where it holds.
        pending[:-1] = [(expr, (stmt.predicate,)) for expr, _ in pending[:-1]]
    while pending:
        expr, conditions = item = pending.pop()
        if not expr.has_load or item in seen:
            continue
        seen[item] = None
        op, first = expr.op if isinstance(expr, Apply) else None, expr.args[:1]
        if op is Op.IF_THEN_ELSE or op is Op.AND or op is Op.OR:
            sides = (first[0], build.negate(first[0])) if op is not Op.OR else (build.negate(first[0]),)
            pending += reversed([(arg, (*conditions, side)) for arg, side in zip(expr.args[1:], sides)])
            pending.append((first[0], conditions))
        else:
            pending += [(arg, conditions) for arg in reversed(expr.args)]
    return [(expr, conditions) for expr, conditions in seen if isinstance(expr, Load)]


def accesses(func: Func, buffer: Buffer) -> list[Access]:
    """All accesses of `buffer`, in program order."""
    key = (accesses, buffer)
    if key not in func.facts:
        func.facts[key] = _possible(mentions(func, buffer))
    result: list[Access] = func.facts[key]
    return result


def mentions(func: Func, buffer: Buffer) -> list[Access]:
    """`accesses`, with those that plainly never happen. TVM counts them when it shapes a loop nest."""
    key = (mentions, buffer)
    if key not in func.facts:
        func.facts[key] = _search(func, buffer, used_buffers)
    result: list[Access] = func.facts[key]
    return result


def accesses_at(func: Func, buffer: Buffer, position: tuple[int, ...]) -> list[Access]:
    """Those of `accesses` that are in the statement at `position`."""
    found = _possible(_search(func, buffer, used_buffers, position))
    return [access for access in found if access.position[: len(position)] == position]


def _search(
    func: Func, buffer: Buffer, uses: Callable[[Stmt], Container[Buffer]], route: tuple[int, ...] = ()
) -> list[Access]:
    """The accesses in each nest along `route` that `uses` the buffer. A loop with many stages is not one nest."""
    found: list[Access] = []

    def visit(parent: Stmt, inside: Context, position: tuple[int, ...], known: dict[object, Any]) -> None:
        numbers = route[len(position) : len(position) + 1] or holders(uses, buffer, parent)
        for number, (stmt, context) in zip(numbers, inside.in_bodies_of(parent, numbers)):
            # What is found in a statement of the root holds for each function that has it in this place.
            facts, place = stmt.facts if context is _TOP else known, (*position, number)
            if isinstance(stmt, For) and len(stored_buffers(stmt)) > LONG_BODY and not stmt.end.has_load:
                visit(stmt, context.in_loop(stmt), place, facts)
                continue
            if (buffer, place) not in facts:
                mentioned: list[Access] = []
                _collect(stmt, buffer, context, place, mentioned)
                facts[buffer, place] = mentioned
            found.extend(facts[buffer, place])

    visit(func.root, _TOP, (), func.facts)
    return found


_TOP = Context()


def accesses_in(stmt: Stmt, buffer: Buffer, context: Context = _TOP, position: tuple[int, ...] = ()) -> list[Access]:
    """The accesses of `buffer` in one statement, which runs in `context`."""
    found: list[Access] = []
    _collect(stmt, buffer, context, position, found)
    return _possible(found)


def _possible(group: list[Access]) -> list[Access]:
    return [access for access in group if FALSE not in access.guards]


def _collect(stmt: Stmt, buffer: Buffer, context: Context, position: tuple[int, ...], found: list[Access]) -> None:
    def note(node: Load | Store, where: Context, rank: int) -> None:
        indices = tuple([_index(where.resolve(index)) for index in node.indices])
        if any(build.is_op(atom, Op.CAST) for index in indices for atom in index.terms):
            indices = tuple(_sums_exact(index, dim.hi) for index, dim in zip(indices, buffer.dims))
        found.append(Access(buffer, node, stmt, indices, where, (*position, rank)))

    if (not isinstance(stmt, For) or stmt.extent.has_load or stmt.start.has_load) and buffer in loaded_buffers(stmt):
        for load, conditions in guarded_loads(stmt):
            if load.buffer is buffer:
                note(load, context.assuming(*conditions) if conditions else context, -1)
    if isinstance(stmt, Store):
        if stmt.buffer is buffer:
            note(stmt, context, 0)
        return
    numbers = holders(used_buffers, buffer, stmt) if len(children(stmt)) != 1 else [0]
    for number, (child, inner) in zip(numbers, context.children_of(stmt, numbers)):
        _collect(child, buffer, inner, (*position, number), found)
    if isinstance(stmt, If):
        # Whichever way data sends a branch, an element that both sides store is written.
        for store in _certain_stores(stmt):
            if store.buffer is buffer:
                note(store, context, len(children(stmt)))


def _certain_stores(stmt: Stmt) -> list[Store]:
    if not isinstance(stmt, If):
        return [stmt] if isinstance(stmt, Store) else []
    other = {(store.buffer, store.indices) for inner in stmt.orelse for store in _certain_stores(inner)}
    return [s for inner in stmt.body for s in _certain_stores(inner) if (s.buffer, s.indices) in other]


@lru_cache(maxsize=1024)
def _index(expr: Expr) -> Linear:
    """A vector of indices counts as data: any one value in its range."""
    if expr.dtype is INDEX:
        return linear(expr).without_units()
    if build.is_op(expr, Op.RAMP):
        return _index(build.add(expr.args[0], build.mul(expr.args[1], _lane(0, expr.dtype.lanes - 1))))
    return _index(expr.args[0] if build.is_op(expr, Op.BROADCAST) else _lane(expr.lo, expr.hi))


def _sums_exact(index: Linear, limit: int | None = None) -> Linear:
    """Opens up the sums and multiples of data that cannot wrap, or that `limit` would then find out of bounds."""
    parts = []
    for atom, c in index.terms.items():
        inner = atom.args[0] if build.is_op(atom, Op.CAST) else atom
        if inner is not atom and isinstance(inner, Apply) and inner.op in _RING and inner.dtype.is_integer:
            dtype, step = inner.dtype, min(max(-arg.lo, arg.hi) for arg in inner.args)
            checked = limit is not None and index.as_atom() and inner.op is not Op.MUL and limit + step <= -dtype.lo
            if checked or (inner.lo, inner.hi) != (dtype.lo, dtype.hi):
                atom = build.binary(inner.op, *[_sums_exact(linear(build.cast(INDEX, x))).expr for x in inner.args])
        parts.append((linear(atom).without_units(), c))
    return weighted_sum(parts, index.const)


def _lane(lo: int, hi: int) -> Datum:
    return Datum.of("lane", Var("lane", INDEX, lo, hi))


def reads(func: Func, buffer: Buffer) -> list[Access]:
    return [access for access in accesses(func, buffer) if not access.is_write]


def writes(func: Func, buffer: Buffer) -> list[Access]:
    key = (writes, buffer)
    if key not in func.facts:
        group = func.facts.get((accesses, buffer)) or _possible(_search(func, buffer, stored_buffers))
        func.facts[key] = [access for access in group if access.is_write]
    result: list[Access] = func.facts[key]
    return result
