"""Autoschedules random programs for random machines: each result must keep the answer, interpreted and compiled.

python fuzz/autoschedule.py FIRST_SEED COUNT [--compile-every N] [--show]
"""

import random
import re

import numpy as np
from campaign import run

import tir
from tir.ir.expr import Const
from tir.ir.stmt import For
from tir.ir.visit import walk
from tir.search import Search
from tir.search.random_pipelines import random_pipeline
from tir.testing.assertions import assert_same_answer
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments

TARGETS = ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")


def program(rng):
    if rng.random() < 0.4:
        return random_pipeline(rng, rng.choice([1, 30, 200, 600]))
    func = random_program(rng)
    loops = [stmt for stmt in walk(func.root) if isinstance(stmt, For) and stmt.length]
    if loops and rng.random() < 0.2:
        return with_empty_extent(func, rng.choice(loops).length)
    return func


def with_empty_extent(func, extent):
    """Each number in the text that is `extent` becomes 0, unless the program is then invalid."""
    try:
        empty = tir.parse(re.sub(rf"(?<![\w.])(?<!\d\(){extent}(?=[,)])", "0", func.script()))
        tir.lower(empty, passes=[])
    except tir.ProgramError:
        return func
    return empty


def random_model(seed):
    """Programs small enough to interpret are not worth tiling, so a model with arbitrary tastes chooses for them."""
    return lambda rows: 1.5 + np.sin(np.log1p(rows) @ np.random.default_rng(seed).normal(size=rows.shape[1]))


def trial(seed, compiled, tally, show=False):
    """Raises if the schedule drawn from `seed` goes wrong."""
    rng = random.Random(seed)
    start = tir.Schedule(func := program(rng))
    if rng.random() < 0.15:
        random_schedule(start, rng, rng.randint(1, 3))
    if show:
        print(start.func)
    search = Search(
        start,
        target=tir.Target(rng.choice(TARGETS), rng.choice([1, 2, 4, 16])),
        estimates={size.name: rng.choice([1, 7, 64, 1000]) for size in func.sizes},
        model=rng.choice([None, random_model(seed)]),
        beam_size=rng.choice([1, 2, None]),
        dropout=rng.choice([100, 100, 5]),
        seed=seed,
    )
    sch = search.best(1)[0].schedule
    if show:
        print(sch.trace, sch, sep="\n")
    tally.update({step.name for step in sch.steps[len(start.steps) :] if not step.name.startswith("get_")})
    extents = {stmt.extent for stmt in walk(func.root) if isinstance(stmt, For)}
    tally.update(f"extent of {n}" for n in (0, 1) if Const(n) in extents)
    assert_same_answer(func, sch, random_arguments(func, rng), compiled)


if __name__ == "__main__":
    run(__doc__, trial)
