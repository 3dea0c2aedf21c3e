"""Tensor expressions: programs written as one formula for each tensor. They build the same IR as TVMScript.

Some names here hide Python's own (`sum`, `max`, `min`, `abs`, `round`), so use it as `te.sum`.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

from tir.ir import build
from tir.ir.dtype import INDEX, INT32, INT64
from tir.ir.errors import ProgramError
from tir.ir.expr import Expr, Op, Var, size_var
from tir.ir.index import linear
from tir.ir.spelling import extent_between, written_type
from tir.ir.stmt import Func, Scalar
from tir.script import operators, stages
from tir.script.declarations import to_element_type, to_scalar_index, to_shape
from tir.script.stages import Defined, Index, Reduction
from tir.script.symbol import Symbol, combined, dtype_name, unwrapped

_SUBSCRIPTS = re.compile(r"([a-zA-Z,]*)(?:->([a-zA-Z]*))?")


class Tensor:
    """An input, or an array that a formula defines. Index it with numbers and symbols."""

    __iter__ = None

    def __init__(self, buffer: Defined) -> None:
        self.buffer = buffer

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each fixed dimension, and a symbol for each other."""
        return tuple(dim if isinstance(dim, int) else Symbol(build.cast(INT64, dim)) for dim in self.buffer.shape)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    def __getitem__(self, indices: object) -> Symbol:
        parts = indices if isinstance(indices, tuple) else (indices,)
        if len(parts) != len(self.shape):
            raise ProgramError(f"{self} is given {len(parts)} indices")
        return Symbol(build.load(self.buffer, [to_scalar_index(unwrapped(part)) for part in parts]))

    def _refuse_arithmetic(self, other: object = None) -> NoReturn:
        raise ProgramError(f"arithmetic is on elements, not on {self}: te.compute(X.shape, lambda i, j: X[i, j] + 1)")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_arithmetic

    def __repr__(self) -> str:
        name = self.buffer.name
        return f"{'a tensor' if name.startswith('?') else name} of shape {self.shape} and dtype {self.dtype}"


def size(name: str) -> Symbol:
    """A dimension that is read from the arrays at each call."""
    return Symbol(build.cast(INT64, size_var(name)))


def scalar(name: str, dtype: Any = "float32") -> Symbol:
    """A number that is passed at each call. List it among the parameters."""
    kind = to_element_type(dtype_name(dtype))
    is_index = kind is INT32 or kind is INT64
    return Symbol(build.cast(kind, Var(name, INDEX, kind.lo, kind.hi)) if is_index else Var(name, kind))


def _dims(shape: object) -> tuple[Expr, ...]:
    dims = to_shape([unwrapped(dim) for dim in (shape if isinstance(shape, tuple | list) else [shape])])
    if any(var.lo < 1 or isinstance(var, Index) for dim in dims for var in dim.vars):
        raise ProgramError("a shape is made of numbers and of sizes from te.size")
    return tuple([linear(dim).expr for dim in dims])


def placeholder(shape: object, dtype: Any = "float32", name: str | None = None) -> Tensor:
    """An input array."""
    return Tensor(Defined(name or "?input", _dims(shape), to_element_type(dtype_name(dtype))))


def _symbol(index: Index) -> Symbol:
    return Symbol(build.cast(written_type(index), index))


def compute(shape: object, formula: Callable[..., object], name: str | None = None) -> Tensor:
    """The array whose element at each index is `formula(*index)`. Its loops take the formula's parameter names."""
    dims, signature = _dims(shape), inspect.signature(formula)
    try:
        bound = signature.bind(*dims).arguments
    except TypeError:
        raise ProgramError(f"the formula takes {signature}, but the shape has {len(dims)} dimensions") from None
    names = [name for name, value in bound.items() if not isinstance(value, tuple)]
    names += [f"i{position}" for position in range(len(names), len(dims))]
    indices = [Index(name, dim) for name, dim in zip(names, dims)]
    value = operators.to_expr(unwrapped(formula(*map(_symbol, indices))))
    return Tensor(stages.defined(name or "?compute", indices, value))


def reduce_axis(extent: object, name: str = "k") -> Symbol:
    """An index to reduce over, up to `extent`, or over a pair (start, end). Several reductions may share it."""
    start, end = (to_scalar_index(unwrapped(bound)) for bound in (extent if isinstance(extent, tuple) else (0, extent)))
    return _symbol(Index(name, extent_between(start, end), start))


def _reduction(name: str, op: Op, term: object, axis: object, initial: object) -> Symbol:
    given = [unwrapped(each) for each in (axis if isinstance(axis, list | tuple) else [axis])]
    indices = [build.address(each) for each in given if isinstance(each, Expr) and each.dtype.is_integer]
    axes = list(dict.fromkeys(index for index in indices if isinstance(index, Index)))
    if not axes or len(axes) != len(given):
        hint = f"; te.{name}imum compares two values" * (op is not Op.ADD)
        raise ProgramError(f"te.{name} needs one or more distinct axes from te.reduce_axis{hint}")
    value = operators.to_expr(unwrapped(term))
    if value.dtype.kind == "bool" and op is Op.ADD:
        value = build.cast(INT32, value)
    if initial is None:
        lowest, highest = (-math.inf, math.inf) if value.dtype.is_float else (value.dtype.lo, value.dtype.hi)
        initial = {Op.ADD: 0, Op.MAX: lowest, Op.MIN: highest}[op]
    return Symbol(Reduction(name, op, value, axes, operators.convert(value.dtype, unwrapped(initial))))


def sum(term: object, axis: object, initial: object = None) -> Symbol:
    """The sum of `term` over one reduce axis or a list of them, in the term's own dtype."""
    return _reduction("sum", Op.ADD, term, axis, initial)


def max(term: object, axis: object, initial: object = None) -> Symbol:
    """The greatest `term` over one reduce axis or a list of them."""
    return _reduction("max", Op.MAX, term, axis, initial)


def min(term: object, axis: object, initial: object = None) -> Symbol:
    """The least `term` over one reduce axis or a list of them."""
    return _reduction("min", Op.MIN, term, axis, initial)


def einsum(subscripts: str, *operands: Tensor, name: str | None = None) -> Tensor:
    """A sum of products, written as for numpy: `"ik,kj->ij"`. There is no broadcasting and no `...`."""
    match = _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))
    if not match or len(inputs := match[1].split(",")) != len(operands):
        raise ProgramError(f'{subscripts!r} must give letters for each of the {len(operands)} operands, as "ik,kj->ij"')
    extents: dict[str, Expr] = {}
    for letters, operand in zip(inputs, operands):
        if not isinstance(operand, Tensor) or len(letters) != len(operand.shape):
            raise ProgramError(f"{letters!r} needs a tensor of {len(letters)} dimensions, not {operand}")
        for letter, dim in zip(letters, operand.buffer.dims):
            if extents.setdefault(letter, dim) is not dim:
                raise ProgramError(f"{letter} is {extents[letter]} in one place and {dim} in another")
    output = match[2] if match[2] is not None else sorted(c for c in extents if match[1].count(c) == 1)
    if len(set(output)) < len(output) or not set(output) <= extents.keys():
        raise ProgramError(f"each letter of the result must appear once there, and in an operand: {subscripts!r}")
    indices = {letter: Index(letter, extent) for letter, extent in extents.items()}
    factors = [operand[tuple(indices[c] for c in letters)] for letters, operand in zip(inputs, operands)]
    product = reduce(Symbol.__mul__, factors)
    summed = [index for letter, index in indices.items() if letter not in output]
    value = sum(product, summed) if summed else product
    return Tensor(stages.defined(name or "?einsum", [indices[letter] for letter in output], value.expr))


def where(condition: object, a: object, b: object) -> Symbol:
    """Only the chosen side is evaluated, so the other may be out of bounds. Reductions are computed throughout."""
    x, y = operators.unify(unwrapped(a), unwrapped(b), keeps_narrow=True)
    return Symbol(operators.select(Op.IF_THEN_ELSE, unwrapped(condition), x, y))


def maximum(a: object, b: object) -> Symbol:
    return combined(Op.MAX, a, b)


def minimum(a: object, b: object) -> Symbol:
    return combined(Op.MIN, a, b)


def const(value: int | float, dtype: Any) -> Symbol:
    return Symbol(operators.convert(to_element_type(dtype_name(dtype)), unwrapped(value)))


def _math(name: str) -> Callable[[object], Symbol]:
    return lambda value: Symbol(operators.to_expr(operators.FUNCTIONS[name](unwrapped(value))))


exp, log, sqrt, rsqrt, tanh = map(_math, ("exp", "log", "sqrt", "rsqrt", "tanh"))
sigmoid, erf, sin, cos = map(_math, ("sigmoid", "erf", "sin", "cos"))
abs, floor, ceil, round = map(_math, ("abs", "floor", "ceil", "round"))


def function(*params: Tensor | Symbol | Sequence[Tensor | Symbol], name: str = "main") -> Func:
    """The program with these parameters, in order: its inputs, its scalars and the tensors that it should output.

    A tensor without a name is called after the caller's variable that holds it.
    """
    frame = inspect.currentframe()
    assert frame and frame.f_back
    variables = reversed(list(frame.f_back.f_locals.items()))
    held_in = {value.buffer: key for key, value in variables if isinstance(value, Tensor) and not key.startswith("_")}
    declared = [_parameter(p) for given in params for p in (given if isinstance(given, Sequence) else [given])]
    if len({param.var if isinstance(param, Scalar) else param for param in declared}) < len(declared):
        raise ProgramError("a parameter is listed twice")
    return stages.function(name, declared, held_in)


def _parameter(param: object) -> Defined | Scalar:
    if isinstance(param, Tensor):
        return param.buffer
    if isinstance(param, Symbol):
        var = param.expr.args[0] if build.is_op(param.expr, Op.CAST) else param.expr
        if type(var) is Var and (var is param.expr or var.dtype is INDEX):
            return Scalar(var, param.expr.dtype)
    raise ProgramError(f"a parameter is a tensor, or comes from te.scalar or te.size; {param!r} is neither")
