"""How the time and memory of parsing, replay and lowering grow with the stages, the steps and the extents.

python benchmarks/scaling.py [CASE ...] [--repeats N] [--no-memory]

Each figure is the ratio of a job ten times as large to the small one, which may be at most 15. For extents, the
arrays are 4096 times as large and the ratio should be 1.
"""

import argparse
import gc
import json
import sys
import time
import tracemalloc

import tir

SMALL, LARGE, LIMIT, EXTENT_LIMIT = 20, 200, 15, 1.5
PHASES = ("parse", "replay", "lower")


def program(count, extent, formula, halo=0, outputs=1):
    """Stages S1 to S<count> over [y, x]. `formula(n)` may use k, and then the stage is a sum over it."""
    rows = [extent + halo * (count - n) for n in range(count + 1)]
    params = [0, *range(count + 1 - outputs, count + 1)]
    buffers = ", ".join(f'S{n}: T.Buffer(({rows[n]}, {extent}), "float32")' for n in params)
    lines = [f"S{n} = T.alloc_buffer(({rows[n]}, {extent}))" for n in range(1, count + 1 - outputs)]
    for n in range(1, count + 1):
        value, target = formula(n), f"S{n}[y, x]"
        sums = "k" in value
        lines += [
            f"for i, j{', r' * sums} in T.grid({rows[n]}, {extent}{', 8' * sums}):",
            f'    with T.block("S{n}"):',
            f'        y, x{", k" * sums} = T.axis.remap("SS{"R" * sums}", [i, j{", r" * sums}])',
            *["        with T.init():", f"            {target} = T.float32(0)"] * sums,
            f"        {target} = {f'{target} + ' * sums}{value}",
        ]
    return f"@T.prim_func\ndef main({buffers}):\n" + "".join(f"    {line}\n" for line in lines)


def pointwise(count, extent):
    return program(count, extent, lambda n: f"S{n - 1}[y, x] * T.float32(0.5) + S0[y, x]")


def stencils(count, extent):
    return program(count, extent, lambda n: f"S{n - 1}[y, x] + S{n - 1}[y + 2, x]", halo=2)


def layers(count, extent):
    return program(count, extent, lambda n: f"S{n - 1}[y, k] * S0[k, x]" if n % 2 else f"T.max(S{n - 1}[y, x], 0.0)")


def branches(count, extent):
    return program(count, extent, lambda n: f"S0[y, x] * T.float32({n})", outputs=count)


def hub(count, extent):
    """Each stage reads the first, and the last adds them all up."""
    total = " + ".join(f"S{n}[y, x]" for n in range(1, count))
    return program(count, extent, lambda n: total if n == count else f"S{min(n - 1, 1)}[y, x] * T.float32({n})")


def one_stage(count, extent):
    return pointwise(1, extent)


def _tile(sch, name):
    y, x, *_ = sch.get_loops(name)
    strip, _ = sch.split(y, [None, 8])
    sch.parallel(strip)
    sch.vectorize(sch.split(x, [None, 16])[1])
    return strip


def tile_each(sch, count):
    for n in range(1, count + 1):
        _tile(sch, f"S{n}")


def compute_in_fours(sch, count):
    for last in range(count, 0, -4):
        strip = _tile(sch, f"S{last}")
        for n in range(last - 1, last - 4, -1):
            sch.compute_at(f"S{n}", strip)
            sch.vectorize(sch.get_loops(f"S{n}")[-1])


def slide_in_fours(sch, count):
    for last in range(count, 0, -4):
        strip, row = sch.split(sch.get_loops(f"S{last}")[0], [None, 32])
        sch.parallel(strip)
        for n in range(last - 1, last - 4, -1):
            sch.compute_at(f"S{n}", row)
            sch.store_at(f"S{n}", strip)


def slide_all(sch, count):
    row = sch.get_loops(f"S{count}")[0]
    for n in range(count - 1, 0, -1):
        sch.compute_at(f"S{n}", row)
        sch.store_at(f"S{n}", None)


def cache_and_factor(sch, count):
    for n in range(1, count + 1, 2):
        sch.cache_read(f"S{n}", 0, "global")
        sch.rfactor(sch.split(sch.get_loops(f"S{n}")[2], [None, 4])[1], 0)


def compute_all_at_last(sch, count):
    strip = _tile(sch, f"S{count}")
    for n in range(count - 1, 0, -1):
        sch.compute_at(f"S{n}", strip)
        sch.vectorize(sch.get_loops(f"S{n}")[-1])


def compute_all_at_first(sch, count):
    strip = _tile(sch, "S1")
    for n in range(2, count + 1):
        sch.reverse_compute_at(f"S{n}", strip)


def inline_in_fours(sch, count):
    for n in range(1, count + 1):
        if n % 4:
            sch.compute_inline(f"S{n}")


def inline_all(sch, count):
    for n in range(1, count):
        sch.compute_inline(f"S{n}")


def inline_all_backwards(sch, count):
    for n in range(count - 1, 0, -1):
        sch.compute_inline(f"S{n}")


def reverse_inline_all(sch, count):
    for n in range(2, count + 1):
        sch.reverse_compute_inline(f"S{n}")


def cache_and_postprocess(sch, count):
    for n in range(1, count + 1, 2):
        y, x, k = sch.get_loops(f"S{n}")
        (y0, y1), (x0, x1) = sch.split(y, [None, 4]), sch.split(x, [None, 16])
        sch.reorder(y0, x0, k, y1, x1)
        sch.reverse_compute_at(sch.cache_write(f"S{n}", 0, "global"), x0)
    for key, budget in (("parallel", 32), ("vectorize", 64), ("unroll_explicit", 16)):
        sch.annotate("root", f"meta_schedule.{key}", budget)


def compute_all_with_first(sch, count):
    loop = sch.get_loops("S1")[0]
    for n in range(2, count + 1):
        sch.compute_with(f"S{n}", loop)


def inline_at_deepest(sch, count):
    sch.inline_at()


def split_and_fuse_again(sch, count):
    y, x = sch.get_loops("S1")
    for _ in range(count):
        outer, inner = sch.split(x, [None, 4])
        sch.reorder(outer, y)
        sch.reorder(y, outer)
        x = sch.fuse(outer, inner)


CASES = {
    "tile": (pointwise, tile_each),
    "compute_at, fours": (stencils, compute_in_fours),
    "compute_at, all": (pointwise, compute_all_at_last),
    "compute_at, halos": (stencils, compute_all_at_last),
    "compute_at, hub": (hub, compute_all_at_last),
    "store_at, fours": (stencils, slide_in_fours),
    "store_at, all": (stencils, slide_all),
    "rfactor": (layers, cache_and_factor),
    "reverse_compute_at": (pointwise, compute_all_at_first),
    "inline, fours": (stencils, inline_in_fours),
    "inline, all": (pointwise, inline_all),
    "inline, backwards": (pointwise, inline_all_backwards),
    "reverse inline": (pointwise, reverse_inline_all),
    "postprocess": (layers, cache_and_postprocess),
    "compute_with": (branches, compute_all_with_first),
    "inline_at": (pointwise, inline_at_deepest),
    "inline_at, layers": (layers, inline_at_deepest),
    "inline_at, hub": (hub, inline_at_deepest),
    "steps": (one_stage, split_and_fuse_again),
}


def job(case, count, extent):
    """The text of the program, and of its trace."""
    make, schedule = CASES[case]
    text = make(count, extent)
    sch = tir.Schedule(tir.parse(text))
    schedule(sch, count)
    return text, json.dumps(sch.trace.to_json())


def replayed(func, trace):
    sch = tir.Schedule(func)
    tir.Trace.from_json(trace).apply(sch)
    tir.postproc.apply(sch)
    return sch


def run(text, trace, measure):
    """One figure for each phase. The program is parsed anew, so nothing that is cached on it carries over."""
    func, parsing = measure(tir.parse, text)
    sch, replay = measure(replayed, func, trace)
    return parsing, replay, measure(tir.lower, sch)[1]


def seconds(phase, *arguments):
    gc.collect()
    start = time.process_time()
    return phase(*arguments), time.process_time() - start


def peak_bytes(phase, *arguments):
    tracemalloc.start()
    result, peak = phase(*arguments), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


def best(jobs, measure, repeats):
    """For each job, the least figure of each phase. The jobs take turns, so that a slow spell touches them all."""
    rounds = [[run(*each, measure) for each in jobs] for _ in range(repeats)]
    return [[min(figures) for figures in zip(*runs)] for runs in zip(*rounds)]


def _ratios(large, small):
    return [a / b for a, b in zip(large, small)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"the start of any of: {'; '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true", help="tracing allocations is slow")
    options = parser.parse_args()
    titles = [f"ms at {LARGE}", "time, 10x", "time, extents"] + ["memory, 10x"] * (not options.no_memory)
    print(f"{'':20}" + "".join(f"{title:>24}" for title in titles))
    print(f"{'':20}" + ("   " + "".join(f"{phase:>7}" for phase in PHASES)) * len(titles))
    within = True
    for case in [case for case in CASES if case.startswith(tuple(options.cases) or "")]:
        jobs = [job(case, SMALL, 256), job(case, LARGE, 256), job(case, SMALL, 256 * 64)]
        small, large, wide = best(jobs, seconds, options.repeats)
        columns = [[1e3 * figure for figure in large], _ratios(large, small), _ratios(wide, small)]
        if not options.no_memory:
            columns.append(_ratios(*reversed(best(jobs[:2], peak_bytes, 1))))
        over = any(max(ratios) > limit for ratios, limit in zip(columns[1:], (LIMIT, EXTENT_LIMIT, LIMIT)))
        within &= not over
        figures = "".join("   " + "".join(f"{figure:7.1f}" for figure in column) for column in columns)
        print(f"{case:20}{figures}{'  over' * over}", flush=True)
    return not within


if __name__ == "__main__":
    sys.exit(main())
