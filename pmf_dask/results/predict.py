"""Predictions for labelled cells."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pmf_dask.errors import InputError
from pmf_dask.ingestion.new_data import UnknownLabels, read_cells
from pmf_dask.ingestion.readers.base import Hints, named_column
from pmf_dask.ingestion.readers.formats import open_reader
from pmf_dask.ingestion.sources import Source, source_parts
from pmf_dask.kernels.layout import Array
from pmf_dask.models.likelihoods import predictive
from pmf_dask.results.parts import predictive_of
from pmf_dask.results.side import positions_in
from pmf_dask.results.signal import signal_at, trained_positions
from pmf_dask.results.tasks import map_in_order
from pmf_dask.storage.checkpoints import CHUNK_ROWS
from pmf_dask.storage.labels import Labels, ModeInfo, is_text, label_text, one_array
from pmf_dask.storage.run import FACTORS, RunReader

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

COLUMNS = [*predictive.COLUMNS, "known"]
BATCH_CELLS = 2**19  # each batch reads every draw of its rows' chunks
# So the cells of several are sorted by the longest mode, until each has about this many rows.
_BATCH_ROWS, _MOST_BATCHES = 2**17, 16


def predict_tables(
    run: RunReader,
    cells: Source,
    level: float,
    unknown: str | None,
    columns: list[str] | None,
    client: Client | None,
    count: UnknownLabels | None = None,
    probabilities: bool = False,
) -> Iterator[pa.Table]:
    """One or more tables of one schema, in the order of `cells`. It adds to `count` as it goes."""
    if not 0 < level < 1:
        raise InputError(f"--level {level} is not between 0 and 1. Give a share such as 0.9.")
    if unknown not in (None, "prior", "drop", "error"):
        raise InputError(f"--unknown {unknown} is no rule. Give prior, drop or error.")
    names = output_columns(run, probabilities)
    if columns is None and (named := modes_as_named(run, cells)) != run.manifest.modes:
        columns = [mode.name for mode in named]
    read = partial(read_cells, cells, run.manifest.modes, columns, run.manifest.context)
    tables = typed_labels(run.labels, read)
    waiting: deque[tuple[pa.Table, Array]] = deque()  # and the order in which its cells go out
    count, sizes = count or UnknownLabels(), [mode.size for mode in run.manifest.modes]
    window = BATCH_CELLS * min(math.ceil(max(sizes) / _BATCH_ROWS), _MOST_BATCHES)

    def positions() -> Iterator[tuple[Array, Array]]:
        for given in _batches(tables, window):
            table, stored = given.select(range(len(run.labels))), given.columns[len(run.labels) :]
            context = np.array(stored, np.int64).reshape(len(stored), len(table)).T
            found = [positions_in(run, mode, column) for mode, column in enumerate(table.columns)]
            index = trained_positions(run, np.column_stack(found))
            known = (index != -1).all(axis=1)
            if unknown == "error" and not known.all():
                raise _unknown_label(table, index, count.rows)
            count.add_table(table, index == -1)
            if unknown == "drop":
                table, index, context = table.filter(known), index[known], context[known]
            order = np.arange(len(index))
            if len(index) > BATCH_CELLS:
                order = np.argsort(index[:, np.argmax(sizes)] // CHUNK_ROWS, kind="stable")
            waiting.append((table, order))
            for some in np.split(order, range(BATCH_CELLS, len(order), BATCH_CELLS)):
                yield index[some], context[some]
        report_unknown(run, count, unknown, "cell(s)", unknown == "drop")

    batches = map_in_order(client, partial(_predict, run, level, probabilities), positions())
    for first in batches:
        table, order = waiting.popleft()
        parts, places = (
            [first, *islice(batches, max(len(order) - 1, 0) // BATCH_CELLS)],
            np.empty_like(order),
        )
        places[order] = np.arange(len(order))
        predicted = {
            name: np.concatenate([own.pop(name) for own in parts])[places] for name in names
        }
        for name in names:
            has_none = name.startswith("signal_") and not run.manifest.signal_intervals
            column = pa.array(predicted[name], mask=predicted["known"] if has_none else None)
            table = table.append_column(name, column)
        yield table


def modes_as_named(run: RunReader, source: Source) -> list[ModeInfo]:
    """A table may call a view's mode what the view's source did, or `feature`."""
    if not run.manifest.columns:
        return run.manifest.modes
    choices = [
        [m.name, was, "feature"]
        for m, was in zip(run.manifest.modes, run.manifest.columns, strict=True)
    ]
    names = [*dict.fromkeys(name for own in choices for name in own)]
    hints = Hints(names, must_be_sure=False, layout="long")
    reader = open_reader(source_parts(source)[0], hints)
    found = [
        next((n for n in own if named_column(reader, n) is not None), own[0]) for own in choices
    ]
    return [
        m.model_copy(update={"name": n}) for m, n in zip(run.manifest.modes, found, strict=True)
    ]


def report_unknown(
    run: RunReader, count: UnknownLabels, rule: str | None, what: str, is_dropped: bool
) -> None:
    count.enforce(rule, what, lambda mode: run.labels[run.find_mode(mode)])
    if count.unknown_rows:
        fate = "are left out" if is_dropped else "get the prior"
        log.warning("%s They %s.", count.sentence(what), fate)


def output_columns(run: RunReader, probabilities: bool) -> list[str]:
    """Those that follow the labels."""
    if probabilities and "levels" not in predictive_of(run).arrays:
        raise InputError(
            f"--probabilities needs a model of ordered levels, and {run.store} has none. Fit "
            "--model ratings to data of up to 21 distinct values, or leave it out."
        )
    levels = run.array(f"{FACTORS}/levels") if probabilities else ()
    return [*COLUMNS, *map(_probability_column, levels)]


def _probability_column(level: float) -> str:
    return f"p_{level:.7g}"


def _predict(
    run: RunReader, level: float, probabilities: bool, cells: tuple[Array, Array]
) -> dict[str, Array]:
    own, signal = predictive_of(run), signal_at(run, *cells)
    by_level = own.probabilities(signal) if probabilities else {}
    columns = own.columns(signal, level) | {"known": (cells[0] != -1).all(axis=1)}
    return columns | {_probability_column(at): share for at, share in by_level.items()}


def typed_labels(modes: list[Labels], read: Callable[[], Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """The tables that `read` gives, all with one schema."""
    types = _label_types(modes, read())
    return (_with_types(table, modes, types) for table in read())


def _label_types(modes: list[Labels], tables: Iterable[pa.Table]) -> list[pa.DataType]:
    """One type for each mode's labels, found beforehand since a late label can rule one out."""
    found: list[set[pa.DataType]] = [set() for _ in modes]
    for table in tables:
        for types, labels, column in zip(found, modes, table.columns, strict=False):
            types.add(labels.as_given(_decoded(column)).type)
    return [types.pop() if len(types) == 1 else pa.string() for types in found]


def _with_types(table: pa.Table, modes: list[Labels], types: list[pa.DataType]) -> pa.Table:
    columns = [
        (label_text(column) if is_text(kind) else own.as_given(column)).cast(kind)
        for column, own, kind in zip(map(_decoded, table.columns), modes, types, strict=False)
    ]
    return pa.table(columns + table.columns[len(modes) :], names=table.column_names)


def _decoded(column: pa.ChunkedArray) -> pa.Array:
    is_encoded = pa.types.is_dictionary(column.type)
    return one_array(column.cast(column.type.value_type) if is_encoded else column)


def _batches(tables: Iterator[pa.Table], cells: int) -> Iterator[pa.Table]:
    pending = next(tables)
    while True:
        if len(pending) > cells:
            yield pending[:cells]
            pending = pending[cells:]
        elif (table := next(tables, None)) is not None:
            pending = pa.concat_tables([pending, table])
        else:
            yield pending
            return


def _unknown_label(table: pa.Table, index: Array, seen: int) -> InputError:
    cell, mode = map(int, np.argwhere(index == -1)[0])
    return InputError(
        f"Cell {seen + cell + 1} has the {table.column_names[mode]} {table[mode][cell].as_py()!r}, "
        "which training never saw. Use --unknown prior or --unknown drop to go on."
    )
