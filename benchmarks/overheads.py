"""Times what surrounds a kernel: a call on tiny arrays against np.add, a cached build, and a busy neighbour."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
from harness import in_tir, workloads

import tir
from tir import te


def add(extent, parallel=False):
    A, B = te.placeholder(extent), te.placeholder(extent)
    C = te.compute(extent, lambda i: A[i] + B[i])
    sch = tir.Schedule(te.function(A, B, C))
    if parallel:
        sch.parallel(*sch.get_loops("C"))
    return tir.build(sch)


def calls():
    a, b, c = (np.ones(8, "float32") for _ in range(3))
    functions = {"np.add": np.add, "fixed size": add(8), "symbolic size": add(te.size("n"))}
    functions["symbolic and parallel"] = add(te.size("n"), parallel=True)
    times = {
        name: min(timeit.repeat(lambda function=function: function(a, b, c), number=2000, repeat=20)) / 2000
        for name, function in functions.items()
    }
    print(f"| {'call':<22} | {'µs':>6} | over np.add |\n|{'-' * 24}|-------:|------------:|")
    for name, seconds in times.items():
        print(f"| {name:<22} | {seconds * 1e6:6.2f} | {seconds / times['np.add']:10.1f}x |")


def builds():
    def seconds(name):
        sch = in_tir.hand_schedule(name, workloads.program(name))  # Made anew, so that it remembers nothing.
        started = time.perf_counter()
        tir.build(sch)
        return time.perf_counter() - started

    print(f"\n| {'build':<22} | fresh, ms | cached, ms | fresh / cached |")
    print(f"|{'-' * 24}|----------:|-----------:|---------------:|")
    for name in ("matmul", "softmax", "blur"):
        fresh, cached = seconds(name), statistics.median(seconds(name) for _ in range(3))
        print(f"| {name:<22} | {fresh * 1e3:9.1f} | {cached * 1e3:10.2f} | {fresh / cached:13.0f}x |")


def beside_a_busy_process():
    sch = in_tir.hand_schedule("softmax", workloads.program("softmax"))
    kernel, arrays = tir.build(sch), workloads.arguments(sch.func)
    alone = timeit.repeat(lambda: kernel(*arrays), number=1, repeat=1000)
    spin = "print(flush=True)\nfor _ in range(10**9): pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        crowded = timeit.repeat(lambda: kernel(*arrays), number=1, repeat=1000)
        neighbour.kill()
    alone, crowded = (statistics.fmean(times) * 1e3 for times in (alone, crowded))
    print(f"\nsoftmax takes a mean of {alone:.2f} ms alone, and {crowded:.2f} ms beside a busy process.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TIR_CACHE_DIR"]:
        calls()
        builds()
        beside_a_busy_process()
