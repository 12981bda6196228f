"""What a fit keeps on a worker between its tasks.

A residence lasts only while the worker knows the task that made it. The scheduler forgets that
task when the driver lets go of it or dies, so nothing outlives its job.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import pyarrow as pa
from distributed import Worker, get_worker
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from pmf_dask.engine.deal import Deal
from pmf_dask.engine.inheritance import Inheritance
from pmf_dask.engine.memory import USABLE_SHARE, Budget
from pmf_dask.engine.post import HANDLER, Envelope, Mailbox
from pmf_dask.engine.share import Share
from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Model
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.store import Store
from pmf_dask.workers.tasks import PROCESS_BYTES
from pmf_dask.workers.watch import SetbackError

METRIC = "pmf-dask"  # in each heartbeat: every residence's epoch and progress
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
    inheritance: Inheritance | None = None


@dataclass(frozen=True)
class Stay:
    """One worker's part in a crew."""

    crew: str
    problem: Problem
    addresses: tuple[str, ...]
    deal: Deal
    member: int
    worker_id: str  # a worker that is restarted may keep its address, but not this
    budget: Budget


@dataclass(frozen=True)
class Survey:
    worker_id: str
    host: str
    threads: int
    limit: int  # 0 if it has none of its own
    machine_memory: int
    usable_share: float
    taken: int


@dataclass
class Residence:
    stay: Stay
    worker: Worker
    mailbox: Mailbox = field(default_factory=Mailbox)
    share: Share | None = None
    epoch: str | None = None  # the one that is running
    progress: tuple[int, dict[str, float]] = (0, {})  # sweeps of that epoch, and the last trace
    is_closed: bool = False

    def check(self) -> None:
        if self.is_closed or self.worker.status in _CLOSING:
            raise SetbackError(f"The worker at {self.worker.address} has left the fit.")


_RESIDENCES: dict[tuple[str, str], Residence] = {}  # by worker id and crew
_moving_in = threading.Lock()


def survey(dask_worker: Worker) -> Survey:
    release_freed_memory()
    manager = dask_worker.memory_manager
    shares = (manager.memory_spill_fraction, manager.memory_pause_fraction, USABLE_SHARE)
    in_use = psutil.Process().memory_info().rss
    return Survey(
        worker_id=dask_worker.id,
        host=socket.gethostname(),
        threads=dask_worker.state.nthreads,
        limit=manager.memory_limit or 0,
        machine_memory=MEMORY_LIMIT,
        usable_share=min(share for share in shares if share),
        taken=max(in_use, PROCESS_BYTES + _reserved(dask_worker)),
    )


def move_in(stay: Stay) -> None:
    """The task whose key is (crew, member)."""
    worker, budget = get_worker(), stay.budget
    with _moving_in:
        if worker.id != stay.worker_id:
            raise SetbackError(f"The worker at {worker.address} was restarted.")
        if PROCESS_BYTES + _reserved(worker) + budget.own > budget.capacity.usable:
            raise SetbackError(f"Another fit has just taken memory on {worker.address}.")
        _RESIDENCES[worker.id, stay.crew] = Residence(stay, worker)

    def receive(crew: str, key: Any, letter: Envelope) -> None:
        if found := _RESIDENCES.get((worker.id, crew)):
            found.mailbox.put(tuple(key), letter.content)

    async def settle() -> None:
        worker.handlers[HANDLER] = receive
        worker.metrics[METRIC] = _progress

    asyncio.run_coroutine_threadsafe(settle(), worker.loop.asyncio_loop).result()  # type: ignore[attr-defined]
    threading.Thread(target=_expire, args=(worker, stay.crew, stay.member), daemon=True).start()


@contextlib.contextmanager
def occupied(crew: str, epoch: str) -> Iterator[Residence]:
    worker = get_worker()
    residence = _RESIDENCES.get((worker.id, crew))
    if residence is None:
        raise SetbackError(f"The worker at {worker.address} has left the fit.")
    residence.progress, residence.epoch = (0, {}), epoch
    try:
        yield residence
    finally:
        residence.epoch = None


async def evict(crew: str, dask_worker: Worker) -> None:
    """Stop the crew's epoch, and wait a little for its memory."""
    await asyncio.to_thread(_close, dask_worker, crew)


def release_freed_memory() -> None:
    """Allocators keep what was freed, but Dask counts it against the worker's limit."""
    pa.default_memory_pool().release_unused()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)


def _close(worker: Worker, crew: str) -> None:
    residence = _RESIDENCES.get((worker.id, crew))
    if residence is None:
        return
    residence.is_closed, was_running = True, residence.epoch is not None
    deadline = time.monotonic() + _LEAVE_SECONDS
    while residence.epoch is not None and time.monotonic() < deadline:
        time.sleep(0.02)
    residence.share = None
    _RESIDENCES.pop((worker.id, crew), None)
    if was_running:
        gc.collect()  # the traceback of the epoch that was stopped refers to its arrays
    release_freed_memory()


def _expire(worker: Worker, crew: str, member: int) -> None:
    while (worker.id, crew) in _RESIDENCES:
        if (crew, member) not in worker.state.tasks or worker.status in _CLOSING:
            _close(worker, crew)
        time.sleep(_LOOK_SECONDS)


def _residents(worker: Worker) -> list[Residence]:
    return [found for found in list(_RESIDENCES.values()) if found.worker is worker]


def _reserved(worker: Worker) -> int:
    return sum(found.stay.budget.own for found in _residents(worker))


def _progress(worker: Worker) -> dict[str, tuple[int, dict[str, float]]]:
    return {epoch: found.progress for found in _residents(worker) if (epoch := found.epoch)}
