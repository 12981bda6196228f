"""The few kinds of Zarr 3 array that we store: their metadata, and the bytes of their chunks.

Zarr's own library takes milliseconds for each array, on one thread for the whole process, and a run
has dozens. The tests check that it and this module read each other's arrays.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numcodecs import CRC32C, Blosc, VLenUTF8, blosc
from numpy.typing import NDArray

TEXT = np.dtypes.StringDType()
Selection = Any  # `...`, or a tuple of leading indices and slices

blosc.use_threads = False  # ours are the parallelism


@dataclass(frozen=True)
class Grid:
    """An array's shape, and how it is cut and encoded."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    compressed: bool

    @classmethod
    def parse(cls, metadata: bytes) -> Grid:
        """Raises KeyError, TypeError or ValueError for metadata that is not like ours."""
        found = json.loads(metadata)
        grid = cls(
            tuple(found["shape"]),
            TEXT if found["data_type"] == "string" else np.dtype(found["data_type"]),
            tuple(found["chunk_grid"]["configuration"]["chunk_shape"]),
            "blosc" in (codecs := [codec["name"] for codec in found["codecs"]]),
        )
        sizes = zip(grid.shape, grid.chunks, strict=True)
        if not all(type(size) is type(step) is int and size >= 0 < step for size, step in sizes):
            raise ValueError(grid)
        if codecs != [codec["name"] for codec in grid._codecs()]:
            raise ValueError(codecs)
        return grid

    def metadata(self, dimensions: Sequence[str] | None, attributes: dict[str, Any]) -> bytes:
        described = {
            "shape": self.shape,
            "data_type": "string" if self.dtype == TEXT else self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": "NaN" if self.dtype.kind == "f" else self._fill,
            "codecs": self._codecs(),
            "attributes": attributes,
            "zarr_format": 3,
            "node_type": "array",
        }
        named = {"dimension_names": list(dimensions)} if dimensions else {}
        return json.dumps(described | named, default=int).encode()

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
        for parts in itertools.product(*axes):
            numbers, inside, outside = zip(*parts, strict=True) if parts else ((), (), ())
            yield "/".join(["c", *map(str, numbers)]), (*inside, ...), (*outside, ...)

    def encode(self, values: NDArray[Any]) -> memoryview:
        """A chunk at the array's edge is filled up."""
        if values.shape != self.chunks:
            filled = np.full(self.chunks, self._fill, self.dtype)
            filled[tuple(map(slice, values.shape))] = values
            values = filled
        if self.dtype == TEXT:
            data = VLenUTF8().encode(values.astype(object).ravel())
        else:
            data = np.ascontiguousarray(values, self.dtype.newbyteorder("<")).ravel()
        if self.compressed:
            data = Blosc("zstd", 1, Blosc.SHUFFLE).encode(data)
        return CRC32C().encode(data).data

    def decode(self, stored: memoryview) -> NDArray[Any]:
        """Raises RuntimeError or ValueError for a damaged chunk."""
        data = CRC32C().decode(stored)
        if self.compressed:
            data = Blosc().decode(data)
        if self.dtype == TEXT:
            return VLenUTF8().decode(data).reshape(self.chunks)
        return np.frombuffer(data, self.dtype.newbyteorder("<")).reshape(self.chunks)

    @property
    def _fill(self) -> Any:
        """NaN, so that a lost chunk cannot pass for zeros in another reader."""
        return {"f": np.nan, "T": "", "b": False}.get(self.dtype.kind, 0)

    def _codecs(self) -> list[dict[str, Any]]:
        first, size = {"name": "bytes", "configuration": {"endian": "little"}}, self.dtype.itemsize
        if self.dtype == TEXT:
            first, size = {"name": "vlen-utf8", "configuration": {}}, 1
        zstd = {"typesize": size, "cname": "zstd", "clevel": 1, "shuffle": "shuffle"}
        compressor = {"name": "blosc", "configuration": zstd | {"blocksize": 0}}
        # Every Zarr reader checks the last one's sum, and does so before it decompresses.
        return [first, *[compressor] * self.compressed, {"name": "crc32c"}]


def _overlaps(wanted: range, step: int) -> Iterator[tuple[int, slice, slice]]:
    for edge in range(wanted.start - wanted.start % step, wanted.stop, step) if wanted else ():
        low, high = max(edge, wanted.start), min(edge + step, wanted.stop)
        inside = slice(low - edge, high - edge)
        yield edge // step, inside, slice(low - wanted.start, high - wanted.start)
