"""TVM's JSON node graphs, in which traces hold index maps and databases hold programs.

Two generations are read: `type` and `data` nodes (since TVM 0.22), and `type_key` and `attrs` ones before that.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tir.ir import build
from tir.ir.dtype import INDEX, INT32, INT64, DType, dtype_of
from tir.ir.errors import ProgramError, ScheduleError
from tir.ir.expr import Apply, Const, Expr, Load, Op, Var
from tir.ir.limits import MAX_RANK
from tir.ir.visit import fold
from tir.schedule.index_map import IndexMap, named_buffer
from tir.schedule.instructions import OpenIndexMap, variable_names
from tir.schedule.step import Handle, IntRef
from tir.script.expressions import within_limits
from tir.script.operators import FUNCTIONS, to_expr, to_index

_NODE_TYPES = {
    Op.ADD: "Add",
    Op.SUB: "Sub",
    Op.MUL: "Mul",
    Op.DIV: "Div",
    Op.FLOORDIV: "FloorDiv",
    Op.FLOORMOD: "FloorMod",
    Op.TRUNCDIV: "Div",
    Op.TRUNCMOD: "Mod",
    Op.MIN: "Min",
    Op.MAX: "Max",
    Op.LT: "LT",
    Op.LE: "LE",
    Op.EQ: "EQ",
    Op.NE: "NE",
    Op.AND: "And",
    Op.OR: "Or",
    Op.NOT: "Not",
    Op.SELECT: "Select",
    Op.IF_THEN_ELSE: "Select",
    Op.CAST: "Cast",
}
_OPERANDS = {"Not": ("a",), "Cast": ("value",), "Select": ("condition", "true_value", "false_value")}


@contextmanager
def refusing_malformed(what: str) -> Iterator[None]:
    """For code that only picks apart untrusted JSON: any mismatch with the format is the data's fault."""
    try:
        yield
    except RecursionError:
        raise ScheduleError(f"{what} is nested too deeply") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, ProgramError) as problem:
        raise ScheduleError(f"{what} is malformed ({type(problem).__name__}: {problem!s:.200})") from None


class NodeGraph:
    """Nodes are known by number. Use it under `refusing_malformed`."""

    def __init__(self, text: str | bytes) -> None:
        graph = json.loads(text)
        self._is_old = "root_index" not in graph
        self._nodes: list[dict[str, Any]] = graph["nodes"]
        self.root: int = graph["root" if self._is_old else "root_index"]

    def __len__(self) -> int:
        return len(self._nodes)

    def kind(self, node: int) -> str:
        """The last part of the type's name, which is all that stays the same between versions."""
        name: str = self._nodes[node]["type_key" if self._is_old else "type"]
        return name.rpartition(".")[2] or "None"

    def fields(self, node: int) -> Any:
        return self._nodes[node]["attrs" if self._is_old else "data"]

    def child(self, node: int, name: str) -> int:
        return int(self.fields(node)[name])

    def items(self, node: int, name: str) -> list[int]:
        return list(self._nodes[self.child(node, name)].get("data", ()))

    def string(self, node: int) -> str:
        return str(self._nodes[node].get("repr_str" if self._is_old else "data", ""))

    def name(self, node: int) -> str:
        return self.string(self.child(node, "name" if "name" in self.fields(node) else "name_hint"))

    def dtype(self, node: int) -> str:
        fields = self.fields(node)
        return str(fields["dtype"] if "dtype" in fields else self.fields(fields["ty"])["dtype"])

    def number(self, node: int) -> int | float:
        fields = self.fields(node)
        if self.kind(node) == "FloatImm":
            return float(fields["value"])
        return int(self.fields(fields["value"]) if "ty" in fields else fields["value"])


def read_index_map(text: str, handles: Mapping[str, Handle]) -> IndexMap:
    with refusing_malformed("the index map"):
        graph = NodeGraph(text)
        return _MapReader(graph, handles).index_map(graph.root)


def loaded_map(
    variables: tuple[Var, ...], values: list[object], inverse: IndexMap | None, free: Mapping[Var, IntRef | str]
) -> IndexMap:
    """The map of a loaded trace, whose values are indices unless it gives a padding value."""
    if max(len(variables), len(values)) > MAX_RANK:
        raise ScheduleError(f"an index map has at most {MAX_RANK} indices")
    indices = tuple([to_index(value) if type(value) is int else to_expr(value) for value in values])
    if any(index.dtype.lanes > 1 for index in indices):
        raise ScheduleError("an index map gives scalars")
    return OpenIndexMap(variables, indices, inverse, free) if free else IndexMap(variables, indices, inverse)


class _MapReader:
    def __init__(self, graph: NodeGraph, handles: Mapping[str, Handle]) -> None:
        self._graph, self._handles = graph, handles
        self._known: dict[int, Expr] = {}
        self._free: dict[Var, IntRef | str] = {}

    def index_map(self, node: int, is_inverse: bool = False) -> IndexMap:
        graph = self._graph
        variables = {number: Var(graph.name(number)) for number in graph.items(node, "initial_indices")}
        self._known.update(variables)
        values: list[object] = [self._expr(number) for number in graph.items(node, "final_indices")]
        inverse = int(graph.fields(node).get("inverse_index_map", 0))
        has_inverse = not is_inverse and graph.kind(inverse) == "IndexMap"
        claimed = _MapReader(graph, self._handles).index_map(inverse, is_inverse=True) if has_inverse else None
        return loaded_map(tuple(variables.values()), values, claimed, self._free)

    def _expr(self, node: int) -> Expr:
        if node not in self._known:
            self._known[node] = within_limits(self._new_expr(node))
        return self._known[node]

    def _new_expr(self, node: int) -> Expr:
        graph, kind = self._graph, self._graph.kind(node)
        if kind in ("Var", "SizeVar"):
            var = Var(graph.name(node))
            self._free[var] = handle if isinstance(handle := self._handles.get(var.name), IntRef) else var.name
            return var
        if kind in ("IntImm", "FloatImm"):
            return build.const(graph.number(node), _exact(dtype_of(graph.dtype(node))))
        if kind == "Cast":
            return build.cast(_exact(dtype_of(graph.dtype(node))), self._expr(graph.child(node, "value")))
        if kind in ("TensorLoad", "BufferLoad"):
            indices = tuple([to_index(self._expr(index)) for index in graph.items(node, "indices")])
            name = graph.name(graph.child(node, "source" if kind == "TensorLoad" else "buffer"))
            return Load(named_buffer(name, len(indices)), indices)
        if kind == "Call":
            kind, operands = graph.string(graph.child(node, "op")).rpartition(".")[2], graph.items(node, "args")
        else:
            operands = [graph.child(node, name) for name in _OPERANDS.get(kind, "ab") if kind in FUNCTIONS]
        if kind not in FUNCTIONS:
            raise ScheduleError(f"an index map cannot hold {kind:.80}")
        return to_expr(FUNCTIONS[kind](*map(self._expr, operands)))


def _exact(dtype: DType) -> DType:
    """Maps are exact: the widths of their integers only follow those of a buffer's shape."""
    return INDEX if dtype is INT32 or dtype is INT64 else dtype


def write_index_map(index_map: IndexMap, handles: Mapping[Handle, str]) -> str:
    """In the form of TVM 0.27."""
    writer = _MapWriter(handles)
    root = writer.index_map(index_map)
    return json.dumps({"root_index": root, "nodes": writer.nodes, "metadata": {"tvm_version": "0.27.0"}})


class _MapWriter:
    def __init__(self, handles: Mapping[Handle, str]) -> None:
        self.nodes: list[dict[str, object]] = [{"type": "None"}]
        self._handles = handles

    def _add(self, kind: str, data: object) -> int:
        self.nodes.append({"type": kind, "data": data})
        return len(self.nodes) - 1

    def _typed(self, kind: str, dtype: DType, **fields: object) -> int:
        written = self._add("ir.PrimType", {"span": 0, "dtype": str(INT32 if dtype is INDEX else dtype)})
        return self._add(kind, {"span": 0, "ty": written, **fields})

    def index_map(self, index_map: IndexMap) -> int:
        names = sorted(variable_names(index_map, self._handles).items(), key=lambda item: item[1])
        variables = {var: self._typed("ir.Var", INDEX, name=self._add("ffi.String", name)) for var, name in names}

        def node(expr: Expr, operands: list[int]) -> int:
            return variables[expr] if isinstance(expr, Var) else self._operation(expr, operands)

        fields = {
            "initial_indices": self._add("ffi.Array", [variables[var] for var in index_map.variables]),
            "final_indices": self._add("ffi.Array", [fold(index, node) for index in index_map.indices]),
            "inverse_index_map": self.index_map(index_map.inverse) if index_map.inverse else 0,
        }
        return self._add("tirx.IndexMap", fields)

    def _operation(self, expr: Expr, operands: list[int]) -> int:
        if isinstance(expr, Const) and expr.dtype.is_float:
            return self._typed("ir.FloatImm", expr.dtype, value=expr.value)
        if isinstance(expr, Const):
            return self._typed("ir.IntImm", expr.dtype, value=self._add("int", expr.value))
        if not isinstance(expr, Apply) or expr.op not in _NODE_TYPES:
            raise ScheduleError(f"JSON cannot hold {expr} in an index map; save the trace's Python form instead")
        kind = _NODE_TYPES[expr.op]
        return self._typed(f"prim.{kind}", expr.dtype, **dict(zip(_OPERANDS.get(kind, "ab"), operands)))
