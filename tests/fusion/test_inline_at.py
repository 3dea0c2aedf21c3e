import random

import pytest
from support.fused import checked, refusal
from support.stage_programs import outline, schedule_of

import tir
from tir.testing.random_values import random_arguments

I, J, K = 3, 4, 5  # noqa: E741


def grid(*stages, outputs):
    """A stage without a bracket on its left is pointwise over [i, j]; a capital alone is read at [i, j]."""
    lines = []
    for stage in stages:
        words = [f"{word}[i, j]" if word.isupper() and word.isalpha() else word for word in stage.split()]
        lines.append(" ".join(words).replace("[i, j] = ", f"[i:{I}, j:{J}] = "))
    return schedule_of(*lines, params=("X[8, 8]", *outputs))


def evaluated_once(sch):
    stats = checked(sch)
    assert stats.stores == tir.interpret(sch.original, *random_arguments(sch.original, random.Random(0))).stores
    return stats.allocated


def test_e1_the_deeper_producer_comes_last():
    axes = f"[i:{I}, j:{J}, k:{K}]"
    stages = f"T3{axes} = X[i, j] * k", f"T2{axes} = X[j, k] + i", f"T4{axes} = T2[i, j, k] + T3[i, j, k]"
    sch = schedule_of(*stages, params=("X[8, 8]", "T4"))
    sch.inline_at({"T2": 2, "T3": 3})
    assert outline(sch) == "i{j{k{T2} k{T3 T4}}}"
    assert evaluated_once(sch) == {"T2": K, "T3": 1}


def test_e2_a_diamond():
    sch = grid("A = X", "B = A + 1", "C = 2 * A", "D = B + C", outputs="D")
    sch.inline_at({"A": 1, "B": 2, "C": 1})
    assert outline(sch) == "i{j{A} j{C} j{B D}}"
    assert evaluated_once(sch) == {"A": J, "B": 1, "C": J}


def test_e3_stages_two_levels_apart():
    sch = grid("C = X * 2", "A = X", "B = A + 1", "D = B + C", outputs="D")
    sch.inline_at({"A": 0, "B": 1, "C": 2})
    assert outline(sch) == "i{j{A}} i{j{B} j{C D}}"
    assert evaluated_once(sch) == {"A": I * J, "B": J, "C": 1}


def test_e4_unconnected_pipelines_stay_apart():
    sch = grid("A = X", "C = X * 2", "B = A + 1", "D = C + 1", outputs="BD")
    sch.inline_at({"A": 1, "C": 2})
    assert outline(sch) == "i{j{A} j{B}} i{j{C D}}"
    assert evaluated_once(sch) == {"A": J, "C": 1}


def column_sums():
    stages = "A = X", f"B[j:{J}] += A[i, j] over i:{I}", f"M[j:{J}] = B[j] + 1", "C = A * M[j]"
    sch = grid(*stages, outputs="C")
    sch.reorder(*reversed(sch.get_loops("B")))
    return sch


def test_e5_the_stage_in_the_way_is_named():
    sch = column_sums()
    refusal(sch, lambda: sch.inline_at({"A": 1, "B": 0, "M": 0}), "block A at position 1: block M must run in between")


def test_e6_a_position_is_a_lower_bound():
    sch = grid("A = X", "B = A + 1", "C = A + B", outputs="C")
    sch.inline_at({"A": 1, "B": 0})
    assert outline(sch) == "i{j{A} j{B} j{C}}"
    assert evaluated_once(sch) == {"A": J, "B": J}
    sch = grid("A = X", f"B[j:{J}] += A[i, j] over i:{I}", "C = A + B[j]", outputs="C")
    sch.reorder(*reversed(sch.get_loops("B")))
    assert refusal(sch, lambda: sch.inline_at({"A": 1, "B": 0}), "block B writes").counterexample


def normalised():
    return grid("A = X", f"S[i:{I}] += A[i, j] over j:{J}", "C = A // S[i]", outputs="C")


def test_e7_a_reduction_is_finished_before_it_is_read():
    sch = normalised()
    for positions in ({"A": 2}, {"S": 2}, {"A": 1, "S": 2}):
        assert refusal(sch, lambda: sch.inline_at(positions), "at position 2").counterexample  # noqa: B023
    sch.inline_at({"A": 1, "S": 1})
    assert outline(sch) == "i{j{A} j{S} j{C}}"
    assert evaluated_once(sch) == {"A": J, "S": 1}


@pytest.mark.parametrize("other", ["A[j, i]", "A[T.max(i - 1, 0), j]"])
def test_e8_a_consumer_reads_only_its_own_iteration(other):
    sch = schedule_of("A[i:4, j:4] = X[i, j]", f"C[i:4, j:4] = A[i, j] + {other}", params=("X[4, 4]", "C"))
    assert refusal(sch, lambda: sch.inline_at({"A": 1}), "block A at position 1").counterexample


def test_the_fallback_round_draws_in_a_stage_that_fits():
    sch = grid("A = X", "B = A + 1", "M = B * 2", "C = A + M", outputs="C")
    sch.inline_at({"A": 1})
    assert outline(sch) == "i{j{A} j{B} j{M} j{C}}"
    checked(sch)


@pytest.mark.parametrize("arguments", [(), ({"A": None, "S": None},), ({"A": 9, "S": -1}, True)])
def test_as_deep_as_is_legal(arguments):
    sch = normalised()
    sch.inline_at(*arguments)
    assert outline(sch) == "i{j{A} j{S} j{C}}"
    checked(sch)


def test_as_deep_as_is_legal_goes_on_past_an_obstacle():
    sch = column_sums()
    sch.inline_at()
    assert outline(sch) == "i{j{A}} i{j{B}} j{M} i{j{C}}"
    sch = grid("A = X", "B = A + 1", "C = B[2 - i, j]", "D = C + B", "E = D * D", outputs="E")
    sch.inline_at()
    assert outline(sch) == "i{j{A B}} i{j{C D E}}"
    assert evaluated_once(sch) == {"A": 1, "B": I * J, "C": 1, "D": 1}


def test_positions_only_grow():
    sch = grid("A = X", "B = A + 1", "C = B * 2", outputs="C")
    for positions, expected in [({"A": 1}, "i{j{A} j{B}} i{j{C}}"), ({"A": 0, "B": -1}, "i{j{A} j{B C}}"), ({}, None)]:
        before = outline(sch)
        sch.inline_at(positions)
        assert outline(sch) == (expected or before)
    checked(sch)


def test_a_trailing_broadcast_axis_is_left_out():
    sch = grid(f"A[i:{I}, u:1] = X[i, 0]", "C = X + A[i,0]", outputs="C")
    sch.inline_at({"A": 2})
    assert outline(sch) == "i{u{A} j{C}}"
    assert evaluated_once(sch) == {"A": 1}


def test_broadcasts_under_fused_and_split_loops():
    sch = grid(f"R[i:{I}] = X[i, 0]", "A = X * 2", "C = A + R[i]", outputs="C")
    for name in "AC":
        sch.split(sch.fuse(*sch.get_loops(name)), [None, 5])
    assert refusal(sch, lambda: sch.inline_at({"R": 1, "A": 1}), "block R at position 1").counterexample
    sch.inline_at()
    assert outline(sch) == "i{R} i{i{A C}}"
    assert evaluated_once(sch) == {"R": I, "A": 1}


def test_loops_must_correspond():
    sch = grid("A = X", "B = A + 1", f"C[i:2, j:{J}] = B", outputs="C")
    refusal(sch, lambda: sch.inline_at({"A": 2, "B": 1}), "block B at position 1: .* extent 3, but .* extent 2")
    for name in "AB":
        sch.vectorize(sch.get_loops(name)[1])
    refusal(sch, lambda: sch.inline_at({"A": 2}), "is vectorized")
    sch.parallel(sch.get_loops("A")[0])
    refusal(sch, lambda: sch.inline_at({"A": 1}), "is parallel with extent 3, but .* is serial")
    sch.parallel(sch.get_loops("B")[0])
    sch.inline_at()
    assert outline(sch) == "i{j{A} j{B}} i{j{C}}"
    checked(sch)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ({"A": 3}, "only 2 loops"),
        ({"A": -4}, "at least -3"),
        ({"A": 1.0}, "an integer"),
        (["A"], "a dict"),
        ({1: 1}, "a block"),
    ],
)
def test_bad_positions(positions, message):
    sch = grid("A = X", "B = A + 1", outputs="B")
    refusal(sch, lambda: sch.inline_at(positions), message)


def test_two_hundred_stages():
    stages = ["S0[i:3, j:4] = X[i, j]"] + [f"S{n}[i:3, j:4] = S{n - 1}[i, j] + S{n // 2}[i, j]" for n in range(1, 200)]
    sch = schedule_of(*stages, params=("X[3, 4]", "S199"))
    sch.inline_at()
    assert outline(sch) == "i{j{" + " ".join(f"S{n}" for n in range(200)) + "}}"
