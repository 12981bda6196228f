"""Seconds per sweep on two threads, as a ratio to a peer that runs right after."""

from __future__ import annotations

from benchmarks.bench import Bench, print_head, print_row

GIBBS, POISSON = "--chains 1 --sweeps", "--model poisson-nmf --sweeps"
DIAGONAL = "--model vbmf --set covariance=diagonal --sweeps"
SMURFF = "smurff --burnin 1 --iterations"
CASES = [  # data, rank, peers, and the product's fits
    (
        "ml-1m",
        32,
        [f"{SMURFF} 20"],
        {"bpmf, Gibbs": f"{GIBBS} 150", "diagonal VB": f"{DIAGONAL} 60"},
    ),
    (
        "ratings 10m",
        32,
        [f"{SMURFF} 4", "cmfrec-cg --iterations 4"],
        {"bpmf, Gibbs": f"{GIBBS} 24", "diagonal VB": f"{DIAGONAL} 24"},
    ),
    ("ratings 10m", 10, [f"{SMURFF} 4"], {"bpmf, Gibbs": f"{GIBBS} 24"}),
    ("ratings 10m", 64, [f"{SMURFF} 2"], {"bpmf, Gibbs": f"{GIBBS} 8"}),
    ("ratings 10m", 128, [f"{SMURFF} 2"], {"bpmf, Gibbs": f"{GIBBS} 4"}),
    ("ratings tall", 32, [f"{SMURFF} 2"], {"bpmf, Gibbs": f"{GIBBS} 8"}),
    ("ratings 3way-1m", 32, [f"{SMURFF} 8"], {"bpmf, Gibbs": f"{GIBBS} 60"}),
    (
        "counts 10m",
        32,
        ["sklearn-kl --iterations 5"],
        {
            "poisson-nmf, VB": f"{POISSON} 60",
            "poisson-nmf, Gibbs": f"{POISSON} 20 --method gibbs --chains 1",
        },
    ),
    (
        "counts 3way-1m",
        32,
        ["pyttb --iterations 4 --set maxinneriters=1"],
        {"poisson-nmf, VB": f"{POISSON} 60"},
    ),
]


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head(
        *("data", "rank", "fit", "s per sweep", "peer", "its s per sweep", "ratio", "MB", "its MB")
    )
    for data, rank, peers, fits in CASES:
        if not bench.wants(f"{data} rank {rank}"):
            continue
        dataset = bench.dataset(data, with_test=False)
        runs = {name: bench.fit(dataset, f"--rank {rank} {flags}") for name, flags in fits.items()}
        for peer in peers:
            theirs = bench.peer(data, f"{peer} --rank {rank}")
            for name, ours in runs.items():
                own, other = ours["seconds_per_sweep"], theirs["seconds_per_sweep"]
                figures = f"{other / own:.1f}x", ours["peak_mb"], theirs["peak_mb"]
                print_row(data, rank, name, own, theirs["peer"], other, *figures)


if __name__ == "__main__":
    main()
