"""VB for a Tucker or a train of three modes, without a covariance for each entry.

An entry's design is bilinear in its other rows: h = Σ K_bc u_b v_c. So a row's Σ Cov h is linear in

    Σ Cov u ⊗ ⟨vvᵀ⟩ + ⟨u⟩⟨u⟩ᵀ ⊗ Cov v,

which over its entries is one matrix product, in which nothing cancels. Symmetric matrices are kept
as triangles. Where u is much wider than h, as at the end of a train, K is applied to each u first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pmf_dask.kernels.layout import LANES, Array, Entries, tile, tiled_size, untile
from pmf_dask.kernels.products import product_sums
from pmf_dask.kernels.row_kernel import record_size, squares_place
from pmf_dask.models.entries import row_totals
from pmf_dask.models.inference.lift import AsMatrix, GaussianLift, lifted, portions
from pmf_dask.models.inference.parts import ModelParts
from pmf_dask.models.inference.rows import as_table
from pmf_dask.models.inference.solvers import ConditionalUpdate
from pmf_dask.models.protocol import Rows, Span, Sums, add_sums
from pmf_dask.models.structures.tucker import CORE_VARIANCE, triangle_places

_MOST_TRIPLES = 2048  # of the three modes' components. The linear map has their square
_ROWS_AT_ONCE, _ENTRIES_AT_ONCE = 128, 512


def takes_three_way_sums(model: ModelParts) -> bool:
    """Latents and scales need each entry's own variance."""
    is_plain = not (model.view.is_cp or model.is_general or model.nonnegative)
    return is_plain and len(model.modes) == 3 and math.prod(model.structure.widths) <= _MOST_TRIPLES


class _Moments(NamedTuple):
    """Of the rows that a block refers to in one mode."""

    triangles: Array  # (rows, 2, triangle): their side of each of the two terms
    squares: Array  # (rows, 1, width): ⟨u²⟩
    lines: Array  # for each entry, its row here


@dataclass(frozen=True)
class ThreeWayUpdate:
    update: ConditionalUpdate
    lift: GaussianLift

    def block(self, rows: Rows, span: Span, entries: Entries) -> Sums:
        moments, sums = self._moments(rows, entries), []
        for start in range(0, span.count, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, span.count - start)
            own = Span(span.first + start, span.position + start, count)
            some = entries._replace(indptr=entries.indptr[start : start + count + 1])
            sums.append(self.from_pieces(rows, own, self._records(rows, own, some, moments)))
        return reduce(add_sums, sums)

    def piece(self, rows: Rows, span: Span, entries: Entries) -> Array:
        return self._records(rows, span, entries, self._moments(rows, entries))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        return AsMatrix(self.update, self.lift).from_pieces(rows, span, statistics)

    @property
    def _widths(self) -> list[int]:
        model = self.lift.model
        return [model.width(other) for other in model.view.structure.others(self.lift.mode)]

    @cached_property
    def _linear_map(self) -> Array:
        """From the triangles of u and of v, to that of h."""
        (b, c), lift = self._widths, self.lift
        units = np.eye(b).repeat(c, axis=0), np.tile(np.eye(c), (b, 1))
        k = lift.model.view.structure.design(lift.params, lift.mode, units).reshape(b, c, -1)
        left, right = (k[..., own] for own in triangle_places(k.shape[2])[0])
        whole = (left[:, None, :, None] * right[None, :, None, :]).reshape(b * b, c * c, -1)
        of_b, of_c = (np.eye(w * (w + 1) // 2)[triangle_places(w)[1].ravel()].T for w in (b, c))
        return (of_c @ np.tensordot(of_b, whole, 1)).astype(lift.model.numerics.dtype)

    @cached_property
    def _padded_map(self) -> Array:
        return np.pad(self._linear_map, [(0, 0), (0, 0), (0, -self._linear_map.shape[2] % LANES)])

    @cached_property
    def _wide(self) -> int | None:
        """Which of u and v takes the map first, if either."""
        shape = self._linear_map.shape
        wide, narrow = int(shape[1] > shape[0]), min(shape[:2])
        return wide if narrow * shape[2] < shape[wide] else None

    def _moments(self, rows: Rows, entries: Entries) -> list[_Moments]:
        found = []
        for is_second, (at, width) in enumerate(zip(entries.others.T, self._widths, strict=True)):
            used, (upper, _) = np.zeros(len(rows["mean"]), bool), triangle_places(width)
            used[at] = True
            places = untile(np.arange(rows["spread"].shape[1])[None], width)[0]
            mean, tiled = rows["mean"][used, :width], rows["spread"][used]
            outer = mean.take(upper[0], 1) * mean.take(upper[1], 1)
            spread = tiled.take(places[*upper], 1)
            sides = (outer + spread, spread) if is_second else (spread, outer)
            triangles = np.ascontiguousarray(np.stack(sides, 1))  # or `take` would copy it whole
            if is_second == self._wide:
                triangles = np.tensordot(triangles, self._padded_map, (2, is_second))
            squares = (mean**2 + tiled.take(places.diagonal(), 1))[:, None]
            found.append(_Moments(triangles, squares, (np.cumsum(used) - 1)[at]))
        return found

    def _records(self, rows: Rows, span: Span, entries: Entries, moments: list[_Moments]) -> Array:
        kernel, of_means = self.update.kernel, replace(self.lift, variational=False)
        rank, (first, last) = kernel.problem.rank, entries.indptr[[0, -1]]
        records = np.zeros((span.count, record_size(rank)))
        for own, some in portions(span, entries, of_means.at_once):
            table, _, as_matrix = lifted(of_means, rows, own, some)
            sums = kernel.accumulate(as_matrix, as_table(table, variational=False))
            records[own.first - span.first :][: own.count] += sums
        weight = entries.weight[first:last] if len(entries.weight) else np.ones(last - first)
        d = (weight - kernel.problem.absent_weight).astype(rows["mean"].dtype)
        if d.any():
            here = [own._replace(lines=own.lines[first:last]) for own in moments]
            indptr, offsets = (
                entries.indptr - first,
                rows["bias_variance"][entries.others[first:last]],
            )
            records[:, : tiled_size(rank)] += tile(self._covariances(indptr, d, *here))
            records[:, squares_place(rank)] += row_totals(indptr, d * offsets.sum(axis=1))
        return records

    def _covariances(self, indptr: Array, d: Array, u: _Moments, v: _Moments) -> Array:
        """Each row's Σ d Cov h."""
        wide, variance = self._wide, self.lift.params.get(CORE_VARIANCE)
        if wide is None:
            sums = _outer_sums(indptr, d, u.triangles, u.lines, v.triangles, v.lines)
            triangles = np.tensordot(sums, self._linear_map, 2)
        else:
            short, mapped = (u, v) if wide else (v, u)
            vectors = short.triangles.reshape(len(short.triangles), -1)
            matrices = mapped.triangles.reshape(len(mapped.triangles), vectors.shape[1], -1)
            triangles = product_sums(indptr, d, vectors, short.lines, matrices, mapped.lines)
        covariances = triangles.take(triangle_places(self.update.kernel.problem.rank)[1], 1)
        if variance is not None:
            squares = _outer_sums(indptr, d, u.squares, u.lines, v.squares, v.lines)
            by_pair = np.moveaxis(variance, self.lift.mode, -1).reshape(squares[0].size, -1)
            np.einsum("nkk->nk", covariances)[:] += squares.reshape(len(squares), -1) @ by_pair
        return covariances


def _outer_sums(indptr: Array, d: Array, us: Array, left: Array, vs: Array, right: Array) -> Array:
    """Each row's Σ d us[left]ᵀ vs[right]."""
    sums, is_even = np.zeros((len(indptr) - 1, us.shape[2], vs.shape[2]), d.dtype), (d == 1).all()
    for row, (start, stop) in enumerate(pairwise(indptr.tolist())):
        for first in range(start, stop, _ENTRIES_AT_ONCE):
            at = slice(first, min(first + _ENTRIES_AT_ONCE, stop))
            u, v = us.take(left[at], 0), vs.take(right[at], 0)
            u = u if is_even else u * d[at, None, None]
            sums[row] += u.reshape(-1, u.shape[2]).T @ v.reshape(-1, v.shape[2])
    return sums
