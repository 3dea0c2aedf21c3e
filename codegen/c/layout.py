"""From indices per dimension to offsets in memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from tir.ir import build
from tir.ir.dtype import INDEX
from tir.ir.expr import ONE, ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, constant, exact_quotient, linear, product, weighted_sum
from tir.ir.visit import postorder, substitute


class Address(NamedTuple):
    """Lane k is at `base + k * step`, plus lane k of `scattered` if there is one. All count elements."""

    base: Linear
    step: Linear
    scattered: Expr | None
    pattern: tuple[int, ...] = ()  # The lanes of `scattered`, if they are constants.

    @property
    def constant_step(self) -> int | None:
        return None if self.scattered or self.step.terms else self.step.const


@lru_cache(maxsize=256)
def _spans(buffer: Buffer) -> list[Linear]:
    """The elements that the whole buffer takes, followed by the stride of each dimension."""
    padding = {axis: (factor, offset) for axis, factor, offset in buffer.alignments}
    spans = [constant(1)]
    for axis in reversed(range(len(buffer.dims))):
        if axis in padding:
            factor, offset = padding[axis]
            spans[-1] += (-spans[-1] + offset) % factor
        spans.append(product(spans[-1], linear(build.maximum(buffer.dims[axis], 0))))
    return spans[::-1]


def element_count(buffer: Buffer) -> Linear:
    """With padding."""
    return _spans(buffer)[0]


@lru_cache(maxsize=1024)
def address_of(buffer: Buffer, indices: tuple[Expr, ...]) -> Address:
    """Each lane's offset is summed in normal form, so that `[x // 3, x % 3]` is seen to be contiguous."""
    lanes = max([index.dtype.lanes for index in indices], default=1)
    lane, parts, scattered = _lane_var(lanes), [], None
    for index, stride in zip(indices, _spans(buffer)[1:], strict=True):
        index = build.cast(INDEX, index)
        if (scalar := _one_lane(index, lane)) is not None:
            parts.append((product(linear(scalar), stride), 1))
        else:
            term = index if stride == constant(1) else build.mul(index, stride.expr)
            scattered = build.add(scattered, term) if scattered else term
    if lanes == 1:
        return Address(weighted_sum(parts), constant(0), None)
    varying, base = weighted_sum(parts).partition((lane,))
    if (step := _step(varying, lane)) is not None:
        return Address(base, step, scattered)
    offsets = substitute(varying.expr, {lane: build.ramp(ZERO, ONE, lanes)})
    if scattered or len(varying.vars) > 1:
        return Address(base, constant(0), build.add(scattered, offsets) if scattered else offsets)
    return Address(base, constant(0), offsets, tuple(varying.substitute({lane: Const(k)}).const for k in range(lanes)))


def distance(access: Load, var: Var) -> Linear | None:
    """The elements that a scalar access moves by when `var` grows by 1, if that is always the same."""
    return _step(address_of(access.buffer, access.indices).base.partition((var,))[0], var)


class Cover(NamedTuple):
    """Two runs of memory, which may overlap, and the place of each lane among their elements."""

    starts: tuple[int, int]
    width: int
    picks: list[int]


def covering(offsets: Sequence[int]) -> Cover | None:
    """Reaches no further than the first and the last of `offsets`. None if vectors of as many lanes are too short."""
    first, reach = min(offsets), max(offsets) - min(offsets) + 1
    if reach > 2 * len(offsets):
        return None
    width = min(1 << (reach.bit_length() - 1), len(offsets))
    picks = [at - first + (0 if at - first < width else 2 * width - reach) for at in offsets]
    return Cover((first, first + reach - width), width, picks)


def as_ramp(index: Expr) -> tuple[Linear, Linear] | None:
    """The first lane and the step of a vector of indices that has them."""
    lane = _lane_var(index.dtype.lanes)
    if (scalar := _one_lane(index, lane)) is None:
        return None
    varying, base = linear(scalar).partition((lane,))
    step = _step(varying, lane)
    return None if step is None else (base, step)


@cache
def _lane_var(lanes: int) -> Var:
    return Var("lane", INDEX, 0, lanes - 1)


def _step(varying: Linear, lane: Var) -> Linear | None:
    step = exact_quotient(varying, linear(lane))
    return None if step is None or lane in step.vars else step


@lru_cache(maxsize=1024)
def _one_lane(index: Expr, lane: Var) -> Expr | None:
    """One lane of a vector that is computed from ramps and broadcasts of indices alone."""
    scalars: dict[Expr, Expr] = {}
    for node in postorder(index, enter=lambda e: e.dtype.lanes > 1) if index.dtype.lanes > 1 else ():
        if not isinstance(node, Apply) or node.dtype.kind != "index" or node.op in (Op.SHUFFLE, Op.REINTERPRET):
            return None
        if node.op is Op.RAMP:
            scalars[node] = build.add(node.args[0], build.mul(lane, node.args[1]))
        elif node.op is Op.BROADCAST:
            scalars[node] = node.args[0]
        else:
            scalars[node] = build.with_args(node, tuple([scalars.get(arg, arg) for arg in node.args]))
    return scalars.get(index, index)
