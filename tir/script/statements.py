"""Reads the statements of TVMScript."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tir.ir import build
from tir.ir.dtype import INDEX, DType
from tir.ir.errors import ProgramError
from tir.ir.expr import ZERO, Buffer, Expr, Var
from tir.ir.index import simplify
from tir.ir.limits import MAX_LOOP_DEPTH, MAX_SIZE, MAX_STATEMENT_DEPTH
from tir.ir.spelling import exact_value, extent_between, written_type
from tir.ir.stmt import (
    Allocate,
    AnnotationValue,
    AxisKind,
    Block,
    Body,
    Check,
    For,
    If,
    Let,
    LoopKind,
    Stmt,
    Store,
    loop_var,
)
from tir.script.declarations import buffer_arguments, read_buffer, read_view, to_annotations, to_scalar_index, to_text
from tir.script.expressions import INFIX, ExprReader, within_limits
from tir.script.operators import binary, convert, to_condition, to_dtype, to_expr, to_int
from tir.script.source import Source, callee, suggestion

_LOOP_KINDS = {"range": LoopKind.SERIAL, "grid": LoopKind.SERIAL, **{kind.value: kind for kind in LoopKind}}
AXIS_LETTERS = {"S": AxisKind.SPATIAL, "R": AxisKind.REDUCE}
AXIS_KINDS = {f"axis.{name}": kind for name, kind in (AXIS_LETTERS | {k.value: k for k in AxisKind}).items()}
BLOCK_ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer")
BLOCK_HEAD = ("where", "reads", "writes", "block_attr", "sblock_attr")
_UNDEFINED = object()


@dataclass(frozen=True)
class Domain:
    start: Expr
    extent: Expr
    types: tuple[DType, ...]  # In which its bounds are written.


def to_scalar_condition(value: object) -> Expr:
    condition = to_condition(value)
    if condition.dtype.lanes > 1:
        raise ProgramError("expected one condition, not a vector of them")
    return condition


def to_domain(bounds: object) -> Domain:
    written = [to_expr(bound) for bound in (bounds if isinstance(bounds, list) else [bounds])]
    if len(written) not in (1, 2):
        raise ProgramError("expected an end, or a start and an end")
    start = to_scalar_index(written[0]) if len(written) == 2 else ZERO
    extent = extent_between(start, to_scalar_index(written[-1]))
    if extent.lo > MAX_SIZE:
        raise ProgramError(f"the extent is larger than the limit of {MAX_SIZE}")
    return Domain(start, extent, tuple([bound.dtype for bound in written]))


def _is_pragma(node: ast.expr) -> bool:
    """Is it a `T.attr` that only gives hints?"""
    if not isinstance(node, ast.Call) or callee(node) != "attr" or not node.args:
        return False
    keys = node.args[0].keys if isinstance(node.args[0], ast.Dict) else node.args[1:2]
    return all(isinstance(key, ast.Constant) and str(key.value).startswith("pragma_") for key in keys)


class StmtReader(ExprReader, ABC):
    def __init__(self, source: Source, scope: dict[str, object]) -> None:
        super().__init__(source, scope)
        self._hidden: list[tuple[str, object]] = []  # What each name meant before its latest definition.
        self._loops: dict[Expr, Domain] = {}  # The enclosing ones, by variable.
        self._depth = 0
        self._let_depths: dict[object, int] = {}  # How deep the body is that holds each let.

    def define(self, name: str, value: object) -> None:
        self._hidden.append((name, self.scope.get(name, _UNDEFINED)))
        self.scope[name] = value

    @contextmanager
    def _nested_scope(self) -> Iterator[None]:
        count = len(self._hidden)
        self._depth += 1
        yield
        self._depth -= 1
        while len(self._hidden) > count:
            name, value = self._hidden.pop()
            if value is _UNDEFINED:
                del self.scope[name]
            else:
                self.scope[name] = value

    def names(self, target: ast.expr, count: int) -> list[str]:
        parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        if len(names) != count or len(parts) != count:
            raise self.source.error(target, f"expected {count} name{'s' * (count != 1)} here")
        if len(set(names)) + max(names.count("_") - 1, 0) < count:
            raise self.source.error(target, "a name is repeated")
        return names

    @abstractmethod
    def block(self, name: str, nodes: Sequence[ast.stmt]) -> Block: ...

    def _body(self, nodes: Sequence[ast.stmt], takes: Callable[[ast.stmt, list[Stmt]], bool] | None = None) -> Body:
        """`takes` sees each statement first, with those before it, and says whether it has dealt with it."""
        body: list[Stmt] = []
        with self._nested_scope():
            for node in nodes:
                try:
                    if not (takes and takes(node, body)):
                        body += self._statement(node)
                except ProgramError as problem:
                    raise self.source.error(node, problem) from None
        return tuple(body)

    def _statement(self, node: ast.stmt) -> Body:
        if isinstance(node, ast.For):
            return (self._loop(node),)
        if isinstance(node, ast.With):
            return self._with(node)
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            return self._assignment(node.targets[0], node.value)
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Subscript) and type(node.op) in INFIX:
            updated = binary(INFIX[type(node.op)], self.value(node.target), self.value(node.value))
            return (self._store(node.target, within_limits(updated)),)
        if isinstance(node, ast.AnnAssign) and node.value:
            return (self._let(node.target, self.value(node.value), node.annotation),)
        if isinstance(node, ast.If):
            return (self._if(node),)
        if isinstance(node, ast.Assert):
            message = self.read(node.msg, to_text) if node.msg else "an assertion failed"
            return (Check(self.read(node.test, to_scalar_condition), message),)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and callee(node.value) == "buffer_store":
            given = self.arguments(node.value, ["buffer", "value", "indices"])
            return (self._store(ast.Subscript(given["buffer"], given["indices"]), self.value(given["value"])),)
        if isinstance(node, ast.Expr):
            self._without_effect(node.value)
        elif not isinstance(node, ast.Pass):
            raise ProgramError(f"this kind of statement ({type(node).__name__}) is not supported")
        return ()

    def _if(self, node: ast.If) -> If:
        if self._depth > MAX_STATEMENT_DEPTH:
            raise ProgramError(f"statements nest deeper than the limit of {MAX_STATEMENT_DEPTH}; each elif is a level")
        stmt = If(self.read(node.test, to_condition), self._body(node.body), self._body(node.orelse))
        if (lanes := stmt.condition.dtype.lanes) > 1:
            match stmt:
                case If(body=(Store(value=value),), orelse=()) if value.dtype.lanes == lanes:
                    pass
                case _:
                    raise ProgramError("a vector condition guards one store of as many lanes, and has no else")
        return stmt

    def _without_effect(self, node: ast.expr) -> None:
        name = callee(node)
        if name in ("evaluate", "assume") and isinstance(node, ast.Call):
            self.values(node.args)
        elif name in BLOCK_HEAD:
            raise ProgramError(f"T.{name} belongs directly in a block")
        elif _is_pragma(node):
            return
        elif name and isinstance(node, ast.Call):
            raise ProgramError(
                f"the statement {name} is not supported{suggestion(name, (*BLOCK_HEAD, 'func_attr'), 'T.')}"
            )
        elif not isinstance(node, ast.Constant):
            raise ProgramError("this expression does nothing")

    def _assignment(self, target: ast.expr, node: ast.expr) -> Body:
        if isinstance(target, ast.Subscript):
            return (self._store(target, self.value(node)),)
        name = callee(node) if isinstance(node, ast.Call) else ""
        if name == "decl_buffer" or name in BLOCK_ALLOCATIONS:
            return (Allocate(self._temporary(target, node)),)
        if name == "match_buffer":
            (view_name,) = self.names(target, 1)
            self.define(view_name, read_view(self, view_name, node))
            return ()
        if name in AXIS_KINDS or name == "axis.remap":
            raise ProgramError(f"T.{name} belongs directly in a block")
        if name.startswith("axis."):
            raise ProgramError(f"T.{name} is not supported{suggestion(name, [*AXIS_KINDS, 'axis.remap'], 'T.')}")
        if name == "meta_var":
            self.define(self.names(target, 1)[0], self.value(node))
            return ()
        value = self.value(node)
        if isinstance(target, ast.Tuple) and isinstance(value, list):
            self.names(target, len(value))
            return tuple([self._let(part, item) for part, item in zip(target.elts, value)])
        return (self._let(target, value),)

    def _temporary(self, target: ast.expr, call: ast.expr) -> Buffer:
        buffer = read_buffer(self, self.names(target, 1)[0], buffer_arguments(self, call))
        self.define(buffer.name, buffer)
        return buffer

    def _store(self, target: ast.Subscript, value: object) -> Store:
        element = self.element(self.buffer(target.value), target.slice)
        converted = convert(element.dtype, value)
        if converted.dtype is not element.dtype:
            raise ProgramError(f"cannot store {converted.dtype} in an element of type {element.dtype}")
        return Store(element.buffer, element.indices, converted)

    def _let(self, target: ast.expr, written: object, annotation: ast.expr | None = None) -> Let:
        (name,) = self.names(target, 1)
        earlier = self.scope.get(name)
        if isinstance(earlier, Expr) and self._let_depths.get(earlier, self._depth) < self._depth:
            raise ProgramError(f"{name} cannot be changed from a nested body; use a new name, or a buffer")
        wraps = isinstance(annotation, ast.Subscript) and callee(annotation.value) == "wrapping"
        if isinstance(annotation, ast.Subscript):
            annotation = annotation.slice
        typed = annotation and callee(annotation) != "let"
        value = convert(self.read(annotation, to_dtype), written) if annotation and typed else to_expr(written)
        exact = value if value.dtype is INDEX else None if wraps else exact_value(value)
        var = Var(name, value.dtype) if exact is None else Var(name, INDEX, exact.lo, exact.hi)
        self.define(name, build.cast(value.dtype, var))
        self._let_depths[self.scope[name]] = self._depth
        return Let(var, exact or value)

    def _variable(self, name: str, domain: Domain) -> Var:
        var = loop_var(name, domain.extent, domain.start)
        self.define(name, build.cast(written_type(var, *domain.types), var))
        return var

    def _loop_variable(self, name: str, domain: Domain, step: int) -> tuple[Var, Domain]:
        """A loop with a step counts its iterations from 0, and its name stands for the value in the text."""
        if step == 1:
            return self._variable(name, domain), domain
        span = build.mul(domain.extent, 1 if step > 0 else -1)
        counted = Domain(ZERO, simplify(build.floordiv(build.add(span, abs(step) - 1), abs(step))), domain.types)
        var = loop_var(name, counted.extent)
        value = build.add(domain.start, build.mul(var, step))
        self.define(name, build.cast(written_type(value, *domain.types), value))
        return var, counted

    def _loop(self, node: ast.For) -> Stmt:
        call, name = node.iter, callee(node.iter)
        if not isinstance(call, ast.Call) or name not in _LOOP_KINDS:
            hint = ": tir runs on CPUs" if name == "thread_binding" else suggestion(name, _LOOP_KINDS, "T.")
            raise self.source.error(call, f"a loop over {name or 'this'} is not supported{hint}")
        if node.orelse:
            raise self.source.error(node.orelse[0], "a loop cannot have an else")
        annotations: dict[str, AnnotationValue] = {}
        step = 1
        if name == "grid" and not call.keywords and call.args:
            domains = [to_domain(extent) for extent in self.values(call.args)]
        else:
            given = self.arguments(call, [], ["start", "stop", "step", "annotations"])
            if "step" in given and not 0 < abs(step := self.read(given["step"], to_int)) <= MAX_SIZE:
                raise self.source.error(given["step"], f"a step cannot be 0, or larger than {MAX_SIZE}")
            domains = [to_domain([self.value(given[bound]) for bound in ("start", "stop") if bound in given])]
            if "annotations" in given:
                annotations = self.read(given["annotations"], to_annotations)
        if step != 1 and domains[0].start.has_load:
            raise ProgramError("a loop with a step cannot load its start; give that a name first")
        if not 0 < len(domains) <= MAX_LOOP_DEPTH - len(self._loops):
            raise ProgramError(f"loops nest from 1 to the limit of {MAX_LOOP_DEPTH} deep")
        with self._nested_scope():
            names = self.names(node.target, len(domains))
            loops = dict(self._loop_variable(var_name, domain, step) for var_name, domain in zip(names, domains))
            self._loops.update(loops.items())
            body = self._body(node.body)
        for var, domain in reversed(loops.items()):
            del self._loops[var]
            body = (For(var, domain.extent, body, _LOOP_KINDS[name], domain.start, annotations),)
        return body[0]

    def _with(self, node: ast.With) -> Body:
        call, target = node.items[0].context_expr, node.items[0].optional_vars
        name = callee(call)
        if len(node.items) == 1 and isinstance(call, ast.Call):
            if name in ("block", "sblock") and target is None:
                given = self.arguments(call, [], ["name", "no_realize"])
                return (self.block(self.read(given["name"], to_text) if "name" in given else "", node.body),)
            if _is_pragma(call) and target is None:
                return self._body(node.body)
            if name == "LetStmt" and target:
                given = self.arguments(call, ["value"], ["type_annotation"])
                with self._nested_scope():
                    let = self._let(target, self.value(given["value"]), given.get("type_annotation"))
                    return (let, *self._body(node.body))
        if name == "init":
            raise ProgramError("T.init belongs directly in a block")
        raise self.source.error(call, f"`with {name}` is not supported{suggestion(name, ['block', 'init'], 'T.')}")
