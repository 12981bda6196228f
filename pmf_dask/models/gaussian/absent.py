"""Sums over all cells of a row, taken as zeros, from the other modes' moments alone."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Sums


class ZeroRow(NamedTuple):
    """With g = (h, 1) and o the intercept plus the other modes' biases.

    Each cell is weighted by the scales of its other rows, if those have any.
    """

    gram: Array  # Σ⟨ggᵀ⟩, whose last column is Σ⟨g⟩ and whose corner counts the cells
    linear: Array  # -Σ⟨o⟩⟨g⟩
    squares: float  # Σ⟨o²⟩


def no_cells(rank: int) -> ZeroRow:
    return ZeroRow(np.zeros((rank + 1, rank + 1)), np.zeros(rank + 1), 0.0)


def zero_row(other_modes: list[Sums], intercept: float) -> ZeroRow:
    rank = len(other_modes[0]["first"]) - 1
    mean, second = np.ones(rank), np.ones((rank, rank))
    offset, offset_variance, offset_times_h = intercept, 0.0, np.full(rank, intercept)
    for sums in other_modes:
        first, products = sums["first"] / sums["mass"], sums["second"] / sums["mass"]
        offset_times_h = offset_times_h * first[:rank] + mean * products[rank, :rank]
        mean, second = mean * first[:rank], second * products[:rank, :rank]
        offset += first[rank]
        offset_variance += products[rank, rank] - first[rank] ** 2
    gram = np.ones((rank + 1, rank + 1))
    gram[:rank, :rank], gram[rank, :rank], gram[:rank, rank] = second, mean, mean
    cells = math.prod(float(sums["mass"]) for sums in other_modes)
    return ZeroRow(
        cells * gram,
        -cells * np.append(offset_times_h, offset),
        cells * (offset**2 + offset_variance),
    )
