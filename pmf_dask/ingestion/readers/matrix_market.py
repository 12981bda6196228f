"""Matrix Market files of real numbers: coordinate or array, general, symmetric or skew."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.files import File
from pmf_dask.ingestion.limits import MAX_EMPTY_ROWS
from pmf_dask.ingestion.readers.base import Batch, Extent, Reader
from pmf_dask.ingestion.readers.lines import SPACES, Lines, head_lines
from pmf_dask.ingestion.values import Numbers, read_indices

BANNER = b"%%matrixmarket"
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}


class MatrixMarketReader(Reader):
    width = 3

    def __init__(self, file: File) -> None:
        self.name = file.url
        head = head_lines(file)
        self._is_dense, self._is_pattern, self._mirror = self._read_banner(head[0])
        at = next((n for n, line in enumerate(head) if line.strip()[:1] not in b"%"), 0)
        self._shape, self._promised = self._read_sizes(head[at], at + 1)
        self.extents = [Extent(1, size) for size in self._shape]
        fields = 1 if self._is_dense else 2 if self._is_pattern else 3
        self._lines = Lines(file, sum(map(len, head[: at + 1])), SPACES, fields, "%")

    def read(self, piece: int, columns: Sequence[int]) -> Iterator[Batch]:
        seen = 0
        for text in self._lines.read(piece, range(self._lines.width)):
            before, seen = seen, seen + len(text.columns[0])
            if seen <= self._promised:
                yield self._entries(text, before, columns)
        if seen != self._promised:
            raise InputError(
                f"{self.name} has {seen:,} entries, and its header promises {self._promised:,}. "
                "Copy the whole file again, or correct the header."
            )

    def sample(self, columns: Sequence[int]) -> Batch | None:
        text = self._lines.sample(range(self._lines.width))
        return text and self._entries(text, 0, columns)

    def _read_banner(self, line: bytes) -> tuple[bool, bool, int]:
        match line.decode(errors="replace").lower().split()[1:]:
            case [
                "matrix",
                "coordinate" | "array" as layout,
                "real" | "double" | "integer" | "unsigned-integer" | "pattern" as field,
                symmetry,
            ] if symmetry in _MIRROR_SIGNS:
                return layout == "array", field == "pattern", _MIRROR_SIGNS[symmetry]
            case words:
                raise InputError(
                    f"{self.name}, line 1: cannot read a '{' '.join(words[:5])}'. Give a real, "
                    "integer or pattern matrix that is general, symmetric or skew-symmetric."
                )

    def _read_sizes(self, line: bytes, number: int) -> tuple[tuple[int, int], int]:
        place, words = f"{self.name}, line {number}", line.split()
        if len(words) != 3 - self._is_dense or not all(w.isdigit() and len(w) < 19 for w in words):
            wanted = "rows and columns" if self._is_dense else "rows, columns and entries"
            raise InputError(f"{place}: expected the numbers of {wanted}. Correct the header.")
        rows, cols = int(words[0]), int(words[1])
        if self._mirror and rows != cols:
            raise InputError(f"{place}: a symmetric matrix must be square. Correct the header.")
        if max(rows, cols) > MAX_EMPTY_ROWS + (0 if self._is_dense else 2 * int(words[2])):
            raise InputError(
                f"{place}: the shape {rows:,} x {cols:,} is too large for its entries. Correct "
                "the header, or give the entries as CSV, which keeps only the rows that occur."
            )
        if not self._is_dense:
            return (rows, cols), int(words[2])
        return (rows, cols), rows * (rows + self._mirror) // 2 if self._mirror else rows * cols

    def _entries(self, text: Batch, before: int, columns: Sequence[int]) -> Batch:
        count, place = len(text.columns[0]), text.place
        value = (
            np.ones(count) if self._is_pattern else Numbers("point").values(text.columns[-1], place)
        )
        if self._is_dense:
            row, col = self._dense_cells(np.arange(before, before + count))
        else:
            row, col = (read_indices(text.columns[m], place, 1, self._shape[m]) for m in (0, 1))
        if self._mirror:
            off = np.flatnonzero(row != col)
            row, col = np.append(row, col[off]), np.append(col, row[off])
            value = np.append(value, self._mirror * value[off])
            place = partial(_place_of, place, np.append(np.arange(count), off))
        return Batch([pa.array((row, col, value)[column]) for column in columns], place)

    def _dense_cells(self, at: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """An array is listed by columns, and a symmetric one by its lower triangle alone."""
        rows, cols = self._shape
        top = np.arange(cols) + (self._mirror < 0) if self._mirror else np.zeros(cols, np.int64)
        starts = np.cumsum(rows - top) - (rows - top)
        col = np.searchsorted(starts, at, side="right") - 1
        return at - starts[col] + top[col] + 1, col + 1


def _place_of(place: Callable[[int], str], origins: NDArray[np.int64], row: int) -> str:
    return place(int(origins[row]))
