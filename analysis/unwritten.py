"""Follows a value that was never written, to see whether it reaches an output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tir.analysis.accesses import Access, accesses, reads, shared_depth, writes
from tir.analysis.answers import PROVED
from tir.analysis.dependences import stays_before
from tir.analysis.instances import Pair
from tir.analysis.solver import find_model
from tir.analysis.stages import runs_once
from tir.ir import build
from tir.ir.expr import Buffer, Expr, Load, Var
from tir.ir.stmt import Func, Let, Store
from tir.ir.visit import loads_in, postorder, substitute, walk

_MAX_QUESTIONS = 64


@dataclass(frozen=True)
class _Tainted:
    """The instances of `read` that get an unwritten value: as `find_model` takes them, over its loop variables."""

    read: Access
    conditions: Sequence[Expr]
    absent: Sequence[tuple[Sequence[Var], Sequence[Expr]]]

    def renamed(self, read: Access, names: Mapping[Var, Var]) -> _Tainted:
        absent = [(bound, [substitute(claim, names) for claim in claims]) for bound, claims in self.absent]
        return _Tainted(read, [substitute(condition, names) for condition in self.conditions], absent)


def reaches_output(func: Func, buffer: Buffer) -> bool:
    """Is there a read of an unwritten element of `buffer` whose value flows on, store by store, into a parameter?

    A schedule may compute a margin from unwritten values and never use it; that is harmless, and gives False.
    """
    pending = []
    for read in reads(func, buffer):
        pairs = [Pair(read, write, 0) for write in writes(func, buffer)]
        absent = [(list(pair.copies.values()), [*pair.second_runs, pair.second_runs_first]) for pair in pairs]
        pending.append(_Tainted(read, read.guards, absent))
    for _ in range(_MAX_QUESTIONS):
        if not pending:
            break
        tainted = pending.pop()
        read = tainted.read
        if (
            read.data
            or not read.context.certain
            or not isinstance(find_model(tainted.conditions, tainted.absent), dict)
        ):
            continue
        for write in _stores_of_value(func, read):
            if write.buffer in func.params and _lasts(func, write, 0):
                return True
            for later in reads(func, write.buffer):
                depths = [depth for depth in (0, shared_depth(write, later)) if _lasts(func, write, depth)]
                pending += [_passed_on(tainted, write, later, depth) for depth in depths[:1]]
    return False


def _passed_on(tainted: _Tainted, write: Access, later: Access, depth: int) -> _Tainted:
    pair = Pair(write, later, depth)
    conditions = [*tainted.conditions, *pair.conditions, build.negate(pair.second_runs_first)]
    names = {var: Var(var.name, var.dtype, var.lo, var.hi) for var in write.varying(depth)}
    names |= {copy: var for var, copy in pair.copies.items()}
    return _Tainted(later, conditions, tainted.absent).renamed(later, names)


def _lasts(func: Func, write: Access, depth: int) -> bool:
    """Is what `write` stores only ever built upon, for the rest of this iteration of the outer `depth` loops?"""
    for other in writes(func, write.buffer):
        assert isinstance(other.node, Store)
        if Load(other.buffer, other.node.indices) in loads_in(other.node.value):
            continue
        if other is not write:
            if stays_before([other], [write], depth) is not PROVED:
                return False
        elif runs_once(write, depth) is not PROVED:
            return False
    return True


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
