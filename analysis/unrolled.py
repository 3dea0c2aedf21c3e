"""Compares two small programs of fixed size by running them on symbols, whatever their structure."""

from __future__ import annotations

from collections.abc import Mapping

from tir.analysis.values import same_integers
from tir.analysis.writers import OutOfReach
from tir.ir import build
from tir.ir.expr import FALSE, TRUE, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import simplify
from tir.ir.stmt import Allocate, AxisKind, Block, Body, For, Func, If, Let, Stmt, Store
from tir.ir.visit import children, own_exprs, substitute

_MAX_STEPS = 400_000
_MAX_QUESTIONS = 200


def same_when_unrolled(
    before: Func, after: Func, names: Mapping[Buffer, Buffer], variables: Mapping[Var, Expr]
) -> bool:
    """`names` and `variables` give the first program's parameter for each of the second's."""
    if max(_least_work(before.root), _least_work(after.root)) > _MAX_STEPS:
        return False
    try:
        first, second = _Run(before, {old: old for old in before.buffers}, {}), _Run(after, names, variables)
    except (OutOfReach, RecursionError):
        return False
    ours, theirs = first.outputs(), second.outputs()
    pairs = [(ours.get(element, element), theirs.get(element, element)) for element in ours | theirs]
    open_pairs = [(a, b) for a, b in pairs if a is not b]
    return len(open_pairs) <= _MAX_QUESTIONS and all(same_integers(a, b) for a, b in open_pairs)


def _least_work(stmt: Stmt) -> int:
    own = sum(expr.nodes for expr in own_exprs(stmt))
    return own + (max(stmt.extent.lo, 0) if isinstance(stmt, For) else 1) * sum(map(_least_work, children(stmt)))


class _Run:
    def __init__(self, func: Func, names: Mapping[Buffer, Buffer], variables: Mapping[Var, Expr]) -> None:
        self._names, self._values = names, dict(variables)
        self._memory: dict[Buffer, dict[tuple[Expr, ...], Expr]] = {}
        self._steps = 0
        self._run((func.root,), TRUE)

    def outputs(self) -> dict[Expr, Expr]:
        written = [(old, self._memory.get(own, {})) for own, old in self._names.items()]
        return {Load(buffer, element): value for buffer, cells in written for element, value in cells.items()}

    def _spend(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise OutOfReach

    def _value(self, expr: Expr) -> Expr:
        self._spend()
        if isinstance(expr, Load):
            return self._read(expr.buffer, tuple(map(self._value, expr.indices)))
        if not isinstance(expr, Apply):
            return substitute(expr, self._values)
        first = self._value(expr.args[0])
        if expr.op is Op.IF_THEN_ELSE and isinstance(first, Const):
            return self._value(expr.args[1 if first is TRUE else 2])
        if (expr.op, first) in ((Op.AND, FALSE), (Op.OR, TRUE)):
            return first
        value = build.with_args(expr, (first, *map(self._value, expr.args[1:])))
        return value if value.has_load or value.vars else simplify(value)

    def _read(self, buffer: Buffer, element: tuple[Expr, ...]) -> Expr:
        cells = self._memory.get(buffer, {})
        if cells and not all(isinstance(index, Const) for index in element):
            raise OutOfReach
        return cells.get(element) or Load(self._names.get(buffer, buffer), element)

    def _number(self, expr: Expr) -> int:
        if not isinstance(value := self._value(expr), Const):
            raise OutOfReach
        return value.lo

    def _run(self, body: Body, active: Expr) -> None:
        """Stores take effect only where `active` holds."""
        for stmt in body if active is not FALSE else ():
            self._spend()
            if isinstance(stmt, Store):
                element, value = tuple(Const(self._number(index)) for index in stmt.indices), self._value(stmt.value)
                if active is not TRUE:
                    value = build.select(active, value, self._read(stmt.buffer, element), Op.IF_THEN_ELSE)
                self._memory.setdefault(stmt.buffer, {})[element] = value
            elif isinstance(stmt, Let):
                self._values[stmt.var] = self._value(stmt.value)
            elif isinstance(stmt, For):
                for number in range(self._number(stmt.start), self._number(stmt.end)):
                    self._spend()
                    self._values[stmt.var] = Const(number)
                    self._run(stmt.body, active)
            elif isinstance(stmt, If):
                condition = self._value(stmt.condition)
                self._run(stmt.body, build.all_of([active, condition]))
                self._run(stmt.orelse, build.all_of([active, build.negate(condition)]))
            elif isinstance(stmt, Block):
                self._run_block(stmt, build.all_of([active, self._value(stmt.predicate)]))
            elif isinstance(stmt, Allocate):
                self._memory.pop(stmt.buffer, None)
            else:
                raise OutOfReach

    def _run_block(self, block: Block, active: Expr) -> None:
        if active is FALSE:
            return
        self._values |= {axis.var: self._value(axis.binding) for axis in block.axes}
        for buffer in block.allocs:
            self._memory.pop(buffer, None)
        if all(self._number(axis.var) == self._number(axis.start) for axis in block.axes_of(AxisKind.REDUCE)):
            self._run(block.init, active)
        self._run(block.body, active)
