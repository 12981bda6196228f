"""The summary of the values, from centred sums, which a large offset does not spoil."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmf_dask.storage.dataset import ValueSummary


@dataclass(frozen=True)
class Moments:
    count: int
    minimum: float
    maximum: float
    rise: float  # of the mean above the minimum, which keeps digits that the mean itself loses
    squares: float  # about the mean
    whole: bool
    weight_sum: float
    log_weight_sum: float

    @classmethod
    def of(cls, stored: NDArray[np.floating[Any]], weights: NDArray[np.float64]) -> Moments:
        minimum = float(stored.min())
        above = stored.astype(np.float64) - minimum
        rise = float(above.mean())
        squares = float(np.square(above - rise).sum())
        whole = bool((stored == np.floor(stored)).all())
        sums = float(weights.sum()), float(np.log(weights).sum())
        return cls(len(stored), minimum, float(stored.max()), rise, squares, whole, *sums)


def summarize(parts: Sequence[Moments]) -> ValueSummary:
    minimum = min(part.minimum for part in parts)
    counts = np.array([part.count for part in parts])
    rises = np.array([part.minimum - minimum + part.rise for part in parts])
    rise = np.average(rises, weights=counts)
    squares = sum(part.squares for part in parts) + (counts * np.square(rises - rise)).sum()
    return ValueSummary(
        mean=minimum + rise,
        sd=math.sqrt(squares / counts.sum()),
        minimum=minimum,
        maximum=max(part.maximum for part in parts),
        whole=all(part.whole for part in parts),
    )
