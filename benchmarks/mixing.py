"""Effective samples per second of the same predictions on MovieLens 1M, beside SMURFF."""

from __future__ import annotations

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd

import pmf_dask as pmf
from benchmarks.bench import Bench, print_head, print_row
from pmf_dask.diagnostics.mixing import measure_mixing

SWEEPS, WARMUP = 160, 40


def print_mixing(name: str, trace: np.ndarray, seconds_per_sweep: float) -> None:
    """`trace` is (sweep, cell), after the warm-up."""
    measures = measure_mixing(trace.T[:, None])
    sizes = [np.median(measures[kind]) for kind in ("ess_bulk", "ess_tail")]
    rates = [size / len(trace) / seconds_per_sweep for size in sizes]
    print_row(name, seconds_per_sweep, *sizes, *rates)


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    ours = bench.fit(bench.dataset("ml-1m"), f"--chains 1 --sweeps {SWEEPS} --warmup {WARMUP}")
    tree = pmf.open_run(ours["run"]).to_datatree()
    print_head("sampler", "s per sweep", "bulk ESS", "tail ESS", "bulk per s", "tail per s")
    print_mixing("bpmf", tree["sample_stats/prediction"].values[0], ours["seconds_per_sweep"])
    train, file = pd.read_parquet(bench.split("ml-1m") / "train.parquet"), bench.work / "trace.npz"
    at = [pd.Index(tree["factors"][mode].values).get_indexer(train[mode]) for mode in ours["modes"]]
    cells = tree["diagnostics/cell_position"].values.T
    np.savez(file, at=at, value=train.iloc[:, 2], cells=cells, shape=ours["shape"], sweeps=SWEEPS)
    script = Path(__file__).with_name("smurff_trace.py")
    subprocess.run([bench.peer_python, "-P", script, file], check=True)
    with np.load(file) as theirs:
        print_mixing("SMURFF", theirs["trace"][WARMUP:], float(theirs["seconds_per_sweep"]))


if __name__ == "__main__":
    main()
