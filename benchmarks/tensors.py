"""Tucker and the tensor train: real tensors with half their cells held out, and a large one."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io

from benchmarks.bench import Bench, print_head, print_row

TENSORS = {
    "kinetic": lambda folder: np.load(folder / "kinetic.npz")["X"],
    "hangzhou-metro": lambda folder: scipy.io.loadmat(folder / "tensor.mat")["tensor"],
}
FITS = {
    "kinetic": ("bayesian-cp --rank 40", "tucker", "tt"),
    "hangzhou-metro": ("bayesian-cp", "tucker", "tt"),
}
LARGE_SHAPE, LARGE_ENTRIES, LARGE_RANKS = (15000, 15000, 10000), 1_100_000, (4, 4, 4)
LARGE_FITS = (
    "--model tucker --sweeps 60 --chains 1",
    "--model tucker --method vb --sweeps 44 --warmup 40",
    "--model tucker --rank 32 --sweeps 2 --warmup 1 --chains 1",
    "--model tt --sweeps 60 --chains 1",
    "--model tt --method vb --sweeps 44 --warmup 40",
)


def write_split(folder: Path, cells: np.ndarray, values: np.ndarray, trained: np.ndarray) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(cells).add_prefix("mode").assign(value=values)
    frame[trained].to_parquet(folder / "train.parquet", index=False)
    frame[~trained].to_parquet(folder / "test.parquet", index=False)


def ingest(bench: Bench, folder: Path) -> Path:
    out = folder / "data.zarr"
    bench.product(
        "ingest", folder / "train.parquet", "--test", folder / "test.parquet", "--out", out
    )
    return out


def half_held_out(bench: Bench, name: str) -> None:
    tensor, folder = TENSORS[name](bench.shared / "data" / name).astype(float), bench.work / name
    known = ~np.isnan(tensor)
    trained = known & (np.random.default_rng(0).random(tensor.shape) < 0.5)
    if not folder.exists():
        write_split(folder, np.argwhere(known), tensor[known], trained[known])
        np.savez(folder / "dense.npz", tensor=tensor, trained=trained)
    if not (scores := folder / "tensorly.json").exists():
        line = [
            bench.peer_python,
            Path(__file__).with_name("tensorly_peer.py"),
            folder / "dense.npz",
        ]
        scores.write_bytes(subprocess.check_output(line))
    for fit, rmse in json.loads(scores.read_text()).items():
        print_row(name, f"TensorLy {fit}", rmse, "")
    for flags in FITS[name]:
        run = bench.fit(ingest(bench, folder), f"--model {flags} --sweeps 200 --chains 1")
        heldout = run["heldout"]
        coverage = f"{heldout['coverage_90']:.1%}"
        print_row(name, f"{run['model']}, rank {run['rank']}", heldout["rmse"], coverage)


def large(bench: Bench) -> None:
    """A planted Tucker tensor of unit variance whose factors have a mean, with noise of sd 0.3."""
    folder, rng = bench.work / "large-tucker", np.random.default_rng(0)
    if not folder.exists():
        cells = np.unique(rng.integers(0, LARGE_SHAPE, (LARGE_ENTRIES, 3)), axis=0)
        sizes = zip(LARGE_SHAPE, LARGE_RANKS, cells.T, strict=True)
        rows = [rng.normal(0.5, 1, (size, rank))[at] for size, rank, at in sizes]
        signal = np.einsum("abc,na,nb,nc->n", rng.normal(size=LARGE_RANKS), *rows)
        values = rng.normal(signal / signal.std(), 0.3)
        write_split(folder, cells, values, rng.random(len(cells)) < 1 / 1.1)
    print_head("fit", "rank", "s per sweep", "peak MB", "RMSE")
    for flags in LARGE_FITS:
        run = bench.fit(ingest(bench, folder), flags)
        print_row(
            flags, run["rank"], run["seconds_per_sweep"], run["peak_mb"], run["heldout"]["rmse"]
        )


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head("data", "fit", "RMSE", "90% coverage")
    for name in filter(bench.wants, TENSORS):
        half_held_out(bench, name)
    if bench.wants("large"):
        large(bench)


if __name__ == "__main__":
    main()
