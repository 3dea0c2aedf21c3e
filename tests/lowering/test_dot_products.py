"""Sums of products of narrow integers are taken a word at a time, exactly."""

from itertools import product

import numpy as np
import pytest
from support import lowering_cases as cases
from support.lowering_cases import DOTS, arrays_for, as_if_large, assert_every_pass_is_right, results

import tir

TARGETS = {"dots": DOTS} | {name: tir.Target(name, 2) for name in ("x86-64-v2", "x86-64-v3", "x86-64-v4")}
BYTES = list(product(("int8", "uint8"), repeat=2))


def tiled(func, rows=4, columns=32):
    sch = tir.Schedule(as_if_large(func))
    i, j, *terms = sch.get_loops(sch.get_child_blocks(sch.get_block("root"))[0])
    (i0, i1), (j0, j1) = sch.split(i, [None, rows]), sch.split(j, [None, columns])
    sch.reorder(j0, i0, *terms, i1, j1)
    sch.parallel(j0)
    sch.vectorize(j1)
    return sch


def assert_is_right(sch, target, arrays):
    """Compiled if this machine can run it, and else interpreted once it is lowered."""
    expected = results(sch.original, arrays)
    if target.runs_on(tir.Target.host()):
        tir.build(sch, target=target)(*arrays)
    else:
        tir.interpret(tir.lower(sch, target), *arrays)
    np.testing.assert_equal(arrays, expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("types", BYTES, ids="-".join)
def test_bytes_of_either_sign_are_taken_four_at_a_time(types, transposed):
    sch = tiled(cases.byte_product(9, 35, 23, types, transposed))
    source = tir.emit_c(sch, target=DOTS).source
    assert "vpdpbusd" in source and "B_words" in source and ("excess" in source) == (types[0] == types[1])
    assert_is_right(sch, DOTS, arrays_for(sch.func, {}))


@pytest.mark.parametrize("name", TARGETS)
def test_halves_are_taken_two_at_a_time(name):
    sch = tiled(cases.quantized(9, 32, 7))
    assert "add_dot2" in tir.emit_c(sch, target=TARGETS[name]).source
    rng, (a, b, c) = np.random.default_rng(0), arrays_for(sch.func, {})
    a[...], b[...] = rng.choice([-32766, -32767, -1, 5], a.shape), rng.choice([-125, -126, 0, 9], b.shape)
    assert_is_right(sch, TARGETS[name], [a, b, c])


@pytest.mark.parametrize("name", ["dots", "x86-64-v3"])
@pytest.mark.parametrize("make", [cases.byte_product, cases.byte_rows, cases.byte_conv])
def test_autoschedule_uses_them_at_symbolic_sizes(make, name):
    sch = tir.autoschedule(make("h", "w"), target=TARGETS[name], estimates={"h": 100, "w": 128})
    assert "add_dot" in tir.emit_c(sch, target=TARGETS[name]).source
    for sizes in ({"h": 1, "w": 1}, {"h": 9, "w": 69}):
        assert_is_right(sch, TARGETS[name], arrays_for(sch.func, sizes))


@pytest.mark.parametrize("make", [cases.byte_product, cases.byte_conv])
def test_each_pass_keeps_the_answer(make):
    sch = tiled(make(9, 16), 2, 16)
    assert_every_pass_is_right(sch, DOTS, arrays_for(sch.func, {}))


def test_rows_that_lie_along_the_terms_are_read_in_place():
    func = as_if_large(cases.byte_product(2, 3, 200, ("uint8", "int8"), transposed=True))
    source = tir.emit_c(func, target=DOTS).source
    assert "add_dot4_i32x16" in source and "_words" not in source and "load_every" not in source
    assert_is_right(tir.Schedule(func), DOTS, arrays_for(func, {}))


def test_the_memory_limit_counts_the_packed_operands():
    func = cases.byte_product(256, 256, 256)
    assert "_words" in tir.lower(tir.autoschedule(func, target=DOTS), DOTS).script()
    assert "_words" not in tir.lower(tir.autoschedule(func, target=DOTS, memory_limit=1000), DOTS).script()


@pytest.mark.parametrize("columns", ["4 - i", "T.max(T.min(N[i] * 99, 4 - i), 0)"])
def test_a_nest_that_is_empty_reads_nothing(columns):
    term = 'T.Cast("int32", A[i, k]) * T.Cast("int32", B[k, j])'
    nest = f"for i in range(5):\n    for k, j in T.grid(8, {columns}):\n"
    params = {"A": (4, 8, "int8"), "B": (8, 4, "int8"), "N": (5, "int32"), "C": (4, 4, "int32")}
    nest = nest + f"        C[i, j] = C[i, j] + {term}"
    sch = tir.Schedule(as_if_large(cases.program(params, {}, nest)))
    assert_every_pass_is_right(sch, DOTS, arrays_for(sch.func, {}))
