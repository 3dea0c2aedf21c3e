"""Random graphs of stages, scheduled with merge, compute_with and inline_at."""

import contextlib
import random

from support.stage_programs import pipeline_text

import tir
from tir.analysis.verifier import verify_program
from tir.ir.visit import loaded_buffers
from tir.schedule.site import all_blocks, find_block
from tir.testing.assertions import assert_same_answer
from tir.testing.random_values import random_arguments


def _index(rng, axes, axis, extent):
    """Mostly the axis of the same name; where the reader has none, it broadcasts or picks."""
    var = axis if axis in axes and rng.random() < 0.9 else rng.choice([*axes, "0"])
    index = rng.choice([var] * 12 + [f"{var} + 1", f"{var} - 1", f"{extent} - 1 - {var}", f"{var} // 2"])
    return index if axes.get(index) == extent else f"T.max(T.min({index}, {extent} - 1), 0)"


def random_graph(rng):
    extents = {axis: str(rng.choice([2, 3, 4, 4, 6])) for axis in "ijk"[: rng.randint(1, 3)]}
    if rng.random() < 0.15:
        extents["i"] = "n"
    shapes, stages, unread = {"X": extents}, [], {}
    for number in range(rng.randint(2, 8)):
        name = f"S{number}"
        axes = {axis: extent for axis, extent in extents.items() if rng.random() < 0.85} or dict(extents)
        if rng.random() < 0.15:
            axes[rng.choice(list(axes))] = str(rng.choice([1, 1, 3, 5]))
        reduced = {axis: extent for axis, extent in extents.items() if axis not in axes and rng.random() < 0.6}
        target = rng.choice(list(shapes)) if rng.random() < 0.12 else name
        if target != name:
            axes, reduced = shapes[target], {}
        terms = [str(number + 1), rng.choice(list(axes))]
        for source in [rng.choice(list(shapes)[-rng.choice([2, 8]) :]) for _ in range(rng.randint(1, 3))]:
            indices = [_index(rng, axes | reduced, *dimension) for dimension in shapes[source].items()]
            terms.append(f"{source}[{', '.join(indices)}] * {rng.randint(1, 5)}")
            unread.pop(source, None)
        shapes[target], unread[target] = axes, None
        own, over = (", ".join(f"{axis}:{extent}" for axis, extent in part.items()) for part in (axes, reduced))
        stages.append(
            f"{name}: {target}[{own}] {'+=' if over else '='} {' + '.join(terms)}" + f" over {over}" * bool(over)
        )
    outputs = [name for name in list(shapes)[1:] if name in unread or rng.random() < 0.1]
    return tir.parse(pipeline_text(stages, [f"X[{', '.join(extents.values())}]", *outputs]))


def _reshape(sch, rng, names):
    """The same loop steps on most stages, so that their loops still tend to correspond."""
    kind, at, factor = (
        rng.choice(["fuse", "split", "both", "reorder", "parallel"]),
        rng.randint(0, 1),
        rng.randint(2, 5),
    )
    for name in names:
        loops = sch.get_loops(name)[at:]
        if loops and rng.random() < 0.9:
            with contextlib.suppress(tir.ScheduleError):
                loop = sch.fuse(*loops[:2]) if kind in ("fuse", "both") else loops[0]
                if kind in ("split", "both"):
                    sch.split(loop, [None, factor])
                elif kind == "reorder":
                    sch.reorder(*loops[::-1])
                elif kind == "parallel":
                    sch.parallel(loop)


def _inline(sch, rng, names):
    chosen = rng.sample(names, rng.randint(1, min(len(names), 4)))
    positions = {name: rng.choice([None, -1, 1, 1, rng.randint(0, len(sch.get_loops(name)))]) for name in chosen}
    best_effort = rng.random() < 0.3
    if rng.random() < 0.25:
        sch.inline_at()
        return
    consumers = {name: sch.get_consumers(name) for name in chosen}
    sch.inline_at(positions, best_effort)
    for name, position in positions.items():
        site = find_block(sch.func, sch.get_block(name))
        written = {stmt.buffer for stmt in site.node.body}
        shared = site.loops[:position] if position and position > 0 and not best_effort else []
        for consumer in [find_block(sch.func, block) for block in consumers[name][:1]]:
            if shared and shared[-1].length != 1 and not written.isdisjoint(loaded_buffers(consumer.node)):
                assert shared[-1] in consumer.loops, f"{name} is not at its position"


def _step(sch, rng, kind):
    names = [block.name for block in all_blocks(sch.func)[1:]]
    first, second = rng.sample(names, 2)
    loops, others = sch.get_loops(first), sch.get_loops(second)
    depth = rng.randrange(max(min(len(loops), len(others)), 1))
    if kind == "reshape":
        _reshape(sch, rng, names)
    elif kind == "inline_at":
        _inline(sch, rng, names)
    elif kind == "compute_with" and others:
        sch.compute_with(first, others[depth])
    elif kind == "merge" and loops and others:
        sch.merge(loops[depth], others[depth], *sch.get_loops(rng.choice(names))[depth : depth + (rng.random() < 0.2)])
    elif kind == "compute_at" and (places := [each for b in sch.get_consumers(first) for each in sch.get_loops(b)]):
        sch.compute_at(first, rng.choice(places))
        if rng.random() < 0.6:
            sch.store_at(first, rng.choice([None, *sch.get_loops(first)[:1]]))


def _graph_schedule(rng, refusals):
    sch = tir.Schedule(random_graph(rng))
    kinds = ["reshape"] * rng.randint(0, 2)
    kinds += rng.choices(
        ["compute_with", "inline_at", "merge", "compute_at", "reshape"], [5, 4, 2, 1, 1], k=rng.randint(1, 6)
    )
    for kind in kinds:
        before = sch.func
        try:
            _step(sch, rng, kind)
        except tir.ScheduleError as refusal:
            assert sch.func is before or kind == "compute_at"
            refusals.append((kind, refusal))
    return sch


def _window_schedule(rng):
    """Two stencils of one producer share a loop, under which it slides. Every step is legal."""
    count, width = rng.randint(3, 9), rng.randint(1, 5)
    stages, step = [], rng.choice([1, 1, 2])
    for name in "fg":
        rows = sorted(rng.sample(range(5), rng.randint(1, 3)))
        taps = [f"p[y * {step} + {row}, x + {rng.randint(0, 2)}] * {rng.randint(1, 5)}" for row in rows]
        stages.append(
            f"{name}[y:{count + rng.choice([0, 0, 1, -2])}, x:{width + rng.choice([0, 0, 1])}] = {' + '.join(taps)}"
        )
    producer = f"p[y:{count * step + 6}, x:{width + 3}] = X[y, x] * 3 + y"
    sch = tir.Schedule(tir.parse(pipeline_text([producer, *stages], ["X[24, 8]", "f", "g"])))
    strips, factor = rng.random() < 0.4, rng.randint(2, 4)
    for name in "fg" if strips else ():
        sch.parallel(sch.split(sch.get_loops(name)[0], [None, factor])[0])
    child, parent = rng.sample("fg", 2)
    loops, depth = sch.get_loops(parent), strips + rng.randint(0, 1)
    sch.compute_with(child, loops[depth])
    sch.compute_at("p", loops[rng.randint(strips, depth)])
    sch.store_at("p", loops[0] if strips else None)
    return sch


def check_graph(seed, compiled=False, show=False):
    """Raises if the schedule drawn from `seed` goes wrong. Gives it, and the steps that were refused."""
    rng, refusals = random.Random(seed), []
    sch = _window_schedule(rng) if seed % 7 == 0 else _graph_schedule(rng, refusals)
    if show:
        print(sch.original, sch.trace, sch.func, sep="\n")
    arguments = random_arguments(sch.original, rng, {"n": rng.randint(1, 7)})
    verify_program(sch.func)
    assert tir.parse(sch.func.script()) == sch.func, "the printed program parses to another"
    assert_same_answer(sch.original, sch, arguments, compiled)
    assert_same_answer(sch.original, tir.lower(sch), arguments)
    if all(step.name != "compute_at" for step in sch.steps):
        assert tir.interpret(sch, *arguments).stores == tir.interpret(sch.original, *arguments).stores
    return sch, refusals
