"""Runs the system's C compiler."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet

from tir.codegen.target import Target
from tir.ir.errors import BuildError

_INSTALL = "install gcc 12 or clang 14 or newer (on Debian or Ubuntu: apt install gcc), or set CC to one"
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-pipe", "-w", "-fno-asynchronous-unwind-tables", "-nostartfiles")
_LEAN_GCC_FLAGS = ("-ffreestanding", "-fbuiltin", "-nostdlib", "-fno-use-linker-plugin")
# On average these give code as fast as -O2 does, but for one kernel a tenth either way. The second keeps FMA.
_QUICK_GCC_FLAGS = (
    *("-O1", "-fexpensive-optimizations", "-fstrict-aliasing", "-falign-loops"),
    *("-fno-tree-bit-ccp", "-fno-tree-dominator-opts", "-fno-thread-jumps"),
)
_MAY_CALL_LIBM = re.compile(r"__builtin_(?!ia32_|shufflevector|convertvector|malloc|free|nan|inf|fabs)")
_Compile = Callable[[str, tuple[str, ...]], Path]
_waiting: WeakSet[subprocess.Popen[str]] = WeakSet()


def flags_for(target: Target, fma: bool, is_parallel: bool) -> tuple[str, ...]:
    """What emitted C needs, in gcc and clang alike."""
    openmp = "-fopenmp" if is_parallel else "-fopenmp-simd"
    return "-O2", *target.flags, f"-ffp-contract={'fast' if fma else 'off'}", "-fno-math-errno", openmp


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # Changes when the compiler does.
    is_plain_gcc: bool

    @staticmethod
    def find() -> Compiler:
        """The one that `CC` names, or else the system's."""
        try:
            command = shlex.split(os.environ.get("CC", ""))
        except ValueError as error:
            raise BuildError(f"cannot read the environment variable CC: {error}") from None
        command = command or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
        programs = [shutil.which(word) for word in command]  # There are two in `ccache gcc`.
        if programs[0] is None:
            raise BuildError(f"the C compiler {command[0]!r} was not found: {_INSTALL}")
        stats = {os.path.realpath(program): os.stat(program) for program in programs if program}
        identity = repr([command, [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]])
        is_plain_gcc = len(command) == 1 and bool(re.search(r"\bgcc(-[\d.]+)?$", next(iter(stats))))
        return Compiler((os.path.abspath(programs[0]), *command[1:]), identity, is_plain_gcc)

    def shared_library(self, source: str, flags: tuple[str, ...], folder: Path) -> Path:
        """Compiles `source`, writing nowhere but in `folder`."""
        library, file = folder / "kernel.so", folder / "kernel.c"
        file.write_text(source)
        command = [*self.command, *flags, *_LIBRARY_FLAGS, str(file), "-o", str(library), "-lm"]
        with _running(command, folder) as process:
            output = process.communicate()[0].strip()
        if process.returncode or not library.exists():
            needs_openmp = any(name in output for name in ("-lomp", "-lgomp", "libgomp"))
            advice = (
                "It lacks OpenMP: with clang, install libomp-dev." if needs_openmp else f"If it is old, {_INSTALL}."
            )
            raise BuildError(f"the C compiler failed: {shlex.join(command)}\n{output[:4000]}\n{advice}")
        return library

    @contextmanager
    def warmed_up(self, target: Target, fma: bool, is_small: bool, folder: Path) -> Iterator[_Compile]:
        """Gives a quicker `shared_library`, for one kernel that is yet to be lowered.

        gcc takes as long to start as tir takes to lower, so it starts now, and waits for the end of its input before
        it reads the kernel. The linker learns only then which libraries to read, and never reads the largest: libc
        is in the process already.
        """
        if not self.is_plain_gcc:
            yield lambda source, flags: self.shared_library(source, flags, folder)
            return
        start, library, libraries = folder / "start.c", folder / "kernel.so", folder / "libraries"
        start.write_text('#include <stdint.h>\n#include "/dev/stdin"\n#include "kernel.c"\n')
        command = [*self.command, *flags_for(target, fma, True), *_LIBRARY_FLAGS, *_LEAN_GCC_FLAGS]
        command += [*_QUICK_GCC_FLAGS * is_small, str(start), "-o", str(library), "-Xlinker", f"@{libraries}"]

        def finish(source: str, flags: tuple[str, ...]) -> Path:
            (folder / "kernel.c").write_text(source)
            needed = ["-lgomp"] * ("-fopenmp" in flags) + ["-lm"] * bool(_MAY_CALL_LIBM.search(source))
            libraries.write_text(" ".join([*needed, "-lgcc"]))
            process.communicate()
            # The plain way also explains any failure.
            return self.shared_library(source, flags, folder) if process.returncode else library

        with _running(command, folder) as process:
            _waiting.add(process)
            yield finish


def _let_go_of_compilers() -> None:
    """A forked child that held a compiler's input open would keep it waiting."""
    for process in _waiting:
        if process.stdin and not process.stdin.closed:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), process.stdin.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_compilers)


@contextmanager
def _running(command: Sequence[str], folder: Path) -> Iterator[subprocess.Popen[str]]:
    """The driver starts other programs, so it gets a process group, which an interruption ends as a whole."""
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {command[0]}: {error.strerror}; {_INSTALL}") from None
    with process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
