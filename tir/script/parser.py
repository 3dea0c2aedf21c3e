"""Reads TVMScript files: finds the function, and reads its signature. Both of TVM's spellings are understood."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tir.ir import build
from tir.ir.dtype import INDEX, INT32, INT64, DType
from tir.ir.errors import ProgramError
from tir.ir.expr import TRUE, Buffer, Var, size_var
from tir.ir.index import linear
from tir.ir.limits import MAX_SIZE, MAX_SIZE_INT32
from tir.ir.stmt import AnnotationValue, Block, Func, Scalar
from tir.ir.visit import allocated_buffers, free_vars
from tir.script.blocks import BlockReader
from tir.script.declarations import buffer_arguments, declared_type, read_buffer, to_annotations, to_element_type
from tir.script.expressions import dtype_named
from tir.script.source import Source, callee, read_text, suggestion

_SIZE_LIMITS = {INT32: MAX_SIZE_INT32, INT64: MAX_SIZE}
_LARGEST_MULTIPLE = 1024


def parse(text: str, name: str | None = None) -> Func:
    """The function in TVMScript text. Of several, the one called `name`, or else `main`."""
    return read_func(Source(text, "<text>"), name)


def load(path: str | os.PathLike[str], name: str | None = None) -> Func:
    """As `parse`, from a UTF-8 file. The file is never executed."""
    return read_func(Source(read_text(path, ProgramError), os.fspath(path)), name)


def read_func(source: Source, name: str | None = None, constants: Mapping[str, object] | None = None) -> Func:
    func = _read_func(source, name, constants, {})
    # Which int32 arithmetic is exact follows from the sizes' limits, and those from the shapes.
    return _read_func(source, name, constants, limits) if (limits := _tighter_limits(func)) else func


def _tighter_limits(func: Func) -> dict[str, int]:
    """Where a parameter's dimension is a multiple of an int32 size, the limit applies to that multiple."""
    limits: dict[str, int] = {}
    for dim in [dim for buffer in func.buffers for dim in buffer.dims if dim.vars]:
        for size, factor in linear(dim).terms.items():
            if isinstance(size, Var) and size.hi == MAX_SIZE_INT32 and 1 < factor <= _LARGEST_MULTIPLE:
                limits[size.name] = min(size.hi // factor, limits.get(size.name, size.hi))
    return limits


def _read_func(
    source: Source, name: str | None, constants: Mapping[str, object] | None, limits: Mapping[str, int]
) -> Func:
    statements = source.statements()
    found = list(_definitions(statements))
    marked = [(node, before) for node, before in found if "prim_func" in map(callee, node.decorator_list)]
    functions = {node.name: (node, before) for node, before in marked or found}
    if name is None and len(functions) == 1:
        (name,) = functions
    if (name or "main") not in functions:
        known = ", ".join(functions)
        problem = f"there is no function {name}{suggestion(name, functions)}" if name else "name one of the functions"
        message = f"{problem} (found: {known})" if functions else "there is no @T.prim_func function"
        if len(statements) == 1 and callee(getattr(statements[0], "value", statements[0])) == "py":
            message += "; to read a file, use tir.load"
        raise source.error(statements[0] if statements else ast.Pass(), message)
    node, before = functions[name or "main"]
    reader = _FuncReader(source, dict(constants or {}), limits)
    try:
        for statement in before:
            if statement.lineno < node.lineno:
                reader.read_constant(statement)
        return reader.func(node)
    except ProgramError as error:
        raise source.error(node, error) from None
    except RecursionError:
        raise source.error(node, "the function is nested too deeply") from None


def _definitions(statements: Sequence[ast.stmt]) -> Iterator[tuple[ast.FunctionDef, Sequence[ast.stmt]]]:
    """Each function at the top or in a class, with the statements among which its constants are."""
    for node in statements:
        if isinstance(node, ast.FunctionDef):
            yield node, statements
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member, statements


def _pairs(node: ast.stmt) -> list[tuple[str, ast.expr]]:
    """The names that a statement assigns, each with its own value."""
    if isinstance(node, ast.AnnAssign) and node.value and isinstance(node.target, ast.Name):
        return [(node.target.id, node.value)]
    pairs: list[tuple[ast.expr, ast.expr]] = []
    if isinstance(node, ast.Assign):
        for target in node.targets:
            value = node.value
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
                pairs += zip(target.elts, value.elts)
            else:
                pairs.append((target, value))
    return [(target.id, value) for target, value in pairs if isinstance(target, ast.Name)]


class _FuncReader(BlockReader):
    def __init__(self, source: Source, scope: dict[str, object], limits: Mapping[str, int]) -> None:
        super().__init__(source, scope)
        self._limits = limits
        self._attrs: dict[str, AnnotationValue] = {}
        self._sizes: list[Var] = []
        self._matches: dict[str, tuple[str, dict[str, ast.expr]]] = {}  # By handle: the buffer's name and arguments.

    def read_constant(self, node: ast.stmt) -> None:
        """Follows a statement outside the function. What it sets to anything but a constant becomes undefined."""
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom):
            return
        values: dict[str, object] = {}
        with suppress(ProgramError):
            for name, value in _pairs(node):
                dtype = declared_type(self, value)
                values[name] = self._size(name, dtype) if dtype else self.value(value)
            if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Tuple) and not values:
                items = self.value(node.value)
                values = dict(zip(self.names(target, len(items)), items)) if isinstance(items, list) else {}
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                self.scope.pop(part.id, None)
        self.scope.update(values)

    def _size_var(self, name: str, dtype: DType) -> Var:
        return size_var(name, self._limits.get(name, _SIZE_LIMITS[dtype]))

    def _size(self, name: str, dtype: DType) -> object:
        if dtype is not INT32 and dtype is not INT64:
            raise ProgramError(f"a size is an int32 or an int64, not {dtype}")
        self._sizes.append(self._size_var(name, dtype))
        return build.cast(dtype, self._sizes[-1])

    def func(self, node: ast.FunctionDef) -> Func:
        signature = node.args
        if signature.vararg or signature.kwarg or signature.kwonlyargs or signature.defaults:
            raise ProgramError("parameters are positional, and have no defaults")
        body = [statement for statement in node.body if not self._read_declaration(statement)]
        params = self._params([*signature.posonlyargs, *signature.args])
        func = Func(node.name, params, _as_root(self.block("root", body)), self._attrs)
        self._check_sizes(func)
        return func

    def _read_declaration(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if callee(call) == "func_attr":
                self._attrs |= self.read(self.arguments(call, ["attrs"])["attrs"], to_annotations)
            return callee(call) in ("func_attr", "preflattened_buffer")
        pairs = _pairs(node)
        if len(pairs) == 1 and callee(pairs[0][1]) == "match_buffer" and isinstance(pairs[0][1], ast.Call):
            arguments = buffer_arguments(self, pairs[0][1], ["param"])
            handle = arguments["param"]
            if isinstance(handle, ast.Subscript):
                return False
            if not isinstance(handle, ast.Name) or handle.id in self._matches:
                raise self.source.error(handle, "T.match_buffer needs a T.handle parameter, and takes each once")
            self._matches[handle.id] = pairs[0][0], arguments
            return True
        if len(pairs) == 1 and callee(pairs[0][1]) == "meta_var":
            self.read_constant(node)  # A parameter's shape may use it. It is read again in its place.
        sizes = [(name, dtype) for name, value in pairs if (dtype := declared_type(self, value))]
        if not sizes or len(sizes) < len(pairs):
            return False
        self.scope.update((name, self._size(name, dtype)) for name, dtype in sizes)
        return True

    def _params(self, args: Sequence[ast.arg]) -> tuple[Buffer | Scalar, ...]:
        arrays: dict[str, tuple[str, dict[str, ast.expr]]] = {}
        scalars: dict[str, DType] = {}
        for arg in args:
            written = arg.annotation
            if written is None or arg.arg in arrays or arg.arg in scalars:
                raise self.source.error(arg, f"{arg.arg} needs a name of its own and a type, such as T.Buffer((8,))")
            kind = callee(written.value if isinstance(written, ast.Subscript) else written)
            if kind in ("Buffer", "buffer"):
                arrays[arg.arg] = arg.arg, buffer_arguments(self, written)
            elif kind != "handle":
                scalars[arg.arg] = self._scalar_type(written)
            elif arg.arg in self._matches:
                arrays[arg.arg] = self._matches.pop(arg.arg)
            else:
                raise self.source.error(arg, f"the handle {arg.arg} needs a T.match_buffer")
        for _, arguments in self._matches.values():
            raise self.source.error(arguments["param"], "T.match_buffer needs a T.handle parameter")
        in_shapes = {name for _, arguments in arrays.values() for name in self._size_names(arguments, scalars)}
        params: dict[str, Buffer | Scalar] = {}
        for name, dtype in scalars.items():
            params[name] = self._scalar(name, dtype, name in in_shapes)
        for handle, (name, arguments) in arrays.items():
            params[handle] = self.scope[name] = read_buffer(self, name, arguments)
        return tuple([params[arg.arg] for arg in args])

    def _scalar_type(self, written: ast.expr) -> DType:
        if isinstance(written, ast.Call | ast.Attribute) and not dtype_named(name := callee(written)):
            hint = suggestion(name, ["Buffer", "handle", "int32", "int64", "float32"], "T.")
            raise self.source.error(written, f"the type {name} is not supported{hint}")
        dtype: DType = self.read(written, to_element_type)
        return dtype

    def _scalar(self, name: str, dtype: DType, is_size: bool) -> Scalar:
        if dtype is INT32 or dtype is INT64:
            var = self._size_var(name, dtype) if is_size else Var(name, INDEX, dtype.lo, dtype.hi)
        elif is_size:
            raise ProgramError(f"the size {name} must be an int32 or an int64, not {dtype}")
        else:
            var = Var(name, dtype)
        self.scope[name] = build.cast(dtype, var)
        return Scalar(var, dtype)

    def _size_names(self, arguments: dict[str, ast.expr], scalars: Mapping[str, DType]) -> list[str]:
        """The names in a parameter's shape. Dimensions in quotes are unquoted, and declare the sizes they name."""
        shape = arguments["shape"]
        dims = shape.elts if isinstance(shape, ast.Tuple | ast.List) else []
        names = []
        for position, dim in enumerate(dims or [shape]):
            if isinstance(dim, ast.Constant):
                if not (dims and isinstance(dim.value, str)):
                    continue
                dim = dims[position] = self._unquoted(dim, dim.value)
                for part in ast.walk(dim):
                    if isinstance(part, ast.Name) and part.id not in self.scope and part.id not in (*scalars, "T"):
                        self.scope[part.id] = self._size(part.id, INT32)
            names += [part.id for part in ast.walk(dim) if isinstance(part, ast.Name)]
        return names

    def _unquoted(self, node: ast.expr, text: str) -> ast.expr:
        with suppress(ProgramError):
            match Source(text, "").statements():
                case [ast.Expr(value=expression)]:
                    for part in ast.walk(expression):
                        ast.copy_location(part, node)
                    return expression
        raise self.source.error(node, "a dimension in quotes must be an expression")

    def _check_sizes(self, func: Func) -> None:
        known = {*func.sizes, *(param.var for param in func.params if isinstance(param, Scalar))}
        unknown = [var for var in self._sizes if var not in known]
        if not unknown:
            return
        used = free_vars(func.root).union(*[dim.vars for b in allocated_buffers(func.root) for dim in b.dims])
        for var in filter(used.__contains__, unknown):
            raise ProgramError(f"the size {var.name} is in no parameter's shape, so a call cannot give it a value")


def _as_root(outer: Block) -> Block:
    """As in TVM, a function whose body is one block without variables has that block as its root."""
    if outer.axes or outer.init or outer.predicate is not TRUE or outer.storage:
        raise ProgramError("T.axis, T.init and T.where belong in a block")
    root = outer
    if len(outer.body) == 1 and isinstance(inner := outer.body[0], Block):
        is_plain = not (inner.axes or inner.init or inner.storage) and inner.predicate is TRUE
        if is_plain and (inner.name == "root" or not (outer.allocs or outer.annotations)):
            annotations = {**outer.annotations, **inner.annotations}
            root = replace(inner, allocs=outer.allocs + inner.allocs, annotations=annotations)
    return root if root.reads is None and root.writes is None else replace(root, reads=None, writes=None)
