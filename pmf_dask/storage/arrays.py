"""Zarr arrays whose content is checked against a checksum that a manifest keeps."""

from __future__ import annotations

import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
import zarr
import zarr.abc.store
from numpy.typing import NDArray
from zarr.buffer import default_buffer_prototype
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import LocalStore, MemoryStore, ObjectStore, StorePath, WrapperStore

from pmf_dask.errors import StoreError
from pmf_dask.storage.store import Store

CHUNK_ITEMS = 2**20
_CHUNK_KEY = re.compile(r"(^|/)c(/\d+)*$")


def checksum(array: NDArray[Any]) -> str:
    if array.dtype.kind in "OTU":
        return xxhash.xxh3_64_hexdigest("\0".join(array.ravel().tolist()).encode())
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def damaged(store: Store, path: str, problem: object) -> StoreError:
    return StoreError(
        f"{store / path} is damaged ({problem}). Restore it from a copy, or make the store again "
        "with --overwrite."
    )


class _NoHoles(WrapperStore[Any]):
    """We store every chunk, so one that is absent is lost. Zarr would read it as fill values."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await self._store.get(key, prototype, byte_range)
        if found is None and _CHUNK_KEY.search(key):
            raise StoreError(f"The chunk {key} is missing. Restore it from a copy.")
        return found


def zarr_store(store: Store, writable: bool = False) -> zarr.abc.store.Store:
    if writable:
        store.require_permit()
    plain: zarr.abc.store.Store = (
        LocalStore(store.url, read_only=not writable)
        if store.is_local  # obstore fails where Zarr looks for metadata below a plain file
        else ObjectStore(store.objects(), read_only=not writable)
    )
    return plain if writable else _NoHoles(plain)


def write_group(store: Store, path: str, attributes: dict[str, Any] | None = None) -> None:
    """Make `path` a group, leaving what lies below it as it is."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    store.put(posixpath.join(path, "zarr.json"), json.dumps(metadata).encode())


def create_array(
    store: Store,
    path: str,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    *,
    chunks: Sequence[int] | None = None,
    dimensions: Sequence[str] | None = None,
    attributes: dict[str, Any] | None = None,
    compress: bool = True,
) -> zarr.Array[Any]:
    """An empty array, replacing any other there. Its parent groups are the caller's to write."""
    if chunks is None and shape:
        chunks = (min(shape[0], CHUNK_ITEMS // max(1, int(np.prod(shape[1:])))), *shape[1:])
    compressors = [BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")] * compress
    # Made in memory, since in a bucket Zarr spends eight requests on looking around.
    metadata = zarr.create_array(
        MemoryStore(),
        shape=tuple(shape),
        dtype=str if dtype.kind in "OTU" else dtype,
        chunks=tuple(max(1, size) for size in chunks or ()),
        # NaN, so that a lost chunk cannot pass for zeros in another reader.
        fill_value=np.nan if dtype.kind == "f" else None,
        # Every Zarr reader checks this sum, and does so before it decompresses.
        compressors=[*compressors, Crc32cCodec()],
        dimension_names=dimensions,
        attributes=attributes,
    ).metadata.to_buffer_dict(default_buffer_prototype())["zarr.json"]
    if store.is_local:
        store.delete(path)  # with the temporary files of a writer that was killed
    store.put(f"{path}/zarr.json", metadata.to_bytes())
    return _array(store, path, metadata.to_bytes(), writable=True)


def open_array(store: Store, path: str, writable: bool = False) -> zarr.Array[Any]:
    metadata = store.get(f"{path}/zarr.json")
    if metadata is None:
        raise damaged(store, f"{path}/zarr.json", "it is missing")
    return _array(store, path, bytes(metadata), writable)


def _array(store: Store, path: str, metadata: bytes, writable: bool) -> zarr.Array[Any]:
    place = StorePath(zarr_store(store, writable), path)
    try:
        array = zarr.Array.from_dict(place, json.loads(metadata))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(store, f"{path}/zarr.json", "it is not what pmf-dask wrote") from error
    return array.with_config({"write_empty_chunks": True}) if writable else array


def write_array(store: Store, path: str, values: NDArray[Any], **options: Any) -> str:
    """Store a whole array, with the options of `create_array`, and return its checksum."""
    array = create_array(store, path, values.shape, values.dtype, **options)
    with store.access(path):
        array[...] = values
    return checksum(values)


def copy_array(source: Store, target: Store, path: str) -> None:
    """Object by object. Its checksums go with it, so damage still shows when the copy is read."""
    array = open_array(source, path)
    for key in (f"{path}/zarr.json", *dict(_chunks_of(array, ...))):
        if (content := source.get(key)) is None:
            raise damaged(source, key, "it is missing")
        target.put(key, content)


def read_array(store: Store, path: str, expected: str) -> NDArray[Any]:
    return read_part(store, path, open_array(store, path), ..., expected)


def read_part(
    store: Store, path: str, array: zarr.Array[Any], where: Any, expected: str
) -> NDArray[Any]:
    """Read a selection of an open array and check it. An error names the chunk at fault."""
    with store.access(path):
        values = _decoded(array, where)
        if values is not None and checksum(values) == expected:
            return values
        chunks = dict(_chunks_of(array, where))
        for key, part in chunks.items():
            if _decoded(array, part) is None:
                is_there = store.get(key) is not None
                raise damaged(store, key, "it fails its checksum" if is_there else "it is missing")
    raise damaged(store, min(chunks) if len(chunks) == 1 else path, "it fails its checksum")


def _decoded(array: zarr.Array[Any], where: Any) -> NDArray[Any] | None:
    try:
        return np.asarray(array[where])
    except (IndexError, RuntimeError, ValueError):
        return None


def _chunks_of(array: zarr.Array[Any], where: Any) -> Iterator[tuple[str, tuple[slice, ...]]]:
    """The key and the extent of each chunk that `...`, or leading indices and slices, touch."""
    numbers = []
    selection = () if where is ... else where
    for size, step, part in itertools.zip_longest(array.shape, array.chunks, selection):
        part = slice(part, part + 1) if isinstance(part, int) else part or slice(None)
        start, stop, _ = part.indices(size)
        numbers.append(range(start // step, -(-stop // step)))
    for corner in itertools.product(*numbers):
        extent = (slice(n * s, (n + 1) * s) for n, s in zip(corner, array.chunks, strict=True))
        yield "/".join([array.path, "c", *map(str, corner)]), tuple(extent)
