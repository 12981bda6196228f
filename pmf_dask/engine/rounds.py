"""A step's rounds. Each member updates a run of its rows in each, and they travel during the next.

So the network works while the threads do, and what is under way takes little memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pmf_dask.engine.communication import Communicator
from pmf_dask.engine.partition import Partition
from pmf_dask.engine.shard import Shard
from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Layout, Rows

T = TypeVar("T")

MESSAGE_BYTES = 2 * 10**6  # from one member to another in a round. Less would be mostly overhead


def count_rounds(partition: Partition, mode: int, layout: Layout) -> int:
    if len(partition.members) == 1:
        return 1
    line = layout.travelling_bytes
    if partition.grid.bands_of(mode) > 1:
        line = max(line, layout.tile_costs.statistics_bytes)
    wanted = math.ceil(np.diff(partition.edges[mode]).max() * line / MESSAGE_BYTES)
    return min(wanted, int(np.diff(partition.cuts[mode]).max()))


@dataclass(frozen=True)
class Round:
    """One member's part in it."""

    heads: list[int]  # the first blocks of its own rows
    blocks: list[int]  # of which it has tiles
    senders: list[int]  # the others that have tiles of its own rows
    outgoing: dict[int, Array]  # by peer: the places of the own rows that it refers to
    incoming: dict[int, slice]  # and the part of the table that it sends


def plan_rounds(shard: Shard, mode: int, wishes: dict[int, Array]) -> list[Round]:
    """`wishes` has, by peer, the positions of this member's rows that it holds."""
    partition, grid, me = shard.partition, shard.grid, shard.member
    count = count_rounds(partition, mode, shard.model.layout)
    # (member, round): the blocks, and then the rows, at which its rounds begin and end.
    cuts = partition.cuts[mode]
    cuts = cuts[:-1, None] + np.diff(cuts)[:, None] * np.arange(count + 1) // count
    edges = grid.first_rows(mode, cuts)
    starts, owners = np.array([block.start for block in grid.blocks[mode]]), partition.owners[mode]
    turns = (edges[owners, 1:] <= starts[:, None]).sum(axis=1)
    holders, is_head = partition.holders[mode], np.isin(np.arange(len(starts)), grid.heads[mode])
    places, has_tiles = shard.places(mode, edges).tolist(), (holders == me).any(axis=1)
    outgoing = {
        peer: np.split(shard.places(mode, own), np.searchsorted(own, edges[me, 1:-1]))
        for peer, own in wishes.items()
    }
    rounds = []
    for turn in range(count):
        is_own = (turns == turn) & (owners == me)
        parts = ((peer, slice(*places[peer][turn : turn + 2])) for peer in wishes)
        rounds.append(
            Round(
                heads=np.flatnonzero(is_own & is_head).tolist(),
                blocks=np.flatnonzero((turns == turn) & has_tiles).tolist(),
                senders=sorted(set(holders[is_own].ravel().tolist()) - {me}),
                outgoing={peer: own[turn] for peer, own in outgoing.items() if len(own[turn])},
                incoming={peer: part for peer, part in parts if part.start < part.stop},
            )
        )
    return rounds


def one_behind(items: Iterable[T]) -> Iterator[T]:
    """Gives each item once the next has been made."""
    waiting: list[T] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


def exchange_rows(comm: Communicator, rows: Rows, rounds: Iterable[Round]) -> int:
    """Send each round's rows once it is given, and take in the others'. Returns their bytes."""
    channel, received = comm.open(), 0

    def send(turn: int, own: Round) -> tuple[int, Round]:
        for peer, places in own.outgoing.items() if rows else ():
            comm.send(peer, channel, turn, [array.take(places, 0) for array in rows.values()])
        return turn, own

    for turn, own in one_behind(send(*each) for each in enumerate(rounds)):
        for peer, part in own.incoming.items() if rows else ():
            for array, lines in zip(rows.values(), comm.receive(peer, channel, turn), strict=True):
                array[part] = lines
                received += lines.nbytes
    return received
