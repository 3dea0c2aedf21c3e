"""tir rewrites tensor programs by schedule, proves each step with z3, and emits plain C."""

from importlib import import_module
from typing import TYPE_CHECKING

# Each public name is imported on first use, so that `import tir` costs nothing. A new name needs a line in both lists.
if TYPE_CHECKING:
    from tir import analysis as analysis
    from tir import postproc as postproc
    from tir import rewriting as rewriting
    from tir import testing as testing
    from tir.codegen.emit import emit_c as emit_c
    from tir.codegen.kernel import Kernel as Kernel
    from tir.codegen.kernel import build as build
    from tir.codegen.lower import lower as lower
    from tir.codegen.target import Target as Target
    from tir.explanation import explain as explain
    from tir.ir.equal import structurally_equal as structurally_equal
    from tir.ir.errors import ArgumentError as ArgumentError
    from tir.ir.errors import BuildError as BuildError
    from tir.ir.errors import Counterexample as Counterexample
    from tir.ir.errors import Error as Error
    from tir.ir.errors import ProgramError as ProgramError
    from tir.ir.errors import ScheduleError as ScheduleError
    from tir.ir.stmt import Func as Func
    from tir.schedule.index_map import IndexMap as IndexMap
    from tir.schedule.schedule import Schedule as Schedule
    from tir.schedule.trace import Trace as Trace
    from tir.script import te as te
    from tir.script.decorators import I as I
    from tir.script.decorators import T as T
    from tir.script.parser import load as load
    from tir.script.parser import parse as parse
    from tir.search import autoschedule as autoschedule
    from tir.search.tuning import tune as tune
    from tir.testing.interpreter import interpret as interpret
    from tir.verification import verify as verify

_HOMES = {
    "ArgumentError": "ir.errors",
    "BuildError": "ir.errors",
    "Counterexample": "ir.errors",
    "Error": "ir.errors",
    "Func": "ir.stmt",
    "I": "script.decorators",
    "IndexMap": "schedule.index_map",
    "Kernel": "codegen.kernel",
    "ProgramError": "ir.errors",
    "Schedule": "schedule.schedule",
    "ScheduleError": "ir.errors",
    "T": "script.decorators",
    "Target": "codegen.target",
    "Trace": "schedule.trace",
    "autoschedule": "search",
    "build": "codegen.kernel",
    "emit_c": "codegen.emit",
    "explain": "explanation",
    "interpret": "testing.interpreter",
    "load": "script.parser",
    "lower": "codegen.lower",
    "parse": "script.parser",
    "structurally_equal": "ir.equal",
    "tune": "search.tuning",
    "verify": "verification",
}
_PACKAGES = ("analysis", "codegen", "ir", "postproc", "rewriting", "schedule", "script", "search", "testing")
_MODULES = {**{package: package for package in _PACKAGES}, "te": "script.te"}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"tir.{_MODULES[name]}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tir' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"tir.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return [*_HOMES, *_MODULES]
