"""Schedules a matrix product, builds it, checks it against numpy and prints both speeds."""

import timeit

import numpy as np

import tir
from tir import te

M, K, N = 768, 192, 1280
A, B = te.placeholder((M, K)), te.placeholder((K, N))
C = te.einsum("ik,kj->ij", A, B)
sch = tir.autoschedule(te.function(A, B, C))
kernel = tir.build(sch)
print(sch)

rng = np.random.default_rng(0)
a, b, c = rng.random((M, K), "float32"), rng.random((K, N), "float32"), np.empty((M, N), "float32")
expected, speeds = np.empty_like(c), {}
# tir goes first: BLAS's threads spin for a while after a call, and would slow what follows.
for name, run in {"tir": lambda: kernel(a, b, c), "numpy": lambda: np.matmul(a, b, out=expected)}.items():
    speeds[name] = 2 * M * K * N / min(timeit.repeat(run, number=1, repeat=200)) / 1e9
np.testing.assert_allclose(c, expected, rtol=1e-4)
print("The result is numpy's.", *[f"{name}: {speed:.0f} GFLOPS" for name, speed in speeds.items()], sep="\n")
