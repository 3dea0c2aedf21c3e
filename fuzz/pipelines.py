"""Random pipelines with sliding windows: each must keep its answer when lowered, and some are compiled too."""

from campaign import run
from support import random_pipelines


def trial(seed, compiled, tally, show):
    notes = random_pipelines.trial(seed, compiled, show)
    tally.update(notes)
    tally["pipelines in which a stage slides"] += any(note.startswith("it slides") for note in notes)


if __name__ == "__main__":
    run(__doc__, trial, compile_every=20)
