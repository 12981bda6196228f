"""A billion entries in 12 GB, and fifty million labels in 2 GB a worker. It needs 60 GB of disk."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.bench import Bench, print_head, print_row
from benchmarks.speed import GIBBS

FIT = f"{GIBBS} --chains 1 --sweeps 20 --warmup 15 --threads 2 --memory-limit 12GB"
LABELS, ITEMS, _AT_ONCE = 50 * 10**6, 10_000, 10**6
_REPEATS = 3


def billion(bench: Bench) -> None:
    """Cores drift, so the small fit runs both before and after, and its median counts."""
    small, large = (_ingested(bench, name) for name in ("ratings 10m", "ratings 1b"))
    order = [small] * _REPEATS + [large] + [small] * _REPEATS
    runs = [bench.fit(data["dataset"], FIT) for data in order]
    its_run, costs = runs.pop(_REPEATS), []
    usual = sorted(runs, key=lambda run: run["seconds_per_sweep"])[len(runs) // 2 - 1]
    print_head("Entries", "Ingest s", "Fit s", "s a sweep", "ns an entry", "Peak MB", "RMSE")
    for data, run in ((small, usual), (large, its_run)):
        entries, sweep = data["training_entries"], run["seconds_per_sweep"]
        costs.append(sweep / entries * 1e9)
        scores = run["peak_mb"], run["heldout"]["rmse"]
        print_row(entries, data["seconds"], run["seconds"], sweep, costs[-1], *scores)
    print(f"\nAn entry costs {costs[1] / costs[0]:.2f} times as much.\n")


def _ingested(bench: Bench, name: str) -> dict[str, Any]:
    train, test = (bench.split(name) / f"{part}.parquet" for part in ("train", "test"))
    out, workers = f"{train.parent}.tested.zarr", ("--workers", 2, "--memory-limit", "6GB")
    return bench.product("ingest", train, "--test", test, "--out", out, *workers)


def labels(bench: Bench) -> None:
    """Each user has one entry, and an id of 24 characters. They come in no order."""
    source, count = bench.work / f"labels-x{bench.scale:g}.parquet", round(LABELS * bench.scale)
    if not source.exists():
        rng, schema = (
            np.random.default_rng(0),
            pa.schema({"user": "str", "item": "i4", "value": "f4"}),
        )
        with pq.ParquetWriter(source, schema) as writer:
            for start in range(0, count, _AT_ONCE):
                # An odd multiplier takes distinct numbers to distinct ones.
                numbers = (
                    np.arange(start, min(start + _AT_ONCE, count), dtype="u8") * 0x9E3779B97F4A7C15
                )
                user = pc.utf8_lpad(pa.array(numbers).cast("str"), 24, "u")
                columns = [
                    user,
                    rng.integers(0, ITEMS, len(user), "i4"),
                    rng.random(len(user), "f4"),
                ]
                writer.write_table(pa.table(columns, schema=schema))
    workers = "--workers", 2, "--memory-limit", "2GB", "--overwrite"
    data = bench.product("ingest", source, "--out", source.with_suffix(".zarr"), *workers)
    print_head("Labels", "Seconds", "Peak MB")
    print_row(data["shape"][0], data["seconds"], data["peak_mb"])


if __name__ == "__main__":
    bench = Bench.from_arguments(__doc__)
    bench.work.mkdir(parents=True, exist_ok=True)
    for table in (billion, labels):
        if bench.wants(table.__name__):
            table(bench)
