"""Reads the tuning databases of TVM's MetaSchedule: a folder with one file of programs and one of trials."""

from __future__ import annotations

import base64
import json
import operator
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tir.ir.errors import ScheduleError
from tir.ir.expr import LIBRARY_MATH, Apply, Const, Op
from tir.ir.limits import MAX_FILE_BYTES
from tir.ir.stmt import Block, For, Func
from tir.ir.visit import own_exprs, postorder, walk
from tir.schedule.node_graph import NodeGraph, refusing_malformed

WORKLOADS_FILE, RECORDS_FILE = "database_workload.json", "database_tuning_record.json"
_FAILED_SECONDS = 1e10
_CPU_TARGETS = ("llvm", "c")
_ARITHMETIC = {"Add": Op.ADD, "Sub": Op.SUB, "Mul": Op.MUL, "Min": Op.MIN, "Max": Op.MAX}
_MATH = {op.value: op for op in (Op.EXP, Op.LOG, Op.SQRT, Op.RSQRT, Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS)}
_MATH |= {op.value: op for op in LIBRARY_MATH}


@dataclass(frozen=True)
class _Outline:
    """What every version's node graph tells of a program. TVM's own key, a hash, cannot be computed here."""

    blocks: tuple[str, ...]
    extents: tuple[int, ...]
    marks: frozenset[Op | float]  # The operators and constants of its floats, which tell similar programs apart.


@dataclass(frozen=True)
class Record:
    """A trial that ran on a CPU."""

    seconds: float
    trace: Any  # In JSON.
    workload: int
    arguments: list[tuple[str, list[int]]] | None  # The dtype and shape of each array.
    place: str


def best_record(folder: str | os.PathLike[str], func: Func | None = None) -> Record:
    """The fastest trial of `func`, which may be left out if the database holds one program."""
    outlines = [_stored_outline(line, place) for line, place in _lines(Path(folder, WORKLOADS_FILE))]
    if func is None and len(outlines) > 1:
        raise ScheduleError(f"{folder} holds {len(outlines)} programs: say which, as Trace.load(folder, program)")
    wanted = _outline(func) if func else None
    arguments = func and [(str(buffer.dtype), list(buffer.shape)) for buffer in func.buffers]

    def is_for_func(record: Record) -> bool:
        if record.workload not in range(len(outlines)):
            raise ScheduleError(f"{record.place}: {WORKLOADS_FILE} has no program {record.workload}")
        stored = outlines[record.workload]
        return wanted is None or (
            (stored.blocks, stored.extents) == (wanted.blocks, wanted.extents) and record.arguments in (None, arguments)
        )

    def rank(record: Record) -> tuple[int, float]:
        return len(outlines[record.workload].marks ^ wanted.marks) if wanted else 0, record.seconds

    best = min(filter(is_for_func, _records(Path(folder, RECORDS_FILE))), key=rank, default=None)
    if best is None:
        which = " of a program with these blocks, loops and arrays" if func else ""
        raise ScheduleError(f"{folder} holds no successful CPU trial{which}")
    return best


def _lines(path: Path) -> Iterator[tuple[Any, str]]:
    """Each value of a JSON Lines file, with its place."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_FILE_BYTES), ""), start=1):
                place = f"{path}:{number}"
                if len(line) == MAX_FILE_BYTES:
                    raise ScheduleError(f"{place}: the line is longer than the limit of {MAX_FILE_BYTES >> 20} MiB")
                try:
                    if line.strip() and not line.lstrip().startswith(("#", "//")):
                        yield json.loads(line), place
                except (ValueError, RecursionError) as problem:
                    if line.endswith("\n") or number == 1:
                        raise ScheduleError(f"{place}: not JSON: {_cause(problem)}") from None
                    warnings.warn(f"{place}: skipped an unfinished last line", stacklevel=2)  # An interrupted tuner.
    except OSError as problem:
        raise ScheduleError(f"cannot read {path}: {problem.strerror}") from None
    except UnicodeDecodeError:
        raise ScheduleError(f"{path}: not UTF-8 text") from None


def _cause(problem: Exception) -> str:
    return f"{problem.msg}, at column {problem.pos + 1}" if isinstance(problem, json.JSONDecodeError) else str(problem)


def _records(path: Path) -> Iterator[Record]:
    for line, place in _lines(path):
        with refusing_malformed(f"{place}: the record"):
            workload, (trace, times, target, arguments) = line
            ran = bool(times) and all(0 <= time < _FAILED_SECONDS for time in times)
            if not ran or (target is not None and target["kind"] not in _CPU_TARGETS):
                continue
            arrays = None if arguments is None else [(dtype, shape) for _, dtype, shape in arguments]
            record = Record(fmean(times), trace, operator.index(workload), arrays, place)
        yield record


def _stored_outline(line: Any, place: str) -> _Outline:
    with refusing_malformed(f"{place}: the program"):
        _, encoded = line
        graph = NodeGraph(base64.b64decode(encoded)[8:])  # After its length.
        blocks, extents, marks = [], [], set[Op | float]()
        for node in range(len(graph)):
            kind = graph.kind(node)
            if kind in ("Block", "SBlock"):
                blocks.append(graph.name(node))
            elif kind == "For" and graph.kind(extent := graph.child(node, "extent")) == "IntImm":
                extents.append(int(graph.number(extent)))
            elif kind in _ARITHMETIC and graph.dtype(node).startswith("float"):
                marks.add(_ARITHMETIC[kind])
            elif kind == "FloatImm":
                marks.add(_rounded(graph.number(node)))
            elif kind == "Op" and (name := graph.string(node).rpartition(".")[2]) in _MATH:
                marks.add(_MATH[name])
        return _Outline(tuple(sorted(blocks)), tuple(sorted(extents)), frozenset(marks))


def _outline(func: Func) -> _Outline:
    statements = list(walk(func.root))
    floats = [e for e in postorder(*[expr for stmt in statements for expr in own_exprs(stmt)]) if e.dtype.is_float]
    ops = {e.op for e in floats if isinstance(e, Apply)}.intersection([*_ARITHMETIC.values(), *_MATH.values()])
    return _Outline(
        tuple(sorted(stmt.name for stmt in statements if isinstance(stmt, Block))),
        tuple(sorted(stmt.length for stmt in statements if isinstance(stmt, For) and stmt.length is not None)),
        frozenset([*ops, *[_rounded(e.value) for e in floats if isinstance(e, Const)]]),
    )


def _rounded(number: float) -> float:
    """TVM keeps more digits of a constant than its type has."""
    return float(f"{number:.3g}")
