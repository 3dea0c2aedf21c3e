"""The usual call, in as few steps as may be: dense, writable numpy arrays that lie apart.

Loops over the arguments would cost more than all the rest, so the function is written out for each kind of parameter
list, as `dataclasses` does. No text of the program goes into it.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np

from tir.codegen.arguments import as_number, read_sizes
from tir.codegen.library import Library
from tir.codegen.program import outputs_of, trailing_sizes
from tir.ir.expr import Buffer
from tir.ir.stmt import Func, Scalar

_TEMPLATE = """
def call(args):
    try:
        [{args}] = args
        if not ({are_arrays}):
            return False
        {conversions}
    except (TypeError, ValueError):  # The count differs, or an array is read-only, strided or empty.
        return False
    plan = plan_for({kinds})
    if plan is None or {misaligned}:
        return False
    [{lengths}{sizes}] = plan
    if {overlap}:
        return False
    if status := entry({values}{sizes} {workspace}):
        raise failure(status)
    return True
"""


def direct_call(func: Func, library: Library) -> Callable[[Sequence[Any]], bool]:
    """A function that runs the kernel on a tuple of arguments, or returns False if the call is not so plain."""
    scope: dict[str, Any] = {
        "ndarray": np.ndarray,
        "address": ctypes.addressof,
        "first_byte": ctypes.c_char.from_buffer,
        "as_number": as_number,
        "params": func.params,
        "plan_for": lru_cache(maxsize=256)(partial(_plan, func)),
        "entry": library.entry,
        "failure": library.failure,
        "workspace": library.workspace,
    }
    exec(_compiled(_source(func, library.needs_workspace)), scope)
    call: Callable[[Sequence[Any]], bool] = scope.pop("call")
    return call


def _source(func: Func, needs_workspace: bool) -> str:
    params = dict(enumerate(func.params))
    arrays = {n: param for n, param in params.items() if isinstance(param, Buffer)}
    outputs = [n for n, param in arrays.items() if param in outputs_of(func)]
    sizes = [n for n, param in params.items() if isinstance(param, Scalar) and param.var in func.sizes]
    rivals = [(a, b) for a in outputs for b in arrays if b not in outputs or b < a]
    values = "".join(f"v{n}, " for n in params)
    trailing = "".join(f"s{n}, " for n in range(len(trailing_sizes(func))))
    return _TEMPLATE.format(
        args="".join(f"a{n}, " for n in params),
        values=values,
        sizes=trailing,
        workspace=f"workspace({values}{trailing})" if needs_workspace else None,
        are_arrays=" is ".join([*(f"type(a{n})" for n in arrays), "ndarray"]),
        conversions="; ".join(
            f"v{n} = address(first_byte(a{n}))" if n in arrays else f"v{n} = as_number(params[{n}], a{n})"
            for n in params
        ),
        kinds=", ".join([*(f"a{n}.dtype, a{n}.shape" for n in arrays), *(f"v{n}" for n in sizes)]),
        misaligned=" or ".join(f"v{n} % {param.dtype.bytes}" for n, param in arrays.items()) or False,
        lengths="".join(f"n{n}, " for n in arrays),
        overlap=" or ".join(f"-n{b} < v{b} - v{a} < n{a}" for a, b in rivals) or False,
    )


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<direct call>", "exec")


def _plan(func: Func, *kinds: Any) -> list[int] | None:
    """The bytes of each array and the entry's sizes, from each array's dtype and shape, then any sizes passed."""
    buffers = func.buffers
    if any(dtype != str(buffer.dtype) for buffer, dtype in zip(buffers, kinds[::2])):
        return None
    passed = [param.var for param in func.params if isinstance(param, Scalar) and param.var in func.sizes]
    shapes = dict(zip(buffers, kinds[1::2]))
    sizes = read_sizes(func, shapes, dict(zip(passed, kinds[2 * len(buffers) :])))
    if 0 in sizes.values():
        return None
    return [math.prod(shapes[b]) * b.dtype.bytes for b in buffers] + [sizes[size] for size in trailing_sizes(func)]
