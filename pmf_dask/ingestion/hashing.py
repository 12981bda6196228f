"""Hashes of labels, cells and entries. Splits and fingerprints rest on them: never change one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.labels import is_text, label_key, label_text

Hashes = NDArray[np.uint64]

_GOLDEN = 0x9E3779B97F4A7C15
_SLICE = 2**15  # items hashed at once, so that the temporaries stay in cache


def mix(words: Hashes) -> Hashes:
    """SplitMix64's finalizer, in place."""
    for start in range(0, len(words), _SLICE):
        part = words[start : start + _SLICE]
        part += np.uint64(_GOLDEN)
        part ^= part >> np.uint64(30)
        part *= np.uint64(0xBF58476D1CE4E5B9)
        part ^= part >> np.uint64(27)
        part *= np.uint64(0x94D049BB133111EB)
        part ^= part >> np.uint64(31)
    return words


def hash_labels(labels: pa.Array, mode: int) -> Hashes:
    """Of each label's text. The mode is mixed in, so that (a, b) and (b, a) are different cells."""
    hashes = np.empty(len(labels), np.uint64)
    spell = label_key if is_text(labels.type) else label_text
    for start in range(0, len(labels), _SLICE):
        text = spell(labels[start : start + _SLICE])
        _, offsets, data = text.buffers()
        ends = np.frombuffer(offsets, np.int32)[text.offset : text.offset + len(text) + 1]
        letters = np.frombuffer(data, np.uint8)[ends[0] : ends[-1]]
        starts = ends[:-1] - ends[0]
        within = np.arange(len(letters)) - np.repeat(starts, np.diff(ends))
        words = mix((within << 8 | letters).view(np.uint64))
        hashes[start : start + _SLICE] = np.add.reduceat(words, starts)  # no label is empty
    return mix(mix(hashes) + np.uint64(mode))


def label_hashes(data: DatasetReader) -> list[Hashes]:
    modes = range(len(data.shape))
    return [data.labels(m).mapped(partial(hash_labels, mode=m), np.uint64) for m in modes]


def hash_cells(index: NDArray[np.int32], label_hashes: Sequence[Hashes]) -> Hashes:
    total = np.zeros(len(index), np.uint64)
    for mode, hashes in enumerate(label_hashes):
        total += hashes.take(index[:, mode])
    return mix(total)


def is_held_out(cells: Hashes, fraction: float) -> NDArray[np.bool_]:
    return cells < np.uint64(int(fraction * 2**64))


def spread(cells: Hashes, buckets: int | NDArray[Any]) -> NDArray[np.int64]:
    """A bucket for each cell, from the low bits, which `is_held_out` leaves even."""
    return (cells & np.uint64(2**31 - 1)).view(np.int64) * buckets >> 31


def hash_entries(cells: Hashes, values: NDArray[Any], roles: NDArray[np.uint8]) -> Hashes:
    """Fractions count at float32 precision, so that float32 Parquet and its CSV agree."""
    exact = values.astype(np.float64)
    if values.dtype != np.float32:
        with np.errstate(over="ignore"):
            single = values.astype(np.float32)
        exact = np.where((exact == np.floor(exact)) | (single == 0), exact, single)
    exact[np.isnan(exact)] = np.inf  # NaN has many bit patterns
    return mix(mix(exact.view(np.uint64)) + cells + roles)
