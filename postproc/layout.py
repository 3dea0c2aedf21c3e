"""Copies each parameter listed in `layout_free_buffers` into the order in which the loops read it."""

from __future__ import annotations

from collections.abc import Sequence

from tir.analysis.accesses import Access, accesses
from tir.analysis.strides import element_strides
from tir.ir.expr import Buffer, Expr
from tir.ir.index import Linear, digit_of, linear, product, weighted_sum
from tir.ir.stmt import loop_var
from tir.ir.visit import read_buffers
from tir.postproc.base import Postproc, if_legal
from tir.postproc.handles import handle_of
from tir.schedule.index_map import IndexMap
from tir.schedule.schedule import Schedule


class RewriteLayout(Postproc):
    def rewrite(self, sch: Schedule) -> bool:
        listed = sch.func.attrs.get("layout_free_buffers")
        for number, param in enumerate(sch.func.params):
            if isinstance(listed, list) and number in listed and isinstance(param, Buffer):
                _repack(sch, param)
        return True


def _repack(sch: Schedule, buffer: Buffer) -> None:
    group = accesses(sch.func, buffer)
    if not group or any(access.is_write for access in group) or (reader := group[-1].block) is None:
        return
    if (mapping := _reading_order(group[-1])) is not None and buffer in read_buffers(reader):
        with if_legal(sch):
            block, number = handle_of(sch, reader), read_buffers(reader).index(buffer)
            sch.annotate(sch.cache_read(block, number, "global"), "meta_schedule.layout_rewrite_preproc", 1)
            sch.transform_layout(block, ("read", number), mapping)


def _offset(buffer: Buffer, indices: Sequence[Linear]) -> Linear:
    return weighted_sum([(product(index, size), 1) for index, size in zip(indices, element_strides(buffer))])


def _reading_order(read: Access) -> IndexMap | None:
    """One dimension for each digit of the flat offset, in the order of the loops. None unless the digits tile it."""
    buffer, levels = read.buffer, {loop.var: level for level, loop in enumerate(read.loops)}
    digits = _offset(buffer, read.indices).terms
    if not digits or read.data or any(dim.vars for dim in buffer.dims):
        return None
    place = 1
    for atom, c in sorted(digits.items(), key=lambda term: term[1]):
        if c != place or atom.lo != 0 or not atom.vars <= levels.keys():
            return None
        place *= atom.hi + 1
    variables = tuple(loop_var(f"i{n}", dim) for n, dim in enumerate(buffer.dims))
    flat = _offset(buffer, [linear(var) for var in variables])
    if place <= flat.hi:
        return None

    def outermost_first(atom: Expr) -> tuple[int, int]:
        return min(levels[var] for var in atom.vars), -digit_of(atom)[1]

    order = sorted(digits, key=outermost_first)
    return IndexMap(variables, tuple((flat // digits[atom] % (atom.hi + 1)).expr for atom in order))
