"""Workers' measured speeds, and when it pays to move blocks by them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmf_dask.engine.memory import Capacity

_LEAST_GAIN = 0.1  # of an epoch. Speeds drift by nearly as much
_LEAST_LOSS = 1.0  # seconds
_SLOWEST = 0.01  # of the mean, so that a stalled worker keeps enough to be measured again


class Balance:
    """Blocks move once the waiting for slow workers has cost as much as moving them would."""

    def __init__(self) -> None:
        self._speeds: dict[str, float] = {}  # of a thread, by address
        self._lost = self._loading = 0.0

    def rated(self, capacities: Sequence[Capacity]) -> list[Capacity]:
        """A worker that has not been measured counts as average."""
        return [replace(own, speed=self._speeds.get(own.name, 1.0)) for own in capacities]

    def restart(self, loading_seconds: float) -> None:
        """For blocks that have just been placed."""
        self._lost, self._loading = 0.0, loading_seconds

    def postpone(self) -> None:
        self._lost = 0.0

    def measure(
        self, capacities: Sequence[Capacity], work: Sequence[float], busy: Sequence[float]
    ) -> None:
        """After an epoch in which these workers did so much work in so many seconds."""
        threads, done, seconds = np.array([[own.threads for own in capacities], work, busy])
        if (has_work := (done > 0) & (seconds > 0)).sum() < 2:
            return
        rates = np.divide(done, seconds, np.zeros(len(done)), where=has_work)
        speeds = rates / threads * threads[has_work].sum() / rates.sum()
        for own, speed in zip(capacities, speeds.tolist(), strict=True):
            self._speeds |= {own.name: max(speed, _SLOWEST)} if speed else {}
        lost = seconds.max() - done.sum() / rates.sum()
        self._lost = self._lost + lost if lost > _LEAST_GAIN * seconds.max() else 0.0

    @property
    def is_due(self) -> bool:
        return self._lost > max(self._loading, _LEAST_LOSS)
