"""Where the block that fills or empties a cache goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tir.analysis.accesses import Access, accesses
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Var
from tir.ir.stmt import Block, BlockId, Func, If, Scalar, Stmt
from tir.ir.visit import allocated_buffers, children, holders
from tir.schedule.edits import require_room, with_allocation
from tir.schedule.site import Site, child_blocks, site_at


@dataclass(frozen=True)
class Gap:
    """A place for a new statement: before or after `beside`."""

    scope: Site[Block]
    beside: Site[Stmt]
    before: bool

    @staticmethod
    def first(scope: Site[Block]) -> Gap:
        return Gap(scope, site_at(scope.func, (*scope.position, len(scope.node.init))), True)

    @staticmethod
    def between(write: Access, users: Sequence[tuple[int, ...]], scope: Site[Block]) -> Gap:
        """After `write`, in the innermost body that it shares with one of the positions `users`, and before them."""
        level = max([_common_length(write.position, user) for user in users], default=len(scope.position))
        here = site_at(scope.func, write.position[: level + 1])
        parent, at = here.ancestors[-1], here.position[-1]
        # The two sides of a branch, and a block's init and body, are numbered as one list.
        split = len(parent.body) if isinstance(parent, If) else len(parent.init) if isinstance(parent, Block) else 0
        end = split if at < split else len(children(parent))
        next_use = [u[level] for u in users if _common_length(write.position, u) == level and at < u[level] < end]
        beside = site_at(scope.func, (*here.position[:-1], min(next_use, default=end - 1)))
        return Gap(scope, beside, bool(next_use))

    @property
    def parent(self) -> Site[Stmt]:
        return self.beside.parent

    @property
    def depth(self) -> int:
        return self.beside.depth

    @property
    def position(self) -> tuple[int, ...]:
        """What follows the gap has at least this position."""
        *outer, last = self.beside.position
        return (*outer, last + (not self.before))

    @property
    def visible(self) -> set[Var]:
        """The variables that a statement in the gap may use."""
        context, func = self.beside.context, self.scope.func
        scalars = [param.var for param in func.params if isinstance(param, Scalar)]
        return {*func.sizes, *scalars, *context.values, *[loop.var for loop in context.loops]}

    def filled(self, func: Func, nest: Stmt, cache: Buffer) -> tuple[Func, BlockId]:
        require_room(self.beside, len(cache.dims))
        site = site_at(func, self.beside.position)
        func = site.replaced(*((nest, site.node) if self.before else (site.node, nest)))
        return with_allocation(func, self.scope.node.id, cache), child_blocks([nest])[0].id


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)) - 1)


def scope_and_accesses(site: Site[Block], buffer: Buffer, action: str) -> tuple[Site[Block], list[Access]]:
    scope = site.scope
    if holders(allocated_buffers, buffer, scope.node):
        raise ScheduleError(f"cannot {action}: it is allocated by a statement, not by a block")
    if site.position[len(scope.position)] < len(scope.node.init):
        raise ScheduleError(f"cannot {action}: the block is in an init")
    return scope, [access for access in accesses(site.func, buffer) if scope.holds(access)]
