"""What glibc does with freed memory on a worker."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from pmf_dask.engine.process_wide import process_wide

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED, _USUALLY_REUSED = 2**25, 2**17  # bytes. Left alone, glibc grows to the first


def release_freed_memory() -> None:
    """Allocators keep what was freed, but Dask counts it against the worker's limit."""
    pa.default_memory_pool().release_unused()
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@process_wide
@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """A nanny makes glibc give each freed array back, so that every block pays for new pages."""
    trimmed = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    mapped = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    if not trimmed.isdecimal() or int(trimmed) >= 2 * _LARGEST_REUSED:
        yield
        return
    _set_thresholds(2 * _LARGEST_REUSED, _LARGEST_REUSED)
    try:
        yield
    finally:
        _set_thresholds(int(trimmed), int(mapped) if mapped.isdecimal() else _USUALLY_REUSED)
        release_freed_memory()


def _set_thresholds(trimmed: int, mapped: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, trimmed)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, mapped)
