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
from pmf_dask.kernels.vectors import LANES, like, load, peek, poke, prefetch, repeat, store

BATCH = 64  # entries gathered at a time, so that they stay in the first-level cache
FLUSH = 1024  # entries added in working precision before the sums move into float64
AHEAD = 24  # entries between a prefetch and its use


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
    targets: Array  # (BATCH,): y / d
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
    for q in range(0, width, 2 * LANES):
        prefetch(table.mean, row * width + q)
        if table.spread.shape[1] == width:
            prefetch(table.spread, row * width + q)
    prefetch(table.bias, row)


@inlined
def _weight(entries: Entries, entry: int) -> float:
    return peek(entries.weight, entry) if len(entries.weight) else 1.0


@inlined
def _scale(entries: Entries, entry: int, table: Table) -> float:
    scale, others = 1.0, entries.others.shape[1]
    for mode in range(others if len(table.scale) else 0):
        scale *= peek(table.scale, peek(entries.others, entry * others + mode))
    return scale


@inlined
def _add_products(
    rows: Array,
    weighted: Array,
    targets: Array,
    count: int,
    record: Array,
    at: int,
    fresh: bool,
    table: Table,
    index: Array,
    upcoming: int,
) -> None:
    """Add a gathered batch to the first three parts of a record, a square at a time.

    Between squares it prefetches the rows of `count` entries from `upcoming` on, a few at a time,
    so that waiting for memory hides behind the arithmetic.
    """
    width, last_upcoming = rows.shape[1], min(upcoming + count, len(index))
    linear, summed, _, _ = sections(width)
    zero, square, share = like(record, 0.0), at, count * SQUARE // linear + 1
    for p in range(0, width, LANES):
        for q in range(0, p + LANES, LANES):
            for entry in range(upcoming, min(upcoming + share, last_upcoming)):
                prefetch_row(table, peek(index, entry))
            upcoming += share
            c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = shift = mass = zero
            if not fresh:
                c0, c1 = load(record, square), load(record, square + 8)
                c2, c3 = load(record, square + 16), load(record, square + 24)
                c4, c5 = load(record, square + 32), load(record, square + 40)
                c6, c7 = load(record, square + 48), load(record, square + 56)
                shift, mass = load(record, at + linear + q), load(record, at + summed + q)
            for entry in range(count):
                h, left = load(weighted, entry * width + q), entry * width + p
                c0, c1 = c0 + repeat(rows, left) * h, c1 + repeat(rows, left + 1) * h
                c2, c3 = c2 + repeat(rows, left + 2) * h, c3 + repeat(rows, left + 3) * h
                c4, c5 = c4 + repeat(rows, left + 4) * h, c5 + repeat(rows, left + 5) * h
                c6, c7 = c6 + repeat(rows, left + 6) * h, c7 + repeat(rows, left + 7) * h
                if p == q:
                    shift, mass = shift + repeat(targets, entry) * h, mass + h
            store(record, square, c0), store(record, square + 8, c1)
            store(record, square + 16, c2), store(record, square + 24, c3)
            store(record, square + 32, c4), store(record, square + 40, c5)
            store(record, square + 48, c6), store(record, square + 56, c7)
            if p == q:
                store(record, at + linear + q, shift), store(record, at + summed + q, mass)
            square += SQUARE


@inlined
def _add_plain(
    entries: Entries,
    start: int,
    stop: int,
    table: Table,
    intercept: float,
    work: Gather,
    record: Array,
    at: int,
) -> None:
    """The common case: a matrix whose absent cells are missing."""
    index, mean, rows = entries.others, table.mean, work.rows
    width, targets = mean.shape[1], work.targets
    even = len(entries.weight) + len(table.scale) == 0
    weighted = rows if even else work.weighted
    sum_d, sum_y, sum_yy = float(stop - start) if even else 0.0, 0.0, 0.0
    for first in range(start, max(stop, start + 1), BATCH):
        count = min(BATCH, stop - first)
        for slot in range(0 if even else count):
            other = peek(index, first + slot)
            y = peek(entries.value, first + slot) - intercept - peek(table.bias, other)
            d = _weight(entries, first + slot) * _scale(entries, first + slot, table)
            poke(targets, slot, y)
            sum_d, sum_y, sum_yy = sum_d + d, sum_y + d * y, sum_yy + d * y * y
            for q in range(0, width, LANES):
                h = like(rows, load(mean, other * width + q))
                store(rows, slot * width + q, h)
                store(weighted, slot * width + q, like(rows, d) * h)
        for slot in range(count if even else 0):
            other = peek(index, first + slot)
            y = peek(entries.value, first + slot) - intercept - peek(table.bias, other)
            poke(targets, slot, y)
            sum_y, sum_yy = sum_y + y, sum_yy + y * y
            for q in range(0, width, LANES):
                store(rows, slot * width + q, load(mean, other * width + q))
        fresh, upcoming = first == start, first + BATCH
        _add_products(rows, weighted, targets, count, record, at, fresh, table, index, upcoming)
    _set_scalars(record, at + sections(width)[3], sum_d, sum_y, sum_yy)


@inlined
def _add_general(
    entries: Entries,
    start: int,
    stop: int,
    table: Table,
    intercept: float,
    absent_weight: float,
    work: Gather,
    record: Array,
    at: int,
) -> None:
    index, mean = entries.others, table.mean
    rows, weighted, targets = work.rows, work.weighted, work.targets
    width, others, last = mean.shape[1], index.shape[1], len(index) - 1
    linear, _, _, scalars = sections(width)
    for q in range(0, scalars, LANES):
        store(record, at + q, like(record, 0.0))
    sum_d = sum_y = sum_yy = 0.0
    count = 0
    for entry in range(start, stop):
        offset, slot = intercept, count * width
        for mode in range(others):
            other = peek(index, entry * others + mode)
            prefetch_row(table, peek(index, min(entry + AHEAD, last) * others + mode))
            offset += peek(table.bias, other)
            for q in range(0, width, LANES):
                h = like(rows, load(mean, other * width + q))
                store(rows, slot + q, h * load(rows, slot + q) if mode else h)
        scale = _scale(entries, entry, table)
        weight, as_absent = scale * _weight(entries, entry), scale * absent_weight
        residual, d = peek(entries.value, entry) - offset, weight - as_absent
        y = weight * residual + as_absent * offset
        sum_d, sum_y = sum_d + d, sum_y + y
        sum_yy += weight * residual * residual - as_absent * offset * offset
        if d == 0:
            for q in range(0, width, LANES):
                place, h = at + linear + q, load(rows, slot + q)
                store(record, place, load(record, place) + like(rows, y) * h)
        else:
            for q in range(0, width, LANES):
                store(weighted, slot + q, like(rows, d) * load(rows, slot + q))
            poke(targets, count, y / d)
            count += 1
        if count == BATCH or (count and entry == stop - 1):
            _add_products(rows, weighted, targets, count, record, at, False, table, index, last + 1)
            count = 0
    _set_scalars(record, at + scalars, sum_d, sum_y, sum_yy)


@inlined
def _set_scalars(record: Array, at: int, sum_d: float, sum_y: float, sum_yy: float) -> None:
    poke(record, at, sum_d), poke(record, at + 1, sum_y), poke(record, at + 2, sum_yy)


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
        store(product, q, load(product, q) * like(product, load(mean, row + q)))


@inlined
def multiply_rows(table: Table, index: Array, entry: int, product: Array) -> None:
    """The mean and the covariance of the product of an entry's other rows."""
    width, size, others = table.mean.shape[1], table.spread.shape[1], index.shape[1]
    first = peek(index, entry * others)
    for q in range(0, width, LANES):
        store(product, q, load(table.mean, first * width + q))
    for q in range(0, size, LANES):
        store(product, width + q, load(table.spread, first * size + q))
    for mode in range(1, others):
        _multiply_in(table, peek(index, entry * others + mode), product)


@inlined
def _add_spreads(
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
    index, spread = entries.others, table.spread
    width, size, others = table.mean.shape[1], spread.shape[1], index.shape[1]
    squares, offset_variance = at + sections(width)[3] + 2, 0.0
    if size == width:
        at += sections(width)[2]
    for entry in range(start, stop):
        d = _weight(entries, entry) - absent_weight
        if d == 0:
            continue
        d *= _scale(entries, entry, table)
        first, weight = peek(index, entry * others), like(record, d)
        offset_variance += d * peek(table.bias_variance, first)
        if others == 1:
            ahead = peek(index, min(entry + 2, len(index) - 1))
            for q in range(0, size, LANES):
                prefetch(spread, ahead * size + q)
                c = like(record, load(spread, first * size + q))
                store(record, at + q, load(record, at + q) + weight * c)
            continue
        for mode in range(1, others):
            offset_variance += d * peek(table.bias_variance, peek(index, entry * others + mode))
        multiply_rows(table, index, entry, product)
        for q in range(0, size, LANES):
            store(record, at + q, load(record, at + q) + weight * load(product, width + q))
    poke(record, squares, peek(record, squares) + offset_variance)


@inlined
def sum_row(
    entries: Entries,
    row: int,
    table: Table,
    intercept: float,
    absent_weight: float,
    work: Gather,
    record: Array,
    at: int,
) -> None:
    """Write one row's record at offset `at`."""
    first, last = peek(entries.indptr, row), peek(entries.indptr, row + 1)
    plain = entries.others.shape[1] == 1 and absent_weight == 0
    _, _, variances, scalars = sections(table.mean.shape[1])
    for start in range(first, max(last, first + 1), FLUSH):
        stop = min(start + FLUSH, last)
        if plain:
            _add_plain(entries, start, stop, table, intercept, work, record, at)
        else:
            _add_general(entries, start, stop, table, intercept, absent_weight, work, record, at)
        for q in range(variances, scalars, LANES):
            store(record, at + q, like(record, 0.0))
        if table.spread.shape[1]:
            _add_spreads(entries, start, stop, table, absent_weight, work.product, record, at)
        if last - first > FLUSH:
            for q in range(0, len(work.long_row), LANES):
                sums = like(work.long_row, load(record, at + q))
                if start > first:
                    sums += load(work.long_row, q)
                store(work.long_row, q, sums), store(record, at + q, sums)
