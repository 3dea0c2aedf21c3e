"""Handles, and the steps that a trace is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tir.ir.expr import Var
from tir.ir.stmt import BlockId


@dataclass(frozen=True, slots=True, eq=False)
class BlockRef:
    id: BlockId


@dataclass(frozen=True, slots=True, eq=False)
class LoopRef:
    """A loop, or one of the two other places that `sample_compute_location` can choose."""

    var: Var | Literal["root", "inline"]


@dataclass(frozen=True, slots=True, eq=False)
class IntRef:
    """A sampled number. None stands for "whatever is left" of a symbolic extent."""

    value: int | None


Handle: TypeAlias = BlockRef | LoopRef | IntRef


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """One call of a primitive. Each output is a new handle, so identity tells which step made a handle."""

    name: str  # The method of Schedule.
    arguments: Mapping[str, object]  # Every parameter by name, defaults and `decision` included; `*loops` is a tuple.
    outputs: tuple[Handle, ...] = ()
