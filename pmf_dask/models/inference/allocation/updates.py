"""One mode's update: the likelihood's statistics, the prior's rows, and then the weights.

The statistics are those of `models.statistics`, each (rows, rank). Gibbs, VB and EM differ only in
what the prior makes of them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmf_dask.kernels.allocation import Runs, Scaled
from pmf_dask.kernels.gamma_rows import GammaProblem, GammaRows, update_gamma_rows
from pmf_dask.kernels.layout import Array
from pmf_dask.kernels.random import subkey
from pmf_dask.models.inference.allocation.parts import (
    NonNegativeParts,
    as_scaled,
    column_sums,
    floor_of,
    mode_columns,
    mode_sums,
    of_mode,
    prior_state,
    state_of,
    store_rows,
    weight_state,
)
from pmf_dask.models.inference.svi import Batch
from pmf_dask.models.priors.gamma import Gamma
from pmf_dask.models.priors.nonnegative import Context, Estimate
from pmf_dask.models.protocol import EntryStep, EntryUpdate, Globals, Layout, Rows, Span, Step, Sums
from pmf_dask.models.statistics import CountEntries, Pass, SufficientStats


@dataclass(frozen=True)
class StructureSteps(ABC):
    """All that depends on the structure."""

    model: NonNegativeParts

    @property
    @abstractmethod
    def order(self) -> int:
        """How many rows an entry's product has, as the kernels see it."""

    @property
    def scored_mode(self) -> int:
        """The mode that a sweep updates last."""
        return 0 if self.model.numerics.stochastic else self.model.modes[-1]

    def layout(self, layout: Layout) -> Layout:
        return layout

    def choices(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def first_globals(self, params: Globals, rng: np.random.Generator) -> Globals: ...

    @abstractmethod
    def learned(self, old: Globals) -> Globals:
        """The global values that a warm start takes over."""

    @abstractmethod
    def started(self, mode: int, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        """Take in the moments of rows that no update has made."""

    @abstractmethod
    def mode_step(self, mode: int, scored: bool) -> EntryStep: ...

    @abstractmethod
    def fold_in(self, mode: int) -> Callable[[Globals, np.uint64], EntryUpdate]: ...

    @abstractmethod
    def sweep(self, number: int) -> list[Step]: ...

    @abstractmethod
    def fit(self, params: Globals, mode: int) -> float:
        """The bound on the log-likelihood, from the sums of the mode that was updated last."""

    @abstractmethod
    def effective_rank(self, params: Globals, strengths: Array) -> int: ...

    @abstractmethod
    def multiplier(self, params: Globals, mode: int) -> tuple[Array | float, Array | float]:
        """What turns rows into reported factors, and its variance over its squared mean."""

    @abstractmethod
    def signal(self, params: Globals, rows: Rows, cells: Array) -> Array: ...

    @abstractmethod
    def report(self, params: Globals, mean_rows: list[Array]) -> dict[str, Any]:
        """The whole model's values as a run stores them, given each mode's mean reported row."""

    @abstractmethod
    def draw_mean_rate(self, params: Globals, draws: int, rng: np.random.Generator) -> Array: ...


@dataclass(frozen=True)
class ModeUpdate:
    model: NonNegativeParts
    mode: int
    scored: bool  # whether its sums give the objective, which costs a logarithm for each entry
    batch: Batch = field(default_factory=Batch)

    @property
    def step(self) -> EntryStep:
        return EntryStep(self.mode, self.prepare, self.finish)

    def prepare(self, params: Globals, key: np.uint64) -> RowUpdate:
        return RowUpdate(self, params, key)

    def finish(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        model, mode = self.model, self.mode
        if mode == 0 and self.batch.gain > 1:  # one batch can lack a component, so it sizes none
            return params | of_mode(0, self.batch.scaled(sums))
        columns = model.priors[mode].columns(sums, model.algorithm)
        params = params | of_mode(mode, sums, columns)
        if model.weights is None:
            return params
        terms = sums["counts"], sums["exposure"] * columns["mean"], sums["inverse"]
        estimate = model.weights.update(
            SufficientStats(*(term[None] for term in terms)), model.algorithm, rng
        )
        return params | {"weights": weight_state(estimate)}


class RowUpdate:
    """The statistics are about v, a row times its own mode's columns and the weights."""

    def __init__(self, update: ModeUpdate, params: Globals, key: np.uint64) -> None:
        self.model, self.mode, self.batch = update.model, update.mode, update.batch
        self.scored, self.params, self.key = update.scored, params, key
        model, weights = self.model, state_of(params)["weights"]
        own = mode_columns(params, self.mode)
        others = {m: mode_columns(params, m) for m in model.modes if m != self.mode}
        self.own_mean = own["mean"] * weights["mean"]
        self.own_log = own["log_typical"] + weights["log_typical"]
        self.others_mean = np.prod([columns["mean"] for columns in others.values()], axis=0)
        self.others_log = np.sum([columns["log_typical"] for columns in others.values()], axis=0)
        self.all_cells: Any = 0.0
        if model.view.absent == "zero":
            totals = np.prod([mode_sums(params, m)["first"] for m in others], axis=0)
            self.all_cells = model.view.likelihood.exposure * self.others_mean * totals

    def block(self, rows: Rows, span: Span, entries: CountEntries) -> Sums:
        own = self._own(rows, span)
        old = self._old(own)
        return self._solve(own, old, span, self._accumulate(rows, own, old, span, entries))

    def piece(self, rows: Rows, span: Span, entries: CountEntries) -> Sums:
        own = self._own(rows, span)
        stats = self._accumulate(rows, own, self._old(own), span, entries)
        is_tile = span.count > 1  # of which many travel
        return (_counted_in(self.model.numerics.dtype, stats) if is_tile else stats)._asdict()

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        own, stats = self._own(rows, span), _counted_in("float64", SufficientStats(**statistics))
        return self._solve(own, self._old(own), span, stats)

    def _chosen(self, span: Span) -> slice:
        rows = self.batch.rows(span) if self.mode == 0 else range(span.count)
        return slice(rows.start, rows.stop, rows.step)

    def _own(self, rows: Rows, span: Span) -> Rows:
        place, chosen = span.in_table, self._chosen(span)
        return {name: array[place][chosen] for name, array in rows.items()}

    def _old(self, own: Rows) -> Scaled:
        """The rows times every mode's columns and the weights: the kernels' `own`."""
        model, logs, old = self.model, self.own_log + self.others_log, as_scaled(own)
        shift = logs.max() if len(old.scale) else 0.0
        columns = np.zeros(old.rows.shape[1], model.numerics.dtype)
        columns[: model.widest] = np.exp(logs - shift)
        typical, floor = old.rows * columns, floor_of(model.numerics.dtype, len(model.view.shape))
        return Scaled(np.maximum(typical, floor, out=typical), old.scale * np.exp(shift))

    def _accumulate(
        self, rows: Rows, own: Rows, old: Scaled, span: Span, entries: CountEntries
    ) -> SufficientStats:
        model, chosen, found = self.model, self._chosen(span), []
        for indptr in [entries.indptr] if self.mode == 0 else self.batch.indptrs(entries.indptr):
            visit = Pass(
                runs=Runs(indptr[:-1][chosen].copy(), indptr[1:][chosen].copy(), entries.others),
                entries=entries,
                rank=model.widest,
                own=old,
                own_mean=lambda: own["mean"][:, : model.widest] * self.own_mean,
                table=as_scaled(rows),
                table_mean=rows["mean"],
                columns=self.others_mean,
                log_columns=self.others_log,
                mode=self.mode,
                key=model.algorithm.key(self.key),
                position=span.position,
                scored=self.scored,
            )
            found.append(model.view.likelihood.stats(visit))
        return found[0] if len(found) == 1 else SufficientStats(*map(sum, zip(*found, strict=True)))

    def _solve(self, own: Rows, old: Scaled, span: Span, stats: SufficientStats) -> Sums:
        model, weights = self.model, state_of(self.params)["weights"]
        counts, exposure, inverse, constant = stats
        blended = self.mode > 0 and model.numerics.stochastic is not None
        # The first mode's sums stand for all its rows already, and the entries for one batch.
        exposure = np.maximum(exposure + self.all_cells / (self.batch.gain if blended else 1), 0)
        if blended:
            counts = self.batch.blend(own["counts"], np.asarray(counts))
            exposure = self.batch.blend(own["exposure"], exposure)
        has_inverse = np.count_nonzero(inverse) > 0
        if self.scored or has_inverse:
            old_logs = np.log(old.rows[:, : model.widest], dtype=np.float64) - self.others_log
            old_logs += np.log(old.scale)[:, None] if len(old.scale) else 0.0
            inverse = inverse * np.exp(old_logs) if has_inverse else 0.0
            if model.algorithm.samples:  # the log-likelihood of the state before this update
                constant -= np.sum(exposure * np.exp(old_logs))
            else:
                constant -= np.sum(counts * old_logs)
        prior = model.priors[self.mode]
        if type(prior) is Gamma and self._has_kernel(own) and not has_inverse:
            return self._by_kernel(prior, own, span, SufficientStats(counts, exposure, 0, constant))
        weighted_inverse = inverse * np.exp(-weights["log_typical"]) if has_inverse else 0.0
        about_rows = SufficientStats(counts, exposure * weights["mean"], weighted_inverse)
        state = prior_state(self.params, self.mode)
        context = Context(model.algorithm, self.key, span.position, own, state)
        estimate = prior.update(about_rows, context)
        moments = store_rows(own, estimate, len(model.view.shape))
        return moments | self._terms(
            SufficientStats(counts, exposure, inverse, constant), estimate, moments
        )

    def _has_kernel(self, own: Rows) -> bool:
        """It takes draws and moments, of consecutive rows that have a scale."""
        in_one_piece = all(array.flags.c_contiguous for array in own.values())
        return "scale" in own and in_one_piece and not self.model.algorithm.point

    def _by_kernel(self, prior: Gamma, own: Rows, span: Span, stats: SufficientStats) -> Sums:
        """What `Gamma.update`, `store_rows` and `_terms` do together."""
        model, order, count = self.model, len(self.model.view.shape), len(own["mean"])
        least, floor = (
            math.log(floor_of(kind, order)) for kind in ("float64", model.numerics.dtype)
        )
        weights, key = state_of(self.params)["weights"]["mean"], subkey(self.key, "rows")
        shape, rate = float(prior.shape), float(prior.rate)
        problem = GammaProblem(shape, rate, np.array(weights), least, floor, key, span.position)
        variance = own.get("variance", own["mean"][:0])
        rows = GammaRows(own["typical"], own["scale"], own["mean"], variance)
        counts, exposure = (np.ascontiguousarray(np.atleast_2d(term)) for term in stats[:2])
        sums = update_gamma_rows(counts, exposure, problem, rows)
        log_prior = count * model.widest * (shape * math.log(rate) - math.lgamma(shape))
        log_prior += (shape - 1) * sums.logs.sum() - rate * sums.first.sum()
        is_bound = self.scored and not model.algorithm.samples
        return {
            "rows": count,
            "first": sums.first,
            "second": sums.squares + sums.variance,
            "variance": sums.variance,
            "penalty": -float(log_prior + sums.entropy.sum()),
            "constant": stats.constant + is_bound * sums.counted_logs.sum(),
            "counts": sums.counts,
            "exposure": sums.exposure,
            "inverse": np.zeros(model.widest),
        }

    def _terms(self, stats: SufficientStats, estimate: Estimate, moments: Sums) -> Sums:
        """The bound's terms at the new rows, by component."""
        counts, exposure, inverse, constant = stats
        if self.scored and not self.model.algorithm.samples:
            constant += np.sum(counts * estimate.log_typical)
        nothing = np.zeros(self.model.widest)
        return estimate.sums | {
            "penalty": estimate.penalty,
            "constant": constant,
            "counts": column_sums(counts) + nothing,
            "exposure": column_sums(exposure * estimate.mean)
            if np.ndim(exposure) == 2
            else exposure * moments["first"],
            "inverse": (inverse * np.exp(-estimate.log_typical)).sum(axis=0)
            if np.ndim(inverse)
            else nothing,
        }


def _counted_in(dtype: str, stats: SufficientStats) -> SufficientStats:
    """A likelihood without counts has a plain 0 for them."""
    is_array = isinstance(stats.counts, np.ndarray)
    return stats._replace(counts=np.asarray(stats.counts, dtype)) if is_array else stats
