"""The interpreter, and a kit for property-testing rewrites."""

from importlib import import_module
from typing import TYPE_CHECKING

# Imported on first use, so that the interpreter does not load hypothesis.
if TYPE_CHECKING:
    from tir.testing.assertions import assert_keeps_answer as assert_keeps_answer
    from tir.testing.assertions import assert_same_answer as assert_same_answer
    from tir.testing.strategies import arguments as arguments
    from tir.testing.strategies import programs as programs
    from tir.testing.strategies import schedules as schedules
    from tir.testing.strategies import steps as steps
    from tir.testing.strategies import traces as traces
else:
    __all__ = ["arguments", "assert_keeps_answer", "assert_same_answer", "programs", "schedules", "steps", "traces"]

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'tir.testing' has no attribute {name!r}")
        return getattr(
            import_module(f"tir.testing.{'assertions' if name.startswith('assert') else 'strategies'}"), name
        )
