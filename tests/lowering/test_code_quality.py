"""What makes the code fast can be seen in the lowered program, without timing it."""

from dataclasses import replace

import numpy as np
import pytest
from support import lowering_cases as cases
from support.lowering_cases import TARGETS, arrays_for, as_if_large, program, results, stage

import tir
from tir.codegen.c.layout import address_of
from tir.codegen.passes.nests import accumulated, data_nodes, is_innermost, loads, places, stores
from tir.ir.build import is_op
from tir.ir.expr import Op
from tir.ir.stmt import Allocate, For, If, LoopKind
from tir.ir.visit import own_exprs, postorder, walk

WIDE, NARROW = TARGETS[:2]
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def lowered(sch, target=WIDE, **sizes):
    """Checks the answer too."""
    func, result = getattr(sch, "original", sch), tir.lower(sch, target)
    arrays = arrays_for(func, sizes)
    np.testing.assert_equal(results(result, arrays), results(func, arrays))
    return result


def loops(func):
    return [stmt for stmt in walk(func.root) if isinstance(stmt, For)]


def inner_loops(func):
    return list(filter(is_innermost, loops(func)))


def tiled_product(func, rows, columns):
    sch = tir.Schedule(as_if_large(func))
    i, j, k = sch.get_loops(sch.get_block(func.root.body[0].body[0].body[0].body[0].name))
    (i0, i1), (j0, j1) = sch.split(i, [None, rows]), sch.split(j, [None, columns])
    sch.reorder(j0, i0, k, i1, j1)
    sch.vectorize(j1)
    return sch


@pytest.mark.parametrize("target", [WIDE, NARROW], ids=lambda target: target.name)
@pytest.mark.parametrize("shape", [(12, 64), (13, 67), ("h", "w")])
def test_every_tile_of_a_product_accumulates_in_registers(shape, target):
    sch = tiled_product(cases.matmul(*shape), 6, target.vector_bytes // 2)
    reductions = [loop for loop in inner_loops(lowered(sch, target, h=7, w=45)) if accumulated(loop)]
    assert {store.buffer.scope for loop in reductions for store in stores(loop)} == {"register"}
    assert max(len(stores(loop)) for loop in reductions) == 12


@each_target
def test_a_tile_too_large_for_the_registers_is_cut_up(target):
    func = lowered(tiled_product(cases.matmul(16, 64, 8), 16, 64), target)
    (reduction,) = [loop for loop in inner_loops(func) if accumulated(loop)]
    assert 8 <= len(stores(reduction)) < target.registers


@each_target
def test_the_steady_state_has_no_clamp_or_padding_test(target):
    for make, padding in ((cases.clamped_blur, "E"), (cases.padded_conv, "P")):
        sch = tir.Schedule(as_if_large(make(3, 400)))
        sch.compute_inline(sch.get_block(padding))
        steady = next(loop for loop in inner_loops(lowered(sch, target)) if (loop.length or 0) >= 4)
        moving = [e for e in postorder(*[e for s in walk(*steady.body) for e in own_exprs(s)]) if steady.var in e.vars]
        assert all(store.value.dtype.lanes > 1 for store in stores(steady))
        assert not any(is_op(e, op) for e in moving for op in (Op.MIN, Op.MAX, Op.LT, Op.LE))


def test_a_fused_loop_leaves_no_division_inside():
    sch = tir.Schedule(program({"X": (9, 100), "B": (9,), "Y": (9, 100)}, {}, stage("Y", (9, 100), "X[i, j] * B[i]")))
    sch.vectorize(sch.split(sch.fuse(*sch.get_loops(sch.get_block("Y"))), [None, 64])[1])
    text = lowered(sch).script()
    assert "//" not in text and "%" not in text and "Ramp" in text


@each_target
@pytest.mark.parametrize("width", [128, 129, 143, "w"])
def test_partial_sums_stay_in_registers(width, target):
    func = lowered(as_if_large(cases.normalize(2, width)), target, w=77)
    partial = [s.buffer for s in walk(func.root) if isinstance(s, Allocate) and "partial" in s.buffer.name]
    assert len(partial) == 2 and {buffer.scope for buffer in partial} == {"register"}


def test_neighbouring_rows_of_a_stencil_share_their_loads():
    func = program({"X": (21, 96), "Y": (19, 96)}, {}, stage("Y", (19, 96), "X[i, j] + X[i + 1, j] + X[i + 2, j]"))
    sweep = inner_loops(lowered(as_if_large(func)))[0]
    assert (len(stores(sweep)), len(loads(sweep))) == (8, 10)


@pytest.mark.parametrize(("update", "shared"), [("@ + {}", True), ("{} - @ * 2", False)])
def test_rows_of_a_convolution_share_their_loads_if_its_terms_commute(update, shared):
    conv = stage("Y", (8, 16, 3, 3), update.format("X[i + k, j + l] * W[k, l]"), "SSRR", "0")
    sch = tir.Schedule(as_if_large(program({"X": (10, 18), "W": (3, 3), "Y": (8, 16)}, {}, conv, dtype="int32")))
    i, j, k, m = sch.get_loops(sch.get_block("Y"))
    sch.reorder(k, m, i, j)
    func = lowered(sch)
    rows = {load.indices[0] for load in loads(func.root) if load.buffer.name == "X"}
    assert (len(rows) == 10) == shared


def test_rows_that_depend_on_each_other_are_not_jammed():
    value = "X[i, j] + X[i + 1, j] + X[i + 2, j] + Y[i, j + 1]"
    func = program({"X": (10, 64), "Y": (9, 65)}, {}, stage("Y", (8, 64), value, target="Y[i + 1, j]"))
    lowered(as_if_large(func))


def test_sibling_stages_share_a_sweep():
    stages = stage("S", (2, 128), "X[i, j] + X[i, j + 1]"), stage("D", (2, 128), "X[i, j] - X[i, j + 1]")
    (sweep,) = inner_loops(lowered(as_if_large(program({"X": (2, 129), "S": (2, 128), "D": (2, 128)}, {}, *stages))))
    assert len(loads(sweep)) == 2


@pytest.mark.parametrize(("row", "regions"), [("i", 1), ("3 - i", 2)])
def test_parallel_loops_join_only_if_each_row_feeds_itself(row, regions):
    stages = stage("U", (4, 64), "X[i, j] + X[i, j]"), stage("Y", (4, 32), f"U[{row}, 2 * j]")
    sch = tir.Schedule(as_if_large(program({"X": (4, 64), "U": (4, 64), "Y": (4, 32)}, {}, *stages)))
    for name in "UY":
        sch.parallel(sch.get_loops(sch.get_block(name))[0])
    passes = [name for name in tir.codegen.lower.pass_names() if name != "serialize_small_work"]
    assert sum(loop.kind is LoopKind.PARALLEL for loop in loops(tir.lower(sch, WIDE, passes))) == regions
    lowered(sch)


def test_a_stage_that_a_loop_does_not_change_is_computed_once():
    sch = tir.Schedule(cases.normalize(2, 6))
    sch.compute_at(sch.get_block("S"), sch.get_loops(sch.get_block("Y"))[1])
    passes = ["compact_buffers", "erase_blocks", "hoist_stages"]
    stats = tir.interpret(tir.lower(sch, WIDE, passes), *arrays_for(sch.func, {}))
    assert stats.stores["S"] == 2 * (1 + 6)
    lowered(sch)


def test_a_transposed_operand_is_gathered_once():
    func = lowered(tiled_product(cases.dense(24, 16, 16), 6, 16))
    reductions = [loop for loop in inner_loops(func) if accumulated(loop)]
    assert {load.buffer.name for loop in reductions for load in loads(loop)} & {"B", "B_packed"} == {"B_packed"}


@each_target
def test_a_transpose_is_made_of_whole_loads_and_shuffles(target):
    func = lowered(program({"X": (32, 32), "Y": (32, 32)}, {}, stage("Y", (32, 32), "X[j, i]")), target)
    large = lowered(as_if_large(program({"X": (32, 32), "Y": (32, 32)}, {}, stage("Y", (32, 32), "X[j, i]"))), target)
    assert {(load.indices[0].dtype.lanes, load.dtype.lanes > 1) for load in loads(large.root) if load.indices[1:]} == {
        (1, True)
    }
    assert len(func.script()) < len(large.script())


def test_a_choice_needs_no_mask_for_what_is_loaded_anyway():
    value = "T.if_then_else(X[i] < T.float32(1) or X[i] > T.float32(3), X[i], -X[i])"
    func = lowered(program({"X": (64,), "Y": (64,)}, {}, stage("Y", (64,), value)))
    nodes = data_nodes(*[e for stmt in walk(func.root) for e in own_exprs(stmt)])
    assert any(is_op(e, Op.SELECT) for e in nodes) and not any(is_op(e, Op.IF_THEN_ELSE) for e in nodes)


@pytest.mark.parametrize("target", [WIDE, NARROW], ids=lambda target: target.name)
def test_a_padded_strided_load_is_made_of_runs(target):
    func = cases.padded_stride(2, 29)
    vectors = [load.indices[-1] for load in loads(lowered(func, target).root) if load.buffer.name == "X"]
    assert {index.args[1].lo for index in vectors} == {1}
    if target.runs_on(tir.Target.host()):
        arrays = arrays_for(func, {})
        expected = results(func, arrays)
        tir.build(func, target=target)(*arrays)
        np.testing.assert_equal(arrays, expected)


def test_without_masks_a_long_tail_is_one_more_vector():
    func = program({"X": (95,), "Y": (95,)}, {}, stage("Y", (95,), "X[i] + X[i]"), dtype="uint16")
    assert {store.value.dtype.lanes for store in stores(lowered(func, NARROW).root)} == {16}
    in_place = program({"Y": (95,)}, {}, stage("Y", (95,), "@ + @"), dtype="uint16")
    assert not any(isinstance(stmt, If) for stmt in walk(lowered(in_place, NARROW).root))


@each_target
@pytest.mark.parametrize("size", [1_000_003, "w"])
def test_a_ragged_elementwise_kernel_is_short(size, target):
    sch = tir.Schedule(program(dict.fromkeys("ABC", (size,)), {}, stage("C", (size,), "A[i] * B[i] + A[i]")))
    outer, inner = sch.split(sch.get_loops(sch.get_block("C"))[0], [None, 64])
    sch.parallel(outer)
    sch.vectorize(inner)
    source = tir.emit_c(sch, target=target).source
    assert "omp parallel for" in source and "vector_size" in source and source.count("\n") < 120


def test_small_work_starts_no_threads():
    sch = tir.Schedule(cases.matmul(4, 16))
    sch.parallel(sch.get_loops(sch.get_block("C"))[0])
    assert "omp parallel" not in tir.emit_c(sch).source


def gathers(func):
    """The vector accesses that the emitter takes a lane at a time."""
    vectors = [at for at in places(func.root) if at.dtype.lanes > 1]
    return [at for at in vectors if address_of(at.buffer, at.indices).constant_step not in (1, 2, 3, 4)]


@pytest.mark.parametrize("target", [WIDE, NARROW], ids=lambda target: target.name)
@pytest.mark.parametrize("shape", [(40, 7, 7), (37, 5, 3), (14, 1, 14), ("w", 3, 3), ("w", 1, "h")], ids=str)
def test_a_ragged_transpose_of_several_dimensions_has_no_gathers(shape, target):
    turned = (*shape[1:], shape[0])
    sch = tir.Schedule(as_if_large(program({"X": shape, "Y": turned}, {}, stage("Y", turned, "X[k, i, j] + @"))))
    sch.vectorize(sch.get_loops(sch.get_block("Y"))[-1])
    assert not gathers(lowered(sch, target, h=5, w=19))


@pytest.mark.parametrize("channels_first", [False, True])
def test_channels_that_take_turns_are_stored_as_whole_vectors(channels_first):
    func = program({"X": (128, 3), "Y": (128, 3)}, {}, stage("Y", (128, 3), "X[i, 2 - j]"), dtype="uint8")
    sch = tir.Schedule(as_if_large(func))
    sch.reorder(*sch.get_loops(sch.get_block("Y"))[:: -1 if channels_first else 1])
    assert {address_of(s.buffer, s.indices).constant_step for s in stores(lowered(sch).root)} == {1}


@pytest.mark.parametrize(("length", "columns"), [(7, 7), (40, 45)])
def test_a_sum_over_several_axes_joins_its_lanes_once(length, columns):
    total = stage("Y", (2, 5, 7, length), "@ + X[j, i, k, l]", "SRRR", "T.float32(0)")
    func = lowered(as_if_large(program({"X": (5, 2, 7, columns), "Y": (2,)}, {}, total)))
    inside = [store.buffer.name for loop in loops(func) if accumulated(loop) for store in stores(loop)]
    assert set(inside) <= {"Y_partial"} and any(s.buffer.name == "Y_partial" for s in stores(func.root))


@pytest.mark.parametrize("length", [256, 131, "w"])
def test_a_tile_of_sums_along_rows_shares_its_loads(length):
    sch = tir.Schedule(as_if_large(cases.dense(3, 4, length)))
    i, j, k = sch.get_loops(sch.get_block("D"))
    sch.reorder(k, i, j)
    func = lowered(sch, w=37)
    sweep = max(inner_loops(func), key=lambda loop: len(stores(loop)))
    assert [store.buffer.scope for store in stores(sweep)] == ["register"] * 12
    assert sum(load.buffer.scope != "register" for load in loads(sweep)) == 3 + 4


def test_an_init_leaves_a_loop_that_lowering_splits():
    update = stage("Y", (16, 256), "@ + X[i, j] * S[i, j // 32]", "SR", "T.float32(0)")
    func = lowered(as_if_large(program({"X": (16, 256), "S": (16, 8), "Y": (16,)}, {}, update)))
    assert not any(isinstance(stmt, If) for stmt in walk(func.root))


def test_an_input_that_is_in_bounds_needs_no_mask():
    value = "T.if_then_else(i % 2 == 0, X[i // 2 * 2 + 1], -X[i // 2 * 2])"
    func = lowered(program({"X": (64,), "Y": (64,)}, {}, stage("Y", (64,), value)))
    assert not gathers(func) and "if_then_else" not in func.script()


@pytest.mark.parametrize("shape", [(9, 40), ("h", "w")], ids=str)
def test_a_recurrence_keeps_its_last_values_in_registers_for_several_rows(shape):
    sch = tir.Schedule(as_if_large(cases.recursive_filter(*shape)))
    for sizes in ({"h": 9, "w": 40}, {"h": 4, "w": 1}):
        sweeps = [
            loop for loop in inner_loops(lowered(sch, **sizes)) if any("last" in s.buffer.name for s in stores(loop))
        ]
        assert not any(
            load.buffer is store.buffer for k in sweeps for load in loads(k) for store in stores(k) if store.indices[1:]
        )
        assert {sum(store.buffer.scope != "register" for store in stores(loop)) for loop in sweeps} == {1, 4}


@pytest.mark.parametrize("width", range(9, 16))
def test_avx2_stores_a_known_tail_without_a_mask(width):
    func = program({"X": (2, 16), "Y": (2, width)}, {}, stage("Y", (2, width), "X[i, j] + @"))
    assert not any(isinstance(stmt, If) for stmt in walk(lowered(func, NARROW).root))


def test_sums_of_short_rows_are_taken_side_by_side():
    sch = tir.Schedule(
        as_if_large(program({"X": (40, 11), "Y": (40,)}, {}, stage("Y", (40, 11), "X[i, j] - @", "SR", "0")))
    )
    i, j = sch.get_loops(sch.get_block("Y"))
    sch.reorder(j, i)
    sch.vectorize(i)
    assert not gathers(lowered(sch))


def test_small_code_that_would_be_slow_gets_the_full_effort():
    def is_small(side, **attrs):
        func = program({"X": (side, side), "Y": (side, side)}, {}, stage("Y", (side, side), "X[j, i]"))
        return tir.lower(replace(func, attrs=attrs), WIDE).attrs.get("small_code")

    assert is_small(32) and not is_small(400) and is_small(400, small_code=1)


def test_lanes_that_take_turns_among_rows_are_woven():
    func = program({"X": (2, 64), "Y": (128,)}, {}, stage("Y", (128,), "X[i % 2, i // 2]"))
    assert {address_of(at.buffer, at.indices).constant_step for at in places(lowered(as_if_large(func)).root)} == {1}


@pytest.mark.parametrize(("value", "lanes"), [("L[X[i]]", 1), ("L[X[i]] * L[X[i]] + @", 16)])
def test_a_bare_table_lookup_stays_scalar(value, lanes):
    sch = tir.Schedule(program({"X": (128, "uint8"), "L": (256,), "Y": (128,)}, {}, stage("Y", (128,), value)))
    sch.vectorize(*sch.get_loops(sch.get_block("Y")))
    assert {store.value.dtype.lanes for store in stores(lowered(sch).root)} == {lanes}
