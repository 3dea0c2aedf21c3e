"""Turns tensors that are defined by formulas into blocks and loops, one nest for each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tir.ir import build
from tir.ir.errors import ProgramError
from tir.ir.expr import ZERO, Buffer, Expr, Load, Op, Var
from tir.ir.printer import identifier
from tir.ir.stmt import Axis, AxisKind, Block, Body, For, Func, Scalar, Stmt, Store, loop_var
from tir.ir.visit import free_vars, loads_in, rewrite


class Index(Var):
    """An index of a formula, over [start, start + extent)."""

    __slots__ = ("extent", "start")

    def __init__(self, name: str, extent: Expr, start: Expr = ZERO) -> None:
        like = loop_var(name, extent, start)
        super().__init__(name, like.dtype, like.lo, like.hi)
        self.start, self.extent = start, extent


class Reduction(Var):
    """Stands in a formula for `term` combined over `axes`."""

    __slots__ = ("axes", "initial", "op", "term")

    def __init__(self, name: str, op: Op, term: Expr, axes: Sequence[Index], initial: Expr) -> None:
        super().__init__(name, term.dtype)
        self.op, self.term, self.axes, self.initial = op, term, tuple(axes), initial


@dataclass(frozen=True, eq=False)
class Defined(Buffer):
    """A buffer whose element at `indices` is `formula`. Without a formula it is an input."""

    indices: tuple[Index, ...] = ()
    formula: Expr | None = None


def _by_age(variables: frozenset[Var]) -> list[Var]:
    return sorted(variables, key=lambda var: var.rank)


def _free_indices(expr: Expr) -> frozenset[Var]:
    found = frozenset[Var]()
    for var in expr.vars:
        if isinstance(var, Reduction):
            inside = [var.term, var.initial, *[bound for axis in var.axes for bound in (axis.start, axis.extent)]]
            found |= frozenset[Var]().union(*map(_free_indices, inside)).difference(var.axes)
        elif isinstance(var, Index):
            found |= {var}
    return found


def defined(name: str, indices: Sequence[Index], formula: Expr) -> Defined:
    """A block holds one reduction and nothing around it, so any other reduction becomes a tensor of its own."""
    for stray in _by_age(_free_indices(formula).difference(indices)):
        raise ProgramError(f"the axis {stray.name} is used outside a reduction over it")
    if isinstance(formula, Reduction):
        if any(axis in indices for axis in formula.axes):
            raise ProgramError("a reduction needs axes from te.reduce_axis, not the indices of its own tensor")
        term, initial = (_reductions_named(part, (*indices, *formula.axes)) for part in (formula.term, formula.initial))
        formula = Reduction(formula.name, formula.op, term, formula.axes, initial)
    else:
        formula = _reductions_named(formula, indices)
    dims = tuple([index.extent for index in indices])
    return Defined(name, dims, formula.dtype, indices=tuple(indices), formula=formula)


def _reductions_named(expr: Expr, outer: Sequence[Index]) -> Expr:
    def load(part: Expr) -> Expr | None:
        if not isinstance(part, Reduction):
            return None
        free = _free_indices(part)
        indices = [index for index in outer if index in free]
        if any(_free_indices(index.start) or _free_indices(index.extent) for index in indices):
            raise ProgramError("an inner reduction cannot use an axis whose bounds vary; compute it as its own tensor")
        return Load(defined(f"?{part.name}", indices, part), tuple([build.sub(i, i.start) for i in indices]))

    return rewrite(expr, load)


def _parts(tensor: Defined) -> list[Expr]:
    formula = tensor.formula
    if isinstance(formula, Reduction):
        return [formula.initial, formula.term, *[e for axis in formula.axes for e in (axis.start, axis.extent)]]
    return [formula] if formula else []


def _producers_first(outputs: Sequence[Defined]) -> list[Defined]:
    done: dict[Defined, None] = {}
    pending = [(tensor, False) for tensor in reversed(outputs)]
    while pending:
        tensor, expanded = pending.pop()
        if expanded:
            done[tensor] = None
        elif tensor not in done:
            used = [load.buffer for load in loads_in(*_parts(tensor)) if isinstance(load.buffer, Defined)]
            pending += [(tensor, True), *[(producer, False) for producer in reversed(used)]]
    return list(done)


def _distinct_names(tensors: Sequence[Defined], held_in: Mapping[Defined, str]) -> Iterator[str]:
    """A name that starts with `?` is only a fallback."""
    uses: dict[str, int] = {}
    for tensor in tensors:
        name = stem = identifier(held_in.get(tensor, tensor.name[1:])) if tensor.name.startswith("?") else tensor.name
        while name in uses:
            uses[stem] += 1
            name = f"{stem}_{uses[stem]}"
        uses[name] = 0
        yield name


def function(name: str, params: Sequence[Defined | Scalar], held_in: Mapping[Defined, str]) -> Func:
    arrays = [param for param in params if isinstance(param, Defined)]
    stages = _producers_first(arrays)
    tensors = list(dict.fromkeys([*arrays, *stages]))
    buffers: dict[Buffer, Buffer] = {
        tensor: Buffer(unique, tensor.dims, tensor.dtype)
        for tensor, unique in zip(tensors, _distinct_names(tensors, held_in))
    }
    temporaries = tensors[len(arrays) :]
    for missing in [tensor for tensor in temporaries if tensor.formula is None]:
        raise ProgramError(f"the placeholder {buffers[missing].name} is used, but is not among the parameters")
    body = tuple([_nest(tensor, tensor.formula, buffers) for tensor in stages if tensor.formula])
    root = Block("root", (), body, allocs=tuple([buffers[tensor] for tensor in temporaries]))
    func = Func(name, tuple([buffers[p] if isinstance(p, Defined) else p for p in params]), root)
    used = free_vars(root).union(*[dim.vars for buffer in root.allocs for dim in buffer.dims])
    for var in _by_age(used.difference(func.sizes, [param.var for param in params if isinstance(param, Scalar)])):
        raise ProgramError(f"{var.name} is used, but is neither a parameter nor in the shape of one")
    return func


def _nest(tensor: Defined, formula: Expr, buffers: Mapping[Buffer, Buffer]) -> Stmt:
    loops: dict[Expr, Var] = {}
    variables: dict[Expr, Var] = {}

    def over(expr: Expr, names: Mapping[Expr, Var]) -> Expr:
        return rewrite(expr, lambda e: Load(buffers[e.buffer], e.args) if isinstance(e, Load) else names.get(e))

    axes = []
    for index in (*tensor.indices, *(formula.axes if isinstance(formula, Reduction) else ())):
        start, extent = over(index.start, loops), over(index.extent, loops)
        loops[index], variables[index] = (loop_var(prefix + index.name, extent, start) for prefix in ("", "v_"))
        kind = AxisKind.SPATIAL if index in tensor.indices else AxisKind.REDUCE
        axes.append(Axis(variables[index], kind, extent, loops[index], start))
    buffer, element = buffers[tensor], tuple([build.sub(variables[index], index.start) for index in tensor.indices])
    init: Body = ()
    if isinstance(formula, Reduction):
        init = (Store(buffer, element, over(formula.initial, variables)),)
        value = build.binary(formula.op, Load(buffer, element), over(formula.term, variables))
    else:
        value = over(formula, variables)
    nest: Stmt = Block(buffer.name, tuple(axes), (Store(buffer, element, value),), init)
    for axis, loop in zip(reversed(axes), reversed(loops.values())):
        nest = For(loop, axis.extent, (nest,), start=axis.start)
    return nest
