"""The model with non-negative factors, as the engine sees it.

    x ~ likelihood(f),  f = Σ_k λ_k Π_m u_mk  (CP),  or  f = Σ_k g_k Π_m u_m,k_m  (Tucker)

Mode m has factors u_m of shape (rows, rank of m), under a Gamma or Dirichlet prior. The weights λ
have the shape (rank,), and the core g an axis for each mode. With a Poisson likelihood and Gamma
priors it is the model of Cemgil (2009), whose allocation of counts to components all others share.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pmf_dask.kernels.layout import Array, padded
from pmf_dask.kernels.random import fill_log_gamma
from pmf_dask.models.costs import allocation_costs
from pmf_dask.models.domains import Domain
from pmf_dask.models.entries import group_by_batch, total_step, without_masked
from pmf_dask.models.inference.allocation import pruning
from pmf_dask.models.inference.allocation.cp import CPSteps
from pmf_dask.models.inference.allocation.parts import (
    NonNegativeParts,
    mode_sums,
    moment_sums,
    state_of,
    store_rows,
)
from pmf_dask.models.inference.allocation.pruning import settled
from pmf_dask.models.inference.allocation.tucker import TuckerSteps
from pmf_dask.models.inference.allocation.updates import StructureSteps
from pmf_dask.models.inference.parts import FOLD_IN_PASSES
from pmf_dask.models.priors.nonnegative import Estimate
from pmf_dask.models.protocol import (
    EntryStep,
    Globals,
    GlobalStep,
    Layout,
    RawBlock,
    Rows,
    RowStep,
    Span,
    Step,
    Sums,
    keep_globals,
)
from pmf_dask.models.statistics import MASKED, CountEntries
from pmf_dask.models.structures.tucker import Tucker

EMPTY = 1e-9  # the size of a component that starts empty
_TINY = 1e-300


@dataclass(frozen=True)
class NonNegativeModel(NonNegativeParts):
    @property
    def steps(self) -> StructureSteps:
        structure = self.view.structure
        return TuckerSteps(self, structure) if isinstance(structure, Tucker) else CPSteps(self)

    @property
    def likelihood(self) -> str:
        return self.view.likelihood.name

    @property
    def domain(self) -> Domain:
        return self.view.likelihood.domain(self.algorithm.samples)

    def choices(self) -> dict[str, Any]:
        return super().choices() | self.view.likelihood.choices() | self.steps.choices()

    @property
    def layout(self) -> Layout:
        width = self.widest
        working: dict[str, tuple[int, ...]] = dict.fromkeys(("typical", "mean"), (padded(width),))
        if self.algorithm.variational:
            working["variance"] = (width,)
        if self.numerics.stochastic:
            working |= dict.fromkeys(("counts", "exposure"), (width,))
        exact = {name: line for prior in self.priors for name, line in prior.arrays().items()}
        if self.view.likelihood.rescales:
            exact["scale"] = ()
        arrays: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {
            name: (line, np.dtype(self.numerics.dtype)) for name, line in working.items()
        } | {name: (line, np.dtype(np.float64)) for name, line in exact.items()}
        needs_means = self.algorithm.samples or self.view.has_gaps
        shared = {"typical", "scale", *(["mean"] if needs_means else [])}
        costs = allocation_costs(
            width,
            len(self.modes) - 1,
            self.numerics.dtype,
            self.algorithm.samples,
            self.view.has_gaps,
        )
        if self.numerics.stochastic or isinstance(self.view.structure, Tucker):
            costs = costs._replace(tiles=None)
        layout = self.steps.layout(Layout(arrays, private=frozenset(arrays) - shared, costs=costs))
        return pruning.with_copies(layout) if self.prunes else layout

    def entries(self, block: RawBlock) -> CountEntries:
        block = block if self.view.absent == "zero" else without_masked(block)
        indptr, order = group_by_batch(block, self.batches)
        value = np.where(block.masked, MASKED, block.value).astype(self.numerics.dtype)[order]
        tag = np.zeros(len(value) * self.algorithm.samples, np.uint32)
        for column in block.others[: len(tag)].T:
            tag = tag * np.uint32(0x9E3779B1) + column.astype(np.uint32)
        masked = block.masked[order] if block.masked.any() else np.empty(0, bool)
        return CountEntries(indptr, block.others[order], value, tag, masked)

    def start(self) -> list[Step]:
        likelihood, steps = self.view.likelihood, self.steps
        rows = [
            RowStep(mode, partial(self._start_rows, mode), partial(steps.started, mode))
            for mode in self.modes
        ]
        normalizer = total_step("normalizer", lambda entries: likelihood.normalizer(entries.value))
        return [GlobalStep(steps.first_globals), *rows, normalizer]

    def sweep(self, number: int) -> list[Step]:
        steps = self.steps.sweep(number)
        if not self.algorithm.samples:
            steps.append(GlobalStep(partial(self._record_objective, number)))
        return steps + pruning.trial_steps(self, number) if self.prunes else steps

    def warm_start(self, old: Globals) -> list[Step]:
        learned, started = self.steps.learned(settled(old)), self.steps.started
        rows = [RowStep(m, partial(self._moments, m), partial(started, m)) for m in self.modes]
        back = pruning.warm_start_steps(self, old)
        return [*back, GlobalStep(lambda params, rng: params | learned), *rows]

    def fold_in(self, mode: int) -> list[Step]:
        before = pruning.ending_steps(self) if self.prunes else []
        start = RowStep(mode, partial(self._start_alike, mode), keep_globals)
        solve = EntryStep(mode, self.steps.fold_in(mode), keep_globals)
        return [*before, start, *[solve] * FOLD_IN_PASSES]

    def _record_objective(self, number: int, params: Globals, rng: np.random.Generator) -> Globals:
        fit = self.steps.fit(params, self.steps.scored_mode)
        return self.with_objective(params | {"fit": fit}, fit - self.penalty(params), number > 1)

    def _start_rows(
        self, mode: int, params: Globals, key: np.uint64, rows: Rows, span: Span
    ) -> Sums:
        start = self.first
        context = self.context(mode, params, key, rows, span)
        logs = np.empty((span.count, self.width(mode)))
        fill_log_gamma(key, span.position, np.full(logs.shape, start.shape), logs)
        logs += np.log(np.divide(start.means[mode], start.shape))
        logs[:, start.rank or self.widest :] += np.log(EMPTY)
        logs = self.priors[mode].start(logs, context)
        return store_rows(context.own, Estimate.from_logs(logs), self.steps.order)

    def _start_alike(
        self, mode: int, params: Globals, key: np.uint64, rows: Rows, span: Span
    ) -> Sums:
        """So that what a new row gets does not depend on the others that come with it."""
        self._start_rows(mode, params, key, rows, Span(span.first, 0, 1))
        for array in rows.values():
            array[span.in_table] = array[span.first]
        return {}

    def _moments(self, mode: int, params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
        at = span.in_table, slice(self.width(mode))
        variance = rows["variance"][at] if "variance" in rows else 0.0
        return moment_sums(rows["mean"][at].astype(np.float64), variance)

    def watch(self, params: Globals, rows: Rows, cells: Array) -> dict[str, Any]:
        params = settled(params)
        if self.algorithm.variational:
            return self.traced_score(params)
        if self.algorithm.point:
            return self.traced_score(params) | {"log_likelihood": state_of(params)["fit"]}
        return {
            "log_likelihood": mode_sums(params, self.modes[-1])["constant"]
            + state_of(params)["normalizer"],
            "prediction": self.steps.signal(params, rows, cells),
        }

    def score(self, params: Globals) -> float:
        return super().score(settled(params))

    def finished(self, params: Globals) -> bool:
        return super().finished(params) and (not self.prunes or pruning.has_given_up(params))

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        return self.steps.effective_rank(settled(params), strengths)

    def report_rows(self, rows: Rows, params: Globals, mode: int) -> dict[str, Array]:
        rows = pruning.settled_rows(rows, params)
        multiplier, relative = self.steps.multiplier(settled(params), mode)
        mean = rows["mean"][:, : self.width(mode)] * multiplier
        report = {"factors": mean}
        if self.algorithm.variational:
            variance = rows["variance"][:, : self.width(mode)]
            report["variance"] = variance * multiplier**2 * (1 + relative) + mean**2 * relative
        return self._by_signal(
            {name: array.astype(self.numerics.dtype) for name, array in report.items()}
        )

    def recover_rows(self, report: Rows, params: Globals, mode: int, rows: Rows) -> None:
        mean = report["factors"] / np.maximum(self.steps.multiplier(params, mode)[0], _TINY)
        store_rows(rows, Estimate(np.log(np.maximum(mean, _TINY)), mean), self.steps.order)

    def report_globals(self, params: Globals) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """A new row is like those of its mode. Several of the priors have no finite variance."""
        params, modes = settled(params), []
        for mode, size in enumerate(self.view.shape):
            sums, multiplier = mode_sums(params, mode), self.steps.multiplier(params, mode)[0]
            mean = sums["first"] / size
            variance = np.maximum(sums["second"] / size - mean**2, 0) * multiplier**2
            modes.append({"prior_mean": mean * multiplier, "prior_covariance": np.diag(variance)})
        whole = self.steps.report(params, [own["prior_mean"] for own in modes])
        return whole, [self._by_signal(own) for own in modes]

    def draw_scalars(
        self, params: Globals, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        return {"mean_rate": self.steps.draw_mean_rate(settled(params), draws, rng)}

    def _by_signal(self, report: dict[str, Array]) -> dict[str, Array]:
        """Each of the likelihood's signals has its own part of a row, stored under its prefix."""
        signals, parts = self.view.likelihood.signals, {}
        for number, prefix in enumerate(signals):
            for name, array in report.items():
                rank = array.shape[-1] // len(signals)
                own = slice(number * rank, (number + 1) * rank)
                part = array[own, own] if name == "prior_covariance" else array[..., own]
                parts[prefix + name] = np.ascontiguousarray(part)
        return parts
