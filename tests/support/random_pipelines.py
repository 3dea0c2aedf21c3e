"""Random pipelines of up to six stages, with random compute and storage levels, splits and parallel strips."""

import contextlib
import random
import re

import numpy as np
from support.pipelines import counts, pipeline

import tir
from tir.codegen.passes.checks import insert_checks
from tir.codegen.passes.slide import slid
from tir.testing.random_steps import random_schedule

TARGETS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
SIZES = {"y": "m", "x": "n"}
SYMBOLIC_ACCESSES = ["shift"] * 8 + ["reverse", "stride", "clamp", "clamp", "pad", "fixed"]
ACCESSES = [*SYMBOLIC_ACCESSES, "shift", "shift", "upsample", "upsample", "cycle", "other axis", "skew", "gather"]


def _text(extent, axis):
    """An extent is (a, b), for a * size + b."""
    times, plus = extent
    return f"{times} * {SIZES[axis]} + {plus}" if times else str(plus)


def _access(rng, axis, shape, symbolic):
    """(index, condition, extent): the first two have a place for an offset, and the last is what offset 0 needs."""
    times, plus = shape[axis]
    last, other = f"({_text(shape[axis], axis)} - 1)", rng.choice(list(shape))
    factor = rng.choice([2, 2, 3])
    kind = rng.choice(SYMBOLIC_ACCESSES if symbolic else ACCESSES)
    if (kind == "stride" and plus > 12) or (kind in ("stride", "reverse", "clamp") and times > 1):
        kind = "shift"
    return {
        "shift": (f"{axis} + {{}}", None, (times, plus)),
        "reverse": (f"{last} - {axis} + {{}}", None, (times, plus)),
        "stride": (f"{factor} * {axis} + {{}}", None, (factor * times, factor * plus)),
        "clamp": (f"T.max(T.min({axis} + {{}} - 1, {last}), 0)", None, (times, plus)),
        "pad": (f"{axis} + {{}} - 1", f"0 <= {axis} + {{}} - 1", (times, plus)),
        "fixed": ("{}", None, (0, 1)),
        "upsample": (f"({axis} + {{}}) // {factor}", None, (0, plus // factor + 1)),
        "cycle": (f"{axis} % {factor + 1} + {{}}", None, (0, factor + 1)),
        "other axis": (f"{other} + {{}}", None, shape[other]),
        "skew": (f"{axis} + {other} // 2 + {{}}", None, (0, plus + shape[other][1] // 2)),
        "gather": (f"A[{', '.join('0' for _ in shape)}] % 3 + {{}}", None, (0, 3)),
    }[kind]


def random_pipeline(rng):
    """Also gives each stage's consumers, the output first."""
    axes, symbolic = rng.choice(["x", "yx", "yx"]), rng.random() < 0.15
    names = [*"abcde"[: rng.randint(1, 5)], "o"]
    most = 20 if len(axes) == 1 else 8
    shapes = {"o": {axis: (1, 0) if symbolic else (0, rng.randint(2, most)) for axis in axes}}
    consumers, stages = {name: [] for name in ("A", *names)}, []
    for number, name in reversed(list(enumerate(names))):
        earlier = ["A", *names[:number]]
        terms = rng.choice([2, 3]) if rng.random() < 0.2 else 0
        parts = [f"{rng.randint(1, 9)} * {axis}" for axis in axes]
        for source in dict.fromkeys([earlier[-1], *rng.sample(earlier, rng.random() < 0.4)]):
            consumers[source].append(name)
            forms = [_access(rng, axis, shapes[name], symbolic) for axis in axes]
            for _ in range(rng.randint(1, 3)):
                offsets = [(rng.randint(0, 3), terms and rng.random() < 0.5) for _ in axes]
                written = [f"{offset} + r" if uses_term else offset for offset, uses_term in offsets]
                load = f"{source}[{', '.join(form[0].format(offset) for form, offset in zip(forms, written))}]"
                if tests := [form[1].format(offset) for form, offset in zip(forms, written) if form[1]]:
                    load = f"T.if_then_else({' and '.join(tests)}, {load}, 5)"
                parts.append(f"{rng.randrange(3, 40, 2)} * {load}")
                for axis, (_, _, (times, plus)), (offset, uses_term) in zip(axes, forms, offsets):
                    had = shapes.setdefault(source, {}).get(axis, (0, 1))
                    shapes[source][axis] = max(had[0], times), max(had[1], plus + offset + (terms - 1) * uses_term)
        extents = [_text(shapes[name][axis], axis).replace("1 * ", "").removesuffix(" + 0") for axis in axes]
        stages.append((name, extents, " + ".join(parts), *[terms] * bool(terms)))
    source = [_text(shapes["A"][axis], axis) for axis in axes]
    sizes = {axis: rng.randint(1, most) for axis in axes}
    arrays = [[shapes[name][axis][0] * sizes[axis] + shapes[name][axis][1] for axis in axes] for name in "Ao"]
    values = np.random.default_rng(rng.getrandbits(32))
    arguments = [values.integers(1, 1000, shape, "int32") for shape in arrays]
    return pipeline(*reversed(stages), source=source), {name: consumers[name] for name in names[::-1]}, arguments


def _reshape(sch, rng, name, own):
    """Splits and reorders the last `own` loops around a stage."""
    for loop in sch.get_loops(name)[-own:]:
        if rng.random() < 0.4:
            sch.split(loop, [None, rng.randint(2, 5)])
            own += 1
    if rng.random() < 0.3:
        with contextlib.suppress(tir.ScheduleError):
            sch.reorder(*rng.sample(sch.get_loops(name)[-own:], own))


def random_placement(sch, rng, consumers):
    rank = len(sch.func.params[0].shape)
    _reshape(sch, rng, "o", rank)
    usual = rng.choice(sch.get_loops("o"))
    for name, readers in list(consumers.items())[1:]:
        for _ in range(3 * (rng.random() < 0.95)):
            with contextlib.suppress(tir.ScheduleError), sch.all_or_nothing():
                around = sch.get_loops(rng.choice(readers))
                shared = [loop for loop in around if loop.var is usual.var]
                loop = rng.choice(shared if shared and rng.random() < 0.6 else around)
                sch.compute_at(name, loop)
                if rng.random() < 0.85:
                    level = rng.choice([None, *around[: around.index(loop)]])
                    sch.store_at(name, level, "register" if rng.random() < 0.15 else "auto")
                if rng.random() < 0.15 and len(sch.get_loops(name)) >= around.index(loop) + 1 + rank:
                    _reshape(sch, rng, name, rank)
                break
    for name in consumers:
        loops = sch.get_loops(name)
        for step, choices, share in ((sch.parallel, loops[:2], 0.5), (sch.vectorize, loops[-1:], 0.4)):
            with contextlib.suppress(tir.ScheduleError):
                if choices and rng.random() < share:
                    step(rng.choice(choices))
        with contextlib.suppress(tir.ScheduleError):
            if loops and rng.random() < 0.3:
                sch.decompose_reduction(name, rng.choice(loops[-3:]))
    if rng.random() < 0.2:
        random_schedule(sch, rng, 3)


def trial(seed, compiled=False, show=False):
    """Raises if the pipeline drawn from `seed` goes wrong. Returns what lowering said of its windows, less names."""
    rng = random.Random(seed)
    func, consumers, arguments = random_pipeline(rng)
    sch = tir.Schedule(func)
    random_placement(sch, rng, consumers)
    target = tir.Target(rng.choice(TARGETS), cores=2)
    if show:
        print(sch.func, tir.lower(sch, passes=["insert_checks", "slide_windows"]), sep="\n")
    counts(sch, arguments, target, compiled)
    notes = [note for window in slid(insert_checks(sch.func, target))[1] for note in window.notes]
    return [re.sub(r"loop \w+|\d+|\b[b-e]\b", "_", note) for note in notes]
