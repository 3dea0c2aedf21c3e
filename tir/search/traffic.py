"""How much of each array a stage's loops touch, and so what they move between the caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from tir.search.accesses import Array, Extents, Reach
from tir.search.instructions import CACHE_LINE
from tir.search.pipeline import Cut
from tir.search.plans import Home, Nest

_PAGE = 4096
_STREAMS = 4  # Of one array, that the prefetcher keeps track of.
_RAMP = 2048  # The bytes at the start of a run that arrive before the prefetcher is up to speed.


class Footprint(NamedTuple):
    bytes: int
    runs: int  # Of bytes that are consecutive, or nearly so. The processor starts prefetching anew for each.
    space: int  # What it takes up in a cache: more than its bytes if the runs compete for the same sets.


class Traffic(NamedTuple):
    """What misses one cache."""

    read: float = 0
    written: float = 0
    runs: float = 0
    handed_over: float = 0  # Bytes of temporaries at the root, which another core may hold.


def _footprint(reach: Reach, home: Home, extents: Extents) -> Footprint:
    touched, item = reach.touched(extents), reach.array.item_bytes
    run, runs, stride, gap, joined, distant = item, 1, item, 0, True, 1
    for dim in (home.last, *[d for d in range(len(touched) - 1, -1, -1) if d != home.last]) if touched else ():
        size, count = home.shape[dim], min(touched[dim], home.shape[dim])
        if joined or (runs == 1 and stride <= CACHE_LINE):
            run = run + (count - 1) * stride
            joined = count == size or home.is_copy
        elif count > 1:
            runs, gap = runs * count, gap or stride
            distant *= count if stride > _RAMP // 2 else 1
        stride *= count if home.is_copy else size
    run = -(-run // CACHE_LINE) * CACHE_LINE
    competing = gcd(gap, _PAGE) if gap and reach.array.is_parameter and runs > 8 else 0
    return Footprint(run * runs, distant, max(run, competing) * runs)


class Footprints:
    """For each level of a stage's loops, from the whole program inwards, what one iteration touches."""

    def __init__(
        self, nest: Nest, inner: Sequence[Cut], homes: Mapping[Array, Home], smallest: float, in_registers: bool
    ) -> None:
        """With `in_registers`, the results stay out of the caches while their terms are added."""
        self._homes, self.shared = homes, len(nest.loops)
        self._stores = len(nest.formula.stores)
        self._reaches = [reach for reach in (*nest.formula.stores, *nest.formula.loads) if reach.array in homes]
        # The arrays that other stages in the same loops may bring into the caches too.
        self.outside = list(dict.fromkeys(r.array for r in self._reaches if homes[r.array].depth < self.shared))
        self.temporaries = sum(prod(home.shape) * a.item_bytes for a, home in homes.items() if not a.is_parameter)
        extents, runs = nest.computed
        self._runs = [*nest.runs[:-1], runs]
        self._levels = [self._level(box) for box in (*nest.extents[:-1], extents)]
        self.spaces = [self._spaces(level) for level in self._levels]
        self._totals = [sum(spaces.values()) for spaces in self.spaces]
        self._stored = len(self._levels) + len(inner)  # The number of levels at which the results are in memory.
        for axis, size in inner:
            if in_registers and axis in nest.stage.serial:
                self._stored = min(self._stored, len(self._levels))
            if self._totals[-1] > smallest and size < extents[axis]:
                runs *= extents[axis] / size
                extents = (*extents[:axis], size, *extents[axis + 1 :])
                self._runs.append(runs)
                self._levels.append(self._level(extents))
                held = self._levels[-1][self._stores if len(self._levels) > self._stored else 0 :]
                self._totals.append(sum([footprint.space for footprint in held]))

    def _level(self, extents: Extents) -> list[Footprint]:
        return [_footprint(reach, self._homes[reach.array], extents) for reach in self._reaches]

    def _spaces(self, level: list[Footprint]) -> dict[Array, int]:
        spaces: dict[Array, int] = {}
        for reach, footprint in zip(self._reaches, level):
            spaces[reach.array] = max(spaces.get(reach.array, 0), footprint.space)
        return spaces

    def traffic(self, capacity: float, crowded: int, fetched: Sequence[int]) -> Traffic:
        """With the other stages in them, iterations of the first `crowded` levels do not fit in the cache.

        For each of `outside`, `fetched` is the number of loops shared with another stage that pays for it.
        """
        paid = [array for array, depth in zip(self.outside, fetched) if depth >= crowded]
        alone = next((n for n, total in enumerate(self._totals) if n and total <= capacity), len(self._totals))
        read = written = runs = handed_over = 0.0
        for number, reach in enumerate(self._reaches):
            home, is_store = self._homes[reach.array], number < self._stores
            # A temporary is read soon after it is written, before the loop's other stages push it out.
            level = max(alone, crowded) if is_store or home.depth < self.shared else alone
            level = min(level, self._stored) if is_store else level
            if home.depth >= level or reach.array in paid:
                continue
            footprint, count = self._levels[level - 1][number], self._runs[level - 1]
            # The next box may continue each run, but the prefetcher follows only a few.
            boxes = [inner[number] for inner in self._levels[level : self.shared + 1]]
            length = min([box.bytes / box.runs for box in (footprint, *[b for b in boxes if b.runs > _STREAMS])])
            runs += footprint.bytes * count / length * (0.25 + min(length / _RAMP, 1))
            if not home.depth and not reach.array.is_parameter:
                handed_over += footprint.bytes * count
            if is_store:
                written += footprint.bytes * count
            else:
                read += footprint.bytes * count
        return Traffic(read, written, runs, handed_over)
