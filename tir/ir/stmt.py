"""Statements and functions. All are immutable and hash by identity; a body is a flat tuple of statements."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import wraps
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from tir.ir.build import add
from tir.ir.dtype import INDEX, DType
from tir.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Var

AnnotationValue: TypeAlias = "int | float | str | list[AnnotationValue] | dict[str, AnnotationValue]"
Annotations: TypeAlias = Mapping[str, AnnotationValue]


class LoopKind(Enum):
    """The value is the spelling in TVMScript."""

    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unroll"


class AxisKind(Enum):
    SPATIAL = "spatial"
    REDUCE = "reduce"
    SCAN = "scan"
    OPAQUE = "opaque"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Stmt:
    facts: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # See `cached_fact`.

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, member.name) for member in fields(self) if member.init)

    def __repr__(self) -> str:
        from tir.ir.printer import body_text

        return body_text((self,))


Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Store(Stmt):
    """Writes one element, or one per lane, in lane order, if an index is a vector."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Let(Stmt):
    """Evaluates `value` here, and names it for the rest of the enclosing body."""

    var: Var
    value: Expr


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Allocate(Stmt):
    """A fresh, unwritten temporary that lives for the rest of the enclosing body."""

    buffer: Buffer


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Check(Stmt):
    """Unless `condition` holds, the rest of the enclosing body is skipped and the kernel reports an error."""

    condition: Expr
    message: str


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class If(Stmt):
    condition: Expr
    body: Body
    orelse: Body = ()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class For(Stmt):
    """Runs `body` once for each value of `var` in [start, start + extent). Make `var` with `loop_var`."""

    var: Var  # Handles hold this, so they survive a rebuild of the node.
    extent: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    start: Expr = ZERO
    annotations: Annotations = field(default_factory=dict)

    @property
    def length(self) -> int | None:
        """The extent, if it is a constant."""
        return self.extent.lo if isinstance(self.extent, Const) else None

    @property
    def end(self) -> Expr:
        return add(self.start, self.extent)


@dataclass(frozen=True, slots=True, eq=False)
class Axis:
    """A block variable: it takes the value `binding`, which lies in [start, start + extent)."""

    var: Var
    kind: AxisKind
    extent: Expr
    binding: Expr
    start: Expr = ZERO

    @property
    def end(self) -> Expr:
        return add(self.start, self.extent)


@dataclass(frozen=True, slots=True)
class Storage:
    """The mark of `store_at`: what the block writes lives for one iteration of `loop`, or throughout if None."""

    loop: Var | None
    memory: Literal["auto", "register"] = "auto"


class BlockId:
    """What a block's handles hold. It survives rebuilds, moves and renames."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Block(Stmt):
    """If `predicate` holds: binds the axes, runs `init` if all reduce axes are at their start, then runs `body`.

    `reads` and `writes` keep only the order in which the text listed buffers, which gives their indices; None
    means the order of first use. `tir.ir.visit.read_buffers` and `write_buffers` give the whole lists.
    """

    name: str
    axes: tuple[Axis, ...]
    body: Body
    init: Body = ()
    predicate: Expr = TRUE
    allocs: tuple[Buffer, ...] = ()
    reads: tuple[Buffer, ...] | None = None
    writes: tuple[Buffer, ...] | None = None
    annotations: Annotations = field(default_factory=dict)
    storage: Storage | None = None
    id: BlockId = field(default_factory=BlockId)

    def axes_of(self, kind: AxisKind) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind is kind]


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    """A parameter passed as a number. If it is an int32 or int64, its variable is an index."""

    var: Var
    dtype: DType

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def shape(self) -> tuple[()]:
        return ()


@dataclass(frozen=True, slots=True, eq=False)
class Func:
    """Equal to another if it is the same but for names (see `tir.ir.equal`), so cache on `facts`, not by key."""

    name: str
    params: tuple[Buffer | Scalar, ...]
    root: Block  # It has no axes, and allocates the temporaries.
    attrs: Annotations = field(default_factory=dict)
    facts: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def buffers(self) -> list[Buffer]:
        """The parameters that are arrays."""
        return [param for param in self.params if isinstance(param, Buffer)]

    @property
    def sizes(self) -> list[Var]:
        """The symbolic sizes, in order of first use in the parameters' shapes."""
        dims = [dim for buffer in self.buffers for dim in buffer.dims]
        return list(dict.fromkeys(var for dim in dims for var in sorted(dim.vars, key=lambda var: var.rank)))

    @property
    def integers(self) -> list[Var]:
        """The sizes, and the other integers that a call gives."""
        scalars = [param.var for param in self.params if isinstance(param, Scalar) and param.var.dtype is INDEX]
        return list(dict.fromkeys(self.sizes + scalars))

    def script(self) -> str:
        """Classic TVMScript, which parses back to an equal function."""
        from tir.ir.printer import func_text

        return func_text(self)

    def __str__(self) -> str:
        return self.script()

    __repr__ = __str__

    def nest(self) -> str:
        """A compact view: loops with their extents and kinds, stages, and each buffer's place and size."""
        from tir.ir.nest import nest_text

        return nest_text(self)

    def _repr_html_(self) -> str:
        from tir.ir.html import code_html

        return code_html(self.script())

    def __eq__(self, other: object) -> bool:
        from tir.ir.equal import structurally_equal

        return isinstance(other, Func) and structurally_equal(self, other)

    def __hash__(self) -> int:
        from tir.ir.equal import structure

        return hash(structure(self))

    def __reduce__(self) -> tuple[object, ...]:
        return Func, (self.name, self.params, self.root, self.attrs)


def loop_var(name: str, extent: Expr, start: Expr = ZERO) -> Var:
    """A variable for a loop or an axis over [start, start + extent)."""
    return Var(name, INDEX, start.lo, start.hi + max(extent.hi, 1) - 1)


class _HasFacts(Protocol):
    @property
    def facts(self) -> dict[object, Any]: ...


_Node = TypeVar("_Node", bound=_HasFacts)
_Fact = TypeVar("_Fact")


def cached_fact(compute: Callable[[_Node], _Fact]) -> Callable[[_Node], _Fact]:
    """Caches a function of one statement or function on that node, so the answer lives as long as it does."""

    @wraps(compute)
    def lookup(node: _Node) -> _Fact:
        facts = node.facts
        if lookup not in facts:
            facts[lookup] = compute(node)
        fact: _Fact = facts[lookup]
        return fact

    return lookup
