"""The task that each worker runs: from a checkpoint, some sweeps, to the packets of the next."""

from __future__ import annotations

import time
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from distributed import secede
from numba.core import event

from pmf_dask.engine.allocator import release_freed_memory, reusing_freed_memory
from pmf_dask.engine.blas import one_blas_thread
from pmf_dask.engine.communication import LEADER, WorkerCommunicator
from pmf_dask.engine.scratch import ScratchFile
from pmf_dask.engine.shard import Shard
from pmf_dask.engine.sweep import Sweeper
from pmf_dask.engine.worker_state import WorkerState, occupied
from pmf_dask.models.protocol import Globals, Rows
from pmf_dask.storage.checkpoints import (
    PACKETS,
    Packet,
    RowPacket,
    Snapshot,
    read_packet,
    read_rows,
    row_chunks,
    write_packet,
)
from pmf_dask.storage.dataset import StoredBlock


@dataclass(frozen=True)
class Epoch:
    name: str  # of this attempt alone
    starts: dict[int, Snapshot | None]  # by chain
    sweeps: range
    draws: set[int]


@dataclass
class ChainPart:
    """What one worker wrote for one chain. Only the leader writes global values and traces."""

    sweep: int = 0
    finished: bool = False
    rows: dict[int, list[RowPacket]] = field(default_factory=dict)  # by sweep
    params: dict[int, Packet] = field(default_factory=dict)
    trace: Packet | None = None


@dataclass(frozen=True)
class EpochPart:
    address: str
    chains: dict[int, ChainPart]
    progress: tuple[int, dict[str, float]]
    loading_seconds: float
    startup_seconds: float  # that, compiling, and the chains' random starts
    busy_seconds: float
    checkpoint_seconds: float
    row_bytes: int
    block_bytes: int
    received_per_sweep: float


class _CompileClock(event.Listener):
    """Wall time during which any thread compiles a kernel or loads one from disk."""

    def __init__(self) -> None:
        self.seconds, self._threads, self._since = 0.0, 0, 0.0

    def on_start(self, _: Any) -> None:
        if not self._threads:
            self._since = time.perf_counter()
        self._threads += 1

    def on_end(self, _: Any) -> None:
        if self._threads == 1:
            self.seconds += time.perf_counter() - self._since
        self._threads = max(self._threads - 1, 0)


def run_epoch(group: str, epoch: Epoch) -> EpochPart:
    # This task waits for its peers. If it kept its slot, two fits could wait for each other.
    secede()
    with (
        occupied(group, epoch.name) as state,
        WorkerCommunicator(
            state.worker,
            state.assignment.addresses,
            group,
            epoch.name,
            state.mailbox,
            state.check,
        ) as comm,
        ThreadPoolExecutor(state.assignment.budget.capacity.threads, "pmf-dask") as pool,
        one_blas_thread(),
        reusing_freed_memory(),
        np.errstate(all="ignore"),  # every step's result is checked
        event.install_listener("numba:compiler_lock", _CompileClock()) as compiling,
    ):
        began, assignment = time.perf_counter(), state.assignment
        shard = state.shard = state.shard or _load_shard(state, pool)
        release_freed_memory()  # or what earlier epochs left between their arrays piles up
        sweeper = Sweeper(shard, comm, pool, assignment.budget.capacity.threads)
        runner = _ChainRunner(epoch, sweeper, pool, state)
        loading = startup = time.perf_counter() - began
        chains = {}
        for chain, start in sorted(epoch.starts.items(), key=lambda own: not runner.holds(own[1])):
            began = time.perf_counter() - compiling.seconds
            params = runner.start(chain) if start is None else runner.restore(start)
            took = time.perf_counter() - compiling.seconds - began
            if start is None:
                startup += took
            else:
                runner.checkpoint_seconds += took
            chains[chain] = runner.advance(chain, params)
        return EpochPart(
            address=state.worker.address,
            chains=chains,
            progress=state.progress,
            loading_seconds=loading,
            startup_seconds=startup + compiling.seconds,
            busy_seconds=sweeper.busy_seconds,
            checkpoint_seconds=runner.checkpoint_seconds,
            row_bytes=sum(array.nbytes for array in runner.rows.values()),
            block_bytes=shard.block_bytes,
            received_per_sweep=runner.received_per_sweep,
        )


def _load_shard(state: WorkerState, pool: Executor) -> Shard:
    assignment, problem = state.assignment, state.assignment.problem

    def read(view: int, mode: int, number: int) -> StoredBlock:
        state.check()
        return problem.data.view_block(view, mode, number)

    cells = problem.cells if assignment.member == LEADER else problem.cells[:0]
    return Shard(
        problem.model,
        assignment.partition,
        assignment.member,
        read,
        cells,
        pool,
        assignment.budget.streamed,
        ScratchFile(state.worker.local_directory) if assignment.budget.streamed else None,
    )


class _ChainRunner:
    """Takes the chains in turn, so that one table of rows serves them all."""

    def __init__(self, epoch: Epoch, sweeper: Sweeper, pool: Executor, state: WorkerState) -> None:
        self.epoch, self.sweeper, self.pool, self.state = epoch, sweeper, pool, state
        self.shard, self.problem = sweeper.shard, state.assignment.problem
        self.out = self.problem.out
        self.leads = self.shard.member == LEADER
        self.rows: Rows = state.rows or self.shard.zeroed_rows()
        state.rows = self.rows
        self.checkpoint_seconds = self.received_per_sweep = 0.0

    def advance(self, chain: int, params: Globals) -> ChainPart:
        model, seed, part = self.problem.model, self.problem.seed, ChainPart()
        traces, received, self.state.saved = [], self.sweeper.received_bytes, None
        for sweep in self.epoch.sweeps:
            params = self.sweeper.run(model.sweep(sweep), self.rows, params, (seed, chain, sweep))
            part.sweep, part.finished = sweep, model.finished(params)
            traces.append(model.watch(params, self.rows, self.shard.cells) if self.leads else {})
            scalars = {name: float(x) for name, x in traces[-1].items() if not np.ndim(x)}
            self.state.progress = self.state.progress[0] + 1, scalars
            if part.finished or sweep == self.epoch.sweeps[-1]:
                break
            if sweep in self.epoch.draws:
                self._save(chain, params, part)
        swept = part.sweep - self.epoch.sweeps[0] + 1
        self.received_per_sweep = (self.sweeper.received_bytes - received) / swept
        began = time.perf_counter()
        self._save(chain, params, part)
        self.state.saved = self._key(chain, part.sweep, "shared")
        if self.leads:
            columns = {name: np.array([line[name] for line in traces]) for name in traces[0]}
            part.trace = write_packet(self.out, self._key(chain, part.sweep, "trace"), columns)
        self.checkpoint_seconds += time.perf_counter() - began
        return part

    def start(self, chain: int) -> Globals:
        problem = self.problem
        for array in self.rows.values():
            array.fill(0)
        params = self.sweeper.run(problem.model.start(), self.rows, {}, (problem.seed, chain, 0))
        if problem.warm_start is None:
            return params
        steps = problem.model.warm_start(problem.warm_start.load(chain, self.shard, self.rows))
        self.sweeper.send_rows(self.rows)
        # A last number keeps these steps' random numbers apart from those of the start.
        return self.sweeper.run(steps, self.rows, params, (problem.seed, chain, 0, 1))

    def holds(self, snapshot: Snapshot | None) -> bool:
        """The members agree, since all of them wrote that snapshot, and none has swept since."""
        return snapshot is not None and snapshot.shared.key == self.state.saved

    def restore(self, snapshot: Snapshot) -> Globals:
        def read(mode: int, chunk: range) -> None:
            place = self.shard.span(mode, chunk.start, chunk.stop).in_table
            for name, lines in read_rows(self.out, snapshot, mode, chunk).items():
                self.rows[name][place] = lines

        if not self.holds(snapshot):
            self._for_own_chunks(read)
            self.sweeper.send_rows(self.rows)
        return read_packet(self.out, snapshot.shared)

    def _save(self, chain: int, params: Globals, part: ChainPart) -> None:
        def write(mode: int, chunk: range) -> RowPacket:
            place = self.shard.span(mode, chunk.start, chunk.stop).in_table
            key = self._key(chain, part.sweep, f"{mode}-{chunk.start}")
            packet = write_packet(self.out, key, {n: a[place] for n, a in self.rows.items()})
            return RowPacket(**dict(packet), mode=mode, start=chunk.start, stop=chunk.stop)

        part.rows[part.sweep] = self._for_own_chunks(write)
        if self.leads:
            key = self._key(chain, part.sweep, "shared")
            part.params[part.sweep] = write_packet(self.out, key, params)

    def _for_own_chunks(self, function: Any) -> list[Any]:
        shard = self.shard
        chunks = [
            (m, c) for m in shard.modes for c in row_chunks(shard.partition.rows(m, shard.member))
        ]
        return list(self.pool.map(lambda chunk: function(*chunk), chunks))

    def _key(self, chain: int, sweep: int, what: str) -> str:
        return f"{PACKETS}/{self.epoch.name}-{chain}-{sweep}-{what}"
