"""A mixture of probabilistic PCA, by EM (Tipping and Bishop 1999).

    cluster c ~ Categorical(share),  z ~ N(0, I),  x ~ N(W_c z + μ_c, I / τ_c)

x is a sample's line of the matrix, and W_c is (features, rank). Each cluster has its own rows and
global values, in the form of a `ppca` model's. A sample's share r in a cluster is its scale there,
so the features' update is that model's own.

A run stores it as one wide CP model. A sample's factors are (r z, r) for each cluster in turn, and
a feature's are its loadings and its mean there. Their product is the expected signal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import logsumexp

from pmf_dask.errors import InputError
from pmf_dask.kernels.layout import Array, Entries, untile
from pmf_dask.kernels.row_kernel import LOG_DETERMINANT, MISFIT, RowKernel, Table
from pmf_dask.models import domains, gamma
from pmf_dask.models.algorithms import MAP, VB, has_converged, record_objective
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.general import GeneralUpdate
from pmf_dask.models.inference.rows import as_table, keyed_normals, moment_sums, row_sums
from pmf_dask.models.inference.updates import ModeUpdate
from pmf_dask.models.model import GaussianModel
from pmf_dask.models.priors.base import LOG_2PI, isotropic_state, sums_slot
from pmf_dask.models.priors.fixed import FLAT_VARIANCE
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
from pmf_dask.models.report import LIVE_STRENGTH
from pmf_dask.models.structures.cp import CP
from pmf_dask.models.view import squared_error


def by_cluster(parts: Sequence[dict[str, Any]], prefix: str = "") -> dict[str, Any]:
    return {f"{prefix}{n}: {name}": x for n, part in enumerate(parts) for name, x in part.items()}


def of_cluster(whole: dict[str, Any], cluster: int | str) -> dict[str, Any]:
    prefix = f"{cluster}: "
    return {name.removeprefix(prefix): x for name, x in whole.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Clusters:
    """The state, cluster by cluster, and as a run stores it."""

    ppca: GaussianModel  # of each
    count: int

    @property
    def rank(self) -> int:
        return self.count * (self.ppca.rank + 1)

    def split(self, whole: dict[str, Any]) -> list[dict[str, Any]]:
        return [of_cluster(whole, cluster) for cluster in range(self.count)]

    def feature_sums(self, rows: Rows, span: Span) -> Sums:
        lines = self._features({name: array[span.in_table] for name, array in rows.items()})
        lines = np.column_stack([lines, np.ones(span.count)])
        sums = [moment_sums(own, span, self.ppca.rank) for own in self.split(rows)]
        return by_cluster(sums) | {"stacked": lines.T @ lines}

    def noise_sd(self, params: Globals) -> float:
        variance = sum(own["share"] / own["noise"]["mean"] for own in self.split(params))
        return self.ppca.view.scale * math.sqrt(variance)

    def report_rows(self, rows: Rows, params: Globals, mode: int) -> dict[str, Array]:
        ppca, count = self.ppca, len(rows["0: bias"])
        covariance = np.zeros((count, self.rank, self.rank))
        if mode == ppca.view.features:
            factors, ratio, cluster = self._features(rows), np.ones(count), np.full(count, -1.0)
        else:
            shares = np.column_stack([own["scale"] for own in self.split(rows)]).astype(np.float64)
            shares /= shares.sum(axis=1, keepdims=True)
            factors = np.ones((count, self.rank))
            for number, own in enumerate(self.split(rows)):
                at = slice(number * (ppca.rank + 1), (number + 1) * (ppca.rank + 1))
                line, block = factors[:, at], covariance[:, at, at]
                line[:, :-1] = own["mean"][:, : ppca.rank]
                block[:, :-1, :-1] = untile(own["spread"], ppca.rank)
                block += line[:, :, None] * line[:, None]
                block *= shares[:, number, None, None]
                line *= shares[:, number, None]
            covariance -= factors[:, :, None] * factors[:, None]
            variances = [1 / own["noise"]["mean"] for own in self.split(params)]
            ratio = ppca.view.scale * np.sqrt(shares @ variances) / self.noise_sd(params)
            cluster = shares.argmax(axis=1).astype(float)
        # The covariance is a difference of squared means, which float32 would lose.
        return {
            "factors": factors,
            "covariance": covariance,
            "noise_sd_ratio": ratio,
            "cluster": cluster,
        }

    def recover_rows(self, report: Rows, params: Globals, mode: int, rows: Rows) -> None:
        raise InputError("mixture-ppca has no draws to start from. Fit it without --init.")

    def report_globals(self, params: Globals) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """A new sample follows the mixture, and a new feature is like the others."""
        ppca, shares = self.ppca, [own["share"] for own in self.split(params)]
        mean = np.kron(shares, np.eye(ppca.rank + 1)[-1])
        second = block_diag(*(share * np.eye(ppca.rank + 1) for share in shares))
        stacked = params["stacked"] / params["stacked"][-1, -1]
        modes = [
            {"prior_mean": first, "prior_covariance": products - np.outer(first, first)}
            for first, products in ((mean, second), (stacked[-1, :-1], stacked[:-1, :-1]))
        ]
        intercept = ppca.view.centre + ppca.view.scale * ppca.view.intercept.prior_mean
        whole = {"intercept": intercept, "noise_sd": self.noise_sd(params)}
        return whole, modes[::-1] if ppca.view.samples else modes

    def draw_scalars(
        self, params: Globals, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        return {name: np.full(draws, x) for name, x in self.report_globals(params)[0].items()}

    def _features(self, rows: Rows) -> Array:
        parts = [(own["mean"][:, : self.ppca.rank], own["bias"]) for own in self.split(rows)]
        lines = np.column_stack([part for pair in parts for part in pair])
        return self.ppca.view.scale * lines.astype(np.float64)


NOISE_PRIOR = (1e-3, 1e-3)  # keeps a cluster of a few samples from having no noise at all
LEAST_SHARE = 1e-12
_HARD = 1e3  # a noise precision at which EM without loadings is k-means
_START_SIZE = 0.3


@dataclass(frozen=True)
class MixtureModel(Clusters):
    """The warm-up is k-means, from a random partition."""

    likelihood = "gaussian"
    domain = domains.REAL
    is_exact = False

    @property
    def structure(self) -> CP:
        return CP((self.rank,), 2, False)

    def choices(self) -> dict[str, Any]:
        return {
            "clusters": self.count,
            "dtype": self.ppca.numerics.dtype,
            "tolerance": self.ppca.numerics.tolerance,
        }

    @property
    def layout(self) -> Layout:
        own = self.ppca.layout.arrays
        return Layout(by_cluster([own | {"scale": own["bias"]}] * self.count))

    def entries(self, block: RawBlock) -> Entries | NamedEntries:
        return self.ppca.entries(block)

    def start(self) -> list[Step]:
        return [RowStep(m, partial(self._first_rows, m), partial(self._begin, m)) for m in (0, 1)]

    def sweep(self, number: int) -> list[Step]:
        ppca, learn = self.ppca, number > self.ppca.warmup.sweeps + 1
        steps: list[Step] = [
            EntryStep(
                ppca.view.features, partial(self._maximize, learn), partial(self._moved, learn)
            )
        ]
        if number == ppca.warmup.sweeps + 1:
            steps.append(RowStep(ppca.view.features, self._add_loadings, self._unit_noise))
        return [*steps, EntryStep(ppca.order[0], self._expect, partial(self._judge, learn))]

    def warm_start(self, old: Globals) -> list[Step]:
        def take_over(params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
            return dict(old) | {"calm": 0}

        def refit(params: Globals, key: np.uint64) -> _Maximization:
            return self._maximize(True, params, key)

        features, samples = self.ppca.view.features, self.ppca.order[0]
        expect = EntryStep(samples, self._expect, partial(self._judge, False))
        moved = EntryStep(features, refit, partial(self._moved, True))
        return [RowStep(features, lambda *_: {}, take_over), expect, moved, expect]

    def fold_in(self, mode: int) -> list[Step]:
        if mode != self.ppca.view.features:
            return [EntryStep(mode, self._expect, keep_globals)]
        begin = RowStep(mode, partial(self._first_rows, mode), keep_globals)
        return [begin, EntryStep(mode, partial(self._maximize, False), keep_globals)]

    def _first_rows(
        self, mode: int, params: Globals, key: np.uint64, rows: Rows, span: Span
    ) -> Sums:
        chosen, sums = keyed_normals(key, span, self.count).argmax(axis=1), []
        for cluster, own in enumerate(self.split(rows)):
            is_in = (chosen == cluster) | (mode == self.ppca.view.features)
            own["scale"][span.in_table] = np.maximum(is_in, LEAST_SHARE)
            sums.append(moment_sums(own, span, self.ppca.rank))
        return by_cluster(sums)

    def _begin(self, mode: int, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        ppca = self.ppca
        scores, loadings, means = (placed.name for placed in ppca.priors)
        first = {
            scores: isotropic_state(ppca.rank, 1.0),
            loadings: isotropic_state(ppca.rank, FLAT_VARIANCE),
            means: isotropic_state(1, FLAT_VARIANCE),
            "noise": gamma.fixed(_HARD),
            "intercept": ppca.view.intercept.prior_mean,
            "intercept_variance": 0.0,
            "share": 1 / self.count,
        }
        return by_cluster(
            [
                sums_slot(mode).put(first | own, of_cluster(sums, cluster))
                for cluster, own in enumerate(self.split(params))
            ]
        )

    def _add_loadings(self, params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
        rank = self.ppca.rank
        loadings = _START_SIZE / math.sqrt(rank) * keyed_normals(key, span, rank)
        for own in self.split(rows):  # the same for all, which leaves the partition nearly as it is
            if not params.get("has_loadings"):
                own["mean"][span.in_table, :rank] = loadings
        return self.feature_sums(rows, span)

    def _unit_noise(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        if params.get("has_loadings"):  # after a warm start
            return params
        noises = by_cluster([{"noise": gamma.fixed(1.0)}] * self.count)
        return self._keep_features(params | noises, sums) | {"has_loadings": True}

    def _updates(self, mode: int, params: Globals, key: np.uint64) -> list[GeneralUpdate]:
        update = ModeUpdate(self.ppca, mode, VB, learn=False)
        prepared = [update.prepare(own, key) for own in self.split(params)]
        return [own for own in prepared if isinstance(own, GeneralUpdate)]

    def _expect(self, params: Globals, key: np.uint64) -> _Expectation:
        shares = np.array([own["share"] for own in self.split(params)])
        return _Expectation(self, self._updates(self.ppca.order[0], params, key), shares)

    def _maximize(self, expand: bool, params: Globals, key: np.uint64) -> _Maximization:
        ppca, expansions = self.ppca, []
        for own in self.split(params) if expand else ():
            mean, covariance = ppca.priors[0].moments(own, ppca.rank).summary()
            expansions.append(np.column_stack([np.linalg.cholesky(covariance), mean]))
        return _Maximization(self, self._updates(ppca.view.features, params, key), expansions)

    def _moved(self, learn: bool, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        ppca, changes = self.ppca, []
        update = ModeUpdate(ppca, ppca.view.features, VB, learn=False)
        for cluster, own in enumerate(self.split(params) if learn else ()):
            samples = sums_slot(ppca.order[0]).of(own)
            squares = squared_error(update.absorb(own, of_cluster(sums, f"solved {cluster}")))
            noise = MAP.precision(NOISE_PRIOR, samples["cells"], squares, rng)
            changes.append({"noise": noise, "share": samples["mass"] / samples["rows"]})
        return self._keep_features(params | by_cluster(changes), sums)

    def _keep_features(self, params: Globals, sums: Sums) -> Globals:
        kept = [sums_slot(self.ppca.view.features).put({}, own) for own in self.split(sums)]
        return params | by_cluster(kept) | {"stacked": sums["stacked"]}

    def _judge(self, learn: bool, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        ppca = self.ppca
        params = params | by_cluster(
            [sums_slot(ppca.order[0]).put({}, own) for own in self.split(sums)]
        )
        penalty = sum(own["noise"]["penalty"] for own in self.split(params))
        objective = float(
            sums["log_likelihood"] - penalty - ppca.view.cells * math.log(ppca.view.scale)
        )
        return record_objective(
            params, objective, ppca.numerics.tolerance * ppca.view.entry_count if learn else None
        )

    def watch(self, params: Globals, rows: Rows, cells: Array) -> dict[str, Any]:
        return {"noise_sd": self.noise_sd(params), "objective": params["objective"]}

    def score(self, params: Globals) -> float:
        return float(params["objective"])

    def finished(self, params: Globals) -> bool:
        return has_converged(params)

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        """Of the cluster that uses the most components."""
        sums = [sums_slot(self.ppca.view.features).of(own) for own in self.split(params)]
        sizes = [np.linalg.eigvalsh(own["mean_second"]) / own["rows"] for own in sums]
        return int((np.array(sizes) > LIVE_STRENGTH**2).sum(axis=1).max())


@dataclass(frozen=True)
class _Expectation:
    """Each sample's scores in each cluster, and from their evidence its shares."""

    mixture: MixtureModel
    updates: list[GeneralUpdate]
    shares: Array

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        plain, place = Entries(*entries[:4]), (span.first, span.position)
        totals = [
            kernel.update(plain, *place, table, by_row=True)
            for kernel, table in self._clusters(rows)
        ]
        return self._share(rows, span, totals, self.mixture.ppca.view.entry_cells(entries))

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Array:
        plain = Entries(*entries[:4])
        records = [kernel.accumulate(plain, table) for kernel, table in self._clusters(rows)]
        return np.append(records, self.mixture.ppca.view.entry_cells(entries))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        records = zip(
            statistics[:-1].reshape(self.mixture.count, 1, -1), self._clusters(rows), strict=True
        )
        totals = [
            kernel.solve(own, span.first, span.position, table, by_row=True)
            for own, (kernel, table) in records
        ]
        return self._share(rows, span, totals, statistics[-1:])

    def _clusters(self, rows: Rows) -> list[tuple[RowKernel, Table]]:
        tables = [as_table(own, variational=True) for own in self.mixture.split(rows)]
        return [
            (update.kernel, table._replace(scale=table.scale[:0]))
            for table, update in zip(tables, self.updates, strict=True)
        ]

    def _share(self, rows: Rows, span: Span, totals: list[Array], counts: Array) -> Sums:
        ppca = self.mixture.ppca
        counts = counts + ppca.view.absent_weight * ppca.view.shape[ppca.view.features]
        evidence = np.log(self.shares)[:, None] + [
            (
                counts * (math.log(update.problem.noise_precision) - LOG_2PI)
                + (own[:, LOG_DETERMINANT] - own[:, MISFIT] - update.base_energy)
            )
            / 2
            for own, update in zip(totals, self.updates, strict=True)
        ]
        each, sums = logsumexp(evidence, axis=0), []
        for own, share in zip(self.mixture.split(rows), np.exp(evidence - each), strict=True):
            own["scale"][span.in_table] = np.maximum(share, LEAST_SHARE)
            moments = row_sums(as_table(own, True), span.in_table, ppca.rank, np.zeros(4))
            sums.append(moments | {"cells": share @ counts})
        return by_cluster(sums) | {"log_likelihood": each.sum()}


@dataclass(frozen=True)
class _Maximization:
    """Each cluster's loadings and means. Its scores' own mean and covariance then move into them.

    That is parameter expansion, without which EM crawls when the noise is small.
    """

    mixture: MixtureModel
    updates: list[GeneralUpdate]
    expansions: list[Array]

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        pairs = zip(self.updates, self.mixture.split(rows), strict=True)
        return self._expand(rows, span, [u.block(own, span, entries) for u, own in pairs])

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        pairs = zip(self.updates, self.mixture.split(rows), strict=True)
        return by_cluster([update.piece(own, span, entries) for update, own in pairs])

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        each = zip(self.updates, *map(self.mixture.split, (rows, statistics)), strict=True)
        return self._expand(rows, span, [u.from_pieces(own, span, line) for u, own, line in each])

    def _expand(self, rows: Rows, span: Span, solved: list[Sums]) -> Sums:
        at, rank = span.in_table, self.mixture.ppca.rank
        for own, expansion in zip(self.mixture.split(rows), self.expansions, strict=False):
            moved = own["mean"][at, :rank] @ expansion
            own["mean"][at, :rank] = moved[:, :rank]
            own["bias"][at] += moved[:, rank]
        return self.mixture.feature_sums(rows, span) | by_cluster(solved, "solved ")
