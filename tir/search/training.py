"""Trains the cost model: `measure` times schedules of random pipelines on this machine, and `fit` learns from them."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from tqdm import tqdm

from tir.codegen.arguments import aligned_zeros, shape_at
from tir.codegen.kernel import Kernel, build
from tir.codegen.target import Target
from tir.ir.errors import ArgumentError, Error
from tir.ir.stmt import Func
from tir.search.autoscheduler import Candidate, Search
from tir.search.features import FEATURES, TERMS
from tir.search.fitting import Sample, fitted, quality
from tir.search.model import Floats, LearnedModel, default_model
from tir.search.random_pipelines import random_pipeline

_SLOWEST = 0.012  # Predicted seconds.
_HELD_OUT = 5  # One program in so many.
_ROUNDS = 4


def drawn(seed: int) -> tuple[Func, Target]:
    """A random pipeline, and this machine or one with narrower vectors or a single core."""
    rng, host = Random(seed), Target.host()
    func = random_pipeline(rng, int(2 ** rng.uniform(18.5, 23)))
    narrower = [t for name in ("x86-64-v3", "x86-64-v3", "x86-64-v2") if (t := Target(name)).runs_on(host)]
    name = rng.choice([host.name] * 6 + [target.name for target in narrower])
    return func, Target(name, rng.choice([host.cores] * 5 + [1]), host.caches)


def explored(seed: int) -> list[Candidate]:
    """The best schedule, the best under prices that are wrong at random, and mutations of these."""
    (func, target), rng = drawn(seed), Random(seed)
    searches = [Search(func, target=target, passes=1)]
    if searches[0].best()[0].cost > _SLOWEST:
        return []
    searches += [Search(func, target=target, model=_distorted(rng), beam_size=1) for _ in range(3)]
    found: list[Candidate] = []
    for search in searches:
        (best,) = search.best()
        found += [best, *search.mutations(best, 1, rng, spread=1.0)]
    distinct = {repr(candidate.features): candidate for candidate in found if candidate.features}
    return [c for c in distinct.values() if default_model()(_rows(c)).sum() < 6 * found[0].cost]


def _distorted(rng: Random) -> Callable[[Floats], Floats]:
    scales = np.array([rng.lognormvariate(0, 1.2) if name in TERMS else 1 for name in FEATURES])
    return lambda features: default_model()(features * scales)


def _rows(candidate: Candidate) -> Floats:
    return np.array([list(stage.values()) for stage in candidate.features.values()])


def timed(kernels: Sequence[Kernel], seconds: float) -> list[float]:
    """The least time of each. They take turns, so that a slow spell of the machine falls on all alike."""
    arrays = [aligned_zeros(shape_at(buffer, {}), str(buffer.dtype)) for buffer in kernels[0].func.buffers]
    for array in arrays:
        array[...] = 1
    least = [math.inf] * len(kernels)
    for _ in range(_ROUNDS):
        for number, kernel in enumerate(kernels):
            end, calls = time.perf_counter() + seconds / _ROUNDS, 0
            while (start := time.perf_counter()) < end or calls < 2:
                kernel(*arrays)
                least[number], calls = min(least[number], time.perf_counter() - start), calls + 1
    return least


def measure(path: Path, seeds: range) -> None:
    with path.open("a") as file:
        for seed in tqdm(seeds, unit="program", disable=None):
            if len(candidates := explored(seed)) < 2:
                continue
            kernels = [build(candidate.schedule, drawn(seed)[1]) for candidate in candidates]
            for candidate, seconds in zip(candidates, timed(kernels, 0.02)):
                record = {"program": seed, "seconds": seconds, "stages": list(candidate.features.values())}
                print(json.dumps(record), file=file, flush=True)


def read(path: Path) -> list[Sample]:
    def sample(record: dict[str, Any]) -> Sample:
        rows = np.array([[stage[name] for name in FEATURES] for stage in record["stages"]], float)
        return Sample(int(record["program"]), rows.reshape(-1, len(FEATURES)), float(record["seconds"]))

    try:
        return [sample(json.loads(line)) for line in path.read_text().splitlines()]
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{path} does not hold this version's measurements: {error!r}") from None


def fit(paths: Sequence[Path], output: Path) -> None:
    # Files may come from different machines, so their programs are kept apart.
    samples = [s._replace(program=s.program * len(paths) + n) for n, path in enumerate(paths) for s in read(path)]
    programs = sorted({sample.program for sample in samples})
    if len(programs) < _HELD_OUT:
        raise ArgumentError(f"fitting needs at least {_HELD_OUT} programs, not {len(programs)}")
    unseen = set(programs[::_HELD_OUT])
    model = fitted([sample for sample in samples if sample.program not in unseen])
    model.save(output)
    print(f"{len(samples)} schedules of {len(programs)} programs. On the {len(unseen)} programs held out:")
    for name, judged in (("before training", LearnedModel.untrained()), ("after training", model)):
        print(f"{name}: {quality(judged, [sample for sample in samples if sample.program in unseen])}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tir.search.training", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    sub = commands.add_parser("measure", help="append measurements to a file")
    sub.add_argument("file", type=Path)
    sub.add_argument("--first", type=int, default=0, help="the seed of the first program")
    sub.add_argument("--programs", type=int, default=500, help="how many (default: 500)")
    sub = commands.add_parser("fit", help="learn weights from files of measurements")
    sub.add_argument("files", type=Path, nargs="+")
    sub.add_argument("-o", "--output", type=Path, required=True, help="the .npz file to write")
    options = parser.parse_args(arguments)
    try:
        if options.command == "measure":
            measure(options.file, range(options.first, options.first + options.programs))
        else:
            fit(options.files, options.output)
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
