"""What each member computes, holds and sends in a sweep, from the sizes of the blocks alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmf_dask.engine.partition import Partition
from pmf_dask.kernels.layout import Array


class Traffic(NamedTuple):
    """Of one mode's update. Each has a number for each member."""

    entries: Array
    owned: Array  # rows, as are all below
    received: Array
    sent: Array
    tiled: Array  # counted once for each of its tiles
    statistics_received: Array
    statistics_sent: Array
    peers: Array  # that it sends rows or statistics to, or gets them from


def count_traffic(
    partition: Partition, every_row: bool, popularity: Sequence[Array] | None = None
) -> list[Traffic]:
    """By mode. `popularity` has typical rows' entries, as multiples of their mode's mean.

    Without it all rows count as alike, which is the worst case.
    """
    grid, modes, members = partition.grid, range(len(partition.cuts)), len(partition.members)
    shares = [_shares(partition, mode) for mode in modes]
    overall = [own @ grid.band_shares(mode) for mode, own in enumerate(shares)]
    found = []
    for mode in modes:
        is_long, edges = mode == grid.long_mode, partition.edges[mode][:, None]
        ends = grid.band_edges if is_long else np.array([0, grid.shape[mode]])
        # Each of these is (member, band). An entry of a row misses the member's share, or not.
        owned = np.diff(np.clip(edges, ends[:-1], ends[1:]), axis=0)
        others = [shares[m] if is_long else overall[m][:, None] for m in modes if m != mode]
        misses = np.prod([1 - own.clip(0, 1) for own in others], axis=0)
        typical = popularity[mode] if popularity else np.ones(1)
        degrees = grid.entries[mode].sum() / grid.shape[mode] * typical
        wanted = np.maximum(1 - np.power(misses[..., None], degrees).mean(axis=-1), every_row)
        holders, rows = partition.holders[mode], grid.rows[mode]
        if grid.bands_of(mode) > 1:  # a tile needs its block's rows too
            covered = np.array([rows @ (holders == own).any(axis=1) for own in range(members)])
            wanted += (1 - wanted) * covered[:, None] / rows.sum()
        statistics = _statistics(partition, mode)
        talks = (wanted @ owned.T + statistics > 0) & ~np.eye(members, dtype=bool)
        tiled = np.bincount(holders.ravel(), np.repeat(rows, holders.shape[1]), members)
        found.append(
            Traffic(
                entries=overall[mode] * grid.entries[mode].sum(),
                owned=owned.sum(axis=1),
                received=((np.diff(ends) - owned) * wanted).sum(axis=1),
                sent=(owned * (wanted.sum(axis=0) - wanted)).sum(axis=1),
                tiled=tiled * (grid.bands_of(mode) > 1),
                statistics_received=statistics.sum(axis=0),
                statistics_sent=statistics.sum(axis=1),
                peers=np.maximum(talks.sum(axis=0), talks.sum(axis=1)),
            )
        )
    return found


def _shares(partition: Partition, mode: int) -> Array:
    """(member, band): how much of the band's entries it has in this mode's blocks."""
    entries, members = partition.grid.entries[mode], len(partition.members)
    each = [np.bincount(own, entries, members) for own in partition.holders[mode].T]
    return np.transpose(each) / max(entries.sum(), 1)


def _statistics(partition: Partition, mode: int) -> Array:
    """(sender, owner): rows, counted once for each node of their `TreeSum` that travels."""
    grid, counts = partition.grid, np.zeros((len(partition.members),) * 2)
    if (bands := grid.bands_of(mode)) == 1:
        return counts
    width = 2 ** (bands - 1).bit_length()
    holders = np.pad(partition.holders[mode], [(0, 0), (0, width - bands)], "edge")
    is_merged = np.zeros((len(holders), 1), bool)
    while width:
        is_whole = holders[:, ::width] == holders[:, width - 1 :: width]
        blocks, nodes = np.nonzero(is_whole & ~is_merged)
        pairs = holders[blocks, nodes * width], partition.owners[mode][blocks]
        np.add.at(counts, pairs, grid.rows[mode][blocks] * (nodes * width < bands))
        is_merged, width = is_whole.repeat(2, axis=1), width // 2
    np.fill_diagonal(counts, 0)
    return counts
