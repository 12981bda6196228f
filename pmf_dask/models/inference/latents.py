"""A likelihood at work on blocks: before a mode's update, and in the pass that it learns from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pmf_dask.kernels.fitted import fitted_moments
from pmf_dask.kernels.latents import Law, draw_latents
from pmf_dask.kernels.layout import Array, Entries
from pmf_dask.kernels.random import subkey
from pmf_dask.models.algorithms import Algorithm
from pmf_dask.models.entries import NamedEntries, row_totals
from pmf_dask.models.inference.lift import for_structure
from pmf_dask.models.inference.parts import ModelParts
from pmf_dask.models.inference.rows import as_table
from pmf_dask.models.likelihoods.base import (
    STATE,
    FeatureLikelihood,
    FittedEntries,
    LearnedLikelihood,
    Likelihood,
    UpdateContext,
    total,
)
from pmf_dask.models.protocol import EntryStep, EntryUpdate, Globals, Rows, Span, Sums
from pmf_dask.models.view import squared_error


class Latents(NamedTuple):
    """What a block's latents mean beyond the entries' weights and values."""

    constant: float  # what they add to the log likelihood, whatever the rows
    excess: Array  # for each row: its weighted squares as the kernel sums them, less as τ sees them
    gross: Array  # the count of the entries behind that, and their squares in units of the noise

    @classmethod
    def among(cls, statistics: Sums) -> Latents:
        return cls._make(statistics[name] for name in cls._fields)


@dataclass(frozen=True)
class Observer:
    """Looks at the blocks of one mode, under fixed global values."""

    model: ModelParts
    mode: int
    algorithm: Algorithm
    params: Globals
    key: np.uint64

    def see(
        self,
        likelihood: Likelihood | None,
        rows: Rows,
        span: Span,
        entries: NamedEntries,
        context: tuple[Array, Array] | None = None,
    ) -> FittedEntries:
        """`context` saves looking up the entries' effects again."""
        params, tail = self.params, np.empty(0)
        table = as_table(rows, self.algorithm.variational)
        signal, variance = fitted_moments(Entries(*entries[:4]), span.first, table)
        signal += float(params["intercept"])
        variance += float(params["intercept_variance"])
        if context := context or self._context(entries):
            signal += context[0]
            variance += context[1] if self.algorithm.variational else 0

        def draw(kind: Law, given: Array) -> Array:
            key = subkey(self.key, kind.name)
            return draw_latents(kind, given, key, span.position, entries.indptr, entries.cell)

        if likelihood and likelihood.tail_name:
            tail = self._of_entries(rows["tail"], self.model.view.features, span, entries)
        elif likelihood:
            tail = likelihood.kept(rows, self.mode, span, entries)
        return FittedEntries(
            entries.value,
            signal,
            variance if self.algorithm.variational else 0.0,
            self._precision(rows, span, entries),
            tail,
            draw if self.algorithm.samples else None,
        )

    def weigh(
        self, likelihood: Likelihood | None, rows: Rows, span: Span, entries: NamedEntries
    ) -> tuple[Entries, Latents]:
        """The entries as Gaussian observations of all but their context."""
        context = self._context(entries)
        weighed, latents = Entries(*entries[:4]), Latents(0.0, np.zeros(span.count), np.zeros(2))
        if likelihood:
            fitted = self.see(likelihood, rows, span, entries, context)
            weighed, latents = self._augmented(likelihood, fitted, span, entries)
        if context is None:
            return weighed, latents
        if self.algorithm.variational:
            unsure = self._precision(rows, span, entries) * context[1]
            unsure = unsure * weighed.weight if len(weighed.weight) else unsure
            latents = latents._replace(excess=latents.excess - row_totals(entries.indptr, unsure))
        return weighed._replace(value=weighed.value - context[0]), latents

    def _context(self, entries: NamedEntries) -> tuple[Array, Array] | None:
        effects = self.model.context
        return effects.at(self.params, entries.context) if effects else None

    def _precision(self, rows: Rows, span: Span, entries: NamedEntries) -> Any:
        precision: Any = float(self.params["noise"]["mean"])
        scaled = self.model.scaled_modes
        if scaled and not self.model.view.is_cp:  # a lift has the product of the other modes'
            scaled = (self.mode, int(self.mode == 0))
        for mode in scaled:
            precision = precision * self._of_entries(rows["scale"], mode, span, entries)
        return precision

    def _of_entries(self, array: Array, mode: int, span: Span, entries: NamedEntries) -> Array:
        if mode == self.mode:
            return np.repeat(array[span.in_table], np.diff(entries.indptr), axis=0)
        column = mode - (mode > self.mode) if self.model.view.is_cp else 0  # a lift has one
        return array.take(entries.others[:, column], axis=0)

    def _augmented(
        self, likelihood: Likelihood, fitted: FittedEntries, span: Span, entries: NamedEntries
    ) -> tuple[Entries, Latents]:
        weight, bound, residual, gross, variance = likelihood.augment(fitted, self.params)
        if residual is None:
            value, energy = entries.value, fitted.squares
        else:
            value = fitted.signal + residual
            energy = fitted.precision * (residual**2 + fitted.variance)
        energy = energy if weight is None else weight * energy
        excess, gross_sums = np.zeros(span.count), np.zeros(2)
        if gross is not None and len(gross):
            row = np.searchsorted(entries.indptr, gross, side="right") - 1
            excess += np.bincount(row, energy[gross] - 1, span.count)
            gross_sums[:] = len(gross), fitted.squares[gross].sum(dtype=np.float64)
        if variance is not None:
            excess -= row_totals(entries.indptr, fitted.precision * variance)
        latents = Latents(bound + (total(energy) - excess.sum()) / 2, excess, gross_sums)
        weight = entries.weight if weight is None else weight
        return Entries(entries.indptr, entries.others, value, weight), latents


def learning_step(
    model: ModelParts, likelihood: LearnedLikelihood[Any], algorithm: Algorithm, warms_up: bool
) -> EntryStep:
    """Fresh latents, and then the likelihood's parameters given those."""

    def prepare(params: Globals, key: np.uint64) -> EntryUpdate:
        tally = _Tally(likelihood, Observer(model, model.view.features, algorithm, params, key))
        return for_structure(tally, model, model.view.features, params, algorithm)

    def finish(params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        prior = model.view.noise.prior if model.view.noise.known is None else None
        context = UpdateContext(model.view.cells, params["noise"], prior, algorithm, rng, warms_up)
        state, noise, gain = likelihood.update(likelihood.state(params), sums["tally"], context)
        if isinstance(likelihood, FeatureLikelihood):
            gain += sums["gain"]
            typical = sums["parameters"] / model.view.shape[model.view.features]
            state = state | {"penalty": state["penalty"] + sums["penalty"], "typical": typical}
        bound = float(sums["tally"][0] + gain)
        # The squared error stays, since a core's update goes on from it.
        rest = 2 * bound + noise["mean"] * squared_error(params)
        return params | {STATE: state, "noise": noise, "log_weights": rest}

    return EntryStep(model.view.features, prepare, finish)


@dataclass(frozen=True)
class _Tally:
    likelihood: LearnedLikelihood[Any]
    observer: Observer

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        return self.from_pieces(rows, span, self.piece(rows, span, entries))

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        sums, each = self.likelihood.statistics(
            self.observer.see(self.likelihood, rows, span, entries), self.observer.params
        )
        by_row = np.zeros(span.count) if each is None else row_totals(entries.indptr, each)
        return {"tally": sums, "by_row": by_row, "counts": np.diff(entries.indptr)}

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        sums, by_row, counts = statistics["tally"], statistics["by_row"], statistics["counts"]
        if not isinstance(self.likelihood, FeatureLikelihood):
            return {"tally": sums}
        key = self.observer.algorithm.key(subkey(self.observer.key, "tails"))
        old = rows["tail"][span.in_table].astype(np.float64)
        new, gain, penalty = self.likelihood.move_tails(old, by_row, counts, key, span.position)
        rows["tail"][span.in_table] = new
        parameters = total(self.likelihood.parameters(new))
        return {"tally": sums, "gain": gain, "penalty": penalty, "parameters": parameters}
