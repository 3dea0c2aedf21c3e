"""Pairs of statement instances: their order of execution, and how to describe them to a person."""

from __future__ import annotations

from collections.abc import Sequence

from tir.analysis.accesses import Access, shared_depth
from tir.analysis.bounds import bounds_of
from tir.analysis.context import Datum
from tir.analysis.solver import Model, value_in
from tir.ir import build
from tir.ir.errors import Counterexample
from tir.ir.expr import FALSE, TRUE, Expr, Op, Var
from tir.ir.visit import substitute


def lexically_before(a: Sequence[Expr], b: Sequence[Expr], if_equal: bool = False) -> Expr:
    result: Expr = TRUE if if_equal else FALSE
    for x, y in zip(reversed(a), reversed(b)):
        if x is not y:
            result = build.binary(Op.OR, build.lt(x, y), build.binary(Op.AND, build.eq(x, y), result))
    return result


class Pair:
    """An instance of each of two accesses, on one element, in one iteration of the outer `depth` loops.

    The first keeps its loop variables; the second gets copies.
    """

    def __init__(self, first: Access, second: Access, depth: int) -> None:
        self.first, self.second = first, second
        steady = second.steady_data(depth)
        self.copies = {var: _copy(var) for var in second.varying(depth) if var not in steady}
        self.shared = [loop.var for loop in first.loops[depth : shared_depth(first, second)]]
        self.second_runs = [substitute(guard, self.copies) for guard in second.guards]
        self.second_runs += [
            build.eq(a.expr, b.substitute(self.copies).expr) for a, b in zip(first.indices, second.indices)
        ]

    @property
    def conditions(self) -> list[Expr]:
        checked = bounds_of(self.first) if self.first.data else []  # Otherwise the run stops before the access.
        return [*self.first.guards, *checked, *self.second_runs]

    def ahead_in(self, loops: Sequence[Var], second_ahead: bool = False, if_equal: bool = False) -> Expr:
        """That one instance comes before the other, were `loops` nested in the order given."""
        copies = [self.copies[var] for var in loops]
        ahead, behind = (copies, loops) if second_ahead else (loops, copies)
        return lexically_before(ahead, behind, if_equal)

    @property
    def second_runs_first(self) -> Expr:
        return self.ahead_in(self.shared, True, self.second.position < self.first.position)

    def describe(self, model: Model, joint: str = ", which ", ending: str = "") -> Counterexample:
        other = model | {var: model.get(copy, var.lo) for var, copy in self.copies.items()}
        first, second = iteration(self.first, model), iteration(self.second, other)
        text = f"{instance_text(self.first, first)} {element_text(self.first, model)}"
        text += f"{joint}{instance_text(self.second, second)}{ending}"
        if self.first.data or self.second.data or not (self.first.context.certain and self.second.context.certain):
            text += ", depending on the data"
        return counterexample(self.first, model, text, second, [*self.copies, *self.copies.values()])


def _copy(var: Var) -> Var:
    return Datum.of(var.name, var) if isinstance(var, Datum) else Var(var.name, var.dtype, var.lo, var.hi)


def iteration(access: Access, model: Model) -> dict[str, int]:
    return {loop.var.name: model.get(loop.var, loop.var.lo) for loop in access.loops}


def instance_text(access: Access, values: dict[str, int]) -> str:
    """Such as "iteration i=0 of block B writes"."""
    shown = [loop.var.name for loop in access.loops if loop.length != 1]
    parts = ["iteration " + ", ".join(f"{name}={values[name]}" for name in shown)] if shown else []
    parts += [f"block {access.block.name}"] if access.block else []
    return f"{' of '.join(parts) or 'a statement'} {'writes' if access.is_write else 'reads'}"


def element_text(access: Access, model: Model) -> str:
    return f"{access.buffer.name}[{', '.join(str(value_in(model, index)) for index in access.indices) or '()'}]"


def counterexample(
    access: Access, model: Model, text: str, second: dict[str, int] | None = None, not_sizes: Sequence[Var] = ()
) -> Counterexample:
    loops = {loop.var for loop in access.loops}.union(not_sizes)
    sizes = {var.name: value for var, value in model.items() if var not in loops and not isinstance(var, Datum)}
    if sizes:
        text += ", when " + ", ".join(f"{name}={value}" for name, value in sizes.items())
    element = tuple(value_in(model, index) for index in access.indices)
    return Counterexample(text, iteration(access, model), second or {}, sizes, access.buffer.name, element)
