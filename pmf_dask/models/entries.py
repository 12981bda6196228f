"""A block's entries, as the parts of a Gaussian model read them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import EntryStep, RawBlock, Rows, Span, Sums


class NamedEntries(NamedTuple):
    """`Entries`, each with a name that is the same on every worker."""

    indptr: Array
    others: Array
    value: Array
    weight: Array
    cell: Array  # int32: its positions in the other modes as one number, which may wrap
    context: Array = np.zeros((0, 0), np.int32)  # (entries, groups): its levels, or -1


def cell_names(others: Array, sizes: Array) -> Array:
    """`NamedEntries.cell`, from the sizes of the other modes."""
    cell = np.zeros(len(others), np.int32)
    for column, size in zip(others.T, sizes, strict=True):
        cell = cell * np.int32(size | 1) + column  # odd radices keep clashes rare
    return cell


def row_totals(indptr: Array, values: Array) -> Array:
    totals, filled = np.zeros(len(indptr) - 1), np.diff(indptr) > 0
    if filled.any():
        totals[filled] = np.add.reduceat(values, indptr[:-1][filled], dtype=np.float64)
    return totals


def group_by_batch(block: RawBlock, batches: int) -> tuple[Array, Any]:
    """For a mode after the first: the order that sorts entries by batch and then by row.

    Returns an indptr with one run for each batch and row, and that order.
    """
    if block.mode == 0 or batches == 1:
        return block.indptr, slice(None)
    rows = len(block.indptr) - 1
    batch = block.others[:, 0] % batches
    run = batch.astype(np.int64) * rows + np.repeat(np.arange(rows), np.diff(block.indptr))
    indptr = np.concatenate([[0], np.cumsum(np.bincount(run, minlength=batches * rows))])
    return indptr, np.argsort(batch.astype(np.uint16), kind="stable")


def without_masked(block: RawBlock) -> RawBlock:
    if not block.masked.any():
        return block
    kept = ~block.masked
    return block._replace(
        indptr=np.concatenate([[0], np.cumsum(kept)])[block.indptr],
        others=block.others[kept],
        value=block.value[kept],
        masked=block.masked[kept],
        weight=None if block.weight is None else block.weight[kept],
        context=None if block.context is None else block.context[kept],
    )


def total_step(name: str, term: Callable[[Any], float]) -> EntryStep:
    """Stores the sum of `term` over the first mode's blocks as the global value `name`."""
    return EntryStep(
        0,
        lambda params, key: _Total(term),
        lambda params, sums, rng: params | {name: sums["total"]},
    )


@dataclass(frozen=True)
class _Total:
    term: Callable[[Any], float]

    def block(self, rows: Rows, span: Span, entries: Any) -> Sums:
        return {"total": self.term(entries)}

    def piece(self, rows: Rows, span: Span, entries: Any) -> Array:
        return np.array(self.term(entries))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        return {"total": float(statistics)}
