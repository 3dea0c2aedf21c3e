"""Random stage graphs through merge, compute_with and inline_at: each must be right or cleanly refused.

python fuzz/stage_graphs.py FIRST_SEED COUNT [--compile-every N] [--show]
"""

import argparse
import collections
import os
import sys
import tempfile
import traceback
from pathlib import Path

from schedules import WANT_OF_PROOF

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.stage_graphs import check_graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--compile-every", type=int, default=10, help="how often a schedule also goes through C")
    parser.add_argument("--show", action="store_true", help="print each program and its trace")
    options = parser.parse_args()
    tally, failures = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
        for seed in range(options.first, options.first + options.count):
            try:
                sch, refusals = check_graph(seed, seed % options.compile_every == 0, options.show)
            except Exception as error:
                failures += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{os.path.basename(place.filename)}:{place.lineno}"
                print(f"seed {seed}: {type(error).__name__} at {where}: {str(error)[:300]}", flush=True)
                continue
            tally.update(step.name for step in sch.steps if not step.name.startswith("get_"))
            tally.update(f"{kind} {'unproved' if WANT_OF_PROOF.search(str(r)) else 'refused'}" for kind, r in refusals)
    print(f"{options.count} graphs, {failures} failures; steps: {dict(sorted(tally.items()))}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
