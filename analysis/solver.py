"""Asks z3 whether conditions on indices can hold together."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias

from tir.analysis.answers import PROVED, Proved, Unknown
from tir.analysis.smt import Scope
from tir.ir.build import le
from tir.ir.expr import Const, Expr, Var
from tir.ir.index import Linear, linear
from tir.ir.visit import substitute

PROOF_BUDGET = 3_000_000  # z3's work units, so that the machine's load cannot change an answer.
Model: TypeAlias = dict[Var, int]
_lock = threading.RLock()  # z3's context is not thread-safe.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def budgeted_solver(logic: str | None = None) -> Iterator[Any]:
    import z3

    with _lock:
        solver = z3.SolverFor(logic) if logic else z3.SimpleSolver()
        # With `ctrl_c`, z3 would swallow the interrupt and answer unknown.
        solver.set(rlimit=PROOF_BUDGET, ctrl_c=False)
        yield solver


def find_model(
    conditions: Sequence[Expr], absent: Sequence[tuple[Sequence[Var], Sequence[Expr]]] = ()
) -> Proved | Model | Unknown:
    """Values within the variables' ranges that meet all `conditions`, or a proof that there are none.

    For each (variables, conditions) in `absent`, no values of those variables may meet those conditions.
    """
    scope = Scope(conditions)
    inner = [Scope(claims, bound, scope) for bound, claims in absent]
    scope.asserted += [f"(not {claim.exists()})" for claim in inner if claim.exact]
    values = _solve(scope.script(), bool(absent))
    if values is None:
        return PROVED
    if isinstance(values, Unknown):
        return values
    if not scope.exact or not all(claim.exact for claim in inner):
        return Unknown("an index uses arithmetic that the prover does not model")
    return {var: values.get(name, var.lo) for var, name in scope.names.items()}


@lru_cache(maxsize=4096)
def _solve(script: str, quantified: bool) -> dict[str, int] | Unknown | None:
    import z3

    with budgeted_solver("LIA" if quantified else None) as solver:
        solver.from_string(script)
        result = solver.check()
        if result == z3.unsat:
            return None
        if result == z3.unknown:
            return Unknown("z3 found neither a proof nor a counterexample within its budget")
        model = solver.model()
        return {d.name(): model[d].as_long() for d in model.decls() if d.arity() == 0 and z3.is_int_value(model[d])}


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
