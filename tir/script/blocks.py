"""Reads the blocks of TVMScript: their variables, predicate, init, temporaries and attributes."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tir.ir import build
from tir.ir.errors import ProgramError
from tir.ir.expr import TRUE, Buffer, Expr, Op, Var
from tir.ir.spelling import MEMORY_KEY, STORE_AT_KEY
from tir.ir.stmt import (
    Allocate,
    AnnotationValue,
    Axis,
    Block,
    Body,
    Let,
    Stmt,
    Storage,
)
from tir.ir.visit import free_vars, loaded_buffers, read_buffers, stored_buffers, substitute, write_buffers
from tir.script.declarations import to_annotations, to_scalar_index, to_text
from tir.script.expressions import within_limits
from tir.script.operators import describe
from tir.script.source import callee
from tir.script.statements import (
    AXIS_KINDS,
    AXIS_LETTERS,
    BLOCK_ALLOCATIONS,
    BLOCK_HEAD,
    Domain,
    StmtReader,
    to_domain,
    to_scalar_condition,
)
from tir.script.views import base_of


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


class BlockReader(StmtReader):
    def block(self, name: str, nodes: Sequence[ast.stmt]) -> Block:
        head, first_load = BlockHead(), len(self.loaded)
        body = self._body(nodes, partial(self._read_into_head, head))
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

    def _read_into_head(self, head: BlockHead, node: ast.stmt, earlier: Sequence[Stmt]) -> bool:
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
            if name in BLOCK_HEAD:
                self._describe(name, call, head, earlier)
            return name in BLOCK_HEAD
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if name in BLOCK_ALLOCATIONS:
            buffer = self._temporary(target, call)
            head.allocs.append(replace(buffer, dims=tuple([_before(earlier, dim) for dim in buffer.dims])))
            self.scope[buffer.name] = head.allocs[-1]
        elif name == "axis.remap":
            self._remap(target, call, head)
        elif name in AXIS_KINDS:
            given = self.arguments(call, ["dom", "binding"], ["dtype"])
            domain, binding = self.read(given["dom"], to_domain), self.read(given["binding"], to_scalar_index)
            start, extent, binding = (_outside(head, earlier, e) for e in (domain.start, domain.extent, binding))
            var = self._variable(self.names(target, 1)[0], Domain(start, extent, domain.types))
            head.axes.append(Axis(var, AXIS_KINDS[name], extent, binding, start))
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
                Axis(self._variable(name, domain), AXIS_LETTERS[letter], domain.extent, binding, domain.start)
            )

    def _describe(self, name: str, call: ast.Call, head: BlockHead, earlier: Sequence[Stmt]) -> None:
        if name == "where":
            condition = self.read(self.arguments(call, ["predicate"])["predicate"], to_scalar_condition)
            head.predicate = build.binary(Op.AND, head.predicate, _outside(head, earlier, condition))
        elif name in ("reads", "writes"):
            args = [arg.value if isinstance(arg, ast.Starred) else arg for arg in call.args]
            regions = [r for arg in args for r in (arg.elts if isinstance(arg, ast.List | ast.Tuple) else [arg])]
            buffers = [base_of(self.buffer(r.value if isinstance(r, ast.Subscript) else r)) for r in regions]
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
