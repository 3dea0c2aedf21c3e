"""Random pipelines of realistic operators, at any scale: what the cost model is trained on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from tir.ir.stmt import Func
from tir.script import te
from tir.script.te import Tensor

_DTYPES = ("float32",) * 7 + ("uint16", "int32", "float64")
_MOST_TERMS_PER_ELEMENT = 1500


def random_pipeline(rng: Random, elements: int) -> Func:
    """One to five operators on a tensor of about `elements`."""
    return _Builder(rng, elements).function()


def _replaced(values: Sequence[Any], changes: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(changes.get(dim, value) for dim, value in enumerate(values))


class _Builder:
    def __init__(self, rng: Random, elements: int) -> None:
        self.rng, self.elements, self.dtype = rng, elements, rng.choice(_DTYPES)
        self.inputs: list[Tensor] = []
        self.earlier: list[Tensor] = []
        self.terms_left = _MOST_TERMS_PER_ELEMENT

    def function(self) -> Func:
        rng = self.rng
        families: list[Sequence[Callable[[Tensor], Tensor]]] = [
            [self.stencil] * 5 + [self.pointwise] * 2 + [self.upsample],
            [self.product] * 3 + [self.pointwise, self.normalize],
            [self.convolution] * 3 + [self.pointwise],
            [self.normalize, self.normalize, self.pointwise, self.reduce, self.transpose, self.stencil],
        ]
        family = rng.choices(range(4), (3, 3, 2, 2))[0]
        rank = rng.choice(((2, 2, 2, 3), (2, 2, 3), (3, 3, 4), (1, 2, 2, 2, 3))[family])
        tensor = self.input(self.shape(rank, self.elements // (8 if family in (1, 2) else 1)))
        for number in range(rng.randint(1, (5, 3, 2, 3)[family])):
            self.earlier.append(tensor)
            operators = families[family] if number or family == 3 else families[family][:1]
            tensor = rng.choice(operators)(tensor) if tensor.shape else tensor
        return te.function(*self.inputs, tensor)

    def shape(self, rank: int, elements: int) -> list[int]:
        shares = [self.rng.uniform(0.6, 1.4) * (0.3 if dim == 0 and rank > 2 else 1) for dim in range(rank)]
        return [self.rounded(max(elements, 1) ** (share / sum(shares))) for share in shares]

    def rounded(self, extent: float) -> int:
        style = self.rng.random()
        if style < 0.3:
            return int(2 ** round(math.log2(extent)))
        return round(extent / 16) * 16 if style < 0.75 and extent > 12 else max(round(extent), 1)

    def input(self, shape: Sequence[int]) -> Tensor:
        self.inputs.append(te.placeholder(tuple(shape), self.dtype, f"in{len(self.inputs)}"))
        return self.inputs[-1]

    def weight(self) -> Any:
        return te.const(self.rng.uniform(0.1, 0.6) if "float" in self.dtype else self.rng.randint(2, 5), self.dtype)

    def pointwise(self, x: Tensor) -> Tensor:
        rng, weight = self.rng, self.weight()
        unary: list[Callable[[Any], Any]] = [lambda v: te.maximum(v, weight), lambda v: v * v + weight, lambda v: v]
        if "float" in self.dtype:
            unary += [te.tanh, te.sigmoid, te.erf, lambda v: te.exp(-v * v), lambda v: te.sqrt(v * v + weight)]
        else:
            unary.append(lambda v: v // weight)
        change = rng.choice(unary)
        same = [
            t for t in self.earlier if len(t.shape) == len(x.shape) and min(map(int.__sub__, t.shape, x.shape)) >= 0
        ]
        if rng.random() < 0.5:
            other = rng.choice(same or [x])
            return te.compute(x.shape, lambda *at: change(x[at]) * weight + other[at])
        dims = [dim for dim in range(len(x.shape)) if rng.random() < 0.6]
        bias = self.input([x.shape[dim] for dim in dims])
        return te.compute(x.shape, lambda *at: change(x[at] + bias[tuple(at[dim] for dim in dims)]))

    def bordered(self, x: Tensor, dims: Sequence[int], width: int) -> Tensor:
        """With room for a window of `width` along `dims`: clamped, padded with zeros, or as it is if it has room."""
        style, half = self.rng.choice(["none", "none", "clamp", "zeros"]), width // 2
        if width == 1 or (style == "none" and all(x.shape[dim] >= width for dim in dims)):
            return x

        def element(*at: Any) -> Any:
            if style == "clamp":
                return x[_replaced(at, {d: te.maximum(te.minimum(at[d] - half, x.shape[d] - 1), 0) for d in dims})]
            first, *tests = [test for d in dims for test in (at[d] >= half, at[d] < x.shape[d] + half)]
            for test in tests:
                first = first & test
            return te.where(first, x[_replaced(at, {d: at[d] - half for d in dims})], te.const(0, self.dtype))

        return te.compute(_replaced(x.shape, {d: x.shape[d] + width - 1 for d in dims}), element)

    def stencil(self, x: Tensor) -> Tensor:
        rng, rank = self.rng, len(x.shape)
        dims = sorted(rng.sample(range(rank), rng.randint(1, rank)))
        width, stride = rng.choice([3, 3, 3, 5, 7] if len(dims) == 1 else [2, 3, 3, 3, 5]), rng.choice([1] * 9 + [2])
        source = self.bordered(x, dims, width)
        count = width if len(dims) == 1 else rng.randint(4, 10)
        taps = [[tap if len(dims) == 1 else rng.randrange(width) for _ in dims] for tap in range(count)]
        weights = [self.weight() for _ in taps]

        def element(*at: Any) -> Any:
            places = [_replaced(at, {d: at[d] * stride + shift for d, shift in zip(dims, tap)}) for tap in taps]
            first, *terms = [source[place] * weight for place, weight in zip(places, weights)]
            return sum(terms, first)

        return te.compute(_replaced(source.shape, {d: (source.shape[d] - width) // stride + 1 for d in dims}), element)

    def upsample(self, x: Tensor) -> Tensor:
        dim = self.rng.randrange(len(x.shape))
        if math.prod(x.shape) > self.elements:
            return self.stencil(x)
        shape = _replaced(x.shape, {dim: 2 * x.shape[dim]})
        return te.compute(shape, lambda *at: x[_replaced(at, {dim: at[dim] // 2})])

    def transpose(self, x: Tensor) -> Tensor:
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        return te.compute([x.shape[d] for d in order], lambda *at: x[tuple(at[order.index(d)] for d in range(len(at)))])

    def channels(self, old: int, terms: int = 1) -> int:
        """A new extent in place of `old`, within what is left of the work allowed."""
        new = self.rounded(max(min(old * self.rng.uniform(0.2, 2.5), self.terms_left / terms), 1))
        self.terms_left = max(self.terms_left - new * terms, 64)
        return new

    def product(self, x: Tensor) -> Tensor:
        rng, rank = self.rng, len(x.shape)
        dim = rank - 1 if rng.random() < 0.8 else max(rank - 2, 0)
        batch = rank > 2 and rng.random() < 0.6
        new, r, flip = self.channels(x.shape[dim]), te.reduce_axis(x.shape[dim]), rng.choice([1, -1])
        other = self.input([*x.shape[:batch], *(x.shape[dim], new)[::flip]])
        return te.compute(
            _replaced(x.shape, {dim: new}),
            lambda *at: te.sum(x[_replaced(at, {dim: r})] * other[(*at[:batch], *(r, at[dim])[::flip])], r),
        )

    def convolution(self, x: Tensor) -> Tensor:
        rng, rank = self.rng, len(x.shape)
        channel, dims = rng.choice([(rank - 1, [rank - 3, rank - 2]), (rank - 3, [rank - 2, rank - 1])])
        width, stride, kind = rng.choice([1, 3, 3, 3, 5]), rng.choice([1, 1, 1, 2]), rng.choice("ffdp")
        source, window = self.bordered(x, dims, width), [te.reduce_axis(width), te.reduce_axis(width)]
        old, r = x.shape[channel], te.reduce_axis(x.shape[channel])
        new, flip = self.channels(old, width**2) if kind == "f" else old, 1 if channel == rank - 1 else -1
        weights = x if kind == "p" else self.input([width, width, *[old] * (kind == "f"), new][::flip])

        def element(*at: Any) -> Any:
            place = _replaced(at, {d: at[d] * stride + shift for d, shift in zip(dims, window)})
            if kind == "p":
                return te.max(source[place], window)
            terms = [*window, r] if kind == "f" else window
            term = source[_replaced(place, {channel: r} if kind == "f" else {})]
            order = terms if flip == 1 else [*terms[2:], *window]
            return te.sum(term * weights[(*order, at[channel]) if flip == 1 else (at[channel], *order)], order)

        shape = {channel: new} | {d: (source.shape[d] - width) // stride + 1 for d in dims}
        return te.compute(_replaced(source.shape, shape), element)

    def reduce(self, x: Tensor, dim: int | None = None) -> Tensor:
        dim = self.rng.randrange(len(x.shape)) if dim is None else dim
        r, join, squares = te.reduce_axis(x.shape[dim]), self.rng.choice([te.sum, te.sum, te.max]), self.rng.random()

        def element(*at: Any) -> Any:
            term = x[(*at[:dim], r, *at[dim:])]
            return join(term * term if squares < 0.4 else term, r)

        return te.compute(x.shape[:dim] + x.shape[dim + 1 :], element)

    def normalize(self, x: Tensor) -> Tensor:
        dim = self.rng.choice([len(x.shape) - 1] * 2 + list(range(len(x.shape))))
        total, weight = self.reduce(x, dim), self.weight()
        return te.compute(x.shape, lambda *at: x[at] - total[at[:dim] + at[dim + 1 :]] * weight)
