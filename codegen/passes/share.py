"""Computes a value once: outside the innermost loop if that does not change it, else before its first use."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Collection
from dataclasses import replace

from tir.codegen.passes.nests import has_loop, is_innermost, is_lazy, on_loops
from tir.codegen.passes.words import as_dot
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import Apply, Buffer, Expr, Load, Op, Var
from tir.ir.stmt import Body, Check, For, If, Let, Stmt, Store
from tir.ir.visit import (
    allocated_buffers,
    free_vars,
    loads_in,
    map_bodies,
    map_own_exprs,
    own_exprs,
    postorder,
    stored_buffers,
)

_LARGE_OPERAND = 100  # Nodes.


def _eager_nodes(*roots: Expr) -> list[Expr]:
    """The nodes on data that are sure to be evaluated, operands first."""
    return postorder(*roots, enter=lambda e: e.has_load or (e.args and e.dtype.kind != "index"), operands=_eager_args)


def _eager_args(expr: Expr) -> tuple[Expr, ...]:
    """Both sides of a choice between vectors are computed, but for a masked load."""
    if dot := as_dot(expr):  # The emitter must find it whole. It uses each word more than once.
        return dot.a, dot.b, dot.a, dot.b
    if not is_lazy(expr) or not expr.has_load:
        return expr.args
    if expr.args[0].dtype.lanes == 1:
        return expr.args[:1]
    return expr.args[::2] if build.is_op(expr, Op.IF_THEN_ELSE) and isinstance(expr.args[1], Load) else expr.args


def _evaluated(stmt: Stmt) -> tuple[Expr, ...]:
    """What a statement is sure to evaluate. A masked store computes its value in all lanes."""
    if isinstance(stmt, If) and stmt.condition.dtype.lanes > 1:
        return (stmt.condition, *own_exprs(stmt.body[0]))
    return own_exprs(stmt) if isinstance(stmt, Store | Let) else ()


def _changed(stmt: Stmt, change: dict[Expr, Expr]) -> Stmt:
    if isinstance(stmt, If):
        stmt = replace(stmt, body=(_changed(stmt.body[0], change),))
    return map_own_exprs(stmt, lambda expr: change.get(expr, expr))


def _reading(nodes: list[Expr], buffers: Collection[Buffer]) -> set[Expr]:
    """Those of `nodes` that may load from `buffers`."""
    found = set[Expr]()
    for expr in nodes:
        own = [expr] if isinstance(expr, Load) else [] if _eager_args(expr) is expr.args else loads_in(expr)
        if not found.isdisjoint(expr.args) or any(load.buffer in buffers for load in own):
            found.add(expr)
    return found


def _is_worth_a_name(expr: Expr) -> bool:
    if isinstance(expr, Load):
        return expr.buffer.scope != "register"
    if isinstance(expr, Apply) and expr.op is Op.BROADCAST:
        return _is_worth_a_name(expr.args[0])
    return expr.has_load or (bool(expr.vars) and (expr.dtype.is_float or expr.dtype.lanes > 1))


def _name(expr: Expr) -> Var:
    load = (
        expr.args[0]
        if build.is_op(expr, Op.BROADCAST)
        else expr.args[1]
        if build.is_op(expr, Op.IF_THEN_ELSE)
        else expr
    )
    name = load.buffer.name.lower() if isinstance(load, Load) else "mask" if expr.dtype.kind == "bool" else "t"
    return Var(name, expr.dtype, expr.lo, expr.hi)


def _reusing(root: Expr, known: dict[Expr, Expr]) -> Expr:
    """An operand that may not be evaluated gets no names of its own, but uses those of the masks around it."""
    if root.nodes < _LARGE_OPERAND:
        return root
    rebuilt: ChainMap[Expr, Expr] = ChainMap({}, known)
    for expr in postorder(root, enter=lambda e: e not in known):
        rebuilt[expr] = build.with_args(expr, tuple([rebuilt[arg] for arg in expr.args]))
    return rebuilt[root]


def _rebuilt(expr: Expr, known: dict[Expr, Expr]) -> Expr:
    if dot := as_dot(expr):
        return dot._replace(a=known.get(dot.a, dot.a), b=known.get(dot.b, dot.b)).expr
    eager = _eager_args(expr)
    return build.with_args(expr, tuple([known.get(a, a) if a in eager else _reusing(a, known) for a in expr.args]))


def _with_names(nodes: list[Expr], named: Collection[Expr], known: dict[Expr, Expr]) -> list[Stmt]:
    """Rebuilds `nodes` into `known`, and gives the lets of those that are `named`."""
    lets: list[Stmt] = []
    for expr in nodes:
        if expr not in known:
            known[expr] = value = _rebuilt(expr, known)
            if expr in named:
                known[expr] = var = _name(expr)
                lets.append(Let(var, value))
    return lets


@on_loops
def share_values(body: Body, target: Target) -> Body:
    return _shared(body, target)


def _shared(body: Body, target: Target) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and is_innermost(stmt):
            result += _hoisted(stmt, target)
        elif has_loop(stmt) or (isinstance(stmt, If) and not _evaluated(stmt)):
            result.append(map_bodies(stmt, lambda inner: _shared(inner, target)))
        else:
            result.append(stmt)
    return _without_repeats(tuple(result))


def _hoisted(loop: For, target: Target) -> Body:
    plain = loop.body[: next((n for n, stmt in enumerate(loop.body) if isinstance(stmt, Check)), len(loop.body))]
    roots = [expr for stmt in plain for expr in _evaluated(stmt)]
    nodes, known = _eager_nodes(*roots), free_vars(loop)
    changing = _reading(nodes, stored_buffers(loop) | allocated_buffers(loop))
    changing.update(expr for expr in nodes if not expr.vars <= known)
    operands = [arg for expr in nodes if expr in changing for arg in _eager_args(expr)]
    # The compiler hoists pure arithmetic itself, but cannot always tell that a store leaves a load alone.
    fixed = [e for e in dict.fromkeys(operands + roots) if e.has_load and e not in changing and _is_worth_a_name(e)]
    if not fixed or len(fixed) > target.registers:
        return (replace(loop, body=_shared(loop.body, target)),)
    names: dict[Expr, Expr] = {expr: _name(expr) for expr in fixed}
    lets = _without_repeats(tuple(Let(var, expr) for expr, var in names.items() if isinstance(var, Var)))
    _with_names(nodes, (), names)
    body = (*[_changed(stmt, names) if _evaluated(stmt) else stmt for stmt in plain], *loop.body[len(plain) :])
    nest = (*lets, replace(loop, body=_shared(body, target)))
    return nest if loop.extent.lo > 0 else (If(build.lt(0, loop.extent), nest),)


def _without_repeats(body: Body) -> Body:
    """A value that loads what this body stores is shared only within one statement."""
    each = [_eager_nodes(*_evaluated(stmt)) for stmt in body]
    nodes = list(dict.fromkeys(expr for own in each for expr in own))
    if not nodes:
        return body
    unstable = _reading(nodes, {buffer for stmt in body for buffer in stored_buffers(stmt)})
    uses = Counter(arg for expr in nodes if expr not in unstable for arg in _eager_args(expr))
    local = []
    for stmt, own in zip(body, each):
        here = Counter([*_evaluated(stmt), *[arg for expr in own if expr in unstable for arg in _eager_args(expr)]])
        local.append({expr for expr, count in here.items() if count > 1 and expr in unstable})
        uses.update({expr: count for expr, count in here.items() if expr not in unstable})
    repeated = {expr for expr in nodes if uses[expr] > 1 and _is_worth_a_name(expr)}
    if not repeated and not any(local):
        return body
    result: list[Stmt] = []
    known: dict[Expr, Expr] = {}
    for stmt, own, named in zip(body, each, local):
        result += _with_names(own, repeated.union(filter(_is_worth_a_name, named)) if named else repeated, known)
        result.append(_changed(stmt, known) if own else stmt)
        for expr in unstable.intersection(own):
            del known[expr]
    return tuple(result)
