"""Says, for each stage, what the lowered kernel does with it; and if it has no threads or vectors, why not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tir.analysis.answers import PROVED
from tir.analysis.counting import runs_per_point
from tir.analysis.levels import markable
from tir.codegen.lower import lower
from tir.codegen.passes.fold import Window
from tir.codegen.passes.slide import slid
from tir.codegen.program import Program, function_of
from tir.codegen.target import Target
from tir.inputs import example_arguments, example_sizes
from tir.ir.expr import Buffer, Var
from tir.ir.html import code_html, table_html
from tir.ir.nest import buffer_size
from tir.ir.stmt import Allocate, Block, For, Func, LoopKind, Stmt, Store
from tir.ir.visit import children, loaded_buffers, stored_buffers, walk

Path = tuple[Stmt, ...]  # From the root down to a statement.
_NOISE = 0.03  # Of the estimated counts.


@dataclass(frozen=True)
class Stage:
    """What happens to one buffer that the program writes."""

    name: str
    is_parallel: bool
    lanes: int
    computed: float | None  # How many times each value is, on average. None if that depends on data.
    is_slid: bool
    notes: dict[str, str] = field(default_factory=dict)
    time_share: float | None = None


@dataclass(frozen=True, repr=False)
class Explanation:
    nest: str
    stages: dict[str, Stage]
    inlined: list[str]

    def __str__(self) -> str:
        sections = [self.nest]
        for stage in self.stages.values():
            sections.append("\n".join([stage.name, *[f"  {key:<9}{note}" for key, note in stage.notes.items()]]))
        return "\n\n".join(sections + self._inlined_note())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        tables = [table_html(stage.name, stage.notes) for stage in self.stages.values()]
        return code_html(self.nest) + "".join(tables + [table_html(note, {}) for note in self._inlined_note()])

    def _inlined_note(self) -> list[str]:
        return [f"Inlined, so computed at each use: {', '.join(self.inlined)}"] if self.inlined else []


def explain(
    program: Program, target: Target | None = None, profile: bool = False, inputs: Mapping[str, Any] | None = None
) -> Explanation:
    """With `profile`, it runs the kernel too. `inputs` gives sizes or arguments by name; the rest are made up."""
    func, target, inputs = function_of(program), target or Target.host(), inputs or {}
    with_blocks = [func]

    def keep(name: str, result: Func) -> None:
        if any(isinstance(stmt, Block) for stmt in walk(*result.root.body)):
            with_blocks.append(result)

    lowered, sizes = lower(program, target, dump=keep), example_sizes(func, inputs)
    names = list(dict.fromkeys(buffer.name for buffer in stored_buffers(func.root)))
    stage_of = {buffer: name for buffer in stored_buffers(lowered.root) if (name := _stage_name(buffer, names))}
    scheduled, final = _writers(func), _writers(with_blocks[-1])
    in_kernel: dict[str | None, list[Path]] = {}
    for path in _paths((lowered.root,)):
        if isinstance(path[-1], Store | Allocate):
            in_kernel.setdefault(stage_of.get(path[-1].buffer), []).append(path)
    windows = {window.buffer.name: window for window in slid(func)[1]}
    stages = {
        n: _stage(n, func, scheduled[n], final.get(n), in_kernel.get(n, []), windows.get(n), sizes) for n in names
    }
    if profile:
        from tir.profiling import time_shares

        shares = time_shares(lowered, stage_of, example_arguments(func, inputs), sizes, target)
        for name, stage in stages.items():
            share = shares.get(name, 0.0)
            stages[name] = replace(stage, time_share=share, notes={"time": f"{share:.0%}", **stage.notes})
    original = getattr(program, "original", func)
    return Explanation(
        with_blocks[-1].nest(), stages, [b.name for b in stored_buffers(original.root) if b.name not in names]
    )


def _stage_name(buffer: Buffer, names: Sequence[str]) -> str | None:
    """Lowering names the registers and partial sums of a buffer after it."""
    return max((name for name in names if f"{buffer.name}_".startswith(f"{name}_")), key=len, default=None)


def _paths(path: Path) -> Iterator[Path]:
    yield path
    for child in children(path[-1]):
        yield from _paths((*path, child))


def _loops(path: Path) -> list[For]:
    return [stmt for stmt in path if isinstance(stmt, For) and stmt.length != 1]


def _writers(func: Func) -> dict[str, Path]:
    """For each buffer, its most deeply nested store: an update rather than its init, or a move within a window."""
    stores = [(path, path[-1]) for path in _paths((func.root,)) if isinstance(path[-1], Store)]
    stores.sort(key=lambda pair: (_is_in_stage(pair[0]), bool(loaded_buffers(pair[1])), len(_loops(pair[0]))))
    return {store.buffer.name: path for path, store in stores}


def _is_in_stage(path: Path) -> bool:
    return any(isinstance(stmt, Block) and stmt.axes for stmt in path)


def _computed(path: Path | None, sizes: Mapping[Var, int]) -> float | None:
    levels = [level for level, stmt in enumerate(path or ()) if isinstance(stmt, Block) and stmt.axes]
    return runs_per_point(path[: levels[-1] + 1], sizes) if path and levels else None


def _stage(
    name: str,
    func: Func,
    path: Path,
    final: Path | None,
    in_kernel: Sequence[Path],
    window: Window | None,
    sizes: Mapping[Var, int],
) -> Stage:
    stores = [(each, each[-1]) for each in in_kernel if isinstance(each[-1], Store)]
    working = [pair for pair in stores if pair[1].value.has_load or pair[1].value.vars] or stores
    threads = [loop for each, _ in working for loop in _loops(each) if loop.kind is LoopKind.PARALLEL]
    lanes = max([store.value.dtype.lanes for _, store in working], default=1)
    before, computed = _computed(path, sizes), _computed(final, sizes)
    is_slid = bool(window and window.depths)
    loops = _loops(path)
    notes = {
        "threads": f"parallel over {threads[0].var.name}" if threads else _why_not(func, loops, LoopKind.PARALLEL),
        "vectors": f"{lanes} lanes" if lanes > 1 else _why_not(func, loops[::-1], LoopKind.VECTORIZED),
        "storage": "; ".join(dict.fromkeys(_storage(name, func, in_kernel))),
    }
    if computed is not None:
        notes["work"] = _work(before if is_slid else None, computed)
    if window:
        notes["sliding"] = "; ".join(window.notes) or "none: no loop lies between where it is stored and computed"
    elif computed is not None and computed > 1 + _NOISE:
        notes["sliding"] = "none: it has no store_at level, which keeps values from one serial iteration to the next"
    return Stage(name, bool(threads), lanes, computed, is_slid, notes)


def _why_not(func: Func, loops: Sequence[For], kind: LoopKind) -> str:
    """`loops` starts with the one that would best take the mark."""
    if not loops:
        return "none: it is in no loop"
    for loop in loops:
        if loop.kind is kind:
            reason = "has too little work for threads" if kind is LoopKind.PARALLEL else "has no vector form"
            return f"none: loop {loop.var.name} is marked, but {reason}"
    first, answer = loops[0].var.name, markable(func, loops[0])
    if answer is PROVED:
        return f"none: no loop is marked; loop {first} can be {kind.value}"
    legal = next((loop for loop in loops[1:] if markable(func, loop, quick=True) is PROVED), None)
    hint = f". Loop {legal.var.name} can be {kind.value}" if legal else ""
    return f"none: loop {first} cannot be {kind.value}: {answer}{hint}"


def _storage(name: str, func: Func, in_kernel: Sequence[Path]) -> Iterator[str]:
    if any(buffer.name == name for buffer in func.buffers):
        yield "the caller's array"
    allocations = [(path, path[-1].buffer) for path in in_kernel if isinstance(path[-1], Allocate)]
    for path, buffer in allocations:
        if buffer.name == name and buffer.scope != "register":
            loops = _loops(path)
            yield f"{buffer_size(buffer)}, " + (f"inside loop {loops[-1].var.name}" if loops else "at the root")
    if registers := [math.prod(dim.lo for dim in b.dims) for _, b in allocations if b.scope == "register"]:
        yield f"{max(registers)} elements at a time in registers"


def _work(without_sliding: float | None, computed: float) -> str:
    count = f"each value is computed about {computed:.2f} times" if computed > 1 + _NOISE else "nothing is recomputed"
    return count if without_sliding is None else f"{count} (without sliding, {without_sliding:.2f} times)"
