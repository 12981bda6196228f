"""Labels that must leave no trace. Only their hashes travel, and nothing of them is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from pmf_dask.ingestion.hashing import Hashes, hash_labels
from pmf_dask.ingestion.readers.base import Batch
from pmf_dask.storage.labels import Labels, label_key, one_array


@dataclass(frozen=True)
class Forgotten:
    hashes: Mapping[str, Hashes] = field(default_factory=dict)  # by the name of their mode

    @classmethod
    def of(cls, labels: Mapping[str, pa.Array]) -> Forgotten:
        return cls({name: np.unique(hash_labels(own, 0)) for name, own in labels.items()})

    def digest(self) -> str:
        parts = (name.encode() + own.tobytes() for name, own in sorted(self.hashes.items()))
        return xxhash.xxh3_128_hexdigest(b"".join(parts))

    def among(self, mode: str, column: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
        if mode not in self.hashes or pa.types.is_nested(column.type):
            return np.zeros(len(column), bool)
        encoded = one_array(column).dictionary_encode()
        keys = label_key(encoded.dictionary).fill_null("")
        is_label = pc.not_equal(keys, "").to_numpy(zero_copy_only=False)
        found = np.zeros(len(keys) + 1, bool)
        found[:-1][is_label] = np.isin(hash_labels(keys.filter(is_label), 0), self.hashes[mode])
        return found.take(encoded.indices.fill_null(len(keys)).to_numpy())

    def of_mode(self, mode: str, labels: Labels) -> NDArray[np.bool_]:
        if mode not in self.hashes:
            return np.zeros(len(labels), bool)
        return labels.mapped(lambda part: self.among(mode, part), bool)

    def without(self, table: pa.Table) -> pa.Table:
        """Its columns are named after the modes."""
        for name in self.hashes.keys() & set(table.column_names):
            table = table.filter(~self.among(name, table[name]))
        return table

    def apply(self, batch: Batch, modes: list[str]) -> Batch:
        if not self.hashes.keys() & set(modes):
            return batch
        is_gone = np.any(list(map(self.among, modes, batch.columns)), axis=0)
        batch = batch.take(np.flatnonzero(~is_gone))
        columns = list(batch.columns)
        columns[: len(modes)] = map(self._unlisted, modes, columns)
        skipped = {**batch.skipped, "forgotten_entries": int(is_gone.sum())}
        return replace(batch, columns=columns, skipped=skipped)

    def _unlisted(self, mode: str, column: pa.Array) -> pa.Array:
        """A dictionary's labels may be rows even without entries."""
        if not pa.types.is_dictionary(column.type):
            return column
        stays = ~self.among(mode, column.dictionary)
        codes = pa.array(np.cumsum(stays, dtype=np.int32) - 1).take(column.indices)
        return pa.DictionaryArray.from_arrays(codes, column.dictionary.filter(stays))
