"""The engine against brute force: no illegal step is accepted, counterexamples are real, and few steps go unproved.

python fuzz/prover.py FIRST_SEED COUNT [--show KIND]
"""

import argparse
import collections
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.prover_check import verdicts  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--show", choices=["unproved", "overcautious", "illegal"], help="print each such refusal")
    options = parser.parse_args()
    tally, failures = collections.Counter(), 0
    for seed in range(options.first, options.first + options.count):
        try:
            for name, kind, objections in verdicts(seed):
                tally[kind] += 1
                if kind == options.show:
                    print(f"seed {seed}: {name}: {objections[0]}", flush=True)
        except AssertionError as error:
            failures += 1
            print(f"seed {seed}: {error}", flush=True)
    legal = tally.total() - tally["illegal"]
    print(f"{dict(tally)}; {failures} failures; {tally['unproved'] / legal:.2%} of the legal steps went unproved")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
