"""The Gaussian kernel as Python calls it: float32 where that is safe, float64 where it is not."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from pmf_dask.kernels import gaussian_rows
from pmf_dask.kernels.cholesky import SPARE_ROWS
from pmf_dask.kernels.gaussian_records import BATCH, Gather, Table
from pmf_dask.kernels.gaussian_rows import Conditional, Lanes
from pmf_dask.kernels.layout import Array, Entries, aligned_zeros, padded, tile, tiled_size
from pmf_dask.kernels.vectors import LANES
from pmf_dask.kernels.wide import lane_count

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class RowProblem:
    """What every row of a mode shares in one update. The unknowns are the factors, then the bias.

    A row with no entries is Normal(precision⁻¹ shift, precision⁻¹).
    """

    precision: Array
    shift: Array
    rank: int
    noise_precision: float
    intercept: float = 0.0
    absent_weight: float = 0.0
    base_weight: float = 0.0  # the weight of the cells that `precision` already counts
    key: np.uint64 | None = None  # draw the rows; without a key, take their means
    relaxation: float = 0.0
    shifts: Array | None = None  # (block's rows, unknowns): what each row's prior adds to `shift`
    by_row: bool = False  # return the totals of each row of the block, not their sum

    @property
    def biased(self) -> bool:
        return len(self.shift) > self.rank


def record_size(rank: int) -> int:
    return tiled_size(rank) + 3 * padded(rank) + LANES


def as_record(gram: Array, linear: Array, squares: float) -> Array:
    """From sums over g = (h, 1): Σ d⟨ggᵀ⟩, Σ y⟨g⟩ and the sum of squares."""
    rank = len(linear) - 1
    vectors = np.zeros((3, padded(rank)))
    vectors[:2, :rank] = linear[:rank], gram[rank, :rank]
    scalars = [gram[rank, rank], linear[rank], squares, *[0] * (LANES - 3)]
    return np.concatenate([tile(gram[:rank, :rank]), vectors.ravel(), scalars])


def update_rows(
    entries: Entries,
    first: int,
    position: int,
    table: Table,
    problem: RowProblem,
    rows: range | None = None,
) -> Array:
    """Update a block's rows, or some of them, and return the totals that `gaussian_rows` names."""
    rows = range(len(entries.indptr) - 1) if rows is None else rows
    return _update(entries, np.empty((0, 0)), rows, first, position, table, problem)


def sum_rows(entries: Entries, table: Table, problem: RowProblem, exact: bool = False) -> Array:
    """Each row's record. Those of the pieces of one row add up. `exact` works in float64."""
    working = _FLOAT64 if exact else table.mean.dtype
    records = np.zeros((len(entries.indptr) - 1, record_size(problem.rank)), working)
    scalars = float(problem.intercept), float(problem.absent_weight)
    gaussian_rows.sum_rows(entries, table, *scalars, _scratch(problem.rank, working)[0], records)
    records = records.astype(np.float64, copy=False)
    if working != _FLOAT64 and len(doubtful := _doubted(records, table, problem)):
        records[doubtful] = sum_rows(entries, table, problem, exact=True)[doubtful]
    return records


def solve_rows(
    records: Array, first: int, position: int, table: Table, problem: RowProblem
) -> Array:
    """Like `update_rows`, from the rows' records."""
    return _update(
        _no_entries(table), records, range(len(records)), first, position, table, problem
    )


def _doubted(records: Array, table: Table, problem: RowProblem) -> Array:
    """The records that float32 is not trusted with, as a trial solve into spare rows shows."""
    count, width, dtype = len(records), table.mean.shape[1], table.mean.dtype
    variances = width if table.spread.shape[1] == width else 0
    shapes = (count, width), (count, variances), count, count, 0
    spare = Table(*(np.empty(shape, dtype) for shape in shapes))
    trial, rows = replace(problem, key=None, shifts=None), np.arange(count, dtype="i4")
    return _attempt(_no_entries(table), records, rows, 0, 0, spare, trial, dtype, np.zeros((1, 4)))


def _no_entries(table: Table) -> Entries:
    nothing = np.empty(0, table.mean.dtype)
    return Entries(np.empty(0, np.int64), np.empty((0, 1), np.int32), nothing, nothing)


def _update(
    entries: Entries,
    records: Array,
    chosen: range,
    first: int,
    position: int,
    table: Table,
    problem: RowProblem,
) -> Array:
    rows = np.arange(chosen.start, chosen.stop, chosen.step, dtype="i4")
    totals = np.zeros((chosen.stop if problem.by_row else 1, 4))
    for working in (table.mean.dtype, _FLOAT64):
        if len(rows):
            rows = _attempt(
                entries, records, rows, first, position, table, problem, working, totals
            )
    return totals if problem.by_row else totals[0]


def _attempt(
    entries: Entries,
    records: Array,
    rows: Array,
    first: int,
    position: int,
    table: Table,
    problem: RowProblem,
    working: np.dtype[Any],
    totals: Array,
) -> Array:
    """Returns the rows that it left, because they need more precision than `working`."""
    given, scratch = _conditional(problem, working), _scratch(problem.rank, working)
    guarded, doubtful = working != _FLOAT64, np.empty_like(rows)
    doubts = gaussian_rows.update(
        entries, records, rows, first, position, table, given, *scratch, guarded, doubtful, totals
    )
    return doubtful[:doubts]


def _system_shape(rank: int) -> tuple[int, int]:
    # Room for a bias and for padding to an even size. An odd stride spreads rows over cache sets.
    columns = max(padded(rank), rank + 2) | 1
    return columns + 1 + SPARE_ROWS, columns


def _conditional(problem: RowProblem, working: np.dtype[Any]) -> Conditional:
    unknowns = len(problem.shift)
    size = unknowns + unknowns % 2
    base = np.zeros(_system_shape(problem.rank), working)
    base[size - 1, size - 1] = 1
    base[:unknowns, :unknowns] = problem.precision
    base[size, :unknowns] = problem.shift
    return Conditional(
        base,
        np.empty((0, 0)) if problem.shifts is None else np.ascontiguousarray(problem.shifts, "f8"),
        float(problem.base_weight),
        problem.rank,
        problem.biased,
        float(problem.noise_precision),
        float(problem.intercept),
        float(problem.absent_weight),
        problem.key is not None,
        float(problem.relaxation),
        problem.key or np.uint64(0),
    )


def _scratch(rank: int, working: np.dtype[Any]) -> tuple[Gather, Lanes]:
    return _scratch_of(threading.get_ident(), rank, working)


@lru_cache(maxsize=256)
def _scratch_of(thread: int, rank: int, working: np.dtype[Any]) -> tuple[Gather, Lanes]:
    width, (rows, columns) = padded(rank), _system_shape(rank)
    record, lanes = record_size(rank), lane_count(8 * working.itemsize)

    def zeros(*shape: int) -> Array:
        return aligned_zeros(shape, working)

    gather = Gather(
        rows=zeros(BATCH, width),
        weighted=zeros(BATCH, width),
        targets=zeros(BATCH + LANES),
        product=zeros(width + tiled_size(rank)),
        long_row=aligned_zeros(record, np.float64),
    )
    return gather, Lanes(
        records=zeros(lanes, record),
        system=zeros(rows, columns, lanes),
        inverse=zeros(rows, columns, lanes),
        diagonal=zeros(columns, lanes),
        solution=zeros(columns, lanes),
        noise=zeros(columns, lanes),
        checks=zeros(4, lanes),
        staged=zeros(lanes, width),
    )
