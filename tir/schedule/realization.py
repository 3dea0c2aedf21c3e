"""The realization order: statements sorted so that each follows those it needs, with a group counting as one."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tir.ir.expr import Buffer
from tir.ir.stmt import Stmt
from tir.ir.visit import loaded_buffers, stored_buffers
from tir.schedule.sharing import Siblings
from tir.schedule.site import child_blocks

_MOST_NAMED = 6


@dataclass(frozen=True)
class Cycle:
    """Pairs of statements that must run in that order. Each ends in the group where the next begins."""

    links: Sequence[tuple[int, int]]


class Dependences:
    """Which of some sibling statements must run before which: after a write, before one, or both."""

    def __init__(self, siblings: Siblings) -> None:
        self.siblings = siblings
        self.links = dict(siblings.conflicts)
        self._confirmed: set[tuple[int, int]] = set()

    def order(self, leaders: Mapping[int, int]) -> list[list[int]] | Cycle:
        """The groups, each as near its leader's place as it can be. A statement with no leader is a group of one."""
        while isinstance(result := self._sorted(leaders), Cycle):
            false = [link for link in result.links if not self._is_real(link)]
            if not false:
                break
            for link in false:
                del self.links[link]
        return result

    def _sorted(self, leaders: Mapping[int, int]) -> list[list[int]] | Cycle:
        groups: dict[int, list[int]] = {}
        for number in self.siblings.span:
            groups.setdefault(leaders.get(number, number), []).append(number)
        needs: dict[int, dict[int, tuple[int, int]]] = {leader: {} for leader in groups}
        for link in self.links:
            first, second = leaders.get(link[0], link[0]), leaders.get(link[1], link[1])
            if first != second:
                needs[second][first] = link
        sorter = TopologicalSorter(needs)
        try:
            sorter.prepare()
        except CycleError as error:
            ring = [needs[second][first] for first, second in pairwise(error.args[1])]
            start = ring.index(min(ring))
            return Cycle(ring[start:] + ring[:start])
        ready: list[int] = []
        result = []
        while sorter.is_active():
            for leader in sorter.get_ready():
                heapq.heappush(ready, leader)
            sorter.done(leader := heapq.heappop(ready))
            result.append(groups[leader])
        return result

    def _is_real(self, link: tuple[int, int]) -> bool:
        """Statements that each fill a part of one buffer need not meet. Only then is the engine worth asking."""
        siblings = self.siblings
        if link not in self._confirmed:
            writers = [
                sum(buffer in stored_buffers(siblings.body[n]) for n in siblings.users[buffer])
                for buffer in self.links[link]
            ]
            if min(writers) > 1 and siblings.may_swap(*link):
                return False
            self._confirmed.add(link)
        return True

    def explain(self, cycle: Cycle, members: Sequence[int]) -> str:
        """Names the stages that keep `members` apart."""
        body = self.siblings.body
        between = dict.fromkeys(n for link in cycle.links for n in link if n not in members)
        steps = []
        for first, second in cycle.links:
            buffer = self.links[first, second][0]
            steps.append(f"{_user(body[second], buffer, 0)} must follow {_user(body[first], buffer, -1)}")
        return f"{stage_names([body[n] for n in between])} must run in between, which makes a cycle: {_listed(steps)}"


def _user(stmt: Stmt, buffer: Buffer, which: int) -> str:
    users = [b.name for b in child_blocks([stmt]) if buffer in loaded_buffers(b) or buffer in stored_buffers(b)]
    return users[which] if users else f"the use of {buffer.name}"


def stage_names(stmts: Sequence[Stmt]) -> str:
    """Such as "blocks f and g"."""
    names = [block.name for block in child_blocks(stmts)]
    return f"block{'s' * (len(names) > 1)} {_listed(names)}" if names else "a statement"


def _listed(parts: Sequence[str]) -> str:
    if len(parts) > _MOST_NAMED:
        parts = [*parts[: _MOST_NAMED - 1], f"{len(parts) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
