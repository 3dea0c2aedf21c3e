"""Text as HTML, for notebooks. Everything is escaped, and the colours suit light and dark themes."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping

_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*")|(?P<mark>\b(?:T\.)?(?:parallel|vectorized?|unroll(?:ed)?)\b)"""
    r"|(?P<keyword>\b(?:def|for|in|with|if|elif|else|and|or|not|assert|lambda|allocate)\b)"
    r"|(?P<number>\b\d[\d.]*\b)|\w+|."
)
_STYLES = {
    "string": "color:#b5651d",
    "mark": "color:#d6336c;font-weight:bold",
    "keyword": "color:#3b82f6",
    "number": "color:#2f9e44",
}


class Listing(str):
    """Text that a prompt or a notebook shows as its lines, not in quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        return code_html(self)


def code_html(text: str) -> str:
    def coloured(token: re.Match[str]) -> str:
        escaped = html.escape(token[0], quote=False)
        return f'<span style="{_STYLES[token.lastgroup]}">{escaped}</span>' if token.lastgroup else escaped

    return f"<pre>{_TOKEN.sub(coloured, text)}</pre>"


def folded_html(title: str, text: str) -> str:
    return f"<details><summary>{html.escape(title)}</summary>{code_html(text)}</details>"


def table_html(caption: str, rows: Mapping[str, str]) -> str:
    cells = "".join(f"<tr><th>{html.escape(key)}</th><td>{html.escape(text)}</td></tr>" for key, text in rows.items())
    return f"<p>{html.escape(caption)}</p><table>{cells}</table>"
