"""One plan, from its first sweep to its written run: a trial, or the fit that goes on from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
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
from pmf_dask.engine.driver import Driver, Progress
from pmf_dask.engine.warm_start import WarmStart
from pmf_dask.engine.worker_state import Problem
from pmf_dask.fitting.plan import Plan
from pmf_dask.fitting.views import manifest_fields
from pmf_dask.kernels.layout import Array
from pmf_dask.results.assessment import Assessment, ValidationSet
from pmf_dask.results.writer import Outcome, RunWriter
from pmf_dask.storage.checkpoints import STATE, Chain, Checkpoint, read_packet, read_traces
from pmf_dask.storage.run import FACTORS, RunReader
from pmf_dask.storage.store import Store

_SWEEPS_TO_MEET = 800


@dataclass(frozen=True)
class Trial:
    """A finished fit that did not see some cells. The next fit goes on from where it ended."""

    run: RunReader
    resumed_from: int

    @property
    def loses(self) -> bool:
        return bool((self.run.manifest.summary["validation"] or {}).get("loses"))

    @property
    def quality(self) -> float:
        """Of its lists."""
        return float(self.run.manifest.summary["validation"].get("ndcg", 0.0))

    @property
    def components(self) -> int:
        return int(self.run.manifest.summary["effective_rank"])

    def discard(self) -> None:
        """Its summary stays, so that a fit which resumes decides as before."""
        for folder in (STATE, FACTORS):
            self.run.store.delete(folder)

    def warm_start(self, shape: tuple[int, ...]) -> WarmStart:
        known = zip(map(np.arange, shape), self.run.manifest.modes, strict=True)
        positions = [np.where(at < mode.size, at, -1) for at, mode in known]
        return WarmStart(self.run.store, self.run.require_state("a fit").chains, positions)


class Fit:
    def __init__(
        self,
        client: Client,
        plan: Plan,
        unseen: ValidationSet,
        out: Store,
        seed: int,
        trial: Trial | None,
        is_trial: bool = False,
    ) -> None:
        plan = plan.continued(trial.run.manifest.summary["sweeps"]) if trial else plan
        self.client, self.plan = client, (plan := plan.completed(client, unseen.data))
        self.unseen, self.data, self.out = unseen, unseen.data, out
        self.trial, self.is_trial = trial, is_trial
        reading = plan.reading(self.data)
        cells = monitored_cells(reading.shape, seed)[: None if plan.samples else 0]
        start = plan.parent.warm_start if plan.parent else None
        start = trial.warm_start(self.data.shape) if trial else start
        self.problem = Problem(
            reading, out, plan.model, seed, cells, start, plan.recipe.get("bands")
        )
        self._verdicts: dict[int, Convergence] = {}

    def run(
        self, report: Callable[[Progress], None], held_out: ValidationSet | None = None
    ) -> RunReader:
        client = self.client
        driver = Driver(client, self.problem, self.plan.schedule, report)

        def assess(run: RunReader) -> Assessment:
            unseen = self.unseen.of_view(run.view_name)
            if self.trial is None or self.is_trial:
                return unseen.assess(client, run, keeps_cells=self.is_trial)
            trial = self.trial.run.view(run.view_name)
            if held_out:
                return held_out.of_view(run.view_name).take_over(client, trial)
            return unseen.assess_after(client, run, trial)

        def write(last: Checkpoint) -> None:
            resumed_from = driver.resumed_from or (self.trial.resumed_from if self.trial else 0)
            outcome = self._outcome(last, resumed_from)
            RunWriter(client, self.data, self.out, self.plan.model, outcome).write(assess)

        driver.run(lambda checkpoint: self._judge(checkpoint).verdict != "not-converged", write)
        return RunReader.open(self.out.url)

    def _traces(self, chains: list[Chain]) -> dict[str, Array]:
        each = [read_traces(self.out, chain) for chain in chains]
        return {name: np.stack([own[name] for own in each]) for name in each[0]}

    def _judge(self, checkpoint: Checkpoint) -> Convergence:
        if checkpoint.sweep not in self._verdicts:
            warmup = self.plan.schedule.warmup_at(checkpoint.sweep)
            kept = {name: t[:, warmup:] for name, t in self._traces(checkpoint.chains).items()}
            # Chains that can turn into each other have one mode, and get longer to meet.
            structure, cap = self.plan.model.structure, self.plan.schedule.stops[-1]
            is_late = checkpoint.sweep >= min(cap, _SWEEPS_TO_MEET)
            may_pool = structure.is_identified or not getattr(structure, "rotates", False)
            may_pool |= is_late
            entries = self.plan.evidence() if may_pool else None
            self._verdicts[checkpoint.sweep] = judge_chains(kept, entries)
        return self._verdicts[checkpoint.sweep]

    def _outcome(self, last: Checkpoint, resumed_from: int) -> Outcome:
        plan, request, chains, others = self.plan, self.plan.request, last.chains, []
        if plan.samples:
            kept, convergence = plan.schedule.kept_at(last.sweep), self._judge(last)
            draws = [[chain.draws[sweep] for sweep in kept] for chain in chains]
        else:
            best = max(
                chains, key=lambda c: plan.model.score(read_packet(self.out, c.state.shared))
            )
            # Warm starts all begin where their parent ended, and so say nothing of stability.
            others = [] if plan.parent else [own.state for own in chains if own is not best]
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
            scalar_draws=plan.request.settings.draws if plan.request.algorithm.variational else 1,
            traces=self._traces(chains),
            warmup=warmup,
            cells=self.problem.cells[:, : len(self.data.shape)],
            convergence=convergence,
            summary=summary,
            ends=[chain.state for chain in chains],
            origin=plan.origin(),
            sides=plan.sides,
            pattern=plan.pattern,
            context=plan.context,
            confidence=plan.confidence,
            has_usual_rank=plan.has_usual_rank,
            log_scale=plan.log_scale,
            bounds=plan.bounds,
            is_cut_short=plan.recipe["sweeps"] is not None,
            other_starts=others,
            trial=self.trial.run if self.trial else None,
            clusters=(request.samples, request.settings.clusters)
            if plan.preset.finds_clusters
            else None,
            views=manifest_fields(self.data, plan.facts),
        )

    def _summary(self, last: Checkpoint) -> dict[str, Any]:
        recipe, data = self.plan.recipe, self.data.manifest
        return {
            key: recipe[key] for key in ("model", "method", "rank", "absent", "seed", "chains")
        } | {
            **({"chosen_because": self.plan.chosen_because} if self.plan.chosen_because else {}),
            "settings": self.plan.model.choices() | recipe["set"],
            "modes": [mode.name for mode in data.modes],
            "shape": list(self.data.shape),
            "fingerprint": data.fingerprint,
            "seconds_per_sweep": last.seconds / sum(chain.sweep for chain in last.chains),
            "init": parent.summary(self.out) if (parent := self.plan.parent) else None,
            "version": version("pmf-dask"),
            "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        }
