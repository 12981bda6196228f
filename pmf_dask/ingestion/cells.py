"""Reading the cells that a user wants predictions for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from pmf_dask.errors import InputError
from pmf_dask.ingestion.columns import describe, find_column, named_column
from pmf_dask.ingestion.formats import open_reader
from pmf_dask.ingestion.readers.base import Hints, Reader
from pmf_dask.ingestion.scan import checked_labels
from pmf_dask.ingestion.sources import Source, source_parts
from pmf_dask.storage.labels import ModeInfo


def read_cells(
    source: Source, modes: Sequence[ModeInfo], columns: list[str] | None = None
) -> Iterator[pa.Table]:
    """Tables of the mode columns, in source order and of bounded size. There is at least one.

    The times of a mode that has a period become the first days of their periods.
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
    is_empty = True
    for reader, positions in picked:
        for batch in filter(len, reader.stream(positions)):
            labels = [
                checked_labels(column, mode.name, mode.period, batch.place)
                for mode, column in zip(modes, batch.columns, strict=True)
            ]
            is_empty = False
            yield pa.table(labels, names=names)
    if is_empty:
        yield pa.table({name: pa.array([], pa.string()) for name in names})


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
