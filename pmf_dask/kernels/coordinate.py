"""The `RowKernel` for a matrix that moves a row's unknowns one at a time, at O(R) an entry.

That is an exact Gibbs step too. It mixes as well as the joint draw in a basis where the unknowns
are nearly independent, and one basis serves a whole mode: with G the mean of ggᵀ over the other
mode's g = (h, 1), take u = Tz such that TᵀΛT = I and TᵀGT is diagonal. T does not depend on the
mode's own rows, so the step stays exact.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np

from pmf_dask.kernels import coordinate_steps as steps
from pmf_dask.kernels.coordinate_steps import Conditional, Group, LevelDraws, Priors, Window
from pmf_dask.kernels.gaussian import CholeskyKernel
from pmf_dask.kernels.layout import LANES, Array, Entries, aligned_empty, aligned_zeros, padded
from pmf_dask.kernels.row_kernel import LOG_DETERMINANT, MISFIT, RESIDUAL, WEIGHT, RowProblem, Table
from pmf_dask.kernels.truncated import SPACE, standard_normal

MAX_SIGNAL_TO_NOISE = 10.0  # of an entry's variances under the prior
BUFFER_BYTES = 2**25  # for each thread. A row that needs more gets the joint draw
# Up to this rank the joint draw is faster than passes over a buffer that has left the caches.
CACHED_BYTES, _CHEAP_RANK = 2**22, 48
FAR_ROWS = 2**19  # of the other mode: more than any cache holds
_ROWS_AT_ONCE = 512  # so that their coordinates stay in the second-level cache
_LINES_AT_ONCE = 4096


def design_width(rank: int) -> int:
    """The factors, a bias, padding to an even size, an offset and a scale."""
    return padded(rank + 4 - rank % 2)


def mixes_well(problem: RowProblem, gram: Array) -> bool:
    """Precise entries confine a short row to a thin slab, along which single steps would crawl."""
    signal_variance = np.trace(np.linalg.solve(problem.precision, gram))
    return bool(problem.noise_precision * max(signal_variance, 0.1) < MAX_SIGNAL_TO_NOISE)


def joint_is_faster(rank: int, entries_of_a_row: float, other_rows: int) -> bool:
    """It computes while it waits for rows that no cache holds, and coordinates do not."""
    return rank <= 32 and entries_of_a_row >= 128 and other_rows >= FAR_ROWS


class _Design:
    """The table's rows in the new basis. Only those in use take memory and time."""

    def __init__(self, table: Table, matrix: Array) -> None:
        self.lines = aligned_empty((len(table.mean) + 1, matrix.shape[1]), matrix.dtype)
        self.lines[-1], self._table, self._matrix = 0, table, matrix
        self._locks = [threading.Lock() for _ in range(0, len(table.mean), _LINES_AT_ONCE)]
        self._done: set[int] = set()

    def provide(self, rows: Array) -> None:
        """Threads that need the same lines share the work."""
        least, most = steps.extent(rows)
        parts = range(least // _LINES_AT_ONCE, most // _LINES_AT_ONCE + 1)
        for waits, part in product((False, True), parts):
            if part not in self._done and self._locks[part].acquire(waits):
                try:
                    self._fill(part)
                finally:
                    self._locks[part].release()

    def _fill(self, part: int) -> None:
        table, at = self._table, slice(part * _LINES_AT_ONCE, (part + 1) * _LINES_AT_ONCE)
        if part not in self._done:
            steps.transform(table.mean[at], table.bias[at], self._matrix, self.lines[:-1][at])
            if len(table.scale):
                self.lines[:-1][at] *= np.sqrt(table.scale[at, None])
            self._done.add(part)


@dataclass(frozen=True)
class CoordinateKernel(CholeskyKernel):
    """Records, which the pieces of a long row have, still get the joint draw.

    Under a diagonal q the basis must stay as it is, and so the precision must be diagonal.
    """

    gram: Array | None  # G, over the unknowns; None keeps the basis
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _shared: list[tuple[_Design, Conditional, Priors]] = field(default_factory=list)

    @cached_property
    def basis(self) -> tuple[Array, Array]:
        """T and its inverse. The coordinates that the entries say most about come first."""
        root = np.linalg.cholesky(self.problem.precision)
        whitening, rotation = np.linalg.inv(root), np.eye(len(root))
        if self.gram is not None:
            rotation = np.linalg.eigh(whitening @ self.gram @ whitening.T)[1][:, ::-1]
        return whitening.T @ rotation, (root @ rotation).T

    def update(
        self,
        entries: Entries,
        first: int,
        position: int,
        table: Table,
        *,
        rows: range | None = None,
        shifts: Array | None = None,
        by_row: bool = False,
        row_weights: Array | None = None,
        levels: LevelDraws | None = None,
    ) -> Array:
        """`row_weights` multiply those of a row's entries. They and `levels` need `holds`."""
        counts, (design, given, priors) = np.diff(entries.indptr), self._prepared(table)
        assert rows is None or len(rows) == len(counts)
        width, dtype = design.lines.shape[1], design.lines.dtype
        design.provide(entries.others)
        if shifts is not None:
            priors = priors._replace(centres=self._centres(self.problem.shift + shifts, dtype))
        if has_q := bool(table.covariance.shape[1]):
            ridges, of_offsets = self._ridges(entries, table)
            priors = priors._replace(ridges=ridges)
        totals, most = np.zeros((len(counts), 4)), int(counts.max(initial=0))
        may_be_joint = row_weights is None and levels is None and given.rank <= _CHEAP_RANK
        room = CACHED_BYTES if may_be_joint else BUFFER_BYTES
        longest = min(most, room // (width * dtype.itemsize))
        scratch = _window(threading.get_ident(), given.unknowns, given.draw, width, dtype)
        group = _group(longest, width, dtype)
        block = entries, first, position, table
        more = None if row_weights is None else np.sqrt(row_weights, dtype=dtype), levels
        steps.update(*block, design.lines, given, priors, longest, scratch, group, totals, *more)
        totals[:, RESIDUAL] /= self.problem.noise_precision
        totals[:, WEIGHT] /= self.problem.noise_precision
        if has_q:
            totals[:, MISFIT] += of_offsets
            totals[:, LOG_DETERMINANT] = self._store_variances(priors.ridges[:-1], table, first)
        for row in np.flatnonzero(counts > longest).tolist() if most > longest else ():
            totals[row] = super().update(*block, rows=range(row, row + 1), shifts=shifts)
        return totals if by_row else np.ones(len(totals)) @ totals

    def holds(self, entries: Entries, table: Table) -> bool:
        """Whether it draws every one of these rows by coordinates, with absent cells missing."""
        line = design_width(self.problem.rank) * table.mean.dtype.itemsize
        is_plain = self.problem.key is not None and not self.problem.absent_weight
        return is_plain and line * int(np.diff(entries.indptr).max(initial=0)) <= BUFFER_BYTES

    def _prepared(self, table: Table) -> tuple[_Design, Conditional, Priors]:
        with self._lock:
            if not self._shared:
                self._shared.append(self._prepare(table))
        return self._shared[0]

    def _prepare(self, table: Table) -> tuple[_Design, Conditional, Priors]:
        problem, (basis, inverse), dtype = self.problem, self.basis, table.mean.dtype
        rank, size, width = problem.rank, len(basis), design_width(problem.rank)
        of_bias = basis[rank:].sum(axis=0)
        lines, forward = np.zeros((2, rank + 2, width), dtype)
        lines[:rank, :size], lines[-1, :size] = basis[:rank], of_bias
        lines[rank, -2], lines[-1, -2:] = 1, (problem.intercept, 1)
        lines *= math.sqrt(problem.noise_precision)
        forward[:size, :size] = inverse.T
        backward = np.zeros((size + 2, width), dtype)
        backward[:size, :rank], backward[:size, -1] = basis[:rank].T, of_bias
        draw, absent = problem.key is not None, float(problem.absent_weight)
        random = draw, float(problem.relaxation * draw), problem.key or np.uint64(0)
        return (
            _Design(table, lines),
            Conditional(forward, backward, rank, size, absent, *random),
            Priors(self._centres(problem.shift[None], dtype), np.zeros((1, width), dtype)),
        )

    def _centres(self, shifts: Array, dtype: np.dtype[Any]) -> Array:
        centres = np.zeros((len(shifts), design_width(self.problem.rank)), dtype)
        centres[:, : shifts.shape[1]] = shifts @ self.basis[0]
        return centres

    def _ridges(self, entries: Entries, table: Table) -> tuple[Array, Array]:
        """With a spare line, so that one row's are not taken for those of all. And τ Σ d Var o."""
        rank, noise = self.problem.rank, self.problem.noise_precision
        ridges = aligned_zeros((len(entries.indptr), design_width(rank)), table.mean.dtype)
        steps.sum_variances(entries, table, ridges[:-1])
        of_offsets, factors = noise * ridges[:-1, -1], np.zeros(ridges.shape[1], ridges.dtype)
        factors[:rank] = noise / np.diag(self.problem.precision)[:rank]
        ridges *= factors
        return ridges, of_offsets

    def _store_variances(self, precisions: Array, table: Table, first: int) -> Array:
        """Returns each row's log determinant."""
        rank, at = self.problem.rank, slice(first, first + len(precisions))
        prior = (1 / np.diag(self.problem.precision)).astype(precisions.dtype)
        variances = prior / np.maximum(precisions[:, : len(prior)], 1)
        table.covariance[at, :rank] = variances[:, :rank]
        table.bias_variance[at] = variances[:, rank:].sum(axis=1)
        return np.log(variances).sum(axis=1, dtype=np.float64)


@lru_cache(maxsize=256)
def _window(thread: int, unknowns: int, draw: bool, width: int, dtype: np.dtype[Any]) -> Window:
    """Its noise stays zero wherever none is drawn, so each use of it has its own."""
    order, places = np.empty(_ROWS_AT_ONCE, np.intp), np.empty(steps.LONG + 3, np.intp)
    return Window(order, places, *aligned_zeros((3, _ROWS_AT_ONCE, width), dtype))


def level_draws(entries: Entries, between: Array, ends: Array, key: np.uint64) -> LevelDraws:
    dtype, counts = entries.value.dtype, np.diff(entries.indptr)
    vectors = np.empty((7, _depth(int(counts.max(initial=0))) * LANES), dtype)
    space = standard_normal(dtype), np.empty(SPACE, dtype), vectors, np.zeros(len(counts))
    return LevelDraws(between.astype(dtype), ends.astype(dtype), key, *space)


def _depth(longest: int) -> int:
    return max(math.ceil(longest / LANES), steps.DEPTH) + 4


def _group(longest: int, width: int, dtype: np.dtype[Any]) -> Group:
    depth = _depth(longest)
    sizes = np.cumsum([4 * LANES, 4 * width * LANES, depth * steps.SLOT, depth * width * LANES])
    space, places = aligned_empty(int(sizes[-1]), dtype), np.empty((depth + 9) * LANES, np.int32)
    space[: sizes[0]] = 0
    return Group(
        buffer=space[sizes[2] :],
        slots=space[sizes[1] : sizes[2]],
        lines=places[LANES:],
        rows=places[:LANES],
        lanes=space[sizes[0] : sizes[1]].reshape(4, width, LANES),
        totals=space[: sizes[0]],
    )
