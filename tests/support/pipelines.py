"""Small pipelines of integer stages, written one line to a stage, and what their lowered programs do."""

import random

import numpy as np

import tir
from tir.testing.assertions import results
from tir.testing.random_values import random_arguments

F = "x * x + 7 * x + 1"
F2 = "3 * x * x + 5 * y * y + x * y + 100"
BOX = " + ".join(f"f[y + {dy}, x + {dx}]" for dy in range(3) for dx in range(3))


def pipeline(*stages, source=None):
    """Each stage is (name, shape, value), over x or y and x; a fourth item is the extent of a sum over r.

    The last is the output. `source` is the shape of an input A.
    """
    *inner, (output, shape, *_) = stages

    def dims(shape):
        return "(" + "".join(f"{extent}, " for extent in shape) + ")"

    params = [f'A: T.Buffer({dims(source or ())}, "int32")'] * bool(source) + [
        f'{output}: T.Buffer({dims(shape)}, "int32")'
    ]
    sizes = [f"{size} = T.int32()" for size in "mn" if size in dims(shape)]
    if sizes:
        matched = [("A", source)] * bool(source) + [(output, shape)]
        params = [f"{name}_: T.handle" for name, _ in matched]
        sizes += [f'{name} = T.match_buffer({name}_, {dims(shape)}, "int32")' for name, shape in matched]
    lines = sizes + [f'{name} = T.alloc_buffer({dims(shape)}, "int32")' for name, shape, *_ in inner]
    for name, shape, value, *terms in stages:
        axes = ["c", "y", "x"][-len(shape) :]
        place, names = f"{name}[{', '.join(axes)}]", axes + ["r"] * len(terms)
        loops = ", ".join(f"{name}_{axis}" for axis in names)
        lines.append(f"for {loops} in T.grid{dims((*shape, *terms))}:")
        lines.append(f'    with T.block("{name}"):')
        lines.append(f'        {", ".join(names)} = T.axis.remap("{"S" * len(axes)}{"R" * len(terms)}", [{loops}])')
        lines += ["        with T.init():", f"            {place} = 0"] * len(terms)
        lines.append(f"        {place} = {f'{place} + ' * len(terms)}{value}")
    return tir.parse("\n    ".join([f"@T.prim_func\ndef main({', '.join(params)}):", *lines]))


def counts(sch, arguments=None, target=None, compiled=False):
    """{buffer: (evaluations, elements allocated)} of the lowered program, which must give the original's answer."""
    if arguments is None:
        arguments = random_arguments(sch.original, random.Random(0))
    expected = results(lambda *values: tir.interpret(sch.original, *values), arguments)
    lowered, stats = tir.lower(sch, target=target), []
    runs = [lambda *values: stats.append(tir.interpret(lowered, *values))] + ([tir.build(sch)] if compiled else [])
    for run in runs:
        for got, want in zip(results(run, arguments), expected):
            np.testing.assert_array_equal(got, want)
    return {name: (count, stats[0].allocated[name]) for name, count in stats[0].stores.items()}


def sum3(name):
    return f"{name}[x] + {name}[x + 1] + {name}[x + 2]"


def line(extent, value, points=10):
    return tir.Schedule(pipeline(("f", (extent,), F), ("g", (points,), value)))


def box():
    return tir.Schedule(pipeline(("f", (8, 10), F2), ("g", (6, 8), BOX)))


def place(sch, name, compute, store=None, memory="auto"):
    sch.compute_at(name, compute)
    sch.store_at(name, store, memory)
    return sch
