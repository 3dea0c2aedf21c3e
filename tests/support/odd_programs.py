"""Random programs of odd build: loops that skip, repeat or run backwards, and blocks that do more than one store."""

import contextlib
import textwrap

import tir
from tir.analysis.verifier import verify_program

SIDE = 5
# For an axis `{v}` of extent `{n}`: its loops, domain, binding, and what the block's predicate must say.
BINDINGS = [
    *[(["{v}0 in range({n})"], "{n}", "{v}0", "")] * 6,
    (["{v}0 in range({n} + 2)"], "{n}", "{v}0 - 1", "1 <= {v}0 and {v}0 <= {n}"),
    (["{v}0 in range({n})"], "{n}", "{n} - 1 - {v}0", ""),
    (["{v}0 in range(1, {n} + 1)"], "{n}", "{v}0 - 1", ""),
    (["{v}0 in range(1, {n})"], "(1, {n})", "{v}0", ""),
    (["{v}0 in range(1, {n})"], "{n}", "{v}0", ""),
    (["{v}0 in range({n} - 1)"], "{n}", "{v}0", ""),
    (["{v}0 in range(({n} + 1) // 2)"], "{n}", "{v}0 * 2", ""),
    (["{v}0 in range(2)", "{v}1 in range(2)"], "{n}", "{v}0 * 2 + {v}1", "{v}0 * 2 + {v}1 < {n}"),
    (["{v}0 in range(2)", "{v}1 in range(2)"], "{n}", "{v}0 + {v}1", "{v}0 + {v}1 < {n}"),
    (["{v}0 in range(2)", "{v}1 in range({n})"], "{n}", "{v}1", ""),
    (["{v}0 in range({n})"], "{n}", "{v}0", "{v}0 != 1"),
    (["{v}0 in range({n})"], "{n}", "({v}0 + 1) % {n}", ""),
    ([], "{n}", "0", ""),
]
BODIES = [
    *["{out} = {value}"] * 6,
    "x: T.int32 = {value}\n{out} = x * x",
    "if {i} < 2:\n    {out} = {value}",
    "if {term} < 0:\n    {out} = {value}",
    "if {i} == 1:\n    {out} = {value}\nelse:\n    {out} = {term}",
    "{out} = {value}\nY[{i}, 0] = {term}",
    "{out} = {term}\n{out} = {out} + {value}",
    "S = T.alloc_buffer((1,), 'int32')\nS[0] = {value}\n{out} = S[0] + 1",
    "for q in range(2):\n    {out} = {value} + q",
    "for q in range(2):\n    with T.block('{name}_in'):\n        w = T.axis.reduce(2, q)\n        {out} += {term}",
    "with T.block('{name}_in'):\n    T.where({i} != 2)\n    {out} = {value}",
    "with T.block('{name}_in'):\n    {out} = {value}",
    "x: T.int32 = {term}\nwith T.block('{name}_in'):\n    {out} = x + {value}",
    "for q in range(3):\n    with T.block('{name}_in'):\n        w = T.axis.spatial(3, q)\n        {row} = {value}",
]
UPDATES = ["{out} + {term}"] * 4 + ["T.max({out}, {term})", "{out} * 2 + {term}", "{term} - {out}", "{term}"]
INITS = ["{out} = 0"] * 3 + ["{out} = 3", "{out} = A[{i}, 0]", "{out} = {out} + 1", ""]


def _index(rng, axes):
    one, other = rng.choice(axes), rng.choice(axes)
    return rng.choice([one] * 6 + [f"{one} + 1", f"3 - {one}", f"{one} // 2", f"({one} + {other}) % {SIDE}", "0"])


def _stage(rng, name, target, sources):
    spatial, reduce = ["i", "j"][: rng.choice([1, 2, 2])], ["k", "l"][: rng.choice([0, 0, 1, 1, 2])]
    loops, head, conditions = [], [], []
    for axis in spatial + reduce:
        own, domain, binding, condition = rng.choice(BINDINGS)
        fill = {"v": axis, "n": rng.choice([3, 4, 4, 2])}
        loops += [loop.format(**fill) for loop in own]
        head.append(f"{axis} = T.axis.{'reduce' if axis in reduce else 'spatial'}({domain}, {binding})".format(**fill))
        conditions += [condition.format(**fill)] * bool(condition)
    if rng.random() < 0.2:
        rng.shuffle(loops)
    if len(loops) > 1 and rng.random() < 0.15:
        conditions.append("{} <= {}".format(*[loop.split()[0] for loop in rng.sample(loops, 2)]))
    head += [f"T.where({' and '.join(conditions)})"] * bool(conditions)
    axes = spatial + reduce

    def term():
        plain = f"i, {axes[-1] if len(axes) > 1 else 0}"
        return f"{rng.choice(sources)}[{plain if rng.random() < 0.6 else f'{_index(rng, axes)}, {_index(rng, axes)}'}]"

    place = (
        f"i, {'j' if 'j' in spatial else 0}"
        if rng.random() < 0.7
        else f"{_index(rng, spatial)}, {_index(rng, spatial)}"
    )
    fill = {"name": name, "i": "i", "out": f"{target}[{place}]", "row": f"{target}[i, w]", "term": term()}
    fill["value"] = rng.choice(UPDATES).format(**fill) if reduce else f"{fill['term']} + {term()} * 2"
    if reduce and (init := rng.choice(INITS)):
        head += ["with T.init():", "    " + init.format(**fill)]
    text = f"with T.block('{name}'):\n" + textwrap.indent("\n".join([*head, rng.choice(BODIES).format(**fill)]), "    ")
    for loop in reversed(loops):
        text = f"for {loop}:\n" + textwrap.indent(text, "    ")
    return text


def _text(rng):
    shape, temporaries = f"({SIDE}, {SIDE}), 'int32'", ["B", "C"][: rng.randint(1, 2)]
    lines, stages, sources = [f"{name} = T.alloc_buffer({shape})" for name in temporaries], [], ["A"]
    for name in [*temporaries, "X"]:
        if name != "X" and rng.random() < 0.3:
            lines.append(f"for a, b in T.grid({SIDE}, {SIDE}):\n    {name}[a, b] = a - b")
        stages.append(_stage(rng, name, name, sources))
        sources = [*sources[-2:], name, name] if rng.random() < 0.9 else ["X", "Y", name]
    if rng.random() < 0.15:
        stages = ["for t in range(2):\n" + textwrap.indent("\n".join(stages), "    ")]
    signature = ", ".join(f"{name}: T.Buffer({shape})" for name in "AXY")
    return f"@T.prim_func\ndef main({signature}):\n" + textwrap.indent("\n".join(lines + stages), "    ")


def odd_program(rng):
    """One that is valid and reads no unwritten temporary."""
    while True:
        with contextlib.suppress(tir.ProgramError):
            func = tir.parse(_text(rng))
            if not verify_program(func).zeroed:
                return func
