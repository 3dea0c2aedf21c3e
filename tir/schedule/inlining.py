"""Primitives that put one block's formula into another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tir.analysis.accesses import Access, Context, accesses, guarded_loads, reads, shared_depth, writes
from tir.analysis.algebra import stored_values
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.bounds import bounds_of, holds
from tir.analysis.checks import bounds_checks
from tir.analysis.dependences import stays_before
from tir.analysis.inverse import Inverse
from tir.analysis.regions import span
from tir.analysis.sources import covered, includes
from tir.analysis.stages import Neighbours, inputs, instances, keeps_neighbours, outer_variables, runs_once, stage_of
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import ONE, Buffer, Expr, Load, Var
from tir.ir.index import linear, simplify
from tir.ir.limits import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_NODES
from tir.ir.stmt import AxisKind, Block, Body, Func, If, Let, Scalar, Stmt, Store
from tir.ir.visit import (
    LARGE_EXPRESSION,
    allocated_buffers,
    holders,
    loaded_buffers,
    loads_in,
    map_own_exprs,
    rewrite,
    stored_buffers,
    substitute,
    substitute_in,
    transform,
    used_buffers,
)
from tir.schedule.edits import without_allocation
from tir.schedule.refusal import require
from tir.schedule.site import Site, find_block, site_at
from tir.schedule.step import BlockRef
from tir.schedule.trials import reusing_trial


def formula_of(site: Site[Block], action: str) -> tuple[Load, Expr]:
    """The one element that each instance of a block stores, and the value."""
    block, func = site.node, site.func
    if _has_terms(block):
        raise ScheduleError(f"cannot {action}: block {block.name} is a reduction")
    stored = stored_values(block.init + block.body) if site.ancestors and not block.allocs else None
    if not stored or len(stored) != 1:
        raise ScheduleError(f"cannot {action}: block {block.name} does more than store one value")
    everywhere = {*func.sizes, *[param.var for param in func.params if isinstance(param, Scalar)]}
    everywhere.update(axis.var for outer in site.ancestors if isinstance(outer, Block) for axis in outer.axes)
    if stray := sorted(var.name for var in outer_variables(block) - everywhere):
        raise ScheduleError(f"cannot {action}: block {block.name} uses {stray[0]} directly, not through an axis")
    return next(iter(stored.items()))


def _has_terms(block: Block) -> bool:
    """Without more than one, the init simply runs before the body."""
    return bool(block.init) and any(axis.extent is not ONE for axis in block.axes_of(AxisKind.REDUCE))


def _axes_from(block: Block, element: Load, used: frozenset[Var], action: str) -> tuple[list[Var], dict[Var, Expr]]:
    """Variables for the indices of `element`, and the block's axes in terms of them."""
    forms = [linear(index) for index in element.indices]
    places = [Var("index", lo=form.lo, hi=form.hi) for form in forms]
    axes = [axis.var for axis in block.axes]
    solved = Inverse(forms, [linear(place) for place in places], axes).solved
    missing = [var.name for var in axes if var in used and var not in solved]
    if missing or any(index.has_load for index in element.indices):
        raise ScheduleError(
            f"cannot {action}: the indices of {element!r} do not determine {', '.join(missing) or 'it'}"
        )
    # An axis with one value stays a variable, as in TVM, where `reindex` gives it a dimension.
    same = {index: place for index, place in zip(element.indices, places) if isinstance(index, Var) and index in solved}
    return places, {var: value.expr for var, value in solved.items()} | same


def _require_temporary(func: Func, buffer: Buffer, writer: Block, action: str) -> None:
    if buffer in func.params:
        raise ScheduleError(f"cannot {action}: {buffer.name} is a parameter, so it must still be written")
    if not all(write.inside(writer) for write in writes(func, buffer)):
        raise ScheduleError(f"cannot {action}: block {writer.name} is not the only writer of {buffer.name}")


def _require_fresh(writer: Block, buffer: Buffer, formula: Expr, action: str) -> None:
    """The formula of a store under an `if` has the old value on its other side."""
    if any(load.buffer is buffer for load in loads_in(formula)):
        raise ScheduleError(f"cannot {action}: block {writer.name} reads or keeps old values of {buffer.name}")


def _within_limits(expr: Expr, action: str) -> Expr:
    if expr.nodes > MAX_EXPRESSION_NODES or expr.depth > MAX_EXPRESSION_DEPTH:
        raise ScheduleError(
            f"cannot {action}: an expression would pass {MAX_EXPRESSION_NODES} nodes or {MAX_EXPRESSION_DEPTH} levels"
        )
    return expr


def compute_inline(func: Func, block: BlockRef) -> tuple[Func, None]:
    """Replaces each read of what a block writes by its formula, and removes the block and its buffer."""
    site = find_block(func, block)
    return reusing_trial(func, (compute_inline, site.node), lambda: _compute_inline(site)), None


def _compute_inline(site: Site[Block]) -> Func:
    func, block = site.func, site.node
    action = f"inline block {block.name}"
    target, value = formula_of(site, action)
    buffer = target.buffer
    _require_temporary(func, buffer, block, action)
    _require_fresh(block, buffer, value, action)
    places, axes = _axes_from(block, target, value.vars, action)
    users, sources = reads(func, buffer), writes(func, buffer)
    if site.scope.ancestors and not all(read.inside(site.scope.node) for read in users):
        raise ScheduleError(f"cannot {action}: {buffer.name} is read outside block {site.scope.node.name}")
    for depth in dict.fromkeys((shared_depth(*users, *sources), site.scope.depth)):
        if (answer := all_proved(covered(read, sources, depth) for read in users)) is PROVED:
            break
    require(answer, action)

    def axes_at(load: Expr) -> dict[Var, Expr]:
        element = dict(zip(places, load.args))
        return {var: simplify(substitute(found, element)) for var, found in axes.items() if var in value.vars}

    def expand(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.buffer is buffer:
            return simplify(substitute(value, {var: new for var, new in axes_at(expr).items() if new is not var}))
        return None

    def expanded(stmt: Stmt) -> Stmt:
        return map_own_exprs(stmt, lambda e: _within_limits(rewrite(e, expand, lambda e: e.has_load), action))

    unchecked = _losing_their_checks(users, target, value)

    def rule(stmt: Stmt) -> Body:
        if isinstance(stmt, Block) and stmt.reads and buffer in stmt.reads:
            stmt = replace(stmt, reads=None)
        checks = bounds_checks(stmt, unchecked) if unchecked else []
        return tuple(map(expanded, (*checks, stmt)))

    after = site.removed()
    if (
        value.nodes > LARGE_EXPRESSION
        and len(users) == 1
        and users[0].block
        and isinstance(users[0].node, Load)
        and not unchecked
    ):
        after = _adopting_axes(find_block(after, users[0].block.id), axes_at(users[0].node))
    for number in holders(loaded_buffers, buffer, after.root):
        top = site_at(after, [number])
        after = top.replaced(*transform((top.node,), rule, lambda stmt: buffer in loaded_buffers(stmt)))
    after = without_allocation(after, buffer)
    for source in inputs(block):
        if sources and max(holders(stored_buffers, source, func.root), default=-1) >= sources[0].position[0]:
            old = Neighbours(func, [read for read in reads(func, source) if read.inside(block)], writes(func, source))
            new = Neighbours(after, _new_reads(func, after, source, users), writes(after, source))
            require(keeps_neighbours(old, new, depth), action)
    return after


def _losing_their_checks(users: list[Access], target: Load, value: Expr) -> list[Load | Store]:
    """The reads that may be out of bounds, unless the formula would then read out of bounds as well."""
    doubtful = [read for read in users if not holds(build.all_of(bounds_of(read)), read.guards)]
    if not doubtful:
        return []
    certain = [load for load, conditions in guarded_loads(Let(Var("value", value.dtype), value)) if not conditions]
    kept = {side for load in certain for side in zip(load.indices, load.buffer.dims)}
    sides = list(zip(target.indices, target.buffer.dims))
    if all(isinstance(index, Var) and (index, dim) in kept for index, dim in sides):
        return []
    return [read.node for read in doubtful]


def _adopting_axes(reader: Site[Block], values: Mapping[Var, Expr]) -> Func:
    """Where a removed block's axes only get other names, its one reader takes them, and the formula need not change."""
    own = {axis.var: axis for axis in reader.node.axes}
    renamed = {new: var for var, new in values.items() if new in own and (new.lo, new.hi) == (var.lo, var.hi)}
    swaps: dict[Var, Expr] = {old: renamed[old] for old in own if old in renamed}
    if len(swaps) < len(values) or allocated_buffers(reader.node):
        return reader.func
    (block,) = substitute_in((reader.node,), swaps)
    assert isinstance(block, Block)
    return reader.replaced(replace(block, axes=tuple(replace(a, var=renamed.get(a.var, a.var)) for a in block.axes)))


def _new_reads(before: Func, after: Func, buffer: Buffer, users: list[Access]) -> list[Access]:
    """The reads of `buffer` in the statements that inlining changed."""
    kept = {read.stmt for read in reads(before, buffer)} - {read.stmt for read in users}
    return [read for read in reads(after, buffer) if read.stmt not in kept]


def reverse_compute_inline(func: Func, block: BlockRef) -> tuple[Func, None]:
    """Folds a pointwise block into the last of its producers, and removes the block and the buffer between them."""
    site = find_block(func, block)
    consumer = site.node
    action = f"inline block {consumer.name} into its producer"
    formula_of(site, action)
    earlier = [w for buffer in inputs(consumer) for w in writes(func, buffer) if w.position < site.position]
    source = max(earlier, key=lambda write: write.position, default=None)
    if source is None or source.block is None:
        raise ScheduleError(f"cannot {action}: no block produces what it reads")
    buffer, producer = source.buffer, find_block(func, source.block.id)
    _require_temporary(func, buffer, producer.node, action)
    users = [read for read in reads(func, buffer) if not read.inside(producer.node)]
    others = [read for read in users if not read.inside(consumer)]
    require(all_proved(covered(read, [], 0) for read in others), f"{action}, as {buffer.name} has other readers")
    if site.scope.node not in producer.ancestors or others:
        raise ScheduleError(f"cannot {action}: {buffer.name} has other readers, or is written in another scope")
    merged, store = _merged(site, producer, source, action)
    require(stage_of(producer.node).pure, action)
    after = without_allocation(find_block(site.removed(), merged.id).replaced(merged), buffer)
    for outer in producer.ancestors[len(site.scope.ancestors) + 1 :]:
        if isinstance(outer, Block):
            place = find_block(after, outer.id)
            after = place.replaced(replace(place.node, reads=None, writes=None))
    depths = dict.fromkeys((shared_depth(source, *users), site.scope.depth))
    answers = [merge_is_right(site, producer, after, store.buffer, buffer, depth) for depth in depths]
    require(PROVED if PROVED in answers else answers[0], action)
    return after, None


def _merged(consumer: Site[Block], producer: Site[Block], source: Access, action: str) -> tuple[Block, Store]:
    """The producer, making the consumer's store in place of its own. Also gives that store."""
    block, old = replace(producer.node, reads=None, writes=None, storage=None), source.node
    own = [access for access in accesses(producer.func, source.buffer) if access.inside(block)]
    if not block.init and len(own) == 1 and block.body != (old,):
        if shared := [b for b in stored_buffers(block) if b is not source.buffer and b in used_buffers(consumer.node)]:
            raise ScheduleError(f"cannot {action}: it also uses {shared[0].name}, which block {block.name} writes")
        assert isinstance(old, Store)
        store, wanted = at_producer(consumer, source.context, Load(old.buffer, old.indices), old.value, action)
        new = If(build.all_of(wanted), (store,)) if wanted else store
        return replace(block, body=transform(block.body, lambda stmt: new if stmt is old else None)), store
    made, formula = formula_of(producer, action)
    _require_fresh(block, source.buffer, formula, action)
    store, wanted = at_producer(consumer, producer.context.in_block(block), made, formula, action)
    bindings = {axis.var: axis.binding for axis in block.axes}
    predicate = build.all_of([block.predicate, *[simplify(substitute(part, bindings)) for part in wanted]])
    return replace(block, init=(), body=(store,), predicate=predicate), store


def at_producer(
    consumer: Site[Block], inside: Context, made: Load, formula: Expr, action: str
) -> tuple[Store, list[Expr]]:
    """The consumer's store in the context `inside`, with `formula` for the element `made`, and when it is wanted."""
    block, buffer = consumer.node, made.buffer
    target, value = formula_of(consumer, action)
    require(stage_of(block).independent, action)
    loads = [load for load in loads_in(value, *target.indices) if load.buffer is buffer]
    if len({simplify(load) for load in loads}) != 1:
        raise ScheduleError(f"cannot {action}: it reads {buffer.name} at more than one place")
    places, axes = _axes_from(block, loads[0], frozenset(axis.var for axis in block.axes), action)
    element = dict(zip(places, made.indices))
    axes = {var: simplify(substitute(found, element)) for var, found in axes.items()}

    def moved(expr: Expr) -> Expr:
        expr = rewrite(
            substitute(expr, axes), lambda e: formula if isinstance(e, Load) and e.buffer is buffer else None
        )
        return _within_limits(simplify(expr), action)

    wanted = [c for a in block.axes for c in span(a.start, a.extent).conditions(linear(axes[a.var]))]
    for (place, index), written in zip(element.items(), loads[0].indices):
        wanted += [build.le(place.lo, index), build.le(index, place.hi), build.eq(substitute(written, axes), index)]
    needed = [c for c in dict.fromkeys(map(simplify, wanted)) if not holds(inside.resolve(c), inside.guards)]
    return Store(target.buffer, tuple(map(moved, target.indices)), moved(value)), needed


def merge_is_right(
    consumer: Site[Block], producer: Site[Block], after: Func, output: Buffer, between: Buffer, depth: int
) -> Answer:
    before, old_block, merged = consumer.func, consumer.node, producer.node

    def split(func: Func, buffer: Buffer, block: Block) -> Neighbours:
        group = [access for access in accesses(func, buffer) if not access.inside(old_block) or block is old_block]
        others = [a for a in group if not a.inside(block) and not a.inside(merged) and (a.is_write or buffer is output)]
        return Neighbours(func, [access for access in group if access.inside(block)], others)

    def questions() -> Iterator[Answer]:
        old, new = split(before, output, old_block), split(after, output, merged)
        old_stores, new_stores = ([a for a in side.moved if a.is_write] for side in (old, new))
        for store in old_stores:
            yield includes(new_stores[0], store, depth) if new_stores else Unknown("the producer never runs")
        for store in new_stores:
            yield includes(old_stores[0], store, depth) if old_stores else Unknown("it never runs")
        yield from (covered(read, writes(before, between), depth) for read in reads(before, between))
        yield stays_before([a for a in new.moved if not a.is_write], new_stores, depth)
        yield stays_before([a for a in reads(before, output) if a.inside(merged)], old_stores, depth)
        if output in loaded_buffers(old_block):
            yield runs_once(instances(old_block, consumer.context), depth)
        yield keeps_neighbours(old, new, depth)
        for buffer in inputs(old_block):
            if buffer is not between and writes(before, buffer):
                yield keeps_neighbours(split(before, buffer, old_block), split(after, buffer, merged), depth)
        for buffer in inputs(merged):  # The producer may run more than once, and must give one value each time.
            if writes(before, buffer):
                yield keeps_neighbours(split(before, buffer, merged), split(after, buffer, merged), depth)

    return all_proved(questions())
