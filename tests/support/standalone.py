"""Runs emitted C as a user would ship it: several kernels in one program, under strict warnings, with no Python."""

import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

import tir
from tir.codegen.arguments import as_number, read_sizes
from tir.codegen.program import trailing_sizes
from tir.ir.stmt import Scalar

STRICT = ("-Wall", "-Wextra", "-Werror")
SANITIZERS = ("-Og", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


class Toolchain(NamedTuple):
    compiler: str
    target_name: str | None = None
    flags: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()

    @property
    def target(self):
        return tir.Target(self.target_name, cores=2) if self.target_name else tir.Target.host()

    def require(self):
        for program in (self.compiler, *self.emulator):
            if not shutil.which(program):
                pytest.skip(f"needs {program}")
        if not self.emulator and not self.target.runs_on(tir.Target.host()):
            pytest.skip(f"needs a machine with {self.target_name}")
        return self


TOOLCHAINS = {
    "gcc": Toolchain("gcc"),
    "clang": Toolchain("clang"),
    "gcc-sanitized": Toolchain("gcc", "x86-64-v2", SANITIZERS),
    "gcc-v3": Toolchain("gcc", "x86-64-v3"),
    "aarch64": Toolchain("aarch64-linux-gnu-gcc", "aarch64", ("-static",), ("qemu-aarch64",)),
}

_MAIN = """
#include <stdio.h>
#include <stdlib.h>

/* Exactly as long as the array, so that AddressSanitizer sees any overrun. */
static void *take(size_t bytes) {
  void *array = malloc(bytes);
  if (fread(array, 1, bytes, stdin) != bytes) abort();
  return array;
}

static void give(void *array, size_t bytes) {
  fwrite(array, 1, bytes, stdout);
  free(array);
}

int main(void) {
"""


def run_standalone(toolchain, folder, calls):
    """Each call is (CSource, function, arguments). Returns each one's status and its arguments afterwards."""
    main, data = [f'#include "{c.name}.h"' for c, _, _ in calls] + [_MAIN], b""
    for c, func, arguments in calls:
        (folder / f"{c.name}.h").write_text(c.header)
        pairs = list(zip(func.params, arguments, strict=True))
        arrays = {f"a{n}": value for n, (param, value) in enumerate(pairs) if not isinstance(param, Scalar)}
        shapes = {param: value.shape for param, value in pairs if not isinstance(param, Scalar)}
        sizes = read_sizes(func, shapes, {p.var: v for p, v in pairs if isinstance(p, Scalar) and p.var in func.sizes})
        values = [repr(as_number(p, v) + 0) if isinstance(p, Scalar) else f"a{n}" for n, (p, v) in enumerate(pairs)]
        values += [str(sizes[size]) for size in trailing_sizes(func)]
        main += ["{", *(f"void *{name} = take({array.nbytes});" for name, array in arrays.items())]
        main.append(f"putchar({c.name}({', '.join([*values, 'NULL'])}));")
        main += [*(f"give({name}, {array.nbytes});" for name, array in arrays.items()), "}"]
        data += b"".join(array.tobytes() for array in arrays.values())
    (folder / "main.c").write_text("\n".join([*main, "}\n"]))
    for c, _, _ in calls:
        (folder / f"{c.name}.c").write_text(c.source)
    flags = dict.fromkeys(flag for c, _, _ in calls for flag in c.flags)
    sources = ["main.c", *(f"{c.name}.c" for c, _, _ in calls)]
    _checked([toolchain.compiler, *flags, *STRICT, *toolchain.flags, *sources, "-o", "main", "-lm"], folder)
    output, outcomes = memoryview(_checked([*toolchain.emulator, "./main"], folder, data)), []
    for _, _, arguments in calls:
        status, output, after = output[0], output[1:], []
        for value in arguments:
            if isinstance(value, np.ndarray):
                value, output = (
                    np.frombuffer(output[: value.nbytes], value.dtype).reshape(value.shape),
                    output[value.nbytes :],
                )
            after.append(value)
        outcomes.append((status, after))
    return outcomes


def _checked(command, folder, data=b""):
    done = subprocess.run(command, cwd=folder, input=data, capture_output=True, timeout=200)
    assert done.returncode == 0, f"{' '.join(command)} in {folder}:\n{done.stderr.decode()[:3000]}"
    return done.stdout
