"""A row's sufficient statistics under a Gaussian likelihood with CP structure.

An entry has value x and weight w. Its model value is uᵀh + c + o: u and c are the row's factors
and bias, h is the product of the other modes' rows, and o is the intercept plus their biases.
Absent cells are zeros of weight w₀ (0 when they are missing), and the caller adds the sums over
all cells. So an entry counts with d = w - w₀ and y = w(x - o) + w₀o. A row's *record* holds

    Σ d⟨hhᵀ⟩ (tiled) | Σ y⟨h⟩ | Σ d⟨h⟩ | Σ d Var h (diagonal VB) | Σ d, Σ y, Σ w(x - o)² - w₀o²

and under q the last also has Σ d Var o. Where rows have scales, those of an entry's other rows
multiply both w and w₀.
"""

from __future__ import annotations

from typing import NamedTuple

from pmf_dask.kernels.jit import inlined
from pmf_dask.kernels.layout import SQUARE, Array, Entries
from pmf_dask.kernels.vectors import (
    LANES,
    peek,
    prefetch,
    rolled,
)

BATCH = 64  # entries gathered at a time, so that they stay in the first-level cache
FLUSH = 1024  # entries added in working precision before the sums move into float64
AHEAD = 24  # entries between a prefetch and its use
CACHE_LINE = 16  # four-byte values in a cache line


class Table(NamedTuple):
    """The rows of all modes, one after another."""

    mean: Array  # (rows, width): a draw, a point estimate or the mean of q
    spread: Array  # (rows, 0), variances (rows, width) or tiled covariances
    bias: Array  # (rows,)
    bias_variance: Array  # (rows,)
    scale: Array  # (rows,), or empty: multiplies the precision of a row's prior and of its cells


class Gather(NamedTuple):
    """One thread's scratch space, in working precision."""

    rows: Array  # (BATCH, width): h
    weighted: Array  # (BATCH, width): d h
    targets: Array  # (BATCH + 8,): y / d
    product: Array  # (width + tiled size): a partial product of rows, and its covariance
    long_row: Array  # a record in float64


@inlined
def sections(width: int) -> tuple[int, int, int, int]:
    """Where the parts of a record after the first begin."""
    side = width // LANES
    linear = side * (side + 1) // 2 * SQUARE
    return linear, linear + width, linear + 2 * width, linear + 3 * width


@inlined
def prefetch_row(table: Table, row: int) -> None:
    width = table.mean.shape[1]
    prefetch(table.mean, row * width), prefetch(table.mean, (row + 1) * width - 1)
    prefetch(table.bias, row)
    for q in range(CACHE_LINE, width - CACHE_LINE, CACHE_LINE):
        rolled()
        prefetch(table.mean, row * width + q)
    if table.spread.shape[1] == width:
        prefetch(table.spread, row * width), prefetch(table.spread, (row + 1) * width - 1)
        prefetch(table.bias_variance, row)


@inlined
def weight_of(entries: Entries, entry: int) -> float:
    return peek(entries.weight, entry) if len(entries.weight) else 1.0


@inlined
def scale_of(entries: Entries, entry: int, table: Table) -> float:
    scale, others = 1.0, entries.others.shape[1]
    for mode in range(others if len(table.scale) else 0):
        scale *= peek(table.scale, peek(entries.others, entry * others + mode))
    return scale
