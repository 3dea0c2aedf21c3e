"""Keeps in registers the elements that a stretch of code uses again and again, such as a tile's accumulators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, groupby

from tir.codegen.passes.effort import by_effort
from tir.codegen.passes.nests import accumulated, has_loop, is_lazy, place, places, stores
from tir.codegen.passes.threads import starts_threads
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import ONE, TRUE, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import Allocate, Body, Check, For, If, Let, LoopKind, Stmt, Store
from tir.ir.visit import (
    children,
    free_vars,
    map_bodies,
    map_own_exprs,
    own_exprs,
    postorder,
    used_buffers,
)


@dataclass
class _Slot:
    """An element, or a vector of them, and how a stretch of code uses it."""

    masks: dict[Expr, None] = field(default_factory=dict)  # Those of its accesses; TRUE for none.
    certain: set[Expr] = field(default_factory=set)  # The masks of the accesses that are sure to be made.
    overwritten: bool = False  # Its first access is sure to store all lanes.
    stored: bool = False


@by_effort
def promote_to_registers(body: Body, target: Target, small: bool) -> Body:
    return _promoted(body, target, small)


def _promoted(body: Body, target: Target, small: bool) -> Body:
    """Outer stretches go first, so that a value stays in its register for as long as it can."""
    loops = [stmt for stmt in body if isinstance(stmt, For) and stmt.kind is not LoopKind.PARALLEL]
    local = [stmt.buffer for stmt in body if isinstance(stmt, Allocate)]
    updated = [buffer for loop in loops for buffer in accumulated(loop)] + _stored_again(body)
    swept = _swept(loops)
    for buffer in dict.fromkeys([buffer for buffer in local if buffer not in swept] + updated):
        if buffer.scope != "register":
            body = _with_registers(body, buffer, target, small)
    return tuple(
        map_bodies(stmt, lambda inner: _promoted(inner, target, small)) if has_loop(stmt) else stmt for stmt in body
    )


def _swept(loops: list[For]) -> set[Buffer]:
    """The buffers in which one of `loops` moves from element to element."""
    return {at.buffer for loop in loops for at in places(loop) if loop.var in at.vars}


def _stored_again(body: Body) -> list[Buffer]:
    """The buffers of which code outside any loop stores one element twice, as an unrolled reduction does."""
    counts = Counter(place(store) for stmt in body if not has_loop(stmt) for store in stores(stmt))
    return [at.buffer for at, count in counts.items() if count > 1]


def _uses(stmt: Stmt, buffer: Buffer) -> bool:
    return buffer in used_buffers(stmt)


def _with_registers(body: Body, buffer: Buffer, target: Target, small: bool) -> Body:
    users = [number for number, stmt in enumerate(body) if _uses(stmt, buffer)]
    allocation = next((stmt for stmt in body if isinstance(stmt, Allocate) and stmt.buffer is buffer), None)
    if allocation and not any(starts_threads(body[number]) for number in users):
        whole = body[users[0] : users[-1] + 1] if users else ()
        slots = _slots(whole, buffer, target)
        # A register that is not written whole must be cleared first, and may be larger than the temporary.
        if slots is not None and (not small or all(slot.overwritten for slot in slots.values())):
            before = tuple(stmt for stmt in body[: users[0] if users else len(body)] if stmt is not allocation)
            return before + _rewritten(whole, buffer, slots, True) + (body[users[-1] + 1 :] if users else ())
    result: list[Stmt] = []
    done = 0
    for first, last in _stretches(body, buffer, users, target):
        result += _promoted_runs(body[done:first], buffer, target)
        stretch, done = body[first : last + 1], last + 1
        result += _promoted_stretch(stretch, buffer, target)
    return (*result, *_promoted_runs(body[done:], buffer, target))


def _promoted_runs(body: Body, buffer: Buffer, target: Target) -> Body:
    result: list[Stmt] = []
    for _, statements in groupby(body, key=lambda s: has_loop(s) or (isinstance(s, Allocate) and s.buffer is buffer)):
        run = tuple(statements)
        slots = _slots(run, buffer, target) if buffer in _stored_again(run) else None
        result += _rewritten(run, buffer, slots, False) if slots and _all_valid(slots) else run
    return tuple(result)


def _stretches(body: Body, buffer: Buffer, users: list[int], target: Target) -> Iterator[tuple[int, int]]:
    """Each loop that accumulates in `buffer`, with the neighbours that use only the same elements."""
    last = -1
    for position, number in enumerate(users):
        loop = body[number]
        if number <= last or not isinstance(loop, For) or buffer not in accumulated(loop) or starts_threads(loop):
            continue
        if (slots := _slots((loop,), buffer, target)) is None:
            continue

        def joins(other: int, slots: dict[Load, _Slot] = slots) -> bool:
            stmt = body[other]
            found = None if starts_threads(stmt) else _slots((stmt,), buffer, target)
            return other > last and found is not None and found.keys() <= slots.keys()  # noqa: B023

        low = high = position
        while low > 0 and joins(users[low - 1]):
            low -= 1
        while high + 1 < len(users) and joins(users[high + 1]):
            high += 1
        wide = _slots(body[users[low] : users[high] + 1], buffer, target)
        first, last = (users[low], users[high]) if wide and _all_valid(wide) else (number, number)
        yield first, last


def _all_valid(slots: dict[Load, _Slot]) -> bool:
    """May each be loaded at the start and stored at the end? It may if the code is sure to touch the same lanes."""
    return all(TRUE in slot.certain or (len(slot.masks) == 1 and slot.certain) for slot in slots.values())


def _promoted_stretch(stretch: Body, buffer: Buffer, target: Target) -> Body:
    slots = _slots(stretch, buffer, target)
    if slots and _all_valid(slots):
        return _rewritten(stretch, buffer, slots, False)
    loop = stretch[0]
    assert isinstance(loop, For)
    if (slots := _slots((replace(loop, extent=ONE),), buffer, target)) and _all_valid(slots):
        return (If(build.lt(0, loop.extent), _rewritten(stretch, buffer, slots, False)),)
    return stretch


def _slots(stretch: Body, buffer: Buffer, target: Target) -> dict[Load, _Slot] | None:
    """None unless the accesses of `buffer` go to a few fixed places, each of one width and apart from the others."""
    slots: dict[Load, _Slot] = {}
    known = frozenset[Var]().union(*map(free_vars, stretch)).difference(s.var for s in stretch if isinstance(s, Let))
    for at, mask, certain, is_store in _accesses(stretch, buffer, True):
        if not at.vars <= known or any(index.has_load for index in at.indices):
            return None
        if at not in slots:
            if len(slots) > target.registers:
                return None
            slots[at] = _Slot(overwritten=is_store and certain and mask is TRUE)
        slot = slots[at]
        slot.masks[mask] = None
        slot.stored |= is_store
        if certain and mask.vars <= known and not mask.has_load:
            slot.certain.add(mask)
    boxes = [_box(at) for at in slots]
    return slots if _are_apart(boxes) else None


def _accesses(body: Body, buffer: Buffer, certain: bool) -> Iterator[tuple[Load, Expr, bool, bool]]:
    """In order: (place, mask, whether it is sure to be made, whether it is a store)."""
    for stmt in body:
        if _uses(stmt, buffer):
            mask: Expr = TRUE
            if isinstance(stmt, If) and stmt.condition.dtype.lanes > 1:
                yield from _loads((stmt.condition,), buffer, certain)
                mask, stmt = stmt.condition, stmt.body[0]
            yield from _loads(own_exprs(stmt), buffer, certain)
            if isinstance(stmt, Store) and stmt.buffer is buffer:
                yield Load(buffer, stmt.indices), mask, certain, True
            yield from _accesses(children(stmt), buffer, certain and isinstance(stmt, For) and stmt.extent.lo > 0)
        certain = certain and not isinstance(stmt, Check)


def _is_masked_load(expr: Expr) -> bool:
    return build.is_op(expr, Op.IF_THEN_ELSE) and expr.args[0].dtype.lanes > 1


def _loads(roots: tuple[Expr, ...], buffer: Buffer, certain: bool) -> Iterator[tuple[Load, Expr, bool, bool]]:
    pending: list[tuple[Expr, Expr, bool]] = [(root, TRUE, certain) for root in roots]
    seen = set()
    while pending:
        expr, mask, sure = item = pending.pop()
        if not expr.has_load or item in seen:
            continue
        seen.add(item)
        if isinstance(expr, Load) and expr.buffer is buffer:
            yield expr, mask, sure, False
        if _is_masked_load(expr):
            pending += [(expr.args[0], TRUE, sure), (expr.args[1], expr.args[0], sure), (expr.args[2], TRUE, sure)]
        else:
            lazy = is_lazy(expr)
            pending += [(arg, TRUE, sure and not (lazy and n > 0)) for n, arg in enumerate(expr.args)]


_Range = tuple[dict[Expr, int], int, int]  # Terms, and the least and greatest constant that is added to them.


def _box(at: Load) -> list[_Range] | None:
    box = []
    for index in at.indices:
        reach = 0
        if build.is_op(index, Op.RAMP) and isinstance(index.args[1], Const) and index.args[1].lo:
            index, reach = index.args[0], index.args[1].lo * (index.dtype.lanes - 1)
        if index.dtype is not INDEX:
            return None
        form = linear(index)
        box.append((form.terms, form.const + min(reach, 0), form.const + max(reach, 0)))
    return box


def _are_apart(boxes: list[list[_Range] | None]) -> bool:
    known = [box for box in boxes if box is not None]
    return len(known) == len(boxes) and all(
        any((x[2] < y[1] or y[2] < x[1]) and x[0] == y[0] for x, y in zip(a, b)) for a, b in combinations(known, 2)
    )


def _rewritten(stretch: Body, buffer: Buffer, slots: dict[Load, _Slot], is_local: bool) -> Body:
    """With `is_local`, the stretch is all that uses the buffer, so memory is left out altogether."""
    files: dict[int, list[Load]] = {}
    for at in slots:
        files.setdefault(at.dtype.lanes, []).append(at)
    before: list[Stmt] = []
    after: list[Stmt] = []
    registers: dict[Expr, Load] = {}
    for lanes, members in files.items():
        name = buffer.name if is_local and not before else f"{buffer.name}_reg"
        file = Buffer(name, (Const(len(members) * lanes),), buffer.dtype, "register")
        before.append(Allocate(file))
        registers |= {at: Load(file, (build.ramp(Const(n * lanes), ONE, lanes),)) for n, at in enumerate(members)}
    for at, slot in slots.items():
        register, zero = registers[at], build.const(0, at.dtype)
        mask = TRUE if is_local or TRUE in slot.certain else next(iter(slot.masks))
        if not slot.overwritten:
            value = zero if is_local else build.select(mask, at, zero, Op.IF_THEN_ELSE)
            before.append(Store(register.buffer, register.indices, value))
        if slot.stored and not is_local:
            store = Store(buffer, at.indices, register)
            after.append(store if mask is TRUE else If(mask, (store,)))
    # Where all accesses share one mask, nothing sees the other lanes.
    unmasked = {at for at, slot in slots.items() if len(slot.masks) == 1 and slot.certain}
    return (*before, *_redirected(stretch, buffer, registers, unmasked), *after)


def _redirected(body: Body, buffer: Buffer, registers: dict[Expr, Load], unmasked: set[Load]) -> Body:
    caches: dict[Expr, dict[Expr, Expr]] = {}

    def expression(root: Expr, kept: Expr = TRUE) -> Expr:
        """Only the lanes in the mask `kept` matter."""
        known = caches.setdefault(kept, dict(registers.items()))
        for expr in postorder(root, enter=lambda e: e.has_load and e not in known):
            args = tuple([known.get(arg, arg) for arg in expr.args])
            if _is_masked_load(expr) and expr.args[1] in registers:
                is_implied = expr.args[0] is kept and not kept.has_load
                known[expr] = args[1] if is_implied else build.select(args[0], args[1], args[2])
            else:
                known[expr] = build.with_args(expr, args)
        return known.get(root, root)

    def statement(stmt: Stmt) -> Stmt:
        if not _uses(stmt, buffer):
            return stmt
        mask, store = (stmt.condition, stmt.body[0]) if isinstance(stmt, If) else (TRUE, stmt)
        if isinstance(store, Store) and store.buffer is buffer and (mask is TRUE or mask.dtype.lanes > 1):
            at = Load(buffer, store.indices)
            register, value = registers[at], expression(store.value, mask)
            if at not in unmasked:
                value = build.select(expression(mask), value, register)
            return Store(register.buffer, register.indices, value)
        if isinstance(store, Store) and mask.dtype.lanes > 1:
            return If(expression(mask), (map_own_exprs(store, lambda expr: expression(expr, mask)),))
        return map_bodies(map_own_exprs(stmt, expression), lambda inner: tuple(map(statement, inner)))

    return tuple(map(statement, body))
