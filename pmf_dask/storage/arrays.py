"""Zarr 3 arrays whose content is checked against a checksum that a manifest keeps.

Zarr's metadata classes and codecs are called directly, on the calling thread. `zarr.Array` takes
milliseconds for each array, on one event loop for the whole process, and a run has dozens of them.
Zarr is imported on first use, since describing a store needs only its manifest.
"""

from __future__ import annotations

import itertools
import json
import math
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from pmf_dask.errors import StoreError
from pmf_dask.storage.store import Store

TEXT = np.dtypes.StringDType()
Selection = Any  # `...`, or a tuple of leading indices and slices
Shuffle = Literal["shuffle", "bitshuffle"] | None  # before compressing; None compresses nothing

CHUNK_ITEMS = 2**20


def _zarr() -> Any:
    """As a whole: a thread that imports a submodule does not wait for one that loads the rest."""
    import zarr

    return zarr


@cache
def _template(dtype: np.dtype[Any], shuffle: Shuffle) -> Any:
    """The metadata of a Zarr array with our codecs. Other arrays differ from it only in shape."""
    zarr = _zarr()
    level = 3 if shuffle == "bitshuffle" else 1  # rounded draws are a twentieth smaller for it
    blosc = [zarr.codecs.BloscCodec(cname="zstd", clevel=level, shuffle=shuffle)] if shuffle else []
    return zarr.create_array(
        {},
        shape=(1,),
        dtype=str if dtype == TEXT else dtype,
        fill_value=np.nan if dtype.kind == "f" else None,  # a lost chunk must not pass for zeros
        compressors=[*blosc, zarr.codecs.Crc32cCodec()],
    ).metadata


@lru_cache(maxsize=1024)
def _codecs(dtype: np.dtype[Any], shuffle: Shuffle, chunks: tuple[int, ...]) -> tuple[Any, Any]:
    """The codecs in the order of encoding, and Zarr's description of one chunk."""
    metadata, specs = _template(dtype, shuffle), _zarr().core.array_spec
    config, prototype = specs.parse_array_config({"order": "C"}), _prototype()
    return metadata.codecs, specs.ArraySpec(
        chunks, metadata.dtype, metadata.fill_value, config, prototype
    )


def _prototype() -> Any:
    return _zarr().core.buffer.default_buffer_prototype()


@dataclass(frozen=True)
class StoredArray:
    """An array's place, its shape, and how it is cut into chunks and encoded."""

    store: Store
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    shuffle: Shuffle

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
        stored = _read_object(self.store, f"{self.path}/{key}")
        try:
            return self.decode(stored)
        except (RuntimeError, ValueError) as error:
            raise damaged(self.store, f"{self.path}/{key}", "it fails its checksum") from error

    def extent(self, where: Selection) -> tuple[list[range], tuple[int, ...]]:
        """What a selection takes of each dimension, and the shape of its result."""
        ranges, shape = [], []
        for size, part in itertools.zip_longest(self.shape, () if where is ... else where):
            if part is None or isinstance(part, slice):
                ranges.append(range(size)[part or slice(None)])
                shape.append(len(ranges[-1]))
            else:
                ranges.append(range(part, part + 1))
        return ranges, tuple(shape)

    def touched(self, ranges: list[range]) -> Iterator[tuple[str, Selection, Selection]]:
        """Each chunk's key, and where their overlap lies in the chunk and in the extent."""
        axes = [_overlaps(own, step) for own, step in zip(ranges, self.chunks, strict=True)]
        key = _template(self.dtype, self.shuffle).encode_chunk_key
        for parts in itertools.product(*axes):
            numbers, inside, outside = zip(*parts, strict=True) if parts else ((), (), ())
            yield key(numbers), (*inside, ...), (*outside, ...)

    def encode(self, values: NDArray[Any]) -> memoryview:
        """A chunk at the array's edge is padded with the fill value."""
        codecs, spec = _codecs(self.dtype, self.shuffle, self.chunks)
        kind = object if self.dtype == TEXT else self.dtype  # what the text codec converts to
        if values.shape != self.chunks:
            padded = np.full(self.chunks, spec.fill_value, kind)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        data = spec.prototype.nd_buffer.from_numpy_array(np.asarray(values, kind))
        for codec in codecs:
            data = codec._encode_sync(data, spec)  # zarr.abc.codec.SupportsSyncCodec
        return data.as_numpy_array().data

    def decode(self, stored: memoryview) -> NDArray[Any]:
        """Raises RuntimeError or ValueError for a damaged chunk."""
        codecs, spec = _codecs(self.dtype, self.shuffle, self.chunks)
        data = spec.prototype.buffer.from_bytes(stored)
        for codec in reversed(codecs):
            data = codec._decode_sync(data, spec)
        return data.as_numpy_array()


def _overlaps(wanted: range, step: int) -> Iterator[tuple[int, slice, slice]]:
    for edge in range(wanted.start - wanted.start % step, wanted.stop, step) if wanted else ():
        low, high = max(edge, wanted.start), min(edge + step, wanted.stop)
        inside = slice(low - edge, high - edge)
        yield edge // step, inside, slice(low - wanted.start, high - wanted.start)


class _Checksum:
    """Of an array that comes in parts."""

    def __init__(self) -> None:
        self._digest, self._separator = xxhash.xxh3_64(), ""

    def add(self, part: NDArray[Any]) -> _Checksum:
        if part.dtype.kind in "OTU":
            self._digest.update((self._separator + "\0".join(part.ravel().tolist())).encode())
            self._separator = "\0"
        else:
            self._digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        return self

    def __str__(self) -> str:
        return self._digest.hexdigest()


def checksum(array: NDArray[Any]) -> str:
    return str(_Checksum().add(array))


def damaged(store: Store, path: str, problem: object) -> StoreError:
    return StoreError(
        f"{store / path} is damaged ({problem}). Restore it from a copy, or make the store again "
        "with --overwrite."
    )


def write_group(store: Store, path: str) -> None:
    """Make `path` a group, leaving what lies below it as it is."""
    _write_metadata(store, path, _zarr().core.group.GroupMetadata())


def write_root(
    store: Store, groups: Iterable[str], arrays: Iterable[str], attributes: dict[str, Any]
) -> None:
    """The top group, with the consolidated metadata that xarray looks for."""
    group, consolidated = _zarr().core.group.GroupMetadata, _zarr().core.group.ConsolidatedMetadata
    nodes: dict[str, Any] = {path: _read_metadata(store, path) for path in arrays}
    nodes |= dict.fromkeys(groups, group(consolidated_metadata=consolidated({})))
    _write_metadata(store, "", group(attributes, 3, consolidated(nodes)))


def _write_metadata(store: Store, path: str, metadata: Any) -> None:
    for name, content in metadata.to_buffer_dict(_prototype()).items():
        store.put(posixpath.join(path, name), content.to_bytes())


def _read_metadata(store: Store, path: str) -> Any:
    stored = _read_object(store, key := f"{path}/zarr.json")
    try:
        return _parse_metadata(bytes(stored))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(store, key, "it is not what pmf-dask wrote") from error


@lru_cache(maxsize=4096)
def _parse_metadata(stored: bytes) -> Any:
    """Cached, since a streamed block is opened in every sweep."""
    document = json.loads(stored)
    if 0 in document["chunk_grid"]["configuration"]["chunk_shape"]:  # which Zarr would let pass
        raise ValueError("a chunk is empty")
    return _zarr().core.metadata.ArrayV3Metadata.from_dict(document)


def _read_object(store: Store, key: str) -> memoryview:
    if (found := store.get(key)) is None:
        raise damaged(store, key, "it is missing")
    return found


def create_array(
    store: Store,
    path: str,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    *,
    chunks: Sequence[int] | None = None,
    dimensions: Sequence[str] | None = None,
    attributes: dict[str, Any] | None = None,
    shuffle: Shuffle = "shuffle",
) -> StoredArray:
    """An empty array, replacing any other there. Its parent groups are the caller's to write."""
    if chunks is None and shape:
        chunks = (min(shape[0], CHUNK_ITEMS // max(1, math.prod(shape[1:]))), *shape[1:])
    shape, chunks = tuple(map(int, shape)), tuple(max(1, int(size)) for size in chunks or ())
    dtype = TEXT if dtype.kind in "OTU" else dtype
    template = _template(dtype, shuffle)
    metadata = replace(
        template,
        shape=shape,
        chunk_grid=replace(template.chunk_grid, chunk_shape=chunks),
        dimension_names=tuple(dimensions) if dimensions else None,
        attributes=attributes or {},
    )
    if store.is_local and store.modified(path) is not None:
        store.delete(path)  # with the temporary files of a writer that was killed
    _write_metadata(store, path, metadata)
    return StoredArray(store, path, shape, dtype, chunks, shuffle)


def open_array(store: Store, path: str) -> StoredArray:
    metadata = _read_metadata(store, path)
    dtype, codecs = metadata.dtype.to_native_dtype(), list(map(type, metadata.codecs))
    chunks = metadata.chunk_grid.chunk_shape
    blosc = [own.to_dict()["configuration"] for own in metadata.codecs if hasattr(own, "shuffle")]
    shuffle = blosc[0]["shuffle"] if blosc else None
    if codecs == list(map(type, _template(dtype, shuffle).codecs)):
        return StoredArray(store, path, metadata.shape, dtype, chunks, shuffle)
    raise damaged(store, f"{path}/zarr.json", "it is not what pmf-dask wrote")


def write_array(store: Store, path: str, values: NDArray[Any], **options: Any) -> str:
    """Store a whole array, with the options of `create_array`, and return its checksum."""
    create_array(store, path, values.shape, values.dtype, **options)[...] = values
    return checksum(values)


def write_parts(
    store: Store, path: str, size: int, parts: Iterable[NDArray[Any]], **options: Any
) -> str:
    """The same for a long array of one dimension, of which it holds only a part at a time."""
    array, found, start, waiting = None, _Checksum(), 0, None
    for part in parts:
        array = array or create_array(store, path, (size,), part.dtype, **options)
        waiting = part if waiting is None else np.concatenate([waiting, part])
        if ready := len(waiting) - len(waiting) % array.chunks[0] * (start + len(waiting) < size):
            array[slice(start, start + ready),] = waiting[:ready]
            found.add(waiting[:ready])
            start, waiting = start + ready, waiting[ready:]
    assert start == size
    return str(found)


def copy_array(source: Store, target: Store, path: str) -> None:
    """Object by object. Its checksums go with it, so damage still shows when the copy is read."""
    array = open_array(source, path)
    for name in ("zarr.json", *(key for key, _, _ in array.touched(array.extent(...)[0]))):
        target.put(f"{path}/{name}", _read_object(source, f"{path}/{name}"))


def read_array(store: Store, path: str, expected: str) -> NDArray[Any]:
    return read_part(store, path, open_array(store, path), ..., expected)


def read_parts(store: Store, path: str, expected: str) -> Iterator[NDArray[Any]]:
    """An array of one dimension, chunk by chunk. Each has its own check, and the end has one."""
    array, found = open_array(store, path), _Checksum()
    if array.shape[0] <= array.chunks[0]:
        yield read_part(store, path, array, ..., expected)
        return
    for key, inside, _ in array.touched(array.extent(...)[0]):
        found.add(part := array.chunk(key)[inside])
        yield part
    if str(found) != expected:
        raise damaged(store, path, "it fails its checksum")


def read_at(store: Store, path: str, expected: str, positions: NDArray[Any]) -> NDArray[Any]:
    """Of an array of one dimension. If it is long, only the chunks that have these are read."""
    array = open_array(store, path)
    if array.shape[0] <= (step := array.chunks[0]):
        return read_part(store, path, array, ..., expected)[positions]
    values, (numbers, within) = np.empty(len(positions), array.dtype), np.divmod(positions, step)
    for number in np.unique(numbers).tolist():
        ((key, _, _),) = array.touched([range(number * step, number * step + 1)])
        values[numbers == number] = array.chunk(key)[within[numbers == number]]
    return values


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
