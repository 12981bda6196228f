"""The one pass over the source: each batch becomes checked values and codes for its own labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.cleaning import (
    Dropping,
    Spread,
    Sums,
    dropped_notes,
    refuse_codes,
    refuse_garbled,
    refuse_totals,
)
from pmf_dask.ingestion.columns import Columns
from pmf_dask.ingestion.forgetting import Forgotten
from pmf_dask.ingestion.hashing import hash_labels
from pmf_dask.ingestion.options import NONE
from pmf_dask.ingestion.readers.base import Batch, Reader
from pmf_dask.ingestion.readers.text import READ_AS_LATIN
from pmf_dask.ingestion.scratch import put_columns
from pmf_dask.ingestion.values import (
    Numbers,
    Place,
    instants,
    narrowed,
    period_starts,
    plain,
    read_times,
    require_domain,
)
from pmf_dask.storage.dataset import NO_CONTEXT, ContextColumn
from pmf_dask.storage.labels import is_text, label_key, label_text, parse_labels
from pmf_dask.storage.store import Store

_MOST_NOTES = 10
_CURE = "Correct it, or name it with --missing if it marks a missing value."
_OTHER_VALUE = (
    f"{_CURE} Another column is picked with --value. If each "
    "line is one event, name the columns with --modes and give --value none."
)


@dataclass(frozen=True)
class Piece:
    reader: Reader
    number: int | None  # None for all of the reader's pieces
    columns: Columns
    is_test: bool
    dropping: Dropping
    replicate: int | None = None  # its file's number, if each file is one replicate
    forgotten: Forgotten = field(default_factory=Forgotten)
    modes: Sequence[str] = ()
    where: tuple[int, str] | None = None  # a column, and the label of the lines that count

    def batches(self) -> Iterator[Batch]:
        used = self.columns.used + ([self.where[0]] if self.where else [])
        batches = (
            self.reader.stream(used) if self.number is None else self.reader.read(self.number, used)
        )
        if self.where:
            batches = (_with_last(batch, self.where[1]) for batch in batches)
        kept = (self.dropping.apply(batch, len(self.columns.modes)) for batch in batches)
        return (self.forgotten.apply(batch, list(self.modes)) for batch in kept)

    def label_types(self, labels: Sequence[pa.Array]) -> list[pa.DataType | None]:
        """None where the source has only text. A file's number as a replicate has no column."""
        reader, columns = self.reader, itertools.chain(self.columns.labelled, [-1])
        return [
            own.type if reader.typed and at not in reader.text_columns else None
            for own, at in zip(labels, columns, strict=False)
        ]

    def place(self, batch: int, row: int) -> str:
        return next(itertools.islice(self.batches(), batch, None)).place(row)


def _with_last(batch: Batch, label: str) -> Batch:
    """The rows whose last column has this label, without that column."""
    is_kept = pc.equal(label_key(batch.columns[-1]), label_key(pa.array([label]))[0])
    return replace(batch, columns=batch.columns[:-1]).take(np.flatnonzero(is_kept.fill_null(False)))


@dataclass(frozen=True)
class Rules:
    """How to read the columns. Replicates count as a last mode."""

    names: Sequence[str]
    periods: Sequence[str | None]
    transform: str | None
    decimal: str | None
    missing: Sequence[str]
    doubts_totals: bool
    context: Sequence[ContextColumn] = ()


@dataclass(frozen=True)
class Encoded:
    labels: list[pa.Array]  # each mode's distinct labels
    columns: dict[str, NDArray[Any]]  # the rows as codes into those, with their values and more
    decimal_marks: set[str]


@dataclass(frozen=True)
class Chunk:
    """A scanned batch."""

    piece: int  # among the pieces of all sources
    batch: int
    rows: int
    is_test: bool
    fits_float32: bool
    label_types: list[pa.DataType | None]  # None where the format has only text
    label_counts: list[int]
    decimal_marks: set[str]
    skipped: Mapping[str, int]
    notes: Sequence[str]
    dropped: frozenset[str]
    spread: Spread
    sums: Sums

    @property
    def key(self) -> str:
        return f"{self.piece}-{self.batch}"


def scan_piece(numbered: tuple[int, Piece], work: Store, rules: Rules) -> list[Chunk]:
    number, piece = numbered
    chunks = []
    for count, batch in enumerate(piece.batches()):
        encoded = encode_batch(_with_replicate(batch, piece), piece.columns, rules)
        if any(note.endswith(READ_AS_LATIN) for note in (*piece.reader.notes, *batch.notes)):
            refuse_garbled(batch, len(piece.columns.modes))
        labels, values = encoded.labels[: len(piece.columns.modes)], encoded.columns["value"]
        codes = [encoded.columns[str(mode)] for mode in range(len(labels))]
        chunk = Chunk(
            piece=number,
            batch=count,
            rows=len(batch),
            is_test=piece.is_test,
            fits_float32=values.dtype == np.float32,
            label_types=piece.label_types(encoded.labels),
            label_counts=list(map(len, encoded.labels)),
            decimal_marks=encoded.decimal_marks,
            skipped=batch.skipped,
            notes=batch.notes,
            dropped=batch.dropped,
            spread=Spread.of(values),
            sums=Sums.of(labels, codes, values),
        )
        put_columns(work, f"scanned/{chunk.key}", encoded.columns)
        for mode, own in enumerate(encoded.labels):
            put_columns(work, f"labels/{mode}/{chunk.key}", {"label": _comparable(own)})
        chunks.append(chunk)
    return chunks


def scan_notes(
    pieces: Sequence[Piece], chunks: Sequence[Chunk], rules: Rules, is_whole: bool
) -> list[str]:
    """What the batches have to report. Raises if they are empty, at odds, or not all data.

    Unless they are the whole data, they may be empty, and lack a label that --drop names.
    """
    if not (is_whole or chunks):
        return []
    for is_test in (False, True) if is_whole else ():
        names = [piece.reader.name for piece in pieces if piece.is_test == is_test]
        if names and not any(chunk.rows and chunk.is_test == is_test for chunk in chunks):
            raise InputError(f"There are no entries in {names[0]}. Give at least one.")
    marks: dict[str, set[str]] = {}
    for chunk in chunks:
        marks.setdefault(pieces[chunk.piece].reader.name, set()).update(chunk.decimal_marks)
    for name in (name for name, own in marks.items() if len(own) > 1):
        raise InputError(
            f"{name} seems to have decimal points in some places and decimal commas in others. "
            "Say which it has, with --decimal point or --decimal comma."
        )
    first = pieces[0].reader
    if NONE not in rules.missing and first.layout not in (
        "sparse",
        "lists",
    ):  # they omit such cells
        refuse_codes(first.name, [chunk.spread for chunk in chunks], rules.missing)
    if rules.doubts_totals:
        refuse_totals(first.name, rules.names, [own.sums for own in chunks if not own.is_test])
    dropped = {label for chunk in chunks for label in chunk.dropped}
    droppings = [
        own.dropping if is_whole else replace(own.dropping, asked=own.dropping.asked & dropped)
        for own in pieces
    ]
    notes = dropped_notes(first.name, droppings, dropped)
    notes += [note for chunk in chunks for note in chunk.notes]
    notes += [f"Read decimal commas in {name}." for name, own in marks.items() if "comma" in own]
    return list(dict.fromkeys(notes))[:_MOST_NOTES]


def encode_batch(batch: Batch, columns: Columns, rules: Rules) -> Encoded:
    """`rules` may name one more mode than `batch` has, if the file itself is the replicate."""
    arrays, place = iter(batch.columns), batch.place
    order = len(batch.columns) - len(columns.used) + len(columns.labelled)
    labels, rows = [], {}
    for mode in range(order):
        column = checked_labels(next(arrays), rules.names[mode], rules.periods[mode], place)
        distinct, rows[str(mode)] = _encode_labels(column, batch.lists_all_labels)
        labels.append(distinct)
    numbers = Numbers(rules.decimal, _OTHER_VALUE if columns.is_picked else _CURE, rules.missing)
    if columns.value is None:
        rows["value"] = np.ones(len(batch), np.float32)
    else:
        rows["value"] = narrowed(numbers.values(next(arrays), place))
        require_domain(rows["value"], rules.transform, place)
    if columns.latest is not None:
        rows["time"] = read_times(next(arrays), place)
    if columns.weight is not None:
        numbers.cure, numbers.missing = "Correct it, or name another column with --weight.", ()
        rows["weight"] = numbers.weights(next(arrays), rows["value"], place)
    for number, (kind, at) in enumerate(zip(rules.context, columns.context, strict=True)):
        column = pa.nulls(len(batch)) if at is None else next(arrays)
        rows[f"context {number}"] = context_values(column, kind, place)
    return Encoded(labels, rows, numbers.marks)


def context_values(column: pa.Array, kind: ContextColumn, place: Place) -> NDArray[np.int64]:
    """As a data set stores them. An empty cell has no context."""
    if pa.types.is_nested(column.type):
        raise InputError(f"{place(0)}: {kind.name} holds {column.type}. Give one value per row.")
    column, values = plain(column), np.full(len(column), NO_CONTEXT)
    is_empty = pc.is_null(column, nan_is_null=True)
    if is_text(column.type):
        is_empty = pc.or_kleene(is_empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
    if not len(rows := np.flatnonzero(~is_empty.to_numpy(zero_copy_only=False))):
        return values
    if kind.is_time:
        values[rows] = instants(column.take(rows), "day", lambda row: place(rows[row])).view(int)
    else:
        labels, codes = _encode_labels(column.take(rows))
        values[rows] = hash_labels(labels, 0).view(np.int64).take(codes)
    return values


def checked_labels(column: pa.Array, name: str, period: str | None, place: Place) -> pa.Array:
    require_labels(column, name, place)
    return column if period is None else period_starts(column, period, place)


def require_labels(column: pa.Array, name: str, place: Place) -> None:
    is_encoded = pa.types.is_dictionary(column.type)
    labels = column.dictionary if is_encoded else column
    if pa.types.is_nested(labels.type):
        raise InputError(
            f"{place(0)}: {name} holds {labels.type}, not labels. Give one label per row."
        )
    missing = pc.is_null(labels, nan_is_null=True)
    if is_text(labels.type) or labels.type in (pa.binary(), pa.large_binary()):
        missing = pc.or_kleene(missing, pc.equal(labels.cast(pa.binary()), b""))
    if is_encoded:
        missing = missing.take(column.indices).fill_null(True)
    if pc.any(missing).as_py():
        raise InputError(
            f"{place(pc.index(missing, True).as_py())}: the {name} label is missing. Fill it in, "
            "or remove the entry."
        )


def _with_replicate(batch: Batch, piece: Piece) -> Batch:
    """With the file's number where a column of replicates would be."""
    if piece.replicate is None:
        return batch
    order, numbers = len(piece.columns.modes), np.full(len(batch), piece.replicate)
    return replace(
        batch, columns=[*batch.columns[:order], pa.array(numbers), *batch.columns[order:]]
    )


def _encode_labels(column: pa.Array, keep_unused: bool = False) -> tuple[pa.Array, NDArray[Any]]:
    if pa.types.is_dictionary(column.type):  # its dictionary may hold labels that no row has
        if keep_unused:
            return column.dictionary, column.indices.to_numpy()
        used, codes = _encode_labels(column.indices)
        return column.dictionary.take(used), codes
    if pa.types.is_signed_integer(column.type) and len(column):
        numbers = column.to_numpy()
        low, high = int(numbers.min()), int(numbers.max())
        if high - low < 8 * len(numbers):  # a table is several times faster than hashing
            offsets = numbers.astype(np.intp) - low
            seen = np.zeros(high - low + 1, bool)
            seen[offsets] = True
            codes = np.cumsum(seen, dtype=np.int32) - 1
            return pa.array(np.flatnonzero(seen) + low), codes.take(offsets)
    encoded = column.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _comparable(labels: pa.Array) -> pa.Array:
    """As text, or as the integers that stand for that text and are quicker to merge."""
    if pa.types.is_signed_integer(labels.type):
        return labels.cast(pa.int64())
    text = label_text(labels)
    integers = parse_labels(text, pa.int64())
    return text if integers is None else integers
