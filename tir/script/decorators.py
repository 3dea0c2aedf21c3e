"""`T` and `I`, for TVMScript written in Python files. The decorated function is read, never called."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from typing import Any

from tir.ir.errors import ProgramError
from tir.ir.stmt import Func
from tir.script.parser import read_func
from tir.script.source import Source


class _Placeholder:
    """What Python gets when it evaluates a parameter's annotation."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Placeholder()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self

    def __getitem__(self, key: object) -> Any:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __getitem__
    __iter__ = None


def _constant(value: object) -> object:
    """A Python value as the parser takes it, or None if it is no constant."""
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, tuple | list):
        items = [_constant(item) for item in value]
        return None if None in items else items
    return None


def _read(function: Callable[..., object], visible: dict[str, object]) -> Func:
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise ProgramError(f"Python has no source for {function.__name__}; pass its text to tir.parse") from None
    text = "".join(lines)
    visible = {**visible, **inspect.getclosurevars(function).nonlocals}
    mentioned = {name: _constant(value) for name, value in visible.items() if name in text}
    constants = {name: value for name, value in mentioned.items() if value is not None}
    return read_func(Source(text, function.__code__.co_filename, first_line=first_line), constants=constants)


class _Script(_Placeholder):
    # TVM prints these in index maps, which Python does call. Their arithmetic is exact, so widths mean nothing.
    def int64(self, value: Any = None) -> Any:
        return _Placeholder() if value is None else value

    int32 = int64

    def Cast(self, dtype: str, value: Any) -> Any:  # noqa: N802
        return value if dtype in ("int32", "int64") else _Placeholder()

    def prim_func(self, function: Callable[..., object] | None = None, **options: object) -> Any:
        """Turns the decorated function into a `Func`. It may use the numbers, strings and tuples around it."""
        frame = inspect.currentframe()
        assert frame and frame.f_back
        caller = frame.f_back
        visible = dict(caller.f_locals)
        if not caller.f_code.co_flags & inspect.CO_OPTIMIZED and "__qualname__" in visible and caller.f_back:
            visible = {**caller.f_back.f_locals, **visible}  # A class body also sees the scope around it.
        visible = {**caller.f_globals, **visible}
        return _read(function, visible) if function else lambda decorated: _read(decorated, visible)


class Module(Func):
    """The main function of an `@I.ir_module` class. The class's functions are its items, by name."""

    def __getitem__(self, name: str) -> Func:
        functions: dict[str, Func] = self.facts.get(Module, {})
        return functions[name]


class _Modules:
    def ir_module(self, definition: type | None = None, **options: object) -> Any:
        """Gives a `Module`, or a dict of the functions if there are several and none is called `main`."""
        if definition is None:
            return self.ir_module
        functions = {name: value for name, value in vars(definition).items() if isinstance(value, Func)}
        main = next(iter(functions.values())) if len(functions) == 1 else functions.get("main")
        if main is None:
            return functions
        module = Module(main.name, main.params, main.root, main.attrs)
        module.facts[Module] = functions
        return module


T = _Script()
I = _Modules()  # noqa: E741
