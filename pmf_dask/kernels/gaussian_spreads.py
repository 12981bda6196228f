"""What the covariances of the other rows add to a record under q."""

from __future__ import annotations

from pmf_dask.kernels.gaussian_records import (
    Table,
    scale_of,
    sections,
    weight_of,
)
from pmf_dask.kernels.jit import inlined, part
from pmf_dask.kernels.layout import Array, Entries
from pmf_dask.kernels.vectors import (
    LANES,
    like,
    load,
    peek,
    poke,
    repeat,
    rolled,
    store,
)


@inlined
def _multiply_in(table: Table, other: int, product: Array) -> None:
    """Take the mean g and covariance D of a product of rows to those with one more row (m, C).

    D ← D∘(C + mmᵀ) + ggᵀ∘C has no cancellation, unlike a difference of second moments.
    """
    mean, spread = table.mean, table.spread
    width, size = mean.shape[1], spread.shape[1]
    row, at = other * width, 0
    for p in range(0, width if size else 0, LANES):
        # Variances are one vector of a tiled row's squares: the diagonal, laid flat.
        for q in range(p if size == width else 0, p + LANES, LANES):
            m, g = like(product, load(mean, row + q)), load(product, q)
            for line in range(1 if size == width else LANES):
                mm, gg = m * m, g * g
                if size != width:
                    mm = m * like(product, peek(mean, row + p + line))
                    gg = g * repeat(product, p + line)
                c = like(product, load(spread, other * size + at))
                store(product, width + at, load(product, width + at) * (c + mm) + gg * c)
                at += LANES
    for q in range(0, width, LANES):
        rolled()
        store(product, q, load(product, q) * like(product, load(mean, row + q)))


@inlined
def multiply_rows(table: Table, index: Array, entry: int, product: Array) -> None:
    """The mean and the covariance of the product of an entry's other rows."""
    width, size, others = table.mean.shape[1], table.spread.shape[1], index.shape[1]
    first = peek(index, entry * others)
    for q in range(0, width, LANES):
        rolled()
        store(product, q, load(table.mean, first * width + q))
    for q in range(0, size, LANES):
        rolled()
        store(product, width + q, load(table.spread, first * size + q))
    for mode in range(1, others):
        _multiply_in(table, peek(index, entry * others + mode), product)


@part
def add_spreads(
    entries: Entries,
    start: int,
    stop: int,
    table: Table,
    absent_weight: float,
    product: Array,
    record: Array,
    at: int,
) -> None:
    """Add Σ d Cov h, which turns the products of means into ⟨hhᵀ⟩, and Σ d Var o."""
    index, spread, variance = entries.others, table.spread, table.bias_variance
    width, size, others = table.mean.shape[1], spread.shape[1], index.shape[1]
    squares, offset_variance = at + sections(width)[3] + 2, 0.0
    if size == width:
        at += sections(width)[2]
    for entry in range(start, stop if others == 1 else start, 4):  # a quarter of the stores
        d0, r0 = _share(entries, entry, stop, table, absent_weight)
        d1, r1 = _share(entries, entry + 1, stop, table, absent_weight)
        d2, r2 = _share(entries, entry + 2, stop, table, absent_weight)
        d3, r3 = _share(entries, entry + 3, stop, table, absent_weight)
        offset_variance += (d0 * peek(variance, r0) + d1 * peek(variance, r1)) + (
            d2 * peek(variance, r2) + d3 * peek(variance, r3)
        )
        w0, w1, w2, w3 = like(record, d0), like(record, d1), like(record, d2), like(record, d3)
        for q in range(0, size, LANES):
            rolled()
            c0, c1 = (
                like(record, load(spread, r0 * size + q)),
                like(record, load(spread, r1 * size + q)),
            )
            c2, c3 = (
                like(record, load(spread, r2 * size + q)),
                like(record, load(spread, r3 * size + q)),
            )
            store(record, at + q, load(record, at + q) + (w0 * c0 + w1 * c1 + w2 * c2 + w3 * c3))
    for entry in range(start, stop if others > 1 else start):
        d, _ = _share(entries, entry, stop, table, absent_weight)
        for mode in range(others):
            rolled()
            offset_variance += d * peek(variance, peek(index, entry * others + mode))
        if size == width:
            add_variances(table, index, entry, d, record, at)
            continue
        multiply_rows(table, index, entry, product)
        for q in range(0, size, LANES):
            rolled()
            store(record, at + q, load(record, at + q) + like(record, d) * load(product, width + q))
    poke(record, squares, peek(record, squares) + offset_variance)


@inlined
def add_variances(table: Table, index: Array, entry: int, d: float, record: Array, at: int) -> None:
    """As `_multiply_in` does for diagonal covariances, but without leaving the registers."""
    mean, spread, width, others = table.mean, table.spread, table.mean.shape[1], index.shape[1]
    first = peek(index, entry * others) * width
    for q in range(0, width, LANES):
        rolled()
        g, unsure = like(record, load(mean, first + q)), like(record, load(spread, first + q))
        for mode in range(1, others):
            rolled()
            other = peek(index, entry * others + mode) * width + q
            m, c = like(record, load(mean, other)), like(record, load(spread, other))
            g, unsure = g * m, unsure * (c + m * m) + g * g * c
        store(record, at + q, load(record, at + q) + like(record, d) * unsure)


@inlined
def _share(
    entries: Entries, entry: int, stop: int, table: Table, absent_weight: float
) -> tuple[float, int]:
    """An entry's d, and in a matrix its other row. Past `stop`, the last row with no weight."""
    if entry >= stop:
        return 0.0, peek(entries.others, stop - 1)
    d = (weight_of(entries, entry) - absent_weight) * scale_of(entries, entry, table)
    return d, peek(entries.others, entry)
