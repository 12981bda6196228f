"""Seeded data of rank 16, in which rows are as unequally popular as in real logs.

    python benchmarks/synthetic.py "ratings 10m" FOLDER [SCALE]

Ratings have a signal of unit variance and noise of sd 0.5. Counts are the events of a mixture of
topics. A tenth of the entries, up to 10M, go to test.parquet, and the rest to train.parquet.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SIZES = {  # the shape and the entries
    "10m": ((70_000, 10_700), 10**7),
    "tall": ((1_000_000, 50_000), 10**7),
    "1b": ((5_000_000, 200_000), 1_012_000_000),
    "3way-1m": ((5_000, 2_000, 50), 10**6),
}
RANK, NOISE_SD, TOPIC_SHAPE = 16, 0.5, 0.3
_ENTRIES_AT_ONCE, _MOST_TESTED = 10**6, 10**7
_SHORTFALL = 1e-3  # the last distinct cells would take many rounds to find


def parts(name: str, scale: float = 1.0) -> Iterator[pa.Table]:
    """The entries, some rows at a time. `scale` multiplies both the entries and the cells."""
    kind, size = name.split()
    shape, entries = SIZES[size]
    shape = tuple(max(2, round(rows * scale ** (1 / len(shape)))) for rows in shape)
    rng, entries = np.random.default_rng(0), entries * scale
    # (rows, topics) for each mode: how often each row takes part in an event of each topic.
    rates = [1 / (rng.permutation(rows) + 1 + rows / 200)[:, None] for rows in shape]
    if kind == "counts":
        rates = [own * rng.gamma(TOPIC_SHAPE, size=(len(own), RANK)) for own in rates]
    rates = [own / own.sum(axis=0) for own in rates]
    factors = [rng.standard_normal((RANK, rows), np.float32) for rows in shape]
    for rows in np.array_split(np.arange(shape[0]), np.ceil(entries / _ENTRIES_AT_ONCE)):
        wanted = round(entries * rates[0][rows].mean(axis=1).sum())
        index, value = _count_events([rates[0][rows], *rates[1:]], wanted, rng)
        index[0] += rows[0]
        if kind == "ratings":
            terms = (
                np.prod([own[k, at] for own, at in zip(factors, index, strict=True)], axis=0)
                for k in range(RANK)
            )
            value = rng.normal(sum(terms) / np.sqrt(RANK), NOISE_SD)
        columns = dict(zip(("row", "col", "slab"), index.astype(np.int32), strict=False))
        yield pa.table(columns | {"value": value.astype(np.float32)})


def _count_events(
    rates: list[np.ndarray], wanted: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw events until they have hit `wanted` cells. Returns (modes, cells) and their counts."""
    shape, topics = [len(own) for own in rates], rates[0].sum(axis=0)

    def rows_of(own: np.ndarray, topic: int, count: int) -> np.ndarray:
        return rng.choice(len(own), count, p=own[:, topic] / own[:, topic].sum())

    one_each = [np.arange(shape[0]), *(rows_of(own, 0, shape[0]) for own in rates[1:])]
    events = [np.ravel_multi_index(one_each, shape)]
    while True:
        cells, counts = np.unique(np.concatenate(events), return_counts=True)
        if len(cells) >= (1 - _SHORTFALL) * wanted:
            return np.array(np.unravel_index(cells, shape)), counts
        for topic, count in enumerate(rng.multinomial(wanted - len(cells), topics / topics.sum())):
            index = [rows_of(own, topic, count) for own in rates]
            events.append(np.ravel_multi_index(index, shape))


def write(name: str, folder: Path, scale: float = 1.0) -> int:
    """Returns the number of entries. test.parquet comes last, and marks the folder as whole."""
    rng, tested, entries = np.random.default_rng(1), [], 0
    test_share = min(0.1, _MOST_TESTED / (SIZES[name.split()[1]][1] * scale))
    folder.mkdir(parents=True, exist_ok=True)
    tables = parts(name, scale)
    first = next(tables)
    with pq.ParquetWriter(folder / "train.parquet", first.schema) as train:
        for table in chain([first], tables):
            is_test = rng.random(len(table)) < test_share
            train.write_table(table.filter(~is_test))
            tested.append(table.filter(is_test))
            entries += len(table)
    pq.write_table(pa.concat_tables(tested), folder / "test.parquet")
    return entries


if __name__ == "__main__":
    name, folder, *scale = sys.argv[1:]
    print(json.dumps({"entries": write(name, Path(folder), *map(float, scale))}))
