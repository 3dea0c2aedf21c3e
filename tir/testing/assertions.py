"""Asserts that a rewrite keeps the answer, and reports a failure as a test that can be pasted and run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import tir
from tir.ir.errors import Counterexample, Error, ScheduleError
from tir.ir.stmt import Func
from tir.postproc.base import Postproc
from tir.schedule.schedule import Schedule
from tir.testing.interpreter import interpret
from tir.testing.random_values import is_exact

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-11}  # Of the largest magnitude, by the bytes of the float.


def results(run: Callable[..., object], arguments: Sequence[Any]) -> list[Any]:
    """Copies of `arguments` after `run` has been called on them."""
    copies = [np.array(argument) if isinstance(argument, np.ndarray) else argument for argument in arguments]
    run(*copies)
    return copies


def difference(func: Func, expected: Sequence[Any], got: Sequence[Any]) -> Counterexample | None:
    """The first element on which two runs of `func` disagree by more than the semantics allow."""
    exact = is_exact(func)
    floats = [array for array in expected if isinstance(array, np.ndarray) and array.dtype.kind == "f"]
    scale = max([1.0, *[float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in floats]])
    for param, want, have in zip(func.params, expected, got, strict=True):
        if not isinstance(want, np.ndarray):
            continue
        if want.dtype.kind == "f":
            same = np.isclose(have, want, 0, 0 if exact else scale * TOLERANCE[want.itemsize], equal_nan=True)
        else:
            same = have == want
        if not same.all():
            where = tuple(int(index) for index in np.argwhere(~same)[0])
            text = f"{param.name}{list(where)} is {have[where]}, not {want[where]}"
            return Counterexample(text, buffer=param.name, element=where)
    return None


def assert_same_answer(before: Func, after: Func | Schedule, arguments: Sequence[Any], compiled: bool = False) -> None:
    """Runs both in the interpreter, and `after` as C too if `compiled`."""
    expected = results(lambda *values: interpret(before, *values), arguments)
    runs: dict[str, Callable[..., object]] = {"interpreted": lambda *values: interpret(after, *values)}
    if compiled:
        runs["compiled"] = lambda *values: tir.build(after, fma=False)(*values)
    for how, run in runs.items():
        try:
            problem = difference(before, expected, results(run, arguments))
        except Error as error:
            problem = Counterexample(f"it fails: {error}")
        if problem:
            raise AssertionError(f"the rewritten program, {how}, gives another answer: {problem}")


def assert_keeps_answer(
    rewrite: Callable[[Schedule], object] | Postproc,
    schedules: SearchStrategy[Schedule] | None = None,
    examples: int = 200,
    seed: int = 0,
    compiled: bool = False,
) -> None:
    """Tries `rewrite` on random scheduled programs, and raises AssertionError with the smallest one that it breaks.

    `rewrite` takes steps on the schedule that it is given, or returns a new function. It may refuse with
    ScheduleError, but it must change at least one of the programs.
    """
    import hypothesis.strategies

    from tir.testing import strategies

    apply = rewrite.apply if isinstance(rewrite, Postproc) else rewrite
    changed = 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        strategies.schedules(max_steps=4) if schedules is None else schedules, hypothesis.strategies.data()
    )
    def attempt(sch: Schedule, data: Any) -> None:
        nonlocal changed
        arguments, rewritten = data.draw(strategies.arguments(sch.original)), sch.copy()
        try:
            result = apply(rewritten)
        except ScheduleError:
            return
        after = result if isinstance(result, Func) else rewritten.func
        if after.root is not sch.func.root:
            changed += 1
            try:
                assert_same_answer(sch.func, after, arguments, compiled)
            except AssertionError as failure:
                test = _as_test(sch, rewrite, isinstance(result, Func), arguments, compiled)
                raise AssertionError(f"{failure}\n\n{test}") from None

    attempt()
    if not changed:
        raise AssertionError(f"the rewrite changed none of {examples} programs, so nothing was tested")


def _as_test(sch: Schedule, rewrite: object, returns: bool, arguments: Sequence[Any], compiled: bool) -> str:
    is_postproc = isinstance(rewrite, Postproc)
    name = getattr(type(rewrite) if is_postproc else rewrite, "__name__", "rewrite")
    module = getattr(rewrite, "__module__", "__main__")
    call = f"{name}().apply(sch)" if is_postproc else f"{name if name.isidentifier() else 'rewrite'}(sch)"
    values = [
        f"np.array({a.tolist()!r}, {str(a.dtype)!r}).reshape({a.shape})" if isinstance(a, np.ndarray) else repr(a)
        for a in arguments
    ]
    lines = ["import numpy as np", "from numpy import inf, nan", "import tir"]
    lines += [f"from {module} import {name}"] * (module != "__main__" and name.isidentifier())
    lines += ["", "def test_rewrite_keeps_the_answer():"]
    lines.append(f"    sch = tir.Schedule(tir.parse('''\n{sch.original.script().strip()}\n'''))")
    lines += [f"    tir.Trace.parse('''\n{sch.trace}\n''').apply(sch)"] * bool(sch.steps)
    lines += ["    before = sch.func", f"    {'after = ' * returns}{call}", f"    arguments = [{', '.join(values)}]"]
    lines.append(f"    tir.testing.assert_same_answer(before, {'after' if returns else 'sch'}, arguments, {compiled=})")
    return "\n".join(lines) + "\n"
