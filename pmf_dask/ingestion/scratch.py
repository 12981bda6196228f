"""An ingest's objects under `work/`. Each ends with its checksum, as it may outlive a power cut."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import xxhash

from pmf_dask.errors import StoreError
from pmf_dask.storage.store import Store

SEAL_BYTES = 8


class ScratchError(StoreError):
    """What an earlier stage wrote is gone or damaged."""


def sealed(*parts: Any) -> list[Any]:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return [*parts, digest.digest()]


def unsealed(store: Store, key: str, stored: memoryview | None) -> memoryview:
    if stored is None or xxhash.xxh3_64_digest(stored[:-SEAL_BYTES]) != bytes(stored[-SEAL_BYTES:]):
        raise ScratchError(
            f"{store / key} has vanished or changed. Give an --out that every worker can see, and "
            "that no other job writes to."
        )
    return stored[:-SEAL_BYTES]


def get_sealed(store: Store, key: str) -> memoryview:
    return unsealed(store, key, store.get(key))


def as_bytes(columns: Mapping[str, Any]) -> memoryview:
    batch = pa.record_batch(dict(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue()).cast("B")


def as_columns(stored: Any) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(stored)).read_next_batch()


def put_columns(store: Store, key: str, columns: Mapping[str, Any]) -> None:
    store.put(key, *sealed(as_bytes(columns)))


def get_columns(store: Store, key: str) -> pa.RecordBatch:
    return as_columns(get_sealed(store, key))
