"""Small programs and steps of the kinds that other tools get wrong. The cases are model-written and model-labelled."""

import numpy as np
import pytest
from support.corpus import HAZARDS, plain_arrays

import tir
from tir.testing.assertions import results


def named(*expectations):
    return [name for name, case in HAZARDS.items() if case["expect"] in expectations]


@pytest.mark.parametrize("name", named("invalid"))
def test_an_invalid_program_is_not_built(name):
    with pytest.raises(tir.ProgramError):
        tir.build(tir.parse(HAZARDS[name]["program"]))


def steps_refused(steps, scope):
    """The step that is refused, if any."""
    for step in steps:
        before = scope["sch"].func
        try:
            exec(step, scope)
        except tir.ScheduleError:
            assert scope["sch"].func is before
            return step
    return None


@pytest.mark.parametrize("name", named("accept", "refuse", "either"))
def test_steps_are_refused_or_keep_the_answer(name):
    case = HAZARDS[name]
    sch = tir.Schedule(tir.parse(case["program"]))
    scope = {"np": np, "sch": sch, "inputs": lambda rng: {}}
    exec(case["reference"] + case.get("inputs", ""), scope)
    steps = case["steps"].strip().splitlines()
    refused = steps_refused(steps, scope)
    if case["expect"] != "either":
        assert refused == (steps[-1] if case["expect"] == "refuse" else None)
    if case.get("postproc"):
        assert tir.postproc.apply(sch)
        assert not (case.get("never_parallel") and "T.parallel" in sch.func.script())
    kernel = tir.build(sch)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        arrays = plain_arrays(sch.original, rng, scope["inputs"](rng))
        for got, expected in zip(results(kernel, arrays), results(scope["reference"], arrays)):
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
            else:
                np.testing.assert_array_equal(got, expected)
