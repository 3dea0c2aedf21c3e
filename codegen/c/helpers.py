"""Finds the vector types and helper functions that some C uses, and defines just those.

A helper's name is its family and its type, as in `max_f32x16`. A family is a function from the type to a template,
in which these stand for parts of C:

    $NAME  the helper's name
    $T  the type           $t  its suffix        $S  the type of one lane    $N  the lanes      $BITS  their width
    $I  signed integers of the same shape        $U  unsigned ones           $D  doubles with the same lanes
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from string import Template
from textwrap import dedent

from tir.codegen.c.syntax import c_type, retyped, suffix
from tir.codegen.target import Target
from tir.ir.dtype import DType, dtype_of

Family = Callable[[str, DType, Target], str]
_families: dict[str, Family] = {}
_NAME = re.compile(r"\b(?:(\w+)_)?([fiu])(8|16|32|64)(x\d+)?\b")
_KINDS = {"f": "float", "i": "int", "u": "uint"}


def family(*names: str) -> Callable[[Family], None]:
    """Registers a template under each of `names`. It is given the name, the type and the target."""

    def register(template: Family) -> None:
        for name in names:
            _families[name] = template

    return register


def definitions(code: str, target: Target) -> list[str]:
    """What must precede `code`: its types in one piece, then each helper after those that it calls."""
    types: dict[DType, None] = {}
    helpers: dict[str, None] = {}
    seen = set()

    def visit(text: str) -> None:
        for found in dict.fromkeys(_NAME.findall(text)):
            name, letter, bits, lanes = found
            if found in seen or not (name or lanes):
                continue
            seen.add(found)
            dtype = dtype_of(f"{_KINDS[letter]}{bits}{lanes}")
            if name:
                definition = _definition(name, dtype, target)
                visit(definition)
                helpers[definition] = None
            else:
                types[dtype] = None

    visit(code)
    typedefs = ["/* Aligned like one lane, so they may be loaded from anywhere. */", *map(_typedef, sorted(types))]
    return ["\n".join(typedefs)] * bool(types) + list(helpers)


def _typedef(dtype: DType) -> str:
    attributes = f"vector_size({dtype.bytes * dtype.lanes}), aligned({dtype.bytes})"
    return f"typedef {c_type(dtype.scalar)} {suffix(dtype)} __attribute__(({attributes}));"


@cache
def _definition(name: str, dtype: DType, target: Target) -> str:
    promoted = 32 if dtype.lanes == 1 and dtype.bits < 32 else None  # C would turn a narrower one into a signed int.
    text = Template(dedent(_families[name](name, dtype, target)).strip()).substitute(
        NAME=f"{name}_{suffix(dtype)}",
        T=c_type(dtype),
        t=suffix(dtype),
        S=c_type(dtype.scalar),
        N=dtype.lanes,
        BITS=dtype.bits,
        I=c_type(retyped(dtype, "int")),
        U=c_type(retyped(dtype, "uint", promoted)),
        D=c_type(retyped(dtype, "float", 64)),
    )
    return re.sub(r"^(?=\w.*\) \{)", "TIR_INLINE ", text, count=1, flags=re.MULTILINE)


def function(signature: str, *lines: str, comment: str = "") -> str:
    """A template from its parts. Lines of the preprocessor are not indented."""
    note = f"/* {comment} */\n" if comment else ""
    if len(lines) == 1 and len(signature + lines[0]) < 80:
        return f"{note}{signature} {{ {lines[0]} }}"
    return "\n".join([f"{note}{signature} {{", *(line if line[0] == "#" else f"  {line}" for line in lines), "}"])


def polynomial(name: str, x: str, coefficients: tuple[float, ...], letter: str = "f") -> list[str]:
    """Lines that declare `name`. The lowest power comes first, and `letter` ends each literal."""
    *lower, second, first = (f"{c}{letter}" for c in coefficients)
    steps = [f"$T {name} = {first} * {x} + {second};", *(f"{name} = {name} * {x} + {c};" for c in reversed(lower))]
    return [step.replace("+ -", "- ") for step in steps]


def left_to_library(unusual: str, call: str) -> list[str]:
    """Lines that return `result`, but for the unusual lanes."""
    return [
        f"$I unusual = {unusual};",
        "if (any_$I(unusual))",
        f"  for (int k = 0; k < $N; k++) if (unusual[k]) result[k] = {call};",
        "return result;",
    ]
