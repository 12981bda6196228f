"""Which columns of a source are its modes and its value."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from pmf_dask.errors import InputError
from pmf_dask.ingestion.limits import MAX_ORDER
from pmf_dask.ingestion.options import EACH_FILE, NO_VALUE, IngestOptions
from pmf_dask.ingestion.readers.base import Reader
from pmf_dask.ingestion.values import cast_or_none, plain

VALUE_NAMES = frozenset(
    {"value", "values", "val", "rating", "ratings", "count", "counts", "score", "weight", "plays"}
)
# What pandas and R call the row numbers that they write.
INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")
_DATE_NAME = re.compile(r"day|week|month|year|ts|(.*[_ ])?(date|datetime|timestamp)|.*_at", re.I)
_ASK = (
    "Name them with --modes A,B and --value C, by name or by position from 1. If each line is "
    "one event, give --value none. If the table is wide, with a column for each item, give "
    "--layout wide."
)


@dataclass(frozen=True)
class Columns:
    """Positions from 0."""

    modes: tuple[int, ...]
    value: int | None  # None if each line is one event
    time: int | None = None
    replicate: int | None = None
    weight: int | None = None
    is_picked: bool = True  # from a long table, whose other columns might have served

    @property
    def labelled(self) -> list[int]:
        return [at for at in (*self.modes, self.replicate) if at is not None]

    @property
    def used(self) -> list[int]:
        return [at for at in (*self.labelled, self.value, self.time, self.weight) if at is not None]


def choose_columns(reader: Reader, options: IngestOptions) -> Columns:
    time = find_column(reader, options.time_column, "--duplicates") if options.time_column else None
    weight = find_column(reader, options.weight, "--weight") if options.weight else None
    replicate = _replicate_column(reader, options.replicate_column)
    if reader.extents is None:
        modes, value = _of_table(reader, options, (time, weight, replicate))
    else:
        modes, value = _of_array(reader, options, (time, weight, replicate))
    columns = Columns(tuple(modes), value, time, replicate, weight, reader.extents is None)
    # The latest entry of a period is found by the very column that is cut into periods.
    once = replace(columns, time=None) if options.period and time in modes else columns
    if len(set(once.used)) < len(once.used):
        raise InputError(
            f"{reader.name}: one column is named twice in --modes, --value, --weight, "
            "--duplicates and --replicates. Give each column one role."
        )
    if not 2 <= len(modes) <= MAX_ORDER:
        raise InputError(
            f"{reader.name} would have {len(modes)} mode(s), and there must be 2 to {MAX_ORDER}. "
            "Pick the columns with --modes."
        )
    return columns


def names_the_axes(reader: Reader, options: IngestOptions) -> bool:
    """Whether --modes gives names to the axes of an array, instead of picking among them."""
    asked = options.modes or ()
    if reader.extents is None or not asked:
        return False
    return reader.layout == "wide" or any(position_of(reader, name) is None for name in asked)


def match_columns(reader: Reader, first: Reader, chosen: Columns, is_test: bool) -> Columns:
    """The columns of a further file that stand for those chosen in the first."""
    if is_test:  # scores are not weighted
        chosen = replace(chosen, weight=None)
    if reader.header and first.header:
        if reader.header == first.header:
            return chosen
        found = {at: named_column(reader, first.header[at]) for at in chosen.used}
        moved = {at: own for at, own in found.items() if own is not None}
        if len(moved) == len(found):
            roles = (chosen.value, chosen.time, chosen.replicate, chosen.weight)
            value, time, replicate, weight = (None if at is None else moved[at] for at in roles)
            return Columns(tuple(moved[at] for at in chosen.modes), value, time, replicate, weight)
    is_unnamed = not (reader.header and first.header) or reader.layout == first.layout == "wide"
    if is_unnamed and reader.width == first.width:
        return chosen
    raise InputError(
        f"{reader.name} has {describe(reader)}, but {first.name} has {describe(first)}. Give "
        "files with the same columns; in a folder, pick them with a pattern such as '*.csv'."
    )


def find_column(reader: Reader, name: str, flag: str) -> int:
    if (at := position_of(reader, name)) is not None:
        return at
    raise InputError(
        f"{reader.name} has no column {name!r}: it has {describe(reader)}. Give {flag} a name, "
        f"or a position from 1 to {reader.width}."
    )


def named_column(reader: Reader, name: str) -> int | None:
    """The column of exactly that name, or else of that name in another letter case."""
    for spell in (str, lambda text: text.strip().casefold()):
        found = [at for at, given in enumerate(reader.header or ()) if spell(given) == spell(name)]
        if len(found) > 1:
            raise InputError(
                f"{reader.name} has {len(found)} columns named {name!r}. Rename one, or pick it "
                "by its position from 1."
            )
        if found:
            return found[0]
    return None


def data_columns(reader: Reader) -> list[int]:
    header = reader.header
    return [at for at in range(reader.width) if not header or not INDEX_NAME.fullmatch(header[at])]


def describe(reader: Reader) -> str:
    if reader.header is None:
        return f"{reader.width} column(s) and no header"
    more = f" and {reader.width - 15} more" if reader.width > 15 else ""
    return f"the columns {', '.join(map(repr, reader.header[:15]))}{more}"


def column_name(reader: Reader, at: int) -> str:
    return repr(reader.header[at]) if reader.header and reader.header[at] else f"column {at + 1}"


def _replicate_column(reader: Reader, name: str | None) -> int | None:
    try:
        return None if name is None else find_column(reader, name, "--replicates")
    except InputError as error:
        raise InputError(
            f"{error} If each file is one replicate, give --replicates {EACH_FILE}."
        ) from None


def position_of(reader: Reader, name: str) -> int | None:
    at = named_column(reader, name)
    is_position = at is None and name.isdecimal() and 1 <= int(name) <= reader.width
    return int(name) - 1 if is_position else at


def _of_array(
    reader: Reader, options: IngestOptions, taken: Sequence[int | None]
) -> tuple[list[int], int | None]:
    picked = [] if names_the_axes(reader, options) else options.modes or []
    modes = [find_column(reader, name, "--modes") for name in picked]
    value = position_of(reader, options.value) if options.value else None
    if value is None and options.value != NO_VALUE and reader.width - 1 not in modes:
        value = reader.width - 1
    modes = modes or [at for at in range(reader.width - 1) if at not in (*taken, value)]
    if options.modes and reader.layout != "wide" and len(options.modes) != len(modes):
        raise InputError(
            f"{reader.name} has {len(modes)} modes, and --modes names {len(options.modes)}. Give a "
            "name for each, or pick them by position from 1."
        )
    return modes, value


def _of_table(
    reader: Reader, options: IngestOptions, taken: Sequence[int | None]
) -> tuple[list[int], int | None]:
    are_events = options.value == NO_VALUE and named_column(reader, NO_VALUE) is None
    value = None
    if options.value and not are_events:
        value = find_column(reader, options.value, "--value")
    modes = [find_column(reader, name, "--modes") for name in options.modes or ()]
    cut = [] if modes else [position_of(reader, pair.rpartition("=")[0]) for pair in options.period]
    free = [at for at in data_columns(reader) if at not in (*modes, value, *taken, *cut)]
    if value is None and not are_events:
        value = _guess_value(reader, free, bool(modes))
    if not modes:
        others = [at for at in free if at != value]
        modes = others if value is None or len(others) == 2 else [n for n in others if n < value]
        modes = sorted({*modes, *(at for at in cut if at is not None)})
        if len(modes) < 2:
            raise _doubt(reader)
    return modes, value


def _guess_value(reader: Reader, free: Sequence[int], modes_given: bool) -> int | None:
    header = reader.header
    usual = [at for at in free if header and header[at].strip().casefold() in VALUE_NAMES]
    if len(usual) == 1:
        return usual[0]
    if modes_given and all(_holds_times(reader, at) for at in free):
        return None
    is_last_left = not usual and len(free) == (1 if modes_given else 3)
    if is_last_left and not _holds_times(reader, free[-1]):
        return free[-1]
    raise _doubt(reader)


def _holds_times(reader: Reader, at: int) -> bool:
    """Whether a column tells when something happened, which makes it no value."""
    name = reader.header[at] if reader.header else ""
    if _DATE_NAME.fullmatch(name):
        return True
    sample = reader.sample([at])
    if not sample:
        return False
    column = plain(sample.columns[0][:100])
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return True
    if (numbers := cast_or_none(column, pa.float64())) is not None:  # Unix times, or durations
        return "time" in name.casefold() and bool(pc.all(pc.greater(numbers, 1e8)).as_py())
    is_text = column.type == pa.string()
    return is_text and bool(pc.all(pc.match_substring_regex(column, r"^\d{4}-\d\d-\d\d")).as_py())


def _doubt(reader: Reader) -> InputError:
    return InputError(
        f"{reader.name} has {describe(reader)}, so it is not clear which are the modes and which "
        f"is the value. {_ASK}"
    )
