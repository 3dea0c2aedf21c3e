"""What the campaigns over a range of seeds share. Importing it makes the tests' helpers importable."""

import argparse
import collections
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

WANT_OF_PROOF = re.compile("within its budget|could not show|does not model")


def run(description, trial, compile_every=1):
    """Calls `trial(seed, compiled, tally, show)` for each seed on the command line. A failure is an exception."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--compile-every", type=int, default=compile_every, metavar="N", help="run one in N as C too; 0 for none"
    )
    parser.add_argument("--show", action="store_true", help="print each case")
    options = parser.parse_args()
    tally, failures = collections.Counter(), 0
    with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
        for seed in range(options.first, options.first + options.count):
            compiled = bool(options.compile_every) and seed % options.compile_every == 0
            try:
                trial(seed, compiled, tally, options.show)
            except Exception as error:
                failures += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{os.path.basename(place.filename)}:{place.lineno}"
                print(f"seed {seed}: {type(error).__name__} at {where}: {str(error).strip()[:300]}", flush=True)
    print(f"{options.count} seeds, {failures} failures; {dict(tally.most_common())}")
    sys.exit(bool(failures))
