"""The workers that a fit is using now. When they change, or anything fails, new groups form."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
from distributed import Future

from pmf_dask.engine import worker_state
from pmf_dask.engine.balance import Balance
from pmf_dask.engine.communication import LEADER
from pmf_dask.engine.epoch import Epoch, EpochPart, run_epoch
from pmf_dask.engine.memory import Capacity
from pmf_dask.engine.placement import Placement, Planner
from pmf_dask.engine.preflight import check_workers
from pmf_dask.engine.tasks import stage_name, submit, unwrap
from pmf_dask.engine.watch import RetryableError, Roster, Watch
from pmf_dask.engine.worker_state import METRIC, Assignment, Problem, WorkerInfo
from pmf_dask.storage.dataset import DatasetManifest, DatasetReader

_UNDISTURBED = 0.05  # the share of an epoch that compiling may take, if it is to show a speed


def inspect_workers(watch: Watch, data: DatasetReader) -> tuple[list[Capacity], dict[str, str]]:
    """What the workers that are there now offer, and by address their ids."""
    addresses = list(watch.workers())
    check_workers(watch, addresses, [data.store])
    infos = watch.run(addresses, worker_state.inspect_worker)
    for address, reply in zip(addresses, infos, strict=True):
        if isinstance(reply, Exception):
            raise RetryableError(f"The worker at {address} does not answer: {reply}.")
    ids = {address: info.worker_id for address, info in zip(addresses, infos, strict=True)}
    return _capacities(addresses, infos), ids


def _capacities(addresses: Sequence[str], infos: Sequence[WorkerInfo]) -> list[Capacity]:
    neighbours, capacities = Counter(info.host for info in infos), []
    for address, info in zip(addresses, infos, strict=True):
        limit = info.limit or info.machine_memory // neighbours[info.host]
        usable = int(limit * info.usable_share)
        capacities.append(Capacity(address, info.threads, limit, usable, info.taken))
    return capacities


class WorkerGroups:
    """One group, or several of which each runs some of the chains."""

    def __init__(
        self, watch: Watch, problem: Problem, planner: Planner, balance: Balance, chains: int
    ) -> None:
        self._watch, self._problem, self._planner, self._balance = watch, problem, planner, balance
        self._capacities, self._ids = inspect_workers(watch, problem.data)
        self.placement = self._place(chains)
        self.placement.require_room()
        self.addresses = tuple(self._ids)
        self._groups = {stage_name("shard"): plan for plan in self.placement.plans}
        parents = [problem.warm_start.store] if problem.warm_start else []
        check_workers(watch, self.addresses, [problem.out, *parents])
        self._assignments: list[Future[Any]] = []
        self._demand = ask_for_threads(watch, problem.data.manifest, self._capacities)
        self._is_loaded = False

    def is_outdated(self, chains: int) -> bool:
        """Whether the workers' speeds, or the chains that are left, call for another placement."""
        if not self._balance.is_due and (chains == self.placement.chains or len(self._groups) == 1):
            return False
        self._balance.postpone()
        return _arrangement(self._place(chains)) != _arrangement(self.placement)

    def run(
        self, epoch: Epoch, report: Callable[[int, dict[str, float]], None]
    ) -> list[list[EpochPart]]:
        """By group, each member's part. `report` gets the sweeps done and the last trace."""
        chains, count = list(epoch.starts.items()), len(self._groups)
        epochs = {
            name: replace(epoch, starts=dict(chains[number::count]))
            for number, name in enumerate(self._groups)
        }

        def look(roster: Roster) -> None:
            started = {
                address: worker["metrics"].get(METRIC, {}).get(epoch.name)
                for address, worker in self._watch.everyone.items()
            }
            self._require([a for a in self.addresses if not (started.get(a) or a in done)], roster)
            leaders = [plan.addresses[LEADER] for plan in self._groups.values()]
            found = (done[a].progress if a in done else started.get(a) for a in leaders)
            if progress := list(filter(None, found)):
                report(sum(sweeps for sweeps, _ in progress), progress[0][1])

        done, stage = dict[str, EpochPart](), stage_name("epoch")
        futures = [
            self._pin(partial(run_epoch, name, epochs[name]), (stage, self.addresses.index(a)), a)
            for name, plan in self._groups.items()
            for a in plan.addresses
        ]
        try:
            for outcome in self._watch.as_done(futures, look):
                part = unwrap(outcome)
                done[part.address] = part
        finally:
            _release(futures)
        self._measure(done)
        return [[done[address] for address in plan.addresses] for plan in self._groups.values()]

    def close(self) -> None:
        """Workers that cannot be reached now clean up by themselves, once the tasks are gone."""
        _release(self._assignments + self._demand)
        for name, plan in self._groups.items():
            self._watch.tell(plan.addresses, worker_state.tear_down, name)

    def set_up(self) -> None:
        for name, plan in self._groups.items():
            for member, (address, budget) in enumerate(
                zip(plan.addresses, plan.budgets, strict=True)
            ):
                assignment = Assignment(
                    group=name,
                    problem=self._problem,
                    addresses=plan.addresses,
                    partition=plan.partition,
                    member=member,
                    worker_id=self._ids[address],
                    budget=budget,
                )
                task = partial(worker_state.set_up, assignment)
                self._assignments.append(self._pin(task, (name, member), address))
        for outcome in self._watch.as_done(
            self._assignments, partial(self._require, self.addresses)
        ):
            unwrap(outcome)

    def _place(self, chains: int) -> Placement:
        """By the measured speeds, unless the fast workers lack the room."""
        placement = self._planner.place(self._balance.rated(self._capacities), chains)
        return placement if placement.has_room else self._planner.place(self._capacities, chains)

    def _measure(self, parts: dict[str, EpochPart]) -> None:
        startup = max(part.startup_seconds for part in parts.values())
        if not self._is_loaded:
            self._is_loaded = True
            self._balance.restart(max(part.loading_seconds for part in parts.values()))
        elif startup < _UNDISTURBED * max(part.busy_seconds for part in parts.values()):
            ordered = [parts[address] for address in self.addresses]
            shares = [share for plan in self._groups.values() for share in plan.partition.shares]
            work = [share * part.progress[0] for share, part in zip(shares, ordered, strict=True)]
            self._balance.measure(self._capacities, work, [own.busy_seconds for own in ordered])

    def _pin(self, task: Callable[[], Any], key: tuple[str, int], address: str) -> Future[Any]:
        return submit(self._watch.client, task, key, workers=[address])

    def _require(self, yet_to_start: Sequence[str], roster: Roster) -> None:
        """A worker that pauses or retires ends the task that it is running, but starts none."""
        self._watch.require(self.addresses)
        for address in yet_to_start:
            if address not in roster:
                raise RetryableError(f"The worker at {address} is paused or is leaving.")


def _arrangement(placement: Placement) -> list[Any]:
    return [(p.addresses, [own.tolist() for own in p.partition.holders]) for p in placement.plans]


def _release(futures: Sequence[Future[Any]]) -> None:
    for future in futures:
        future.release()


ENTRIES_PER_THREAD = 500_000  # with fewer, workers mostly wait for each other
_MOST_THREADS = 4096


def ask_for_threads(
    watch: Watch, data: DatasetManifest, capacities: Sequence[Capacity]
) -> list[Future[Any]]:
    """Tell an adaptive cluster how large to be, until these are released.

    Dask asks for a thread for each long task, running or waiting. A fit runs one task on each
    worker, so it adds tasks that wait for ever. A cluster that does not adapt ignores them.
    """
    wanted = math.ceil(data.training_entries / ENTRIES_PER_THREAD)
    wanted = min(wanted, max(map(len, data.blocks)), _MOST_THREADS)
    if wanted <= sum(own.threads for own in capacities):
        return []
    name = stage_name("demand")
    watch.run_on_scheduler(_expect_to_last, dask.utils.key_split(name))
    return [
        submit(watch.client, int, (name, number), resources={name: 1})  # which no worker has
        for number in range(wanted - len(capacities))
    ]


def _expect_to_last(kind: str) -> None:
    dask.config.set({f"distributed.scheduler.default-task-durations.{kind}": "1h"})
