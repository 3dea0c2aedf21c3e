import re
import runpy

import pytest
from support.corpus import ROOT

import tir
from tir import te
from tir.rewriting import (
    Apply,
    Const,
    Op,
    Postproc,
    build,
    register_postproc,
    register_primitive,
    rewrite_expressions,
)
from tir.schedule.state import PRIMITIVES

EXAMPLE = runpy.run_path(str(ROOT / "examples/own_rewrite.py"), run_name="__main__not")


def test_the_kit_shrinks_a_planted_fault_to_a_test_that_fails():
    with pytest.raises(AssertionError) as failure:
        tir.testing.assert_keeps_answer(EXAMPLE["peel_last_wrongly"])
    report = str(failure.value)
    assert len(re.search(r"'''\n(@T.*?)\n'''", report, re.DOTALL)[1].splitlines()) <= 10
    scope = dict(EXAMPLE)
    exec(re.sub("from __main__not .*", "", report[report.index("import numpy") :]), scope)
    with pytest.raises(AssertionError, match="another answer"):
        scope["test_rewrite_keeps_the_answer"]()


def test_a_rewrite_that_changes_nothing_is_not_passed():
    with pytest.raises(AssertionError, match="nothing was tested"):
        tir.testing.assert_keeps_answer(lambda sch: sch.func, examples=5)


@pytest.fixture
def shift_for(monkeypatch):
    def use_shifts(func, amount: int):
        def rule(expr):
            match expr:
                case Apply(Op.MUL, (value, Const(4))) if value.has_load:
                    return build.binary(Op.SHL, value, build.const(amount, value.dtype))
            return None

        return rewrite_expressions(func, rule)

    register_primitive(use_shifts)
    X = te.placeholder(100, "int32")
    yield tir.Schedule(te.function(X, te.compute(100, lambda i: X[i] * 4, name="Y")))
    del tir.Schedule.use_shifts, PRIMITIVES["use_shifts"]


def test_a_registered_primitive_is_proved_traced_and_replayed(shift_for):
    shift_for.use_shifts(2)
    assert "<<" in shift_for.func.script() or "shift_left" in shift_for.func.script()
    for trace in (tir.Trace.from_json(shift_for.trace.to_json()), tir.Trace.parse(str(shift_for.trace))):
        again = tir.Schedule(shift_for.original)
        trace.apply(again)
        assert again.func == shift_for.func


def test_a_wrong_use_of_a_registered_primitive_is_refused(shift_for):
    with pytest.raises(tir.ScheduleError, match=r"cannot use_shifts: the programs differ: Y\["):
        shift_for.use_shifts(3)
    assert shift_for.func is shift_for.original and not shift_for.steps


def test_a_built_in_primitive_cannot_be_replaced():
    def split(func):
        return func

    with pytest.raises(tir.ScheduleError, match="already has"):
        register_primitive(split)


def test_a_registered_postprocessor_runs_last_and_its_rejection_undoes_all(monkeypatch):
    monkeypatch.setattr(tir.rewriting, "DEFAULTS", defaults := list(tir.postproc.DEFAULTS))
    monkeypatch.setattr(tir.postproc, "DEFAULTS", defaults)

    @register_postproc
    class NoInitBlocks(Postproc):
        def rewrite(self, sch):
            return "_init" not in sch.func.script()

    X, k = te.placeholder((4, 4)), te.reduce_axis(4)
    sch = tir.Schedule(te.function(X, te.compute(4, lambda i: te.sum(X[i, k], k))))
    assert not tir.postproc.apply(sch)
    assert sch.func is sch.original and not sch.steps
