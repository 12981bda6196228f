"""The update of a mode from every view that has it.

The views' records add up to the conditional of a row's factors. Given those, each record also gives
that view's bias, noise scale and residuals, so one pass over the entries serves all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from pmf_dask.kernels.gaussian import CholeskyKernel
from pmf_dask.kernels.layout import Array, padded, tile, tiled_size, untile
from pmf_dask.kernels.random import subkey
from pmf_dask.kernels.row_kernel import (
    LOG_DETERMINANT,
    RowProblem,
    Table,
    as_record,
    record_parts,
    record_size,
)
from pmf_dask.models.algorithms import Algorithm
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.dense import DenseEntries
from pmf_dask.models.inference.imputing import EXPECTED, MOMENTS, NORMALS, imputing_moments
from pmf_dask.models.inference.latents import Observer
from pmf_dask.models.inference.rows import as_table, keyed_normals, moment_sums
from pmf_dask.models.inference.updates import ModeUpdate, no_cells, zero_row
from pmf_dask.models.inference.views import CELLS, ViewModel, ViewParts
from pmf_dask.models.priors.base import sums_slot
from pmf_dask.models.priors.student import CONSTANT, SQUARES, SparseLoadings
from pmf_dask.models.protocol import (
    EntryStep,
    EntryUpdate,
    Globals,
    Rows,
    Slot,
    Span,
    Sums,
    add_sums,
)
from pmf_dask.models.view import view_state

IS_WARM = Slot[bool]("is warm")  # the rows came from an earlier run, so nothing need be held
SECONDS = "weighted_seconds"  # of loadings: Σ t_k⟨wwᵀ⟩, tiled, for each component k
FOURTHS = "fourths"  # of loadings: Σ⟨w²⟩² for each component
_RECORD_VALUES = 2**17  # summed at a time
SCRATCH_BYTES = 8 * _RECORD_VALUES  # for one copy of those


@dataclass(frozen=True)
class ViewsUpdate:
    """One mode's rows, and then each of its views' intercept, noise and priors."""

    model: ViewParts
    mode: int
    algorithm: Algorithm
    starting: bool = False  # the noise and the priors are held, and all views count alike
    relaxation: float = 0.0
    turns: bool = False  # a change of basis follows

    @property
    def step(self) -> EntryStep:
        return EntryStep(self.mode, self.prepare, self.finish)

    def learns(self, params: Globals) -> bool:
        return not self.starting or bool(IS_WARM.get(params))

    def prepare(self, params: Globals, key: np.uint64) -> _Rows:
        views, learn = self.model.views_of(self.mode), self.learns(params)
        least = min(own.view.entry_count for own, _ in views)
        return _Rows(
            self,
            [
                _View.of(own, mode, self.algorithm, own.slot.of(params), subkey(key, own.slot.key))
                for own, mode in views
            ],
            [1.0 if learn else least / own.view.entry_count for own, _ in views],
            learn,
            key,
        )

    def finish(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        learn = self.learns(params)
        for own, mode in self.model.views_of(self.mode):
            params = own.slot.put(params, _absorbed(own, mode, own.slot.of(params), sums))
            update = ModeUpdate(own.counted(params), mode, self.algorithm, learn)
            params = own.slot.put(params, update.move_globals(own.slot.of(params), rng))
        return params


def view_sums(own: ViewModel, sums: Sums) -> Sums:
    """One view's, out of those of a step."""
    parts = ((name.partition(" "), value) for name, value in sums.items())
    return {name: value for (view, _, name), value in parts if view == str(own.number)}


def of_view(own: ViewModel, sums: Sums) -> Sums:
    """The inverse."""
    return {f"{own.number} {name}": value for name, value in sums.items()}


def _absorbed(own: ViewModel, mode: int, state: Globals, sums: Sums) -> Globals:
    sums = view_sums(own, sums)
    names = ("total_weight", "squared_error", "residual", "log_weights", CELLS.key)
    return sums_slot(mode).put(state, sums) | {name: sums[name] for name in names}


class _Statistics(NamedTuple):
    """Of one view, a line for each row. Those of the pieces of a row add up."""

    record: Array
    entries: Array  # that are trained on
    cells: Array  # what its entries add to the cells of a row without any
    excess: Array


@dataclass(frozen=True)
class _View:
    """One view's part in an update, under fixed global values."""

    own: ViewModel
    observer: Observer
    kernel: CholeskyKernel
    all_cells: Array | None  # the record of a row's cells as zeros
    absent_cells: float

    @classmethod
    def of(
        cls, own: ViewModel, mode: int, algorithm: Algorithm, state: Globals, key: np.uint64
    ) -> _View:
        view, rank, noise = own.view, own.model.rank, view_state(state)["noise"]["mean"]
        zeros, all_cells, cells = no_cells(rank), None, 0.0
        if view.absent_weight:
            all_cells = as_record(*(zeros := zero_row(view.structure, state, mode)))
        if view.absent_weight and not view.is_complete:
            others = view.structure.others(mode)
            cells = math.prod(sums_slot(other).of(state)["present"] for other in others)
        # The kernel only sums. It needs a likely conditional to tell whether float32 will do.
        conditional = np.eye(rank) + noise * zeros.gram[:-1, :-1], noise * zeros.linear[:-1]
        problem = RowProblem(*conditional, rank, noise, state["intercept"], view.absent_weight)
        observer = Observer(own.model, mode, algorithm, state, key)
        return cls(own, observer, CholeskyKernel(problem), all_cells, cells)

    @property
    def noise(self) -> float:
        return self.kernel.problem.noise_precision

    def statistics(
        self, rows: Rows, span: Span, entries: Any
    ) -> tuple[Callable[[slice], _Statistics], float]:
        """What gives them for some of a block's rows, and the latents' constant."""
        view, mine, problem = self.own.view, self.own.rows(rows), self.kernel.problem
        table, design = as_table(mine, self.observer.algorithm.variational), None
        weighed, latents = self.observer.weigh(view.likelihood, mine, span, entries)
        trained = view.trained_entries(entries)
        cells = trained if view.is_complete else view.entry_cells(entries)
        if isinstance(entries, DenseEntries):
            design = entries.design(table, problem.rank, problem.intercept, self.noise)

        def of_rows(some: slice) -> _Statistics:
            own = weighed._replace(indptr=weighed.indptr[some.start : some.stop + 1])
            if design is None:
                records = self.kernel.accumulate(own, table)
            else:
                records = self.kernel.summed_in(design.dtype, own, table)
                entries.add_to(record_parts(records, problem.rank), some, design)
            return _Statistics(records, trained[some], cells[some], latents.excess[some])

        return of_rows, latents.constant


def presence(own: ViewModel, mode: int, entries: Array) -> Array:
    """Among zeros or in a table, a row without entries is missing, unless it is of loadings."""
    if own.is_table and mode != own.view.loadings:
        return entries > 0
    are_zeros = mode == own.view.loadings and not own.view.is_complete
    return (entries > 0) | (are_zeros or not own.view.absent_weight)


@dataclass(frozen=True)
class _Rows:
    update: ViewsUpdate
    views: list[_View]
    shares: list[float]  # with which each view's evidence counts
    learn: bool
    key: np.uint64

    def block(self, rows: Rows, span: Span, entries: list[NamedEntries]) -> Sums:
        pairs = zip(self.views, entries, strict=True)
        each, constants = zip(*(own.statistics(rows, span, e) for own, e in pairs), strict=True)
        at_once, parts = max(_RECORD_VALUES // record_size(self.update.model.rank), 8), []
        for start in range(0, span.count, at_once):
            some = slice(start, min(start + at_once, span.count))
            own_span = Span(span.first + start, span.position + start, some.stop - start)
            parts.append(self._solve(rows, own_span, [of_rows(some) for of_rows in each]))
        return self._with(reduce(add_sums, parts), list(constants))

    def piece(self, rows: Rows, span: Span, entries: list[NamedEntries]) -> Array:
        lines = []
        for view, own in zip(self.views, entries, strict=True):
            of_rows, constant = view.statistics(rows, span, own)
            record, *scalars = of_rows(slice(0, 1))
            lines.append(np.concatenate([[constant], *scalars, record[0]]))
        return np.array(lines)

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        each = [_Statistics(line[None, 4:], *line[1:4, None]) for line in statistics]
        return self._with(self._solve(rows, span, each), list(statistics[:, 0]))

    def _with(self, sums: Sums, constants: list[float]) -> Sums:
        for view, constant in zip(self.views, constants, strict=True):
            sums = sums | of_view(view.own, {"log_weights": 2 * constant})
        return sums

    def _solve(self, rows: Rows, span: Span, statistics: list[_Statistics]) -> Sums:
        at, rank, each = span.in_table, self.update.model.rank, []
        for view, share, own in zip(self.views, self.shares, statistics, strict=True):
            mine = view.own.rows(rows)
            present = presence(view.own, view.observer.mode, own.entries)
            if view.all_cells is not None:
                np.add(own.record, view.all_cells, out=own.record)[~present] = 0
            weighed = own.record * (share * view.noise * mine["scale"][at])[:, None]
            parts = record_parts(weighed, rank)
            parts.linear[:] -= mine["bias"][at, None] * parts.design
            each.append(weighed)
        total = reduce(np.add, each)
        weights, of_prior = self._add_prior(rows, span, total)
        log_determinant = self._solve_factors(rows, span, total)
        seconds = _seconds(rows, at, rank, self.update.algorithm.variational)
        if weights is not None:
            of_prior[SQUARES] = np.einsum("nk,nk->k", weights, seconds[:, _diagonal(rank)])
            of_prior[FOURTHS] = np.square(seconds[:, _diagonal(rank)]).sum(axis=0)
            of_prior |= {SECONDS: weights.T @ seconds} if self.update.turns else {}
        sums = self._for_imputing(rows, span, statistics, total, each, seconds)
        seconds *= _copies(rank)
        for view, own in zip(self.views, statistics, strict=True):
            found = self._rest_of_view(view, view.own.rows(rows), span, own, seconds) | of_prior
            found["log_determinant"] += log_determinant
            found["factor_log_determinant"] = log_determinant
            sums |= of_view(view.own, found)
        return sums

    def _for_imputing(
        self,
        rows: Rows,
        span: Span,
        statistics: list[_Statistics],
        total: Array,
        each: list[Array],
        seconds: Array,
    ) -> Sums:
        """`total` is the sum of the prior and of `each` view's records."""
        model, at, sums = self.update.model, span.in_table, dict[str, Any]()
        has = np.array([own.entries > 0 for own in statistics])
        for view, own, records in zip(self.views, has, each, strict=True):
            if model.imputes(view.own, self.update.mode):
                both = own & (has.sum(axis=0) > 1)
                given = _means((total - records)[both], model.rank)
                scores, second = rows["mean"][at, : model.rank][both], both @ seconds
                moments = imputing_moments(given, scores, untile(second, model.rank))
                sums |= of_view(view.own, {MOMENTS: moments})
        if sums and self.update.algorithm.samples:
            rows[EXPECTED][at] = _means(total, model.rank)
            rows[NORMALS][at] = keyed_normals(subkey(self.key, NORMALS), span, model.rank)
        return sums

    def _add_prior(self, rows: Rows, span: Span, records: Array) -> tuple[Array | None, Sums]:
        """Also returns the weights of sparse loadings."""
        view, rank, at = self.views[0], self.update.model.rank, span.in_table
        placed = view.own.model.factor_prior(view.observer.mode)
        state, weights, sums = placed.state(view.observer.params), None, {}
        precision = np.diag(state["precision"])
        if isinstance(placed.prior, SparseLoadings) and self.learn:
            squares = np.square(rows["mean"][at, :rank], dtype=np.float64)
            if self.update.algorithm.variational:
                squares += rows["spread"][at][:, _diagonal(rank)]
            key = self.update.algorithm.key(subkey(self.key, "weights"))
            weights, sums[CONSTANT] = placed.prior.weights(state, squares, key, span.position)
            precision = precision * weights
        records[:, _diagonal(rank)] += precision
        return weights, sums

    def _solve_factors(self, rows: Rows, span: Span, records: Array) -> float:
        algorithm, rank, at = self.update.algorithm, self.update.model.rank, span.in_table
        problem = RowProblem(
            np.zeros((rank, rank)),
            np.zeros(rank),
            rank,
            1.0,
            key=algorithm.key(self.key),
            relaxation=self.update.relaxation,
        )
        spare = np.zeros((2, span.count), rows["mean"].dtype)
        covariance = rows["spread"][at] if algorithm.variational else spare[:0, :0].copy()
        table = Table(rows["mean"][at], covariance, spare[0], spare[1], spare[0, :0])
        return float(
            CholeskyKernel(problem).solve(records, 0, span.position, table)[LOG_DETERMINANT]
        )

    def _rest_of_view(
        self, view: _View, rows: Rows, span: Span, statistics: _Statistics, seconds: Array
    ) -> Sums:
        """Its biases and noise scales given the new factors, and then its sums."""
        model, mode, state = view.own.model, view.observer.mode, view.observer.params
        at, parts = span.in_table, record_parts(statistics.record, model.rank)
        mean, present = rows["mean"][at, : model.rank], presence(view.own, mode, statistics.entries)
        fitted, scale = (
            np.einsum("nk,nk->n", parts.design, mean),
            np.where(rows["scale"][at] > 0, rows["scale"][at], 1.0),
        )
        bias, variance, log_determinant = self._biases(
            view, span, view.noise * scale, parts.weight, parts.total - fitted
        )
        rows["bias"][at] = bias
        if "bias_variance" in rows:
            rows["bias_variance"][at] = variance
        squares = parts.squares + np.einsum("nt,nt->n", parts.gram, seconds)
        squares += 2 * (bias * (fitted - parts.total) - np.einsum("nk,nk->n", parts.linear, mean))
        squares += parts.weight * (bias**2 + variance + state["intercept_variance"])
        energy = np.maximum(view.noise * squares - statistics.excess / scale, 0)
        cells, sums = present * (statistics.cells + view.absent_cells), {}
        if model.scales and mode in model.scaled_modes:
            own = {"scale": scale, "scale_shape": rows["scale_shape"][at]}
            key, here = (
                view.observer.algorithm.key(view.observer.key),
                Span(0, span.position, span.count),
            )
            sums = model.scales.given(state, mode).update(
                own, here, energy, cells, 0, self.learn, key
            )
        rows["scale"][at] = scale = scale * present
        return (
            moment_sums(rows, span, model.rank)
            | sums
            | {
                "log_determinant": log_determinant,
                "present": float(present.sum()),
                "total_weight": scale @ parts.weight,
                "squared_error": scale @ energy / view.noise,
                "residual": scale @ (parts.total - fitted - bias * parts.weight),
                CELLS.key: cells.sum(),
            }
        )

    def _biases(
        self, view: _View, span: Span, noise: Array, weight: Array, residual: Array
    ) -> tuple[Array, Array, float]:
        """With their variances under q, and the sum of those's logarithms."""
        _, *priors = view.own.model.prior_states(view.observer.params, view.observer.mode)
        nothing = np.zeros(span.count)
        if not priors:
            return nothing, nothing, 0.0
        variance = 1 / (priors[0]["precision"][0, 0] + noise * weight)
        mean = variance * (priors[0]["shift"][0] + noise * residual)
        if self.update.algorithm.variational:
            return mean, variance, float(np.log(variance).sum())
        normals = keyed_normals(subkey(view.observer.key, "bias"), span, 1)[:, 0]
        return mean + np.sqrt(variance) * normals, nothing, 0.0


def _means(records: Array, rank: int) -> Array:
    """Of the conditionals whose priors are within these records."""
    mean, spare = np.zeros((len(records), padded(rank))), np.zeros((2, len(records)))
    table = Table(mean, np.empty((0, 0)), spare[0], spare[1], spare[0, :0])
    problem = RowProblem(np.zeros((rank, rank)), np.zeros(rank), rank, 1.0)
    CholeskyKernel(problem).solve(records, 0, 0, table)
    return mean[:, :rank]


def _seconds(rows: Rows, at: slice, rank: int, variational: bool) -> Array:
    """⟨uuᵀ⟩ of each row, tiled."""
    mean = rows["mean"][at].astype(np.float64)
    left, right = _factors(rank)
    seconds = mean.take(left, axis=1)
    seconds *= mean.take(right, axis=1)
    if variational:
        seconds += rows["spread"][at]
    return seconds


@cache
def _factors(rank: int) -> tuple[Array, Array]:
    """For each element of a tiled matrix, its row and its column."""
    row, column = np.indices((padded(rank), padded(rank)))
    return tile(np.maximum(row, column)), tile(np.minimum(row, column))


@cache
def _diagonal(rank: int) -> Array:
    """Its places in a tiled matrix."""
    return np.flatnonzero(tile(np.eye(rank)))


@cache
def _copies(rank: int) -> Array:
    """For how many elements of a symmetric matrix each one of its tiled form stands."""
    places = np.arange(tiled_size(rank))
    return np.bincount(untile(places, rank).ravel(), minlength=len(places)).astype(np.float64)


@dataclass(frozen=True)
class _OfOneView:
    """An update that knows only its own view."""

    update: EntryUpdate
    own: ViewModel
    place: int  # among the views of the mode

    def block(self, rows: Rows, span: Span, entries: list[NamedEntries]) -> Sums:
        return self.update.block(self.own.rows(rows), span, entries[self.place])

    def piece(self, rows: Rows, span: Span, entries: list[NamedEntries]) -> Array:
        return self.update.piece(self.own.rows(rows), span, entries[self.place])

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        return self.update.from_pieces(self.own.rows(rows), span, statistics)


def among_views(model: ViewParts, own: ViewModel, step: EntryStep) -> EntryStep:
    """A step of a view's own model, as one of the whole."""
    mode, slot = own.modes[step.mode], own.slot
    place = [view.number for view, _ in model.views_of(mode)].index(own.number)
    return EntryStep(
        mode,
        lambda params, key: _OfOneView(step.prepare(slot.of(params), key), own, place),
        lambda params, sums, rng: slot.put(params, step.finish(slot.of(params), sums, rng)),
        writes=False,
    )
