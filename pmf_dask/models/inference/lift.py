"""Any structure's update as a matrix's, so that the kernels need know only CP.

Given the other modes, a block is a matrix in which every entry has a column of its own, whose
factors are the entry's design h. That table is built for a few rows at a time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pmf_dask.kernels.layout import Array, aligned_zeros, padded, tile, tiled_size, untile
from pmf_dask.models.algorithms import Algorithm
from pmf_dask.models.inference.parts import ModelParts
from pmf_dask.models.protocol import (
    BlockEntries,
    EntryUpdate,
    Globals,
    Rows,
    Span,
    Statistics,
    Sums,
    add_sums,
)
from pmf_dask.models.structures.base import VALUES_AT_ONCE, Lines


class Lift(ABC):
    """How a family makes that table, for one mode."""

    @property
    @abstractmethod
    def at_once(self) -> int:
        """How many entries a table may have."""

    @abstractmethod
    def narrowed(self, rows: Rows) -> Rows:
        """Views of the arrays that the update needs, without the room that wider modes take."""

    @abstractmethod
    def fill(self, columns: Rows, rows: Rows, others: Array) -> None:
        """Set a zeroed row of `columns` for each entry, from its other rows."""

    def table(self, rows: Rows, span: Span, others: Array) -> Rows:
        """The span's rows, and then a row for each entry."""
        table = {}
        for name, array in self.narrowed(rows).items():
            table[name] = aligned_zeros((span.count + len(others), *array.shape[1:]), array.dtype)
            table[name][: span.count] = array[span.in_table]
        if len(others):
            self.fill({name: array[span.count :] for name, array in table.items()}, rows, others)
        return table

    def store(self, table: Rows, rows: Rows, span: Span) -> None:
        for name, array in self.narrowed(rows).items():
            array[span.in_table] = table[name][: span.count]


@dataclass(frozen=True)
class AsMatrix:
    update: EntryUpdate
    lift: Lift

    def block(self, rows: Rows, span: Span, entries: BlockEntries) -> Sums:
        parts = (self._rows(rows, *part) for part in _runs(span, entries, self.lift.at_once))
        return reduce(add_sums, parts)

    def piece(self, rows: Rows, span: Span, entries: BlockEntries) -> Statistics:
        parts = (lifted(self.lift, rows, span, own) for own in _pieces(entries, self.lift.at_once))
        return reduce(add_sums, (self.update.piece(*part) for part in parts))

    def from_pieces(self, rows: Rows, span: Span, statistics: Statistics) -> Sums:
        table = self.lift.table(rows, span, np.empty((0, 0), np.int32))
        sums = self.update.from_pieces(table, Span(0, span.position, span.count), statistics)
        self.lift.store(table, rows, span)
        return sums

    def _rows(self, rows: Rows, span: Span, entries: BlockEntries) -> Sums:
        if len(entries.others) > self.lift.at_once:
            return self.from_pieces(rows, span, self.piece(rows, span, entries))
        table, *place = lifted(self.lift, rows, span, entries)
        sums = self.update.block(table, *place)
        self.lift.store(table, rows, span)
        return sums


def lifted(
    lift: Lift, rows: Rows, span: Span, entries: BlockEntries
) -> tuple[Rows, Span, BlockEntries]:
    """The arguments of an update, as those of a matrix."""
    columns = np.arange(span.count, span.count + len(entries.others), dtype=np.int32)[:, None]
    table = lift.table(rows, span, entries.others)
    return table, Span(0, span.position, span.count), entries._replace(others=columns)


def portions(span: Span, entries: BlockEntries, most: int) -> Iterator[tuple[Span, BlockEntries]]:
    """All entries, from 1 to `most` at a time, for a pass that only adds them up."""
    for own, whole in _runs(span, entries, most):
        yield from ((own, some) for some in _pieces(whole, most) if len(some.others))


def _runs(span: Span, entries: BlockEntries, most: int) -> Iterator[tuple[Span, BlockEntries]]:
    """Runs of whole rows, with at most `most` rows and entries unless one row has more."""
    start, indptr = 0, entries.indptr
    while start < span.count:
        stop = int(np.searchsorted(indptr, indptr[start] + most, side="right")) - 1
        stop = min(max(stop, start + 1), start + most)
        own = _between(entries, indptr[start : stop + 1])
        yield Span(span.first + start, span.position + start, stop - start), own
        start = stop


def _pieces(entries: BlockEntries, most: int) -> Iterator[BlockEntries]:
    """A run as it is, or the entries of one long row in pieces."""
    count = len(entries.others)
    if count <= most:
        yield entries
        return
    for start in range(0, count, most):
        yield _between(entries, np.array([start, min(start + most, count)]))


def _between(entries: BlockEntries, indptr: Array) -> BlockEntries:
    """An array that the block leaves empty stays so."""
    some = entries._make(array[indptr[0] : indptr[-1]] for array in entries)
    return some._replace(indptr=indptr - indptr[0])


@dataclass(frozen=True)
class GaussianLift(Lift):
    model: ModelParts
    mode: int
    params: Globals
    variational: bool

    @property
    def at_once(self) -> int:
        return max(VALUES_AT_ONCE // self.model.view.structure.scratch(self.variational), 8)

    def narrowed(self, rows: Rows) -> Rows:
        unused = () if self.variational else ("spread", "bias_variance")
        own = narrowed(rows, self.model.width(self.mode))
        return {name: array for name, array in own.items() if name not in unused}

    def fill(self, columns: Rows, rows: Rows, others: Array) -> None:
        structure, modes = self.model.view.structure, self.model.view.structure.others(self.mode)
        means = [self.means(rows, mode, at) for mode, at in zip(modes, others.T, strict=True)]
        design = structure.design(self.params, self.mode, means)
        columns["mean"][:, : design.shape[1]] = design
        for name in columns.keys() & {"bias", "bias_variance"}:
            columns[name][:] = sum(rows[name].take(at) for at in others.T)
        if "scale" in columns:
            columns["scale"][:] = rows["scale"].take(others).prod(axis=1)
        if "tail" in columns:  # that of the entry's feature, unless the span's rows are features
            columns["tail"][:] = rows["tail"].take(others[:, -1], 0)
        if self.variational:
            lines = [lines_of(rows, mean, at) for mean, at in zip(means, others.T, strict=True)]
            columns["spread"][:] = tile(structure.covariance(self.params, self.mode, lines))

    def means(self, rows: Rows, mode: int, at: Array) -> Array:
        return rows["mean"].take(at, 0)[:, : self.model.width(mode)]


def for_structure(
    update: EntryUpdate, model: ModelParts, mode: int, params: Globals, algorithm: Algorithm
) -> EntryUpdate:
    """The kernels take CP as it is."""
    if model.view.is_cp:
        return update
    return AsMatrix(update, GaussianLift(model, mode, params, algorithm.variational))


def narrowed(rows: Rows, width: int) -> Rows:
    """Views without the room that wider modes need. A tiled matrix starts with its corner."""
    sizes = {"mean": padded(width), "spread": tiled_size(width)}
    return {n: array[:, : sizes[n]] if n in sizes else array for n, array in rows.items()}


def lines_of(rows: Rows, means: Array, at: Array) -> Lines:
    return Lines(means, np.ascontiguousarray(untile(rows["spread"].take(at, 0), means.shape[1])))
