"""Which worker gets which blocks and tiles. No result depends on it.

The longest mode may be cut into *bands* of consecutive blocks. A band then cuts a *tile* out of
each block of the other modes. Tiles lie with their band's rows, so those need not travel: the
tiles' statistics do, to the owner of their block.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.storage.dataset import ROW_WORK, BlockInfo

_UNEVENNESS = 0.05  # of a member's share, which is worth less than keeping a band's rows at home


@dataclass(frozen=True)
class Grid:
    """A data set's blocks, and how many bands the model's sums go by."""

    blocks: Sequence[Sequence[BlockInfo]]
    bands: int = 1

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(mode[-1].stop for mode in self.blocks)

    @cached_property
    def long_mode(self) -> int:
        return int(np.argmax(self.shape))

    @cached_property
    def entries(self) -> list[Array]:
        """By mode and block."""
        return [np.array([b.entries + b.masked for b in mode], float) for mode in self.blocks]

    @cached_property
    def rows(self) -> list[Array]:
        return [np.array([b.stop - b.start for b in mode], float) for mode in self.blocks]

    @cached_property
    def heads(self) -> list[Array]:
        """By mode, the blocks that begin some rows: all but a long row's later pieces."""
        return [np.flatnonzero([not b.piece for b in mode]) for mode in self.blocks]

    @cached_property
    def band_cuts(self) -> Array:
        """Band b has the long mode's blocks from the b-th of these to the next."""
        return self.cuts(self.long_mode, np.ones(self.bands))

    @cached_property
    def band_edges(self) -> Array:
        """The same in rows."""
        return self.first_rows(self.long_mode, self.band_cuts)

    @cached_property
    def entries_before(self) -> Array:
        """The share of all entries that lies before each block of the long mode."""
        ends = np.cumsum([0, *self.entries[self.long_mode]])
        return ends / max(ends[-1], 1)

    def bands_of(self, mode: int) -> int:
        """How many tiles each of its blocks has."""
        return 1 if mode == self.long_mode else self.bands

    def band_shares(self, mode: int) -> Array:
        """Of a block's entries, in each of its tiles."""
        shares = np.diff(self.entries_before[self.band_cuts]).clip(1e-12)
        return shares if self.bands_of(mode) > 1 else np.ones(1)

    def work(self, mode: int) -> Array:
        return self.entries[mode] + ROW_WORK * self.rows[mode]

    def cuts(self, mode: int, speeds: Array) -> Array:
        """Of its blocks, into runs whose work is in proportion to `speeds`."""
        return np.searchsorted(_middles(self.work(mode)), np.cumsum([0, *speeds]) / np.sum(speeds))

    def first_rows(self, mode: int, numbers: Array) -> Array:
        """Of runs that begin with these blocks. A long row belongs with its first piece."""
        starts = [own.stop if own.piece else own.start for own in self.blocks[mode]]
        return np.array([*starts, self.shape[mode]])[numbers]


def _middles(work: Array) -> Array:
    return (np.cumsum(work) - work / 2) / work.sum()


@dataclass(frozen=True)
class Partition:
    """Each member owns consecutive blocks, and so consecutive rows, in every mode."""

    grid: Grid
    speeds: tuple[float, ...]  # of the members, in any unit

    @property
    def members(self) -> range:
        return range(len(self.speeds))

    @cached_property
    def cuts(self) -> list[Array]:
        """By mode: member i owns the blocks from the i-th of these to the next."""
        return [self.grid.cuts(m, np.array(self.speeds)) for m in range(len(self.grid.shape))]

    @cached_property
    def edges(self) -> list[Array]:
        """The same in rows."""
        return [self.grid.first_rows(mode, cuts) for mode, cuts in enumerate(self.cuts)]

    @cached_property
    def owners(self) -> list[Array]:
        """By mode and block: the member that owns its rows."""
        return [
            np.searchsorted(edges, [block.start for block in blocks], side="right") - 1
            for edges, blocks in zip(self.edges, self.grid.blocks, strict=True)
        ]

    @cached_property
    def holders(self) -> list[Array]:
        """By mode, (blocks, bands): the member that has each tile's entries."""
        return [
            self._tile_holders(mode)
            if self.grid.bands_of(mode) > 1
            else np.repeat(self.members, np.diff(cuts))[:, None]
            for mode, cuts in enumerate(self.cuts)
        ]

    @cached_property
    def shares(self) -> Array:
        """Each member's share of a sweep's work."""
        grid, work = self.grid, np.zeros(len(self.speeds))
        for mode, holders in enumerate(self.holders):
            np.add.at(work, holders, grid.work(mode)[:, None] * grid.band_shares(mode))
        return work / work.sum()

    def rows(self, mode: int, member: int) -> range:
        return range(*self.edges[mode][member : member + 2])

    def tiles(self, mode: int, member: int) -> dict[int, range]:
        """By block, the bands whose entries a member has."""
        is_own = self.holders[mode] == member
        first, counts = is_own.argmax(axis=1).tolist(), is_own.sum(axis=1).tolist()
        return {n: range(first[n], first[n] + count) for n, count in enumerate(counts) if count}

    def _tile_holders(self, mode: int) -> Array:
        """Members take the tiles in turn, band by band."""
        grid, speeds = self.grid, np.array(self.speeds) / sum(self.speeds)
        even, at_home = np.cumsum(speeds), grid.entries_before[self.cuts[grid.long_mode][1:]]
        ends = np.where(np.abs(at_home - even) < _UNEVENNESS * speeds.min(), at_home, even)
        bands = grid.entries_before[grid.band_cuts]
        places = bands[:-1] + _middles(grid.entries[mode] + 1)[:, None] * np.diff(bands)
        return np.searchsorted(ends[:-1], places, side="right")
