"""Ctrl-C stops a command quietly, and leaves no process and no file."""

import os
import signal
import time
from pathlib import Path

import pytest
from support.corpus import WORKLOADS
from support.kernels import ADD, python_process

HARRIS = (WORKLOADS / "harris.py").read_text()
HARD_TO_PROVE = """
def main(A: T.Buffer((10**11,))):
    for i in T.parallel(1000):
        for j, k in T.grid(1000, 1000):
            A[(i * 7919 + j * 104729 + k * 1299709) * 15485863 % 99999999977] = i + j + k
"""
# Says when the command first calls the function named, so that the signal comes in the middle of its work.
COMMAND = """
import pkgutil, signal, time, tir.cli, tir.analysis.solver
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
tir.analysis.solver.PROOF_BUDGET *= 1000
owner, name = pkgutil.resolve_name(sys.argv[1]), sys.argv[2]
work = getattr(owner, name)
def announced(*args, **kwargs):
    print("started", flush=True)
    time.sleep(600 * (name == "states"))  # A search might end before the signal came.
    return work(*args, **kwargs)
setattr(owner, name, announced)
sys.exit(tir.cli.main(sys.argv[3:]))
"""


def processes_in_session(leader):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
        except OSError:  # It has ended meanwhile.
            continue
        found += [stat.parent.name] * (int(session) == leader and state != "Z")
    return found


@pytest.mark.parametrize(
    ("program", "work", "command"),
    [
        (HARD_TO_PROVE, "z3:Solver check", "emit -o out/kernel.c"),
        (ADD, "subprocess:Popen communicate", "run -o out"),
        (HARRIS, "tir.search.beam:Costs states", "emit --auto -o out/kernel.c"),
    ],
    ids=["proof", "build", "search"],
)
def test_ctrl_c(tmp_path, monkeypatch, program, work, command):
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(program)
    settings = {"TIR_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    if "Popen" in work:
        settings["CC"] = "sh -c 'sleep 600 & wait'"
    process = python_process(COMMAND, *work.split(), *command.split(), "program.py", **settings)
    try:
        assert process.stdout.readline() == "started\n"
        time.sleep(0.3)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, output.replace("started\n", "")) == (130, "")
    assert processes_in_session(process.pid) == []
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["program.py"]
