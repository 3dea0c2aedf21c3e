"""Random steps on random programs, over every primitive, through the interpreter and the C."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tir
from tir.analysis.verifier import verify_program
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule, rewriting_primitives
from tir.testing.random_values import random_arguments


@settings(max_examples=80)
@given(tir.testing.schedules(), st.data())
def test_the_c_of_a_schedule_gives_the_interpreters_answer(sch, data):
    tir.testing.assert_same_answer(sch.original, sch, data.draw(tir.testing.arguments(sch.original)), compiled=True)


@settings(max_examples=60)
@given(tir.testing.schedules())
def test_a_schedule_prints_parses_and_replays(sch):
    assert tir.parse(sch.func.script()) == sch.func
    for trace in (tir.Trace.from_json(sch.trace.to_json()), tir.Trace.parse(str(sch.trace))):
        again = tir.Schedule(sch.original)
        trace.apply(again)
        assert again.func == sch.func


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_lowering_keeps_the_answer(first):
    for seed in range(first, first + 50):
        rng = random.Random(seed)
        sch = tir.Schedule(random_program(rng))
        random_schedule(sch, rng, rng.randint(0, 8))
        lowered = tir.lower(sch, target=tir.Target(rng.choice(["x86-64-v2", "x86-64-v3", "x86-64-v4"]), cores=2))
        tir.testing.assert_same_answer(sch.original, lowered, random_arguments(sch.original, rng))


@pytest.mark.parametrize("last", ["reorder", "rfactor", "cache_write"])
def test_steps_on_a_split_reduction_keep_the_answer(last):
    """Few programs have an update that minds its order, or an init that is no identity."""
    for seed in range(150):
        rng = random.Random(f"{last} {seed}")
        sch = tir.Schedule(random_program(rng, ["reduction"], ["int32"]))
        if len(random_schedule(sch, rng, 1, [last])) + len(random_schedule(sch, rng, 5, ["split", last])) < 6:
            tir.testing.assert_same_answer(sch.original, sch, random_arguments(sch.original, rng))


@pytest.mark.parametrize("name", rewriting_primitives())
def test_each_primitive_keeps_the_answer(name):
    taken = 0
    for seed in range(2000):
        rng = random.Random(f"{name} {seed}")
        sch = tir.Schedule(random_program(rng))
        random_schedule(sch, rng, rng.randint(0, 4), ["split", "reorder", "compute_at", "fuse", "parallel"])
        if len(random_schedule(sch, rng, 2, [name])) < 2:
            verify_program(sch.func)
            tir.testing.assert_same_answer(sch.original, sch, random_arguments(sch.original, rng))
            taken += 1
        if taken == 25 or (taken and seed >= 60):
            return
    pytest.fail(f"no random {name} was accepted")
