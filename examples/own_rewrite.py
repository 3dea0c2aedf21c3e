"""A rewrite of one's own with an off-by-one in it, and the property test that finds and shrinks it.

python examples/own_rewrite.py
"""

import tir
from tir.rewriting import Const, For, LoopKind, clone, loop_var, rewrite_statements


def peel_last(sch, mistake=0):
    """Takes the last iteration out of each serial loop."""

    def rule(stmt):
        match stmt:
            case For(var, Const(count), body, LoopKind.SERIAL, Const(0)) if count > 1:
                shorter = loop_var(var.name, Const(count - 1))
                loop = For(shorter, Const(count - 1 - mistake), clone(body, {var: shorter}))
                return (loop, *clone(body, {var: Const(count - 1)}))
        return None

    return rewrite_statements(sch.func, rule)


def peel_last_wrongly(sch):
    return peel_last(sch, mistake=1)


if __name__ == "__main__":
    try:
        tir.testing.assert_keeps_answer(peel_last_wrongly)
    except AssertionError as failure:
        print(failure)
    tir.testing.assert_keeps_answer(peel_last, examples=50)
    print("Without the mistake, it keeps the answer.")
