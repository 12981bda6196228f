"""A nested dict of arrays as one checked object: the unit that checkpoints are made of.

A packet is the length of a JSON index (8 bytes, little-endian), the index, and then each array's
bytes, padded to a multiple of 8. The index lists each array's path, type and shape, and
whether it was a Python number: NumPy promotes those differently, so a resumed fit needs to know.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from pmf_dask.errors import StoreError
from pmf_dask.storage.arrays import checksum
from pmf_dask.storage.manifest import Record
from pmf_dask.storage.store import Store

_WORD = 8


class Packet(Record):
    key: str
    checksum: str


class DamagedPacketError(StoreError):
    def __init__(self, message: str, packet: Packet | None = None) -> None:
        super().__init__(message)
        self.packet = packet


def write_packet(store: Store, key: str, values: dict[str, Any]) -> Packet:
    leaves = [(path, np.asarray(x), type(x) in (bool, int, float)) for path, x in _leaves(values)]
    index = json.dumps([(path, a.dtype.str, a.shape, plain) for path, a, plain in leaves]).encode()
    parts: list[Any] = [len(index).to_bytes(_WORD, "little"), index, bytes(-len(index) % _WORD)]
    for _, array, _ in leaves:  # large ones are not copied
        parts.append(array.tobytes() if array.size < 4096 else array.ravel().view(np.uint8).data)
        parts.append(bytes(-array.nbytes % _WORD))
    store.put(key, *parts)
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return Packet(key=key, checksum=digest.hexdigest())


def copy_packet(store: Store, packet: Packet, key: str) -> Packet:
    store.put(key, _checked(store, packet))
    return packet.model_copy(update={"key": key})


def _checked(store: Store, packet: Packet) -> memoryview:
    stored = store.get(packet.key)
    if stored is None or checksum(np.frombuffer(stored, np.uint8)) != packet.checksum:
        problem = "it is missing" if stored is None else "it fails its checksum"
        raise DamagedPacketError(f"{store / packet.key} is damaged ({problem}).", packet)
    return stored


def read_packet(store: Store, packet: Packet) -> dict[str, Any]:
    stored = _checked(store, packet)
    at = _WORD + int.from_bytes(stored[:_WORD], "little")
    values: dict[str, Any] = {}
    for parents, name, dtype, shape, plain in _index(bytes(stored[_WORD:at])):
        at += -at % _WORD
        array = np.ndarray(shape, dtype, stored, at)
        at += array.nbytes
        node = values
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = array.item() if plain else array[()]
    return values


@lru_cache(maxsize=16)
def _index(text: bytes) -> list[tuple[Any, ...]]:
    """Cached, since all of a run's draws have the same one."""
    return [(path[:-1], path[-1], np.dtype(kind), *rest) for path, kind, *rest in json.loads(text)]


def _leaves(
    values: dict[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value
