"""What a sweep with Student or Laplace noise costs, against a Gaussian one by the same method.

Give it a data set, such as `ratings 10m` of the other benchmarks.
"""

from __future__ import annotations

import argparse
import tempfile

import pmf_dask as pmf
from benchmarks.bench import print_head, print_row
from pmf_dask.engine.cluster import connect

GAUSSIAN_FIRST = {
    "gibbs": ("bpmf", "l1-vbmf", "robust-fa-t", "brmf"),
    "vb": ("vbmf", "l1-vbmf", "robust-fa-t"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--sweeps", type=int, default=8)
    arguments = parser.parse_args()
    options = {"sweeps": arguments.sweeps, "warmup": 1, "chains": 1, "set": {"draws": 1}}
    print_head("method", "preset", "s per sweep", "ratio")
    with connect(threads=2) as client, tempfile.TemporaryDirectory() as work:
        for method, models in GAUSSIAN_FIRST.items():
            seconds = []
            for model in models:
                own = options | {"model": model, "method": method, "client": client}
                run = pmf.fit(arguments.dataset, f"{work}/{model}-{method}", **own)
                seconds.append(run.summary()["seconds_per_sweep"])
                print_row(method, f"`{model}`", seconds[-1], seconds[-1] / seconds[0])


if __name__ == "__main__":
    main()
