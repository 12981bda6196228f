"""What a new data set shares with the published one, and what it adds, in a sample of cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from pmf_dask.ingestion.hashing import hash_cells, is_held_out, label_hashes, mix
from pmf_dask.kernels.layout import Array
from pmf_dask.results.tasks import map_in_order
from pmf_dask.storage.dataset import DatasetReader, Role

if TYPE_CHECKING:
    from distributed import Client

SAMPLED_ENTRIES = 2**21  # of each data set, at most
_TASKS = 16  # each hashes all labels


@dataclass(frozen=True)
class Entries:
    key: Array  # the hash of a cell's labels
    index: Array  # (entries, order): positions in its own data set
    value: Array  # as in the source


@dataclass(frozen=True)
class Difference:
    """A cell is in the sample of both data sets or of neither."""

    old_data: DatasetReader
    new_data: DatasetReader
    old: Entries
    new: Entries
    fraction: float

    @classmethod
    def of(cls, client: Client | None, old: DatasetReader, new: DatasetReader) -> Difference:
        fraction = min(1.0, SAMPLED_ENTRIES / max(entry_count(old), entry_count(new)))
        return cls(
            old, new, _sample(client, old, fraction), _sample(client, new, fraction), fraction
        )

    @cached_property
    def before(self) -> Array:
        """The published value of each entry of `new`, or NaN."""
        _, ours, theirs = np.intersect1d(self.new.key, self.old.key, return_indices=True)
        values = np.full(len(self.new.key), np.nan)
        values[ours] = self.old.value[theirs]
        return values

    @cached_property
    def is_added(self) -> Array:
        return np.isnan(self.before)

    @cached_property
    def is_changed(self) -> Array:
        """By more than another file format would round."""
        return ~self.is_added & ~np.isclose(self.new.value, self.before, rtol=1e-6, atol=0)

    @property
    def is_new(self) -> Array:
        return self.is_added | self.is_changed

    def as_far_as(self, client: Client | None, earlier: DatasetReader) -> Difference:
        """With only those new entries whose cells were new in `earlier` too, as they are now."""
        then = replace(self, new_data=earlier, new=_sample(client, earlier, self.fraction))
        kept = ~self.is_new | np.isin(self.new.key, then.new.key[then.is_new])
        return replace(self, new=Entries(*(own[kept] for own in vars(self.new).values())))

    def old_positions(self, mode: int, among: int) -> Array:
        """Of each new label of `mode`, among the published labels of a mode. Or -1."""
        return self.old_data.labels(among).positions(self.new_data.labels(mode).values())


def entry_count(data: DatasetReader) -> int:
    return data.manifest.training_entries + data.manifest.heldout_entries


def effective_rows(positions: Array) -> float:
    """Kish's: so many rows of one size would say as much as those that these entries lie in."""
    counts = np.unique(positions, return_counts=True)[1].astype(float)
    return float(counts.sum() ** 2 / (counts @ counts))


def _sample(client: Client | None, data: DatasetReader, fraction: float) -> Entries:
    blocks = range(len(data.manifest.blocks[0]))
    groups = [blocks[task::_TASKS] for task in range(min(_TASKS, len(blocks)))]
    parts = map_in_order(client, partial(_sample_blocks, data, fraction), groups)
    key, index, value = map(np.concatenate, zip(*parts, strict=True))
    if data.manifest.transform == "log1p":
        value = np.expm1(value)
        value = np.where(np.isclose(value, value.round(), rtol=1e-6, atol=0), value.round(), value)
    return Entries(key, index, value)


def _sample_blocks(data: DatasetReader, fraction: float, numbers: range) -> list[Array]:
    labels = label_hashes(data)
    parts = []
    for number in numbers:
        index, block = data.cells(0, number)
        key = mix(hash_cells(index, labels))  # once more, to have nothing to do with --holdout
        is_taken = np.isin(block.role, (Role.TRAINING.value, Role.HELD_OUT.value))
        if fraction < 1:
            is_taken &= is_held_out(key, fraction)
        parts.append((key[is_taken], index[is_taken], block.value[is_taken].astype(np.float64)))
    return [np.concatenate(own) for own in zip(*parts, strict=True)]
