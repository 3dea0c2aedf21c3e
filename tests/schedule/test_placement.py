"""Moves that look safe and are not."""

import numpy as np
import pytest

import tir
from tir.testing import assert_same_answer


def test_a_store_that_data_may_skip_is_not_overwritten_by_the_last_round():
    sch = tir.Schedule(
        tir.parse("""
@T.prim_func
def main(A: T.Buffer((2,), "int32"), B: T.Buffer((2,), "int32")):
    for i in range(2):
        with T.block("A"):
            vi = T.axis.spatial(2, i)
            A[vi] = 0
    for i in range(2):
        with T.block("B"):
            vi = T.axis.spatial(2, i)
            if 0 < A[0] + A[1]:
                B[vi] = 7
""")
    )
    with pytest.raises(tir.ScheduleError):
        sch.reverse_compute_at("B", sch.get_loops("A")[0])


def test_a_block_that_uses_an_outer_axis_keeps_its_predicate():
    sch = tir.Schedule(
        tir.parse("""
@T.prim_func
def main(A: T.Buffer((2, 3), "int32"), B: T.Buffer((2, 3), "int32")):
    for i, j in T.grid(2, 3):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj]
""")
    )
    i, j = sch.get_loops("B")
    outer, inner = sch.split(j, [None, 2])
    sch.reorder(outer, i, inner)
    sch.blockize(i)
    copy = sch.cache_write("B", 0, "global")
    sch.compute_at("B", sch.get_loops(copy)[0])
    arrays = [np.arange(6, dtype="int32").reshape(2, 3), np.zeros((2, 3), "int32")]
    assert_same_answer(sch.original, sch, arrays, compiled=True)
