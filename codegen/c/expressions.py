"""Writes expressions and memory accesses as C.

Two kinds of vector are held in another type than the IR's. Bools are masks, as wide as what was compared. Indices are
32 bits wide wherever their bounds allow.
"""

from __future__ import annotations

from tir.codegen.c import operators
from tir.codegen.c.layout import Address, address_of, as_ramp, covering
from tir.codegen.c.operators import convert, splat, uniform_value
from tir.codegen.c.syntax import Binds, Code, c_cast, c_type, call, infix, literal, prefix, retyped
from tir.codegen.passes.words import as_dot
from tir.ir import build
from tir.ir.dtype import BOOL, FLOAT32, INDEX, INT32, DType
from tir.ir.expr import COMPARISONS, ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import Store
from tir.ir.visit import postorder

_LARGEST_SHUFFLED_STEP = 4


class ExpressionWriter:
    def __init__(self) -> None:
        self.arrays: dict[Buffer, str] = {}
        self.registers: dict[Buffer, dict[int, Code]] = {}  # The variable that starts at each offset.
        self._variables: dict[Expr, Code] = {}
        self._written: dict[Expr, Code] = {}

    def bind(self, var: Var, code: Code) -> None:
        if var in self._variables:
            self.forget()
        self._variables[var] = code

    def forget(self) -> None:
        """To be called when something gets a second name."""
        self._written.clear()

    def code(self, expr: Expr) -> Code:
        known = self._written.get(expr)
        if known is None:
            if expr.depth > 40:  # From the leaves up, without recursion.
                for node in postorder(*expr.args, enter=lambda e: e not in self._written):
                    self._written[node] = self._write(node)
            known = self._written[expr] = self._write(expr)
        return known

    def store(self, store: Store, mask: Expr | None = None) -> str:
        buffer, dtype = store.buffer, Load(store.buffer, store.indices).dtype
        code = self.code(build.broadcast(store.value, dtype.lanes))
        if dtype.lanes > 1:
            code = convert(prefix("-", code) if dtype.kind == "bool" else code, in_memory(dtype))
        address = address_of(buffer, store.indices)
        if mask and buffer in self.registers:
            code = call("select", self._mask_for(mask, code), code, self._place(buffer, address, dtype), of=code.dtype)
        elif mask:
            return self._masked("store", mask, buffer, address, code).text + ";"
        if dtype.lanes == 1 or address.constant_step == 1:
            return f"{self._place(buffer, address, dtype).text} = {code.text};"
        if address.constant_step == -1:
            return f"{self._place(buffer, _lowest_first(address, dtype), dtype).text} = {call('reverse', code).text};"
        how, where = self._lane_by_lane(address, dtype)
        return call(f"store_{how}", self._pointer(buffer, address), where, code, of=code.dtype).text + ";"

    def _write(self, expr: Expr) -> Code:
        if isinstance(expr, Const):
            return literal(expr.value, expr.dtype)
        if isinstance(expr, Load):
            return self._load(expr)
        if not isinstance(expr, Apply):
            return self._variables[expr]
        op = expr.op
        if op is Op.CAST:
            return self._cast(expr)
        if op is Op.SELECT or op is Op.IF_THEN_ELSE:
            return self._select(expr)
        if op is Op.BROADCAST:
            return self._broadcast(expr)
        if op is Op.RAMP:
            return self._ramp(expr)
        if op is Op.SHUFFLE:
            return self._shuffle(expr)
        if op is Op.REINTERPRET:
            return operators.reinterpret(
                self.held_as(expr.args[0], in_memory(expr.args[0].dtype)), in_memory(expr.dtype)
            )
        return self._operator(expr)

    def held_as(self, expr: Expr, dtype: DType) -> Code:
        if expr.dtype.kind == "bool" and build.is_op(expr, Op.BROADCAST):
            return self._mask_of(expr.args[0], dtype)
        return convert(self.code(expr), dtype)

    def _common_type(self, *exprs: Expr, result: Expr | None = None) -> DType:
        """The type that holds each of some values, and what is computed from them."""
        dtype = exprs[0].dtype
        if dtype.lanes == 1 or dtype.kind not in ("bool", "index"):
            return dtype
        bits = max(self.code(expr).dtype.bits for expr in exprs)
        if result and result.dtype.kind == "index":
            bits = max(bits, _index_type(result).bits)
        return retyped(dtype, "int", bits)

    def _operator(self, expr: Apply) -> Code:
        op, kind = expr.op, expr.args[0].dtype.kind
        if kind == "float" and expr.args[0].dtype.bits == 16:
            widened = build.with_args(expr, tuple(_as_float32(arg) for arg in expr.args))
            return self.code(build.cast(expr.dtype, widened))
        if op is Op.ADD and expr.dtype.lanes > 1 and (dot := as_dot(expr.args[1])):
            words = [self.code(build.broadcast(word, expr.dtype.lanes)) for word in (dot.a, dot.b)]
            return call(f"add_dot{dot.size}", self.code(expr.args[0]), *words)
        if op in COMPARISONS and (narrowed := _narrowed_comparison(expr)):
            return self.code(narrowed)
        dtype = self._common_type(*expr.args, result=expr)
        args = [self.held_as(arg, dtype) for arg in expr.args]
        if kind == "bool":
            return operators.bool_operator(op, args)
        if dtype.lanes > 1 and len(args) == 2:
            self._unbroadcast_one(expr, args, dtype)
        if op in COMPARISONS:
            return operators.comparison(op, args[0], args[1], dtype)
        return operators.float_operator(expr, args) if dtype.is_float else operators.integer_operator(expr, args, dtype)

    def _unbroadcast_one(self, expr: Apply, args: list[Code], dtype: DType) -> None:
        """C broadcasts a scalar beside a vector by itself, which reads better."""
        for side in (1, 0):
            arg = expr.args[side]
            if dtype.is_float and build.is_op(arg, Op.BROADCAST):
                args[side] = self.code(arg.args[0])
                return
            if (number := uniform_value(arg)) is not None:
                args[side] = literal(number, dtype.scalar)
                return

    def _cast(self, expr: Apply) -> Code:
        (source,), dtype = expr.args, expr.dtype
        if dtype.kind == "bool":
            return self.code(build.ne(source, build.const(0, source.dtype)))
        value = self.code(source)
        if dtype.lanes > 1 and source.dtype.kind == "bool":
            value = prefix("-", value)
        return convert(value, _index_type(expr) if dtype.kind == "index" and dtype.lanes > 1 else dtype)

    def _select(self, expr: Apply) -> Code:
        condition, *sides = expr.args
        is_masked = expr.op is Op.IF_THEN_ELSE and condition.dtype.lanes > 1
        if is_masked and isinstance(sides[0], Load) and sides[0].buffer not in self.registers:
            return self._masked_load(condition, sides[0], sides[1])
        dtype = self._common_type(*sides)
        a, b = (self.held_as(side, dtype) for side in sides)
        if condition.dtype.lanes > 1:
            return call("select", self._mask_for(condition, a), a, b, of=dtype)
        if dtype is INDEX and isinstance(sides[0], Const) and isinstance(sides[1], Const):
            a = c_cast(INDEX, a)  # Two literals would make the result an int.
        return Code(f"{self.code(condition).at(Binds.OR)} ? {a.at(Binds.OR)} : {b.text}", dtype, Binds.CHOICE)

    def _broadcast(self, expr: Apply) -> Code:
        if expr.dtype.kind == "bool":
            return self._mask_of(expr.args[0], retyped(expr.dtype, "int", 8))
        dtype = _index_type(expr) if expr.dtype.kind == "index" else expr.dtype
        return call("splat", self.code(expr.args[0]), of=dtype)

    def _mask_of(self, condition: Expr, dtype: DType) -> Code:
        return call("splat", prefix("-", self.code(condition)), of=dtype)

    def _ramp(self, expr: Apply) -> Code:
        (base, step), dtype, lanes = expr.args, expr.dtype, expr.dtype.lanes
        if dtype.kind == "index":
            dtype = _index_type(expr) if max(-step.lo, step.hi) * lanes <= INT32.hi else in_memory(dtype)
        first, stride = (splat(convert(self.code(arg), dtype.scalar), lanes) for arg in expr.args)
        if dtype.is_integer and isinstance(step, Const):
            offsets = operators.vector_literal([dtype.wrap(lane * step.lo) for lane in range(lanes)], dtype)
            if uniform_value(base) == 0:
                return offsets
        else:
            numbers = convert(operators.vector_literal(range(lanes), INT32.with_lanes(lanes)), dtype)
            offsets = infix(numbers, "*", stride, dtype) if dtype.is_float else call("mul", numbers, stride)
        if dtype.is_float or expr.dtype.kind == "index":
            return infix(first, "+", offsets, dtype)
        return call("add", first, offsets)

    def _shuffle(self, expr: Apply) -> Code:
        a, b = expr.args[:2]
        picks, lanes, dtype = [pick.lo for pick in expr.args[2:]], a.dtype.lanes, self._common_type(a, b)
        if lanes == 1:
            if len(picks) == 1:
                return self.code(expr.args[picks[0]])
            return self.code(build.shuffle(build.broadcast(a, 2), build.broadcast(b, 2), [2 * pick for pick in picks]))
        if len(picks) > 1:
            return operators.shuffle(self.held_as(a, dtype), self.held_as(b, dtype), picks)
        vector = self.code(expr.args[picks[0] // lanes])
        lane = Code(f"{vector.at(Binds.POSTFIX)}[{picks[0] % lanes}]", vector.dtype.scalar)
        return infix(lane, "!=", literal(0, INDEX), BOOL) if expr.dtype is BOOL else convert(lane, expr.dtype)

    def _load(self, load: Load) -> Code:
        buffer, dtype = load.buffer, load.dtype
        address = address_of(buffer, load.indices)
        step, held = address.constant_step, in_memory(dtype)
        if dtype.lanes == 1 or step == 1:
            value = self._place(buffer, address, dtype)
        elif step == -1:
            value = call("reverse", self._place(buffer, _lowest_first(address, dtype), dtype))
        elif step is not None and 1 < step <= min(_LARGEST_SHUFFLED_STEP, dtype.lanes):
            value = call(f"load_every{step}", self._pointer(buffer, address), of=held)
        elif address.pattern and (cover := covering(address.pattern)) and cover.width > 1:
            starts = [address._replace(base=address.base + start) for start in cover.starts]
            low, high = (self._place(buffer, start, dtype.with_lanes(cover.width)) for start in starts)
            value = operators.shuffle(low, high, cover.picks)
        else:
            how, where = self._lane_by_lane(address, dtype)
            value = call(f"load_{how}", self._pointer(buffer, address), where, of=held)
        return _from_memory(value, dtype)

    def _masked_load(self, mask: Expr, load: Load, otherwise: Expr) -> Code:
        fallback = self.code(otherwise)
        fallback = convert(fallback, in_memory(load.dtype))
        return _from_memory(
            self._masked("load", mask, load.buffer, address_of(load.buffer, load.indices), fallback), load.dtype
        )

    def _masked(self, verb: str, mask: Expr, buffer: Buffer, address: Address, value: Code) -> Code:
        array = Code("(uint8_t *)" * (buffer.dtype is BOOL) + self.arrays[buffer], INDEX)
        how, *where = ("run",) if address.constant_step == 1 else self._lane_by_lane(address, value.dtype)
        args = self._mask_for(mask, value), array, self.code(address.base.expr), *where, value
        return call(f"{verb}_{how}_if", *args, of=value.dtype)

    def _mask_for(self, condition: Expr, value: Code) -> Code:
        return self.held_as(condition, retyped(value.dtype, "int"))

    def _place(self, buffer: Buffer, address: Address, dtype: DType) -> Code:
        """One element or a run of them, as something to read or assign to."""
        if variables := self.registers.get(buffer):
            offset = address.base.const
            start = offset if offset in variables else max(start for start in variables if start < offset)
            variable = variables[start]
            return (
                variable if variable.dtype.lanes == dtype.lanes else Code(f"{variable.text}[{offset - start}]", dtype)
            )
        element = f"{self.arrays[buffer]}[{self.code(address.base.expr).text}]"
        if dtype.lanes == 1:
            return Code(element, dtype)
        return Code(f"*({c_type(dtype)} *)&{element}", in_memory(dtype), Binds.PREFIX)

    def _pointer(self, buffer: Buffer, address: Address) -> Code:
        element = self._place(buffer, address, buffer.dtype)
        return Code(f"{'(uint8_t *)' * (buffer.dtype is BOOL)}&{element.text}", INDEX)

    def _lane_by_lane(self, address: Address, dtype: DType) -> tuple[str, Code]:
        """The kind of helper that reaches each lane, and its step or offsets."""
        offsets = address.scattered
        if offsets is None:
            return "strided", self.code(address.step.expr)
        if address.step.expr is not ZERO:
            offsets = build.add(offsets, build.ramp(ZERO, address.step.expr, dtype.lanes))
        held = (
            operators.vector_literal(address.pattern, _index_type(offsets)) if address.pattern else self.code(offsets)
        )
        return f"at{held.dtype.bits}", held


def _from_memory(value: Code, dtype: DType) -> Code:
    if dtype.kind == "bool" and dtype.lanes > 1:
        return operators.comparison(Op.NE, value, literal(0, INDEX), value.dtype)
    return value


def in_memory(dtype: DType) -> DType:
    if dtype.lanes == 1 or dtype.kind not in ("bool", "index"):
        return dtype
    return retyped(dtype, "uint" if dtype.kind == "bool" else "int")


def _index_type(vector: Expr) -> DType:
    return retyped(vector.dtype, "int", 32 if INT32.lo <= vector.lo and vector.hi <= INT32.hi else 64)


def _lowest_first(address: Address, dtype: DType) -> Address:
    return Address(address.base - (dtype.lanes - 1), -address.step, None)


def _as_float32(value: Expr) -> Expr:
    if build.is_op(value, Op.BROADCAST):
        return build.broadcast(build.cast(FLOAT32, value.args[0]), value.dtype.lanes)
    return build.cast(FLOAT32, value)


def _narrowed_comparison(expr: Apply) -> Expr | None:
    """Compares ramps of 64-bit indices as small numbers: only their distance counts, and only up to their reach."""
    a, b = expr.args
    if a.dtype.kind != "index" or a.dtype.lanes == 1 or max(_index_type(a).bits, _index_type(b).bits) == 32:
        return None
    if not (left := as_ramp(a)) or not (right := as_ramp(b)):
        return None
    step, lanes = left[1] - right[1], a.dtype.lanes
    reach = abs(step.const) * lanes + 1
    if step.terms or reach > INT32.hi:
        return None
    distance = linear(build.maximum(build.minimum((right[0] - left[0]).expr, reach), -reach)).expr
    return build.binary(expr.op, build.ramp(ZERO, step.expr, lanes), distance)
