"""Outliers that come in patches: a Markov field ties each entry's ω to its neighbours'.

The field has the factor exp(-α Σ|ln ω - ln ω′|) over cells that adjoin in the order of the samples
or of the features, which may be the pixels of an image. This is the one latent that must be kept.
The longer mode's rows hold it, a line each, and every worker holds all of those.

After Wang and Yeung (2013).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pmf_dask.kernels.latents import Law
from pmf_dask.kernels.layout import Array
from pmf_dask.models.algorithms import GIBBS
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.latents import Observer
from pmf_dask.models.inference.parts import ModelParts, Parts
from pmf_dask.models.inference.updates import BringsSteps, PartSteps
from pmf_dask.models.inference.warmup import Phase
from pmf_dask.models.likelihoods.base import FittedEntries, PseudoData
from pmf_dask.models.likelihoods.laplace import LaplaceGig
from pmf_dask.models.protocol import (
    EntryStep,
    Globals,
    Layout,
    Rows,
    Span,
    Step,
    Sums,
    keep_globals,
)


@dataclass(frozen=True)
class MarkovGig(LaplaceGig, BringsSteps):
    """The row array "field" has ω, or 0 where there is no entry or no draw yet."""

    holder: int  # the mode whose rows hold it
    image: tuple[int, int] | None  # the mode of pixels, and how many make a line
    coupling: float = 0.5  # α

    def steps(self, model: ModelParts) -> FieldSteps:
        return FieldSteps(model, self)

    def kept(self, rows: Rows, mode: int, span: Span, entries: NamedEntries) -> Array:
        own = np.repeat(np.arange(span.count), np.diff(entries.indptr))
        if mode == self.holder:
            return rows["field"][span.first + own, entries.cell]
        return rows["field"][entries.others[:, 0], span.position + own]

    def augment(self, fitted: FittedEntries, params: Globals) -> PseudoData:
        return self.given(fitted, fitted.tail)


@dataclass(frozen=True)
class FieldSteps(PartSteps):
    likelihood: MarkovGig

    def layout(self, layout: Layout) -> Layout:
        line = (self.model.view.shape[1 - self.likelihood.holder],)
        field = {"field": (line, np.dtype(self.model.numerics.dtype))}
        return layout._replace(arrays=layout.arrays | field, holds_every_row=True)

    def before_rows(self, number: int, phase: Phase) -> list[Step]:
        """Cells of one colour of a checkerboard are independent given those of the other."""
        holder, colours = self.likelihood.holder, () if phase.starting else (0, 1)
        return [EntryStep(holder, partial(self._move, colour), keep_globals) for colour in colours]

    def for_new_rows(self, model: Parts) -> Parts:
        """They have no place on the grid, and so no neighbours."""
        return model.with_view(likelihood=LaplaceGig())

    def _move(self, colour: int, params: Globals, key: np.uint64) -> _FieldUpdate:
        observer = Observer(self.model, self.likelihood.holder, GIBBS, params, key)
        return _FieldUpdate(self.likelihood, self.model.view.shape, colour, observer)


@dataclass(frozen=True)
class _FieldUpdate:
    """Metropolis: propose ω from its conditional without the field, and accept on the field."""

    likelihood: MarkovGig
    shape: tuple[int, ...]
    colour: int
    observer: Observer

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        return self.from_pieces(rows, span, self.piece(rows, span, entries))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        np.copyto(rows["field"][span.in_table], statistics, where=statistics > 0)
        return {}

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Array:
        """The span's lines, with the proposals that were accepted and zeros elsewhere."""
        likelihood, start = self.likelihood, span.first - span.position
        field = rows["field"][start : start + self.shape[likelihood.holder]]
        own = span.position + np.repeat(np.arange(span.count), np.diff(entries.indptr))
        chosen = sum(place for place, _, _ in self._axes(own, entries.cell)) % 2 == self.colour
        some = NamedEntries(
            np.append(0, np.cumsum(chosen))[entries.indptr],
            *(array[chosen] if len(array) else array for array in entries[1:]),
        )
        fitted, own = self.observer.see(likelihood, rows, span, some), own[chosen]
        assert fitted.draw
        new = fitted.draw(Law.LAPLACE_GIG_WEIGHT, np.sqrt(fitted.squares))
        logs, rise = np.log([new, np.where(fitted.tail > 0, fitted.tail, new)]), np.zeros(len(new))
        flat, at = field.reshape(-1), own * field.shape[1] + some.cell
        for place, size, stride in self._axes(own, some.cell):
            for step, exists in ((-stride, place > 0), (stride, place < size - 1)):
                beside = flat[at + step * exists] * exists
                distances = np.abs(logs - np.log(np.where(beside > 0, beside, 1)))
                rise += (beside > 0) * (distances[0] - distances[1])
        accepted = np.log(fitted.draw(Law.UNIFORM, new)) <= -likelihood.coupling * rise
        lines = np.zeros((span.count, field.shape[1]), field.dtype)
        lines[own - span.position, some.cell] = new * accepted
        return lines

    def _axes(self, own: Array, other: Array) -> Iterator[tuple[Array, int, int]]:
        """For each axis of the grid: the cells' places, its size, and its stride in the field."""
        likelihood = self.likelihood
        for mode, place, stride in (
            (likelihood.holder, own, self.shape[1 - likelihood.holder]),
            (1 - likelihood.holder, other, 1),
        ):
            if likelihood.image and mode == likelihood.image[0]:
                line = likelihood.image[1]
                yield place % line, line, stride
                yield place // line, self.shape[mode] // line, stride * line
            else:
                yield place, self.shape[mode], stride
