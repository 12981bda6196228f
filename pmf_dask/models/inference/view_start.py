"""The first state of a model of several views: at random, from an earlier run, or for fold-in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from pmf_dask.kernels.layout import Array, tile
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.rows import keyed_normals, moment_sums
from pmf_dask.models.inference.start import first_globals
from pmf_dask.models.inference.view_updates import IS_WARM, of_view, presence, view_sums
from pmf_dask.models.inference.views import ViewModel, ViewParts
from pmf_dask.models.likelihoods.base import STATE
from pmf_dask.models.priors.base import isotropic_state, sums_slot
from pmf_dask.models.priors.scales import shape_slot
from pmf_dask.models.protocol import (
    EntryStep,
    Globals,
    GlobalStep,
    Rows,
    RowStep,
    Span,
    Step,
    Sums,
    keep_globals,
)

CENTRE, UNIT = "centre", "unit"  # row arrays: how each feature of a table is standardized
_TENSOR_MEAN = 0.5  # through it, what two modes do together shows as in a matrix


def first_steps(model: ViewParts) -> list[Step]:
    """Scores are random. Loadings are zero, since theirs is the first update."""
    modes = range(len(model.shape))
    steps: list[Step] = [GlobalStep(partial(_first_globals, model))]
    steps += [RowStep(mode, partial(_first_rows, model, mode), keep_globals) for mode in modes]
    return steps + [counting_step(model, mode) for mode in modes]


def warm_steps(model: ViewParts, old: Globals) -> list[Step]:
    steps: list[Step] = [GlobalStep(partial(_take_over, model, old))]
    for own in model.views:
        steps += unit_steps(own, own.units) + weight_steps(own, old)
    return steps + [counting_step(model, mode) for mode in range(len(model.shape))]


def _first_globals(model: ViewParts, params: Globals, rng: np.random.Generator) -> Globals:
    for own in model.views:
        state = first_globals(own.model, {}, rng)
        for mode in own.model.modes:
            variance = 1 / model.rank if mode == own.view.loadings else 1.0
            state[own.model.factor_prior(mode).name] = isotropic_state(model.rank, variance)
        params = own.slot.put(params, state)
    return params


def _take_over(
    model: ViewParts, old: Globals, params: Globals, rng: np.random.Generator
) -> Globals:
    for own in model.views:
        before, likelihood = own.slot.of(old), own.view.likelihood
        names = ["intercept", shape_slot(own.view.features).key]
        names += ["noise"] * (own.view.noise.known is None) + [p.name for p in own.model.priors]
        names += [STATE] * bool(likelihood and likelihood.takes_over(before))
        kept = {name: before[name] for name in names if name in before}
        params = own.slot.put(params, own.slot.of(params) | kept)
    return IS_WARM.put(params, True)


def _first_rows(
    model: ViewParts, mode: int, params: Globals, key: np.uint64, rows: Rows, span: Span
) -> Sums:
    at, views = span.in_table, model.views_of(mode)
    if mode in model.scores:
        is_tensor = any(len(own.modes) - own.view.has_weights > 2 for own, _ in views)
        rows["mean"][at, : model.rank] = (
            keyed_normals(key, span, model.rank) + _TENSOR_MEAN * is_tensor
        )
    elif views[0][0].view.has_weights:
        rows["mean"][at, : model.rank] = model.rank**-0.5
    elif (units := views[0][0].units) is not None:
        rows[CENTRE][at], rows[UNIT][at] = units[:, span.position : span.position + span.count]
    return {}


def unit_steps(own: ViewModel, units: Array | None) -> list[Step]:
    """Bring a table's features to these units, or without any to those of the whole view."""

    def convert(params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
        at, mine = span.in_table, own.rows(rows)
        part = slice(span.position, span.position + span.count)
        centre, unit = (0.0, 1.0) if units is None else units[:, part]
        ratio = np.where(rows[UNIT][at] > 0, rows[UNIT][at] / unit, 1.0)
        mine["bias"][at] = ratio * mine["bias"][at] + (rows[CENTRE][at] - centre) / (
            own.view.scale * unit
        )
        mine["mean"][at] *= ratio[:, None]
        mine["scale"][at] /= ratio**2
        if "spread" in mine:
            mine["spread"][at] *= ratio[:, None] ** 2
            mine["bias_variance"][at] *= ratio**2
        rows[CENTRE][at], rows[UNIT][at] = centre, unit
        return {}

    return [RowStep(own.modes[own.view.loadings], convert, keep_globals)] * own.is_table


def weights_in(own: ViewModel, params: Globals) -> tuple[Array, Array]:
    """The mean and covariance of a view's weights. They are one row, so its sums tell them."""
    sums = sums_slot(own.view.loadings).of(own.slot.of(params))
    mean = sums["first"][:-1]
    return mean, sums["second"][:-1, :-1] - np.outer(mean, mean)


def weight_steps(own: ViewModel, source: Globals | None = None) -> list[Step]:
    """Put the row of weights in place, from these global values or else the present ones."""

    def restore(params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
        (mean, covariance), at = weights_in(own, source or params), span.in_table
        rows["mean"][at, : len(mean)], own.rows(rows)["scale"][at] = mean, 1
        if "spread" in rows:
            rows["spread"][at] = tile(covariance)
        return {}

    return [RowStep(own.modes[-1], restore, keep_globals)] * own.view.has_weights


def counting_step(model: ViewParts, mode: int, keeps_sums: bool = True) -> EntryStep:
    """Find which of a mode's rows each view has, and sum their moments."""

    def finish(params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        for own, local in model.views_of(mode):
            state = sums_slot(local).put(own.slot.of(params), view_sums(own, sums))
            params = own.slot.put(params, state)
        return params

    return EntryStep(mode, lambda *_: _Count(model, mode), finish if keeps_sums else keep_globals)


@dataclass(frozen=True)
class _Count:
    model: ViewParts
    mode: int

    def block(self, rows: Rows, span: Span, entries: list[NamedEntries]) -> Sums:
        return self.from_pieces(rows, span, self.piece(rows, span, entries))

    def piece(self, rows: Rows, span: Span, entries: list[NamedEntries]) -> Array:
        pairs = zip(self.model.views_of(self.mode), entries, strict=True)
        return np.array([own.view.trained_entries(found) for (own, _), found in pairs])

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        sums: Sums = {}
        for (own, local), counts in zip(self.model.views_of(self.mode), statistics, strict=True):
            mine, present = own.rows(rows), presence(own, local, counts)
            scale = mine["scale"][span.in_table]
            scale[:] = np.where(scale > 0, scale, 1) * present
            found = moment_sums(mine, span, self.model.rank)
            sums |= of_view(own, found | {"present": float(present.sum())})
        return sums
