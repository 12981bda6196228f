"""Summing a row's record from its entries."""

from __future__ import annotations

import numpy as np

from pmf_dask.kernels.gaussian_records import (
    AHEAD,
    BATCH,
    CACHE_LINE,
    FLUSH,
    Gather,
    Table,
    prefetch_row,
    scale_of,
    sections,
    weight_of,
)
from pmf_dask.kernels.gaussian_spreads import add_spreads
from pmf_dask.kernels.jit import inlined, part
from pmf_dask.kernels.layout import SQUARE, Array, Entries
from pmf_dask.kernels.vectors import (
    LANES,
    like,
    load,
    peek,
    poke,
    prefetch,
    repeat,
    rolled,
    store,
    total,
)
from pmf_dask.kernels.wide import (
    across,
    down,
    lanes_of,
    line_numbers,
    load_square,
    load_wide,
    squares_at_once,
)

Flag = bool | np.bool_  # given a plain constant, Numba would compile a function for that value
Ahead = tuple[Table, Array, int, int]  # an index, the next place to prefetch, and work done since
Batch = tuple[Array, Array, Array, int]  # h, d h and y / d as in `Gather`, and how many there are


@inlined
def _add_strip(
    squares: np.intp,
    p: int,
    q: int,
    batch: Batch,
    record: Array,
    at: int,
    adding: Flag,
    ahead: Ahead,
) -> Ahead:
    """Add a batch to up to four squares side by side, from line `p` and column `q` on.

    The sums of y h and d h come almost free, so each strip takes those of its last columns.
    """
    rows, weighted, targets, count = batch
    table, index, place, owed = ahead
    width, pattern = rows.shape[1], line_numbers(rows)
    linear, summed, _, _ = sections(width)
    square, last = at + sections(p)[0] + q * LANES, q + (squares - 1) * LANES
    first = load_square(record, square, adding)
    second = load_square(record, square + SQUARE, adding and squares > 1)
    third = load_square(record, square + 2 * SQUARE, adding and squares > 2)
    fourth = load_square(record, square + 3 * SQUARE, adding and squares > 3)
    shift = mass = like(record, 0.0)
    for entry in range(count):
        rolled()
        owed += squares * SQUARE * index.shape[1]
        while owed >= linear:
            rolled()
            prefetch_row(table, peek(index, place))
            place, owed = place + 1, owed - linear
        left, right = down(rows, entry * width + p, pattern), entry * width + q
        first += left * across(load(weighted, right))
        if squares > 1:
            second += left * across(load(weighted, right + LANES))
        if squares > 2:
            third += left * across(load(weighted, right + 2 * LANES))
        if squares > 3:
            fourth += left * across(load(weighted, right + 3 * LANES))
        h = load(weighted, entry * width + last)
        shift, mass = shift + repeat(targets, entry) * h, mass + h
    store(record, square, first)
    if squares > 1:
        store(record, square + SQUARE, second)
    if squares > 2:
        store(record, square + 2 * SQUARE, third)
    if squares > 3:
        store(record, square + 3 * SQUARE, fourth)
    if last == p:
        if adding:
            shift += load(record, at + linear + p)
            mass += load(record, at + summed + p)
        store(record, at + linear + p, shift), store(record, at + summed + p, mass)
    return table, index, place, owed


@part
def _add_products(
    batch: Batch, record: Array, at: int, adding: Flag, table: Table, index: Array, upcoming: int
) -> None:
    """Put a batch's sums in the first three parts of a record, or add them to what is there.

    Meanwhile it prefetches the rows of as many entries from `upcoming` on, so that waiting for
    memory hides behind the arithmetic. It spaces them evenly, since the CPU drops a burst.
    """
    width, most, others = batch[0].shape[1], squares_at_once(record), index.shape[1]
    ahead = table, index, min(upcoming, len(index) - batch[3]) * others, 0
    for p in range(0, width, LANES):
        for q in range(0, p + LANES, most * LANES):
            squares = min(most, (p - q) // LANES + 1)
            # With a constant number of squares, each of these calls becomes a loop of its own.
            if squares == 1:
                ahead = _add_strip(np.intp(1), p, q, batch, record, at, adding, ahead)
            elif squares == 2:
                ahead = _add_strip(np.intp(2), p, q, batch, record, at, adding, ahead)
            elif squares == 3:
                ahead = _add_strip(np.intp(3), p, q, batch, record, at, adding, ahead)
            else:
                ahead = _add_strip(np.intp(4), p, q, batch, record, at, adding, ahead)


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
            d = weight_of(entries, first + slot) * scale_of(entries, first + slot, table)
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
        scale = scale_of(entries, entry, table)
        weight, as_absent = scale * weight_of(entries, entry), scale * absent_weight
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
        if table.spread.shape[1] and (len(entries.weight) or absent_weight != 1):  # or each d is 0
            add_spreads(entries, start, stop, table, absent_weight, work.product, record, at)
        if last - first > FLUSH:
            for q in range(0, len(work.long_row), LANES):
                sums = like(work.long_row, load(record, at + q))
                if start > first:
                    sums += load(work.long_row, q)
                store(work.long_row, q, sums), store(record, at + q, sums)
