import runpy
from pathlib import Path

import numpy as np
import pytest

import tir
from tir import te

ROOT = Path(__file__).parents[2]
WORKLOADS = runpy.run_path(str(ROOT / "examples/workloads.py"))["WORKLOADS"]
LOWEST_FLOAT = "-340282346638528859811704183484516925440.0"


def random(*shape):
    return np.random.default_rng(len(shape)).uniform(-1, 1, shape).astype("float32")


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks/workloads").glob("*.py")), ids=lambda path: path.stem)
def test_workloads_are_their_tvmscript(path):
    assert WORKLOADS[path.stem]() == tir.parse(path.read_text().replace(LOWEST_FLOAT, '"-inf"'))


def test_reductions_inside_a_formula_with_symbolic_sizes():
    n, m, scale = te.size("n"), te.size("m"), te.scalar("scale")
    X, k, r = te.placeholder((n, m)), te.reduce_axis(m), te.reduce_axis(m, "r")
    Y = te.compute(X.shape, lambda i, j: scale * te.exp(X[i, j]) / te.sum(te.exp(X[i, k]) + te.max(X[r % n, k], r), k))
    func = te.function(X, scale, Y)
    assert [(buffer.name, len(buffer.shape)) for buffer in func.root.allocs] == [("max", 1), ("sum", 1)]
    assert tir.parse(func.script()) == func
    x = random(3, 5)
    np.testing.assert_allclose(tir.build(func)(x, 2), 2 * np.exp(x) / (np.exp(x) + x.max(0)).sum(1)[:, None], 1e-5)


def test_an_axis_may_start_anywhere():
    X, k, r = te.placeholder((6, 6)), te.reduce_axis((2, 5)), te.reduce_axis(6)
    Y = te.compute((), lambda: te.min(te.sum(X[k, r], r), k))
    x, y = random(6, 6), np.zeros((), "float32")
    tir.interpret(te.function(X, Y), x, y)
    np.testing.assert_allclose(y, x[2:5].sum(1).min(), 1e-5)


@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,kj", "ij->ji", "ii->i", "ii", "bij,bjk,k->bi", "i,j->ij"])
def test_einsum(subscripts):
    extents = {"b": 2, "i": 3, "j": 4, "k": 5}
    arrays = [random(*map(extents.get, letters)) for letters in subscripts.split("->")[0].split(",")]
    inputs = [te.placeholder(array.shape) for array in arrays]
    expected = np.einsum(subscripts, *arrays)
    result = np.zeros(expected.shape, "float32")
    tir.interpret(te.function(*inputs, te.einsum(subscripts, *inputs)), *arrays, result)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_numbers_take_the_type_beside_them():
    X = te.placeholder(4, np.uint8)
    Y = te.compute(4, lambda i: te.where((i > 0) & ~(X[i - 1] == 1), np.int64(200) + X[i - 1], 7))
    y = np.zeros(4, "uint8")
    tir.interpret(te.function(X, Y), np.array([100, 1, 2, 3], "uint8"), y)
    assert y.tolist() == [7, 44, 7, 202]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda X, k: te.compute(4, lambda i: X[k]), "outside a reduction"),
        (lambda X, k: te.compute(4, lambda i: te.max(X[i], 0)), "te.maximum compares"),
        (lambda X, k: te.compute(4, lambda i: te.sum(X[i], i)), "te.reduce_axis"),
        (lambda X, k: te.compute(4, lambda i: max(X[i], 0)), "not known yet"),
        (lambda X, k: te.compute(4, lambda i, j: X[i]), "has 1 dimensions"),
        (lambda X, k: te.compute(4, lambda i: X[i, i]), "given 2 indices"),
        (lambda X, k: te.function(te.compute(4, lambda i: X[i])), "not among the parameters"),
        (lambda X, k: te.function(te.compute(4, lambda i: te.scalar("a"))), "a is used"),
        (lambda X, k: 2 * X, "arithmetic is on elements"),
        (lambda X, k: te.compute(4, lambda i: float(X[i])), "use te.exp"),
        (lambda X, k: te.einsum("i,i", X, te.placeholder(5)), "4 in one place and 5"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(tir.ProgramError, match=message):
        make(te.placeholder(4), te.reduce_axis(4))
