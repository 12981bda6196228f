"""How near a Gibbs update of Gaussian rows is to what one core can multiply and fetch."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from numba import njit

from benchmarks.bench import print_head, print_row
from pmf_dask.kernels.gaussian import RowProblem, update_rows
from pmf_dask.kernels.gaussian_records import AHEAD, Table
from pmf_dask.kernels.layout import Entries, aligned_zeros, padded
from pmf_dask.kernels.random import make_key
from pmf_dask.kernels.vectors import peek, prefetch
from pmf_dask.kernels.wide import get, get_eight, lane_count, put

ENTRIES, TURNS = 400_000, 10**6
CASES = [  # rank, entries a row, and rows of the other mode
    *((rank, 130, 10_700) for rank in (10, 32, 64, 128)),
    (32, 840, 70_000),
    (32, 180, 1_000_000),
    (32, 9, 50_000),
]


@njit(fastmath={"contract"})
def multiply_add(vectors):
    """Ten independent chains, which keep every unit busy."""
    a, b, c, d, e, f, g, h = get_eight(vectors, 0)
    i, j, x = get(vectors, 8), get(vectors, 9), get(vectors, 10)
    for _ in range(TURNS):
        a, b, c, d, e = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x
        f, g, h, i, j = f * x + x, g * x + x, h * x + x, i * x + x, j * x + x
    put(vectors, 0, a + b + c + d + e + f + g + h + i + j)


@njit
def fetch(rows, index):
    """Touch each cache line of each entry's row."""
    width, seen = rows.shape[1], 0
    for entry in range(len(index) - AHEAD):
        for q in range(0, width, 16):
            prefetch(rows, peek(index, entry + AHEAD) * width + q)
            seen += peek(rows, peek(index, entry) * width + q)
    return seen


def fastest(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=7))


def main() -> None:
    rng, lanes, nothing = np.random.default_rng(0), lane_count(32), np.empty(0, "f4")
    peak = 10 * TURNS * lanes / fastest(partial(multiply_add, aligned_zeros((11, lanes), "f4")))
    print(f"One core does {peak / 1e9:.0f} billion float32 multiply-adds a second.\n")
    print_head(
        *("rank", "entries a row", "other rows", "ns an entry"),
        *("arithmetic alone", "fetching alone", "share of the nearer limit"),
    )
    for rank, degree, others in CASES:
        rows = ENTRIES // degree
        count, mean = rows * degree, aligned_zeros((rows + others, padded(rank)), "f4")
        mean[:, :rank] = rng.standard_normal((len(mean), rank), "f4") / rank**0.5
        table = Table(mean, nothing.reshape(0, 0), np.zeros(len(mean), "f4"), nothing, nothing)
        index = rng.integers(rows, len(mean), (count, 1), "i4")
        value = rng.standard_normal(count, "f4")
        entries = Entries(np.arange(rows + 1) * degree, index, value, nothing)
        size = rank + 1  # with the bias
        problem = RowProblem(
            np.eye(size), np.zeros(size), rank, 1.0, key=make_key(), relaxation=-0.8
        )
        own = fastest(partial(update_rows, entries, 0, 0, table, problem))
        # A triangle and a right-hand side for each entry; Cholesky and three solves for each row.
        needed = count * size * (size + 3) / 2 + rows * (size**3 / 6 + 1.5 * size**2)
        limits = needed / peak, fastest(partial(fetch, mean.view("i4"), index))
        each = (f"{seconds / count * 1e9:.1f}" for seconds in (own, *limits))
        print_row(rank, degree, others, *each, f"{max(limits) / own:.0%}")


if __name__ == "__main__":
    main()
