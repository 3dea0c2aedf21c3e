"""The schedules of tests/data/primitives, and the loop nests that TVM gives for them.

A file holds programs, each followed by the schedules to try on it:

    == name: A(8,8) C(8):int32 | B(8,n)     parameters, then temporaries; n and m are sizes; k=int32 is a scalar
    "B" over i<8 +k<4: init => store        a block under one loop per axis; + marks a reduce axis
    "B" at i<8=a*4+b where a<2: store       a block under the loops around it; other lines are TVMScript
    - split(loops("B")[0], [None, 4])       a schedule; with ! it must be refused, and with ~ its nest is not TVM's
"""

import ast
import functools
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "data" / "primitives"
RECORD = FOLDER / "tvm_nests.json"
_BLOCK = re.compile(r'^( *)"(.*?)" (over|at)(.*?)(?: where (.*?))?: (?:(.*) => )?(.*)$', re.MULTILINE)
_BUFFER = re.compile(r"(\w+)\((\S*)\)(?::(\w+))?")
_SIZES = {"n": 1000, "m": 3000}


@dataclass(frozen=True)
class Case:
    name: str
    program: str
    steps: str
    illegal: bool
    differs: bool

    def run(self, sch):
        methods = {name: getattr(sch, name) for name in dir(type(sch)) if callable(getattr(type(sch), name))}
        exec(
            self.steps, methods | {"size": lambda: _first_size(sch)} | {"block": sch.get_block, "loops": sch.get_loops}
        )


def _first_size(sch):
    if hasattr(sch, "func"):
        return sch.func.sizes[0]
    return next(loop.extent for loop in map(sch.get, sch.get_loops("C")) if not hasattr(loop.extent, "value"))


def _block_text(match):
    margin, name, how, axes, predicate, init, body = match.groups()
    head, loops = [], []
    for mark, axis, extent, binding in re.findall(r"(\+?)(\w+)<([^=\s]+)=?(\S*)", axes):
        loops += [f"for {axis}_ in range({extent}):"] * (how == "over")
        head.append(f"{axis} = T.axis.{'reduce' if mark else 'spatial'}({extent}, {binding or axis + '_'})")
    head += [f"T.where({predicate})"] * bool(predicate)
    head += ["with T.init():", *[f"    {line}" for line in init.split("; ")]] if init else []
    lines = ["    " * level + line for level, line in enumerate([*loops, f'with T.block("{name}"):'])]
    lines += ["    " * (len(loops) + 1) + line for line in head + body.split("; ")]
    return textwrap.indent("\n".join(lines), margin)


def program_text(buffers, body):
    params, temporaries = (
        [(name, f'[{dims}], "{dtype or "float32"}"') for name, dims, dtype in _BUFFER.findall(part)]
        for part in buffers.partition("|")[::2]
    )
    scalars = dict(re.findall(r"(\w+)=(\w+)", buffers))
    lines = [f"{size} = T.int32()" for size in _SIZES if re.search(rf"\b{size}\b", buffers) and size not in scalars]
    lines += [f"{name} = T.match_buffer({name}_, {shape})" for name, shape in params]
    lines += [f"{name} = T.alloc_buffer({shape})" for name, shape in temporaries]
    signature = ", ".join([f"{name}_: T.handle" for name, _ in params] + [f"{k}: T.{t}" for k, t in scalars.items()])
    text = "\n".join([*lines, _BLOCK.sub(_block_text, body)])
    return f"@T.prim_func\ndef main({signature}):\n{textwrap.indent(text, '    ')}\n"


@functools.cache
def cases():
    found = []
    for path in sorted(FOLDER.glob("*.txt")):
        for name, buffers, rest in re.findall(r"(?m)^== (.*?): (.*)\n((?:(?!==).*\n)*)", path.read_text()):
            program = program_text(buffers, re.sub(r"(?m)^[-~!] .*\n", "", rest))
            for mark, steps in re.findall(r"(?m)^([-~!]) (.*)", rest):
                found.append(Case(f"{path.stem}/{name}: {steps}", program, steps, mark == "!", mark == "~"))
    return found


def outline(script):
    """Each innermost block with the extents and kinds of its loops. Sizes are large; loops are in round two."""
    leaves, values = [], dict(_SIZES)

    def number(node):
        if isinstance(node, ast.Name):
            return values.get(node.id, 1)
        if isinstance(node, ast.Call) and node.func.attr in ("min", "max"):
            return {"min": min, "max": max}[node.func.attr](map(number, node.args))
        if isinstance(node, ast.Call):
            return number(node.args[-1])
        if isinstance(node, ast.BinOp):
            a, b = number(node.left), number(node.right)
            results = {
                ast.Add: a + b,
                ast.Sub: a - b,
                ast.Mult: a * b,
                ast.FloorDiv: a // (b or 1),
                ast.Mod: a % (b or 1),
            }
            return results[type(node.op)]
        return 1 if isinstance(node, ast.Subscript | ast.Compare) else ast.literal_eval(node)

    def visit(node, loops):
        if isinstance(node, ast.For):
            kind, ends = getattr(node.iter.func, "attr", "serial"), [number(arg) for arg in node.iter.args]
            mark = "" if kind == "serial" else kind[0]
            loops = loops + ([str(end) for end in ends] if kind == "grid" else [f"{ends[-1] - sum(ends[:-1])}{mark}"])
            names = [name.id for name in ast.walk(node.target) if isinstance(name, ast.Name)]
            values.update((name, min(end - 1, 1)) for name, end in zip(names, ends if kind == "grid" else ends[-1:]))
        count = len(leaves)
        for child in ast.iter_child_nodes(node):
            visit(child, loops)
        call = node.items[0].context_expr if isinstance(node, ast.With) else None
        if call and call.func.attr in ("block", "sblock") and len(leaves) == count:
            leaves.append(" ".join([f"{call.args[0].value if call.args else ''}:", *loops]))

    visit(ast.parse(script), [])
    return leaves
