"""Follows a value that was never written, to see whether it reaches an output."""

from __future__ import annotations

from collections.abc import Sequence

from tir.analysis.accesses import Access, accesses, reads, writes
from tir.analysis.instances import Pair
from tir.analysis.solver import Model, find_model, value_in
from tir.ir import build
from tir.ir.expr import Buffer, Expr, Load, Var
from tir.ir.stmt import Func, Let, Store
from tir.ir.visit import loads_in, postorder, walk

_MAX_HOPS = 64


def reaches_output(func: Func, buffer: Buffer) -> bool:
    """Is there a read of an unwritten element of `buffer` whose value flows on, store by store, into a parameter?

    A schedule may compute a margin from unwritten values and never use it; that is harmless, and gives False.
    """
    sources = writes(func, buffer)
    for read in reads(func, buffer):
        pairs = [Pair(read, write, 0) for write in sources]
        absent = [(list(pair.copies.values()), [*pair.second_runs, pair.second_runs_first]) for pair in pairs]
        model = find_model(read.guards, absent)
        if isinstance(model, dict) and _flows_out(func, read, model, [_MAX_HOPS]):
            return True
    return False


def _flows_out(func: Func, read: Access, model: Model, hops: list[int]) -> bool:
    """From the one instance of `read` that `model` gives."""
    hops[0] -= 1
    if hops[0] < 0 or read.data or not read.context.certain:
        return False
    here = _pinned([loop.var for loop in read.loops] + func.sizes, model)
    for write in _stores_of_value(func, read):
        if write.buffer in func.params:
            return True
        for later in reads(func, write.buffer):
            pair = Pair(write, later, 0)
            conditions = [*here, *pair.conditions, build.negate(pair.second_runs_first)]
            found = find_model(conditions)
            if isinstance(found, dict) and not _overwritten(func, write, model):
                moved = found | {var: found.get(copy, var.lo) for var, copy in pair.copies.items()}
                if _flows_out(func, later, moved, hops):
                    return True
    return False


def _pinned(variables: Sequence[Var], model: Model) -> list[Expr]:
    return [build.eq(var, model.get(var, var.lo)) for var in variables]


def _overwritten(func: Func, write: Access, model: Model) -> bool:
    """May another statement, which does not read the element, store to it as well?"""
    for other in writes(func, write.buffer):
        assert isinstance(other.node, Store)
        updates = Load(other.buffer, other.node.indices) in loads_in(other.node.value)
        same = [build.eq(index.expr, value_in(model, own)) for index, own in zip(other.indices, write.indices)]
        if other.position > write.position and not updates and isinstance(find_model([*other.guards, *same]), dict):
            return True
    return False


def _stores_of_value(func: Func, read: Access) -> list[Access]:
    """The stores, in the same iteration, of a value computed from what `read` loads."""
    carriers = {read.stmt.var} if isinstance(read.stmt, Let) else set[Var]()
    stores = [read.stmt] if isinstance(read.stmt, Store) and read.node in postorder(read.stmt.value) else []
    for stmt in walk(func.root) if carriers else ():
        if isinstance(stmt, Let) and not carriers.isdisjoint(stmt.value.vars):
            carriers.add(stmt.var)
        elif isinstance(stmt, Store) and not carriers.isdisjoint(stmt.value.vars):
            stores.append(stmt)
    return [a for store in stores for a in accesses(func, store.buffer) if a.node is store and a.loops == read.loops]
