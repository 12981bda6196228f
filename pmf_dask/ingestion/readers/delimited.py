"""Long tables as text: CSV, TSV and their kin."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pmf_dask.errors import InputError
from pmf_dask.ingestion.columns import VALUE_NAMES
from pmf_dask.ingestion.files import File
from pmf_dask.ingestion.readers.base import Batch, Hints, Reader
from pmf_dask.ingestion.readers.lines import (
    SPACES,
    Lines,
    delimiter,
    head_lines,
    is_splittable,
    tidy,
)
from pmf_dask.ingestion.values import MISSING_TEXT

# On a tie the first wins, since a comma is likelier than the others to be inside a field.
_SEPARATORS = ("\t", "::", ";", ",", "|")
_NUMBER_OR_DATE = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?|\d{4}-\d\d-\d\d.*")
_LINES_TO_JUDGE_BY = 200


class DelimitedReader(Reader):
    typed = False

    def __init__(self, file: File, hints: Hints) -> None:
        self.name = file.url
        head = head_lines(file)
        separator, self.width = _find_separator(head[:_LINES_TO_JUDGE_BY], hints)
        rows = [_fields(line, separator) for line in head]
        filled = [number for number, row in enumerate(rows) if any(row)]
        if not filled:
            raise InputError(f"{file.url} is empty. Give a file with one line per entry.")
        first = next((n for n in filled if not _is_comment(rows[n], self.width)), filled[0])
        top = next((n for n in filled if n >= first and not _is_title(rows[n], self.width)), first)
        body = [row for row in rows[top + 1 :] if len(row) == self.width and any(row)]
        if self._is_header(rows[top], body, hints, top + 1):
            self.header, self.width = rows[top], len(rows[top])
            first, skipped = top + 1, filled.index(top)
        else:  # what looked like a title is then a broken row, and is reported as one
            skipped = filled.index(first)
        if skipped:
            self.notes = [f"Skipped {skipped} title or comment line(s) at the top of {file.url}."]
        start = sum(map(len, head[:first]))
        splittable = is_splittable(file, head[first:])
        self._lines = Lines(file, start, separator, self.width, splittable=splittable)

    def pieces(self) -> int:
        return self._lines.pieces()

    def read(self, piece: int, columns: Sequence[int]) -> Iterator[Batch]:
        return self._lines.read(piece, columns)

    def sample(self, columns: Sequence[int]) -> Batch | None:
        return self._lines.sample(columns)

    def _is_header(self, top: list[str], body: list[list[str]], hints: Hints, line: int) -> bool:
        if hints.header is not None:
            return hints.header
        names = {name.casefold() for name in hints.names if not name.isdigit()}
        if any(field.casefold() in names for field in top):
            return True
        verdict = _looks_like_header(top, body)
        if verdict is None and hints.must_be_sure:
            raise InputError(
                f"{self.name}, line {line}: cannot tell whether '{', '.join(top[:6])[:200]}' is a "
                "header or an entry. Say which with --header or --no-header."
            )
        return bool(verdict)


def _looks_like_header(top: list[str], body: list[list[str]]) -> bool | None:
    """None if the signs disagree, or if there are none."""
    given = [field for field in top if field]
    if given == [str(n) for n in range(len(given))]:  # as pandas names unnamed columns
        return None
    has_number = any(_NUMBER_OR_DATE.fullmatch(field) for field in top)
    if not body:
        return False if has_number else any(f.casefold() in VALUE_NAMES for f in top) or None
    columns = list(zip(top, zip(*body, strict=True), strict=False))
    words_above_numbers = {
        field.casefold()
        for field, column in columns
        if _is_numeric(column) and not (field in MISSING_TEXT or _NUMBER_OR_DATE.fullmatch(field))
    }
    if words_above_numbers & VALUE_NAMES:
        return True
    like_an_entry = has_number or any(field in column for field, column in columns if field)
    return None if like_an_entry == bool(words_above_numbers) else not like_an_entry


def _find_separator(lines: list[bytes], hints: Hints) -> tuple[str, int]:
    """The separator that gives the most lines one width, and that width."""
    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if not line.startswith(b"#")] or lines

    def agreement(separator: str) -> tuple[int, int]:
        widths = Counter(len(_fields(line, separator)) for line in lines)
        return max(((n, width) for width, n in widths.items() if width > 1), default=(0, 1))

    best = max(_SEPARATORS, key=lambda separator: agreement(separator)[0])
    if hints.may_be_one_column:
        return (best, agreement(best)[1]) if agreement(best)[0] == len(lines) else ("\x1e", 1)
    if 2 * agreement(best)[0] < agreement(SPACES)[0]:
        best = SPACES
    return best, agreement(best)[1]


def _fields(line: bytes, separator: str) -> list[str]:
    text = tidy(line, separator).decode(errors="replace")[: csv.field_size_limit()]
    return [field.strip() for field in next(csv.reader([text], delimiter=delimiter(separator)), [])]


def _is_comment(row: list[str], width: int) -> bool:
    """A label may start with # too, but then its line looks like the others."""
    is_entry = len(row) == width and not row[0].startswith("# ")
    return row[0].startswith("#") and not is_entry


def _is_title(row: list[str], width: int) -> bool:
    return width > 1 and sum(map(bool, row)) == 1


def _is_numeric(column: Sequence[str]) -> bool:
    """Mostly, so that one bad value does not hide the header."""
    given = [field for field in column if field not in MISSING_TEXT]
    return 2 * sum(bool(_NUMBER_OR_DATE.fullmatch(field)) for field in given) >= len(given) > 0
