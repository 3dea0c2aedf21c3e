"""Holds the engine's answer about one random step against brute force."""

import contextlib
import random
import sys
from unittest import mock

from support.brute_force import DependsOnData, events, flipped, is_real, misplaces_storage, races

import tir
from tir.analysis.answers import PROVED
from tir.ir.stmt import For
from tir.ir.visit import walk
from tir.schedule.refusal import require
from tir.testing.assertions import assert_same_answer
from tir.testing.random_programs import random_program
from tir.testing.random_steps import random_schedule, random_step
from tir.testing.random_values import random_arguments

_SIZES = ({"n": 1, "m": 1}, {"n": 5, "m": 3}, {"n": 9, "m": 7})
_ORDER_STEPS = ["parallel", "vectorize", "reorder"]


def _unchecked(sch, seed, names):
    """The step taken whatever the engine says, and its objections. No schedule if the step cannot even be built."""
    objections, forced = [], sch.copy()

    def note(answer, action, hint=""):
        objections.extend([answer] * (answer is not PROVED))

    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("tir.schedule") and getattr(module, "require", None) is require:
                stack.enter_context(mock.patch.object(module, "require", note))
        try:
            random_step(forced, random.Random(seed), names)
        except Exception:
            if not objections and not isinstance(sys.exception(), tir.ScheduleError):
                raise
            return None, objections
    return forced, objections


def _breaks_order(before, after, listed):
    """For a reorder. Terms of a reduction may swap, as may two stores of one point; the run tells if that matters."""
    old, new = ([s.var for s in walk(func.root) if isinstance(s, For)] for func in (before, after))
    moved = [n for n, (a, b) in enumerate(zip(old, new)) if a is not b]
    band = slice(moved[0], moved[-1] + 1) if moved and set(old) == set(new) else None
    pairs = flipped(before, listed, old[band], new[band]) if band else ()
    pairs = [(a, b) for a, b in pairs if not (a.writes and b.writes and (a.block, a.point) == (b.block, b.point))]
    return any(a.block is not b.block or a.in_init or b.in_init or not _reduces(a.block) for a, b in pairs)


def _reduces(block):
    return any(axis.kind.value == "reduce" for axis in block.axes)


def _is_legal(before, after, name, rng):
    for sizes in _SIZES if before.sizes else _SIZES[:1]:
        listed = events(after, sizes)
        if races(after, listed) or misplaces_storage(after, listed):
            return False
        if name == "reorder" and _breaks_order(before, after, events(before, sizes)):
            return False
        try:
            for _ in range(2):
                assert_same_answer(before, after, random_arguments(before, rng, sizes))
        except AssertionError:
            return False
    return True


def verdicts(seed):
    """For a few steps on one program: the step's name, and "accepted", "illegal", "unproved" or "overcautious".

    The last two are legal by brute force: the engine had no answer, or objected to something that is harmless here.
    """
    rng = random.Random(seed)
    sch = tir.Schedule(random_program(rng))
    random_schedule(sch, rng, rng.randint(0, 8))
    for names in (_ORDER_STEPS, _ORDER_STEPS, None, None, None):
        forced, objections = _unchecked(sch, rng.getrandbits(32), names)
        if forced is None:
            continue
        name = forced.steps[-1].name
        with contextlib.suppress(DependsOnData):
            legal = _is_legal(sch.func, forced.func, name, rng)
            assert legal or objections, f"accepted an illegal step\n{sch.original}\n{forced.trace}"
            found = objections[0] if objections and isinstance(objections[0], tir.Counterexample) else None
            if found and found.second and name in _ORDER_STEPS and max(found.sizes.values(), default=0) < 100:
                real = any(is_real(found, events(func, found.sizes)) for func in (sch.func, forced.func))
                assert real or "depending on the data" in str(found), f"{found}\n{sch.original}\n{forced.trace}"
            kind = "accepted" if not objections else "illegal" if not legal else "overcautious" if found else "unproved"
            yield name, kind, objections[:1]
