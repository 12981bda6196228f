"""Streamed blocks on a worker's own disk, compressed, and just as the model reads them."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import psutil
from numcodecs import Blosc

from pmf_dask.models.protocol import BlockEntries

_CODEC = Blosc(cname="lz4", clevel=1)
_DISK_SHARE = 0.5  # of what is free, since checkpoints may go to the same disk


class _Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int  # compressed


class _Place(NamedTuple):
    start: int
    size: int
    parts: list[tuple[Any, list[_Field]]]  # each one's class, and its arrays


class ScratchFile:
    """It has no name, so it goes with its process. A block that finds no room is not kept."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._room = 0 if _is_in_memory(folder) else _DISK_SHARE * shutil.disk_usage(folder).free
        self._places: dict[Hashable, _Place] = {}
        self._reader, self._ahead = ThreadPoolExecutor(1), dict[Hashable, Future[bytes]]()
        self._end, self._lock = 0, threading.Lock()

    @property
    def has_room(self) -> bool:
        return self._end < self._room

    def put(self, key: Hashable, parts: list[BlockEntries]) -> None:
        packed = [[_packed(array) for array in part] for part in parts]
        described = [
            (type(part), [_Field(a.shape, a.dtype, len(p)) for a, p in zip(part, own, strict=True)])
            for part, own in zip(parts, packed, strict=True)
        ]
        with self._lock:
            try:
                self._file.seek(self._end)
                size = self._file.write(b"".join(array for own in packed for array in own))
                self._file.flush()
            except OSError:
                self._room = 0
                return
            self._places[key], self._end = _Place(self._end, size, described), self._end + size

    def read_ahead(self, key: Hashable) -> None:
        if key in self._places:
            self._ahead[key] = self._reader.submit(self._read, key)

    def get(self, key: Hashable) -> list[BlockEntries] | None:
        if key not in self._places:
            return None
        ahead, parts, at = self._ahead.pop(key, None), [], 0
        stored = memoryview(ahead.result() if ahead else self._read(key))
        for kind, fields in self._places[key].parts:
            arrays = [np.empty(own.shape, own.dtype) for own in fields]
            for array, own in zip(arrays, fields, strict=True):
                if own.size:
                    _CODEC.decode(stored[at : at + own.size], array)
                at += own.size
            parts.append(kind(*arrays))
        return parts

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError):  # it flushes what a full disk has refused
            self._file.close()

    def _read(self, key: Hashable) -> bytes:
        with self._lock:
            self._file.seek(self._places[key].start)
            return self._file.read(self._places[key].size)


def _packed(array: np.ndarray) -> bytes:
    return _CODEC.encode(np.ascontiguousarray(array)) if array.size else b""


def _is_in_memory(folder: str) -> bool:
    """A file there would count against the worker's limit."""
    path = os.path.join(os.path.realpath(folder), "")
    kinds = {own.mountpoint: own.fstype for own in psutil.disk_partitions(all=True)}
    mounts = [mount for mount in kinds if path.startswith(os.path.join(mount, ""))]
    return kinds.get(max(mounts, key=len, default="")) in ("tmpfs", "ramfs")
