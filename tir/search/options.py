"""The options of a search, checked."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tir.codegen.target import Target
from tir.ir.errors import ScheduleError
from tir.ir.expr import Var
from tir.ir.stmt import Func
from tir.ir.visit import free_vars
from tir.schedule.refusal import whole_number
from tir.schedule.site import child_blocks
from tir.script.source import suggestion
from tir.search.model import CostModel, LearnedModel, default_model


@dataclass(frozen=True)
class Options:
    target: Target | None = None  # By default, this machine.
    cores: int | None = None  # In place of the target's.
    estimates: Mapping[str, int] | None = None  # A typical value for each symbolic size, by name.
    memory_limit: int | None = None  # Bytes of temporaries, those of all threads together.
    seconds: float | None = None  # After so long, the remaining stages get the first choice that looks best.
    beam_size: int | None = None  # 1 is greedy.
    passes: int | None = None
    dropout: float = 100  # The percentage of whole plans that survive. Below 100, `seed` picks them.
    seed: int | None = 0
    subtiling: bool = True  # Without it, loops are cut only to share them between the cores.
    model: CostModel | str | os.PathLike[str] | None = None  # A function, or a file of weights.
    interactive: bool | Callable[[Sequence[str]], int] = False  # Ask which choice to take, or call this to.
    progress: bool | None = None  # By default, a bar is drawn if standard error is a terminal.

    @staticmethod
    def given(options: Mapping[str, Any]) -> Options:
        names = [member.name for member in fields(Options)]
        for name in options:
            if name not in names:
                raise ScheduleError(f"the search has no option {name}{suggestion(name, names)}")
        options = dict(options)
        for name, least in (("cores", 1), ("beam_size", 1), ("passes", 1), ("memory_limit", 0), ("seed", None)):
            if options.get(name) is not None:
                options[name] = whole_number(options[name], name, least)
        chosen = Options(**options)
        if not isinstance(chosen.target, Target | None):
            raise ScheduleError(f"target must be a tir.Target, not {chosen.target!r:.80}")
        if chosen.seconds is not None and not (isinstance(chosen.seconds, numbers.Real) and chosen.seconds >= 0):
            raise ScheduleError(f"seconds must be a number of at least 0, not {chosen.seconds!r:.80}")
        if not (isinstance(chosen.dropout, numbers.Real) and 0 < chosen.dropout <= 100):
            raise ScheduleError(f"dropout must be a percentage above 0, not {chosen.dropout!r:.80}")
        return chosen

    def machine(self) -> Target:
        target = self.target or Target.host()
        return Target(target.name, self.cores or target.cores, target.caches, target.cpu)

    def cost_model(self) -> CostModel:
        if isinstance(self.model, str | os.PathLike):
            return LearnedModel.load(self.model)
        if self.model is not None and not callable(self.model):
            raise ScheduleError(f"model must be a function or the path of its weights, not {self.model!r:.80}")
        return self.model or default_model()

    def sizes(self, func: Func) -> dict[Var, int]:
        if not isinstance(self.estimates, Mapping | None):
            raise ScheduleError(f"estimates must map each size's name to a number, not be {self.estimates!r:.80}")
        given = {getattr(key, "name", key): value for key, value in (self.estimates or {}).items()}
        names = [size.name for size in func.sizes]
        for name in given:
            if name not in names:
                raise ScheduleError(f"{func.name} has no size {name}{suggestion(str(name), names)}")
        for size in func.sizes:
            if size.name not in given:
                users = [b.name for top in func.root.body if size in free_vars(top) for b in child_blocks([top])]
                raise ScheduleError(
                    f"{f'block {users[-1]}' if users else func.name} needs an estimate of the size {size.name}: "
                    f"give estimates={{{size.name!r}: ...}}, or --size {size.name}=N on the command line"
                )
        return {size: whole_number(given[size.name], f"the estimate of {size.name}", 1) for size in func.sizes}
