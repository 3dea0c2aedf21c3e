"""Sliding windows against the best of many tiled schedules that recompute their halos.

python benchmarks/sliding.py [NAME ...] [--seconds S] [--build-only]
"""

import argparse
import itertools
import runpy
from math import prod
from pathlib import Path

from harness import in_tir, timing, workloads

import tir
from tir.analysis.levels import stored_blocks
from tir.ir.visit import allocated_buffers

EXAMPLES = Path(__file__).parents[1] / "examples"
SLIDING = runpy.run_path(str(EXAMPLES / "sliding_windows.py"))["SCHEDULES"]
TILES = list(itertools.product((8, 32, 96), (256, 1280, 2560)))
STAGES = {  # What is kept in a tile, last first. The other stages are inlined.
    "blur": ["blur_x"],
    "harris": ["gx", "gy"],
    "stencil_chain": [f"step{n}" for n in range(7, 0, -1)],
}
FINALISTS, ROUNDS = 2, 5


def in_tiles(sch, rows, columns, *names):
    y, x = sch.get_loops(sch.get_block("Y"))
    y0, y1 = sch.split(y, [None, rows])
    x0, x1 = sch.split(x, [None, columns])
    sch.reorder(y0, x0, y1, x1)
    for name in names:
        sch.compute_at(sch.get_block(name), x0)
    sch.parallel(y0)
    return sch


def tiled(func, kept, rows, columns):
    sch = tir.Schedule(func)
    for buffer in func.root.allocs:
        if buffer.name not in kept:
            sch.compute_inline(buffer.name)
    return in_tiles(sch, rows, columns, *kept)


def temporaries(sch):
    """Of one thread, in rows of the output."""
    buffers = [buffer for buffer in allocated_buffers(tir.lower(sch).root) if buffer.scope != "register"]
    return sum(prod(buffer.shape) for buffer in buffers) / sch.func.params[-1].shape[-1]


def compare(name, seconds, build_only):
    func = workloads.program(name)
    schedules = {f"{rows}x{columns} tiles": tiled(func, STAGES[name], rows, columns) for rows, columns in TILES}
    if not stored_blocks((hand := in_tir.hand_schedule(name, func)).func.root):  # A rival must not slide itself.
        schedules["hand schedule"] = hand
    schedules["sliding"] = SLIDING[name](func, tir.Target.host())
    kernels = {label: tir.build(sch) for label, sch in schedules.items()}
    if build_only:
        return
    arrays = workloads.arguments(func)

    def time(label, share):
        return timing.milliseconds(lambda: kernels[label](*arrays), seconds * share)

    rivals = sorted(
        [label for label in kernels if label != "sliding"], key=lambda label: time(label, 0.3 / len(kernels))
    )
    # The finalists take turns, so that a slow spell of the machine falls on all of them.
    labels = [*rivals[:FINALISTS], "sliding"]
    rounds = [[time(label, 0.7 / ROUNDS / len(labels)) for label in labels] for _ in range(ROUNDS)]
    best = dict(zip(labels, map(min, zip(*rounds))))
    rival = min(labels[:-1], key=best.get)
    error = workloads.error_of(name, arrays[:-1], arrays[-1])
    assert error < 1e-4, f"{name} is off by {error}"
    print(
        f"{name:14} sliding {best['sliding']:6.3f} ms, {temporaries(schedules['sliding']):5.1f} rows"
        f" | {rival:15} {best[rival]:6.3f} ms, {temporaries(schedules[rival]):5.1f} rows"
        f" | {best[rival] / best['sliding']:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SLIDING)}; all by default")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each workload")
    parser.add_argument("--build-only", action="store_true", help="fill the kernel cache, and time nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SLIDING):
        parser.error(f"there is no workload {unknown.pop()}")
    for name in options.names or SLIDING:
        compare(name, options.seconds, options.build_only)


if __name__ == "__main__":
    main()
