"""Each further likelihood on real data of its kind, against a rank-one baseline.

A tenth of all cells is held out. The baseline multiplies each mode's training means.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pmf_dask as pmf
from benchmarks.bench import Bench, print_head, print_row


def rmse(value: Any, mean: Any) -> float:
    return float(np.sqrt(np.mean((value - mean) ** 2)))


def itakura_saito(value: Any, mean: Any) -> float:
    return float(np.mean(value / mean - np.log(value / mean) - 1))


def log_loss(value: Any, mean: Any) -> float:
    chance = np.clip(mean, 1e-6, 1 - 1e-6)
    return float(-np.mean(np.log(np.where(value > 0, chance, 1 - chance))))


def _dense(cells: pd.DataFrame, values: Any) -> Any:
    index = [pd.factorize(cells[column], sort=True)[0] for column in cells]
    array = np.zeros([own.max() + 1 for own in index])
    array[tuple(index)] = values
    return array


def _taxi(folder: Path) -> Any:
    entries = pd.read_csv(folder / "nyc-taxi.tns.gz", sep=r"\s+", header=None, comment="#")
    return _dense(entries[[0, 1, 2]], entries[3])


def _umls(folder: Path) -> Any:
    parts = ("train", "valid", "test")
    return _dense(pd.concat(pd.read_table(folder / f"{p}.txt", header=None) for p in parts), 1)


@dataclass(frozen=True)
class Case:
    read: Callable[[Path], Any]
    loss: Callable[[Any, Any], float]
    options: dict[str, Any]


CASES = {
    "trumpet": Case(
        lambda folder: np.load(folder / "power.npy"),
        itakura_saito,
        {"model": "gap-nmf", "sweeps": 100},
    ),
    "brca-methylation": Case(
        lambda folder: pd.read_csv(folder / "methylation.csv.gz", index_col=0).to_numpy(),
        rmse,
        {"model": "beta-gamma-nmf", "rank": 16, "sweeps": 200},
    ),
    "nyc-taxi": Case(_taxi, rmse, {"model": "poisson-cp", "sweeps": 100}),
    "umls": Case(_umls, log_loss, {"model": "ztp-cp", "sweeps": 200}),
}
# These repeat a likelihood, so the tests leave them out.
ALL_CASES = CASES | {
    "nyc-taxi negbin": Case(_taxi, rmse, {"model": "negbin-cp", "method": "vb", "sweeps": 100}),
    "nyc-taxi tucker": Case(_taxi, rmse, {"model": "poisson-tucker", "sweeps": 100}),
}


def compare(
    name: str, data: Path, work: Path, **cluster: Any
) -> tuple[float, float, dict[str, Any]]:
    """The held-out loss of the model and of the baseline, and the run's summary."""
    case = ALL_CASES[name]
    array = case.read(data / name.split()[0]).astype(float)
    cells = np.argwhere(np.ones(array.shape, bool))
    entries = pd.DataFrame(cells, columns=list("abc")[: array.ndim]).assign(value=array.ravel())
    is_test = np.random.default_rng(0).random(len(cells)) < 0.1
    train, test = entries[~is_test], entries[is_test]
    dataset = pmf.ingest(train[train["value"] > 0], work / "data", test=test, **cluster)
    run = pmf.fit(dataset, work / "run", **case.options, **cluster)
    value, overall = test["value"].to_numpy(), train["value"].mean()
    ratios = [
        test[mode].map(train.groupby(mode)["value"].mean() / overall)
        for mode in entries.columns[:-1]
    ]
    baseline = case.loss(value, overall * np.prod(ratios, axis=0))
    return case.loss(value, run.predict(test)["mean"].to_numpy()), baseline, run.summary()


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    print_head(
        "data", "preset", "rank in use", "sweeps", "loss", "preset's", "baseline's", "90% coverage"
    )
    for name, case in ALL_CASES.items():
        if bench.wants(name):
            with tempfile.TemporaryDirectory() as work:
                ours, baseline, run = compare(name, bench.shared / "data", Path(work), threads=2)
            rank = f"{run['effective_rank']} of {run['rank']}"
            coverage = f"{run['heldout']['coverage_90']:.1%}"
            print_row(
                name.split()[0],
                f"`{run['model']}`",
                rank,
                run["sweeps"],
                case.loss.__name__,
                ours,
                baseline,
                coverage,
            )


if __name__ == "__main__":
    main()
