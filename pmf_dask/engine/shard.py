"""One member's entries, and the rows that it holds for them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from typing import Any

import numpy as np

from pmf_dask.engine.partition import Partition
from pmf_dask.engine.scratch import ScratchFile
from pmf_dask.kernels.layout import Array, aligned_zeros
from pmf_dask.models.protocol import BlockEntries, Model, RawBlock, Rows, Span
from pmf_dask.storage.dataset import Role, StoredBlock

Reader = Callable[[int, int, int], StoredBlock]  # of a view, a mode and a block's number


class Shard:
    """Its table holds each mode's rows in turn, in the order of their positions."""

    def __init__(
        self,
        model: Model,
        partition: Partition,
        member: int,
        read: Reader,
        cells: Array,
        pool: Executor,
        streamed: Collection[tuple[int, int]] = (),
        scratch: ScratchFile | None = None,
    ) -> None:
        """`cells` is (n, order): further cells whose rows this member must hold.

        The blocks in `streamed`, each (mode, number), are read whenever they are needed: from
        `scratch` if they found room there.
        """
        self.model, self.partition, self.member, self._read = model, partition, member, read
        self.grid, self._scratch, layout = partition.grid, scratch, model.layout
        self.modes = range(len(self.grid.shape))
        self.tiles = [partition.tiles(mode, member) for mode in self.modes]
        self._has_views, views = bool(layout.views), layout.views or [self.modes]
        self._views = [
            [(view, own) for view, own in enumerate(views) if mode in own] for mode in self.modes
        ]
        # For each view or, as a model of several has no bands, for each tile.
        self._entries: dict[tuple[int, int], list[BlockEntries]] = {}
        wanted = [np.full(size, layout.holds_every_row) for size in self.grid.shape]
        for mode in self.modes:
            own = partition.rows(mode, member)
            wanted[mode][cells[:, mode]] = wanted[mode][own.start : own.stop] = True
            for number in self.tiles[mode]:  # a piece needs its rows, owned or not
                block = self.grid.blocks[mode][number]
                wanted[mode][block.start : block.stop] = True
        lacking = [not flags.all() for flags in wanted]

        def load(key: tuple[int, int]) -> None:
            if key in streamed and not any(lacking):
                return
            entries = self._load(*key)
            for own, others in zip(entries, self._others(*key), strict=True):
                for column, other in enumerate(others):
                    if lacking[other]:
                        wanted[other][own.others[:, column]] = True
            if key not in streamed:
                self._entries[key] = entries

        def renumber(key: tuple[int, int]) -> None:
            if key not in streamed:
                self._entries[key] = self._renumbered(*key, self._entries[key])
            elif scratch and scratch.has_room:
                scratch.put(key, self._renumbered(*key, self._load(*key)))

        keys = [(mode, number) for mode in self.modes for number in self.tiles[mode]]
        list(pool.map(load, keys))
        self.held = [np.flatnonzero(flags).astype(np.int32) for flags in wanted]
        self._offsets = np.cumsum([0, *map(len, self.held)]).tolist()
        self._place_of = [
            np.cumsum(flags, dtype=np.int32) + (offset - 1)
            for flags, offset in zip(wanted, self._offsets, strict=False)
        ]
        list(pool.map(renumber, keys))
        self.cells = np.column_stack([self._place_of[m][cells[:, m]] for m in self.modes])

    @property
    def block_bytes(self) -> int:
        return sum(array.nbytes for each in self._entries.values() for own in each for array in own)

    def read_ahead(self, mode: int, number: int) -> None:
        if self._scratch:
            self._scratch.read_ahead((mode, number))

    def entries(self, mode: int, number: int) -> list[BlockEntries]:
        """Those of each tile that this member has of a block."""
        key = mode, number
        found = self._entries.get(key) or (self._scratch and self._scratch.get(key))
        found = found or self._renumbered(*key, self._load(*key))
        return [found] if self._has_views else found

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()

    def places(self, mode: int, positions: Array) -> Array:
        """Where rows that this member holds lie in its table."""
        return self._offsets[mode] + np.searchsorted(self.held[mode], positions)

    def held_within(self, mode: int, rows: range) -> slice:
        """The part of the table that holds any of these rows."""
        return slice(*self.places(mode, np.array([rows.start, rows.stop], np.int32)).tolist())

    def positions_within(self, mode: int, rows: range) -> Array:
        part, offset = self.held_within(mode, rows), self._offsets[mode]
        return self.held[mode][part.start - offset : part.stop - offset]

    def span(self, mode: int, start: int, stop: int) -> Span:
        """Of rows that this member holds."""
        return Span(int(self._place_of[mode][start]), start, stop - start)

    def zeroed_rows(self) -> Rows:
        return {
            name: aligned_zeros((self._offsets[-1], *shape), dtype)
            for name, (shape, dtype) in self.model.layout.arrays.items()
        }

    def _load(self, mode: int, number: int) -> list[BlockEntries]:
        raw, grid = [], self.grid
        for view, modes in self._views[mode]:
            block = self._read(view, mode, number)
            fields = block.value, block.role != Role.TRAINING.value, block.weight, block.context
            raw.append(RawBlock(modes.index(mode), block.indptr, block.index, *fields, view))
        if grid.bands_of(mode) > 1:
            bands, column = self.tiles[mode][number], grid.long_mode - (grid.long_mode > mode)
            raw = _tiles(raw[0], column, grid.band_edges[bands.start : bands.stop + 1])
        return list(map(self.model.entries, raw))

    def _renumbered(self, mode: int, number: int, parts: list[BlockEntries]) -> list[BlockEntries]:
        renumbered = []
        for entries, others in zip(parts, self._others(mode, number), strict=True):
            index = np.empty(entries.others.shape, np.int32)
            for column, other in enumerate(others):
                index[:, column] = self._place_of[other].take(entries.others[:, column])
            renumbered.append(entries._replace(others=index))
        return renumbered

    def _others(self, mode: int, number: int) -> list[list[int]]:
        by_view = [[other for other in modes if other != mode] for _, modes in self._views[mode]]
        return by_view * len(self.tiles[mode][number])


def _tiles(block: RawBlock, column: int, edges: Array) -> list[RawBlock]:
    """For each band between the `edges`, the entries whose row in that column lies in it."""
    band = np.searchsorted(edges, block.others[:, column], side="right").astype(np.uint16)
    order, fields = np.argsort(band, kind="stable"), block._asdict()
    arrays = {n: own for n, own in fields.items() if isinstance(own, np.ndarray) and n != "indptr"}
    ends, tiles = np.cumsum(np.bincount(band, minlength=len(edges))), []
    for at in np.split(order, ends[: len(edges)])[1:-1]:
        taken: dict[str, Any] = {name: own.take(at, 0) for name, own in arrays.items()}
        tiles.append(block._replace(indptr=np.searchsorted(at, block.indptr), **taken))
    return tiles
