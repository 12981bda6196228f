"""A wide table, with a column for each label of its last mode, shown as a long one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from pmf_dask.errors import InputError
from pmf_dask.ingestion.columns import INDEX_NAME, column_name, position_of
from pmf_dask.ingestion.limits import TASK_ENTRIES
from pmf_dask.ingestion.readers.base import Batch, Hints, Reader, default_name
from pmf_dask.ingestion.readers.headers import ID_NAME, is_number
from pmf_dask.ingestion.readers.naming import AxisNames
from pmf_dask.ingestion.values import MISSING_TEXT, TRUTH_TEXT, Place, plain
from pmf_dask.storage.labels import label_text, one_array

_MOST_SAMPLED = 1000  # each column has a fixed cost, which a sample would double


class WideReader(Reader):
    layout = "wide"

    def __init__(self, table: Reader, hints: Hints) -> None:
        self.name, self.format, self._table = table.name, table.format, table
        self.typed, self.in_memory = table.typed, table.in_memory
        self.skipped_at_top, self._repeated = table.skipped_at_top, hints.repeated_labels
        self._down, numbering = _label_columns(table, hints)
        taken = {*self._down, *numbering}
        self._across = [at for at in range(table.width) if at not in taken]
        if not self._across:
            raise InputError(
                f"{table.name} has no column of values, read as {table.format}. Check --separator."
            )
        across = AxisNames("column", self._repeated)
        labels = table.column_labels(self._across)
        self._labels = across.distinct(
            labels, lambda n: f"{self.name}, column {self._across[n] + 1}"
        )
        self.header = [*self._mode_names(hints), "value"]
        self.width, self.extents = len(self.header), [None] * (len(self.header) - 1)
        source = " and ".join(column_name(table, at) for at in self._down)
        down = f"labelled by {source}" if source else "numbered from 0"
        self.notes = [*table.notes, *across.notes]
        self.notes += [f"Rows are {down}, and {len(self._across):,} columns hold values."]

    def read(self, piece: int, columns: Sequence[int]) -> Iterator[Batch]:
        return self._melt(self._table.stream([*self._down, *self._across]), columns)

    def sample(self, columns: Sequence[int]) -> Batch | None:
        if len(self._across) > _MOST_SAMPLED:
            return None
        rows = self._table.sample([*self._down, *self._across])
        return rows and next(self._melt([rows], columns))

    def _mode_names(self, hints: Hints) -> list[str]:
        order = max(1, len(self._down)) + 1
        if hints.modes and len(hints.modes) != order:
            raise InputError(
                f"{self.name} is wide and has {order} modes, and --modes names {len(hints.modes)}. "
                "Give the columns that hold the rows' labels, then a name for the mode across."
            )
        header = self._table.header
        names = [header[at] if header else "" for at in self._down] or [""]
        names.append(str(self._table.columns_name or ""))
        for mode, name in enumerate(hints.modes):
            if not name.isdecimal():
                names[mode] = name
        return [default_name(m) if INDEX_NAME.fullmatch(n) else n for m, n in enumerate(names)]

    def _melt(self, batches: Iterable[Batch], columns: Sequence[int]) -> Iterator[Batch]:
        names, seen = AxisNames("row", self._repeated), 0
        step = max(1, TASK_ENTRIES // len(self._across))
        for batch in batches:
            down = list(map(plain, batch.columns[: len(self._down)]))
            if len(down) == 1:
                down = [names.distinct(down[0], batch.place)]
            numbers = np.arange(len(batch))
            down = down or [
                pa.array(seen + numbers + np.searchsorted(batch.gaps, numbers, "right"))
            ]
            seen += len(batch) + len(batch.gaps)
            values = _of_one_type(batch.columns[len(self._down) :])
            notes = [*batch.notes, *names.notes]
            for first in range(0, max(1, len(batch)), step):
                count = min(step, len(batch) - first)
                row = np.tile(np.arange(count, dtype=np.int32), len(values))
                col = np.repeat(np.arange(len(values), dtype=np.int32), count)
                arrays = [pa.DictionaryArray.from_arrays(row, own[first:][:step]) for own in down]
                arrays.append(pa.DictionaryArray.from_arrays(col, self._labels))
                arrays.append(pa.concat_arrays([own.slice(first, count) for own in values]))
                place = partial(self._place, batch.place, first, count)
                yield Batch(
                    [arrays[at] for at in columns], place, {} if first else batch.skipped, notes
                )

    def _place(self, place: Place, first: int, count: int, cell: int) -> str:
        name = column_name(self._table, self._across[cell // count])
        return f"{place(first + cell % count)}, {name if name[0] == 'c' else 'column ' + name}"


def stem(name: str) -> str:
    """What the names of like columns share: s1 and s2, 2023 and 2024, or a and b."""
    return re.sub(r"^[a-z]$", "a", re.sub(r"[\d.]+", "0", name.casefold()))


def _label_columns(table: Reader, hints: Hints) -> tuple[list[int], list[int]]:
    """The columns that hold the rows' labels, and any that only numbers the rows."""
    has_index = bool(table.header and INDEX_NAME.fullmatch(table.header[0]))
    picked = [position_of(table, name) for name in hints.modes[:-1]]
    if found := [at for at in picked if at is not None]:
        return found, [*table.index, *[0] * has_index]
    if table.index:
        return list(table.index), []
    sample = table.sample(range(min(table.width, 20)))
    if not sample:
        return [], []
    first, *others = (_texts(column) for column in sample.columns)
    if has_index:  # saved from a DataFrame whose labels were in a column
        is_numbering = all(map(str.isdigit, first)) and others and _are_words(others[0])
        return ([1], [0]) if is_numbering else ([0], [])
    return [0] * _starts_with_labels(table, first, others, hints), []


def _starts_with_labels(
    table: Reader, first: list[str], others: list[list[str]], hints: Hints
) -> bool:
    header = table.header
    if _are_words(first) or (header and ID_NAME.fullmatch(header[0])):
        return True
    stems = set(map(stem, header[1:20])) if header else set()
    is_like_the_rest = header is not None and stem(header[0]) in stems
    are_distinct = len(set(first)) == len(first) and all(map(is_number, first))
    if is_like_the_rest or not are_distinct or "row" in hints.modes[:1]:
        return False
    if len(stems) == 1 and table.width > 2:
        return True
    if not all(map(str.isdigit, first)):
        return False
    has_fractions = any("." in field or "," in field for column in others for field in column)
    counts_up = len(first) > 2 and set(np.diff(list(map(float, first)))) == {1}
    if header is None and not (counts_up and (has_fractions or len(first) > 9)):
        return False
    raise InputError(
        f"{table.name}: cannot tell whether {column_name(table, 0)} holds the rows' labels or "
        "values. Give --modes 1,col if it holds labels, and --modes row,col if it does not."
    )


def _texts(column: pa.Array) -> list[str]:
    is_float = pa.types.is_floating(column.type)
    text = column[:1000].cast(pa.string()) if is_float else label_text(column[:1000])
    return text.fill_null("").to_pylist()


def _are_words(fields: list[str]) -> bool:
    """Mostly, so that one bad value does not turn a column of values into labels."""
    given = [field for field in fields if field not in MISSING_TEXT]
    words = sum(not is_number(field) and field not in TRUTH_TEXT for field in given)
    is_padded = any(re.fullmatch(r"0\d+", field) for field in given)
    return 2 * words >= len(given) > 0 or is_padded


def _of_one_type(columns: list[pa.Array]) -> list[pa.Array]:
    columns = list(map(plain, columns))
    kinds = {column.type for column in columns}
    if len(kinds) == 1:
        return columns
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    if all(any(test(kind) for test in tests) for kind in kinds):
        return [column.cast(pa.float64(), safe=False) for column in columns]
    return [one_array(label_text(column)) for column in columns]
