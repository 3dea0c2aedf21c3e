"""Where a statement runs: the loops, conditions and values around it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import TRUE, Const, Expr, Load, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import AxisKind, Block, Check, For, If, Let, Stmt, cached_fact
from tir.ir.visit import (
    children,
    rewrite,
    stored_buffers,
    substitute,
)


class Datum(Var):
    """Stands for a value read from memory: anything in its range, and in general another in each statement instance."""

    __slots__ = ("load", "loops")
    load: Load | None  # What gives the value, if it may be read again wherever the value is steady.
    loops: frozenset[Var] | None  # The value stays the same while these do. None if that is not known.

    @staticmethod
    def of(name: str, like: Expr, loops: frozenset[Var] | None = None, load: Load | None = None) -> Datum:
        datum = Datum(name, like.dtype, like.lo, like.hi)
        datum.loops, datum.load = loops, load
        return datum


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
            expr = rewrite(expr, lambda e: self._datum(e) if isinstance(e, Load) else None, lambda e: e.has_load)
        return expr

    def _datum(self, load: Load) -> Datum:
        """Within a loop that never writes its buffer, loads of one element are one datum."""
        plain = all(index.dtype is INDEX and not depends_on_data(index) for index in load.indices)
        top = next((loop for loop in self.loops if load.buffer not in stored_buffers(loop)), None)
        if not plain or top is None:
            return Datum.of(load.buffer.name, load)
        load = Load(load.buffer, tuple([linear(index).without_units().expr for index in load.indices]))
        if (key := (Datum, load)) not in top.facts:
            top.facts[key] = Datum.of(load.buffer.name, load, load.vars | {top.var}, load)
        datum: Datum = top.facts[key]
        return datum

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
            if stmt.value.has_load:
                loops = frozenset(loop.var for loop in self.loops)
                known = stmt.facts.setdefault((Datum, loops), Datum.of(stmt.var.name, stmt.value, loops))
            else:
                known = self.resolve(stmt.value)
            values = {**self.values, stmt.var: known}
            return Context(self.loops, self.blocks, self.guards, values, self.certain, self.in_init)
        return self.assuming(stmt.condition) if isinstance(stmt, Check) else self

    def children_of(self, stmt: Stmt, numbers: Iterable[int] | None = None) -> Iterator[tuple[Stmt, Context]]:
        """Each of `children(stmt)` with its context, or only those with these rising `numbers`."""
        inner = children(stmt)
        if not inner:
            return
        context = (
            self.in_loop(stmt) if isinstance(stmt, For) else self.in_block(stmt) if isinstance(stmt, Block) else self
        )
        yield from context.in_bodies_of(stmt, range(len(inner)) if numbers is None else numbers)

    def in_bodies_of(self, stmt: Stmt, numbers: Iterable[int]) -> Iterator[tuple[Stmt, Context]]:
        """As `children_of`, from the context inside a loop or block, or around a branch."""
        inner, governed = children(stmt), _binds_or_checks(stmt)
        split = len(stmt.init) if isinstance(stmt, Block) else len(stmt.body) if isinstance(stmt, If) else 0
        context, passed, first_part = self, 0, None
        for number in numbers:
            if first_part is not (number < split):
                first_part, context = number < split, self
                passed = 0 if first_part else split
                if isinstance(stmt, If):
                    context = self.assuming(stmt.condition if first_part else build.negate(stmt.condition))
                elif first_part and isinstance(stmt, Block):
                    context = self.in_init_of(stmt)
            if governed:
                for earlier in inner[passed:number]:
                    context = context.after(earlier)
                passed = number
            yield inner[number], context

    def at(self, path: Sequence[Stmt]) -> Context:
        """The context of the last statement of `path`, which runs from parent to child and starts here."""
        context = self
        for parent, stmt in pairwise(path):
            ((_, context),) = context.children_of(parent, [children(parent).index(stmt)])
        return context


@cached_fact
def _binds_or_checks(stmt: Stmt) -> bool:
    return not {Let, Check}.isdisjoint(map(type, children(stmt)))


def depends_on_data(expr: Expr) -> bool:
    return expr.has_load or any(isinstance(var, Datum) for var in expr.vars)
