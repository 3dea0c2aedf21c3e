"""Steps on long bodies and large formulas take shortcuts, which must not change what they do."""

import random

import pytest
from support.fused import checked, refusal
from support.stage_programs import schedule_of

import tir
from tir.ir.visit import child_facts, children, stored_buffers, used_buffers, walk
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments

COUNT = 24


def chain(read="S{m}[i, j] * 3 + X[j, i]"):
    stages = [f"S{n}[i:4, j:4] = {read.format(m=n - 1)} + {n}" for n in range(1, COUNT)]
    return schedule_of("S0[i:4, j:4] = X[i, j] - i", *stages, params=("X[4, 4]", f"S{COUNT - 1}"))


@pytest.mark.parametrize("read", ["S{m}[i, j] * 3 + X[j, i]", "S{m}[j, i] - j", "S{m}[i, i] + j", "S{m}[3 - j, i] * i"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_long_chain_inlines_from_either_end(read, step):
    sch = chain(read)
    for n in range(COUNT - 1)[::step]:
        sch.compute_inline(f"S{n}")
    assert list(checked(sch).stores) == [f"S{COUNT - 1}"]


@pytest.mark.parametrize("seed", range(6))
def test_inherited_facts_are_those_of_the_new_body(seed):
    sch, rng = chain(), random.Random(seed)
    if seed % 2:
        sch.inline_at({f"S{n}": 1 for n in range(COUNT // 2)})
    for _ in range(10):
        random_schedule(sch, rng, 3)
        for stmt in walk(sch.func.root):
            for fact in (stored_buffers, used_buffers):
                assert child_facts(fact, stmt) == [fact(child) for child in children(stmt)]
    arguments = random_arguments(sch.original, rng)
    tir.testing.assert_same_answer(sch.original, sch, arguments)


def test_a_parallel_loop_of_many_stages_is_still_guarded():
    stages = ["S0[i:4] = X[i]", *[f"S{n}[i:4] = S{n - 1}[i] + 1" for n in range(1, COUNT)]]
    sch = schedule_of(*stages, "Y[i:4] = S3[T.max(i - 1, 0)]", params=("X[4]", "Y", f"S{COUNT - 1}"))
    sch.inline_at()
    (loop,) = sch.get_loops("S0")
    sch.compute_with(f"S{COUNT - 1}", loop)
    sch.parallel(loop)
    sch.parallel(*sch.get_loops("Y"))
    assert refusal(sch, lambda: sch.compute_with("Y", loop), "is parallel").counterexample
