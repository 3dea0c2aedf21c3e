"""The cost model: a price for each count among a stage's features, which a small network adjusts to the stage."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol, TypeAlias
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from tir.ir.errors import ScheduleError
from tir.search.features import FEATURES, MACHINE, TERMS

Floats: TypeAlias = NDArray[np.float64]

WEIGHTS = Path(__file__).with_name("weights.npz")
HIDDEN = 8
OVERLAP = 2  # The units work at once, so their times add as a norm of this order.
_ALU, _MEMORY_PORTS, _FAR_MEMORY, _OVERHEAD = range(4)
# Where training starts: the unit that each count keeps busy, and for how many nanoseconds.
_PRIOR = {
    "multiplies": (_ALU, 0.27),
    "arithmetic": (_ALU, 0.16),
    "guards": (_ALU, 0.03),
    "shuffles": (_ALU, 0.3),
    "stalls": (_ALU, 0.16),
    "loads": (_MEMORY_PORTS, 0.17),
    "broadcasts": (_MEMORY_PORTS, 0.09),
    "split_loads": (_MEMORY_PORTS, 0.2),
    "streamed_loads": (_OVERHEAD, 0.1),
    "borders": (_OVERHEAD, 0.2),
    "stores": (_MEMORY_PORTS, 0.45),
    "gathers": (_MEMORY_PORTS, 0.5),
    "steps": (_OVERHEAD, 0.08),
    "entries": (_OVERHEAD, 1.0),
    "tails": (_OVERHEAD, 1.0),
    "joins": (_OVERHEAD, 4.0),
    "l2_read": (_MEMORY_PORTS, 0.005),
    "l2_written": (_MEMORY_PORTS, 0.007),
    "l2_runs": (_MEMORY_PORTS, 1.0),
    "l3_read": (_FAR_MEMORY, 0.017),
    "l3_written": (_FAR_MEMORY, 0.02),
    "l3_runs": (_OVERHEAD, 16.0),
    "memory_bytes": (_FAR_MEMORY, 0.03),
    "memory_runs": (_OVERHEAD, 40.0),
    "spills": (_OVERHEAD, 0.1),
    "handed_over": (_OVERHEAD, 0.012),
    "shared_rows": (_OVERHEAD, 60.0),
    "ragged": (_OVERHEAD, 0.14),
    "window_moves": (_OVERHEAD, 0.05),
    "launches": (_OVERHEAD, 2000.0),
    "boxes": (_OVERHEAD, 3.0),
}
PRICES = np.array([_PRIOR[term][1] * 1e-9 for term in TERMS])
UNITS = np.eye(4)[[_PRIOR[term][0] for term in TERMS]]
# Arithmetic costs the same in any stage. A network free to discount it is led by the search to where it is wrong.
ADJUSTABLE = np.array([term not in ("multiplies", "arithmetic") for term in TERMS])


class CostModel(Protocol):
    def __call__(self, features: Floats, /) -> Floats:
        """The seconds that each stage takes, from a row of `FEATURES` for each."""


@dataclass(frozen=True)
class LearnedModel:
    centre: Floats  # Of the inputs in training.
    scale: Floats  # 0 for an input that training never varied.
    limits: Floats  # The least and greatest inputs in training.
    machine: Floats  # From the machine's features straight to the prices.
    first: Floats
    first_bias: Floats
    second: Floats
    second_bias: Floats

    @staticmethod
    def untrained() -> LearnedModel:
        return LearnedModel(*map(np.zeros, _SHAPES.values()))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> LearnedModel:
        try:
            with np.load(path) as file:
                names, arrays = tuple(file["features"]), {name: file[name].astype(float) for name in _SHAPES}
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
            raise ScheduleError(f"cannot read a cost model from {path}: {error}") from None
        if names != FEATURES or any(array.shape != _SHAPES[name] for name, array in arrays.items()):
            raise ScheduleError(f"the cost model {path} is for other features: train it again")
        return LearnedModel(**arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        with open(path, "wb") as file:
            np.savez_compressed(file, features=np.array(FEATURES), **vars(self))

    def __call__(self, features: Floats, /) -> Floats:
        return seconds(self.priced(features, self.normalized(features)) @ UNITS)

    def normalized(self, features: Floats) -> Floats:
        """Clipped, so that a stage unlike any in training gets the prices of the nearest."""
        return (np.clip(inputs(features), *self.limits) - self.centre) * self.scale

    def hidden(self, normalized: Floats) -> Floats:
        return np.tanh(normalized @ self.first + self.first_bias)

    def priced(self, features: Floats, normalized: Floats) -> Floats:
        of_machine = normalized[:, -len(MACHINE) :] @ self.machine + self.second_bias
        prices: Floats = PRICES * np.exp(of_machine + self.hidden(normalized) @ self.second * ADJUSTABLE)
        return features[:, : len(TERMS)] * prices


_SHAPES = {
    "centre": (len(FEATURES),),
    "scale": (len(FEATURES),),
    "limits": (2, len(FEATURES)),
    "machine": (len(MACHINE), len(TERMS)),
    "first": (len(FEATURES), HIDDEN),
    "first_bias": (HIDDEN,),
    "second": (HIDDEN, len(TERMS)),
    "second_bias": (len(TERMS),),
}


def inputs(features: Floats) -> Floats:
    """Each count's share of the stage's time at the first prices, and the logarithm of each other feature."""
    times = features[:, : len(TERMS)] * PRICES
    return np.hstack([times / (times.sum(axis=1, keepdims=True) + 1e-15), np.log1p(features[:, len(TERMS) :])])


def overlapped(units: Floats) -> Floats:
    total: Floats = ((units[:, :_OVERHEAD] ** OVERLAP).sum(axis=1) + 1e-45) ** (1 / OVERLAP)
    return total


def seconds(units: Floats) -> Floats:
    return overlapped(units) + units[:, _OVERHEAD]


@cache
def default_model() -> LearnedModel:
    return LearnedModel.load(WEIGHTS)
