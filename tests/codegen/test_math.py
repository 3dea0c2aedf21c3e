"""The math functions stay within 4 ulp everywhere, and are right at the infinities and NaN."""

import math
from functools import cache

import numpy as np
import pytest
from support.standalone import TOOLCHAINS, run_standalone

import tir
from tir.ir.expr import BINARY_LIBRARY_MATH, LIBRARY_MATH

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "erf": lambda x: np.vectorize(math.erf)(x.astype("float64")),
    "sin": np.sin,
    "cos": np.cos,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
CALLS = {name: f"T.{name}(X[i])" for name in EXACT} | {"pow": "T.pow(X[i], Y[i])", "cube": "T.pow(X[i], 3.0)"}


def program(dtype, count, loop="T.vectorized", calls=CALLS):
    params = ", ".join(f'{name}: T.Buffer(({count},), "{dtype}")' for name in ("X", "Y", *calls))
    stores = "".join(f"        {name}[i] = {call}\n" for name, call in calls.items())
    return tir.parse(f"@T.prim_func\ndef main({params}):\n    for i in {loop}({count}):\n{stores}")


@cache
def inputs(dtype, count=1 << 16):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0, -0.0, 1, -1, 2, -2, 0.5, -3, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    any_bits = rng.integers(0, 256, count // 4 * info.dtype.itemsize, np.uint8).view(dtype)
    any_bits[np.isnan(any_bits)] = np.nan  # The C library treats signalling ones differently.
    ranges = [rng.uniform(-reach, reach, count // 4) for reach in (1.5, 12, 110)]
    ranges[2][::4] *= 7 if dtype == "float64" else 1
    x = np.concatenate(
        [any_bits, *ranges, np.arange(1, 200) * (np.pi / 2), np.repeat(special, len(special))], dtype=dtype
    )
    y = rng.uniform(-20, 20, len(x)).astype(dtype)
    y[::3] = y[::3].round()
    y[-(len(special) ** 2) :] = np.tile(special, len(special))
    return x, y


def worst_ulps(x, y, outputs):
    worst = {}
    with np.errstate(all="ignore"):
        wide = x.astype("longdouble" if x.dtype == "float64" else "float64")
        exact = [*(function(wide) for function in EXACT.values()), wide**y, wide**3]
        for name, want, got in zip(CALLS, exact, outputs, strict=True):
            rounded = want.astype(x.dtype)
            same = (got == rounded) | (np.isnan(got) & np.isnan(want))
            ulps = np.where(same, 0, np.abs(got - want) / np.abs(np.spacing(rounded)))
            ulps[(want == 0) & (np.signbit(got) != np.signbit(want))] = np.inf
            at = np.nan_to_num(ulps, nan=np.inf).argmax()
            worst[name] = float(ulps[at]), float(x[at]), float(y[at]), float(got[at])
    return worst


def assert_within_4_ulp(x, y, outputs):
    assert {name: case for name, case in worst_ulps(x, y, outputs).items() if not case[0] <= 4} == {}


@pytest.mark.parametrize(
    ("dtype", "fma"), [("float32", True), ("float32", False), ("float64", True), ("float64", False), ("float16", True)]
)
def test_accuracy(dtype, fma):
    x, y = inputs(dtype)
    assert_within_4_ulp(x, y, tir.build(program(dtype, len(x)), fma=fma)(x, y))


@pytest.mark.parametrize("name", ["clang", "gcc-sanitized", "gcc-v3", "aarch64"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy_with_other_compilers_and_targets(dtype, name, tmp_path):
    toolchain, (x, y) = TOOLCHAINS[name].require(), inputs(dtype)
    func = program(dtype, len(x))
    call = tir.emit_c(func, target=toolchain.target), func, [x, y, *[x] * len(CALLS)]
    ((_, after),) = run_standalone(toolchain, tmp_path, [call])
    assert_within_4_ulp(x, y, after[2:])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_from_the_c_library(dtype):
    x, y = (values[::7].copy() for values in inputs(dtype))
    calls = {op.value: f"T.{op.value}(X[i]{', Y[i]' * (op in BINARY_LIBRARY_MATH)})" for op in LIBRARY_MATH}
    func = program(dtype, len(x), calls=calls)
    interpreted = [np.zeros_like(x) for _ in calls]
    tir.interpret(func, x, y, *interpreted)
    for op, got, modelled in zip(LIBRARY_MATH, tir.build(func)(x, y), interpreted, strict=True):
        wide = [values.astype("longdouble") for values in (x, y)[: 1 + (op in BINARY_LIBRARY_MATH)]]
        with np.errstate(all="ignore"):
            want = getattr(np, op.value.replace("a", "arc", op.value[0] == "a"))(*wide).astype(dtype)
        for result in (got, modelled):
            np.testing.assert_allclose(result, want, 4 * np.finfo(dtype).eps, np.finfo(dtype).tiny, err_msg=op.value)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scalars_and_vectors_give_the_same_bits(dtype):
    x, y = (values[::16].copy() for values in inputs(dtype))
    vectors = tir.build(program(dtype, len(x)), fma=False)(x, y)
    one = tir.build(program(dtype, 1, "range"), fma=False)
    scalars = np.array([one(x[k : k + 1], y[k : k + 1]) for k in range(len(x))])
    np.testing.assert_array_equal(scalars[:, :, 0].T, vectors)


@pytest.mark.parametrize("loop", ["T.vectorized", "range"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_common_powers_need_no_logarithm(dtype, loop):
    (x, y), powers = inputs(dtype), (4.0, -1.0, -2.0, 0.5, -0.5)
    func = program(dtype, len(x), loop, {f"P{n}": f"T.pow(X[i], {power})" for n, power in enumerate(powers)})
    assert "pow_" not in tir.emit_c(func).source
    for power, got in zip(powers, tir.build(func)(x, y), strict=True):
        with np.errstate(all="ignore"):
            want = np.power(x.astype("longdouble"), np.full(len(x), power)).astype(dtype)
        np.testing.assert_allclose(got, want, 2 * np.finfo(dtype).eps, 4 * np.finfo(dtype).smallest_subnormal)
        np.testing.assert_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))
