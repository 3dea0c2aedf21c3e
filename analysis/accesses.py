"""Every load and store of a buffer, with the loops and conditions under which it runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import FALSE, TRUE, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, linear, simplify
from tir.ir.stmt import AxisKind, Block, Check, For, Func, If, Let, Stmt, Store, cached_fact
from tir.ir.visit import children, loaded_buffers, own_exprs, rewrite, stored_buffers, substitute


class Datum(Var):
    """Stands for a value read from memory: anything in its range, and another in each statement instance."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class Context:
    """Where a statement runs. Block variables and index lets are resolved to loop variables, sizes and data."""

    loops: tuple[For, ...] = ()
    blocks: tuple[Block, ...] = ()
    guards: tuple[Expr, ...] = ()  # All hold here. They include the loop bounds that variables' ranges do not give.
    values: Mapping[Var, Expr] = field(default_factory=dict)
    certain: bool = True  # False if data decides whether it runs, so that `guards` are only necessary.
    in_init: bool = False

    def resolve(self, expr: Expr) -> Expr:
        """An expression written here, in terms of loop variables, sizes and `Datum`s."""
        expr = substitute(expr, self.values)
        if expr.has_load:
            expr = rewrite(expr, _as_datum, lambda e: e.has_load)
        return expr

    def assuming(self, *conditions: Expr) -> Context:
        guards, certain = list(self.guards), self.certain
        for part in [part for condition in conditions for part in build.conjuncts(condition)]:
            if part.has_load or depends_on_data(resolved := substitute(part, self.values)):
                certain = False
            else:
                guards += [guard for guard in build.conjuncts(simplify(resolved)) if guard not in guards]
        return Context(self.loops, self.blocks, tuple(guards), self.values, certain, self.in_init)

    def in_loop(self, loop: For) -> Context:
        inner = Context((*self.loops, loop), self.blocks, self.guards, self.values, self.certain, self.in_init)
        var, start = loop.var, loop.start
        if isinstance(start, Const) and loop.length == var.hi - var.lo + 1 and start.lo == var.lo:
            return inner
        return inner.assuming(build.le(start, var), build.lt(var, loop.end))

    def in_block(self, block: Block) -> Context:
        outer = self if block.predicate is TRUE else self.assuming(block.predicate)
        values = {**self.values, **{axis.var: self.resolve(axis.binding) for axis in block.axes}}
        return Context(self.loops, (*self.blocks, block), outer.guards, values, outer.certain, self.in_init)

    def in_init_of(self, block: Block) -> Context:
        """From the context inside `block`."""
        # Steps that leave a block as it is meet it again and again, under the same guards and values.
        given = self.guards, self.values, self.certain
        known, first = block.facts.get(Context.in_init_of, (None, self))
        if known != given:
            first = Context((), (), *given)
            first = first.assuming(*[build.eq(axis.var, axis.start) for axis in block.axes_of(AxisKind.REDUCE)])
            block.facts[Context.in_init_of] = given, first
        return Context(self.loops, self.blocks, first.guards, self.values, first.certain, True)

    def after(self, stmt: Stmt) -> Context:
        """The context of what follows `stmt` in the same body."""
        if isinstance(stmt, Let):
            value = stmt.value
            known = Datum(stmt.var.name, value.dtype, value.lo, value.hi) if value.has_load else self.resolve(value)
            values = {**self.values, stmt.var: known}
            return Context(self.loops, self.blocks, self.guards, values, self.certain, self.in_init)
        return self.assuming(stmt.condition) if isinstance(stmt, Check) else self

    def children_of(self, stmt: Stmt) -> Iterator[tuple[Stmt, Context]]:
        """Each of `children(stmt)`, with its context."""
        if isinstance(stmt, For):
            bodies = [(stmt.body, self.in_loop(stmt))]
        elif isinstance(stmt, Block):
            inner = self.in_block(stmt)
            bodies = [(stmt.init, inner.in_init_of(stmt))] if stmt.init else []
            bodies.append((stmt.body, inner))
        elif isinstance(stmt, If):
            bodies = [(stmt.body, self.assuming(stmt.condition))]
            bodies += [(stmt.orelse, self.assuming(build.negate(stmt.condition)))] if stmt.orelse else []
        else:
            return
        for body, context in bodies:
            for child in body:
                yield child, context
                if isinstance(child, Let | Check):
                    context = context.after(child)

    def at(self, path: Iterable[Stmt]) -> Context:
        """The context of the last statement of `path`, which runs from parent to child and starts here."""
        context, parent = self, None
        for stmt in path:
            if parent is not None:
                context = next(inner for child, inner in context.children_of(parent) if child is stmt)
            parent = stmt
        return context


def _as_datum(expr: Expr) -> Expr | None:
    return Datum(expr.buffer.name, expr.dtype) if isinstance(expr, Load) else None


def depends_on_data(expr: Expr) -> bool:
    return expr.has_load or any(isinstance(var, Datum) for var in expr.vars)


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
    def data(self) -> list[Var]:
        found = [var for index in self.indices for var in index.vars if isinstance(var, Datum)]
        return sorted(set(found), key=lambda var: var.rank)

    def varying(self, depth: int) -> list[Var]:
        """What can change within one iteration of the outer `depth` loops."""
        return [loop.var for loop in self.loops[depth:]] + self.data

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
        func.facts[key] = found = list[Access]()
        for number, (stmt, context) in _users(func).get(buffer, {}).items():
            if context is _TOP:  # Then the answer holds for each function that has this statement in this place.
                if (buffer, number) not in stmt.facts:
                    stmt.facts[buffer, number] = accesses_in(stmt, buffer, context, (number,))
                found += stmt.facts[buffer, number]
            else:
                found += accesses_in(stmt, buffer, context, (number,))
    result: list[Access] = func.facts[key]
    return result


_TOP = Context()


@cached_fact
def _users(func: Func) -> dict[Buffer, dict[int, tuple[Stmt, Context]]]:
    users: dict[Buffer, dict[int, tuple[Stmt, Context]]] = {}
    context = _TOP
    for number, stmt in enumerate(func.root.body):
        for buffer in (*loaded_buffers(stmt), *stored_buffers(stmt)):
            users.setdefault(buffer, {})[number] = stmt, context
        context = context.after(stmt)
    return users


def accesses_in(stmt: Stmt, buffer: Buffer, context: Context = _TOP, position: tuple[int, ...] = ()) -> list[Access]:
    """The accesses of `buffer` in one statement, which runs in `context`."""
    found: list[Access] = []
    _collect(stmt, buffer, context, position, found)
    return [access for access in found if FALSE not in access.guards]


def _collect(stmt: Stmt, buffer: Buffer, context: Context, position: tuple[int, ...], found: list[Access]) -> None:
    def note(node: Load | Store, where: Context, rank: int) -> None:
        indices = tuple([_index(where.resolve(index)) for index in node.indices])
        found.append(Access(buffer, node, stmt, indices, where, (*position, rank)))

    if not isinstance(stmt, For) or stmt.extent.has_load or stmt.start.has_load:
        for load, conditions in guarded_loads(stmt):
            if load.buffer is buffer:
                note(load, context.assuming(*conditions) if conditions else context, -1)
    if isinstance(stmt, Store):
        if stmt.buffer is buffer:
            note(stmt, context, 0)
        return
    for number, (child, inner) in enumerate(context.children_of(stmt)):
        if buffer in stored_buffers(child) or buffer in loaded_buffers(child):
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
def _without_units(index: Expr) -> Linear:
    return linear(index).without_units()


def _index(expr: Expr) -> Linear:
    """A vector of indices counts as data: any one value in its range."""
    if expr.dtype is INDEX:
        return _without_units(expr)
    if build.is_op(expr, Op.RAMP):
        return _index(build.add(expr.args[0], build.mul(expr.args[1], Datum("lane", INDEX, 0, expr.dtype.lanes - 1))))
    return _index(expr.args[0] if build.is_op(expr, Op.BROADCAST) else Datum("lane", INDEX, expr.lo, expr.hi))


def reads(func: Func, buffer: Buffer) -> list[Access]:
    return [access for access in accesses(func, buffer) if not access.is_write]


def writes(func: Func, buffer: Buffer) -> list[Access]:
    return [access for access in accesses(func, buffer) if access.is_write]
