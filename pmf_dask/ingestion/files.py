"""Finding and opening source files, on disk or in a bucket."""

from __future__ import annotations

import fnmatch
import glob
import io
import lzma
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, Literal

import obstore
import pyarrow as pa
from obstore.exceptions import BaseError as BucketError

from pmf_dask.errors import InputError
from pmf_dask.storage.manifest import JOB
from pmf_dask.storage.store import Location, Store

_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d1AY": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\xfd7zXZ": "xz",
}
_WILDCARD = re.compile(r"[*?[]")
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


@dataclass(frozen=True)
class File:
    url: str
    size: int
    version: str  # changes whenever the file is written
    below: str = ""  # the folders between the source that was given and this file

    @property
    def suffix(self) -> str:
        """The extension that tells the format, under any that tells the compression."""
        return posixpath.splitext(re.sub(r"\.(gz|bz2|zstd?|xz)$", "", self.url.lower()))[1]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The stored bytes. A failure to read or unpack them becomes an InputError."""
        try:
            if Store(self.url).is_local:
                with open(self.url, "rb") as stream:
                    yield stream
            else:
                yield io.BufferedReader(_Object(self), 2**16)
        except (OSError, EOFError, lzma.LZMAError, BucketError) as error:
            raise InputError(
                f"Cannot read {self.url}: {error}. Check that it is whole and that you may read it."
            ) from error

    def codec(self) -> str | None:
        with self.open() as stream:
            start = stream.read(8)
        return next((name for magic, name in _CODECS.items() if re.match(magic, start)), None)

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        codec = self.codec()
        with self.open() as stream:
            if codec is None:
                yield stream
            elif codec == "xz":
                with lzma.LZMAFile(stream) as unpacked:
                    yield unpacked
            else:
                yield io.BufferedReader(pa.CompressedInputStream(stream, codec))


@dataclass(frozen=True)
class Folder:
    """Files that together hold one array."""

    kind: Literal["zarr", "10x"]
    url: str
    files: tuple[File, ...]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class _Object(io.RawIOBase):
    """An object in a bucket, read by ranges."""

    def __init__(self, file: File) -> None:
        folder, self._key = file.url.rsplit("/", 1)
        self._bucket = Store(folder).objects()
        self._size = file.size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._at))
        if count:
            data = obstore.get_range(self._bucket, self._key, start=self._at, length=count)
            buffer[:count] = memoryview(data)
        self._at += count
        return count


def find_files(location: Location) -> list[File]:
    """The file there, the files below that folder, or those that match that pattern."""
    store = Store.at(location)
    files = _on_disk(store.url) if store.is_local else _in_bucket(store.url)
    if not files:
        raise InputError(f"There is no file to read at {store}. Check the path.")
    return sorted(files, key=lambda file: file.url)


def _on_disk(path: str) -> list[File]:
    if os.path.isfile(path):
        return [_local_file(path, os.path.dirname(path))]
    if os.path.exists(path) and not os.path.isdir(path):
        raise InputError(f"{path} is a pipe or a device. Save its content as a file.")
    root = path if os.path.isdir(path) else _fixed_folder(path)
    matches = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
    paths = set()
    for match in matches:
        if os.path.isfile(match) and not _is_hidden(os.path.basename(match)):
            paths.add(match)
        for folder, folders, names in os.walk(match):
            if JOB in names:  # a store of ours, such as the one being written
                folders.clear()
                continue
            folders[:] = [name for name in folders if not _is_hidden(name)]
            paths.update(os.path.join(folder, name) for name in names if not _is_hidden(name))
    return [_local_file(found, root) for found in paths if os.path.isfile(found)]


def _local_file(path: str, root: str) -> File:
    status = os.stat(path)
    below = os.path.dirname(os.path.relpath(path, root))
    return File(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}", below)


def _in_bucket(url: str) -> list[File]:
    is_pattern = _WILDCARD.search(url) is not None
    root = _fixed_folder(url) if is_pattern else url
    try:
        listed = [item for batch in obstore.list(Store(root).objects()) for item in batch]
        if not listed and not is_pattern and url.count("/") > 2:
            folder, name = url.rsplit("/", 1)
            item = obstore.head(Store(folder).objects(), name)
            return [File(url, item["size"], str(item["e_tag"]))]
    except FileNotFoundError:
        return []
    except (OSError, BucketError) as error:
        raise InputError(f"Cannot list {url}: {error}. Check it and your credentials.") from error
    files = [
        File(f"{root}/{i['path']}", i["size"], str(i["e_tag"]), posixpath.dirname(i["path"]))
        for i in listed
        if not any(_is_hidden(part) for part in i["path"].split("/"))
    ]
    return [file for file in files if not is_pattern or _matches(file.url, url)]


def _matches(url: str, pattern: str) -> bool:
    """As on disk: a wildcard stays within one name, and a folder that matches is taken whole."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(url, pattern.replace("**/", "*"))
    names, patterns = url.split("/"), pattern.split("/")
    return len(names) >= len(patterns) and all(map(fnmatch.fnmatchcase, names, patterns))


def _fixed_folder(pattern: str) -> str:
    return posixpath.dirname(_WILDCARD.split(pattern)[0])


def _is_hidden(name: str) -> bool:
    """Such as the _SUCCESS and .crc files that Spark leaves, and Excel's locks."""
    return name.startswith((".", "_", "~$")) and name not in (*ZARR_MARKERS, ".zattrs")
