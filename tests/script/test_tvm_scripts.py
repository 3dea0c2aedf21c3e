"""TVM's own scripts, in both spellings, compute what numpy does: as loaded, and as printed and parsed again."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.corpus import DATA

import tir


def conv2d(x, w):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.einsum("nyxcvu,vucf->nyxf", sliding_window_view(padded, (3, 3), (1, 2)), w)


REFERENCES = {
    "argmax_classic": lambda x: x.argmax(1),
    "conv2d_nhwc_current": conv2d,
    "dense_bias_relu_classic": lambda x, w, bias: np.maximum(x @ w.T + bias, 0),
    "matmul_symbolic_classic": np.matmul,
    "matmul_symbolic_current": np.matmul,
    "softmax_current": lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_script(name):
    func, rng, sizes = tir.load(DATA / f"tvm/scripts/{name}.py"), np.random.default_rng(0), {"rows": 5, "depth": 7}
    shapes = [[sizes.get(str(dim), dim) for dim in param.shape] for param in func.params[:-1]]
    inputs = [rng.uniform(-1, 1, shape).astype("float32") for shape in shapes]
    for each in (func, tir.parse(func.script())):
        np.testing.assert_allclose(tir.build(each)(*inputs), REFERENCES[name](*inputs), rtol=1e-4, atol=1e-5)
