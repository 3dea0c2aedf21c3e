"""The workloads' programs, inputs and right answers."""

import hashlib
import inspect
import math
import os
from pathlib import Path

import numpy as np
from harness import extras, layers
from numpy.lib.stride_tricks import sliding_window_view

import tir
from tir.codegen.arguments import aligned_zeros
from tir.codegen.cache import Cache

FOLDER = Path(__file__).parents[1] / "workloads"
NAMES = (
    *("matmul", "matmul_odd", "dense_gelu", "attention", "conv_relu", "depthwise"),
    *("softmax", "layernorm", "blur", "harris", "unsharp", "stencil_chain"),
)
EXTRA_NAMES, LAYER_NAMES = tuple(extras.PROGRAMS), tuple(layers.PROGRAMS)
BINOMIAL = [math.comb(6, k) / 64 for k in range(7)]


def target():
    """This machine, or the same with AVX2 alone where `kernels.py --avx2` asks for that."""
    host = tir.Target.host()
    return tir.Target("x86-64-v3", host.cores, host.caches) if os.environ.get("BENCHMARK_AVX2") else host


def program(name):
    return tir.load(FOLDER / f"{name}.py") if name in NAMES else (extras.PROGRAMS | layers.PROGRAMS)[name]()


def source(name):
    if name in LAYER_NAMES:
        return program(name).script()
    return inspect.getsource(extras.PROGRAMS[name]) if name in EXTRA_NAMES else (FOLDER / f"{name}.py").read_text()


def tvm_trace(name):
    """The best trace that TVM's tuner found for this instruction set. It found none for some workloads."""
    kind = "avx512" if target().vector_bytes == 64 else "avx2"
    path = FOLDER / "tvm_tuned" / kind / f"{name}.json"
    return path if path.exists() else None


def kept(name, what, *versions):
    """A path in the user's cache, for something made from a workload by the given versions of tools and sources."""
    made_from = source(name), target().cpu, target().cores, versions
    folder = Cache().folder / "benchmark"
    folder.mkdir(exist_ok=True)
    return folder / f"{name}-{hashlib.sha256(repr(made_from).encode()).hexdigest()[:16]}-{what}"


def arguments(func, shapes=None):
    """Seeded inputs and a zeroed output, each starting on a cache line."""
    rng = np.random.default_rng(0)
    arrays = [
        aligned_zeros(shape, str(p.dtype)) for p, shape in zip(func.params, shapes or [p.shape for p in func.params])
    ]
    for array in arrays[:-1]:
        array[...] = rng.uniform(-1, 1, array.shape) if array.dtype.kind == "f" else rng.integers(0, 4096, array.shape)
    return arrays


def error_of(name, inputs, result):
    """The largest difference from numpy's answer in float64, as a share of the largest value."""
    path = kept(name, "answer.npy", Path(__file__).read_text(), [array.shape for array in inputs])
    if not path.exists():
        np.save(partial := path.with_suffix(".partial.npy"), _ANSWERS[name](*[a.astype("float64") for a in inputs]))
        partial.replace(path)
    answer = np.load(path)
    return float(np.abs(result - answer).max() / np.abs(answer).max())


def shifted(image, down, right, margin):
    """An image less `margin` rows and columns, seen from (down, right). It may be numpy's or PyTorch's."""
    rows, columns = image.shape
    return image[down : rows - margin + down, right : columns - margin + right]


def total(terms):
    first, *others = terms
    return sum(others, first)


def blur(image):
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) // 3
    return (across[:-2] + across[1:-1] + across[2:]) // 3


def harris(image):
    def at(down, right):
        return shifted(image, down, right, 2)

    dx = (at(0, 2) - at(0, 0) + (at(1, 2) - at(1, 0)) * 2 + at(2, 2) - at(2, 0)) * (1 / 12)
    dy = (at(2, 0) - at(0, 0) + (at(2, 1) - at(0, 1)) * 2 + at(2, 2) - at(0, 2)) * (1 / 12)
    xx, yy, xy = (total(shifted(p, k // 3, k % 3, 2) for k in range(9)) for p in (dx * dx, dy * dy, dx * dy))
    trace = xx + yy
    return xx * yy - xy * xy - 0.04 * trace * trace


def unsharp(image, padded):
    rows, columns = image.shape
    down = total(padded[k : k + rows] * weight for k, weight in enumerate(BINOMIAL))
    return (image * 2 - total(down[:, k : k + columns] * weight for k, weight in enumerate(BINOMIAL))).clip(0, 1)


def stencil_chain(image):
    for _ in range(8):
        image = total(shifted(image, *at, 2) for at in ((0, 1), (1, 0), (1, 1), (1, 2), (2, 1))) * 0.2
    return image


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def _windows(x):
    return sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))


def _normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


_ANSWERS = extras.ANSWERS | layers.ANSWERS
_ANSWERS |= {
    "matmul": np.matmul,
    "matmul_odd": np.matmul,
    "dense_gelu": lambda x, w, bias: _gelu(x @ w.T + bias),
    "attention": lambda q, k, v: _softmax(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])) @ v,
    "conv_relu": lambda x, w, bias: np.maximum(np.einsum("yxcij,ijco->yxo", _windows(x), w, optimize=True) + bias, 0),
    "depthwise": lambda x, w, bias: (np.einsum("yxcij,ijc->yxc", _windows(x), w) + bias).clip(0, 6),
    "softmax": _softmax,
    "layernorm": lambda x, residual, gain, shift: _normalised(x + residual) * gain + shift,
    "blur": blur,
    "harris": harris,
    "unsharp": lambda image: unsharp(image, np.pad(image, 3, "edge")),
    "stencil_chain": stencil_chain,
}
