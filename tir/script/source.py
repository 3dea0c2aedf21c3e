"""Python text as a syntax tree, and errors that point into it. Nothing here runs the text."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from tir.ir.errors import Error, ProgramError
from tir.ir.limits import MAX_FILE_BYTES, MAX_TOKENS

_STARTS_INDENTED = re.compile(r"(?:[ \t\f]*+(?:#[^\n]*+)?\n)*+[ \t]")
_TOKEN = re.compile(r"\w+|[^ \t]")
_EXCERPT_WIDTH = 100


def read_text(path: str | os.PathLike[str], error: type[Error], limit: int = MAX_FILE_BYTES) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise error(f"{path}: the file is larger than the limit of {limit >> 20} MiB")
        return data.decode("utf-8-sig")
    except OSError as problem:
        raise error(f"cannot read {path}: {problem.strerror}") from None
    except UnicodeDecodeError as problem:
        raise error(f"{path}: not UTF-8 text (byte {problem.start}); save it as UTF-8") from None


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about a misspelt name."""
    import difflib

    near = difflib.get_close_matches(name[:100], [candidate for candidate in known if len(candidate) < 100], n=1)
    return f"; did you mean {prefix}{near[0]}?" if near else ""


def callee(node: ast.AST) -> str:
    """What a call or a dotted name names, without its module: `exp` for `T.exp(x)`; `axis.S`; else nothing."""
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Attribute):
        owner = node.value
        return f"axis.{node.attr}" if isinstance(owner, ast.Attribute) and owner.attr == "axis" else node.attr
    return node.id if isinstance(node, ast.Name) else ""


class Source:
    def __init__(self, text: str, filename: str, error: type[Error] = ProgramError, first_line: int = 1) -> None:
        if not isinstance(text, str):
            raise error(f"expected text, not {type(text).__name__}")
        if len(text) > MAX_FILE_BYTES:
            raise error(f"{filename}: the text is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        # Unlike dedenting, a header keeps columns and multi-line strings as they are.
        self._has_header = bool(_STARTS_INDENTED.match(text))
        self._text = "if 1:\n" * self._has_header + text
        self._filename, self._error, self._line_offset = filename, error, first_line - 1 - self._has_header
        self._raised: Error | None = None

    def statements(self) -> list[ast.stmt]:
        if len(self._text) > MAX_TOKENS and any(islice(_TOKEN.finditer(self._text), MAX_TOKENS, None)):
            raise self._error(f"{self._filename}: the text has more than the limit of {MAX_TOKENS} words and symbols")
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(self._text).body
        except SyntaxError as problem:
            raise self._error_at(problem.lineno or 1, (problem.offset or 1) - 1, problem.msg) from None
        except (RecursionError, MemoryError):
            raise self._error(f"{self._filename}: the text is nested too deeply") from None
        except ValueError as problem:
            raise self._error(f"{self._filename}: {problem}") from None
        return [*body[0].body, *body[1:]] if self._has_header and isinstance(body[0], ast.If) else body

    def error(self, node: ast.AST, message: str | Error) -> Error:
        """An error at `node`, unless `message` is one that has its place already."""
        if isinstance(message, Error) and self.has_placed(message):
            return message
        number, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        column = len(self._line(number).encode()[:offset].decode(errors="ignore"))
        return self._error_at(number, column, str(message))

    def has_placed(self, error: Error) -> bool:
        return error is self._raised

    def error_at(self, number: int, column: int, message: str) -> Error:
        """At a line of the text as it was given, from 1, and a column, from 0."""
        return self._error_at(number + self._has_header, column, message)

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def _line(self, number: int) -> str:
        return self._lines[min(number, len(self._lines)) - 1]

    def _error_at(self, number: int, column: int, message: str) -> Error:
        column = max(column, 0)
        line = self._line(number)
        first = max(column - _EXCERPT_WIDTH // 2, 0) if len(line) > _EXCERPT_WIDTH else 0
        excerpt = "".join(c if c.isprintable() else " " for c in line[first : first + _EXCERPT_WIDTH])
        place = f"{self._filename}:{number + self._line_offset}:{column + 1}"
        self._raised = self._error(f"{place}: {message}\n  {excerpt}\n  {' ' * (column - first)}^")
        return self._raised
