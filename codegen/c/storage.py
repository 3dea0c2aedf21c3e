"""Where each temporary lives: in variables, on the stack or in the workspace."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from tir.codegen.c.layout import Address, address_of, element_count
from tir.ir import build
from tir.ir.dtype import FLOAT64, DType
from tir.ir.expr import Apply, Buffer, Const, Expr, Load, Op
from tir.ir.index import Linear, constant, linear
from tir.ir.stmt import Allocate, Body, For, If, LoopKind, Store
from tir.ir.visit import fold, loaded_buffers, own_exprs, postorder, stored_buffers, walk

ALIGNMENT = 64
_STACK_BYTES = 48 << 10  # For all of a thread's temporaries: some systems give workers 128 KiB.


@dataclass(eq=False)
class _Slot:
    """A part of the workspace. Temporaries whose lives do not overlap take turns in it."""

    dtype: DType
    per_thread: bool
    size: Linear


class StoragePlan:
    """The workspace holds what the threads share, and then a part for each thread."""

    def __init__(self, body: Body) -> None:
        self.registers = _register_pieces(body)
        # A window's first moves copy slots that are not written yet, which C allows only if they have a value.
        self.windows = {stmt.buffer for stmt in walk(*body) if isinstance(stmt, Store) and _is_move(stmt)}
        self._slots: dict[Buffer, _Slot] = {}
        self._free: list[_Slot] = []
        self._place(body, _STACK_BYTES, per_thread=False)
        ends = {False: constant(0), True: constant(0)}
        starts = {}
        for slot in dict.fromkeys(self._slots.values()):
            starts[slot] = ends[slot.per_thread]
            ends[slot.per_thread] += slot.size
        self.shared_bytes, self.thread_bytes = ends[False], ends[True]
        self.offsets = {buffer: starts[slot] for buffer, slot in self._slots.items()}

    def _place(self, body: Body, stack_left: int, per_thread: bool) -> None:
        large = set()
        for stmt in body:
            if isinstance(stmt, Allocate) and stmt.buffer not in self.registers:
                size = _bytes(stmt.buffer)
                if size.terms or size.const > stack_left:
                    large.add(stmt.buffer)
                else:
                    stack_left -= size.const
        used = [[b for b in loaded_buffers(s) | stored_buffers(s) if b in large] if large else [] for s in body]
        last_use = {buffer: position for position, buffers in enumerate(used) for buffer in buffers}
        live: dict[Buffer, _Slot] = {}
        for position, stmt in enumerate(body):
            for buffer in used[position]:
                if buffer not in live:
                    live[buffer] = self._slots[buffer] = self._take_slot(buffer, per_thread)
            if isinstance(stmt, For):
                self._place(stmt.body, stack_left, per_thread or stmt.kind is LoopKind.PARALLEL)
            elif isinstance(stmt, If):
                self._place(stmt.body, stack_left, per_thread)
                self._place(stmt.orelse, stack_left, per_thread)
            self._free += [live[buffer] for buffer in used[position] if last_use[buffer] == position]

    def _take_slot(self, buffer: Buffer, per_thread: bool) -> _Slot:
        size = _bytes(buffer)
        # One type to a slot keeps clear of C's aliasing rules.
        fitting = [slot for slot in self._free if slot.dtype is buffer.dtype and slot.per_thread == per_thread]
        if not fitting:
            return _Slot(buffer.dtype, per_thread, size)
        slot = min(fitting, key=lambda slot: abs(slot.size.hi - size.hi))
        self._free.remove(slot)
        slot.size = linear(build.maximum(slot.size.expr, size.expr))
        return slot


def _is_move(store: Store) -> bool:
    return store.buffer.scope == "register" and isinstance(store.value, Load) and store.value.buffer is store.buffer


def _bytes(buffer: Buffer) -> Linear:
    return (element_count(buffer) * buffer.dtype.bytes + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def magnitude(size: Expr) -> Expr:
    """A bound on a size, as a float, which cannot overflow."""

    def bound(node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, Const):
            return build.const(abs(node.lo), FLOAT64)
        if not isinstance(node, Apply):
            return build.unary(Op.ABS, build.cast(FLOAT64, node)) if node.lo < 0 else build.cast(FLOAT64, node)
        if node.op is Op.FLOORDIV and isinstance(node.args[1], Const):
            return build.binary(Op.DIV, operands[0], operands[1])
        if node.op is Op.MIN and min(arg.lo for arg in node.args) >= 0:
            return build.minimum(*operands)
        return reduce(build.mul if node.op is Op.MUL else build.add, operands)

    return fold(size, bound)


def _register_pieces(body: Body) -> dict[Buffer, dict[int, int]]:
    """For each temporary that can be variables: the offset and the lanes of each variable."""
    statements = list(walk(*body))
    if not any(isinstance(stmt, Allocate) and stmt.buffer.scope == "register" for stmt in statements):
        return {}
    loads = postorder(*[expr for stmt in statements for expr in own_exprs(stmt)], enter=lambda expr: expr.has_load)
    accesses: dict[Buffer, list[tuple[Address, int]]] = defaultdict(list)
    for node in (*statements, *loads):
        if isinstance(node, Store | Load) and node.buffer.scope == "register":
            lanes = max([index.dtype.lanes for index in node.indices], default=1)
            accesses[node.buffer].append((address_of(node.buffer, node.indices), lanes))
    allocated = {stmt.buffer for stmt in statements if isinstance(stmt, Allocate)}
    return {buffer: pieces for buffer, found in accesses.items() if buffer in allocated and (pieces := _pieces(found))}


def _pieces(accesses: list[tuple[Address, int]]) -> dict[int, int] | None:
    """Variables such that each access is a whole one or one lane of it, if there are any."""
    if any(address.base.terms or (lanes > 1 and address.constant_step != 1) for address, lanes in accesses):
        return None
    pieces, end = {}, None
    for start, lanes in sorted({(a.base.const, lanes) for a, lanes in accesses}, key=lambda run: (run[0], -run[1])):
        if end is None or start >= end:
            pieces[start], end = lanes, start + lanes
        elif lanes > 1:
            return None
    return pieces
