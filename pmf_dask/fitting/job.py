"""A whole fit: claim the run, try the model on hidden cells, and go on with all of them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distributed import Client

from pmf_dask.diagnostics.heldout import FEWEST_CELLS
from pmf_dask.engine.driver import Progress
from pmf_dask.engine.memory import Capacity, NoRoomError
from pmf_dask.engine.placement import Planner
from pmf_dask.engine.watch import RetryableError, Watch
from pmf_dask.engine.worker_group import inspect_workers
from pmf_dask.errors import InputError
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.plan import Plan, digest, make_plan, second_choice, trial_options
from pmf_dask.fitting.single import Fit, Trial
from pmf_dask.fitting.trial import FEWEST_PERIODS, hide_in_views, hide_last_period
from pmf_dask.fitting.tuning import Tuning
from pmf_dask.models.implicit import TUNED, starting_settings
from pmf_dask.models.inference.views import MOST_ROTATED
from pmf_dask.results.assessment import ValidationSet
from pmf_dask.results.describe import as_text
from pmf_dask.storage.checkpoints import WORK
from pmf_dask.storage.claims import Claim
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.manifest import MANIFEST
from pmf_dask.storage.run import RunReader
from pmf_dask.storage.store import Store

log = logging.getLogger(__name__)

_TUNING_SWEEPS = (12, 6)  # from a cold start, and from a warm one


def fit(
    data: DatasetReader,
    out: Store,
    options: FitOptions,
    cluster: AbstractContextManager[Client],
    report: Callable[[Progress], None],
    overwrite: bool = False,
    holds_out: bool = False,
    scores_lists: bool = False,
) -> None:
    """Leave a finished run at `out`. One that is already there is kept, and a begun one resumes.

    With `holds_out`, the trial's cells count as held out, though the run goes on to learn them.
    With `scores_lists`, its lists are scored on them whatever the model.
    """
    if options.absent and data.manifest.views:
        raise InputError("Each view has its own --absent, which ingest sets. Leave it out here.")
    plan = make_plan(options, data)
    options = options.model_copy(update={"model": plan.recipe["model"]})
    if plan.parent and out.contains(plan.parent.warm_start.store):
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
        _require_room(client, plan, data)
        with claim.held() as own:
            if own is not None:
                if plan.chosen_because:
                    log.info("The model is %s: %s.", options.model, plan.chosen_because)
                trial, share = None, options.validation * (holds_out or not plan.model.is_exact)
                if unseen := _trial_cells(client, plan, data, share):
                    unseen = replace(unseen, wants_lists=scores_lists)
                    plan, trial = _Trials(client, data, unseen, own, options, report).run(plan)
                    log.info("Going on with all entries.")
                held_out = ValidationSet(data, wants_lists=scores_lists)
                Fit(client, plan, held_out, own, options.seed, trial).run(
                    report, unseen if holds_out else None
                )


def _require_room(client: Client, plan: Plan, data: DatasetReader) -> None:
    with suppress(RetryableError):  # the driver plans again, and recovers from these
        data = plan.reading(data)
        planner = Planner.of(plan.model, data, plan.recipe.get("bands"))
        planner.place(inspect_workers(Watch(client), data)[0], chains=1).require_room()


def memory_plan(
    data: DatasetReader, options: FitOptions, workers: Client | list[Capacity], link: float
) -> dict[str, Any]:
    """For a running cluster, or for one that is only imagined."""
    plan = make_plan(options, data)
    data = plan.reading(data)
    if isinstance(workers, Client):
        workers, _ = inspect_workers(Watch(workers), data)
    planner, chains = Planner.of(plan.model, data, options.bands, link), plan.schedule.chains
    placement = planner.place(workers, chains)
    placement.require_room()
    return {
        "workers": placement.workers(),
        "storage": sum(data.shape) * plan.model.layout.row_bytes * plan.schedule.most_states(),
        "groups": len(placement.plans),
        "bands": planner.workload.grid.bands,
        "seconds_per_sweep": placement.seconds,
        "suggested": planner.suggest(max(workers, key=lambda own: own.usable), chains),
    }


def _trial_cells(
    client: Client, plan: Plan, data: DatasetReader, share: float
) -> ValidationSet | None:
    """None if held-out cells judge the fit, or if there is nothing to judge it on."""
    time, absent, unseen = plan.request.time, plan.request.absent, None
    if not share:
        return None
    if time is not None and data.shape[time] >= FEWEST_PERIODS:
        unseen = hide_last_period(data, time, absent)
    grows = plan.preset.has_views and plan.has_usual_rank and not plan.parent
    is_judged = _has_enough(ValidationSet(data)) and not (plan.preset.is_tuned or grows)
    if not _has_enough(unseen) and not is_judged:
        unseen = hide_in_views(client, data, share, absent)
    return unseen if _has_enough(unseen) else None


def _has_enough(unseen: ValidationSet | None) -> bool:
    return unseen is not None and unseen.data.manifest.heldout_entries >= FEWEST_CELLS


@dataclass
class _Trials:
    """Each is a run in the work folder, so a fit that resumes finds those that are done."""

    client: Client
    data: DatasetReader
    unseen: ValidationSet
    out: Store
    options: FitOptions
    report: Callable[[Progress], None]

    def run(self, plan: Plan) -> tuple[Plan, Trial]:
        """With the plan to go on with.

        If the first trial loses, the second choice gets one. If that loses too, a sampler's first
        trial, which was short, gets a longer one.
        """
        options, trial = self.options, None
        log.info("Trying the model on %s.", self.unseen.name)
        if plan.preset.is_tuned:
            options, trial = self._tune(plan)
            plan = self._in_place_of(plan, options)
            if not plan.samples:
                return plan, trial
        if plan.preset.first_rank and trial is None:
            options, trial = self._grow(plan)
            plan = self._in_place_of(plan, options)
        else:
            trial = self._attempt("0", trial_options(options, plan)[0], trial)
        longer = trial_options(options, plan)[1:]
        if trial.loses and (other := second_choice(options, plan)):
            log.info("It loses to the baseline, so each row gets its own noise.")
            other_plan = self._in_place_of(plan, other)
            second = self._attempt("other", trial_options(other, other_plan)[0], None)
            plan, trial = (plan, trial) if second.loses else (other_plan, second)
        if trial.loses and longer:
            trial = self._attempt("1", longer[0], trial)
        return plan, trial

    def _in_place_of(self, plan: Plan, options: FitOptions) -> Plan:
        if options.set == self.options.set and options.rank == plan.request.stated_rank:
            return plan
        new = make_plan(options, self.data)
        return replace(new, chosen_because=plan.chosen_because, has_usual_rank=plan.has_usual_rank)

    def _grow(self, plan: Plan) -> tuple[FitOptions, Trial]:
        first = trial_options(self.options, plan)[0]

        def attempt(rank: int, settings: dict[str, Any], before: Trial | None) -> Trial:
            return self._attempt(f"rank-{rank}", first.model_copy(update={"rank": rank}), None)

        tuning = Tuning(attempt, plan.request.rank, {})
        best = tuning.search(set(), partial(self._may_grow, plan))
        return self.options.model_copy(update={"rank": tuning.rank}), best

    def _may_grow(self, plan: Plan, rank: int) -> bool:
        if not plan.has_usual_rank or plan.parent or rank > sorted(self.data.shape)[-2]:
            return False
        if plan.preset.has_views and rank > MOST_ROTATED:
            return False
        larger = make_plan(self.options.model_copy(update={"rank": rank}), self.data)
        try:
            _require_room(self.client, larger, self.data)
        except NoRoomError:
            log.warning("The workers have no room for rank %d, which may be better.", rank)
            return False
        log.info("All of the rank is in use, so it grows to %d.", rank)
        return True

    def _tune(self, plan: Plan) -> tuple[FitOptions, Trial]:
        """By point estimates. A warm start keeps what its parent chose."""

        def options_for(rank: int, settings: dict[str, Any]) -> FitOptions:
            changes = {"rank": rank, "set": self.options.set | settings}
            return self.options.model_copy(update=changes)

        def attempt(rank: int, settings: dict[str, Any], before: Trial | None) -> Trial:
            sweeps = _TUNING_SWEEPS[before is not None or plan.parent is not None]
            own = settings | {"dtype": plan.request.settings.dtype}
            changes = {"method": "map", "sweeps": sweeps, "warmup": None, "chains": 1, "set": own}
            name = digest({"rank": rank, **settings})[:12]
            trial = self._attempt(name, options_for(rank, {}).model_copy(update=changes), before)
            log.info("Rank %d, %s: NDCG %.4f.", rank, as_text(settings), trial.quality)
            return trial

        given = plan.request.settings
        tuning = Tuning(attempt, plan.request.rank, starting_settings(given, plan.facts))
        free = {name for name in TUNED if getattr(given, name) is None}
        best = tuning.search(free, partial(self._may_grow, plan))
        return options_for(tuning.rank, tuning.settings), best

    def _attempt(self, name: str, options: FitOptions, before: Trial | None) -> Trial:
        store, unseen = self.out / f"{WORK}/trial-{name}", self.unseen
        if is_done := store.get(MANIFEST) is not None:
            run = RunReader.open(store.url)
        else:
            plan = make_plan(options, unseen.data)
            fit = Fit(self.client, plan, unseen, store, options.seed, before, is_trial=True)
            run = fit.run(self.report)
            store.delete(WORK)
        resumed = run.manifest.summary["sweeps" if is_done else "resumed_from"]
        return Trial(run, resumed or (before.resumed_from if before else 0))
