"""The workloads in tir, scheduled in each of four ways."""

import runpy
from pathlib import Path

from harness import workloads

import tir


def hand_schedule(name, func):
    schedules = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hand_schedules.py"))["SCHEDULES"]
    return schedules[name](func, workloads.target()) if name in schedules else None


def _schedule(name, how, seconds):
    func = workloads.program(name)
    if how == "hand":
        return hand_schedule(name, func)
    if how == "auto":
        return tir.autoschedule(func, target=workloads.target())
    if how == "tuned":
        return tir.tune(func, seconds=seconds, target=workloads.target())
    if not (trace := workloads.tvm_trace(name)):
        return None
    schedule = tir.Schedule(func)
    tir.Trace.load(trace).apply(schedule)
    return schedule


def prepare(name, arrays, how, seconds=None):
    if not (schedule := _schedule(name, how, seconds)):
        return None
    kernel = tir.build(schedule, target=workloads.target())

    def call():
        kernel(*arrays)
        return arrays[-1]

    return call
