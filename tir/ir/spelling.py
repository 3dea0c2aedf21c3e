"""The rules of the text that the printer and the parser must agree on."""

from __future__ import annotations

from tir.ir import build
from tir.ir.dtype import INDEX, INT32, INT64, DType
from tir.ir.expr import ZERO, Apply, Const, Expr, Op
from tir.ir.index import linear

STORE_AT_KEY = "tir.store_at"
MEMORY_KEY = "tir.memory"


def written_type(var: Expr, *bounds: DType) -> DType:
    """The type that a loop or block variable has in text, given the types in which its bounds are written."""
    if build.fits(var, INT32) and all(dtype.bits <= 32 for dtype in bounds):
        return INT32
    return INT64 if build.fits(var, INT64) else INDEX


def extent_between(start: Expr, end: Expr) -> Expr:
    if start is ZERO:
        return end
    if build.is_op(end, Op.ADD) and end.args[0] is start:
        return end.args[1]
    difference = build.sub(end, start)
    form = linear(difference)
    return difference if form.terms else Const(form.const)


def written_end(start: Expr, extent: Expr) -> Expr:
    """The end from which `extent_between` recovers `extent`."""
    if build.is_op(extent, Op.SUB) and extent_between(start, extent.args[0]) is extent:
        return extent.args[0]
    return build.add(start, extent)


def exact_value(value: Expr) -> Expr | None:
    """The index that an int32 or int64 value always equals, if there is one. A let of it binds an index."""
    if value.dtype is not INT32 and value.dtype is not INT64:
        return None
    if isinstance(value, Const):
        return Const(value.lo)
    if isinstance(value, Apply) and value.op is Op.CAST and not value.has_load:
        inner = value.args[0]
        return inner if inner.dtype is INDEX and build.fits(inner, value.dtype) else None
    return None
