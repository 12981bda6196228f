"""The time of whole commands, from start to exit, with SMURFF's 150 sweeps beside one of them."""

from __future__ import annotations

import os
import sys
import tempfile
from statistics import median
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks.bench import Bench, measured, print_head, print_row

TO_ACCURACY = "--rank 32 --chains 1 --sweeps 120"


def tiny_fits(bench: Bench) -> None:
    rng, source = np.random.default_rng(0), bench.work / "tiny.csv"
    row, column = np.argwhere(rng.random((60, 40)) < 0.3).T
    signal = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))
    entries = {"row": row, "col": column, "value": rng.normal(signal[row, column], 0.3)}
    bench.work.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(entries).to_csv(source, index=False)
    bench.product("ingest", source, "--out", dataset := bench.work / "tiny.zarr")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        cold, *warm = (bench.fit(dataset, "")["seconds"] for _ in range(4))
    print_row("a tiny fit, compiling", cold, "")
    print_row("a tiny fit", median(warm), "")


def beside_smurff(bench: Bench) -> None:
    dataset = bench.dataset("ml-1m")
    runs = [bench.fit(dataset, f"{TO_ACCURACY} --seed {seed}") for seed in range(3)]
    errors = ", ".join(f"{run['heldout']['rmse']:.4f}" for run in runs)
    own = median(run["seconds"] for run in runs)
    print_row(f"`fit {TO_ACCURACY}` on ml-1m, three seeds", own, errors)
    theirs = bench.peer("ml-1m", "smurff --iterations 150")
    print_row("SMURFF, 150 sweeps, without start-up", theirs["total_seconds"], theirs["rmse"])
    print_row("ratio", f"{theirs['total_seconds'] / own:.1f}x", "")


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head("command", "seconds", "test RMSE")
    if bench.wants("help"):
        line = [sys.executable, "-m", "pmf_dask", "--help"]
        print_row("`--help`", median(measured(line)[1]["seconds"] for _ in range(5)), "")
    if bench.wants("tiny"):
        tiny_fits(bench)
    if bench.wants("ml-1m"):
        beside_smurff(bench)


if __name__ == "__main__":
    main()
