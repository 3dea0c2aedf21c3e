"""What code generation takes: a function, or a schedule of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from tir.ir.errors import ProgramError
from tir.ir.expr import Buffer, Var
from tir.ir.stmt import Func, Scalar, cached_fact
from tir.ir.visit import stored_buffers


class Scheduled(Protocol):
    @property
    def func(self) -> Func: ...

    @property
    def original(self) -> Func: ...


Program: TypeAlias = Func | Scheduled


def function_of(program: Program) -> Func:
    func = getattr(program, "func", program)
    if not isinstance(func, Func):
        raise ProgramError(f"expected a function or a Schedule, not {type(program).__name__}; tir.parse reads text")
    return func


def original_of(program: Program) -> Func:
    return program if isinstance(program, Func) else program.original


@dataclass(frozen=True)
class Snapshot:
    """A schedule as it was at one time. It can be pickled."""

    func: Func
    original: Func

    @staticmethod
    def of(program: Program) -> Snapshot:
        return Snapshot(function_of(program), original_of(program))


@cached_fact
def outputs_of(func: Func) -> list[Buffer]:
    return [buffer for buffer in func.buffers if buffer in stored_buffers(func.root)]


@cached_fact
def trailing_sizes(func: Func) -> list[Var]:
    """The sizes that follow the parameters in the C entry: those that are not parameters themselves."""
    scalars = [param.var for param in func.params if isinstance(param, Scalar)]
    return [size for size in func.sizes if size not in scalars]
