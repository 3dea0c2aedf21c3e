"""A program as a graph of stages over integer boxes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tir.analysis.algebra import reduction_of, stored_values, updates_commute
from tir.analysis.answers import PROVED
from tir.analysis.stages import outer_variables, stage_of
from tir.codegen.passes.dots import narrow_factors, terms_in_a_word
from tir.codegen.target import Target
from tir.ir import build
from tir.ir.expr import COMPARISONS, LIBRARY_MATH, TRUE, ZERO, Apply, Buffer, Const, Expr, Load, Op, Var
from tir.ir.index import linear
from tir.ir.stmt import AxisKind, Block, For, Func, If, Let, LoopKind, Stmt, Store
from tir.ir.visit import loaded_buffers, loads_in, own_exprs, postorder, stored_buffers, substitute, walk
from tir.search.accesses import Array, Extents, Uses, along, is_clamp, summary, united

# Vector instructions, where an operator takes more than one.
_INSTRUCTIONS = {
    **dict.fromkeys((Op.MIN, Op.MAX, Op.CAST), 2),
    **dict.fromkeys((Op.DIV, Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD), 6),
    **dict.fromkeys((Op.SQRT, Op.RSQRT), 12),
    **dict.fromkeys((Op.EXP, Op.LOG), 16),
    **dict.fromkeys((Op.TANH, Op.SIGMOID, Op.ERF), 26),
    **dict.fromkeys((Op.SIN, Op.COS, Op.POW), 40),
    **dict.fromkeys(LIBRARY_MATH, 400),
}
_FEW_PHASES = 4  # As in `x % 2`.
_LEAST_REUSE = 8  # Of an operand's elements, for a copy of it to be considered.


class Cut(NamedTuple):
    """A loop over pieces of `size` along an axis. It is left out where one piece covers the box."""

    axis: int
    size: int


@dataclass(eq=False)
class Stage:
    """A block under a perfect nest of plain loops, or a copy of an operand that the search may make."""

    name: str
    block: Block | None
    extents: Extents
    serial: tuple[int, ...]  # The axes whose iterations depend on each other, outermost first.
    reads: dict[Array, Uses]
    writes: dict[Array, Uses]
    multiplies: float = 0  # Vector instructions for one point,
    operations: float = 0  # and the others but for loads and stores.
    guards: int = 0  # Tests and clamps of indices.
    guarded: frozenset[int] = frozenset()  # The axes in those.
    widest: int = 1  # Bytes.
    nodes: int = 1  # Of its formula, counted as a tree.
    mentions: Counter[Array] = field(default_factory=Counter)  # How often that tree loads each array.
    loop_axes: tuple[int, ...] = ()  # The axis of each loop.
    dim_of: tuple[int, ...] = ()  # The dimension of its arrays that each axis indexes, or -1.
    reorderable: bool = False  # Its serial axes are those of a reduction whose terms may come in any order.
    is_plain_reduction: bool = False  # Also, it joins them with one operator.
    word: Cut | None = None  # The terms that lowering takes in one instruction, if it takes several.
    movable: bool = False
    partner: Stage | None = None  # For an output: a later one of the same shape, whose loops it may share.
    inlinable: bool = False
    copies: tuple[Stage, Buffer] | None = None  # For a copy: whose operand, and which.

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.extents)) if axis not in self.serial]

    def axis_name(self, axis: int) -> str:
        return self.block.axes[axis].var.name if self.block else f"v{axis}"

    @property
    def points(self) -> int:
        return prod(self.extents)


class Pipeline:
    """`stages` are in the order of their decisions, consumers first. `others` are the nests that keep their loops."""

    def __init__(self, func: Func, sizes: Mapping[Var, int], target: Target, keep: Sequence[Stmt] = ()) -> None:
        self.func, self._sizes = func, {var: Const(value) for var, value in sizes.items()}
        self._target = target
        self._arrays: dict[Buffer, Array] = {}
        self.stages: list[Stage] = []
        self.others: list[Stmt] = []
        body = func.root.body
        nests = [None if stmt in keep else _plain_nest(stmt, func) for stmt in body]
        writers = Counter(buffer for stmt in body for buffer in stored_buffers(stmt))
        written_later: set[Buffer] = set()
        read_by_stages: set[Buffer] = set()
        pinned = set(func.buffers)
        for number, (stmt, nest) in reversed(list(enumerate(zip(body, nests)))):
            made, used = stored_buffers(stmt).keys(), loaded_buffers(stmt).keys()
            if nest is None:
                self.others.insert(0, stmt)
                pinned.update(used)
            else:
                stage = self._stage(*nest)
                read_before = any(b in loaded_buffers(earlier) for earlier in body[:number] for b in made)
                alone = all(writers[b] == 1 and b in read_by_stages and b not in pinned for b in made)
                if not stage.serial and stage.dim_of and not alone:
                    stage.partner = next((s for s in self.stages if _may_lead(s, stage)), None)
                stage.movable &= alone and not read_before and written_later.isdisjoint(used)
                stage.inlinable &= stage.movable
                self.stages.append(stage)
                self.stages += [
                    self._copy(stage, b) for b in used if b not in made and self._may_gain_from_copy(stage, b)
                ]
                read_by_stages.update(used)
            written_later.update(made)
        self.producer = {array: n for n, stage in enumerate(self.stages) for array in stage.writes if stage.movable}

    def value(self, expr: Expr) -> int:
        """An extent at the estimated sizes."""
        return min(linear(substitute(expr, self._sizes)).hi, 1 << 40)

    def array(self, buffer: Buffer) -> Array:
        if buffer not in self._arrays:
            shape = tuple(max(self.value(dim), 1) for dim in buffer.dims)
            self._arrays[buffer] = Array(buffer.name, shape, buffer.dtype.bytes, buffer in self.func.params)
        return self._arrays[buffer]

    def _stage(self, loops: list[For], block: Block) -> Stage:
        axes = {axis.var: n for n, axis in enumerate(block.axes)}
        by_loop = {axis.binding: n for n, axis in enumerate(block.axes)}
        loop_axes = tuple(by_loop[loop.var] for loop in loops)
        statements = list(walk(*block.body))
        exprs = [expr for stmt in statements for expr in own_exprs(stmt)]
        stores = [Load(stmt.buffer, stmt.indices) for stmt in statements if isinstance(stmt, Store)]
        loads = [load for load in loads_in(*exprs) if load not in stores]
        places = [[linear(index).as_atom() for index in store.indices] for store in stores]
        free = _free_axes(block, stores, loads)
        stage = Stage(
            block.name,
            block,
            tuple(max(self.value(axis.extent), 1) for axis in block.axes),
            tuple(n for n in loop_axes if block.axes[n].var not in free),
            self._uses(loads, axes),
            self._uses(stores, axes),
            loop_axes=loop_axes,
        )
        _count_operations(stage, exprs, stores, axes)
        stage.mentions = Counter({self.array(buffer): count for buffer, count in _mentions(exprs).items()})
        reduce = {axis.var for axis in block.axes_of(AxisKind.REDUCE)}
        reduction = reduction_of(block)
        stage.reorderable = bool(reduction) and reduce == axes.keys() - free and updates_commute(block) is PROVED
        stage.is_plain_reduction = stage.reorderable and bool(reduction and reduction.operator)
        if stage.is_plain_reduction and stage.serial and isinstance(update := block.body[0], Store):
            axis = max(reversed(stage.serial), key=lambda axis: stage.extents[axis])
            if 1 < (count := terms_in_a_word(narrow_factors(update), self._target)) <= stage.extents[axis]:
                stage.word, stage.operations = Cut(axis, count), not self._target.has_dot_products
        if all(place == places[0] for place in places) and Counter(places[0]) == Counter(axes.keys() - reduce):
            stage.dim_of = tuple(places[0].index(var) if var in places[0] else -1 for var in axes)
            stage.movable = stage_of(block).pure is PROVED
            stage.inlinable = not block.init and not reduce and len(stored_values(block.body) or ()) == 1
        return stage

    def _uses(self, accesses: list[Load], axes: dict[Var, int]) -> dict[Array, Uses]:
        result: dict[Array, Uses] = {}
        for access in accesses:
            array = self.array(access.buffer)
            indices = [substitute(index, self._sizes) for index in access.indices]
            parts = [summary(index, axes, extent) for index, extent in zip(indices, array.shape)]
            pattern, offsets = tuple(form for form, _ in parts), tuple(offset for _, offset in parts)
            result[array] = united(result.get(array, {}), {pattern: frozenset([offsets])})
        return result

    def _may_gain_from_copy(self, stage: Stage, buffer: Buffer) -> bool:
        uses = stage.reads.get(self.array(buffer), {})
        if not stage.serial or not stage.dim_of or len(uses) != 1 or len(buffer.dims) < 2:
            return False
        (pattern,) = uses
        unused = [stage.extents[axis] for axis in stage.free if not any(form.step(axis) for form in pattern)]
        if not stage.reorderable and pattern[-1].uses(stage.serial[-1]):  # Only a transposed copy gives it vectors.
            return True
        varies = any(form.uses(axis) for form in pattern for axis in stage.free)
        return prod(unused) >= _LEAST_REUSE and varies and all(form.spread < _FEW_PHASES for form in pattern)

    def _copy(self, reader: Stage, buffer: Buffer) -> Stage:
        source = self.array(buffer)
        copy = Array(f"{source.name}_local", source.shape, source.item_bytes, False)
        reader.reads = {copy if array is source else array: uses for array, uses in reader.reads.items()}
        reader.mentions[copy] = reader.mentions.pop(source)
        axes = tuple(range(len(source.shape)))
        same: Uses = {tuple(map(along, axes)): frozenset([(0,) * len(axes)])}
        stage = Stage(copy.name, None, source.shape, (), {source: same}, {copy: same}, widest=source.item_bytes)
        stage.mentions[source], stage.loop_axes, stage.dim_of = 1, axes, axes
        stage.movable, stage.inlinable, stage.copies = True, True, (reader, buffer)
        return stage


def _may_lead(leader: Stage, follower: Stage) -> bool:
    return not leader.movable and not leader.serial and leader.extents == follower.extents


def _plain_nest(stmt: Stmt, func: Func) -> tuple[list[For], Block] | None:
    """The loops and the block of a nest that no step has touched: one plain loop for each axis."""
    loops: list[For] = []
    while isinstance(stmt, For) and len(stmt.body) == 1:
        loops.append(stmt)
        stmt = stmt.body[0]
    if not isinstance(stmt, Block) or stmt.predicate is not TRUE or stmt.allocs or stmt.storage:
        return None
    if any(loop.kind is not LoopKind.SERIAL or loop.annotations or loop.start is not ZERO for loop in loops):
        return None
    if any(not loop.extent.vars <= set(func.sizes) or loop.extent.has_load or loop.extent.hi < 1 for loop in loops):
        return None
    if len(stmt.axes) != len(loops) or {(a.binding, a.extent) for a in stmt.axes} != {(k.var, k.extent) for k in loops}:
        return None
    straight = all(isinstance(inner, Store | Let | If) for inner in walk(*stmt.init, *stmt.body))
    stores = any(isinstance(inner, Store) for inner in walk(*stmt.body))
    return (loops, stmt) if straight and stores and outer_variables(stmt).isdisjoint(k.var for k in loops) else None


def _free_axes(block: Block, stores: list[Load], loads: list[Load]) -> set[Var]:
    """The axes whose iterations touch different elements of all that the block writes."""
    spatial = {axis.var for axis in block.axes_of(AxisKind.SPATIAL)}
    if stage_of(block).independent is PROVED:
        return spatial
    for buffer in stored_buffers(block):
        dims = zip(*[access.indices for access in stores + loads if access.buffer is buffer])
        spatial &= {linear(indices[0]).as_atom() for indices in dims if len(set(indices)) == 1}
    return spatial


def _count_operations(stage: Stage, exprs: list[Expr], stores: list[Load], axes: dict[Var, int]) -> None:
    nodes = postorder(*exprs)
    data = [node for node in (*nodes, *stores) if node.dtype.kind not in ("index", "bool")]
    stage.widest = max([max(e.dtype.bytes, 4) if e.dtype.is_float else e.dtype.bytes for e in data], default=1)
    stage.nodes = sum(expr.nodes for expr in exprs)
    for node in nodes:
        if not isinstance(node, Apply):
            continue
        if node.has_load or node.dtype.kind not in ("index", "bool"):
            fused = (
                node.op in (Op.ADD, Op.SUB) and node.dtype.is_float and any(build.is_op(a, Op.MUL) for a in node.args)
            )
            padding = node.op is Op.IF_THEN_ELSE and not node.args[0].has_load
            count = 0 if fused or padding else _INSTRUCTIONS.get(node.op, 1)
            count *= 2 if count > 12 and node.dtype.bits == 64 else 1  # Its polynomial is twice as long.
            multiplies = count if node.op is Op.MUL else count / 2 if count > 2 else 0
            stage.multiplies += multiplies
            stage.operations += count - multiplies
        elif is_clamp(node) or node.op in COMPARISONS:
            stage.guards += 1
            stage.guarded |= {axes[var] for var in node.vars if var in axes}


def _mentions(exprs: list[Expr]) -> Counter[Buffer]:
    paths = Counter(exprs)
    result = Counter[Buffer]()
    for node in reversed(postorder(*exprs)):
        for arg in node.args:
            paths[arg] += paths[node]
        if isinstance(node, Load):
            result[node.buffer] += paths[node]
    return result
