"""`inline_at`: sorts stages into shared loops, given how many loops each shares with its consumers.

The sort takes one depth at a time, outermost first. In a body, the stages whose positions reach that deep tie their
nests to their consumers'. The normal round makes one group of each tied class and sorts the groups. If that leaves a
cycle, the fallback round draws the stages on it into the group too. Then each shared loop's body is sorted in turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tir.analysis.answers import PROVED, Answer, Unknown, all_proved
from tir.analysis.dependences import race_free
from tir.analysis.stages import outputs
from tir.ir.errors import ScheduleError
from tir.ir.expr import Buffer
from tir.ir.index import linear
from tir.ir.stmt import Block, BlockId, For, Func, If, LoopKind
from tir.ir.visit import loaded_buffers, stored_buffers
from tir.schedule.realization import Cycle, Dependences, stage_names
from tir.schedule.refusal import require, whole_number
from tir.schedule.sharing import FIXED, Group, Siblings, common_header
from tir.schedule.site import Site, all_blocks, child_blocks, describe, find_block, site_at
from tir.schedule.step import BlockRef


@dataclass(frozen=True)
class _Request:
    """A block must share `least` loops with its consumers, and should share up to `most`."""

    block: Block
    least: int
    most: int


@dataclass(frozen=True)
class _Tie:
    request: _Request
    nest: int
    consumers: Sequence[tuple[int, Buffer]]


def inline_at(
    func: Func, positions: Mapping[BlockRef, int | None] | None = None, best_effort: bool = False
) -> tuple[Func, None]:
    """Makes each block share its outer `position` loops with all its consumers. Nothing is computed twice.

    -1 is all its loops, and None as many as is legal. With no positions, every block goes as deep as is legal.
    With `best_effort`, a position that is too deep is lowered rather than refused.
    """
    if positions is None:
        positions = {BlockRef(block.id): None for block in all_blocks(func)[1:]}
    if not isinstance(positions, Mapping):
        raise ScheduleError(f"positions must be a dict from blocks to numbers of loops, not {positions!r:.80}")
    scopes: dict[BlockId, dict[BlockId, _Request]] = {}
    for block, position in positions.items():
        site = find_block(func, block)
        requests = scopes.setdefault(site.scope.node.id, {})
        if site.node.id in requests:
            raise ScheduleError(f"block {site.node.name} is given two positions")
        requests[site.node.id] = _request(site, position, best_effort)
    for scope, requests in scopes.items():
        func = _sort(find_block(func, scope), requests, 0)
    return func, None


def _request(site: Site[Block], position: int | None, best_effort: bool) -> _Request:
    loops, what = site.loops, f"the position of block {site.node.name}"
    wanted = -1 if position is None else whole_number(position, what, -len(loops) - 1)
    if wanted > len(loops) and not best_effort:
        raise ScheduleError(f"{what} is {wanted}, but it has only {len(loops)} loops")
    most = wanted + len(loops) + 1 if wanted < 0 else min(wanted, len(loops))
    while most and loops[most - 1].length == 1:  # A consumer may broadcast along it, and sharing it saves nothing.
        most -= 1
    least = 0 if position is None or best_effort else most
    path = (*site.ancestors[len(site.scope.ancestors) :], site.node)
    if any(isinstance(outer, Block | If) and inner not in outer.body for outer, inner in pairwise(path)):
        if least:
            raise ScheduleError(f"cannot inline block {site.node.name}: it is in an init or an else branch")
        most = 0
    return _Request(site.node, least, most)


def _sort(parent: Site[For | Block | If], requests: Mapping[BlockId, _Request], level: int) -> Func:
    """Shares loops in the body of `parent`, which is `level` loops deep in its block, and then further in."""
    plan = _Plan(Siblings(parent), level)
    ties = plan.ties(requests)
    refused = {tie.request.block.id for tie in plan.take(ties)}
    if len(plan.groups) < len(parent.node.body):
        parent = plan.siblings.regrouped(plan.order(), "inline the blocks")
    func = parent.func
    for stmt in parent.node.body:
        depth = level + isinstance(stmt, For)
        inside = [requests.get(block.id) for block in child_blocks([stmt]) if block.id not in refused]
        deeper = {request.block.id: request for request in inside if request and request.most > depth}
        if deeper and isinstance(stmt, For | If):
            here = site_at(func, parent.position)
            func = _sort(Site(func, (*here.ancestors, here.node), stmt), deeper, depth)
    return func


class _Plan:
    """The groups of one body."""

    def __init__(self, siblings: Siblings, level: int) -> None:
        self.siblings, self.level = siblings, level
        self.dependences = Dependences(siblings)
        self.groups = [[number] for number in siblings.span]
        self._headers: dict[int, For] = {}  # Loops that correspond have the same one, to try pairs of them under.
        alike: dict[object, For] = {}
        for number, stmt in enumerate(siblings.body):
            if isinstance(stmt, FIXED):
                alike = {}
            elif isinstance(stmt, For) and stmt.kind is not LoopKind.VECTORIZED and not stmt.end.has_load:
                self._headers[number] = alike.setdefault((linear(stmt.extent), stmt.kind), common_header([stmt]))

    def ties(self, requests: Mapping[BlockId, _Request]) -> list[_Tie]:
        found = []
        for number, stmt in enumerate(self.siblings.body):
            for block in child_blocks([stmt]):
                if (request := requests.get(block.id)) and request.most > self.level:
                    readers = [(n, buffer) for buffer in outputs(block) for n in self._consumers(number, buffer)]
                    found += [_Tie(request, number, readers)] if readers else []
        return found

    def _consumers(self, producer: int, buffer: Buffer) -> list[int]:
        """The later readers, up to one that updates the buffer in place."""
        found = []
        for number in self.siblings.users.get(buffer, ()):
            if number > producer and buffer in loaded_buffers(self.siblings.body[number]):
                found.append(number)
                if buffer in stored_buffers(self.siblings.body[number]):
                    break
        return found

    def take(self, ties: Sequence[_Tie]) -> list[_Tie]:
        """Groups by every tie that is required, and by those others that it can, earliest first. Gives the rest."""
        required = [tie for tie in ties if tie.request.least > self.level]
        for tie in required:
            require(self._in_step(tie), self._action(tie))
        for tie, answer in self._join(required, stop=True):
            require(answer, self._action(tie))
        optional = [(tie, self._in_step(tie) is PROVED) for tie in ties if tie.request.least <= self.level]
        failed = self._join([tie for tie, in_step in optional if in_step], stop=False)
        return [tie for tie, in_step in optional if not in_step] + [tie for tie, _ in failed]

    def _action(self, tie: _Tie) -> str:
        return f"inline block {tie.request.block.name} at position {tie.request.least}"

    def _join(self, ties: Sequence[_Tie], stop: bool) -> list[tuple[_Tie, Answer]]:
        """Takes all the ties at once if it can, else each half in turn. Gives those that fail, or with `stop` one."""
        if not ties or (answer := self._attempt(ties)) is PROVED:
            return []
        if len(ties) == 1:
            return [(ties[0], answer)]
        failed = self._join(ties[: len(ties) // 2], stop)
        return failed if failed and stop else failed + self._join(ties[len(ties) // 2 :], stop)

    def _attempt(self, ties: Sequence[_Tie]) -> Answer:
        """Adds the ties to the groups, unless that is illegal."""
        classes = _Classes(self.groups)
        for tie in ties:
            classes.unite([tie.nest, *[number for number, _ in tie.consumers]])
        if (answer := self._legal(classes.leaders)) is not PROVED:
            return answer
        tied = list(classes.members[classes.leaders[ties[0].nest]])
        while isinstance(groups := self.dependences.order(classes.leaders), Cycle):
            classes.unite([number for link in groups.links for number in link])
            if self._legal(classes.leaders) is not PROVED:
                return Unknown(f"{self.dependences.explain(groups, tied)}, outside the loop that they share")
        self.groups = groups
        return PROVED

    def _legal(self, leaders: Mapping[int, int]) -> Answer:
        if (answer := all_proved(self._correspond(*pair) for pair in leaders.items())) is not PROVED:
            return answer
        inside = [(a, b) for a, b in self.dependences.links if leaders[a] == leaders[b]]
        return all_proved(self.siblings.may_share(a, b, self._headers[a]) for a, b in inside)

    def _correspond(self, a: int, b: int) -> Answer:
        if a == b or (a in self._headers and self._headers[a] is self._headers.get(b)):
            return PROVED
        parts = []
        for number in (a, b):
            stmt = self.siblings.body[number]
            if not isinstance(stmt, For):
                return Unknown(f"{stage_names([stmt])} has no loop at depth {self.level + 1} to share")
            if number not in self._headers:
                return Unknown(f"{describe(stmt)} is vectorized, or its bounds are read from memory")
            parts.append(f"is {stmt.kind.value} with extent {stmt.extent!r}")
        if parts[0] == parts[1]:
            return Unknown("a binding, an allocation or a check stands between the loops")
        first, second = describe(self.siblings.body[a]), describe(self.siblings.body[b])
        return Unknown(f"{first} {parts[0]}, but {second} {parts[1]}")

    def _in_step(self, tie: _Tie) -> Answer:
        """Does each iteration of a consumer read only what the same iteration of the producer writes?"""
        siblings = self.siblings
        for number, buffer in tie.consumers:
            if (answer := self._correspond(tie.nest, number)) is not PROVED:
                return answer
            made, used = (siblings.accesses(n, buffer, self._headers[n], n) for n in (tie.nest, number))
            pairs = [access for access in made if access.is_write] + [access for access in used if not access.is_write]
            if pairs and (answer := race_free(pairs, siblings.depth)) is not PROVED:
                return answer
        return PROVED

    def order(self) -> list[int | Group]:
        return [numbers[0] if len(numbers) == 1 else self._group(numbers) for numbers in self.groups]

    def _group(self, numbers: Sequence[int]) -> Group:
        header, trial = common_header([self.siblings.loop(n) for n in numbers]), self._headers[numbers[0]]
        # Under the header that they were tried with, the proofs are already there.
        return Group(numbers, trial if (trial.var, trial.annotations) == (header.var, header.annotations) else header)


class _Classes:
    """Statements that are to share a loop. The leader of a class is any one of its members."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self.members = {group[0]: list(group) for group in groups}
        self.leaders = {number: group[0] for group in groups for number in group}

    def unite(self, numbers: Sequence[int]) -> None:
        largest, *others = sorted({self.leaders[n] for n in numbers}, key=lambda n: (-len(self.members[n]), n))
        for leader in others:
            self.leaders.update(dict.fromkeys(self.members[leader], largest))
            self.members[largest] += self.members.pop(leader)
