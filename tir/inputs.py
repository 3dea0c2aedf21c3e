"""Arguments for trying a program out: those that the user gives, and random ones for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tir.codegen.arguments import aligned_zeros, as_array, as_number, read_sizes, results_of, shape_at
from tir.ir.errors import ArgumentError
from tir.ir.expr import Buffer, Load, Var
from tir.ir.stmt import Func, Scalar, Store
from tir.ir.visit import loads_in, own_exprs, walk
from tir.script.source import suggestion

DEFAULT_SIZE = 128
_INTEGER_LIMIT = 100


def example_sizes(func: Func, given: Mapping[str, Any]) -> dict[Var, int]:
    """A value for each symbolic size: as given by name, or from the arrays given, or else `DEFAULT_SIZE`."""
    names = [named.name for named in (*func.params, *func.sizes)]
    for name in given:
        if name not in names:
            raise ArgumentError(f"{func.name} has no parameter or size {name}{suggestion(name, names)}")
    shapes = {b: as_array(b, given[b.name], written=False).shape for b in func.buffers if b.name in given}
    in_arrays = {var for buffer in shapes for dim in buffer.dims for var in dim.vars}
    free = [size for size in func.sizes if size.name in given or size not in in_arrays]
    chosen = {size: given.get(size.name, DEFAULT_SIZE) for size in free}
    for size, value in chosen.items():
        if not isinstance(value, int):
            raise ArgumentError(f"the size {size.name} must be an integer")
    return read_sizes(func, shapes, chosen)


def example_arguments(func: Func, given: Mapping[str, Any], seed: int = 0) -> list[Any]:
    """One for each parameter. Floats are in [-1, 1); integers are small, and in bounds if they serve as indices."""
    sizes, rng, results = example_sizes(func, given), np.random.default_rng(seed), results_of(func)
    limit = min([_INTEGER_LIMIT, *_extents_indexed_by_data(func, sizes)])

    def random(shape: tuple[int, ...], dtype: Any) -> Any:
        return rng.uniform(-1, 1, shape) if dtype.is_float else rng.integers(0, min(limit, dtype.hi + 1), shape)

    def argument(param: Buffer | Scalar) -> Any:
        if isinstance(param, Scalar):
            number = given.get(param.name, sizes.get(param.var, random((), param.dtype).item()))
            as_number(param, number)
            return number
        shape = shape_at(param, sizes)
        try:
            array = aligned_zeros(shape, str(param.dtype))
            if param.name in given or param not in results:
                array[...] = given[param.name] if param.name in given else random(shape, param.dtype)
        except (MemoryError, ValueError):
            raise ArgumentError(f"there is no memory for {param.name}, of shape {shape}") from None
        return array

    return [argument(param) for param in func.params]


def _extents_indexed_by_data(func: Func, sizes: Mapping[Var, int]) -> list[int]:
    extents = []
    for stmt in walk(func.root):
        written = [Load(stmt.buffer, stmt.indices)] if isinstance(stmt, Store) else []
        for access in [*loads_in(*own_exprs(stmt)), *written]:
            if any(index.has_load for index in access.indices):
                shape = shape_at(access.buffer, sizes)
                extents += [max(extent, 1) for extent, index in zip(shape, access.indices) if index.has_load]
    return extents
