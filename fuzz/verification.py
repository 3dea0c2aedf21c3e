"""tir.verify on scheduled programs, parsed afresh, and on mutants of them. No proved mutant may give another answer.

python fuzz/verification.py traces|random [--first SEED] [--count N] [--mutants N]
"""

import argparse
import collections
import random
import sys
from functools import partial
from pathlib import Path

import tir
from tir.analysis.answers import PROVED
from tir.analysis.equivalence import equivalent
from tir.testing.assertions import difference, results
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.corpus import TRACES, TUNED, replayed  # noqa: E402
from support.mutants import mutant  # noqa: E402


def drawn(seed):
    rng = random.Random(seed)
    sch = tir.Schedule(random_program(rng))
    random_schedule(sch, rng, rng.randint(1, 12))
    return sch


def differs(before, after, rng, compiled):
    runs = [tir.build(func, fma=False) if compiled else partial(tir.interpret, func) for func in (before, after)]
    for _ in range(3):
        arguments = random_arguments(before, rng)
        try:
            if found := difference(before, *[results(run, arguments) for run in runs]):
                return found
        except tir.Error:  # The mutant takes an index out of bounds from the data.
            continue
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["traces", "random"])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--mutants", type=int, default=3, help="for each program")
    options = parser.parse_args()
    stored = options.source == "traces"
    tally = collections.Counter()
    for name in [*TRACES, *TUNED] if stored else range(options.first, options.first + options.count):
        sch, rng = (replayed if stored else drawn)(name), random.Random(name)
        answer = equivalent(sch.original, tir.parse(sch.func.script()))
        tally["programs proved" if answer is PROVED else "programs unknown"] += 1
        if answer is not PROVED:
            print(f"{name}: {answer}", flush=True)
        for changed in filter(None, (mutant(sch.func, rng) for _ in range(options.mutants))):
            if equivalent(sch.original, changed) is not PROVED:
                tally["mutants not proved"] += 1
            elif found := differs(sch.original, changed, rng, compiled=stored):
                tally["WRONG PROOFS"] += 1
                print(f"{name}: proved a mutant, but {found}\n{sch.original}\n{changed}", flush=True)
            else:
                tally["mutants proved, with the same answer"] += 1
    print(dict(tally))
    return bool(tally["WRONG PROOFS"])


if __name__ == "__main__":
    sys.exit(main())
