"""Random schedules of random programs, over all primitives: each must keep the answer, interpreted and compiled."""

import contextlib
import random

from campaign import WANT_OF_PROOF, run
from support.brute_force import DependsOnData, events, races

import tir
from tir.analysis.verifier import verify_program
from tir.testing.assertions import assert_same_answer
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule, rewriting_primitives
from tir.testing.random_values import random_arguments

TARGETS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")


def trial(seed, compiled, tally, show):
    rng = random.Random(seed)
    check(random_program(rng), rng, compiled, tally, show)


def check(func, rng, compiled, tally, show, primitives=None):
    sch = tir.Schedule(func)
    try:
        refusals = random_schedule(sch, rng, rng.randint(1, 16), primitives)
    finally:
        if show:
            print(sch.original, sch.trace, sch.func, sep="\n")
    names = rewriting_primitives()
    tally.update(step.name for step in sch.steps if step.name in names)
    tally.update("refused" if not WANT_OF_PROOF.search(str(r)) else "unproved" for r in refusals)
    arguments = random_arguments(sch.original, rng)
    assert tir.parse(sch.func.script()) == sch.func, "the printed program parses to another"
    verify_program(sch.func)
    with contextlib.suppress(DependsOnData):  # The interpreter runs parallel loops in order, and would not notice.
        assert not races(sch.func, events(sch.func, {"n": 5, "m": 3})), "a parallel loop races"
    assert_same_answer(sch.original, sch, arguments, compiled)
    if compiled and rng.random() < 0.25:  # The interpreter stands in for the machines that this one is not.
        assert_same_answer(sch.original, tir.lower(sch, target=tir.Target(rng.choice(TARGETS), cores=2)), arguments)


if __name__ == "__main__":
    run(__doc__, trial)
