"""Two one-thread workers against one, at rank 32. Runs alternate, so that drift hits both alike."""

from __future__ import annotations

from statistics import median

from benchmarks.bench import Bench, print_head, print_row

PAIRS = 3
CASES = [
    ("ratings 10m", "--model bpmf --chains 1 --sweeps 20"),
    ("ratings 10m", "--model vbmf --sweeps 16"),
    ("counts 10m", "--model poisson-nmf --sweeps 40"),
]


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head("fit", "one worker", "two workers", "gain", "each pair's gain")
    for data, flags in CASES:
        if not bench.wants(flags):
            continue
        dataset = bench.dataset(data, with_test=False)
        lines = [f"{flags} --rank 32 --memory-limit 2GB --workers {count}" for count in (1, 2)]
        pairs = [
            [bench.fit(dataset, line, threads=1)["seconds_per_sweep"] for line in lines]
            for _ in range(PAIRS)
        ]
        one, two = map(median, zip(*pairs, strict=True))
        each = ", ".join(f"{alone / shared:.2f}" for alone, shared in pairs)
        print_row(f"`{flags}`", one, two, f"{one / two:.2f}", each)


if __name__ == "__main__":
    main()
