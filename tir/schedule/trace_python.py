"""Steps in TVM's printed Python form: one call of `sch` a line. It is read with `ast`, never run."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from tir.ir.dtype import INDEX
from tir.ir.errors import Error, ScheduleError
from tir.ir.expr import Const, Var
from tir.ir.expr_printer import ExprPrinter
from tir.ir.printer import literal_text
from tir.schedule.index_map import IndexMap, named_buffer
from tir.schedule.instructions import (
    MAX_NESTING,
    MAX_STEPS,
    UNSUPPORTED,
    complete,
    handle_names,
    new_handle,
    place,
    primitive_named,
    variable_names,
    variadic_parameter,
    written_arguments,
)
from tir.schedule.node_graph import loaded_map
from tir.schedule.state import PRIMITIVES
from tir.schedule.step import BlockRef, Handle, IntRef, LoopRef, Step
from tir.script.expressions import ExprReader
from tir.script.source import Source, callee, suggestion

_GIVE_LISTS = frozenset(
    {"get_loops", "get_child_blocks", "get_producers", "get_consumers", "get_output_blocks", "split", "loop_partition"}
    | {"sample_perfect_tile", "sample_partitioned_tile", "cache_inplace", "cache_index"}
)
_WIDTHS = ("int32", "int64")


def read_steps(source: Source) -> tuple[tuple[Step, ...], list[ast.AST]]:
    """The steps, and where each is in the text."""
    reader = _Reader(source)
    for node in source.statements():
        for statement in node.body if isinstance(node, ast.FunctionDef) else [node]:
            try:
                reader.statement(statement)
            except RecursionError:
                raise source.error(statement, "this is nested too deeply") from None
    return tuple(reader.steps), reader.places


def _is_step(node: ast.AST) -> bool:
    """Is it a method called on a plain name, other than TVMScript's `T`?"""
    owner = node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None
    return isinstance(owner, ast.Name) and owner.id not in ("T", "IndexMap")


class _WithoutWidths(ast.NodeTransformer):
    """Maps are exact: the widths of their integers only follow those of a buffer's shape."""

    def visit_Call(self, node: ast.Call) -> Any:
        match callee(node), node.args:
            case "Cast", [ast.Constant(value=dtype), operand] if dtype in _WIDTHS:
                return self.visit(operand)
            case dtype, [operand] if dtype in _WIDTHS:
                return self.visit(operand)
        return self.generic_visit(node)


class _Reader:
    def __init__(self, source: Source) -> None:
        self.steps: list[Step] = []
        self.places: list[ast.AST] = []
        self._source = source
        self._names: dict[str, object] = {}  # Handles, and constants that a person has named.

    def statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            target = node.targets[0]
            parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
            names = [part.id for part in parts if isinstance(part, ast.Name)]
            if len(names) != len(parts):
                raise self._source.error(target, "a trace gives each result a plain name")
            if isinstance(node.value, ast.Call) and _is_step(node.value):
                self._names.update(zip(names, self._step(node.value, names).outputs))
            elif isinstance(target, ast.Name) and isinstance(node.value, ast.Constant | ast.Name):
                self._names[target.id] = self._value(node.value)
            else:
                raise self._source.error(node.value, "expected a call such as sch.split(...)")
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and _is_step(node.value):
            self._step(node.value, [])
        elif not isinstance(node, ast.Pass | ast.Import | ast.ImportFrom) and not (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            raise self._source.error(node, "a trace holds only calls such as sch.split(...), and is never executed")

    def _step(self, call: ast.Call, outputs: Sequence[str]) -> Step:
        name = "get_block" if callee(call) == "get_sblock" else callee(call)
        try:
            if len(self.steps) >= MAX_STEPS:
                raise ScheduleError(f"the trace has more than the limit of {MAX_STEPS} steps")
            arguments = {} if name in UNSUPPORTED else self._arguments(name, call)
        except Error as error:
            message = error if self._source.has_placed(error) else f"{place(len(self.steps), name)}: {error}"
            raise self._source.error(call, message) from None
        self.steps.append(Step(name, arguments, tuple([new_handle(name, output) for output in outputs])))
        self.places.append(ast.copy_location(ast.Pass(), call))
        return self.steps[-1]

    def _arguments(self, name: str, call: ast.Call) -> dict[str, object]:
        primitive = primitive_named(name)
        given: dict[str, object] = {}
        values = [self._value(arg) for arg in call.args]
        for parameter in primitive.signature.parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                given[parameter.name], values = values, []
            elif values:
                given[parameter.name] = values.pop(0)
        if values:
            raise ScheduleError("it has too many arguments")
        for keyword in call.keywords:
            key = "scope_block" if (name, keyword.arg) == ("get_output_blocks", "block") else keyword.arg
            if key is None or key in given:
                raise ScheduleError(f"the argument {key or '**'} is repeated or unnamed")
            given[key] = self._value(keyword.value)
        return complete(primitive, given)

    def _value(self, node: ast.expr, depth: int = 0) -> object:
        if isinstance(node, ast.Constant) and (node.value is None or isinstance(node.value, float | str)):
            return node.value
        if isinstance(node, ast.Name):
            if node.id not in self._names:
                raise self._source.error(node, f"no earlier step makes {node.id}{suggestion(node.id, self._names)}")
            return self._names[node.id]
        if depth > MAX_NESTING:
            raise self._source.error(node, f"lists nest at most {MAX_NESTING} deep")
        if isinstance(node, ast.List | ast.Tuple):
            items = [self._value(item, depth + 1) for item in node.elts]
            return items if isinstance(node, ast.List) else tuple(items)
        if isinstance(node, ast.Dict):
            return {self._key(key or value): self._entry(value, depth) for key, value in zip(node.keys, node.values)}
        if isinstance(node, ast.Lambda) or callee(node) == "from_func":
            return self._index_map(node)
        if isinstance(node, ast.Call) and _is_step(node):
            return self._step(node, [""]).outputs[0]
        numbers: dict[str, object] = {}
        if not isinstance(node, ast.Constant):
            used = {part.id: self._names.get(part.id) for part in ast.walk(node) if isinstance(part, ast.Name)}
            numbers.update((name, value) for name, value in used.items() if isinstance(value, int | float))
        value = ExprReader(self._source, numbers).value(node)
        if not isinstance(value, Const | int | float | str):
            raise self._source.error(node, "expected a handle, a constant, a list or a lambda")
        return value.value if isinstance(value, Const) else value

    def _key(self, node: ast.expr) -> object:
        if not isinstance(key := self._value(node), str | int | BlockRef | LoopRef):
            raise self._source.error(node, "a key is a string, an integer or a handle")
        return key

    def _entry(self, node: ast.expr, depth: int) -> object:
        is_bare_string = isinstance(node, ast.Name) and node.id not in self._names  # TVM prints them so in dicts.
        return node.id if isinstance(node, ast.Name) and is_bare_string else self._value(node, depth + 1)

    def _index_map(self, node: ast.expr, inverse: IndexMap | None = None) -> IndexMap:
        if isinstance(node, ast.Call):
            options = ["ndim", "inverse_index_map", "index_dtype"]
            given = ExprReader(self._source, {}).arguments(node, ["mapping_function"], options)
            claimed = given.get("inverse_index_map")
            is_claimed = claimed and not isinstance(claimed, ast.Constant)
            return self._index_map(
                given["mapping_function"], self._index_map(claimed) if claimed and is_claimed else None
            )
        if not isinstance(node, ast.Lambda) or node.args.vararg or node.args.kwonlyargs or node.args.posonlyargs:
            raise self._source.error(node, "an index map is a lambda that names each index")
        variables = tuple([Var(arg.arg) for arg in node.args.args])
        scope: dict[str, object] = {var.name: var for var in variables}
        free: dict[Var, IntRef | str] = {}
        body = _WithoutWidths().visit(node.body)
        for part in ast.walk(body):
            if isinstance(part, ast.Subscript) and isinstance(part.value, ast.Name):
                rank = len(part.slice.elts) if isinstance(part.slice, ast.Tuple) else 1
                scope.setdefault(part.value.id, named_buffer(part.value.id, rank))
        for name in [part.id for part in ast.walk(body) if isinstance(part, ast.Name)]:
            if name in scope or name == "T":
                continue
            meaning = self._names.get(name, name)
            scope[name] = var = Var(name) if isinstance(meaning, IntRef | str) else meaning
            if isinstance(var, Var) and isinstance(meaning, IntRef | str):
                free[var] = meaning
        values = ExprReader(self._source, scope).value(body)
        return loaded_map(variables, values if isinstance(values, list) else [values], inverse, free)


def step_lines(steps: Sequence[Step]) -> list[str]:
    names = handle_names(steps)
    return [_line(step, names) for step in steps]


def _line(step: Step, names: Mapping[Handle, str]) -> str:
    outputs = ", ".join(names[handle] for handle in step.outputs)
    if outputs:
        outputs += ", = " if len(step.outputs) == 1 and step.name in _GIVE_LISTS else " = "
    if step.name in UNSUPPORTED:
        return f"{outputs}sch.{step.name}(...)"
    arguments: dict[str, Any] = written_arguments(step)
    if not arguments.get("consumer_blocks"):
        arguments.pop("consumer_blocks", None)
    if arguments.get("decision") is None:
        arguments.pop("decision", None)
    variadic = variadic_parameter(PRIMITIVES[step.name].signature)
    positional = []
    if variadic:
        before = list(arguments)[: list(arguments).index(variadic)]
        positional = [*map(arguments.pop, before), *arguments.pop(variadic)]
    elif step.name == "get_child_blocks":
        positional = [arguments.pop("block_or_loop")]
    parts = [_text(value, names) for value in positional]
    parts += [f"{key}={_text(value, names)}" for key, value in arguments.items()]
    return f"{outputs}sch.{'get_sblock' if step.name == 'get_block' else step.name}({', '.join(parts)})"


def _text(value: object, names: Mapping[Handle, str]) -> str:
    if isinstance(value, BlockRef | LoopRef | IntRef):
        return names[value]
    if isinstance(value, IndexMap):
        if value.inverse is None:
            return _lambda_text(value, names)
        inverse = _lambda_text(value.inverse, names)
        return f"tvm.tirx.IndexMap.from_func({_lambda_text(value, names)}, inverse_index_map={inverse})"
    if isinstance(value, list | tuple):
        items = ", ".join(_text(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key, names)}: {_text(item, names)}" for key, item in value.items()) + "}"
    return literal_text(value)


def _lambda_text(index_map: IndexMap, names: Mapping[Handle, str]) -> str:
    printer = ExprPrinter()
    printer.names = variable_names(index_map, names)
    printer.types = {var: INDEX for var in printer.names if isinstance(var, Var)}
    indices = "".join(f"{printer.text(index).text}, " for index in index_map.indices)
    return f"lambda {', '.join(map(printer.name, index_map.variables))}: ({indices.rstrip()})"
