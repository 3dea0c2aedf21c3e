"""Random stage graphs through merge, compute_with and inline_at: each must be right or cleanly refused."""

from campaign import WANT_OF_PROOF, run
from support.stage_graphs import check_graph


def trial(seed, compiled, tally, show):
    sch, refusals = check_graph(seed, compiled, show)
    tally.update(step.name for step in sch.steps if not step.name.startswith("get_"))
    tally.update(f"{kind} {'unproved' if WANT_OF_PROOF.search(str(r)) else 'refused'}" for kind, r in refusals)


if __name__ == "__main__":
    run(__doc__, trial, compile_every=10)
