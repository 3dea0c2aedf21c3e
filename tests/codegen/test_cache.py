"""The cache of compiled kernels, and the compiler's failures."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.kernels import ADD, output_of, python_process

import tir
from tir.codegen import cache, lower

BUILD = "print(tir.build(tir.parse(ADD))(*[np.ones((4, 6), 'float32')] * 2).sum())"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path / "cache"))
    return cache.Cache().folder


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes CC a script with the given lines."""

    def install(*lines):
        (tmp_path / "cc").write_text("\n".join(["#!/bin/sh", *lines, ""]))
        (tmp_path / "cc").chmod(0o700)
        monkeypatch.setenv("CC", str(tmp_path / "cc"))

    return install


@pytest.fixture
def compilations(tmp_path, compiler):
    compiler(f"echo >> {tmp_path}/log", 'exec cc "$@"')
    return lambda: len((tmp_path / "log").read_text())


def build(text=ADD, **options):
    return tir.build(tir.parse(text), **options)(*[np.ones((4, 6), "float32")] * 2).sum()


def test_only_the_same_build_is_served_again(compilations, tmp_path):
    assert (build(), build(), compilations()) == (48, 48, 1)
    assert (build(ADD.replace("+ B", "- B")), compilations()) == (0, 2)
    assert (build(fma=False), compilations()) == (48, 3)
    assert (build(target=tir.Target(tir.Target.host().name, cores=77)), compilations()) == (48, 4)
    os.utime(tmp_path / "cc", (0, 0))
    assert (build(), compilations()) == (48, 5)


def test_another_processor_gets_its_own_code(compilations, monkeypatch):
    host = tir.Target.host()
    build()
    monkeypatch.setattr(tir.Target, "host", lambda: tir.Target(host.name, host.cores, host.caches, "another"))
    assert (build(), compilations()) == (48, 2)


def test_a_users_pass_is_not_bypassed(monkeypatch):
    assert build() == 48
    other = tir.parse(ADD.replace("+ B", "* B"))
    monkeypatch.setattr(lower, "LOWERING", [*lower.LOWERING, lambda func, target: other])
    assert build() == 24


def test_a_cached_build_needs_no_solver():
    build()
    assert output_of(python_process(f"{BUILD}; print('z3' in sys.modules)")).split() == ["48.0", "False"]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:3000], lambda data: b"\0" * 99 + data[99:]])
def test_a_damaged_entry_is_built_again(folder, compilations, damage):
    build()
    (entry,) = folder.iterdir()
    damaged = damage(entry.read_bytes())
    entry.unlink()  # This process may still have it mapped.
    entry.write_bytes(damaged)
    assert (build(), build(), compilations()) == (48, 48, 2)


def test_it_is_private(folder, compilations):
    build()
    (entry,) = folder.iterdir()
    assert [path.stat().st_mode & 0o077 for path in (folder.parent, folder, entry)] == [0, 0, 0]
    folder.chmod(0o777)
    entry.chmod(0o666)
    assert (build(), compilations(), folder.stat().st_mode & 0o077) == (48, 2, 0)


def test_concurrent_builds(folder):
    assert [output_of(process) for process in [python_process(BUILD) for _ in range(3)]] == ["48.0"] * 3
    assert len(list(folder.iterdir())) == 1


def test_an_interrupted_build_leaves_nothing(folder, compiler, tmp_path):
    compiler(f"sleep 60 & echo $! > {tmp_path}/started; mv {tmp_path}/started {tmp_path}/pid; wait")
    process = python_process(f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {BUILD}")
    while not (tmp_path / "pid").exists():
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=50)[0]
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()
    assert list(folder.iterdir()) == []


def test_a_killed_build_is_not_served_and_is_cleared_away(folder, compiler, tmp_path, monkeypatch):
    compiler('cc "$@"', f"[ -e {tmp_path}/spare ] || kill -9 $PPID")
    python_process(BUILD).communicate()
    (left,) = folder.iterdir()
    (tmp_path / "spare").touch()
    assert (build(), build(fma=False)) == (48, 48)
    os.utime(left, (0, 0))
    monkeypatch.setattr(cache, "MAX_ENTRIES", 1)
    cache.Cache().prune()
    assert [path.suffix for path in folder.iterdir()] == [".so"]


def test_failures_say_what_to_do(compiler, monkeypatch, tmp_path):
    compiler("echo no such luck; exit 1")
    with pytest.raises(tir.BuildError, match="no such luck"):
        build()
    monkeypatch.setenv("CC", "absent-cc -O1")
    with pytest.raises(tir.BuildError, match="'absent-cc' was not found: install gcc"):
        build()
    monkeypatch.delenv("CC")
    with pytest.raises(tir.BuildError, match="use tir.emit_c"):
        build(target=tir.Target("aarch64" if tir.Target.host().is_x86 else "x86-64-v2"))
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path / "cc" / "cache"))
    with pytest.raises(tir.BuildError, match="set TIR_CACHE_DIR"):
        build()


def test_a_refused_program_leaves_no_compiler_waiting(folder):
    def children():
        return Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text()

    before = children()
    with pytest.raises(tir.ProgramError):
        build(ADD.replace("3 - i", "4 - i"))
    assert (children(), list(folder.iterdir())) == (before, [])


def test_a_child_forked_during_a_build_does_not_hold_it_up():
    script = f"""
        import signal
        from tir.codegen import emit
        lower, (wait, release) = emit.lower, os.pipe()
        def forking(*args):
            if not os.fork():
                os.close(release)
                os.read(wait, 1)
                os._exit(0)
            return lower(*args)
        emit.lower = forking
        signal.alarm(100)
        {BUILD}
    """
    assert output_of(python_process(script)) == "48.0"


@pytest.mark.parametrize("extent", ["8", "n"])
def test_a_kernel_finds_the_c_librarys_functions(extent):
    params, shape = "x: T.handle", f'n = T.int32()\n    X = T.match_buffer(x, ({extent},), "float64")'
    func = tir.parse(f"def main({params}):\n    {shape}\n    for i in range({extent}): X[i] = T.pow(X[i], T.sin(X[i]))")
    x = np.arange(8.0)
    expected = x ** np.sin(x)
    tir.build(func)(x)
    np.testing.assert_allclose(x, expected, rtol=1e-14)


def test_the_workshop_of_a_stopped_process_is_cleared_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path))
    script = "import os; from tir.codegen.cache import Cache\nwith Cache().workshop(): os._exit(0)"
    kernels = cache.Cache()
    with python_process(script) as child, kernels.workshop() as own:
        child.wait()
        assert len(list(kernels.folder.iterdir())) == 2
        kernels.clear_up_after(child.pid)
        assert list(kernels.folder.iterdir()) == [own]
