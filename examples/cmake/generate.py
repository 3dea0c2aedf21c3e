"""Writes two kernels as C into a folder, with their compiler flags: python generate.py FOLDER [TARGET]"""

import sys
from pathlib import Path

import tir

PROGRAMS = """
@T.prim_func
def smooth(x: T.handle, y: T.handle):
    n = T.int64()
    X = T.match_buffer(x, (n + 2,), "float32")
    Y = T.match_buffer(y, (n,), "float32")
    for i in range(n):
        with T.block("Y"):
            v = T.axis.spatial(n, i)
            Y[v] = X[v] * 0.25 + X[v + 1] * 0.5 + X[v + 2] * 0.25

@T.prim_func
def squash(y: T.handle):
    n = T.int64()
    Y = T.match_buffer(y, (n,), "float32")
    for i in range(n):
        with T.block("Y"):
            v = T.axis.spatial(n, i)
            Y[v] = T.tanh(Y[v])
"""


def main(folder, target_name=None):
    target = tir.Target(target_name) if target_name else tir.Target.host()
    folder, flags = Path(folder), {}
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("smooth", "squash"):
        sch = tir.Schedule(tir.parse(PROGRAMS, name))
        (loop,) = sch.get_loops(sch.get_block("Y"))
        outer, inner = sch.split(loop, [None, 1024])
        sch.parallel(outer)
        sch.vectorize(inner)
        c = tir.emit_c(sch, name=name, target=target)
        (folder / f"{name}.c").write_text(c.source)
        (folder / f"{name}.h").write_text(c.header)
        flags |= dict.fromkeys(c.flags)
    (folder / "flags.cmake").write_text(f"set(KERNEL_FLAGS {' '.join(flags)})\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
