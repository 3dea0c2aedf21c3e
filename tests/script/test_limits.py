"""Large, deep and awkwardly named programs give the right answer or a refusal."""

import json

import numpy as np
import pytest

import tir
from tir import te
from tir.ir import limits


def program(body, size=64):
    return tir.parse(f"def main(A: T.Buffer(({size},)), B: T.Buffer(({size},))):\n{body}")


def assert_builds_right(scheduled):
    func = getattr(scheduled, "func", scheduled)
    rng = np.random.default_rng(0)
    got = [rng.uniform(-1, 1, param.shape).astype("float32") for param in func.params]
    expected = [array.copy() for array in got]
    tir.interpret(getattr(scheduled, "original", func), *expected)
    kernel = tir.build(scheduled)
    kernel(*got)
    np.testing.assert_allclose(got[-1], expected[-1], rtol=1e-4, atol=1e-4)
    assert len(kernel.source) < 200_000


def branches(count):
    return " if A[0] > 2:\n  B[0] = -1\n" + "".join(
        f" elif A[1] * 99 < {n - 99}:\n  B[0] = {n}\n" for n in range(count)
    )


def doubling(first, step):
    return f" for i in range(64):\n  x0 = {first}\n" + "".join(
        f"  x{n + 1} = {step.format(f'x{n}')}\n" for n in range(40)
    )


@pytest.mark.parametrize(
    "loop",
    [
        "T.unroll(50000)",
        'T.serial(50000, annotations={"pragma_auto_unroll_max_step": 10**9, "pragma_unroll_explicit": 1})',
    ],
    ids=["mark", "pragma"],
)
def test_unrolling_50000_iterations(loop):
    assert_builds_right(program(f" for i in {loop}:\n  B[i + 1] = A[i] + B[i] * 0.5", 50001))


@pytest.mark.parametrize("order", [1, -1], ids=["producers first", "consumers first"])
def test_inlining_a_chain_that_doubles_at_each_stage_is_refused_in_time(order):
    X = stage = te.placeholder(34, name="X")
    for n in range(30):
        stage = te.compute(33 - n, lambda i, last=stage: (last[i] + last[i + 1]) * 0.5, f"S{n}")
    sch = tir.Schedule(te.function(X, stage))
    with pytest.raises(tir.ScheduleError, match=str(limits.MAX_EXPRESSION_NODES)):
        for n in range(29)[::order]:
            sch.compute_inline(f"S{n}")
    assert_builds_right(sch)


@pytest.mark.parametrize(
    "body",
    [
        doubling("A[i]", "({0} + {0}) * 0.5") + "  B[i] = x40",
        doubling("i", "{0} // 2 + {0} % 7 * 4") + "  B[i] = A[x40 % 64]",
        branches(limits.MAX_STATEMENT_DEPTH - 1),
        " for i in range(64):\n  B[i] = " + "T.abs(1 - " * 95 + "A[i]" + ")" * 95,
        "".join(f"{' ' * depth}with T.block('b'):\n" for depth in range(1, 97)) + " " * 97 + "B[0] = A[0]",
    ],
    ids=["lets", "lets of indices", "branches", "calls", "blocks"],
)
def test_deep_programs(body):
    assert_builds_right(program(body))


def test_splitting_and_fusing_again_and_again():
    sch = tir.Schedule(program(" for i in range(64):\n  with T.block('B'):\n   B[i] = A[i]"))
    (loop,) = sch.get_loops("B")
    for n in range(40):
        loop = sch.fuse(*sch.split(loop, [None, 3 + n % 5]))
    assert_builds_right(sch)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tir.parse("#" * (limits.MAX_FILE_BYTES + 1)), "16 MiB"),
        (lambda: program(" B[0] = A[0]\n" * 1_000_000), "words and symbols"),
        (lambda: tir.Trace.parse("sch.enter_postproc()\n" * 500_000), "words and symbols"),
        (lambda: tir.Trace.from_json(json.dumps([[0] * 100_001, []])), "100000 steps"),
        (lambda: tir.Trace.from_json("[" + "[]," * 5_000_000 + "[]]"), "lists"),
        (lambda: program(branches(900)), "each elif is a level"),
        (lambda: program(doubling("A[i]", "T.meta_var({0} * {0})")), "100000 nodes"),
        (lambda: program(" C = T.alloc_buffer((2**21, 2**20))"), "elements"),
    ],
)
def test_past_a_limit(attempt, message):
    with pytest.raises(tir.Error, match=message):
        attempt()


@pytest.mark.parametrize(
    "names",
    [
        "int float double void char",
        "main workspace size_t int64_t f32x16",
        "exp expf malloc free NULL",
        "größe 行列 列行 é è",
        "linux unix INT32_MAX TIR_INLINE __attribute__",
        "tir_kernel splat_f32x16 omp parallel asm",
    ],
)
def test_names_and_messages_stay_out_of_the_way_of_c(names):
    function, source, result, index, temporary = names.split()
    hostile = r'"*/\n#error \" ??/ %s \\"'
    func = tir.parse(f"""
def {function}({source}: T.Buffer((64,)), {result}: T.Buffer((64,))):
    {temporary} = T.alloc_buffer(64, scope={hostile})
    for {index} in T.parallel(64):
        with T.block({hostile}):
            assert {source}[{index}] < 9, {hostile}
            {temporary}[{index}] = T.exp({source}[{index}])
    for i in range(64):
        {result}[i] = {temporary}[63 - i]
""")
    assert_builds_right(func)
    c = tir.emit_c(func)
    assert "\n#error" not in c.source + c.header
    with pytest.raises(tir.ArgumentError, match="#error"):
        tir.build(func)(np.full(64, 9, "float32"))
