"""Entries as structured arrays: sorting them, and spilling them to the store between stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.scratch import SEAL_BYTES, get_sealed, sealed, unsealed
from pmf_dask.storage.dataset import NO_CONTEXT
from pmf_dask.storage.store import Store

# A structured array with the fields index, value and role, and perhaps those of `entry_type`.
Entries = NDArray[np.void]


def entry_type(
    order: int,
    value: type[np.floating[Any]],
    rule: str = "",
    weighted: bool = False,
    context: int = 0,
) -> np.dtype[np.void]:
    """`rule` is that for repeats of a cell."""
    fields: list[Any] = [("index", np.int32, (order,)), ("value", value), ("role", np.uint8)]
    fields += [("time", np.float64)] * (rule == "latest") + [("weight", np.float64)] * weighted
    fields += [("count", np.float64)] * (rule == "mean" and not weighted)
    fields += [("context", np.int64, (context,))] * (context > 0)
    return np.dtype(fields, align=True)


def fields_of(entries: Entries) -> set[str]:
    return set(entries.dtype.names or ())


def new_entries(count: int, dtype: np.dtype[np.void]) -> Entries:
    entries = np.zeros(count, dtype)
    for name in {"weight", "count"} & fields_of(entries):
        entries[name] = 1
    if has_context(entries):
        entries["context"] = NO_CONTEXT
    return entries


def has_weights(entries: Entries) -> bool:
    return "weight" in fields_of(entries)


def has_context(entries: Entries) -> bool:
    return "context" in fields_of(entries)


def context_of(entries: Entries) -> NDArray[np.int64] | None:
    return np.ascontiguousarray(entries["context"]) if has_context(entries) else None


def pick(entries: Entries, which: NDArray[Any]) -> Entries:
    """`entries[which]` for a mask or for indices. NumPy's own copies field by field."""
    return entries.compress(which) if which.dtype == bool else entries.take(which)


@dataclass(frozen=True)
class Pile:
    """Stored entries, grouped into buckets that can be read one at a time."""

    key: str
    buckets: int
    numbers: NDArray[np.int64]  # of those that it has a part for
    offsets: NDArray[np.int64]  # of the parts, in entries

    def __len__(self) -> int:
        return int(self.offsets[-1])


@dataclass(frozen=True)
class Bucket:
    """One bucket's share of several piles."""

    number: int
    parts: list[tuple[str, int, int, int]]  # a pile's key, the part's place in it, and its ends

    def divided(self, entries: int) -> list[Bucket]:
        """Into runs of parts with about so many entries."""
        sizes = np.array([stop - start for _, _, start, stop in self.parts])
        starts = np.unique((np.cumsum(sizes) - sizes) // entries, return_index=True)[1].tolist()
        return [Bucket(self.number, self.parts[a:b]) for a, b in pairwise([*starts, len(sizes)])]


def buckets_of(piles: Sequence[Pile]) -> list[Bucket]:
    buckets = [Bucket(number, []) for number in range(piles[0].buckets)]
    for pile in piles:
        ends = pairwise(pile.offsets.tolist())
        for place, (number, own) in enumerate(zip(pile.numbers.tolist(), ends, strict=True)):
            buckets[number].parts.append((pile.key, place, *own))
    return buckets


@dataclass(frozen=True)
class Piles:
    """Where piles of one type of entry are kept."""

    store: Store
    dtype: np.dtype[Any]

    def put(self, key: str, entries: NDArray[Any]) -> Pile:
        return self.put_parts(key, {0: entries}, 1)

    def put_grouped(self, key: str, entries: Entries, bucket: NDArray[Any], buckets: int) -> Pile:
        # A stable sort of 8 or 16 bits is a radix sort.
        order = np.argsort(bucket.astype(np.min_scalar_type(buckets)), kind="stable")
        counts = np.bincount(bucket.astype(np.intp), minlength=buckets)
        numbers, grouped, ends = np.flatnonzero(counts), pick(entries, order), np.cumsum(counts)
        parts = {n: grouped[ends[n] - counts[n] : ends[n]] for n in numbers.tolist()}
        return self.put_parts(key, parts, buckets)

    def put_parts(self, key: str, parts: Mapping[int, NDArray[Any]], buckets: int) -> Pile:
        self.store.put(key, *(b for own in parts.values() for b in sealed(own.view(np.uint8).data)))
        offsets = np.cumsum([0, *map(len, parts.values())])
        return Pile(key, buckets, np.array(list(parts), np.int64), offsets)

    def get(self, pile: Pile) -> Entries:
        """One that is not grouped."""
        return np.frombuffer(get_sealed(self.store, pile.key), self.dtype)

    def parts(self, bucket: Bucket) -> list[memoryview]:
        size = self.dtype.itemsize
        ranges = [
            (key, start * size + place * SEAL_BYTES, stop * size + (place + 1) * SEAL_BYTES)
            for key, place, start, stop in bucket.parts
        ]
        found = zip(ranges, self.store.get_ranges(ranges), strict=True)
        return [unsealed(self.store, key, stored) for (key, _, _), stored in found]

    def collect(self, bucket: Bucket) -> Entries:
        return np.frombuffer(b"".join(self.parts(bucket)), self.dtype)


@dataclass(frozen=True)
class Tally:
    """A pile, and how many of its entries are on the held-out side."""

    pile: Pile
    held_out: int


class CellError(InputError):
    """A cell's entries conflict. Only the driver can say on which lines they are."""

    def __init__(self, cell: Sequence[int], problem: str) -> None:
        super().__init__(cell, problem)
        self.cell, self.problem = cell, problem


def store_entries(piles: Piles, key: str, entries: Entries) -> Tally:
    return Tally(piles.put(key, entries), int(np.count_nonzero(entries["role"])))


def is_inside(entries: Entries, shape: Sequence[int]) -> NDArray[np.bool_]:
    """False for a cell with a label that was dropped, or that only the test source has."""
    return np.logical_and.reduce([entries["index"][:, m] < size for m, size in enumerate(shape)])


def sort_by_cell(entries: Entries, lead: int = 0) -> tuple[Entries, NDArray[np.bool_]]:
    """Sort stably, by mode `lead` and then the others, and mark each repeat of the cell before."""
    count, index = len(entries), entries["index"]
    repeats = np.zeros(count, bool)
    if count < 2:
        return entries, repeats
    # NumPy sorts keys of 8 or 16 bits by radix, so positions go in as digits, the lowest first.
    digits = []
    for mode in sorted(range(index.shape[1]), key=lambda mode: (mode == lead, -mode)):
        column = index[:, mode] - index[:, mode].min()
        for shift in (0, 16):
            if largest := int(column.max()) >> shift:
                digits.append((column >> shift).astype(np.uint8 if largest < 256 else np.uint16))
    if digits:
        entries = pick(entries, np.lexsort(digits))
    repeats[1:] = True
    for column in entries["index"].T:
        repeats[1:] &= column[1:] == column[:-1]
    return entries, repeats


def refuse_repeats(entries: Entries, repeats: NDArray[np.bool_]) -> None:
    if not repeats.any():
        return
    at = int(repeats.argmax())
    problem = (
        "hold the same cell. Remove one, or say what repeats mean with --duplicates sum, mean or "
        "latest:COLUMN."
    )
    if entries["role"][at] != entries["role"][at - 1]:
        problem = "hold the same cell, in the source and in --test. Remove it from one of them."
    raise CellError(entries["index"][at].tolist(), problem)


def find_cell(pile: Pile, piles: Piles, cell: Sequence[int]) -> list[int]:
    """The first and the last row that hold this cell, in any replicate if it names none."""
    rows = np.flatnonzero((piles.get(pile)["index"][:, : len(cell)] == cell).all(axis=1)).tolist()
    return rows[:1] + rows[1:][-1:]
