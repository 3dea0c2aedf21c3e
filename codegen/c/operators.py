"""C for each operator and conversion, with the IR's exact meaning and no undefined behaviour."""

from __future__ import annotations

from collections.abc import Iterable

from tir.codegen.c.syntax import Binds, Code, c_cast, c_type, call, infix, listed, literal, prefix, retyped
from tir.ir.dtype import BOOL, INDEX, DType
from tir.ir.expr import Apply, Const, Expr, Op

_DIVISIONS = {Op.FLOORDIV: "/", Op.TRUNCDIV: "/", Op.FLOORMOD: "%", Op.TRUNCMOD: "%"}
_POWERS: dict[float | None, str] = {2: "square", 3: "cube", 4: "fourth", -1: "inverse", -2: "inverse_square"}
_POWERS |= {0.5: "root", -0.5: "inverse_root"}
_ON_MASKS = {Op.AND: "&", Op.MIN: "&", Op.BIT_AND: "&", Op.OR: "|", Op.MAX: "|", Op.BIT_OR: "|", Op.BIT_XOR: "^"}


def uniform_value(expr: Expr) -> int | float | None:
    """The constant in every lane, if there is one."""
    if isinstance(expr, Apply) and expr.op is Op.BROADCAST:
        expr = expr.args[0]
    return expr.value if isinstance(expr, Const) else None


def splat(value: Code, lanes: int) -> Code:
    return value if value.dtype.lanes == lanes else call("splat", value, of=value.dtype.with_lanes(lanes))


def vector_literal(values: Iterable[int], dtype: DType) -> Code:
    return Code(f"({c_type(dtype)}){{{listed(literal(value, dtype.scalar).text for value in values)}}}", dtype)


def float_operator(expr: Apply, args: list[Code]) -> Code:
    """Here and below, one operand of a vector operator may be a scalar."""
    op, dtype = expr.op, expr.dtype
    if op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV):
        return infix(args[0], op.value, args[1], dtype)
    if op is Op.NEG:
        return prefix("-", args[0])
    args = [splat(arg, dtype.lanes) for arg in args]
    if op is Op.MIN or op is Op.MAX:
        for bound, value in ((1, 0), (0, 1)):
            if (number := uniform_value(expr.args[bound])) is not None and number == number:
                return call("at_most" if op is Op.MIN else "at_least", args[value], args[bound])
    if op is Op.POW and (power := uniform_value(expr.args[1])) in _POWERS:
        return call(_POWERS[power], args[0])
    return call(op.value, *args)


def integer_operator(expr: Apply, args: list[Code], dtype: DType) -> Code:
    op, a, b = expr.op, args[0], args[-1]
    promoted = dtype.lanes == 1 and dtype.bits < 32  # C computes these as int.
    if op in (Op.ADD, Op.SUB, Op.MUL):
        cannot_wrap = expr.dtype.kind == "index" or (expr.lo, expr.hi) != (dtype.lo, dtype.hi)
        if cannot_wrap or (dtype.kind == "uint" and not promoted):
            return infix(a, op.value, b, dtype)
        if promoted and op is not Op.MUL:
            return c_cast(dtype, infix(a, op.value, b, dtype))
    elif op in (Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR):
        return infix(a, op.value, b, dtype)
    elif (number := uniform_value(expr.args[-1])) is not None and op is not Op.ABS:
        if simple := _by_constant(op, splat(a, dtype.lanes), int(number), expr.args[0].lo >= 0):
            return simple
    elif op in _DIVISIONS and expr.args[0].lo >= 0 and expr.args[1].lo > 0:
        return infix(a, _DIVISIONS[op], b, dtype)
    return call(op.name.lower(), *[splat(arg, dtype.lanes) for arg in args], of=dtype)


def _by_constant(op: Op, a: Code, number: int, nonnegative: bool) -> Code | None:
    dtype = a.dtype
    if op is Op.SHR or (op is Op.SHL and dtype.kind == "uint" and (dtype.lanes > 1 or dtype.bits >= 32)):
        return infix(a, op.value, literal(number % dtype.bits, INDEX), dtype)
    if op not in _DIVISIONS or number <= 0:
        return None
    floors = nonnegative or op in (Op.FLOORDIV, Op.FLOORMOD)
    if floors and number & (number - 1) == 0:
        if _DIVISIONS[op] == "/":
            return infix(a, ">>", literal(number.bit_length() - 1, INDEX), dtype)
        return infix(a, "&", literal(number - 1, dtype.scalar), dtype)
    divisor = literal(number, dtype.scalar)
    if not floors or (nonnegative and (dtype.bits > 8 or dtype.lanes < 4)):
        return infix(a, _DIVISIONS[op], divisor, dtype)
    return call("floordiv_positive" if _DIVISIONS[op] == "/" else "floormod_positive", a, divisor)


def comparison(op: Op, a: Code, b: Code, dtype: DType) -> Code:
    """Of two values held in `dtype`."""
    return infix(a, op.value, b, BOOL if dtype.lanes == 1 else retyped(dtype, "int"))


def bool_operator(op: Op, args: list[Code]) -> Code:
    a, b, dtype = args[0], args[-1], args[0].dtype
    if op is Op.NOT:
        return prefix("!" if dtype is BOOL else "~", a)
    if op in _ON_MASKS and not (dtype is BOOL and op is Op.BIT_XOR):
        return infix(a, _ON_MASKS[op] * (2 if dtype is BOOL else 1), b, dtype)
    if op is Op.LT or op is Op.LE:
        return bool_operator(Op.AND if op is Op.LT else Op.OR, [bool_operator(Op.NOT, [a]), b])
    a, b = (Code(arg.at(Binds.POSTFIX), dtype) for arg in args)
    return infix(a, "==" if op is Op.EQ else "!=", b, dtype)


def convert(value: Code, dtype: DType) -> Code:
    """Between types of numbers with the same lanes."""
    source = value.dtype
    if source is dtype:
        return value
    if source.is_float and source.bits == 16:
        return convert(call("f32_from", value, gives=retyped(source, bits=32)), dtype)
    if dtype.is_float and dtype.bits == 16:
        return call("f16_from", value if source.is_float else convert(value, retyped(dtype, bits=32)), gives=dtype)
    if source.is_float and not dtype.is_float:
        return _saturated(value, dtype)
    if dtype.lanes == 1:
        return value._replace(dtype=dtype) if c_type(source) == c_type(dtype) else c_cast(dtype, value)
    if not dtype.is_float:
        return _resized(value, dtype)
    return _converted(convert(value, retyped(source, "int", 32)) if source.bits < 32 else value, dtype)


def _saturated(value: Code, dtype: DType) -> Code:
    source = value.dtype
    if dtype.lanes > 1 and dtype.bits > source.bits:
        return _saturated(convert(value, retyped(source, bits=64)), dtype)
    helper = f"{dtype.kind[0]}{dtype.bits}_from"
    if dtype.lanes > 1 and dtype.bits < source.bits:
        return _resized(call(helper, value, gives=retyped(source, "int")), dtype)
    return call(helper, value, gives=dtype)


def _resized(value: Code, dtype: DType) -> Code:
    """gcc converts lane by lane unless the width just doubles or halves."""
    if value.dtype.bits < dtype.bits:
        value = call(f"widen{dtype.bits}", value, gives=retyped(value.dtype, bits=dtype.bits))
    while (bits := value.dtype.bits) != dtype.bits:
        bits //= 2
        value = _converted(value, dtype if bits == dtype.bits else retyped(value.dtype, bits=bits))
    return value if value.dtype is dtype else c_cast(dtype, value)


def _converted(value: Code, dtype: DType) -> Code:
    return Code(f"__builtin_convertvector({value.text}, {c_type(dtype)})", dtype)


def shuffle(a: Code, b: Code, picks: list[int]) -> Code:
    """gcc goes through memory unless the width at most doubles."""
    while 2 * (lanes := a.dtype.lanes) < len(picks):
        a, b = (call("doubled", value, gives=value.dtype.with_lanes(2 * lanes)) for value in (a, b))
        picks = [pick + lanes * (pick >= lanes) for pick in picks]
    return Code(f"__builtin_shufflevector({listed([a.text, b.text, *picks])})", a.dtype.with_lanes(len(picks)))


def reinterpret(value: Code, dtype: DType) -> Code:
    if value.dtype.lanes > 1 and dtype.lanes > 1:
        return c_cast(dtype, value)
    return Code(f"(union {{ {c_type(value.dtype)} from; {c_type(dtype)} to; }}){{{value.text}}}.to", dtype)
