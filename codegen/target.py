"""The machine that code is made for. Nothing else in tir inspects the machine."""

from __future__ import annotations

import math
import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tir.ir.dtype import DType
from tir.ir.errors import BuildError


class _InstructionSet(NamedTuple):
    vector_bytes: int
    registers: int
    caches: tuple[int, ...]  # Those of a typical processor.
    flags: tuple[str, ...]
    features: str  # What it adds to the one before it, as Linux names them.


_X86 = {
    "x86-64": _InstructionSet(16, 16, (32 << 10, 256 << 10, 8 << 20), ("-march=x86-64",), ""),
    "x86-64-v2": _InstructionSet(16, 16, (32 << 10, 256 << 10, 8 << 20), ("-march=x86-64-v2",), "ssse3 sse4_2 popcnt"),
    "x86-64-v3": _InstructionSet(32, 16, (32 << 10, 512 << 10, 16 << 20), ("-march=x86-64-v3",), "avx2 bmi2 fma f16c"),
    "x86-64-v4": _InstructionSet(
        64,
        32,
        (32 << 10, 1 << 20, 32 << 20),
        ("-march=x86-64-v4", "-mprefer-vector-width=512"),
        "avx512f avx512bw avx512cd avx512dq avx512vl",
    ),
}
_NAMED = _X86 | {"aarch64": _InstructionSet(16, 32, (64 << 10, 1 << 20, 32 << 20), ("-march=armv8-a",), "")}


@dataclass(frozen=True, init=False)
class Target:
    """An instruction set by name, such as "x86-64-v3" or "aarch64", and the machine around it."""

    name: str
    cores: int
    caches: tuple[int, ...]  # Bytes of the L1, L2 and L3 data caches. Each core has its own L1 and L2.
    cpu: str  # The model and features of the one processor that the code is for; empty if it is for any.

    def __init__(self, name: str, cores: int | None = None, caches: tuple[int, ...] = (), cpu: str = "") -> None:
        if name not in _NAMED:
            raise BuildError(f"unknown target {name!r}: choose from {', '.join(_NAMED)}")
        if cores is not None and (not isinstance(cores, int) or cores < 1):
            raise BuildError(f"a target needs a positive number of cores, not {cores!r}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "cores", cores or _usable_cores())
        object.__setattr__(self, "caches", (*caches, *_NAMED[name].caches[len(caches) :]))
        object.__setattr__(self, "cpu", cpu)

    @staticmethod
    @cache
    def host() -> Target:
        """This machine, with the cores that this process may use."""
        info = _processor_info()
        machine = platform.machine().lower()
        if machine in ("aarch64", "arm64"):
            return Target("aarch64", caches=_cache_sizes())
        if machine not in ("x86_64", "amd64"):
            raise BuildError(f"tir supports x86-64 and AArch64, not {machine}")
        features, best = info.get("flags", ""), "x86-64"
        for name, instructions in _X86.items():
            if not set(instructions.features.split()) <= set(features.split()):
                break
            best = name
        model = " ".join(info.get(key, "") for key in ("model name", "cpu family", "model"))
        return Target(best, caches=_cache_sizes(), cpu=f"{model}: {features}" if features else "")

    @property
    def vector_bytes(self) -> int:
        return _NAMED[self.name].vector_bytes

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return _NAMED[self.name].registers

    @property
    def is_x86(self) -> bool:
        return self.name in _X86

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or self.vector_bytes >= 32

    @property
    def has_dot_products(self) -> bool:
        """Does one instruction add four products of bytes to each lane? No named instruction set promises that."""
        return {64: "avx512_vnni", 32: "avx_vnni"}.get(self.vector_bytes) in self.cpu.split()

    @property
    def flags(self) -> tuple[str, ...]:
        """What selects this target in gcc and clang."""
        flags = _NAMED[self.name].flags
        return ("-march=native", *flags[1:]) if self.cpu else flags

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector register."""
        return self.vector_bytes // dtype.bytes

    def runs_on(self, machine: Target) -> bool:
        """Can `machine` run code made for this target?"""
        names = list(_NAMED)
        includes = self.is_x86 == machine.is_x86 and names.index(self.name) <= names.index(machine.name)
        return includes and self.cpu in ("", machine.cpu)

    def __repr__(self) -> str:
        return f"Target({self.name!r}, cores={self.cores})"


def _system_file(path: str | Path) -> str:
    """Its text, or nothing on a system that lacks it."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _processor_info() -> dict[str, str]:
    first = _system_file("/proc/cpuinfo").partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}


def _cache_sizes() -> tuple[int, ...]:
    folders = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
    sizes = [_system_file(f / "size").strip() for f in folders if _system_file(f / "type").strip() != "Instruction"]
    return tuple(int(size.removesuffix("K")) << 10 for size in sizes if size)[:3]


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _system_file("/sys/fs/cgroup/cpu.max").split() or ("max", "")  # A container's share.
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))
