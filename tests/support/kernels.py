"""Small programs for the tests of building and calling kernels, and a way to run Python apart from the tests."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ADD = """
@T.prim_func
def add(A: T.Buffer((4, 6), "float32"), B: T.Buffer((4, 6), "float32"), C: T.Buffer((4, 6), "float32")):
    for i, j in T.grid(4, 6):
        C[i, j] = A[i, j] + B[3 - i, 5 - j]
"""

# Each row goes through a temporary of the thread's own.
ROWS = """
@T.prim_func
def rows(x: T.handle, y: T.handle):
    m, n = T.int32(), T.int32()
    X = T.match_buffer(x, (m, n + 1), "float32")
    Y = T.match_buffer(y, (m, n), "float32")
    for i in T.parallel(m):
        with T.block("row"):
            twice = T.alloc_buffer((n + 1,), "float32")
            for j in range(n + 1):
                twice[j] = X[i, j] * T.float32(2)
            for j in range(n):
                Y[i, j] = twice[j] + twice[n - j]
"""

GATHER = """
@T.prim_func
def gather(Table: T.Buffer((10,), "float32"), Where: T.Buffer((40000,), "int32"), Y: T.Buffer((40000,), "float32")):
    for i in T.parallel(40000):
        Y[i] = Table[Where[i]]
"""


def rows_answer(x):
    return 2 * x[:, :-1] + 2 * x[:, :0:-1]


def python_process(script, *args, **settings):
    """Starts a script that may use numpy, tir and what is above."""
    prelude = "import os, sys, numpy as np, tir\nfrom support.kernels import *\n"
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "2"} | settings
    command = [sys.executable, "-c", prelude + dedent(script), *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()
