"""Whole commands, from their start to their exit, and what a run stores."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.bench import Bench, print_head, print_row

TO_ACCURACY = "--model bpmf --chains 1 --sweeps 56 --warmup 14"
HUNDRED_DRAWS = "--model bpmf --chains 1 --sweeps 101 --warmup 1 --validation 0"


def first_uses(bench: Bench) -> None:
    rng, source = np.random.default_rng(0), bench.work / "tiny.csv"
    row, column = np.argwhere(rng.random((60, 40)) < 0.3).T
    signal = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))
    entries = {"row": row, "col": column, "value": rng.normal(signal[row, column], 0.3)}
    bench.work.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(entries).to_csv(source, index=False)
    bench.product("ingest", source, "--out", dataset := bench.work / "tiny.zarr")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        print_row("A first fit of 60 x 40, which compiles", bench.fit(dataset, "")["seconds"], "")
        print_row("The next", bench.fit(dataset, "")["seconds"], "")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        print_row("A first `demo`", bench.product("demo", "--out", f"{cache}/demo")["seconds"], "")


def to_accuracy(bench: Bench) -> None:
    train, test = (bench.split("ml-1m") / f"{part}.parquet" for part in ("train", "test"))
    bench.product("ingest", train, "--test", test, "--out", dataset := bench.work / "tested.zarr")
    runs = [bench.fit(dataset, f"{TO_ACCURACY} --seed {seed}") for seed in range(3)]
    errors, own = (
        [f"{run['heldout']['rmse']:.4f}" for run in runs],
        median(r["seconds"] for r in runs),
    )
    print_row(f"`fit {TO_ACCURACY}` on ml-1m", own, f"RMSE {', '.join(errors)}")
    if theirs := bench.peer("smurff", "ml-1m", 32, 150):
        other = 150 * theirs["seconds_per_sweep"]
        print_row("SMURFF's 150 sweeps, without its start", other, f"{other / own:.1f}x")


def stored(bench: Bench, data: str) -> Path:
    summary = bench.fit(bench.dataset(data), HUNDRED_DRAWS)
    run = Path(summary["run"])
    size = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    each = f"{size / sum(summary['shape']) / 1e3:.2f} GB for a million rows"
    print_row(f"A fit of 100 draws on {data}", summary["seconds"], each)
    return run


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head("Command", "Seconds", "Result")
    if bench.wants("first"):
        first_uses(bench)
    if bench.wants("ml-1m") and bench.has("ml-1m"):
        to_accuracy(bench)
    if bench.wants("top lists"):
        run, out = stored(bench, "ratings 10m"), bench.work / "top.parquet"
        print_row(
            "Top 10 for all its rows", bench.product("recommend", run, "--out", out)["seconds"], ""
        )
    if bench.wants("storage"):
        stored(bench, "ratings tall")


if __name__ == "__main__":
    main()
