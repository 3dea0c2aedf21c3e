import textwrap

import numpy as np
import pytest

import tir
from tir import I, T
from tir.ir.visit import read_buffers, walk

HEAD = 'def main(A: T.Buffer((4,), "int32"), U: T.Buffer((4,), "uint8"), F: T.Buffer((4,), "float32")):\n'
CLEAN = """\
@T.prim_func
def main(A: T.Buffer((8, 4), "float32"), B: T.Buffer((8,), "float32")):
    for i, k in T.grid(8, 4):
        with T.block("B"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                B[vi] = T.float32(0)
            B[vi] = B[vi] + A[vi, vk]
"""


def program(body):
    return tir.parse("@T.prim_func\n" + HEAD + textwrap.indent(textwrap.dedent(body).strip("\n"), "    "))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("    ", "\t"),
        "\n# A comment.\n" + textwrap.indent(CLEAN, "      "),
        CLEAN.replace(":\n    for", ':\n    """Sums rows.\n\nNot indented \\d."""\n    for'),
        CLEAN.replace("vi", "größe").replace("A", "行列"),
        "import os\nROWS, K = 2**3, 4\nSHAPE = (ROWS, K)\nKIND = 'float32'\nos.system('exit 1')\n"
        + CLEAN.replace("(8, 4),", "SHAPE,").replace("grid(8, 4)", "grid(*SHAPE)").replace('"float32"', "KIND"),
        CLEAN.replace('T.Buffer((8, 4), "float32")', 'T.Buffer[(8, 4), "float32"]').replace('(8,), "float32"', "8"),
        CLEAN.replace("prim_func", "prim_func(s_tir=True)").replace("T.block", "T.sblock"),
        CLEAN.replace("B[vi] = B[vi] +", "B[vi] +=").replace("T.float32(0)", "0.0"),
        CLEAN.replace("T.grid(8, 4)", "T.grid(T.int64(8), A.shape[1])"),
        CLEAN.replace(
            'B: T.Buffer((8,), "float32")):',
            "b: T.handle) -> None:\n    B = T.match_buffer(b, [8], "
            "dtype='float32', elem_offset=0, align=64, offset_factor=1)",
        ),
        CLEAN.replace('vi, vk = T.axis.remap("SR", [i, k])', "vi = T.axis.S(8, i); vk = T.axis.R((0, 4), k)"),
        CLEAN.replace("with T.init", "T.reads([A[vi, 0:4]])\n            T.writes(B[vi])\n            with T.init"),
        CLEAN.replace("T.grid(8, 4)", "T.grid((0, 8), len(A.shape) * 2)").replace(
            '(8, 4), "f', '(8, 4), strides=[4, 1], dtype="f'
        ),
        CLEAN.replace("B[vi] = T.float32(0)", "T.buffer_store(B, 0, [vi])"),
        "@I.ir_module\nclass Module:\n" + textwrap.indent(CLEAN.replace("main", "other") + CLEAN, "    "),
    ],
)
def test_spellings_and_untidy_text_give_one_function(text):
    assert tir.parse(text) == tir.parse(CLEAN)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("U[i] + 200", [200, 300, 400, 455]),  # As in TVM, a bare number is an int32 here.
        ("U[i] + T.uint8(200)", [200, 44, 144, 199]),
        ("U[i] << 1", [0, 200, 144, 254]),
        ("T.floordiv(i - 2, 2)", [-1, -1, 0, 0]),
        ("T.truncdiv(i - 2, 2)", [-1, 0, 0, 0]),
        ("T.Mod(i - 3, 2)", [-1, 0, -1, 0]),
        ("T.ceildiv(i, 2)", [0, 1, 1, 2]),
        ("i * 2000000000", [0, 2000000000, -294967296, 1705032704]),
        ("i * 2000000000 // 2000000000", [0, 1, -1, 0]),
        ("T.int64(i) * 2000000000 // 2000000000", [0, 1, 2, 3]),
        ("0 < i <= 2", [0, 1, 1, 0]),
        ("T.Or(i == 0, T.And(i > 1, T.Not(i >= 3)))", [1, 0, 1, 0]),
        ("5 if i % 2 else ~i", [-1, 5, -3, 5]),
        ("T.cast(T.exp(F[i], dtype='float32'), 'int32') + T.min_value('int8')", [-127] * 4),
        ("T.reinterpret('int32', F[i] + 1)", [0x3F800000] * 4),
    ],
)
def test_meaning(formula, expected):
    result = np.zeros(4, "int32")
    func = program(f"for i in range(4):\n    A[i] = {formula}")
    tir.interpret(func, result, np.array([0, 100, 200, 255], "uint8"), np.zeros(4, "float32"))
    assert result.tolist() == expected


@pytest.mark.parametrize("bounds", [(0, 4, 2), (1, 4, 2), (3, -1, -1), (3, 0, -2), (2, 2, 3), (0, 3, -1)])
def test_loops_with_a_step(bounds):
    func = program(f"for i in range{bounds}:\n    A[0] = A[0] * 10 + i + 1")
    result = np.zeros(4, "int32")
    tir.interpret(tir.parse(func.script()), result, np.zeros(4, "uint8"), np.zeros(4, "float32"))
    assert result[0] == int("0" + "".join(str(i + 1) for i in range(*bounds)))


@pytest.mark.parametrize("name", ["log2", "log10", "exp2", "tan", "trunc", "isinf", "isfinite"])
def test_functions_that_are_spelt_with_others(name):
    func = tir.parse(f"def f(X: T.Buffer(8), Y: T.Buffer(8)):\n for i in range(8):\n  Y[i] = T.{name}(X[i])")
    x = np.array([-2.5, 0, 1e-30, 1.5707964, 8, 1000, np.inf, np.nan], "float32")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(tir.build(func)(x), getattr(np, name)(x.astype("float64")).astype("float32"), 2e-7)


@pytest.mark.parametrize(
    ("listed", "expected"), [("pass", ["F", "U"]), ("T.reads(U[v], F[v])", ["U", "F"]), ("T.reads(U[v])", ["U", "F"])]
)
def test_buffers_are_read_in_the_order_of_the_text(listed, expected):
    func = program(
        f'for i in range(4):\n  with T.block("A"):\n    v = T.axis.S(4, i)\n    {listed}\n    A[v] = F[v] > U[v]'
    )
    for each in (func, tir.parse(func.script())):
        assert [buffer.name for buffer in read_buffers(list(walk(each.root))[2])] == expected


def test_an_error_shows_its_place(tmp_path):
    path = tmp_path / "sum.py"
    path.write_text(
        CLEAN.replace("B[vi] + A[vi, vk]", "B[vi] + T.expp(A[vi, vk])").replace("B[vi] = B", "é = B"), "utf-8"
    )
    with pytest.raises(tir.ProgramError) as caught:
        tir.load(path)
    message, line, caret = str(caught.value).splitlines()
    assert message == f"{path}:8:25: the function expp is not supported; did you mean T.exp?"
    assert line[caret.index("^") :].startswith("T.expp")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for row in range(4):\n    A[rows] = 0", "4:11: rows is not defined here; did you mean row"),
        ("for i in range(4):\n    pass\nA[i] = 0", "i is not defined"),
        ("A[0, 0] = 0", "A has 1 dimensions but is given 2"),
        ("A[F[0]] = 0", "must be an integer"),
        ("A[0] = A[1] / 2", "use // for integers"),
        ("A[0:2] = 0", r"\(Slice\) is not supported"),
        ("while True:\n    pass", r"\(While\) is not supported"),
        ("for i in T.thread_binding(4, thread='threadIdx.x'):\n    pass", "runs on CPUs"),
        ("for i in range(0, 4, 0):\n    pass", "a step cannot be 0"),
        ("s = 0\nfor i in range(4):\n    s = s + A[i]\nA[0] = s", "s cannot be changed"),
        ("n = T.int32()\nA[0] = n", "in no parameter's shape"),
        ("for i in range(4):\n    v = T.axis.S(4, i)", "belongs directly in a block"),
        ("B = T.alloc_buffer((4,), 'float8')", "unknown dtype"),
        ("B = T.alloc_buffer((4,), strides=[2])", "strides is not supported"),
        ("B = T.alloc_buffer((4,), scop='local')", "did you mean scope"),
        ("B = T.alloc_buffer((1 << 30, 1 << 30))", "more than the limit"),
        (f"B = T.alloc_buffer({(1,) * 33})", "limit of 32"),
        ("A[0] = 9 ** 9 ** 9", "too large"),
        ("A[0] = " + " + ".join(["A[1]"] * 1500), "deeper than the limit"),
        ("A[0] = " + "-" * 100_000 + "1", "nested too deeply"),
        (f"for {', '.join(f'i{n}' for n in range(97))} in T.grid{(1,) * 97}:\n    pass", "limit of 96"),
        ("__import__('os').system('exit 1')", "not supported"),
        ("A[0] = (", "never closed"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(body, message):
    with pytest.raises(tir.ProgramError, match=message):
        program(body)


def test_a_long_sum_needs_no_recursion():
    func = program("A[0] = " + " + ".join(["A[1]"] * 900))
    values = np.ones(4, "int32")
    tir.interpret(tir.parse(func.script()), values, np.zeros(4, "uint8"), np.zeros(4, "float32"))
    assert values[0] == 900


def test_a_constant_that_cannot_be_followed_is_not_used():
    with pytest.raises(tir.ProgramError, match="N is not defined"):
        tir.parse("N = 4\nN *= 2\n" + CLEAN.replace("8", "N"))


def test_picking_one_of_several_functions():
    text = CLEAN.replace("main", "first") + CLEAN.replace("main", "second")
    assert tir.parse(text, "second").name == "second"
    with pytest.raises(tir.ProgramError, match="first, second"):
        tir.parse(text)


def test_bad_files(tmp_path):
    (tmp_path / "latin.py").write_bytes(b"# \xe9\n" + CLEAN.encode())
    (tmp_path / "empty.py").write_bytes(b"")
    for name, message in [("latin.py", "UTF-8"), ("empty.py", "no @T.prim_func"), ("absent.py", "cannot read")]:
        with pytest.raises(tir.ProgramError, match=message):
            tir.load(tmp_path / name)


def test_decorators_see_the_constants_around_them():
    rows, dtype = np.int64(8), "float32"

    @I.ir_module
    class Module:
        @T.prim_func
        def main(A: T.Buffer((rows, T.int64(2) * 2), dtype), B: T.Buffer((rows,), dtype)):
            for i, k in T.grid(rows, 4):
                with T.block("B"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    with T.init():
                        B[vi] = 0
                    B[vi] += A[vi, vk]

    assert Module["main"] == tir.Schedule(Module).func == tir.parse(CLEAN)


@pytest.mark.parametrize("declared", ["n = T.int32()", "n = T.int64()"])
def test_an_index_near_a_multiple_of_a_size_does_not_wrap(declared):
    func = tir.parse(f"""
@T.prim_func
def main(a: T.handle, b: T.handle):
    {declared}
    A = T.match_buffer(a, (2 * n + 4,), "int32")
    B = T.match_buffer(b, (2 * n + 4,), "int32")
    for x in range(2 * n + 4):
        B[x] = A[2 * n + 3 - x]
""")
    assert tir.parse(func.script()) == func
    a, b = np.arange(10, dtype="int32"), np.zeros(10, "int32")
    tir.build(func)(a, b)
    assert np.array_equal(b, a[::-1])


def test_a_product_of_sizes_that_could_wrap_is_checked_at_run_time():
    func = tir.parse("""
@T.prim_func
def main(a: T.handle, b: T.handle):
    n, m = T.int32(), T.int32()
    A = T.match_buffer(a, (n, m), "int32")
    B = T.match_buffer(b, (n * m,), "int32")
    for x in range(n * m):
        B[n * m - 1 - x] = A[x // m, x % m]
""")
    a, b = np.arange(6, dtype="int32").reshape(2, 3), np.zeros(6, "int32")
    tir.build(func)(a, b)
    assert np.array_equal(b, a.ravel()[::-1])
