"""What a comparison of loop nests cannot show: new layouts of parameters, pad values and exact floats."""

import numpy as np
import pytest
from support.nests import program_text

import tir


def schedule(buffers, body):
    return tir.Schedule(tir.parse(program_text(buffers, body)))


def doubling():
    return schedule("A(14):int32 B(14):int32", '"B" over i<14: B[i] = A[i] * 2')


@pytest.mark.parametrize("swept", [True, False])
@pytest.mark.parametrize(("pad_value", "pads"), [(-1, [-1, -1]), (lambda row, column: row + column, [5, 6])])
def test_an_output_gets_its_new_layout_and_pad(swept, pad_value, pads):
    sch = doubling()
    if not swept:
        sch.split(sch.get_loops("B")[0], [2, 7])
    sch.transform_layout("B", "B", lambda i: (i // 4, i % 4), pad_value=pad_value)
    assert ("buffer_B_padding" in sch.func.script()) != swept
    a, b = np.arange(14, dtype="int32"), np.full((4, 4), 99, "int32")
    tir.build(sch)(a, b)
    assert b.ravel().tolist() == [*(a * 2), *pads]


def test_an_input_is_read_in_its_new_layout():
    sch = doubling()
    sch.transform_layout("B", "A", lambda i: (i % 4, i // 4), pad_value=0)
    a, b = np.arange(16, dtype="int32"), np.zeros(14, "int32")
    tir.build(sch)(a.reshape(4, 4).T.copy(), b)
    assert b.tolist() == (a[:14] * 2).tolist()


def test_a_pad_block_may_not_share_a_private_temporary():
    sch = schedule("A(9) C(8) | B(9)", '"B" over i<9: B[i] = A[i]\n"C" over i<8: C[i] = B[i] + B[i + 1]')
    (i,) = sch.get_loops("C")
    sch.compute_at("B", i)
    sch.parallel(i)
    with pytest.raises(tir.ScheduleError, match="is parallel"):
        sch.transform_layout("B", "B", lambda i: (i // 4, i % 4), pad_value=0)


def test_elements_that_share_a_slot_are_named():
    with pytest.raises(tir.ScheduleError) as refusal:
        doubling().transform_layout("B", "B", lambda i: (i % 8,))
    found = refusal.value.counterexample
    assert found.first["i"] % 8 == found.second["i"] % 8 and found.first != found.second


def test_added_terms_do_not_turn_an_infinite_sum_into_nan():
    sch = schedule("A(2,6) S(2) B(2)", '"B" over i<2 +k<6: B[i] = 0.0 => B[i] = B[i] + A[i, k] * S[i]')
    sch.pad_einsum("B", [1, 4])
    b = np.zeros(2, "float32")
    tir.interpret(sch, np.ones((2, 6), "float32"), np.array([np.inf, 2], "float32"), b)
    assert b.tolist() == [np.inf, 12]


@pytest.mark.parametrize(
    ("formula", "expected"), [("T.min(T.max(S[i], -5.0), 5.0)", 4), ("S[i] + 67108864.0", 67108864 + 4)]
)
def test_an_epilogue_sees_only_the_finished_sum(formula, expected):
    stages = f'"S" over i<1 +k<3: S[i] = 0.0 => S[i] = S[i] + A[k]\n"D" over i<1: D[i] = {formula}'
    sch = schedule("A(3) D(1) | S(1)", stages)
    sch.fuse_reduction_epilogue("S", "D")
    d = np.zeros(1, "float32")
    tir.build(sch)(np.array([6, -1, -1], "float32"), d)
    assert d[0] == np.float32(expected) and not sch.func.root.allocs


def test_an_aligned_temporary_holds_the_same_values():
    sch = schedule("A(5,7) C(7,5) | B(5,7)", '"B" over i<5 j<7: B[i, j] = A[i, j]\n"C" over i<7 j<5: C[i, j] = B[j, i]')
    sch.storage_align("B", 0, 0, 16, 3)
    a, c = np.arange(35, dtype="float32").reshape(5, 7), np.zeros((7, 5), "float32")
    tir.build(sch)(a, c)
    assert (c == a.T).all()


def test_a_symbolic_split_without_predication_is_right_at_ragged_sizes():
    sch = schedule("A(n) B(n)", '"B" over i<n: B[i] = A[i] + 1.0')
    sch.split(sch.get_loops("B")[0], [None, 4], disable_predication=True)
    b = np.zeros(5, "float32")
    tir.interpret(sch, np.ones(5, "float32"), b)
    assert b.tolist() == [2] * 5


@pytest.mark.parametrize(
    "step",
    [
        lambda sch: sch.transform_layout("B", "B", lambda i: (i * 2**50,)),
        lambda sch: sch.transform_layout("B", "B", lambda i: (i - 1,)),
        lambda sch: sch.transform_layout("B", "B", lambda i: (i, 0.5)),
        lambda sch: sch.transform_layout("B", "B", lambda i: (i + 1,), pad_value="zero"),
        lambda sch: sch.transform_block_layout("B", None),
        lambda sch: sch.transform_block_layout("root", lambda: ()),
        lambda sch: sch.reorder_block_iter_var("B", 0),
        lambda sch: sch.pad_einsum("B", 4),
        lambda sch: sch.pad_einsum("B", [2**50]),
        lambda sch: sch.loop_partition(sch.get_loops("B")[0], [None, None]),
        lambda sch: sch.loop_partition(sch.get_loops("B")[0], [-1]),
        lambda sch: sch.blockize([]),
        lambda sch: sch.blockize(["root"]),
        lambda sch: sch.blockize(3),
        lambda sch: sch.reindex("root", ("read", 0)),
        lambda sch: sch.reindex("B", ("both", 0)),
        lambda sch: sch.cache_index("root", "global"),
        lambda sch: sch.cache_index("B", "no such scope"),
        lambda sch: sch.cache_inplace("root", 0, "local"),
        lambda sch: sch.decompose_padding("root", sch.get_loops("B")[0]),
        lambda sch: sch.fuse_reduction_epilogue("root", "B"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(step):
    sch = doubling()
    with pytest.raises(tir.ScheduleError):
        step(sch)
    assert sch.func is sch.original
