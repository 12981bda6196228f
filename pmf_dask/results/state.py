"""Keeping the end of a fit's working state in its run."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Shared
from pmf_dask.results.tasks import map_in_order
from pmf_dask.storage.checkpoints import Snapshot
from pmf_dask.storage.packets import Packet, read_packet, write_packet
from pmf_dask.storage.run import RunReader
from pmf_dask.storage.state import STATE, read_kept
from pmf_dask.storage.store import Store

if TYPE_CHECKING:
    from distributed import Client


def keep_chains(client: Client, out: Store, chains: list[Snapshot]) -> list[Snapshot]:
    return [_keep_chain(client, out, number, chain) for number, chain in enumerate(chains)]


def keep_draws(run: RunReader, shared: list[list[Shared]], bases: Array) -> list[Packet]:
    """`shared` is by chain and draw, and `bases` (draw of all chains, mode, rank, rank)."""
    manifest, packets = run.manifest, []
    for chain, first in manifest.draw_groups:
        draws = {
            str(draw): {
                "shared": shared[chain][draw],
                "bases": bases[chain * manifest.draws + draw],
            }
            for draw in range(first, min(first + manifest.chunk_draws, manifest.draws))
        }
        packets.append(write_packet(run.store, f"{STATE}/draws-{chain}-{first}", draws))
    return packets


def read_draws(store: Store, packet: Packet) -> list[tuple[Shared, Array]]:
    return [(draw["shared"], draw["bases"]) for draw in read_kept(store, packet).values()]


def _keep_chain(client: Client, out: Store, number: int, chain: Snapshot) -> Snapshot:
    moves = [(chain.shared, f"{STATE}/chain-{number}")]
    moves += [(p, f"{STATE}/chain-{number}-{p.mode}-{p.start}") for p in chain.rows]
    copies: list[Any] = list(map_in_order(client, partial(_copy, out), moves))
    return Snapshot(shared=copies[0], rows=copies[1:])


def _copy(out: Store, move: tuple[Packet, str]) -> Packet:
    packet, key = move
    return packet.model_copy(update=dict(write_packet(out, key, read_packet(out, packet))))
