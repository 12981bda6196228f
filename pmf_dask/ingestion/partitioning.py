"""Writing the entries: once per mode in sorted blocks of about equal work, and the held-out cells.

The blocks depend on the data alone. The held-out cells include a sample of absent ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.ingestion.entries import (
    Bucket,
    Entries,
    Pile,
    Piles,
    context_of,
    fields_of,
    has_context,
    has_weights,
    is_inside,
    new_entries,
    pick,
    refuse_repeats,
    sort_by_cell,
)
from pmf_dask.ingestion.hashing import Hashes, hash_cells, hash_entries, is_held_out, mix, spread
from pmf_dask.ingestion.labels import Vocabulary, cell_hashes
from pmf_dask.ingestion.new_data import UnknownLabels
from pmf_dask.ingestion.options import TASK_ENTRIES
from pmf_dask.ingestion.values import narrowed
from pmf_dask.storage.arrays import CHUNK_ITEMS, write_parts
from pmf_dask.storage.checkpoints import CHUNK_ROWS
from pmf_dask.storage.dataset import (
    ROW_WORK,
    BlockInfo,
    HeldOutCells,
    Role,
    StoredBlock,
    ValueSummary,
    write_arrays,
)
from pmf_dask.storage.store import Store

MAX_BLOCK_WORK = 1_000_000
# More blocks balance a cluster better, and each has a fixed cost: the root trades the two.
_WORK_PER_SQUARED_BLOCK = 16_000

_FEWEST_ABSENT = 5000
_SPARE_DRAWS = 2**24  # bounds the search when the fraction is tiny


@dataclass(frozen=True)
class Span:
    """The rows of a block, or one piece of a long row."""

    start: int
    stop: int
    piece: int = 0
    pieces: int = 1


def cut_rows(entries_per_row: NDArray[Any], block_work: int | None = None) -> list[Span]:
    before = np.full(len(entries_per_row) + 1, ROW_WORK)  # in place, since rows may be many
    before[0] = 0
    before[1:] += entries_per_row
    np.cumsum(before, out=before)
    target = block_work or _block_work(int(before[-1]))
    spans: list[Span] = []
    start = 0
    for row in np.flatnonzero(entries_per_row > target - ROW_WORK).tolist():
        pieces = math.ceil((before[row + 1] - before[row]) / target)
        spans += _whole_rows(before, start, row, target)
        spans += [Span(row, row + 1, piece, pieces) for piece in range(pieces)]
        start = row + 1
    return spans + _whole_rows(before, start, len(entries_per_row), target)


def _block_work(total: int) -> int:
    blocks = 2 ** max(0, round(math.log2(total / _WORK_PER_SQUARED_BLOCK) / 2))
    while total > blocks * MAX_BLOCK_WORK:
        blocks *= 2
    return math.ceil(total / blocks)


def _whole_rows(before: NDArray[np.int64], start: int, stop: int, target: int) -> list[Span]:
    work = int(before[stop] - before[start])
    blocks = max(1, round(work / target), math.ceil(work / MAX_BLOCK_WORK))
    goals = before[start] + work * np.arange(1, blocks) // blocks
    above = np.searchsorted(before, goals)
    cuts = above - (goals - before[above - 1] < before[above] - goals)  # the nearer row boundary
    return [Span(*rows) for rows in itertools.pairwise(sorted({start, *cuts.tolist(), stop}))]


@dataclass(frozen=True)
class ModePlan:
    spans: list[Span]
    degree_checksum: str


@dataclass(frozen=True)
class Scattered:
    by_mode: dict[int, Pile]
    entry_sum: int  # of the entries' hashes, for the fingerprint
    missing: int


@dataclass(frozen=True)
class BlockJob:
    mode: int
    span: Span
    bucket: Bucket


def count_cells(
    mode: int, stored: Sequence[Pile], piles: Piles, shape: Sequence[int]
) -> NDArray[np.int32]:
    """(2, rows): each one's stored cells, and the masked ones among those."""
    counts, one = np.zeros((2, shape[mode]), np.int32), np.int32(1)
    for pile in stored:
        entries = piles.get(pile)
        if entries["role"].any():
            entries = pick(entries, is_inside(entries, shape))
        rows = entries["index"][:, mode].astype(np.intp)
        np.add.at(counts[0], rows, one)
        np.add.at(counts[1], rows[stored_roles(entries) != Role.TRAINING.value], one)
    return counts


def store_counts(job: tuple[int, Sequence[Pile]], piles: Piles, shape: Sequence[int]) -> Pile:
    mode, stored = job
    counts = count_cells(mode, stored, piles, shape).ravel()
    return Piles(piles.store, counts.dtype).put(f"counts/{mode}/{stored[0].key}", counts)


def plan_mode(
    job: tuple[int, Sequence[Pile]],
    stored: Sequence[Pile],
    piles: Piles,
    shape: Sequence[int],
    out: Store,
    block_work: int | None,
) -> ModePlan:
    """Store each row's degree, and cut the rows into blocks. The job has the counts of the rest."""
    mode, counted = job
    counts = count_cells(mode, stored, piles, shape)
    for pile in counted:
        counts += Piles(piles.store, counts.dtype).get(pile).view(np.int32).reshape(2, -1)
    parts = np.split(counts, range(CHUNK_ITEMS, shape[mode], CHUNK_ITEMS), axis=1)
    degrees = (np.subtract(*own, dtype=np.int64) for own in parts)
    checksum = write_parts(out, f"modes/{mode}/degree", shape[mode], degrees)
    return ModePlan(cut_rows(counts[0], block_work), checksum)


def scatter_pile(
    pile: Pile,
    piles: Piles,
    vocabularies: Sequence[Vocabulary],
    plans: Sequence[ModePlan],
    modes: Sequence[int],
    together: int,
) -> Scattered:
    """A bucket has so many blocks `together`. The first mode also sums the entries."""
    entries, total, missing = piles.get(pile), 0, 0
    if 0 in modes:
        roles = stored_roles(entries)
        missing = int(np.count_nonzero(roles == Role.MISSING.value))
        if not (roles == Role.HELD_OUT_ABSENT.value).any():  # a pile of these has nothing else
            total = entry_sum(entries, cell_hashes(entries, vocabularies))
    inside = is_inside(entries, [plan.spans[-1].stop for plan in plans])
    entries, by_mode = entries if inside.all() else pick(entries, inside), {}
    for mode in modes:
        spans, key = plans[mode].spans, f"scattered/{mode}/{pile.key}"
        bucket = block_numbers(entries["index"][:, mode], entries, vocabularies, spans) // together
        by_mode[mode] = piles.put_grouped(key, entries, bucket, math.ceil(len(spans) / together))
    return Scattered(by_mode, total, missing)


def regroup(
    bucket: Bucket, piles: Piles, vocabularies: Sequence[Vocabulary], mode: int, spans: list[Span]
) -> Pile:
    """Some of a bucket of several blocks, by block."""
    entries, key = piles.collect(bucket), f"regrouped/{bucket.number}/{bucket.parts[0][0]}"
    block = block_numbers(entries["index"][:, mode], entries, vocabularies, spans)
    return piles.put_grouped(key, entries, block, len(spans))


def entry_sum(entries: Entries, cells: Hashes) -> int:
    """Of their hashes, for the fingerprint."""
    content, roles = cells, stored_roles(entries)
    if has_weights(entries):
        content = hash_entries(cells, entries["weight"], roles)
    for column in entries["context"].T if has_context(entries) else ():
        content = mix(content + column.view(np.uint64))
    return int(hash_entries(content, entries["value"], roles).sum())


def count_rows(stored: Sequence[Pile], piles: Piles, shape: Sequence[int]) -> list[NDArray[Any]]:
    """By mode, each row's cells."""
    counts = [np.zeros(size, np.int32) for size in shape]
    for pile in stored:
        for own, rows in zip(counts, piles.get(pile)["index"].T, strict=True):
            np.add.at(own, rows.astype(np.intp), np.int32(1))
    return counts


def as_block(entries: Entries, mode: int, span: Span) -> StoredBlock:
    """They are sorted by that mode."""
    index, role = entries["index"], stored_roles(entries)
    counts = np.bincount(index[:, mode] - span.start, minlength=span.stop - span.start)
    repeats = (narrowed(entries[name]) for name in {"time", "count"} & fields_of(entries))
    return StoredBlock(
        indptr=np.append(0, np.cumsum(counts)),
        index=np.stack([own for other, own in enumerate(index.T) if other != mode], axis=1),
        value=narrowed(np.where(role == Role.MISSING, 0, entries["value"])),
        role=role,
        weight=narrowed(entries["weight"]) if has_weights(entries) else None,
        context=context_of(entries),
        repeats=None if mode else next(repeats, None),
    )


def write_block(job: BlockJob, piles: Piles, out: Store) -> tuple[BlockInfo, Moments | None]:
    """The first mode's blocks also report on their values, each of which they hold once."""
    entries, repeats = sort_by_cell(piles.collect(job.bucket), job.mode)
    refuse_repeats(entries, repeats)
    block = as_block(entries, job.mode, job.span)
    role = block.role
    checksums = write_arrays(out, f"blocks/{job.mode}/{job.bucket.number}", block)
    masked = int(np.count_nonzero(role))
    info = BlockInfo(
        **asdict(job.span), entries=len(role) - masked, masked=masked, checksums=checksums
    )
    if job.mode > 0 or not info.entries:
        return info, None
    trained = role == Role.TRAINING
    weights = entries["weight"][trained] if has_weights(entries) else np.empty(0)
    return info, Moments.of(block.value[trained], weights)


def stored_roles(entries: Entries) -> NDArray[np.uint8]:
    return np.where(np.isnan(entries["value"]), np.uint8(Role.MISSING), entries["role"])


def block_numbers(
    rows: NDArray[np.int32], entries: Entries, vocabularies: Sequence[Vocabulary], spans: list[Span]
) -> NDArray[np.int32]:
    """Of entries in these rows. A cell's hash decides its piece."""
    lengths = [span.stop - span.start if span.piece == 0 else 0 for span in spans]
    if spans[-1].stop < 16 * len(rows):  # a table is several times faster than searching
        numbers = np.repeat(np.arange(len(spans), dtype=np.int32), lengths).take(rows)
    else:
        numbers = np.searchsorted(np.cumsum(lengths), rows, side="right").astype(np.int32)
    pieces = np.array([span.pieces for span in spans])
    if pieces.max() > 1:
        numbers += spread(cell_hashes(entries, vocabularies), pieces.take(numbers))
    return numbers


@dataclass(frozen=True)
class Moments:
    count: int
    minimum: float
    maximum: float
    rise: float  # of the mean above the minimum, which keeps digits that the mean itself loses
    squares: float  # about the mean
    whole: bool
    weight_sum: float
    log_weight_sum: float

    @classmethod
    def of(cls, stored: NDArray[np.floating[Any]], weights: NDArray[np.float64]) -> Moments:
        minimum = float(stored.min())
        above = stored.astype(np.float64) - minimum
        rise = float(above.mean())
        squares = float(np.square(above - rise).sum())
        whole = bool((stored == np.floor(stored)).all())
        sums = float(weights.sum()), float(np.log(weights).sum())
        return cls(len(stored), minimum, float(stored.max()), rise, squares, whole, *sums)


def summarize(parts: Sequence[Moments]) -> ValueSummary:
    minimum = min(part.minimum for part in parts)
    counts = np.array([part.count for part in parts])
    rises = np.array([part.minimum - minimum + part.rise for part in parts])
    rise = np.average(rises, weights=counts)
    squares = sum(part.squares for part in parts) + (counts * np.square(rises - rise)).sum()
    return ValueSummary(
        mean=minimum + rise,
        sd=math.sqrt(squares / counts.sum()),
        minimum=minimum,
        maximum=max(part.maximum for part in parts),
        whole=all(part.whole for part in parts),
    )


@dataclass(frozen=True)
class AbsentSearch:
    """Cells to try. Those on the held-out side that turn out to have no entry are the sample."""

    shape: tuple[int, ...]
    fraction: float
    absent: int  # on both sides
    draws: int

    @classmethod
    def plan(cls, shape: Sequence[int], fraction: float, stored: int, held: int) -> AbsentSearch:
        cells = math.prod(shape)
        absent, draws = max(0, cells - stored), 0
        if absent:
            wanted = max(held, _FEWEST_ABSENT) / fraction * (cells / absent)
            draws = math.ceil(min(wanted, 4 * stored + _SPARE_DRAWS))
        return cls(tuple(shape), fraction, absent, cells if 2 * draws >= cells else draws)

    @property
    def is_exhaustive(self) -> bool:
        return self.draws == math.prod(self.shape)

    def weight(self, sampled: int) -> float:
        """The size of the held-out side is known only in expectation, unless it was listed."""
        if self.is_exhaustive or not sampled:
            return 1.0
        return max(1.0, self.fraction * self.absent / sampled)


@dataclass(frozen=True)
class HeldOutPart:
    checksums: dict[str, str]
    entries: int
    unknown: UnknownLabels  # of the entries; times after the last do not count
    forecast: int  # entries whose only new label is such a time
    absent: Pile


def draw_candidates(
    start: int, search: AbsentSearch, piles: Piles, vocabularies: Sequence[Vocabulary]
) -> Pile:
    numbers = np.arange(start, min(start + TASK_ENTRIES, search.draws))
    if search.is_exhaustive:
        columns = list(np.unravel_index(numbers, search.shape))
    else:
        keys = mix(numbers.view(np.uint64))
        columns = [
            (mix(keys + np.uint64(mode)) % np.uint64(size)).view(np.int64)
            for mode, size in enumerate(search.shape)
        ]
    index = np.array(columns, np.int32).T
    hashes = hash_cells(index, [vocabulary.hashes for vocabulary in vocabularies])
    index = index[np.flatnonzero(is_held_out(hashes, search.fraction))]
    candidates = new_entries(len(index), piles.dtype)
    candidates["index"], candidates["role"] = index, Role.HELD_OUT_ABSENT
    return piles.put(f"candidates/{start}", candidates)


def count_held_out(pile: Pile, piles: Piles, mode: int, chunks: int) -> NDArray[np.int64]:
    """By chunk of a mode's rows."""
    return np.bincount(_chunks(_held_out_of(pile, piles), mode, chunks), minlength=chunks)


def split_held_out(
    pile: Pile, piles: Piles, vocabularies: Sequence[Vocabulary], mode: int, parts: list[Span]
) -> Pile:
    """The spans of `parts` count chunks of the mode's rows."""
    entries = _held_out_of(pile, piles)
    part = block_numbers(_chunks(entries, mode, parts[-1].stop), entries, vocabularies, parts)
    return piles.put_grouped(f"held/{pile.key}", entries, part, len(parts))


def _held_out_of(pile: Pile, piles: Piles) -> Entries:
    entries = piles.get(pile)
    return pick(entries, entries["role"] != Role.TRAINING.value)


def _chunks(entries: Entries, mode: int, chunks: int) -> NDArray[np.int32]:
    return np.minimum(entries["index"][:, mode] // CHUNK_ROWS, chunks - 1)


def write_part(
    bucket: Bucket, piles: Piles, vocabularies: Sequence[Vocabulary], out: Store, drop: bool
) -> HeldOutPart:
    """The bucket lists entries before candidates, so a candidate with an entry is a repeat."""
    cells, repeats = sort_by_cell(piles.collect(bucket))
    refuse_repeats(cells, repeats & (cells["role"] == Role.HELD_OUT))
    cells = pick(cells, ~repeats & ~np.isnan(cells["value"]))
    sizes = np.array([own.totals.info.size for own in vocabularies])
    count, is_known = _count_unknown(cells["index"] - sizes, vocabularies)
    forecast = int(np.count_nonzero(is_known & (cells["index"] >= sizes).any(axis=1)))
    cells = pick(cells, is_known) if drop else cells
    absent, past = cells["role"] == Role.HELD_OUT_ABSENT, cells["index"] - sizes
    index = np.where(unknown := past >= 0, np.int32(-1), cells["index"])
    value = cells["value"].astype(np.float64)
    stored = HeldOutCells(index, value, absent, context=context_of(cells))
    if unknown.any():
        starts = np.cumsum([0, *(len(own.beyond) for own in vocabularies[:-1])])
        used, codes = np.unique((past + starts)[unknown], return_inverse=True)
        text = pa.concat_arrays([own.beyond for own in vocabularies]).take(used)
        labels = text.to_numpy(zero_copy_only=False)
        stored = replace(stored, new_labels=labels, new_codes=codes.astype(np.int32))
    return HeldOutPart(
        checksums=write_arrays(out, f"heldout/{bucket.number}", stored),
        entries=int(np.count_nonzero(~absent)),
        unknown=count,
        forecast=forecast,
        absent=piles.put(f"absent/{bucket.number}", pick(cells, absent)),
    )


def _count_unknown(
    past: NDArray[np.int64], vocabularies: Sequence[Vocabulary]
) -> tuple[UnknownLabels, NDArray[np.bool_]]:
    """And which cells are known. `past` is how far each position lies past its mode's size."""
    is_unknown, labels, count = past >= 0, {}, UnknownLabels()
    for own, column, unknown in zip(vocabularies, past.T, is_unknown.T, strict=True):
        unknown[unknown] = ~own.is_later[column[unknown]]
        labels[own.totals.info.name] = own.beyond.take(column[unknown])
    count.add(labels, is_unknown)
    return count, np.count_nonzero(is_unknown, axis=1) == 0
