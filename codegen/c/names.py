"""The program's own names, changed only where C or C++ would not take them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
    enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = "NULL EOF NAN INFINITY I complex errno linux unix i386 offsetof assert stdin stdout stderr unreachable"
_OWN = "main workspace memory scratch status"
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS} {_OWN}".split())
# Helpers and vector types, and what <stdint.h> and <stddef.h> declare.
_RESERVED_FORM = re.compile(
    r"(\w+_)?[fiu](8|16|32|64)x\d+|\w+_[fiu](8|16|32|64)"
    r"|(u?int\w*|size|ptrdiff|wchar|max_align|nullptr|char\d+)_t"
    r"|(U?INT\w*|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)_(MIN|MAX|C|WIDTH)"
)
_RESERVED_START = re.compile(r"[_0-9]|omp_|kmp_|KMP_|GOMP_|TIR_|$")
# The compilers know these as functions, though the C library does not export them.
_BUILT_IN = re.compile(
    r"(\w+?)(f16|d32|d64|d128)|alloca|signbit[fl]?|pow10[fl]?|ffsimax|va_\w+|gamma[fl]?_r|\w+_unlocked|std"
)


def safe_name(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    if _RESERVED_START.match(name):
        name = "v" + name
    return name + "_" if name in _RESERVED or _RESERVED_FORM.fullmatch(name) else name


def safe_function_name(name: str) -> str:
    if name == "main":
        return "kernel"
    return f"{name}_kernel" if _is_in_c_library(name) else safe_name(name)


def _is_in_c_library(name: str) -> bool:
    """A kernel of such a name would clash with the library's function, or take its place."""
    if name != safe_name(name):
        return False
    if built_in := _BUILT_IN.fullmatch(name):
        return not built_in[1] or _is_in_c_library(built_in[1])
    try:
        return hasattr(ctypes.CDLL("libm.so.6"), name)  # With libc, which it needs.
    except OSError:  # Not glibc, so libm is a part of libc.
        return hasattr(ctypes.CDLL(None), name)


class Names:
    """Hands out names that hide no other in scope."""

    def __init__(self, *taken: str) -> None:
        self._taken = dict.fromkeys(taken)
        self._repeats: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = stem = safe_name(wanted)
        while name in self._taken:
            self._repeats[stem] = self._repeats.get(stem, 1) + 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken[name] = None
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        count, repeats = len(self._taken), dict(self._repeats)
        yield
        self._repeats = repeats
        while len(self._taken) > count:
            self._taken.popitem()
