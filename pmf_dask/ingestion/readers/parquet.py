"""Long tables as Parquet. Folders named KEY=VALUE add columns, as Hive and Spark write them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from pmf_dask.errors import InputError
from pmf_dask.ingestion.files import File
from pmf_dask.ingestion.limits import TASK_ENTRIES
from pmf_dask.ingestion.readers.base import Batch, Reader
from pmf_dask.storage.labels import natural_labels

_SAMPLE_ROWS = 1000


class ParquetReader(Reader):
    def __init__(self, file: File) -> None:
        self.name = file.url
        self._file = file
        with self._open() as parquet:
            stored = parquet.schema_arrow.names
            sizes = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
        pairs = [unquote(folder).split("=", 1) for folder in file.below.split("/") if "=" in folder]
        self._constants = {key: text for key, text in pairs if key not in stored}
        self._names = self.header = [*stored, *self._constants]
        self.width = len(self._names)
        self._pieces: list[tuple[int, list[int]]] = [(0, [])]  # first row, and row groups
        row = 0
        for group, size in enumerate(sizes):
            if self._pieces[-1][1] and row + size - self._pieces[-1][0] > TASK_ENTRIES:
                self._pieces.append((row, []))
            self._pieces[-1][1].append(group)
            row += size

    def pieces(self) -> int:
        return len(self._pieces)

    def read(self, piece: int, columns: Sequence[int]) -> Iterator[Batch]:
        return self._batches(piece, columns, TASK_ENTRIES)

    def sample(self, columns: Sequence[int]) -> Batch | None:
        return next(self._batches(0, columns, _SAMPLE_ROWS), None)

    def _batches(self, piece: int, columns: Sequence[int], size: int) -> Iterator[Batch]:
        row, groups = self._pieces[piece]
        names = [self._names[column] for column in columns]
        stored = [name for name in dict.fromkeys(names) if name not in self._constants]
        with self._open() as parquet:
            for rows in parquet.iter_batches(size, groups, stored, use_threads=False):
                arrays = [rows[n] if n in stored else self._constant(n, len(rows)) for n in names]
                yield Batch(arrays, partial(self._place, row))
                row += len(rows)

    def _constant(self, name: str, rows: int) -> pa.Array:
        text = self._constants[name]
        if text == "__HIVE_DEFAULT_PARTITION__":
            return pa.nulls(rows, pa.string())
        return pa.repeat(natural_labels(pa.array([text]))[0], rows)

    def _place(self, first: int, row: int) -> str:
        return f"{self.name}, row {first + row + 1}"

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self._file.open() as stream:
            try:
                # Buffered, so that a huge row group is streamed.
                yield pq.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(
                    f"{self.name} is not whole, valid Parquet ({error}). Write or copy it again."
                ) from error
