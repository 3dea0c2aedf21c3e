"""Whatever the schedule and the target, each pass gives a program that prints, parses and has the same answer."""

import random

import numpy as np
import pytest
from support.lowering_cases import (
    PROGRAMS,
    TARGETS,
    arrays_for,
    as_if_large,
    assert_every_pass_is_right,
    random_case,
    results,
)

import tir
from tir.testing.assertions import assert_same_answer
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments


@pytest.mark.parametrize("seed", range(50))
def test_every_pass_keeps_the_answer(seed):
    _, sch, target, arrays = random_case(seed)
    assert_every_pass_is_right(sch, target, arrays)


@pytest.mark.parametrize("seed", range(100, 120))
def test_the_c_has_the_same_answer(seed):
    func, sch, target, arrays = random_case(seed)
    expected = results(func, arrays)
    tir.build(sch, target=target if target.runs_on(tir.Target.host()) else None)(*arrays)
    np.testing.assert_equal(arrays, expected)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_keep_their_answer_as_large_ones(seed):
    rng = random.Random(seed)
    sch = tir.Schedule(as_if_large(random_program(rng)))
    random_schedule(sch, rng, 8)
    assert_same_answer(sch.func, tir.lower(sch, rng.choice(TARGETS)), random_arguments(sch.original, rng))


@pytest.mark.parametrize("make", PROGRAMS)
@pytest.mark.parametrize("target", TARGETS[:2], ids=lambda target: target.name)
def test_one_lowering_serves_all_sizes(make, target):
    func = make("h", "w")
    lowered = tir.lower(func, target)
    for h, w in [(1, 1), (2, 17), (3, 32), (7, 3)]:
        arrays = arrays_for(func, {"h": h, "w": w})
        np.testing.assert_equal(results(lowered, arrays), results(func, arrays))
