"""Random arithmetic for random programs, and random arguments to run them on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from tir.analysis.solver import value_in
from tir.ir.dtype import DType
from tir.ir.expr import LIBRARY_MATH, Apply, Buffer, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import AxisKind, Block, Func
from tir.ir.visit import own_exprs, postorder, stored_buffers, walk

_APPROXIMATE = {Op.RSQRT, Op.EXP, Op.LOG, Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS, Op.POW, *LIBRARY_MATH}


def chance(rng: Random, probability: float) -> bool:
    """Shrinks to False."""
    return rng.randint(0, 99) >= 100 * (1 - probability)


class ValueWriter:
    """Writes expressions. `smooth` ones do not magnify rounding; `rich` ones use every operator."""

    def __init__(self, rng: Random, smooth: bool, rich: bool) -> None:
        self.rng, self.smooth, self.rich = rng, smooth, rich

    def combine(self, operands: Sequence[str], dtype: str, axes: Sequence[str]) -> str:
        rng, parts = self.rng, list(operands)
        for _ in range(rng.randint(0, 4 if self.rich else 1)):
            if axes and chance(rng, 0.25):
                parts.append(f'T.Cast("{dtype}", v{rng.choice(axes)})')
            else:
                parts.append(f"T.{dtype}({rng.choice([2, 1, 3, 7, 0] + [-1, -5] * (dtype[0] != 'u'))})")
        value = parts[0]
        for part in parts[1:]:
            a, b = (part, value) if chance(rng, 0.2) else (value, part)
            value = rng.choice(self._patterns(dtype)).format(a=f"({a})", b=f"({b})")
        return value

    def _patterns(self, dtype: str) -> list[str]:
        patterns = ["{a} + {b}", "{a} - {b}", "{a} + {b}", "{a} * {b}", "T.max({a}, {b})", "T.min({a}, {b})"]
        if "float" in dtype:
            if self.smooth:
                return patterns
            more = ["{a} / {b}", "T.floor({a}) - {b}", "T.ceil({a}) * {b}", "T.round({a} / {b})", "T.sqrt({a}) + {b}"]
            more += [f'T.Cast("{dtype}", T.Cast("{to}", {{a}})) + {{b}}' for to in ("int32", "uint8", "float16")]
        else:
            more = [f"{{a}} {op} {{b}}" for op in ("//", "%", "//", "&", "|", "^", "<<", ">>")]
            more += ["T.truncdiv({a}, {b})", "T.truncmod({a}, {b})"]
        more += ["T.abs({a} - {b})", "-{a} + {b}", f'T.Cast("{dtype}", {{a}} == {{b}})']
        patterns += ["T.Select({a} < {b}, {b}, {a} + {b})", "T.if_then_else({a} >= {b} or {a} != {a}, {a}, {b} * {b})"]
        return patterns + more if self.rich else patterns


def is_exact(func: Func) -> bool:
    """Must every schedule give the same bits, with fused multiply-add off?"""
    for stmt in walk(func.root):
        reduces = isinstance(stmt, Block) and stmt.axes_of(AxisKind.REDUCE)
        if reduces and any(buffer.dtype.is_float for buffer in stored_buffers(stmt)):
            return False
        if any(isinstance(node, Apply) and node.op in _APPROXIMATE for node in postorder(*own_exprs(stmt))):
            return False
    return True


def random_arguments(func: Func, rng: Random, sizes: Mapping[str, int] | None = None) -> list[Any]:
    """An array or number for each parameter. Edge values appear wherever the answer has to be exact."""
    chosen: dict[Var, int] = {
        size: (sizes or {}).get(size.name) or rng.randint(1, rng.choice([9, 20])) for size in func.sizes
    }
    edges = is_exact(func) and chance(rng, 0.5)
    generator = np.random.default_rng(rng.randint(0, 1 << 30))
    arguments = []
    for param in func.params:
        if isinstance(param, Buffer):
            shape = [max(value_in(chosen, linear(dim)), 0) for dim in param.dims]
            arguments.append(_array(generator, shape, param.dtype, edges))
        else:
            arguments.append(chosen.get(param.var) or _array(generator, [], param.dtype, False).item())
    return arguments


def _array(generator: np.random.Generator, shape: Sequence[int], dtype: DType, edges: bool) -> Any:
    if dtype.is_float:
        info = np.finfo(dtype)
        values: Any = generator.integers(-12, 13, shape) / 4
        special = [np.nan, np.inf, -np.inf, -0.0, info.max, info.min, info.smallest_subnormal, 0.1, 2.5, 1e4]
    else:
        values = generator.integers(max(dtype.lo, -50), min(dtype.hi, 50) + 1, shape)
        special = [dtype.lo, dtype.hi, dtype.hi - 1, 0, 1, max(dtype.lo, -1), dtype.hi // 2 + 1]
    array = np.array(values, dtype)
    if edges:
        np.copyto(array, generator.choice(np.array(special, dtype), shape), where=generator.random(shape) < 0.3)
    return array
