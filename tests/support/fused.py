"""What the tests of shared loops check of every schedule."""

import json
import random

import pytest

import tir
from tir.testing.assertions import assert_same_answer
from tir.testing.random_values import random_arguments


def checked(sch, sizes=None):
    """Compares the answer before and after lowering, replays both forms of the trace, and gives the counts."""
    arguments = random_arguments(sch.original, random.Random(0), sizes)
    lowered = tir.lower(sch)
    assert_same_answer(sch.original, sch, arguments)
    assert_same_answer(sch.original, lowered, arguments)
    assert tir.parse(sch.func.script()) == sch.func
    for trace in (tir.Trace.from_json(json.dumps(sch.trace.to_json())), tir.Trace.parse(str(sch.trace))):
        replayed = tir.Schedule(sch.original)
        trace.apply(replayed)
        assert replayed.func == sch.func
    return tir.interpret(lowered, *arguments)


def refusal(sch, step, match):
    """The error of a step that must be refused and change nothing."""
    before = sch.func
    with pytest.raises(tir.ScheduleError, match=match) as caught:
        step()
    assert sch.func is before
    return caught.value
