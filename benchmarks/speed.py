"""Seconds per sweep: beside the peers, on more threads and workers, and of Tucker."""

from __future__ import annotations

from statistics import median
from typing import Any

import pmf_dask as pmf
from benchmarks.bench import Bench, print_head, print_row

GIBBS, VBMF, POISSON = "--model bpmf", "--model vbmf", "--model poisson-nmf"
BESIDE_PEERS = [  # the data, the rank, our fit and its sweeps, and each peer's sweeps
    ("ml-1m", 32, GIBBS, 150, {"smurff": 20}),
    ("ratings 10m", 32, GIBBS, 40, {"smurff": 4, "cmfrec": 3}),
    ("ratings 10m", 128, GIBBS, 6, {"smurff": 1}),
    ("ratings tall", 32, GIBBS, 8, {"smurff": 2}),
    ("ratings 3way-1m", 32, GIBBS, 60, {"smurff": 8}),
    ("counts 10m", 32, POISSON, 60, {"sklearn": 4}),
    ("counts 10m", 32, f"{POISSON} --method gibbs", 30, {"sklearn": 4}),
    ("counts 3way-1m", 32, POISSON, 60, {"pyttb": 3}),
]
ON_WORKERS = [("ratings 10m", GIBBS, 20), ("ratings 10m", VBMF, 16), ("counts 10m", POISSON, 40)]
ON_THREADS = [*ON_WORKERS, ("counts 10m", f"{POISSON} --method gibbs", 16)]
PAIRS, FEWEST_KEPT = 5, 15
WORKER = "--threads 1 --memory-limit 2GB"


def sweep(bench: Bench, data: str, rank: int, sweeps: int, flags: str) -> dict[str, Any]:
    """One chain, with no trial before it."""
    fixed = f"--rank {rank} --sweeps {sweeps} --chains 1 --validation 0"
    return bench.fit(bench.dataset(data), f"{fixed} {flags}")


def tail_ess_per_second(summary: dict[str, Any]) -> str:
    """The median over the monitored predictions, if a sampler kept enough sweeps to tell."""
    kept = summary["sweeps"] - summary["warmup"]
    if summary["method"] != "gibbs" or kept < FEWEST_KEPT:
        return ""
    sizes = pmf.open_run(summary["run"]).to_datatree()["diagnostics/ess_tail"]
    return f"{float(sizes.median()) / kept / summary['seconds_per_sweep']:.3g}"


def beside_peers(bench: Bench) -> None:
    """Each peer runs right after the product, so that the machine's drift hits both alike."""
    print_head(
        "Data",
        "Rank",
        "Fit",
        "Seconds",
        "Tail ESS/s",
        "MB",
        "Peer",
        "Its seconds",
        "Its MB",
        "Ratio",
    )
    for data, rank, flags, sweeps, peers in BESIDE_PEERS:
        if not (bench.wants(f"peers {data} rank {rank}") and bench.has(data)):
            continue
        ours = sweep(bench, data, rank, sweeps, f"{flags} --threads 2")
        own = ours["seconds_per_sweep"]
        fit = "{model} by {method}".format_map(ours)
        row = data, rank, fit, own, tail_ess_per_second(ours), ours["peak_mb"]
        for peer, count in peers.items():
            if theirs := bench.peer(peer, data, rank, count):
                other = theirs["seconds_per_sweep"]
                print_row(*row, peer, other, theirs["peak_mb"], f"{other / own:.1f}x")
            else:
                print_row(*row, peer, "skipped", "", "")


def two_workers_against_one(bench: Bench) -> None:
    """The medians of runs that alternate."""
    print_head("Data", "Fit", "One worker", "Two workers", "Gain")
    for data, flags, sweeps in ON_WORKERS:
        if not bench.wants(f"workers {data} {flags}"):
            continue
        runs = [
            sweep(bench, data, 32, sweeps, f"{flags} {WORKER} --workers {count}")
            for count in (1, 2) * PAIRS
        ]
        one, two = (median(run["seconds_per_sweep"] for run in runs[n::2]) for n in (0, 1))
        print_row(data, runs[0]["model"], one, two, f"{one / two:.2f}")


def on_threads(bench: Bench) -> None:
    print_head("Data", "Fit", "One thread", "Two threads", "Gain")
    for data, flags, sweeps in ON_THREADS:
        if bench.wants(f"threads {data} {flags}"):
            runs = [sweep(bench, data, 32, sweeps, f"{flags} --threads {n}") for n in (1, 2)]
            one, two = (run["seconds_per_sweep"] for run in runs)
            print_row(data, "{model} by {method}".format_map(runs[0]), one, two, f"{one / two:.2f}")


def networks(bench: Bench) -> None:
    print_head("Fit", "Rank", "Gibbs", "VB", "Ratio")
    for model, rank in (("tucker", 8), ("tt", 5)):
        if bench.wants(f"networks {model}"):
            flags = (
                f"--model {model} --method {m} --warmup 0 --threads 2" for m in ("gibbs", "vb")
            )
            runs = [sweep(bench, "ratings 3way-1m", rank, 5, own) for own in flags]
            gibbs, vb = (run["seconds_per_sweep"] for run in runs)
            print_row(model, rank, gibbs, vb, f"{vb / gibbs:.1f}")


if __name__ == "__main__":
    bench = Bench.from_arguments(__doc__)
    for table in (beside_peers, on_threads, networks, two_workers_against_one):
        table(bench)
        print()
