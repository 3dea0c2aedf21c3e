"""Replaces gathers whose pattern is known by whole loads and shuffles: transposes, clamped borders, upsampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from tir.codegen.c.layout import covering
from tir.codegen.passes.nests import has_masks, is_lazy, loads, on_loops, place, places
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import FALSE, ONE, Apply, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, linear
from tir.ir.stmt import Body, If, Let, Stmt, Store
from tir.ir.visit import (
    loaded_buffers,
    map_bodies,
    map_own_exprs,
    own_exprs,
    postorder,
    rewrite,
    stored_buffers,
    transform,
)

MOST_INTERLEAVED = 4


@on_loops
def use_shuffles(body: Body, target: Target) -> Body:
    return _with_masked_runs(_shuffled(body), target)


def _with_masked_runs(body: Body, target: Target) -> Body:
    def rule(stmt: Stmt) -> Stmt | None:
        if not any(map(_is_every_other, loads(stmt) if isinstance(stmt, Store | Let) else ())):
            return None
        return map_own_exprs(stmt, lambda e: rewrite(e, _every_other, lambda node: node.has_load))

    return tuple(
        transform((stmt,), rule)[0] if any(map(_is_every_other, loads(stmt))) and has_masks(stmt, target) else stmt
        for stmt in body
    )


def _is_every_other(load: Load) -> bool:
    if load.dtype.lanes < 4 or load.dtype.kind == "bool" or any(index.dtype.lanes > 1 for index in load.indices[:-1]):
        return False
    return build.is_op(load.indices[-1], Op.RAMP) and load.indices[-1].args[1] is Const(2)


def _every_other(masked: Expr) -> Expr | None:
    """A masked load with a stride of 2, from two masked loads of the runs that it spans."""
    if not build.is_op(masked, Op.IF_THEN_ELSE) or masked.args[0].dtype.lanes == 1:
        return None
    mask, load, otherwise = masked.args
    if not isinstance(load, Load) or not _is_every_other(load):
        return None
    lanes, first, runs = load.dtype.lanes, load.indices[-1].args[0], []
    for offset in (0, lanes):
        picks = [lanes if lane % 2 else (offset + lane) // 2 for lane in range(lanes)]
        run = Load(load.buffer, (*load.indices[:-1], build.ramp(linear(build.add(first, offset)).expr, ONE, lanes)))
        wanted = build.shuffle(mask, build.broadcast(FALSE, lanes), picks)
        runs.append(build.select(wanted, run, build.const(0, load.dtype), Op.IF_THEN_ELSE))
    value = build.shuffle(runs[0], runs[1], range(0, 2 * lanes, 2))
    return value if otherwise is build.const(0, load.dtype) else build.select(mask, value, otherwise)


def _is_irregular(access: Load) -> bool:
    if access.dtype.lanes == 1:
        return False
    *outer, last = access.indices
    return any(index.dtype.lanes > 1 for index in outer) or not build.is_op(last, Op.RAMP) or last.args[1] is not ONE


def _shuffled(body: Body) -> Body:
    result: list[Stmt] = []
    for is_plain, run in groupby(body, key=lambda stmt: isinstance(stmt, Store)):
        statements = tuple(run)
        if not any(_is_irregular(at) for stmt in statements for at in places(stmt)):
            result += statements
        elif is_plain:
            result += _interleaved(_with_shuffles(statements))
        else:
            result += [new for stmt in statements for new in _inside(stmt)]
    return tuple(result)


def _inside(stmt: Stmt) -> Body:
    if isinstance(stmt, If) and stmt.condition.dtype.lanes > 1:  # A mask covers only stores.
        run = _with_shuffles(stmt.body)
        return (*run[: -len(stmt.body)], replace(stmt, body=run[-len(stmt.body) :]))
    return _with_shuffles((stmt,)) if isinstance(stmt, Let) else (map_bodies(stmt, _shuffled),)


def _is_eager(expr: Expr) -> bool:
    return expr.has_load and not is_lazy(expr)


def _with_shuffles(run: Body) -> Body:
    nodes = postorder(*[expr for stmt in run for expr in own_exprs(stmt)], enter=_is_eager)
    written = {buffer for stmt in run for buffer in stored_buffers(stmt)}
    gathers = [e for e in nodes if isinstance(e, Load) and _is_irregular(e) and e.buffer not in written]
    lets: list[Stmt] = []
    known = _transposed(gathers, lets)
    known |= {load: value for load in gathers if load not in known and (value := _permuted(load, load.dtype.lanes))}
    operands = [*[arg for expr in nodes for arg in expr.args], *[expr for stmt in run for expr in own_exprs(stmt)]]
    known |= {expr: value for expr in operands if (value := _permuted_tail(expr))}
    for expr in nodes:
        if expr not in known:
            known[expr] = build.with_args(expr, tuple([known.get(arg, arg) for arg in expr.args]))
    return (*lets, *[map_own_exprs(stmt, lambda expr: known.get(expr, expr)) for stmt in run])


def _lane(index: Expr, lane: int) -> Expr:
    if index.dtype.lanes == 1:
        return index
    assert isinstance(index, Apply)
    if index.op is Op.RAMP:
        return build.add(index.args[0], build.mul(index.args[1], lane))
    if index.op is Op.BROADCAST:
        return index.args[0]
    return build.with_args(index, tuple(_lane(arg, lane) for arg in index.args))


def _is_arithmetic(index: Expr) -> bool:
    vectors = postorder(index, enter=lambda e: e.dtype.lanes > 1)
    plain = all(isinstance(e, Apply) and e.dtype.kind == "index" and e.op is not Op.SHUFFLE for e in vectors)
    return plain and not index.has_load and index.depth < 50


def tail_length(mask: Expr) -> Expr | None:
    """How many of the first lanes are on, if it is the mask of a tail."""
    if not build.is_op(mask, Op.LT) or not build.is_op(mask.args[1], Op.BROADCAST):
        return None
    numbers, limit = mask.args[0], mask.args[1].args[0]
    counts = numbers is build.ramp(build.const(0, limit.dtype), build.const(1, limit.dtype), mask.dtype.lanes)
    return limit if counts and limit.dtype.is_integer and limit.lo >= 0 and limit.hi <= mask.dtype.lanes else None


def _known_lanes(mask: Expr) -> int:
    length = tail_length(mask)
    return length.lo if isinstance(length, Const) else 0


@on_loops
def split_masked_stores(body: Body, target: Target) -> Body:
    """AVX2's masked store takes dozens of cycles on some processors, so a tail of known length is stored in pieces."""

    def rule(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, If) or not (count := _known_lanes(stmt.condition)):
            return None
        store, *others = stmt.body
        if others or not isinstance(store, Store) or store.buffer.scope == "register" or _is_irregular(place(store)):
            return None
        value, (*outer, last) = Var(store.buffer.name.lower(), store.value.dtype), store.indices
        result: list[Stmt] = [Let(value, store.value)]
        for width in [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]:
            done = count // (2 * width) * (2 * width)
            at = build.ramp((linear(last.args[0]) + done).expr, ONE, width)
            result.append(Store(store.buffer, (*outer, at), build.shuffle(value, value, range(done, done + width))))
        return tuple(result)

    return transform(body, rule) if target.is_x86 and target.vector_bytes == 32 else body


def _permuted_tail(masked: Expr) -> Expr | None:
    """For a masked load of a known number of first lanes."""
    if not build.is_op(masked, Op.IF_THEN_ELSE):
        return None
    mask, load, otherwise = masked.args
    if not (count := _known_lanes(mask)) or not isinstance(load, Load) or not _is_irregular(load):
        return None
    value = _permuted(load, count)
    return value and build.select(mask, value, otherwise)


def _permuted(load: Load, active: int) -> Expr | None:
    """For lanes at known distances within one row: a shuffle of the one or two vectors that span them."""
    *outer, last = load.indices
    lanes = load.dtype.lanes
    if any(index.dtype.lanes > 1 or index.has_load for index in outer) or not _is_arithmetic(last):
        return None
    forms = [linear(_lane(last, min(lane, active - 1))) for lane in range(lanes)]
    if any(form.terms != forms[0].terms for form in forms):
        return None
    if not (cover := covering([form.const for form in forms])):
        return None
    low, high = (
        Load(load.buffer, (*outer, build.ramp(Linear(forms[0].terms, start).expr, ONE, cover.width)))
        for start in cover.starts
    )
    return build.broadcast(low, lanes) if cover.width == 1 else build.shuffle(low, high, cover.picks)


def _transposed(gathers: Sequence[Load], lets: list[Stmt]) -> dict[Expr, Expr]:
    """Neighbouring columns of a square are its rows, transposed."""
    columns: dict[object, dict[int, Load]] = {}
    for load in gathers:
        *outer, last = load.indices
        if last.dtype is INDEX and all(map(_is_arithmetic, load.indices)):
            form = linear(last)
            columns.setdefault((load.buffer, *outer, Linear(form.terms)), {})[form.const] = load
    known: dict[Expr, Expr] = {}
    for group in columns.values():
        for offset in sorted(group):
            first, lanes = group[offset], group[offset].dtype.lanes
            square = [group.get(offset + n) for n in range(lanes)]
            if first not in known and None not in square:
                across = build.ramp(first.indices[-1], ONE, lanes)
                rows = [[linear(_lane(index, n)).expr for index in first.indices[:-1]] for n in range(lanes)]
                values = transpose([Load(first.buffer, (*row, across)) for row in rows], lets)
                known |= {load: value for load, value in zip(square, values) if load}
    return known


def _interleaved(run: Body) -> Body:
    """Neighbouring stores that take turns along a row become stores of whole runs of it."""
    result: list[Stmt] = []
    for stmt in run:
        result.append(stmt)
        for count in range(2, min(len(result), MOST_INTERLEAVED) + 1):
            group = [store for store in result[-count:] if isinstance(store, Store)]
            if len(group) == count and (element := _shared_row(group)):
                result[-count:] = _woven(group, element)
                break
    return tuple(result)


def _shared_row(group: list[Store]) -> Callable[[Expr], tuple[Expr, ...]] | None:
    """If lane l of store n goes to element `l * len(group) + n` of one run: the indices of given elements of it."""
    first, count = group[0], len(group)
    if first.value.dtype.lanes == 1 or not _is_irregular(place(first)):
        return None
    if any(store.buffer is not first.buffer or first.buffer in loaded_buffers(store) for store in group):
        return None
    *outer, last = first.indices
    if build.is_op(last, Op.RAMP) and last.args[1] is Const(count) and all(i.dtype.lanes == 1 for i in outer):
        starts = [(linear(last.args[0]) + n).expr for n in range(count)]
        turns = [(*outer, build.ramp(start, Const(count), last.dtype.lanes)) for start in starts]
        return (lambda at: (*outer, build.add(last.args[0], at))) if turns == [s.indices for s in group] else None
    if not outer or not build.is_op(outer[-1], Op.RAMP) or outer[-1].args[1] is not ONE:
        return None
    if first.buffer.dims[-1] is not Const(count) or any(index.dtype.lanes > 1 for index in outer[:-1]):
        return None
    if [store.indices for store in group] != [(*outer, Const(n)) for n in range(count)]:
        return None
    return lambda at: (*outer[:-1], build.add(outer[-1].args[0], build.floordiv(at, count)), build.floormod(at, count))


def _woven(group: list[Store], element: Callable[[Expr], tuple[Expr, ...]]) -> list[Stmt]:
    buffer, count, lanes = group[0].buffer, len(group), group[0].value.dtype.lanes
    names = [Var(buffer.name.lower(), store.value.dtype) for store in group]
    result: list[Stmt] = [Let(name, store.value) for name, store in zip(names, group)]
    for first in range(0, count * lanes, lanes):
        sources = [divmod(first + lane, count) for lane in range(lanes)]
        value: Expr = names[0]
        for n in range(1, count):
            picks = [lanes + at if turn == n else at if n == 1 else lane for lane, (at, turn) in enumerate(sources)]
            value = build.shuffle(value, names[n], picks)
        result.append(Store(buffer, element(build.ramp(Const(first), ONE, lanes)), value))
    return result


def transpose(rows: Sequence[Expr], lets: list[Stmt]) -> list[Expr]:
    """Each round swaps one bit of the row number with that bit of the lane."""
    values, lanes = list(rows), len(rows)
    bit = lanes // 2
    while bit:
        names = [Var("row", value.dtype) for value in values]
        lets += [Let(name, value) for name, value in zip(names, values)]
        low = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        high = [lane + lanes if lane & bit else lane + bit for lane in range(lanes)]
        values = [build.shuffle(names[n & ~bit], names[n | bit], high if n & bit else low) for n in range(lanes)]
        bit //= 2
    return values
