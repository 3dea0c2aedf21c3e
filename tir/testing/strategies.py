"""Hypothesis strategies for programs, arguments, steps and traces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from tir.ir.stmt import Func
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Trace
from tir.testing.random_programs import DTYPES, KINDS, random_program
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments

_DRAWS = st.randoms(use_true_random=False)
_ATTEMPTS_FOR_A_STEP = 20


def programs(kinds: Sequence[str] = KINDS, dtypes: Sequence[str] = DTYPES) -> st.SearchStrategy[Func]:
    """Small valid programs."""
    return _DRAWS.map(lambda rng: random_program(rng, kinds, dtypes))


def arguments(func: Func, sizes: Mapping[str, int] | None = None) -> st.SearchStrategy[list[Any]]:
    """Arrays and numbers to call `func` with, edge values included."""
    return _DRAWS.map(lambda rng: random_arguments(func, rng, sizes))


@st.composite
def schedules(
    draw: st.DrawFn,
    program: Func | st.SearchStrategy[Func] | None = None,
    max_steps: int = 12,
    primitives: Sequence[str] | None = None,
) -> Schedule:
    """A program after up to `max_steps` random legal steps."""
    sch = Schedule(program if isinstance(program, Func) else draw(programs() if program is None else program))
    for rng in draw(st.lists(_DRAWS, max_size=max_steps)):
        random_schedule(sch, rng, 1, primitives)
    return sch


def traces(func: Func, max_steps: int = 12, primitives: Sequence[str] | None = None) -> st.SearchStrategy[Trace]:
    """Whole traces that replay on `func`."""
    return schedules(func, max_steps, primitives).map(lambda sch: sch.trace)


@st.composite
def steps(draw: st.DrawFn, sch: Schedule, primitives: Sequence[str] | None = None) -> Schedule:
    """A copy of `sch` that is one legal step further on, if one is found."""
    further, rng = sch.copy(), draw(_DRAWS)
    for _ in range(_ATTEMPTS_FOR_A_STEP):
        if not random_schedule(further, rng, 1, primitives):
            break
    return further
