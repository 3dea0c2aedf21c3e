"""The hazards, TVM's traces and the tuned workloads that the tests share."""

import json
import tomllib
from pathlib import Path

import numpy as np

import tir
from tir.ir.stmt import Block, For
from tir.ir.visit import children
from tir.schedule.site import child_blocks

ROOT = Path(__file__).parents[2]
DATA, WORKLOADS = ROOT / "tests/data", ROOT / "benchmarks/workloads"
HAZARDS = {path.stem: tomllib.loads(path.read_text()) for path in sorted(DATA.glob("hazards/*.toml"))}
TRACES = {r["name"]: r for r in map(json.loads, (DATA / "tvm/traces.jsonl").read_text().splitlines())}
TUNED = [f"{path.parent.name}/{path.stem}" for path in sorted(WORKLOADS.glob("tvm_tuned/*/*.json"))]


def replayed(name, remove_postproc=False):
    """The schedule of one of `TRACES` or `TUNED`."""
    if name in TRACES:
        func, trace = tir.parse(TRACES[name]["program"]), tir.Trace.from_json(TRACES[name]["trace"])
    else:
        func = tir.load(WORKLOADS / f"{Path(name).name}.py")
        trace = tir.Trace.load(WORKLOADS / f"tvm_tuned/{name}.json")
    sch = tir.Schedule(func)
    trace.apply(sch, remove_postproc=remove_postproc)
    return sch


def outline(func):
    """Each innermost block's loops, as TVM's records give them."""
    leaves = {}

    def visit(stmt, loops):
        if isinstance(stmt, For):
            loops = [*loops, [stmt.length, stmt.kind.name.lower()]]
        if isinstance(stmt, Block) and not child_blocks(children(stmt)):
            leaves[stmt.name] = loops
        for child in children(stmt):
            visit(child, loops)

    visit(func.root, [])
    return leaves


def plain_arrays(func, rng, given=None):
    """Floats in [-1, 1) and integers in [0, 100), but for those given by name."""

    def make(param):
        shape = param.shape
        return np.array(rng.uniform(-1, 1, shape) if param.dtype.is_float else rng.integers(0, 100, shape), param.dtype)

    return [given[param.name] if param.name in (given or {}) else make(param) for param in func.params]
