"""A compact view of a function: its loops, with their extents and kinds, its stages, and where each buffer lives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tir.ir.dtype import INDEX
from tir.ir.expr import TRUE, ZERO, Buffer
from tir.ir.html import Listing
from tir.ir.stmt import Allocate, Block, Body, For, Func, If, LoopKind, Stmt, Store
from tir.ir.visit import allocated_buffers, children, loaded_buffers, stored_buffers

_LONGEST_GUARD = 16  # In nodes.
_KINDS = {
    LoopKind.SERIAL: "for",
    LoopKind.PARALLEL: "parallel",
    LoopKind.VECTORIZED: "vectorized",
    LoopKind.UNROLLED: "unrolled",
}


def nest_text(func: Func) -> str:
    params = ", ".join(f"{p.name}: {buffer_type(p) if isinstance(p, Buffer) else p.dtype}" for p in func.params)
    lines = [*map(_allocation, func.root.allocs), *_lines(func.root.body)]
    return Listing("\n".join([f"{func.name}({params})", *_indented(lines)]))


def buffer_type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(str, buffer.shape))}]"


def buffer_size(buffer: Buffer) -> str:
    """Its type and shape, and its bytes if those are fixed."""
    if any(dim.vars for dim in buffer.dims):
        return buffer_type(buffer)
    count = math.prod(dim.lo for dim in buffer.dims) * buffer.dtype.bytes
    scale = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{buffer_type(buffer)}, {round(count / 1024**scale, 1):g} {('B', 'KiB', 'MiB', 'GiB')[scale]}"


def _allocation(buffer: Buffer) -> str:
    return f"allocate {buffer.name}: {buffer_size(buffer)}" + f", {buffer.scope}" * (buffer.scope != "global")


def _indented(lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _lines(body: Body) -> Iterator[str]:
    previous = None
    for stmt in body:
        if isinstance(stmt, Store):
            if (line := _assignment(stmt)) != previous:  # Unrolled copies say nothing new.
                yield line
            previous = line
            continue
        if isinstance(stmt, For):
            yield from _loop(stmt)
        elif isinstance(stmt, Block):
            yield from _block(stmt)
        elif isinstance(stmt, Allocate):
            yield _allocation(stmt.buffer)
        elif isinstance(stmt, If) and stmt.condition.dtype.lanes > 1:
            yield f"{_assignment(stmt.body[0])}, masked"
        elif isinstance(stmt, If):
            yield from (f"if {stmt.condition}", *_indented(_lines(stmt.body)))
            if stmt.orelse:
                yield from ("else", *_indented(_lines(stmt.orelse)))
        else:
            continue
        previous = None


def _loop(loop: For) -> Iterator[str]:
    run = [loop]
    while len(run[-1].body) == 1 and isinstance(inner := run[-1].body[0], For) and inner.kind is loop.kind:
        run.append(inner)
    extents = [f"{each.var.name}:{each.extent if each.start is ZERO else f'{each.start}..{each.end}'}" for each in run]
    yield f"{_KINDS[loop.kind]} {', '.join(extents)}"
    yield from _indented(_lines(run[-1].body))


def _assignment(stmt: Stmt) -> str:
    written, read = ([buffer.name for buffer in buffers(stmt)] for buffers in (stored_buffers, loaded_buffers))
    lanes = stmt.value.dtype.lanes if isinstance(stmt, Store) else 1
    read += ["..."] * (isinstance(stmt, Store) and any(var.dtype is not INDEX for var in stmt.value.vars))  # Lets.
    return f"{', '.join(written)} <- {', '.join(read) or 'constant'}" + f", {lanes} lanes" * (lanes > 1)


def _block(block: Block) -> Iterator[str]:
    guard = f"where {block.predicate}" if block.predicate.nodes <= _LONGEST_GUARD else "guarded"
    notes = ["with init"] * bool(block.init) + [guard] * (block.predicate is not TRUE)
    if storage := block.storage:
        level = storage.loop.name if storage.loop else "the root"
        notes.append(f"stored at {level}" + " in registers" * (storage.memory == "register"))
    suffix = f"  ({'; '.join(notes)})" * bool(notes)
    if allocated_buffers(block) or any(isinstance(stmt, For | Block) for stmt in children(block)):
        yield f"block {block.name}{suffix}"
        yield from _indented([*map(_allocation, block.allocs), *_lines(children(block))])
    else:
        is_named_after_output = [buffer.name for buffer in stored_buffers(block)] == [block.name]
        yield f"{block.name}: " * (not is_named_after_output) + _assignment(block) + suffix
