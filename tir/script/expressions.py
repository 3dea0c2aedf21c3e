"""Reads the expressions of TVMScript. A value is an `Expr`, a `Buffer`, or a Python constant, list or dict."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from tir.ir import build
from tir.ir.dtype import DType, dtype_of
from tir.ir.errors import ProgramError
from tir.ir.expr import Buffer, Const, Expr, Load, Op
from tir.ir.limits import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_NODES
from tir.script import operators
from tir.script.formulas import FORMULAS
from tir.script.operators import FUNCTIONS, TAKE_DTYPE, describe, infix, to_index, to_int
from tir.script.source import Source, callee, suggestion
from tir.script.views import View, element_of

INFIX = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUB,
    ast.Mult: Op.MUL,
    ast.Div: Op.DIV,
    ast.FloorDiv: Op.FLOORDIV,
    ast.Mod: Op.FLOORMOD,
    ast.Pow: Op.POW,
    ast.LShift: Op.SHL,
    ast.RShift: Op.SHR,
    ast.BitAnd: Op.BIT_AND,
    ast.BitOr: Op.BIT_OR,
    ast.BitXor: Op.BIT_XOR,
}
_COMPARISONS = {ast.Lt: Op.LT, ast.LtE: Op.LE, ast.Gt: Op.LT, ast.GtE: Op.LE, ast.Eq: Op.EQ, ast.NotEq: Op.NE}
_PREFIX: dict[type[ast.unaryop], Callable[[Any], object]] = {
    ast.USub: operators.negative,
    ast.UAdd: lambda value: value,
    ast.Not: operators.logical_not,
    ast.Invert: operators.invert,
}
_ON_VALUES: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("meta_var", "bind", "Bind", "StringImm", "target", "assume"), lambda value: value),
    "Range": lambda *bounds: list(bounds),
    "len": len,
}
_MAX_ITEMS = 4096
_COMMON_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float32", "float64")


def dtype_named(name: str) -> DType | None:
    try:
        return dtype_of(name)
    except ProgramError:
        return None


def within_limits(expr: Expr) -> Expr:
    if expr.depth > MAX_EXPRESSION_DEPTH:
        raise ProgramError(f"the expression is deeper than the limit of {MAX_EXPRESSION_DEPTH}")
    if expr.nodes > MAX_EXPRESSION_NODES:
        raise ProgramError(f"the expression has more than the limit of {MAX_EXPRESSION_NODES} nodes")
    return expr


class ExprReader:
    def __init__(self, source: Source, scope: dict[str, object]) -> None:
        self.source, self.scope = source, scope
        self.loaded: list[Buffer] = []  # In the order of the text, which `a > b` does not keep.
        self.last_swap = 0  # How many loads had been read at the latest such comparison.

    def value(self, node: ast.AST) -> object:
        reader = _READERS.get(type(node))
        if reader is None:
            raise self.source.error(node, f"this kind of expression ({type(node).__name__}) is not supported")
        try:
            value = reader(self, node)
            return within_limits(value) if isinstance(value, Expr) and value.nodes > MAX_EXPRESSION_DEPTH else value
        except ProgramError as problem:
            raise self.source.error(node, problem) from None

    def read(self, node: ast.AST, convert: Callable[[object], Any]) -> Any:
        """The value of `node`, converted. A refusal points at the node."""
        value = self.value(node)
        try:
            return convert(value)
        except ProgramError as problem:
            raise self.source.error(node, problem) from None

    def arguments(self, call: ast.Call, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, ast.expr]:
        names = (*required, *optional)
        if len(call.args) > len(names):
            raise self.source.error(call, f"{callee(call)} takes at most {len(names)} arguments")
        given = dict(zip(names, call.args))
        for keyword in call.keywords:
            if keyword.arg is None or keyword.arg not in names or keyword.arg in given:
                hint = suggestion(keyword.arg or "", set(names) - set(given))
                raise self.source.error(keyword, f"{callee(call)} got an unexpected argument {keyword.arg}{hint}")
            given[keyword.arg] = keyword.value
        for name in required:
            if name not in given:
                raise self.source.error(call, f"{callee(call)} needs the argument {name}")
        return given

    def buffer(self, node: ast.AST) -> Buffer | View:
        value = self.value(node)
        if not isinstance(value, Buffer | View):
            raise self.source.error(node, f"expected a buffer, not {describe(value)}")
        return value

    def element(self, buffer: Buffer | View, subscript: ast.expr) -> Load:
        parts = subscript.elts if isinstance(subscript, ast.Tuple | ast.List) else [subscript]
        indices: list[Expr] = [self.read(part, to_index) for part in parts]
        if len({index.dtype.lanes for index in indices} - {1}) > 1:
            raise ProgramError("the indices are vectors of different lengths")
        return element_of(buffer, indices)

    def _constant(self, node: ast.Constant) -> object:
        value = node.value
        if isinstance(value, int):
            if value.bit_length() > operators.MAX_LITERAL_BITS:
                raise ProgramError("the constant is too large")
        elif not (value is None or isinstance(value, float | str)):
            raise ProgramError(f"{describe(value)} is not supported")
        return value

    def _name(self, node: ast.Name) -> object:
        try:
            return self.scope[node.id]
        except KeyError:
            raise ProgramError(f"{node.id} is not defined here{suggestion(node.id, self.scope)}") from None

    def _sequence(self, node: ast.Tuple | ast.List) -> list[object]:
        return self.values(node.elts)

    def values(self, nodes: Sequence[ast.expr]) -> list[object]:
        items: list[object] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                items.append(self.value(node))
            elif isinstance(spread := self.value(node.value), list) and len(items) + len(spread) <= _MAX_ITEMS:
                items += spread
            else:
                raise self.source.error(node, f"* needs a list of at most {_MAX_ITEMS} items")
        return items

    def _dict(self, node: ast.Dict) -> dict[str, object]:
        items = {}
        for key_node, value in zip(node.keys, node.values):
            if key_node is None or not isinstance(key := self.value(key_node), str):
                raise self.source.error(key_node or value, "a key must be a string")
            items[key] = self.value(value)
        return items

    def _infix(self, node: ast.BinOp) -> object:
        spine = [node]  # A long sum leans left: walk down it without recursion.
        while isinstance(spine[-1].left, ast.BinOp):
            spine.append(spine[-1].left)
        result = self.value(spine[-1].left)
        for link in reversed(spine):
            if type(link.op) not in INFIX:
                raise ProgramError("the operator @ is not supported")
            result = infix(INFIX[type(link.op)], result, self.value(link.right))
        return result

    def _prefix(self, node: ast.UnaryOp) -> object:
        return _PREFIX[type(node.op)](self.value(node.operand))

    def _logical(self, node: ast.BoolOp) -> Expr:
        join = partial(build.binary, Op.AND if isinstance(node.op, ast.And) else Op.OR)
        return reduce(join, map(operators.to_condition, self.values(node.values)))

    def _comparison(self, node: ast.Compare) -> Expr:
        values = self.values([node.left, *node.comparators])
        links = []
        for op, a, b in zip(node.ops, values, values[1:]):
            if type(op) not in _COMPARISONS:
                raise ProgramError("`is` and `in` are not supported")
            if isinstance(op, ast.Gt | ast.GtE):
                a, b, self.last_swap = b, a, len(self.loaded)
            links.append(operators.to_expr(infix(_COMPARISONS[type(op)], a, b)))
        return reduce(partial(build.binary, Op.AND), links)

    def _conditional(self, node: ast.IfExp) -> Expr:
        return operators.select(Op.IF_THEN_ELSE, *self.values([node.test, node.body, node.orelse]))

    def _subscript(self, node: ast.Subscript) -> object:
        owner = self.value(node.value)
        if isinstance(owner, Buffer | View):
            load = self.element(owner, node.slice)
            self.loaded.append(load.buffer)
            return load
        if not isinstance(owner, list):
            raise ProgramError(f"cannot index {describe(owner)}")
        position: int = self.read(node.slice, to_int)
        if not -len(owner) <= position < len(owner):
            raise ProgramError(f"a list of {len(owner)} has no item {position}")
        return owner[position]

    def _attribute(self, node: ast.Attribute) -> object:
        if dtype := dtype_named(node.attr):
            return dtype
        if node.attr == "dtype" and isinstance(owner := self.value(node.value), Buffer | Expr):
            return owner.dtype
        if node.attr == "shape":
            dims = self.buffer(node.value).dims
            return [dim.lo if isinstance(dim, Const) else build.cast(dtype_of("int64"), dim) for dim in dims]
        raise ProgramError(f"the attribute {node.attr} is not supported")

    def _call(self, node: ast.Call) -> object:
        name = callee(node)
        function = FUNCTIONS.get(name) or FORMULAS.get(name) or _ON_VALUES.get(name)
        if function is None:
            return self._conversion(name, node)
        args = self.values(node.args)
        named = {str(k.arg): self.value(k.value) for k in node.keywords if k.arg != "dtype" or name in TAKE_DTYPE}
        if name == "reinterpret" and "dtype" in named and len(args) == 1:
            named["value"] = args.pop()
        try:
            return function(*args, **named)
        except TypeError:
            raise ProgramError(f"wrong arguments for {name}") from None

    def _conversion(self, name: str, node: ast.Call) -> Expr:
        if name == "astype" and isinstance(node.func, ast.Attribute):
            target = self.read(self.arguments(node, ["dtype"])["dtype"], operators.to_dtype)
            return operators.convert(target, self.value(node.func.value))
        dtype = dtype_named(name)
        if dtype is None:
            hint = suggestion(name, [*FUNCTIONS, *FORMULAS, *_COMMON_DTYPES], "T.")
            raise ProgramError(f"the function {name or 'called here'} is not supported{hint}")
        if len(node.args) != 1 or node.keywords:
            raise ProgramError(f"T.{name} needs one value here; sizes are declared at the top of the function")
        return operators.convert(dtype, self.value(node.args[0]))


_READERS: dict[type[ast.AST], Callable[[ExprReader, Any], object]] = {
    ast.Constant: ExprReader._constant,
    ast.Name: ExprReader._name,
    ast.Tuple: ExprReader._sequence,
    ast.List: ExprReader._sequence,
    ast.Dict: ExprReader._dict,
    ast.BinOp: ExprReader._infix,
    ast.UnaryOp: ExprReader._prefix,
    ast.BoolOp: ExprReader._logical,
    ast.Compare: ExprReader._comparison,
    ast.IfExp: ExprReader._conditional,
    ast.Subscript: ExprReader._subscript,
    ast.Attribute: ExprReader._attribute,
    ast.Call: ExprReader._call,
}
