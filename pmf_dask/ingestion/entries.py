"""Entries by position: making them from scanned chunks, and sorting them by cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.hashing import Hashes, hash_cells, is_held_out
from pmf_dask.ingestion.scan import Chunk
from pmf_dask.ingestion.scratch import Entries, Pile, Piles, get_columns, new_entries, pick
from pmf_dask.ingestion.vocabulary import Vocabulary
from pmf_dask.storage.dataset import Role


@dataclass(frozen=True)
class Tally:
    """A pile, and how many of its entries are on the held-out side."""

    pile: Pile
    held_out: int


class CellError(InputError):
    """A cell's entries conflict. Only the driver can say on which lines they are."""

    def __init__(self, cell: Sequence[int], problem: str) -> None:
        super().__init__(cell, problem)
        self.cell, self.problem = cell, problem


def place_chunk(
    chunk: Chunk,
    piles: Piles,
    vocabularies: Sequence[Vocabulary],
    order: int,
    holdout: float | None,
) -> Tally:
    """Rows keep their order. A missing value stays NaN, under the role of its cell's side."""
    scanned = get_columns(piles.store, f"scanned/{chunk.key}")
    entries = new_entries(chunk.rows, piles.dtype)
    for mode, vocabulary in enumerate(vocabularies):
        positions = vocabulary.chunk_positions(piles.store, mode, chunk)
        entries["index"][:, mode] = positions.take(scanned[str(mode)].to_numpy())
    for name in {"value", "time", "weight"}.intersection(scanned.schema.names):
        entries[name] = scanned[name].to_numpy()
    if chunk.is_test:
        entries["role"] = Role.HELD_OUT
    elif holdout:
        held = is_held_out(cell_hashes(entries, vocabularies[:order]), holdout)
        entries["role"] = held * np.uint8(Role.HELD_OUT)
    return store_entries(piles, f"placed/{chunk.key}", entries)


def store_entries(piles: Piles, key: str, entries: Entries) -> Tally:
    return Tally(piles.put(key, entries), int(np.count_nonzero(entries["role"])))


def cell_hashes(entries: Entries, vocabularies: Sequence[Vocabulary]) -> Hashes:
    return hash_cells(entries["index"], [vocabulary.hashes for vocabulary in vocabularies])


def is_inside(entries: Entries, shape: Sequence[int]) -> NDArray[np.bool_]:
    """False for a cell with a label that was dropped, or that only the test source has."""
    return np.logical_and.reduce([entries["index"][:, m] < size for m, size in enumerate(shape)])


def sort_by_cell(entries: Entries, lead: int = 0) -> tuple[Entries, NDArray[np.bool_]]:
    """Sort stably, by mode `lead` and then the others, and mark each repeat of the cell before."""
    count, index = len(entries), entries["index"]
    repeats = np.zeros(count, bool)
    if count < 2:
        return entries, repeats
    # NumPy sorts keys of 8 or 16 bits by radix, so positions go in as digits, the lowest first.
    digits = []
    for mode in sorted(range(index.shape[1]), key=lambda mode: (mode == lead, -mode)):
        column = index[:, mode] - index[:, mode].min()
        for shift in (0, 16):
            if largest := int(column.max()) >> shift:
                digits.append((column >> shift).astype(np.uint8 if largest < 256 else np.uint16))
    if digits:
        entries = pick(entries, np.lexsort(digits))
    repeats[1:] = True
    for column in entries["index"].T:
        repeats[1:] &= column[1:] == column[:-1]
    return entries, repeats


def refuse_repeats(entries: Entries, repeats: NDArray[np.bool_]) -> None:
    if not repeats.any():
        return
    at = int(repeats.argmax())
    problem = (
        "hold the same cell. Remove one, or say what repeats mean with --duplicates sum, mean or "
        "latest:COLUMN."
    )
    if entries["role"][at] != entries["role"][at - 1]:
        problem = "hold the same cell, in the source and in --test. Remove it from one of them."
    raise CellError(entries["index"][at].tolist(), problem)


def find_cell(pile: Pile, piles: Piles, cell: Sequence[int]) -> list[int]:
    """The first and the last row that hold this cell, in any replicate if it names none."""
    rows = np.flatnonzero((piles.get(pile)["index"][:, : len(cell)] == cell).all(axis=1)).tolist()
    return rows[:1] + rows[1:][-1:]
