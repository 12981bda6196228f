"""The figures of docs/cp.md, each through the real commands."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.bench import Bench, print_head, print_row
from benchmarks.survey import ingest, rmse, table_of

MODES = ["row", "col", "mode3"]


def as_table(tensor: Any, chosen: Any) -> pd.DataFrame:
    return pd.DataFrame(np.argwhere(chosen), columns=MODES).assign(value=tensor[chosen])


def with_test(bench: Bench, train: pd.DataFrame, test: pd.DataFrame, *flags: str) -> Any:
    bench.work.mkdir(parents=True, exist_ok=True)
    test.to_parquet(bench.work / "test.parquet", index=False)
    return ingest(bench, train, "--test", bench.work / "test.parquet", *flags)


def amino(bench: Bench) -> None:
    import xarray as xr

    data = ingest(bench, np.load(bench.shared / "data/amino/amino.npy"))
    print_head("preset", "effective rank", "largest strengths")
    for model in ("ard-cp", "robust-cp", "mgp-cp"):
        run = bench.fit(data, f"--model {model} --rank 10 --sweeps 300 --chains 1")
        strength = xr.open_zarr(bench.work / "run.zarr/diagnostics", consolidated=False)["strength"]
        largest = ", ".join(f"{size:.1f}" for size in np.sort(strength)[::-1][:6])
        print_row(f"`{model}`", run["effective_rank"], largest)


def planted(bench: Bench) -> None:
    """Rank 5 and unit variance, with noise of sd 0.3 in the 30% of cells that are known."""
    rng, shape = np.random.default_rng(0), (40, 30, 20)
    signal = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(size, 5)) for size in shape)) / 5**0.5
    values, known = rng.normal(signal, 0.3), rng.random(shape) < 0.3
    gross = (rng.random(shape) < 0.1) * rng.choice([-1, 1], shape) * rng.uniform(5, 10, shape)
    print_head("outliers", "preset", "effective rank", "error")
    for name, own in (("none", values), ("10%", values + gross)):
        data, cells = ingest(bench, as_table(own, known)), as_table(signal, ~known)
        for model in ("bayesian-cp", "ard-cp", "mgp-cp", "robust-cp"):
            run = bench.fit(data, f"--model {model} --rank 12 --sweeps 200 --chains 1")
            error = rmse(table_of(bench, "predict", cells[MODES])["mean"] - cells["value"])
            print_row(name, f"`{model}`", run["effective_rank"], error)


def relations(bench: Bench) -> None:
    """A tenth of all cells is the test set. Training lists only the other true triples."""
    from sklearn.metrics import average_precision_score

    print_head("data", "preset", "AUC-PR", "s per sweep")
    for name in ("kinships", "umls"):
        files = (bench.shared / f"data/{name}/{part}.txt" for part in ("train", "valid", "test"))
        triples = pd.concat(pd.read_table(file, names=MODES) for file in files)
        cells = pd.MultiIndex.from_product([np.unique(triples[m]) for m in MODES], names=MODES)
        every = cells.to_frame(index=False)
        every["value"] = cells.isin(pd.MultiIndex.from_frame(triples)) * 1.0
        test = every.sample(frac=0.1, random_state=0)
        data = with_test(bench, every.drop(test.index).query("value == 1"), test)
        for model in ("logistic-cp", "mgp-cp --set likelihood=logistic", "ztp-cp"):
            run = bench.fit(data, f"--model {model} --absent zero --sweeps 100 --chains 1")
            chance = table_of(bench, "predict", test[MODES])["mean"]
            score = float(average_precision_score(test["value"], chance))
            print_row(name, f"`{model}`", score, run["seconds_per_sweep"])


def forecast(bench: Bench) -> None:
    """Five tensors whose last mode drifts. Their last 5 of 65 steps are the test set."""
    shape, ahead, found = (30, 20, 65), 5, []
    timed = ("--set time=mode3", "--set time=mode3 --method vb")
    for seed in range(5):
        rng = np.random.default_rng(seed)
        factors = [rng.normal(size=(size, 3)) for size in shape]
        factors[2] = factors[2][0] + 0.15 * factors[2].cumsum(axis=0)
        values = rng.normal(np.einsum("ir,jr,kr->ijk", *factors), 0.3)
        is_past = np.indices(shape)[2] < shape[2] - ahead
        train, test = (
            as_table(values, is_past & (rng.random(shape) < 0.1)),
            as_table(values, ~is_past),
        )
        data = with_test(bench, train, test, "--ordered", "mode3")
        for flags in ("", *timed):
            bench.fit(data, f"--model bayesian-cp --rank 6 --sweeps 200 --chains 1 {flags}")
            own = table_of(bench, "predict", test[MODES]).assign(value=test["value"])
            found.append(own.assign(flags=flags, ahead=own["mode3"] - shape[2] + ahead + 1))
    print_head("flags", "steps ahead", "RMSE", "mean sd", "90% coverage")
    for (flags, steps), own in pd.concat(found).groupby(["flags", "ahead"]):
        covered = float(own["value"].between(own["lower"], own["upper"]).mean())
        print_row(flags, steps, rmse(own["mean"] - own["value"]), float(own["sd"].mean()), covered)


def main() -> None:
    bench = Bench.from_arguments(__doc__)
    for case in (amino, relations, forecast, planted):
        if bench.wants(case.__name__):
            case(bench)


if __name__ == "__main__":
    main()
