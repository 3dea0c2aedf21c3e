"""Times the rewriter itself, beside TVM if that is installed: import, parse, print, steps, replay, build, commands.

Each part runs in a fresh process with an empty kernel cache. Each trace is timed once, tir and TVM in turn, so that
no figure comes from having seen the same trace before. The figures are medians.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

from harness.rewriters import Tir, Tvm

HERE = Path(__file__).resolve().parent
DATABASE = HERE.parent / "tests/data/tvm/database"
SYSTEMS = [Tir, Tvm] if find_spec("tvm") else [Tir]


class Times(defaultdict):
    """Seconds, by operation and system."""

    def __init__(self):
        super().__init__(list)

    @contextmanager
    def of(self, operation, system):
        started = time.perf_counter()
        yield
        self[operation, system.name].append(time.perf_counter() - started)

    def add_up(self, total, operations):
        for system in SYSTEMS:
            self[total, system.name] = list(map(sum, zip(*[self[each, system.name] for each in operations])))


def imports(times, records):
    for system in SYSTEMS * 3:
        for operation, code in system.imports.items():
            timed = f"import time; started = time.perf_counter(); {code}; print(time.perf_counter() - started)"
            times[operation, system.name].append(float(subprocess.check_output([sys.executable, "-c", timed])))
    for operation in Tir.imports:
        times[operation, Tvm.name] = times["import", Tvm.name]


def pipeline(times, records):
    systems = [system() for system in SYSTEMS]
    for record in records:
        for system in systems:
            with times.of("parse", system):
                func = system.parse(record["program"])
            with times.of("replay", system):
                sch = system.replay(func, record["trace"])
            with times.of("build", system):
                built = system.build(sch)
            with times.of("load", system):
                system.load(built)
    times.add_up("parse and replay", ["parse", "replay"])
    times.add_up("text to built kernel", ["parse", "replay", "build"])
    times.add_up("text to callable kernel", ["parse", "replay", "build", "load"])


def steps(times, records):
    systems = [system() for system in SYSTEMS]
    for record in records:
        for system in systems:
            for name, take in system.steps(system.parse(record["program"]), record["trace"]):
                with times.of(name, system):
                    take()


def stages(times, records):
    systems = [system() for system in SYSTEMS]
    for record in records:
        for system in systems:
            sch = system.replay(system.parse(record["program"]), record["trace"], remove_postproc=True)
            for operation, run in system.stages(sch):
                with times.of(operation, system):
                    run()


def large(times, records):
    """A chain of 200 stages, each split, vectorized and made parallel."""
    import tir
    from tir import te

    X = stage = te.placeholder((256, 256), name="X")
    for number in range(200):
        stage = te.compute(X.shape, lambda i, j, last=stage: last[i, j] * 0.5 + X[i, j], f"S{number}")
    sch = tir.Schedule(te.function(X, stage))
    for number in range(200):
        i, j = sch.get_loops(f"S{number}")
        sch.vectorize(sch.split(j, [None, 16])[1])
        sch.parallel(i)
    text = sch.original.script().replace("T.block", "T.sblock").replace("T.alloc_buffer", "T.sblock_alloc_buffer")
    record = {"program": text.replace("@T.prim_func", "@T.prim_func(s_tir=True)"), "trace": sch.trace.to_json()}
    # Writing the trace has filled this process's cache of proofs.
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        times.update(pool.submit(measure, pipeline, [record]).result())


def commands(times, records):
    program = [str(DATABASE / "matmul.py"), "--trace", str(DATABASE)]
    for command in ["apply", "emit", "run --seconds 0", "check", "explain"] * 3:
        with tempfile.TemporaryDirectory() as cache, times.of(f"tir {command}", Tir):
            line = [sys.executable, "-m", "tir", *command.split(), *program]
            subprocess.run(line, env=os.environ | {"TIR_CACHE_DIR": cache}, stdout=subprocess.DEVNULL, check=True)


PARTS = {part.__name__: part for part in (imports, pipeline, steps, stages, large, commands)}


def measure(part, records):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TIR_CACHE_DIR"] = cache
        part(times := Times(), records)
    return dict(times)


def report(title, times):
    print(f"\n| {title:<28} | count |    tir, ms |    TVM, ms | TVM / tir |")
    print(f"|{'-' * 30}|------:|-----------:|-----------:|----------:|")
    for operation in dict.fromkeys(operation for operation, _ in times):
        ours, theirs = (statistics.median(times.get((operation, s.name)) or [0]) * 1e3 for s in (Tir, Tvm))
        beside = f"{theirs:10.3f} | {theirs / ours:8.2f}x" if theirs else f"{'':10} | {'':9}"
        print(f"| {operation:<28} | {len(times[operation, Tir.name]):5} | {ours:10.3f} | {beside} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--traces", type=Path, default=DATABASE.parent / "traces.jsonl", help="programs and traces")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth trace")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part named {unknown.pop()}")
    records = [json.loads(line) for line in args.traces.read_text().splitlines()[:: args.every]]
    for name in args.parts:
        with ProcessPoolExecutor(1) as pool:
            report(name, pool.submit(measure, PARTS[name], records).result())


if __name__ == "__main__":
    main()
