"""Where a kernel's time goes. A copy of it notes which stage it is in, and a thread samples that note."""

from __future__ import annotations

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tir.codegen import loader
from tir.codegen.arguments import as_number
from tir.codegen.cache import Cache
from tir.codegen.compiler import Compiler
from tir.codegen.emit import emit_lowered
from tir.codegen.library import Library, notes_on
from tir.codegen.program import trailing_sizes
from tir.codegen.target import Target
from tir.ir.dtype import INT32
from tir.ir.errors import BuildError
from tir.ir.expr import Buffer, Const, Var
from tir.ir.stmt import Body, For, Func, LoopKind, Stmt, Store
from tir.ir.visit import map_bodies, stored_buffers, transform

_NOTE = Buffer("tir_running_stage", (), INT32)
_OUTSIDE = -1
_SAMPLE_SECONDS = 0.0003


def run_times(run: Callable[[], object], outputs: Sequence[Any], seconds: float) -> list[float]:
    """The time of each call, for about `seconds` in all. Each starts from what `outputs` hold now."""
    times: list[float] = []
    saved = [array.copy() for array in outputs]
    run()  # The first call pays for page faults.
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        for array, contents in zip(outputs, saved):
            array[...] = contents
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return times


def time_shares(
    lowered: Func,
    stage_of: Mapping[Buffer, str],
    arguments: Sequence[Any],
    sizes: Mapping[Var, int],
    target: Target,
    seconds: float = 1.0,
) -> dict[str, float]:
    """The fraction of the time that each stage takes, on one thread."""
    if not target.runs_on(Target.host()):
        raise BuildError(f"this machine cannot run code for {target.name}, so it cannot profile it")
    stages = list(dict.fromkeys(stage_of.values()))
    library = _compiled(_noting_stages(lowered, {b: stages.index(name) for b, name in stage_of.items()}), target)
    note = np.array(_OUTSIDE, np.int32)
    copies = [np.array(argument) for argument in arguments]
    values = [
        copy.ctypes.data if isinstance(param, Buffer) else as_number(param, copy)
        for param, copy in zip(lowered.params, copies)
    ]
    values += [note.ctypes.data, *[sizes[size] for size in trailing_sizes(lowered)]]
    outputs = [copy for param, copy in zip(lowered.params, copies) if param in stored_buffers(lowered.root)]
    samples: Counter[int] = Counter()
    done = threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples[int(note)] += 1

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run_times(lambda: library.run(*values), outputs, seconds)
    finally:
        done.set()
        sampler.join()
    del samples[_OUTSIDE]
    return {stages[number]: count / samples.total() for number, count in samples.items()}


def _noting_stages(lowered: Func, numbers: Mapping[Buffer, int]) -> Func:
    def note(number: int) -> Store:
        return Store(_NOTE, (), Const(number, INT32))

    def noted(body: Body) -> Body:
        result: list[Stmt] = []
        since_store, current = 0, None  # The lets before a store belong to its stage.
        for stmt in body:
            stages = {numbers[buffer] for buffer in stored_buffers(stmt) if buffer in numbers}
            if len(stages) > 1:
                stmt, current = map_bodies(stmt, noted), None
            elif stages and stages != {current}:
                (current,) = stages
                result.insert(since_store, note(current))
            result.append(stmt)
            since_store = len(result) if stages else since_store
        return tuple(result)

    def serial(stmt: Stmt) -> Stmt | None:
        return replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL else None

    body = (*noted(transform(lowered.root.body, serial)), note(_OUTSIDE))
    return replace(lowered, params=(*lowered.params, _NOTE), root=replace(lowered.root, body=body))


def _compiled(func: Func, target: Target) -> Library:
    c, compiler = emit_lowered(func, "tir_kernel", target), Compiler.find()
    # Otherwise the compiler drops every note but the last.
    source = re.sub(rf"int32_t \*(restrict )?{_NOTE.name}\b", f"volatile int32_t *{_NOTE.name}", c.source)
    with Cache().workshop() as folder:
        handle = loader.load(compiler.shared_library(source, c.flags, folder), compiler.identity, uses_openmp=False)
    return Library(func, handle, notes_on(c) | {"openmp": False})
