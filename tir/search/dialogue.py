"""The interactive mode: the user takes each decision."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tir.ir.errors import ScheduleError
from tir.schedule.refusal import whole_number
from tir.search.beam import State
from tir.search.features import FEATURES, Placed
from tir.search.pipeline import Pipeline
from tir.search.plans import SCALAR

_SHOWN = ("multiplies", "arithmetic", "loads", "l2_read", "l3_read", "recomputation", "allocation", "tasks")


def chooser(pipeline: Pipeline, choose: Callable[[Sequence[str]], int]) -> Callable[[Sequence[State]], int]:
    def chosen(states: Sequence[State]) -> int:
        return whole_number(choose([_described(pipeline, state) for state in states]), "the choice", 0, len(states))

    return chosen


def ask(choices: Sequence[str]) -> int:
    print("\n".join(f"{number:3}: {choice}" for number, choice in enumerate(choices)))
    while True:
        try:
            answer = input(f"Choose 0 to {len(choices) - 1}: ").strip()
        except EOFError:
            raise ScheduleError("the input ended before every stage was decided") from None
        if answer in map(str, range(len(choices))):
            return int(answer)


def _described(pipeline: Pipeline, state: State) -> str:
    stage, total = pipeline.stages[len(state.plan) - 1], f"{state.cost * 1e3:.4g} ms so far"
    for group in state.layout.groups:
        for member, row in zip(group.members, group.rows):
            if member.nest.stage is stage:
                features = ", ".join(f"{name} {row[FEATURES.index(name)]:.3g}" for name in _SHOWN)
                return f"{stage.name} {_placement(member)}; {total} ({features})"
    return f"{stage.name} {'is not made' if stage.copies else 'inlined'}; {total}"


def _placement(member: Placed) -> str:
    nest, vector = member.nest, member.tile.vector
    loops = [f"{loop.owner.axis_name(loop.cut.axis)} by {loop.cut.size}" for loop in nest.loops]
    around, own = ", ".join(loops[: nest.depth]), ", ".join(loops[nest.depth :])
    parts = [f"in {nest.loops[nest.depth - 1].owner.name}'s loops over {around}" if nest.depth else "at the root"]
    parts += [f"cut into {own}"] * bool(own) + ["sliding"] * bool(nest.window)
    return ", ".join([*parts, "scalar" if vector == SCALAR else f"vectors along {nest.stage.axis_name(vector)}"])
