"""What one stage leaves for the next, kept in the store so that no worker has to hold it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import obstore
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.errors import StoreError
from pmf_dask.storage.store import Store

# A structured array with the fields index, value and role, and perhaps time and weight.
Entries = NDArray[np.void]


def entry_type(
    order: int, value: type[np.floating[Any]], timed: bool = False, weighted: bool = False
) -> np.dtype[np.void]:
    fields: list[Any] = [("index", np.int32, (order,)), ("value", value), ("role", np.uint8)]
    fields += [("time", np.float64)] * timed + [("weight", np.float64)] * weighted
    return np.dtype(fields, align=True)


def new_entries(count: int, dtype: np.dtype[np.void]) -> Entries:
    entries = np.zeros(count, dtype)
    if has_weights(entries):
        entries["weight"] = 1
    return entries


def has_weights(entries: Entries) -> bool:
    return "weight" in (entries.dtype.names or ())


def pick(entries: Entries, which: NDArray[Any]) -> Entries:
    """`entries[which]` for a mask or for indices. NumPy's own copies field by field."""
    return entries.compress(which) if which.dtype == bool else entries.take(which)


@dataclass(frozen=True)
class Pile:
    """Stored entries, grouped into buckets that can be read one at a time."""

    key: str
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return int(self.offsets[-1])


@dataclass(frozen=True)
class Bucket:
    """One bucket's share of several piles."""

    number: int
    ranges: list[tuple[str, int, int]]


def buckets_of(piles: Sequence[Pile]) -> list[Bucket]:
    bounds = [(pile.key, pile.offsets.tolist()) for pile in piles]
    return [
        Bucket(n, [(key, at[n], at[n + 1]) for key, at in bounds if at[n] < at[n + 1]])
        for n in range(len(piles[0].offsets) - 1)
    ]


def put_columns(store: Store, key: str, columns: Mapping[str, Any]) -> None:
    batch = pa.record_batch(dict(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    store.put(key, memoryview(sink.getvalue()).cast("B"))


def get_columns(store: Store, key: str) -> pa.RecordBatch:
    return pa.ipc.open_stream(_get(store, key)).read_next_batch()


@dataclass(frozen=True)
class Piles:
    """Where piles of one type of entry are kept."""

    store: Store
    dtype: np.dtype[np.void]

    def put(self, key: str, entries: Entries) -> Pile:
        self.store.put(key, entries.view(np.uint8).data)
        return Pile(key, np.array([0, len(entries)]))

    def put_grouped(self, key: str, entries: Entries, bucket: NDArray[Any], buckets: int) -> Pile:
        # A stable sort of 8 or 16 bits is a radix sort.
        order = np.argsort(bucket.astype(np.min_scalar_type(buckets)), kind="stable")
        self.put(key, pick(entries, order))
        counts = np.bincount(bucket.astype(np.intp), minlength=buckets)
        return Pile(key, np.append(0, np.cumsum(counts)))

    def get(self, pile: Pile) -> Entries:
        return np.frombuffer(_get(self.store, pile.key), self.dtype)

    def collect(self, bucket: Bucket) -> Entries:
        size, objects = self.dtype.itemsize, self.store.objects()
        with self.store.access():
            parts = [
                obstore.get_range(objects, key, start=start * size, end=stop * size)
                for key, start, stop in bucket.ranges
            ]
        return np.frombuffer(b"".join(parts), self.dtype)


def _get(store: Store, key: str) -> memoryview:
    data = store.get(key)
    if data is None:
        raise StoreError(
            f"{store / key} has vanished. Give an --out that every worker can see, and that no "
            "other job writes to."
        )
    return data
