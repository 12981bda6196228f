"""The updates of context effects: one pass over the entries for each group."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models import gamma
from pmf_dask.models.algorithms import Algorithm
from pmf_dask.models.context import (
    EFFECT,
    EFFECT_VARIANCE,
    NEW_SD,
    ContextEffects,
    GroupState,
    group_slot,
)
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.latents import Observer
from pmf_dask.models.inference.updates import PartSteps
from pmf_dask.models.inference.warmup import Phase
from pmf_dask.models.likelihoods.base import Likelihood
from pmf_dask.models.priors.base import LOG_2PI
from pmf_dask.models.protocol import EntryStep, Globals, GlobalStep, Layout, Rows, Span, Step, Sums
from pmf_dask.models.view import squared_error, view_state

_FIRST_PRECISION = 15.0  # effects that start small take many sweeps to grow
_LEVEL_BYTES = 64  # of a group's sums and state, where they are added up


@dataclass(frozen=True)
class ContextSteps(PartSteps):
    effects: ContextEffects

    def layout(self, layout: Layout) -> Layout:
        held = layout.constant_bytes + _LEVEL_BYTES * sum(self.effects.levels)
        return layout._replace(constant_bytes=held)

    def start(self) -> list[Step]:
        return [GlobalStep(partial(self._blank, {}))]

    def warm_start(self, old: Globals) -> list[Step]:
        """Levels differ between data sets. Given the rows, one sweep finds their effects again."""
        return [GlobalStep(partial(self._blank, old))]

    def after_rows(self, phase: Phase) -> list[Step]:
        return [
            EntryStep(
                0,
                partial(self._tally, phase, group),
                partial(self._move, phase, group),
                writes=False,
            )
            for group, levels in enumerate(self.effects.levels)
            if levels
        ]

    def report(self, params: Globals, whole: dict[str, Any], modes: list[dict[str, Any]]) -> None:
        states, scale = self.effects.states(params), self.model.view.scale
        whole[EFFECT] = scale * np.concatenate([own["effect"][:-1] for own in states])
        new = np.sqrt([own["precision"]["inverse_mean"] for own in states])
        whole[NEW_SD] = scale * new * np.sign(self.effects.levels)
        if self.model.algorithm.variational:
            variances = [own["variance"][:-1] for own in states]
            whole[EFFECT_VARIANCE] = scale**2 * np.concatenate(variances)

    def _blank(self, old: Globals, params: Globals, rng: np.random.Generator) -> Globals:
        model = self.model
        for group, levels in enumerate(self.effects.levels):
            zeros, before = np.zeros(levels + 1, model.numerics.dtype), group_slot(group).get(old)
            state: GroupState = {
                "effect": zeros,
                "variance": zeros if model.algorithm.variational else zeros[:0],
                "precision": gamma.fixed(
                    before["precision"]["mean"] if before else _FIRST_PRECISION
                ),
                "penalty": 0.0,
            }
            params = group_slot(group).put(params, state)
        return params

    def _tally(self, phase: Phase, group: int, params: Globals, key: np.uint64) -> _Tally:
        own = self.model.view.likelihood
        return _Tally(
            Observer(self.model, 0, phase.algorithm, params, key),
            own.for_warmup if own and phase.starting else own,
            group,
            self.effects.levels[group] + 1,
        )

    def _move(
        self, phase: Phase, group: int, params: Globals, sums: Sums, rng: np.random.Generator
    ) -> Globals:
        old, algorithm = group_slot(group).of(params), phase.algorithm
        weight, pull = totals = np.zeros((2, len(old["effect"])))
        for first, some in sums["levels"]:
            totals[:, first] += some
        variance = 1 / (weight + old["precision"]["mean"])
        effect = variance * (pull + weight * old["effect"])
        if algorithm.samples:
            effect += np.sqrt(variance) * rng.standard_normal(len(effect))
        new = self._state(effect[:-1], variance[:-1], old, algorithm, phase.learn, rng)
        step = new["effect"] - old["effect"].astype(np.float64)
        gain = step @ (pull - weight * step / 2)
        if len(old["variance"]):
            gain -= weight @ (new["variance"] - old["variance"]) / 2
        noise, params = view_state(params)["noise"]["mean"], group_slot(group).put(params, new)
        if self.model.view.likelihood:  # as in `learning_step`
            rest = 2 * (sums["bound"] + gain) + noise * squared_error(params)
            return params | {"log_weights": float(rest)}
        return params | {"squared_error": float(params["squared_error"] - 2 * gain / noise)}

    def _state(
        self,
        effect: Array,
        variance: Array,
        old: GroupState,
        algorithm: Algorithm,
        learn: bool,
        rng: np.random.Generator,
    ) -> GroupState:
        squares = effect @ effect + variance.sum() * algorithm.variational
        precision = old["precision"]
        if learn:
            precision = algorithm.precision(self.effects.prior, len(effect), squares, rng)
        penalty = precision["mean"] * squares + len(effect) * (LOG_2PI - precision["log_mean"])
        if algorithm.variational:
            penalty -= (np.log(variance) + 1 + LOG_2PI).sum()
        stored = np.pad([effect, variance * algorithm.variational], [(0, 0), (0, 1)])
        stored = stored.astype(old["effect"].dtype)
        return {
            "effect": stored[0].copy(),
            "variance": stored[1, : len(old["variance"])].copy(),
            "precision": precision,
            "penalty": float(penalty / 2 + precision["penalty"]),
        }


@dataclass(frozen=True)
class _Tally:
    """For each level, the precision of its entries, and their residuals weighted by it."""

    observer: Observer
    likelihood: Likelihood | None
    group: int
    size: int

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        return self.from_pieces(rows, span, self.piece(rows, span, entries))

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Array:
        fitted = self.observer.see(self.likelihood, rows, span, entries)
        weight, residual, bound = entries.weight if len(entries.weight) else None, None, 0.0
        if self.likelihood:
            weight, bound, residual, *_ = self.likelihood.augment(fitted, self.observer.params)
        precision = np.broadcast_to(fitted.precision, len(fitted.value))
        precision = precision if weight is None else precision * weight
        pull = precision * (fitted.residual if residual is None else residual)
        level = entries.context[:, self.group].astype(np.intp) % self.size
        by_level = (np.bincount(level, own, self.size) for own in (precision, pull))
        return np.concatenate([[bound], *by_level])

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        totals = statistics[1:].reshape(2, -1)
        present = np.flatnonzero(totals[0])
        return {"bound": statistics[0], "levels": [(present, totals[:, present])]}
