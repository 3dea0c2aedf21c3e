"""Random schedules of random programs: each must keep the answer, interpreted, lowered and compiled.

python fuzz/schedules.py FIRST_SEED COUNT [--through interpreter|lowering|c] [--show]
"""

import argparse
import collections
import dataclasses
import os
import random
import re
import sys
import tempfile
import traceback

import tir
from tir.analysis.verifier import verify_program
from tir.testing.assertions import assert_same_answer
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule, rewriting_primitives
from tir.testing.random_values import random_arguments

WANT_OF_PROOF = re.compile("within its budget|could not show|does not model")
TARGETS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")


def trial(seed, through="c", tally=None, show=False):
    """Raises if the schedule drawn from `seed` goes wrong."""
    rng = random.Random(seed)
    func = random_program(rng)
    # Lowering would otherwise spare these small programs most of its passes.
    sch = tir.Schedule(dataclasses.replace(func, attrs={**func.attrs, "small_code": 0}) if seed % 3 else func)
    try:
        refusals = random_schedule(sch, rng, rng.randint(1, 16))
    finally:
        if show:
            print(sch.original, sch.trace, sch.func, sep="\n")
    if tally is not None:
        tally.update(step.name for step in sch.steps if step.name in rewriting_primitives())
        tally.update("refused" if not WANT_OF_PROOF.search(str(r)) else "unproved" for r in refusals)
    arguments = random_arguments(sch.original, rng)
    assert tir.parse(sch.func.script()) == sch.func, "the printed program parses to another"
    verify_program(sch.func)
    assert_same_answer(sch.original, sch, arguments, compiled=through == "c")
    if through == "lowering":
        assert_same_answer(sch.original, tir.lower(sch, target=tir.Target(rng.choice(TARGETS), cores=2)), arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--through", choices=["interpreter", "lowering", "c"], default="c")
    parser.add_argument("--show", action="store_true", help="print each program and its trace")
    options = parser.parse_args()
    tally, failures = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
        for seed in range(options.first, options.first + options.count):
            try:
                trial(seed, options.through, tally, options.show)
            except Exception as error:
                failures += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{os.path.basename(place.filename)}:{place.lineno}"
                print(f"seed {seed}: {type(error).__name__} at {where}: {str(error)[:300]}", flush=True)
    print(f"{options.count} schedules, {failures} failures; steps: {dict(tally.most_common())}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
