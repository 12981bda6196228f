"""What a run keeps under `state/` so that later work can go on from it: warm starts and fold-in.

These are the model's own arrays, which the run's Zarr tree only summarizes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pmf_dask.storage.arrays import damaged
from pmf_dask.storage.checkpoints import Snapshot
from pmf_dask.storage.manifest import Record
from pmf_dask.storage.packets import DamagedPacketError, Packet, read_packet
from pmf_dask.storage.store import Store

STATE = "state"


class RunState(Record):
    request: dict[str, Any]  # with `facts`, what the preset built the model from
    facts: dict[str, Any]
    chains: list[Snapshot]  # after their last sweep
    draws: list[Packet]  # by group of draws: each one's global values, and its aligning bases

    def packets(self) -> list[Packet]:
        return [p for chain in self.chains for p in (chain.shared, *chain.rows)] + self.draws

    def digest(self) -> str:
        """The same however the rows were divided among workers, since sums of them are global."""
        checksums = "".join(chain.shared.checksum for chain in self.chains)
        return xxhash.xxh3_64_hexdigest(checksums.encode())


def read_kept(store: Store, packet: Packet) -> dict[str, Any]:
    """Unlike a checkpoint, it has no earlier one to fall back on."""
    try:
        return read_packet(store, packet)
    except DamagedPacketError:
        is_there = store.get(packet.key) is not None
        problem = "it fails its checksum" if is_there else "it is missing"
        raise damaged(store, packet.key, problem) from None


def copy_rows(
    store: Store, chain: Snapshot, mode: int, positions: NDArray[Any], rows: dict[str, NDArray[Any]]
) -> None:
    """Fill line i of `rows` from the row at positions[i], unless that is -1.

    An array that the stored rows lack, or have in another shape, is left as it is.
    """
    for packet in (packet for packet in chain.rows if packet.mode == mode):
        wanted = np.flatnonzero((packet.start <= positions) & (positions < packet.stop))
        for name, lines in read_kept(store, packet).items() if len(wanted) else ():
            if name in rows and rows[name].shape[1:] == lines.shape[1:]:
                rows[name][wanted] = lines[positions[wanted] - packet.start]
