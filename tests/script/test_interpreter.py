"""The interpreter is every other test's oracle, so its own are numpy and values worked out from the semantics."""

import textwrap

import numpy as np
import pytest

import tir

INTEGERS = [0, 1, -1, 2, -7, 100, 127, -128, 2**31 - 1, -(2**31), 2**63 - 1]
FLOATS = [0.0, -0.0, 1.0, -1.5, 2.5, 0.1, 1e-40, 3e38, 6e4, np.inf, -np.inf, np.nan]


def run(body, **arrays):
    params = ", ".join(f'{name}: T.Buffer({array.shape}, "{array.dtype}")' for name, array in arrays.items())
    func = tir.parse(f"def main({params}):\n" + textwrap.indent(textwrap.dedent(body), "    "))
    return tir.interpret(func, *arrays.values())


def assert_pointwise(formula, reference, values, dtype):
    with np.errstate(all="ignore"):
        a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(values).astype(dtype)] * 2))
        expected = reference(a, b)
    got = np.zeros_like(expected)
    run(f"for i in range({a.size}):\n  Y[i] = {formula.format(a='A[i]', b='B[i]')}", A=a, B=b, Y=got)
    np.testing.assert_array_equal(got, expected, err_msg=formula)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_as_numpy_does(dtype):
    bits = np.array(np.dtype(dtype).itemsize * 8, dtype)
    references = {
        "{a} + {b}": np.add,
        "{a} - {b}": np.subtract,
        "{a} * {b}": np.multiply,
        "{a} // {b}": np.floor_divide,
        "{a} % {b}": np.mod,
        "T.truncmod({a}, {b})": np.fmod,
        "{a} ^ {b}": np.bitwise_xor,
        "{a} <= {b}": np.less_equal,
        "{a} << {b}": lambda a, b: a << b % bits,
        "{a} >> {b}": lambda a, b: a >> b % bits,
        "T.abs({a})": lambda a, b: np.abs(a),
        "T.float32({a})": lambda a, b: a.astype("float32"),
    }
    for formula, reference in references.items():
        assert_pointwise(formula, reference, INTEGERS, dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_round_after_every_operation(dtype):
    references = {
        "{a} * {b} + {a}": lambda a, b: a * b + a,
        "{a} / {b}": np.divide,
        "T.min({a}, {b})": np.minimum,
        "T.max({a}, {b})": np.maximum,
        "T.sqrt({a})": lambda a, b: np.sqrt(a),
        "T.round({a}) - T.floor({b})": lambda a, b: np.rint(a) - np.floor(b),
        "{b} / T.ceil({a} - {a})": lambda a, b: b / np.ceil(a - a),
        "{a} != {b}": np.not_equal,
        "T.int8({a})": lambda a, b: np.nan_to_num(a).clip(-128, 127).astype("int8"),
        "T.log({a})": lambda a, b: np.log(a.astype("float64")).astype(dtype),
    }
    for formula, reference in references.items():
        assert_pointwise(formula, reference, FLOATS, dtype)


def test_vectors_and_masks():
    a, y = np.arange(6, dtype="int32") * 10, np.full(6, -1, "int32")
    body = """
        inside: T.boolx4 = T.Ramp(4, 1, 4, dtype="int32") < 6
        v: T.int32x4 = T.if_then_else(inside, A[T.Ramp(4, 1, 4)], 7)
        Y[T.Ramp(3, -1, 4)] = T.Shuffle([v, A[T.Ramp(0, 1, 4)]], [0, 1, 2, 5])
        if inside:
            Y[T.Ramp(4, 1, 4)] = v + 1
    """
    assert run(body, A=a, Y=y).stores == {"Y": 6}
    assert y.tolist() == [10, 7, 50, 40, 41, 51]


def test_temporaries_start_as_zeros_and_are_counted():
    y = np.zeros(3, "int32")
    body = """
        for i in range(3):
            W = T.decl_buffer((i + 2,), "int32", scope="register")
            W[0] = W[0] + 5
            W[1] = W[0]
            Y[i] = W[1]
    """
    stats = run(body, Y=y)
    assert (y.tolist(), stats.stores, stats.allocated) == ([5, 5, 5], {"W": 3, "Y": 3}, {"W": 4})


@pytest.mark.parametrize("line", ["Y[0, 2] = 1", "Y[1, 0] = Y[-1, 0]", "Y[0, 0] = T.Select(Y[0, 0] == 0, 1, Y[2, 0])"])
def test_each_dimension_is_bounded(line):
    with pytest.raises(tir.ProgramError, match="out of bounds"):
        run(line, Y=np.zeros((2, 2), "int32"))


def test_a_failed_check_is_an_error():
    with pytest.raises(tir.ArgumentError, match="too small"):
        run('assert Y[0] > 0, "too small"', Y=np.zeros(1, "int32"))


def test_sizes_come_from_the_arrays():
    func = tir.parse('def main(A: T.Buffer(("n + 2",)), Y: T.Buffer((2 * n,)), s: T.float32):\n  Y[n] = s')
    a, y = np.zeros(5, "float32"), np.zeros(6, "float32")
    tir.interpret(func, a, y, 2)
    assert y.tolist() == [0, 0, 0, 2, 0, 0]
    for arguments in [(a, y[:5], 2), (a, y), (a.astype("float64"), y, 2), (a, y, "2")]:
        with pytest.raises(tir.ArgumentError):
            tir.interpret(func, *arguments)
