import random
from functools import partial

import numpy as np
import pytest
from support.corpus import TRACES, replayed
from support.mutants import mutant

import tir
from tir import te
from tir.analysis.answers import PROVED
from tir.analysis.equivalence import equivalent
from tir.testing.assertions import assert_same_answer, results
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments


def program(body, dtype="float32", size=8):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    params = ", ".join(f'{name}: T.Buffer(({size},), "{dtype}")' for name in "AB")
    return tir.parse(f"@T.prim_func\ndef main({params}):\n{lines}")


def test_programs_written_apart_are_proved_equal_at_any_size():
    size = 1 << 20
    tiled = f"for a, b in T.grid({size // 4}, 4):\n    B[a * 4 + b] = T.float32(1) + A[{size - 1} - 4 * a - b]"
    plain = f"for i in range({size}):\n    B[{size - 1} - i] = A[i] + T.float32(1)"
    tir.verify(program(plain, size=size), program(tiled, size=size))


def test_a_difference_comes_with_inputs_that_show_it():
    before, after = (program(f"for i in range({count}):\n    B[i] = A[i]") for count in (8, 7))
    with pytest.raises(tir.ScheduleError, match=r"differ: B\[7\]") as refusal:
        tir.verify(before, after)
    found = refusal.value.counterexample
    ours, theirs = (results(partial(tir.interpret, f), list(found.inputs.values()))[1] for f in (before, after))
    assert (found.buffer, found.element) == ("B", (7,))
    assert not np.array_equal(ours[7], theirs[7], equal_nan=True)


def test_agreeing_runs_are_no_proof():
    rarely = "for i in range(8):\n    B[i] = T.Select(A[i] == 123456, 0, A[i])"
    with pytest.raises(tir.ScheduleError, match="unknown") as refusal:
        tir.verify(program("for i in range(8):\n    B[i] = A[i]", "int32"), program(rarely, "int32"))
    assert refusal.value.counterexample is None


@pytest.mark.parametrize(("dtype", "equal"), [("int32", True), ("float32", False)])
def test_only_integer_arithmetic_may_be_rearranged(dtype, equal):
    loop = "for i in range(8):\n    B[i] = "
    pair = [program(loop + value, dtype) for value in ("(A[i] + A[0]) + A[1]", "A[i] + (A[0] + A[1])")]
    assert (equivalent(*pair) is PROVED) == equal


@pytest.mark.parametrize(("dtype", "equal"), [("int32", True), ("float32", False)])
def test_a_float_sum_keeps_its_order_unless_its_axis_is_declared(dtype, equal):
    loops = ("for i, j in T.grid(2, 4):", "for j, i in T.grid(4, 2):")
    pair = [program(f"{head}\n    B[0] = B[0] + A[i * 4 + j]", dtype) for head in loops]
    assert (equivalent(*pair) is PROVED) == equal


def test_a_small_recurrence_is_proved_by_unrolling():
    before = program("for i in range(1, 7):\n    B[i] = B[i - 1] * A[i]")
    steps = "for i in range(3):\n    B[i * 2 + 1] = B[i * 2] * A[i * 2 + 1]\n    B[i * 2 + 2] = B[i * 2 + 1] * A[{}]"
    tir.verify(before, program(steps.format("i * 2 + 2")))
    assert equivalent(before, program(steps.format("i * 2 + 1"))) is not PROVED


def test_symbolic_sizes_and_a_ragged_rfactor():
    X = te.placeholder((te.size("n"), te.size("m")))
    k = te.reduce_axis(X.shape[1])
    sch = tir.Schedule(te.function(X, te.compute(X.shape[0], lambda i: te.sum(X[i, k], k), name="S")))
    sch.rfactor(sch.split(sch.get_loops("S")[1], [None, 16])[1], 1)
    tir.verify(sch.original, tir.parse(sch.func.script()))


def test_a_long_pipeline_is_proved_stage_by_stage():
    stage = first = te.placeholder(500, name="X")
    for n in range(150):
        stage = te.compute(499 - n, lambda i, last=stage: last[i] + last[i + 1], name=f"s{n}")
    sch = tir.Schedule(te.function(first, stage))
    sch.split(sch.get_loops("s3")[0], [None, 7])
    tir.verify(sch.original, sch)


def test_other_parameters_are_a_difference():
    with pytest.raises(tir.ScheduleError, match="parameter A is float32 of shape"):
        tir.verify(program("B[0] = A[0]"), program("B[0] = A[0]", size=9))


@pytest.mark.parametrize("name", list(TRACES)[::16])
def test_a_shortened_loop_is_found_in_a_tuned_program(name):
    sch = replayed(name, remove_postproc=True)
    lines = sch.func.script().splitlines()
    last = max(n for n, line in enumerate(lines) if line.startswith("        for "))
    indent = "        "
    skipping = [*lines[:last], f"{indent}for never in range(0):", *[f"    {line}" for line in lines[last:]]]
    with pytest.raises(tir.ScheduleError, match="differ"):
        tir.verify(sch.original, tir.parse("\n".join(skipping)))


def test_no_mutant_with_another_answer_is_proved():
    unproved = 0
    for seed in range(50, 110):
        rng = random.Random(seed)
        sch = tir.Schedule(random_program(rng, kinds=["stencil", "reduction", "pipeline", "in_place", "symbolic"]))
        random_schedule(sch, rng, 6)
        if changed := mutant(sch.func, rng):
            if equivalent(sch.original, changed) is PROVED:
                assert_same_answer(sch.original, changed, random_arguments(sch.original, rng))
            else:
                unproved += 1
    assert unproved > 15
