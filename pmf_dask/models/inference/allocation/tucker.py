"""The steps of non-negative Tucker. The core makes each entry's h, and is itself one long row.

A mode's update is that of a matrix in which every entry has a column of its own. The core's h is
the Kronecker product of the entry's rows, which is never formed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from pmf_dask.kernels.layout import Array, padded
from pmf_dask.kernels.tucker_core import fill_designs, split_among_core
from pmf_dask.models.inference.allocation.parts import (
    CoreState,
    NonNegativeParts,
    draw_gamma_like,
    mode_sums,
    of_mode,
    state_of,
)
from pmf_dask.models.inference.allocation.updates import ModeUpdate, StructureSteps
from pmf_dask.models.inference.lift import AsMatrix, Lift, portions
from pmf_dask.models.priors.gamma import Gamma
from pmf_dask.models.priors.nonnegative import Context, Estimate, Multipliers
from pmf_dask.models.protocol import EntryStep, EntryUpdate, Globals, Layout, Rows, Span, Step, Sums
from pmf_dask.models.statistics import CountEntries, SufficientStats
from pmf_dask.models.structures.base import SCRATCH_BYTES, VALUES_AT_ONCE
from pmf_dask.models.structures.cp import CP
from pmf_dask.models.structures.tucker import CORE, CORE_VARIANCE, Tucker, kronecker_sum

LIVE_STRENGTH = 0.01  # of a mode's largest singular value
OFF_DIAGONAL = 0.5  # the share of the first core that is not on its diagonal
_LOG_FLOOR = -200.0  # below the core's largest value: it keeps every entry's f above 0


def core_state(estimate: Estimate, ranks: tuple[int, ...]) -> CoreState:
    logs = estimate.log_typical.reshape(ranks)
    return {
        "typical": np.exp(np.maximum(logs - logs.max(), _LOG_FLOOR)),
        "scale": float(np.exp(logs.max())),
        "mean": estimate.mean.reshape(ranks),
        "variance": (estimate.variance + 0 * estimate.mean).reshape(ranks),
        "penalty": estimate.penalty,
    }


@dataclass(frozen=True)
class TuckerSteps(StructureSteps):
    """A core stands in the place of the weights and the columns."""

    structure: Tucker

    @property
    def order(self) -> int:
        return 2  # each mode is updated as a matrix

    def layout(self, layout: Layout) -> Layout:
        sums = 2 * 8 * self.structure.size
        return layout._replace(scratch_bytes=SCRATCH_BYTES, block_sums_bytes=sums)

    def learned(self, old: Globals) -> Globals:
        return {CORE: state_of(old)["core"]}

    def first_globals(self, params: Globals, rng: np.random.Generator) -> Globals:
        """Nearly CP's core. Under an even one all of a mode's components would stay alike."""
        ranks, diagonal = self.structure.ranks, np.arange(self.model.widest)
        core = rng.exponential(OFF_DIAGONAL / self.structure.size, ranks)
        core[tuple(diagonal % rank for rank in ranks)] += (1 - OFF_DIAGONAL) / len(diagonal)
        return {CORE: core_state(Estimate.at(core), ranks)}

    def started(self, mode: int, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        return params | of_mode(mode, sums)

    def mode_step(self, mode: int, scored: bool) -> EntryStep:
        prepare = partial(self._prepare, mode, scored, self.model.view.has_gaps)
        return EntryStep(mode, prepare, partial(self.started, mode))

    def fold_in(self, mode: int) -> Callable[[Globals, np.uint64], EntryUpdate]:
        return partial(self._prepare, mode, False, True)

    def sweep(self, number: int) -> list[Step]:
        assert self.model.core
        core = CoreUpdate(self.model, self.structure, self.model.core)
        rows = [self.mode_step(mode, mode == self.scored_mode) for mode in self.model.modes]
        first = rows if number == 1 else []  # given random rows, the core would lose its diagonal
        return [*first, EntryStep(core.mode, core.prepare, core.finish, writes=False), *rows]

    def fit(self, params: Globals, mode: int) -> float:
        sums = mode_sums(params, mode)
        return float(sums["constant"] - sums["exposure"].sum() + state_of(params)["normalizer"])

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        return int((strengths > LIVE_STRENGTH * strengths.max()).sum())

    def multiplier(self, params: Globals, mode: int) -> tuple[float, float]:
        """Rows are reported as they are, and the core takes the exposure."""
        return 1.0, 0.0

    def signal(self, params: Globals, rows: Rows, cells: Array) -> Array:
        no_bias = np.broadcast_to(0.0, len(rows["mean"]))
        return self.structure.values(self._reported_core(params), cells, rows["mean"], no_bias)

    def report(self, params: Globals, mean_rows: list[Array]) -> dict[str, Any]:
        whole = self._reported_core(params)
        return whole | {"mean_rate": _contracted(whole[CORE], mean_rows)}

    def draw_mean_rate(self, params: Globals, draws: int, rng: np.random.Generator) -> Array:
        """From Gammas with the moments of the core and of each mode's sums."""
        view, core, rates = self.model.view, state_of(params)["core"], np.empty(draws)
        for draw in range(draws):
            sums = (mode_sums(params, mode) for mode in self.model.modes)
            totals = [draw_gamma_like(own["first"], own["variance"], (), rng) for own in sums]
            drawn = draw_gamma_like(core["mean"], core["variance"], (), rng)
            rates[draw] = _contracted(drawn, totals)
        return rates * view.likelihood.exposure / math.prod(view.shape)

    def _reported_core(self, params: Globals) -> dict[str, Any]:
        core, n = state_of(params)["core"], self.model.view.likelihood.exposure
        if self.model.algorithm.variational:
            return {CORE: core["mean"] * n, CORE_VARIANCE: core["variance"] * n**2}
        return {CORE: core["mean"] * n}

    def _prepare(
        self, mode: int, scored: bool, with_means: bool, params: Globals, key: np.uint64
    ) -> AsMatrix:
        """The mode is the first of a matrix, whose columns and weights are 1."""
        model, structure, rank = self.model, self.structure, self.structure.ranks[mode]
        view = replace(model.view, shape=(model.view.shape[mode], 1), structure=CP((rank,), 2))
        matrix = replace(model, view=view, priors=(model.priors[mode],) * 2)
        totals = [mode_sums(params, other)["first"][None] for other in structure.others(mode)]
        ones = Multipliers(log_typical=np.zeros(rank), mean=np.ones(rank), penalty=0.0)
        core = state_of(params)["core"]
        sums = {"first": structure.design({CORE: core["mean"]}, mode, totals)[0]}
        seen = {"weights": ones} | of_mode(0, columns=ones) | of_mode(1, sums, ones)
        lift = CoreLift(structure, mode, core, with_means)
        return AsMatrix(ModeUpdate(matrix, 0, scored).prepare(seen, key), lift)


def _contracted(core: Array, rows: list[Array]) -> float:
    for row in reversed(rows):
        core = core @ row
    return float(core)


@dataclass(frozen=True)
class CoreLift(Lift):
    structure: Tucker
    mode: int
    core: CoreState
    with_means: bool  # only the exposure of masked cells, or of all stored ones, needs them

    @property
    def at_once(self) -> int:
        return max(VALUES_AT_ONCE // self.structure.scratch(False), 8)

    def narrowed(self, rows: Rows) -> Rows:
        width = self.structure.ranks[self.mode]
        sizes = {"typical": padded(width), "mean": padded(width), "variance": width}
        return {n: array[:, : sizes[n]] if n in sizes else array for n, array in rows.items()}

    def fill(self, columns: Rows, rows: Rows, others: Array) -> None:
        fill_designs(self.core["typical"], self.mode, rows["typical"], others, columns["typical"])
        if self.with_means:
            fill_designs(self.core["mean"], self.mode, rows["mean"], others, columns["mean"])
        scales = (rows["scale"].take(at) for at in others.T)
        columns["scale"][:] = reduce(np.multiply, scales, self.core["scale"])


@dataclass(frozen=True)
class CoreUpdate:
    model: NonNegativeParts
    structure: Tucker
    prior: Gamma

    @property
    def mode(self) -> int:
        """Whose blocks it reads: long rows make large matrix products."""
        return int(np.argmin(self.model.view.shape))

    def prepare(self, params: Globals, key: np.uint64) -> _CorePass:
        return _CorePass(
            self.model, CoreLift(self.structure, self.mode, state_of(params)["core"], True), key
        )

    def finish(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        model, (counts, exposure) = self.model, sums["statistics"]
        if model.view.absent == "zero":
            totals = (mode_sums(params, mode)["first"] for mode in model.modes)
            exposure = np.maximum(exposure + reduce(np.multiply.outer, totals), 0)
        stats = SufficientStats(
            counts.reshape(1, -1), model.view.likelihood.exposure * exposure.reshape(1, -1)
        )
        estimate = self.prior.update(stats, Context.of_globals(model.algorithm, rng))
        return params | {CORE: core_state(estimate, self.structure.ranks)}


@dataclass(frozen=True)
class _CorePass:
    """The core's counts, and the exposure that stored cells add or that masked ones take away."""

    model: NonNegativeParts
    lift: CoreLift
    key: np.uint64

    def block(self, rows: Rows, span: Span, entries: CountEntries) -> Sums:
        return {"statistics": self.piece(rows, span, entries)}

    def piece(self, rows: Rows, span: Span, entries: CountEntries) -> Array:
        stats = np.zeros((2, *self.lift.structure.ranks))
        for part in portions(span, entries, self.lift.at_once):
            stats[0] += self._counts(rows["typical"], *part)
            stats[1] += self._exposure(rows["mean"], *part)
        return stats

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        return {"statistics": statistics}

    def _lines(self, table: Array, span: Span, others: Array) -> list[Array]:
        """Each mode's rows: the span's own, and the others' for each entry."""
        lines = [table.take(at, 0) for at in others.T]
        lines.insert(self.lift.mode, table[span.in_table])
        return [own[:, :rank] for own, rank in zip(lines, self.lift.structure.ranks, strict=True)]

    def _counts(self, typical: Array, span: Span, entries: CountEntries) -> Array:
        mode, core, indptr = self.lift.mode, self.lift.core["typical"], entries.indptr
        lines = self._lines(typical, span, entries.others)
        own = lines[mode].repeat(np.diff(indptr), 0)
        if self.model.algorithm.samples:
            lines[mode], keys = own, (entries.tag, self.key, span.position)
            return split_among_core(core, lines, indptr, entries.value, *keys)
        h = np.empty((len(own), padded(own.shape[1])))
        fill_designs(core, mode, typical, entries.others, h)
        f = np.einsum("nk,nk->n", own, h[:, : own.shape[1]])
        return core * kronecker_sum(lines, mode, indptr, np.maximum(entries.value, 0) / f)

    def _exposure(self, mean: Array, span: Span, entries: CountEntries) -> Array | float:
        indptr, others, sign = entries.indptr, entries.others, 1.0
        if self.model.view.absent == "zero":
            if not (masked := entries.masked).any():
                return 0.0
            indptr, others, sign = np.r_[0, np.cumsum(masked)][indptr], others[masked], -1.0
        lines = self._lines(mean, span, others)
        return kronecker_sum(lines, self.lift.mode, indptr, np.full(len(others), sign))
