"""A block's entries, as a sparse matrix, times padded dense rows."""

from __future__ import annotations

import numpy as np

from pmf_dask.kernels.jit import kernel
from pmf_dask.kernels.layout import LANES, Array
from pmf_dask.kernels.vectors import like, load, peek, prefetch, repeat, store

_AHEAD = 12


def times_dense(indptr: Array, index: Array, value: Array | None, dense: Array) -> Array:
    """X @ dense. Without values, X has ones."""
    out = np.zeros((len(indptr) - 1, dense.shape[1]), dense.dtype)
    _gather(indptr, index, np.empty(0, dense.dtype) if value is None else value, dense, out)
    return out


def pattern_transposed_times(indptr: Array, index: Array, dense: Array, columns: int) -> Array:
    """Xᵀ @ dense, for an X of ones."""
    out = np.zeros((columns, dense.shape[1]), dense.dtype)
    _scatter(indptr, index, dense, out)
    return out


def product_sums(
    indptr: Array, weight: Array, vectors: Array, left: Array, matrices: Array, right: Array
) -> Array:
    """Each row's Σ weight · vectors[left] @ matrices[right], which have padded lines."""
    out = np.zeros((len(indptr) - 1, matrices.shape[2]), matrices.dtype)
    _add_products(indptr, weight, vectors, left, matrices, right, out)
    return out


@kernel
def _add_products(
    indptr: Array,
    weight: Array,
    vectors: Array,
    left: Array,
    matrices: Array,
    right: Array,
    out: Array,
) -> None:
    """The vectors have an even length."""
    _, length, width = matrices.shape
    for row in range(len(out)):
        for entry in range(peek(indptr, row), peek(indptr, row + 1)):
            u, m = peek(left, entry) * length, peek(right, entry) * length * width
            ahead = peek(right, min(entry + 2, len(right) - 1)) * length * width
            for q in range(0, width, LANES):
                a = b = like(out, 0.0)
                for k in range(0, length, 2):
                    prefetch(matrices, ahead + q * length + k * LANES)
                    a += repeat(vectors, u + k) * load(matrices, m + k * width + q)
                    b += repeat(vectors, u + k + 1) * load(matrices, m + (k + 1) * width + q)
                term = repeat(weight, entry) * (a + b)
                store(out, row * width + q, load(out, row * width + q) + term)


@kernel
def _gather(indptr: Array, index: Array, value: Array, dense: Array, out: Array) -> None:
    width, last = dense.shape[1], len(index) - 1
    for row in range(len(out)):
        stop = peek(indptr, row + 1)
        for entry in range(peek(indptr, row), stop, 2):  # in pairs, which halves the stores
            partner = min(entry + 1, stop - 1)
            a = like(out, peek(value, entry) if len(value) else 1.0)
            b = like(out, (peek(value, partner) if len(value) else 1.0) * (partner - entry))
            left, right = peek(index, entry) * width, peek(index, partner) * width
            for ahead in range(entry + _AHEAD, min(entry + _AHEAD + 2, last)):
                for q in range(0, width, 2 * LANES):
                    prefetch(dense, peek(index, ahead) * width + q)
            for q in range(0, width, LANES):
                pair = a * load(dense, left + q) + b * load(dense, right + q)
                store(out, row * width + q, load(out, row * width + q) + pair)


@kernel
def _scatter(indptr: Array, index: Array, dense: Array, out: Array) -> None:
    width = dense.shape[1]
    for row in range(len(dense)):
        for entry in range(peek(indptr, row), peek(indptr, row + 1)):
            at = peek(index, entry) * width
            for q in range(0, width, LANES):
                store(out, at + q, load(out, at + q) + load(dense, row * width + q))
