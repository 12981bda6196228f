"""The update of rows that differ in more than their entries: in latents, scales or prior means."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmf_dask.kernels.coordinate import CoordinateKernel, level_draws
from pmf_dask.kernels.layout import Array, Entries, padded, untile
from pmf_dask.kernels.random import subkey
from pmf_dask.kernels.row_kernel import (
    LOG_DETERMINANT,
    MISFIT,
    WEIGHT,
    RowKernel,
    RowProblem,
    record_parts,
)
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.latents import Latents, Observer
from pmf_dask.models.inference.parts import ModelParts
from pmf_dask.models.inference.rows import as_table, row_sums, unknowns_of, with_prior_sums
from pmf_dask.models.inference.solvers import (
    BlendedUpdate,
    ConditionalUpdate,
    StagedUpdate,
    piece_records,
)
from pmf_dask.models.likelihoods.base import Likelihood
from pmf_dask.models.protocol import Rows, Span, Sums
from pmf_dask.models.view import view_state

_RECORD_VALUES = 2**17  # summed at a time
_LEAST_VARIANCE = 1e-12  # of a row that is not taken as constant


@dataclass(frozen=True)
class LatentUpdate:
    """An update that expects Gaussian noise, given the likelihood's latents."""

    update: StagedUpdate | ConditionalUpdate
    observer: Observer
    likelihood: Likelihood | None

    def weigh(self, rows: Rows, span: Span, entries: NamedEntries) -> tuple[Entries, Latents]:
        return self.observer.weigh(self.likelihood, rows, span, entries)

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        weighed, latents = self.weigh(rows, span, entries)
        return self.update.block(rows, span, weighed) | _latent_sums(latents)

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        weighed, latents = self.weigh(rows, span, entries)
        return latents._asdict() | {"records": self.update.piece(rows, span, weighed)}

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        sums = self.update.from_pieces(rows, span, statistics["records"])
        return sums | _latent_sums(Latents.among(statistics))


class BatchLatentUpdate(LatentUpdate):
    """For SVI. Only the batch's entries get latents, and all other runs are left empty."""

    def weigh(self, rows: Rows, span: Span, entries: NamedEntries) -> tuple[Entries, Latents]:
        assert isinstance(self.update, ConditionalUpdate | BlendedUpdate)
        batch, counts = self.update.batch, np.diff(entries.indptr).reshape(-1, span.count)
        is_taken = np.zeros(counts.shape, bool)
        if isinstance(self.update, ConditionalUpdate):
            is_taken[:, batch.rows(span)] = True
        else:
            is_taken[slice(None) if batch.number is None else batch.number] = True
        kept, counts = np.flatnonzero(np.repeat(is_taken, counts.ravel())), counts * is_taken
        ends, parts = np.r_[0, counts.sum(axis=1).cumsum()], []
        for line in np.flatnonzero(is_taken.any(axis=1)).tolist() or [0]:
            at = kept[ends[line] : ends[line + 1]]
            taken = (own.take(at, 0) if len(own) else own for own in entries[1:])
            some = NamedEntries(np.r_[0, counts[line].cumsum()], *taken)
            parts.append(super().weigh(rows, span, some))
        _, *fields = map(np.concatenate, zip(*(weighed for weighed, _ in parts), strict=True))
        latents = Latents._make(map(sum, zip(*(own for _, own in parts), strict=True)))
        return Entries(np.r_[0, counts.cumsum()], *fields), latents


@dataclass(frozen=True)
class GeneralUpdate:
    """Gaussian rows under any likelihood, each with its own prior mean or scale if it has one."""

    kernel: RowKernel
    observer: Observer
    likelihood: Likelihood | None
    learn: bool  # whether the rows' scales move
    prior_precision: Array
    side_weights: Array
    base_energy: float  # the part of each row's energy that the kernel does not see

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        counts, plain = self.model.view.entry_cells(entries), Entries(*entries[:4])
        shifts, offsets = self._shifts(span, self._gather(entries), counts)
        levels = self.likelihood and self.likelihood.as_levels(self.observer.params)
        if levels and not self.model.context and self._is_by_coordinate(rows, plain):
            key = subkey(self.observer.key, "levels")
            draws = level_draws(plain, levels.between, levels.ends, key)
            totals = self._from_entries(rows, span, plain, shifts, counts, levels=draws)
            constant = draws.terms.sum() + levels.constant * len(entries.value)
            latents = Latents(constant, np.zeros(span.count), np.zeros(2))
        else:
            weighed, latents = self.observer.weigh(self.likelihood, rows, span, entries)
            totals = self._from_entries(rows, span, weighed, shifts, counts)
        return self._finish(rows, span, totals, counts, offsets, shifts, latents)

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        weighed, latents = self.observer.weigh(self.likelihood, rows, span, entries)
        return latents._asdict() | {
            "records": piece_records(self.kernel, weighed, as_table(rows, self._variational)),
            "counts": self.model.view.entry_cells(entries),
            "gathered": self._gather(entries),
        }

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        records, counts = np.asarray(statistics["records"], np.float64), statistics["counts"]
        shifts, offsets = self._shifts(span, statistics["gathered"], counts)
        totals = self._from_records(rows, span, records, shifts, counts)
        return self._finish(rows, span, totals, counts, offsets, shifts, Latents.among(statistics))

    @property
    def problem(self) -> RowProblem:
        return self.kernel.problem

    @property
    def model(self) -> ModelParts:
        return self.observer.model

    @property
    def _mode(self) -> int:
        return self.observer.mode

    @property
    def _variational(self) -> bool:
        return self.observer.algorithm.variational

    def _is_by_coordinate(self, rows: Rows, entries: Entries) -> bool:
        table = as_table(rows, self._variational)
        return isinstance(self.kernel, CoordinateKernel) and self.kernel.holds(entries, table)

    def _gather(self, entries: NamedEntries) -> Array:
        design = self.model.designs.get(self._mode)
        return design.gather(self.side_weights, entries) if design else np.empty((1, 0))

    def _shifts(self, span: Span, gathered: Array, counts: Array) -> tuple[Array | None, Array]:
        if design := self.model.designs.get(self._mode):
            offsets = design.offsets(self.side_weights, span, gathered, counts)
            return offsets @ self.prior_precision, offsets
        return None, np.empty(0)

    def _from_entries(
        self,
        rows: Rows,
        span: Span,
        entries: Entries,
        shifts: Array | None,
        counts: Array,
        **more: Any,
    ) -> Array:
        """Solve the rows, and return the kernel's totals for each."""
        table = as_table(rows, self._variational)
        return self.kernel.update(
            entries, span.first, span.position, table, shifts=shifts, by_row=True, **more
        )

    def _from_records(
        self, rows: Rows, span: Span, records: Array, shifts: Array | None, counts: Array
    ) -> Array:
        table = as_table(rows, self._variational)
        return self.kernel.solve(
            records, span.first, span.position, table, shifts=shifts, by_row=True
        )

    def _finish(
        self,
        rows: Rows,
        span: Span,
        totals: Array,
        counts: Array,
        offsets: Array,
        shifts: Array | None,
        latents: Latents,
    ) -> Sums:
        model, at, rank = self.model, span.in_table, self.problem.rank
        sums = _latent_sums(latents)
        if self._variational and self._mode in model.numerics.point_modes:
            rows["spread"][at] = rows["bias_variance"][at] = totals[:, LOG_DETERMINANT] = 0
        if design := model.designs.get(self._mode):
            unknowns = unknowns_of(rows, span, rank)[:, : offsets.shape[1]]
            sums |= design.sums(span, unknowns, offsets)
        # The misfit that `absorb` expects has the prior's energy without the rows' own offsets.
        pull = None if shifts is None else (shifts, unknowns)
        if self._mode in model.scaled_modes:
            if pull:
                totals[:, MISFIT] += 2 * np.einsum("nk,nk->n", *pull)
            counts = counts + model.view.absent_cells(self._mode)
            sums |= self._rescale(rows, span, totals, counts, latents.excess / rows["scale"][at])
        table = as_table(rows, self._variational)
        sums |= row_sums(table, at, rank, totals.sum(0))
        if pull and self._mode not in model.scaled_modes:
            sums["misfit"] += 2 * np.vdot(*pull)
        return (
            with_prior_sums(sums, rows, table, at, rank)
            if model.has_noise_scales(self._mode)
            else sums
        )

    def _rescale(self, rows: Rows, span: Span, totals: Array, counts: Array, excess: Array) -> Sums:
        """Update the scales, and apply them to the covariances and, in place, to the totals."""
        scales, at, size = self.model.scales, span.in_table, len(self.problem.shift)
        assert scales
        weight = self.problem.noise_precision * (totals[:, WEIGHT] + self.problem.base_weight)
        unseen = self.base_energy + weight * view_state(self.observer.params)["intercept_variance"]
        energy = np.maximum(totals[:, MISFIT] + unseen - excess, 0)
        scales = scales.given(self.observer.params, self._mode)
        sums = scales.update(rows, span, energy, counts, size, self.learn, self.problem.key)
        scale = rows["scale"][at]
        log_determinants = totals[:, LOG_DETERMINANT] - size * np.log(scale, dtype=np.float64)
        totals *= scale[:, None]
        totals[:, LOG_DETERMINANT] = log_determinants
        if self._variational:
            rows["spread"][at] /= scale[:, None]
            rows["bias_variance"][at] /= scale
        return sums | {"excess": (excess * scale).sum()}


@dataclass(frozen=True)
class NoiseScaleUpdate(GeneralUpdate):
    """For rows with a noise scale α, and a fixed scale β on their prior.

    The kernel knows only a scale on both, so it is given β, and the row's entries weigh α / β.
    """

    all_cells: Array  # the record of a row's cells as zeros, or zeros if absent cells are missing
    measures: bool  # whether it sets β from the variance of the row's entries

    def _is_by_coordinate(self, rows: Rows, entries: Entries) -> bool:
        return not self.measures and super()._is_by_coordinate(rows, entries)

    def _from_entries(
        self,
        rows: Rows,
        span: Span,
        entries: Entries,
        shifts: Array | None,
        counts: Array,
        **more: Any,
    ) -> Array:
        if not (self.model.view.absent_weight or self.measures):
            if self._is_by_coordinate(rows, entries):
                more["row_weights"] = _ratios(rows, span)
            else:
                weight = np.repeat(_ratios(rows, span), np.diff(entries.indptr))
                weight *= entries.weight if len(entries.weight) else 1
                entries = entries._replace(weight=weight)
            with _prior_scales_in_place(rows, span):
                return super()._from_entries(rows, span, entries, shifts, counts, **more)
        table = as_table(rows, self._variational)
        at_once, totals = max(_RECORD_VALUES // len(self.all_cells), 8), [np.empty((0, 4))]
        for start in range(0, span.count, at_once):
            some = entries._replace(indptr=entries.indptr[start : start + at_once + 1])
            records = self.kernel.accumulate(some, table, exact=True)
            own = Span(span.first + start, span.position + start, len(records))
            here = slice(start, start + at_once)
            shifted = None if shifts is None else shifts[here]
            totals.append(self._from_records(rows, own, records, shifted, counts[here]))
        return np.vstack(totals)

    def _from_records(
        self, rows: Rows, span: Span, records: Array, shifts: Array | None, counts: Array
    ) -> Array:
        records, rank = records + self.all_cells, self.problem.rank
        if self.measures:
            counts = counts + self.model.view.absent_cells(self._mode)
            *_, weight, total, squares = record_parts(records, rank)
            scatter = squares - total**2 / np.maximum(weight, 1e-300)
            varies = (counts > 1) & (scatter > 1e-6 * squares + _LEAST_VARIANCE * counts)
            scales = np.divide(counts - 1, scatter, np.ones(span.count), where=varies)
            rows["prior_scale"][span.in_table] = scales
        records *= _ratios(rows, span)[:, None]
        with _prior_scales_in_place(rows, span):
            return super()._from_records(rows, span, records, shifts, counts)

    def _rescale(self, rows: Rows, span: Span, totals: Array, counts: Array, excess: Array) -> Sums:
        """The prior's energy is taken out of the totals while the scales move."""
        at, problem = span.in_table, self.problem
        size, prior_scale = len(problem.shift), rows["prior_scale"][at].astype(np.float64)
        own = unknowns_of(rows, span, problem.rank)[:, :size]
        of_prior = ((own @ problem.precision - 2 * problem.shift) * own).sum(axis=1)
        log_determinants = totals[:, LOG_DETERMINANT] - size * np.log(prior_scale)
        unsure = self._covariance_energy(rows, span) - size if self._variational else 0.0
        totals[:, MISFIT] -= of_prior + unsure / prior_scale
        if self._variational:
            rows["spread"][at] /= prior_scale[:, None]
            rows["bias_variance"][at] /= prior_scale
        totals /= _ratios(rows, span)[:, None]
        sums = move_noise_scales(self.observer, self.learn, rows, span, totals, counts, excess)
        totals[:, MISFIT] += prior_scale * of_prior + unsure
        totals[:, LOG_DETERMINANT] = log_determinants
        sums["scale_penalty"] -= size * sums["log_prior_scales"] / 2
        return sums

    def _covariance_energy(self, rows: Rows, span: Span) -> Array:
        """tr ΛC for each row."""
        rank, covariance = self.problem.rank, rows["spread"][span.in_table]
        precision = self.prior_precision[:rank, :rank]
        if covariance.shape[1] == padded(rank):
            energy = covariance[:, :rank] @ np.diag(precision)
        else:
            energy = np.einsum("nab,ab->n", untile(covariance, rank), precision)
        return (
            energy + rows["bias_variance"][span.in_table] * self.prior_precision[rank:, rank:].sum()
        )


def move_noise_scales(
    observer: Observer,
    learn: bool,
    rows: Rows,
    span: Span,
    totals: Array,
    counts: Array,
    excess: Array,
) -> Sums:
    """`totals` and `excess` are of each row without its scale. The totals get the new one."""
    scales, state = observer.model.scales, view_state(observer.params)
    assert scales
    unseen = state["noise"]["mean"] * state["intercept_variance"]
    energy = np.maximum(totals[:, MISFIT] + unseen * totals[:, WEIGHT] - excess, 0)
    key = observer.algorithm.key(observer.key)
    sums = scales.given(observer.params, observer.mode).update_noise(
        rows, span, energy, counts, learn, key
    )
    totals *= rows["scale"][span.in_table, None]
    return sums | {"excess": excess @ rows["scale"][span.in_table]}


def _ratios(rows: Rows, span: Span) -> Array:
    return rows["scale"][span.in_table] / rows["prior_scale"][span.in_table]


@contextmanager
def _prior_scales_in_place(rows: Rows, span: Span) -> Iterator[None]:
    """Only the span's own scales give way to β. Those of other modes still weigh its entries."""
    own = rows["scale"][span.in_table]
    kept, own[:] = own.copy(), rows["prior_scale"][span.in_table]
    try:
        yield
    finally:
        own[:] = kept


def _latent_sums(latents: Latents) -> Sums:
    return {"constant": latents.constant, "gross": latents.gross, "excess": latents.excess.sum()}
