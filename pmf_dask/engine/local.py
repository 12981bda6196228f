"""One chain on this process's threads: the engine's sweep, with no cluster and no checkpoints."""

from __future__ import annotations

import os
from collections.abc import Collection
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from pmf_dask.engine.communication import SingleWorker
from pmf_dask.engine.partition import Grid, Partition
from pmf_dask.engine.shard import Shard
from pmf_dask.engine.sweep import Sweeper
from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Globals, Model, Rows, Step, require_few_cells
from pmf_dask.storage.dataset import DatasetReader, StoredBlock
from pmf_dask.storage.derived import ZeroFilledDataset
from pmf_dask.storage.mirrored import MirroredDataset


class _ThisThread(Executor):
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        done = Future[Any]()
        done.set_result(fn(*args, **kwargs))
        return done


class LocalChain:
    """Holds every row, and the global values in `params`."""

    def __init__(
        self,
        model: Model,
        data: DatasetReader,
        seed: int = 0,
        pool: Executor | None = None,
        only_mode: int | None = None,
        streamed: Collection[tuple[int, int]] = (),
        bands: int = 1,
    ) -> None:
        """With `only_mode`, the other modes' entries are never read. See `Shard` for `streamed`."""
        if model.layout.reads_zeros:
            require_few_cells(data.shape)
            data = ZeroFilledDataset.of(data)
        data = MirroredDataset.of(data) if model.layout.reads_mirrored else data
        blocks, order, pool = data.manifest.blocks, len(data.shape), pool or _ThisThread()
        nothing = np.empty((0, order), np.int32)

        def read(view: int, mode: int, number: int) -> StoredBlock:
            if only_mode in (None, mode):
                return data.view_block(view, mode, number)
            index = nothing[:, 1 : len(model.layout.views[view]) if model.layout.views else order]
            indptr = np.zeros(blocks[mode][number].stop - blocks[mode][number].start + 1, np.int64)
            return StoredBlock(indptr, index, np.empty(0), np.empty(0, np.uint8))

        shard = Shard(model, Partition(Grid(blocks, bands), (1,)), 0, read, nothing, pool, streamed)
        self._sweeper = Sweeper(shard, SingleWorker(), pool, os.cpu_count() or 1)
        self.starts = np.cumsum([0, *data.shape])
        self.model, self.shape, self.seed, self.rows = model, data.shape, seed, shard.zeroed_rows()
        self.number = 0  # of the last sweep
        self.params: Globals = {}

    def mode(self, mode: int) -> Rows:
        """A mode's rows, as views that may be written."""
        part = slice(*self.starts[mode : mode + 2])
        return {name: array[part] for name, array in self.rows.items()}

    def run(self, steps: list[Step], place: tuple[int, ...] | None = None) -> None:
        """`place` keys the random numbers. By default it is that of the last sweep."""
        with np.errstate(all="ignore"):  # every step's result is checked
            place = (self.seed, *(place or (0, self.number)))
            self.params = self._sweeper.run(steps, self.rows, self.params, place)

    def sweep(self) -> None:
        self.number += 1
        self.run(self.model.sweep(self.number))

    def watch(self, cells: Array) -> dict[str, Any]:
        """What a fit traces. `cells` is (n, order)."""
        places = (cells + self.starts[:-1]).astype(np.int32, order="C")
        return self.model.watch(self.params, self.rows, places)

    def fold_in(self, mode: int, params: Globals, chain: int, draw: int, *part: int) -> Rows:
        """A mode's rows as a run reports them, given the other modes' rows as they are now."""
        for array in self.mode(mode).values():
            array.fill(0)
        self.params = params
        self.run(self.model.fold_in(mode), (chain, draw, -1, *part))  # no step of a fit has -1
        return self.model.report_rows(self.mode(mode), self.params, mode)
