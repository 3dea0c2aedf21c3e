"""The IR as classic TVMScript, which parses back to an equal function."""

from __future__ import annotations

import json
import keyword
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tir.ir.dtype import FLOAT32, INDEX, INT32, INT64, DType
from tir.ir.expr import TRUE, ZERO, Buffer, Expr, Var
from tir.ir.expr_printer import ExprPrinter
from tir.ir.limits import MAX_SIZE_INT32
from tir.ir.spelling import MEMORY_KEY, STORE_AT_KEY, exact_value, written_end, written_type
from tir.ir.stmt import (
    Allocate,
    Axis,
    AxisKind,
    Block,
    Body,
    Check,
    For,
    Func,
    If,
    Let,
    LoopKind,
    Scalar,
    Stmt,
    Store,
    loop_var,
)
from tir.ir.visit import read_buffers, substitute, write_buffers

_REMAP_LETTERS = {AxisKind.SPATIAL: "S", AxisKind.REDUCE: "R"}


def expr_text(expr: Expr) -> str:
    return ExprPrinter().text(expr).text


def body_text(body: Body) -> str:
    printer = _Printer()
    printer.body(body)
    return "\n".join(printer.lines)


def func_text(func: Func) -> str:
    printer = _Printer()
    printer.func(func)
    return "\n".join(printer.lines) + "\n"


def literal_text(value: object) -> str:
    """A string, number, list or dict as Python source."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal_text(key)}: {literal_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal_text, value))}]"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def identifier(name: str) -> str:
    """The nearest name that Python accepts and that hides nothing which the text needs."""
    if not (name.isascii() and name.isidentifier()):
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
        name = name if name.isidentifier() else f"v{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in ("T", "range", "__debug__") else name


def _tuple_text(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _is_plain(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and stmt.start is ZERO and not stmt.annotations


class _Printer(ExprPrinter):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._indent = ""
        self._in_scope: dict[str, None] = {}  # A stack, so that no name hides another.
        self._loops: dict[Expr, For] = {}

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        indent, count = self._indent, len(self._in_scope)
        yield
        self._indent = indent
        while len(self._in_scope) > count:
            self._in_scope.popitem()

    def _open(self, header: str) -> None:
        """Indents until the end of the scope."""
        self._line(header)
        self._indent += "    "

    def _unused(self, wanted: str) -> str:
        name = stem = identifier(wanted)
        suffix = 0
        while name in self._in_scope:
            suffix += 1
            name = f"{stem}_{suffix}"
        self._in_scope[name] = None
        return name

    def _declare(self, named: Var | Buffer, dtype: DType | None = None) -> str:
        if dtype and isinstance(named, Var):
            self.types[named] = dtype
        self.names[named] = self._unused(named.name)
        return self.names[named]

    def _declare_index(self, var: Var, parsed: Expr, dtype: DType) -> str:
        """`parsed` has the range that the parser will derive for `var`."""
        name = self._declare(var, dtype)
        if var.dtype is INDEX and (parsed.lo < var.lo or var.hi < parsed.hi):
            stand_in = self.as_parsed[var] = Var(name, INDEX, parsed.lo, parsed.hi)
            self.types[stand_in] = dtype
        return name

    def _parsed_var(self, owner: For | Axis) -> Var:
        return loop_var("", substitute(owner.extent, self.as_parsed), substitute(owner.start, self.as_parsed))

    def func(self, func: Func) -> None:
        for param in func.params:
            if isinstance(param, Scalar):
                self._declare(param.var, param.dtype)
            else:
                self._declare(param)
        sizes = [size for size in func.sizes if size not in self.names]
        for size in sizes:
            self._declare(size, INT32 if size.hi <= MAX_SIZE_INT32 else INT64)
        symbolic = [buffer for buffer in func.buffers if any(dim.vars for dim in buffer.dims)]
        handles = {buffer: self._unused(f"{self.name(buffer)}_handle") for buffer in symbolic}
        self._line("@T.prim_func")
        self._open(f"def {identifier(func.name)}({', '.join(self._param(p, handles) for p in func.params)}):")
        if func.attrs:
            self._line(f"T.func_attr({literal_text(func.attrs)})")
        for size in sizes:
            self._line(f"{self.name(size)} = T.{self.types[size]}()")
        for buffer, handle in handles.items():
            self._line(f"{self.name(buffer)} = T.match_buffer({handle}, {self._buffer_type(buffer)})")
        root = func.root
        child_would_pass_for_root = len(root.body) == 1 and isinstance(root.body[0], Block) and not root.body[0].axes
        if root.annotations or root.name != "root" or child_would_pass_for_root:
            self._block(root)
        else:
            self._allocations(root)
            self.body(root.body)

    def _param(self, param: Buffer | Scalar, handles: Mapping[Buffer, str]) -> str:
        if isinstance(param, Scalar):
            return f"{self.name(param.var)}: T.{param.dtype}"
        if param in handles:
            return f"{handles[param]}: T.handle"
        return f"{self.name(param)}: T.Buffer({self._buffer_type(param)})"

    def _buffer_type(self, buffer: Buffer, default: DType | None = None) -> str:
        parts = [_tuple_text([self.address(dim).text for dim in buffer.dims])]
        if buffer.dtype is not default:
            parts.append(f'"{buffer.dtype}"')
        if buffer.scope != "global":
            parts.append(f"scope={literal_text(buffer.scope)}")
        if buffer.alignments:
            parts.append(f"alignments={literal_text(buffer.alignments)}")
        return ", ".join(parts)

    def _allocations(self, block: Block) -> None:
        for buffer in block.allocs:
            self._line(f"{self._declare(buffer)} = T.alloc_buffer({self._buffer_type(buffer, FLOAT32)})")

    def body(self, body: Body) -> None:
        if not body:
            self._line("T.evaluate(0)")
        for stmt in body:
            self._stmt(stmt)

    def _nested(self, header: str, body: Body) -> None:
        with self._scope():
            self._open(header)
            self.body(body)

    def _stmt(self, stmt: Stmt) -> None:
        if isinstance(stmt, Store):
            target = self.element(stmt.buffer, [self.address(index).text for index in stmt.indices])
            self._line(f"{target} = {self.text(stmt.value).text}")
        elif isinstance(stmt, For):
            self._loop(stmt)
        elif isinstance(stmt, Block):
            self._block(stmt)
        elif isinstance(stmt, If):
            self._branches(stmt)
        elif isinstance(stmt, Let):
            value = self.text(stmt.value)
            name = self._declare_index(stmt.var, substitute(stmt.value, self.as_parsed), value.dtype)
            dtype = f"T.{value.dtype}" if exact_value(stmt.value) is None else f"T.wrapping[T.{value.dtype}]"
            self._line(f"{name}: {dtype} = {value.text}")
        elif isinstance(stmt, Allocate):
            self._line(f"{self._declare(stmt.buffer)} = T.decl_buffer({self._buffer_type(stmt.buffer)})")
        else:
            assert isinstance(stmt, Check)
            self._line(f"assert {self.text(stmt.condition).text}, {literal_text(stmt.message)}")

    def _branches(self, stmt: If) -> None:
        self._nested(f"if {self.text(stmt.condition).text}:", stmt.body)
        while len(stmt.orelse) == 1 and isinstance(stmt.orelse[0], If):
            stmt = stmt.orelse[0]
            self._nested(f"elif {self.text(stmt.condition).text}:", stmt.body)
        if stmt.orelse:
            self._nested("else:", stmt.orelse)

    def _bounds(self, owner: For | Axis) -> list[str]:
        """Declares the variable of a loop or an axis; gives its end, after its start if that is not 0."""
        start, extent = owner.start, owner.extent
        bounds = [
            self.address(bound) for bound in ((extent,) if start is ZERO else (start, written_end(start, extent)))
        ]
        parsed = self._parsed_var(owner)
        self._declare_index(owner.var, parsed, written_type(parsed, *[bound.dtype for bound in bounds]))
        return [bound.text for bound in bounds]

    def _loop(self, loop: For) -> None:
        nest = [loop]
        while _is_plain(loop) and len(nest[-1].body) == 1:
            inner = nest[-1].body[0]
            if not (isinstance(inner, For) and _is_plain(inner)) or any(o.var in inner.extent.vars for o in nest):
                break
            nest.append(inner)
        with self._scope():
            args = [bound for member in nest for bound in self._bounds(member)]
            self._loops.update((member.var, member) for member in nest)
            iterator = "T.grid" if len(nest) > 1 else f"T.{loop.kind.value}"
            if loop.annotations:
                args.append(f"annotations={literal_text(loop.annotations)}")
            elif iterator == "T.serial":
                iterator = "range"
            self._open(f"for {', '.join(self.name(member.var) for member in nest)} in {iterator}({', '.join(args)}):")
            self.body(nest[-1].body)

    def _block(self, block: Block) -> None:
        with self._scope():
            self._open(f"with T.block({literal_text(block.name)}):")
            self._axes(block.axes)
            if block.predicate is not TRUE:
                self._line(f"T.where({self.text(block.predicate).text})")
            self._buffer_order(block)
            if block.annotations:
                self._line(f"T.block_attr({literal_text(block.annotations)})")
            if storage := block.storage:
                level = self.name(storage.loop) if storage.loop else "None"
                memory = f', "{MEMORY_KEY}": "{storage.memory}"' * (storage.memory != "auto")
                self._line(f'T.block_attr({{"{STORE_AT_KEY}": {level}{memory}}})')
            self._allocations(block)
            if block.init:
                self._nested("with T.init():", block.init)
            self.body(block.body)

    def _axes(self, axes: Sequence[Axis]) -> None:
        run: list[Axis] = []
        for axis in axes:
            loop = self._loops.get(axis.binding)
            if loop and axis.kind in _REMAP_LETTERS and (loop.start, loop.extent) == (axis.start, axis.extent):
                run.append(axis)
            else:
                self._remap(run)
                run = []
                self._axis(axis)
        self._remap(run)

    def _axis(self, axis: Axis) -> None:
        bounds = self._bounds(axis)
        domain = bounds[0] if len(bounds) == 1 else _tuple_text(bounds)
        self._line(f"{self.name(axis.var)} = T.axis.{axis.kind.value}({domain}, {self.address(axis.binding).text})")

    def _remap(self, axes: Sequence[Axis]) -> None:
        if len(axes) == 1:
            self._axis(axes[0])
        elif axes:
            loops = [self.text(axis.binding) for axis in axes]
            names = ", ".join(
                self._declare_index(axis.var, self._parsed_var(axis), loop.dtype) for axis, loop in zip(axes, loops)
            )
            letters = "".join(_REMAP_LETTERS[axis.kind] for axis in axes)
            self._line(f'{names} = T.axis.remap("{letters}", [{", ".join(loop.text for loop in loops)}])')

    def _buffer_order(self, block: Block) -> None:
        if block.reads is None and block.writes is None:
            return
        derived = replace(block, reads=None, writes=None)
        for call, buffers_of in (("T.reads", read_buffers), ("T.writes", write_buffers)):
            if (buffers := buffers_of(block)) != buffers_of(derived):
                regions = [self.element(b, [f"0:{self.address(dim).text}" for dim in b.dims]) for b in buffers]
                self._line(f"{call}({', '.join(regions)})")
