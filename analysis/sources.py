"""The Source question: has each element that is read been written, and where?

With `quick`, a function uses arithmetic alone, and answers unknown rather than ask z3.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from tir.analysis.accesses import Access, accesses, shared_depth
from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.bounds import bounds_of, holds
from tir.analysis.instances import Pair, counterexample, element_text, instance_text, iteration, lexically_before
from tir.analysis.inverse import Inverse, multiple_within
from tir.analysis.solver import find_model
from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import Buffer, Const, Expr, Op, Var
from tir.ir.index import Linear, at_least_zero, simplify, slack
from tir.ir.stmt import For, Func, Stmt
from tir.ir.visit import children, holders, postorder, substitute, used_buffers

_NOT_EVIDENT = Unknown("arithmetic alone does not show it")


def covered(read: Access, sources: Sequence[Access], depth: int, quick: bool = False) -> Answer:
    """Does each instance of `read` follow a write of its element, in the same iteration of its outer `depth` loops?"""
    sources = [w for w in sources if w.is_write and shared_depth(read, w) >= depth]
    sure = [write for write in sources if write.context.certain and not write.data]
    sufficient = []
    for condition in chain(_ways_to_be_written(read, sure, depth), _ways_through_data(read, sources, depth)):
        if holds(condition, read.guards, quick=True):
            return PROVED
        sufficient.append(condition)
    if quick:
        return _NOT_EVIDENT
    # A read that is out of bounds stops the build or the run, whatever was written.
    guards = [*read.guards, *bounds_of(read)]
    if sufficient and holds(build.any_of(sufficient), guards):
        return PROVED
    pairs = [Pair(read, write, depth) for write in sure]
    model = find_model(guards, [(list(p.copies.values()), [*p.second_runs, p.second_runs_first]) for p in pairs])
    if not isinstance(model, dict):
        return model
    unsure = [write for write in sources if write not in sure and write.position < read.position]
    if len(unsure) > 1 or any(write.data for write in unsure):  # A lone write under a condition may be skipped.
        return Unknown(f"which elements of {read.buffer.name} are written before they are read depends on the data")
    text = f"{instance_text(read, iteration(read, model))} {element_text(read, model)}, which is not written before it"
    if 0 < depth <= len(read.loops):
        text += f" in that iteration of {read.loops[depth - 1].var.name}"
    if len(sure) < len(sources) or read.data or not read.context.certain:
        text += ", depending on the data"
    return counterexample(read, model, text)


def _ways_to_be_written(read: Access, sources: Sequence[Access], depth: int) -> Iterator[Expr]:
    """Conditions on an instance of `read`, each enough to show an earlier write. The likeliest come first."""
    earlier = [write for write in sources if write.position < read.position]
    for write in earlier:
        if write.indices == read.indices and write.loops == read.loops:
            yield _written_at_start(read, write, depth)
        else:
            yield touches(write, shared_depth(read, write), read.indices)
    for write in sources:
        shared = [loop.var for loop in read.loops[depth : shared_depth(read, write)]]
        if shared or (write in earlier and write.indices == read.indices):
            conditions, witness = _solved_for(write, depth, read.indices)
            in_time = lexically_before([witness[var] for var in shared], shared, write.position < read.position)
            yield build.all_of([*conditions, in_time])


def _ways_through_data(read: Access, sources: Sequence[Access], depth: int) -> Iterator[Expr]:
    """A write at a place that data picks counts within the iterations for which that data is steady."""
    for write in [write for write in sources if write.data and write.context.certain]:
        levels = range(depth, shared_depth(read, write) + 1)
        if steady := [level for level in levels if write.steady_data(level) == write.data]:
            yield from _ways_to_be_written(read, [write], steady[0])


def _written_at_start(read: Access, write: Access, depth: int) -> Expr:
    """For an init: the instance of `write` with each loop that its equalities mention at its start.

    Of a loop that they mention only in a remainder, just that low digit goes back to 0.
    """
    pinned = [guard for guard in write.guards if build.is_op(guard, Op.EQ) and guard not in read.guards]
    witness: dict[Var, Expr] = {}
    for var in [loop.var for loop in write.loops[depth:]]:
        if uses := [node for node in postorder(*pinned) if var in node.args]:
            digit = len(uses) == 1 and build.is_op(uses[0], Op.FLOORMOD) and uses[0].args[0] is var and uses[0].lo >= 0
            witness[var] = build.sub(var, uses[0]) if digit else Const(var.lo)
    return build.all_of(_runs_at(write, witness, read.indices))


def _runs_at(access: Access, witness: Mapping[Var, Expr], element: Sequence[Linear]) -> list[Expr]:
    """That the instance with the loop values `witness` exists, and touches `element`."""
    conditions = [substitute(guard, witness) for guard in access.guards]
    for var in sorted(witness, key=lambda var: var.rank):
        conditions += [build.le(var.lo, witness[var]), build.le(witness[var], var.hi)]
    moved = [index.substitute(witness) for index in access.indices]
    return conditions + [build.eq(a.expr, b.expr) for a, b in zip(moved, element) if a != b]


def touches(access: Access, depth: int, element: Sequence[Linear]) -> Expr:
    """A condition under which `access` touches `element` in this iteration of its outer `depth` loops.

    It is sufficient, and also necessary for the indices that schedules make. `access` must not depend on data.
    """
    dense = _dense_box(access, depth, element)
    return build.all_of(dense if dense is not None else _solved_for(access, depth, element)[0])


def _dense_box(access: Access, depth: int, element: Sequence[Linear]) -> list[Expr] | None:
    """`touches`, where each dimension sweeps a whole interval with loops of its own."""
    inner, used = {loop.var for loop in access.loops[depth:]}, set[Expr]()
    conditions, sweeps = [], []
    for index, target in zip(access.indices, element):
        moving, fixed = index.partition(inner)
        reach = 1
        for atom, c in sorted(moving.terms.items(), key=lambda term: abs(term[1])):
            if not isinstance(atom, Var) or atom in used or abs(c) > reach:
                return None
            used.add(atom)
            reach += abs(c) * (atom.hi - atom.lo)
        offset = target - fixed
        conditions += [at_least_zero(offset - moving.lo), at_least_zero(-offset + moving.hi)]
        sweeps += [(moving, offset)] if moving.terms else []
    for guard in access.guards:
        if not inner.isdisjoint(guard.vars):
            if (form := slack(guard)) is None:
                return None
            moving, form = form.without_units().partition(inner)
            for sweep, offset in sweeps:
                if k := multiple_within(sweep, moving):
                    moving, form = moving - sweep * k, form + offset * k
            if moving.terms:
                return None
            guard = at_least_zero(form)
        conditions.append(guard)
    return conditions


def _solved_for(access: Access, depth: int, element: Sequence[Linear]) -> tuple[list[Expr], dict[Var, Expr]]:
    """Guesses the iteration that touches `element`. Gives the conditions under which it does, and the guess."""
    inner = [loop.var for loop in access.loops[depth:]]
    conditions: list[Expr] = []
    offsets: dict[Var, Expr] = {}
    parts = [index.partition(set(inner)) for index in access.indices]
    for (moving, fixed), target in zip(parts, element):
        # A variable with the range of the offset lets the guess simplify.
        offsets[Var("offset", INDEX, moving.lo, moving.hi)] = (target - fixed).expr
        conditions += [at_least_zero(target - fixed - moving.lo), at_least_zero(fixed - target + moving.hi)]
    targets = [Linear({offset: 1}) for offset in offsets]
    witness = Inverse([moving for moving, _ in parts], targets, inner, access.guards).guess()
    checks = _runs_at(access, witness, [fixed + target for (_, fixed), target in zip(parts, targets)])
    conditions += [substitute(simplify(check), offsets) for check in checks]
    return conditions, {var: substitute(value, offsets) for var, value in witness.items()}


def includes(whole: Access, part: Access, depth: int) -> Answer:
    """Does `whole` touch every element that `part` does, at any time in one iteration of the outer `depth` loops?"""
    if not whole.context.certain or whole.data:
        return Unknown(f"which elements of {whole.buffer.name} are touched depends on the data")
    if holds(touches(whole, depth, part.indices), part.guards):
        return PROVED
    pair = Pair(part, whole, depth)
    model = find_model(part.guards, [(list(pair.copies.values()), pair.second_runs)])
    if not isinstance(model, dict):
        return model
    return counterexample(part, model, f"{element_text(part, model)} is left out")


def self_contained(group: Sequence[Access], depth: int, quick: bool = False) -> Answer:
    """Does each iteration of the outer `depth` loops write all that it reads, among these accesses of one buffer?"""
    distinct = {(a.indices, a.guards, a.position): a for a in group if not a.is_write}
    return all_proved(covered(read, group, depth, quick) for read in distinct.values())


def private(func: Func, buffer: Buffer, loop: Var, quick: bool = False) -> Answer:
    """Could each iteration of `loop` have its own `buffer`? It must write all it reads, and nothing outside use it."""
    group = accesses(func, buffer)
    if buffer in func.params or not group or not _named_only_in(func, group, loop):
        return Unknown(f"{buffer.name} is used outside loop {loop.name}")
    return self_contained(group, [outer.var for outer in group[0].loops].index(loop) + 1, quick)


def _named_only_in(func: Func, group: Sequence[Access], loop: Var) -> bool:
    """Even a use that can never run counts, since the allocation could not move past it."""
    if not all(access.under(loop) for access in group):
        return False
    stmt: Stmt = func.root
    while not (isinstance(stmt, For) and stmt.var is loop):
        users = holders(used_buffers, group[0].buffer, stmt)
        if len(users) != 1:
            return False
        stmt = children(stmt)[users[0]]
    return True
