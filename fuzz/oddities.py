"""Random schedules of programs whose loops skip, repeat or run backwards, and whose blocks do more than one store."""

import random

from campaign import run
from schedules import check
from support.odd_programs import odd_program

from tir.testing.random_steps import rewriting_primitives

HARMLESS = ("annotate", "unroll", "set_scope", "storage_align", "add_unit_loop")
RISKY = [name for name in rewriting_primitives() if name not in HARMLESS]


def trial(seed, compiled, tally, show):
    rng = random.Random(seed)
    func = odd_program(rng)
    for _ in range(8):  # Finding a valid program is slow, so each gets several schedules.
        check(func, rng, compiled, tally, show, rng.sample(RISKY, 4))
        compiled = compiled and rng.random() < 0.5


if __name__ == "__main__":
    run(__doc__, trial)
