"""The cost model: the seconds and bytes of a sweep on some workers, and the bands that it favours.

A mode's update takes the longer of its computing and its traffic, plus one round of the other, and
then the wait for the leader.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pmf_dask.engine.options import USUAL_LINK
from pmf_dask.engine.partition import Grid, Partition
from pmf_dask.engine.rounds import count_rounds
from pmf_dask.engine.traffic import Traffic, count_traffic
from pmf_dask.errors import InputError
from pmf_dask.kernels.layout import Array
from pmf_dask.models.costs import joint_costs
from pmf_dask.models.protocol import Costs, EntryStep, GlobalStep, Layout, Model, Step
from pmf_dask.storage.dataset import DatasetReader

MOST_BANDS = 64
_LATE_SWEEP = 1001
_PAYLOAD = 0.94  # of a link's bits, beside the headers of TCP, IP and Ethernet
_FASTEST_LINK = 1.2e9  # bytes a second, which Dask's one thread for connections can move
# Nanoseconds on the core that `Costs` are for.
_MESSAGE, _STEP, _BLOCK = 0.4e6, 1.0e6, 0.15e6
_BYTE_MOVED, _BYTE_STREAMED, _BYTE_FAR = 0.6, 0.5, 0.16
_CACHE_BYTES = 12 * 10**6  # an entry that refers to more rows than this waits for memory
_USUAL_THREADS, _USUAL_SECONDS = 8, 1.0  # of the workers, and of a sweep, on a large cluster


class Prediction(NamedTuple):
    seconds: float
    received: Array  # bytes, by member


class Outline(NamedTuple):
    """Of a step."""

    mode: int | None  # None if it has only global values
    reads_entries: bool = False
    writes: bool = False

    @classmethod
    def of(cls, step: Step) -> Outline:
        if isinstance(step, EntryStep):
            return cls(step.mode, True, step.writes)
        return cls(None) if isinstance(step, GlobalStep) else cls(step.mode, writes=True)


@dataclass(frozen=True)
class Workload:
    """All that the cost of a sweep depends on, but for the workers."""

    grid: Grid
    layout: Layout
    costs: Costs
    steps: Sequence[Outline]  # of a sweep after the warm-up
    popularity: Sequence[Array]  # by mode: typical rows' entries, as multiples of the mean

    @classmethod
    def of(cls, model: Model, data: DatasetReader, bands: int | None = None) -> Workload:
        layout, modes = model.layout, range(len(data.shape))
        costs = layout.costs or joint_costs(model.rank, len(modes) - 1)
        if (bands or 1) > 1 and not costs.tiles:
            raise InputError(
                "This model and method need each row's entries together. Drop --bands."
            )
        popularity = [typical_degrees(data.degree(mode)) for mode in modes]
        steps = list(map(Outline.of, model.sweep(_LATE_SWEEP)))
        own = cls(Grid(data.manifest.blocks), layout, costs, steps, popularity)
        return own.in_bands(bands or own.usual_bands())

    def in_bands(self, bands: int) -> Workload:
        most = len(self.grid.blocks[self.grid.long_mode])
        return replace(self, grid=Grid(self.grid.blocks, min(bands, most)))

    def banded(self) -> list[Workload]:
        """With each number of bands that is worth trying."""
        counts = 2 ** np.arange(MOST_BANDS.bit_length() if self.costs.tiles else 1)
        most = len(self.grid.blocks[self.grid.long_mode])
        return [self.in_bands(count) for count in counts[counts <= most].tolist()]

    def usual_bands(self) -> int:
        """The best compromise between one worker and a large cluster. The bits depend on it."""
        workers = round(self.on(1, 1).seconds / _USUAL_THREADS / _USUAL_SECONDS)
        if workers < 2:
            return 1
        sizes = 1, min(workers, 4 * MOST_BANDS)
        each = {
            own.grid.bands: np.prod([own.on(size, _USUAL_THREADS).seconds for size in sizes])
            for own in self.banded()
        }
        return min(each, key=each.__getitem__)

    def on(self, workers: int, threads: int, link: float = USUAL_LINK) -> Prediction:
        return self.predict(Partition(self.grid, (threads,) * workers), link)

    def predict(self, partition: Partition, link: float, streamed: Array | int = 0) -> Prediction:
        """The partition's speeds are in cores. `streamed` is each member's bytes of such blocks."""
        speeds, rate = np.array(partition.speeds), min(_PAYLOAD * link * 1e9 / 8, _FASTEST_LINK)
        modes = count_traffic(partition, self.layout.holds_every_row, self.popularity)
        total, received = 0.0, np.zeros(len(speeds))
        for step in self.steps:
            total += _STEP + _MESSAGE * (len(speeds) - 1)
            if step.mode is None:
                continue
            own, line = modes[step.mode], self.layout.travelling_bytes * step.writes
            is_tiled = step.reads_entries and self.grid.bands_of(step.mode) > 1
            statistics = self.layout.tile_costs.statistics_bytes if is_tiled else 0
            inward = own.received * line + own.statistics_received * statistics
            outward = own.sent * line + own.statistics_sent * statistics
            rounds = count_rounds(partition, step.mode, self.layout)
            messages = own.peers * rounds * (step.writes + is_tiled) * _MESSAGE
            work = (inward + outward) * _BYTE_MOVED + messages
            if step.reads_entries:
                work += self._computing(modes, step.mode) + streamed / len(modes) * _BYTE_STREAMED
                work += _BLOCK * np.bincount(partition.holders[step.mode].ravel(), None, len(work))
            else:
                work += own.owned * line * _BYTE_MOVED
            computing = (work / speeds).max()
            sending = np.max([inward / rate * 1e9, outward / rate * 1e9, messages])
            total += max(computing, sending) + min(computing, sending) / rounds
            received += inward
        return Prediction(float(total) / 1e9, received)

    def _computing(self, modes: list[Traffic], mode: int) -> Array:
        """Each member's time for a mode's entries and rows."""
        own, grid, line = modes[mode], self.grid, self.layout.travelling_bytes
        entry, tiled_row = self.costs.entry, 0.0
        referred = sum(other.owned + other.received for other in modes if other is not own)
        if grid.bands_of(mode) > 1:
            entry, tiled_row, _ = self.layout.tile_costs
            referred = np.minimum(referred, max(grid.shape) / grid.bands)
        far = 1 - _CACHE_BYTES / np.maximum(line * referred, _CACHE_BYTES)
        rows = own.owned * self.costs.row + own.tiled * tiled_row
        return own.entries * (entry + far * line * _BYTE_FAR) + rows


def typical_degrees(degree: Array, count: int = 64) -> Array:
    """The means of equal groups of rows, by their entries, over the mean of all."""
    sample = np.sort(degree[:: len(degree) // 2**16 + 1]) + 1e-9
    starts = np.unique(np.arange(count) * len(sample) // count)
    return np.add.reduceat(sample, starts) / np.diff(starts, append=len(sample)) / sample.mean()
