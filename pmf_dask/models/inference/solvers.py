"""The updates of rows that share one prior: each hands the engine's blocks to a `RowKernel`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from pmf_dask.kernels.layout import Array, Entries
from pmf_dask.kernels.nonnegative import solve_nonnegative
from pmf_dask.kernels.row_kernel import (
    MISFIT,
    RESIDUAL,
    WEIGHT,
    RowKernel,
    Table,
    from_records,
    record_size,
)
from pmf_dask.models.algorithms import Algorithm
from pmf_dask.models.inference.rows import as_table, keyed_normals, row_sums
from pmf_dask.models.inference.svi import Batch
from pmf_dask.models.protocol import Rows, Span, Sums

_RECORD_VALUES = 2**17  # summed at a time, so that they are still in the cache when solved


def piece_records(kernel: RowKernel, entries: Entries, table: Table) -> Array:
    """A tile's travel, so they keep to the table's precision if they were summed in it."""
    records = kernel.accumulate(entries, table)
    narrow = records.astype(table.mean.dtype, copy=False)
    return narrow if len(records) > 1 and np.array_equal(narrow, records) else records


@dataclass(frozen=True)
class ConditionalUpdate:
    """Sums and solves in one pass. Of the first mode it takes only the batch's rows."""

    kernel: RowKernel
    variational: bool
    batch: Batch

    def block(self, rows: Rows, span: Span, entries: Entries) -> Sums:
        table, chosen = as_table(rows, self.variational), self.batch.rows(span)
        totals = self.kernel.update(entries, span.first, span.position, table, rows=chosen)
        return self._sums(table, span, totals)

    def piece(self, rows: Rows, span: Span, entries: Entries) -> Array:
        return piece_records(self.kernel, entries, as_table(rows, self.variational))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        table, records = as_table(rows, self.variational), statistics[: len(self.batch.rows(span))]
        totals = self.kernel.solve(
            np.asarray(records, np.float64), span.first, span.position, table
        )
        return self._sums(table, span, totals)

    def _sums(self, table: Table, span: Span, totals: Array) -> Sums:
        chosen = self.batch.rows(span)
        at = slice(span.first + chosen.start, span.first + chosen.stop, chosen.step)
        return row_sums(table, at, self.kernel.problem.rank, totals)


@dataclass(frozen=True)
class StagedUpdate(ABC):
    """Sums some rows' records, and then solves from them."""

    kernel: RowKernel
    variational: bool

    def _records(self, table: Table, entries: Entries, start: int, stop: int) -> Array:
        some = entries._replace(indptr=entries.indptr[start : stop + 1])
        # No pivot shows when float32 would not do, so it is not tried.
        return self.kernel.accumulate(some, table, exact=True)

    @abstractmethod
    def _solve(self, rows: Rows, table: Table, records: Array, first: int, position: int) -> Array:
        """Returns the kernel's totals."""

    def block(self, rows: Rows, span: Span, entries: Entries) -> Sums:
        table, totals = as_table(rows, self.variational), np.zeros(4)
        at_once = max(_RECORD_VALUES // record_size(self.kernel.problem.rank), 8)
        for start in range(0, span.count, at_once):
            records = self._records(table, entries, start, min(start + at_once, span.count))
            totals += self._solve(rows, table, records, span.first + start, span.position + start)
        return row_sums(table, span.in_table, self.kernel.problem.rank, totals)

    def piece(self, rows: Rows, span: Span, entries: Entries) -> Array:
        return self._records(as_table(rows, self.variational), entries, 0, span.count)

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        table = as_table(rows, self.variational)
        totals = self._solve(rows, table, statistics, span.first, span.position)
        return row_sums(table, span.in_table, self.kernel.problem.rank, totals)


@dataclass(frozen=True)
class NonnegativeUpdate(StagedUpdate):
    algorithm: Algorithm
    prior_rate: Array

    def _solve(self, rows: Rows, table: Table, records: Array, first: int, position: int) -> Array:
        return solve_nonnegative(
            records,
            first,
            position,
            table,
            self.kernel.problem,
            self.prior_rate,
            self.algorithm.name,
        )


@dataclass(frozen=True)
class AtomUpdate(StagedUpdate):
    """Draws each row among the prior's atoms. Absent cells are missing, and there is no bias."""

    atoms: Array

    def _solve(self, rows: Rows, table: Table, records: Array, first: int, position: int) -> Array:
        problem, atoms, each = self.kernel.problem, self.atoms, np.arange(len(records))
        gram, linear, squares = from_records(records, problem.rank)
        seconds = (atoms[:, :, None] * atoms[:, None]).reshape(len(atoms), -1)
        misfit = gram[:, :-1, :-1].reshape(len(records), -1) @ seconds.T
        misfit = problem.noise_precision * (
            misfit - 2 * linear[:, :-1] @ atoms.T + squares[:, None]
        )
        chances = np.cumsum(np.exp((misfit.min(axis=1, keepdims=True) - misfit) / 2), axis=1)
        assert problem.key is not None
        shares = ndtr(keyed_normals(problem.key, Span(first, position, len(records)), 1))
        picked = (chances < shares * chances[:, -1:]).sum(axis=1)
        table.mean[first : first + len(records), : problem.rank] = atoms[picked]
        totals = np.zeros(4)
        totals[MISFIT], totals[WEIGHT] = misfit[each, picked].sum(), gram[:, -1, -1].sum()
        totals[RESIDUAL] = linear[:, -1].sum() - np.vdot(gram[:, -1, :-1], atoms[picked])
        return totals


@dataclass(frozen=True)
class BlendedUpdate(StagedUpdate):
    """Stochastic VB for a mode after the first: its rows are solved from their running records."""

    batch: Batch
    all_cells: Array  # the record of a row's cells as zeros, or zeros if absent cells are missing

    def _records(self, table: Table, entries: Entries, start: int, stop: int) -> Array:
        runs = (indptr[start : stop + 1] for indptr in self.batch.indptrs(entries.indptr))
        each = [self.kernel.accumulate(entries._replace(indptr=run), table) for run in runs]
        return np.sum(each, axis=0)

    def _solve(self, rows: Rows, table: Table, records: Array, first: int, position: int) -> Array:
        memory = rows["record"][first : first + len(records)]
        blended = self.batch.blend(memory, records + self.all_cells / self.batch.gain)
        return self.kernel.solve(blended, first, position, table)
