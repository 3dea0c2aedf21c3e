"""Asks z3 whether conditions on indices can hold together."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, TypeAlias

from tir.analysis.answers import PROVED, Proved, Unknown
from tir.analysis.smt import Scope
from tir.ir.build import le
from tir.ir.expr import Const, Expr, Var
from tir.ir.index import Linear, linear, multiplied
from tir.ir.visit import postorder, substitute

PROOF_BUDGET = 3_000_000  # z3's work units, so that the machine's load cannot change an answer.
_TRIAL_SIZES = 2, 19
Model: TypeAlias = dict[Var, int]
Absent: TypeAlias = Sequence[tuple[Sequence[Var], Sequence[Expr]]]
z3_lock = threading.RLock()  # z3 is not thread-safe.
os.register_at_fork(before=z3_lock.acquire, after_in_parent=z3_lock.release, after_in_child=z3_lock.release)


def find_model(conditions: Sequence[Expr], absent: Absent = ()) -> Proved | Model | Unknown:
    """Values within the variables' ranges that meet all `conditions`, or a proof that there are none.

    For each (variables, conditions) in `absent`, no values of those variables may meet those conditions.
    """
    scope = Scope(conditions)
    inner = [Scope(claims, bound, scope) for bound, claims in absent]
    scope.asserted += [f"(not {claim.exists()})" for claim in inner if claim.exact]
    is_linear = all(part.linear for part in (scope, *inner))
    if not is_linear and (model := _at_small_sizes(conditions, absent)):
        return model
    values = solve(scope.script(), bool(absent), is_linear)
    if values is None:
        return PROVED
    if isinstance(values, Unknown):
        return values
    if not scope.exact or not all(claim.exact for claim in inner):
        return Unknown("an index uses arithmetic that the prover does not model")
    return {var: int(values.get(name, var.lo)) for var, name in scope.names.items()}


def _at_small_sizes(conditions: Sequence[Expr], absent: Absent) -> Model | None:
    """With numbers for the sizes that it multiplies, a question is linear, and its model small."""
    nodes = postorder(*conditions, *[claim for _, claims in absent for claim in claims])
    factors = {var for node in nodes for factor in multiplied(node) for var in factor.vars if var.lo > 0}
    sizes = sorted(factors.difference(*[bound for bound, _ in absent]), key=lambda var: var.rank)
    for least in _TRIAL_SIZES if sizes else ():
        chosen = {var: min(max(least + number, var.lo), var.hi) for number, var in enumerate(sizes)}
        values = {var: Const(value, var.dtype) for var, value in chosen.items()}
        fixed = [(bound, [substitute(claim, values) for claim in claims]) for bound, claims in absent]
        if isinstance(model := find_model([substitute(c, values) for c in conditions], fixed), dict):
            return model | chosen
    return None


@lru_cache(maxsize=4096)
def solve(script: str, quantified: bool = False, linear: bool = True) -> dict[str, str] | Unknown | None:
    """The value of each constant in a model of SMT-LIB text, or None if it has no model."""
    import z3

    with z3_lock:
        # In a shared context, earlier questions would change the answer to this one.
        context = z3.Context()
        solver = z3.SolverFor("LIA", context) if quantified and linear else z3.SimpleSolver(context)
        # With `ctrl_c`, z3 would swallow the interrupt and answer unknown.
        solver.set(rlimit=PROOF_BUDGET if linear else PROOF_BUDGET // 10, ctrl_c=False)
        if not linear:
            solver.set("arith.nl.nra", False)  # Its arithmetic on huge numbers is not charged to the budget.
        solver.from_string(script)
        result = _interruptibly(solver)
        if result == z3.unsat:
            return None
        if result == z3.unknown:
            return Unknown("z3 found neither a proof nor a counterexample within its budget")
        model = solver.model()
        values = {d.name(): model[d] for d in model.decls() if d.arity() == 0}
        return {name: v.as_string() if hasattr(v, "as_string") else str(v) for name, v in values.items()}


def _interruptibly(solver: Any) -> Any:
    """Python sees Ctrl-C only between calls of C, so z3 works in a thread while this one waits."""
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(solver.check)
        try:
            return answer.result()
        finally:
            while not answer.done():  # z3 misses an interrupt that comes before it has started.
                solver.ctx.interrupt()
                wait([answer], timeout=0.01)


def small_model(conditions: Sequence[Expr], model: Model) -> Model:
    """A model that a person can check: one near the start of each range, if there is one."""
    for reach in (1, 8, 64):
        near = [le(var, max(var.lo, 0) + reach) for var in model if var.dtype.kind == "index"]
        if isinstance(smaller := find_model([*conditions, *near]), dict):
            return smaller
    return model


def value_in(model: Model, form: Linear) -> int:
    values = {var: Const(model.get(var, var.lo), var.dtype) for var in form.vars}
    return linear(substitute(form.expr, values)).lo
