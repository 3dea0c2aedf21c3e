"""Parts of buffers under their own names, and the functions that are read as formulas."""

import numpy as np
import pytest

import tir

TILES = """
@T.prim_func
def main(A: T.Buffer((2, 8, 6), "int32"), B: T.Buffer((8, 6), "int32")):
    for a, b in T.grid(2, 2):
        with T.block("tile"):
            i, j = T.axis.remap("SS", [a, b])
            source = T.match_buffer(A[1, i * 4 : i * 4 + 4, j * 3 : j * 3 + 3], (4, 3), "int32", offset_factor=1)
            target = T.match_buffer(B[i * 4 : i * 4 + 4, :], [4, 6], dtype="int32")
            T.attr({"pragma_scope": "seq"})
            for c in range(source.shape[0]):
                with T.block("row"):
                    r = T.axis.spatial(4, c)
                    T.reads(source[r, 0:3])
                    row = T.match_buffer(target[r, j * 3 : j * 3 + 3], (3,), "int32")
                    for d in range(3):
                        row[d] = source[r, d] + 1
"""


def test_a_view_reads_and_writes_its_region():
    sch = tir.Schedule(tir.parse(TILES))
    sch.parallel(sch.get_loops("tile")[0])
    sch.cache_read("row", 0, "local")
    a = np.arange(96, dtype="int32").reshape(2, 8, 6)
    np.testing.assert_array_equal(tir.build(sch)(a), a[1] + 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(4, 3)", "(4, 2)", "does not have the shape of source"),
        ('(3,), "int32"', '(3,), "int8"', "needs the dtype of row"),
        ("row[d] =", "row[d, 0] =", "row has 1 dimensions"),
        ("A[1, i", "A[B[0, 0], i", "load nothing"),
        ("pragma_scope", "thread_extent", "attr is not supported"),
    ],
)
def test_a_bad_view_is_refused(old, new, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.parse(TILES.replace(old, new))


def applied(formula, x, dtype):
    func = tir.parse(f"""
@T.prim_func
def main(X: T.Buffer(({len(x)},), "{x.dtype}"), Y: T.Buffer(({len(x)},), "{dtype}")):
    for i in T.vectorized({len(x)}):
        Y[i] = {formula}
""")
    interpreted = np.zeros(len(x), dtype)
    tir.interpret(tir.parse(func.script()), x, interpreted)
    np.testing.assert_array_equal(tir.build(func)(x), interpreted)
    return interpreted.tolist()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_counting_bits(dtype):
    bits = np.dtype(dtype).itemsize * 8
    patterns = [0, (1 << bits) - 1, *[(1 << n) - less for n in range(bits) for less in (0, 1)], 0xA5]
    x = np.array(patterns, f"uint{bits}").view(dtype)
    assert applied("T.popcount(X[i])", x, dtype) == [pattern.bit_count() for pattern in patterns]
    assert applied("T.clz(X[i])", x, "int32") == [bits - pattern.bit_length() for pattern in patterns]


@pytest.mark.parametrize("shift", [1, 0, -7])
def test_a_fixed_point_product_rounds_half_up(shift):
    x, multiplier = np.arange(-2_000_000, 2_000_000, 33_331, dtype="int32"), 1_395_864_320
    exact = [(2 * value * multiplier + 2 ** (31 - shift)) // 2 ** (32 - shift) for value in x.tolist()]
    assert applied(f"T.q_multiply_shift(X[i], {multiplier}, 31, {shift})", x, "int32") == exact
