"""Each output of a program as a formula of its inputs, with the Source question answered for every read.

What one writer leaves in a buffer is a *version*: a new buffer that stands for a function of the indices.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tir.analysis.accesses import Access, accesses_in, shared_depth
from tir.analysis.algebra import Reduction, reduction_of, regroupable, updates_commute
from tir.analysis.answers import PROVED
from tir.analysis.bounds import holds
from tir.analysis.context import Context
from tir.analysis.dependences import stays_before
from tir.analysis.inverse import Inverse
from tir.analysis.sources import covered, touches
from tir.analysis.writers import OutOfReach, Writer, writers_of
from tir.ir import build
from tir.ir.expr import Buffer, Expr, Load, Op, Var
from tir.ir.index import linear, simplify
from tir.ir.stmt import Axis, For, Func, Store, loop_var
from tir.ir.visit import loads_in, postorder, substitute


@dataclass(frozen=True)
class Fold:
    """Accumulator `which` of a reduction, after it has gone from `starts` through all its terms."""

    reduction: Reduction
    which: int
    axes: tuple[Axis, ...]
    conditions: tuple[Expr, ...]  # Points of the axes that fail one have no term.
    starts: tuple[Expr, ...]
    terms: tuple[Expr, ...]
    steps: tuple[Expr, ...]  # The updates as written, over `reduction.accumulators`.
    declared: bool
    associative: bool
    commutes: bool

    def at(self, values: Mapping[Var, Expr]) -> Fold:
        def put(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
            return tuple(simplify(substitute(expr, values)) for expr in exprs)

        conditions, starts, terms, steps = map(put, (self.conditions, self.starts, self.terms, self.steps))
        return replace(self, conditions=conditions, starts=starts, terms=terms, steps=steps)


class Version:
    def __init__(self, flow: Dataflow, writer: Writer, target: Load) -> None:
        self.flow, self.writer, self.target = flow, writer, target
        self.buffer = replace(target.buffer, dims=tuple(flow.renamed(dim) for dim in target.buffer.dims))
        self.indices = tuple(loop_var("index", dim) for dim in self.buffer.dims)
        self.writes = [a for a in writer.accesses(target, build.const(0, target.dtype), target) if a.is_write]

    def at(self, indices: Sequence[Expr]) -> Expr | Fold:
        values, formula = dict(zip(self.indices, indices)), self.formula
        return formula.at(values) if isinstance(formula, Fold) else simplify(substitute(formula, values))

    @cached_property
    def formula(self) -> Expr | Fold:
        writer = self.writer
        if not writer.terms:
            return self._in_indices(writer.stored[self.target])
        if (found := reduction_of(writer.block)) is None:
            raise OutOfReach(f"{writer.block.name} is not a plain reduction")
        reduction = matched if isinstance(matched := regroupable(found), Reduction) else found
        own: dict[Expr, Expr] = dict(zip(reduction.targets, reduction.accumulators))
        steps = [_swapped(writer.stored[target], own) for target in reduction.targets]
        renamed = self.flow.renamed
        return Fold(
            reduction,
            reduction.targets.index(self.target),
            tuple(replace(axis, start=renamed(axis.start), extent=renamed(axis.extent)) for axis in writer.terms),
            tuple(map(self._in_indices, writer.conditions)),
            tuple(self._in_indices(target) for target in reduction.targets),
            tuple(self._in_indices(term, steps) for term in reduction.terms),
            tuple(map(self._in_indices, steps)),
            writer.declared,
            reduction is matched,
            updates_commute(writer.block) is PROVED,
        )

    @cached_property
    def _axes(self) -> dict[Var, Expr]:
        free = [axis.var for axis in self.writer.block.axes if axis not in self.writer.terms]
        if any(index.has_load for index in self.target.indices):
            raise OutOfReach(f"which elements of {self.buffer.name} are written depends on the data")
        forms, targets = [linear(index) for index in self.target.indices], [linear(var) for var in self.indices]
        guards = self.writer.context.guards if all(a.binding is a.var for a in self.writer.block.axes) else ()
        return {var: value.expr for var, value in Inverse(forms, targets, free, guards).solved.items()}

    def _in_indices(self, value: Expr, evaluated_in: Sequence[Expr] = ()) -> Expr:
        """With versions in place of buffers. `evaluated_in` may hold conditions that guard its loads."""
        open_axes = [a.var for a in self.writer.block.axes if a not in self.writer.terms and a.var not in self._axes]
        if not value.vars.isdisjoint(open_axes):
            raise OutOfReach(f"{self.writer.block.name} gives an element of {self.buffer.name} more than one value")
        sources: dict[Expr, Expr] = {}
        for load in loads_in(value):
            found = [a for e in evaluated_in or [value] for a in self.writer.accesses(self.target, e, load)]
            sources[load] = self.flow.source(load, [a for a in found if a.node is load], self.writer)
        return simplify(self.flow.renamed(substitute(_swapped(value, sources), self._axes)))

    def covers(self, element: Sequence[Expr]) -> Expr:
        """That the writer ever writes `element`."""
        if not all(holds(touches(write, 0, write.indices), write.guards) for write in self.writes):
            raise OutOfReach(f"the elements of {self.buffer.name} that {self.writer.block.name} writes are irregular")
        return simplify(build.any_of(touches(write, 0, [linear(i) for i in element]) for write in self.writes))


def _swapped(value: Expr, loads: Mapping[Expr, Expr]) -> Expr:
    """`loads` gives the replacement of each load, in terms of the load's own indices."""
    done: dict[Expr, Expr] = {}
    for node in postorder(value, enter=lambda e: e.has_load):
        args = tuple(done.get(arg, arg) for arg in node.args)
        if node in loads:
            inner = {old: new for old, new in zip(node.args, args) if old is not new}
            done[node] = _with(loads[node], inner) if inner else loads[node]
        else:
            done[node] = build.with_args(node, args)
    return done.get(value, value)


def _with(value: Expr, indices: Mapping[Expr, Expr]) -> Expr:
    if not isinstance(value, Load):
        raise OutOfReach("which statement wrote an element that is read depends on the data")
    return Load(value.buffer, tuple(indices.get(index, index) for index in value.indices))


class Dataflow:
    def __init__(self, func: Func, names: Mapping[Buffer, Buffer], variables: Mapping[Var, Expr]) -> None:
        """Formulas use `names` for the parameters' first contents, and `variables` for sizes and scalars."""
        self._names, self._variables = names, variables
        self.versions = [Version(self, writer, target) for writer in writers_of(func) for target in writer.stored]
        self._versions_of: dict[Buffer, list[Version]] = {}
        for version in self.versions:
            if version.writes:
                self._versions_of.setdefault(version.target.buffer, []).append(version)

    def renamed(self, expr: Expr) -> Expr:
        return substitute(expr, self._variables)

    def final(self, buffer: Buffer, element: Sequence[Var]) -> Expr:
        """What a parameter holds at the end."""
        indices = tuple(loop_var("index", dim) for dim in buffer.dims)
        load, context = Load(buffer, indices), Context()
        for var, dim in zip(indices, buffer.dims):
            context = context.in_loop(For(var, dim, ()))
        last = (1 + max([version.writer.position[0] for version in self.versions], default=0),)
        found = accesses_in(Store(buffer, indices, load), buffer, context, last)
        return self.renamed(substitute(self.source(load, found[:1], None), dict(zip(indices, element))))

    def source(self, load: Load, reads: Sequence[Access], reader: Writer | None) -> Expr:
        """The value that `load` gets in each of `reads`, as loads of versions."""
        versions = self._versions_of.get(load.buffer, [])
        if not versions and load.buffer in self._names:
            return Load(self._names[load.buffer], load.indices)
        found = {self._source(load, read, versions, reader) for read in reads}
        if len(found) > 1:
            raise OutOfReach(f"one load of {load.buffer.name} gets its values from several statements")
        return found.pop() if found else build.const(0, load.dtype)

    def _source(self, load: Load, read: Access, versions: list[Version], reader: Writer | None) -> Expr:
        earlier = [v for v in versions if reader is None or v.writer.position < reader.position]
        later = versions[len(earlier) :]
        own = [v for v in later if reader and reader.terms and v.writer is reader and v.target is load]
        deepest = shared_depth(read, *earlier[-1].writes) if earlier else 0
        for depth in dict.fromkeys([min(deepest, reader.run_depth) if reader and own else deepest, 0]):
            # The start of a reduction is read before its first term, and nothing else may write until its last.
            start = [write for version in own for write in version.writes]
            if reader and own and not (reader.runs_once(depth) and _ordered(_writes(earlier), start, depth)):
                continue
            if _ordered([read], _writes([v for v in later if v not in own]), depth) and (
                value := self._latest(load, read, earlier, depth)
            ):
                return value
        raise OutOfReach(f"no one statement was shown to give {load!r} its value")

    def _latest(self, load: Load, read: Access, earlier: list[Version], depth: int) -> Expr | None:
        """From the last of `earlier` that writes the element, in this iteration of the outer `depth` loops."""
        if not earlier:
            if load.buffer in self._names and depth == 0:
                return Load(self._names[load.buffer], load.indices)
            return build.const(0, load.dtype) if covered(read, [], 0) is PROVED else None
        *others, last = earlier
        if last.writer.terms and shared_depth(read, *last.writes) > last.writer.run_depth:
            return None
        if not _ordered(_writes(others), last.writes, depth):
            return None
        value = Load(last.buffer, load.indices)
        if covered(read, last.writes, depth) is PROVED:
            return value
        if any(index.has_load for index in load.indices):
            return None
        written = last.covers(load.indices)
        there, elsewhere = (replace(read, context=read.context.assuming(c)) for c in (written, build.negate(written)))
        if covered(there, last.writes, depth) is not PROVED:
            return None
        rest = self._latest(load, elsewhere, others, depth)
        return rest and build.select(written, value, rest, Op.IF_THEN_ELSE)


def _writes(versions: Sequence[Version]) -> list[Access]:
    return [write for version in versions for write in version.writes]


def _ordered(first: Sequence[Access], second: Sequence[Access], depth: int) -> bool:
    """Accesses outside the outer `depth` loops cannot fall within one of their iterations."""
    return all(shared_depth(a, b) < depth or stays_before([a], [b], depth) is PROVED for a in first for b in second)
