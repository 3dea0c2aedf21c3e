"""The smallest case of each kind of fault that the fuzzers found."""

import numpy as np
import pytest
from support.lowering_cases import TARGETS, arrays_for, as_if_large, assert_every_pass_is_right, program, results, stage

import tir

CASES = {
    "a masked store of a transposed square": program(
        {"X": (2, 2), "Y": (2,)}, {}, "for i in T.vectorized(2):\n    if i * i < 1:\n        Y[i] = X[i, 0] + X[i, 1]"
    ),
    "a masked tail chooses a value that its condition loads": program(
        {"X": (5,), "Y": (5,)}, {}, stage("Y", (5,), "T.if_then_else(T.float32(3) < X[i], X[i], T.float32(7))")
    ),
    "a vector of indices that an outer loop chooses": program(
        {"X": (16,), "Y": (2, 16)},
        {},
        "for j in range(2):\n    for i in T.vectorized(16):\n"
        "        chosen = T.Cast('float32', T.Select(1 <= j, i * 3, i + 1))\n"
        "        Y[j, i] = X[i] * chosen + T.Cast('float32', T.Select(1 <= j, i * 3, i + 1) + 1)",
    ),
    "padding beside a temporary that is written under the same mask": program(
        {"X": (16,), "Y": (16,)},
        {"B": (16,)},
        "for i in T.vectorized(16):\n    if i * i < 30:\n        B[i] = X[i] + T.float32(1)",
        "for i in T.vectorized(16):\n    Y[i] = T.if_then_else(i * i < 30, B[i], T.float32(0))",
    ),
}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("name", CASES)
def test_lowering_keeps_the_answer(name, target):
    for func in (CASES[name], as_if_large(CASES[name])):
        assert_every_pass_is_right(func, target, arrays_for(func, {"h": 3, "w": 21}))
        assert tir.emit_c(func, target=target).source


def test_a_guard_on_the_lanes_stays_inside_their_loop():
    nest = "for i, j in T.grid(40, 2):\n    if i < 1:\n        Y[j, i] = X[i]\n"
    nest += "    for k in range(3):\n        T.evaluate(0)"
    func = program({"X": (40,), "Y": (2, 40)}, {}, nest)
    arrays = arrays_for(func, {})
    np.testing.assert_equal(
        results(tir.lower(func, TARGETS[0], ["choose_vector_loops"]), arrays), results(func, arrays)
    )
