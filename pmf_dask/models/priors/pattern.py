"""A side prior whose features are the data's own pattern: which cells of a row have entries.

Row i of the first mode has the prior mean μ + the mean of w_j over its entries j. There are as many
features as columns, so W is solved by conjugate gradients, each a pass over the entries.

This is constrained PMF (Shi et al. 2017, §5.2), with Normal-Wishart priors for its isotropic ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pmf_dask.kernels.layout import Array, padded
from pmf_dask.kernels.products import pattern_transposed_times, times_dense
from pmf_dask.kernels.random import fill_normal
from pmf_dask.models import conjugate_gradients as conjugate
from pmf_dask.models.algorithms import GIBBS, Algorithm
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.priors.base import (
    Design,
    Moments,
    Prior,
    PriorState,
    isotropic_state,
    prior_slot,
    square_blocks,
)
from pmf_dask.models.priors.normal_wishart import NormalWishart
from pmf_dask.models.priors.side import RIDGE_PRIOR
from pmf_dask.models.protocol import EntryStep, Globals, Rows, Slot, Span, Step, Sums

WEIGHTS = Slot[Array]("pattern weights")  # W
_SOLVE = Slot[Globals]("pattern solve")


@dataclass(frozen=True)
class Pattern(Design):
    columns: int
    rank: int
    biased: bool
    dtype: str
    tolerance: float = 1e-2  # of the residual, against that of the W of the sweep before
    most_passes: int = 40

    @property
    def _size(self) -> int:
        return self.rank + self.biased

    def weights(self, params: Globals, of_priors: list[PatternState]) -> Array:
        known = WEIGHTS.get(params)
        return np.zeros((self.columns, padded(self._size)), self.dtype) if known is None else known

    def gather(self, weights: Array, entries: NamedEntries) -> Array:
        return times_dense(entries.indptr, entries.cell, None, weights)

    def offsets(self, weights: Array, span: Span, gathered: Array, counts: Array) -> Array:
        return gathered[:, : self._size] / np.maximum(counts, 1)[:, None]

    def sums(self, span: Span, rows: Array, offsets: Array | float) -> Sums:
        own = rows - offsets
        return {"own_first": own.sum(axis=0), "own_second": own.T @ own}

    def absorb(self, params: Globals, sums: Sums) -> Sums:
        weights = self.weights(params, [])[:, : self._size].astype(np.float64)
        return sums | {"weight_second": weights.T @ weights}

    def steps(self, algorithm: Algorithm) -> list[Step]:
        """A draw solves for a right-hand side with noise in both of its terms."""
        drawn = algorithm.samples
        begin = EntryStep(0, partial(self._misfit, drawn), partial(self._begin, drawn), False)
        passes = min(self.most_passes, self.columns + 1)
        return [
            begin,
            *(
                EntryStep(
                    0, self._product, partial(self._advance, n == passes - 1), False, _is_solved
                )
                for n in range(passes)
            ),
        ]

    def _stacked(self, params: Globals) -> tuple[Array, Array, Array]:
        """μ, a root of Λ⁻¹ and λ, over the padded columns."""
        width = padded(self._size)
        mean, root, ridge = np.zeros(width), np.zeros((self._size, width)), np.ones(width)
        for on_bias in (False, True)[: 1 + self.biased]:
            at = slice(self.rank, self._size) if on_bias else slice(self.rank)
            state: PatternState = prior_slot(0, on_bias).of(params)
            mean[at], ridge[at] = state["mean"], state["ridge"]
            root[at, at] = np.linalg.cholesky(np.linalg.inv(state["precision"])).T
        return mean, root, ridge

    def _misfit(self, drawn: bool, params: Globals, key: np.uint64) -> _Misfit:
        mean, root, _ = self._stacked(params)
        return _Misfit(self.weights(params, []), self.rank, mean, root, key if drawn else None)

    def _begin(self, drawn: bool, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        (_, root, ridge), weights = self._stacked(params), self.weights(params, [])
        residual = sums["product"] - ridge * weights
        if drawn:
            residual += np.sqrt(ridge) * (rng.standard_normal((self.columns, self._size)) @ root)
        inverse = (1 / (sums["diagonal"][:, None] + ridge)).astype(self.dtype)
        solve = conjugate.begin(residual.astype(self.dtype), inverse.__mul__, self.tolerance)
        solve |= {"inverse": inverse, "ridge": ridge.astype(self.dtype)}
        return _SOLVE.put(WEIGHTS.put(params, weights), solve)

    def _product(self, params: Globals, key: np.uint64) -> _Product:
        return _Product(_SOLVE.of(params)["direction"])

    def _advance(
        self, last: bool, params: Globals, sums: Sums, rng: np.random.Generator
    ) -> Globals:
        solve = _SOLVE.of(params)
        image = sums["product"] + solve["ridge"] * solve["direction"]
        solve, change = conjugate.advance(solve, image, solve["inverse"].__mul__)
        moved = WEIGHTS.put(_SOLVE.drop(params), WEIGHTS.of(params) + change)
        return moved if last or conjugate.is_solved(solve) else _SOLVE.put(moved, solve)


class PatternState(PriorState):
    ridge: float  # λ


@dataclass(frozen=True)
class PatternPrior(Prior[PatternState]):
    """μ, Λ and λ given W. They are only drawn: a point estimate of W says nothing of λ."""

    pattern: Pattern
    base: NormalWishart
    first_ridge: float
    ridge_prior: tuple[float, float] = RIDGE_PRIOR

    @property
    def design(self) -> Design:
        return self.pattern

    def pick(self, sums: Mapping[str, Any], at: slice) -> Sums:
        squares = square_blocks(sums, at, "own_second", "weight_second")
        return squares | {"own_first": sums["own_first"][at]}

    def first_state(self, size: int, variance: float) -> PatternState:
        return {**isotropic_state(size, variance), "ridge": self.first_ridge}

    def update(
        self, state: PatternState, moments: Moments, algorithm: Algorithm, rng: np.random.Generator
    ) -> PatternState:
        squares, own = moments.side.get("weight_second"), self._own(moments)
        if squares is None:  # W has not been drawn yet
            return {**self.base.given(own, GIBBS, rng), "ridge": state["ridge"]}
        base = replace(self.base, extra_degrees=self.base.extra_degrees + self.pattern.columns)
        own = own._replace(second=own.second + state["ridge"] * squares)
        new = base.given(own, GIBBS, rng)
        count, energy = self.pattern.columns * len(squares), np.vdot(new["precision"], squares)
        return {**new, "ridge": GIBBS.precision(self.ridge_prior, count, energy, rng)["mean"]}

    def log_density(self, state: PatternState, moments: Moments) -> float:
        """Less the constant of W's density."""
        energy = np.sum(state["precision"] * moments.side.get("weight_second", 0.0))
        return super().log_density(state, self._own(moments)) - float(state["ridge"] * energy) / 2

    def _own(self, moments: Moments) -> Moments:
        return moments._replace(first=moments.side["own_first"], second=moments.side["own_second"])


@dataclass(frozen=True)
class _Product:
    """ZᵀZ times a dense matrix."""

    dense: Array

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        return self._sums(rows, span, entries.indptr, entries.cell)

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Array:
        return np.bincount(entries.cell, minlength=len(self.dense))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        cell = np.flatnonzero(statistics).astype(np.int32)
        return self._sums(rows, span, np.array([0, len(cell)]), cell)

    def _sums(self, rows: Rows, span: Span, indptr: Array, cell: Array) -> Sums:
        shares = (1 / np.maximum(np.diff(indptr), 1)[:, None]).astype(self.dense.dtype)
        lines = self._lines(rows, span, shares * times_dense(indptr, cell, None, self.dense))
        return {"product": pattern_transposed_times(indptr, cell, shares * lines, len(self.dense))}

    def _lines(self, rows: Rows, span: Span, offsets: Array) -> Array:
        return offsets


@dataclass(frozen=True)
class _Misfit(_Product):
    """Zᵀ(U - μ - ZW + noise), and the diagonal of ZᵀZ."""

    rank: int
    mean: Array
    root: Array
    key: np.uint64 | None

    def _sums(self, rows: Rows, span: Span, indptr: Array, cell: Array) -> Sums:
        counts = np.diff(indptr)
        squares = np.repeat(np.maximum(counts, 1) ** -2.0, counts)
        diagonal = np.bincount(cell, squares, len(self.dense))
        return super()._sums(rows, span, indptr, cell) | {"diagonal": diagonal}

    def _lines(self, rows: Rows, span: Span, offsets: Array) -> Array:
        lines = -self.mean - offsets
        lines[:, : self.rank] += rows["mean"][span.in_table, : self.rank]
        if len(self.root) > self.rank:
            lines[:, self.rank] += rows["bias"][span.in_table]
        if self.key is not None:
            normals = np.empty((span.count, len(self.root)))
            fill_normal(self.key, span.position, normals)
            lines += normals @ self.root
        return lines.astype(offsets.dtype)


def _is_solved(params: Globals) -> bool:
    return _SOLVE.get(params) is None
