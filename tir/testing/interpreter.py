"""The plain meaning of a program: its loops, run serially. The oracle for every test of the compiler.

Each node becomes a closure, once per run. A vector expression becomes one closure per lane.
"""

from __future__ import annotations

import bisect
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tir.ir.errors import ArgumentError, ProgramError
from tir.ir.expr import TRUE, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.limits import MAX_EXPRESSION_DEPTH
from tir.ir.stmt import Allocate, AxisKind, Block, Body, Check, For, Func, If, Let, Scalar, Stmt, Store
from tir.ir.visit import stored_buffers
from tir.testing.scalars import conversion, narrowing, numpy_type, operation

Thunk = Callable[[], Any]
MAX_ELEMENTS = 1 << 27


@dataclass
class Stats:
    """By buffer name: the elements computed, and the largest single allocation in elements."""

    stores: Counter[str] = field(default_factory=Counter)
    allocated: Counter[str] = field(default_factory=Counter)


def interpret(program: Any, *arguments: Any) -> Stats:
    """Runs a function or a schedule on numpy arrays, in parameter order. Outputs are written in place."""
    func = getattr(program, "func", program)
    if not isinstance(func, Func):
        raise ArgumentError(f"expected a function or a schedule, not {type(program).__name__}")
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 6 * MAX_EXPRESSION_DEPTH)  # Closures nest as deeply as the expression.
    try:
        return _Interpreter().run(func, arguments)
    finally:
        sys.setrecursionlimit(limit)


class _Memory:
    __slots__ = ("data", "shape", "stores")

    def __init__(self) -> None:
        self.data: list[Any] = []
        self.shape: Sequence[int] = ()
        self.stores = 0


class _Interpreter:
    def __init__(self) -> None:
        self._stats = Stats()
        self._values: dict[Var, Any] = {}  # A vector's value is a list.
        self._memories: dict[Buffer, _Memory] = {}
        self._thunks: dict[tuple[Expr, int], Thunk] = {}

    def run(self, func: Func, arguments: Sequence[Any]) -> Stats:
        arrays = self._bind(func, arguments)
        outputs = {buffer: array for buffer, array in arrays.items() if buffer in stored_buffers(func.root)}
        for buffer, array in outputs.items():
            if not array.flags.writeable:
                raise ArgumentError(f"{buffer.name} is written, but its array is read-only")
        self._stmt(func.root)()
        for buffer, array in outputs.items():
            array[...] = np.array(self._memories[buffer].data, array.dtype).reshape(array.shape)
        for buffer, memory in self._memories.items():
            if memory.stores:
                self._stats.stores[buffer.name] += memory.stores
        return self._stats

    def _bind(self, func: Func, arguments: Sequence[Any]) -> dict[Buffer, Any]:
        if len(arguments) != len(func.params):
            raise ArgumentError(f"{func.name} takes {len(func.params)} arguments, not {len(arguments)}")
        arrays = {}
        for param, argument in zip(func.params, arguments):
            if isinstance(param, Scalar):
                self._values[param.var] = _scalar_argument(param, argument)
            elif isinstance(argument, np.ndarray) and argument.dtype == numpy_type(param.dtype):
                arrays[param] = argument
            else:
                raise ArgumentError(f"{param.name} must be a numpy array of {param.dtype}")
        self._find_sizes([pair for buffer, array in arrays.items() for pair in zip(buffer.dims, array.shape)])
        for buffer, array in arrays.items():
            memory = self._memory(buffer)
            memory.shape, memory.data = tuple(self._expr(dim)() for dim in buffer.dims), array.ravel().tolist()
            if memory.shape != array.shape:
                raise ArgumentError(f"{buffer.name} must have the shape {memory.shape}, not {array.shape}")
        return arrays

    def _find_sizes(self, dims: list[tuple[Expr, int]]) -> None:
        """Gives each size the least value at which a dimension that grows with it reaches the array's."""
        values = self._values
        while dims := [(dim, extent) for dim, extent in dims if dim.vars - values.keys()]:
            dim, extent = min(dims, key=lambda pair: (len(pair[0].vars - values.keys()), pair[0].nodes))
            size, *others = dim.vars - values.keys()
            if others:
                raise ArgumentError(f"the sizes in the dimension {dim} cannot be told from the arrays")

            def extent_at(value: int, size: Var = size, dim: Expr = dim) -> Any:
                values[size] = value
                return self._expr(dim)()

            values[size] = extent if dim is size else bisect.bisect_left(range(size.hi), extent, key=extent_at)

    def _memory(self, buffer: Buffer) -> _Memory:
        return self._memories.setdefault(buffer, _Memory())

    def _body(self, body: Body) -> Thunk:
        steps = [self._stmt(stmt) for stmt in body]
        if len(steps) == 1:
            return steps[0]

        def run() -> None:
            for step in steps:
                step()

        return run

    def _stmt(self, stmt: Stmt) -> Thunk:
        if isinstance(stmt, Store):
            return self._store(stmt)
        if isinstance(stmt, For):
            return self._loop(stmt)
        if isinstance(stmt, Block):
            return self._block(stmt)
        if isinstance(stmt, Allocate):
            return self._allocation(stmt.buffer)
        if isinstance(stmt, Let):
            values, var, value = self._values, stmt.var, self._whole(stmt.value)
            return lambda: values.__setitem__(var, value())
        assert isinstance(stmt, If | Check)
        if isinstance(stmt, If) and stmt.condition.dtype.lanes > 1:
            (store,) = stmt.body
            assert isinstance(store, Store) and not stmt.orelse
            return self._store(store, stmt.condition)
        condition = self._expr(stmt.condition)
        if isinstance(stmt, If):
            body, orelse = self._body(stmt.body), self._body(stmt.orelse)
            return lambda: body() if condition() else orelse()

        def check() -> None:
            if not condition():
                raise ArgumentError(stmt.message)

        return check

    def _loop(self, loop: For) -> Thunk:
        values, var = self._values, loop.var
        start, extent, body = self._expr(loop.start), self._expr(loop.extent), self._body(loop.body)

        def run() -> None:
            first = start()
            for value in range(first, first + extent()):
                values[var] = value
                body()

        return run

    def _block(self, block: Block) -> Thunk:
        values, predicate = self._values, self._expr(block.predicate)
        bindings = [(axis.var, self._expr(axis.binding)) for axis in block.axes]
        starts = [(axis.var, self._expr(axis.start)) for axis in block.axes_of(AxisKind.REDUCE)]
        allocations = [self._allocation(buffer) for buffer in block.allocs]
        init, body = self._body(block.init) if block.init else None, self._body(block.body)

        def run() -> None:
            if not predicate():
                return
            for var, binding in bindings:
                values[var] = binding()
            for allocate in allocations:
                allocate()
            if init:
                for var, start in starts:
                    if values[var] != start():
                        break
                else:
                    init()
            body()

        return run

    def _allocation(self, buffer: Buffer) -> Thunk:
        memory, allocated = self._memory(buffer), self._stats.allocated
        dims, zero = [self._expr(dim) for dim in buffer.dims], 0.0 if buffer.dtype.is_float else 0

        def run() -> None:
            memory.shape = tuple([max(dim(), 0) for dim in dims])
            count = math.prod(memory.shape)
            if count > MAX_ELEMENTS:
                raise ProgramError(f"{buffer.name} has more than the {MAX_ELEMENTS} elements that can be interpreted")
            memory.data = [zero] * count
            allocated[buffer.name] = max(allocated[buffer.name], count)

        return run

    def _store(self, store: Store, mask: Expr = TRUE) -> Thunk:
        buffer, memory = store.buffer, self._memory(store.buffer)
        lanes = max([expr.dtype.lanes for expr in (store.value, *store.indices)])
        is_move = buffer.scope == "register" and isinstance(store.value, Load) and store.value.buffer is buffer
        count = 0 if is_move else 1
        parts = [
            (self._expr(store.value, k), self._offset(buffer, store.indices, k), self._expr(mask, k))
            for k in range(lanes)
        ]
        value, offset, _ = parts[0]

        def store_scalar() -> None:
            memory.data[offset()] = value()
            memory.stores += count

        def store_vector() -> None:
            results = [lane() for lane, _, _ in parts]
            active = [(place(), result) for result, (_, place, is_active) in zip(results, parts) if is_active()]
            for position, result in active:
                memory.data[position] = result
            memory.stores += count * len(active)

        return store_scalar if lanes == 1 else store_vector

    def _offset(self, buffer: Buffer, indices: Sequence[Expr], lane: int) -> Thunk:
        memory, thunks = self._memory(buffer), [self._expr(index, lane) for index in indices]

        def offset() -> int:
            position = 0
            for thunk, extent in zip(thunks, memory.shape):
                index = thunk()
                if not 0 <= index < extent:
                    element = ", ".join(str(each()) for each in thunks)
                    raise ProgramError(f"{buffer.name}[{element}] is out of bounds: the shape is {memory.shape}")
                position = position * extent + index
            return position

        return offset

    def _whole(self, expr: Expr) -> Thunk:
        lanes = [self._expr(expr, k) for k in range(expr.dtype.lanes)]
        return lanes[0] if len(lanes) == 1 else lambda: [lane() for lane in lanes]

    def _expr(self, expr: Expr, lane: int = 0) -> Thunk:
        """One lane of a vector, or a scalar."""
        key = (expr, lane if expr.dtype.lanes > 1 else 0)
        if key not in self._thunks:
            self._thunks[key] = self._new_thunk(*key)
        return self._thunks[key]

    def _new_thunk(self, expr: Expr, lane: int) -> Thunk:
        if isinstance(expr, Const):
            constant = expr.value
            return lambda: constant
        if isinstance(expr, Var):
            values = self._values
            return (lambda: values[expr]) if expr.dtype.lanes == 1 else lambda: values[expr][lane]
        if isinstance(expr, Load):
            memory, offset = self._memory(expr.buffer), self._offset(expr.buffer, expr.indices, lane)
            return lambda: memory.data[offset()]
        assert isinstance(expr, Apply)
        if expr.op in (Op.BROADCAST, Op.RAMP, Op.SHUFFLE, Op.REINTERPRET):
            return self._across_lanes(expr, lane)
        return _operator(expr, *[self._expr(arg, lane) for arg in expr.args])

    def _across_lanes(self, expr: Apply, lane: int) -> Thunk:
        first = expr.args[0]
        if expr.op is Op.BROADCAST:
            return self._expr(first)
        if expr.op is Op.RAMP:
            base, stride = self._expr(first), self._expr(expr.args[1])
            narrow = narrowing(expr.dtype.scalar) or (lambda x: x)
            return lambda: narrow(base() + narrow(lane * stride()))
        if expr.op is Op.REINTERPRET:
            source, target = numpy_type(first.dtype), numpy_type(expr.dtype)
            same_lanes = first.dtype.lanes == expr.dtype.lanes
            bits, position = (self._expr(first, lane), 0) if same_lanes else (self._whole(first), lane)
            return lambda: np.array(bits(), source, ndmin=1).view(target).item(position)
        side, position = divmod(expr.args[2 + lane].lo, first.dtype.lanes)
        picked = self._expr(expr.args[side], position)
        if lane > 0:
            return picked
        loads = [self._whole(arg) for arg in expr.args[:2] if isinstance(arg, Load)]  # Unpicked lanes are read too.
        return lambda: ([load() for load in loads], picked())[1]


def _operator(expr: Apply, a: Thunk, *others: Thunk) -> Thunk:
    op, dtype = expr.op, expr.dtype.scalar
    if op is Op.CAST:
        convert = conversion(expr.args[0].dtype.scalar, dtype)
        return lambda: convert(a())
    if op is Op.AND or op is Op.OR:
        (b,) = others
        return (lambda: a() and b()) if op is Op.AND else lambda: a() or b()
    if op is Op.IF_THEN_ELSE:
        b, c = others
        return lambda: b() if a() else c()
    function, narrow = operation(op, dtype)
    if not others:
        return (lambda: narrow(function(a()))) if narrow else lambda: function(a())
    b = others[0]
    if op is Op.SELECT:
        c = others[1]
        return lambda: function(a(), b(), c())
    return (lambda: narrow(function(a(), b()))) if narrow else lambda: function(a(), b())


def _scalar_argument(param: Scalar, argument: Any) -> Any:
    value, dtype = argument.item() if isinstance(argument, np.generic) else argument, param.dtype
    if dtype.is_float and isinstance(value, int | float):
        return conversion(dtype, dtype)(value)
    if isinstance(value, int) and dtype.lo <= value <= dtype.hi:
        return value
    raise ArgumentError(f"{param.name} must be a number that fits {dtype}")
