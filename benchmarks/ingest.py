"""Lines per second and peak memory of `ingest` on two threads, for CSV with text as labels."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.bench import Bench, print_head, print_row

CASES = {
    "1 line": (1, "none"),  # what starting and stopping cost
    "1M": (1_000_000, "none"),
    "3M": (3_000_000, "none"),
    "10M": (10_000_000, "none"),
    "10M quoted": (10_000_000, "needed"),
}
ITEMS, LINES_PER_USER = 50_021, 20
_LINES_AT_ONCE = 250_000  # few, since a child's peak memory starts from its parent's
_SHUFFLE = 7_368_787  # a prime, so that its multiples visit every line once


def write_ratings(path: Path, lines: int, quoting: str) -> None:
    """Distinct cells in a scrambled order."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for first in range(0, lines, _LINES_AT_ONCE):
            number = np.arange(first, min(first + _LINES_AT_ONCE, lines)) * _SHUFFLE % lines
            user, turn = np.divmod(number, LINES_PER_USER)
            item = (user * 7919 + turn * (1 + user % 997)) % ITEMS
            columns = {
                name: pc.binary_join_element_wise(name, pa.array(own).cast(pa.string()), "_")
                for name, own in (("user", user), ("item", item))
            }
            table = pa.table(columns | {"rating": random.integers(1, 11, len(number)) / 2})
            options = pyarrow.csv.WriteOptions(include_header=not first, quoting_style=quoting)
            pyarrow.csv.write_csv(table, file, options)


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    bench.work.mkdir(parents=True, exist_ok=True)
    source, out = bench.work / "ratings.csv", bench.work / "ingested.zarr"
    print_head("lines", "MB", "seconds", "CPU seconds", "million lines a second", "peak MB")
    for name, (lines, quoting) in CASES.items():
        if bench.wants(name):
            write_ratings(source, lines, quoting)
            shutil.rmtree(out, ignore_errors=True)
            start = time.perf_counter()
            found = bench.product("ingest", source, "--out", out, "--threads", 2)
            seconds = time.perf_counter() - start
            if found["entries"] != lines:
                raise SystemExit(f"Ingest stored {found['entries']} of {lines} entries.")
            size, rate = round(source.stat().st_size / 1e6), lines / seconds / 1e6
            print_row(name, size, seconds, found["cpu_seconds"], rate, found["peak_mb"])


if __name__ == "__main__":
    main()
