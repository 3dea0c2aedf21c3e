"""Runs the Python in the README and the manual, and checks what they say it prints."""

import contextlib
import io
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*prints:\s*^```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)(?:#[^)]*)?\)")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def trimmed(text):
    return [line.rstrip() for line in text.strip("\n").splitlines()]


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))], ids=name_of)
def test_examples_run_and_print_what_the_page_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        # With the page's own line numbers, tracebacks point into it and @T.prim_func finds its source there.
        line = text.count("\n", 0, example.start(1))
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile("\n" * line + example[1], str(page), "exec", dont_inherit=True), namespace)
        if example[2] is not None:
            assert trimmed(output.getvalue()) == trimmed(example[2]), f"{name_of(page)}:{line}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [target for target in LINK.findall(prose) if not (page.parent / target).exists()] == []
