"""Takes a sum of products of narrow integers four or two terms at a time, from operands that are packed in words."""

from __future__ import annotations

from dataclasses import replace

from tir.analysis.strides import step
from tir.codegen.passes.effort import unless_small
from tir.codegen.passes.nests import loads, nested, only_store, perfect_nest, place, usual_extent
from tir.codegen.passes.packing import Site, with_copies
from tir.codegen.passes.rebuild import Rebuilder, counter, over
from tir.codegen.passes.shuffles import tail_length
from tir.codegen.passes.words import Dot, field_type, fields_of, without_casts, word_of
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import INT32
from tir.ir.expr import ONE, ZERO, Const, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import Body, For, LoopKind, Stmt, Store
from tir.ir.visit import loads_in, map_own_exprs, own_exprs, rewrite, transform

# Flipping them makes signed bytes unsigned, and unsigned ones signed. Either way it adds the value of these bytes.
_TOP_BITS = word_of([Const(128, INT32)] * 4)
_LARGEST_TERM = 400  # Nodes.
_LEAST_SHARE = 0.6  # Of the terms, that must fill whole words.


def narrow_factors(store: Store) -> tuple[Expr, ...]:
    """The two factors, if a store adds to an int32 element a product of values that fit in 16 bits."""
    if store.value.dtype is not INT32 or not build.is_op(store.value, Op.ADD) or place(store) not in store.value.args:
        return ()
    term = store.value.args[store.value.args[0] is place(store)]
    if build.is_op(term, Op.CAST) and (term.args[0].lo, term.args[0].hi) != (
        term.args[0].dtype.lo,
        term.args[0].dtype.hi,
    ):
        term = term.args[0]  # A narrower product that cannot wrap.
    if not build.is_op(term, Op.MUL) or term.nodes > _LARGEST_TERM:
        return ()
    if any(load.buffer is store.buffer for load in loads_in(term, *store.indices)):
        return ()
    narrow = all(factor.has_load and build.fits(factor, field_type(2, signed=True)) for factor in term.args)
    return tuple(build.cast(INT32, factor) for factor in term.args) if narrow else ()


def terms_in_a_word(factors: tuple[Expr, ...], target: Target) -> int:
    if not factors or not target.is_x86:
        return 1
    are_bytes = all(any(build.fits(f, field_type(4, signed)) for signed in (False, True)) for f in factors)
    return 4 if are_bytes and target.has_dot_products else 2


@unless_small
def group_products(body: Body, target: Target) -> Body:
    return with_copies(body, target, _grouped) if target.is_x86 else body


def _grouped(top: For, site: Site) -> Body | None:
    nest = perfect_nest(top)
    store, names = only_store(top), {loop.var for loop in nest}
    if not store or top.var in place(store).vars:
        return None
    factors = narrow_factors(store)
    count = terms_in_a_word(factors, site.target)
    if count == 1 or any(loop.kind is LoopKind.PARALLEL for loop in nest) or not site.can_allocate(nest):
        return None
    if any(bound.has_load or not names.isdisjoint(bound.vars) for loop in nest for bound in own_exprs(loop)):
        return None

    def merit(loop: For) -> tuple[float, int]:
        terms = max(usual_extent(loop), 1)
        return round(terms // count * count / terms, 1), sum(_runs_along(factor, loop.var) for factor in factors)

    axis = max([loop for loop in reversed(nest) if loop.var not in place(store).vars], key=merit)
    if merit(axis)[0] < _LEAST_SHARE:
        return None
    start, extent = linear(axis.start), linear(build.maximum(axis.extent, 0))
    whole = (extent // count).expr
    words = For(counter(axis.var.name, ZERO, whole), whole, axis.body, annotations=axis.annotations)
    inner = [words if loop is axis else loop for loop in nest]
    terms = [Rebuilder({axis.var: (start + linear(words.var) * count + n).expr}) for n in range(count)]
    operands = [_Operand(factor, axis.var, terms, words.var, site.entering(inner)) for factor in factors]
    if all(operand.depth is None and not operand.is_dense for operand in operands):
        return None  # Joining both factors takes longer than it saves.
    rest = nested(nest[: nest.index(axis)], over(axis, start + extent // count * count, extent % count))
    return tuple(new for stmt in _in_words(store, inner, operands, count) + rest for new in Rebuilder().stmt(stmt))


def _runs_along(factor: Expr, var: Var, stride: int = 1) -> bool:
    """Is it a load that `var` moves along a row? Padding around it does not count."""
    load = without_casts(factor)
    load = without_casts(load.args[1]) if build.is_op(load, Op.IF_THEN_ELSE) and var not in load.args[0].vars else load
    if not isinstance(load, Load) or not load.indices or any(var in index.vars for index in load.indices[:-1]):
        return False
    return step(linear(load.indices[-1]), var) == stride


class _Operand:
    """A factor, as a word for each value of `words`. Each of `terms` puts one value of `axis` into an expression."""

    def __init__(self, factor: Expr, axis: Var, terms: list[Rebuilder], words: Var, site: Site) -> None:
        self.factor, self.site, self._axis, self._terms, self.words = factor, site, axis, terms, words
        self.name, self._word, last = loads_in(factor)[0].buffer.name, self._joined(factor), site.loops[-1]
        self._lanes = last.var if last.kind is LoopKind.VECTORIZED and last.var in factor.vars else None
        lanes_follow = self._lanes in (None, axis) or _runs_along(factor, last.var, len(terms))
        self.is_dense = _runs_along(factor, axis) and lanes_follow
        self.depth = site.depth_of_copy(self._word, modest=False)
        is_ready = self.is_dense and loads_in(factor)[0].dtype.bytes * len(terms) == 4
        self.is_packed = self.depth is not None and not is_ready

    def _joined(self, value: Expr) -> Expr:
        inner = without_casts(value)
        is_padded = build.is_op(inner, Op.IF_THEN_ELSE) and inner.dtype.is_integer and value is build.cast(INT32, inner)
        if is_padded and self._axis not in inner.args[0].vars:  # Then one test serves the word.
            a, b = (self._joined(build.cast(INT32, side)) for side in inner.args[1:])
            return build.select(inner.args[0], a, b, Op.IF_THEN_ELSE)
        return word_of([term.expr(value) for term in self._terms])

    def word(self, flipped: bool = False) -> Expr:
        word = build.binary(Op.BIT_XOR, self._word, _TOP_BITS) if flipped else self._word
        if self.depth is None or not self.is_packed:
            return word
        rows = [loop.var for loop in reversed(self.site.loops) if _runs_along(self.factor, loop.var)]
        first = next(iter(rows), self.words)
        last = self._lanes or first
        if last is not first and (rows or _runs_along(self.factor, self._axis)):  # Whole words transpose quickly.
            word = self.site.copy(f"{self.name}_joined", word, self.depth, first)
        return self.site.copy(f"{self.name}_words", word, self.depth, last)


def _in_words(store: Store, nest: list[For], operands: list[_Operand], count: int) -> Body:
    """The instruction takes unsigned bytes times signed ones. Of two that are alike one is flipped, and made up for."""

    def update(op: Op, value: Expr) -> Body:
        return (replace(store, value=build.binary(op, place(store), value)),)

    a, b = sorted(operands, key=lambda operand: (operand.factor.lo < 0, -operand.factor.hi))
    if count == 2 or (a.factor.lo >= 0 and build.fits(b.factor, field_type(4, signed=True))):
        return nested(nest, update(Op.ADD, Dot(a.word(), b.word(), count).expr))
    flipped, kept = sorted(operands, key=lambda operand: (not operand.is_packed, operand.site.reuse(operand.factor)))
    is_signed, other = a.factor.lo < 0, kept.word()
    dot, excess = (Dot(w, other, 4) if is_signed else Dot(other, w, 4) for w in (flipped.word(True), _TOP_BITS))
    terms = [loop for loop in nest if loop.var not in place(store).vars]
    depth = len(kept.site.fronts) - 1 if kept.depth is None else kept.depth
    total = kept.site.total(
        f"{kept.name}_excess", excess.expr, depth, sorted(terms, key=lambda loop: loop.var is kept.words)
    )
    spatial = [loop for loop in nest if loop not in terms]
    return nested(spatial, update(Op.SUB, total)) + nested(nest, update(Op.ADD, dot.expr))


@unless_small
def load_words(body: Body, target: Target) -> Body:
    """A word whose fields are neighbours in memory is one load."""

    def rule(stmt: Stmt) -> Stmt:
        return map_own_exprs(stmt, lambda expr: rewrite(expr, _loaded_whole, lambda node: node.has_load))

    return transform(body, rule, lambda stmt: any(load.dtype.bytes < 4 for load in loads(stmt)))


def _loaded_whole(word: Expr) -> Expr | None:
    if not (fields := fields_of(word)):
        return None
    count, lanes, first = len(fields), word.dtype.lanes, fields[0]
    mask = first.args[0] if build.is_op(first, Op.IF_THEN_ELSE) else None
    load = first.args[1] if mask else first
    if not isinstance(load, Load) or not load.indices or any(index.dtype.lanes > 1 for index in load.indices[:-1]):
        return None
    *outer, last = load.indices
    if lanes > 1 and not (build.is_op(last, Op.RAMP) and last.args[1] is Const(count)):
        return None

    def run(offset: int, stride: Expr, lanes: int, mask: Expr | None) -> Expr:
        start = linear(last.args[0] if word.dtype.lanes > 1 else last) + offset
        value = Load(load.buffer, (*outer, build.ramp(start.expr, stride, lanes)))
        return build.select(mask, value, build.const(0, value.dtype), Op.IF_THEN_ELSE) if mask else value

    if fields != [run(n, Const(count), lanes, mask) for n in range(count)]:
        return None
    if mask and not (mask := _repeated(mask, count)):
        return None
    return build.reinterpret(word.dtype, build.cast(field_type(count), run(0, ONE, lanes * count, mask)))


def _repeated(mask: Expr, count: int) -> Expr | None:
    """The mask of a tail, with each lane `count` times."""
    limit, lanes, narrow = tail_length(mask), mask.dtype.lanes, field_type(count, signed=True)
    if limit is None:
        return None
    fields = build.ramp(Const(0, narrow), Const(1, narrow), lanes * count)
    return build.lt(fields, build.cast(narrow, build.mul(limit, Const(count, limit.dtype))))
