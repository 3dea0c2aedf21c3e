"""The Order question: is a pair of accesses to one element, one of them a write, flipped or made concurrent?

With `quick`, a function uses arithmetic alone, and answers unknown rather than ask z3.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from tir.analysis.accesses import Access, accesses, shared_depth
from tir.analysis.algebra import updates_commute
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.instances import Pair, counterexample, element_text, instance_text, iteration, lexically_before
from tir.analysis.inverse import determined, guarded_range
from tir.analysis.solver import find_model, small_model
from tir.analysis.sources import private
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import Buffer, Expr, Op, Var
from tir.ir.index import Linear, linear
from tir.ir.stmt import AxisKind, For, Func, Store
from tir.ir.visit import allocated_buffers, free_vars, loads_in, stored_buffers, substitute


def agreed_loops(group: Sequence[Access], depth: int) -> Collection[Var]:
    """Shared loops that agree whenever two of these accesses meet in one iteration of the outer `depth` loops."""
    first, shared = group[0], shared_depth(*group)
    guards = [guard for guard in first.guards if all(guard in access.guards for access in group)]
    if all(access.indices == first.indices and access.loops == first.loops for access in group):
        return determined(first.indices, first.varying(depth), guards)
    unknowns = [loop.var for loop in first.loops[depth:shared]]
    inner = [set(access.varying(shared)) for access in group]
    forms = []
    for indices in zip(*[access.indices for access in group]):
        parts = [index.partition(own) for index, own in zip(indices, inner)]
        common = parts[0][1].terms
        if all(fixed.terms == common for _, fixed in parts):
            ranges = [guarded_range(moving + fixed.const, a.guards) for (moving, fixed), a in zip(parts, group)]
            rest = Var("rest", INDEX, min(lo for lo, _ in ranges), max(hi for _, hi in ranges))
            unknowns.append(rest)
            forms.append(Linear({**common, rest: 1}))
    return determined(forms, unknowns, guards)


def _apart(a: Access, b: Access) -> bool:
    return any(x.hi < y.lo or y.hi < x.lo for x, y in zip(a.indices, b.indices))


def _clashing(group: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
    """Ordered pairs that may meet on an element, one writing. Accesses that are alike are taken once."""
    distinct = {(a.indices, a.guards, a.loops, a.is_write, a.block, a.context.in_init): a for a in group}.values()
    for a in sorted(distinct, key=lambda access: not access.is_write):
        yield from ((a, b) for b in distinct if (a.is_write or b.is_write) and not _apart(a, b))


def _never(pair: Pair, extra: Sequence[Expr], quick: bool, joint: str = ", which ", ending: str = "") -> Answer:
    if quick:
        return Unknown("arithmetic alone does not show it")
    conditions = [*pair.conditions, *extra]
    model = find_model(conditions)
    return pair.describe(small_model(conditions, model), joint, ending) if isinstance(model, dict) else model


def _carried(func: Func, loop: For, only: Iterable[Buffer] | None = None) -> Iterator[tuple[Buffer, list[Access], int]]:
    """Each buffer written in `loop` that outlives an iteration, with its accesses there and the loop's depth."""
    for buffer in stored_buffers(loop) if only is None else only:
        group = [access for access in accesses(func, buffer) if access.under(loop.var)]
        if group and buffer not in allocated_buffers(loop):
            yield buffer, group, [outer.var for outer in group[0].loops].index(loop.var)


def race_free(group: Sequence[Access], depth: int, quick: bool = False) -> Answer:
    """Do distinct iterations of the loop at `depth` stay off each element that one writes, among these accesses?"""
    var = group[0].loops[depth].var
    if var in agreed_loops(group, depth):
        return PROVED
    pairs = (Pair(a, b, depth) for a, b in _clashing(group) if var not in agreed_loops((a, b), depth))
    return all_proved(_never(pair, [pair.ahead_in([var])], quick) for pair in pairs)


def independent(func: Func, loop: For, quick: bool = False, only: Iterable[Buffer] | None = None) -> Answer:
    """May the iterations of `loop` run at once, given their own copies of the temporaries private to it?

    `only` narrows the question to some of the buffers that it writes.
    """
    if loop.var.lo == loop.var.hi:
        return PROVED
    for buffer, group, depth in _carried(func, loop, only):
        if race_free(group, depth, True) is PROVED or private(func, buffer, loop.var, True) is PROVED:
            continue
        answer = race_free(group, depth, quick)
        if answer is not PROVED and (quick or private(func, buffer, loop.var) is not PROVED):
            return answer
    return PROVED


def reorderable(func: Func, band: Sequence[For], order: Sequence[Var], quick: bool = False) -> Answer:
    """May the perfectly nested loops `band` be nested in `order` instead?"""
    old = [loop.var for loop in band]

    def same_order(agreed: Collection[Var]) -> bool:
        return [v for v in old if v not in agreed and v.lo != v.hi] == [
            v for v in order if v not in agreed and v.lo != v.hi
        ]

    if same_order(()):
        return PROVED
    for buffer, group, depth in _carried(func, band[0]):
        if same_order(agreed_loops(group, depth)) or private(func, buffer, old[-1], True) is PROVED:
            continue
        for a, b in _clashing(group):
            agreed = agreed_loops((a, b), depth)
            if same_order(agreed) or _only_reorders_terms(a, b, [var for var in old if var not in agreed]):
                continue
            if a.node is b.node and _stores_one_value(a, band[0]):
                continue
            pair = Pair(a, b, depth)
            flipped = [pair.ahead_in(old), pair.ahead_in(order, second_ahead=True)]
            answer = _never(pair, flipped, quick, " and then ", " it; the new order swaps them")
            if answer is not PROVED:
                if quick or private(func, buffer, old[-1]) is not PROVED:
                    return answer
                break
    return PROVED


def retimable(func: Func, band: Sequence[For], time: Sequence[Expr]) -> Answer:
    """May the iterations of the perfectly nested loops `band` run in the lexical order of `time` instead?"""
    old = [loop.var for loop in band]
    for _, group, depth in _carried(func, band[0]):
        for a, b in _clashing(group):
            pair = Pair(a, b, depth)
            flipped = [pair.ahead_in(old), lexically_before([substitute(part, pair.copies) for part in time], time)]
            if (answer := _never(pair, flipped, False, " and then ", " it; the new order swaps them")) is not PROVED:
                return answer
    return PROVED


def _stores_one_value(write: Access, loop: For) -> bool:
    """Do all instances of a store in `loop` that meet on an element give it the same value?"""
    store = write.node
    if not isinstance(store, Store) or not write.block or any(index.has_load for index in store.indices):
        return False
    axes = [axis.var for axis in write.block.axes]
    fixed = free_vars(loop).union(determined([linear(index) for index in store.indices], axes))
    steady = not any(load.buffer in stored_buffers(loop) for load in loads_in(store.value))
    return steady and store.value.vars.union(*[index.vars - set(axes) for index in store.indices]) <= fixed


def _only_reorders_terms(a: Access, b: Access, open_loops: Sequence[Var]) -> bool:
    """Are both in one reduction whose terms may be taken in any order, after an init that stays first?"""
    block = a.block
    if block is None or block is not b.block or not block.axes_of(AxisKind.REDUCE) or a.loops != b.loops:
        return False
    inits = [access for access in (a, b) if access.context.in_init]
    if inits:
        return all(var in _held_at_start(inits[0]) for var in open_loops)
    return updates_commute(block) is PROVED


def _held_at_start(access: Access) -> set[Expr]:
    """The variables that the equalities among the guards pin to their least value."""
    pinned = set[Expr]()
    for guard in access.guards:
        if build.is_op(guard, Op.EQ) and guard.args[0].dtype is INDEX:
            form = linear(guard.args[0]) - linear(guard.args[1])
            if form.lo == 0:
                pinned.update(atom for atom, c in form.terms.items() if c > 0)
    digits = [atom for atom in pinned if not isinstance(atom, Var)]
    for var in determined([linear(atom) for atom in digits], {var for atom in digits for var in atom.vars}):
        start = {other: build.as_expr(other.lo) for atom in digits for other in atom.vars}
        if all(linear(substitute(atom, start)).lo == atom.lo for atom in digits):
            pinned.add(var)
    return pinned


def same_element(a: Access, b: Access) -> Answer:
    """In each iteration of their loops in which either happens, do the two accesses name one element?"""
    if a.loops != b.loops or a.data or b.data:
        return Unknown(f"{a.buffer.name} is used at places that vary with inner loops or with the data")
    apart = build.any_of(build.binary(Op.NE, x.expr, y.expr) for x, y in zip(a.indices, b.indices))
    conditions = [build.any_of(build.all_of(access.guards) for access in (a, b)), apart]
    if not isinstance(model := find_model(conditions), dict):
        return model
    model = small_model(conditions, model)
    text = f"{instance_text(b, iteration(b, model))} {element_text(b, model)}, and also uses {element_text(a, model)}"
    return counterexample(b, model, text)


def stays_before(first: Sequence[Access], second: Sequence[Access], depth: int = 0, quick: bool = False) -> Answer:
    """Wherever one of `first` and one of `second` meet on an element, and one writes, does the first run first?

    All are accesses of one buffer, compared within one iteration of the outer `depth` loops.
    """
    for a in first:
        for b in second:
            if not (a.is_write or b.is_write) or _apart(a, b):
                continue
            if a.position < b.position:
                shared = a.loops[depth : shared_depth(a, b)]
                agreed = agreed_loops((a, b), depth) if shared else ()
                if all(loop.var in agreed or loop.var in _held_at_start(a) for loop in shared):
                    continue
            pair = Pair(a, b, depth)
            answer = _never(pair, [pair.second_runs_first], quick, " only after ", " it")
            if answer is not PROVED:
                return answer
    return PROVED
