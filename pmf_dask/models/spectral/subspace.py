"""The leading singular vectors of a complete matrix, by subspace iteration on its sparse blocks.

A sweep multiplies a basis of the features by XᵀX, in two passes. The features' means are taken out
of the products and never of the matrix, so absent zeros cost nothing. It works in float64.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmf_dask.kernels.layout import Array, Entries, padded
from pmf_dask.kernels.products import times_dense
from pmf_dask.models import domains
from pmf_dask.models.entries import row_totals
from pmf_dask.models.inference.rows import keyed_normals
from pmf_dask.models.protocol import (
    EntryStep,
    Globals,
    Layout,
    RawBlock,
    Rows,
    RowStep,
    Span,
    Step,
    Sums,
    keep_globals,
)
from pmf_dask.models.spectral.closed_forms import Solution, Spectrum
from pmf_dask.models.structures.cp import CP

_SPARE = 10  # vectors beyond twice the rank. The first one left out sets the rate of convergence
_ROUNDING = 1e-12  # of the largest eigenvalue


@dataclass(frozen=True)
class SubspaceModel:
    """The row array "vectors" has a basis V for the features, and (X - mean)V for the samples."""

    solution: Solution
    shape: tuple[int, ...]
    rank: int
    samples: int
    centres: bool  # whether each feature's mean is taken out
    centre: float
    scale: float
    tolerance: float

    likelihood = "gaussian"
    domain = domains.REAL
    is_exact = True

    @property
    def structure(self) -> CP:
        return CP((self.rank,), 2, True)

    @property
    def features(self) -> int:
        return 1 - self.samples

    @property
    def width(self) -> int:
        return min(padded(2 * self.rank + _SPARE), self.shape[self.features])

    def choices(self) -> dict[str, Any]:
        return {"dtype": "float64", "tolerance": self.tolerance}

    @property
    def layout(self) -> Layout:
        line, kind = (padded(self.width),), np.dtype(np.float64)
        arrays = {"vectors": (line, kind), "next": (line, kind), "bias": ((), kind)}
        return Layout(arrays, private=frozenset({"next", "bias"}))

    def entries(self, block: RawBlock) -> Entries:
        value = (block.value.astype(np.float64) - self.centre) / self.scale
        return Entries(block.indptr, np.ascontiguousarray(block.others), value, np.empty(0))

    def start(self) -> list[Step]:
        def keep(params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
            return sums | {"settled": False}

        return [EntryStep(self.features, lambda params, key: _Means(self, key), keep)]

    def sweep(self, number: int) -> list[Step]:
        return [
            RowStep(self.features, self._take_next, self._keep_means),
            EntryStep(self.samples, lambda params, key: _Scores(self, params), self._rayleigh_ritz),
            EntryStep(self.features, lambda params, key: _Images(self, params), self._judge),
        ]

    def warm_start(self, old: Globals) -> list[Step]:
        """The answer does not depend on the start, and the old means must go. So it starts anew."""
        return self.start()

    def fold_in(self, mode: int) -> list[Step]:
        if mode == self.features and self.centres:
            return [
                EntryStep(mode, lambda params, key: _Means(self, key), keep_globals),
                EntryStep(mode, lambda params, key: _NewFeatures(self, params), keep_globals),
            ]
        kind = _Scores if mode == self.samples else _NewFeatures
        return [EntryStep(mode, lambda params, key: kind(self, params), keep_globals)]

    def _take_next(self, params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
        at, gram = span.in_table, params["gram"]
        lengths = np.sqrt(np.diag(gram))
        root = np.linalg.cholesky(gram / np.outer(lengths, lengths))
        basis = rows["next"][at, : self.width] @ (np.linalg.inv(root) / lengths).T
        rows["vectors"][at, : self.width] = basis
        return {"mean_scores": rows["bias"][at] @ basis, "gram": basis.T @ basis}

    def _keep_means(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        return params | sums

    def _rayleigh_ritz(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        """Against the basis's own Gram matrix, which rounding keeps from being the identity."""
        whiten = np.linalg.inv(np.linalg.cholesky(params["gram"]))
        values, vectors = np.linalg.eigh(whiten @ sums["second"] @ whiten.T)
        values, ritz = values[::-1], whiten.T @ vectors[:, ::-1]
        values = np.where(values > _ROUNDING / 100 * values[0], values, 0)
        signs = np.where(np.diag(ritz) < 0, -1, 1)
        return params | {"eigenvalues": values, "ritz": ritz * signs, "score_sums": sums["first"]}

    def _judge(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        """Settled once each vector in use, and one more, is an eigenvector within the tolerance."""
        values = params["eigenvalues"]
        squares = max(params["squares"], values.sum())
        singular = np.sqrt(np.append(values, np.zeros(self.rank))[: self.rank])
        sizes = self.shape[self.samples], self.shape[self.features]
        fitted = self.solution.fit(Spectrum(singular, squares, *sizes, self.scale))
        needed = min(np.count_nonzero(fitted.lengths[0]) + 1, self.rank)
        allowed = self.tolerance / 100 * values + _ROUNDING * (values[0] + params["mean_squares"])
        return params | {
            "gram": sums["gram"],
            "loading_sums": sums["first"],
            "settled": bool((np.sqrt(sums["misfit"]) <= allowed)[:needed].all()),
            "singular": singular,
            "lengths": np.array(fitted.lengths),
            "variances": np.array(fitted.variances or ()),
            "noise_sd": self.scale * math.sqrt(fitted.noise_variance),
            "objective": fitted.objective - math.prod(sizes) * math.log(self.scale),
        }

    def watch(self, params: Globals, rows: Rows, cells: Array) -> dict[str, Any]:
        return {"noise_sd": params["noise_sd"], "objective": params["objective"]}

    def score(self, params: Globals) -> float:
        return float(params["objective"])

    def finished(self, params: Globals) -> bool:
        return bool(params["settled"])

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        return int(np.count_nonzero(params["lengths"].prod(axis=0)))

    def total_variance(self, params: Globals) -> tuple[int, float] | None:
        cells = max(self.shape[self.samples] - 1, 1) * self.shape[self.features]
        return self.samples, self.scale**2 * params["squares"] / cells

    def _turn(self, params: Globals, mode: int) -> Array:
        """From a row of "vectors" to the row's factors."""
        lengths, singular = params["lengths"][int(mode != self.samples)], params["singular"]
        if mode == self.samples:
            lengths = np.divide(lengths, singular, np.zeros(self.rank), where=singular > 0)
        ritz = np.pad(params["ritz"], [(0, 0), (0, self.rank)])
        return ritz[:, : self.rank] * lengths

    def report_rows(self, rows: Rows, params: Globals, mode: int) -> dict[str, Array]:
        report = {"factors": rows["vectors"][:, : self.width] @ self._turn(params, mode)}
        if self.centres:
            report["bias"] = (self.centre + self.scale * rows["bias"]) * (mode == self.features)
        if len(params["variances"]):
            variances = params["variances"][int(mode != self.samples)]
            report["variance"] = np.tile(variances, (len(rows["bias"]), 1))
        return report

    def recover_rows(self, report: Rows, params: Globals, mode: int, rows: Rows) -> None:
        rows["vectors"][:, : self.width] = report["factors"] @ np.linalg.pinv(
            self._turn(params, mode)
        )
        if self.centres and mode == self.features:
            rows["bias"][:] = (report["bias"] - self.centre) / self.scale

    def report_globals(self, params: Globals) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """A new row is like those of its mode."""
        modes = []
        for mode, size in enumerate(self.shape):
            own = int(mode != self.samples)
            mean = params["loading_sums" if own else "score_sums"] @ self._turn(params, mode) / size
            variances = params["lengths"][own] ** 2 / size
            variances = variances + (params["variances"][own] if len(params["variances"]) else 0)
            prior = {
                "prior_mean": mean,
                "prior_covariance": np.diag(variances) - np.outer(mean, mean),
            }
            if self.centres:
                level = params["mean_sum"] / size
                spread = max(params["mean_squares"] / math.prod(self.shape) - level**2, 0.0)
                prior["bias_prior_mean"] = own * (self.centre + self.scale * level)
                prior["bias_prior_variance"] = own * self.scale**2 * spread
            modes.append(prior)
        return {"intercept": 0.0, "noise_sd": params["noise_sd"]}, modes

    def draw_scalars(
        self, params: Globals, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        return {name: np.full(draws, x) for name, x in self.report_globals(params)[0].items()}


class _Additive(ABC):
    """An update whose statistics, a line for each row, add up over the pieces of a row."""

    def lines(self, rows: Rows, entries: Entries) -> Array:
        return times_dense(entries.indptr, entries.others[:, 0], entries.value, rows["vectors"])

    @abstractmethod
    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums: ...

    def piece(self, rows: Rows, span: Span, entries: Entries) -> Array:
        return self.lines(rows, entries)

    def block(self, rows: Rows, span: Span, entries: Entries) -> Sums:
        return self.from_pieces(rows, span, self.lines(rows, entries))


@dataclass(frozen=True)
class _Means(_Additive):
    """The features' means and the sum of squares about them, and a random basis."""

    model: SubspaceModel
    key: np.uint64

    def lines(self, rows: Rows, entries: Entries) -> Array:
        return np.column_stack([row_totals(entries.indptr, entries.value**p) for p in (1, 2)])

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        model, count = self.model, self.model.shape[self.model.samples]
        means = rows["bias"][span.in_table] = statistics[:, 0] / count * model.centres
        basis = keyed_normals(self.key, span, model.width)
        rows["next"][span.in_table, : model.width] = basis
        return {
            "mean_sum": means.sum(),
            "mean_squares": count * means @ means,
            "squares": np.maximum(statistics[:, 1] - count * means**2, 0).sum(),
            "gram": basis.T @ basis,
        }


@dataclass(frozen=True)
class _Scores(_Additive):
    model: SubspaceModel
    params: Globals

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        scores = statistics[:, : self.model.width] - self.params["mean_scores"]
        rows["vectors"][span.in_table, : self.model.width] = scores
        return {"first": scores.sum(axis=0), "second": scores.T @ scores}


@dataclass(frozen=True)
class _Images(_Additive):
    """XᵀX times the Ritz vectors. A shift too small to matter keeps those of zero independent."""

    model: SubspaceModel
    params: Globals

    def images(self, rows: Rows, span: Span, statistics: Array) -> Array:
        means = np.outer(rows["bias"][span.in_table], self.params["score_sums"])
        return (statistics[:, : self.model.width] - means) @ self.params["ritz"]

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        values, basis = (
            self.params["eigenvalues"],
            rows["vectors"][span.in_table, : self.model.width],
        )
        images, vectors = self.images(rows, span, statistics), basis @ self.params["ritz"]
        misfit = ((images - values * vectors) ** 2).sum(axis=0)
        images += (_ROUNDING * (values[0] + self.params["mean_squares"]) or 1.0) * vectors
        rows["next"][span.in_table, : self.model.width] = images
        return {"gram": images.T @ images, "misfit": misfit, "first": basis.sum(axis=0)}


class _NewFeatures(_Images):
    """The loadings that the samples' scores give them."""

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        values, images = self.params["eigenvalues"], self.images(rows, span, statistics)
        vectors = np.divide(images, values, np.zeros_like(images), where=values > 0)
        rows["vectors"][span.in_table, : self.model.width] = vectors @ np.linalg.inv(
            self.params["ritz"]
        )
        return {}
