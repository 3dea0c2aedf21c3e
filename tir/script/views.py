"""`T.match_buffer` in a block, which names a part of a buffer. Each access through it becomes one of the buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tir.ir import build
from tir.ir.errors import ProgramError
from tir.ir.expr import Buffer, Expr, Load


@dataclass(frozen=True)
class View:
    """Its dimensions are the last ones of the buffer, counted from the element `origin`."""

    name: str
    origin: Load
    dims: tuple[Expr, ...]


def base_of(array: Buffer | View) -> Buffer:
    return array.origin.buffer if isinstance(array, View) else array


def element_of(array: Buffer | View, indices: Sequence[Expr]) -> Load:
    if isinstance(array, Buffer):
        return build.load(array, indices)
    if len(indices) != len(array.dims):
        raise ProgramError(f"{array.name} has {len(array.dims)} dimensions but is given {len(indices)} indices")
    fixed = len(array.origin.indices) - len(indices)
    moved = map(build.add, array.origin.indices[fixed:], indices)
    return build.load(array.origin.buffer, [*array.origin.indices[:fixed], *moved])
