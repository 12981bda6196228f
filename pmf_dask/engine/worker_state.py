"""What a fit keeps on a worker between its tasks.

A worker state lasts only while the worker knows the task that made it. The scheduler forgets that
task when the driver lets go of it or dies, so nothing outlives its job.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
from distributed import Worker, get_worker
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from pmf_dask.engine.allocator import release_freed_memory
from pmf_dask.engine.communication import HANDLER, Envelope, Mailbox
from pmf_dask.engine.memory import USABLE_SHARE, Budget
from pmf_dask.engine.partition import Partition
from pmf_dask.engine.shard import Shard
from pmf_dask.engine.tasks import PROCESS_BYTES
from pmf_dask.engine.warm_start import WarmStart
from pmf_dask.engine.watch import RetryableError
from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Model, Rows
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.store import Store

METRIC = "pmf-dask"  # in each heartbeat: every worker state's epoch and progress
_LOOK_SECONDS = 0.5
_LEAVE_SECONDS = 5.0  # a kernel that is being compiled cannot be interrupted
_CLOSING = (Status.closing, Status.closed, Status.failed)


@dataclass(frozen=True)
class Problem:
    """What stays the same for a whole fit."""

    data: DatasetReader
    out: Store
    model: Model
    seed: int
    cells: Array  # (n, order): the monitored cells
    warm_start: WarmStart | None = None
    bands: int | None = None  # by default the cost model's


@dataclass(frozen=True)
class Assignment:
    """One worker's part in a group."""

    group: str
    problem: Problem
    addresses: tuple[str, ...]
    partition: Partition
    member: int
    worker_id: str  # a worker that is restarted may keep its address, but not this
    budget: Budget


@dataclass(frozen=True)
class WorkerInfo:
    worker_id: str
    host: str
    threads: int
    limit: int  # 0 if it has none of its own
    machine_memory: int
    usable_share: float
    taken: int


@dataclass
class WorkerState:
    assignment: Assignment
    worker: Worker
    mailbox: Mailbox = field(default_factory=Mailbox)
    shard: Shard | None = None
    rows: Rows | None = None  # the shard's table
    saved: str | None = None  # the key of the global values of the snapshot that it equals
    epoch: str | None = None  # the one that is running
    progress: tuple[int, dict[str, float]] = (0, {})  # sweeps of that epoch, and the last trace
    is_closed: bool = False

    def check(self) -> None:
        if self.is_closed or self.worker.status in _CLOSING:
            raise RetryableError(f"The worker at {self.worker.address} has left the fit.")


_STATES: dict[tuple[str, str], WorkerState] = {}  # by worker id and group
_setting_up = threading.Lock()


def inspect_worker(dask_worker: Worker) -> WorkerInfo:
    release_freed_memory()
    manager = dask_worker.memory_manager
    shares = (manager.memory_spill_fraction, manager.memory_pause_fraction, USABLE_SHARE)
    in_use = psutil.Process().memory_info().rss
    return WorkerInfo(
        worker_id=dask_worker.id,
        host=socket.gethostname(),
        threads=dask_worker.state.nthreads,
        limit=manager.memory_limit or 0,
        machine_memory=MEMORY_LIMIT,
        usable_share=min(share for share in shares if share),
        taken=max(in_use, PROCESS_BYTES + _reserved(dask_worker)),
    )


def set_up(assignment: Assignment) -> None:
    """The task whose key is (group, member)."""
    worker, budget = get_worker(), assignment.budget
    with _setting_up:
        if worker.id != assignment.worker_id:
            raise RetryableError(f"The worker at {worker.address} was restarted.")
        if PROCESS_BYTES + _reserved(worker) + budget.own > budget.capacity.usable:
            raise RetryableError(f"Another fit has just taken memory on {worker.address}.")
        _STATES[worker.id, assignment.group] = WorkerState(assignment, worker)

    def receive(group: str, key: Any, message: Envelope) -> None:
        if found := _STATES.get((worker.id, group)):
            found.mailbox.put(tuple(key), message.content)

    async def settle() -> None:
        worker.handlers[HANDLER] = receive
        worker.metrics[METRIC] = _progress

    asyncio.run_coroutine_threadsafe(settle(), worker.loop.asyncio_loop).result()  # type: ignore[attr-defined]
    threading.Thread(
        target=_expire, args=(worker, assignment.group, assignment.member), daemon=True
    ).start()


@contextlib.contextmanager
def occupied(group: str, epoch: str) -> Iterator[WorkerState]:
    worker = get_worker()
    state = _STATES.get((worker.id, group))
    if state is None:
        raise RetryableError(f"The worker at {worker.address} has left the fit.")
    state.progress, state.epoch = (0, {}), epoch
    try:
        yield state
    finally:
        state.epoch = None


async def tear_down(group: str, dask_worker: Worker) -> None:
    """Stop the group's epoch, and wait a little for its memory."""
    await asyncio.to_thread(_close, dask_worker, group)


def _close(worker: Worker, group: str) -> None:
    state = _STATES.get((worker.id, group))
    if state is None:
        return
    state.is_closed, was_running = True, state.epoch is not None
    deadline = time.monotonic() + _LEAVE_SECONDS
    while state.epoch is not None and time.monotonic() < deadline:
        time.sleep(0.02)
    if state.shard:
        state.shard.close()
    state.shard = state.rows = None
    _STATES.pop((worker.id, group), None)
    if was_running:
        gc.collect()  # the traceback of the epoch that was stopped refers to its arrays
    release_freed_memory()


def _expire(worker: Worker, group: str, member: int) -> None:
    while (worker.id, group) in _STATES:
        if (group, member) not in worker.state.tasks or worker.status in _CLOSING:
            _close(worker, group)
        time.sleep(_LOOK_SECONDS)


def _states_on(worker: Worker) -> list[WorkerState]:
    return [found for found in list(_STATES.values()) if found.worker is worker]


def _reserved(worker: Worker) -> int:
    return sum(found.assignment.budget.own for found in _states_on(worker))


def _progress(worker: Worker) -> dict[str, tuple[int, dict[str, float]]]:
    return {epoch: found.progress for found in _states_on(worker) if (epoch := found.epoch)}
