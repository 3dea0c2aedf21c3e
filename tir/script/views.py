"""`T.match_buffer` in a block, which names a part of a buffer. Each access through it becomes one of the buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tir.ir import build
from tir.ir.errors import ProgramError
from tir.ir.expr import Buffer, Expr, Load


@dataclass(frozen=True)
class View:
    """Its dimensions are the last ones of `source`; the others are fixed at `origin`."""

    name: str
    source: Buffer | View
    origin: tuple[Expr, ...]
    dims: tuple[Expr, ...]


def base_of(array: Buffer | View) -> Buffer:
    while isinstance(array, View):
        array = array.source
    return array


def element_of(array: Buffer | View, indices: Sequence[Expr]) -> Load:
    while isinstance(array, View):
        if len(indices) != len(array.dims):
            raise ProgramError(f"{array.name} has {len(array.dims)} dimensions but is given {len(indices)} indices")
        fixed = len(array.origin) - len(indices)
        moved = [build.add(first, index) for first, index in zip(array.origin[fixed:], indices)]
        indices = [*array.origin[:fixed], *moved]
        array = array.source
    return build.load(array, indices)
