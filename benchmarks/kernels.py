"""Times tir's kernels beside PyTorch, torch.compile, Halide and TVM, and checks every result.

The peers are the `peers` extra; those that are not installed are left out. The first run takes several minutes,
because Halide's Adams autoscheduler is slow. Compiled kernels are then kept in tir's cache folder.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from harness.columns import COLUMNS
from harness.report import Report
from harness.workloads import EXTRA_NAMES, LAYER_NAMES, NAMES

import tir

HERE = Path(__file__).resolve().parent
AVX2 = {"BENCHMARK_AVX2": "1", "ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
AVX2 |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default {', '.join(NAMES)}")
    parser.add_argument("--extras", action="store_true", help=f"run {', '.join(EXTRA_NAMES)} instead")
    parser.add_argument("--layers", action="store_true", help=f"run {', '.join(LAYER_NAMES)} instead")
    parser.add_argument("--avx2", action="store_true", help="hold tir, PyTorch and Halide to AVX2; TVM is left out")
    parser.add_argument("--columns", type=lambda text: text.split(","), help=f"some of {','.join(COLUMNS)}")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="add tir.tune, with this long for each workload")
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="how long to time each cell; 0 only builds and checks"
    )
    parser.add_argument("--rounds", type=int, default=1, help="time the table so often, and keep each cell's best")
    parser.add_argument("--peers-python", default=sys.executable, help="the Python that has the peers installed")
    parser.add_argument("--results", type=Path, help="add the rows to this file of JSON lines, and report all of it")
    parser.add_argument("--plot", type=Path, help="draw the speeds in this image; needs matplotlib")
    args = parser.parse_args()
    args.workloads = args.workloads or EXTRA_NAMES * args.extras + LAYER_NAMES * args.layers or NAMES
    args.columns = args.columns or [key for key in COLUMNS if key != "tuned" or args.tune]
    args.columns = [key for key in args.columns if key != "tvm" or not args.avx2]
    if unknown := [
        *(n for n in args.workloads if n not in NAMES + EXTRA_NAMES + LAYER_NAMES),
        *(key for key in args.columns if key not in COLUMNS),
    ]:
        parser.error(f"there is no workload or column named {unknown[0]}")
    return args


def is_installed(package, python):
    probe = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({package!r}) is None)"
    return subprocess.run([python, "-c", probe]).returncode == 0


def measure(key, args):
    needs, threads = COLUMNS[key].needs, os.environ.get("OMP_NUM_THREADS", str(tir.Target.host().cores))
    python = args.peers_python if needs else sys.executable
    if needs and not is_installed(needs, python):
        print(f"{COLUMNS[key].title}: left out, as {needs} is not installed", file=sys.stderr)
        return []
    print(f"{COLUMNS[key].title} ...", file=sys.stderr)
    settings = dict.fromkeys(("OMP_NUM_THREADS", "TVM_NUM_THREADS", "HL_NUM_THREADS"), threads)
    # numpy only checks the results, and its threads would spin through the next timing.
    settings |= {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent)])}
    settings |= AVX2 if args.avx2 else {}
    rows, names = [], list(args.workloads)
    while left := names[len(rows) :]:
        command = [python, "-m", "harness.columns", key, str(args.seconds), str(args.tune or 60), *left]
        child = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
        rows += [json.loads(line) for line in child.stdout.splitlines() if line.startswith('{"column"')]
        if len(rows) < len(names):
            rows.append({"column": key, "workload": names[len(rows)], "failed": f"exit status {child.returncode}"})
    return rows


def main():
    args = options()
    rounds = [[row for key in args.columns for row in measure(key, args)] for _ in range(args.rounds)]
    rows = [min(cell, key=lambda row: row.get("ms", 0)) for cell in zip(*rounds)]  # A failure is never hidden.
    if args.results:
        with args.results.open("a") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    report = Report(rows)
    print(report.text())
    if args.plot:
        report.plot(args.plot)
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
