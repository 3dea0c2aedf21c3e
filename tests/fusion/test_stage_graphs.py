"""A sample of fuzz/stage_graphs.py."""

from collections import Counter

from support.stage_graphs import check_graph


def test_random_graphs_are_right_or_cleanly_refused():
    taken = Counter()
    for seed in range(120):
        sch, _ = check_graph(seed, compiled=seed % 6 == 0)
        taken.update(step.name for step in sch.steps)
    assert min(taken[name] for name in ("merge", "compute_with", "inline_at")) >= 5
