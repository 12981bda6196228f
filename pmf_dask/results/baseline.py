"""The simplest useful model: a level, and a shrunken effect for each row of each mode.

Effects add for real values. They multiply for counts, chances and spectra, which for a matrix of
counts is the row's total times the column's.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import gammaln

from pmf_dask.kernels.layout import Array
from pmf_dask.models.entries import row_totals
from pmf_dask.models.likelihoods import losses
from pmf_dask.results.parts import predictive_of
from pmf_dask.results.tasks import map_in_order, shares_of
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.run import RunReader

if TYPE_CHECKING:
    from distributed import Client

_PASSES = 3
_SHRINKAGES = 2.0 ** np.arange(-10, 30, 0.5)  # the noise's variance over the biases'
_PRIOR_SHAPES = 2.0 ** np.arange(-4, 12, 0.5)


def fit_baseline(client: Client | None, run: RunReader, data: DatasetReader) -> Baseline:
    """To the training entries, on the scale that the run models."""
    if predictive_of(run).baseline is not None:
        return _Constant(run, data)
    kind = _Totals if predictive_of(run).loss.multiplies else _Biases
    model = kind(run, data)
    for mode in list(range(len(data.shape))) * _PASSES:
        where, shares = shares_of(client, data, mode)
        sums = np.zeros((model.terms, data.shape[mode]))
        for part in map_in_order(where, partial(model.sums, mode), shares):
            for rows, own in part:
                sums[:, rows] += own
        model.solve(mode, sums)
    return model


def baseline_rmse(client: Client | None, run: RunReader, data: DatasetReader) -> float | None:
    """On the cells and with the weights of the run's own held-out score."""
    if (heldout := run.manifest.summary["heldout"]) is None:
        return None
    if "baseline_rmse" in heldout:
        return float(heldout["baseline_rmse"])
    model = fit_baseline(client, run, data)
    parts = map_in_order(client, model.errors, range(len(data.manifest.heldout_checksums)))
    weight, squares = sum(parts, np.zeros(2))
    return math.sqrt(squares / weight)


class Baseline(ABC):
    name: str
    neutral: float  # the effect of a row that nothing is known of
    terms: int

    def __init__(self, run: RunReader, data: DatasetReader) -> None:
        self.data, self.predictive, self.absent = data, predictive_of(run), run.manifest.absent
        self.effects = [np.full(size, self.neutral) for size in data.shape]
        self.level = self.neutral
        values = data.manifest.values
        ends = [values.minimum, values.maximum, *[0.0] * (self.absent == "zero")]
        self._range = np.sort(self.predictive.modelled(np.array(ends)))[[0, -1]]

    def predict(self, index: Array) -> Array:
        """A row that is forecast has the effect of the last."""
        pairs = zip(self.effects, index.T, strict=True)
        found = [np.where(at == -1, self.neutral, own[np.maximum(at, -1)]) for own, at in pairs]
        return np.clip(self._joined(found), *self._range)

    def errors(self, part: int) -> Array:
        index, value, weight = self.data.scored_cells(part, self.absent)
        error = self.predictive.target(value) - self.predictive.unmodelled(self.predict(index))
        return np.array([weight.sum(), weight @ error**2])

    def sums(self, mode: int, numbers: range) -> list[tuple[slice, Array]]:
        """By row, over its stored cells, each of which may take the place of an absent zero."""
        others, found = self.effects[:mode] + self.effects[mode + 1 :], []
        for number in numbers:
            block, info = self.data.block(mode, number), self.data.manifest.blocks[mode][number]
            pairs = zip(others, block.index.T, strict=True)
            fitted, masked = (
                self._joined([own.take(at) for own, at in pairs]),
                np.flatnonzero(block.role),
            )
            value = block.value.astype(np.float64)
            value[masked] = 1
            terms = self._terms(self.predictive.modelled(value), fitted)
            sums = np.zeros((self.terms, info.stop - info.start))
            if self.absent == "zero":
                zeros = self._terms(np.zeros(len(value)), fitted)
                sums -= [row_totals(block.indptr, term) for term in zeros]
            for total, term in zip(sums, terms, strict=True):
                term[masked] = 0
                total += row_totals(block.indptr, term)
            found.append((slice(info.start, info.stop), sums))
        return found

    @abstractmethod
    def solve(self, mode: int, sums: Array) -> None: ...

    @abstractmethod
    def _joined(self, effects: list[Array]) -> Array: ...

    @abstractmethod
    def _terms(self, value: Array, fitted: Array) -> list[Array]:
        """For each cell, given what the other modes' effects make of it."""


class _Biases(Baseline):
    name, neutral, terms = "biases alone", 0.0, 3

    def _joined(self, effects: list[Array]) -> Array:
        return self.level + reduce(np.add, effects)

    def _terms(self, value: Array, fitted: Array) -> list[Array]:
        return [np.ones(len(value)), error := value - fitted, error * error]

    def solve(self, mode: int, sums: Array) -> None:
        if self.absent == "zero":
            others = self.effects[:mode] + self.effects[mode + 1 :]
            level = self.level + sum(bias.mean() for bias in others)
            moments = [[1.0], [-level], [level**2 + sum(bias.var() for bias in others)]]
            sums += math.prod(float(len(bias)) for bias in others) * np.array(moments)
        count, total, squares = sums
        shift = total.sum() / count.sum()
        total, spread = total - shift * count, squares.sum() - shift**2 * count.sum()
        self.level += shift
        self.effects[mode] = total / (count + _shrinkage(count, total, spread))


class _Totals(Baseline):
    name, neutral, terms = "totals alone", 1.0, 2

    def _joined(self, effects: list[Array]) -> Array:
        return self.level * reduce(np.multiply, effects)

    def _terms(self, value: Array, fitted: Array) -> list[Array]:
        """What is seen, and what is expected."""
        if self.predictive.loss == losses.ITAKURA_SAITO:
            value, fitted = value / fitted, np.ones(len(value))
        return [value, fitted]

    def solve(self, mode: int, sums: Array) -> None:
        seen, expected = sums
        if self.absent == "zero":
            others = self.effects[:mode] + self.effects[mode + 1 :]
            expected = expected + self.level * math.prod(own.sum() for own in others)
        if not (shift := seen.sum() / expected.sum()) > 0:
            return
        expected = np.maximum(expected, 0) * shift
        prior = _prior_shape(seen, expected)
        self.level *= shift
        self.effects[mode] = (seen + prior) / (expected + prior)


class _Constant(_Biases):
    name = "chance alone"

    def predict(self, index: Array) -> Array:
        return np.full(len(index), self.predictive.baseline)


def _shrinkage(count: Array, total: Array, spread: float) -> float:
    """The one with the highest marginal likelihood, the noise's variance being profiled out."""
    counts, group, rows = np.unique(count, return_inverse=True, return_counts=True)
    squares, ratios = np.bincount(group, total**2), _SHRINKAGES[:, None]
    unexplained = np.maximum(spread - (squares / (counts + ratios)).sum(axis=1), 1e-300)
    cost = count.sum() * np.log(unexplained) + np.log1p(counts / ratios) @ rows
    return float(_SHRINKAGES[cost.argmin()])


def _prior_shape(seen: Array, expected: Array) -> float:
    """The shape of a Gamma prior on the effects, by the negative binomial's likelihood."""
    step = len(seen) // 2**12 + 1
    seen, expected, shape = seen[::step], expected[::step], _PRIOR_SHAPES[:, None]
    terms = gammaln(seen + shape) - gammaln(shape) + shape * np.log(shape)
    fit = (terms - (seen + shape) * np.log(expected + shape)).sum(axis=1)
    return float(_PRIOR_SHAPES[fit.argmax()])
