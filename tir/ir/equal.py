"""Structural equality: the same tree, whatever the names of its variables, buffers and function."""

from __future__ import annotations

from collections.abc import Mapping

from tir.ir.expr import Apply, Buffer, Const, Expr, Load, Var
from tir.ir.stmt import Allocate, Block, Body, Check, For, Func, If, Let, Scalar, Stmt, Store, cached_fact
from tir.ir.visit import own_exprs, postorder, read_buffers, write_buffers

Node = Func | Stmt | Body | Expr


def structurally_equal(a: Node, b: Node) -> bool:
    """Block names, annotations and the order of a block's buffers count; the ranges of variables do not."""
    return a is b or structure(a) == structure(b)


def structure(node: Node) -> tuple[object, ...]:
    """A flat, hashable form that is equal exactly for structurally equal nodes."""
    if isinstance(node, Func):
        return _func_structure(node)
    flattener = _Flattener()
    if isinstance(node, Expr):
        flattener.expr(node)
    else:
        flattener.body(node if isinstance(node, tuple) else (node,))
    return tuple(flattener.tokens)


@cached_fact
def _func_structure(func: Func) -> tuple[object, ...]:
    flattener = _Flattener()
    flattener.tokens += (_frozen(func.attrs), len(func.params))
    for param in func.params:
        if isinstance(param, Scalar):
            flattener.tokens += (param.dtype, flattener.number(param.var))
        else:
            flattener.buffer(param)
    flattener.body((func.root,))
    return tuple(flattener.tokens)


def _frozen(value: object) -> object:
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return "nan" if value != value else value


class _Flattener:
    def __init__(self) -> None:
        self.tokens: list[object] = []
        self._numbers: dict[Var | Buffer, int] = {}
        self._count = 0

    def _bind(self, named: Var | Buffer) -> int:
        self._count += 1
        self._numbers[named] = self._count
        return self._count

    def number(self, named: Var | Buffer) -> int:
        return self._numbers.get(named) or self._bind(named)

    def buffer(self, buffer: Buffer) -> None:
        self.tokens += (Buffer, self._bind(buffer), buffer.dtype, buffer.scope, buffer.alignments, len(buffer.dims))
        for dim in buffer.dims:
            self.expr(dim)

    def expr(self, root: Expr) -> None:
        positions = {expr: position for position, expr in enumerate(postorder(root))}
        self.tokens.append(len(positions))
        for expr in positions:
            if isinstance(expr, Const):
                self.tokens.append((expr.dtype, repr(expr.value)))
            elif isinstance(expr, Var):
                self.tokens.append((expr.dtype, self.number(expr)))
            else:
                assert isinstance(expr, Apply | Load)
                head = expr.op if isinstance(expr, Apply) else self.number(expr.buffer)
                self.tokens.append((head, expr.dtype, *[positions[arg] for arg in expr.args]))

    def body(self, body: Body) -> None:
        self.tokens.append(len(body))
        for stmt in body:
            exprs = own_exprs(stmt)
            self.tokens += (type(stmt), len(exprs))
            for expr in exprs:
                self.expr(expr)
            self._stmt(stmt)

    def _stmt(self, stmt: Stmt) -> None:
        if isinstance(stmt, Store):
            self.tokens.append(self.number(stmt.buffer))
        elif isinstance(stmt, Let):
            self._bind(stmt.var)
        elif isinstance(stmt, Allocate):
            self.buffer(stmt.buffer)
        elif isinstance(stmt, Check):
            self.tokens.append(stmt.message)
        elif isinstance(stmt, If):
            self.body(stmt.body)
            self.body(stmt.orelse)
        elif isinstance(stmt, For):
            self.tokens += (self._bind(stmt.var), stmt.kind, _frozen(stmt.annotations))
            self.body(stmt.body)
        elif isinstance(stmt, Block):
            self._block(stmt)

    def _block(self, block: Block) -> None:
        self.tokens += (block.name, _frozen(block.annotations))
        self.tokens += [(self._bind(axis.var), axis.kind) for axis in block.axes]
        if storage := block.storage:
            self.tokens.append((storage.memory, storage.loop and self.number(storage.loop)))
        for buffer in block.allocs:
            self.buffer(buffer)
        self.body(block.init)
        self.body(block.body)
        self.tokens += [tuple(map(self.number, buffers)) for buffers in (read_buffers(block), write_buffers(block))]
