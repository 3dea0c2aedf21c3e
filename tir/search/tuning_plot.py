"""Draws a tuning run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

from tir.ir.errors import ArgumentError
from tir.search.tuning_database import Record


def plotter(path: str | os.PathLike[str]) -> Callable[[str, Sequence[Record]], None]:
    """What cannot be drawn is refused now, and not after the run."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ArgumentError("a plot needs matplotlib: pip install matplotlib") from None
    figure = Figure(figsize=(7, 4), layout="constrained")
    if Path(path).suffix[1:].lower() not in figure.canvas.get_supported_filetypes() or not Path(path).parent.is_dir():
        raise ArgumentError(f"cannot draw in {path}: name a .png, .svg or .pdf file in a folder that exists")

    def draw(title: str, records: Sequence[Record]) -> None:
        speeds = [1 / record.score for record in records]
        axes = figure.subplots()
        axes.axhline(1, color="black", linewidth=0.5, label="autoschedule")
        axes.plot(speeds, ".", label="a trial (0 if it failed)")
        axes.plot(list(accumulate(speeds, max, initial=1.0))[1:], drawstyle="steps-post", label="the best so far")
        axes.set(title=title, xlabel="trial", ylabel="speed over autoschedule's", ylim=(0, None))
        axes.legend()
        try:
            figure.savefig(path)
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from None

    return draw
