"""Who prefers which of two items, after Houlsby et al. (2012).

    P(row i prefers a to b) = Φ(uᵢᵀv_a - uᵢᵀv_b)

Each comparison has two noisy utilities, of which the larger wins (Thurstone 1927). Given those, it
is `bpmf` on a matrix of rows and items, so all items can be drawn at once. The two items' updates
must see the same utilities. So those are keyed by the comparison, and are drawn from the items' old
rows, of which the third mode keeps a copy.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pmf_dask.errors import InputError
from pmf_dask.kernels.latents import Law, draw_latents
from pmf_dask.kernels.layout import Array, Entries
from pmf_dask.kernels.random import subkey
from pmf_dask.models import builders, domains
from pmf_dask.models.entries import NamedEntries, cell_names, without_masked
from pmf_dask.models.inference.parts import FOLD_IN_PASSES
from pmf_dask.models.model import GaussianModel
from pmf_dask.models.protocol import (
    DataFacts,
    EntryStep,
    EntryUpdate,
    Globals,
    Layout,
    RawBlock,
    Rows,
    RowStep,
    Slot,
    Span,
    Step,
    Sums,
    keep_globals,
)
from pmf_dask.models.request import Request
from pmf_dask.models.structures.pairs import Pairs
from pmf_dask.models.view import Intercept, Noise

_LOG_LIKELIHOOD = Slot[float]("comparisons")  # before the last update


class Comparisons(NamedTuple):
    indptr: Array
    others: Array
    positions: Array  # the same, in their modes
    wins: Array  # whether the item of the second mode does
    is_mirrored: Array


@dataclass(frozen=True)
class PreferenceModel:
    utilities: GaussianModel

    likelihood = "comparison"
    domain = domains.BINARY
    is_exact = False

    @property
    def rank(self) -> int:
        return self.utilities.rank

    @property
    def structure(self) -> Pairs:
        return Pairs((self.rank,), 3)

    @property
    def layout(self) -> Layout:
        return self.utilities.layout._replace(holds_every_row=True, reads_mirrored=True, costs=None)

    def choices(self) -> dict[str, Any]:
        return {"dtype": self.utilities.numerics.dtype}

    def entries(self, block: RawBlock) -> Comparisons:
        block = without_masked(block)
        is_mirrored = block.value >= 2
        wins = (block.value % 2 == 1) != is_mirrored
        return Comparisons(block.indptr, block.others, block.others, wins, is_mirrored)

    def start(self) -> list[Step]:
        return self._of_pairs(self.utilities.start())

    def sweep(self, number: int) -> list[Step]:
        return self._of_pairs(self.utilities.sweep(number))

    def warm_start(self, old: Globals) -> list[Step]:
        return [self._copying, *self._of_pairs(self.utilities.warm_start(old))]

    def fold_in(self, mode: int) -> list[Step]:
        if mode:
            raise InputError(
                "gp-preference folds in new rows, but no items. Fit again with --init."
            )
        begin, update = self._of_pairs(self.utilities.fold_in(mode))[:2]
        return [begin, *[update] * FOLD_IN_PASSES]

    def watch(self, params: Globals, rows: Rows, cells: Array) -> dict[str, Any]:
        signal = self.structure.values(params, cells, rows["mean"], rows["bias"])
        return {"log_likelihood": _LOG_LIKELIHOOD.of(params), "prediction": signal}

    def score(self, params: Globals) -> float:
        return _LOG_LIKELIHOOD.of(params)

    def finished(self, params: Globals) -> bool:
        return False

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        return self.utilities.effective_rank(params, strengths)

    def report_rows(self, rows: Rows, params: Globals, mode: int) -> Rows:
        return self.utilities.report_rows(rows, params, min(mode, 1))

    def recover_rows(self, report: Rows, params: Globals, mode: int, rows: Rows) -> None:
        self.utilities.recover_rows(report, params, min(mode, 1), rows)

    def report_globals(self, params: Globals) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        modes = self.utilities.report_globals(params)[1]
        return {}, [*modes, modes[1]]

    def draw_scalars(self, params: Globals, draws: int, rng: np.random.Generator) -> Rows:
        return {}

    def report_side(self, params: Globals, mode: int) -> Array:
        return self.utilities.report_side(params, min(mode, 1))

    def without_features(self) -> PreferenceModel:
        return PreferenceModel(self.utilities.without_features())

    def with_new_features(self, mode: int, centred: Array) -> PreferenceModel:
        return PreferenceModel(self.utilities.with_new_features(mode, centred))

    @property
    def _copying(self) -> RowStep:
        def copy(params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
            first = span.first - self.utilities.view.shape[1]
            rows["mean"][span.in_table] = rows["mean"][first : first + span.count]
            return {}

        return RowStep(2, copy, keep_globals)

    def _of_pairs(self, steps: list[Step]) -> list[Step]:
        found: list[Step] = []
        for step in steps:
            found.append(self._with_utilities(step) if isinstance(step, EntryStep) else step)
            found += [self._copying] * (getattr(step, "mode", None) == 1)
        return found

    def _with_utilities(self, step: EntryStep) -> EntryStep:
        def prepare(params: Globals, key: np.uint64) -> EntryUpdate:
            return _GivenUtilities(self.utilities, step.mode, step.prepare(params, key), key)

        def finish(params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
            return _LOG_LIKELIHOOD.put(step.finish(params, sums, rng), sums[_LOG_LIKELIHOOD.key])

        return replace(step, prepare=prepare, finish=finish)


@dataclass(frozen=True)
class _GivenUtilities:
    model: GaussianModel
    mode: int
    update: EntryUpdate
    key: np.uint64

    def block(self, rows: Rows, span: Span, entries: Comparisons) -> Sums:
        utilities, fit = self._drawn(rows, span, entries)
        return self.update.block(rows, span, utilities) | {_LOG_LIKELIHOOD.key: fit}

    def piece(self, rows: Rows, span: Span, entries: Comparisons) -> Sums:
        utilities, fit = self._drawn(rows, span, entries)
        return {"update": self.update.piece(rows, span, utilities), "fit": fit}

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        sums = self.update.from_pieces(rows, span, statistics["update"])
        return sums | {_LOG_LIKELIHOOD.key: statistics["fit"]}

    def _drawn(self, rows: Rows, span: Span, entries: Comparisons) -> tuple[Any, float]:
        """The utility of each entry's item in the second mode, and the log-likelihood."""
        own = np.repeat(np.arange(span.count, dtype=np.int32), np.diff(entries.indptr))
        places = np.insert(entries.others, self.mode, span.first + own, axis=1)
        cells = np.insert(entries.positions, self.mode, span.position + own, axis=1)
        cells[entries.is_mirrored] = cells[entries.is_mirrored][:, [0, 2, 1]]
        names = cell_names(cells, np.take(self.model.view.shape, [0, 1, 1]))
        row, first, second = (rows["mean"].take(at, axis=0) for at in places.T)
        utility, other = (np.einsum("nk,nk->n", row, item) for item in (first, second))
        sign = np.where(entries.wins, 1, -1).astype(utility.dtype)
        margin, indptr = sign * (utility - other), np.array([0, len(own)])
        apart, together = (
            draw_latents(law, margin, subkey(self.key, law.name), 0, indptr, names)
            for law in (Law.POSITIVE_NORMAL, Law.NORMAL)
        )
        utility += (sign * (apart - margin) + together) / 2
        plain = Entries(entries.indptr, entries.others[:, :1].copy(), utility, utility[:0])
        fit = float(special.log_ndtr(margin).sum(dtype=np.float64)) / 2
        return NamedEntries(*plain, names[:0]) if self.model.is_general else plain, fit


def build(request: Request, facts: DataFacts) -> PreferenceModel:
    matrix = DataFacts(facts.shape[:2], 2 * facts.entries, 0, 0.0, 1.0, 1.0)
    model = builders.build(builders.bpmf, request.with_settings(biases=False), matrix)
    model = model.with_view(noise=Noise(known=2.0), intercept=Intercept(learned=False))
    return PreferenceModel(model.with_numerics(by_coordinate=False))
