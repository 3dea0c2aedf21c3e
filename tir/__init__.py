"""tir rewrites tensor programs by schedule, proves each step with z3, and emits plain C."""

from tir.codegen.target import Target
from tir.ir.errors import ArgumentError, BuildError, Error, ProgramError, ScheduleError

__all__ = ["ArgumentError", "BuildError", "Error", "ProgramError", "ScheduleError", "Target"]
