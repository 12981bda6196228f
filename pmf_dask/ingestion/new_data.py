"""Tables that are read against known modes (to predict, test or fold in), and unknown labels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.columns import choose_columns, data_columns
from pmf_dask.ingestion.layout import EVENT_COUNT, hints_of
from pmf_dask.ingestion.options import NO_VALUE, IngestOptions
from pmf_dask.ingestion.readers.base import (
    VALUE_NAMES,
    Hints,
    Reader,
    describe,
    find_column,
    named_column,
    position_of,
)
from pmf_dask.ingestion.readers.formats import open_reader
from pmf_dask.ingestion.scan import checked_labels, context_values
from pmf_dask.ingestion.sources import Source, source_parts
from pmf_dask.storage.dataset import ContextColumn
from pmf_dask.storage.labels import Labels, ModeInfo, label_key, one_array

_ONLY_MODES = {"value": NO_VALUE, "period": []}

NEARLY_ALL = 0.9


def read_cells(
    source: Source,
    modes: Sequence[ModeInfo],
    columns: list[str] | None = None,
    context: Sequence[ContextColumn] = (),
) -> Iterator[pa.Table]:
    """Tables of the mode columns, in source order and of bounded size. There is at least one.

    The times of a mode that has a period become the first days of their periods. A column for
    each of `context` follows the modes, as a data set stores it.
    """
    names = [mode.name for mode in modes]
    if columns is not None and len(columns) != len(modes):
        raise InputError(
            f"{len(columns)} column(s) are named for the modes {', '.join(names)}. Name one for "
            "each, in that order."
        )
    asked = [*names, *map(str, columns or ())]
    hints = Hints(asked, must_be_sure=False, may_be_one_column=len(modes) == 1, layout="long")
    readers = [open_reader(part, hints) for part in source_parts(source)]
    picked = [(reader, _pick_columns(reader, names, columns)) for reader in readers]
    is_empty, numbered = True, [f"/{number}" for number in range(len(context))]  # no mode's name
    for reader, positions in picked:
        found = [context_column(reader, kind) for kind in context]
        for batch in filter(len, reader.stream(positions + [at for at in found if at is not None])):
            given = iter(batch.columns)
            own = [checked_labels(next(given), m.name, m.period, batch.place) for m in modes]
            for kind, at in zip(context, found, strict=True):
                column = pa.nulls(len(batch)) if at is None else next(given)
                own.append(pa.array(context_values(column, kind, batch.place)))
            is_empty = False
            yield pa.table(own, names=[*names, *numbered])
    if is_empty:
        own = [pa.array([], pa.string())] * len(modes) + [pa.array([], pa.int64())] * len(context)
        yield pa.table(own, names=[*names, *numbered])


def context_column(reader: Reader, kind: ContextColumn) -> int | None:
    if reader.header is not None:
        return named_column(reader, kind.name)
    return kind.position if reader.width == kind.width else None


def _pick_columns(reader: Reader, modes: list[str], columns: list[str] | None) -> list[int]:
    positions = [
        at for name in modes if not columns and (at := named_column(reader, name)) is not None
    ]
    if columns is not None:
        positions = [find_column(reader, str(name), "--modes") for name in columns]
    elif reader.extents is not None and len(positions) < len(modes):
        positions = list(range(len(reader.extents)))
    elif reader.header is None:
        positions = list(range(min(reader.width, len(modes))))
    if not len(positions) == len(set(positions)) == len(modes):
        raise InputError(
            f"{reader.name} has {describe(reader)}, and the modes are {', '.join(modes)}. Give it "
            "a column for each, named after the mode or picked with --modes."
        )
    return positions


def later_options(
    modes: list[ModeInfo],
    value_name: str,
    transform: str | None,
    source: Source,
    given: IngestOptions,
    context: Sequence[ContextColumn] = (),
) -> IngestOptions:
    """Options that give `source` these modes, periods and transform. What is `given` wins.

    It keeps as much of the context as it has.
    """
    names = [mode.name for mode in modes]
    hints = replace(hints_of(given, [*names, value_name]), modes=given.modes or names)
    reader = open_reader(source_parts(source)[0], hints)
    found = [(own, at) for own in context if (at := context_column(reader, own)) is not None]
    named = [_spelled(reader, at) for _, at in found]
    time = named.pop(0) if found and found[0][0].is_time else None
    given = given.model_copy(update={"time": time, "context": named})
    options = {
        "transform": transform,
        "period": [f"{mode.name}={mode.period}" for mode in modes if mode.period],
        **given.model_dump(exclude_defaults=True),
    }
    if reader.extents is not None and not given.modes:
        return IngestOptions(**options, modes=names)
    positions = _mode_columns(reader, names, given)
    options |= {
        "rename": [f"{at + 1}={name}" for at, name in zip(positions, names, strict=True)],
    }
    if reader.extents is None:
        options["modes"] = [_spelled(reader, at) for at in positions]
        options["value"] = given.value or _value_column(reader, positions, value_name, given)
    return IngestOptions(**options)


def _mode_columns(reader: Reader, names: list[str], given: IngestOptions) -> list[int]:
    if given.modes:
        positions = list(choose_columns(reader, given.model_copy(update=_ONLY_MODES)).modes)
    elif reader.header is None:
        positions = _spare_columns(reader, [], given)[: len(names)]
    else:
        named = [named_column(reader, name) for name in names]
        positions = [at for at in named if at is not None]
        if len(positions) < len(names):
            # The original columns had other names, or none. Those that are found must agree.
            guessed = _spare_columns(reader, [], given)
            guessed = [at for at in guessed if not _is_value(reader, at)][: len(names)]
            if all(at in (None, guess) for at, guess in zip(named, guessed, strict=False)):
                positions = guessed if positions or names[:2] == ["row", "col"] else []
    if len(positions) != len(names):
        raise InputError(
            f"{reader.name} has {describe(reader)}, and the modes are {', '.join(names)}. Give it "
            "a column for each, named after the mode or picked with --modes."
        )
    return positions


def _value_column(reader: Reader, modes: list[int], name: str, given: IngestOptions) -> str:
    spare = _spare_columns(reader, modes, given)
    usual = [at for at in spare if _is_value(reader, at)]
    if (at := named_column(reader, name)) in spare:
        return _spelled(reader, at)
    if len(usual) == 1 and (name != EVENT_COUNT or len(spare) == 1):
        return _spelled(reader, usual[0])
    if name == EVENT_COUNT and not usual and (reader.header or not spare):
        return NO_VALUE
    if spare and (reader.header is None or (len(spare) == 1 and name == "value")):
        return _spelled(reader, spare[0])
    raise InputError(
        f"{reader.name} has {describe(reader)}, and the values were {name!r}. Give it a column of "
        "that name, or pick one with --value."
    )


def _spare_columns(reader: Reader, taken: Sequence[int], given: IngestOptions) -> list[int]:
    roles = {"--weight": given.weight, "--replicates": given.replicate_column, "--time": given.time}
    if given.value != NO_VALUE:
        roles["--value"] = given.value
    named = [find_column(reader, name, flag) for flag, name in roles.items() if name]
    dropped = [position_of(reader, name) for name in (*(given.drop or ()), *given.context)]
    return [at for at in data_columns(reader) if at not in (*taken, *named, *dropped)]


def _is_value(reader: Reader, at: int) -> bool:
    return reader.header is not None and reader.header[at].casefold() in VALUE_NAMES


def _spelled(reader: Reader, at: int) -> str:
    """By name if it has one of its own, which also tells that the file has a header."""
    header = reader.header
    return header[at] if header and header[at] and header.count(header[at]) == 1 else str(at + 1)


@dataclass
class UnknownLabels:
    """Of the rows of a table, which may come in parts."""

    rows: int = 0
    unknown_rows: int = 0
    rows_by_mode: Counter[str] = field(default_factory=Counter)
    labels: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by mode

    def add_table(self, table: pa.Table, is_unknown: NDArray[np.bool_]) -> None:
        """`is_unknown` has the shape of `table`, whose columns are named after modes."""
        columns = zip(table.column_names, table.columns, is_unknown.T, strict=True)
        self.add({mode: one_array(own.filter(mask)) for mode, own, mask in columns}, is_unknown)

    def add(self, labels: Mapping[str, pa.Array], is_unknown: NDArray[np.bool_]) -> None:
        """`labels` has each mode's unknown label of every row that has one."""
        self.rows += len(is_unknown)
        self.unknown_rows += int(is_unknown.any(axis=1).sum())
        for mode, own in labels.items():
            self.rows_by_mode[mode] += len(own)
            self.labels[mode].update(label_key(own.unique()).to_pylist())

    def merge(self, other: UnknownLabels) -> None:
        self.rows += other.rows
        self.unknown_rows += other.unknown_rows
        self.rows_by_mode.update(other.rows_by_mode)
        for mode, own in other.labels.items():
            self.labels[mode] |= own

    def counts(self) -> dict[str, int]:
        return {mode: len(own) for mode, own in self.labels.items()}

    def sentence(self, what: str) -> str:
        labels = " and ".join(f"{n:,} {mode}" for mode, n in self.counts().items() if n)
        return (
            f"{self.unknown_rows:,} of {self.rows:,} {what} have a label that training never saw "
            f"({labels} label(s))."
        )

    def enforce(self, rule: str | None, what: str, known: Callable[[str], Labels]) -> None:
        """Raises under the rule `error`, and without a rule if nearly all rows are unknown."""
        is_mismatch = rule is None and self.unknown_rows >= NEARLY_ALL * self.rows
        if self.unknown_rows and (is_mismatch or rule == "error"):
            ((mode, _),) = self.rows_by_mode.most_common(1)
            own = label_key(known(mode).take([0]))[0].as_py()
            raise InputError(
                f"{self.sentence(what)} One is the {mode} {min(self.labels[mode])!r}, where "
                f"training has such as {own!r}. Check the columns and the kind of ids. If they are "
                "new, give --unknown prior or --unknown drop."
            )
