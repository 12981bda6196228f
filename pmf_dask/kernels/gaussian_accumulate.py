"""Summing a row's record from its entries. `row_kernel` defines the record and the symbols."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pmf_dask.kernels.jit import Flag, inlined, part
from pmf_dask.kernels.layout import LANES, SQUARE, Array, Entries
from pmf_dask.kernels.row_kernel import Table
from pmf_dask.kernels.vectors import like, load, peek, poke, prefetch, repeat, rolled, store, total
from pmf_dask.kernels.wide import (
    PANEL_LINES,
    across,
    down,
    lanes_of,
    line_numbers,
    load_panel,
    load_wide,
    panels_at_once,
)

BATCH = 64  # entries gathered at a time, so that they stay in the first-level cache
FLUSH = 1024  # entries added in working precision before the sums move into float64
AHEAD = 24  # entries between a prefetch and its use
CACHE_LINE = 16  # four-byte values in a cache line

Batch = tuple[Array, Array, Array, int]  # h, d h and y / d as in `Gather`, and how many there are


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
    if table.covariance.shape[1] == width:
        prefetch(table.covariance, row * width), prefetch(table.covariance, (row + 1) * width - 1)
        prefetch(table.bias_variance, row)


@inlined
def _weight_of(entries: Entries, entry: int) -> float:
    return peek(entries.weight, entry) if len(entries.weight) else 1.0


@inlined
def _scale_of(entries: Entries, entry: int, table: Table) -> float:
    scale, others = 1.0, entries.others.shape[1]
    for mode in range(others if len(table.scale) else 0):
        scale *= peek(table.scale, peek(entries.others, entry * others + mode))
    return scale


@inlined
def _multiply_in(table: Table, other: int, product: Array) -> None:
    """Take the mean g and covariance D of a product of rows to those with one more row (m, C).

    D ← D∘(C + mmᵀ) + ggᵀ∘C has no cancellation, unlike a difference of second moments.
    """
    mean, covariance = table.mean, table.covariance
    width, size = mean.shape[1], covariance.shape[1]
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
                c = like(product, load(covariance, other * size + at))
                store(product, width + at, load(product, width + at) * (c + mm) + gg * c)
                at += LANES
    for q in range(0, width, LANES):
        rolled()
        store(product, q, load(product, q) * like(product, load(mean, row + q)))


@inlined
def multiply_rows(table: Table, index: Array, entry: int, product: Array) -> None:
    """The mean and the covariance of the product of an entry's other rows."""
    width, size, others = table.mean.shape[1], table.covariance.shape[1], index.shape[1]
    first = peek(index, entry * others)
    for q in range(0, width, LANES):
        rolled()
        store(product, q, load(table.mean, first * width + q))
    for q in range(0, size, LANES):
        rolled()
        store(product, width + q, load(table.covariance, first * size + q))
    for mode in range(1, others):
        _multiply_in(table, peek(index, entry * others + mode), product)


@part
def _add_covariances(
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
    index, covariance, variance = entries.others, table.covariance, table.bias_variance
    width, size, others = table.mean.shape[1], covariance.shape[1], index.shape[1]
    squares, offset_variance = at + sections(width)[3] + 2, 0.0
    if size == width:
        at += sections(width)[2]
    for entry in range(start, stop if others == 1 else start, 4):  # a quarter of the stores
        d0, r0 = _weight_and_row(entries, entry, stop, table, absent_weight)
        d1, r1 = _weight_and_row(entries, entry + 1, stop, table, absent_weight)
        d2, r2 = _weight_and_row(entries, entry + 2, stop, table, absent_weight)
        d3, r3 = _weight_and_row(entries, entry + 3, stop, table, absent_weight)
        offset_variance += (d0 * peek(variance, r0) + d1 * peek(variance, r1)) + (
            d2 * peek(variance, r2) + d3 * peek(variance, r3)
        )
        w0, w1, w2, w3 = like(record, d0), like(record, d1), like(record, d2), like(record, d3)
        for q in range(0, size, LANES):
            rolled()
            c0, c1 = (
                like(record, load(covariance, r0 * size + q)),
                like(record, load(covariance, r1 * size + q)),
            )
            c2, c3 = (
                like(record, load(covariance, r2 * size + q)),
                like(record, load(covariance, r3 * size + q)),
            )
            store(record, at + q, load(record, at + q) + (w0 * c0 + w1 * c1 + w2 * c2 + w3 * c3))
    for entry in range(start, stop if others > 1 else start):
        d, _ = _weight_and_row(entries, entry, stop, table, absent_weight)
        for mode in range(others):
            rolled()
            offset_variance += d * peek(variance, peek(index, entry * others + mode))
        if size == width:
            _add_variances(table, index, entry, d, record, at)
            continue
        multiply_rows(table, index, entry, product)
        for q in range(0, size, LANES):
            rolled()
            store(record, at + q, load(record, at + q) + like(record, d) * load(product, width + q))
    poke(record, squares, peek(record, squares) + offset_variance)


@inlined
def _add_variances(
    table: Table, index: Array, entry: int, d: float, record: Array, at: int
) -> None:
    """As `_multiply_in` does for diagonal covariances, but without leaving the registers."""
    mean, covariance, width, others = (
        table.mean,
        table.covariance,
        table.mean.shape[1],
        index.shape[1],
    )
    first = peek(index, entry * others) * width
    for q in range(0, width, LANES):
        rolled()
        g, variance = like(record, load(mean, first + q)), like(record, load(covariance, first + q))
        for mode in range(1, others):
            rolled()
            other = peek(index, entry * others + mode) * width + q
            m, c = like(record, load(mean, other)), like(record, load(covariance, other))
            g, variance = g * m, variance * (c + m * m) + g * g * c
        store(record, at + q, load(record, at + q) + like(record, d) * variance)


@inlined
def _weight_and_row(
    entries: Entries, entry: int, stop: int, table: Table, absent_weight: float
) -> tuple[float, int]:
    """An entry's d, and in a matrix its other row. Past `stop`, the last row with no weight."""
    if entry >= stop:
        return 0.0, peek(entries.others, stop - 1)
    d = (_weight_of(entries, entry) - absent_weight) * _scale_of(entries, entry, table)
    return d, peek(entries.others, entry)


@inlined
def _add_strip(
    panels: np.intp, p: int, q: int, batch: Batch, record: Array, at: int, adding: Flag
) -> None:
    """Add a batch to up to four panels side by side, from line `p` and column `q` on.

    One alone would wait for its own sums, so it takes along any other panel of its square.
    """
    rows, weighted, _, count = batch
    width, pattern = rows.shape[1], line_numbers(rows)
    panel = at + sections(p - p % LANES)[0] + q * LANES + p % LANES * LANES
    first = load_panel(record, panel, adding)
    is_stacked = panels == 1 and PANEL_LINES < LANES
    to_second = PANEL_LINES * LANES if is_stacked else SQUARE
    second = load_panel(record, panel + to_second, adding and (panels > 1 or is_stacked))
    third = load_panel(record, panel + 2 * SQUARE, adding and panels > 2)
    fourth = load_panel(record, panel + 3 * SQUARE, adding and panels > 3)
    for entry in range(count):
        rolled()
        left, right = down(rows, entry * width + p, pattern), entry * width + q
        first += left * across(load(weighted, right))
        if is_stacked:
            below = down(rows, entry * width + p + PANEL_LINES, pattern)
            second += below * across(load(weighted, right))
        if panels > 1:
            second += left * across(load(weighted, right + LANES))
        if panels > 2:
            third += left * across(load(weighted, right + 2 * LANES))
        if panels > 3:
            fourth += left * across(load(weighted, right + 3 * LANES))
    store(record, panel, first)
    if panels > 1 or is_stacked:
        store(record, panel + to_second, second)
    if panels > 2:
        store(record, panel + 2 * SQUARE, third)
    if panels > 3:
        store(record, panel + 3 * SQUARE, fourth)


@inlined
def _add_vectors(batch: Batch, record: Array, at: int, adding: Flag) -> None:
    """The sums of y h and d h, four vectors at a time. Past the end, the last one repeats."""
    _, weighted, targets, count = batch
    width, zero = weighted.shape[1], like(record, 0.0)
    linear, last = at + sections(width)[0], width - LANES
    for a in range(0, width, 4 * LANES):
        rolled()
        b, c, d = min(a + LANES, last), min(a + 2 * LANES, last), min(a + 3 * LANES, last)
        y0 = y1 = y2 = y3 = d0 = d1 = d2 = d3 = zero
        for entry in range(count):
            rolled()
            y, line = repeat(targets, entry), entry * width
            h0, h1 = load(weighted, line + a), load(weighted, line + b)
            h2, h3 = load(weighted, line + c), load(weighted, line + d)
            y0, y1, y2, y3 = y0 + y * h0, y1 + y * h1, y2 + y * h2, y3 + y * h3
            d0, d1, d2, d3 = d0 + h0, d1 + h1, d2 + h2, d3 + h3
        _put_four(record, linear, (a, b, c, d), (y0, y1, y2, y3), adding)
        _put_four(record, linear + width, (a, b, c, d), (d0, d1, d2, d3), adding)


@inlined
def _put_four(record: Array, at: int, places: Any, sums: Any, adding: Flag) -> None:
    (a, b, c, d), (s0, s1, s2, s3) = places, sums
    if adding:
        s0, s1 = s0 + load(record, at + a), s1 + load(record, at + b)
        s2, s3 = s2 + load(record, at + c), s3 + load(record, at + d)
    store(record, at + a, s0), store(record, at + b, s1)
    store(record, at + c, s2), store(record, at + d, s3)


@part
def _add_products(
    batch: Batch, record: Array, at: int, adding: Flag, table: Table, index: Array, upcoming: int
) -> None:
    """Put a batch's sums in the first three parts of a record, or add them to what is there.

    Meanwhile it prefetches the rows of as many entries from `upcoming` on, so that waiting for
    memory hides behind the arithmetic. A few go before each strip: the CPU has room for no more.
    """
    width, most, others = batch[0].shape[1], panels_at_once(record), index.shape[1]
    place, work_done = min(upcoming, len(index) - batch[3]) * others, 0
    for p in range(0, width, PANEL_LINES):
        for q in range(0, p + 1, most * LANES):
            panels = min(most, (p - q) // LANES + 1)
            work_done += panels * PANEL_LINES * LANES * batch[3] * others
            while work_done >= sections(width)[0]:
                rolled()
                prefetch_row(table, peek(index, place))
                place, work_done = place + 1, work_done - sections(width)[0]
            # With a constant number of panels, each of these calls becomes a loop of its own.
            if panels == 1:
                if p % LANES == 0:
                    _add_strip(np.intp(1), p, q, batch, record, at, adding)
            elif panels == 2:
                _add_strip(np.intp(2), p, q, batch, record, at, adding)
            elif panels == 3:
                _add_strip(np.intp(3), p, q, batch, record, at, adding)
            else:
                _add_strip(np.intp(4), p, q, batch, record, at, adding)
    _add_vectors(batch, record, at, adding)


@inlined
def _take_row(mean: Array, other: int, rows: Array, slot: int, multiply: Flag) -> None:
    width, lanes = mean.shape[1], lanes_of(rows)
    source, at, q = other * width, slot * width, 0
    while q + lanes <= width:
        rolled()
        h = load_wide(rows, mean, source + q)
        store(rows, at + q, h * load_wide(rows, rows, at + q) if multiply else h)
        q += lanes
    if q < width:
        rest = like(rows, load(mean, source + q))
        store(rows, at + q, rest * load(rows, at + q) if multiply else rest)


@part
def _gather(
    entries: Entries, first: int, count: int, table: Table, intercept: float, work: Gather
) -> None:
    """Put each entry's h in `rows` and its x - o in `targets`, followed there by zeros."""
    index, value, rows, targets = entries.others, entries.value, work.rows, work.targets
    others, offset = index.shape[1], targets.dtype.type(intercept)
    for slot in range(count):
        rolled()
        other = peek(index, (first + slot) * others)
        poke(targets, slot, peek(value, first + slot) - offset - peek(table.bias, other))
        _take_row(table.mean, other, rows, slot, np.bool_(False))
    for mode in range(1, others):
        for slot in range(count):
            rolled()
            other = peek(index, (first + slot) * others + mode)
            poke(targets, slot, peek(targets, slot) - peek(table.bias, other))
            _take_row(table.mean, other, rows, slot, np.bool_(True))
    store(targets, count, like(targets, 0.0))
    for entry in range(first + 3 * BATCH, first + 3 * BATCH + count, CACHE_LINE):
        rolled()
        prefetch(value, entry), prefetch(index, entry * others)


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
    """The common case, in which absent cells are missing."""
    rows, targets, width = work.rows, work.targets, table.mean.shape[1]
    even = len(entries.weight) + len(table.scale) == 0
    weighted = rows if even else work.weighted
    sum_d, sum_y, sum_yy = float(stop - start) if even else 0.0, 0.0, 0.0
    plain = squared = like(work.long_row, 0.0)
    for first in range(start, max(stop, start + 1), BATCH):
        count = min(BATCH, stop - first)
        _gather(entries, first, count, table, intercept, work)
        for slot in range(0 if even else count):
            y = peek(targets, slot)
            d = _weight_of(entries, first + slot) * _scale_of(entries, first + slot, table)
            sum_d, sum_y, sum_yy = sum_d + d, sum_y + d * y, sum_yy + d * y * y
            for q in range(slot * width, (slot + 1) * width, LANES):
                rolled()
                store(weighted, q, like(rows, d) * load(rows, q))
        batch = rows, weighted, targets, count
        _add_products(batch, record, at, first > start, table, entries.others, first + BATCH)
        for slot in range(0, count if even else 0, LANES):
            rolled()
            eight = like(work.long_row, load(targets, slot))
            plain, squared = plain + eight, squared + eight * eight
    sum_y, sum_yy = sum_y + total(plain), sum_yy + total(squared)
    _set_scalars(record, at + sections(width)[3], sum_d, sum_y, sum_yy)


@part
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
    """Where absent cells are zeros, so that d may be 0 while y is not."""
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
                rolled()
                h = like(rows, load(mean, other * width + q))
                store(rows, slot + q, h * load(rows, slot + q) if mode else h)
        scale = _scale_of(entries, entry, table)
        weight, as_absent = scale * _weight_of(entries, entry), scale * absent_weight
        residual, d = peek(entries.value, entry) - offset, weight - as_absent
        y = weight * residual + as_absent * offset
        sum_d, sum_y = sum_d + d, sum_y + y
        sum_yy += weight * residual * residual - as_absent * offset * offset
        if d == 0:
            for q in range(0, width, LANES):
                rolled()
                place, h = at + linear + q, load(rows, slot + q)
                store(record, place, load(record, place) + like(rows, y) * h)
        else:
            for q in range(0, width, LANES):
                rolled()
                store(weighted, slot + q, like(rows, d) * load(rows, slot + q))
            poke(targets, count, y / d)
            count += 1
        if count == BATCH or (count and entry == stop - 1):
            batch = rows, weighted, targets, count
            _add_products(batch, record, at, np.bool_(True), table, index, entry + 1)
            count = 0
    _set_scalars(record, at + scalars, sum_d, sum_y, sum_yy)


@inlined
def _set_scalars(record: Array, at: int, sum_d: float, sum_y: float, sum_yy: float) -> None:
    poke(record, at, sum_d), poke(record, at + 1, sum_y), poke(record, at + 2, sum_yy)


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
    _, _, variances, scalars = sections(table.mean.shape[1])
    for start in range(first, max(last, first + 1), FLUSH):
        stop = min(start + FLUSH, last)
        if absent_weight == 0:
            _add_plain(entries, start, stop, table, intercept, work, record, at)
        else:
            _add_general(entries, start, stop, table, intercept, absent_weight, work, record, at)
        for q in range(variances, scalars, LANES):
            rolled()
            store(record, at + q, like(record, 0.0))
        if table.covariance.shape[1] and (
            len(entries.weight) or absent_weight != 1
        ):  # or each d is 0
            _add_covariances(entries, start, stop, table, absent_weight, work.product, record, at)
        if last - first > FLUSH:
            for q in range(0, len(work.long_row), LANES):
                sums = like(work.long_row, load(record, at + q))
                if start > first:
                    sums += load(work.long_row, q)
                store(work.long_row, q, sums), store(record, at + q, sums)
