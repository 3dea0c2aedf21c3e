"""Lowering: a list of named IR-to-IR passes from a scheduled program to what the C emitter takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from tir.analysis.verifier import verify_program
from tir.codegen.passes.checks import insert_checks
from tir.codegen.passes.coalesce import coalesce_loops
from tir.codegen.passes.compact import compact_buffers
from tir.codegen.passes.dots import group_products, load_words
from tir.codegen.passes.effort import SMALL_CODE, choose_effort, gets_small_code, runs_slowly
from tir.codegen.passes.erase import erase_blocks
from tir.codegen.passes.inits import hoist_inits
from tir.codegen.passes.invariants import hoist_stages
from tir.codegen.passes.jam import jam_rows
from tir.codegen.passes.lanes import choose_vector_loops
from tir.codegen.passes.nests import Pass
from tir.codegen.passes.packing import pack_gathers
from tir.codegen.passes.partition import separate_borders, separate_partial_tiles
from tir.codegen.passes.recurrences import carry_values
from tir.codegen.passes.registers import promote_to_registers
from tir.codegen.passes.share import share_values
from tir.codegen.passes.shuffles import split_masked_stores, use_shuffles
from tir.codegen.passes.siblings import join_parallel_loops, join_siblings
from tir.codegen.passes.slide import slide_windows
from tir.codegen.passes.steady import hoist_remainders, peel_warm_up
from tir.codegen.passes.threads import assign_threads, serialize_small_work
from tir.codegen.passes.tiles import shape_edge_tiles, shape_tiles
from tir.codegen.passes.transposes import tile_transposes
from tir.codegen.passes.unfuse import unfuse_loops
from tir.codegen.passes.unroll import unroll_loops
from tir.codegen.passes.vectorize import vectorize
from tir.codegen.target import Target
from tir.ir.errors import ProgramError
from tir.ir.stmt import Func

LOWERING: list[Pass] = [
    insert_checks,  # Acts on the verifier's findings, which name the statements of the function as given.
    slide_windows,  # Reads blocks and their storage levels, and allocates the buffers that it folds.
    compact_buffers,  # A parallel or vectorized loop may rest on it for its own copy of a temporary.
    choose_effort,  # Reads an annotation of the root block.
    erase_blocks,
    peel_warm_up,
    assign_threads,
    unfuse_loops,
    hoist_stages,
    hoist_inits,  # Leaves perfect nests for the next three.
    coalesce_loops,
    join_siblings,
    group_products,  # The loops that it adds need lanes too.
    choose_vector_loops,
    pack_gathers,
    shape_tiles,
    tile_transposes,
    separate_partial_tiles,
    shape_edge_tiles,
    separate_borders,
    jam_rows,  # After the borders are cut off, so that they are not copied.
    carry_values,  # Also after that, as a first iteration has nothing to read.
    join_parallel_loops,  # After the passes that need perfect nests.
    vectorize,
    load_words,
    unroll_loops,  # After vectorize, so that each statement is widened once.
    use_shuffles,
    promote_to_registers,  # Needs the constant indices that unrolling gives.
    share_values,
    split_masked_stores,  # After the tiles are in registers.
    hoist_remainders,  # After the passes that put named indices back in place.
    serialize_small_work,  # Counts the instructions that are left.
]


class HasFunc(Protocol):
    @property
    def func(self) -> Func: ...


def pass_names() -> list[str]:
    return [step.__name__ for step in LOWERING]


def _position(name: str) -> int:
    names = pass_names()
    if name not in names:
        raise ProgramError(f"there is no pass named {name!r}; the passes are {', '.join(names)}")
    return names.index(name)


def register_pass(new: Pass, after: str | None = None) -> None:
    """Adds `new(func, target) -> func` to every lowering, under its own name: after the pass named, or last."""
    if new.__name__ in pass_names():
        raise ProgramError(f"there is already a pass named {new.__name__!r}")
    LOWERING.insert(len(LOWERING) if after is None else _position(after) + 1, new)


def lower(
    program: Func | HasFunc,
    target: Target | None = None,
    passes: Sequence[str] | None = None,
    dump: Callable[[str, Func], None] | None = None,
) -> Func:
    """Verifies a function or a schedule, and runs `passes`, by default all. `dump` gets each one's name and result."""
    steps = list(LOWERING) if passes is None else [LOWERING[_position(name)] for name in passes]
    func = program if isinstance(program, Func) else program.func
    # A step may hide a fault of the program, as inlining does a read out of bounds.
    verify_program(getattr(program, "original", func))
    verify_program(func)
    target = target or Target.host()
    if passes is None and gets_small_code(func):
        lowered = _run(steps, func, target, None)
        if runs_slowly(lowered, func, target):
            func = replace(func, attrs={**func.attrs, SMALL_CODE: 0})
        elif not dump:
            return lowered
    return _run(steps, func, target, dump)


def _run(steps: Sequence[Pass], func: Func, target: Target, dump: Callable[[str, Func], None] | None) -> Func:
    for step in steps:
        func = step(func, target)
        if dump:
            dump(step.__name__, func)
    return func
