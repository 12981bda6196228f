"""What earlier versions stored still opens, whole."""

import json
import tarfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmf_dask as pmf
from tests.compatibility.write import RUNS, SMALL, STORES, UNFINISHED, cells, source


@pytest.fixture(scope="module", params=sorted(STORES.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as tar:
        tar.extractall(folder, filter="data")
    return folder


def runs_in(folder):
    for model, expected in json.loads((folder / "expected.json").read_text()).items():
        yield model, RUNS[model][0], pmf.open_run(folder / model), pd.DataFrame(expected)


def test_runs_open_and_predict_as_they_did(stored, client):
    for model, kind, run, expected in runs_in(stored):
        assert pmf.verify(run, client=client)["kind"] == "run"
        tree = xr.open_datatree(stored / model, engine="zarr").load()
        assert np.isfinite(tree["factors/user_factors"]).all()
        assert list(tree["factors/user"]) == sorted(set(source(kind).user))
        predicted = run.predict(cells(kind))
        pd.testing.assert_frame_equal(predicted, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_runs_serve_and_start_new_ones(stored, client, tmp_path):
    for model, kind, run, expected in runs_in(stored):
        entries, options = source(kind), SMALL | RUNS[model][1] | {"client": client}
        assert len(run.recommend(top=1, fix={"day": 0} if kind == "tensor" else {}))
        pmf.report(run, tmp_path / f"{model}.html", client=client)
        folded = pmf.fold_in(run, entries, tmp_path / f"new-{model}", mode="user", client=client)
        warm = pmf.fit(stored / kind, tmp_path / model, model=model, init=run, **options)
        for later in (folded, warm):
            means = later.predict(cells(kind))["mean"]
            assert np.corrcoef(means[1:], expected["mean"][1:])[0, 1] > 0.7, model


def test_data_sets_are_those_of_their_source(stored, client, tmp_path):
    for kind, ordered in (("matrix", []), ("tensor", ["day"])):
        assert pmf.verify(stored / kind, client=client)["kind"] == "data set"
        new = pmf.ingest(source(kind), tmp_path / kind, holdout=0.2, ordered=ordered, client=client)
        old = pmf.fit(stored / kind, tmp_path / f"old-{kind}", client=client, **UNFINISHED)
        again = pmf.fit(new, tmp_path / f"new-{kind}", client=client, **UNFINISHED)
        xr.testing.assert_equal(old.to_datatree(), again.to_datatree())


def test_a_published_folder_leads_to_its_run(stored):
    assert pmf.open_run(stored / "published").summary()["model"] == "vbmf"


def test_an_unfinished_run_resumes(stored, client):
    run = pmf.fit(stored / "matrix", stored / "unfinished", client=client, **UNFINISHED)
    assert run.summary()["resumed_from"] > 0
    assert np.isfinite(run.predict(cells("matrix"))["mean"]).all()
