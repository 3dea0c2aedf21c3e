"""The benchmark's columns. Run as a module, it measures one of them and prints a line of JSON for each workload.

Each column gets a process of its own, because idle thread pools spin and would slow the next one.
"""

import json
import sys
import traceback
from importlib import import_module
from typing import NamedTuple

from harness import workloads
from harness.timing import milliseconds

TOLERANCE = 1e-4


class Column(NamedTuple):
    title: str
    module: str
    options: tuple = ()
    needs: str | None = None  # The package of a peer.


COLUMNS = {
    "hand": Column("tir, hand", "in_tir", ("hand",)),
    "auto": Column("tir, auto", "in_tir", ("auto",)),
    "tuned": Column("tir, tuned", "in_tir", ("tuned",)),
    "replay": Column("tir, TVM's trace", "in_tir", ("replay",)),
    "torch": Column("PyTorch", "in_torch", (False,), "torch"),
    "inductor": Column("torch.compile", "in_torch", (True,), "torch"),
    "adams": Column("Halide Adams", "in_halide", ("Adams2019",), "halide"),
    "mullapudi": Column("Halide Mullapudi", "in_halide", ("Mullapudi2016",), "halide"),
    "tvm": Column("TVM tuned", "in_tvm", (), "tvm"),
    "limit": Column("Limit", "limits"),
}


def _measure(key, name, seconds, tuning_seconds):
    column, arrays = COLUMNS[key], workloads.arguments(workloads.program(name))
    module = import_module(f"harness.{column.module}")
    if key == "limit":
        return module.limit(name, arrays) if seconds else {}
    call = module.prepare(name, arrays, *column.options, *[tuning_seconds] * (key == "tuned"))
    if call is None:
        return {}
    call()
    row = {"ms": milliseconds(call, seconds)} if seconds else {}
    error = workloads.error_of(name, arrays[:-1], call())
    return row | {"error": error} if error <= TOLERANCE else {"failed": f"wrong result, off by {error:.2g}"}


def main(key, seconds, tuning_seconds, *names):
    for name in names:
        try:
            row = _measure(key, name, float(seconds), float(tuning_seconds))
        except Exception as error:  # One failure is a cell of the table, not the end of the run.
            traceback.print_exc()
            row = {"failed": f"{type(error).__name__}: {error}"[:200]}
        print(json.dumps({"column": key, "workload": name} | row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
