"""Side information: matching a table of features to a mode, and rows that only it knows.

In an index of cells, such a row has the number -2 - k, where k is its place among them. So code
that knows nothing of features takes it for a new row.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pmf_dask.errors import InputError
from pmf_dask.ingestion.features import read_features
from pmf_dask.ingestion.sources import Source
from pmf_dask.kernels.layout import Array
from pmf_dask.results.forecast import forecast_numbers, is_time
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.labels import Labels, label_text
from pmf_dask.storage.run import FACTORS, POSTERIOR, RunReader

log = logging.getLogger(__name__)

MAX_FEATURES = 4096  # their Gram matrix is diagonalized
MAX_VALUES = 2**27  # every worker holds them all


@dataclass(frozen=True)
class Side:
    names: list[str]
    values: Array  # (the mode's rows, features); NaN for a row that the table lacks
    other_labels: list[str]  # of the rows that the data set lacks
    other_values: Array

    @classmethod
    def read(cls, source: Source, data: DatasetReader, mode: int) -> Side:
        (labels, names, values), info = read_features(source), data.manifest.modes[mode]
        if len(names) > MAX_FEATURES or len(names) * info.size > MAX_VALUES:
            most = max(min(MAX_FEATURES, MAX_VALUES // info.size), 1)
            raise InputError(
                f"--side {info.name} has {len(names):,} features, and {info.size:,} rows can have "
                f"{most:,}. Give fewer, such as their scores from --model pca."
            )
        positions = data.labels(mode).positions(labels)
        if not (is_known := positions >= 0).any():
            raise InputError(
                f"--side {info.name} has labels such as {labels[0].as_py()!r}, and the data set "
                f"has none of them: its are like {data.labels(mode).take([0])[0].as_py()!r}. Put "
                f"each {info.name}'s label in the table's first column."
            )
        if lacking := info.size - int(is_known.sum()):
            log.warning("--side %s lacks %d rows, which get the mean features.", info.name, lacking)
        own = np.full((info.size, len(names)), np.nan)
        own[positions[is_known]] = values[is_known]
        return cls(names, own, label_text(labels.filter(~is_known)).to_pylist(), values[~is_known])

    def digest(self) -> str:
        parts = [repr((self.names, self.other_labels)).encode(), self.values, self.other_values]
        return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:32]

    def arrays(self, mode: str, weights: Array, sampled: bool) -> Iterator[tuple[Any, ...]]:
        """Each array that a run stores: its path, its values, and then its dimensions.

        `weights` is (chain, draw, feature, component), where the last component may be the bias.
        """
        feature, rows = f"{mode}_feature", f"{mode}_side"
        group, drawn = (POSTERIOR, ("chain", "draw")) if sampled else (FACTORS, ())
        for own in {group, FACTORS}:
            yield f"{own}/{feature}", np.array(self.names, object), feature
        weights = weights if sampled else weights[0, 0]
        yield f"{group}/{rows}_weights", weights, *drawn, feature, f"{rows}_target"
        mean = np.nanmean(self.values, axis=0)
        yield f"{FACTORS}/{feature}_mean", mean, feature
        yield f"{FACTORS}/{feature}_values", (self.values - mean).astype(np.float32), mode, feature
        if self.other_labels:
            centred = self.other_values - mean
            yield f"{FACTORS}/{rows}", np.array(self.other_labels, object), rows
            yield f"{FACTORS}/{rows}_features", centred, rows, feature


def has_side(run: RunReader, mode: int) -> bool:
    return f"{FACTORS}/{run.mode_names[mode]}_feature" in run.manifest.checksums


def described_labels(run: RunReader, mode: int) -> pa.Array:
    """The text of those that only the table of features has. The first has the number -2."""
    path = f"{FACTORS}/{run.mode_names[mode]}_side"
    return pa.array(run.array(path).tolist() if path in run.manifest.checksums else [], pa.string())


def positions_in(run: RunReader, mode: int, labels: pa.Array | pa.ChunkedArray) -> Array:
    """Each label's position; -1 if it is unknown, and lower if it has features or is forecast."""
    positions = run.labels[mode].positions(labels)
    if is_time(run, mode) and len(new := np.flatnonzero(positions < 0)):
        positions[new] = forecast_numbers(run, mode, labels.take(new))
    if not len(others := described_labels(run, mode)):
        return positions
    return np.where(positions < 0, -2 - Labels(others).positions(labels), positions)


def side_weights(run: RunReader, mode: int) -> Array:
    """(draw of all chains, feature, component), where the last component may be the bias."""
    group = POSTERIOR if run.manifest.sampled else FACTORS
    weights = run.array(f"{group}/{run.mode_names[mode]}_side_weights")
    return weights.reshape(-1, *weights.shape[-2:])


def side_offsets(run: RunReader, mode: int, numbers: Array) -> Iterator[Array]:
    """For each draw: what their features add to the prior mean of the rows with these numbers."""
    features = run.array(f"{FACTORS}/{run.mode_names[mode]}_side_features")[-2 - numbers]
    return (features @ own for own in side_weights(run, mode))
