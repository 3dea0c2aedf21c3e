"""Reads what TVMScript declares: buffers, sizes and annotations."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from functools import reduce

from tir.ir import build
from tir.ir.dtype import FLOAT32, DType
from tir.ir.errors import ProgramError
from tir.ir.expr import ONE, ZERO, Buffer, Const, Expr
from tir.ir.index import simplify
from tir.ir.limits import MAX_RANK, MAX_SIZE
from tir.ir.stmt import AnnotationValue
from tir.script.expressions import ExprReader, dtype_named, within_limits
from tir.script.operators import describe, to_dtype, to_index, to_int
from tir.script.source import callee
from tir.script.views import View, base_of, element_of

_BUFFER_OPTIONS = (
    *("dtype", "data", "strides", "elem_offset", "scope", "align", "offset_factor", "buffer_type"),
    *("axis_separators", "layout", "alignments"),
)
_MAX_ANNOTATION_ITEMS = 10_000


def declared_type(reader: ExprReader, node: ast.expr) -> DType | None:
    """The type of the size that `T.int32()`, `T.var("int32")` or `TypeVar("n")` declares."""
    if not isinstance(node, ast.Call):
        return None
    name = callee(node)
    if name == "TypeVar":
        return dtype_named("int64")
    if name == "var" and node.args:
        dtype: DType = reader.read(node.args[0], to_dtype)
        return dtype
    return None if node.args else dtype_named(name)


def to_scalar_index(value: object) -> Expr:
    index = to_index(value)
    if index.dtype.lanes > 1:
        raise ProgramError("expected a scalar, not a vector")
    return index


def to_shape(value: object) -> tuple[Expr, ...]:
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_RANK:
        raise ProgramError(f"{len(items)} dimensions are more than the limit of {MAX_RANK}")
    dims = tuple(map(to_scalar_index, items))
    if any(dim.has_load for dim in dims):
        raise ProgramError("a shape cannot depend on the contents of a buffer")
    if any(dim.hi < 0 for dim in dims):
        raise ProgramError("a dimension cannot be negative")
    if math.prod(max(dim.lo, 1) for dim in dims) > MAX_SIZE:
        raise ProgramError(f"the buffer has more than the limit of {MAX_SIZE} elements")
    return dims


def to_text(value: object) -> str:
    if not isinstance(value, str):
        raise ProgramError(f"expected a string, not {describe(value)}")
    return value


def to_element_type(value: object) -> DType:
    dtype = to_dtype(value)
    if dtype.lanes > 1:
        raise ProgramError(f"a buffer holds scalars, not {dtype}")
    return dtype


def to_annotations(value: object) -> dict[str, AnnotationValue]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ProgramError(f"expected a dict, not {describe(value)}")
    budget = iter(range(_MAX_ANNOTATION_ITEMS))

    def plain(item: object) -> AnnotationValue:
        if next(budget, None) is None:
            raise ProgramError(f"the annotation has more than the limit of {_MAX_ANNOTATION_ITEMS} items")
        if isinstance(item, Const):
            return bool(item.value) if item.dtype.kind == "bool" else item.value
        if isinstance(item, list):
            return [plain(member) for member in item]
        if isinstance(item, dict):
            return {key: plain(member) for key, member in item.items()}
        if not isinstance(item, int | float | str):
            raise ProgramError(f"an annotation holds constants, not {describe(item)}")
        return item

    return {key: plain(item) for key, item in value.items() if item is not None}


def _to_alignments(value: object, rank: int) -> tuple[tuple[int, int, int], ...]:
    if not isinstance(value, list) or not all(isinstance(item, list) and len(item) == 3 for item in value):
        raise ProgramError("alignments are lists of [axis, factor, offset]")
    alignments = tuple((to_int(axis), to_int(factor), to_int(offset)) for axis, factor, offset in value)
    if not all(0 <= axis < rank and 0 <= offset < factor <= MAX_SIZE for axis, factor, offset in alignments):
        raise ProgramError("an alignment needs an axis of the buffer, and an offset below its factor")
    return alignments


def buffer_arguments(reader: ExprReader, node: ast.expr, leading: Sequence[str] = ()) -> dict[str, ast.expr]:
    """The arguments of `T.Buffer(...)`, `T.Buffer[...]` or a call that makes a buffer."""
    if isinstance(node, ast.Call):
        return reader.arguments(node, [*leading, "shape"], _BUFFER_OPTIONS)
    if not isinstance(node, ast.Subscript):
        raise reader.source.error(node, "a buffer needs a shape")
    if isinstance(node.slice, ast.Tuple) and len(node.slice.elts) == 2:
        shape, dtype = node.slice.elts
        if not (isinstance(dtype, ast.Constant) and isinstance(dtype.value, int)):
            return {"shape": shape, "dtype": dtype}
    return {"shape": node.slice}


def read_buffer(reader: ExprReader, name: str, arguments: dict[str, ast.expr]) -> Buffer:
    """Hints about alignment are dropped; what would make the buffer a view of other memory is refused."""
    dims = reader.read(arguments["shape"], to_shape)
    defaults = {"data": None, "strides": _row_major(dims) if "strides" in arguments else [], "elem_offset": [ZERO]}
    for option, default in defaults.items():
        node = arguments.get(option)
        if node and (default is None or reader.read(node, _to_indices) not in ([], default)):
            raise reader.source.error(node, f"{option} is not supported: buffers are dense, row-major and distinct")
    dtype = reader.read(arguments["dtype"], to_element_type) if "dtype" in arguments else FLOAT32
    scope = reader.read(arguments["scope"], to_text) if "scope" in arguments else ""
    node = arguments.get("alignments")
    alignments = reader.read(node, lambda value: _to_alignments(value, len(dims))) if node else ()
    return Buffer(name, dims, dtype, scope or "global", alignments)


def read_view(reader: ExprReader, name: str, call: ast.expr) -> View:
    """Its strides and offset follow from the region, so what the text says of them is dropped."""
    arguments = buffer_arguments(reader, call, ["param"])
    region = arguments["param"]
    if not isinstance(region, ast.Subscript):
        raise ProgramError("T.match_buffer takes a parameter only at the top of the function; here it needs a region")
    source, dims = reader.buffer(region.value), reader.read(arguments["shape"], to_shape)
    parts = region.slice.elts if isinstance(region.slice, ast.Tuple) else [region.slice]
    sides = [_side(reader, part, dim) for part, dim in zip(parts, source.dims)]
    wanted = [ONE] * (len(parts) - len(dims)) + [simplify(dim) for dim in dims]
    if len(parts) != len(source.dims) or [extent for _, extent in sides] != wanted:
        raise reader.source.error(region, f"the region does not have the shape of {name}")
    dtype = reader.read(arguments["dtype"], to_element_type) if "dtype" in arguments else FLOAT32
    if dtype is not base_of(source).dtype or any(first.has_load for first, _ in sides):
        raise reader.source.error(region, f"the region needs the dtype of {name}, and bounds that load nothing")
    origin = element_of(source, [first for first, _ in sides])
    within_limits(origin)
    return View(name, origin, dims)


def _side(reader: ExprReader, part: ast.expr, dim: Expr) -> tuple[Expr, Expr]:
    """The start and extent of an index or a slice."""
    if not isinstance(part, ast.Slice):
        return reader.read(part, to_scalar_index), ONE
    if part.step:
        raise reader.source.error(part.step, "a region has no step")
    first = reader.read(part.lower, to_scalar_index) if part.lower else ZERO
    return first, simplify(build.sub(reader.read(part.upper, to_scalar_index) if part.upper else dim, first))


def _to_indices(value: object) -> list[Expr]:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [simplify(to_scalar_index(item)) for item in items]


def _row_major(dims: Sequence[Expr]) -> list[Expr]:
    one: Expr = ONE
    return [simplify(reduce(build.mul, dims[axis + 1 :], one)) for axis in range(len(dims))]
