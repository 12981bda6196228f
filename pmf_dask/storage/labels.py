"""A mode's labels, and the map between them and positions. Labels are matched by their keys."""

from __future__ import annotations

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.storage.arrays import (
    open_array,
    read_array,
    read_at,
    read_parts,
    write_parts,
)
from pmf_dask.storage.manifest import Record
from pmf_dask.storage.store import Store

MOST_HELD = 2**22  # of one mode, by one task
NUMBER_TYPES = pa.int64(), pa.uint64(), pa.float64()
_TIME_TYPES = (
    pa.date32(),
    *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")),
)
_CF_UNITS = {"us": "microseconds", "ns": "nanoseconds"}

_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"
_TYPEWRITTEN = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013", "''\"\"-"
)  # what autocorrect replaces
_WHOLE = r"^(?:-?(0)|(-?[1-9][0-9]*))\.0+$"
# With a point or a signed exponent, as programs write them: 12e3 may be a hash or a well.
_SCIENTIFIC = r"-?[0-9](?:\.[0-9]+[eE][-+]?|[eE][-+])[0-9]{1,3}"
_TIME = (
    r"([0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2})?)(\.[0-9]+)?"
    r"(Z| UTC|[-+][0-9]{2}(?::?[0-9]{2})?)?"
)


class ModeInfo(Record):
    name: str
    size: int
    label_type: str  # as Arrow prints it: int64, string, date32[day], timestamp[us], ...
    ordered: bool
    checksum: str
    period: str | None = None  # day, week, month or year: labels are the first days of these


class Labels:
    """Distinct labels in the order of their positions."""

    def __init__(self, values: pa.Array) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    @property
    def kind(self) -> pa.DataType:
        return self._values.type

    @property
    def label_type(self) -> str:
        return str(self.kind)

    def values(self) -> pa.Array:
        return self._values

    def parts(self) -> Iterator[pa.Array]:
        """The values, a few at a time."""
        yield self._values

    def parts_where(self, is_wanted: NDArray[np.bool_]) -> Iterator[pa.Array]:
        for part in self.parts():
            yield part.filter(is_wanted[: len(part)])
            is_wanted = is_wanted[len(part) :]

    def mapped(self, function: Callable[[pa.Array], NDArray[Any]], dtype: type) -> NDArray[Any]:
        """`function` gives a number for each label of a part."""
        numbers: NDArray[Any] = np.empty(len(self), dtype)
        rest = numbers
        for part in self.parts():
            rest[: len(part)], rest = function(part), rest[len(part) :]
        return numbers

    def take(self, positions: NDArray[Any] | Sequence[int]) -> pa.Array:
        return self._values.take(positions)

    def positions(self, column: pa.Array | pa.ChunkedArray) -> NDArray[np.int32]:
        """The position of each label in `column`, or -1 where the mode lacks it."""
        column = one_array(column)
        if pa.types.is_signed_integer(column.type) and self._values.type == pa.int64():
            column = column.cast(pa.int64())
            if self._table is not None and not column.null_count:
                low, table = self._table
                offsets = (column.to_numpy() - low).view(np.uint64)  # below `low` becomes huge
                return table.take(np.minimum(offsets, len(table) - 1).view(np.int64))
            found = pc.index_in(column, value_set=self._values)
        else:
            encoded = column.dictionary_encode()
            found = self._find(encoded.dictionary).take(encoded.indices)
        return found.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)

    def as_given(self, column: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Text as this mode's type if all of it spells such labels, and anything else unchanged."""
        column = one_array(column)
        if not is_text(column.type) or is_text(self._values.type):
            return column
        typed = parse_labels(column.cast(pa.string()), self._values.type)
        if typed is None and not pa.types.is_temporal(self._values.type):
            typed = parse_labels(label_key(column), self._values.type)
        return column if typed is None else typed

    def _find(self, labels: pa.Array) -> pa.Array:
        """Its own spelling comes first, since a stored mode may have both `1` and `1.0`."""
        text = _as_typed(labels)
        found = pc.index_in(text, value_set=self._text)
        if not found.null_count:
            return found
        others = pc.index_in(label_key(labels.filter(found.is_null())), value_set=self._keys)
        return pc.replace_with_mask(found, found.is_null(), others)

    @cached_property
    def _table(self) -> tuple[int, NDArray[np.int32]] | None:
        """For integers that lie close: the lowest, and positions by offset from it, then a -1."""
        numbers = self._values.to_numpy()
        low, high = int(numbers.min()), int(numbers.max())
        if high - low > 8 * len(numbers):
            return None
        table = np.full(high - low + 2, -1, np.int32)
        table[numbers - low] = np.arange(len(numbers))
        return low, table

    @cached_property
    def _text(self) -> pa.Array:
        return label_text(self._values)

    @cached_property
    def _keys(self) -> pa.Array:
        return label_key(self._values)


class StreamedLabels(Labels):
    """Too many to hold as text: each question is answered by reading them in parts."""

    def __init__(self, store: Store, path: str, info: ModeInfo) -> None:
        super().__init__(pa.array([], _arrow_type(info.label_type)))
        self._stored, self._size = (store, path, info.checksum), info.size

    def __len__(self) -> int:
        return self._size

    def values(self) -> pa.Array:
        return pa.concat_arrays(list(self.parts()))

    def parts(self) -> Iterator[pa.Array]:
        return (pa.array(own.tolist(), self._values.type) for own in read_parts(*self._stored))

    def take(self, positions: NDArray[Any] | Sequence[int]) -> pa.Array:
        return pa.array(read_at(*self._stored, np.asarray(positions)).tolist(), self._values.type)

    def _find(self, labels: pa.Array) -> pa.Array:
        spellings = _as_typed(labels).dictionary_encode(), label_key(labels).dictionary_encode()
        found, start = [np.full(len(own.dictionary), -1, np.int32) for own in spellings], 0
        for part in self.parts():
            for spell, asked, own in zip((label_text, label_key), spellings, found, strict=True):
                at = pc.index_in(spell(part), value_set=asked.dictionary).fill_null(-1).to_numpy()
                rows = np.flatnonzero(at >= 0)[::-1]
                rows = rows[own[at[rows]] < 0]
                own[at[rows]] = start + rows
            start += len(part)
        exact, alike = (
            pa.array(f, mask=f < 0).take(s.indices) for f, s in zip(found, spellings, strict=True)
        )
        return pc.coalesce(exact, alike)


def with_others(own: Labels, others: pa.Array) -> pa.Array:
    """A mode's labels and then some others, as the mode's type if they can be, or else as text."""
    others = own.as_given(label_text(others)) if len(others) else own.values()[:0]
    if others.type != own.values().type:
        return pa.concat_arrays([label_text(own.values()), label_text(others)])
    return pa.concat_arrays([own.values(), others])


def _as_typed(labels: pa.Array) -> pa.Array:
    return labels.cast(pa.string()) if pa.types.is_decimal(labels.type) else label_text(labels)


def one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def label_text(labels: pa.Array) -> pa.Array:
    """Labels as text. That of one label never depends on the others."""
    kind = labels.type
    if pa.types.is_dictionary(kind):
        return label_text(labels.dictionary).take(labels.indices)
    if pa.types.is_floating(kind):
        labels = labels.cast(pa.float32()) if kind == pa.float16() else labels
        # pandas turns an integer column with a gap into floats, which must still match.
        whole = pc.and_(pc.equal(labels, pc.floor(labels)), pc.less(pc.abs(labels), 2.0**63))
        integers = pc.if_else(whole, labels, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.string()), labels.cast(pa.string()))
    if pa.types.is_timestamp(kind):
        text = labels.cast(pa.timestamp(kind.unit)).cast(pa.string())
        text = pc.replace_substring_regex(text, r"\.0+$|(\.\d*[1-9])0+$", r"\1")
        if kind.tz:
            return pc.binary_join_element_wise(text, "Z", "")
        return pc.replace_substring_regex(text, " 00:00:00$", "")
    if pa.types.is_decimal(kind):  # its zeros belong to the column's scale
        text = pc.replace_substring_regex(labels.cast(pa.string()), r"(\.\d*[1-9])0+$", r"\1")
        return usual_spelling(text)
    if pa.types.is_boolean(kind):
        return pc.if_else(labels, "True", "False")
    try:
        return labels.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(
            f"A column of type {kind} cannot hold labels. Use text, numbers or dates."
        ) from error


def label_key(labels: pa.Array) -> pa.Array:
    """Text that is equal exactly where two labels are one, whatever their types and spellings."""
    text = label_text(labels)
    return text if pa.types.is_integer(labels.type) else usual_spelling(text)


def parse_labels(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """`text` as `kind`, or None unless all of it is the usual spelling: 7 is, and 007 is not."""
    try:
        text[:16].cast(kind)  # a failing cast is slow to reach the end of a long array
        typed = text.cast(kind)
    except pa.ArrowInvalid:
        return None
    if pa.types.is_temporal(kind):
        return typed
    if pa.types.is_floating(kind):
        if not pc.all(pc.is_finite(typed), min_count=0).as_py():
            return None
        text = _without_point_zero(text)
    return typed if label_text(typed).equals(text) else None


def natural_labels(text: pa.Array) -> pa.Array:
    """Distinct labels as the numbers or times that all of them spell, or else as they are."""
    for kind in (*NUMBER_TYPES, *_TIME_TYPES):
        typed = parse_labels(text, kind)
        if typed is not None:
            distinct = pa.types.is_integer(kind) or len(typed.unique()) == len(typed)
            return typed if distinct else text
    return text


def _without_point_zero(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")


def write_labels(store: Store, path: str, labels: Labels, dimension: str) -> str:
    """Store labels as one array that xarray reads as a coordinate, and return its checksum."""
    return write_label_parts(store, path, labels.parts(), len(labels), labels.kind, dimension)


def write_label_parts(
    store: Store, path: str, parts: Iterable[pa.Array], size: int, kind: pa.DataType, dimension: str
) -> str:
    def stored(part: pa.Array) -> NDArray[Any]:
        if pa.types.is_temporal(kind):
            part = (part.cast(pa.int32()) if pa.types.is_date(kind) else part).cast(pa.int64())
        return part.to_numpy(zero_copy_only=False)

    options = {"dimensions": [dimension], "attributes": _attributes(kind)}
    return write_parts(store, path, size, map(stored, parts), **options)


def copy_labels(source: Store, origin: str, info: ModeInfo, target: Store, path: str) -> str:
    """The same from stored labels. Not through Arrow, which would first import pandas."""
    parts, kind = read_parts(source, origin, info.checksum), _arrow_type(info.label_type)
    options = {"dimensions": [info.name], "attributes": _attributes(kind)}
    size = open_array(source, origin).shape[0]  # a forecast's trial has fewer rows than labels
    return write_parts(target, path, size, parts, **options)


def _attributes(kind: pa.DataType) -> dict[str, str]:
    if not pa.types.is_temporal(kind):
        return {}
    unit = "days" if pa.types.is_date(kind) else _CF_UNITS[kind.unit]
    return {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}


def read_labels(store: Store, path: str, info: ModeInfo) -> Labels:
    kind = _arrow_type(info.label_type)
    if kind != pa.int64() and info.size > MOST_HELD:
        return StreamedLabels(store, path, info)
    array = read_array(store, path, info.checksum)
    if is_text(kind):
        return Labels(pa.array(array.tolist(), kind))
    numbers = array.astype(np.int32) if pa.types.is_date(kind) else array
    # `pa.array` would import pandas, which a fit has no other use for.
    return Labels(pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(numbers)]))


def _arrow_type(name: str) -> pa.DataType:
    with contextlib.suppress(ValueError):
        return pa.type_for_alias(name)
    unit, zone = name.removeprefix("timestamp[").removesuffix("]").split(", tz=")
    return pa.timestamp(unit, zone)


def usual_spelling(text: pa.Array) -> pa.Array:
    """Without spaces around it, with composed accents, `1.0` and `1e+00` as `1`, and times in UTC.

    Other zeros stay, since `007` and `1.10` are names. A label of nothing but spaces keeps them.
    """
    trimmed = pc.utf8_trim(text, _SPACES)
    text = pc.if_else(pc.equal(trimmed, ""), text, trimmed)
    unusual = pc.match_substring_regex(text, f"{_WHOLE}|^({_SCIENTIFIC}|{_TIME})$")
    unusual = pc.or_(unusual, pc.invert(pc.string_is_ascii(text))).fill_null(False)
    if not unusual.true_count:
        return text
    found = pc.replace_substring_regex(text.filter(unusual), _WHOLE, r"\1\2").to_pylist()
    return pc.replace_with_mask(text, unusual, pa.array(map(_respelled, found), pa.string()))


def _respelled(label: str) -> str:
    if not label.isascii():
        return unicodedata.normalize("NFC", label).translate(_TYPEWRITTEN)
    if label.isdigit():
        return label
    if re.fullmatch(_SCIENTIFIC, label):
        return _number(label)
    if time := re.fullmatch(_TIME, label):
        with contextlib.suppress(ValueError, OverflowError):  # such as a thirteenth month
            return _time(*time.groups(""))
    return label


def _number(label: str) -> str:
    exact = Decimal(label)  # a float would take 2^53 + 1 for 2^53
    if abs(exact) < 2**63 and exact == int(exact):
        return str(int(exact))
    number = float(label)
    return str(pa.scalar(number).cast(pa.string())) if 0 < abs(number) < math.inf else label


def _time(clock: str, fraction: str, zone: str) -> str:
    moment = datetime.fromisoformat(clock + zone.removesuffix(" UTC"))
    moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    return (str(moment) + fraction.rstrip("0").rstrip(".")).removesuffix(" 00:00:00")
