"""Sums over entries of the Kronecker product of their rows, which is the core's own design."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models.structures.tucker import kronecker_rows

_ROWS_AT_ONCE = 64


def kronecker_sum(lines: Sequence[Array], mode: int, indptr: Array, weights: Array) -> Array:
    """Σ weight · ⊗ lines, with an axis for each mode.

    `lines[mode]` has a line for each row, and the others one for each entry. The products of one
    row's entries are never formed: half the modes times the other half is a matrix product.
    """
    own, others = lines[mode], [*lines[:mode], *lines[mode + 1 :]]
    half = (len(others) + 1) // 2
    left = kronecker_rows(others[:half])
    right = kronecker_rows([*others[half:], weights[:, None].astype(left.dtype, copy=False)])
    total = np.zeros((own.shape[1], left.shape[1] * right.shape[1]))
    filled, ends = np.flatnonzero(np.diff(indptr)), indptr.tolist()
    each = np.empty((min(len(filled), _ROWS_AT_ONCE), left.shape[1], right.shape[1]), left.dtype)
    for start in range(0, len(filled), _ROWS_AT_ONCE):
        rows = filled[start : start + _ROWS_AT_ONCE]
        for row, out in zip(rows.tolist(), each, strict=False):
            entries = slice(ends[row], ends[row + 1])
            np.matmul(left[entries].T, right[entries], out=out)
        total += own[rows].T @ each[: len(rows)].reshape(len(rows), -1)
    return np.moveaxis(total.reshape([a.shape[1] for a in (own, *others)]), 0, mode)


def triangle_of(mean: Array, covariance: Array | None) -> Array:
    """Each line's ⟨uuᵀ⟩ in float64, as its upper triangle."""
    (row, column), across = _upper(mean.shape[1]), np.ascontiguousarray(mean.T, np.float64)
    products = (across[row] * across[column]).T
    return products if covariance is None else products + covariance[:, row, column]


def triangle_sizes(ranks: Sequence[int]) -> list[int]:
    return [rank * (rank + 1) // 2 for rank in ranks]


def from_triangles(summed: Array, ranks: Sequence[int]) -> Array:
    """A Kronecker sum of triangles as the whole matrix, which is about 2^order times larger."""
    for axis, rank in reversed(list(enumerate(ranks))):
        (row, column), place = _upper(rank), np.empty((rank, rank), np.intp)
        place[row, column] = place[column, row] = np.arange(len(row))
        summed = summed.take(place, axis)
    axes = np.arange(summed.ndim).reshape(-1, 2).T.ravel()
    return summed.transpose(axes).reshape(math.prod(ranks), -1)


@cache
def _upper(rank: int) -> tuple[Array, Array]:
    row, column = np.triu_indices(rank)
    return row, column
