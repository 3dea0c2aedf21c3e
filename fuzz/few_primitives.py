"""Random schedules from a few primitives at a time, so that each rare one meets its own results and moved blocks."""

import random

from campaign import run
from schedules import check
from support.gather_programs import gather_program
from support.odd_programs import odd_program
from written_programs import PROGRAMS

import tir
from tir.testing.random_steps import rewriting_primitives

COMMON = ["split", "compute_at", "reverse_compute_at"]


def trial(seed, compiled, tally, show):
    rng = random.Random(seed)
    func = rng.choice([gather_program, odd_program, *[lambda rng: tir.parse(rng.choice(PROGRAMS))] * 6])(rng)
    check(func, rng, compiled, tally, show, COMMON + rng.sample(sorted(rewriting_primitives()), 3))


if __name__ == "__main__":
    run(__doc__, trial)
