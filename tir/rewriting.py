"""What a rewrite of one's own is made of: the IR's nodes, ways to rebuild them, and registration."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from tir.codegen.lower import register_pass
from tir.codegen.passes.nests import with_body
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.stmt import Axis, AxisKind, Block, For, Func, If, Let, LoopKind, Stmt, Store, loop_var
from tir.ir.visit import clone, map_exprs, postorder, rewrite, substitute, substitute_in, transform, walk
from tir.postproc import DEFAULTS, Postproc
from tir.schedule.schedule import Schedule
from tir.schedule.site import find_block, find_loop
from tir.schedule.state import primitive
from tir.schedule.step import BlockRef, LoopRef
from tir.verification import verify

__all__ = [
    "Apply", "Buffer", "Const", "Expr", "Load", "Op", "Var",
    "Axis", "AxisKind", "Block", "For", "Func", "If", "Let", "LoopKind", "Stmt", "Store",
    "build", "clone", "loop_var", "postorder", "substitute", "substitute_in", "walk",
    "rewrite_expressions", "rewrite_statements",
    "BlockRef", "LoopRef", "find_block", "find_loop",
    "Postproc", "register_pass", "register_postproc", "register_primitive",
]  # fmt: skip

P = ParamSpec("P")
_registered: set[str] = set()


def rewrite_statements(func: Func, rule: Callable[[Stmt], Stmt | tuple[Stmt, ...] | None]) -> Func:
    """Applies `rule` from the inside out. It gives a statement's replacement, several, or None to keep it."""
    return with_body(func, transform(func.root.body, rule))


def rewrite_expressions(func: Func, rule: Callable[[Expr], Expr | None]) -> Func:
    """Applies `rule` to each node from the leaves up. It gives the replacement, or None to keep the node."""
    return with_body(func, map_exprs(func.root.body, lambda expr: rewrite(expr, rule)))


def register_primitive(
    edit: Callable[Concatenate[Func, P], Func | tuple[Func, Any]],
) -> Callable[Concatenate[Func, P], Func | tuple[Func, Any]]:
    """Makes `edit(func, ...)` a traced method of Schedule. Each use is proved with `tir.verify`, or refused.

    `edit` returns the new function, or that and the handles that the step gives.
    """
    name = edit.__name__
    if hasattr(Schedule, name) and name not in _registered:
        raise ScheduleError(f"Schedule already has a method named {name}")

    @wraps(edit)
    def proved(func: Func, /, *args: P.args, **kwargs: P.kwargs) -> tuple[Func, Any]:
        result = edit(func, *args, **kwargs)
        after, outputs = result if isinstance(result, tuple) else (result, None)
        try:
            verify(func, after)
        except ScheduleError as error:
            raise ScheduleError(f"cannot {name}: {error}", error.counterexample) from None
        return after, outputs

    setattr(Schedule, name, primitive(proved))
    _registered.add(name)  # A notebook's cell may be run again.
    return edit


def register_postproc(kind: type[Postproc]) -> type[Postproc]:
    """Makes `tir.postproc.apply` run one of `kind` after the others."""
    DEFAULTS[:] = [postproc for postproc in DEFAULTS if type(postproc).__qualname__ != kind.__qualname__] + [kind()]
    return kind
