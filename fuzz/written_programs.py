"""Random schedules of the programs in tests/data/primitives, which have shapes that random programs lack."""

import random

from campaign import run
from schedules import check
from support.nests import cases

import tir

PROGRAMS = list(dict.fromkeys(case.program for case in cases()))


def trial(seed, compiled, tally, show):
    check(tir.parse(PROGRAMS[seed % len(PROGRAMS)]), random.Random(seed), compiled, tally, show)


if __name__ == "__main__":
    run(__doc__, trial)
