"""The update of rows that depend on each other under their prior, as in a random walk.

The workers only sum each row's entries. The prior's `Coupling` then solves all rows together, as a
global value, and the rows return to the workers. Under VB, q is joint over the mode.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np

from pmf_dask.kernels.layout import Array, tile
from pmf_dask.kernels.row_kernel import MISFIT, RESIDUAL, WEIGHT, RowKernel, as_record, from_records
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.general import move_noise_scales
from pmf_dask.models.inference.latents import Latents, Observer
from pmf_dask.models.inference.lift import for_structure, narrowed
from pmf_dask.models.inference.rows import as_table, moment_sums, unknowns_of
from pmf_dask.models.inference.updates import ModeUpdate, PartSteps, ZeroRow, no_cells, zero_row
from pmf_dask.models.likelihoods.base import Likelihood
from pmf_dask.models.priors.base import Coupling
from pmf_dask.models.protocol import (
    EntryStep,
    EntryUpdate,
    Globals,
    Layout,
    Rows,
    RowStep,
    Slot,
    Span,
    Step,
    Sums,
    add_sums,
)
from pmf_dask.models.view import view_state


class _Solved(TypedDict):
    """Held among the global values, between the solve and the rows' return to the workers."""

    rows: Array
    covariances: NotRequired[Array]
    totals: Array  # the kernel's, for each row, without its noise scale
    counts: Array  # each row's cells
    excess: Array
    sums: Sums


_SOLVED = Slot[_Solved]("coupled rows")


@dataclass(frozen=True)
class CoupledSteps(PartSteps):
    mode: int
    coupling: Coupling

    def layout(self, layout: Layout) -> Layout:
        needed = self.coupling.solve_bytes(self.model.width(self.mode) + 1)
        return layout._replace(leader_bytes=max(layout.leader_bytes, needed))

    def mode_steps(self, update: ModeUpdate) -> list[Step]:
        if update.mode != self.mode:
            return []
        own = _CoupledUpdate(**vars(update))
        return [
            EntryStep(own.mode, own.gather, own.solve, writes=False),
            RowStep(own.mode, own.place, own.finish),
        ]

    def report(self, params: Globals, whole: dict[str, Any], modes: list[dict[str, Any]]) -> None:
        """A run stores the same names for every mode, so the others get zeros."""
        model, view = self.model, self.model.view
        moments = model.factor_prior(self.mode).moments(params, model.width(self.mode))
        cells = zero_row(view.structure, params, self.mode).gram
        gram, units = cells[:-1, :-1] / cells[-1, -1], (view.unit(self.mode), view.scale)
        found = self.coupling.report(model.prior_states(params, self.mode), moments, gram, units)
        for name, value in found.items():
            for mode, own in enumerate(modes):
                own.setdefault(name, np.zeros([model.width(mode)] * np.ndim(value))[()])
            modes[self.mode][name] = value


@dataclass(frozen=True)
class _CoupledUpdate(ModeUpdate):
    def gather(self, params: Globals, key: np.uint64) -> EntryUpdate:
        observer = Observer(self.model, self.mode, self.algorithm, params, key)
        kernel = self.kernel(params, key, no_cells(self.width))
        gathering = _Gathering(kernel, observer, self.likelihood)
        return for_structure(gathering, self.model, self.mode, params, self.algorithm)

    def solve(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        """The new rows, and the totals that the kernel would have given with them."""
        size, noise = self.model.unknowns(self.mode), view_state(params)["noise"]["mean"]
        records = np.array(sums["records"]) + as_record(*self._all_cells(params))
        gram, linear, squares = from_records(records, self.width)
        coupling = self.model.couplings[self.mode]
        states = self.model.prior_states(params, self.mode)
        scales = np.array(sums["scales"], np.float64)
        own = noise * scales[:, None, None] * gram[:, :size, :size]
        shift = noise * scales[:, None] * linear[:, :size]
        posterior = coupling.posterior(states, own, np.ones((size, size)))
        if self.algorithm.samples:
            old, relaxation = np.array(sums["old"])[:, :size], self.model.numerics.relaxation
            normals = math.sqrt(1 - relaxation**2) * rng.standard_normal(shift.shape)
            rows = relaxation * old + posterior.solve((1 - relaxation) * shift, normals)
        else:
            rows = posterior.solve(shift)
        pull = linear - np.einsum("tij,tj->ti", gram[:, :, :size], rows)
        totals = np.zeros((len(rows), 4))
        totals[:, MISFIT] = noise * (squares - ((linear + pull)[:, :size] * rows).sum(axis=1))
        totals[:, RESIDUAL], totals[:, WEIGHT] = pull[:, -1], gram[:, -1, -1]
        kept = coupling.sums(rows)
        solved: _Solved = {
            "rows": rows,
            "totals": totals,
            "counts": np.array(sums["counts"]) + self.model.view.absent_cells(self.mode),
            "excess": np.array(sums["excess"]) / scales,
            "sums": kept | {"constant": sums["constant"], "gross": sums["gross"]},
        }
        if self.algorithm.variational:
            posterior = coupling.posterior(states, own, self._dependent(size))
            covariances, added = posterior.covariances()
            totals[:, MISFIT] += noise * np.einsum("tij,tij->t", gram[:, :size, :size], covariances)
            solved["covariances"] = covariances
            solved["sums"] |= add_sums(added, kept)
            solved["sums"]["log_determinant"] = posterior.log_determinant()
        return _SOLVED.put(params, solved)

    def place(self, params: Globals, key: np.uint64, rows: Rows, span: Span) -> Sums:
        model, rank, at = self.model, self.width, span.in_table
        solved = _SOLVED.of(params)
        own = slice(span.position, span.position + span.count)
        means, excess = solved["rows"][own], solved["excess"][own]
        totals, counts = solved["totals"][own].copy(), solved["counts"][own]
        rows["mean"][at, :rank], rows["bias"][at] = means[:, :rank], means[:, rank:].sum(axis=1)
        sums = {"excess": excess.sum()}
        if model.has_noise_scales(self.mode):
            observer = Observer(model, self.mode, self.algorithm, params, key)
            sums = move_noise_scales(observer, self.learn, rows, span, totals, counts, excess)
        if self.algorithm.variational:
            covariances = solved["covariances"][own]
            totals[:, MISFIT] -= means.shape[1]  # as in the kernel's, which `absorb` expects
            rows["bias_variance"][at] = covariances[:, rank:, rank:].sum(axis=(1, 2))
            if model.numerics.covariance == "full":
                narrowed(rows, rank)["spread"][at] = tile(covariances[:, :rank, :rank])
            else:
                rows["spread"][at, :rank] = np.einsum("tkk->tk", covariances)[:, :rank]
        return sums | moment_sums(rows, span, rank, totals.sum(axis=0))

    def absorb(self, params: Globals, sums: Sums) -> Globals:
        return super().absorb(_SOLVED.drop(params), sums | _SOLVED.of(params)["sums"])

    def _prior(self, params: Globals) -> tuple[Array, Array]:
        """No row has one of its own."""
        return np.zeros((self.width + 1, self.width + 1)), np.zeros(self.width + 1)

    def _zero_row(self, params: Globals) -> ZeroRow:
        """Absent zeros are within the records."""
        return no_cells(self.width)

    def _dependent(self, size: int) -> Array:
        """Which of a row's unknowns q keeps dependent."""
        joint = np.eye(size)
        if self.model.numerics.covariance == "full":
            joint[: self.width, : self.width] = 1
        return joint


@dataclass(frozen=True)
class _Gathering:
    """Most of its sums are lists with a line for each row, which adding in block order joins."""

    kernel: RowKernel
    observer: Observer
    likelihood: Likelihood | None

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        return self.from_pieces(rows, span, self.piece(rows, span, entries))

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        observer = self.observer
        weighed, latents = observer.weigh(self.likelihood, rows, span, entries)
        # No pivot shows when float32 would not do, so it is not tried.
        table = as_table(rows, observer.algorithm.variational)
        records = self.kernel.accumulate(weighed, table, exact=True)
        is_scaled = observer.model.has_noise_scales(observer.mode)  # nothing else needs the counts
        counts = observer.model.view.entry_cells(entries) if is_scaled else np.zeros(span.count)
        return latents._asdict() | {"counts": counts, "records": records}

    def from_pieces(self, rows: Rows, span: Span, statistics: Sums) -> Sums:
        latents = Latents.among(statistics)
        scales = rows["scale"][span.in_table] if "scale" in rows else np.ones(span.count)
        return {
            "records": list(statistics["records"]),
            "old": list(unknowns_of(rows, span, self.kernel.problem.rank)),
            "scales": scales.tolist(),
            "counts": statistics["counts"].tolist(),
            "excess": latents.excess.tolist(),
            "constant": latents.constant,
            "gross": latents.gross,
        }
