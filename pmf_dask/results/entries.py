"""The entries that a run was fitted to, at the run's own positions."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pmf_dask.errors import InputError, StoreError
from pmf_dask.kernels.layout import Array
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.derived import Cells
from pmf_dask.storage.run import RunReader
from pmf_dask.storage.store import Location
from pmf_dask.storage.views import by_view, open_dataset, view_of


def dataset_of(run: RunReader, moved_to: Location | None = None) -> DatasetReader:
    data = _opened(run, moved_to, run.manifest.dataset, run.manifest.summary["fingerprint"])
    if run.view_name not in by_view(data) and "fold_in" in run.manifest.summary:
        raise InputError(f"No entries of the view {run.view_name} were folded into {run.store}.")
    return view_of(data, run.view_name)


def entries_of(run: RunReader, moved_to: Location | None = None) -> RunEntries:
    """A merged fold-in holds its new entries itself, so only the old ones can have moved."""
    if not (merged := run.manifest.summary.get("fold_in", {}).get("merged")):
        return RunEntries.of(run, dataset_of(run, moved_to))
    old = _opened(run, moved_to, merged["dataset"], merged["fingerprint"])
    earlier = RunEntries.of(run, view_of(old, run.view_name))
    new = _opened(run, None, run.manifest.dataset, run.manifest.summary["fingerprint"])
    if run.view_name not in by_view(new):
        return earlier
    return replace(RunEntries.of(run, view_of(new, run.view_name)), earlier=earlier)


def _opened(run: RunReader, moved_to: Location | None, way: str, fingerprint: str) -> DatasetReader:
    location = moved_to or run.store.follow(way).url
    cure = "Say where it is with --dataset."
    try:
        data = open_dataset(location)
    except StoreError as error:
        raise InputError(f"The data set of {run.store} is needed. {error} {cure}") from error
    if data.manifest.fingerprint != fingerprint:
        raise InputError(f"{data.store} is not the data set of {run.store}. {cure}")
    return data


@dataclass(frozen=True)
class RunEntries:
    """A data set beside a run whose labels may differ, as those of a fold-in's entries do."""

    data: DatasetReader
    positions: list[Array | None]  # by mode, in the run of each label of the data; None if equal
    earlier: RunEntries | None = None  # whose cells count too, unless the data has them

    @classmethod
    def of(cls, run: RunReader, data: DatasetReader) -> RunEntries:
        modes = enumerate(zip(run.manifest.modes, data.manifest.modes, strict=True))
        return cls(
            data,
            [
                None if ours == theirs else run.labels[m].positions(data.labels(m).values())
                for m, (ours, theirs) in modes
            ],
        )

    def placed(self, cells: Array) -> Array:
        """Cells of the data as cells of the run. A label that either lacks is -1."""
        cells = cells.copy()
        for column, positions in zip(cells.T, self.positions, strict=True):
            if positions is not None:
                column[:] = np.where(column < 0, -1, positions[column])
        return cells

    def in_rows(self, mode: int, rows: Array) -> Cells:
        """The stored cells of these rows, but for those with a label that the run lacks."""
        own = self.positions[mode]
        if own is None:
            wanted = np.zeros(self.data.shape[mode], bool)
            wanted[rows[(rows >= 0) & (rows < len(wanted))]] = True
        else:
            wanted = np.isin(own, rows)
        infos, parts = self.data.manifest.blocks[mode], []
        numbers = [n for n, info in enumerate(infos) if wanted[info.start : info.stop].any()]
        for number in numbers or [0]:
            stored, block = self.data.cells(mode, number)
            at = self.placed(stored)
            kept = wanted[stored[:, mode]] & (at >= 0).all(axis=1)
            parts.append(Cells.of(at, block).take(kept))
        if self.earlier is None:
            return Cells.joined(parts)
        parts.append(self.earlier.in_rows(mode, rows))
        if any(part.weight is not None for part in parts):
            ones = (part._replace(weight=np.ones(len(part.at), np.float32)) for part in parts)
            parts = [b if a.weight is None else a for a, b in zip(parts, ones, strict=True)]
        cells = Cells.joined(parts)
        return cells.take(np.unique(cells.at, axis=0, return_index=True)[1])
