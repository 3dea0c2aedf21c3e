"""Random pipelines with sliding windows: each must keep its answer when lowered, and some are compiled too.

python fuzz/pipelines.py FIRST_SEED COUNT [--compile-every N] [--show]
"""

import argparse
import collections
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.random_pipelines import trial

SLOW_SECONDS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--compile-every", type=int, default=20, metavar="N", help="run one in N as C too; 0 for none")
    parser.add_argument("--show", action="store_true", help="print each program, before and after sliding")
    options = parser.parse_args()
    tally, failures = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
        for seed in range(options.first, options.first + options.count):
            start = time.process_time()
            try:
                notes = trial(seed, options.compile_every and seed % options.compile_every == 0, options.show)
                tally.update(notes)
                tally["pipelines in which a stage slides"] += any(note.startswith("it slides") for note in notes)
            except Exception as error:
                failures += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{os.path.basename(place.filename)}:{place.lineno}"
                print(f"seed {seed}: {type(error).__name__} at {where}: {str(error).strip()[:200]}", flush=True)
            if (seconds := time.process_time() - start) > SLOW_SECONDS:
                print(f"seed {seed} took {seconds:.0f} s", flush=True)
    print(*[f"{count:7} {note}" for note, count in tally.most_common()], sep="\n")
    print(f"{options.count} pipelines, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
