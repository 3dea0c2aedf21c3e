"""Random schedules of kernels with rows long enough for whole vectors, tiles and borders, on several targets.

python fuzz/lowering.py FIRST_SEED COUNT [--through passes|c] [--show]
"""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

import tir

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.lowering_cases import assert_every_pass_is_right, random_case, results


def trial(seed, through, show):
    func, sch, target, arrays = random_case(seed)
    if show:
        print(target, sch.trace, sch.func, tir.lower(sch, target), sep="\n")
    if through == "passes":
        assert_every_pass_is_right(sch, target, arrays)
    else:
        expected = results(func, arrays)
        tir.build(sch, target=target if target.runs_on(tir.Target.host()) else tir.Target("x86-64-v2"))(*arrays)
        np.testing.assert_equal(arrays, expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--through", choices=["passes", "c"], default="c")
    parser.add_argument("--show", action="store_true", help="print each schedule and its lowering")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
        for seed in range(options.first, options.first + options.count):
            try:
                trial(seed, options.through, options.show)
            except Exception as error:
                failures += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{os.path.basename(place.filename)}:{place.lineno}"
                print(f"seed {seed}: {type(error).__name__} at {where}: {str(error)[:300]}", flush=True)
    print(f"{options.count} schedules, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
