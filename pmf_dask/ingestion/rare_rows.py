"""--min-entries: finding the rows with too few entries, and dropping them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.entries import (
    Bucket,
    Pile,
    Piles,
    pick,
    sort_by_cell,
)
from pmf_dask.ingestion.labels import ModeTotals, Vocabulary, places_of
from pmf_dask.ingestion.options import TASK_ENTRIES
from pmf_dask.ingestion.scratch import get_columns, put_columns
from pmf_dask.storage.dataset import Role
from pmf_dask.storage.labels import (
    label_text,
    read_labels,
    write_label_parts,
)
from pmf_dask.storage.store import Store


@dataclass(frozen=True)
class Dropped:
    rows: list[int]  # by mode
    entries: int


def distinct_cells(bucket: Bucket, piles: Piles, order: int, has_test: bool) -> Pile:
    """One entry for each cell of the source that has a value."""
    entries = piles.collect(bucket)
    counted = ~np.isnan(entries["value"])
    if has_test:
        counted &= entries["role"] == Role.TRAINING
    entries, _ = sort_by_cell(pick(entries, counted))
    index, is_new = entries["index"][:, :order], np.ones(len(entries), bool)
    is_new[1:] = (index[1:] != index[:-1]).any(axis=1)
    return piles.put(f"repeats/distinct/{bucket.number}", pick(entries, is_new))


def find_rare(
    cells: Sequence[Pile], piles: Piles, shape: Sequence[int], least: Sequence[int]
) -> Dropped:
    """Store which rows stay. A dropped row takes entries from others, so this goes in rounds."""
    kept = [np.ones(size, bool) for size in shape]
    while True:
        degrees = _degrees(cells, piles, kept)
        enough = [degree >= fewest for degree, fewest in zip(degrees, least, strict=True)]
        if not degrees[0].any():
            raise InputError("--min-entries leaves no entry. Ask for fewer.")
        if all(map(np.array_equal, enough, kept)):
            break
        kept = enough
    for mode, own in enumerate(kept):
        put_columns(piles.store, f"kept/{mode}", {"kept": own})
    rows = [int(np.count_nonzero(~own)) for own in kept]
    return Dropped(rows, sum(map(len, cells)) - int(degrees[0].sum()))


def without_rare(
    mode: int, vocabularies: Sequence[Vocabulary], work: Store, out: Store
) -> Vocabulary:
    """Takes the mode's labels from `work`, and writes those that stay to `out`."""
    old, path = vocabularies[mode], f"modes/{mode}/labels"
    kept = get_columns(work, f"kept/{mode}")["kept"].to_numpy(zero_copy_only=False)
    every, size = read_labels(work, path, old.totals.info), int(np.count_nonzero(kept))
    parts, name = every.parts_where(kept), old.totals.info.name
    checksum = write_label_parts(out, path, parts, size, every.kind, name)
    info = old.totals.info.model_copy(update={"size": size, "checksum": checksum})
    # Only a test source's cells outlast their rows, so all other dropped rows share one position.
    kept, tested = np.pad(kept, (0, len(old.beyond))), np.unique(old.positions[1])
    outside = tested[~kept[tested]]
    named = outside[: len(outside) - len(old.beyond)]
    beyond = pa.concat_arrays([label_text(every.take(named)), old.beyond])
    moved, hashes = places_of(kept, size + len(beyond)), np.zeros(size + len(beyond) + 1, np.uint64)
    moved[outside] = size + np.arange(len(outside))
    for part in (slice(at, at + TASK_ENTRIES) for at in range(0, len(moved), TASK_ENTRIES)):
        hashes[moved[part]] = old.hashes[part]
    totals = ModeTotals(info, int(hashes[:size].sum()))
    positions = (
        moved if old.positions[0] is None else moved[old.positions[0]],
        moved[old.positions[1]],
    )
    is_later = np.pad(old.is_later, (len(named), 0))
    return Vocabulary(totals, positions, hashes, beyond, is_later)


def _degrees(
    cells: Sequence[Pile], piles: Piles, kept: list[NDArray[np.bool_]]
) -> list[NDArray[np.int32]]:
    degrees = [np.zeros(len(own), np.int32) for own in kept]
    for pile in filter(len, cells):
        index = piles.get(pile)["index"]
        stays = np.logical_and.reduce([own[index[:, mode]] for mode, own in enumerate(kept)])
        for mode, degree in enumerate(degrees):
            np.add.at(degree, index[stays, mode].astype(np.intp), np.int32(1))
    return degrees
