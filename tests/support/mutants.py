"""Programs with one index, constant or operator changed."""

import re
from contextlib import suppress

import tir
from tir.analysis.verifier import verify_program

_TOKEN = re.compile(r"(?<![\w.\"])\d+(?:\.\d+)?(?![\w\"])|\b[a-z]\w*\b(?![\[(.\"])| [-+*<] ")
_UNCHANGED = re.compile(r"^\s*(def |@|T\.(reads|writes|func_attr|block_attr)|with )|_buffer\(")
_OPERATORS = {" + ": " - ", " - ": " + ", " * ": " + ", " < ": " <= "}
_KEYWORDS = {"for", "in", "if", "else", "and", "or", "not", "annotations"}


def mutant(func, rng, attempts=30):
    """A valid program whose text differs from that of `func` in one token, or None."""
    lines = func.script().splitlines()
    places = [(n, m) for n, line in enumerate(lines) if not _UNCHANGED.search(line) for m in _TOKEN.finditer(line)]
    places = [(n, m) for n, m in places if m[0] not in _KEYWORDS]
    for number, match in rng.sample(places, min(attempts, len(places))):
        line, token = lines[number], match[0]
        if token[0].isdigit():
            new = str(float(token) + 1) if "." in token else str(abs(int(token) + rng.choice([-1, 1])))
        else:
            names = [m[0] for n, m in places if n == number and m[0][0].isalpha()]
            new = _OPERATORS.get(token) or rng.choice([*names, "0"])
        text = "\n".join([*lines[:number], line[: match.start()] + new + line[match.end() :], *lines[number + 1 :]])
        with suppress(tir.ProgramError):
            verify_program(changed := tir.parse(text))
            if changed != func:
                return changed
    return None
