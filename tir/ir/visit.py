"""Walking and rebuilding the IR. Rebuilders return the same object where nothing changed.

Walks over expressions use an explicit stack and visit a shared operand once.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tir.ir.build import with_args
from tir.ir.expr import Buffer, Expr, Load, Var
from tir.ir.stmt import Allocate, Axis, Block, Body, Check, For, If, Let, Stmt, Store, cached_fact, loop_var

R = TypeVar("R")
S = TypeVar("S", bound=Stmt)
LONG_BODY = 8  # Past this many statements, work on one of them must not look into the others.
LARGE_EXPRESSION = 32  # Nodes. Inlining builds on such a formula again and again, so facts about it are kept.
_known_loads: WeakKeyDictionary[Expr, list[Load]] = WeakKeyDictionary()


def postorder(
    *roots: Expr,
    enter: Callable[[Expr], object] | None = None,
    operands: Callable[[Expr], tuple[Expr, ...]] | None = None,
) -> list[Expr]:
    """Each distinct node, operands first and left to right, leaving out subtrees whose root `enter` rejects."""
    done: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        expr, expanded = pending.pop()
        if expanded:
            done[expr] = None
        elif expr not in done and (enter is None or enter(expr)):
            pending.append((expr, True))
            for arg in reversed(operands(expr) if operands else expr.args):
                pending.append((arg, False))
    return list(done)


def fold(root: Expr, combine: Callable[[Expr, list[R]], R]) -> R:
    """`combine(node, results of its operands)`, from the leaves up."""
    results: dict[Expr, R] = {}
    for expr in postorder(root):
        results[expr] = combine(expr, [results[arg] for arg in expr.args])
    return results[root]


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None], enter: Callable[[Expr], object] | None = None) -> Expr:
    """Rebuilds from the leaves up. `rule` sees each node over its new operands, and returns None to keep it."""
    results: dict[Expr, Expr] = {}
    for expr in postorder(root, enter=enter):
        rebuilt = with_args(expr, tuple([results.get(arg, arg) for arg in expr.args])) if expr.args else expr
        results[expr] = rule(rebuilt) or rebuilt
    return results.get(root, root)


def substitute(root: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replaces variables, all at once."""
    if isinstance(root, Var):
        return values.get(root, root)
    replaced = values.keys()
    if replaced.isdisjoint(root.vars):
        return root
    return rewrite(
        root, lambda e: values.get(e) if isinstance(e, Var) else None, lambda e: not replaced.isdisjoint(e.vars)
    )


def loads_in(*roots: Expr) -> list[Load]:
    """The distinct loads, in reading order: a gather comes before the load of its index."""
    seen: dict[Expr, None] = {}
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        if expr.has_load and expr not in seen:
            seen[expr] = None
            if expr.nodes > LARGE_EXPRESSION and expr in _known_loads:
                seen.update(dict.fromkeys(_known_loads[expr]))
            else:
                pending += reversed(expr.args)
    found = [expr for expr in seen if isinstance(expr, Load)]
    if len(roots) == 1 and roots[0].nodes > LARGE_EXPRESSION and not isinstance(roots[0], Load):
        _known_loads[roots[0]] = found.copy()
    return found


def children(stmt: Stmt) -> Body:
    if isinstance(stmt, For):
        return stmt.body
    if isinstance(stmt, Block):
        return stmt.init + stmt.body
    return stmt.body + stmt.orelse if isinstance(stmt, If) else ()


def walk(*roots: Stmt) -> Iterator[Stmt]:
    """Every statement, in program order, parents first."""
    pending = list(reversed(roots))
    while pending:
        stmt = pending.pop()
        yield stmt
        pending += reversed(children(stmt))


def child_facts(fact: Callable[[Stmt], R], parent: Stmt) -> list[R]:
    """A `cached_fact` of each of `children(parent)`. A long body keeps the list, for `inherit_child_facts`."""
    inner = children(parent)
    if len(inner) <= LONG_BODY:
        return [fact(child) for child in inner]
    tables: dict[object, tuple[list[Any], Sequence[int]]] = parent.facts.setdefault(child_facts, {})
    table, missing = tables.get(fact) or ([None] * len(inner), range(len(inner)))
    for number in missing:
        table[number] = fact(inner[number])
    tables[fact] = table, ()
    return table


def inherit_child_facts(old: Stmt, new: Stmt, start: int = 0, stop: int = 0) -> None:
    """Spares a step from visiting all of a long body. `new` keeps the children of `old` outside [start, stop)."""
    growth = len(children(new)) - len(children(old))
    for fact, (table, missing) in list(old.facts.get(child_facts, {}).items()):
        if len(missing) <= LONG_BODY:
            moved = [number + growth * (number >= stop) for number in missing if not start <= number < stop]
            table = table.copy()
            table[start:stop] = [None] * (stop + growth - start)
            new.facts.setdefault(child_facts, {})[fact] = table, [*moved, *range(start, stop + growth)]


def holders(fact: Callable[[Stmt], Container[object]], key: object, parent: Stmt) -> list[int]:
    """The numbers of the children whose `cached_fact` holds `key`."""
    return [number for number, keys in enumerate(child_facts(fact, parent)) if key in keys]


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that a statement evaluates itself, without those of its children."""
    if isinstance(stmt, Store):
        return (stmt.value, *stmt.indices)
    if isinstance(stmt, For):
        return (stmt.start, stmt.extent)
    if isinstance(stmt, Block):
        return (stmt.predicate, *[e for axis in stmt.axes for e in (axis.start, axis.extent, axis.binding)])
    if isinstance(stmt, If | Check):
        return (stmt.condition,)
    return (stmt.value,) if isinstance(stmt, Let) else ()


def map_bodies(stmt: S, change: Callable[[Body], Body]) -> S:
    """`stmt` with `change` applied to each body that it holds directly."""
    if isinstance(stmt, For):
        body = change(stmt.body)
        return stmt if body == stmt.body else replace(stmt, body=body)
    if isinstance(stmt, Block):
        init, body = stmt.init and change(stmt.init), change(stmt.body)
        return stmt if (init, body) == (stmt.init, stmt.body) else replace(stmt, init=init, body=body)
    if isinstance(stmt, If):
        body, orelse = change(stmt.body), stmt.orelse and change(stmt.orelse)
        return stmt if (body, orelse) == (stmt.body, stmt.orelse) else replace(stmt, body=body, orelse=orelse)
    return stmt


def map_own_exprs(stmt: S, change: Callable[[Expr], Expr]) -> S:
    """`stmt` with `change` applied to each of `own_exprs`."""
    old = own_exprs(stmt)
    new = tuple([change(expr) for expr in old])
    if new == old:
        return stmt
    if isinstance(stmt, Store):
        return replace(stmt, value=new[0], indices=new[1:])
    if isinstance(stmt, For):
        return replace(stmt, start=new[0], extent=new[1])
    if isinstance(stmt, Block):
        parts = zip(stmt.axes, new[1::3], new[2::3], new[3::3])
        axes = tuple([Axis(axis.var, axis.kind, extent, binding, start) for axis, start, extent, binding in parts])
        return replace(stmt, predicate=new[0], axes=axes)
    if isinstance(stmt, Let):
        return replace(stmt, value=new[0])
    assert isinstance(stmt, If | Check)
    return replace(stmt, condition=new[0])


def transform(
    body: Body, rule: Callable[[Stmt], Stmt | Body | None], enter: Callable[[Stmt], object] | None = None
) -> Body:
    """Rebuilds from the inside out. `rule` gives a statement's replacement, several, `()` to drop it, or None.

    A statement that `enter` rejects stays as it is, with all that it holds.
    """
    result: list[Stmt] = []
    for stmt in body:
        if enter and not enter(stmt):
            result.append(stmt)
            continue
        rebuilt = map_bodies(stmt, lambda inner: transform(inner, rule, enter))
        new = rule(rebuilt)
        result += new if isinstance(new, tuple) else (new or rebuilt,)
    return tuple(result)


def map_exprs(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """Applies `change` to every whole expression in `body`."""
    return transform(body, lambda stmt: map_own_exprs(stmt, change))


def substitute_in(body: Body, values: Mapping[Var, Expr]) -> Body:
    return map_exprs(body, lambda expr: substitute(expr, values))


def redirect(
    body: Body,
    old: Buffer,
    new: Buffer,
    new_indices: Callable[[tuple[Expr, ...]], tuple[Expr, ...]] = lambda indices: indices,
    loads: bool = True,
    stores: bool = True,
) -> Body:
    """Points the accesses of `old` at `new`. Allocations are left to the caller."""

    def load(expr: Expr) -> Expr | None:
        return Load(new, new_indices(expr.args)) if isinstance(expr, Load) and expr.buffer is old else None

    def listed(buffers: tuple[Buffer, ...] | None, changed: bool) -> tuple[Buffer, ...] | None:
        return tuple(new if b is old else b for b in buffers) if changed and buffers and old in buffers else buffers

    def rule(stmt: Stmt) -> Stmt:
        if loads:
            stmt = map_own_exprs(stmt, lambda expr: rewrite(expr, load, lambda e: e.has_load))
        if stores and isinstance(stmt, Store) and stmt.buffer is old:
            return Store(new, new_indices(stmt.indices), stmt.value)
        if isinstance(stmt, Block):
            reads, writes = listed(stmt.reads, loads), listed(stmt.writes, stores)
            if reads is not stmt.reads or writes is not stmt.writes:
                return replace(stmt, reads=reads, writes=writes)
        return stmt

    return transform(body, rule, lambda stmt: old in used_buffers(stmt) or old in _listed_buffers(stmt))


def clone(body: Body, values: Mapping[Var, Expr] | None = None) -> Body:
    """A copy that binds fresh variables, buffers and block ids, with `values` put in for free variables.

    Each variable is bound once in a function, so use this wherever a body is duplicated.
    """
    known: dict[Var, Expr] = dict(values or {})
    result: list[Stmt] = []
    allocated: list[Buffer] = []

    def fresh(var: Var, new: Var) -> Var:
        known[var] = new
        return new

    for stmt in body:
        stmt = map_own_exprs(stmt, lambda expr: substitute(expr, known))
        if isinstance(stmt, Let):
            stmt = Let(fresh(stmt.var, Var(stmt.var.name, stmt.var.dtype, stmt.var.lo, stmt.var.hi)), stmt.value)
        elif isinstance(stmt, For):
            stmt = replace(stmt, var=fresh(stmt.var, loop_var(stmt.var.name, stmt.extent, stmt.start)))
        elif isinstance(stmt, Allocate):
            allocated.append(stmt.buffer)
        elif isinstance(stmt, Block):
            axes = tuple(replace(a, var=fresh(a.var, loop_var(a.var.name, a.extent, a.start))) for a in stmt.axes)
            storage = stmt.storage
            if storage and storage.loop and isinstance(level := known.get(storage.loop), Var):
                storage = replace(storage, loop=level)
            stmt = replace(stmt, axes=axes, storage=storage, id=type(stmt.id)())
            allocated += stmt.allocs
        result.append(map_bodies(stmt, lambda inner: clone(inner, known)))
    copy = tuple(result)
    for buffer in allocated:
        copy = reallocate(copy, buffer, replace(buffer, dims=tuple(substitute(d, known) for d in buffer.dims)))
    return copy


def reallocate(
    body: Body,
    old: Buffer,
    new: Buffer,
    new_indices: Callable[[tuple[Expr, ...]], tuple[Expr, ...]] = lambda indices: indices,
) -> Body:
    """Replaces a buffer altogether: its accesses, and its allocation if `body` has it."""

    def rule(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Block) and old in stmt.allocs:
            return replace(stmt, allocs=tuple(new if b is old else b for b in stmt.allocs))
        return Allocate(new) if isinstance(stmt, Allocate) and stmt.buffer is old else None

    return transform(redirect(body, old, new, new_indices), rule, lambda stmt: old in allocated_buffers(stmt))


def _merged(groups: Iterable[Iterable[Buffer]]) -> dict[Buffer, None]:
    return dict.fromkeys(chain.from_iterable(groups))


@cached_fact
def loaded_buffers(stmt: Stmt) -> dict[Buffer, None]:
    """The buffers loaded anywhere in a statement, as an ordered set."""
    own = [expr for expr in own_exprs(stmt) if expr.has_load]
    inner = children(stmt)
    if not own and len(inner) == 1:
        return loaded_buffers(inner[0])
    return _merged([[load.buffer for load in loads_in(*own)], *child_facts(loaded_buffers, stmt)])


@cached_fact
def stored_buffers(stmt: Stmt) -> dict[Buffer, None]:
    """The buffers stored to anywhere in a statement, as an ordered set."""
    if isinstance(stmt, Store):
        return {stmt.buffer: None}
    inner = children(stmt)
    return stored_buffers(inner[0]) if len(inner) == 1 else _merged(child_facts(stored_buffers, stmt))


def changes_in(stmt: Stmt, *exprs: Expr) -> bool:
    """Does `stmt` store to a buffer that `exprs` load?"""
    return any(load.buffer in stored_buffers(stmt) for load in loads_in(*exprs))


@cached_fact
def _listed_buffers(stmt: Stmt) -> dict[Buffer, None]:
    """Those that the blocks in a statement list as read or written, which they need not use."""
    own = (*(stmt.reads or ()), *(stmt.writes or ())) if isinstance(stmt, Block) else ()
    return _merged([own, *child_facts(_listed_buffers, stmt)])


@cached_fact
def used_buffers(stmt: Stmt) -> dict[Buffer, None]:
    """The buffers loaded or stored to anywhere in a statement, as an ordered set."""
    return loaded_buffers(stmt) | stored_buffers(stmt)


@cached_fact
def allocated_buffers(stmt: Stmt) -> dict[Buffer, None]:
    """The buffers allocated anywhere in a statement, as an ordered set."""
    own = stmt.allocs if isinstance(stmt, Block) else (stmt.buffer,) if isinstance(stmt, Allocate) else ()
    return _merged([own, *filter(None, child_facts(allocated_buffers, stmt))])


@cached_fact
def free_vars(stmt: Stmt) -> frozenset[Var]:
    """The variables that a statement uses and does not bind."""
    inner = children(stmt)
    used = frozenset[Var]().union(*map(free_vars, inner), *[expr.vars for expr in own_exprs(stmt)])
    if isinstance(stmt, Allocate):
        return used.union(*[dim.vars for dim in stmt.buffer.dims])
    bound = [child.var for child in inner if isinstance(child, Let)]
    if isinstance(stmt, For):
        bound.append(stmt.var)
    elif isinstance(stmt, Block):
        bound += [axis.var for axis in stmt.axes]
    return used.difference(bound)


def write_buffers(block: Block) -> list[Buffer]:
    """What a block writes, in the order that gives TVM's buffer indices."""
    listed, inside = block.writes or (), allocated_buffers(block)
    return [*listed, *(b for b in stored_buffers(block) if b not in listed and b not in inside)]


def read_buffers(block: Block) -> list[Buffer]:
    """What a block reads, in the order that gives TVM's buffer indices. A reduction does not list its output."""
    listed, inside = block.reads or (), allocated_buffers(block)
    own = _merged(map(stored_buffers, block.init))
    return [*listed, *(b for b in loaded_buffers(block) if b not in listed and b not in inside and b not in own)]
