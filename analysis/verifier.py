"""Checks a whole program before it is built: bounds, claims made in the text, and unwritten temporaries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tir.analysis.accesses import Access, accesses, guarded_loads
from tir.analysis.answers import PROVED
from tir.analysis.bounds import holds
from tir.analysis.context import Context, depends_on_data
from tir.analysis.dependences import independent
from tir.analysis.levels import level_holds
from tir.analysis.solver import Model, find_model, small_model, value_in
from tir.analysis.sources import self_contained
from tir.analysis.unwritten import reaches_output
from tir.ir import build
from tir.ir.dtype import INDEX, INT32
from tir.ir.errors import Counterexample, ProgramError
from tir.ir.expr import FALSE, Buffer, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import Axis, Block, For, Func, LoopKind, Scalar, Stmt, Store, cached_fact
from tir.ir.visit import allocated_buffers, changes_in, postorder

_HUGE_SIZE = 1 << 15


@dataclass(frozen=True)
class Obligations:
    """What lowering must still do to make the program safe."""

    checked: dict[Stmt, list[Load | Store]]  # Accesses to check at run time, by the statement that holds them.
    zeroed: list[Buffer]  # Temporaries that must start as zeros.
    doubted: dict[Stmt, Expr]  # By block, that its axes are in their domains, where only a run can tell.


@cached_fact
def verify_program(func: Func) -> Obligations:
    """Raises ProgramError for an access out of bounds, a false claim, or an unwritten value that reaches an output."""
    checked: dict[Stmt, list[Load | Store]] = {}
    doubted: dict[Stmt, Expr] = {}
    given = {param.var for param in func.params if isinstance(param, Scalar)}.difference(func.sizes)
    for stmt, context in statements(func.root, Context()):
        if isinstance(stmt, For) and stmt.kind in (LoopKind.PARALLEL, LoopKind.VECTORIZED):
            if (answer := independent(func, stmt)) is not PROVED:
                raise ProgramError(f"loop {stmt.var.name} is marked {stmt.kind.value}, but {answer}")
        elif isinstance(stmt, Block):
            if open_claims := list(_unproved_domains(stmt, context)):
                doubted[stmt] = build.any_of([build.negate(stmt.predicate), build.all_of(open_claims)])
            if stmt.storage and (answer := level_holds(func, stmt)) is not PROVED:
                raise ProgramError(f"block {stmt.name} has a storage level, but {answer}")
        stores: list[tuple[Load | Store, tuple[Expr, ...]]] = [(stmt, ())] if isinstance(stmt, Store) else []
        for node, conditions in guarded_loads(stmt) + stores:
            if not _in_bounds(node, context, conditions, given) and node not in checked.setdefault(stmt, []):
                checked[stmt].append(node)
    return Obligations(checked, [b for b in allocated_buffers(func.root) if _may_be_unwritten(func, b)], doubted)


def statements(stmt: Stmt, context: Context) -> Iterator[tuple[Stmt, Context]]:
    """Each statement that can run, in program order, with its context."""
    pending = [(stmt, context)]
    while pending:
        stmt, context = pending.pop()
        if FALSE not in context.guards:
            yield stmt, context
            pending += reversed(list(context.children_of(stmt)))


def _place(context: Context, model: Model) -> str:
    values = ", ".join(f"{var.name}={value}" for var, value in model.items())
    named = [block.name for block in context.blocks[1:]]
    return (f" in block {named[-1]}" if named else "") + (f" when {values}" if values else "")


def _violation(claim: Expr, context: Context) -> Model | bool:
    """False if `claim` is proved here; else values that break it, or True if none are known."""
    if holds(claim, context.guards, quick=True):
        return False
    conditions = [*context.guards, build.negate(claim)]
    model = find_model(conditions)
    return small_model(conditions, model) if isinstance(model, dict) else model is not PROVED


def _unproved_domains(block: Block, outer: Context) -> Iterator[Expr]:
    """Index arithmetic trusts an axis to stay in its domain."""
    context = None
    for axis in block.axes:
        if axis.start.hi <= axis.binding.lo and axis.binding.hi < axis.start.lo + axis.extent.lo:
            continue
        if any(_spans(loop, axis) for loop in outer.loops):
            continue
        context = context or outer.in_block(block)
        value, start, end = map(context.resolve, (axis.var, axis.start, axis.end))
        if axis.binding.has_load and (axis.var.lo, axis.var.hi) == (INDEX.lo, INDEX.hi):
            continue
        model = _violation(build.all_of([build.le(start, value), build.lt(value, end)]), context)
        if model is False:
            continue
        if model is True or not context.certain or any(map(depends_on_data, (value, start, end))):
            yield build.all_of([build.le(axis.start, axis.binding), build.lt(axis.binding, axis.end)])
        else:
            found = f"{value_in(model, linear(value))}{_place(context, model)}"
            raise ProgramError(f"axis {axis.var.name} of block {block.name} is {found}, outside [{start!r}, {end!r})")


def _spans(loop: For, axis: Axis) -> bool:
    """Is the axis the loop's variable, with the loop's bounds? They may be read from memory that it leaves alone."""
    same = loop.var is axis.binding and (loop.start, loop.extent) == (axis.start, axis.extent)
    return same and not changes_in(loop, loop.end)


def _in_bounds(node: Load | Store, context: Context, conditions: tuple[Expr, ...], given: set[Var]) -> bool:
    """False if only a check at run time can tell."""
    buffer, proved = node.buffer, True
    for number, (written, dim) in enumerate(zip(node.indices, buffer.dims)):
        if written.lo >= 0 and written.hi < dim.lo:
            continue
        if written.dtype is not INDEX:
            return False
        where = context.assuming(*conditions)
        index = where.resolve(written)
        model = _violation(build.all_of([build.le(0, index), build.lt(index, where.resolve(dim))]), where)
        if model is False:
            continue
        unsure = depends_on_data(index) or not where.certain
        if model is True or unsure or not given.isdisjoint(model) or _wraps_at_huge_sizes(index, model):
            proved = False
            continue
        element = ", ".join(str(value_in(model, linear(where.resolve(i)))) for i in node.indices)
        verb = "write to" if isinstance(node, Store) else "read of"
        raise ProgramError(
            f"the {verb} {buffer.name}[{element}]{_place(where, model)} is out of bounds: "
            f"dimension {number} has extent {dim!r}"
        )
    return proved


def _wraps_at_huge_sizes(index: Expr, model: Model) -> bool:
    """An int32 such as `n * m` may wrap at sizes that few users have, which is no reason to refuse the others."""
    casts = [node.args[0] for node in postorder(index) if build.is_op(node, Op.CAST) and node.dtype is INT32]
    wraps = any(exact.dtype is INDEX and abs(value_in(model, linear(exact))) > INT32.hi for exact in casts)
    return wraps and max(model.values(), default=0) > _HUGE_SIZE


def _may_be_unwritten(func: Func, buffer: Buffer) -> bool:
    group: list[Access] = accesses(func, buffer)
    answer = self_contained(group, _allocation_depth(buffer, group))
    if isinstance(answer, Counterexample) and reaches_output(func, buffer):
        raise ProgramError(f"temporary {buffer.name} is used before it is written: {answer}")
    return answer is not PROVED


def _allocation_depth(buffer: Buffer, group: list[Access]) -> int:
    return sum(buffer in allocated_buffers(loop) for loop in group[0].loops) if group else 0
