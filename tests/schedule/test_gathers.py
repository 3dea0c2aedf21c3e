"""Steps around reads whose indices come from data keep the answer, and keep the error for a bad index."""

import random

import numpy as np
import pytest
from support.gather_programs import gather_program
from support.nests import program_text

import tir
from tir.testing.assertions import assert_same_answer
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments

GATHER = """
"B" over i<8: B[i] = {formula}
"C" over i<4: C[i] = B[I[i]]
"""
STEPS = {
    "compute_at": lambda sch: sch.compute_at("B", sch.get_loops("C")[0]),
    "in parallel": lambda sch: (sch.compute_at("B", sch.get_loops("C")[0]), sch.parallel(sch.get_loops("C")[0])),
    "compute_inline": lambda sch: sch.compute_inline("B"),
    "tiles": lambda sch: sch.transform_layout("B", "B", lambda i: (i // 3, i % 3), pad_value=0),
    "cache_read": lambda sch: sch.cache_read("C", "B", "local"),
}
FORMULAS = {"A[i + 1] * 2.0": lambda a: a[1:9] * 2, 'T.Cast("float32", i)': lambda a: np.arange(8)}


def scheduled(formula, step, length=12):
    sch = tir.Schedule(tir.parse(program_text(f"A({length}) I(4):int32 C(4) | B(8)", GATHER.format(formula=formula))))
    STEPS[step](sch)
    return sch


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("formula", FORMULAS)
def test_the_answer_and_the_check_stay(formula, step):
    kernel, a = tir.build(scheduled(formula, step)), np.arange(12, dtype="float32") ** 2
    rows = np.array([7, 0, 3, 3], "int32")
    np.testing.assert_array_equal(kernel(a, rows), FORMULAS[formula](a)[rows])
    for bad in (8, -1):
        with pytest.raises(tir.ArgumentError, match="out of bounds"):
            kernel(a, np.array([0, 1, bad, 2], "int32"))


def test_inlining_adds_no_check_where_the_formula_has_the_same_one():
    sch = scheduled("A[i] * 2.0", "compute_inline", length=8)
    assert "assert" not in sch.func.script()
    with pytest.raises(tir.ArgumentError, match="out of bounds"):
        tir.build(sch)(np.zeros(8, "float32"), np.array([0, 1, 8, 2], "int32"))


def test_a_producer_computes_only_what_is_gathered():
    arrays = np.zeros(12, "float32"), np.array([7, 0, 3, 3], "int32"), np.zeros(4, "float32")
    assert tir.interpret(scheduled("A[i] * 2.0", "compute_at"), *arrays).stores["B"] == 4


def test_random_steps_keep_the_answer():
    taken = 0
    for rng in map(random.Random, range(150)):
        sch = tir.Schedule(gather_program(rng))
        taken += 4 - len(random_schedule(sch, rng, 4, ["compute_at", "reorder", "split", "compute_inline"]))
        assert_same_answer(sch.original, sch, random_arguments(sch.original, rng))
    assert taken > 200


def test_a_parallel_gather_is_proved_again_when_its_index_moves():
    sch = scheduled("A[i] * 2.0", "in parallel")
    copy = sch.cache_read("C", "I", "local")
    with pytest.raises(tir.ScheduleError, match="is parallel"):
        sch.compute_at(copy, sch.get_loops("C")[0])
