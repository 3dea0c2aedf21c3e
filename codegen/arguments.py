"""Checks the arguments of a call, and reads the symbolic sizes from them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tir.codegen.program import outputs_of
from tir.ir import build
from tir.ir.errors import ArgumentError
from tir.ir.expr import Buffer, Const, Expr, Var
from tir.ir.index import linear
from tir.ir.stmt import Func, Scalar, Store
from tir.ir.visit import loads_in, own_exprs, substitute, walk

Array = NDArray[Any]
Shape = tuple[int, ...]
_ALIGNMENT = 64


def as_array(param: Buffer, value: Any, written: bool) -> Array:
    """A view of the caller's memory."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        try:
            array = np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentError(f"{param.name} cannot be read as an array in this machine's memory: {error}") from None
    else:
        raise ArgumentError(f"{param.name} must be a numpy array or a DLPack tensor, not {type(value).__name__}")
    if array.dtype != str(param.dtype):
        raise ArgumentError(f"{param.name} must have dtype {param.dtype}, not {array.dtype}")
    if written and (isinstance(value, np.generic) or not array.flags.writeable):
        raise ArgumentError(f"{param.name} is an output, but is read-only")
    if written and not array.flags.c_contiguous and _may_overlap_itself(array):
        raise ArgumentError(f"{param.name} is an output, but its elements overlap each other")
    return array


def _may_overlap_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape)):
        if extent > 1 and stride < span:
            return True
        span += stride * (extent - 1)
    return False


def as_number(param: Scalar, value: Any) -> int | float:
    """As ctypes passes it: a float16 goes as its bits."""
    dtype = param.dtype
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, int) and not dtype.is_float:
        if not dtype.lo <= value <= dtype.hi:
            raise ArgumentError(f"{param.name} is {value}, which is outside the range of {dtype}")
        return value
    if not dtype.is_float or not isinstance(value, int | float):
        raise ArgumentError(f"{param.name} must be a number of type {dtype}, not {type(value).__name__}")
    rounded = build.const(value, dtype)
    assert isinstance(rounded, Const)
    return int(np.float16(rounded.value).view(np.uint16)) if dtype.bits == 16 else rounded.value


def read_sizes(func: Func, shapes: Mapping[Buffer, Shape], given: Mapping[Var, int]) -> dict[Var, int]:
    """The sizes at which the parameters have these shapes. `given` has those passed as numbers."""
    for buffer, shape in shapes.items():
        if len(shape) != len(buffer.dims):
            raise _wrong_shape(buffer, shape, {})
    sizes, sources = dict(given), {var: var.name for var in given}
    extents = [(buffer, dim, extent) for buffer, shape in shapes.items() for dim, extent in zip(buffer.dims, shape)]
    while solution := next(filter(None, (_solve(*extent, sizes) for extent in extents)), None):
        buffer, var, value = solution
        sizes[var], sources[var] = value, buffer.name
    for var in func.sizes:
        if var not in sizes:
            raise ArgumentError(f"the size {var.name} cannot be read from the shapes of the arrays given")
        if not 0 <= sizes[var] <= var.hi:
            raise ArgumentError(f"{sources[var]} makes the size {var.name} {sizes[var]}; it must be 0 to {var.hi}")
    for buffer, shape in shapes.items():
        if shape != shape_at(buffer, sizes):
            used = sorted({var for dim in buffer.dims for var in dim.vars}, key=lambda var: var.rank)
            raise _wrong_shape(buffer, shape, {var.name: f"{sizes[var]} from {sources[var]}" for var in used})
    return sizes


def _solve(buffer: Buffer, dim: Expr, extent: int, sizes: Mapping[Var, int]) -> tuple[Buffer, Var, int] | None:
    """The one unknown size in a dimension, if that is linear in it."""
    unknown = [var for var in dim.vars if var not in sizes]
    if len(unknown) != 1:
        return None
    form = linear(dim).substitute({var: Const(value) for var, value in sizes.items()})
    if list(form.terms) != unknown:
        return None
    return buffer, unknown[0], (extent - form.const) // form.terms[unknown[0]]


def shape_at(buffer: Buffer, sizes: Mapping[Var, int]) -> Shape:
    values = {var: Const(value) for var, value in sizes.items()}
    return tuple(max(linear(substitute(dim, values)).const, 0) for dim in buffer.dims)


def _wrong_shape(buffer: Buffer, shape: Shape, sizes: Mapping[str, str]) -> ArgumentError:
    where = ", ".join(f"{name} = {value}" for name, value in sizes.items())
    return ArgumentError(f"{buffer.name} must have shape {buffer.shape}{f' with {where}' * bool(where)}, not {shape}")


def results_of(func: Func) -> list[Buffer]:
    """The parameters that the program writes before it reads them, which a caller need not provide."""
    undecided = dict.fromkeys(outputs_of(func))
    results = set(undecided)
    for stmt in walk(func.root):
        for load in loads_in(*own_exprs(stmt)):
            if load.buffer in undecided:
                results.remove(load.buffer)
                del undecided[load.buffer]
        if isinstance(stmt, Store):
            undecided.pop(stmt.buffer, None)
    return [buffer for buffer in func.buffers if buffer in results]


def aligned_zeros(shape: Sequence[int], dtype: str) -> Array:
    """An array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def dense_and_distinct(arrays: Mapping[Buffer, Array], written: Sequence[Buffer]) -> dict[Buffer, Array]:
    """The arrays as C needs them, copying those that are strided or unaligned, and inputs that an output overlaps."""
    for position, output in enumerate(written):
        for other in written[:position]:
            if np.shares_memory(arrays[output], arrays[other]):
                raise ArgumentError(f"the outputs {other.name} and {output.name} overlap")
    dense = {}
    for buffer, array in arrays.items():
        clobbered = buffer not in written and any(np.may_share_memory(array, arrays[output]) for output in written)
        usable = array.flags.c_contiguous and array.flags.aligned and not clobbered
        dense[buffer] = array if usable else array.copy()
    return dense
