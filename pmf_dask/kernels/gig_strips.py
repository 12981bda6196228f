"""The sd σ of a residual r ~ N(0, σ²), given r, where σ² ~ Exp(η/2) and η ~ GIG(-½, a, 1).

With η summed out, σ has the density exp(-r²/2σ² - q)/q, where q² = σ² + a. It has one peak, and
falls everywhere as r² rises. So for each narrow range of r², upright strips of equal area cover it,
and most points in a strip lie under it whatever r² is. Those cost one uniform and no function.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from pmf_dask.kernels.jit import inlined
from pmf_dask.kernels.layout import Array
from pmf_dask.kernels.random import Stream, uniform
from pmf_dask.kernels.vectors import peek

GIG_RATE = 1e-4  # a
LARGEST_SQUARE = 2.0**16  # beyond it the density moves too far within a range

_SHIFT = 52 - 3  # a range is a float's exponent and three more of its bits
_FIRST, _LAST = (int(np.float64(r).view(np.int64)) >> _SHIFT for r in (2.0**-24, LARGEST_SQUARE))
_STRIPS_IN_AREA = 96
_LINE = 326  # the count of strips and their area; then each one's start, width and sure share


def _density(sd: Any, square: Any) -> Any:
    root = np.sqrt(sd * sd + GIG_RATE)
    return np.exp(-square / (2 * sd * sd) - root) / root


_density_at = inlined(_density)


@cache
def strips() -> Array:
    """A line for each range. The last strip stands for an exponential tail from its start."""
    bounds = (np.arange(_FIRST, _LAST + 1) << _SHIFT).view(np.float64)
    bounds[0] = 0
    low, high, tiny = bounds[:-1], bounds[1:], 1e-100
    peak, grid = np.full(len(low), 2.0**-20), np.geomspace(1e-6, 200, 400)[:, None]
    for step in 16 * 0.5 ** np.arange(56):  # bisection on the slope
        root = np.sqrt(peak**2 + GIG_RATE)
        peak *= np.exp2(step * np.sign(low - peak**4 * (1 + root) / root**2))
    area = (grid * _density(grid, low)).sum(axis=0) * math.log(grid[1, 0] / grid[0, 0])
    area /= _STRIPS_IN_AREA
    table, counts = np.zeros((len(low), _LINE)), np.zeros(len(low), int)

    def add(which: Array, start: Array, stop: Array) -> None:
        least = np.minimum(_density(start + tiny, high), _density(stop, high))
        for field, values in enumerate([start, stop - start, least * (stop - start) / area], 2):
            table[which, field + 3 * counts[which]] = values[which]
        counts[which] += 1

    edge = peak
    while (unfinished := edge > 0).any():
        height = np.maximum(_density(edge + tiny, low), tiny)
        add(unfinished, further := np.maximum(edge - area / height, 0), edge + tiny)
        edge = further
    edge = peak
    while (unfinished := np.exp(-edge) > area * edge).any():
        further = edge + unfinished * area / np.maximum(_density(edge, low), tiny)
        add(unfinished, edge, further)
        edge = further
    add(~unfinished, edge, edge)
    table[:, 0], table[:, 1] = counts, area
    return table.ravel()


@inlined
def _doubtful(square: float, share: float, strip: Any, area: float, stream: Stream) -> Any:
    """A point of the strip at this share of its height: its σ, or 0 if it is above the density."""
    (start, width), (u, stream) = strip, uniform(stream)
    sd, height = (start + u * width, area / width) if width else (start - math.log(u), area * u)
    return sd * (share * height < _density_at(sd, square)), stream


@inlined
def _pick_strip(square: float, table: Array, stream: Stream) -> tuple[int, int, float, Stream]:
    """Where its range's line and the strip begin in the table, and a share of its height."""
    bits = int(np.float64(square).view(np.int64) >> _SHIFT)
    line = _LINE * (min(max(bits, _FIRST), _LAST - 1) - _FIRST)
    u, stream = uniform(stream)
    place = u * peek(table, line)
    return line, line + 2 + 3 * int(place), place - int(place), stream


@inlined
def try_precision(square: float, table: Array, stream: Stream) -> tuple[float, bool]:
    """The first try of `draw_sd`, without a branch: its 1/σ², and whether that stands."""
    _, at, share, _ = _pick_strip(square, table, stream)
    sure = peek(table, at + 2)
    inverse = sure / (peek(table, at) * sure + peek(table, at + 1) * share)
    return inverse * inverse, (share < sure) & (square < LARGEST_SQUARE)


@inlined
def draw_sd(square: float, table: Array, stream: Stream) -> float:
    """For r² under LARGEST_SQUARE, from the table of `strips`."""
    while True:
        line, at, share, stream = _pick_strip(square, table, stream)
        start, width, sure = peek(table, at), peek(table, at + 1), peek(table, at + 2)
        if share < sure:
            return start + width * share / sure
        sd, stream = _doubtful(square, share, (start, width), peek(table, line + 1), stream)
        if sd > 0:
            return sd
