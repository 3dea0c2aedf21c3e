"""Expressions and buffers.

Expressions are immutable and interned, so equal ones are one object, and each caches facts about itself. Build
them with `tir.ir.build`, which checks types and keeps the canonical forms.
"""

from __future__ import annotations

import itertools
import struct
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from tir.ir.dtype import BOOL, INDEX, DType
from tir.ir.limits import MAX_SIZE

if TYPE_CHECKING:
    from tir.ir.index import Linear


class Op(Enum):
    """Operators; the value is the spelling in TVMScript. Operands share one dtype unless noted."""

    ADD = "+"
    SUB = "-"
    MUL = "*"
    DIV = "/"  # Floats only.
    FLOORDIV = "//"  # All four integer divisions give 0 for a divisor of 0.
    FLOORMOD = "%"
    TRUNCDIV = "truncdiv"
    TRUNCMOD = "truncmod"
    MIN = "min"  # NaN propagates.
    MAX = "max"
    SHL = "<<"  # The count is taken modulo the width.
    SHR = ">>"
    BIT_AND = "&"
    BIT_OR = "|"
    BIT_XOR = "^"
    LT = "<"  # `a > b` is built as `b < a`.
    LE = "<="
    EQ = "=="
    NE = "!="
    AND = "and"  # The right side is evaluated only if the left does not decide.
    OR = "or"
    NOT = "not"
    NEG = "neg"  # Floats only: it differs from `0 - x` at zero.
    CAST = "Cast"  # Float to integer truncates and saturates, and NaN gives 0.
    REINTERPRET = "reinterpret"  # The same bits as another type.
    SELECT = "Select"  # (condition, a, b); both sides are evaluated.
    IF_THEN_ELSE = "if_then_else"  # (condition, a, b); only the chosen side is.
    ABS = "abs"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"  # To even.
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    EXP = "exp"
    LOG = "log"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    POW = "pow"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    SINH = "sinh"
    COSH = "cosh"
    ASINH = "asinh"
    ACOSH = "acosh"
    ATANH = "atanh"
    LOG1P = "log1p"
    ATAN2 = "atan2"
    HYPOT = "hypot"
    COPYSIGN = "copysign"
    FMOD = "fmod"
    RAMP = "Ramp"  # (base, stride): lane k is base + k * stride.
    BROADCAST = "Broadcast"
    SHUFFLE = "Shuffle"  # (a, b, *constants): lanes picked from a followed by b. One constant gives a scalar.

    __hash__ = object.__hash__  # Enum's own hash runs Python code.


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
# The C library computes these, a lane at a time.
UNARY_LIBRARY_MATH = (Op.ASIN, Op.ACOS, Op.ATAN, Op.SINH, Op.COSH, Op.ASINH, Op.ACOSH, Op.ATANH, Op.LOG1P)
BINARY_LIBRARY_MATH = (Op.ATAN2, Op.HYPOT, Op.COPYSIGN, Op.FMOD)
LIBRARY_MATH = UNARY_LIBRARY_MATH + BINARY_LIBRARY_MATH
_NO_VARS: frozenset[Var] = frozenset()
_serial = itertools.count(1)
# Keys hold ids, not operands, so that the table keeps nothing alive.
_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


class Expr:
    __slots__ = ("__weakref__", "args", "depth", "dtype", "has_load", "hi", "linear", "lo", "nodes", "rank", "vars")

    dtype: DType
    args: tuple[Expr, ...]
    vars: frozenset[Var]  # For membership tests; sort by `rank` before iterating.
    has_load: bool
    lo: int  # Bounds on an integer or bool value that hold wherever it is evaluated.
    hi: int
    depth: int
    nodes: int  # Counted as a tree.
    rank: int  # The age of the first variable in it: a repeatable sort key.
    linear: Linear | None  # The cache of `tir.ir.index.linear`.

    def _set_leaf(self, dtype: DType, lo: int, hi: int) -> None:
        self.dtype, self.lo, self.hi = dtype, lo, hi
        self.args, self.vars, self.has_load, self.linear = (), _NO_VARS, False, None
        self.depth = self.nodes = 1
        self.rank = 0

    def _set_operands(self, dtype: DType, args: tuple[Expr, ...]) -> None:
        variables, has_load, depth, nodes, rank = _NO_VARS, False, 0, 1, 0
        for arg in args:
            if arg.vars:
                variables = variables | arg.vars if variables else arg.vars
                rank = rank or arg.rank
            has_load = has_load or arg.has_load
            nodes += arg.nodes
            if arg.depth > depth:
                depth = arg.depth
        self.dtype, self.args, self.vars, self.has_load, self.linear = dtype, args, variables, has_load, None
        self.depth, self.nodes, self.rank = depth + 1, nodes, rank

    def __repr__(self) -> str:
        from tir.ir.printer import expr_text

        return expr_text(self)


class Var(Expr):
    """A variable, told apart by identity. Whatever binds it must keep it within [lo, hi]."""

    __slots__ = __match_args__ = ("name",)

    def __init__(self, name: str, dtype: DType = INDEX, lo: int | None = None, hi: int | None = None) -> None:
        self._set_leaf(dtype, dtype.lo if lo is None else lo, dtype.hi if hi is None else hi)
        self.name, self.vars, self.rank = name, frozenset((self,)), next(_serial)

    def __reduce__(self) -> tuple[object, ...]:
        return Var, (self.name, self.dtype, self.lo, self.hi)


class Const(Expr):
    """A scalar constant, already wrapped or rounded to its dtype."""

    __slots__ = __match_args__ = ("value",)
    value: int | float

    def __new__(cls, value: int | float, dtype: DType = INDEX) -> Const:
        key = (dtype, struct.pack("d", value) if dtype.is_float else value)  # Bits tell 0.0 from -0.0.
        known = _interned.get(key)
        if isinstance(known, Const):
            return known
        self = _interned[key] = object.__new__(cls)
        bound = 0 if dtype.is_float else int(value)
        self._set_leaf(dtype, bound, bound)
        self.value = float(value) if dtype.is_float else bound
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Const, (self.value, self.dtype)


class Apply(Expr):
    __slots__ = ("op",)
    __match_args__ = ("op", "args")
    op: Op

    def __new__(cls, op: Op, args: tuple[Expr, ...], dtype: DType) -> Apply:
        key = (op, dtype, *map(id, args))
        known = _interned.get(key)
        if isinstance(known, Apply):
            return known
        self = object.__new__(cls)
        self.op = op
        self._set_operands(dtype, args)
        self.lo, self.hi = _bounds(op, args, dtype)
        _interned[key] = self
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Apply, (self.op, self.args, self.dtype)


class Load(Expr):
    """An element of a buffer, or one per lane if any index is a vector. `args` are the indices."""

    __slots__ = ("buffer",)
    __match_args__ = ("buffer", "args")
    buffer: Buffer

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...]) -> Load:
        key = (id(buffer), *map(id, indices))
        known = _interned.get(key)
        if isinstance(known, Load):
            return known
        self = object.__new__(cls)
        self.buffer = buffer
        self._set_operands(buffer.dtype.with_lanes(max([i.dtype.lanes for i in indices], default=1)), indices)
        self.has_load, self.lo, self.hi = True, self.dtype.lo, self.dtype.hi
        _interned[key] = self
        return self

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.args

    def __reduce__(self) -> tuple[object, ...]:
        return Load, (self.buffer, self.args)


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """A dense, row-major array of scalars, told apart by identity."""

    name: str
    dims: tuple[Expr, ...]
    dtype: DType
    scope: str = "global"
    # (axis, factor, offset): the axis's stride is padded until stride % factor == offset.
    alignments: tuple[tuple[int, int, int], ...] = field(default=())

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        return tuple(d.lo if isinstance(d, Const) else d for d in self.dims)


def size_var(name: str, limit: int = MAX_SIZE) -> Var:
    return Var(name, INDEX, 1, limit)


def _bounds(op: Op, args: tuple[Expr, ...], dtype: DType) -> tuple[int, int]:
    if dtype.is_integer and not args[-1].dtype.is_float:
        bounds = exact_bounds(op, [(arg.lo, arg.hi) for arg in args], dtype.lanes)
        if bounds and (dtype.kind == "index" or (dtype.lo <= bounds[0] and bounds[1] <= dtype.hi)):
            return bounds
    return dtype.lo, dtype.hi


def exact_bounds(op: Op, operands: list[tuple[int, int]], lanes: int = 1) -> tuple[int, int] | None:
    """The range of an integer operation that does not wrap, given the ranges of its operands."""
    if len(operands) == 1:
        return operands[0] if op is Op.CAST or op is Op.BROADCAST else None
    (a, b), (c, d) = operands[:2] if op is Op.SHUFFLE else operands[-2:]
    if op is Op.ADD:
        return a + c, b + d
    if op is Op.MUL:
        corners = (a * c, a * d, b * c, b * d)
        return min(corners), max(corners)
    if op is Op.SUB:
        return a - d, b - c
    if op is Op.FLOORDIV:
        if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        return (min(a, 0), max(b, 0)) if c == 0 else (-max(-a, b), max(-a, b))
    if op is Op.FLOORMOD:
        return min(c + 1, 0), min(b, max(d - 1, 0)) if a >= 0 else max(d - 1, 0)
    if op is Op.MIN:
        return min(a, c), min(b, d)
    if op is Op.MAX:
        return max(a, c), max(b, d)
    if op is Op.SELECT or op is Op.IF_THEN_ELSE or op is Op.SHUFFLE:
        return min(a, c), max(b, d)
    if op is Op.RAMP:
        return a + min(c, 0) * (lanes - 1), b + max(d, 0) * (lanes - 1)
    if op is Op.BIT_AND and max(a, c) >= 0:
        return 0, min(hi for lo, hi in operands if lo >= 0)
    if op is Op.SHR and a >= 0:
        return 0, b
    return None


ZERO, ONE = Const(0), Const(1)
TRUE, FALSE = Const(1, BOOL), Const(0, BOOL)
