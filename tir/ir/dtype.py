"""Element types."""

from __future__ import annotations

import re
from functools import cache
from typing import Literal, cast

from tir.ir.errors import ProgramError

Kind = Literal["bool", "int", "uint", "float", "index"]
_NAME = re.compile(r"(bool|index|u?int(?:8|16|32|64)|float(?:16|32|64))(?:x([2-9]|[1-9][0-9]{1,2}))?")


class DType(str):
    """A scalar or vector type. It is numpy's name for it, and there is one object per type: get it from `dtype_of`.

    Integer types wrap. `index` is the exception: the type of loop variables, sizes and addresses is the exact
    integers, held in 64 bits.
    """

    kind: Kind
    bits: int
    lanes: int
    lo: int  # The least and greatest value; 0 for floats.
    hi: int
    is_float: bool
    is_integer: bool  # Neither bool nor float.

    @property
    def scalar(self) -> DType:
        return self.with_lanes(1)

    @property
    def bytes(self) -> int:
        """The size of one lane."""
        return self.bits // 8

    def with_lanes(self, lanes: int) -> DType:
        if lanes == self.lanes:
            return self
        name = self.kind if self.kind in ("bool", "index") else f"{self.kind}{self.bits}"
        return dtype_of(name if lanes == 1 else f"{name}x{lanes}")

    def wrap(self, value: int) -> int:
        return value if self.kind == "index" else (value - self.lo) % (self.hi - self.lo + 1) + self.lo

    def __reduce__(self) -> tuple[object, ...]:
        return dtype_of, (str(self),)


def dtype_of(name: str) -> DType:
    return _interned(str(name))


@cache
def _interned(name: str) -> DType:
    match = _NAME.fullmatch(name)
    if not match:
        raise ProgramError(f"unknown dtype {name!r}: use bool, int8 to int64, uint8 to uint64 or float16 to float64")
    dtype = DType(name)
    dtype.kind = cast(Kind, match[1].rstrip("0123456789"))
    dtype.bits = {"bool": 8, "index": 64}.get(dtype.kind) or int(match[1][len(dtype.kind) :])
    dtype.lanes = int(match[2] or 1)
    dtype.is_float = dtype.kind == "float"
    dtype.is_integer = dtype.kind not in ("bool", "float")
    half = 1 << (dtype.bits - 1)
    ranges = {"bool": (0, 1), "float": (0, 0), "uint": (0, 2 * half - 1)}
    dtype.lo, dtype.hi = ranges.get(dtype.kind, (-half, half - 1))
    return dtype


BOOL = dtype_of("bool")
INDEX = dtype_of("index")
INT32 = dtype_of("int32")
INT64 = dtype_of("int64")
FLOAT32 = dtype_of("float32")
FLOAT64 = dtype_of("float64")
