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


DEAD_READ = """
@T.prim_func
def main(A: T.Buffer((64, 8), "int32"), B: T.Buffer((64, 8), "int32"), C: T.Buffer((4,), "int32")):
    row = T.alloc_buffer((8,), "int32")
    for i in range(64):
        for j in range(8):
            row[j] = A[i, j]
        for j in range(8):
            with T.block("B"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = row[7 - vj]
    for k in range(2):
        with T.block("C"):
            vk = T.axis.spatial(4, k * 2)
            C[vk] = T.if_then_else(vk % 2 == 1, row[0], 1)
"""


def test_a_read_that_never_runs_still_keeps_a_temporary_outside_the_loop():
    sch = tir.Schedule(tir.parse(DEAD_READ))
    with pytest.raises(tir.ScheduleError):
        sch.parallel(sch.get_loops("B")[0])


def test_a_buffer_that_is_only_listed_as_read_follows_its_new_layout():
    text = DEAD_READ.replace("C[vk] = T.if_then_else(vk % 2 == 1, row[0], 1)", "T.reads(row[0])\n            C[vk] = 1")
    sch = tir.Schedule(tir.parse(text))
    sch.transform_layout("B", "row", lambda j: (j // 2, j % 2))
    assert tir.parse(sch.func.script()) == sch.func


def test_a_block_that_never_runs_takes_no_storage_level():
    sch = tir.Schedule(tir.parse(DEAD_READ.replace("C[vk] =", "T.where(k > 5)\n            C[vk] =")))
    with pytest.raises(tir.ScheduleError, match="never writes"):
        sch.store_at("C", sch.get_loops("C")[0])


def test_a_cache_is_refused_for_a_reader_outside_the_loop_of_two_writers():
    sch = tir.Schedule(
        tir.parse("""
@T.prim_func
def main(A: T.Buffer((4,), "int32"), B: T.Buffer((1,), "int32")):
    for i in range(4):
        with T.block("first"):
            vi = T.axis.spatial(4, i)
            A[vi] = 1
        with T.block("second"):
            vi = T.axis.spatial(4, i)
            A[vi] = 2
    with T.block("B"):
        B[0] = A[0]
""")
    )
    with pytest.raises(tir.ScheduleError):
        sch.cache_write("first", 0, "global", ["B"])
