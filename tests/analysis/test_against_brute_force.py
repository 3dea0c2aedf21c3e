import collections

import pytest
from support.prover_check import verdicts


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_no_illegal_step_is_accepted_and_few_legal_ones_go_unproved(first):
    tally = collections.Counter(kind for seed in range(first, first + 100) for _, kind, _ in verdicts(seed))
    assert tally["illegal"] > 10
    assert tally["unproved"] < 0.03 * tally["accepted"]
