"""How much of its speed per element a hand schedule keeps with symbolic sizes, and with sizes one off its tiles."""

import argparse
import math
import runpy
import statistics
from pathlib import Path

import numpy as np
from harness import workloads
from harness.timing import milliseconds

import tir
from tir import te

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
PROGRAMS = runpy.run_path(str(EXAMPLES / "workloads.py"))
SCHEDULES = runpy.run_path(str(EXAMPLES / "hand_schedules.py"))["SCHEDULES"]
SIZES = {"matmul": (768, 1024, 512), "softmax": (3072, 512), "blur": (1536, 2560)}
CASES = [(offset, symbolic) for symbolic in (False, True) for offset in (0, -1, 1)]
ROUNDS = 5


def checked_call(name, sizes, symbolic):
    fixed = PROGRAMS[name](*sizes)
    func = PROGRAMS[name](*[te.size(f"n{k}") for k in range(len(sizes))]) if symbolic else fixed
    kernel, arrays = tir.build(SCHEDULES[name](func, tir.Target.host())), workloads.arguments(fixed)
    kernel(*arrays)
    np.testing.assert_array_less(workloads.error_of(name, arrays[:-1], arrays[-1]), 1e-4)
    return lambda: kernel(*arrays)


def shares(name, seconds):
    """The cases take turns, so that a drift of the machine touches all alike."""
    sizes = [[size + offset for size in SIZES[name]] for offset, _ in CASES]
    calls = [checked_call(name, own, symbolic) for own, (_, symbolic) in zip(sizes, CASES)]
    rounds = [[milliseconds(call, seconds / ROUNDS) for call in calls] for _ in range(ROUNDS)]
    speeds = [math.prod(own) / statistics.median(times) for own, times in zip(sizes, zip(*rounds))]
    return [speed / speeds[0] for speed in speeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time each cell")
    seconds = parser.parse_args().seconds
    titles = [("symbolic" if symbolic else "fixed") + (f", {offset:+}" if offset else "") for offset, symbolic in CASES]
    print(f"| Workload | {' | '.join(titles)} |\n{'| --- ' * (len(CASES) + 1)}|")
    for name in SIZES:
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in shares(name, seconds))} |", flush=True)


if __name__ == "__main__":
    main()
