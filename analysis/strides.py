"""How far an access moves through memory when a loop takes one step."""

from __future__ import annotations

from collections.abc import Sequence

from tir.ir.expr import Buffer, Var
from tir.ir.index import Linear, constant, linear, product, weighted_sum


def step(index: Linear, var: Var) -> int | None:
    """The change in `index` when `var` grows by 1; None if that is not one constant."""
    if any(var in atom.vars for atom in index.terms if atom is not var):
        return None
    return index.terms.get(var, 0)


def element_strides(buffer: Buffer) -> list[Linear]:
    """The row-major distance between neighbours along each dimension, in elements, before any `alignments`."""
    strides = [constant(1)]
    for dim in reversed(buffer.dims[1:]):
        strides.append(product(strides[-1], linear(dim)))
    return strides[::-1] if buffer.dims else []


def stride(buffer: Buffer, indices: Sequence[Linear], var: Var) -> Linear | None:
    """The true stride of an access along `var`, in elements. Digits of a fused loop that join up count as one."""
    offset = weighted_sum([(product(index, size), 1) for index, size in zip(indices, element_strides(buffer))])
    moving, _ = offset.partition({var})
    distance = moving.substitute({var: (linear(var) + 1).expr}) - moving
    return None if var in distance.vars else distance
