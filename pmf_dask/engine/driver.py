"""Driving a fit: run epochs on a group, commit their checkpoints, and recover from what fails."""

from __future__ import annotations

import logging
import random
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from distributed import Client
from obstore.exceptions import BaseError as BucketError

from pmf_dask.engine.balance import Balance
from pmf_dask.engine.communication import LEADER
from pmf_dask.engine.epoch import ChainPart, Epoch, EpochPart
from pmf_dask.engine.memory import NoRoomError, size
from pmf_dask.engine.placement import Planner
from pmf_dask.engine.schedule import Schedule
from pmf_dask.engine.sweep import NotFiniteError
from pmf_dask.engine.tasks import stage_name, submit, unwrap
from pmf_dask.engine.watch import POLL_SECONDS, ClusterError, RetryableError, Watch
from pmf_dask.engine.worker_group import WorkerGroups
from pmf_dask.engine.worker_state import Problem
from pmf_dask.errors import DivergenceError, FitError, access_error, is_passing
from pmf_dask.storage import config
from pmf_dask.storage.checkpoints import (
    Chain,
    Checkpoint,
    DamagedPacketError,
    History,
    Packet,
    Snapshot,
    read_packet,
)
from pmf_dask.storage.store import Store

log = logging.getLogger(__name__)

WORK_PER_CHECKPOINT = 30  # an epoch lasts at least this many times what its checkpoint costs
MAX_FAILURES = 5  # without progress; a worker that runs out of memory does so every time
_BATCH = 64  # packets that one task checks


@dataclass(frozen=True)
class Progress:
    sweeps: int  # over all chains
    planned: int  # up to the next point at which the fit may end
    trace: dict[str, float]


class Driver:
    def __init__(
        self,
        client: Client,
        problem: Problem,
        schedule: Schedule,
        report: Callable[[Progress], None],
    ) -> None:
        self.problem, self.schedule, self.report = problem, schedule, report
        self.history = History(problem.out)
        self.resumed_from = self.history.latest.sweep
        self._watch, self._interval = Watch(client), config.seconds("checkpoint-interval")
        self._planner = Planner.of(problem.model, problem.data, problem.bands)
        self._balance = Balance()
        self._group: WorkerGroups | None = None
        self._is_checked = False  # whether the checkpoint that we start from has been read
        self._epoch_length, self._commit_seconds = 1, 0.0
        self._costs: deque[float] = deque(maxlen=3)  # of the last checkpoints
        self._furthest, self._failures = self.resumed_from, 0

    def run(
        self, is_enough: Callable[[Checkpoint], bool], finish: Callable[[Checkpoint], None]
    ) -> None:
        """Sweep until the chains finish, the cap is reached, or a stop `is_enough`; `finish`."""
        if self.resumed_from:
            log.info("Resuming from sweep %d.", self.resumed_from)
        try:
            while True:
                try:
                    self._sweep_on(is_enough)
                    return finish(self.history.latest)
                except (RetryableError, DamagedPacketError) as error:
                    self._recover(error)
        except NotFiniteError as error:
            raise DivergenceError(
                f"{error}, so the fit stopped. {self.history.describe()} Look for extreme values "
                "in the data, or try --set dtype=float64 or a lower --rank."
            ) from error
        except ClusterError as error:
            raise FitError(f"{error} {self.history.describe()}") from error
        except (OSError, BucketError) as error:
            problem = access_error(error, self.problem.out)
            if not is_passing(problem):
                raise problem from None
            raise FitError(f"{problem} {self.history.describe()}") from error

    def _recover(self, error: RetryableError | DamagedPacketError) -> None:
        self._failures += 1
        if self._failures > MAX_FAILURES:
            raise ClusterError(
                f"{error} The fit has failed {self._failures} times without getting further. If "
                "workers are dying, give them more memory. Repeat the command to resume."
            ) from error
        if isinstance(error, DamagedPacketError) and error.packet:
            self.history.drop_if_damaged(error.packet)
            self._is_checked = False
            self.resumed_from = min(self.resumed_from, self.history.latest.sweep)
        log.warning("%s Going on from sweep %d.", error, self.history.latest.sweep)
        self._epoch_length = 1
        if isinstance(error, RetryableError):
            # Unevenly, so that two fits that got in each other's way do not meet again.
            time.sleep(random.uniform(0.5, 1.5) * POLL_SECONDS * self._failures)

    def _sweep_on(self, is_enough: Callable[[Checkpoint], bool]) -> None:
        self.history.delete_strays()
        if not self._is_checked:
            self._check_packets(self.history.latest)
            self._is_checked = True
        parts: list[EpochPart] = []
        try:
            while not self._is_done(self.history.latest, is_enough):
                parts = self._run_epoch(self._current_group())
        finally:
            self._close_group()
        for number, part in enumerate(parts if len(parts) > 1 else ()):
            log.info(
                "Worker %d held %s of rows and %s of blocks, and received %s a sweep.",
                number,
                *map(size, (part.row_bytes, part.block_bytes, part.received_per_sweep)),
            )

    def _check_packets(self, checkpoint: Checkpoint) -> None:
        """Draws and traces are not read until the end, when it would be late to go back."""
        packets, name, client = checkpoint.packets(), stage_name("check"), self._watch.client
        futures = [
            submit(client, partial(_read, self.problem.out, packets[at : at + _BATCH]), (name, at))
            for at in range(0, len(packets), _BATCH)
        ]
        for outcome in self._watch.gather(futures):
            unwrap(outcome)

    def _is_done(self, checkpoint: Checkpoint, is_enough: Callable[[Checkpoint], bool]) -> bool:
        stops = self.schedule.stops
        if checkpoint.chains and all(chain.finished for chain in checkpoint.chains):
            return True
        return checkpoint.sweep >= stops[-1] or (
            checkpoint.sweep in stops and is_enough(checkpoint)
        )

    def _current_group(self) -> WorkerGroups:
        if self._group and self._group.addresses != tuple(roster := self._watch.roster()):
            log.info("The cluster now has %d worker(s), so blocks are assigned anew.", len(roster))
            self._close_group()
        chains = sum(not own.finished for own in self.history.latest.chains) or self.schedule.chains
        if self._group and self._group.is_outdated(chains):
            log.info("Blocks move, to suit the workers' speeds and the chains that are left.")
            self._close_group()
        if self._group is None:
            self._group = self._form_group(chains)
            self._group.set_up()
            plans = self._group.placement.plans
            if len(plans) > 1:
                log.info("%d groups of workers run chains side by side.", len(plans))
            if streamed := sum(budget.streamed_bytes for own in plans for budget in own.budgets):
                log.info("%s of blocks do not fit in memory and are streamed.", size(streamed))
        return self._group

    def _form_group(self, chains: int) -> WorkerGroups:
        """There was room when the fit began, so a lack of it now may pass: workers come back."""
        deadline = None
        while True:
            try:
                return WorkerGroups(self._watch, self.problem, self._planner, self._balance, chains)
            except NoRoomError as error:
                if deadline is None:
                    deadline = time.monotonic() + self._watch.patience
                    log.warning("%s Waiting up to %g s for room.", error, self._watch.patience)
                if time.monotonic() > deadline:
                    raise ClusterError(str(error)) from error
                time.sleep(2 * POLL_SECONDS)

    def _close_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _run_epoch(self, group: WorkerGroups) -> list[EpochPart]:
        before, began = self.history.latest, time.perf_counter() - self._commit_seconds
        stop = min(stop for stop in self.schedule.stops if stop > before.sweep)
        end = min(stop, before.sweep + self._epoch_length)
        starts = {n: chain.state for n, chain in enumerate(before.chains) if not chain.finished}
        epoch = Epoch(
            name=uuid.uuid4().hex[:12],
            starts={**starts} or dict.fromkeys(range(self.schedule.chains)),
            sweeps=range(before.sweep + 1, end + 1),
            draws=self.schedule.stored_from(end),
        )
        done, planned = sum(chain.sweep for chain in before.chains), stop * self.schedule.chains
        groups = group.run(epoch, lambda n, trace: self.report(Progress(done + n, planned, trace)))
        chains, parts = dict(enumerate(before.chains)), [part for own in groups for part in own]
        for number in epoch.starts:
            by_member = [part.chains[number] for part in parts if number in part.chains]
            chains[number] = _extended(chains.get(number), by_member, epoch.draws)
        ended = time.perf_counter()
        seconds = max(ended - began - max(part.startup_seconds for part in parts), 1e-3)
        self.history.commit(
            Checkpoint(sweep=end, chains=list(chains.values()), seconds=before.seconds + seconds)
        )
        sweeps = sum(own[LEADER].progress[0] for own in groups)
        self.report(Progress(done + sweeps, planned, parts[LEADER].progress[1]))
        if end > self._furthest:
            self._furthest, self._failures = end, 0
        cost = self._commit_seconds + max(part.checkpoint_seconds for part in parts)
        self._epoch_length = self._next_length(len(epoch.sweeps), seconds, cost)
        self._commit_seconds = time.perf_counter() - ended
        return parts

    def _next_length(self, sweeps: int, seconds: float, cost: float) -> int:
        """From the last epoch's sweeps and time, and how much of that its checkpoint took."""
        per_sweep = max(seconds - cost, seconds / 10) / sweeps
        # The least of a few, or one stall of the store would put the next checkpoint far off.
        self._costs.append(min(cost, seconds))
        wanted = max(self._interval, WORK_PER_CHECKPOINT * min(self._costs))
        return max(1, int(wanted / per_sweep))


def _read(store: Store, packets: list[Packet]) -> None:
    for packet in packets:
        read_packet(store, packet)


def _extended(before: Chain | None, parts: list[ChainPart], draws: set[int]) -> Chain:
    leader = parts[LEADER]
    snapshots = {
        sweep: Snapshot(
            rows=[packet for part in parts for packet in part.rows[sweep]], shared=params
        )
        for sweep, params in leader.params.items()
    }
    assert leader.trace is not None
    stored = (before.draws if before else {}) | snapshots
    return Chain(
        sweep=leader.sweep,
        finished=leader.finished,
        state=snapshots[leader.sweep],
        draws={sweep: snapshot for sweep, snapshot in stored.items() if sweep in draws},
        traces=[*(before.traces if before else []), leader.trace],
    )
