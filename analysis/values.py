"""Proves identities between values: over the reals for floats, and with wrapping for integers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from tir.analysis.answers import PROVED, Answer, Unknown
from tir.analysis.solver import solve, z3_lock
from tir.ir import build
from tir.ir.dtype import INDEX, DType
from tir.ir.errors import Counterexample
from tir.ir.expr import Apply, Const, Expr, Op, Var
from tir.ir.visit import postorder

_MAX_OPERATIONS = 200
_INFINITY = 10**400  # A real beyond every float.
_PLAIN: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
}
_PLAIN |= {Op.EQ: operator.eq, Op.NE: operator.ne, Op.DIV: operator.truediv}
_BITWISE = {Op.BIT_AND: operator.and_, Op.BIT_OR: operator.or_, Op.BIT_XOR: operator.xor}


def always_equal(left: Sequence[Expr], right: Sequence[Expr], claim: str) -> Answer:
    """Does each of `left` equal its partner for all values of the variables? `claim` says so in words."""
    if all(a is b for a, b in zip(left, right)):
        return PROVED
    import z3

    nodes = postorder(*left, *right)
    with z3_lock:
        terms: dict[Expr, Any] = {}
        exact, facts = True, []
        for number, node in enumerate(nodes):
            args = [terms[arg] for arg in node.args]
            term = _term(node, args, number)
            if term is None:
                exact = False
                name = f"{node.op.name if isinstance(node, Apply) else number}_{node.dtype}"
                term = z3.Function(name, *[arg.sort() for arg in args], _sort(node.dtype))(*args)
            elif isinstance(node, Var) and node.dtype.is_float:
                facts += [term > -_INFINITY, term < _INFINITY]
            terms[node] = term
        question = z3.SimpleSolver()
        question.add(*facts, z3.Or([terms[a] != terms[b] for a, b in zip(left, right)]))
        script = question.sexpr()
    model = solve(script, linear=not any(map(_is_nonlinear, nodes)))
    if model is None:
        return PROVED
    if isinstance(model, Unknown) or not exact:
        return Unknown(f"z3 could not show that {claim}")
    values = [(var, model.get(f"v{number}", "0")) for number, var in enumerate(nodes) if isinstance(var, Var)]
    shown = ", ".join(f"{v.name}={build.const(int(x), v.dtype).lo if v.dtype.is_integer else x}" for v, x in values)
    return Counterexample(f"it is not true that {claim}: try {shown}")


def same_integers(a: Expr, b: Expr) -> bool:
    """Are two integer formulas equal whatever their loads and indices give?"""

    def is_operation(node: Expr) -> bool:
        return isinstance(node, Apply) and all(arg.dtype is not INDEX and not arg.dtype.is_float for arg in node.args)

    operations = postorder(a, b, enter=is_operation)
    if not operations or len(operations) > _MAX_OPERATIONS or a.dtype.is_float or a.dtype is INDEX:
        return False
    known: dict[Expr, Expr] = {}
    for leaf in (a, b, *[arg for node in operations for arg in node.args]):
        if not is_operation(leaf):
            known.setdefault(leaf, leaf if isinstance(leaf, Const) else Var("value", leaf.dtype))
    for node in operations:
        if node.dtype.is_float or node.dtype is INDEX:
            return False
        known[node] = build.with_args(node, tuple(known[arg] for arg in node.args))
    return always_equal([known[a]], [known[b]], "they are equal") is PROVED


def _is_nonlinear(node: Expr) -> bool:
    return (
        node.dtype.is_float
        and (build.is_op(node, Op.MUL) or build.is_op(node, Op.DIV))
        and all(arg.vars for arg in node.args)
    )


def _sort(dtype: DType) -> Any:
    import z3

    return z3.RealSort() if dtype.is_float else z3.BitVecSort(dtype.bits) if dtype.is_integer else z3.BoolSort()


def _term(node: Expr, args: list[Any], number: int) -> Any:
    """z3's term for one node, or None where it has none."""
    import z3

    dtype = node.dtype
    if isinstance(node, Var):
        return z3.Const(f"v{number}", _sort(dtype))
    if isinstance(node, Const):
        if not dtype.is_float:
            return z3.BitVecVal(node.lo, dtype.bits) if dtype.is_integer else z3.BoolVal(bool(node.lo))
        if math.isnan(node.value):
            return None
        finite = Fraction(node.value) if math.isfinite(node.value) else _INFINITY * (1 if node.value > 0 else -1)
        return z3.RealVal(str(finite))
    if not isinstance(node, Apply):
        return None
    op, source = node.op, node.args[-1].dtype
    if op is Op.SELECT or op is Op.IF_THEN_ELSE:
        return z3.If(*args)
    if op in _PLAIN:
        return _PLAIN[op](*args)
    if source.kind == "bool":
        logic = {Op.AND: z3.And, Op.BIT_AND: z3.And, Op.MIN: z3.And, Op.NOT: z3.Not, Op.BIT_XOR: z3.Xor}
        logic |= {Op.OR: z3.Or, Op.BIT_OR: z3.Or, Op.MAX: z3.Or}
        return logic[op](*args) if op in logic else None
    if op in _BITWISE:
        return _BITWISE[op](*args)
    if op is Op.SHL or op is Op.SHR:
        shift = operator.lshift if op is Op.SHL else z3.LShR if source.kind == "uint" else operator.rshift
        return shift(args[0], args[1] & (source.bits - 1))
    less = z3.ULT if source.kind == "uint" else operator.lt
    if op is Op.LT or op is Op.LE:
        return less(*args) if op is Op.LT else z3.Not(less(*reversed(args)))
    if op is Op.MIN or op is Op.MAX:
        return z3.If(less(*args), *(args if op is Op.MIN else reversed(args)))
    if op is Op.CAST and source.is_integer and dtype.is_integer:
        if dtype.bits <= source.bits:
            return z3.Extract(dtype.bits - 1, 0, args[0])
        return (z3.ZeroExt if source.kind == "uint" else z3.SignExt)(dtype.bits - source.bits, args[0])
    return None
