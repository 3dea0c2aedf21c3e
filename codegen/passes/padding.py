"""Pads the long rows of temporaries, so that each starts a cache line and they fall in different cache sets."""

from __future__ import annotations

from dataclasses import replace

from tir.ir.expr import ONE, Buffer

_CACHE_LINE = 64
_LONG_ROW = 4 * _CACHE_LINE
_ALIASING_ROW = 16 * _CACHE_LINE  # Rows that are multiples of this share few of the L1 cache's sets.


def padded(buffer: Buffer) -> Buffer:
    if buffer.alignments or all(dim is ONE for dim in buffer.dims[:-1]):
        return buffer
    row, line = buffer.dims[-1], _CACHE_LINE // buffer.dtype.bytes
    axis = len(buffer.dims) - 2
    if row.hi * buffer.dtype.bytes >= _ALIASING_ROW:
        return replace(buffer, alignments=((axis, 2 * line, line),))
    if row.hi * buffer.dtype.bytes > _LONG_ROW and (row.lo != row.hi or row.lo % line):
        return replace(buffer, alignments=((axis, line, 0),))
    return buffer
