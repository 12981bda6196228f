"""Passes over the entries of non-negative factor models, at O(rank) for each entry.

For a row u, an entry has h, the product of the other modes' rows, and the value f = uᵀh. `own` is
the rows being updated, padded like the table. Row i has the entries from starts[i] to stops[i].
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pmf_dask.kernels.jit import inlined, kernel, part
from pmf_dask.kernels.layout import Array, aligned_zeros
from pmf_dask.kernels.random import Stream, binomial, poisson, row_stream, uniform
from pmf_dask.kernels.vectors import (
    FLUSH_DENORMALS,
    LANES,
    count_below,
    larger,
    like,
    load,
    logarithm,
    peek,
    pick,
    poke,
    prefetch,
    repeat,
    running_total,
    store,
    swap_float_mode,
    total,
    totals,
)

BATCH = 64  # entries summed in working precision before the sums move into float64
AHEAD = 48  # entries between a prefetch and its use
_NO_VALUES = np.empty(0)
Eight = tuple[Any, Any, Any, Any, Any, Any, Any, Any]


class Runs(NamedTuple):
    starts: Array
    stops: Array
    others: Array  # (entries, order - 1)


class Scaled(NamedTuple):
    """Rows as a direction times a size, so that float32 has the range for their products."""

    rows: Array
    scale: Array  # (rows,) float64, or empty for ones


def unscaled(rows: Array) -> Scaled:
    return Scaled(rows, _NO_VALUES)


def entry_values(runs: Runs, own: Scaled, table: Scaled) -> Array:
    """f for each entry, and 1 for entries outside the runs."""
    values, ones = np.ones(len(runs.others)), np.empty(0, table.rows.dtype)
    _pass(runs, own, table, ones, values, np.empty((0, 0)), _scratch(table.rows))
    return values


def weighted_sums(runs: Runs, table: Array, weights: Array | None = None) -> Array:
    """Σ w h for each row."""
    sums = np.zeros((len(runs.starts), table.shape[1]))
    weights = (_NO_VALUES if weights is None else weights).astype(table.dtype, copy=False)
    _pass(
        runs,
        unscaled(table[:0]),
        unscaled(table),
        weights,
        _NO_VALUES,
        sums,
        _scratch(table),
    )
    return sums


def expected_counts(
    runs: Runs, own: Scaled, table: Scaled, counts: Array, scored: bool
) -> tuple[Array, float]:
    """Σ x u_k h_k / f over each row's positive counts x, and Σ x ln f if it is `scored`."""
    sums = np.zeros(own.rows.shape)
    return sums, _expect(runs, own, table, counts, scored, sums, _scratch(table.rows))


def split_counts(
    runs: Runs,
    own: Scaled,
    table: Scaled,
    counts: Array,
    tags: Array,
    key: np.uint64,
    position: int,
    rank: int,
) -> tuple[Array, Array]:
    """Like `expected_counts`, but each count is split at random.

    An entry's random numbers are keyed by its row's position and its tag, so it does not matter
    how a row is cut into pieces.
    """
    sums, values = np.zeros(own.rows.shape), np.ones(len(counts))
    rows = _scratch(table.rows).rows
    shares = np.zeros(2 * rows.shape[1] + 2 * LANES, rows.dtype)
    _split(runs, own, table, counts, tags, key, position, rank, values, sums, rows, shares)
    return sums, values


def draw_hidden_counts(
    runs: Runs, rates: Array, least: Array, tags: Array, key: np.uint64, position: int
) -> Array:
    """Poisson counts that are known to be at least 0 or at least 1. Where `least` is -1, none."""
    counts = np.zeros(len(rates))
    _draw_hidden(runs, rates, least, tags, key, position, counts)
    return counts


class _Batch(NamedTuple):
    """One call's scratch space."""

    rows: Array  # (BATCH, width): each entry's h, for a tensor; a matrix's stay in the table
    offsets: Array  # where each h starts
    entries: Array
    factors: Array
    sums: Array  # (width,): a row's, in working precision


def _scratch(table: Array) -> _Batch:
    rows = aligned_zeros((BATCH, table.shape[1]), table.dtype)
    offsets, entries = np.zeros((2, BATCH + LANES), np.int64)
    factors = np.zeros(BATCH + LANES, table.dtype)
    return _Batch(rows, offsets, entries, factors, aligned_zeros((table.shape[1],), table.dtype))


@inlined
def _gather(others: Array, entry: int, table: Array, rows: Array, slot: int) -> None:
    """Put an entry's h at offset `slot` of `rows`."""
    width, modes = table.shape[1], others.shape[1]
    for mode in range(modes):
        ahead = peek(others, min(entry + AHEAD, len(others) - 1) * modes + mode) * width
        source = peek(others, entry * modes + mode) * width
        for q in range(0, width, LANES):
            prefetch(table, ahead + q)
            h = load(table, source + q)
            store(rows, slot + q, h * load(rows, slot + q) if mode else h)


@inlined
def _scale(others: Array, entry: int, table: Scaled, own: Scaled, row: int) -> float:
    scale = 1.0
    if len(table.scale):
        scale = peek(own.scale, row)
        for mode in range(others.shape[1]):
            scale *= peek(table.scale, peek(others, entry * others.shape[1] + mode))
    return scale


@inlined
def _collect(
    others: Array, first: int, stop: int, table: Array, weights: Array, batch: _Batch
) -> int:
    """List the entries whose weight counts, then weightless ones up to a multiple of eight."""
    width, count, last = table.shape[1], 0, len(others) - 1
    for entry in range(first, stop):
        weight = peek(weights, entry) if len(weights) else batch.factors.dtype.type(1)
        if weight != 0:
            if others.shape[1] == 1:
                ahead = peek(others, min(entry + BATCH, last)) * width
                prefetch(table, ahead), prefetch(table, ahead + width - 1)
                poke(batch.offsets, count, peek(others, entry) * width)
            else:
                _gather(others, entry, table, batch.rows, count * width)
                poke(batch.offsets, count, count * width)
            poke(batch.factors, count, weight), poke(batch.entries, count, entry)
            count += 1
    store(batch.factors, count, like(batch.factors, 0.0))
    for spare in range(LANES):
        poke(batch.offsets, count + spare, peek(batch.offsets, 0))
    return count


@inlined
def _eight(array: Array, first: int, last: int, step: int) -> Eight:
    """Every `step`-th element from `first` on, repeating the one at `last` once that is reached."""
    return (
        np.intp(peek(array, first)),
        np.intp(peek(array, min(first + step, last))),
        np.intp(peek(array, min(first + 2 * step, last))),
        np.intp(peek(array, min(first + 3 * step, last))),
        np.intp(peek(array, min(first + 4 * step, last))),
        np.intp(peek(array, min(first + 5 * step, last))),
        np.intp(peek(array, min(first + 6 * step, last))),
        np.intp(peek(array, min(first + 7 * step, last))),
    )


@inlined
def _times(h: Eight, n: int) -> Eight:
    return h[0] * n, h[1] * n, h[2] * n, h[3] * n, h[4] * n, h[5] * n, h[6] * n, h[7] * n


@inlined
def _dot_products(own: Array, at: int, source: Array, h: Eight) -> Any:
    """A vector with the product of one row and each of eight others."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = like(source, 0.0)
    for q in range(0, source.shape[1], LANES):
        u = load(own, at + q)
        s0, s1 = s0 + u * load(source, h[0] + q), s1 + u * load(source, h[1] + q)
        s2, s3 = s2 + u * load(source, h[2] + q), s3 + u * load(source, h[3] + q)
        s4, s5 = s4 + u * load(source, h[4] + q), s5 + u * load(source, h[5] + q)
        s6, s7 = s6 + u * load(source, h[6] + q), s7 + u * load(source, h[7] + q)
    return totals((s0, s1, s2, s3, s4, s5, s6, s7))


@inlined
def _add_eight(source: Array, h: Eight, factors: Array, at: int, sums: Array) -> None:
    w0, w1 = repeat(factors, at), repeat(factors, at + 1)
    w2, w3 = repeat(factors, at + 2), repeat(factors, at + 3)
    w4, w5 = repeat(factors, at + 4), repeat(factors, at + 5)
    w6, w7 = repeat(factors, at + 6), repeat(factors, at + 7)
    for q in range(0, source.shape[1], LANES):
        even = load(sums, q) + w0 * load(source, h[0] + q) + w2 * load(source, h[2] + q)
        odd = w1 * load(source, h[1] + q) + w3 * load(source, h[3] + q)
        even = even + w4 * load(source, h[4] + q) + w6 * load(source, h[6] + q)
        odd = odd + w5 * load(source, h[5] + q) + w7 * load(source, h[7] + q)
        store(sums, q, even + odd)


@inlined
def _flush(partial: Array, sums: Array, at: int) -> None:
    for q in range(0, len(partial), LANES):
        store(sums, at + q, load(sums, at + q) + like(sums, load(partial, q)))
        store(partial, q, like(partial, 0.0))


@inlined
def _prefetch_rows(others: Array, entry: int, table: Scaled, with_scale: bool) -> None:
    for ahead in range(LANES):
        row, width = peek(others, entry + ahead), table.rows.shape[1]
        prefetch(table.rows, row * width), prefetch(table.rows, (row + 1) * width - 1)
        if with_scale:
            prefetch(table.scale, row)


@inlined
def _eight_counts(counts: Array, entry: int, stop: int, scratch: Array) -> Any:
    """Masked cells, and whatever lies from `stop` on, are zeros."""
    if entry + LANES > stop:
        for lane in range(LANES):
            poke(scratch, BATCH + lane, peek(counts, entry + lane) if entry + lane < stop else 0)
        return larger(load(scratch, BATCH), like(counts, 0.0))
    return larger(load(counts, entry), like(counts, 0.0))


@inlined
def _eight_offsets(others: Array, entry: int, stop: int, slot: int, width: int) -> Eight:
    """Where eight entries' h start: in the table for a matrix, and else in the batch."""
    if others.shape[1] > 1:
        s = slot
        return _times((s, s + 1, s + 2, s + 3, s + 4, s + 5, s + 6, s + 7), width)
    if entry + LANES <= stop:
        return _times(_eight(others, entry, entry + LANES, 1), width)
    return _times(_eight(others, entry, stop - 1, 1), width)


@inlined
def _eight_scales(others: Array, entry: int, stop: int, table: Scaled, size: float) -> Any:
    scales, modes = like(table.scale, size), others.shape[1]
    for mode in range(modes):
        lines = _eight(others, entry * modes + mode, (stop - 1) * modes + mode, modes)
        scales *= pick(table.scale, lines)
    return scales


@kernel
def _expect(
    runs: Runs, own: Scaled, table: Scaled, counts: Array, scored: bool, sums: Array, batch: _Batch
) -> float:
    """Each stage takes a whole batch, so that the CPU can overlap its groups of eight entries."""
    float_mode, width = swap_float_mode(FLUSH_DENORMALS), table.rows.shape[1]
    others, factors, fit = runs.others, batch.factors, like(sums, 0.0)
    is_matrix = others.shape[1] == 1
    source = table.rows if is_matrix else batch.rows
    for row in range(len(runs.starts)):
        at = row * width
        for first in range(runs.starts[row], runs.stops[row], BATCH):
            stop = min(first + BATCH, runs.stops[row])
            for slot in range(0 if is_matrix else (stop - first + LANES - 1) & -LANES):
                _gather(others, min(first + slot, stop - 1), table.rows, source, slot * width)
            for entry in range(first, stop, LANES):
                if is_matrix and entry + AHEAD + LANES <= len(others):
                    _prefetch_rows(others, entry + AHEAD, table, scored)
                h = _eight_offsets(others, entry, stop, entry - first, width)
                store(factors, entry - first, _dot_products(own.rows, at, source, h))
            for entry in range(first, stop, LANES):
                x, f = _eight_counts(counts, entry, stop, factors), load(factors, entry - first)
                store(factors, entry - first, x / f)
                if scored:
                    scales = _eight_scales(others, entry, stop, table, peek(own.scale, row))
                    fit += like(sums, x) * logarithm(like(sums, f) * scales)
            for entry in range(first, stop, LANES):
                h = _eight_offsets(others, entry, stop, entry - first, width)
                _add_eight(source, h, factors, entry - first, batch.sums)
            _flush(batch.sums, sums, at)
        for q in range(at, at + width, LANES):
            store(sums, q, load(sums, q) * like(sums, load(own.rows, q)))
    swap_float_mode(float_mode)
    return total(fit)


@kernel
def _pass(
    runs: Runs,
    own: Scaled,
    table: Scaled,
    weights: Array,
    values: Array,
    sums: Array,
    batch: _Batch,
) -> None:
    """Fills `values` or `sums`, whichever is not empty. Empty `weights` are ones."""
    float_mode, width = swap_float_mode(FLUSH_DENORMALS), table.rows.shape[1]
    source = table.rows if runs.others.shape[1] == 1 else batch.rows
    for row in range(len(runs.starts)):
        for first in range(runs.starts[row], runs.stops[row], BATCH):
            stop = min(first + BATCH, runs.stops[row])
            count = _collect(runs.others, first, stop, table.rows, weights, batch)
            for slot in range(0, count, LANES):
                h = _eight(batch.offsets, slot, slot + LANES, 1)
                if len(sums):
                    _add_eight(source, h, batch.factors, slot, batch.sums)
                else:
                    store(batch.factors, slot, _dot_products(own.rows, row * width, source, h))
            for slot in range(count if len(values) else 0):
                entry = peek(batch.entries, slot)
                scale = _scale(runs.others, entry, table, own, row)
                poke(values, entry, peek(batch.factors, slot) * scale)
            if len(sums):
                _flush(batch.sums, sums, row * width)
    swap_float_mode(float_mode)


@part
def _split_many(
    count: float, shares: Array, rank: int, stream: Stream, sums: Array, at: int
) -> None:
    """One binomial for each component, so the cost does not grow with the count."""
    rest = 0.0
    for k in range(rank - 1, -1, -1):  # each share's part of those after it, without cancellation
        rest += peek(shares, k)
        poke(shares, k, peek(shares, k) / rest if rest > 0 else 1.0)
    for k in range(rank):
        taken, stream = binomial(count, np.float64(peek(shares, k)), stream)
        poke(sums, at + k, peek(sums, at + k) + taken)
        count -= taken
        if count <= 0:
            break


@kernel
def _split(
    runs: Runs,
    own: Scaled,
    table: Scaled,
    counts: Array,
    tags: Array,
    key: np.uint64,
    position: int,
    rank: int,
    values: Array,
    sums: Array,
    rows: Array,
    shares: Array,
) -> None:
    float_mode, width = swap_float_mode(FLUSH_DENORMALS), rows.shape[1]
    stacks, lanes = width, 2 * width + LANES  # after the shares: their sums by lane, and over lanes
    for row in range(len(runs.starts)):
        row_key, at = row_stream(key, position + row), row * width
        for entry in range(runs.starts[row], runs.stops[row]):
            count = peek(counts, entry)
            if count <= 0:
                continue
            _gather(runs.others, entry, table.rows, rows, 0)
            stack = like(shares, 0.0)
            for q in range(0, width, LANES):
                share = load(own.rows, at + q) * load(rows, q)
                stack += share
                store(shares, q, share), store(shares, stacks + q, stack)
            edges = running_total(stack)
            store(shares, lanes, edges)
            f, stream = peek(shares, lanes + LANES - 1), row_stream(row_key, peek(tags, entry))
            poke(values, entry, f * _scale(runs.others, entry, table, own, row))
            if count > 4 * rank + 16:
                _split_many(count, shares, rank, stream, sums, at)
                continue
            for _ in range(int(count)):  # pick a lane, and then a component within it
                u, stream = uniform(stream)
                point = shares.dtype.type(u * f)
                lane = min(count_below(edges, like(shares, point)), min(rank, LANES) - 1)
                point -= peek(shares, lanes + lane - 1)
                k = lane
                for q in range(lane, rank - LANES, LANES):
                    k += LANES * (peek(shares, stacks + q) < point)
                poke(sums, at + k, peek(sums, at + k) + 1)
    swap_float_mode(float_mode)


@kernel
def _draw_hidden(
    runs: Runs, rates: Array, least: Array, tags: Array, key: np.uint64, position: int, out: Array
) -> None:
    for row in range(len(runs.starts)):
        row_key = row_stream(key, position + row)
        for entry in range(runs.starts[row], runs.stops[row]):
            if least[entry] >= 0:
                out[entry], _ = poisson(
                    rates[entry], float(least[entry]), row_stream(row_key, tags[entry])
                )
