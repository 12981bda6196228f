"""Each mode's labels: merging them, and mapping them to positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.entries import (
    Entries,
    Piles,
    Tally,
    has_context,
    new_entries,
    store_entries,
)
from pmf_dask.ingestion.hashing import Hashes, hash_cells, hash_labels, is_held_out
from pmf_dask.ingestion.holdout import Holdout
from pmf_dask.ingestion.layout import Mode
from pmf_dask.ingestion.options import TASK_ENTRIES, max_empty_rows
from pmf_dask.ingestion.scan import Chunk
from pmf_dask.ingestion.scratch import get_columns, put_columns
from pmf_dask.ingestion.values import cast_or_none, period_labels, period_numbers
from pmf_dask.storage.dataset import Role
from pmf_dask.storage.labels import (
    Labels,
    ModeInfo,
    is_text,
    label_key,
    label_text,
    natural_labels,
    write_labels,
)
from pmf_dask.storage.store import Store

_LOCAL_DATE = r"^(\d\d?[-/. ]\w+[-/. ]\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d\d?)\b"
_PER_DAY = {"us": 86_400 * 10**6, "ns": 86_400 * 10**9}


@dataclass(frozen=True)
class ModeTotals:
    info: ModeInfo
    label_sum: int  # of the labels' hashes, for the fingerprint
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Vocabulary:
    """Stays on the workers. Labels that only the test source has get positions past the size."""

    totals: ModeTotals
    # By merged code, for training and for test. None if the codes are the positions.
    positions: tuple[NDArray[np.int32] | None, NDArray[np.int32]]
    hashes: Hashes  # by position
    beyond: pa.Array  # the text of the labels past the size
    is_later: NDArray[np.bool_]  # which of those are times after the last, to be forecast
    moved: NDArray[np.int32] | None = None  # if an append forgets: each old row's position, or -1

    def old_positions(self) -> NDArray[np.int32]:
        """Of each row before an append. If positions have moved, all new rows have the next one."""
        positions = np.arange(self.totals.info.size, dtype=np.int32)
        if self.moved is not None:
            positions[:] = len(self.moved)
            positions[self.moved[self.moved >= 0]] = np.flatnonzero(self.moved >= 0)
        return positions

    def __sizeof__(self) -> int:
        arrays = (*self.positions, self.hashes, self.beyond)
        return sum(own.nbytes for own in arrays if own is not None)

    def chunk_positions(self, work: Store, mode: int, chunk: Chunk) -> NDArray[np.int32]:
        """The position of each of the chunk's own labels."""
        codes = get_columns(work, f"codes/{mode}/{chunk.key}")["code"].to_numpy()
        return (
            codes if (positions := self.positions[chunk.is_test]) is None else positions.take(codes)
        )


def build_vocabulary(mode: Mode, chunks: Sequence[Chunk], work: Store, out: Store) -> Vocabulary:
    training = [chunk for chunk in chunks if not chunk.is_test]
    found = Spellings.of(merge_labels(work, mode.number, training, mode.siblings))
    most_empty = max_empty_rows(sum(own.rows for own in training), len(chunks[0].label_types))
    ranked, positions = arrange(found.natural(), mode, most_empty)
    labels = Labels(as_spelled(ranked, found.chosen, positions, given_types(training, mode.number)))
    checksum = write_labels(out, f"modes/{mode.number}/labels", labels, mode.name)
    info, hashes = (
        mode.info(len(labels), labels.label_type, checksum),
        hash_labels(ranked, mode.number),
    )
    totals = ModeTotals(info, int(hashes.sum()), found.respelled().notes(mode.name))
    return with_tested(mode, chunks, work, labels, totals, hashes, positions[found.codes], ranked)


def with_tested(
    mode: Mode,
    chunks: Sequence[Chunk],
    work: Store,
    labels: Labels,
    totals: ModeTotals,
    hashes: Hashes,
    positions: NDArray[np.int32] | None,
    ranked: pa.Array,
) -> Vocabulary:
    """With the test source's labels too. `ranked` ends with the key of the last of `labels`."""
    tested = merge_labels(work, mode.number, [chunk for chunk in chunks if chunk.is_test])
    test_positions = labels.positions(tested) if len(tested) else np.empty(0, np.int32)
    text = pa.array([], pa.string())
    if len(new := np.flatnonzero(test_positions < 0)):
        others = Spellings.of(label_text(tested.take(new)))
        order = pc.sort_indices(others.keys).to_numpy()
        test_positions[new] = len(labels) + np.argsort(order)[others.codes]
        text = labels.as_given(others.chosen.take(order))
        hashes = np.append(hashes, hash_labels(text, mode.number))
    placed = positions, test_positions
    return Vocabulary(totals, placed, hashes, label_text(text), _are_later(text, ranked, mode))


def places_of(stays: NDArray[np.bool_], nowhere: int) -> NDArray[np.int32]:
    """Of rows among those that stay. In place, since they may be many."""
    places = stays.astype(np.int32)
    np.cumsum(places, out=places)
    places -= 1
    places[~stays] = nowhere
    return places


def _are_later(others: pa.Array, ranked: pa.Array, mode: Mode) -> NDArray[np.bool_]:
    is_time = mode.ordered or pa.types.is_temporal(ranked.type)
    if len(others) and is_time and not is_text(ranked.type):
        kind = pa.timestamp("us") if pa.types.is_temporal(ranked.type) else pa.float64()
        times = cast_or_none(pa.concat_arrays([label_key(ranked[-1:]), label_key(others)]), kind)
        if times is not None:
            return pc.greater(times[1:], times[0]).to_numpy(zero_copy_only=False)
    return np.zeros(len(others), bool)


def merge_labels(
    work: Store, mode: int, chunks: Sequence[Chunk], siblings: Sequence[int] = ()
) -> pa.Array:
    """The distinct labels of the mode and its siblings. Each chunk's codes into them are stored."""
    known = pa.array([], pa.int64())
    waiting: dict[str, pa.Array] = {}
    keys = [f"{own}/{chunk.key}" for own in (mode, *siblings) for chunk in chunks]
    for key in keys:
        waiting[key] = get_columns(work, f"labels/{key}")["label"]
        # A round hashes the known labels again, so it waits for enough new ones to pay for that.
        enough = max(4 * TASK_ENTRIES, 2 * len(known))
        if sum(map(len, waiting.values())) < enough and key != keys[-1]:
            continue
        arrays = [known, *waiting.values()]
        if any(is_text(array.type) for array in arrays):
            arrays = [array.cast(pa.string()) for array in arrays]
        start = len(known)
        known, codes = encode_in_order(arrays)
        for own_key, own in waiting.items():
            if own_key.startswith(f"{mode}/"):
                put_columns(work, f"codes/{own_key}", {"code": codes[start : start + len(own)]})
            start += len(own)
        waiting.clear()
    return known


def encode_in_order(arrays: list[pa.Array]) -> tuple[pa.Array, NDArray[np.int32]]:
    """Distinct labels and each item's code. The first array is distinct, and keeps its codes."""
    joined = pa.concat_arrays(arrays)
    if joined.type == pa.int64() and len(joined):
        numbers = joined.to_numpy()
        low, high = int(numbers.min()), int(numbers.max())
        if high - low < 4 * len(numbers):  # a table is several times faster than hashing
            offsets, known = numbers - low, len(arrays[0])
            is_new = np.zeros(high - low + 1, bool)
            is_new[offsets[known:]] = True
            is_new[offsets[:known]] = False
            distinct = np.append(offsets[:known], np.flatnonzero(is_new))
            table = np.empty(len(is_new), np.int32)
            table[distinct] = np.arange(len(distinct))
            return pa.array(distinct + low), table.take(offsets)
    encoded = joined.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def arrange(labels: pa.Array, mode: Mode, most_empty: int) -> tuple[pa.Array, NDArray[np.int32]]:
    """The mode's labels in order, with any gaps filled, and where each of `labels` went."""
    if mode.period:
        numbers = period_numbers(labels.to_numpy(zero_copy_only=False), mode.period)
        every = period_labels(np.arange(numbers.min(), numbers.max() + 1), mode.period)
        return every, (numbers - numbers.min()).astype(np.int32)
    countable = labels.type == pa.int64() or pa.types.is_temporal(labels.type)
    if countable and (mode.ordered or mode.extent):
        return _fill_gaps(labels, mode, most_empty)
    is_spelled = is_text(labels.type)
    if (
        is_spelled
        and mode.ordered
        and pc.all(pc.match_substring_regex(labels, _LOCAL_DATE)).as_py()
    ):
        raise InputError(
            f"The ordered mode {mode.name} has dates such as {labels[0]}, which would be "
            "sorted as text. Write them like 2024-01-31."
        )
    return in_order(labels, is_spelled and are_numbers(labels))


def are_numbers(text: pa.Array) -> bool:
    """In any spelling, such as 007. A failing cast is slow to reach the end of a long array."""
    return all(cast_or_none(own, pa.float64()) is not None for own in (text[:16], text))


def in_order(labels: pa.Array, by_number: bool) -> tuple[pa.Array, NDArray[np.int32]]:
    """Sorted, and where each of them went. Equal ones keep their order."""
    keys = pa.table(
        ({"number": labels.cast(pa.float64())} if by_number else {}) | {"label": labels}
    )
    order = pc.sort_indices(keys, [(key, "ascending") for key in keys.column_names]).to_numpy()
    positions = np.empty(len(labels), np.int32)
    positions[order] = np.arange(len(labels))
    return labels.take(order), positions


def _fill_gaps(labels: pa.Array, mode: Mode, most_empty: int) -> tuple[pa.Array, NDArray[np.int32]]:
    storage = pa.int32() if pa.types.is_date(labels.type) else pa.int64()
    numbers = labels.cast(storage).to_numpy().astype(np.int64)
    first, last, step = int(numbers.min()), int(numbers.max()), 1
    if mode.extent:
        first, last = min(first, mode.extent.first), max(last, mode.extent.last or last)
    if pa.types.is_timestamp(labels.type):
        step = int(np.gcd.reduce(numbers - first, initial=_PER_DAY[labels.type.unit]))
    size = (last - first) // step + 1
    if size - len(labels) > most_empty:
        cure = "Give the entries as a table, which keeps only the rows that occur."
        raise InputError(
            f"The mode {mode.name} would have {size:,} rows, of which only {len(labels):,} have "
            f"entries; at most {most_empty:,} may be empty. "
            + (cure if mode.extent else "Use coarser labels, such as days, or drop --ordered.")
        )
    filled = pa.array(first + step * np.arange(size)).cast(storage).cast(labels.type)
    return filled, ((numbers - first) // step).astype(np.int32)


def given_types(chunks: Sequence[Chunk], mode: int) -> list[pa.DataType]:
    return list({kind: None for chunk in chunks if (kind := chunk.label_types[mode]) is not None})


def as_spelled(
    ranked: pa.Array, found: pa.Array, positions: NDArray[np.int32], given: Sequence[pa.DataType]
) -> pa.Array:
    """The order comes from the labels' keys alone, but their spelling and type are the source's."""
    if any(map(is_text, given)) or is_text(ranked.type):
        origin = np.full(len(ranked), -1)
        origin[positions] = np.arange(len(found))
        spelled = label_text(found).take(pa.array(origin, mask=origin < 0))
        return pc.coalesce(spelled, label_text(ranked))
    if given and all(map(pa.types.is_floating, given)) and pa.types.is_integer(ranked.type):
        return ranked.cast(pa.float64(), safe=False)
    if given and all(map(pa.types.is_timestamp, given)) and pa.types.is_temporal(ranked.type):
        zones = {kind.tz for kind in given}
        zone = zones.pop() if len(zones) == 1 else "UTC"
        return ranked.cast(pa.timestamp(getattr(ranked.type, "unit", "us"), zone))
    return ranked


def place_chunk(
    chunk: Chunk,
    piles: Piles,
    vocabularies: Sequence[Vocabulary],
    order: int,
    holdout: Holdout,
) -> Tally:
    """Rows keep their order. A missing value stays NaN, under the role of its cell's side."""
    scanned = get_columns(piles.store, f"scanned/{chunk.key}")
    entries = new_entries(chunk.rows, piles.dtype)
    for mode, vocabulary in enumerate(vocabularies):
        positions = vocabulary.chunk_positions(piles.store, mode, chunk)
        entries["index"][:, mode] = positions.take(scanned[str(mode)].to_numpy())
    for name in {"value", "time", "weight"}.intersection(scanned.schema.names):
        entries[name] = scanned[name].to_numpy()
    for number, column in enumerate(entries["context"].T if has_context(entries) else ()):
        column[:] = scanned[f"context {number}"].to_numpy()
    if chunk.is_test:
        entries["role"] = Role.HELD_OUT
    elif holdout.after is not None:
        entries["role"] = (entries["context"][:, 0] > holdout.after) * np.uint8(Role.HELD_OUT)
    elif holdout.fraction:
        held = is_held_out(cell_hashes(entries, vocabularies[:order]), holdout.fraction)
        entries["role"] = held * np.uint8(Role.HELD_OUT)
    return store_entries(piles, f"placed/{chunk.key}", entries)


def cell_hashes(entries: Entries, vocabularies: Sequence[Vocabulary]) -> Hashes:
    return hash_cells(entries["index"], [vocabulary.hashes for vocabulary in vocabularies])


@dataclass(frozen=True)
class Spellings:
    found: pa.Array  # distinct integers or texts
    codes: NDArray[np.int32]  # the label that each of them spells
    keys: pa.Array  # by label
    chosen: pa.Array  # by label: its key if the source has that spelling, and else the least

    @classmethod
    def of(cls, found: pa.Array) -> Spellings:
        keys = found if found.type == pa.int64() else label_key(found)
        if keys.equals(found):
            return cls(found, np.arange(len(found), dtype=np.int32), found, found)
        encoded = keys.dictionary_encode()
        codes = encoded.indices.to_numpy()
        ranks = pa.table({"unusual": pc.not_equal(keys, found), "text": found})
        order = pc.sort_indices(ranks, [(name, "ascending") for name in ranks.column_names])
        _, first = np.unique(codes[order.to_numpy()], return_index=True)
        return cls(found, codes, encoded.dictionary, found.take(order.take(first)))

    def natural(self) -> pa.Array:
        """The labels as the numbers or times that all of them spell, or else their keys."""
        if self.keys.type == pa.int64():
            return self.keys
        natural = natural_labels(self.keys)
        if pa.types.is_temporal(natural.type):  # keys say nothing of a zone
            times = natural_labels(self.chosen)
            return times if pa.types.is_temporal(times.type) else natural
        return natural

    def respelled(self) -> Respelled:
        if len(self.keys) == len(self.found):
            return Respelled()
        repeated = np.flatnonzero(np.bincount(self.codes) > 1)
        example = repeated[pc.sort_indices(self.keys.take(repeated))[0].as_py()]
        return Respelled(
            len(repeated), sorted(self.found.filter(self.codes == example).to_pylist())
        )


@dataclass(frozen=True)
class Respelled:
    labels: int = 0  # that are spelled in several ways
    spellings: Sequence[str] = ()  # of the first

    def notes(self, mode: str) -> list[str]:
        if not self.labels:
            return []
        return [
            f"{self.labels:,} {mode} label(s) are spelled in several ways, such as "
            f"{self.spellings[0]!a} and {self.spellings[1]!a}. Each counts as one."
        ]
