"""Schedules on programs of many kinds give TVM's loop nests, keep the answer, and replay from both forms of trace."""

import json
import random

import pytest
from support.nests import RECORD, cases, outline

import tir
from tir.analysis.verifier import verify_program
from tir.testing.assertions import assert_same_answer
from tir.testing.random_values import random_arguments

TVM_NESTS = json.loads(RECORD.read_text())  # From `fuzz/against_tvm.py cases --record`.


@pytest.mark.parametrize("case", [case for case in cases() if not case.illegal], ids=lambda case: case.name)
def test_schedule(case):
    func = tir.parse(case.program)
    sch = tir.Schedule(func)
    case.run(sch)
    if TVM_NESTS[case.name] is not None and not case.differs:
        assert outline(sch.func.script()) == TVM_NESTS[case.name]
    verify_program(sch.func)
    if sch.func.params == func.params:
        assert_same_answer(func, sch, random_arguments(func, random.Random(0)))
    assert tir.parse(sch.func.script()) == sch.func
    for trace in (tir.Trace.from_json(sch.trace.to_json()), tir.Trace.parse(str(sch.trace))):
        replayed = tir.Schedule(func)
        trace.apply(replayed)
        assert replayed.func == sch.func


@pytest.mark.parametrize("case", [case for case in cases() if case.illegal], ids=lambda case: case.name)
def test_refusal(case):
    with pytest.raises(tir.ScheduleError):
        case.run(tir.Schedule(tir.parse(case.program)))
