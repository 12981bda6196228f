"""A Tucker core contracted with each entry's rows, within the first-level cache."""

from __future__ import annotations

import numpy as np

from pmf_dask.kernels.jit import inlined, kernel
from pmf_dask.kernels.layout import Array, aligned_zeros
from pmf_dask.kernels.vectors import LANES, like, load, peek, prefetch, repeat, store

_AHEAD = 8


def fill_designs(core: Array, mode: int, table: Array, others: Array, out: Array) -> None:
    """Each entry's h for a mode, into `out`, which is (entries, the mode's padded rank)."""
    turned = np.moveaxis(core, mode, -1)
    ranks, wide = (
        np.array(turned.shape[:-1]),
        aligned_zeros((*turned.shape[:-1], out.shape[1]), out.dtype),
    )
    wide[..., : core.shape[mode]] = turned
    partial = aligned_zeros(wide.size // ranks[0], out.dtype)
    _fill(wide.ravel(), ranks, wide.size // np.cumprod(ranks), table, others, partial, out)


@inlined
def _contract(source: Array, size: int, rank: int, table: Array, at: int, target: Array) -> None:
    """Sum `rank` slices of `size` values against a row. The target may be the source."""
    for j in range(0, size - 3 * LANES, 4 * LANES):  # four sums, so that none waits for the last
        a = b = c = d = like(target, 0.0)
        for k in range(rank):
            factor, first = repeat(table, at + k), k * size + j
            a, b = a + factor * load(source, first), b + factor * load(source, first + LANES)
            c += factor * load(source, first + 2 * LANES)
            d += factor * load(source, first + 3 * LANES)
        store(target, j, a), store(target, j + LANES, b)
        store(target, j + 2 * LANES, c), store(target, j + 3 * LANES, d)
    for j in range(size & -(4 * LANES), size, LANES):
        a = like(target, 0.0)
        for k in range(rank):
            a += repeat(table, at + k) * load(source, k * size + j)
        store(target, j, a)


@kernel
def _fill(
    core: Array, ranks: Array, sizes: Array, table: Array, others: Array, partial: Array, out: Array
) -> None:
    modes, width = others.shape[1], table.shape[1]
    for entry in range(len(others)):
        ahead = min(entry + _AHEAD, len(others) - 1)
        for mode in range(modes):
            prefetch(table, peek(others, ahead * modes + mode) * width)
            at = peek(others, entry * modes + mode) * width
            source = partial if mode else core
            _contract(source, peek(sizes, mode), peek(ranks, mode), table, at, partial)
        for j in range(0, out.shape[1], LANES):
            store(out, entry * out.shape[1] + j, load(partial, j))
