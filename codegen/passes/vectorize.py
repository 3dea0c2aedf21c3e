"""Cuts each vectorized loop into machine vectors and a tail, and turns their bodies into vector statements."""

from __future__ import annotations

from dataclasses import replace

from tir.codegen.passes.nests import (
    BORDER,
    MASKED,
    data_types,
    each_loop,
    eager_args,
    eager_loads,
    has_masks,
    has_math,
    is_innermost,
    is_lazy,
    is_zero,
    lanes_for,
    loads,
    on_loops,
    place,
)
from tir.codegen.passes.rebuild import Rebuilder, both, counter, decided, guarded, over, tightened
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.dtype import BOOL, INDEX, INT32, dtype_of
from tir.ir.expr import COMPARISONS, FALSE, TRUE, ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import Linear, at_least_zero, constant, linear, slack
from tir.ir.stmt import Body, For, If, Let, LoopKind, Stmt, Store
from tir.ir.visit import loaded_buffers, map_bodies, map_exprs, own_exprs, postorder, rewrite, stored_buffers, walk

_NARROWEST_REGISTER = 16  # Bytes.
_RECURSION_DEPTH = 40


@on_loops
def vectorize(body: Body, target: Target) -> Body:
    written = {buffer for stmt in body for buffer in stored_buffers(stmt)}

    def vectorized(loop: For) -> Body:
        if loop.kind is not LoopKind.VECTORIZED or not _is_straight(loop):
            return tightened(map_bodies(loop, lambda inner: each_loop(inner, vectorized)))
        loop = replace(loop, body=_forwarded(loop.body))
        if not _overlaps_tail(loop, target):
            return _in_vectors(loop, target, written)
        whole, tail = split_tail(loop, target)
        return each_loop(over(loop, linear(loop.start), whole) + tail, vectorized)

    return each_loop(body, vectorized)


def _is_straight(loop: For) -> bool:
    scalar = all(dtype.lanes == 1 for dtype in data_types(loop))
    return scalar and is_innermost(loop) and all(isinstance(stmt, Store | Let | If) for stmt in walk(*loop.body))


def _forwarded(body: Body) -> Body:
    """A value that is stored and then loaded gets a name. A load cannot take its lanes from a masked store."""
    last_store = {buffer: number for number, stmt in enumerate(body) for buffer in stored_buffers(stmt)}
    last_load = {load: number for number, stmt in enumerate(body) for load in loads(stmt)}
    names: dict[Expr, Var] = {}
    result: list[Stmt] = []
    for number, stmt in enumerate(body):
        if not names.keys().isdisjoint(loads(stmt)):
            (stmt,) = map_exprs((stmt,), lambda expr: rewrite(expr, names.get, lambda e: e.has_load))
        if (
            isinstance(stmt, Store)
            and last_store[stmt.buffer] == number < last_load.get(place(stmt), 0)
            and stmt.value.args
            and not any(index.has_load for index in stmt.indices)
        ):
            var = names[place(stmt)] = Var(stmt.buffer.name.lower(), stmt.value.dtype)
            result.append(Let(var, stmt.value))
            stmt = replace(stmt, value=var)
        result.append(stmt)
    return tuple(result)


def split_tail(loop: For, target: Target) -> tuple[Linear, Body]:
    """How many iterations fill whole vectors, and a vectorized loop over the others."""
    lanes, start = lanes_for(loop, target), linear(loop.start)
    extent = linear(loop.extent)
    extent = extent if is_zero(extent % lanes) else linear(build.maximum(loop.extent, 0))
    whole, left = extent // lanes * lanes, extent % lanes
    tail = over(loop, start + whole, left)
    if _overlaps_tail(loop, target):
        last = guarded(at_least_zero(left - 1), over(loop, start + extent - lanes, constant(lanes)))
        tail = guarded(at_least_zero(extent - lanes), last, tail)
    return whole, tail


def _overlaps_tail(loop: For, target: Target) -> bool:
    """Where a long tail would be scalar, one more vector ends at the end, and stores some values a second time."""
    lanes, written = lanes_for(loop, target), stored_buffers(loop).keys()
    if has_masks(loop, target) or lanes < 8 or loop.extent.hi < 4 * lanes or is_zero(linear(loop.extent) % lanes):
        return False
    return written.isdisjoint(loaded_buffers(loop))


def _in_vectors(loop: For, target: Target, written: set[Buffer]) -> Body:
    lanes, start, extent = lanes_for(loop, target), linear(loop.start), linear(loop.extent)
    width = target.vector_bytes // lanes
    if isinstance(given := loop.annotations.get(MASKED), int):
        lanes = given
    masks = has_masks(loop, target)

    def vectors(count: Linear, first: Linear, lanes: int, active: Linear | None = None) -> Body:
        """`active` is how many iterations there are from `first` on, where the last vector may have fewer."""
        if count.hi <= 0:
            return ()
        var = counter(loop.var.name, ZERO, count.expr)
        offset = linear(var) * lanes if count.hi > 1 else constant(0)
        widener = _Widener(loop.var, first + offset, lanes, width, written)
        body = widener.whole_body(loop.body, TRUE if active is None else widener.below(active - offset))
        exists = (count if active is None else active) - 1
        return (For(var, count.expr, body),) if count.hi > 1 else guarded(at_least_zero(exists), body)

    def tail(first: Linear, left: Linear) -> Body:
        """Fewer iterations than one vector has."""
        if left.hi <= 0:
            return ()
        fewest = 1 << (left.hi - 1).bit_length()
        # A second width would need its own broadcasts in a tile, and its own copy of a math function.
        alike = extent.hi > lanes and ((left.hi > 2 and extent.hi <= 4 * lanes) or has_math(loop))
        if masks and (alike or MASKED in loop.annotations):
            return guarded(at_least_zero(left - 1), vectors(constant(1), first, lanes, left))
        if not left.terms and left.const == fewest > 1:
            return vectors(constant(1), first, fewest)
        if masks and left.hi > 1:
            fewest = max(fewest, _NARROWEST_REGISTER // width) if not left.terms else lanes
            return guarded(at_least_zero(left - 1), vectors(constant(1), first, fewest, left))
        if not left.terms and left.const > 4:
            return vectors(constant(1), first, fewest // 2) + tail(first + fewest // 2, left - fewest // 2)
        return over(replace(loop, kind=LoopKind.SERIAL, annotations={}), first, left)

    if (
        extent.terms
        and not is_zero(extent % lanes)
        and masks
        and (BORDER in loop.annotations or extent.hi <= 4 * lanes)
    ):
        return vectors((extent + (lanes - 1)) // lanes, start, lanes, extent)
    extent = linear(build.maximum(loop.extent, 0)) if not is_zero(extent % lanes) else extent
    whole = extent // lanes
    return vectors(whole, start, lanes) + tail(start + whole * lanes, extent % lanes)


class _Widener:
    """Makes the vector form of a loop's body, for the iterations from `first` on.

    What all lanes share stays scalar. A mask says which lanes run; at least one does, until a branch is met.
    """

    def __init__(self, var: Var, first: Linear, lanes: int, width: int, written: set[Buffer]) -> None:
        self._lanes, self._lane = lanes, Var("lane", INDEX, 0, lanes - 1)
        self._mask_type = dtype_of(f"int{8 * width}")
        self._shifted = Rebuilder({var: (first + linear(self._lane)).expr})
        self._var, self._written = var, written
        self._lets: dict[Var, Expr] = {}
        self._known: dict[tuple[Expr, Expr], Expr] = {}
        self._needed: dict[Load, Expr] = {}  # What each iteration touches anyway needs no mask but the loop's.
        self._never_empty: set[Expr] = {TRUE}

    def below(self, limit: Linear) -> Expr:
        """The mask of the lanes below `limit`, which is positive."""
        mask = self._where(limit - linear(self._lane) - 1)
        self._never_empty.add(mask)
        return mask

    def _where(self, form: Linear) -> Expr:
        """The mask of `form >= 0`, which is affine in the lane."""
        c, rest = form.terms[self._lane], form.partition((self._lane,))[1]
        edge = -(rest // c) if c > 0 else rest // -c + 1
        clamped = linear(build.maximum(build.minimum(edge.expr, self._lanes), 0)).expr
        numbers = build.ramp(Const(0, self._mask_type), Const(1, self._mask_type), self._lanes)
        limit = build.cast(self._mask_type, clamped)
        return decided(build.le(limit, numbers) if c > 0 else build.lt(numbers, limit))

    def whole_body(self, body: Body, mask: Expr) -> Body:
        plain = [expr for stmt in body for expr in own_exprs(stmt)]
        self._needed = dict.fromkeys(eager_loads(plain) + [place(s) for s in body if isinstance(s, Store)], mask)
        return self.body(body, mask)

    def body(self, body: Body, mask: Expr) -> Body:
        return () if mask is FALSE else tuple(new for stmt in body for new in self._stmt(stmt, mask))

    def _stmt(self, stmt: Stmt, mask: Expr) -> Body:
        if isinstance(stmt, Let):
            value = self._expr(stmt.value, mask)
            var = self._lets[stmt.var] = Var(stmt.var.name, value.dtype, value.lo, value.hi)
            return (Let(var, value),)
        if isinstance(stmt, Store):
            indices = self._spread(tuple(self._expr(index, mask) for index in stmt.indices))
            store = Store(stmt.buffer, indices, build.broadcast(self._expr(stmt.value, mask), self._lanes))
            return guarded(self._mask(mask), (store,))
        assert isinstance(stmt, If)
        shared, rest = self._shared_part(stmt.condition)
        if shared is not TRUE and rest is not TRUE and not stmt.orelse:
            return guarded(shared, self._stmt(If(rest, stmt.body), mask))
        condition = self._expr(stmt.condition, mask)
        if condition.dtype.lanes == 1:
            return guarded(condition, self.body(stmt.body, mask), self.body(stmt.orelse, mask))
        lets: Body = ()
        if condition.has_load:  # The branches may overwrite what it loads.
            lets = (Let(var := Var("taken", condition.dtype), condition),)
            condition = var
        orelse = self.body(stmt.orelse, both(mask, build.negate(condition)))
        return lets + self.body(stmt.body, both(mask, condition)) + orelse

    def _shared_part(self, condition: Expr) -> tuple[Expr, Expr]:
        """(the conjuncts on which all lanes agree, the others)."""
        parts = build.conjuncts(condition)
        shared = [part for part in parts if not part.has_load and self._expr(part, TRUE) is part]
        return build.all_of(shared), build.all_of(part for part in parts if part not in shared)

    def _mask(self, mask: Expr) -> Expr:
        return mask if isinstance(mask, Const) else build.broadcast(mask, self._lanes)

    def _spread(self, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        if any(index.dtype.lanes > 1 for index in indices):
            return indices
        return (*indices[:-1], build.ramp(indices[-1], ZERO, self._lanes))

    def _expr(self, expr: Expr, mask: Expr) -> Expr:
        if not expr.has_load:
            if self._var not in expr.vars and self._lets.keys().isdisjoint(expr.vars):
                return expr
            mask = TRUE
        known = self._known.get((expr, mask))
        if known is None:
            if expr.depth > _RECURSION_DEPTH:
                self._from_the_leaves(expr, mask)
            known = self._known[expr, mask] = self._node(expr, mask)
        return known

    def _from_the_leaves(self, expr: Expr, mask: Expr) -> None:
        """Widens the operands of a deep expression, so that recursion soon meets known ones."""

        def is_new(node: Expr) -> bool:
            known = (node, mask if node.has_load else TRUE) in self._known
            return not known and node.depth > _RECURSION_DEPTH // 2 and not is_lazy(node) and node.dtype is not INDEX

        for node in postorder(*eager_args(expr), enter=is_new):
            self._expr(node, mask)

    def _node(self, expr: Expr, mask: Expr) -> Expr:
        if expr in self._lets:
            return self._lets[expr]
        is_pure = not expr.has_load and self._lets.keys().isdisjoint(expr.vars)
        if is_pure and expr.dtype is INDEX:
            return self._index(self._shifted.expr(expr))
        if isinstance(expr, Load):
            return self._load(expr, mask)
        assert isinstance(expr, Apply)
        if is_pure and expr.op in COMPARISONS and expr.args[0].dtype is INDEX:
            return self._comparison(self._shifted.expr(expr))
        if is_lazy(expr):
            return self._lazy(expr, mask)
        args = tuple(self._expr(arg, mask) for arg in expr.args)
        if expr.op is Op.CAST and expr.dtype.bits <= 32:
            args = _narrowed(args)
        return build.with_args(expr, args)

    def _index(self, index: Expr) -> Expr:
        """From an index in terms of the lane."""
        if self._lane not in index.vars:
            return index
        if index.dtype is not INDEX:
            if isinstance(index, Apply) and index.op in COMPARISONS and index.args[0].dtype is INDEX:
                return self._comparison(index)
            return build.with_args(index, tuple(map(self._index, index.args)))
        moving, fixed = linear(index).partition((self._lane,))
        result = fixed.expr
        if c := moving.terms.get(self._lane):
            result = build.ramp(result, Const(c), self._lanes)
        for atom, c in moving.terms.items():
            if atom is not self._lane:
                args = tuple(map(self._index, atom.args))
                vector = (
                    build.select(args[0], args[1], args[2])
                    if build.is_op(atom, Op.IF_THEN_ELSE)
                    else build.with_args(atom, args)
                )
                vector = vector if c == 1 else build.mul(vector, c)
                result = vector if result is ZERO else build.add(result, vector)
        return result

    def _comparison(self, test: Expr) -> Expr:
        if self._lane not in test.vars:
            return test
        form = slack(test)
        if form is not None and form.partition((self._lane,))[0].terms.keys() == {self._lane}:
            return self._where(form)
        return build.with_args(test, _narrowed(tuple(map(self._index, test.args))))

    def _load(self, load: Load, mask: Expr) -> Expr:
        mask = mask if any(index.has_load for index in load.indices) else self._needed.get(load, mask)
        indices = tuple(self._expr(index, mask) for index in load.indices)
        vector = Load(load.buffer, indices)
        shared = vector.dtype.lanes == 1
        if mask is TRUE or (shared and mask in self._never_empty):
            return vector
        # Beside a masked store, a thread may be writing the other elements.
        is_settled = shared or load.buffer not in self._written
        if is_settled and all(index.lo >= 0 and index.hi < dim.lo for index, dim in zip(indices, load.buffer.dims)):
            return vector
        if mask.dtype.lanes > 1:
            vector = Load(load.buffer, self._spread(indices))
        return build.select(mask, vector, build.const(0, vector.dtype), Op.IF_THEN_ELSE)

    def _lazy(self, expr: Apply, mask: Expr) -> Expr:
        """An operator that evaluates an operand only if its first says so."""
        shared, rest = self._shared_part(expr.args[0]) if expr.op is Op.IF_THEN_ELSE else (TRUE, TRUE)
        if shared is not TRUE and rest is not TRUE and not expr.args[2].has_load:
            inner = self._expr(build.select(rest, expr.args[1], expr.args[2], expr.op), mask)
            return build.select(shared, inner, self._expr(expr.args[2], mask), expr.op)
        first = self._expr(expr.args[0], mask)
        if expr.op is Op.IF_THEN_ELSE and isinstance(first, Const):
            return self._expr(expr.args[2 - first.lo], mask)
        if expr.op is Op.IF_THEN_ELSE and first.dtype.lanes == 1:
            return build.select(first, self._expr(expr.args[1], mask), self._expr(expr.args[2], mask), expr.op)
        if expr.op is Op.AND:
            return FALSE if first is FALSE else both(first, self._expr(expr.args[1], both(mask, first)))
        if expr.op is Op.OR:
            if isinstance(first, Const):
                return first if first.lo else self._expr(expr.args[1], mask)
            return build.binary(Op.OR, first, self._expr(expr.args[1], both(mask, build.negate(first))))
        taken = both(mask, first)
        a = self._expr(expr.args[1], taken)
        b = self._expr(expr.args[2], both(mask, build.negate(first)))
        if build.is_op(a, Op.IF_THEN_ELSE) and a.args[0] is taken and isinstance(expr.args[1], Load):
            return build.select(a.args[0], a.args[1], b, Op.IF_THEN_ELSE)
        return build.select(first, a, b)


def _narrowed(values: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Vectors of indices as int32, which takes half the registers, if every step of the arithmetic fits."""
    nodes = postorder(*values, enter=lambda e: e.dtype.lanes > 1)
    plain = all(e.dtype.kind == "index" and isinstance(e, Apply) and e.op is not Op.CAST for e in nodes)
    if (
        not nodes
        or not plain
        or not all(build.fits(e, INT32) for node in (*values, *nodes) for e in (node, *node.args))
    ):
        return values
    known: dict[Expr, Expr] = {}
    for node in nodes:
        assert isinstance(node, Apply)
        args = tuple(known.get(arg) or (arg if arg.dtype is BOOL else build.cast(INT32, arg)) for arg in node.args)
        known[node] = Apply(node.op, args, INT32.with_lanes(node.dtype.lanes))
    return tuple(known.get(value) or build.cast(INT32, value) for value in values)
