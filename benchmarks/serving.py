"""Top lists, fold-in, warm starts and exported factors, from Gibbs runs at rank 32."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pmf_dask as pmf
from benchmarks.bench import Bench, print_head, print_row

NEW_USERS = 500
SWEEPS = (10, 15, 20, 25, 30, 35, 40, 50, 60, 70, 80, 90, 100, 120)
CLOSE = 0.001


def fitted(bench: Bench, name: str, dataset: Path, flags: str = "") -> dict[str, Any]:
    """Kept between calls, since several cases share a run."""
    out = bench.work / "serving" / f"{name}.zarr"
    return bench.product("fit", dataset, "--out", out, "--threads", 2, *flags.split())


def ingested(bench: Bench, name: str, train: pd.DataFrame, test: pd.DataFrame) -> Path:
    return Path(pmf.ingest(train, bench.work / "serving" / f"{name}.zarr", test=test))


def movielens(bench: Bench) -> list[pd.DataFrame]:
    return [pd.read_parquet(bench.split("ml-1m") / f"{part}.parquet") for part in ("train", "test")]


def top_ten_speed(bench: Bench) -> None:
    run = fitted(bench, "10m", bench.dataset("ratings 10m", with_test=False))["run"]
    began = time.perf_counter()
    done = bench.product("recommend", run, "--out", bench.work / "top.parquet", "--threads", 2)
    print_row("Top 10 for 70,000 rows: seconds", time.perf_counter() - began)
    print_row("Its peak MB", done["peak_mb"])


def top_ten_overlap(bench: Bench) -> None:
    run, (train, _) = fitted(bench, "1m", bench.dataset("ml-1m")), movielens(bench)
    (user, item), draws = run["modes"], pmf.open_run(run["run"]).to_datatree()["posterior"]
    left, right = (draws[f"{m}_factors"].transpose(m, ...).values for m in (user, item))
    mean = left.reshape(len(left), -1) @ right.reshape(len(right), -1).T / run["draws"]
    mean += draws[f"{item}_bias"].mean(["chain", "draw"]).values
    users, items = (pd.Index(draws[mode].values) for mode in (user, item))
    mean[users.get_indexer(train[user]), items.get_indexer(train[item])] = -np.inf
    exact = np.argpartition(-mean, 10)[:, :10]
    bench.product("recommend", run["run"], "--out", bench.work / "top.parquet")
    lists = pd.read_parquet(bench.work / "top.parquet")
    found = exact[users.get_indexer(lists[user])] == items.get_indexer(lists[item])[:, None]
    print_row("Overlap with the exact mean's top 10", f"{found.sum()} of {exact.size}")


def fold_in(bench: Bench) -> None:
    (train, test), folder = movielens(bench), bench.work / "serving"
    user, _, value = train.columns[:3]
    new = np.random.default_rng(0).choice(train[user].unique(), NEW_USERS, replace=False)
    old = [part[~part[user].isin(new)] for part in (train, test)]
    without = fitted(bench, "without", ingested(bench, "without-data", *old))["run"]
    train[train[user].isin(new)].to_parquet(folder / "new.parquet", index=False)
    line = ["fold-in", without, folder / "new.parquet", "--mode", user, "--overwrite"]
    runs = {
        "folded in": bench.product(*line, "--out", folder / "folded.zarr"),
        "fitted with the rest": fitted(bench, "1m", bench.dataset("ml-1m")),
    }
    cells = test[test[user].isin(new)]
    for name, run in runs.items():
        errors = pmf.open_run(run["run"]).predict(cells)["mean"] - cells[value].to_numpy()
        print_row(f"RMSE of {NEW_USERS} users, {name}", f"{np.sqrt(np.mean(errors**2)):.5f}")


def warm_start(bench: Bench) -> None:
    """Yesterday lacks 5% of the users, and 5% of the others' ratings."""
    (train, test), rng, today = movielens(bench), np.random.default_rng(0), bench.dataset("ml-1m")
    users = train[user := train.columns[0]].unique()
    new = rng.choice(users, len(users) // 20, replace=False)
    old = train[~train[user].isin(new) & (rng.random(len(train)) > 0.05)]
    parent = fitted(bench, "yesterday", ingested(bench, "old-data", old, test), "--sweeps 150")

    def rmse(sweeps: int, flags: str = "") -> float:
        return bench.fit(today, f"--sweeps {sweeps} {flags}")["heldout"]["rmse"]

    print_row("RMSE of 150 cold sweeps", f"{(goal := rmse(150)):.5f}")
    for name, flags in (("cold", ""), ("warm", f"--init {parent['run']}")):
        needed = next((n for n in SWEEPS if rmse(n, flags) <= goal + CLOSE), None)
        print_row(f"Sweeps to come within {CLOSE}, {name}", needed)


def export(bench: Bench) -> None:
    run, out = fitted(bench, "1m", bench.dataset("ml-1m"))["run"], bench.work / "serving/export"
    shutil.rmtree(out, ignore_errors=True)
    summary = bench.product("export", run, "--out", out)
    for key in ("rms_error", "mean_spread", "posterior_sd"):
        print_row(f"Export: {key}", summary[key])


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head("figure", "value")
    for case in (top_ten_speed, top_ten_overlap, fold_in, warm_start, export):
        if bench.wants(case.__name__):
            case(bench)


if __name__ == "__main__":
    main()
