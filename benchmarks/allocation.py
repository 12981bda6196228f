"""How near the allocation kernels are to what one core can multiply and fetch."""

from __future__ import annotations

from functools import partial

import numpy as np
from numba import njit

from benchmarks.bench import print_head, print_row
from benchmarks.limits import TURNS, fastest, multiply_add
from pmf_dask.kernels.allocation import AHEAD, Runs, Scaled, expected_counts, split_counts
from pmf_dask.kernels.layout import aligned_zeros, padded
from pmf_dask.kernels.random import make_key
from pmf_dask.kernels.vectors import peek, prefetch
from pmf_dask.kernels.wide import lane_count

ENTRIES = 400_000
CASES = [  # rank, entries a row, and rows of the other mode
    *((rank, 130, 10_700) for rank in (10, 32, 128)),
    (32, 840, 70_000),
    (32, 180, 1_000_000),
]


@njit
def fetch(rows, index):
    """Only ask for each cache line of each entry's row, as far ahead as the kernels do."""
    width, seen = rows.shape[1], 0
    for entry in range(len(index) - AHEAD):
        for q in range(0, width, 16):
            prefetch(rows, peek(index, entry + AHEAD) * width + q)
        seen += peek(rows, peek(index, entry) * width)
    return seen


def main() -> None:
    rng, lanes = np.random.default_rng(0), lane_count(32)
    peak = 10 * TURNS * lanes / fastest(partial(multiply_add, aligned_zeros((11, lanes), "f4")))
    print_head(
        *("rank", "entries a row", "other rows", "VB, ns an entry", "with the ELBO", "Gibbs"),
        *("arithmetic alone", "fetching alone", "VB's share of the nearer limit"),
    )
    for rank, degree, others in CASES:
        rows = ENTRIES // degree
        count, indptr = rows * degree, np.arange(rows + 1) * degree
        typical = aligned_zeros((rows + others, padded(rank)), "f4")
        typical[:, :rank] = rng.random((len(typical), rank), "f4") + 1e-3
        own, table = (Scaled(part, np.ones(len(part))) for part in (typical[:rows], typical))
        index = rng.integers(rows, len(typical), (count, 1), "i4")
        counts = rng.geometric(0.8, count).astype("f4")
        block = Runs(indptr[:-1], indptr[1:], index), own, table, counts
        keys = index[:, 0].astype("u4"), make_key(), 0, rank
        times = [fastest(partial(expected_counts, *block, scored)) for scored in (False, True)]
        times.append(fastest(partial(split_counts, *block, False, *keys)))
        # A dot product and a scaled sum for each entry.
        limits = 2 * rank * count / peak, fastest(partial(fetch, typical.view("i4"), index))
        each = (f"{seconds / count * 1e9:.1f}" for seconds in (*times, *limits))
        print_row(rank, degree, others, *each, f"{max(limits) / times[0]:.0%}")


if __name__ == "__main__":
    main()
