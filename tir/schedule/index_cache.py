"""Works a block's index arithmetic out beforehand, into tables."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tir.ir import build
from tir.ir.dtype import INDEX, INT32, INT64
from tir.ir.errors import ScheduleError
from tir.ir.expr import Apply, Buffer, Expr, Load, Op, Var
from tir.ir.index import simplify
from tir.ir.stmt import AxisKind, Block, Body, For, Func, If, Stmt, Store, loop_var
from tir.ir.visit import clone, postorder, substitute_in, transform, walk
from tir.schedule.buffers import scope_name
from tir.schedule.edits import nest, with_allocation
from tir.schedule.gaps import Gap
from tir.schedule.refusal import whole_number
from tir.schedule.reindexing import under_same_loops
from tir.schedule.site import child_blocks, find_block, site_at
from tir.schedule.step import BlockRef


def cache_index(func: Func, block: BlockRef, storage_scope: str, cse_thresh: int = 0) -> tuple[Func, list[BlockRef]]:
    """Fills a table `index_var_<n>` for each largest formula of the axes that is used `cse_thresh` times or more."""
    site = find_block(func, block)
    old = site.node
    action = f"cache the indices of block {old.name}"
    store, *others = [stmt for stmt in walk(*old.body) if not isinstance(stmt, If)] or [old]
    if not site.ancestors or others or not isinstance(store, Store):
        raise ScheduleError(f"cannot {action}: its body must be one store")
    gap = Gap(site.scope, site_at(func, site.position[: len(site.scope.position) + 1]), True)
    sizes, scope = frozenset(func.sizes), scope_name(storage_scope)
    fixed = [axis for axis in old.axes if axis.start.vars | axis.extent.vars <= sizes]
    tables: dict[Expr, Load] = {}
    nests: list[Stmt] = []
    for formula in _repeated(store, {axis.var for axis in fixed}, sizes, whole_number(cse_thresh, "cse_thresh")):
        axes = [axis for var in postorder(formula) for axis in fixed if axis.var is var]
        dtype = formula.dtype if formula.dtype is not INDEX else INT32 if build.fits(formula, INT32) else INT64
        table = Buffer(f"index_var_{len(tables)}", tuple(a.extent for a in axes), dtype, scope)
        indices = tuple(simplify(build.sub(axis.var, axis.start)) for axis in axes)
        spatial = tuple(replace(axis, kind=AxisKind.SPATIAL) for axis in axes)
        fill = Block(f"index_{len(tables)}", spatial, (Store(table, indices, build.cast(dtype, formula)),))
        nests += clone(_in_order_of_use(under_same_loops(fill, site, gap, action)))
        tables[formula] = Load(table, indices)
    if not tables:
        return func, []
    new = replace(store, value=_looked_up(store, tables))
    changed = site.replaced(replace(old, body=transform(old.body, lambda stmt: new if stmt is store else None)))
    first = site_at(changed, gap.position)
    after = with_allocation(
        first.replaced(*nests, first.node), site.scope.node.id, *[t.buffer for t in tables.values()]
    )
    return after, [BlockRef(fill.id) for fill in child_blocks(nests)]


def _in_order_of_use(top: Stmt) -> Body:
    """The loops around a block as `ax<n>`, in the order in which its axes use them, unless one bounds another."""
    loops, (block,) = [stmt for stmt in walk(top) if isinstance(stmt, For)], child_blocks([top])
    if any(loop.var in other.end.vars for loop in loops for other in loops):
        return (top,)
    order = postorder(*[axis.binding for axis in block.axes])
    loops.sort(key=lambda loop: order.index(loop.var))
    names = {loop.var: loop_var(f"ax{n}", loop.extent, loop.start) for n, loop in enumerate(loops)}
    return nest([replace(loop, var=names[loop.var]) for loop in loops], substitute_in((block,), names))


def _repeated(store: Store, axes: set[Var], sizes: frozenset[Var], least: int) -> list[Expr]:
    """Largest first. A formula that is used too seldom passes its uses on to its operands."""

    def eligible(expr: Expr) -> bool:
        return isinstance(expr, Apply) and not expr.has_load and expr.vars <= axes | sizes and bool(expr.vars & axes)

    uses = Counter[Expr]([store.value, *store.indices])
    nodes, chosen = postorder(store.value, *store.indices), set()
    for node in reversed(nodes):
        widens = build.is_op(node, Op.CAST) and node.args[0].dtype is INDEX and node.dtype.is_integer
        if eligible(node) and not widens and uses[node] >= max(least, 1):
            chosen.add(node)
        else:
            for arg in node.args:
                uses[arg] += uses[node]
    return sorted([node for node in postorder(store.value) if node in chosen], key=lambda node: -node.nodes)


def _looked_up(store: Store, tables: dict[Expr, Load]) -> Expr:
    """The value that is stored. A load of the output keeps its indices, so that its dependences stay known."""
    results: dict[Expr, Expr] = {}
    for node in postorder(store.value):
        args = tuple(results[arg] for arg in node.args)
        if node in tables:
            results[node] = build.cast(node.dtype, tables[node])
        elif isinstance(node, Load) and node.buffer is store.buffer:
            results[node] = node
        else:
            results[node] = build.with_args(node, args)
    return results[store.value]
