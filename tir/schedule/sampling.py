"""Steps that draw a decision, or take the one that a trace recorded. A decision that no longer fits is repaired."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

from tir.ir.errors import ScheduleError
from tir.ir.limits import MAX_LOOP_DEPTH
from tir.ir.stmt import AxisKind, Block, For, Func
from tir.schedule.edits import loop_type
from tir.schedule.placement import compute_at
from tir.schedule.queries import consumers
from tir.schedule.refusal import listed, whole_number
from tir.schedule.site import Site, find_block, find_loop
from tir.schedule.state import Noted
from tir.schedule.step import BlockRef, IntRef, LoopRef

_INLINE, _STAY = -2, -1


def sample_categorical(
    func: Func, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None, *, rng: Random
) -> tuple[Func, Noted]:
    """One of `candidates`. The decision is its index."""
    numbers = [whole_number(candidate, "a candidate") for candidate in listed(candidates, "candidates")]
    valid = all(isinstance(p, int | float) and 0 <= p < 1e300 for p in listed(probs, "probs"))
    if len(probs) != len(numbers) or not valid or not any(probs):
        raise ScheduleError("sample_categorical needs a probability for each candidate, none negative and not all 0")
    if decision is None:
        decision = rng.choices(range(len(numbers)), probs)[0]
    return func, Noted(IntRef(numbers[whole_number(decision, "the decision", 0, len(numbers))]), {"decision": decision})


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _random_tiling(extent: int, n: int, rng: Random) -> list[int]:
    factors = []
    for _ in range(n - 1):
        factors.append(rng.choice(_divisors(extent)))
        extent //= factors[-1]
    factors.append(extent)
    rng.shuffle(factors)
    return factors


def _repaired(extent: int, decision: Sequence[int], n: int) -> list[int]:
    """From the inside out, a factor that does not divide what is left becomes all that is left."""
    if len(listed(decision, "the decision")) != n:
        raise ScheduleError(f"the decision must have {n} factors, not {len(decision)}")
    factors = []
    for factor in reversed([whole_number(factor, "a factor", 1) for factor in decision[1:]]):
        factors.append(factor if extent % factor == 0 else extent)
        extent //= factors[-1]
    return [extent, *reversed(factors)]


def _tiles(func: Func, factors: list[int]) -> tuple[Func, Noted]:
    return func, Noted([IntRef(None if factor == -1 else factor) for factor in factors], {"decision": factors})


def sample_perfect_tile(
    func: Func,
    loop: LoopRef,
    n: int,
    max_innermost_factor: int = 16,
    decision: Sequence[int] | None = None,
    *,
    rng: Random,
) -> tuple[Func, Noted]:
    """`n` factors whose product is the loop's extent."""
    extent, n = find_loop(func, loop).node.length, whole_number(n, "n", 1, MAX_LOOP_DEPTH)
    limit = whole_number(max_innermost_factor, "max_innermost_factor", -1)
    if extent is None or extent < 1:
        return _tiles(func, [-1] + [1] * (n - 1))
    if decision is not None:
        return _tiles(func, _repaired(extent, decision, n))
    if n == 1:
        return _tiles(func, [extent])
    innermost = rng.choice([d for d in _divisors(extent) if limit < 1 or d <= limit])
    return _tiles(func, [*_random_tiling(extent // innermost, n - 1, rng), innermost])


def sample_partitioned_tile(
    func: Func,
    loop: LoopRef,
    n: int,
    partition_pos: int = 0,
    innerpart_factor: int = 1,
    decision: Sequence[int] | None = None,
    *,
    rng: Random,
) -> tuple[Func, Noted]:
    """Like `sample_perfect_tile`, where the factors from `partition_pos` on multiply to a multiple of a given one."""
    extent, n = find_loop(func, loop).node.length, whole_number(n, "n", 2, MAX_LOOP_DEPTH)
    outer = whole_number(partition_pos, "partition_pos", 0, n)
    unit = whole_number(innerpart_factor, "innerpart_factor", 1)
    if extent is None or extent < 1 or extent % unit:
        return _tiles(func, [-1] + [1] * (n - 1))
    if decision is not None:
        factors = _repaired(extent, decision, n)
        if math.prod(factors[outer:]) % unit == 0:
            return _tiles(func, factors)
    inner = unit * rng.choice(_divisors(extent // unit)) if outer else extent
    head = _random_tiling(extent // inner, outer, rng) if outer else []
    return _tiles(func, head + _random_tiling(inner, n - outer, rng))


def _locations(site: Site[Block]) -> dict[int, For]:
    """The loops of the first consumer at which TVM would consider computing a block, by position."""
    nests = [find_block(site.func, consumer.id).loops for consumer in consumers(site)]
    common = [loops[0] for loops in zip(*nests) if all(loop is loops[0] for loop in loops)]
    spatial = [loop_type(loop) is AxisKind.SPATIAL for loop in common]
    found, inside_reduction = {}, False
    for position, loop in enumerate(common):
        if loop.length == 1:
            continue
        if inside_reduction if spatial[position] else not any(spatial[position:]):
            break
        inside_reduction = inside_reduction or not spatial[position]
        found[position] = loop
    return found


def sample_compute_location(
    func: Func, block: BlockRef, decision: int | None = None, *, rng: Random
) -> tuple[Func, Noted]:
    """A place for `compute_at`: -2 inlines, -1 stays, and k is loop k of the first consumer."""
    places = {position: LoopRef(loop.var) for position, loop in _locations(find_block(func, block)).items()}
    places |= {_STAY: LoopRef("root"), _INLINE: LoopRef("inline")}
    if decision is None:
        order = rng.sample(sorted(places), len(places))
    else:
        order = [
            position for position in sorted(places, reverse=True) if position <= whole_number(decision, "decision")
        ]
    for position in order:
        try:
            compute_at(func, block, places[position], preserve_unit_loops=True)
        except ScheduleError:
            continue
        return func, Noted(places[position], {"decision": position})
    return func, Noted(places[_STAY], {"decision": _STAY})
