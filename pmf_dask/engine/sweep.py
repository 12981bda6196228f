"""Running a model's steps. Every member of a group runs this same code on its own shard.

Random numbers are keyed by their place in the run and sums follow a fixed tree, so the result is
the same for any number of members and threads.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from pmf_dask.engine.communication import LEADER, Communicator, all_to_all, from_leader
from pmf_dask.engine.rounds import Round, exchange_rows, one_behind, plan_rounds
from pmf_dask.engine.shard import Shard
from pmf_dask.engine.tree import Nodes, TreeSum
from pmf_dask.errors import FitError
from pmf_dask.kernels.random import make_key
from pmf_dask.models.protocol import EntryUpdate, Globals, GlobalStep, Rows, RowStep, Step, Sums

BLOCKS_AHEAD = 4  # for each thread: those that are being read, waiting or running


class NotFiniteError(FitError):
    """A step gave NaN or infinity."""


class Sweeper:
    """Rows are updated in place: they are this member's own copy, and are saved only when whole."""

    def __init__(self, shard: Shard, comm: Communicator, pool: Executor, threads: int) -> None:
        self.shard, self.comm, self._pool, self._threads = shard, comm, pool, threads
        self.received_bytes = 0  # of rows and statistics
        self.busy_seconds = 0.0  # of the mean thread, which waited for no other member meanwhile
        partition, grid, layout = shard.partition, shard.grid, shard.model.layout
        wishes = [
            [shard.positions_within(mode, partition.rows(mode, owner)) for mode in shard.modes]
            for owner in partition.members
        ]
        wishes = all_to_all(comm, wishes)
        self._peers = [member for member in partition.members if member != comm.me]
        self._rounds = [
            plan_rounds(shard, mode, {peer: wishes[peer][mode] for peer in self._peers})
            for mode in shard.modes
        ]
        self._travelling = sorted(layout.arrays.keys() - layout.private)
        self._terms = [{n: term for term, n in enumerate(own.tolist())} for own in grid.heads]
        self._spans = [
            {
                number: shard.span(mode, blocks[number].start, blocks[number].stop)
                for own in self._rounds[mode]
                for number in (*own.heads, *own.blocks)
            }
            for mode, blocks in enumerate(grid.blocks)
        ]

    def run(
        self, steps: list[Step], rows: Rows, params: Globals, place: tuple[int, ...]
    ) -> Globals:
        """Run the steps of the sweep at `place`, which is (seed, chain, sweep)."""
        for number, step in enumerate(steps):
            params = self._step(step, rows, params, (*place, number))
        return params

    def send_rows(self, rows: Rows) -> None:
        """Send own rows to the members that refer to them."""
        for rounds in self._rounds:
            exchange_rows(self.comm, {name: rows[name] for name in self._travelling}, rounds)

    def _step(self, step: Step, rows: Rows, params: Globals, place: tuple[int, ...]) -> Globals:
        if isinstance(step, GlobalStep):
            return self._on_leader(lambda rng: step.update(params, rng), params, place)
        comm, mode, key = self.comm, step.mode, make_key(*place, "rows")
        total, channel, written = TreeSum(len(self._terms[mode])), comm.open(), self._travelling
        if isinstance(step, RowStep):
            rounds = self._without_entries(mode, lambda s: step.update(params, key, rows, s), total)
        elif step.skip and step.skip(params):
            return params
        else:
            rounds = self._from_entries(mode, step.prepare(params, key), rows, total)
            written = written * step.writes

        def reported() -> Iterator[Round]:
            yield from rounds
            if comm.me != LEADER:
                comm.send(LEADER, channel, 0, total.nodes)

        received = exchange_rows(comm, {name: rows[name] for name in written}, reported())
        self.received_bytes += received

        def finish(rng: np.random.Generator) -> Globals:
            for peer in self._peers:
                total.merge(comm.receive(peer, channel, 0))
            _require_finite(sums := total.total, place)
            return step.finish(params, sums, rng)

        return self._on_leader(finish, params, place)

    def _without_entries(
        self, mode: int, update: Callable[[Any], Sums], total: TreeSum
    ) -> Iterator[Round]:
        rounds, spans = self._rounds[mode], self._spans[mode]
        results = self._map(lambda n: update(spans[n]), [n for own in rounds for n in own.heads])
        for own in rounds:
            for head in own.heads:
                total.add(self._terms[mode][head], next(results))
            yield own

    def _from_entries(
        self, mode: int, update: EntryUpdate, rows: Rows, total: TreeSum
    ) -> Iterator[Round]:
        """Gives each round once its rows are new. Their sums go into `total`."""
        shard, comm, rounds, spans = self.shard, self.comm, self._rounds[mode], self._spans[mode]
        blocks, bands, terms = shard.grid.blocks[mode], shard.grid.bands_of(mode), self._terms[mode]
        owners, channel, unsolved = shard.partition.owners[mode], comm.open(), dict[int, TreeSum]()

        def run(number: int) -> Sums | TreeSum:
            block, span, tiles = blocks[number], spans[number], shard.entries(mode, number)
            if block.pieces * bands == 1:
                return update.block(rows, span, *tiles)
            pieces = TreeSum(block.pieces * bands)
            for band, entries in zip(shard.tiles[mode][number], tiles, strict=True):
                pieces.add(band * block.pieces + block.piece, update.piece(rows, span, entries))
            if pieces.is_whole and owners[number] == comm.me:
                return update.from_pieces(rows, span, pieces.total)
            return pieces

        def add(head: int, nodes: Nodes) -> None:
            unsolved.setdefault(head, TreeSum(blocks[head].pieces * bands)).merge(nodes)

        def compute(turn: int, own: Round) -> tuple[int, Round]:
            outgoing: dict[int, dict[int, Nodes]] = {}
            for number in own.blocks:
                if isinstance(result := next(results), TreeSum):
                    add(number - blocks[number].piece, result.nodes)
                else:
                    total.add(terms[number], result)
            for head in list(unsolved):
                if (owner := int(owners[head])) != comm.me:
                    outgoing.setdefault(owner, {})[head] = unsolved.pop(head).nodes
            for owner, message in outgoing.items():
                comm.send(owner, channel, turn, message)
            return turn, own

        numbers = [number for own in rounds for number in own.blocks]
        results = self._map(run, numbers, lambda number: shard.read_ahead(mode, number))
        computed: Iterator[tuple[int, Round]] = (compute(*each) for each in enumerate(rounds))
        for turn, own in one_behind(computed) if bands > 1 else computed:
            for sender in own.senders:
                for head, nodes in comm.receive(sender, channel, turn).items():
                    self.received_bytes += sum(np.asarray(a).nbytes for a in _leaves(nodes, []))
                    add(head, nodes)
            for head in filter(unsolved.__contains__, own.heads):
                sums = update.from_pieces(rows, spans[head], unsolved.pop(head).total)
                total.add(terms[head], sums)
            yield own

    def _map(
        self,
        function: Callable[[int], Any],
        numbers: list[int],
        announce: Callable[[int], None] = lambda _: None,
    ) -> Iterator[Any]:
        """The threads keep some blocks ahead of whoever takes the results."""

        def timed(number: int) -> tuple[Any, float]:
            began = time.perf_counter()
            return function(number), time.perf_counter() - began

        def counted(result: Any, seconds: float) -> Any:
            self.busy_seconds += seconds / self._threads
            return result

        if len(numbers) == 1:
            yield counted(*timed(*numbers))
            return
        running: deque[Future[tuple[Any, float]]] = deque()
        for number in numbers:
            announce(number)
            running.append(self._pool.submit(timed, number))
            if len(running) > BLOCKS_AHEAD * self._threads:
                yield counted(*running.popleft().result())
        while running:
            yield counted(*running.popleft().result())

    def _on_leader(
        self,
        update: Callable[[np.random.Generator], Globals],
        before: Globals,
        place: tuple[int, ...],
    ) -> Globals:
        news = None
        if self.comm.me == LEADER:
            try:
                params = update(np.random.default_rng(make_key(*place, "shared")))
            except np.linalg.LinAlgError as error:
                raise NotFiniteError(f"{_describe(place)} lost its precision: {error}") from error
            news = list(params), {k: v for k, v in params.items() if v is not before.get(k)}
            _require_finite(news[1], place)
        keys, changed = from_leader(self.comm, news)
        return {key: changed[key] if key in changed else before[key] for key in keys}


def _describe(place: tuple[int, ...]) -> str:
    return f"Sweep {place[2]} of chain {place[1]}"


def _require_finite(values: dict[str, Any], place: tuple[int, ...]) -> None:
    def is_finite(value: Any) -> bool:
        leaves = _leaves(value, [0.0])
        return bool(np.isfinite(np.concatenate(leaves, axis=None)).all())

    if not is_finite(values):
        name = next(name for name, value in values.items() if not is_finite(value))
        raise NotFiniteError(f"{_describe(place)} gave a value that is not finite ({name})")


def _leaves(value: Any, found: list[Any]) -> list[Any]:
    for own in value.values() if isinstance(value, dict) else [value]:
        if isinstance(own, dict | list | tuple):
            _leaves(own if isinstance(own, dict) else dict(enumerate(own)), found)
        else:
            found.append(own)
    return found
