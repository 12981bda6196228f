"""Zarr arrays whose content is checked against a checksum that a manifest keeps."""

from __future__ import annotations

import json
import math
import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from pmf_dask.errors import StoreError
from pmf_dask.storage.chunks import TEXT, Grid, Selection
from pmf_dask.storage.store import Store

CHUNK_ITEMS = 2**20


def checksum(array: NDArray[Any]) -> str:
    if array.dtype.kind in "OTU":
        return xxhash.xxh3_64_hexdigest("\0".join(array.ravel().tolist()).encode())
    return xxhash.xxh3_64(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()


def damaged(store: Store, path: str, problem: object) -> StoreError:
    return StoreError(
        f"{store / path} is damaged ({problem}). Restore it from a copy, or make the store again "
        "with --overwrite."
    )


@dataclass(frozen=True)
class StoredArray(Grid):
    store: Store
    path: str

    def __setitem__(self, where: Selection, values: NDArray[Any]) -> None:
        """Whole chunks only, since each has one writer."""
        ranges, shape = self.extent(where)
        for own, step, size in zip(ranges, self.chunks, self.shape, strict=True):
            assert own.start % step == 0
            assert own.stop % step == 0 or own.stop == size
        values = np.broadcast_to(values, shape).reshape([len(own) for own in ranges])
        for key, _, part in self.touched(ranges):
            self.store.put(f"{self.path}/{key}", self.encode(values[part]))

    def chunk(self, key: str) -> NDArray[Any]:
        if (stored := self.store.get(f"{self.path}/{key}")) is None:
            raise damaged(self.store, f"{self.path}/{key}", "it is missing")
        try:
            return self.decode(stored)
        except (RuntimeError, ValueError) as error:
            raise damaged(self.store, f"{self.path}/{key}", "it fails its checksum") from error


def write_group(store: Store, path: str, attributes: dict[str, Any] | None = None) -> None:
    """Make `path` a group, leaving what lies below it as it is."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    store.put(posixpath.join(path, "zarr.json"), json.dumps(metadata).encode())


def write_root(store: Store, nodes: Iterable[str], attributes: dict[str, Any]) -> None:
    """The top group, with a copy of the metadata of all below it, which xarray looks for."""

    def listing(metadata: dict[str, Any]) -> dict[str, Any]:
        inline = {"kind": "inline", "must_understand": False, "metadata": metadata}
        return {"consolidated_metadata": inline}

    copies = {}
    for path in sorted(nodes, key=lambda path: (path.count("/"), path)):
        own = json.loads(_metadata(store, path))
        copies[path] = own | listing({}) if own["node_type"] == "group" else own
    root = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    store.put("zarr.json", json.dumps(root | listing(copies)).encode())


def _metadata(store: Store, path: str) -> bytes:
    if (found := store.get(f"{path}/zarr.json")) is None:
        raise damaged(store, f"{path}/zarr.json", "it is missing")
    return bytes(found)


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
) -> StoredArray:
    """An empty array, replacing any other there. Its parent groups are the caller's to write."""
    if chunks is None and shape:
        chunks = (min(shape[0], CHUNK_ITEMS // max(1, math.prod(shape[1:]))), *shape[1:])
    steps = tuple(max(1, size) for size in chunks or ())
    dtype = TEXT if dtype.kind in "OTU" else dtype
    array = StoredArray(tuple(shape), dtype, steps, compress, store, path)
    if store.is_local and store.modified(path) is not None:
        store.delete(path)  # with the temporary files of a writer that was killed
    store.put(f"{path}/zarr.json", array.metadata(dimensions, attributes or {}))
    return array


def open_array(store: Store, path: str) -> StoredArray:
    metadata = _metadata(store, path)
    try:
        return StoredArray(**vars(Grid.parse(metadata)), store=store, path=path)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(store, f"{path}/zarr.json", "it is not what pmf-dask wrote") from error


def write_array(store: Store, path: str, values: NDArray[Any], **options: Any) -> str:
    """Store a whole array, with the options of `create_array`, and return its checksum."""
    create_array(store, path, values.shape, values.dtype, **options)[...] = values
    return checksum(values)


def copy_array(source: Store, target: Store, path: str) -> None:
    """Object by object. Its checksums go with it, so damage still shows when the copy is read."""
    array = open_array(source, path)
    for name in ("zarr.json", *(key for key, _, _ in array.touched(array.extent(...)[0]))):
        if (content := source.get(f"{path}/{name}")) is None:
            raise damaged(source, f"{path}/{name}", "it is missing")
        target.put(f"{path}/{name}", content)


def read_array(store: Store, path: str, expected: str) -> NDArray[Any]:
    return read_part(store, path, open_array(store, path), ..., expected)


def read_part(
    store: Store, path: str, array: StoredArray, where: Selection, expected: str
) -> NDArray[Any]:
    """Read a selection of an open array and check it. An error names the chunk at fault."""
    ranges, shape = array.extent(where)
    values, keys = np.empty([len(own) for own in ranges], array.dtype), []
    for key, inside, outside in array.touched(ranges):
        values[outside] = array.chunk(key)[inside]
        keys.append(f"{array.path}/{key}")
    if checksum(values) != expected:
        raise damaged(store, keys[0] if len(keys) == 1 else path, "it fails its checksum")
    return values.reshape(shape)
