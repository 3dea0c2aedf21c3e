"""Whatever arguments a kernel is given, it computes the right answer or says what is wrong with them."""

import gc
import pickle
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.kernels import ADD, GATHER, ROWS, output_of, python_process, rows_answer

import tir


@pytest.fixture(scope="module")
def add():
    return tir.build(tir.parse(ADD))


@pytest.fixture(scope="module")
def rows():
    return tir.build(tir.parse(ROWS))


def kernel_of(params, *lines):
    return tir.build(tir.parse(f"@T.prim_func\ndef main({params}):\n" + "".join(f"    {line}\n" for line in lines)))


def numbers(*shape):
    return np.random.default_rng(0).integers(-99, 99, shape).astype("float32")


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "dense": lambda: numbers(4, 6),
    "transposed": lambda: numbers(6, 4).T,
    "sliced": lambda: numbers(8, 9)[::2, 2:8],
    "reversed": lambda: numbers(4, 6)[::-1, ::-1],
    "unaligned": lambda: np.frombuffer(bytearray(b"x" + numbers(4, 6).tobytes()), "float32", offset=1).reshape(4, 6),
    "unpickled": lambda: pickle.loads(pickle.dumps(numbers(4, 6))),
}
INPUTS = LAYOUTS | {
    "read-only": lambda: read_only(numbers(4, 6)),
    "broadcast": lambda: np.broadcast_to(numbers(6), (4, 6)),
}


@pytest.mark.parametrize("output", LAYOUTS)
@pytest.mark.parametrize("layout", INPUTS)
def test_any_layout(add, layout, output):
    a, b, c = INPUTS[layout](), INPUTS[layout](), LAYOUTS[output]()
    assert add(a, b, c) is None
    np.testing.assert_array_equal(c, a + b[::-1, ::-1])


def test_a_sliced_output_leaves_its_neighbours_alone(add):
    whole, ones = np.zeros((4, 12), "float32"), np.ones((4, 6), "float32")
    add(ones, ones, whole[:, ::2])
    np.testing.assert_array_equal(whole, np.tile([2, 0], (4, 6)))


@pytest.mark.parametrize("shift", [0, 1, 23, -1, -23])
def test_an_input_that_overlaps_the_output_is_read_first(add, shift):
    memory = numbers(72)
    a, c = memory[24:48].reshape(4, 6), memory[24 + shift : 48 + shift].reshape(4, 6)
    expected = a + a[::-1, ::-1]
    add(a, a, c)
    np.testing.assert_array_equal(c, expected)


def test_outputs_may_interleave_but_not_overlap():
    kernel = kernel_of('A: T.Buffer((4,), "int8"), B: T.Buffer((4,), "int8")', "for i in range(4): A[i] = 1; B[i] = 2")
    memory = np.zeros(8, "int8")
    kernel(memory[::2], memory[1::2])
    assert memory.tolist() == [1, 2] * 4
    with pytest.raises(tir.ArgumentError, match="outputs A and B overlap"):
        kernel(memory[:4], memory[3:7])
    assert [result.tolist() for result in kernel()] == [[1] * 4, [2] * 4]


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.zeros((4, 6)), "A must have dtype float32, not float64"),
        (1, np.zeros((4, 6), ">f4"), "B must have dtype float32"),
        (1, numbers(6, 4), r"B must have shape \(4, 6\), not \(6, 4\)"),
        (2, numbers(24), r"C must have shape \(4, 6\), not \(24,\)"),
        (2, read_only(numbers(4, 6)), "C is an output, but is read-only"),
        (2, np.lib.stride_tricks.as_strided(numbers(24), (4, 6), (4, 4)), "C is an output, but its elements overlap"),
        (0, [[0.0] * 6] * 4, "A must be a numpy array or a DLPack tensor, not list"),
        (0, None, "A must be a numpy array"),
    ],
)
def test_a_wrong_argument_is_named(add, position, value, message):
    arguments = [numbers(4, 6) for _ in range(3)]
    arguments[position] = value
    with pytest.raises(tir.ArgumentError, match=message):
        add(*arguments)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_wrong_count_lists_the_parameters(add, count):
    with pytest.raises(tir.ArgumentError, match=rf"3 arguments \(A, B, C\).* given {count}"):
        add(*[numbers(4, 6)] * count)


class Tensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_tensors_are_written_in_place(add):
    a, c = numbers(6, 4).T, numbers(4, 6)
    add(Tensor(a), Tensor(a), Tensor(c))
    np.testing.assert_array_equal(c, a + a[::-1, ::-1])


def test_dense_dlpack_tensors_are_not_copied(add, monkeypatch):
    arrays, passed = [read_only(numbers(4, 6)), numbers(4, 6), numbers(4, 6)], []
    monkeypatch.setattr(add._library, "run", lambda *addresses: passed.extend(addresses))
    add(arrays[0], *map(Tensor, arrays[1:]))
    assert passed == [array.ctypes.data for array in arrays]


def test_pytorch_tensors(add):
    torch = pytest.importorskip("torch")
    a, c = torch.rand(6, 4).T, torch.zeros(4, 6)
    add(a, a, c)
    assert torch.equal(c, a + a.flip(0, 1))
    with pytest.raises(tir.ArgumentError, match="B cannot be read"):
        add(a, torch.rand(4, 6, requires_grad=True), c)


@pytest.mark.parametrize("shape", [(1, 2), (3, 40), (70, 30001), (2, 5), (0, 7), (7, 1), (0, 1)])
def test_sizes_are_read_from_the_arrays(rows, shape):
    x = numbers(*shape)
    np.testing.assert_array_equal(rows(x), rows_answer(x), strict=True)


def test_sizes_must_agree_and_fit(rows):
    with pytest.raises(tir.ArgumentError, match=r"Y must have shape \(m, n\) with m = 3 from X, n = 4 from X"):
        rows(numbers(3, 5), numbers(3, 5))
    with pytest.raises(tir.ArgumentError, match="X makes the size n -1"):
        rows(numbers(3, 0))
    with pytest.raises(tir.ArgumentError, match="X makes the size m 2147483648"):
        rows(np.broadcast_to(np.float32(0), (1 << 31, 2)))


def test_an_empty_reduction_runs_the_unscheduled_program():
    sch = tir.Schedule(tir.load(Path(__file__).parents[1] / "data/tvm/scripts/matmul_symbolic_classic.py"))
    (block,) = sch.get_child_blocks(sch.get_block("root"))
    sch.decompose_reduction(block, sch.get_loops(block)[0])
    columns = sch.func.params[1].shape[1]
    result = np.ones((3, columns), "float32")
    tir.build(sch)(numbers(3, 0), numbers(0, columns), result)
    assert (result == 1).all()  # Its init belongs to a first iteration, and there is none.


def test_scalar_parameters():
    params = 'a: T.float32, h: T.float16, k: T.int32, b: T.uint8, X: T.Buffer((3,), "float32")'
    kernel = kernel_of(params, 'for i in range(3): X[i] = X[i] * a + T.Cast("float32", h) + T.Cast("float32", k + i)')
    x = np.ones(3, "float32")
    kernel(2, 0.5, np.int64(-7), 255, x)
    assert x.tolist() == [-4.5, -3.5, -2.5]
    for arguments, message in [((2, 0.5, 1.5, 0), "k must be a number of type int32"), ((2, 0.5, 1, 256), "b is 256")]:
        with pytest.raises(tir.ArgumentError, match=message):
            kernel(*arguments, x)
    with pytest.raises(tir.ArgumentError, match="takes 5 arguments"):
        kernel(2, 0.5, 1, 0)  # X is read too, so it is an input.


def test_a_size_may_be_a_parameter():
    kernel = kernel_of("n: T.int32, y: T.handle", 'Y = T.match_buffer(y, (n,), "int32")', "for i in range(n): Y[i] = n")
    assert (kernel(3).tolist(), kernel(0).tolist()) == ([3, 3, 3], [])
    with pytest.raises(tir.ArgumentError, match=r"Y must have shape \(n,\) with n = 5"):
        kernel(5, np.zeros(4, "int32"))


@pytest.mark.parametrize("bad", [-1, 10, 2**31 - 1])
def test_an_index_from_data_is_checked(bad):
    kernel, table, where = tir.build(tir.parse(GATHER)), numbers(10), np.arange(40000, dtype="int32") % 10
    np.testing.assert_array_equal(kernel(table, where), table[where])
    where[-3] = bad
    with pytest.raises(tir.ArgumentError, match="Table"):
        kernel(table, where)


def test_temporaries_too_large_for_memory_are_an_error():
    kernel = kernel_of(
        "x: T.handle",
        "n = T.int64()",
        'X = T.match_buffer(x, (n,), "int8")',
        'cube = T.alloc_buffer((n, n, n), "int8")',
        "for i, j, k in T.grid(n, n, n): cube[i, j, k] = X[i] + X[j] + X[k]",
        "for i, j, k in T.grid(n, n, n): X[i] = X[i] + cube[k, j, i]",
    )
    with pytest.raises(tir.ArgumentError, match="no memory"):
        kernel(np.zeros(1 << 22, "int8"))  # Its cube wraps to 0 in 64 bits.


def test_repeated_calls_touch_no_new_pages(rows):
    x = numbers(4, 1 << 20)
    y = rows(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        rows(x, y)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 100


def test_threads_do_not_share_a_workspace(rows):
    inputs = [numbers(8, 50000) + k for k in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(rows, inputs)):
            np.testing.assert_array_equal(y, rows_answer(x))


def test_an_unpickled_kernel_works_before_and_after_a_fork(rows, tmp_path):
    (tmp_path / "kernel").write_bytes(pickle.dumps(rows))
    script = """
        import pickle, signal
        kernel = pickle.load(open(sys.argv[1], "rb"))
        x = np.random.rand(64, 5000).astype("float32")
        for generation in range(3):
            assert (kernel(x) == rows_answer(x)).all()
            if os.fork():
                assert os.wait()[1] == 0 and (kernel(x) == rows_answer(x)).all()
                break
            signal.alarm(60)
        print(len(os.listdir("/proc/self/task")) > 1, "GOMP_SPINCOUNT" in os.environ)
    """
    assert output_of(python_process(script, tmp_path / "kernel")).splitlines()[1:] == ["True False"] * 3


def test_a_kernel_that_is_dropped_is_unloaded():
    def libraries():
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "kernels-" in line}

    before = libraries()
    kernel = kernel_of('Dropped: T.Buffer((1,), "int8")', "Dropped[0] = 1")
    (own,) = libraries() - before
    del kernel
    gc.collect()
    assert own not in libraries()
