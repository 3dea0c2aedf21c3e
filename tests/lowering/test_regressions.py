"""The smallest case of each kind of fault that the fuzzers found."""

import pytest
from support.lowering_cases import TARGETS, arrays_for, as_if_large, assert_every_pass_is_right, program, stage

CASES = {
    "a masked tail chooses a value that its condition loads": program(
        {"X": (5,), "Y": (5,)}, {}, stage("Y", (5,), "T.if_then_else(T.float32(3) < X[i], X[i], T.float32(7))")
    ),
}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("name", CASES)
def test_lowering_keeps_the_answer(name, target):
    for func in (CASES[name], as_if_large(CASES[name])):
        assert_every_pass_is_right(func, target, arrays_for(func, {"h": 3, "w": 21}))
