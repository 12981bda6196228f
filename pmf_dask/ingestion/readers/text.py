"""A file of text as UTF-8 bytes, whatever its packing, its encoding and its line ends."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from pmf_dask.errors import InputError
from pmf_dask.ingestion.files import File
from pmf_dask.ingestion.limits import MAX_LINE_BYTES, MAX_WIDE_LINE_BYTES
from pmf_dask.ingestion.readers.base import Hints

HEAD_BYTES = 2**16

_HEAD_ROWS = 20  # read at least this many, however long they and the comments above them are
_LONGEST_HEAD = 2**23
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNMARKED = {rb"([^\0]\0){4}": "utf-16-le", rb"(\0[^\0]){4}": "utf-16-be"}
# Western text has few accents in a row, none of the bytes that Windows-1252 leaves out, and
# nothing that is valid UTF-8.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}"
)
_NAME_IT = "Name its encoding with --encoding, such as latin-1, cp1251 or shift-jis."


class Text:
    def __init__(self, file: File, hints: Hints) -> None:
        self.file = file
        self.longest_line = MAX_WIDE_LINE_BYTES if hints.is_wide else MAX_LINE_BYTES
        with file.unpacked() as stream:
            start = stream.read(HEAD_BYTES)
        marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
        unmarked = (name for pattern, name in _UNMARKED.items() if re.match(pattern, start))
        self._encoding = next(marked, None) or hints.encoding or next(unmarked, None)
        self._mark = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
        self._has_lone_returns = b"\r" in start[:-2] and b"\n" not in start
        self._is_recoded = self._encoding not in (None, "utf-8") or self._has_lone_returns
        self.is_seekable = not self._is_recoded and file.codec() is None

    @property
    def description(self) -> str:
        return ", ".join(filter(None, (self._encoding, self.file.codec())))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Past any byte-order mark. Text in no known encoding is left for `as_utf8`."""
        with self.file.unpacked() as stream:
            stream.read(self._mark)
            if not self._is_recoded:
                yield stream
                return
            errors = "surrogateescape" if self._encoding in (None, "utf-8") else "strict"
            newline = None if self._has_lone_returns else ""
            decoded = io.TextIOWrapper(stream, self._encoding or "utf-8", errors, newline)
            try:
                yield io.BufferedReader(_Encoded(decoded))
            except UnicodeError as error:
                raise InputError(
                    f"{self.file.url} is not whole, valid {self._encoding} text. {_NAME_IT}"
                ) from error

    def head(self) -> list[bytes]:
        """The first lines, whole and with their ends."""
        with self.open() as stream:
            start = stream.read(HEAD_BYTES)
            if b"\0" in start:
                raise InputError(
                    f"{self.file.url} is not text, nor another format that can be read. Save it "
                    "as CSV, Parquet or .npy."
                )
            lines = (start + self.rest_of_line(stream)).splitlines(keepends=True)
            rows, size = sum(map(is_row, lines)), len(start)
            while (
                rows < _HEAD_ROWS and size < _LONGEST_HEAD and (line := self.rest_of_line(stream))
            ):
                lines += line.splitlines(keepends=True)
                rows, size = rows + is_row(line), size + len(line)
        return lines

    def size(self, head: list[bytes]) -> int | None:
        """In bytes, if it is known without reading on."""
        size = sum(map(len, head))
        return self.file.size if self.is_seekable else size if size < HEAD_BYTES else None

    def rest_of_line(self, stream: IO[bytes]) -> bytes:
        rest = stream.readline(self.longest_line)
        if len(rest) == self.longest_line:
            wide = "If it is a wide table, give --layout wide. Otherwise save"
            raise InputError(
                f"{self.file.url} has over {self.longest_line:,} bytes without a line feed. "
                f"{wide if self.longest_line == MAX_LINE_BYTES else 'Save'} it with one line per "
                "entry."
            )
        return rest

    def as_utf8(self, block: bytes, offset: int) -> tuple[bytes, list[str]]:
        """The lines that start at `offset`, and a note if they were taken for Latin-1."""
        try:
            block.isascii() or block.decode()
        except UnicodeDecodeError as error:
            if self._encoding or _NOT_WESTERN.search(block):
                place = self.place(offset, 1 + count_lines(block[: error.start]))
                raise InputError(f"{place}: the text is not UTF-8. {_NAME_IT}") from None
            note = f"{self.file.url} is not UTF-8, so it was read as Latin-1 (see --encoding)."
            return block.decode("cp1252").encode(), [note]
        return block, []

    def place(self, offset: int, line: int) -> str:
        """Of the line with that number, counting from 1 at `offset`."""
        with self.open() as stream:
            while offset and (before := stream.read(min(offset, 2**24))):
                line += before.count(b"\n")
                offset -= len(before)
        return f"{self.file.url}, line {line}"


def is_row(line: bytes) -> bool:
    """Neither blank nor a comment."""
    return line.lstrip()[:1] not in (b"", b"#", b"%")


def count_lines(block: bytes) -> int:
    """How many line ends it has."""
    lone_returns = block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) + lone_returns


def decoded(line: bytes) -> str:
    """For looking at the first lines. `Text.as_utf8` is the judge of their encoding."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


class _Encoded(io.RawIOBase):
    def __init__(self, text: IO[str]) -> None:
        self._text, self._waiting = text, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._waiting or self._text.read(len(buffer)).encode(errors="surrogateescape")
        count = min(len(buffer), len(data))
        buffer[:count], self._waiting = data[:count], data[count:]
        return count
