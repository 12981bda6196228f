"""The tasks of an append: old labels with new ones, and old blocks with new entries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.ingestion.duplicates import combine
from pmf_dask.ingestion.entries import (
    Bucket,
    CellError,
    Entries,
    Pile,
    Piles,
    fields_of,
    new_entries,
    pick,
    sort_by_cell,
)
from pmf_dask.ingestion.forgetting import Forgotten
from pmf_dask.ingestion.labels import Vocabulary, cell_hashes
from pmf_dask.ingestion.partitioning import (
    Moments,
    Span,
    as_block,
    block_numbers,
    entry_sum,
    stored_roles,
)
from pmf_dask.ingestion.values import transformed
from pmf_dask.storage.arrays import write_array
from pmf_dask.storage.dataset import (
    BlockInfo,
    DatasetReader,
    HeldOutCells,
    Role,
    Segment,
    StoredBlock,
    merged,
    write_arrays,
)
from pmf_dask.storage.store import Store

Flags = NDArray[np.bool_]


def rows_that_stay(
    numbers: range, old: DatasetReader, forgotten: Forgotten
) -> tuple[list[Flags], list[Flags]]:
    """By mode: the rows that have an entry in these blocks, and those that keep one."""
    gone = _gone(old, forgotten)
    before, after = ([np.zeros(size, bool) for size in old.shape] for _ in range(2))
    for number in numbers:
        index, block = old.cells(0, number)
        index = index[block.role != Role.HELD_OUT_ABSENT.value]
        stays = ~np.any([own[at] for own, at in zip(gone, index.T, strict=True)], axis=0)
        for mode, rows in enumerate(index.T):
            before[mode][rows] = after[mode][rows[stays]] = True
    return before, after


def _gone(old: DatasetReader, forgotten: Forgotten) -> list[Flags]:
    modes = enumerate(old.manifest.modes)
    return [forgotten.of_mode(info.name, old.labels(mode)) for mode, info in modes]


def group_by_block(
    pile: Pile, piles: Piles, vocabularies: Sequence[Vocabulary], spans: list[Span]
) -> Pile:
    """By the first mode's block that has, or would have, the same cell."""
    entries = piles.get(pile)
    rows = vocabularies[0].old_positions().take(entries["index"][:, 0])
    block = block_numbers(rows, entries, vocabularies, spans)
    return piles.put_grouped(f"appended/{pile.key}", entries, block, len(spans))


@dataclass(frozen=True)
class Rules:
    duplicates: str
    transform: str | None
    by_time: bool  # the held-out cells are those after a time
    rewrites: bool  # the result is all of a block's entries, and not only those that changed


@dataclass
class Resolved:
    """Of some of the first mode's blocks."""

    written: list[Pile] = field(default_factory=list)
    replaced: list[Pile] = field(default_factory=list)  # the old entries of the same cells
    moments: list[Moments] = field(default_factory=list)  # of all their training entries
    held_out: list[int] = field(default_factory=list)  # entries, by block
    absent: int = 0  # sampled cells
    missing: int = 0
    entry_sum: int = 0  # what the fingerprint gains, or all of it if that is unknown
    repeats: int = 0
    forgotten: int = 0


def resolve(
    buckets: Sequence[Bucket],
    piles: Piles,
    vocabularies: Sequence[Vocabulary],
    old: DatasetReader,
    rules: Rules,
) -> Resolved:
    """Settle each new entry with the one that its cell already has."""
    found, changed, gone = Resolved(), [], []
    sums_all = rules.rewrites or old.manifest.entry_sum is None
    for bucket in buckets:
        stored = _Stored.of(old, bucket.number, piles.dtype, rules.duplicates)
        if vocabularies[0].moved is not None:
            stored, forgotten = stored.moved(vocabularies)
            found.forgotten += forgotten
        new = sort_by_cell(piles.collect(bucket))[0]
        met = _meeting(stored.fields["index"], new["index"])
        replaced, stays = stored.entries(met), np.ones(len(stored.fields["role"]), bool)
        new, stays[met] = _settled(replaced, new, rules), False
        value, role = (np.append(stored.fields[n][stays], new[n]) for n in ("value", "role"))
        is_missing = np.isnan(value)
        trained = (role == Role.TRAINING.value) & ~is_missing
        if trained.any():
            weights = np.empty(0)
            if "weight" in fields_of(new):
                weights = np.append(stored.fields["weight"][stays], new["weight"])[trained]
            found.moments.append(Moments.of(value[trained], weights))
        found.held_out.append(int(np.count_nonzero((role == Role.HELD_OUT.value) & ~is_missing)))
        found.absent += int(np.count_nonzero(role == Role.HELD_OUT_ABSENT.value))
        found.missing += int(is_missing.sum())
        found.repeats += _count(replaced)
        found.entry_sum += _sum(new, vocabularies)
        if sums_all:
            found.entry_sum += _sum(stored.entries(stays), vocabularies)
        else:
            found.entry_sum -= _sum(replaced, vocabularies)
        if rules.rewrites:
            whole = _joined([stored.entries(stays), new])
            found.written.append(piles.put(f"whole/{bucket.number}", whole))
        else:
            changed.append(new)
            gone.append(replaced)
    if changed:
        found.written.append(piles.put(f"changed/{buckets[0].number}", _joined(changed)))
        found.replaced.append(piles.put(f"replaced/{buckets[0].number}", _joined(gone)))
    return found


def _joined(parts: Sequence[Entries]) -> Entries:
    """NumPy's own would drop the padding of the fields."""
    return np.concatenate([own.view(np.uint8) for own in parts]).view(parts[0].dtype)


def _count(entries: Entries) -> int:
    return int(np.count_nonzero(entries["role"] != Role.HELD_OUT_ABSENT.value))


def _sum(entries: Entries, vocabularies: Sequence[Vocabulary]) -> int:
    entries = pick(entries, entries["role"] != Role.HELD_OUT_ABSENT.value)
    return entry_sum(entries, cell_hashes(entries, vocabularies))


@dataclass(frozen=True)
class _Stored:
    """A block by the fields of entries, which are put together only where they are needed."""

    fields: dict[str, NDArray[Any]]
    dtype: np.dtype[np.void]

    @classmethod
    def of(cls, old: DatasetReader, number: int, dtype: np.dtype[np.void], rule: str) -> _Stored:
        """An entry whose time is unknown is older than any other."""
        names = fields_of(none := new_entries(0, dtype))
        if number >= len(old.manifest.blocks[0]):
            return cls({name: none[name] for name in names}, dtype)
        index, block = old.cells(0, number)
        fields = {"index": index, "value": block.value, "role": block.role}
        if (is_missing := block.role == Role.MISSING.value).any():
            fields["value"] = np.where(is_missing, np.nan, block.value)
            fields["role"] = np.where(is_missing, Role.TRAINING.value, block.role)
        fields |= {name: getattr(block, name) for name in {"weight", "context"} & names}
        for name in {"time", "count"} & names:
            is_known = block.repeats is not None and old.manifest.duplicates == rule
            repeats: Any = block.repeats if is_known else {"time": -np.inf, "count": 1}[name]
            fields[name] = np.broadcast_to(repeats, len(index))
        return cls(fields, dtype)

    def entries(self, which: NDArray[Any]) -> Entries:
        entries = new_entries(len(self.fields["role"][which]), self.dtype)
        for name, own in self.fields.items():
            entries[name] = own[which]
        return entries

    def moved(self, vocabularies: Sequence[Vocabulary]) -> tuple[_Stored, int]:
        """Without the entries of forgotten labels, and how many. The order stays."""
        pairs = zip(vocabularies, self.fields["index"].T, strict=True)
        index = np.column_stack([np.asarray(own.moved).take(rows) for own, rows in pairs])
        stays = index.min(axis=1) >= 0
        gone = np.count_nonzero(self.fields["role"][~stays] != Role.HELD_OUT_ABSENT.value)
        fields = {name: own[stays] for name, own in (self.fields | {"index": index}).items()}
        return _Stored(fields, self.dtype), int(gone)


def _meeting(stored: NDArray[np.int32], new: NDArray[np.int32]) -> NDArray[np.intp]:
    """The places of the stored entries whose cells are among the new ones. Both are sorted."""
    if not (len(stored) and len(new)):
        return np.empty(0, np.intp)
    old_keys, new_keys = _keys(stored), _keys(new)
    at = np.searchsorted(old_keys, new_keys).clip(max=len(stored) - 1)
    return np.unique(at[old_keys[at] == new_keys])


def _keys(index: NDArray[np.int32]) -> NDArray[Any]:
    """They sort as the cells do."""
    if index.shape[1] == 2:
        return index[:, 0].astype(np.int64) << 32 | index[:, 1]
    return np.ascontiguousarray(index, ">i4").view(f"S{4 * index.shape[1]}").ravel()


def _settled(replaced: Entries, new: Entries, rules: Rules) -> Entries:
    """One for each cell of `new`, which is already combined within itself but not transformed."""
    before = pick(replaced, replaced["role"] != Role.HELD_OUT_ABSENT.value)
    if rules.transform == "log1p":
        before["value"] = np.expm1(before["value"])
    both, repeats = sort_by_cell(_joined([before, new]))
    if rules.duplicates == "error" and repeats.any():
        raise CellError(
            both["index"][repeats.argmax()].tolist(),
            "hold the same cell. Remove the new entry, or say what repeats mean with --duplicates "
            "sum, mean or latest:COLUMN.",
        )
    is_missing = np.isnan(both["value"])
    sides = np.flatnonzero(repeats & np.roll(is_missing, 1))  # a missing value had no side
    both["role"][sides - 1] = both["role"][sides]
    if repeats.any():
        return combine(both, rules.duplicates, rules.transform, rules.by_time)
    both["value"] = transformed(both["value"], rules.transform)
    return both


@dataclass(frozen=True)
class ModeSegments:
    blocks: list[BlockInfo]
    degree_checksum: str


def write_segments(
    job: tuple[int, list[Span]],
    piles: Piles,
    vocabularies: Sequence[Vocabulary],
    old: DatasetReader,
    resolved: Sequence[Resolved],
    out: Store,
    joins: bool,
) -> ModeSegments:
    """A mode's changed entries, by block. If it `joins`, they take in the later segments."""
    (mode, spans), size = job, vocabularies[job[0]].totals.info.size
    degree, counts = (
        np.pad(old.degree(mode), (0, size - old.shape[mode])),
        np.zeros((2, len(spans))),
    )
    for sign, name in ((-1, "replaced"), (1, "written")):
        entries = _joined([piles.get(pile) for own in resolved for pile in getattr(own, name)])
        rows, masked = entries["index"][:, mode], stored_roles(entries) != Role.TRAINING.value
        numbers = block_numbers(rows, entries, vocabularies, spans)
        np.add.at(degree, rows[~masked].astype(np.intp), sign)
        np.add.at(counts, (masked.view(np.uint8), numbers), sign)
    order = np.argsort(numbers, kind="stable")
    parts = np.split(pick(entries, order), np.searchsorted(numbers[order], range(1, len(spans))))
    blocks = []
    for number, (span, own) in enumerate(zip(spans, parts, strict=True)):
        before = old.manifest.blocks[mode][number : number + 1]
        segments = [
            segment.model_copy(update={"home": old.store.follow(segment.home).relative_to(out)})
            for info in before
            for segment in info.segments
        ]
        layers: list[StoredBlock] = []
        if joins and len(segments) > 1:
            layers = [old.segment(mode, number, segment) for segment in before[0].segments[1:]]
            segments = segments[:1]
        if len(own) or layers or not segments:
            layers.append(as_block(sort_by_cell(own, mode)[0], mode, span))
            block = merged(layers, span.stop - span.start)
            segments.append(Segment(checksums=write_arrays(out, f"blocks/{mode}/{number}", block)))
        entry_count, masked_count = (int(count) for count in counts[:, number])
        blocks.append(
            BlockInfo(
                **vars(span),
                entries=entry_count + sum(info.entries for info in before),
                masked=masked_count + sum(info.masked for info in before),
                **segments[0].model_dump(),
                later=segments[1:],
            )
        )
    return ModeSegments(blocks, write_array(out, f"modes/{mode}/degree", degree))


def carry_outside_cells(
    part: int,
    vocabularies: Sequence[Vocabulary],
    old: DatasetReader,
    forgotten: Forgotten,
    out: Store,
) -> tuple[dict[str, str], int]:
    """Store as `part` the held-out cells that lie in no block, as only --test had their label."""
    kept, texts = [], []
    for number, checksums in enumerate(old.manifest.heldout_checksums):
        if "new_labels" not in checksums:
            continue
        cells = old.heldout(number)
        assert cells.new_labels is not None
        text = np.full(cells.index.shape, None, object)
        text[cells.index < 0] = cells.new_labels[cells.new_codes]
        index, stays = cells.index.copy(), cells.index.min(axis=1) < 0
        for rows, own, info, labels in zip(
            index.T, vocabularies, old.manifest.modes, text.T, strict=True
        ):
            stays &= ~forgotten.among(info.name, pa.array(labels, pa.string()))
            if own.moved is not None:
                stays &= (rows < 0) | (own.moved.take(rows) >= 0)
                rows[:] = np.where(rows < 0, -1, own.moved.take(rows))
        kept.append(replace(cells, index=index).take(stays))
        texts.append(text[stays][index[stays] < 0])
    labels, codes = np.unique(np.concatenate(texts), return_inverse=True)
    if not len(codes):
        return {}, 0
    joined = replace(HeldOutCells.joined(kept), new_labels=labels, new_codes=codes.astype(np.int32))
    return write_arrays(out, f"heldout/{part}", joined), len(joined.value)
