"""The posterior mean and variance of the signal at given cells, streamed over a run's draws."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pmf_dask.kernels.layout import Array, aligned_zeros, padded
from pmf_dask.models.context import EFFECT, EFFECT_VARIANCE, NEW_SD
from pmf_dask.models.likelihoods.predictive import Signal
from pmf_dask.models.structures.base import Spreads
from pmf_dask.results.context import as_columns, levels_in_run
from pmf_dask.results.forecast import forecast, is_time
from pmf_dask.results.parts import predictive_of, structure_in
from pmf_dask.results.side import has_side, positions_in, side_offsets
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.run import FACTORS, POSTERIOR, RunReader


@dataclass(frozen=True)
class Draw:
    """One draw, or the whole of an optimizer's result. Its rows are independent given it."""

    rows: list[dict[str, Array]]  # per mode, the rows that were asked for
    modes: list[dict[str, Any]]
    whole: dict[str, Any]


def trained_positions(run: RunReader, index: Array) -> Array:
    """`index`, with -1 also where a row was not trained on, and has no features or time."""
    index = index.copy()
    if run.manifest.absent == "missing":
        for mode, name in enumerate(run.mode_names):
            if not (has_side(run, mode) or is_time(run, mode)):
                degree = run.array_at(f"{FACTORS}/{name}_degree", index[:, mode].clip(0))
                index[degree == 0, mode] = -1
    return index


def stream_draws(run: RunReader, positions: list[Array]) -> Iterator[Draw]:
    """Each draw with the rows at each mode's sorted `positions`. Few are in memory at a time."""
    manifest, names = run.manifest, run.mode_names
    group = POSTERIOR if manifest.sampled else FACTORS

    def small(name: str) -> Array:
        array = run.array(f"{group}/{name}")
        return array if manifest.sampled else array[None, None]

    whole = {name: small(name) for name in manifest.whole_names}
    modes = [{name: small(f"{mode}_{name}") for name in manifest.mode_names} for mode in names]
    for draws in manifest.draw_groups if manifest.sampled else [None]:
        rows = [
            {name: run.rows(f"{group}/{mode}_{name}", at, draws) for name in manifest.row_names}
            for mode, at in zip(names, positions, strict=True)
        ]
        chain, first = draws or (0, 0)
        for draw in range(len(rows[0]["factors"])):
            yield Draw(
                [_select(own, draw) for own in rows],
                [_select(own, (chain, first + draw)) for own in modes],
                _select(whole, (chain, first + draw)),
            )


def stream_described(
    run: RunReader, positions: list[Array], numbers: list[Array]
) -> Iterator[Draw]:
    """The same, for also the rows that have features or are forecast, by their `numbers`.

    What differs among their priors has a line for each, and then one for a row that is just new.
    """
    modes = [mode for mode, own in enumerate(numbers) if len(own)]
    offsets = {m: side_offsets(run, m, numbers[m]) for m in modes if has_side(run, m)}
    times, wanted = [mode for mode in modes if mode not in offsets], list(positions)
    for mode in times:
        wanted[mode] = np.union1d(positions[mode], run.manifest.modes[mode].size - 1)
    for draw in stream_draws(run, wanted):
        for mode in times:
            draw.modes[mode] |= forecast(draw.rows[mode], draw.modes[mode], numbers[mode])
            draw.rows[mode] = _select(draw.rows[mode], slice(len(positions[mode])))
        for mode, each in offsets.items():
            prior, offset = draw.modes[mode], np.pad(next(each), [(0, 1), (0, 0)])
            prior["prior_mean"] = prior["prior_mean"] + offset[:, : len(prior["prior_mean"])]
            if "bias_prior_mean" in prior:
                prior["bias_prior_mean"] = prior["bias_prior_mean"] + offset[:, -1]
        yield draw


def signal_at(run: RunReader, index: Array, context: Array | None = None) -> Signal:
    """`index` is (cells, order). A row given as -1 is a new one, and follows its prior.

    So does the context, unless it is given as a data set stores it.
    """
    table, predictive = _CellRows(run, index, context), predictive_of(run)
    mean, spread, within = np.zeros((3, len(index)))
    mean_squares: dict[str, Any] = defaultdict(float)
    arrays: dict[str, Any] = dict.fromkeys(predictive.arrays, 0.0)
    count, others = 0, []
    for count, draw in enumerate(table.draws(run), 1):
        value, variance = table.moments(draw)
        step = value - mean  # Welford's update
        mean += step / count
        spread += step * (value - mean)
        within += variance
        for name, square in table.squared_scalars(draw).items():
            mean_squares[name] += (square - mean_squares[name]) / count
        arrays = {name: own + (draw.whole[name] - own) / count for name, own in arrays.items()}
        others = [
            table.moments(Draw([rows, *draw.rows[1:]], [prior, *draw.modes[1:]], draw.whole))
            for rows, prior in predictive.views(draw.rows[0], draw.modes[0])
        ]
    variance = run.manifest.signal_widening**2 * (spread / max(count - 1, 1) + within / count)
    if "noise_sd" in mean_squares:
        mean_squares["noise_sd"] *= run.manifest.noise_narrowing**2
    return Signal(mean, variance, dict(mean_squares), others, arrays)


def mean_signal_at(run: RunReader, index: Array) -> Array:
    """The mean of `signal_at`, at less cost."""
    table, total, count = _CellRows(run, index), np.zeros(len(index)), 0
    for draw in table.draws(run):
        total += table.values(draw)[0]
        count += 1
    return total / count


def signal_by_draw(run: RunReader, index: Array) -> Iterator[Signal]:
    """The signal at `index` given each draw in turn."""
    table = _CellRows(run, index)
    for draw in table.draws(run):
        yield Signal(*table.moments(draw), table.squared_scalars(draw), arrays=draw.whole)


def heldout_signal(run: RunReader, data: DatasetReader, part: int) -> tuple[Signal, Array, Array]:
    """The signal, the values and the weights of one part of the held-out cells."""
    cells = heldout_cells(run, data, part)
    return cells.signal(run), cells.value, cells.weight


class ScoredCells(NamedTuple):
    at: Array
    value: Array
    weight: Array
    context: Array  # (cells, the run's columns of it)

    def signal(self, run: RunReader) -> Signal:
        return signal_at(run, trained_positions(run, self.at), self.context)

    def take(self, which: Any) -> ScoredCells:
        return ScoredCells._make(own[which] for own in self)

    @classmethod
    def joined(cls, parts: Sequence[ScoredCells]) -> ScoredCells:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


def heldout_cells(run: RunReader, data: DatasetReader, part: int) -> ScoredCells:
    """Those that are scored, with the run's numbers for the labels that only they have."""
    index, value, weight = data.scored_cells(part, run.manifest.absent)
    modes = [mode for mode in range(index.shape[1]) if has_side(run, mode) or is_time(run, mode)]
    if modes and (cells := data.heldout(part)).new_labels is not None:
        labels, (_, mode_of) = pa.array(cells.new_labels.tolist()), np.nonzero(index < 0)
        for mode in modes:
            own = labels.take(np.asarray(cells.new_codes)[mode_of == mode])
            index[index[:, mode] < 0, mode] = positions_in(run, mode, own)
    context = data.scored_context(part, run.manifest.absent)
    columns = data.manifest.context, run.manifest.context
    return ScoredCells(index, value, weight, as_columns(context, *columns, len(index)))


class _CellRows:
    """A table of the rows that some cells refer to. Each mode's new rows follow its others.

    A mode's last row is its prior. Those before it only have features, or are forecast.
    """

    def __init__(self, run: RunReader, index: Array, context: Array | None = None) -> None:
        self.structure = structure_in(run.manifest)
        self.levels = levels_in_run(run, index, context)
        self.positions, self.parts, columns, size = [], [], [], 0
        self.described, self.priors = [], []
        for column in index.T:
            positions, inverse = np.unique(np.append(column, -1), return_inverse=True)
            new = int(np.searchsorted(positions, 0))
            self.positions.append(positions[new:])
            self.described.append(positions[: new - 1])
            self.parts.append(slice(size, size + len(positions) - new))
            self.priors.append(slice(self.parts[-1].stop, size + len(positions)))
            columns.append(size + (inverse[:-1] - new) % len(positions))
            size += len(positions)
        self.size = size
        self.cells = np.column_stack(columns).astype(np.int32)
        self.has_new_row = np.flatnonzero((index < 0).any(axis=1))

    def draws(self, run: RunReader) -> Iterator[Draw]:
        return stream_described(run, self.positions, self.described)

    def squared_scalars(self, draw: Draw) -> dict[str, Any]:
        """By cell, for a scalar NAME that each row multiplies by its NAME_ratio."""
        scalars = {name: x for name, x in draw.whole.items() if np.ndim(x) == 0}
        squares: dict[str, Any] = {name: float(x) ** 2 for name, x in scalars.items()}
        for name in (name for name in draw.whole if f"{name}_ratio" in draw.rows[0]):
            ratios = np.ones(self.size)
            for part, rows in zip(self.parts, draw.rows, strict=True):
                ratios[part] = np.square(rows[f"{name}_ratio"], dtype=np.float64)
            for column in self.cells.T:
                squares[name] = squares[name] * ratios[column]
        return squares

    def values(self, draw: Draw) -> tuple[Array, Array]:
        """The signal at the rows' means, and the table of those."""
        rank = max(rows["factors"].shape[1] for rows in draw.rows)
        mean = self._table(draw, "factors", "prior_mean", (padded(rank),))
        bias = self._table(draw, "bias", "bias_prior_mean", ())
        value = self.structure.values(draw.whole, self.cells, mean, bias)
        value += draw.whole.get("intercept", 0.0)
        if self.levels is not None:
            value += np.append(draw.whole[EFFECT], 0).take(self.levels).sum(axis=1)
        return value, mean

    def moments(self, draw: Draw) -> tuple[Array, Array]:
        (value, mean), rank = self.values(draw), max(rows["factors"].shape[1] for rows in draw.rows)
        variance = np.full(len(value), draw.whole.get("intercept_variance", 0.0))
        if self.levels is not None:
            variance += (self.levels < 0) @ draw.whole[NEW_SD] ** 2
        if self.levels is not None and EFFECT_VARIANCE in draw.whole:
            variance += np.append(draw.whole[EFFECT_VARIANCE], 0).take(self.levels).sum(axis=1)
        has_spread = {"variance", "covariance"} & draw.rows[0].keys()
        uncertain: Any = slice(None) if has_spread else self.has_new_row
        if len(cells := self.cells[uncertain]):
            diagonal = self._table(draw, "variance", None, (rank,))
            spreads = Spreads(diagonal, *self._covariances(draw, rank))
            variance[uncertain] += self.structure.variances(draw.whole, cells, mean, spreads)
            bias_variance = self._table(draw, "bias_variance", "bias_prior_variance", ())
            variance[uncertain] += bias_variance[cells].sum(axis=1, dtype=np.float64)
        return value, variance

    def _table(self, draw: Draw, name: str, prior: str | None, line: tuple[int, ...]) -> Array:
        """Zeros stand for padding and for whatever the model lacks."""
        table = aligned_zeros((self.size, *line), draw.rows[0]["factors"].dtype)
        for part, new, rows, mode in zip(
            self.parts, self.priors, draw.rows, draw.modes, strict=True
        ):
            filled = table[:, : rows["factors"].shape[1]] if line else table
            if name in rows:
                filled[part] = rows[name]
            if prior in mode:
                filled[new] = mode[prior]
        return table

    def _covariances(self, draw: Draw, rank: int) -> tuple[Array, Array]:
        """The full covariances that there are, and each row's slot among them."""
        dtype = draw.rows[0]["factors"].dtype
        slots = np.full(self.size, -1)
        stacked: list[Array] = []
        for mode, (part, new) in enumerate(zip(self.parts, self.priors, strict=True)):
            prior = np.array(draw.modes[mode]["prior_covariance"], ndmin=3)
            slots[new] = sum(map(len, stacked)) + np.arange(len(prior))
            stacked.append(prior)
            if "covariance" in draw.rows[mode]:
                slots[part] = sum(map(len, stacked)) + np.arange(part.stop - part.start)
                stacked.append(draw.rows[mode]["covariance"])
        dense, start = np.zeros((sum(map(len, stacked)), rank, rank), dtype), 0
        for own in stacked:
            dense[start : start + len(own), : own.shape[1], : own.shape[1]] = own
            start += len(own)
        return dense, slots


def _select(arrays: dict[str, Array], where: Any) -> dict[str, Any]:
    return {name: array[where] for name, array in arrays.items()}
