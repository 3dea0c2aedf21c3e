"""Layouts from TVM's traces that name a scalar parameter, or pad with an element of the buffer itself."""

import numpy as np
import pytest
from support.nests import program_text

import tir

COPY = '"B" over i<6: B[i] = A[i]\n"C" over i<6: C[i] = B[i] + 1'


def replayed(buffers, block, arguments):
    sch = tir.Schedule(tir.parse(program_text(buffers, COPY)))
    trace = tir.Trace.parse(f'sch.transform_layout(sch.get_block("{block}"), ("write", 0), {arguments})')
    trace.apply(sch)
    again = tir.Schedule(sch.original)
    tir.Trace.parse(str(sch.trace)).apply(again)
    assert again.func == sch.func == tir.parse(sch.func.script())
    return tir.build(sch)


@pytest.mark.parametrize(("place", "padding"), [("(4 * a + b) % 6", [11, 21]), ("5", [61, 61])])
def test_padding_that_repeats_an_element(place, padding):
    kernel = replayed("A(6):int32 C(6):int32 | B(6):int32", "C", f"lambda i: (i // 4, i % 4), lambda a, b: C[{place}]")
    c = np.zeros((2, 4), "int32")
    kernel(np.arange(10, 70, 10, dtype="int32"), c)
    assert c.ravel().tolist() == [11, 21, 31, 41, 51, 61, *padding]


def test_padding_that_comes_before_its_element():
    kernel = replayed("A(6):int32 C(6):int32 | B(6):int32", "C", "lambda i: (i + 2,), lambda a: C[5 - a]")
    assert kernel(np.arange(10, 70, 10, dtype="int32")).tolist() == [61, 51, 11, 21, 31, 41, 51, 61]


def test_padding_from_another_buffer_is_refused():
    with pytest.raises(tir.ScheduleError, match="one element of C"):
        replayed("A(6):int32 C(6):int32 | B(6):int32", "C", "lambda i: (i // 4, i % 4), lambda a, b: A[b]")


@pytest.mark.parametrize("width", [4, 1, 9, 0, -3])
def test_a_temporary_in_tiles_whose_width_is_a_parameter(width):
    kernel = replayed("A(6):int32 C(6):int32 k=int32 | B(6):int32", "B", "lambda i: (i // k, i % k), 0")
    c = np.zeros(6, "int32")
    kernel(np.arange(6, dtype="int32"), c, width)
    assert c.tolist() == [1, 2, 3, 4, 5, 6]
