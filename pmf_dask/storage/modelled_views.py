"""Views as their model reads them: tables in standard units, and with any modes of weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmf_dask.storage.dataset import BlockInfo, DatasetReader, StoredBlock
from pmf_dask.storage.derived import WrappedDataset
from pmf_dask.storage.labels import ModeInfo


@dataclass(frozen=True)
class StandardizedTable(WrappedDataset):
    """Its blocks hold (value - its feature's centre) / that one's unit, about a common centre."""

    features: int
    centre: float
    units: NDArray[Any]  # (2, features): their centres less the common one, and their units

    def block(self, mode: int, number: int) -> StoredBlock:
        block, info = self.stored.block(mode, number), self.manifest.blocks[mode][number]
        if mode == self.features:
            centre, unit = np.repeat(
                self.units[:, info.start : info.stop], np.diff(block.indptr), 1
            )
        else:
            centre, unit = self.units.take(
                block.index[:, self.features - (self.features > mode)], 1
            )
        centre += self.centre
        value = np.subtract(block.value, centre, out=centre)
        value /= unit
        value += self.centre
        return replace(block, value=value)


@dataclass(frozen=True)
class ModelledViews(DatasetReader):
    """A mode of weights has one row, which all entries of its view refer to."""

    views: Sequence[DatasetReader]  # in the blocks of the whole
    modes: Sequence[Sequence[int]]  # of each view, with any of weights last

    @classmethod
    def of(
        cls, whole: DatasetReader, views: Sequence[DatasetReader], modes: Sequence[Sequence[int]]
    ) -> ModelledViews:
        infos, blocks = list(whole.manifest.modes), list(whole.manifest.blocks)
        for view, own in zip(views, modes, strict=True):
            if len(own) > len(view.shape):
                infos.append(
                    ModeInfo(name="weights", size=1, label_type="", ordered=False, checksum="")
                )
                place = {"start": 0, "stop": 1, "pieces": len(pieces := blocks[own[0]])}
                blocks.append(
                    [b.model_copy(update=place | {"piece": n}) for n, b in enumerate(pieces)]
                )
        manifest = whole.manifest.model_copy(update={"modes": infos, "blocks": blocks})
        return cls(whole.store, manifest, views, modes)

    def degree(self, mode: int) -> NDArray[np.int64]:
        pairs = zip(self.views, self.modes, strict=True)
        axes = [(data, own.index(mode)) for data, own in pairs if mode in own]
        each = [
            data.degree(axis) if axis < len(data.shape) else data.degree(0).sum(keepdims=True)
            for data, axis in axes
        ]
        return np.sum(each, axis=0)

    def view_block(self, view: int, mode: int, number: int) -> StoredBlock:
        data, own = self.views[view], self.modes[view].index(mode)
        if own == len(data.shape):
            index, block = data.cells(0, number)
            return replace(block, indptr=np.array([0, len(index)]), index=index)
        block = data.block(own, number)
        if len(self.modes[view]) == len(data.shape):
            return block
        return replace(block, index=np.pad(block.index, [(0, 0), (0, 1)]))


def in_memory(
    shape: Sequence[int], views: Sequence[DatasetReader], modes: Sequence[Sequence[int]]
) -> ModelledViews:
    """Of views that are held in memory, and so can be cut anywhere. Each mode is one block."""

    def uncut(data: DatasetReader, sizes: Sequence[int]) -> DatasetReader:
        blocks = [[BlockInfo(start=0, stop=n, entries=0, masked=0, checksums={})] for n in sizes]
        infos = [data.manifest.modes[0].model_copy(update={"size": size}) for size in sizes]
        changes = {"modes": infos, "blocks": blocks}
        return replace(data, manifest=data.manifest.model_copy(update=changes))

    return ModelledViews.of(uncut(views[0], shape), [uncut(own, own.shape) for own in views], modes)
