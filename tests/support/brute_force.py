"""Dependences found by listing every access of a small program. It shares no logic with the engine."""

import collections
import itertools
import operator
from dataclasses import dataclass

from tir.ir.expr import Const, Load, Op, Var
from tir.ir.stmt import Allocate, AxisKind, Block, For, If, Let, LoopKind, Store
from tir.ir.visit import walk

_OPERATIONS = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.FLOORMOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.NOT: operator.not_,
    Op.SELECT: lambda condition, a, b: a if condition else b,
}


class DependsOnData(Exception):
    pass


@dataclass(frozen=True)
class Event:
    buffer: object
    element: tuple
    writes: bool
    loops: tuple  # Pairs of a variable and its value, outermost first.
    block: object
    in_init: bool
    point: tuple  # The values of its block's axes.


class _Lister:
    def __init__(self, sizes):
        self.values, self.events = dict(sizes), []
        self.loops, self.block, self.in_init = (), None, False

    def number(self, expr):
        if (value := self.value(expr)) is None:
            raise DependsOnData
        return value

    def note(self, node, writes):
        element = tuple(map(self.number, node.indices))
        point = tuple(self.values.get(axis.var) for axis in self.block.axes)
        self.events.append(Event(node.buffer, element, writes, self.loops, self.block, self.in_init, point))

    def value(self, expr):
        """None stands for data."""
        if isinstance(expr, Const):
            return expr.value
        if isinstance(expr, Var):
            return self.values.get(expr)
        if isinstance(expr, Load):
            return self.note(expr, False)
        first = self.value(expr.args[0])
        if first is not None and expr.op is Op.IF_THEN_ELSE:
            return self.value(expr.args[1 if first else 2])
        if first is not None and expr.op in (Op.AND, Op.OR):
            return first if bool(first) == (expr.op is Op.OR) else self.value(expr.args[1])
        args = [first, *map(self.value, expr.args[1:])]
        known = None not in args and expr.op in _OPERATIONS and expr.dtype.kind in ("index", "bool")
        return _OPERATIONS[expr.op](*args) if known else None

    def run(self, body):
        for stmt in body:
            if isinstance(stmt, Store):
                self.value(stmt.value)
                self.note(stmt, True)
            elif isinstance(stmt, Let):
                self.values[stmt.var] = self.value(stmt.value)
            elif isinstance(stmt, If):
                self.run(stmt.body if self.number(stmt.condition) else stmt.orelse)
            elif isinstance(stmt, For):
                outer = self.loops
                for number in range(self.number(stmt.start), self.number(stmt.end)):
                    self.values[stmt.var], self.loops = number, (*outer, (stmt.var, number))
                    self.run(stmt.body)
                self.loops = outer
            elif isinstance(stmt, Block):
                self.run_block(stmt)
            elif not isinstance(stmt, Allocate):
                raise DependsOnData

    def run_block(self, block):
        if self.number(block.predicate):
            outer, self.block = (self.block, self.in_init), block
            self.values |= {axis.var: self.number(axis.binding) for axis in block.axes}
            if all(self.values[axis.var] == self.number(axis.start) for axis in block.axes_of(AxisKind.REDUCE)):
                self.in_init = True
                self.run(block.init)
                self.in_init = outer[1]
            self.run(block.body)
            self.block, self.in_init = outer


def events(func, sizes):
    lister = _Lister({size: sizes.get(size.name, 1) for size in func.sizes})
    lister.run((func.root,))
    return lister.events


def _up_to(event, var):
    """The values of the loops from the outermost to `var`, or None if it is not around the event."""
    variables = [loop for loop, _ in event.loops]
    return event.loops[: variables.index(var) + 1] if var in variables else None


def _is_private(func, listed, buffer, var):
    written = set()
    for event in (event for event in listed if event.buffer is buffer):
        key = (_up_to(event, var), event.element)
        if buffer in func.params or key[0] is None or not (event.writes or key in written):
            return False
        written.add(key)
    return True


def _clashes(func, listed, outermost, innermost):
    """Pairs, in order, that meet on an element within one run of the loop `outermost`, one of them writing."""
    groups = collections.defaultdict(list)
    for event in listed:
        if place := _up_to(event, outermost):
            groups[event.buffer, event.element, place[:-1]].append(event)
    shared = {buffer for buffer, *_ in groups}
    shared = {buffer for buffer in shared if not _is_private(func, listed, buffer, innermost)}
    for (buffer, *_), group in groups.items():
        if buffer in shared and any(event.writes for event in group):
            yield from ((a, b) for a, b in itertools.combinations(group, 2) if a.writes or b.writes)


def races(func, listed):
    """Do two iterations of some parallel or vectorized loop clash?"""
    marked = [
        s.var for s in walk(func.root) if isinstance(s, For) and s.kind in (LoopKind.PARALLEL, LoopKind.VECTORIZED)
    ]
    return any(_up_to(a, var) != _up_to(b, var) for var in marked for a, b in _clashes(func, listed, var, var))


def misplaces_storage(func, listed):
    """Does a storage mark say that a buffer lives for one iteration, when it is needed for longer?"""
    stored = {(e.block, e.buffer) for e in listed if e.writes and e.block.storage and e.block.storage.loop}
    temporaries = {(block, buffer) for block, buffer in stored if buffer not in func.params}
    if {block for block, _ in stored} != {block for block, _ in temporaries}:
        return True
    return not all(_is_private(func, listed, buffer, block.storage.loop) for block, buffer in temporaries)


def flipped(func, listed, old, new):
    """The clashing pairs that run the other way round once the nested loops `old` are nested as `new`."""
    for a, b in _clashes(func, listed, old[0], old[-1]):
        first, second = ([dict(event.loops).get(var, 0) for var in new] for event in (a, b))
        if first > second:
            yield a, b


def is_real(counterexample, listed):
    """Do both of its iterations exist and touch its element, with one of them writing it?"""

    def touching(iteration):
        here = [e for e in listed if (e.buffer.name, e.element) == (counterexample.buffer, counterexample.element)]
        return [e for e in here if {var.name: value for var, value in e.loops} == dict(iteration)]

    first, second = touching(counterexample.first), touching(counterexample.second)
    return bool(first and second) and any(event.writes for event in first + second)
