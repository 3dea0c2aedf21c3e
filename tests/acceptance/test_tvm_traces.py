"""Traces that TVM 0.27 made replay to its loop nests, are proved, and compute the right values."""

import functools
from pathlib import Path

import numpy as np
import pytest
from support.corpus import TRACES, TUNED, outline, plain_arrays, replayed

import tir
from tir.testing.assertions import difference, results

# Every trace is replayed and proved; these are compiled as well, to keep the tests short.
COMPILED = [*list(TRACES)[::3], *[name for name in TUNED if name.startswith("avx2")]]


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_gives_tvms_loop_nest_and_an_equal_program(name):
    record, sch = TRACES[name], replayed(name)
    assert outline(sch.func) == record["after"]
    from_python = tir.Schedule(sch.original)
    tir.Trace.parse(record["python"]).apply(from_python)
    assert outline(from_python.func) == record["after"]
    tir.verify(sch.original, tir.parse(sch.func.script()))


@pytest.mark.parametrize("name", TRACES)
def test_the_postprocessors_reach_tvms_loop_nest(name):
    sch = replayed(name, remove_postproc=True)
    assert outline(sch.func) == TRACES[name]["before"]
    assert tir.postproc.apply(sch)
    assert outline(sch.func) == TRACES[name]["after"]


@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_workload_is_proved_at_full_size(name):
    sch = replayed(name)
    assert sch.func != sch.original
    tir.verify(sch.original, tir.parse(sch.func.script()))


@functools.lru_cache(1)
def unscheduled(func):
    arrays = plain_arrays(func, np.random.default_rng(0))
    return arrays, results(tir.build(func, fma=False), arrays)


@pytest.mark.parametrize("name", COMPILED, ids=lambda name: "-".join(Path(name).parts))
def test_the_scheduled_kernel_computes_the_same(name):
    sch = replayed(name)
    arrays, expected = unscheduled(sch.original)
    assert difference(sch.original, expected, results(tir.build(sch, fma=False), arrays)) is None
