"""Pipelines written one stage a line, and a short notation for their loop nests."""

import re

import tir
from tir.ir.stmt import Block, For

_STAGE = re.compile(r"(?:(\w+): )?(\w+)\[(.*?)\] (\+?=) (.*?)(?: over (.*))?")


def pipeline_text(stages, params, dtype="int32"):
    """Stages are like "f[i:4, j:3] = X[i, j] + 1", "s[i:4] += f[i, k] over k:3" or "update: f[i:4] = f[i] * 2".

    `params` are like "X[4, 3]", or the name of a stage's buffer. The other buffers are temporaries.
    """
    shapes, lines = {}, []
    for stage in stages:
        name, buffer, spatial, operator, value, reduced = _STAGE.fullmatch(stage).groups()
        own, terms = ([axis.split(":") for axis in part.split(", ")] if part else [] for part in (spatial, reduced))
        shapes.setdefault(buffer, ", ".join(extent for _, extent in own))
        axes = own + terms
        target = f"{buffer}[{', '.join(var for var, _ in own) or '()'}]"
        body = [f"{var} = T.axis.{'reduce' if [var, n] in terms else 'spatial'}({n}, {var}_)" for var, n in axes]
        body += ["with T.init():", f"    {target} = 0"] * (operator == "+=")
        body.append(f"{target} = {f'{target} + ' * (operator == '+=')}{value}")
        nest = [f"for {var}_ in range({extent}):" for var, extent in axes] + [f'with T.block("{name or buffer}"):']
        lines += ["    " * depth + line for depth, line in enumerate(nest)]
        lines += ["    " * len(nest) + line for line in body]
    declared = {}
    for param in params:
        name, _, shape = param.rstrip("]").partition("[")
        declared[name] = shape or shapes[name]
    head = [f"{size} = T.int32()" for size in sorted(set(re.findall(r"[a-z]", "".join(declared.values()))))]
    head += [f'{name} = T.match_buffer({name}_, [{shape}], "{dtype}")' for name, shape in declared.items()]
    head += [f'{name} = T.alloc_buffer([{shape}], "{dtype}")' for name, shape in shapes.items() if name not in declared]
    signature = ", ".join(f"{name}_: T.handle" for name in declared)
    return f"@T.prim_func\ndef main({signature}):\n" + "".join(f"    {line}\n" for line in head + lines)


def schedule_of(*stages, params):
    return tir.Schedule(tir.parse(pipeline_text(stages, params)))


def outline(sch):
    """Such as "i{j{A} j{B C}}": the first letter of each loop's name, and the blocks."""

    def text(stmt):
        if isinstance(stmt, Block):
            return stmt.name
        inner = " ".join(map(text, stmt.body))
        return f"{stmt.var.name[0] if isinstance(stmt, For) else 'if'}{{{inner}}}"

    return " ".join(map(text, sch.func.root.body))
