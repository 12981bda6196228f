"""Update rows from their Gaussian conditionals, eight at a time.

A row's unknowns are its factors, then its bias if the model has biases. With its record's sums A
and b, its precision is P = base + τA = LLᵀ, and its mean is L⁻ᵀw, where w = L⁻¹(base shift + τb).
VB takes the factors and the bias as independent. A row's own scale narrows its draw; what it does
to q's covariance and to the totals is left to the caller, who may first update it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pmf_dask.kernels.cholesky import factorize, invert, multiply_transposed, solve_transposed
from pmf_dask.kernels.gaussian_sums import Gather, Table, sections, sum_row
from pmf_dask.kernels.jit import inlined, kernel, part
from pmf_dask.kernels.layout import SQUARE, Array, Entries
from pmf_dask.kernels.random import normal, row_stream
from pmf_dask.kernels.vectors import (
    FLUSH_DENORMALS,
    LANES,
    larger,
    like,
    load,
    load_transposed,
    peek,
    poke,
    repeat,
    store,
    swap_float_mode,
    total,
)

# Past either limit float32 is not trusted with a row.
MAX_PIVOT_LOSS = 1e3  # P_kk / L_kk²
MAX_SIGNAL_TO_NOISE = 1e3  # (τΣy² + |w|²) / 2 for each entry and unknown

# What `update` sums, over all rows or for each. The misfit is τΣy² - 2uᵀ(right-hand side) + uᵀPu.
MISFIT, RESIDUAL, LOG_DETERMINANT, WEIGHT = range(4)


class Conditional(NamedTuple):
    """What the rows of one update share."""

    base: Array  # in the shape of a system: the precision and shift of a row with no entries
    shifts: Array  # (block's rows, unknowns), or empty: each row's own addition to the shift
    base_weight: float  # the weight of the cells that `base` already counts
    rank: int
    biased: bool
    noise_precision: float
    intercept: float
    absent_weight: float
    draw: bool
    relaxation: float  # a draw's correlation with the row's old value
    key: np.uint64


class Lanes(NamedTuple):
    """One thread's scratch space, in working precision."""

    records: Array  # (8, record size)
    system: Array
    inverse: Array
    diagonal: Array  # (columns, 8): P_kk
    solution: Array  # (columns, 8)
    noise: Array  # (columns, 8)
    checks: Array  # (3, 8): misfit, pivot loss and magnitude
    staged: Array  # (8, width): rows on their way between the table and the lanes


@inlined
def _load_row(work: Lanes, source: int, base: Array, row: int, column: int, scale: float) -> None:
    """Set eight elements of a row of each system from the records."""
    system, at = work.system, row * work.system.shape[1] + column
    columns, factor = (
        load_transposed(work.records, source, work.records.shape[1]),
        like(base, scale),
    )
    for k in range(LANES):
        store(system, (at + k) * LANES, repeat(base, at + k) + factor * columns[k])


@part
def _load_systems(work: Lanes, given: Conditional, size: int, diagonal_vb: bool) -> None:
    system, base, rank, noise = work.system, given.base, given.rank, given.noise_precision
    width, columns, records = work.staged.shape[1], system.shape[1], work.records
    linear, summed, variances, scalars = sections(width)
    for row in range(rank):
        side = row // LANES
        for q in range(side + 1):
            source = (side * (side + 1) // 2 + q) * SQUARE + row % LANES * LANES
            _load_row(work, source, base, row, q * LANES, noise)
    for row in range(rank, size + 1):  # the bias, padding to an even size, the right-hand side
        known = 0
        if row == size or (row == rank and given.biased):
            known = width
            for q in range(0, width, LANES):
                _load_row(work, (linear if row == size else summed) + q, base, row, q, noise)
        for at in range(row * columns + known, row * columns + size):
            store(system, at * LANES, repeat(base, at))
    factor, sums = like(base, noise), load_transposed(records, scalars, records.shape[1])
    if given.biased:
        corner, shift = rank * columns + rank, size * columns + rank
        store(system, corner * LANES, repeat(base, corner) + factor * sums[0])
        store(system, shift * LANES, repeat(base, shift) + factor * sums[1])
    if diagonal_vb:
        for q in range(0, width, LANES):
            extra = load_transposed(records, variances + q, records.shape[1])
            for k in range(LANES):
                if q + k < rank:
                    at = (q + k) * (columns + 1) * LANES
                    store(system, at, load(system, at) + factor * extra[k])
    for k in range(size):
        store(work.diagonal, k * LANES, load(system, k * (columns + 1) * LANES))
    store(work.checks, 0, factor * sums[2])


@part
def _add_shifts(work: Lanes, shifts: Array, rows: Array, size: int) -> None:
    for lane in range(min(LANES, len(rows))):
        for k in range(shifts.shape[1]):
            work.system[size, k, lane] += shifts[rows[lane], k]


@inlined
def _own_scale(table: Table, row: int) -> float:
    return peek(table.scale, row) if len(table.scale) else 1.0


@part
def _draw_noise(
    work: Lanes, given: Conditional, table: Table, rows: Array, at: int, first: int, position: int
) -> None:
    """Put standard normals in `noise`, and for over-relaxation the old rows in `solution`."""
    width = table.mean.shape[1]
    for lane in range(LANES):
        row = peek(rows, min(at + lane, len(rows) - 1))
        stream = row_stream(given.key, position + row)
        sd = 1 / math.sqrt(peek(table.scale, first + row)) if len(table.scale) else 1.0
        for k in range(given.rank + given.biased):
            value, stream = normal(stream)
            poke(work.noise, k * LANES + lane, sd * value)
        for q in range(0, width, LANES):
            store(work.staged, lane * width + q, load(table.mean, (first + row) * width + q))
        poke(work.checks, LANES + lane, peek(table.bias, first + row))
    for q in range(0, width, LANES):
        columns = load_transposed(work.staged, q, width)
        for k in range(LANES):
            store(work.solution, (q + k) * LANES, columns[k])
    if given.biased:
        store(work.solution, given.rank * LANES, load(work.checks, LANES))


@part
def _solve(work: Lanes, given: Conditional, size: int) -> None:
    """Leave the new rows in `solution` and their checks in `checks`."""
    system, solution = work.system, work.solution
    columns, zero = system.shape[1], like(system, 0.0)
    factorize(system, size)
    relaxed = given.draw and given.relaxation != 0
    # A row that float32 failed on leaves NaN in its lane, padding included.
    for k in range(given.rank + given.biased, len(solution)):
        store(solution, k * LANES, zero)
    if relaxed:
        multiply_transposed(system, size, solution)
    old, new = like(system, given.relaxation), like(system, math.sqrt(1 - given.relaxation**2))
    explained = moved = loss = zero
    for k in range(given.rank + given.biased):
        whitened = load(system, (size * columns + k) * LANES)
        step = new * load(work.noise, k * LANES) if given.draw else zero
        if relaxed:
            step += old * (load(solution, k * LANES) - whitened)
        store(solution, k * LANES, whitened + step)
        explained, moved = explained + whitened * whitened, moved + step * step
        pivot = load(system, k * (columns + 1) * LANES)
        loss = larger(loss, load(work.diagonal, k * LANES) * pivot * pivot)
    solve_transposed(system, size, solution)
    observed = load(work.checks, 0)
    store(work.checks, 0, observed - explained + moved), store(work.checks, LANES, loss)
    store(work.checks, 2 * LANES, larger(observed, zero - observed) + explained)


@part
def _store_spread(work: Lanes, rank: int, spread: Array, lane: int, target: int) -> float:
    """Write one row's variances or covariance, and return the log determinant."""
    width, columns, size = work.staged.shape[1], work.system.shape[1], spread.shape[1]
    logarithm, product = 0.0, 1.0
    for k in range(rank):
        if size == width:
            variance = 1 / peek(work.diagonal, k * LANES + lane)
            poke(spread, target * size + k, variance)
        else:
            variance = peek(work.system, k * (columns + 1) * LANES + lane) ** 2
        product *= variance
        if k % LANES == LANES - 1:
            logarithm, product = logarithm + math.log(product), 1.0
    if size != width:
        at = target * size
        for p in range(0, width, LANES):
            for q in range(0, p + LANES, LANES):
                for k in range(SQUARE):
                    source = (p + k // LANES) * columns + q + k % LANES
                    poke(spread, at + k, peek(work.inverse, source * LANES + lane))
                at += SQUARE
    return logarithm + math.log(product)


@inlined
def _store_row(
    work: Lanes, given: Conditional, table: Table, lane: int, target: int, totals: Array, line: int
) -> None:
    width, at = table.mean.shape[1], lane * work.records.shape[1]
    _, summed, _, scalars = sections(width)
    fitted = like(work.staged, 0.0)
    for q in range(0, width, LANES):
        factors = load(work.staged, lane * width + q)
        store(table.mean, target * width + q, factors)
        fitted += factors * load(work.records, at + summed + q)
    weight, bias = peek(work.records, at + scalars), peek(work.noise, lane)
    poke(table.bias, target, bias)
    totals[line, MISFIT] += peek(work.checks, lane)
    totals[line, RESIDUAL] += peek(work.records, at + scalars + 1) - total(fitted) - weight * bias
    totals[line, WEIGHT] += weight
    if table.spread.shape[1]:
        totals[line, LOG_DETERMINANT] += _store_spread(work, given.rank, table.spread, lane, target)
        if given.biased:
            variance = 1.0 / peek(work.diagonal, given.rank * LANES + lane)
            poke(table.bias_variance, target, variance)
            totals[line, LOG_DETERMINANT] += math.log(variance)


@part
def _unload_solutions(work: Lanes, rank: int) -> None:
    """Move the factors to `staged`, with zeros as padding, and the biases to `noise`."""
    width = work.staged.shape[1]
    store(work.noise, 0, load(work.solution, rank * LANES))
    store(work.solution, rank * LANES, like(work.solution, 0.0))
    for q in range(0, width, LANES):
        lanes = load_transposed(work.solution, q * LANES, LANES)
        for lane in range(LANES):
            store(work.staged, lane * width + q, lanes[lane])


@kernel
def update(
    entries: Entries,
    summed: Array,
    rows: Array,
    first: int,
    position: int,
    table: Table,
    given: Conditional,
    gather: Gather,
    work: Lanes,
    guarded: bool,
    doubtful: Array,
    totals: Array,
) -> int:
    """Update `rows` of a block that starts at `first` in the table and `position` in its mode.

    Their records are summed from `entries`, unless `summed` has one for each row of the block.
    If `guarded`, rows that need more precision are left as they were, listed in `doubtful` and
    counted in the result. `totals` has one line, or one for each row of the block.
    """
    float_mode = swap_float_mode(FLUSH_DENORMALS)
    unknowns, width, spread = given.rank + given.biased, table.mean.shape[1], table.spread.shape[1]
    size, record_size, scalars = unknowns + unknowns % 2, work.records.shape[1], sections(width)[3]
    doubts = 0
    for at in range(0, len(rows), LANES):
        count = min(LANES, len(rows) - at)
        for lane in range(count):
            if len(summed):
                for q in range(0, record_size, LANES):
                    sums = load(summed, peek(rows, at + lane) * record_size + q)
                    store(work.records, lane * record_size + q, sums)
                continue
            sum_row(
                entries,
                peek(rows, at + lane),
                table,
                given.intercept,
                given.absent_weight,
                gather,
                work.records,
                lane * record_size,
            )
        _load_systems(work, given, size, spread == width)
        if len(given.shifts):
            _add_shifts(work, given.shifts, rows[at:], size)
        if given.draw:
            _draw_noise(work, given, table, rows, at, first, position)
        _solve(work, given, size)
        if spread > width:
            invert(work.system, given.rank, work.inverse)
        _unload_solutions(work, given.rank)
        for lane in range(count):
            row = peek(rows, at + lane)
            terms = given.base_weight + peek(work.records, lane * record_size + scalars)
            if len(summed) == 0 and given.absent_weight == 0:  # large weights add no terms
                terms = float(peek(entries.indptr, row + 1) - peek(entries.indptr, row))
            magnitude = peek(work.checks, 2 * LANES + lane) * _own_scale(table, first + row)
            trusted = peek(work.checks, LANES + lane) < MAX_PIVOT_LOSS and (
                magnitude < 2 * MAX_SIGNAL_TO_NOISE * (terms + unknowns)
            )
            if trusted or not guarded:
                _store_row(work, given, table, lane, first + row, totals, row * (len(totals) > 1))
            else:
                poke(doubtful, doubts, row)
                doubts += 1
    swap_float_mode(float_mode)
    return doubts


@kernel
def sum_rows(
    entries: Entries,
    table: Table,
    intercept: float,
    absent_weight: float,
    gather: Gather,
    out: Array,
) -> None:
    """Write each row's record."""
    float_mode = swap_float_mode(FLUSH_DENORMALS)
    for row in range(len(out)):
        sum_row(entries, row, table, intercept, absent_weight, gather, out, row * out.shape[1])
    swap_float_mode(float_mode)
