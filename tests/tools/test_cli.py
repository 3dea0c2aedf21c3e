import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tir
from tir.cli import main
from tir.codegen.lower import pass_names

DATA = Path(__file__).parents[1] / "data/tvm"
TRACE = """\
i, j, k = sch.get_loops("C")
jo, ji = sch.split(j, [None, 16])
sch.reorder(k, ji)
sch.vectorize(ji)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of samples, and gives what it printed: errors, if it should fail."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "database/matmul.py", "matmul.py")
    shutil.copy(DATA / "scripts/matmul_symbolic_classic.py", "symbolic.py")
    Path("trace.py").write_text(TRACE)
    Path("racy.py").write_text(TRACE + "sch.parallel(k)")
    Path("outside.py").write_text(Path("matmul.py").read_text().replace("* B[v_k,", "* B[v_k + 1,"))
    np.save("wide.npy", np.zeros((64, 48)))

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def test_apply(run):
    scheduled = run("apply matmul.py --trace trace.py")
    assert "for j_1 in T.vectorized(16):" in scheduled
    for form in ("json", "trace"):
        run(f"apply matmul.py --trace trace.py --show {form} -o saved")
        assert run("apply matmul.py --trace saved") == scheduled
    assert "vectorized j_1:16" in run("apply matmul.py --trace trace.py --show diff").split("sch.vectorize")[1]


def test_apply_prints_after_each_pass(run):
    _, *dumps = run("apply matmul.py --trace trace.py --print-after-all --target x86-64-v3").split("# After ")
    assert [dump.split()[0] for dump in dumps] == pass_names()
    assert "T.Ramp" in tir.parse(dumps[-1].partition("\n")[2]).script()
    assert "T.block" not in run("apply matmul.py --passes erase_blocks")


def test_a_database_is_a_trace(run):
    instructions, _ = json.loads(run(f"apply matmul.py --trace {DATA / 'database'} --show json"))
    assert instructions == tir.Trace.load(DATA / "database").to_json()[0]


def test_emit(run):
    assert "int product(" in run("emit matmul.py --name product --target aarch64")
    run("emit matmul.py -o out/gemm.c")
    assert sorted(path.name for path in Path("out").iterdir()) == ["gemm.c", "gemm.h"]
    assert "int gemm(" in Path("out/gemm.h").read_text()


def test_run_takes_files_and_saves_outputs(run):
    rng = np.random.default_rng(0)
    a, b = rng.random((5, 7), "float32"), rng.random((7, 96), "float32")
    np.save("a.npy", np.asfortranarray(a))
    np.save("b.npy", b.astype(">f4"))
    for inputs in ("a.npy b.npy", "B=b.npy a.npy"):
        assert " ms " in run(f"run symbolic.py --trace trace.py {inputs} --seconds 0.01 -o out")
        np.testing.assert_allclose(np.load("out/C.npy"), a @ b, rtol=1e-5)
    assert "C: float32[3, 96]" in run("run symbolic.py --trace trace.py --size rows=3 --seconds 0")


def test_run_saves_the_result_of_one_call(run):
    Path("bump.py").write_text('def main(A: T.Buffer((2,), "int32"), by: T.int32):\n  A[0] = A[0] + by')
    np.save("a.npy", np.array([1, 1], "int32"))
    assert "A: int32[2] = [6, 1]" in run("run bump.py a.npy by=5 --seconds 0.01")


def test_auto_takes_the_sizes_that_it_runs_at(run):
    assert "kernels agree" in run("check symbolic.py --auto")
    assert "--size rows=N" in run("emit symbolic.py --auto", status=2)


def test_a_database_is_not_written_over(run):
    shutil.copytree(DATA / "database", "tuned")
    assert "is an input" in run("apply matmul.py --trace tuned -o tuned/database_workload.json", status=2)


def test_check(run):
    assert "kernels agree" in run("check symbolic.py --trace trace.py rows=9")


def test_check_against_another_program(run):
    run("apply matmul.py --trace trace.py -o tiled.py")
    assert "same answer" in run("check tiled.py --against matmul.py")
    Path("other.py").write_text(Path("tiled.py").read_text().replace("T.float32(0.0)", "T.float32(1.0)"))
    assert "C[" in run("check other.py --against matmul.py", status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.py", "cannot read absent.py"),
        ("run trace.py", "no @T.prim_func"),
        ("apply matmul.py --trace matmul.py", "matmul.py:"),
        ("apply matmul.py --trace .", "database_workload.json"),
        ("check matmul.py --trace racy.py", "racy.py:5:1: step 4 (parallel): cannot make loop k"),
        ("apply outside.py", "outside.py: the read of B["),
        ("apply matmul.py --passes nothing", "no pass named"),
        ("emit matmul.py --target z80", "unknown target"),
        ("run matmul.py wide.npy", "float32, not float64"),
        ("run matmul.py trace.py", "not a .npy file"),
        ("run symbolic.py --size row=3", "did you mean rows"),
        ("run symbolic.py --size rows=-3", "rows"),
        ("apply matmul.py -o matmul.py", "is an input"),
        ("apply matmul.py -o trace.py/inside", "cannot write"),
    ],
)
def test_bad_input_gives_one_message(run, line, message):
    error = run(line, status=2)
    assert error.startswith("tir: error: ") and message in error
