"""Placing a fit on workers: all in one group, or in several that run chains side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from pmf_dask.engine.cost import Prediction, Workload
from pmf_dask.engine.memory import Capacity, MemoryPlan, plan_memory
from pmf_dask.engine.options import USUAL_LINK
from pmf_dask.engine.partition import Partition
from pmf_dask.models.protocol import Model
from pmf_dask.storage.dataset import DatasetManifest, DatasetReader

EFFICIENT = 0.7  # the least share of an ideal speed-up that a suggested cluster has
_MOST_SUGGESTED = 1024  # workers
_GROUP_PENALTY = 0.02  # each group loads all blocks again


@dataclass(frozen=True)
class Placement:
    plans: list[MemoryPlan]  # one for each group
    predictions: list[Prediction]
    chains: int

    @property
    def seconds(self) -> float:
        """For a sweep of one chain, as a run's summary counts it."""
        turns = math.ceil(self.chains / len(self.plans))
        return max(own.seconds for own in self.predictions) * turns / self.chains

    @property
    def has_room(self) -> bool:
        return all(plan.has_room for plan in self.plans)

    def require_room(self) -> None:
        for plan in self.plans:
            plan.require_room()

    def workers(self) -> list[dict[str, Any]]:
        return [
            worker | {"received_per_sweep": int(received)}
            for plan, prediction in zip(self.plans, self.predictions, strict=True)
            for worker, received in zip(plan.summary(), prediction.received, strict=True)
        ]


@dataclass(frozen=True)
class Planner:
    model: Model
    data: DatasetManifest
    workload: Workload
    link: float = USUAL_LINK

    @classmethod
    def of(
        cls, model: Model, data: DatasetReader, bands: int | None, link: float = USUAL_LINK
    ) -> Planner:
        return cls(model, data.manifest, Workload.of(model, data, bands), link)

    def place(self, capacities: Sequence[Capacity], chains: int) -> Placement:
        """The fastest that has room. If none has, the one that needs least."""
        counts = [n for n in range(1, min(chains, len(capacities)) + 1) if chains % n == 0]
        each = [self._in_groups(capacities, count, chains) for count in counts]
        return min(
            (own for own in each if own.has_room),
            key=lambda own: own.seconds * (1 + _GROUP_PENALTY * len(own.plans)),
            default=each[0],
        )

    def suggest(self, worker: Capacity, chains: int) -> dict[str, Any]:
        """The most such workers that stay efficient, or else the fewest that have room."""
        best: dict[str, Any] = {}
        most = min(_MOST_SUGGESTED, chains * max(map(len, self.data.blocks)))
        banded = [replace(self, workload=own) for own in self.workload.banded()]
        alone = min(own.workload.on(1, worker.threads).seconds for own in banded)
        for count in (2**power for power in range(most.bit_length())):
            each = {own.workload.grid.bands: own.place([worker] * count, chains) for own in banded}
            if seconds := {bands: own.seconds for bands, own in each.items() if own.has_room}:
                bands = min(seconds, key=seconds.__getitem__)
                if best and alone / seconds[bands] / count < EFFICIENT:
                    break
                best = {"workers": count, "bands": bands, "seconds_per_sweep": seconds[bands]}
        return best

    def _in_groups(self, capacities: Sequence[Capacity], groups: int, chains: int) -> Placement:
        plans, predictions = [], []
        for start, stop in pairwise(len(capacities) * n // groups for n in range(groups + 1)):
            own = capacities[start:stop]
            partition = Partition(self.workload.grid, tuple(c.threads * c.speed for c in own))
            plans.append(plan_memory(self.model, self.data, partition, own))
            streamed = np.array([budget.streamed_bytes for budget in plans[-1].budgets])
            predictions.append(self.workload.predict(partition, self.link, streamed))
        return Placement(plans, predictions, chains)
