"""The hand schedules, on the workloads at full size."""

import runpy
from importlib import import_module
from pathlib import Path

import pytest
from support.lowering_cases import TARGETS

import tir

ROOT = Path(__file__).parents[2]
SCHEDULES = runpy.run_path(str(ROOT / "examples" / "hand_schedules.py"))["SCHEDULES"]


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_hand_schedule_gives_numpys_answer(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    workloads = import_module("harness.workloads")
    func = workloads.program(name)
    *inputs, output = workloads.arguments(func)
    for target in TARGETS:
        sch = SCHEDULES[name](func, target)
        if target.runs_on(tir.Target.host()):
            output[...] = 0
            tir.build(sch, target=target)(*inputs, output)
            assert workloads.error_of(name, inputs, output) < 1e-4
