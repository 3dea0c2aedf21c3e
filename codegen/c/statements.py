"""Writes the body of a kernel as C."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tir.codegen.c.expressions import ExpressionWriter, in_memory
from tir.codegen.c.layout import element_count
from tir.codegen.c.names import Names
from tir.codegen.c.storage import ALIGNMENT, StoragePlan
from tir.codegen.c.syntax import Binds, Code, c_type, call, retyped
from tir.codegen.passes.threads import is_coarse, worth_threads
from tir.ir import build
from tir.ir.dtype import INDEX, DType
from tir.ir.expr import ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, linear
from tir.ir.stmt import Allocate, Body, Check, For, If, Let, LoopKind, Stmt, Store
from tir.ir.visit import map_own_exprs, own_exprs, postorder, walk

FIRST_CHECK_STATUS = 3
_MAX_UNROLL = 16
_WIDE_VECTOR = 32  # Bytes. Loads of these often cross a cache line.
_MAX_NESTING = 60  # clang stops at 256 levels of brackets, and an operator may take several.
_PART_NODES = 60
_LAZY = (Op.IF_THEN_ELSE, Op.AND, Op.OR)


class StatementWriter:
    def __init__(self, expressions: ExpressionWriter, names: Names, plan: StoragePlan) -> None:
        self.lines: list[str] = []
        self.checks: dict[str, int] = {}  # The status that each message is reported as.
        self.is_parallel = False
        self._expressions, self._names, self._plan = expressions, names, plan
        self._depth = 1
        self._in_parallel = False
        self._label = ""  # Ends an iteration of the parallel loop.

    def body(self, body: Body) -> None:
        for stmt in body:
            self._statement(self._in_parts(stmt))

    def _in_parts(self, stmt: Stmt) -> Stmt:
        """The statement, once parts of its deepest and largest expressions have been written as variables."""
        if not any(map(_is_large, own_exprs(stmt))):
            return stmt
        parts: dict[Expr, Expr] = {}
        return map_own_exprs(stmt, lambda expr: self._shrunk(expr, parts) if _is_large(expr) else expr)

    def _shrunk(self, root: Expr, parts: dict[Expr, Expr]) -> Expr:
        def part(expr: Expr) -> Expr:
            if expr not in parts:
                parts[expr] = self._branched(expr, parts) if _is_repetitive(expr) else expr
            return parts[expr]

        for expr in list(postorder(root, enter=lambda e: e not in parts and not _branches(e))):
            new = build.with_args(expr, tuple(map(part, expr.args)))
            may_be_masked = isinstance(new, Load) and new.dtype.lanes > 1
            if (new.depth >= _MAX_NESTING or new.nodes >= _PART_NODES) and not may_be_masked:
                self._let(let := Let(Var("part", new.dtype, new.lo, new.hi), new))
                new = let.var
            parts[expr] = new
        return part(root)

    def _branched(self, choice: Expr, parts: dict[Expr, Expr]) -> Var:
        """A choice between vectors as an `if`, in whose sides parts can be named."""
        condition, dtype = self._shrunk(choice.args[0], parts), choice.dtype
        held = retyped(dtype, "int") if dtype.kind in ("bool", "index") else dtype
        result, name = Var("chosen", dtype, choice.lo, choice.hi), self._names.fresh("chosen")
        self._line(f"{c_type(held)} {name};")
        for opening, side in zip((f"if ({self._text(condition)}) {{", "} else {"), choice.args[1:]):
            self._line(opening)
            with self._indented():
                value = self._expressions.held_as(self._shrunk(side, dict(parts)), held)
                self._line(f"{name} = {value.text};")
        self._line("}")
        self._expressions.bind(result, Code(name, held))
        return result

    def _statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Store):
            self._line(self._expressions.store(stmt))
        elif isinstance(stmt, Let):
            self._let(stmt)
        elif isinstance(stmt, For):
            self._loop(stmt)
        elif isinstance(stmt, If):
            self._if(stmt)
        elif isinstance(stmt, Allocate):
            self._allocate(stmt.buffer)
        else:
            assert isinstance(stmt, Check), "lowering leaves no blocks"
            self._check(stmt)

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _text(self, value: Expr | Linear) -> str:
        return self._expressions.code(value.expr if isinstance(value, Linear) else value).text

    @contextmanager
    def _indented(self) -> Iterator[None]:
        self._depth += 1
        with self._names.scope():
            yield
        self._depth -= 1

    def _let(self, let: Let) -> None:
        value, name = self._expressions.code(let.value), self._names.fresh(let.var.name)
        if isinstance(let.value, Load) and value.dtype.bytes * value.dtype.lanes >= _WIDE_VECTOR:
            value = call("once", value)
        self._expressions.bind(let.var, Code(name, value.dtype))
        self._line(f"const {c_type(value.dtype)} {name} = {value.text};")

    def _if(self, stmt: If) -> None:
        if stmt.condition.dtype.lanes > 1:
            for store in stmt.body:
                store = self._in_parts(store)
                assert isinstance(store, Store), "a mask covers only stores"
                self._line(self._expressions.store(store, mask=stmt.condition))
            return
        self._line(f"if ({self._text(stmt.condition)}) {{")
        with self._indented():
            self.body(stmt.body)
        if stmt.orelse:
            self._line("} else {")
            with self._indented():
                self.body(stmt.orelse)
        self._line("}")

    def _check(self, check: Check) -> None:
        status = self.checks.setdefault(check.message, FIRST_CHECK_STATUS + len(self.checks))
        leave = f"{{ status = {status}; goto {self._label}; }}" if self._in_parallel else f"return {status};"
        self._line(f"if ({self._text(build.negate(check.condition))}) {leave}")

    def _loop(self, loop: For) -> None:
        if loop.kind is LoopKind.PARALLEL and not self._in_parallel:
            self._parallel_loop(loop)
            return
        end = linear(loop.end).expr
        if end.has_load:  # The body may store to what it reads.
            let = Let(Var(f"{loop.var.name}_end"), end)
            self._let(let)
            end = let.var
        if loop.kind is LoopKind.VECTORIZED and all(map(self._suits_simd, walk(*loop.body))):
            self._line("#pragma omp simd")
        elif loop.kind is LoopKind.UNROLLED and loop.length:
            self._line(f"#pragma GCC unroll {min(loop.length, _MAX_UNROLL)}")
        with self._for(loop, end):
            self.body(loop.body)

    def _suits_simd(self, stmt: Stmt) -> bool:
        """The lanes may not leave early, start threads or share a temporary."""
        if isinstance(stmt, Allocate):
            return stmt.buffer in self._plan.registers
        return not isinstance(stmt, Check) and not (isinstance(stmt, For) and stmt.kind is not LoopKind.SERIAL)

    @contextmanager
    def _for(self, loop: For, end: Expr) -> Iterator[None]:
        start, bound = self._text(loop.start), self._expressions.code(end).at(Binds.SUM)
        with self._names.scope():
            name = self._names.fresh(loop.var.name)
            self._expressions.bind(loop.var, Code(name, INDEX))
            self._line(f"for (int64_t {name} = {start}; {name} < {bound}; {name}++) {{")
            with self._indented():
                yield
        self._line("}")

    def _parallel_loop(self, loop: For) -> None:
        inside = list(walk(*loop.body))
        can_fail = any(isinstance(stmt, Check) for stmt in inside)
        self.is_parallel = self._in_parallel = True
        self._label = f"next_{len(self.lines)}"
        sharing = " schedule(dynamic)" * is_coarse(loop)
        enough_work = worth_threads(loop)
        condition = "" if isinstance(enough_work, Const) else f" if ({self._text(enough_work)})"
        self._line(f"#pragma omp parallel for{sharing}{condition}{' reduction(max : status)' * can_fail}")
        with self._for(loop, linear(loop.end).expr):  # OpenMP evaluates the bounds once.
            if any(isinstance(stmt, Allocate) and stmt.buffer in self._plan.offsets for stmt in inside):
                own = build.add(self._plan.shared_bytes.expr, build.mul(self._thread(), self._plan.thread_bytes.expr))
                self._line(f"char *scratch = memory + {self._expressions.code(own).at(Binds.SUM)};")
            self.body(loop.body)
            if can_fail:
                self._line(f"{self._label}:;")
        self._in_parallel = False
        if can_fail:
            self._line("if (status) return status;")

    def _thread(self) -> Var:
        thread = Var("thread")
        self._expressions.bind(thread, Code("(int64_t)omp_get_thread_num()", INDEX, Binds.PREFIX))
        return thread

    def _allocate(self, buffer: Buffer) -> None:
        writer, element = self._expressions, c_type(buffer.dtype)
        if buffer in writer.arrays or buffer in writer.registers:
            writer.forget()
        if pieces := self._plan.registers.get(buffer):
            self._declare_variables(buffer, pieces)
            return
        name = writer.arrays[buffer] = self._names.fresh(buffer.name)
        if (offset := self._plan.offsets.get(buffer)) is not None:
            base = "scratch" if self._in_parallel else "memory"
            start = base if offset.expr is ZERO else f"({base} + {writer.code(offset.expr).at(Binds.SUM)})"
            self._line(f"{element} *{name} = ({element} *){start};")
        else:
            count = max(element_count(buffer).const, 1)
            self._line(f"_Alignas({ALIGNMENT}) {element} {name}[{count}]{self._first(buffer)};")

    def _first(self, buffer: Buffer) -> str:
        return " = {0}" * (buffer in self._plan.windows)

    def _declare_variables(self, buffer: Buffer, pieces: dict[int, int]) -> None:
        variables: dict[int, Code] = {}
        by_type: dict[DType, list[str]] = {}
        for number, (offset, lanes) in enumerate(pieces.items()):
            name = self._names.fresh(buffer.name if len(pieces) == 1 else f"{buffer.name}_{number}")
            variables[offset] = Code(name, in_memory(buffer.dtype.with_lanes(lanes)))
            by_type.setdefault(variables[offset].dtype, []).append(name + self._first(buffer))
        self._expressions.registers[buffer] = variables
        for dtype, names in by_type.items():
            for start in range(0, len(names), 6):
                self._line(f"{c_type(dtype)} {', '.join(names[start : start + 6])};")


def _is_large(expr: Expr) -> bool:
    return expr.depth > _MAX_NESTING or expr.nodes > 10 * _PART_NODES


def _branches(expr: Expr) -> bool:
    """May its C skip a load? With a vector for a condition, both sides are computed."""
    return isinstance(expr, Apply) and expr.op in _LAZY and expr.has_load and expr.args[0].dtype.lanes == 1


def _is_repetitive(expr: Expr) -> bool:
    """Each load under a mask repeats that mask, and so nested masks grow exponentially as text."""
    return expr.dtype.lanes > 1 and expr.nodes > 10 * _PART_NODES and expr.nodes > 4 * len(list(postorder(expr)))
