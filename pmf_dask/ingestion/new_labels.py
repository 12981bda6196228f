"""A mode's labels after an append. The old ones pass through in parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmf_dask.errors import CannotAppendError
from pmf_dask.ingestion.forgetting import Forgotten
from pmf_dask.ingestion.hashing import Hashes, hash_labels
from pmf_dask.ingestion.labels import (
    ModeTotals,
    Spellings,
    Vocabulary,
    arrange,
    merge_labels,
    places_of,
)
from pmf_dask.ingestion.layout import Mode
from pmf_dask.ingestion.options import max_empty_rows
from pmf_dask.ingestion.scan import Chunk
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.labels import (
    label_text,
    write_label_parts,
)
from pmf_dask.storage.store import Store


def extend_vocabulary(
    mode: Mode,
    chunks: Sequence[Chunk],
    work: Store,
    out: Store,
    old: DatasetReader,
    forgotten: Forgotten,
    empty: list[NDArray[np.bool_]] | None,
) -> Vocabulary:
    """An old data set's labels, and then the new ones. `empty` are rows that forgetting empties."""
    known, path = old.labels(mode.number), f"modes/{mode.number}/labels"
    is_gone, stays = forgotten.of_mode(mode.name, known), np.ones(len(known), bool)
    if empty is not None and not (mode.ordered or mode.extent):
        stays = ~(is_gone | empty[mode.number])
    moved = None if empty is None else places_of(stays, -1)
    found = Spellings.of(merge_labels(work, mode.number, chunks, mode.siblings))
    positions = known.positions(found.chosen)
    if moved is not None:
        positions, moved[is_gone] = np.where(positions < 0, -1, moved[positions]), -1
    parts, size, kind = known.parts_where(stays), int(np.count_nonzero(stays)), known.kind
    if len(is_new := np.flatnonzero(positions < 0)):
        most_empty = max_empty_rows(old.manifest.training_entries, len(old.shape))
        new = known.as_given(label_text(found.chosen.take(is_new)))
        if new.type != kind:
            parts, new = map(label_text, parts), label_text(new)
        if mode.ordered or mode.extent:
            parts = iter([before := pa.concat_arrays(list(parts))])
            new, after = _after(before, new, mode, most_empty)
        else:
            new, after = arrange(new, mode, most_empty)
        positions[is_new], parts = size + after, itertools.chain(parts, [new])
        size, kind = size + len(new), new.type
    hashes = np.empty(size, np.uint64)

    def hashed(rest: Hashes) -> Iterator[pa.Array]:
        for part in parts:
            rest[: len(part)], rest = hash_labels(part, mode.number), rest[len(part) :]
            yield part

    checksum = write_label_parts(out, path, hashed(hashes), size, kind, mode.name)
    changes = {"size": size, "label_type": str(kind), "checksum": checksum}
    info, none = old.manifest.modes[mode.number].model_copy(update=changes), np.empty(0, np.int32)
    totals = ModeTotals(info, int(hashes.sum()), found.respelled().notes(mode.name))
    placed = positions[found.codes], none
    return Vocabulary(totals, placed, hashes, pa.array([], pa.string()), none > 0, moved)


def _after(
    known: pa.Array, new: pa.Array, mode: Mode, most_empty: int
) -> tuple[pa.Array, NDArray[np.int32]]:
    """The labels that follow the known ones, with any gaps filled, and where each new one went."""
    every, positions = arrange(pa.concat_arrays([known, new]), mode, most_empty)
    if not np.array_equal(positions[: len(known)], np.arange(len(known))):
        raise CannotAppendError(
            f"The mode {mode.name} is ordered, and the new label {new[0].as_py()} or another "
            "does not come after its last. Ingest everything afresh."
        )
    return every[len(known) :], positions[len(known) :] - len(known)
