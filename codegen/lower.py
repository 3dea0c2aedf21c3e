"""Lowering: a list of named IR-to-IR passes from a scheduled program to what the C emitter takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeAlias

from tir.ir.build import all_of, eq
from tir.ir.errors import ProgramError
from tir.ir.expr import TRUE
from tir.ir.index import simplify
from tir.ir.stmt import Allocate, AxisKind, Block, Body, For, Func, If, LoopKind, Stmt
from tir.ir.visit import map_exprs, substitute_in, transform

if TYPE_CHECKING:
    from tir.codegen.target import Target

Pass: TypeAlias = "Callable[[Func, Target], Func]"


class HasFunc(Protocol):
    @property
    def func(self) -> Func: ...


def erase_blocks(func: Func, target: Target) -> Func:
    def rule(stmt: Stmt) -> Stmt | Body | None:
        if isinstance(stmt, For):
            return replace(stmt, kind=LoopKind.SERIAL)
        if not isinstance(stmt, Block):
            return None
        first = all_of(eq(axis.var, axis.start) for axis in stmt.axes_of(AxisKind.REDUCE))
        body = (*map(Allocate, stmt.allocs), *((If(first, stmt.init),) if stmt.init else ()), *stmt.body)
        body = substitute_in(body, {axis.var: axis.binding for axis in stmt.axes})
        return body if stmt.predicate is TRUE else If(stmt.predicate, body)

    return replace(func, root=Block("root", (), map_exprs(transform((func.root,), rule), simplify)))


PASSES: dict[str, Pass] = {"erase_blocks": erase_blocks}


def lower(
    program: Func | HasFunc,
    target: Target | None = None,
    passes: Sequence[str] | None = None,
    dump: Callable[[str, Func], None] | None = None,
) -> Func:
    """Runs `passes`, by default all of them. `dump` is given each one's name and result."""
    func = program if isinstance(program, Func) else program.func
    for name in PASSES if passes is None else passes:
        if name not in PASSES:
            raise ProgramError(f"there is no pass named {name!r}; the passes are {', '.join(PASSES)}")
        func = PASSES[name](func, target)  # type: ignore[arg-type]
        if dump:
            dump(name, func)
    return func
