"""The hazards, TVM's traces and the tuned workloads that the tests share."""

import json
import tomllib
from pathlib import Path

import tir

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
