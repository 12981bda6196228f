"""A mode with too many labels for one task. They are merged in ranges, by a sample sort.

Times, and the labels of an ordered mode, stay with one task, which also fills their gaps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import Future
from numpy.typing import NDArray

from pmf_dask.ingestion.entries import Bucket, Pile, Piles, buckets_of
from pmf_dask.ingestion.hashing import hash_labels
from pmf_dask.ingestion.journal import Journal
from pmf_dask.ingestion.labels import (
    ModeTotals,
    Respelled,
    Spellings,
    Vocabulary,
    are_numbers,
    as_spelled,
    encode_in_order,
    given_types,
    in_order,
    with_tested,
)
from pmf_dask.ingestion.layout import Mode
from pmf_dask.ingestion.scan import Chunk
from pmf_dask.ingestion.scratch import as_bytes, as_columns, get_columns, put_columns
from pmf_dask.storage.arrays import write_parts
from pmf_dask.storage.labels import (
    MOST_HELD,
    NUMBER_TYPES,
    is_text,
    label_key,
    natural_labels,
    parse_labels,
    read_labels,
)
from pmf_dask.storage.store import Store

_RANGE_LABELS = 2**20  # counted once for each chunk that has them
_SAMPLED_IN_RANGE = 256


def vocabulary_in_ranges(
    journal: Journal, mode: Mode, chunks: Sequence[Chunk], work: Store, out: Store
) -> Future[Any] | None:
    """None if the labels are few, or times."""
    training, own = [chunk for chunk in chunks if not chunk.is_test], (mode.number, *mode.siblings)
    count = sum(chunk.label_counts[number] for number in own for chunk in training)
    if count <= MOST_HELD or mode.ordered or mode.extent:
        return None
    keys = [f"{number}/{chunk.key}" for number in own for chunk in training]
    ranges = _Ranges(work, mode.number, given_types(training, mode.number))
    sample = _keys(_alike(journal.run(ranges.sample, enumerate(keys))))
    if _distinct_behind(sample) <= MOST_HELD or _are_times(sample):
        return None
    if is_text(sample.type):
        spelled = np.zeros(len(NUMBER_TYPES) + 1, bool)
        if are_numbers(sample):
            spelled = np.all(journal.run(ranges.spelled_numbers, keys), axis=0)
        kind = next(compress(NUMBER_TYPES, spelled), pa.string())
        ranges = replace(ranges, kind=kind, by_number=is_text(kind) and bool(spelled[-1]))
    splitters = ranges.sorted(sample)[0][_SAMPLED_IN_RANGE::_SAMPLED_IN_RANGE].unique()
    split = journal.run(ranges.split, enumerate(keys), splitters=splitters.cast(sample.type))
    buckets = [own for own in buckets_of(split) if own.parts]
    merged = journal.run(ranges.merge, enumerate(buckets), chunks=len(keys))
    starts = np.cumsum([0, *(own.size for own in merged)])
    by_chunk = zip(training, buckets_of([own.ranks for own in merged]), strict=False)
    journal.run(ranges.place, by_chunk, starts=starts)
    respelled = [own.respelled for own in merged if own.respelled.labels] or [Respelled()]
    notes = Respelled(sum(own.labels for own in respelled), respelled[0].spellings).notes(mode.name)
    params = {"chunks": chunks, "starts": starts, "notes": notes, "out": out}
    return journal.submit(ranges.join, [mode], **params)[0]


@dataclass(frozen=True)
class Merged:
    size: int
    ranks: Pile  # by chunk: the rank in this range of each label that the chunk has in it
    respelled: Respelled


@dataclass(frozen=True)
class _Ranges:
    """The tasks, in their order."""

    work: Store
    mode: int
    given: Sequence[pa.DataType]
    kind: pa.DataType = field(default_factory=pa.int64)  # that all keys spell
    by_number: bool = False

    def sample(self, numbered: tuple[int, str]) -> pa.Array:
        labels, rng = self._labels(numbered[1]), np.random.default_rng(numbered[0])
        return labels.filter(rng.random(len(labels)) < _SAMPLED_IN_RANGE / _RANGE_LABELS)

    def spelled_numbers(self, key: str) -> list[bool]:
        """Whether all its labels spell each of the `NUMBER_TYPES`, and any number at all."""
        keys = label_key(self._labels(key))
        return [parse_labels(keys, kind) is not None for kind in NUMBER_TYPES] + [are_numbers(keys)]

    def split(self, numbered: tuple[int, str], splitters: pa.Array) -> Pile:
        number, labels = numbered[0], self._labels(numbered[1]).cast(splitters.type)
        positions = self.sorted(pa.concat_arrays([splitters, _keys(labels)]))[1]
        ends = [0, *positions[: len(splitters)] - np.arange(len(splitters)), len(labels)]
        order = np.argsort(positions[len(splitters) :]).astype(np.int32)
        put_columns(self.work, self._key(f"order/{number}"), {"order": order})
        parts = {
            bucket: np.asarray(as_bytes({"label": labels.take(order[start:stop])}))
            for bucket, (start, stop) in enumerate(pairwise(ends))
            if start < stop
        }
        return self._piles(np.uint8).put_parts(self._key(f"split/{number}"), parts, len(ends) - 1)

    def merge(self, numbered: tuple[int, Bucket], chunks: int) -> Merged:
        number, bucket = numbered
        parts = [as_columns(own)["label"] for own in self._piles(np.uint8).parts(bucket)]
        distinct, codes = encode_in_order([parts[0][:0], *parts])
        found = Spellings.of(distinct)
        ranked, ranks = self.sorted(found.keys)
        labels = as_spelled(ranked, found.chosen, ranks, self.given)
        columns = {"label": labels, "hash": hash_labels(ranked, self.mode)}
        put_columns(self.work, self._key(f"sorted/{number}"), columns)
        each = np.split(
            ranks[found.codes[codes]], np.cumsum([len(own) for own in parts[:-1]], dtype=int)
        )
        by_chunk = dict(zip(_numbers(bucket), each, strict=True))
        pile = self._piles(np.int32).put_parts(self._key(f"ranks/{number}"), by_chunk, chunks)
        return Merged(len(ranks), pile, found.respelled())

    def place(self, job: tuple[Chunk, Bucket], starts: NDArray[np.int64]) -> None:
        chunk, bucket = job
        order = get_columns(self.work, self._key(f"order/{bucket.number}"))["order"].to_numpy()
        sizes, codes = [stop - start for *_, start, stop in bucket.parts], np.empty_like(order)
        codes[order] = self._piles(np.int32).collect(bucket) + np.repeat(
            starts[_numbers(bucket)], sizes
        )
        put_columns(self.work, f"codes/{self.mode}/{chunk.key}", {"code": codes})

    def join(
        self,
        mode: Mode,
        chunks: Sequence[Chunk],
        starts: NDArray[np.int64],
        notes: list[str],
        out: Store,
    ) -> Vocabulary:
        path, hashes, last = (
            f"modes/{self.mode}/labels",
            np.empty(starts[-1], np.uint64),
            list[pa.Array](),
        )

        def parts() -> Iterator[NDArray[Any]]:
            for number, ends in enumerate(pairwise(starts)):
                own = get_columns(self.work, self._key(f"sorted/{number}"))
                hashes[slice(*ends)], last[:] = own["hash"].to_numpy(), [own["label"][-1:]]
                yield own["label"].to_numpy(zero_copy_only=False)

        checksum = write_parts(out, path, len(hashes), parts(), dimensions=[mode.name])
        info = mode.info(len(hashes), str(last[0].type), checksum)
        labels, totals = read_labels(out, path, info), ModeTotals(info, int(hashes.sum()), notes)
        return with_tested(mode, chunks, self.work, labels, totals, hashes, None, last[0])

    def sorted(self, keys: pa.Array) -> tuple[pa.Array, NDArray[np.int32]]:
        return in_order(keys.cast(self.kind), self.by_number)

    def _labels(self, key: str) -> pa.Array:
        return get_columns(self.work, f"labels/{key}")["label"]

    def _key(self, name: str) -> str:
        return f"labels/ranges/{self.mode}/{name}"

    def _piles(self, dtype: type) -> Piles:
        return Piles(self.work, np.dtype(dtype))


def _numbers(bucket: Bucket) -> list[int]:
    """Those of its piles, which end their keys."""
    return [int(key.rpartition("/")[2]) for key, *_ in bucket.parts]


def _alike(arrays: list[pa.Array]) -> pa.Array:
    kind = pa.string() if any(is_text(own.type) for own in arrays) else pa.int64()
    return pa.concat_arrays([own.cast(kind) for own in arrays])


def _keys(labels: pa.Array) -> pa.Array:
    return label_key(labels) if is_text(labels.type) else labels


def _distinct_behind(sample: pa.Array) -> float:
    """Chao's (1984) estimate, from the labels that it has once and twice."""
    counts = sample.value_counts().field("counts").to_numpy()
    once, twice = (np.count_nonzero(counts == times) for times in (1, 2))
    return len(counts) + once**2 / (2 * (twice + 1))


def _are_times(keys: pa.Array) -> bool:
    return is_text(keys.type) and pa.types.is_temporal(natural_labels(keys.unique()).type)
