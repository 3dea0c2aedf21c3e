"""Reads the statements of TVMScript."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tir.ir import build
from tir.ir.dtype import INDEX, DType
from tir.ir.errors import ProgramError
from tir.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, Op, Var
from tir.ir.limits import MAX_LOOP_DEPTH, MAX_SIZE, MAX_STATEMENT_DEPTH
from tir.ir.spelling import MEMORY_KEY, STORE_AT_KEY, exact_value, extent_between, written_type
from tir.ir.stmt import (
    Allocate,
    AnnotationValue,
    Axis,
    AxisKind,
    Block,
    Body,
    Check,
    For,
    If,
    Let,
    LoopKind,
    Stmt,
    Storage,
    Store,
    loop_var,
)
from tir.ir.visit import free_vars, loaded_buffers, read_buffers, stored_buffers, substitute, write_buffers
from tir.script.declarations import buffer_arguments, read_buffer, to_annotations, to_scalar_index, to_text
from tir.script.expressions import INFIX, ExprReader, within_limits
from tir.script.operators import binary, convert, describe, to_condition, to_dtype, to_expr
from tir.script.source import Source, callee, suggestion

_LOOP_KINDS = {"range": LoopKind.SERIAL, "grid": LoopKind.SERIAL, **{kind.value: kind for kind in LoopKind}}
_AXIS_LETTERS = {"S": AxisKind.SPATIAL, "R": AxisKind.REDUCE}
_AXIS_KINDS = {f"axis.{name}": kind for name, kind in (_AXIS_LETTERS | {k.value: k for k in AxisKind}).items()}
_BLOCK_ALLOCATIONS = ("alloc_buffer", "sblock_alloc_buffer")
_BLOCK_HEAD = ("where", "reads", "writes", "block_attr", "sblock_attr")
_UNDEFINED = object()


@dataclass(frozen=True)
class _Domain:
    start: Expr
    extent: Expr
    types: tuple[DType, ...]  # In which its bounds are written.


@dataclass
class BlockHead:
    """What the statements directly in a block say about it."""

    axes: list[Axis] = field(default_factory=list)
    predicate: Expr = TRUE
    init: Body | None = None
    allocs: list[Buffer] = field(default_factory=list)
    listed: dict[str, list[Buffer]] = field(default_factory=dict)
    annotations: dict[str, AnnotationValue] = field(default_factory=dict)
    storage: Storage | None = None


def _to_scalar_condition(value: object) -> Expr:
    condition = to_condition(value)
    if condition.dtype.lanes > 1:
        raise ProgramError("expected one condition, not a vector of them")
    return condition


def _to_domain(bounds: object) -> _Domain:
    written = [to_expr(bound) for bound in (bounds if isinstance(bounds, list) else [bounds])]
    if len(written) not in (1, 2):
        raise ProgramError("expected an end, or a start and an end")
    start = to_scalar_index(written[0]) if len(written) == 2 else ZERO
    extent = extent_between(start, to_scalar_index(written[-1]))
    if extent.lo > MAX_SIZE:
        raise ProgramError(f"the extent is larger than the limit of {MAX_SIZE}")
    return _Domain(start, extent, tuple([bound.dtype for bound in written]))


class StmtReader(ExprReader):
    def __init__(self, source: Source, scope: dict[str, object]) -> None:
        super().__init__(source, scope)
        self._hidden: list[tuple[str, object]] = []  # What each name meant before its latest definition.
        self._loops: dict[Expr, _Domain] = {}  # The enclosing ones, by variable.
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

    def _body(self, nodes: Sequence[ast.stmt], head: BlockHead | None = None) -> Body:
        body: list[Stmt] = []
        with self._nested_scope():
            for node in nodes:
                try:
                    if not (head and self._read_into_head(node, head, body)):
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
            return (Check(self.read(node.test, _to_scalar_condition), message),)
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
        elif name in _BLOCK_HEAD:
            raise ProgramError(f"T.{name} belongs directly in a block")
        elif name and isinstance(node, ast.Call):
            raise ProgramError(
                f"the statement {name} is not supported{suggestion(name, (*_BLOCK_HEAD, 'func_attr'), 'T.')}"
            )
        elif not isinstance(node, ast.Constant):
            raise ProgramError("this expression does nothing")

    def _assignment(self, target: ast.expr, node: ast.expr) -> Body:
        if isinstance(target, ast.Subscript):
            return (self._store(target, self.value(node)),)
        name = callee(node) if isinstance(node, ast.Call) else ""
        if name == "decl_buffer" or name in _BLOCK_ALLOCATIONS:
            return (Allocate(self._temporary(target, node)),)
        if name == "match_buffer":
            raise ProgramError("T.match_buffer is supported only for parameters, at the top of the function")
        if name in _AXIS_KINDS or name == "axis.remap":
            raise ProgramError(f"T.{name} belongs directly in a block")
        if name.startswith("axis."):
            raise ProgramError(f"T.{name} is not supported{suggestion(name, [*_AXIS_KINDS, 'axis.remap'], 'T.')}")
        if name == "meta_var" and isinstance(node, ast.Call):
            self.define(self.names(target, 1)[0], self.value(self.arguments(node, ["value"])["value"]))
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

    def _variable(self, name: str, domain: _Domain) -> Var:
        var = loop_var(name, domain.extent, domain.start)
        self.define(name, build.cast(written_type(var, *domain.types), var))
        return var

    def _loop(self, node: ast.For) -> Stmt:
        call, name = node.iter, callee(node.iter)
        if not isinstance(call, ast.Call) or name not in _LOOP_KINDS:
            hint = ": tir runs on CPUs" if name == "thread_binding" else suggestion(name, _LOOP_KINDS, "T.")
            raise self.source.error(call, f"a loop over {name or 'this'} is not supported{hint}")
        if node.orelse:
            raise self.source.error(node.orelse[0], "a loop cannot have an else")
        annotations: dict[str, AnnotationValue] = {}
        if name == "grid" and not call.keywords and call.args:
            domains = [_to_domain([extent]) for extent in self.values(call.args)]
        else:
            given = self.arguments(call, [], ["start", "stop", "step", "annotations"])
            if "step" in given and self.read(given["step"], to_scalar_index) is not ONE:
                raise self.source.error(given["step"], "a step is not supported; multiply the loop variable instead")
            domains = [_to_domain([self.value(given[bound]) for bound in ("start", "stop") if bound in given])]
            if "annotations" in given:
                annotations = self.read(given["annotations"], to_annotations)
        if not 0 < len(domains) <= MAX_LOOP_DEPTH - len(self._loops):
            raise ProgramError(f"loops nest from 1 to the limit of {MAX_LOOP_DEPTH} deep")
        with self._nested_scope():
            names = self.names(node.target, len(domains))
            loops = {self._variable(var_name, domain): domain for var_name, domain in zip(names, domains)}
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
                given = self.arguments(call, [], ["name"])
                return (self.block(self.read(given["name"], to_text) if given else "", node.body),)
            if name == "LetStmt" and target:
                given = self.arguments(call, ["value"], ["type_annotation"])
                with self._nested_scope():
                    let = self._let(target, self.value(given["value"]), given.get("type_annotation"))
                    return (let, *self._body(node.body))
        if name == "init":
            raise ProgramError("T.init belongs directly in a block")
        raise self.source.error(call, f"`with {name}` is not supported{suggestion(name, ['block', 'init'], 'T.')}")

    def block(self, name: str, nodes: Sequence[ast.stmt]) -> Block:
        head, first_load = BlockHead(), len(self.loaded)
        body = self._body(nodes, head)
        block = Block(
            name,
            tuple(head.axes),
            body,
            head.init or (),
            head.predicate,
            tuple(head.allocs),
            annotations=head.annotations,
            storage=head.storage,
        )
        return self._in_listed_order(block, head.listed, first_load) if head.axes or head.listed else block

    def _in_listed_order(self, block: Block, listed: dict[str, list[Buffer]], first_load: int) -> Block:
        reads, writes = (
            tuple(b for b in dict.fromkeys(listed.get(key, ())) if b not in block.allocs) for key in ("reads", "writes")
        )
        derived = read_buffers(block)
        if "reads" not in listed and self.last_swap > first_load:
            reads = tuple(b for b in dict.fromkeys(self.loaded[first_load:]) if b in derived)
        if list(reads) != derived[: len(reads)]:
            block = replace(block, reads=reads)
        if writes and list(writes) != write_buffers(block)[: len(writes)]:
            block = replace(block, writes=writes)
        return block

    def _read_into_head(self, node: ast.stmt, head: BlockHead, earlier: Sequence[Stmt]) -> bool:
        """Reads `node` if it describes the block itself. The statements `earlier` in the block run after its head."""
        if isinstance(node, ast.With):
            if callee(node.items[0].context_expr) != "init":
                return False
            if head.init is not None:
                raise ProgramError("a block has one T.init")
            head.init = self._init(node, earlier)
            return True
        if not (isinstance(node, ast.Assign | ast.Expr | ast.AnnAssign) and isinstance(call := node.value, ast.Call)):
            return False
        name = callee(call)
        if isinstance(node, ast.Expr):
            if name in _BLOCK_HEAD:
                self._describe(name, call, head, earlier)
            return name in _BLOCK_HEAD
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if name in _BLOCK_ALLOCATIONS:
            buffer = self._temporary(target, call)
            head.allocs.append(replace(buffer, dims=tuple([_before(earlier, dim) for dim in buffer.dims])))
            self.scope[buffer.name] = head.allocs[-1]
        elif name == "axis.remap":
            self._remap(target, call, head)
        elif name in _AXIS_KINDS:
            given = self.arguments(call, ["dom", "binding"], ["dtype"])
            domain, binding = self.read(given["dom"], _to_domain), self.read(given["binding"], to_scalar_index)
            start, extent, binding = (_outside(head, earlier, e) for e in (domain.start, domain.extent, binding))
            var = self._variable(self.names(target, 1)[0], _Domain(start, extent, domain.types))
            head.axes.append(Axis(var, _AXIS_KINDS[name], extent, binding, start))
        else:
            return False
        return True

    def _init(self, node: ast.With, earlier: Sequence[Stmt]) -> Body:
        init = self._body(node.body)
        if not earlier:
            return init
        used = frozenset[Var]().union(*map(free_vars, init))
        touched = {buffer for stmt in init for buffer in (*loaded_buffers(stmt), *stored_buffers(stmt))}
        for stmt in earlier:
            if (isinstance(stmt, Let) and stmt.var in used) or (isinstance(stmt, Allocate) and stmt.buffer in touched):
                raise ProgramError("T.init runs before the rest of its block, so it cannot use what that defines")
        return init

    def _remap(self, target: ast.expr, call: ast.Call, head: BlockHead) -> None:
        given = self.arguments(call, ["kinds", "bindings"], ["dtype"])
        letters, bindings = self.read(given["kinds"], to_text), self.value(given["bindings"])
        if not isinstance(bindings, list) or len(bindings) != len(letters) or letters.strip("SR"):
            raise self.source.error(call, "T.axis.remap needs a list of loop variables, and an S or an R for each")
        for name, letter, value in zip(self.names(target, len(letters)), letters, bindings):
            binding = to_scalar_index(value)
            if (domain := self._loops.get(binding)) is None:
                raise self.source.error(
                    given["bindings"], f"T.axis.remap needs loop variables, and {binding} is not one"
                )
            head.axes.append(
                Axis(self._variable(name, domain), _AXIS_LETTERS[letter], domain.extent, binding, domain.start)
            )

    def _describe(self, name: str, call: ast.Call, head: BlockHead, earlier: Sequence[Stmt]) -> None:
        if name == "where":
            condition = self.read(self.arguments(call, ["predicate"])["predicate"], _to_scalar_condition)
            head.predicate = build.binary(Op.AND, head.predicate, _outside(head, earlier, condition))
        elif name in ("reads", "writes"):
            regions = [r for arg in call.args for r in (arg.elts if isinstance(arg, ast.List | ast.Tuple) else [arg])]
            buffers = [self.buffer(r.value if isinstance(r, ast.Subscript) else r) for r in regions]
            inside = [stmt.buffer for stmt in earlier if isinstance(stmt, Allocate)]
            head.listed.setdefault(name, []).extend(buffer for buffer in buffers if buffer not in inside)
        else:
            attributes = self.value(self.arguments(call, ["attrs"])["attrs"])
            if isinstance(attributes, dict) and STORE_AT_KEY in attributes:
                attributes = dict(attributes)
                head.storage = self._storage(attributes.pop(STORE_AT_KEY), attributes.pop(MEMORY_KEY, "auto"))
            head.annotations.update(to_annotations(attributes))

    def _storage(self, level: object, memory: object) -> Storage:
        loop = None if level is None else to_scalar_index(level)
        if loop is not None and not (isinstance(loop, Var) and loop in self._loops):
            raise ProgramError(f"{STORE_AT_KEY} needs an enclosing loop's variable or None, not {describe(level)}")
        if memory not in ("auto", "register"):
            raise ProgramError(f'{MEMORY_KEY} is "auto" or "register"')
        return Storage(loop, "auto" if memory == "auto" else "register")


def _before(earlier: Sequence[Stmt], expr: Expr) -> Expr:
    """`expr` as the head of a block can say it: without the lets of its body."""
    for stmt in reversed(earlier):
        if isinstance(stmt, Let) and stmt.var in expr.vars:
            if stmt.value.has_load:
                raise ProgramError(f"{stmt.var.name} is computed after the head of its block, which cannot use it")
            expr = within_limits(substitute(expr, {stmt.var: stmt.value}))
    return expr


def _outside(head: BlockHead, earlier: Sequence[Stmt], expr: Expr) -> Expr:
    """`expr` in terms of the variables outside a block."""
    if not expr.vars:
        return expr
    bindings = {axis.var: axis.binding for axis in head.axes}
    return within_limits(substitute(_before(earlier, expr), bindings))
