"""Turns a pure function on programs into a traced, checked method of Schedule."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from tir.ir.errors import ProgramError, ScheduleError
from tir.ir.stmt import Func
from tir.schedule.marks import recheck_marks
from tir.schedule.step import BlockRef, Handle, IntRef, LoopRef, Step
from tir.schedule.trials import forget_trial

P = ParamSpec("P")
R = TypeVar("R")
_HANDLES = (BlockRef, LoopRef, IntRef)


class ScheduleState:
    """A function, and the steps that led to it from `original`."""

    def __init__(self, func: Func, seed: int | None = None) -> None:
        if not isinstance(func, Func):
            raise ScheduleError(f"a schedule needs a function from tir.parse or tir.load, not {type(func).__name__}")
        self.original = self.func = func
        self.steps: list[Step] = []
        self._handles: set[Handle] = set()
        self._seed = seed
        self._random: random.Random | None = None

    @property
    def random(self) -> random.Random:
        self._random = self._random or random.Random(self._seed)
        return self._random

    def record(self, step: Step) -> None:
        self.steps.append(step)
        self._handles.update(step.outputs)

    def restore(self, func: Func, step_count: int) -> None:
        """Goes back to an earlier state."""
        self._handles.difference_update(handle for step in self.steps[step_count:] for handle in step.outputs)
        self.func = func
        del self.steps[step_count:]

    def plain(self, value: Any) -> Any:
        """An argument with sampled numbers filled in. Its handles must come from this schedule's trace."""
        if isinstance(value, _HANDLES):
            if value not in self._handles:
                raise ScheduleError("the handle belongs to another schedule")
            return value.value if isinstance(value, IntRef) else value
        return type(value)(map(self.plain, value)) if type(value) in (list, tuple) else value


@dataclass(frozen=True)
class Noted:
    """A primitive's outputs, with the arguments that the trace should hold in place of those given."""

    outputs: Any
    arguments: dict[str, object]


@dataclass(frozen=True)
class Primitive:
    name: str
    signature: inspect.Signature  # Of the method, without `self`.
    method: Callable[..., Any]


PRIMITIVES: dict[str, Primitive] = {}


def primitive(
    edit: Callable[Concatenate[Func, P], tuple[Func, Any]], keeps_marks: bool = False
) -> Callable[Concatenate[ScheduleState, P], Any]:
    """Makes a method of `edit(func, ...) -> (new func, outputs)`, which raises ScheduleError to refuse.

    A name may be given for a parameter annotated `BlockRef`. A keyword-only parameter `rng` is given the schedule's
    generator. Parallel, vector and storage marks are proved again unless `keeps_marks` says that no edit of this
    kind changes what an iteration of another loop does.
    """
    name = edit.__name__
    _, *parameters = inspect.signature(edit).parameters.values()
    samples = any(p.name == "rng" for p in parameters)
    parameters = [p for p in parameters if p.name != "rng"]
    signature = inspect.Signature(parameters)
    takes_names = [p.name for p in parameters if "BlockRef" in str(p.annotation)]
    variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    defaults = {p.name: p.default for p in parameters}
    run: Callable[..., tuple[Func, Any]] = edit

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not args and not variadic and kwargs.keys() == defaults.keys():  # As in a replay; binding is slow.
            return {key: kwargs[key] for key in defaults}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ScheduleError(f"{name}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    @wraps(edit)
    def method(sch: ScheduleState, /, *args: Any, **kwargs: Any) -> Any:
        before, count = sch.func, len(sch.steps)
        try:
            arguments = bind(args, kwargs)
            for key in takes_names:
                arguments[key] = _by_name(sch, arguments[key])
            plain = {key: sch.plain(value) for key, value in arguments.items()}
            if samples:
                plain["rng"] = sch.random
            after, outputs = run(before, *(plain.pop(variadic) if variadic else ()), **plain)
            if after is not before:
                forget_trial(before)
                recheck_marks(before, after, keeps_marks)
        except BaseException as error:
            sch.restore(before, count)
            if isinstance(error, ProgramError):
                raise ScheduleError(f"{name}: {error}") from None
            raise
        if isinstance(outputs, Noted):
            arguments, outputs = arguments | outputs.arguments, outputs.outputs
        made = tuple(outputs) if isinstance(outputs, list) else () if outputs is None else (outputs,)
        sch.func = after
        sch.record(Step(name, {key: _frozen(value) for key, value in arguments.items()}, made))
        return outputs

    PRIMITIVES[name] = Primitive(name, signature, method)
    return method


def _by_name(sch: ScheduleState, value: Any) -> Any:
    if isinstance(value, str):
        return PRIMITIVES["get_block"].method(sch, value)
    if isinstance(value, dict):
        return {sch.plain(_by_name(sch, key)): item for key, item in value.items()}
    return type(value)(_by_name(sch, item) for item in value) if type(value) in (list, tuple) else value


def _frozen(value: Any) -> Any:
    """A copy that the caller cannot change afterwards."""
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return value.item() if hasattr(value, "item") else value  # numpy's numbers
