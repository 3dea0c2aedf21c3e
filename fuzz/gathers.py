"""Random schedules of programs that gather and scatter."""

import random

from campaign import run
from schedules import check
from support.gather_programs import gather_program


def trial(seed, compiled, tally, show):
    rng = random.Random(seed)
    check(gather_program(rng), rng, compiled, tally, show)


if __name__ == "__main__":
    run(__doc__, trial)
