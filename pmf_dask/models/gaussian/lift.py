"""A Gaussian model's rows as the table of a matrix, for Tucker and the tensor train."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pmf_dask.kernels.layout import Array, aligned_zeros, padded, tile, tiled_size, untile
from pmf_dask.models.gaussian.spec import GaussianSpec
from pmf_dask.models.protocol import EntryUpdate, Rows, Shared, Span
from pmf_dask.models.structures.base import VALUES_AT_ONCE, Lines
from pmf_dask.models.structures.lifting import AsMatrix


@dataclass(frozen=True)
class GaussianLift:
    spec: GaussianSpec
    mode: int
    shared: Shared
    variational: bool

    @property
    def at_once(self) -> int:
        return max(VALUES_AT_ONCE // self.spec.structure.scratch(self.variational), 8)

    def table(self, rows: Rows, span: Span, others: Array) -> Rows:
        table, new = {}, slice(span.count, None)
        for name, own in self._own(rows, span).items():
            table[name] = aligned_zeros((span.count + len(others), *own.shape[1:]), own.dtype)
            table[name][: span.count] = own
        if not len(others):
            return table
        structure, modes = self.spec.structure, self.spec.structure.others(self.mode)
        means = [self.means(rows, mode, at) for mode, at in zip(modes, others.T, strict=True)]
        table["mean"][new, : self.spec.width(self.mode)] = structure.design(
            self.shared, self.mode, means
        )
        for name in table.keys() & {"bias", "bias_variance"}:
            table[name][new] = sum(rows[name].take(at) for at in others.T)
        if "tail" in table:  # that of the entry's feature, unless the span's rows are features
            table["tail"][new] = rows["tail"].take(others[:, -1], 0)
        if self.variational:
            lines = [lines_of(rows, mean, at) for mean, at in zip(means, others.T, strict=True)]
            table["spread"][new] = tile(structure.covariance(self.shared, self.mode, lines))
        return table

    def store(self, table: Rows, rows: Rows, span: Span) -> None:
        for name, own in self._own(rows, span).items():
            own[:] = table[name][: span.count]

    def means(self, rows: Rows, mode: int, at: Array) -> Array:
        return rows["mean"].take(at, 0)[:, : self.spec.width(mode)]

    def _own(self, rows: Rows, span: Span) -> Rows:
        unused = () if self.variational else ("spread", "bias_variance")
        own = narrowed(rows, self.spec.width(self.mode))
        return {name: array[span.in_table] for name, array in own.items() if name not in unused}


def for_structure(
    update: EntryUpdate, spec: GaussianSpec, mode: int, shared: Shared, method: str
) -> EntryUpdate:
    """The kernels take CP as it is."""
    if spec.network is None:
        return update
    return AsMatrix(update, GaussianLift(spec, mode, shared, method == "vb"))


def narrowed(rows: Rows, width: int) -> Rows:
    """Views without the room that wider modes need. A tiled matrix starts with its corner."""
    sizes = {"mean": padded(width), "spread": tiled_size(width)}
    return {n: array[:, : sizes[n]] if n in sizes else array for n, array in rows.items()}


def lines_of(rows: Rows, means: Array, at: Array) -> Lines:
    return Lines(means, np.ascontiguousarray(untile(rows["spread"].take(at, 0), means.shape[1])))
