"""Makes neighbouring loop nests share their outer loop, and proves that no dependence between them is reversed."""

from __future__ import annotations

from bisect import insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain

from tir.analysis.accesses import Access, accesses_in
from tir.analysis.answers import PROVED, Answer, all_proved
from tir.analysis.context import Context
from tir.analysis.dependences import stays_before
from tir.analysis.levels import move_storage_level
from tir.analysis.stages import settled
from tir.ir import build
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer, Expr
from tir.ir.index import linear, simplify
from tir.ir.stmt import Allocate, Block, Check, For, Func, If, Let, Stmt, loop_var
from tir.ir.visit import inherit_child_facts, stored_buffers, used_buffers
from tir.schedule.edits import guard, rebind
from tir.schedule.refusal import require
from tir.schedule.site import Site, Successor, describe

FIXED = (Let, Allocate, Check)  # They govern the rest of their body, so nothing is moved past them.


@dataclass(frozen=True)
class Group:
    """Loops of one body, by number, whose bodies are to run in this order inside `header`."""

    members: Sequence[int]
    header: For


def common_header(loops: Sequence[For], name: str | None = None) -> For:
    """An empty loop like the first, as long as the longest. Unless it gets a `name`, the first's handles lead to it."""
    leader = loops[0]
    extent: Expr = leader.extent
    for loop in loops[1:]:
        if linear(loop.extent) != linear(extent):
            extent = simplify(build.maximum(extent, loop.extent))
    var = leader.var
    if name is not None:
        var = loop_var(name, extent, leader.start)
    elif linear(extent) != linear(leader.extent):
        var = Successor.of(var, loop_var(var.name, extent, leader.start))
    annotations = {key: value for loop in reversed(loops) for key, value in loop.annotations.items()}
    return For(var, extent, (), leader.kind, leader.start, annotations)


def aligned(loop: For, header: For) -> For:
    """`header` around the body of `loop`, which starts when it does and sits out any further iterations."""
    body, count = loop.body, linear(header.var) - linear(header.start)
    if loop.var is not header.var:
        body = rebind(body, {loop.var: (count + linear(loop.start)).expr})
        body = move_storage_level(body, loop.var, header.var)
    if linear(loop.extent) != linear(header.extent):
        body = guard(body, simplify(build.lt(count.expr, loop.extent)))
    return replace(header, body=body)


class Siblings:
    """The statements numbered `span` in the body of a loop, block or branch."""

    def __init__(self, site: Site[For | Block | If], span: range | None = None) -> None:
        self.site, self.body = site, site.node.body
        self.span = span or range(len(self.body))
        self.depth = site.depth + isinstance(site.node, For)
        self._inits = len(site.node.init) if isinstance(site.node, Block) else 0
        self.aligned = cache(lambda number, header: aligned(self.loop(number), header))
        self.accesses = cache(self._accesses)
        self._answers: dict[tuple[int, int, For], Answer] = {}

    def loop(self, number: int) -> For:
        loop = self.body[number]
        assert isinstance(loop, For)
        return loop

    @cached_property
    def _contexts(self) -> dict[int, Context]:
        found = self.site.context.children_of(self.site.node, [number + self._inits for number in self.span])
        return {number: context for number, (_, context) in zip(self.span, found)}

    def _accesses(self, number: int, buffer: Buffer, header: For | None, place: int) -> list[Access]:
        """Those of one statement, were it under `header` and the `place`th to run."""
        stmt = self.aligned(number, header) if header else self.body[number]
        return accesses_in(stmt, buffer, self._contexts[number], (place,))

    @cached_property
    def users(self) -> dict[Buffer, list[int]]:
        """The statements that use each buffer. What only the largest uses, such as a group so far, is left out."""
        used = {number: used_buffers(self.body[number]) for number in self.span}
        largest = max(used, key=lambda number: len(used[number]))
        found: dict[Buffer, list[int]] = {}
        for number, buffers in used.items():
            for buffer in buffers if number != largest else ():
                found.setdefault(buffer, []).append(number)
        for buffer, numbers in found.items():
            if buffer in used[largest]:
                insort(numbers, largest)
        return found

    @cached_property
    def conflicts(self) -> dict[tuple[int, int], list[Buffer]]:
        """For an earlier and a later statement, the buffers that both use and one writes."""
        found: dict[tuple[int, int], list[Buffer]] = {}
        for buffer, users in self.users.items():
            writers = dict.fromkeys(n for n in users if buffer in stored_buffers(self.body[n]))
            for writer in writers:
                for user in users:
                    if user > writer or user not in writers:
                        found.setdefault((min(writer, user), max(writer, user)), []).append(buffer)
        return found

    def may_swap(self, first: int, second: int) -> bool:
        """Do two statements in conflict keep to different elements after all?"""
        return all(
            stays_before(self.accesses(first, buffer, None, 1), self.accesses(second, buffer, None, 0), self.depth)
            is PROVED
            for buffer in self.conflicts[first, second]
        )

    def may_share(self, first: int, second: int, header: For) -> Answer:
        """Does the first still reach each element before the second, once both run under `header`?"""
        if (first, second, header) not in self._answers:
            self._answers[first, second, header] = all_proved(
                stays_before(
                    self.accesses(first, buffer, header, first),
                    self.accesses(second, buffer, header, second),
                    self.depth,
                )
                for buffer in self.conflicts[first, second]
            )
        return self._answers[first, second, header]

    def regrouped(self, order: Sequence[int | Group], action: str) -> Site[For | Block | If]:
        """The parent with the span rearranged as `order`, if that is proved to keep the answer."""
        stmts: list[Stmt] = []
        headers: dict[int, For | None] = {}
        for entry in order:
            if isinstance(entry, Group):
                stmts.append(self._shared_loop(entry))
                headers.update(dict.fromkeys(entry.members, entry.header))
            else:
                stmts.append(self.body[entry])
                headers[entry] = None
        self._require_movable(headers, action)
        parent = replace(self.site.node, body=(*self.body[: self.span.start], *stmts, *self.body[self.span.stop :]))
        inherit_child_facts(self.site.node, parent, self.span.start + self._inits, self.span.stop + self._inits)
        result = self.site.rebuilt(parent)
        places = {number: place for place, number in enumerate(headers)}
        for (first, second), buffers in self.conflicts.items():
            header = headers[first] if headers[first] is headers[second] else None
            if places[first] < places[second] and (not header or self.may_share(first, second, header) is PROVED):
                continue
            for buffer in buffers:
                earlier, later = (self.accesses(n, buffer, header, places[n]) for n in (first, second))
                require(_keeps_values(result.func, earlier, later, self.depth), action)
        return result

    def _shared_loop(self, group: Group) -> For:
        bodies = [self.aligned(number, group.header).body for number in group.members]
        loop, first = replace(group.header, body=tuple(chain.from_iterable(bodies))), self.loop(group.members[0])
        if bodies[0] is first.body:
            inherit_child_facts(first, loop, len(first.body), len(first.body))
        return loop

    def _require_movable(self, headers: Mapping[int, For | None], action: str) -> None:
        for number, header in headers.items():
            if header and self.loop(number).end.has_load:
                raise ScheduleError(
                    f"cannot {action}: the bounds of {describe(self.loop(number))} are read from memory"
                )
        latest = -1
        for place, number in enumerate(headers, self.span.start):
            latest = max(latest, number)
            if isinstance(self.body[number], FIXED) and not place == number == latest:
                raise ScheduleError(f"cannot {action}: a binding, an allocation or a check stands between the loops")


def _keeps_values(func: Func, earlier: Sequence[Access], later: Sequence[Access], depth: int) -> Answer:
    """As `stays_before`, but a read may be followed by a write that only recomputes what it read."""
    sources = [access for access in earlier if access.is_write]
    if any(access.is_write for access in later) or not sources or not later:
        return stays_before(earlier, later, depth)
    return settled(func, later, sources, depth)
