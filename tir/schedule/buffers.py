"""How primitives are told which of a block's buffers to work on."""

from __future__ import annotations

import re
from typing import TypeAlias

from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer
from tir.ir.stmt import Block
from tir.ir.visit import read_buffers, write_buffers
from tir.schedule.refusal import whole_number

BufferChoice: TypeAlias = "tuple[str, int] | str | Buffer"


def buffer_at(block: Block, side: str, index: int | str | Buffer) -> tuple[Buffer, int]:
    """One of the buffers that a block reads or writes, by position, by name or itself. Also gives the position."""
    listed = read_buffers(block) if side == "read" else write_buffers(block)
    names = ", ".join(buffer.name for buffer in listed) or "nothing"
    if isinstance(index, str | Buffer):
        found = [n for n, buffer in enumerate(listed) if buffer is index or buffer.name == index]
        index = found[0] if len(found) == 1 else -1
    if not 0 <= (number := whole_number(index, "the buffer index")) < len(listed):
        raise ScheduleError(f"block {block.name} has no such buffer: it {side}s {names}, counted from 0")
    return listed[number], number


def chosen_buffer(block: Block, choice: BufferChoice) -> tuple[Buffer, tuple[str, int]]:
    """From ("read", n), ("write", n), a name or a buffer. Also gives the pair, which is what traces hold."""
    if isinstance(choice, str | Buffer):
        is_read = any(buffer is choice or buffer.name == choice for buffer in read_buffers(block))
        side, index = "read" if is_read else "write", choice
    elif isinstance(choice, tuple | list) and len(choice) == 2 and choice[0] in ("read", "write"):
        return _numbered(block, *choice)
    else:
        raise ScheduleError(f'a buffer is chosen by name, or as ("read", n) or ("write", n), not {choice!r:.80}')
    return _numbered(block, side, index)


def _numbered(block: Block, side: str, index: int | str | Buffer) -> tuple[Buffer, tuple[str, int]]:
    buffer, number = buffer_at(block, side, index)
    return buffer, (side, number)


def scope_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_][\w.-]*", value):
        raise ScheduleError(f'a storage scope is a name such as "global" or "local", not {value!r:.80}')
    return value
