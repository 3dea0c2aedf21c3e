"""Runs the system's C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tir.ir.errors import BuildError

_INSTALL = "install gcc 12 or clang 14 or newer (on Debian or Ubuntu: apt install gcc), or set CC to one"
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-pipe", "-w", "-fno-asynchronous-unwind-tables", "-nostartfiles")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # Changes when the compiler does.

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
        return Compiler((os.path.abspath(programs[0]), *command[1:]), identity)

    def shared_library(self, source: str, flags: tuple[str, ...], folder: Path) -> Path:
        """Compiles `source`, writing nowhere but in `folder`."""
        library, file = folder / "kernel.so", folder / "kernel.c"
        file.write_text(source)
        command = [*self.command, *flags, *_LIBRARY_FLAGS, str(file), "-o", str(library), "-lm"]
        status, output = _run(command, folder)
        if status or not library.exists():
            needs_openmp = any(name in output for name in ("omp.h", "-lomp", "-lgomp", "libgomp"))
            advice = (
                "It lacks OpenMP: with clang, install libomp-dev." if needs_openmp else f"If it is old, {_INSTALL}."
            )
            raise BuildError(f"the C compiler failed: {shlex.join(command)}\n{output[:4000]}\n{advice}")
        return library


def _run(command: list[str], folder: Path) -> tuple[int, str]:
    """The driver starts other programs, so it gets a process group, which an interruption ends as a whole."""
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        raise BuildError(f"cannot run the C compiler {command[0]}: {error.strerror}; {_INSTALL}") from None
    with process:
        try:
            output, _ = process.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
    return process.returncode, output.strip()
