"""`tir.verify`: proves two programs equal, or finds inputs on which they differ."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np

from tir.analysis.answers import PROVED
from tir.analysis.equivalence import equivalent
from tir.analysis.verifier import verify_program
from tir.codegen.kernel import build
from tir.inputs import example_arguments
from tir.ir.errors import Counterexample, Error, ProgramError, ScheduleError
from tir.ir.expr import Buffer
from tir.ir.index import simplify
from tir.ir.stmt import Func
from tir.ir.visit import substitute
from tir.schedule.schedule import Schedule
from tir.testing.assertions import difference, results
from tir.testing.interpreter import interpret
from tir.testing.random_values import random_arguments

_SMALL = 2000  # Elements in all the arguments, up to which the interpreter is quicker than the compiler.
_RUNS = {True: 20, False: 4}


def verify(before: Func | Schedule, after: Func | Schedule) -> None:
    """Returns only if the two are proved to give the same answer on all inputs.

    Otherwise it raises ScheduleError. Where they differ, its `counterexample` has the `inputs` and the `element`;
    where neither that nor a proof was found, its `counterexample` is None.
    """
    first, second = (program.func if isinstance(program, Schedule) else program for program in (before, after))
    if not isinstance(first, Func) or not isinstance(second, Func):
        raise ScheduleError("verify compares two functions or schedules")
    verify_program(first)
    try:
        verify_program(second)
    except ProgramError as error:
        raise ScheduleError(f"the second program is not valid: {error}") from None
    _require_same_parameters(first, second)
    if first == second or (answer := equivalent(first, second)) is PROVED:
        return
    if found := _differing_run(first, second):
        raise ScheduleError(f"the programs differ: {found}", found)
    raise ScheduleError(f"it is unknown whether the programs are equal: test runs agree, but {answer}")


def _require_same_parameters(first: Func, second: Func) -> None:
    if len(first.params) != len(second.params) or len(first.sizes) != len(second.sizes):
        raise ScheduleError("the programs differ: they do not take the same number of parameters and sizes")
    sizes = dict(zip(second.sizes, first.sizes))
    for ours, theirs in zip(first.params, second.params):
        shapes = [
            [simplify(substitute(dim, sizes)) for dim in param.dims] if isinstance(param, Buffer) else None
            for param in (ours, theirs)
        ]
        if ours.dtype is not theirs.dtype or shapes[0] != shapes[1]:
            raise ScheduleError(
                f"the programs differ: parameter {ours.name} is {ours.dtype} of shape {ours.shape} in the first, "
                f"and {theirs.dtype} of shape {theirs.shape} in the second"
            )


def _differing_run(first: Func, second: Func) -> Counterexample | None:
    rng = Random(0)
    small = sum(np.size(argument) for argument in random_arguments(first, rng)) <= _SMALL
    runs = [partial(interpret, func) if small else build(func, fma=False) for func in (first, second)]
    for seed in range(_RUNS[small]):
        # The first kind has edge values; the second keeps indices that come from data in bounds.
        sizes = {size.name: rng.randint(1, 20) for size in first.sizes}
        arguments = example_arguments(first, sizes, seed) if seed % 2 else random_arguments(first, rng, sizes)
        with suppress(Error):
            if found := difference(first, *[results(run, arguments) for run in runs]):
                inputs = {param.name: value for param, value in zip(first.params, arguments)}
                return replace(found, inputs=inputs, sizes=sizes)
    return None
