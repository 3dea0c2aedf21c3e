"""Finds what a handle refers to, and rebuilds the function around it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Generic, TypeVar

from tir.analysis.accesses import Access
from tir.analysis.context import Context
from tir.ir.errors import ScheduleError
from tir.ir.expr import Var
from tir.ir.stmt import Block, BlockId, Body, For, Func, If, Stmt, cached_fact
from tir.ir.visit import LONG_BODY, child_facts, children, inherit_child_facts, map_bodies
from tir.schedule.step import BlockRef, LoopRef

Node = TypeVar("Node", bound=Stmt, covariant=True)
Other = TypeVar("Other", bound=Stmt)


class Successor(Var):
    """The variable of a loop that has been lengthened. Handles of the shorter loop still find it."""

    __slots__ = ("former",)
    former: tuple[Var, ...]

    @staticmethod
    def of(old: Var, like: Var) -> Successor:
        new = Successor(like.name, like.dtype, like.lo, like.hi)
        new.former = (old, *old.former) if isinstance(old, Successor) else (old,)
        return new


@dataclass(frozen=True)
class Site(Generic[Node]):
    """A statement in a function."""

    func: Func
    ancestors: tuple[Stmt, ...]  # From the root block down to its parent.
    node: Node

    @property
    def loops(self) -> list[For]:
        """The loops around it, outermost first, up to the enclosing block."""
        return [stmt for stmt in self.ancestors[len(self.scope.ancestors) :] if isinstance(stmt, For)]

    @property
    def depth(self) -> int:
        """The number of loops around it, those outside the enclosing block too."""
        return sum(isinstance(stmt, For) for stmt in self.ancestors)

    @cached_property
    def scope(self) -> Site[Block]:
        """The enclosing block."""
        for level in reversed(range(len(self.ancestors))):
            if isinstance(block := self.ancestors[level], Block):
                return Site(self.func, self.ancestors[:level], block)
        raise ScheduleError("the root block has nothing around it")

    @property
    def parent(self) -> Site[Stmt]:
        return Site(self.func, self.ancestors[:-1], self.ancestors[-1])

    @cached_property
    def context(self) -> Context:
        """The engine's view of where it runs. As for accesses, the root block is left out."""
        path: Body = (*self.ancestors[1:], self.node)
        if not self.ancestors:
            return Context()
        ((_, context),) = Context().in_bodies_of(self.func.root, self.position[:1])
        return context.at(path)

    @cached_property
    def position(self) -> tuple[int, ...]:
        """The child numbers from the root down. The positions of the accesses inside it begin with these."""
        path: Body = (*self.ancestors, self.node)
        return tuple(children(parent).index(child) for parent, child in zip(path, path[1:]))

    def holds(self, access: Access) -> bool:
        return access.position[: len(self.position)] == self.position

    def replaced(self, *stmts: Stmt) -> Func:
        """The function with `stmts` in place of this one."""
        old: Stmt = self.node
        if child_facts in old.facts and len(stmts) == 1 and children(stmts[0]) == children(old):
            inherit_child_facts(old, stmts[0])
        for parent in reversed(self.ancestors):
            new = _with_child(parent, old, stmts)
            if child_facts in parent.facts:
                at = children(parent).index(old)
                inherit_child_facts(parent, new, at, at + 1)
            old, stmts = parent, (new,)
        (root,) = stmts
        assert isinstance(root, Block)
        return Func(self.func.name, self.func.params, root, self.func.attrs)

    def rebuilt(self, node: Other) -> Site[Other]:
        """The site of `node`, once it is in place of this statement."""
        func = self.replaced(node)
        return Site(func, site_at(func, self.position).ancestors, node)

    def inserted(self, at: int, *stmts: Stmt) -> Func:
        """The function with `stmts` as child number `at` of this statement, whose children are all in one body."""
        inner = children(self.node)
        ancestors: Body = (*self.ancestors, self.node)
        if at < len(inner):
            return Site(self.func, ancestors, inner[at]).replaced(*stmts, inner[at])
        return Site(self.func, ancestors, inner[-1]).replaced(inner[-1], *stmts)

    def removed(self) -> Func:
        """The function without this statement and the loops and branches that held nothing else."""
        site: Site[Stmt] = self
        while isinstance(site.ancestors[-1], For | If) and len(children(site.ancestors[-1])) == 1:
            site = site.parent
        return site.replaced()


def _with_child(parent: Stmt, old: Stmt, new: Body) -> Stmt:
    def spliced(body: Body) -> Body:
        if old not in body:
            return body
        at = body.index(old)
        return body[:at] + new + body[at + 1 :]

    if isinstance(parent, For):
        return For(parent.var, parent.extent, spliced(parent.body), parent.kind, parent.start, parent.annotations)
    return map_bodies(parent, spliced)


@cached_fact
def _paths(top: Stmt) -> dict[Var | BlockId | None, Body]:
    """From a statement down to each loop and block in it, but not into long bodies. None is a key if it has any."""
    found: dict[Var | BlockId | None, Body] = {}
    pending: list[Body] = [(top,)]
    while pending:
        path = pending.pop()
        stmt = path[-1]
        if isinstance(stmt, For):
            found[stmt.var] = path
            if isinstance(stmt.var, Successor):
                found.update(dict.fromkeys(stmt.var.former, path))
        elif isinstance(stmt, Block):
            found[stmt.id] = path
        if len(inner := children(stmt)) > LONG_BODY:
            found[None] = ()
        else:
            pending += [(*path, child) for child in inner]
    return found


def _path_below(parent: Stmt, key: Var | BlockId) -> Body | None:
    tables = child_facts(_paths, parent)
    for paths in tables:
        if key in paths:
            return paths[key]
    for child, paths in zip(children(parent), tables):
        if None in paths and (path := _path_below(child, key)):
            return (child, *path)
    return None


def _path(func: Func, key: Var | BlockId) -> Body | None:
    path = () if key is func.root.id else _path_below(func.root, key)
    return None if path is None else (func.root, *path)


def find_block(func: Func, block: BlockRef | BlockId) -> Site[Block]:
    if not isinstance(block, BlockRef | BlockId):
        raise ScheduleError(f"expected a block, not {_kind_of(block)}")
    path = _path(func, block.id if isinstance(block, BlockRef) else block)
    if path is None or not isinstance(node := path[-1], Block):
        raise ScheduleError("the block no longer exists: an earlier step removed it")
    return Site(func, path[:-1], node)


def find_loop(func: Func, loop: LoopRef | Var) -> Site[For]:
    var = loop.var if isinstance(loop, LoopRef) else loop
    if not isinstance(var, Var):
        raise ScheduleError(f"expected a loop, not {_kind_of(var)}")
    path = _path(func, var)
    if path is None or not isinstance(node := path[-1], For):
        raise ScheduleError(f"loop {var.name} no longer exists: an earlier step replaced it")
    return Site(func, path[:-1], node)


def site_at(func: Func, position: Iterable[int]) -> Site[Stmt]:
    path: list[Stmt] = [func.root]
    for number in position:
        path.append(children(path[-1])[number])
    return Site(func, tuple(path[:-1]), path[-1])


def find(func: Func, handle: BlockRef | LoopRef) -> Site[Block | For]:
    return find_block(func, handle) if isinstance(handle, BlockRef) else find_loop(func, handle)


def _kind_of(value: object) -> str:
    return {BlockRef: "a block", LoopRef: "a loop"}.get(type(value)) or repr(value)[:80]


def all_blocks(func: Func) -> list[Block]:
    """The root, and then the others in program order."""
    return list(_blocks(func.root))


@cached_fact
def _blocks(stmt: Stmt) -> list[Block]:
    inner = children(stmt)
    below = _blocks(inner[0]) if len(inner) == 1 else list(chain.from_iterable(child_facts(_blocks, stmt)))
    return [stmt, *below] if isinstance(stmt, Block) else below


def child_blocks(body: Iterable[Stmt]) -> list[Block]:
    """The outermost blocks in `body`, in program order."""
    found, pending = [], list(body)[::-1]
    while pending:
        stmt = pending.pop()
        if isinstance(stmt, Block):
            found.append(stmt)
        else:
            pending += reversed(children(stmt))
    return found


def with_root(func: Func, root: Block) -> Func:
    return replace(func, root=root)


def describe(node: Stmt) -> str:
    """Such as "loop i of block C", for messages."""
    if isinstance(node, Block):
        return f"block {node.name}"
    assert isinstance(node, For)
    last = next((blocks[-1] for stmt in reversed(node.body) if (blocks := child_blocks([stmt]))), None)
    return f"loop {node.var.name}" + (f" of block {last.name}" if last else "")
