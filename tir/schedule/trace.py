"""A recorded schedule: it loads from TVM's files, saves to them, and replays."""

from __future__ import annotations

import ast
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from tir.ir.errors import ScheduleError
from tir.ir.expr import Const, Expr, Var
from tir.ir.html import Listing, code_html
from tir.ir.stmt import Block, Func
from tir.ir.visit import substitute
from tir.schedule import trace_json, trace_python
from tir.schedule.index_map import IndexMap
from tir.schedule.instructions import (
    MAX_STEPS,
    OpenIndexMap,
    place,
    primitive_named,
    refuse_unsupported,
    variadic_parameter,
)
from tir.schedule.schedule import Schedule
from tir.schedule.step import BlockRef, Handle, IntRef, LoopRef, Step
from tir.script.source import Source, read_text

_MAX_LISTS = 10 * MAX_STEPS


@dataclass(frozen=True)
class Repair:
    """A recorded decision that did not fit the program, and the one that a replay took instead."""

    position: int
    primitive: str
    recorded: object
    used: object

    def __str__(self) -> str:
        where = place(self.position, self.primitive)
        if self.drops_postproc:
            return f"{where}: left out the postprocessors' steps, which no longer fit; they need running afresh"
        return f"{where}: repaired the decision {self.recorded} to {self.used}"

    @property
    def drops_postproc(self) -> bool:
        return self.primitive == "enter_postproc"


class RepairWarning(UserWarning):
    """A replay had to change a decision."""


@dataclass(frozen=True)
class _Origin:
    """Where a trace was read from, for the messages of its replays."""

    source: Source | str | None = None  # Python text, or the place of some JSON.
    places: Sequence[ast.AST] = ()

    def placed(self, position: int, message: str) -> str:
        if isinstance(self.source, Source):
            return str(self.source.error(self.places[position], message))
        return f"{self.source}: {message}" if self.source else message


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Steps count from 0, as TVM's decisions do. Two traces are equal if they print the same."""

    steps: tuple[Step, ...] = ()
    _origin: _Origin = field(default_factory=_Origin)

    @staticmethod
    def from_json(data: Any) -> Trace:
        """From TVM's `[instructions, decisions]`, decoded or as text."""
        return _from_json_text(data, "<text>") if isinstance(data, str) else Trace(trace_json.read_steps(data))

    @staticmethod
    def parse(text: str) -> Trace:
        """From the Python that TVM prints, whole or as bare lines. It is never executed."""
        return _from_python(text, "<text>")

    @staticmethod
    def load(path: str | os.PathLike[str], program: Any = None) -> Trace:
        """From a file in either form, or the best record for `program` in the folder of a TVM tuning database."""
        from tir.schedule import database

        is_database_file = Path(path).name in (database.RECORDS_FILE, database.WORKLOADS_FILE)
        if is_database_file or os.path.isdir(path):
            record = database.best_record(
                Path(path).parent if is_database_file else path, getattr(program, "func", program)
            )
            return _from_json_at(record.trace, record.place)
        text = read_text(path, ScheduleError)
        if text.lstrip().startswith(("[", "{")):
            return _from_json_text(text, os.fspath(path))
        trace = _from_python(text, os.fspath(path))
        if not trace.steps and "pass" not in text:
            raise ScheduleError(f"{path} holds no trace")
        return trace

    def to_json(self) -> list[Any]:
        """Plain lists, for `json.dump`. TVM reads them if it has every primitive used."""
        return trace_json.write_steps(self.steps)

    def as_python(self) -> list[str]:
        """One line for each step."""
        return trace_python.step_lines(self.steps)

    def __str__(self) -> str:
        lines = "".join(f"\n  {line}" for line in self.as_python() or ["pass"])
        return f"# from tvm import s_tir\ndef apply_trace(sch: s_tir.Schedule) -> None:{lines}"

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.as_python() == other.as_python()

    def __hash__(self) -> int:
        return hash(str(self))

    def _repr_html_(self) -> str:
        return code_html(str(self))

    def diff(self, func: Func, view: Callable[[Func], str] = Func.nest) -> str:
        """Each step, followed by the lines of `view` that it changes when the trace is replayed on `func`."""
        import difflib

        sch, before, lines = Schedule(func), view(func).splitlines(), []
        for line, repair in zip(self.as_python(), self.replay(sch)):
            lines.append(line + f"  # repaired to {repair and repair.used}" * bool(repair))
            after = before if sch.func is func else view(sch.func).splitlines()
            changes = list(difflib.unified_diff(before, after, n=1, lineterm=""))[3:]  # After the header.
            lines += ["    ..." if change.startswith("@@") else f"  {change}" for change in changes]
            func, before = sch.func, after
        return Listing("\n".join(lines))

    def without_postproc(self) -> Trace:
        return Trace(tuple(takewhile(lambda step: step.name != "enter_postproc", self.steps)), self._origin)

    def apply(self, sch: Schedule, remove_postproc: bool = False) -> list[Repair]:
        """Replays every step, with its proof, or raises ScheduleError and leaves `sch` as it was.

        Decisions that do not fit this program's sizes are repaired; each is returned, and is a RepairWarning.
        """
        if not isinstance(sch, Schedule):
            raise ScheduleError(f"a trace applies to a Schedule, not {type(sch).__name__}")
        own = self.without_postproc()
        with sch.all_or_nothing():
            replay = (own if remove_postproc else self).replay(sch)
            repairs = list(filter(None, islice(replay, len(own.steps))))
            try:
                with sch.all_or_nothing():
                    repairs += list(filter(None, replay))
            except ScheduleError:
                if not repairs:
                    raise
                # Other decisions give other loops, and the postprocessors' steps find loops by position.
                repairs.append(Repair(len(own.steps), "enter_postproc", None, None))
        for repair in repairs:
            warnings.warn(str(repair), RepairWarning, stacklevel=2)
        return repairs

    def replay(self, sch: Schedule) -> Iterator[Repair | None]:
        """Takes one step each time it is advanced, and yields that step's repair."""
        for position, step in enumerate(self.steps):
            try:
                refuse_unsupported(position, step.name)
            except ScheduleError as error:
                raise ScheduleError(self._origin.placed(position, str(error))) from None
        return self._taken(sch)

    def _taken(self, sch: Schedule) -> Iterator[Repair | None]:
        replayer = _Replayer(sch)
        for position, step in enumerate(self.steps):
            try:
                replayer.take(step)
            except ScheduleError as error:
                message = self._origin.placed(position, f"{place(position, step.name)}: {error}")
                raise ScheduleError(message, error.counterexample) from None
            recorded = step.arguments.get("decision")
            used = recorded if recorded is None else sch.steps[-1].arguments["decision"]
            is_same = used == (list(recorded) if isinstance(recorded, tuple) else recorded) or used == recorded
            yield None if is_same else Repair(position, step.name, recorded, used)


def _from_python(text: str, filename: str) -> Trace:
    source = Source(text, filename, ScheduleError)
    steps, places = trace_python.read_steps(source)
    return Trace(steps, _Origin(source, places))


def _from_json_text(text: str, filename: str) -> Trace:
    if text.count("[") > _MAX_LISTS:  # Decoding them would take seconds.
        raise ScheduleError(f"{filename}: the trace has more than the limit of {_MAX_LISTS} lists")
    try:
        data = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as problem:
        source = Source(text, filename, ScheduleError)
        raise source.error_at(problem.lineno, problem.colno - 1, f"not JSON: {problem.msg}") from None
    except (ValueError, RecursionError) as problem:
        raise ScheduleError(f"{filename}: not JSON that can be read: {problem}") from None
    return _from_json_at(data, filename)


def _from_json_at(data: Any, where: str) -> Trace:
    try:
        return Trace(trace_json.read_steps(data), _Origin(where))
    except ScheduleError as error:
        raise ScheduleError(f"{where}: {error}") from None


class _Replayer:
    def __init__(self, sch: Schedule) -> None:
        self._sch = sch
        self._handles: dict[Handle, Handle] = {}  # The schedule's own, for each of the trace's.

    def take(self, step: Step) -> None:
        primitive = primitive_named(step.name)
        arguments = {key: self._argument(value) for key, value in step.arguments.items()}
        if step.name == "pad_einsum":
            arguments["padding"] = self._padding(**arguments)
        positional: list[Any] = []
        if variadic := variadic_parameter(primitive.signature):
            before = list(takewhile(variadic.__ne__, arguments))
            positional = [*map(arguments.pop, before), *arguments.pop(variadic)]
        primitive.method(self._sch, *positional, **arguments)
        outputs = self._sch.steps[-1].outputs
        if step.outputs and len(outputs) != len(step.outputs):
            loops = [each.var.name for each in outputs if isinstance(each, LoopRef) and isinstance(each.var, Var)]
            found = f"{len(outputs)} results for this program" + f" (loops {', '.join(loops)})" * bool(loops)
            raise ScheduleError(f"it has {found}, but the trace names {len(step.outputs)}")
        self._handles.update(zip(step.outputs, outputs))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, BlockRef | LoopRef | IntRef):
            return self._handles.get(value, value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._argument, value))
        if isinstance(value, dict):
            return {self._argument(key): self._argument(item) for key, item in value.items()}
        return self._index_map(value) if isinstance(value, IndexMap) else value

    def _index_map(self, index_map: IndexMap) -> IndexMap:
        """With the numbers that were sampled and this program's sizes filled in."""
        named = index_map.free if isinstance(index_map, OpenIndexMap) else {}
        free = {var for index in index_map.indices for var in index.vars}.difference(index_map.variables)
        values = {var: self._meaning(named.get(var, var.name)) for var in sorted(free, key=lambda var: var.rank)}
        indices = tuple([substitute(index, values) for index in index_map.indices])
        return IndexMap(index_map.variables, indices, index_map.inverse and self._index_map(index_map.inverse))

    def _meaning(self, free: IntRef | str) -> Expr:
        if isinstance(free, str):
            sizes: dict[str, Var] = {var.name: var for var in self._sch.func.integers}
            if free not in sizes:
                raise ScheduleError(f"the index map uses {free:.80}, which is neither an index nor a size")
            return sizes[free]
        if not isinstance(number := self._sch.get(self._handles[free]), int):
            raise ScheduleError("the index map uses a sample that has no fixed value")
        return Const(number)

    def _padding(self, block: Any, padding: Any) -> Any:
        """Before TVM 0.13 the numbers were amounts to add, not multiples. A 0 among them gives that away."""
        if not (isinstance(block, BlockRef) and isinstance(padding, list) and 0 in padding):
            return padding
        node: Block = self._sch.get(block)
        if len(padding) != len(node.axes) or not all(isinstance(amount, int) for amount in padding):
            return padding
        return [axis.extent.lo + amount if amount else 1 for axis, amount in zip(node.axes, padding)]
