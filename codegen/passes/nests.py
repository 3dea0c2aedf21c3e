"""What the passes ask about block-free loop nests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import TypeAlias

from tir.analysis.accesses import accesses_in
from tir.analysis.answers import PROVED
from tir.analysis.dependences import race_free
from tir.analysis.strides import step, stride
from tir.codegen.passes.words import as_dot
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import DType
from tir.ir.errors import ProgramError
from tir.ir.expr import LIBRARY_MATH, Apply, Buffer, Expr, Load, Op, Var
from tir.ir.index import Linear, constant, linear
from tir.ir.stmt import Allocate, Block, Body, Check, For, Func, Let, LoopKind, Stmt, Store, cached_fact
from tir.ir.visit import (
    allocated_buffers,
    children,
    free_vars,
    loaded_buffers,
    loads_in,
    map_bodies,
    own_exprs,
    postorder,
    stored_buffers,
)

Pass: TypeAlias = Callable[[Func, Target], Func]

REORDERABLE = "reorderable"  # Annotates a loop along which the reductions below it may take terms in any order.
BORDER = "border"  # Annotates a loop of few iterations, whose code should be small rather than fast.
MASKED = "masked"  # Annotates a vector loop with the lanes of the one masked vector that must cover it.
TYPICAL_SIZE = 256  # Stands for a symbolic extent in estimates.
_MATH = dict.fromkeys((Op.EXP, Op.LOG, Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS, Op.POW, *LIBRARY_MATH), 20)
_WEIGHTS = _MATH | dict.fromkeys((Op.DIV, Op.SQRT, Op.RSQRT, Op.FLOORDIV, Op.FLOORMOD), 4) | {Op.BROADCAST: 0}


def with_body(func: Func, body: Body) -> Func:
    return func if body == func.root.body else replace(func, root=replace(func.root, body=body))


def plain_body(func: Func, step: str) -> Body:
    if func.root.allocs or any(map(_has_block, func.root.body)):
        raise ProgramError(f"pass {step} works on plain loops: run erase_blocks before it")
    return func.root.body


def on_loops(change: Callable[[Body, Target], Body]) -> Pass:
    """Makes a pass of an edit of block-free code."""

    @wraps(change)
    def run(func: Func, target: Target) -> Func:
        return with_body(func, change(plain_body(func, change.__name__), target))

    return run


@cached_fact
def _has_block(stmt: Stmt) -> bool:
    return isinstance(stmt, Block) or any(map(_has_block, children(stmt)))


@cached_fact
def has_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For) or any(map(has_loop, children(stmt)))


def each_loop(body: Body, change: Callable[[For], Body | None]) -> Body:
    """Offers each loop to `change`, outermost first. Where that gives None, the loop stays and those in it are next."""
    result: list[Stmt] = []
    for stmt in body:
        new = change(stmt) if isinstance(stmt, For) else None
        if new is None:
            new = (map_bodies(stmt, lambda inner: each_loop(inner, change)) if has_loop(stmt) else stmt,)
        result += new
    return tuple(result)


def is_innermost(loop: For) -> bool:
    return not any(map(has_loop, loop.body))


def perfect_nest(loop: For) -> list[For]:
    nest = [loop]
    while len(nest[-1].body) == 1 and isinstance(inner := nest[-1].body[0], For):
        nest.append(inner)
    return nest


def nested(loops: Sequence[For], body: Body) -> Body:
    """`loops` around another body, with the first outermost."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def only_store(loop: For) -> Store | None:
    """If the loops that nest perfectly from `loop` hold just one."""
    body = perfect_nest(loop)[-1].body
    return body[0] if len(body) == 1 and isinstance(body[0], Store) else None


@cached_fact
def stores(stmt: Stmt) -> list[Store]:
    return [stmt] if isinstance(stmt, Store) else [store for child in children(stmt) for store in stores(child)]


@cached_fact
def loads(stmt: Stmt) -> list[Load]:
    """The distinct loads anywhere in a statement."""
    inner = [load for child in children(stmt) for load in loads(child)]
    return inner if isinstance(stmt, For) and len(stmt.body) == 1 and not _loads_bounds(stmt) else _own(stmt, inner)


def _loads_bounds(loop: For) -> bool:
    return loop.start.has_load or loop.extent.has_load


def _own(stmt: Stmt, inner: list[Load]) -> list[Load]:
    return list(dict.fromkeys(loads_in(*own_exprs(stmt)) + inner))


def place(store: Store) -> Load:
    return Load(store.buffer, store.indices)


@cached_fact
def places(stmt: Stmt) -> list[Load]:
    """What a statement loads or stores."""
    return list(dict.fromkeys([*map(place, stores(stmt)), *loads(stmt)]))


@cached_fact
def accumulated(loop: For) -> list[Buffer]:
    """The buffers in which each iteration of `loop` updates the same elements."""
    moving = {s.buffer for s in stores(loop) if any(loop.var in i.vars or i.has_load for i in s.indices)}
    return [buffer for buffer in stored_buffers(loop) if buffer not in moving and buffer not in allocated_buffers(loop)]


def is_marked(loop: For) -> bool:
    return loop.kind in (LoopKind.PARALLEL, LoopKind.VECTORIZED)


def carries_nothing(loop: For, buffer: Buffer) -> bool:
    """Do distinct iterations stay off each element of `buffer` that one of them writes?"""
    if buffer in allocated_buffers(loop):
        return True
    group = accesses_in(loop, buffer)
    if any(not access.loops for access in group):  # The loop's own bounds are read from it.
        return False
    return not group or race_free(group, 0, quick=True) is PROVED


@cached_fact
def is_independent(loop: For) -> bool:
    if is_marked(loop):
        return True
    return not accumulated(loop) and all(carries_nothing(loop, buffer) for buffer in stored_buffers(loop))


def may_pass(stmt: Stmt, earlier: Body) -> bool:
    """May `stmt` run before the statements that precede it?"""
    if isinstance(stmt, Check):
        return False
    written, used = stored_buffers(stmt).keys(), stored_buffers(stmt) | loaded_buffers(stmt)
    for other in earlier:
        if isinstance(other, Check) or (isinstance(other, Let) and other.var in free_vars(stmt)):
            return False
        if isinstance(other, Allocate) and other.buffer in used:
            return False
        if not written.isdisjoint(loaded_buffers(other)) or not used.keys().isdisjoint(stored_buffers(other)):
            return False
    return True


def data_nodes(*roots: Expr) -> list[Expr]:
    """The distinct nodes of expressions, without the arithmetic on loop variables."""
    return postorder(*roots, enter=lambda e: e.has_load or e.dtype.kind != "index")


def instructions(node: Expr) -> int:
    """Of one operator or load, without its operands."""
    return _WEIGHTS.get(node.op, 1) if isinstance(node, Apply) else int(isinstance(node, Load))


def is_dot_product(stmt: Stmt) -> bool:
    return isinstance(stmt, Store) and build.is_op(stmt.value, Op.ADD) and as_dot(stmt.value.args[1]) is not None


@cached_fact
def weight(stmt: Stmt) -> int:
    """Roughly how many instructions a statement compiles to."""
    if isinstance(stmt, For):
        return 1 + sum(map(weight, stmt.body))
    if is_dot_product(stmt):
        return 4
    return 1 + sum(map(instructions, data_nodes(*own_exprs(stmt)))) + sum(map(weight, children(stmt)))


def extra_moves(access: Load, var: Var, lanes: int) -> int:
    """The instructions beyond one that a vector of this access takes."""
    if var not in access.vars:
        return 0
    *outer, last = access.indices
    if any(index.has_load and var in index.vars for index in access.indices):
        return lanes
    if any(var in index.vars for index in outer):
        across = stride(access.buffer, list(map(linear, access.indices)), var)
        if across is None or across.terms:
            return lanes
        distance: int | None = across.const
    else:
        distance = step(linear(last), var)
    # A clamp vanishes from the steady state, and a division becomes a shuffle.
    return 1 if distance is None else 0 if distance == 1 else min(2 * abs(distance) - 1, lanes)


def is_lazy(expr: Expr) -> bool:
    """Does its first operand decide whether the others are evaluated?"""
    return isinstance(expr, Apply) and expr.op in (Op.IF_THEN_ELSE, Op.AND, Op.OR)


def eager_args(expr: Expr) -> tuple[Expr, ...]:
    return expr.args[:1] if is_lazy(expr) else expr.args


def eager_loads(roots: Sequence[Expr]) -> list[Load]:
    """Those that are sure to be made."""
    return [e for e in postorder(*roots, enter=lambda e: e.has_load, operands=eager_args) if isinstance(e, Load)]


@cached_fact
def data_types(stmt: Stmt) -> frozenset[DType]:
    own = [e.dtype for e in data_nodes(*own_exprs(stmt)) if e.dtype.kind not in ("index", "bool")]
    return frozenset(own).union(*map(data_types, children(stmt)))


def lanes_for(stmt: Stmt, target: Target) -> int:
    """As many lanes as keep each value in one register. Halves are computed as float32."""
    widths = [max(dtype.bytes, 4) if dtype.is_float else dtype.bytes for dtype in data_types(stmt)]
    return target.vector_bytes // max(widths, default=4)


def has_masks(stmt: Stmt, target: Target) -> bool:
    narrowest = min((dtype.bytes for dtype in data_types(stmt)), default=4)
    return target.is_x86 and (target.vector_bytes == 64 or (target.vector_bytes == 32 and narrowest >= 4))


def has_math(stmt: Stmt) -> bool:
    nodes = data_nodes(*own_exprs(stmt))
    return any(isinstance(node, Apply) and node.op in _MATH for node in nodes) or any(map(has_math, children(stmt)))


def full_extent(loop: For) -> tuple[int, dict[Expr, Expr]] | None:
    """The constant extent that `loop` has away from the edges, and which side each min and max takes there."""
    cases = [(form.const, sides) for form, sides in _cases(linear(loop.extent), {}, 4) if not form.terms]
    return min((case for case in cases if case[0] > 0), key=lambda case: case[0], default=None)


def _cases(form: Linear, sides: dict[Expr, Expr], depth: int) -> list[tuple[Linear, dict[Expr, Expr]]]:
    atom = next((atom for atom in form.terms if is_extreme(atom)), None)
    if atom is None or depth == 0:
        return [(form, sides)]
    c = form.terms[atom]
    rest = form - Linear({atom: c})
    return [case for side in atom.args for case in _cases(rest + linear(side) * c, {**sides, atom: side}, depth - 1)]


def is_extreme(expr: Expr) -> bool:
    return build.is_op(expr, Op.MIN) or build.is_op(expr, Op.MAX)


@cached_fact
def usual_extent(loop: For) -> int:
    """An estimate, for choices that affect only speed."""
    full = full_extent(loop)
    return full[0] if full else min(loop.extent.hi, TYPICAL_SIZE)


def is_zero(form: Linear) -> bool:
    return form == constant(0)
