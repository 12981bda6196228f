"""The centre and spread of the data, for presets that its plain mean and sd would mislead."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pmf_dask.kernels.layout import Array

SD_PER_MEDIAN = 1.4826  # of a normal's absolute value
_SD_PER_MEAN = 1.2533


class Sample(NamedTuple):
    """The training entries of some features, one feature after another."""

    value: Array
    entries: Array  # for each feature
    cells: Array  # likewise, with its absent cells if those are zeros


def sample_of(feature: Array, value: Array, cells: Array | None = None) -> Sample:
    """Of entries in any order. Without `cells`, absent cells are missing."""
    entries = np.bincount(feature, minlength=0 if cells is None else len(cells))
    ordered = value[np.argsort(feature, kind="stable")]
    return Sample(ordered, entries, entries if cells is None else cells)


def measure(sample: Sample, robust: bool, by_feature: bool) -> tuple[float, float]:
    """With `by_feature`, the spread is about each feature's own centre. It is 0 if unknown."""
    value = sample.value.astype(np.float64)
    feature = np.repeat(np.arange(len(sample.entries)), sample.entries)
    if not len(value):
        return 0.0, 0.0
    if robust:
        centre = float(np.median(value))
        deviations = value - centre
        if by_feature and (is_long := sample.entries[feature] > 4).any():
            ordered, starts = value[np.lexsort([value, feature])], np.cumsum(sample.entries)
            lower, upper = (starts - sample.entries + (sample.entries - k) // 2 for k in (1, 0))
            deviations = (value - (ordered[lower[feature]] + ordered[upper[feature]]) / 2)[is_long]
        sizes = np.abs(deviations)
        return centre, float(SD_PER_MEDIAN * np.median(sizes) or _SD_PER_MEAN * sizes.mean())
    centre = float(value.sum() / sample.cells.sum())
    means = np.bincount(feature, value, len(sample.cells)) / np.maximum(sample.cells, 1)
    squares = ((value - means[feature]) ** 2).sum() + (sample.cells - sample.entries) @ means**2
    spread = float(np.sqrt(squares / max(np.maximum(sample.cells - 1, 0).sum(), 1)))
    return centre, spread if spread > 1e-14 * np.abs(means).max() else 0.0
