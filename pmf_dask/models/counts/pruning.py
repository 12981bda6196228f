"""Trying to do without the weakest component.

Coordinate ascent keeps components that only split a source or fit noise: the ELBO is higher without
them, but lower on the way there. So whenever progress slows, the state is put aside and the weakest
component is emptied. The trial is kept if it soon overtakes where the old state was heading.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models.counts.model import LIVE_SHARE, CountModel
from pmf_dask.models.protocol import (
    GlobalStep,
    Rows,
    RowStep,
    Shared,
    Span,
    Step,
    Sums,
    keep_shared,
)

TRIAL_SWEEPS = 40
SLOW_GAINS = (1e-3, 1e-4, 1e-5)  # nats per entry and sweep; each failed trial moves on to the next
_EMPTIED = 1e-30
_ASIDE = "aside "
_LEAVE, _PUT_ASIDE, _TAKE_BACK = range(3)


class PruningModel(CountModel):
    """During a trial it reports the state that was put aside, so its ELBO never falls."""

    def row_arrays(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        arrays = super().row_arrays()
        return arrays | {_ASIDE + name: line for name, line in arrays.items()}

    def sweep(self, number: int) -> list[Step]:
        moves = [RowStep(mode, _move_rows, keep_shared) for mode in self.spec.modes]
        return [*super().sweep(number), GlobalStep(partial(self._decide, number)), *moves]

    def fold_in(self, mode: int) -> list[Step]:
        def end_trial(shared: Shared, rng: np.random.Generator) -> Shared:
            return _settled(shared) | {"move": _TAKE_BACK if "aside" in shared else _LEAVE}

        moves = [RowStep(m, _move_rows, keep_shared) for m in self.spec.modes]
        return [GlobalStep(end_trial), *moves, *super().fold_in(mode)]

    def _decide(self, number: int, shared: Shared, rng: np.random.Generator) -> Shared:
        objective, aside = shared["objective"], shared.get("aside")
        gain = objective - shared.get("previous", objective)
        shared = {k: v for k, v in shared.items() if k != "aside"}
        shared |= {"previous": objective, "gain": gain, "move": _LEAVE, "sweep": number}
        if aside:
            elapsed = number - aside["sweep"]
            if objective > aside["objective"] + elapsed * abs(aside["gain"]):
                return shared
            if elapsed < TRIAL_SWEEPS:
                return shared | {"aside": aside}
            return aside | {"failures": aside.get("failures", 0) + 1, "move": _TAKE_BACK}
        shares, failures = self.shares(shared), shared.get("failures", 0)
        if (shares > LIVE_SHARE).sum() < 2:
            return shared | {"failures": len(SLOW_GAINS)}
        if number <= TRIAL_SWEEPS or failures >= len(SLOW_GAINS):
            return shared
        if gain > SLOW_GAINS[failures] * self.spec.entry_count:
            return shared
        weakest = np.where(shares > LIVE_SHARE, shares, np.inf).argmin()
        factor = np.where(np.arange(len(shares)) == weakest, _EMPTIED, 1.0)
        weights = shared["weights"] | {
            "log_typical": shared["weights"]["log_typical"] + np.log(factor)
        }
        return shared | {"aside": shared, "weights": weights, "move": _PUT_ASIDE}

    def watch(self, shared: Shared, rows: Rows, cells: Array) -> dict[str, Any]:
        return super().watch(_settled(shared), rows, cells)

    def score(self, shared: Shared) -> float:
        return super().score(_settled(shared))

    def finished(self, shared: Shared) -> bool:
        return super().finished(shared) and shared.get("failures", 0) >= len(SLOW_GAINS)

    def effective_rank(self, shared: Shared, strengths: Array) -> int:
        return super().effective_rank(_settled(shared), strengths)

    def report_rows(self, rows: Rows, shared: Shared, mode: int) -> dict[str, Array]:
        if "aside" in shared:
            rows = {name: rows[_ASIDE + name] for name in rows if _ASIDE + name in rows}
        return super().report_rows(rows, _settled(shared), mode)

    def report_shared(self, shared: Shared) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        return super().report_shared(_settled(shared))

    def draw_scalars(
        self, shared: Shared, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        return super().draw_scalars(_settled(shared), draws, rng)


def _settled(shared: Shared) -> Shared:
    return shared.get("aside", shared)


def _move_rows(shared: Shared, key: np.uint64, rows: Rows, span: Span) -> Sums:
    for name in (name for name in rows if _ASIDE + name in rows):
        live, aside = rows[name][span.in_table], rows[_ASIDE + name][span.in_table]
        if shared["move"] == _PUT_ASIDE:
            aside[:] = live
        elif shared["move"] == _TAKE_BACK:
            live[:] = aside
    if shared["move"] == _PUT_ASIDE:  # wake the other components where they had gone to sleep
        rows["typical"][span.in_table] = rows["mean"][span.in_table]
    return {}
