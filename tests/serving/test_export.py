import json

import numpy as np
import pandas as pd
import pytest

import pmf_dask as pmf
from tests.runs import ratings, summary_of
from tests.serving.conftest import NASTY


def products(folder, cells):
    tables = [pd.read_parquet(folder / f"{mode}.parquet").set_index(mode) for mode in cells]
    lines = [np.stack(t.features[cells[t.index.name]].tolist()) for t in tables]
    return np.prod(lines, axis=0).sum(axis=1)


def test_products_are_as_close_as_the_export_says(gibbs, frame, tmp_path):
    summary = summary_of("export", gibbs.summary()["run"], "--out", tmp_path)
    assert summary == {"out": str(tmp_path)} | json.loads((tmp_path / "export.json").read_text())
    cells = frame[["user"]].drop_duplicates().merge(frame[["item"]].drop_duplicates(), "cross")
    error = products(tmp_path, cells) - gibbs.predict(cells)["mean"]
    assert np.sqrt(np.mean(error**2)) == pytest.approx(summary["rms_error"], rel=0.1)
    assert summary["rms_error"] < 0.2 * summary["posterior_sd"]
    items = pd.read_parquet(tmp_path / "item.parquet")
    assert set(NASTY) <= set(items["item"])
    sd = np.stack(items.features_sd.tolist())
    assert (sd[:, 4] == 0).all()  # the 1 that meets the user's bias
    assert np.corrcoef(sd[:, 5], items.training_entries)[0, 1] < -0.3


def test_products_of_a_variational_tensor_are_exact(fit, tmp_path):
    frame = pd.concat(ratings(12, 10, seed=n).assign(day=n) for n in range(3))
    cells = frame[["user", "item", "day"]]
    run = fit(frame[[*cells, "rating"]], model="vbmf", rank=3, sweeps=20)
    assert pmf.export(run, tmp_path / "out")["features"] == 3 + 3
    np.testing.assert_allclose(products(tmp_path / "out", cells), run.predict(cells)["mean"], 1e-5)


def test_other_files_are_left_alone(vb, tmp_path):
    ratings().to_parquet(tmp_path / "item.parquet")
    for out in (tmp_path, vb):
        with pytest.raises(pmf.InputError, match="--out"):
            pmf.export(vb, out)
    assert [path.name for path in tmp_path.iterdir()] == ["item.parquet"]
