"""A whole fit: claim the run, sweep, judge, and write."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np
from distributed import Client

from pmf_dask.diagnostics.convergence import (
    Convergence,
    judge_chains,
    judge_optimizer,
    monitored_cells,
)
from pmf_dask.engine.crew import plan_on
from pmf_dask.engine.driver import Driver, Progress
from pmf_dask.engine.memory import Capacity, plan_memory, row_bytes
from pmf_dask.engine.residence import Problem
from pmf_dask.errors import InputError
from pmf_dask.kernels.layout import Array
from pmf_dask.models.catalogue import VARIATIONAL
from pmf_dask.models.zeros import reads_zeros
from pmf_dask.options import FitOptions
from pmf_dask.plan import Plan, make_plan
from pmf_dask.results.writer import Outcome, RunWriter
from pmf_dask.storage.checkpoints import Chain, Checkpoint, read_traces
from pmf_dask.storage.claims import Claim
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.filled import FilledReader
from pmf_dask.storage.packets import read_packet
from pmf_dask.storage.store import Store
from pmf_dask.workers.watch import SetbackError, Watch


def fit(
    data: DatasetReader,
    out: Store,
    options: FitOptions,
    cluster: AbstractContextManager[Client],
    report: Callable[[Progress], None],
    overwrite: bool = False,
) -> None:
    """Leave a finished run at `out`. One that is already there is kept, and a begun one resumes."""
    plan, data = _plan(options, data)
    if plan.parent and out.contains(plan.parent.inheritance.store):
        raise InputError(f"--out {out} is the run of --init, which never changes. Choose another.")
    if out.contains(data.store) or data.store.contains(out):
        raise InputError(
            f"--out {out} is the data set {data.store}, or one lies in the other. Choose a place "
            "beside it."
        )
    claim = Claim(out, "run", plan.recipe, overwrite)
    if claim.is_finished():
        return
    with cluster as client:
        # Before the claim, so that a refusal leaves nothing behind and overwrites nothing.
        with suppress(SetbackError):  # the driver plans again, and recovers from these
            plan_on(Watch(client), plan.model, data)[0].require_room()
        with claim.held() as own:
            if own is not None:
                _Fit(plan, data, own, options.seed).run(client, report)


def memory_plan(
    data: DatasetReader, options: FitOptions, workers: Client | list[Capacity]
) -> dict[str, Any]:
    """For a running cluster, or for one that is only imagined."""
    plan, data = _plan(options, data)
    if isinstance(workers, Client):
        memory, _ = plan_on(Watch(workers), plan.model, data)
    else:
        memory = plan_memory(plan.model, data.manifest, workers)
    memory.require_room()
    state = sum(data.shape) * row_bytes(plan.model)
    return {"workers": memory.summary(), "storage": state * plan.schedule.most_states()}


def _plan(options: FitOptions, data: DatasetReader) -> tuple[Plan, DatasetReader]:
    """With the data set as its model reads it."""
    plan = make_plan(options, data)
    return plan, FilledReader.of(data) if reads_zeros(plan.model) else data


class _Fit:
    def __init__(self, plan: Plan, data: DatasetReader, out: Store, seed: int) -> None:
        self.plan, self.data, self.out = plan, data, out
        cells = monitored_cells(data.shape, seed)
        cells, inheritance = (
            cells if plan.samples else cells[:0],
            plan.parent.inheritance if plan.parent else None,
        )
        self.problem = Problem(data, out, plan.model, seed, cells, inheritance)
        self._verdicts: dict[int, Convergence] = {}

    def run(self, client: Client, report: Callable[[Progress], None]) -> None:
        driver = Driver(client, self.problem, self.plan.schedule, report)

        def write(last: Checkpoint) -> None:
            outcome = self._outcome(last, driver.resumed_from)
            RunWriter(client, self.data, self.out, self.plan.model, outcome).write()

        driver.run(lambda checkpoint: self._judge(checkpoint).verdict != "not-converged", write)

    def _traces(self, chains: list[Chain]) -> dict[str, Array]:
        each = [read_traces(self.out, chain) for chain in chains]
        return {name: np.stack([own[name] for own in each]) for name in each[0]}

    def _judge(self, checkpoint: Checkpoint) -> Convergence:
        if checkpoint.sweep not in self._verdicts:
            warmup = self.plan.schedule.warmup_at(checkpoint.sweep)
            kept = {name: t[:, warmup:] for name, t in self._traces(checkpoint.chains).items()}
            self._verdicts[checkpoint.sweep] = judge_chains(kept)
        return self._verdicts[checkpoint.sweep]

    def _outcome(self, last: Checkpoint, resumed_from: int) -> Outcome:
        plan, chains = self.plan, last.chains
        if plan.samples:
            kept, convergence = plan.schedule.kept_at(last.sweep), self._judge(last)
            draws = [[chain.draws[sweep] for sweep in kept] for chain in chains]
        else:
            best = max(
                chains, key=lambda c: plan.model.score(read_packet(self.out, c.state.shared))
            )
            chains, kept, draws = [best], [best.sweep], [[best.state]]
            convergence = judge_optimizer(best.finished, best.sweep)
        warmup = plan.schedule.warmup_at(chains[0].sweep)
        summary = self._summary(last) | {
            "sweeps": chains[0].sweep,
            "warmup": warmup,
            "draws": len(kept) * len(chains) * plan.samples,
            "resumed_from": resumed_from,
        }
        return Outcome(
            sampled=plan.samples,
            draws=draws,
            draw_sweeps=kept,
            scalar_draws=plan.request.settings.draws if plan.recipe["method"] in VARIATIONAL else 1,
            traces=self._traces(chains),
            warmup=warmup,
            cells=self.problem.cells,
            convergence=convergence,
            summary=summary,
            ends=[chain.state for chain in chains],
            origin=plan.origin(),
            sides=plan.sides,
        )

    def _summary(self, last: Checkpoint) -> dict[str, Any]:
        recipe, data = self.plan.recipe, self.data.manifest
        return {
            key: recipe[key] for key in ("model", "method", "rank", "absent", "seed", "chains")
        } | {
            "settings": self.plan.model.choices() | recipe["set"],
            "modes": [mode.name for mode in data.modes],
            "shape": list(self.data.shape),
            "fingerprint": data.fingerprint,
            "seconds_per_sweep": last.seconds / sum(chain.sweep for chain in last.chains),
            "init": parent.summary(self.out) if (parent := self.plan.parent) else None,
            "version": version("pmf-dask"),
            "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        }
