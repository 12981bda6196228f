"""The layout of the sources, inferred from their first lines: modes, their names, and columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from pmf_dask.errors import InputError
from pmf_dask.ingestion.cleaning import Dropping
from pmf_dask.ingestion.columns import (
    Columns,
    choose_columns,
    match_columns,
    names_the_axes,
    refuse_doubtful,
    where_column,
)
from pmf_dask.ingestion.forgetting import Forgotten
from pmf_dask.ingestion.holdout import Holdout
from pmf_dask.ingestion.label_names import read_names
from pmf_dask.ingestion.options import EACH_FILE, MAX_NAME_BYTES, NO_VALUE, NONE, IngestOptions
from pmf_dask.ingestion.readers.base import (
    VALUE_NAMES,
    Extent,
    Hints,
    Reader,
    column_name,
    default_name,
)
from pmf_dask.ingestion.readers.formats import open_reader
from pmf_dask.ingestion.scan import Piece, Rules, encode_batch
from pmf_dask.ingestion.sources import Source, source_parts
from pmf_dask.storage.dataset import Absent, ContextColumn, Reading
from pmf_dask.storage.labels import ModeInfo

EVENT_COUNT = "count"  # the name of the value, where each line is one event
_REPLICATE = "replicate"

_TAKEN = {
    *("chain", "draw", "sweep", "component", "component_2", "quantity", "position"),
    *("score", "mean", "sd", "lower", "upper", "signal_sd", "signal_lower", "signal_upper"),
    *("known", "value", "fitted", "features", "intercept", "noise_sd"),
    *("features_sd", "opposing_features", "training_entries"),
}
_TAKEN_ENDINGS = (
    "_factors",
    "_bias",
    "_degree",
    "_covariance",
    "_variance",
    "_prior_mean",
    "_prior",
)


@dataclass(frozen=True)
class Mode:
    number: int
    name: str
    ordered: bool = False
    extent: Extent | None = None
    period: str | None = None
    min_entries: int = 0
    siblings: tuple[int, ...] = ()  # the modes whose labels it has too

    def info(self, size: int, label_type: str, checksum: str) -> ModeInfo:
        stored = {"size": size, "label_type": label_type, "checksum": checksum}
        return ModeInfo(name=self.name, ordered=self.ordered, period=self.period, **stored)


@dataclass(frozen=True)
class Layout:
    modes: list[Mode]
    value_name: str
    weight_name: str | None
    duplicates: str  # error, sum, mean or latest
    events: bool
    absent: Absent | None
    readers: list[Reader]  # of the source's parts
    pieces: list[Piece]
    rules: Rules
    reading: Reading
    notes: list[str]
    replicates: Mode | None  # read like one more mode, after the others
    unknown: str | None  # the rule for test cells with a label that the source lacks
    holdout: Holdout
    forgotten: Forgotten
    label_names: dict[int, tuple[pa.Array, pa.Array]]  # by mode: some labels, and their names

    @property
    def labelled(self) -> list[Mode]:
        return [*self.modes, self.replicates] if self.replicates else self.modes


def hints_of(options: IngestOptions, names: Sequence[str] = ()) -> Hints:
    named = [*(options.modes or ()), options.value, options.weight, options.latest_column]
    named += [options.time, *options.context]
    named += [options.replicate_column, *(pair.rpartition("=")[0] for pair in options.period)]
    merges = options.duplicates in ("sum", "mean")
    return Hints(
        names=[*names, *(name for name in named if name and name != NO_VALUE)],
        header=options.header,
        layout=options.layout,
        modes=options.modes or (),
        array=options.value,
        sheet=options.sheet,
        separator=options.separator,
        encoding=options.encoding,
        decimal=options.decimal,
        quotes=options.quotes,
        missing=options.missing or (),
        drop=options.drop or (),
        skip_lines=options.skip_lines,
        version=options.table_version,
        repeated_labels=options.repeated_labels or ("merge" if merges else "usual"),
    )


def understand(
    source: Source, test: Source | None, options: IngestOptions, forgotten: Forgotten
) -> Layout:
    by_file = options.replicates == EACH_FILE  # then an empty file cannot be left out
    parts = [(part, False) for part in source_parts(source, by_file)]
    parts += [(part, True) for part in source_parts(test, by_file)] if test is not None else []
    hints = hints_of(options)
    first = open_reader(parts[0][0], hints)
    chosen = choose_columns(first, options)
    naming = name_modes(first, chosen, options)

    # After a file without a header, a first line that might be an entry is one.
    if first.extents is None:
        hints = replace(hints, names=first.header or hints.names, must_be_sure=bool(first.header))
    tables = [(first, chosen, False)]
    for part, is_test in parts[1:]:
        reader = open_reader(part, hints)
        tables.append((reader, match_columns(reader, first, chosen, is_test), is_test))
    training = [(reader, columns) for reader, columns, is_test in tables if not is_test]
    modes = _modes(naming, training, options)
    forgotten = Forgotten(
        {_forgetting(naming, modes, name): own for name, own in forgotten.hashes.items()}
    )
    rules = Rules(
        [*naming.names, _REPLICATE],
        [*(mode.period for mode in modes), None],
        options.transform,
        options.decimal,
        options.missing or (),
        doubts_totals=NONE not in (options.drop or ()),
        context=_context(first, chosen, options),
    )
    droppings = [Dropping.of(reader, options.drop or ()) for reader, _, _ in tables]
    for file in sorted({0, len(tables) - 1}):
        reader, columns, _ = tables[file]
        if sample := reader.sample(columns.used):
            sample = droppings[file].apply(sample, len(columns.modes))
            if sample and not options.modes:
                refuse_doubtful(reader, columns, sample, options.layout == "long")
            encode_batch(sample, columns, rules)

    if by_file and len(tables) not in (len(training), 2 * len(training)):
        raise InputError(
            f"The source has {len(training)} file(s), each a replicate, and --test has "
            f"{len(tables) - len(training)}. Give --test one file for each replicate."
        )
    replicates = None
    if options.replicates is not None:
        extent = Extent(0, len(training) - 1) if by_file else _extent(training, len(modes))
        replicates = Mode(len(modes), _REPLICATE, extent=extent)
    events, named = chosen.value is None, (pair.partition("=") for pair in options.names)
    return Layout(
        modes=modes,
        value_name=EVENT_COUNT if chosen.value is None else _name(first, chosen.value, "value"),
        weight_name=None if chosen.weight is None else _name(first, chosen.weight, "weight"),
        duplicates=(options.duplicates or ("sum" if events else "error")).partition(":")[0],
        events=events,
        absent=options.absent or ("zero" if events else first.absent),
        readers=[reader for reader, _ in training],
        pieces=[
            Piece(
                reader,
                number,
                columns,
                is_test,
                droppings[file],
                file % len(training) if by_file else None,
                forgotten,
                naming.names,
                where_column(reader, options),
            )
            for file, (reader, columns, is_test) in enumerate(tables)
            for number in range(reader.pieces())
        ],
        rules=rules,
        reading=_reading([reader for reader, _ in training], chosen, modes),
        notes=[*first.notes, *_column_notes(first, chosen, options)],
        replicates=replicates,
        unknown=options.unknown,
        holdout=Holdout.of(options),
        forgotten=forgotten,
        label_names={
            m: first.label_names[at] for m, at in enumerate(chosen.modes) if at in first.label_names
        }
        | {naming.find(name, "--names"): read_names(file) for name, _, file in named},
    )


def _forgetting(naming: Naming, modes: list[Mode], name: str) -> str:
    mode = modes[naming.find(name, "--forget")]
    if mode.period or mode.siblings:
        raise InputError(
            f"--forget cannot take {mode.name}, which has --period or --same-labels. Remove those "
            "entries from the source."
        )
    return mode.name


def _context(reader: Reader, columns: Columns, options: IngestOptions) -> list[ContextColumn]:
    return [
        ContextColumn(
            name=_name(reader, at, "time" if is_time else f"column {at + 1}"),
            is_time=is_time,
            position=at,
            width=reader.width,
        )
        for number, at in enumerate(columns.context)
        if at is not None
        for is_time in [number == 0 and options.time is not None]
    ]


def _modes(
    naming: Naming, training: list[tuple[Reader, Columns]], options: IngestOptions
) -> list[Mode]:
    pairs = (pair.rpartition("=") for pair in options.period)
    periods = {naming.find(name, "--period"): period for name, _, period in pairs}
    ordered = {naming.find(name, "--ordered") for name in options.ordered}.union(periods)
    alike = {naming.find(name, "--same-labels") for name in options.same_labels or ()}
    if len(alike) == 1 or len({periods.get(mode) for mode in alike}) > 1:
        raise InputError("--same-labels takes two or more modes of one kind. Write it as A,B.")
    least = _min_entries(naming, ordered, options)
    if any(least[mode] for mode in alike):
        raise InputError(
            "--min-entries would drop different labels from the modes of --same-labels. Give only "
            "one of the two for those modes."
        )
    return [
        Mode(
            number=mode,
            name=name,
            ordered=mode in ordered,
            extent=None if mode in periods else _extent(training, mode),
            period=periods.get(mode),
            min_entries=least[mode],
            siblings=tuple(sorted(alike - {mode})) if mode in alike else (),
        )
        for mode, name in enumerate(naming.names)
    ]


def _min_entries(naming: Naming, ordered: set[int], options: IngestOptions) -> list[int]:
    pairs = [pair.rpartition("=") for pair in options.min_entries]
    overall = max((int(count) for name, _, count in pairs if not name), default=0)
    own = {naming.find(name, "--min-entries"): int(count) for name, _, count in pairs if name}
    for mode in ordered.intersection(own):
        raise InputError(
            f"The mode {naming.names[mode]} is ordered, so it keeps all its rows. Leave it out of "
            "--min-entries."
        )
    return [0 if mode in ordered else own.get(mode, overall) for mode in range(len(naming.names))]


def _name(reader: Reader, at: int, default: str) -> str:
    return reader.header[at] if reader.header else default


def _reading(readers: list[Reader], columns: Columns, modes: list[Mode]) -> Reading:
    reader, files = readers[0], len(readers)
    roles: dict[str, int | None] = {mode.name: columns.modes[mode.number] for mode in modes}
    roles |= {"value": columns.value}
    found = {
        role: _name(reader, at, f"column {at + 1}") for role, at in roles.items() if at is not None
    }
    return Reading(
        format=reader.format + (f" (the first of {files:,} sources)" if files > 1 else ""),
        layout=reader.layout,
        columns=found if columns.is_picked else {},
        skipped={"title_lines": sum(own.skipped_at_top for own in readers)},
        min_entries={mode.name: mode.min_entries for mode in modes if mode.min_entries},
    )


def _extent(tables: list[tuple[Reader, Columns]], mode: int) -> Extent | None:
    extents = []
    for reader, columns in tables:
        at, known = columns.labelled[mode], reader.extents or ()
        if at >= len(known) or (extent := known[at]) is None:
            return None
        extents.append(extent)
    lasts = [extent.last for extent in extents if extent.last is not None]
    return Extent(min(extent.first for extent in extents), max(lasts, default=None))


def _column_notes(reader: Reader, columns: Columns, options: IngestOptions) -> list[str]:
    notes = []
    if columns.value is None:
        notes.append("There is no value column, so each line counts as one event.")
    elif reader.header and columns.is_picked and not options.value:
        name = reader.header[columns.value]
        if name.casefold() not in VALUE_NAMES:
            notes.append(f"Took {name!r} as the value.")
    ignored = [column_name(reader, at) for at in range(reader.width) if at not in columns.used]
    if ignored and not (options.modes and options.value):
        notes.append(f"Ignored {', '.join(ignored)}.")
    return notes


@dataclass(frozen=True)
class Naming:
    names: list[str]
    given: list[str]  # before --rename
    columns: Columns

    def find(self, name: str, flag: str) -> int:
        """The mode that a flag means: by its name, or by its column's name or position."""
        return _find_mode(name.strip(), [self.names, self.given], self.columns, flag)


def name_modes(reader: Reader, columns: Columns, options: IngestOptions) -> Naming:
    given = [
        reader.header[at] if reader.header else default_name(mode)
        for mode, at in enumerate(columns.modes)
    ]
    names = list(given)
    if options.modes and names_the_axes(reader, options) and reader.layout != "wide":
        names = list(options.modes)
    for pair in options.rename:
        old, _, new = pair.rpartition("=")
        names[_find_mode(old.strip(), [given, names], columns, "--rename")] = new.strip()
    for mode, name in enumerate(names):
        if problem := name_problem(name, names[:mode]):
            is_typable = given[mode].isprintable() and len(given[mode]) < 60
            old = given[mode] if is_typable and given.count(given[mode]) == 1 else ""
            raise InputError(
                f"{reader.name}: a mode cannot be named {name[:60]!r}, since {problem}. Give it "
                f"another name with --rename '{old or columns.modes[mode] + 1}=NEW'."
            )
    return Naming(names, given, columns)


def _find_mode(name: str, namings: list[list[str]], columns: Columns, flag: str) -> int:
    for spell in (str, str.casefold):
        for names in (*namings, [str(at + 1) for at in columns.modes]):
            if spell(name) in (spelled := [spell(known) for known in names]):
                return spelled.index(spell(name))
    raise InputError(f"{flag} names {name!r}, which is no mode. Give one of {namings[0]}.")


def name_problem(name: str, earlier: list[str]) -> str | None:
    if name in _TAKEN or name.endswith(_TAKEN_ENDINGS):
        return "runs and output tables use that name"
    if name.casefold() in map(str.casefold, earlier):
        return "another mode has that name"
    if len(name.encode(errors="replace")) > MAX_NAME_BYTES:
        return f"it is longer than {MAX_NAME_BYTES} bytes"
    is_path = "/" in name or "\\" in name or not name.strip(".") or not name.isprintable()
    if is_path or name.startswith("__") or name == "zarr.json":
        return "a Zarr array cannot have that name"
    return None
