"""What each of a store's checksums covers, and reading that back."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from pmf_dask.errors import StoreError
from pmf_dask.storage.arrays import damaged, open_array, read_part, read_parts
from pmf_dask.storage.checkpoints import Packet, read_kept
from pmf_dask.storage.dataset import REPLICATES, DatasetManifest
from pmf_dask.storage.store import Store


@dataclass(frozen=True)
class Part:
    """What one checksum covers: an array, or the chunk of it that starts at `corner`."""

    path: str
    checksum: str
    corner: tuple[int, ...] = ()
    home: str = "."


def dataset_parts(manifest: DatasetManifest) -> Iterator[Part]:
    for mode, info in enumerate(manifest.modes):
        yield Part(f"modes/{mode}/labels", info.checksum)
        yield Part(f"modes/{mode}/degree", manifest.degree_checksums[mode])
        if names := manifest.name_checksums.get(info.name):
            yield Part(f"modes/{mode}/names", names)
        for number, block in enumerate(manifest.blocks[mode]):
            for segment in block.segments:
                for name, checksum in segment.checksums.items():
                    yield Part(f"blocks/{mode}/{number}/{name}", checksum, home=segment.home)
    for number, checksums in enumerate(manifest.heldout_checksums):
        yield from (Part(f"heldout/{number}/{name}", c) for name, c in checksums.items())
    for number, checksums in enumerate(manifest.replicate_checksums):
        yield from (Part(f"{REPLICATES}/{number}/{name}", c) for name, c in checksums.items())


def check_parts(store: Store, parts: list[Part | Packet]) -> tuple[int, list[str]]:
    """The bytes read, and what is wrong."""
    count, problems = 0, []
    names = [part.path.split("/") for part in parts if isinstance(part, Part) and part.home == "."]
    for group in {"/".join([*own[:end], "zarr.json"]) for own in names for end in range(len(own))}:
        if not _is_group(store, group):
            problems.append(str(damaged(store, group, "it is missing or is not a group")))
    for part in parts:
        try:
            if isinstance(part, Packet):
                read_kept(store, part)
                continue
            array = open_array(home := store.follow(part.home), part.path)
            if len(array.shape) == 1 and not part.corner:  # which may be a long mode's labels
                count += sum(own.nbytes for own in read_parts(home, part.path, part.checksum))
                continue
            sizes = zip(part.corner, array.chunks, strict=False)
            where = tuple(slice(start, start + size) for start, size in sizes) or ...
            count += read_part(home, part.path, array, where, part.checksum).nbytes
        except StoreError as error:
            problems.append(str(error))
    return count, problems


def _is_group(store: Store, key: str) -> bool:
    try:
        return bool(json.loads(bytes(store.get(key) or b""))["node_type"] == "group")
    except (KeyError, TypeError, ValueError):
        return False
