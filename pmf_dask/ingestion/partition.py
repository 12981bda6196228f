"""Cutting a mode's rows into blocks of about equal work. The cuts depend on the data alone."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmf_dask.storage.dataset import ROW_WORK

MAX_BLOCK_WORK = 1_000_000
# More blocks balance a cluster better, and each has a fixed cost: the root trades the two.
_WORK_PER_SQUARED_BLOCK = 16_000


@dataclass(frozen=True)
class Span:
    """The rows of a block, or one piece of a long row."""

    start: int
    stop: int
    piece: int = 0
    pieces: int = 1


def cut_rows(entries_per_row: NDArray[np.int64], block_work: int | None = None) -> list[Span]:
    work = entries_per_row + ROW_WORK
    before = np.append(0, np.cumsum(work))
    target = block_work or _block_work(int(before[-1]))
    spans: list[Span] = []
    start = 0
    for row in np.flatnonzero(work > target).tolist():
        pieces = math.ceil(work[row] / target)
        spans += _whole_rows(before, start, row, target)
        spans += [Span(row, row + 1, piece, pieces) for piece in range(pieces)]
        start = row + 1
    return spans + _whole_rows(before, start, len(work), target)


def _block_work(total: int) -> int:
    blocks = 2 ** max(0, round(math.log2(total / _WORK_PER_SQUARED_BLOCK) / 2))
    while total > blocks * MAX_BLOCK_WORK:
        blocks *= 2
    return math.ceil(total / blocks)


def _whole_rows(before: NDArray[np.int64], start: int, stop: int, target: int) -> list[Span]:
    work = int(before[stop] - before[start])
    blocks = max(1, round(work / target), math.ceil(work / MAX_BLOCK_WORK))
    goals = before[start] + work * np.arange(1, blocks) // blocks
    above = np.searchsorted(before, goals)
    cuts = above - (goals - before[above - 1] < before[above] - goals)  # the nearer row boundary
    return [Span(*rows) for rows in itertools.pairwise(sorted({start, *cuts.tolist(), stop}))]
