"""The memory plan: what each worker will hold, and which blocks it must stream instead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmf_dask.engine.communication import LEADER
from pmf_dask.engine.partition import Partition
from pmf_dask.engine.rounds import count_rounds
from pmf_dask.engine.sweep import BLOCKS_AHEAD
from pmf_dask.engine.tasks import PROCESS_BYTES
from pmf_dask.engine.traffic import count_traffic
from pmf_dask.errors import InputError
from pmf_dask.models.protocol import Model, RawBlock
from pmf_dask.storage.checkpoints import CHUNK_ROWS
from pmf_dask.storage.dataset import BlockInfo, DatasetManifest

USABLE_SHARE = 0.9  # of a limit. A nanny ends its worker at 0.95
_READ_BYTES, _READ_BYTES_PER_MODE = 16, 16  # for each entry of a block that is being read
_PACKET_COPIES, _TILE_COPIES = 3, 8
_SCORED_CELL_BYTES, _SCORED_ROW_COPIES = 100, 1.3


class NoRoomError(InputError):
    """The fit would not fit even if every block were streamed."""


@dataclass(frozen=True)
class Capacity:
    """What a worker offers."""

    name: str
    threads: int
    limit: int
    usable: int  # below the point at which Dask would spill, pause or end it
    taken: int = PROCESS_BYTES  # by the process itself, and by other work
    speed: float = 1.0  # of a thread, against those of the other workers


@dataclass(frozen=True)
class Budget:
    """What a worker needs, in bytes."""

    capacity: Capacity
    rows: int
    exchange: int  # rows on their way in and out, and the lists that route them
    scratch: int
    blocks: int  # those that stay in memory
    streamed: frozenset[tuple[int, int]]  # (mode, number)
    streamed_bytes: int

    @property
    def own(self) -> int:
        return self.rows + self.exchange + self.scratch + self.blocks

    @property
    def total(self) -> int:
        return self.capacity.taken + self.own


@dataclass(frozen=True)
class MemoryPlan:
    partition: Partition
    budgets: tuple[Budget, ...]
    results: int  # for one task that writes or scores the run, once the shares are gone

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(budget.capacity.name for budget in self.budgets)

    @property
    def has_room(self) -> bool:
        return all(self._need(budget) <= budget.capacity.usable for budget in self.budgets)

    def _need(self, budget: Budget) -> int:
        return budget.capacity.taken + max(budget.own, self.results)

    def require_room(self) -> None:
        need = self._need
        worst = max(self.budgets, key=lambda budget: need(budget) / budget.capacity.usable)
        offer = worst.capacity
        limit = math.ceil(need(worst) * offer.limit / offer.usable / 10**8) / 10
        room = f"Only {size(offer.usable)} of its {size(offer.limit)} can be used."
        cure = f"Give each worker {limit:g}GB (--memory-limit), or use"
        if worst.total <= offer.usable < need(worst):
            raise NoRoomError(
                f"The fit needs {size(need(worst))} on {offer.name} to write and score its "
                f"result. {room} {cure} a lower --rank."
            )
        if worst.total > offer.usable:
            raise NoRoomError(
                f"The fit needs {size(worst.total)} on {offer.name} even with every block "
                f"streamed: {size(worst.rows)} for rows, {size(worst.exchange)} to exchange them, "
                f"{size(worst.scratch)} for its {offer.threads} thread(s), and {size(offer.taken)} "
                f"for the process and other work. {room} {cure} more workers, fewer threads or a "
                "lower --rank."
            )

    def summary(self) -> list[dict[str, Any]]:
        return [
            {
                "worker": budget.capacity.name,
                "threads": budget.capacity.threads,
                "limit": budget.capacity.limit,
                "usable": budget.capacity.usable,
                "total": budget.total,
                "process": budget.capacity.taken,
                "rows": budget.rows,
                "exchange": budget.exchange,
                "scratch": budget.scratch,
                "blocks": budget.blocks,
                "streamed": budget.streamed_bytes,
            }
            for budget in self.budgets
        ]


def size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def plan_memory(
    model: Model, data: DatasetManifest, partition: Partition, capacities: Sequence[Capacity]
) -> MemoryPlan:
    """From the manifest alone, so that it takes no time."""
    grid, layout = partition.grid, model.layout
    modes, line = range(len(grid.shape)), layout.row_bytes
    orders = list(map(len, layout.views)) or [len(modes)]
    costs = [_BlockCost.of(model, view, order) for view, order in enumerate(orders)]
    cost = max(costs, key=lambda own: own.mixed)
    block_bytes = [np.array(list(map(cost.bytes, blocks))) for blocks in grid.blocks]
    traffic = count_traffic(partition, layout.holds_every_row)
    held = np.array([own.owned + own.received for own in traffic])
    statistics = layout.tile_costs.statistics_bytes if grid.bands > 1 else 0
    # A peer may be two rounds ahead, and one's own last messages may not have left.
    under_way = [
        np.minimum(3 / count_rounds(partition, mode, layout), 1)
        * (
            (own.received + own.sent) * layout.travelling_bytes
            + (own.statistics_received + own.statistics_sent) * statistics
        )
        for mode, own in enumerate(traffic)
    ]
    routing = 8 * sum(own.sent for own in traffic) + 5 * sum(grid.shape)  # a flag and a place a row
    exchange = np.max(under_way, axis=0) + routing
    budgets = []
    for member, offer in enumerate(capacities):
        shares = [(partition.holders[m] == member) @ grid.band_shares(m) for m in modes]
        tiled = max(
            grid.rows[m][shares[m] > 0].max(initial=0) for m in modes if m != grid.long_mode
        )
        longest = max(grid.entries[m][shares[m] > 0].max(initial=0) for m in modes)
        scratch = offer.threads * max(
            longest * (_READ_BYTES + _READ_BYTES_PER_MODE * max(orders)),
            _PACKET_COPIES * min(CHUNK_ROWS, max(own.owned[member] for own in traffic)) * line,
            layout.scratch_bytes,
        )
        scratch += offer.threads * tiled * statistics * (BLOCKS_AHEAD + _TILE_COPIES)
        scratch += held[:, member].max() * layout.copied_row_bytes
        # Blocks' sums, by default a matrix each, are added as they come.
        most = max(map(len, grid.blocks))
        waiting = BLOCKS_AHEAD * offer.threads + 2 * most.bit_length() * len(capacities)
        scratch += min(waiting, most) * max(layout.block_sums_bytes, 8 * (model.rank + 2) ** 2)
        scratch += layout.leader_bytes * (member == LEADER)
        rows = held[:, member].sum() * (line + 4) + layout.constant_bytes
        sizes = {
            (mode, number): int(block_bytes[mode][number] * shares[mode][number])
            for mode in modes
            for number in np.flatnonzero((partition.holders[mode] == member).any(axis=1)).tolist()
        }
        free = offer.usable - offer.taken - rows - exchange[member] - scratch
        streamed = _streamed(sizes, free)
        away = sum(sizes[key] for key in streamed)
        needs = int(rows), int(exchange[member]), int(scratch), sum(sizes.values()) - away
        budgets.append(Budget(offer, *needs, streamed, away))
    return MemoryPlan(partition, tuple(budgets), _result_bytes(data, line))


def _streamed(sizes: dict[tuple[int, int], int], free: float) -> frozenset[tuple[int, int]]:
    """Evenly spread among those that stay, so that the disk has the whole sweep to read them."""
    share, allowed, streamed = free / max(sum(sizes.values()), 1), 0.0, set()
    for key, own in sizes.items() if share < 1 else ():
        allowed += share * own
        if own > allowed:
            streamed.add(key)
        else:
            allowed -= own
    return frozenset(streamed)


def _result_bytes(data: DatasetManifest, line: int) -> int:
    shape = np.array([mode.size for mode in data.modes])
    cells = data.heldout_entries / max(len(data.heldout_checksums), 1)
    rows = (shape * -np.expm1(-cells / shape)).sum()
    scoring = cells * _SCORED_CELL_BYTES + rows * line * _SCORED_ROW_COPIES
    return int(max(scoring, _PACKET_COPIES * min(CHUNK_ROWS, shape.max()) * line))


@dataclass(frozen=True)
class _BlockCost:
    """Found by handing the model two tiny blocks, so that it need not declare it."""

    plain: float  # bytes per entry in a block without masked cells
    mixed: float  # and in one with them
    keeps_masked: bool

    @classmethod
    def of(cls, model: Model, view: int, order: int) -> _BlockCost:
        def probe(masked: list[bool]) -> tuple[float, bool]:
            others, value = np.zeros((2, order - 1), np.int32), np.ones(2, np.float32)
            block = RawBlock(0, np.array([0, 2]), others, value, np.array(masked), view=view)
            made = model.entries(block)
            kept = len(made.others)
            return (sum(a.nbytes for a in made) - made.indptr.nbytes) / kept, kept == 2

        return cls(probe([False, False])[0], *probe([False, True]))

    def bytes(self, block: BlockInfo) -> int:
        entries = block.entries + block.masked * self.keeps_masked
        each = self.mixed if block.masked else self.plain
        return int(entries * each) + 8 * (block.stop - block.start + 1)
