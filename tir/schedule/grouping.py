"""Primitives that run separate loop nests in the same loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tir.analysis.accesses import reads
from tir.ir.errors import ScheduleError
from tir.ir.stmt import Block, For, Func, If, LoopKind, Stmt
from tir.ir.visit import loaded_buffers, stored_buffers
from tir.schedule.realization import Cycle, Dependences, stage_names
from tir.schedule.sharing import Group, Siblings, common_header
from tir.schedule.site import Site, child_blocks, describe, find_block, find_loop
from tir.schedule.step import BlockRef, LoopRef


def merge(func: Func, *loops: LoopRef) -> tuple[Func, LoopRef]:
    """Makes one serial loop of several, and of the loops around them, where the last stood. Bodies run as listed."""
    sites = [find_loop(func, loop) for loop in loops]
    if len(sites) < 2:
        raise ScheduleError("merge needs at least two loops")
    action = f"merge {' and '.join(describe(site.node) for site in sites)}"
    parent, paths = _fork(sites, action)
    if len({len(path) for path in paths}) > 1:
        raise ScheduleError(f"cannot {action}: they are not equally deep")
    routes = [_route(parent.node, path, action) for path in paths]
    if len({route[0] for route in routes}) < len(routes):
        raise ScheduleError(f"cannot {action}: two of them are in one loop and another is not; merge those first")
    while True:
        members = [route[0] for route in routes]
        siblings = _around(parent, members)
        nests = [siblings.loop(n) for n in members]
        header = replace(common_header(nests, f"{nests[0].var.name}_m"), kind=LoopKind.SERIAL)
        group = Group(members if len(routes[0]) == 1 else sorted(members), header)
        order = [group if n == members[-1] else n for n in siblings.span if n not in members[:-1]]
        parent, routes = _descend(siblings, order, group, routes, action)
        if not routes[0]:
            return parent.func, LoopRef(header.var)


def compute_with(func: Func, block: BlockRef, loop: LoopRef) -> tuple[Func, None]:
    """Runs a block's outer loops as `loop` and the loops around it, sorting other stages before or after them."""
    site, target = find_block(func, block), find_loop(func, loop)
    action = f"compute block {site.node.name} with {describe(target.node)}"
    if target.node in site.ancestors:
        alone = len(child_blocks([target.node])) == 1
        raise ScheduleError(f"cannot {action}: {'the loop is its own' if alone else 'they already share the loop'}")
    parent, (theirs, ours) = _fork([target, site], action)
    _require_same_level(theirs, ours, action)
    for member in (site, target):
        _require_used(member, action)
    routes = [_route(parent.node, path, action) for path in (theirs, ours[: len(theirs)])]
    while routes[0]:
        leader, follower = members = [route[0] for route in routes]
        siblings = _around(parent, members)
        nests = [siblings.loop(n) for n in members]
        if nests[0].kind is not nests[1].kind:
            kinds = " and ".join(f"{describe(nest)} is {nest.kind.value}" for nest in nests)
            raise ScheduleError(f"cannot {action}: {kinds}")
        dependences = Dependences(siblings)
        groups = dependences.order({follower: leader})
        if isinstance(groups, Cycle):
            raise ScheduleError(f"cannot {action}: {dependences.explain(groups, members)}")
        group = Group(members[::-1] if (follower, leader) in dependences.links else members, common_header(nests))
        order = [group if leader in numbers else numbers[0] for numbers in groups]
        parent, routes = _descend(siblings, order, group, routes, action)
    return parent.func, None


def _fork(sites: Sequence[Site[Stmt]], action: str) -> tuple[Site[For | Block | If], list[Sequence[Stmt]]]:
    """The innermost statement around them all, and the way from there down to each."""
    paths = [(*site.ancestors, site.node) for site in sites]
    level = next((n for n, stmts in enumerate(zip(*paths)) if len(set(stmts)) > 1), None)
    if level is None or len({site.node for site in sites}) < len(sites):
        raise ScheduleError(f"cannot {action}: one is, or is inside, the other")
    parent = paths[0][level - 1]
    assert isinstance(parent, For | Block | If)
    return Site(sites[0].func, paths[0][: level - 1], parent), [path[level:] for path in paths]


def _route(parent: For | Block | If, path: Sequence[Stmt], action: str) -> list[int]:
    """The number of each loop of `path` in the body above it."""
    route = []
    for stmt in path:
        if not isinstance(stmt, For) or stmt not in parent.body:
            raise ScheduleError(f"cannot {action}: they are not directly in the same block or branch")
        route.append(parent.body.index(stmt))
        parent = stmt
    return route


def _around(parent: Site[For | Block | If], members: Sequence[int]) -> Siblings:
    return Siblings(parent, range(min(members), max(members) + 1))


def _descend(
    siblings: Siblings, order: Sequence[int | Group], group: Group, routes: Sequence[Sequence[int]], action: str
) -> tuple[Site[For], list[list[int]]]:
    """Shares the first loop of each route. Gives the shared loop, and the rest of each route from there."""
    shared = find_loop(siblings.regrouped(order, action).func, group.header.var)
    offsets, count = {}, 0
    for number in group.members:
        offsets[number] = count
        count += len(siblings.aligned(number, group.header).body)
    rest = []
    for first, *inner in routes:
        body = siblings.aligned(first, group.header).body
        if inner and not (len(body) == len(siblings.loop(first).body) and isinstance(body[inner[0]], For)):
            raise ScheduleError(
                f"cannot {action}: the loops inside the shorter {describe(siblings.loop(first))} vary with it"
            )
        rest.append([inner[0] + offsets[first], *inner[1:]] if inner else [])
    return shared, rest


def _require_same_level(theirs: Sequence[Stmt], ours: Sequence[Stmt], action: str) -> None:
    """A stage's compute level is the innermost loop that it shares with a consumer."""
    for path in (ours, theirs):
        for outer, inner in pairwise(path):
            made = stored_buffers(path[-1]).keys()
            later = outer.body[outer.body.index(inner) + 1 :] if isinstance(outer, For) else ()
            if consumers := [b for b in child_blocks(later) if not made.isdisjoint(loaded_buffers(b))]:
                hint = f"Name block {child_blocks(later)[-1].name} to move" if path is ours else "First share"
                raise ScheduleError(
                    f"cannot {action}: their compute levels differ, as {stage_names(path[-1:])} is computed at "
                    f"{describe(outer)} for block {consumers[0].name}. {hint} that loop"
                )
    if len(ours) <= len(theirs):
        raise ScheduleError(
            f"cannot {action}: {len(theirs)} loops would be shared, and it has {len(ours) - 1} to share"
        )


def _require_used(site: Site[Stmt], action: str) -> None:
    func = site.func
    for buffer in reversed(stored_buffers(site.node)):
        if buffer in func.params or not all(site.holds(read) for read in reads(func, buffer)):
            return
    raise ScheduleError(f"cannot {action}: nothing uses what {stage_names([site.node])} writes")
