"""Steps as TVM's JSON: `[instructions, decisions]`, an instruction being `[kind, inputs, attrs, outputs]`.

A primitive that TVM lacks has its method's name as its kind, its arguments as inputs and their names as attrs, so
that a stored trace outlives changes to a signature. Its dicts are `{"items": [[key, value], ...]}`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tir.ir.errors import ScheduleError
from tir.schedule.index_map import IndexMap
from tir.schedule.instructions import (
    FLAGS,
    INSTRUCTIONS,
    MAX_NESTING,
    MAX_STEPS,
    UNSUPPORTED,
    Instruction,
    complete,
    handle_names,
    new_handle,
    place,
    primitive_named,
    refuse_unsupported,
    written_arguments,
)
from tir.schedule.node_graph import read_index_map, write_index_map
from tir.schedule.state import PRIMITIVES
from tir.schedule.step import BlockRef, Handle, IntRef, LoopRef, Step
from tir.script.source import suggestion

_NAMES = {
    "GetBlock": "get_block",
    **{instruction.kind: name for name, instruction in INSTRUCTIONS.items()},
    **{kind: name for name, (kind, _) in UNSUPPORTED.items()},
}
_LAYOUT_BEFORE_0_12 = replace(
    INSTRUCTIONS["transform_layout"],
    inputs=("block",),
    attrs=("buffer_position", "buffer_is_written", "index_map", "pad_value"),
)
_MAPS = ("index_map", "pad_value")
_SEQUENCES = (list, tuple)


def read_steps(data: Any) -> tuple[Step, ...]:
    if not _is_list(data, 2) or not _is_list(data[0]) or not _is_list(data[1]):
        raise ScheduleError("a trace in JSON is [instructions, decisions]")
    instructions, decisions = data
    if len(instructions) > MAX_STEPS:
        raise ScheduleError(f"the trace has more than the limit of {MAX_STEPS} steps")
    for entry in decisions:
        if not (_is_list(entry, 2) and isinstance(entry[0], int) and 0 <= entry[0] < len(instructions)):
            raise ScheduleError("a decision is [the position of an instruction, a value]")
    decided, reader, steps = dict(decisions), _Reader(), []
    for position, entry in enumerate(instructions):
        if not (_is_list(entry, 4) and isinstance(entry[0], str) and all(map(_is_list, entry[1:]))):
            raise ScheduleError(f"step {position}: an instruction is [kind, inputs, attrs, outputs]")
        try:
            steps.append(reader.step(entry, decided.get(position)))
        except ScheduleError as error:
            raise ScheduleError(f"{place(position, entry[0][:80])}: {error}") from None
    return tuple(steps)


def _is_list(value: object, length: int | None = None) -> bool:
    return isinstance(value, _SEQUENCES) and length in (None, len(value))


def _constant(value: Any, depth: int = 0) -> object:
    if value is None or isinstance(value, int | float | str):
        return value
    if depth < MAX_NESTING and isinstance(value, _SEQUENCES):
        return [_constant(item, depth + 1) for item in value]
    if depth < MAX_NESTING and isinstance(value, dict):
        return {key: _constant(item, depth + 1) for key, item in value.items()}
    raise ScheduleError(f"expected numbers, strings, lists and dicts, nested at most {MAX_NESTING} deep")


class _Reader:
    def __init__(self) -> None:
        self._handles: dict[str, Handle] = {}

    def step(self, entry: Sequence[Any], decision: object) -> Step:
        kind, inputs, attrs, outputs = entry
        name = _NAMES.get(kind, kind)
        arguments: dict[str, object] = {}
        if name not in UNSUPPORTED:
            if kind not in _NAMES and (kind not in PRIMITIVES or kind in INSTRUCTIONS):
                known = [*_NAMES, *PRIMITIVES.keys() - INSTRUCTIONS.keys()]
                raise ScheduleError(f"no primitive of this name is registered{suggestion(kind, known)}")
            given = self._tvm_arguments(name, inputs, attrs) if kind in _NAMES else self._own_arguments(inputs, attrs)
            if decision is not None:
                given["decision"] = _constant(decision)
            arguments = complete(primitive_named(name), given)
        if not all(isinstance(output, str) for output in outputs):
            raise ScheduleError("outputs are names")
        made = tuple([new_handle(name, output) for output in outputs])
        self._handles.update(zip(outputs, made))
        return Step(name, arguments, made)

    def _own_arguments(self, inputs: Sequence[Any], attrs: Sequence[Any]) -> dict[str, object]:
        if len(inputs) != len(attrs) or not all(isinstance(name, str) for name in attrs):
            raise ScheduleError("its attrs must name its inputs")
        return {name: self._input(value, has_keyed_dicts=True) for name, value in zip(attrs, inputs)}

    def _tvm_arguments(self, name: str, inputs: Sequence[Any], attrs: Sequence[Any]) -> dict[str, object]:
        """Older versions lack some trailing inputs and attrs, which then take their defaults."""
        form = _LAYOUT_BEFORE_0_12 if name == "transform_layout" and len(inputs) == 1 else INSTRUCTIONS[name]
        values = [self._input(value) for value in inputs]
        if form.inputs and form.inputs[-1].startswith("*"):
            fixed = len(form.inputs) - 1
            values[fixed:] = [values[fixed:]]
        if len(values) > len(form.inputs) or len(attrs) > len(form.attrs):
            raise ScheduleError(f"it has at most {len(form.inputs)} inputs and {len(form.attrs)} attrs")
        given = {key.lstrip("*"): value for key, value in zip(form.inputs, values)}
        for key, value in zip(form.attrs, attrs):
            is_map = key in _MAPS and isinstance(value, str)
            given[key] = read_index_map(value, self._handles) if is_map else _constant(value)
        if "buffer_is_written" in given:
            if (is_written := given.pop("buffer_is_written")) not in (0, 1):
                raise ScheduleError("a buffer is read (0) or written (1)")
            given["buffer"] = ("write" if is_written else "read", given.pop("buffer_position"))
        if given.get("consumer_blocks") == []:
            del given["consumer_blocks"]
        return given

    def _input(self, value: Any, has_keyed_dicts: bool = False, depth: int = 0) -> object:
        if isinstance(value, str):
            return self._handles.get(value) or self._spelt(value)
        if depth < MAX_NESTING and isinstance(value, _SEQUENCES):
            return [self._input(item, has_keyed_dicts, depth + 1) for item in value]
        if not (depth < MAX_NESTING and has_keyed_dicts and isinstance(value, dict)):
            return _constant(value, depth)
        items: Any = self._input(value.get("items"), has_keyed_dicts, depth + 1)
        if not _is_list(items) or not all(_is_list(item, 2) and isinstance(item[0], Hashable) for item in items):
            raise ScheduleError('a dict is {"items": [[key, value], ...]}')
        return dict(items)

    def _spelt(self, text: str) -> object:
        if text == "None":
            return None
        if len(text) > 1 and text[0] == text[-1] == '"':
            return text[1:-1]
        if text.startswith("{"):
            return read_index_map(text, self._handles)
        raise ScheduleError(f"no earlier step makes {text:.80}")


def write_steps(steps: Sequence[Step]) -> list[Any]:
    writer = _Writer(handle_names(steps))
    instructions, decisions = [], []
    for position, step in enumerate(steps):
        refuse_unsupported(position, step.name)
        arguments = written_arguments(step)
        try:
            if (decision := arguments.pop("decision", None)) is not None:
                decisions.append([position, _constant(decision)])
            instructions.append(writer.instruction(step, arguments))
        except ScheduleError as error:
            raise ScheduleError(f"{place(position, step.name)} cannot be saved: {error}") from None
    return [instructions, decisions]


class _Writer:
    def __init__(self, names: Mapping[Handle, str]) -> None:
        self._names = names

    def instruction(self, step: Step, arguments: dict[str, Any]) -> list[object]:
        outputs = [self._names[handle] for handle in step.outputs]
        if step.name in INSTRUCTIONS:
            form = INSTRUCTIONS[step.name]
            return [form.kind, self._inputs(form, arguments), self._attrs(form, arguments), outputs]
        inputs = [self._input(value, has_keyed_dicts=True) for value in arguments.values()]
        return [step.name, inputs, list(arguments), outputs]

    def _inputs(self, form: Instruction, arguments: Mapping[str, Any]) -> list[object]:
        inputs: list[object] = []
        for key in form.inputs:
            value = arguments[key.lstrip("*")]
            written = self._input(value or [] if key == "consumer_blocks" else value)
            inputs += written if key.startswith("*") and isinstance(written, list) else [written]
        return inputs

    def _attrs(self, form: Instruction, arguments: dict[str, Any]) -> list[object]:
        if "buffer_position" in form.attrs:
            if not _is_list(buffer := arguments["buffer"], 2):
                raise ScheduleError('a buffer is ("read", index) or ("write", index)')
            arguments = arguments | {"buffer_position": buffer[1], "buffer_is_written": int(buffer[0] == "write")}
        values = [bool(arguments[key]) if key in FLAGS else arguments[key] for key in form.attrs]
        return [write_index_map(v, self._names) if isinstance(v, IndexMap) else _constant(v) for v in values]

    def _input(self, value: object, has_keyed_dicts: bool = False) -> object:
        if isinstance(value, BlockRef | LoopRef | IntRef):
            return self._names[value]
        if isinstance(value, IndexMap):
            return write_index_map(value, self._names)
        if isinstance(value, _SEQUENCES):
            return [self._input(item, has_keyed_dicts) for item in value]
        if isinstance(value, dict) and has_keyed_dicts:
            return {"items": self._input(list(value.items()), has_keyed_dicts)}
        return "None" if value is None else f'"{value}"' if isinstance(value, str) else _constant(value)
