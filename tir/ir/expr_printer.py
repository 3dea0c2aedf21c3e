"""Expressions as TVMScript.

Text has no exact integers: an index is written as int32 or int64 arithmetic, which the parser lifts back. So each
piece of text carries the type that the parser will give it, and is widened wherever that type could wrap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tir.ir import build
from tir.ir.dtype import BOOL, INDEX, INT32, INT64, DType
from tir.ir.expr import COMPARISONS, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.spelling import written_type
from tir.ir.visit import postorder, substitute

_NOT, _COMPARISON, _UNARY, _ATOM = 3, 4, 11, 12
_PRECEDENCE = {
    Op.OR: 1,
    Op.AND: 2,
    **dict.fromkeys(COMPARISONS, _COMPARISON),
    Op.BIT_OR: 5,
    Op.BIT_XOR: 6,
    Op.BIT_AND: 7,
    **dict.fromkeys((Op.SHL, Op.SHR), 8),
    **dict.fromkeys((Op.ADD, Op.SUB), 9),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.FLOORDIV, Op.FLOORMOD), 10),
}
_SELECTS = (Op.SELECT, Op.IF_THEN_ELSE)
_LIFTED = COMPARISONS | {Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX, *_SELECTS}
_WIDTHS = (INT32, INT64, INDEX)


class Text(NamedTuple):
    text: str
    dtype: DType  # The type that the parser gives it.
    precedence: int = _ATOM
    is_literal: bool = False  # A bare Python number.

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def converted(self, dtype: DType) -> Text:
        return self if dtype is self.dtype else Text(f"T.{dtype}({self.text})", dtype)


class ExprPrinter:
    """Prints variables and buffers under their own names, unless `names` has others."""

    def __init__(self) -> None:
        self.names: dict[Var | Buffer, str] = {}
        self.types: dict[Var, DType] = {}  # Of index variables, in text.
        self.as_parsed: dict[Var, Expr] = {}  # Stand-ins for variables to which the parser will give a wider range.

    def name(self, named: Var | Buffer) -> str:
        return self.names.get(named, named.name)

    def text(self, root: Expr) -> Text:
        root = substitute(root, self.as_parsed)
        if not root.args:
            return self._node(root, {})
        done: dict[Expr, Text] = {}
        for expr in postorder(root):
            done[expr] = self._node(expr, done)
        return done[root]

    def address(self, expr: Expr) -> Text:
        """An index, extent or binding, where the parser converts any integer."""
        return self.text(_as_written(expr))

    def element(self, buffer: Buffer, indices: Sequence[str]) -> str:
        return f"{self.name(buffer)}[{', '.join(indices) or '()'}]"

    def _node(self, expr: Expr, done: dict[Expr, Text]) -> Text:
        if isinstance(expr, Var):
            dtype = self.types.get(expr) or (written_type(expr) if expr.dtype is INDEX else expr.dtype)
            return Text(self.name(expr), dtype)
        if isinstance(expr, Const):
            return _constant(expr)
        if isinstance(expr, Load):
            return Text(self.element(expr.buffer, [done[_as_written(i)].text for i in expr.args]), expr.dtype)
        assert isinstance(expr, Apply)
        return _operation(expr, [done[arg] for arg in expr.args])


def _as_written(index: Expr) -> Expr:
    return index.args[0] if build.is_op(index, Op.CAST) and _is_converted_integer(index) else index


def _is_converted_integer(cast: Expr) -> bool:
    return cast.args[0].dtype.is_integer and build.address(cast.args[0]) is cast


def _constant(const: Const) -> Text:
    dtype, value = const.dtype, const.value
    if dtype is INDEX or dtype is INT32:
        width = next((width for width in (INT32, INT64) if width.lo <= value <= width.hi), None)
        return Text(str(value), width, _UNARY, True) if width else Text(f"T.index({value})", INDEX)
    if dtype is BOOL:
        return Text(f"T.bool({bool(value)})", dtype)
    if not dtype.is_float:
        return Text(f"T.{dtype}({value})", dtype)
    if not math.isfinite(value):
        return Text(f'T.{dtype}("{value}")', dtype)
    roundings = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    shortest = next(rounded for rounded in roundings if build.const(rounded, dtype) is const)
    return Text(f"T.{dtype}({shortest!r})", dtype)


def _operation(expr: Apply, args: list[Text]) -> Text:
    op, dtype = expr.op, expr.dtype
    if op is Op.CAST:
        return _cast(expr, args[0])
    if op is Op.RAMP:
        suffix = "" if dtype.kind == "index" else f', dtype="{dtype.scalar}"'
        return Text(f"T.Ramp({args[0].text}, {args[1].text}, {dtype.lanes}{suffix})", dtype)
    if op is Op.SHUFFLE:
        vectors = ", ".join(arg.converted(expr.args[0].dtype).text for arg in args[:2])
        return Text(f"T.Shuffle([{vectors}], [{', '.join(pick.text for pick in args[2:])}])", dtype)
    if len(args) == 1:
        return _unary(expr, args[0].converted(expr.args[0].dtype))
    *condition, a, b = args
    if expr.args[-1].dtype is INDEX:
        width = _width_for(expr, a, b)
        if width is not a.dtype and width is not b.dtype:
            a = a.converted(width)
        dtype = width if dtype is INDEX else dtype
    if a.is_literal and b.is_literal and not condition:
        a = Text(f"T.{a.dtype}({a.text})", a.dtype)  # Python itself would fold two bare numbers.
    precedence = _PRECEDENCE.get(op)
    if precedence is None:
        return Text(f"T.{op.value}({', '.join(arg.text for arg in (*condition, a, b))})", dtype)
    left = a.within(precedence + (precedence == _COMPARISON))
    return Text(f"{left} {op.value} {b.within(precedence + 1)}", dtype, precedence)


def _width_for(expr: Apply, a: Text, b: Text) -> DType:
    """The narrowest type in which an operation on indices is exact."""
    if expr.op not in _LIFTED or (expr.op in _SELECTS and expr.args[0].has_load):
        return INDEX
    least = max(_WIDTHS.index(a.dtype), _WIDTHS.index(b.dtype))
    return next((width for width in _WIDTHS[least:2] if build.fits(expr, width)), INDEX)


def _cast(expr: Apply, operand: Text) -> Text:
    dtype = expr.dtype
    if operand.dtype is dtype:
        return operand
    if dtype is INDEX:
        return operand.converted(INDEX)
    if not dtype.is_integer:
        operand = operand.converted(expr.args[0].dtype)
    return Text(f'T.Cast("{dtype}", {operand.text})', dtype)


def _unary(expr: Apply, operand: Text) -> Text:
    op, dtype = expr.op, expr.dtype
    if op is Op.NOT:
        return Text(f"not {operand.within(_NOT)}", dtype, _NOT)
    if op is Op.NEG:
        return Text(f"-{operand.within(_ATOM)}", dtype, _UNARY)
    if op is Op.REINTERPRET:
        return Text(f'T.reinterpret("{dtype}", {operand.text})', dtype)
    if op is Op.BROADCAST:
        return Text(f"T.Broadcast({operand.text}, {dtype.lanes})", dtype)
    return Text(f"T.{op.value}({operand.text})", dtype)
