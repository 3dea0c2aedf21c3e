"""Everything that tir raises on purpose."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Counterexample:
    """Concrete iterations that show why a claim is false."""

    description: str
    first: Mapping[str, int] = field(default_factory=dict)  # Loop variables of one statement instance.
    second: Mapping[str, int] = field(default_factory=dict)  # Those of the instance it clashes with, if any.
    sizes: Mapping[str, int] = field(default_factory=dict)
    buffer: str | None = None
    element: tuple[int, ...] | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)  # Where data decides it.

    def __str__(self) -> str:
        return self.description

    def _repr_html_(self) -> str:
        from tir.ir.html import table_html

        values = {"first iteration": self.first, "second iteration": self.second, "sizes": self.sizes}
        rows = {key: ", ".join(f"{name}={n}" for name, n in named.items()) for key, named in values.items() if named}
        if self.buffer and self.element is not None:
            rows["element"] = f"{self.buffer}{list(self.element)}"
        return table_html(self.description, rows)


class Error(Exception):
    """The base of tir's errors."""


class ProgramError(Error):
    """The text is bad, or the program is ill-formed or goes out of bounds."""


class ScheduleError(Error):
    """A step or a replay was refused. `counterexample` is None for structural reasons and unknown answers."""

    def __init__(self, message: str, counterexample: Counterexample | None = None) -> None:
        super().__init__(message)
        self.counterexample = counterexample


class ArgumentError(Error):
    """A kernel was called with the wrong arguments."""


class BuildError(Error):
    """The C compiler is missing or failed."""
