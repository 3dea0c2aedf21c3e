"""The C that people ship: it compiles cleanly, is free of undefined behaviour, and can be read."""

import math
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support.kernels import ADD, GATHER, ROWS
from support.standalone import STRICT, TOOLCHAINS, run_standalone

import tir
from tir.codegen.c.names import safe_name
from tir.ir.visit import reallocate
from tir.testing.assertions import difference, results
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule
from tir.testing.random_values import random_arguments

ROOT = Path(__file__).parents[2]
HAZARDS = sorted((ROOT / "tests/data/hazards").glob("*.toml"))


def assert_agree(toolchain, folder, cases):
    """Each case is a program, its arguments, and what they should be afterwards."""
    calls = [
        (tir.emit_c(program, f"case{n}", toolchain.target, fma=False), getattr(program, "original", program), arguments)
        for n, (program, arguments, _) in enumerate(cases)
    ]
    for (c, func, _), (*_, expected), (status, got) in zip(calls, cases, run_standalone(toolchain, folder, calls)):
        assert (status, difference(func, expected, got)) == (0, None), f"{folder / c.name}.c"


def interpreted(program, arguments):
    func = getattr(program, "original", program)
    return program, arguments, results(lambda *values: tir.interpret(func, *values), arguments)


def random_case(seed):
    rng = Random(seed)
    sch = tir.Schedule(random_program(rng))
    random_schedule(sch, rng, 12)
    return interpreted(sch, random_arguments(sch.original, rng))


def hazard_case(path):
    """With those of its steps that are legal."""
    case, rng = tomllib.loads(path.read_text()), np.random.default_rng(0)
    if case["expect"] == "invalid":
        return None
    func = tir.parse(case["program"])
    scope = {"np": np, "sch": tir.Schedule(func), "inputs": lambda rng: {}}
    exec(case["reference"] + case.get("inputs", ""), scope)
    with suppress(tir.ScheduleError):
        exec(case["steps"], scope)
    if case.get("postproc"):
        tir.postproc.apply(scope["sch"])
    given = scope["inputs"](rng)
    arguments = [
        given[p.name] if p.name in given else rng.integers(0, 100, p.shape).astype(p.dtype) for p in func.params
    ]
    return scope["sch"], arguments, results(scope["reference"], arguments)


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_random_schedules(name, tmp_path):
    first = 10 * list(TOOLCHAINS).index(name)
    assert_agree(TOOLCHAINS[name].require(), tmp_path, [random_case(seed) for seed in range(first, first + 10)])


def test_hazards_under_the_sanitizers(tmp_path):
    toolchain = TOOLCHAINS["gcc-sanitized"].require()._replace(target_name=None)
    assert_agree(toolchain, tmp_path, list(filter(None, map(hazard_case, HAZARDS))))


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_workspaces_and_statuses(name, tmp_path):
    toolchain, rows, gather = TOOLCHAINS[name].require(), tir.parse(ROWS), tir.parse(GATHER)
    x, where = np.ones((9, 20001), "float32"), np.full(40000, 10, "int32")
    calls = [
        (rows, [x, x[:, 1:].copy()]),
        (rows, [x[:0], x[:0, 1:]]),
        (gather, [np.ones(10, "float32"), where, np.ones(40000, "float32")]),
    ]
    calls = [(tir.emit_c(func, f"case{n}", toolchain.target), func, args) for n, (func, args) in enumerate(calls)]
    outcomes = run_standalone(toolchain, tmp_path, calls)
    assert [status for status, _ in outcomes] == [0, 1, 3]
    assert (outcomes[0][1][1] == 4).all()
    assert re.search(r"3: .*Table", calls[2][0].header)


AWKWARD_NAMES = ["int", "new", "workspace", "memory", "f32x4", "exp_f32", "int64_t", "_Bool", "größe", "linux", "NULL"]


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_names_that_c_or_cpp_reserve(name, tmp_path):
    toolchain, (output, *inputs) = TOOLCHAINS[name].require(), AWKWARD_NAMES
    params = ", ".join(f'{name}: T.Buffer((8,), "float32")' for name in AWKWARD_NAMES)
    total = " + ".join(f"{name}[double]" for name in inputs)
    func = tir.parse(f"@T.prim_func\ndef exp({params}):\n    for double in range(8): {output}[double] = T.exp({total})")
    c, ones = tir.emit_c(func, target=toolchain.target), np.ones(8, "float32")
    ((_, after),) = run_standalone(toolchain, tmp_path, [(c, func, [ones] * len(AWKWARD_NAMES))])
    np.testing.assert_allclose(after[0], math.exp(len(inputs)), rtol=1e-6)
    subprocess.run([toolchain.compiler, *STRICT, "-xc++", "-fsyntax-only", tmp_path / f"{c.name}.h"], check=True)


@pytest.mark.parametrize("name", ["gcc", "clang", "aarch64"])
def test_no_macro_can_capture_a_name(name):
    toolchain = TOOLCHAINS[name].require()
    c = tir.emit_c(tir.parse(ROWS), target=toolchain.target)
    macros = subprocess.check_output(
        [toolchain.compiler, *c.flags, "-dM", "-E", "-"], input=c.source + c.header, text=True
    )
    names = re.findall(r"#define (\w+)", macros)
    assert "SIZE_MAX" in names and [name for name in names if safe_name(name) in names] == []


def test_names_stay_text(tmp_path):
    hostile = '*/ #error injected \\\n??/ /* "é'
    func = tir.parse(GATHER)
    renamed = replace(func.params[0], name=hostile)
    (root,) = reallocate((func.root,), func.params[0], renamed)
    func = replace(func, name=hostile, params=(renamed, *func.params[1:]), root=root)
    arguments = [np.ones(10, "float32"), np.full(40000, 10, "int32"), np.ones(40000, "float32")]
    assert run_standalone(TOOLCHAINS["gcc"].require(), tmp_path, [(tir.emit_c(func), func, arguments)])[0][0] == 3


@pytest.mark.parametrize(
    "name", ["two words", "int", "2d", "free", "truncate", "cexp", "fabsf16", "va_end", "f(){} int g"]
)
def test_an_entry_that_c_cannot_name_is_refused(name):
    with pytest.raises(tir.BuildError, match="cannot name a function"):
        tir.emit_c(tir.parse(ADD), name)


def test_a_very_deep_expression(tmp_path):
    chain = " + ".join(f"X[{k % 4}]" for k in range(600))
    func = tir.parse(f'@T.prim_func\ndef main(X: T.Buffer((4,), "int32")):\n    X[0] = {chain}')
    assert_agree(TOOLCHAINS["clang"].require(), tmp_path, [interpreted(func, [np.arange(4, dtype="int32")])])


BRANCH = "T.if_then_else(X[0] < 9, {}, 1)"


@pytest.mark.parametrize(("inner", "outer"), [("{}", "{}"), (BRANCH, "{}"), ("{}", BRANCH)])
def test_nested_masks_do_not_multiply_the_code(tmp_path, inner, outer):
    value = inner.format("X[Where[i] % 12]")
    for _ in range(3):
        value = f"T.if_then_else({value} < X[i] or {value} == 5, {value}, X[i] * 2)"
    value = outer.format(value)
    params = ", ".join(f'{name}: T.Buffer((12,), "int32")' for name in ("X", "Where", "Y"))
    func = tir.parse(f"def main({params}):\n  for i in T.vectorized(12):\n    if Where[i] > 1: Y[i] = {value}")
    toolchain, arguments = TOOLCHAINS["gcc-v3"].require(), [np.arange(12, dtype="int32") * k % 13 for k in (5, 7, 1)]
    assert len(tir.emit_c(func, target=toolchain.target).source) < 100_000
    assert_agree(toolchain, tmp_path, [interpreted(func, arguments)])


def test_a_chain_of_stages_reuses_its_workspace(tmp_path):
    names = ["X", *(f"t{k}" for k in range(10)), "Y"]
    lines = [f'{name} = T.alloc_buffer((50000,), "int32")' for name in names[1:-1]]
    lines += [
        f"for i in range(50000): {new}[i] = {old}[49999 - i] + {old}[i] * 3" for old, new in zip(names, names[1:])
    ]
    signature = 'X: T.Buffer((50000,), "int32"), Y: T.Buffer((50000,), "int32")'
    func = tir.parse(f"@T.prim_func\ndef main({signature}):\n" + "".join(f"    {line}\n" for line in lines))
    expected = x = np.arange(50000, dtype="int32")
    for _ in names[1:]:
        expected = expected[::-1] + expected * 3
    kernel = tir.build(func)
    np.testing.assert_array_equal(kernel(x), expected)
    assert int(re.search(r"return \(size_t\)\(?(\d+)", kernel.source)[1]) < 3 * x.nbytes


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_an_elementwise_kernel_with_a_ragged_tail_is_short(target):
    func = tir.parse("""
@T.prim_func
def main(A: T.Buffer((1000003,), "float32"), B: T.Buffer((1000003,), "float32"), C: T.Buffer((1000003,), "float32")):
    for i in range(1000003):
        with T.block("C"):
            v = T.axis.spatial(1000003, i)
            C[v] = T.max(A[v] * T.float32(2) + B[v], T.float32(0))
""")
    sch = tir.Schedule(func)
    outer, inner = sch.split(sch.get_loops(sch.get_block("C"))[0], [None, 64])
    sch.parallel(outer)
    sch.vectorize(inner)
    source = tir.emit_c(sch, target=tir.Target(target, cores=2)).source
    assert "#pragma omp parallel for" in source and "vector_size" in source
    assert len(source.splitlines()) < 120


@pytest.mark.skipif(not shutil.which("cmake") or not shutil.which("c++"), reason="needs CMake and a C++ compiler")
def test_the_cmake_example(tmp_path):
    example = ROOT / "examples/cmake"
    subprocess.run([sys.executable, example / "generate.py", tmp_path / "kernels"], check=True)
    subprocess.run(["cmake", "-S", example, "-B", tmp_path, f"-DKERNELS={tmp_path / 'kernels'}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert subprocess.check_output([tmp_path / "demo"], text=True) == f"{math.tanh(1):.4f} {math.tanh(2):.4f}\n"
