"""Fits the cost model to measured times, and says how well a model ranks them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tir.search.features import MACHINE
from tir.search.model import ADJUSTABLE, OVERLAP, UNITS, CostModel, Floats, LearnedModel, inputs, overlapped, seconds

_STEPS = 600
_CLEARLY = 1.25
_RATE = 0.02
_ABSOLUTE = 0.15  # The weight of a program's common error. The search only compares schedules of one program.
_OUTLIER = 0.1  # Of the error's logarithm, beyond which its loss grows linearly.
# Pulls towards the first prices, which hold on more machines than the one measured.
_DECAY = {"machine": 5e-3, "first": 4e-3, "first_bias": 4e-3, "second": 4e-3, "second_bias": 2e-3}


class Sample(NamedTuple):
    program: int
    rows: Floats  # The features of each stage.
    seconds: float


class Quality(NamedTuple):
    overall: float  # Spearman's rank correlation over all samples.
    within: float  # Its mean over the schedules of each program.
    clear: float  # The share in the right order, of the pairs of one program's schedules whose times clearly differ.
    regret: float  # The geometric mean of the time of the schedule that the model picks, over the best.

    def __str__(self) -> str:
        return (
            f"rank correlation {self.overall:.3f} over all, {self.within:.3f} within a program; "
            f"{self.clear:.0%} of the pairs that are {_CLEARLY} times apart are in order; "
            f"the schedule picked takes {self.regret:.3f} times the best measured"
        )


def fitted(samples: Sequence[Sample]) -> LearnedModel:
    """Adam, on all samples at once."""
    rows = np.vstack([sample.rows for sample in samples])
    given, start = inputs(rows), LearnedModel.untrained()
    deviation = given.std(axis=0)
    model = replace(
        start,
        centre=given.mean(axis=0),
        scale=np.where(deviation > 1e-9, 1 / (deviation + 0.05), 0),
        limits=np.array([given.min(axis=0), given.max(axis=0)]),
        first=np.random.default_rng(0).normal(0, 0.1, start.first.shape),
    )
    loss = _Loss(samples, rows, model.normalized(rows))
    moments = {name: (0 * getattr(model, name),) * 2 for name in _DECAY}
    for step in range(1, _STEPS + 1):
        for name, gradient in loss.gradients(model).items():
            weights, (mean, square) = getattr(model, name), moments[name]
            gradient = gradient + _DECAY[name] * weights
            mean, square = moments[name] = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
            rate = _RATE * (1 - step / _STEPS) / (1 - 0.9**step)
            weights -= rate * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-9)
    return model


class _Loss:
    def __init__(self, samples: Sequence[Sample], rows: Floats, normalized: Floats) -> None:
        self._rows, self._normalized = rows, normalized
        self._sample = np.repeat(np.arange(len(samples)), [len(sample.rows) for sample in samples])
        self._program = np.unique([sample.program for sample in samples], return_inverse=True)[1]
        self._measured = np.log([sample.seconds for sample in samples])

    def _common(self, values: Floats) -> Floats:
        means: Floats = np.bincount(self._program, values) / np.bincount(self._program)
        return means[self._program]

    def gradients(self, model: LearnedModel) -> dict[str, Floats]:
        hidden = model.hidden(self._normalized)
        priced = model.priced(self._rows, self._normalized)
        units = priced @ UNITS
        totals = np.bincount(self._sample, seconds(units))
        errors = np.log(totals) - self._measured
        common = self._common(errors)
        pull = np.clip(errors - common, -_OUTLIER, _OUTLIER)
        by_total = (pull - self._common(pull) + _ABSOLUTE * np.clip(common, -0.3, 0.3)) / totals / len(totals)
        by_unit = (units / overlapped(units)[:, None]) ** (OVERLAP - 1)
        by_unit[:, -1] = 1  # Overheads overlap nothing.
        by_output = by_total[self._sample, None] * (by_unit @ UNITS.T) * priced
        by_hidden = by_output * ADJUSTABLE @ model.second.T * (1 - hidden**2)
        return {
            "machine": self._normalized[:, -len(MACHINE) :].T @ by_output,
            "first": self._normalized.T @ by_hidden,
            "first_bias": by_hidden.sum(axis=0),
            "second": hidden.T @ by_output * ADJUSTABLE,
            "second_bias": by_output.sum(axis=0),
        }


def quality(model: CostModel, samples: Sequence[Sample]) -> Quality:
    predicted = np.array([model(sample.rows).sum() for sample in samples])
    measured, programs = np.array([s.seconds for s in samples]), np.array([s.program for s in samples])
    groups = [(predicted[programs == p], measured[programs == p]) for p in np.unique(programs)]
    within = [_rank_correlation(*group) for group in groups if len(group[0]) > 2]
    regrets = [np.log(times[guesses.argmin()] / times.min()) for guesses, times in groups]
    pairs = np.concatenate([(a[:, None] > a)[times[:, None] > _CLEARLY * times] for a, times in groups])
    clear, regret = pairs.sum() / max(len(pairs), 1), np.exp(np.mean(regrets))
    return Quality(_rank_correlation(predicted, measured), float(np.mean(within)), float(clear), float(regret))


def _rank_correlation(a: Floats, b: Floats) -> float:
    return float(np.corrcoef(a.argsort().argsort(), b.argsort().argsort())[0, 1])
