"""Replicates: repeated observations of one array, which is stored as their sum.

Until they are summed here, entries have their replicate as one more column of their index.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.duplicates import combine
from pmf_dask.ingestion.entries import CellError, Tally, cell_hashes, sort_by_cell, store_entries
from pmf_dask.ingestion.hashing import Hashes, hash_entries, mix
from pmf_dask.ingestion.scratch import Bucket, Entries, Pile, Piles, pick
from pmf_dask.ingestion.values import narrowed
from pmf_dask.ingestion.vocabulary import Vocabulary
from pmf_dask.storage.dataset import REPLICATES, ReplicateEntries, Role, write_arrays
from pmf_dask.storage.store import Store


@dataclass(frozen=True)
class Summed:
    """Of one bucket, which has all the replicates of its cells."""

    sums: Tally
    entries: int  # once the repeats inside each replicate are combined
    kept: Pile  # the replicates' own training entries
    hashes: Hashes  # by replicate, the sum over its kept entries


def sum_bucket(
    bucket: Bucket,
    piles: Piles,
    vocabularies: Sequence[Vocabulary],
    rule: str,
    transform: str | None,
    replicates: int,
    sums: Piles,
) -> Summed:
    entries = combine(piles.collect(bucket), rule, transform)
    if (entries["index"][:, -1] >= replicates).any():
        raise InputError(
            "--test has a replicate that the source lacks. Cells are held out across all "
            "replicates, so give both the same ones."
        )
    cells = np.zeros(len(entries), sums.dtype)
    cells["index"] = entries["index"][:, :-1]
    cells["value"], cells["role"] = entries["value"], entries["role"]
    _refuse_partly_missing(cells)
    kept = pick(entries, (entries["role"] == Role.TRAINING) & (np.abs(entries["value"]) > 0))
    hashes = np.zeros(replicates, np.uint64)
    own = hash_entries(cell_hashes(kept, vocabularies), kept["value"], kept["role"])
    np.add.at(hashes, kept["index"][:, -1], own)
    return Summed(
        sums=store_entries(sums, f"combined/{bucket.number}", combine(cells, "sum")),
        entries=len(entries),
        kept=piles.put(f"replicates/{bucket.number}", kept),
        hashes=hashes,
    )


def number_by_content(summed: Sequence[Summed]) -> tuple[NDArray[np.int32], int]:
    """A number for each replicate, and a hash of them all. Neither sees names or order."""
    hashes = np.zeros_like(summed[0].hashes)
    for own in summed:
        hashes += own.hashes
    return np.argsort(np.argsort(hashes)).astype(np.int32), int(mix(hashes).sum())


def write_replicates(
    numbered: tuple[int, Pile], piles: Piles, numbers: NDArray[np.int32], out: Store
) -> dict[str, str]:
    part, pile = numbered
    entries = piles.get(pile).copy()
    entries["index"][:, -1] = numbers.take(entries["index"][:, -1])
    entries, _ = sort_by_cell(entries)
    index = entries["index"]
    stored = ReplicateEntries(index[:, :-1], index[:, -1], narrowed(entries["value"]))
    return write_arrays(out, f"{REPLICATES}/{part}", stored)


def _refuse_partly_missing(cells: Entries) -> None:
    """Such a cell would need an exposure of its own. The entries of a cell follow each other."""
    index, missing = cells["index"], np.isnan(cells["value"])
    mixed = (index[1:] == index[:-1]).all(axis=1) & (missing[1:] != missing[:-1])
    if mixed.any():
        raise CellError(
            index[mixed.argmax()].tolist(),
            "hold a cell whose value is missing in only some replicates, so its sum is unknown. "
            "Fill it in, or leave it empty in all of them.",
        )
