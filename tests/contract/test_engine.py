"""What every preset promises, whatever its mathematics."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmf_dask as pmf
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.plan import make_plan
from pmf_dask.models.presets import ALIASES, PRESETS
from pmf_dask.storage.dataset import DatasetReader
from tests.contract.cases import (
    EVERY,
    ORACLES,
    all_cells,
    cases,
    fits,
    others_of_their_kind,
    some_cells,
)
from tests.harness import Chain, build_model, facts_of, fitted
from tests.runs import Interrupted, fit_until, ingest_in_small_blocks

QUICK = [("bpmf", "gibbs"), ("vbmf", "svi"), ("poisson-nmf", "gibbs"), ("robust-fa-t", "gibbs")]
COMPLETE = "closed-form"  # the method that needs every cell


def planted_frame(preset, method, shape):
    """Planted data, its signal, and the options to ingest and to fit it with.

    It has some of the cells, or all where the preset's absent cells cannot be missing.
    """
    rng, family, shape = np.random.default_rng(0), ORACLES[preset], fits(preset, shape)
    has_gaps = "missing" in PRESETS[preset].absents and method != COMPLETE
    cells = some_cells(shape, 0.7 if has_gaps else 1, rng)
    values, signal = family.planted(preset, cells, shape, rng)
    frame = pd.DataFrame(cells, columns=list("abc")[: len(shape)]).assign(value=values)
    reading = {"holdout": None if method == COMPLETE else 0.1}
    options = {"model": preset, "method": method, "absent": "missing" if has_gaps else "zero"}
    if preset == "weighted-mf":
        frame, reading["weight"] = frame.assign(trust=rng.uniform(1, 3, len(frame))), "trust"
    if PRESETS[preset].compares:
        reading["same_labels"] = "b,c"
    if PRESETS[preset].side:
        options["side"] = {"b": pd.DataFrame({"b": range(shape[1]), "z": rng.random(shape[1])})}
    return frame, signal, reading, options


def bands_for(data, options):
    """Three, if the model takes tiles."""
    costs = make_plan(FitOptions(**options), DatasetReader.open(data)).model.layout.costs
    return 3 if costs and costs.tiles else None


def test_every_preset_has_an_oracle():
    assert ORACLES.keys() == PRESETS.keys() - ALIASES.keys()


@pytest.mark.parametrize(("preset", "method"), [own for own in EVERY if own[0] != "implicit"])
def test_a_fit_finds_planted_structure(preset, method, client, tmp_path):
    frame, signal, reading, options = planted_frame(preset, method, (80, 60))
    data = pmf.ingest(frame, tmp_path / "data", client=client, **reading)
    options |= {"rank": 4, "sweeps": 60, "chains": 1}
    run = pmf.fit(data, tmp_path / "run", client=client, **options)
    predicted = run.predict(frame)
    assert np.mean((predicted["mean"] - signal) ** 2) < 0.4 * signal.var()
    assert (predicted["lower"] <= predicted["upper"]).all()
    if method in ("gibbs", "vb", "svi"):
        assert (predicted["sd"] >= predicted["signal_sd"]).all()
    else:  # a point estimate has no interval for the signal
        assert (predicted["sd"] > 0).all()
        assert not (predicted["sd"] < predicted["signal_sd"]).any()
    found = run.explain(3)
    assert 0 < found["variance"].groupby("of", dropna=False)["share"].sum().min() <= 1 + 1e-9
    assert not (found["top"]["upper"] < found["top"]["lower"]).any()
    assert len(found["top"]) >= 3
    assert method == COMPLETE or np.isfinite(list(run.summary()["heldout"].values())).all()


@pytest.mark.parametrize(("preset", "method"), cases(once=QUICK))
def test_workers_and_resuming_change_no_bit(preset, method, client, two_workers, tmp_path):
    frame, _, reading, options = planted_frame(preset, method, (30, 20, 2))
    if method == COMPLETE:  # or one sweep would finish it
        frame, _, reading, options = planted_frame(preset, method, (40, 30))
    data = ingest_in_small_blocks(frame, tmp_path / "data", client, **reading)
    options |= {"rank": 3, "sweeps": 12, "chains": 1}
    if method == PRESETS[preset].methods[0]:
        options["bands"] = bands_for(data, options)
    straight = pmf.fit(data, tmp_path / "straight", client=client, **options)
    with pytest.raises(Interrupted):
        fit_until(data, tmp_path / "paused", two_workers, **options)
    resumed = pmf.fit(data, tmp_path / "paused", client=two_workers, **options)
    assert resumed.summary()["resumed_from"] > 0
    xr.testing.assert_equal(resumed.to_datatree(), straight.to_datatree())
    assert resumed.summary()["heldout"] == straight.summary()["heldout"]


@pytest.mark.parametrize(
    ("preset", "method"), cases(once=QUICK, but=set(others_of_their_kind()) - set(QUICK))
)
def test_blocking_changes_only_rounding(preset, method, client, tmp_path):
    frame, _, reading, options = planted_frame(preset, method, (200, 3))
    reading["holdout"] = None
    options |= {"rank": 2, "sweeps": 6, "chains": 1}
    options["set"] = {"dtype": "float64"} if "dtype" in PRESETS[preset].settings else {}
    whole = pmf.ingest(frame, tmp_path / "whole", client=client, **reading)
    cut = ingest_in_small_blocks(frame, tmp_path / "cut", client, **reading)
    runs = [
        pmf.fit(data, f"{data.__fspath__()}-run", client=client, bands=bands, **options)
        for data, bands in ((whole, None), (cut, bands_for(cut, options)))
    ]
    pd.testing.assert_frame_equal(*(run.predict(frame) for run in runs), rtol=1e-7)


@pytest.mark.parametrize(
    ("preset", "method"),
    [case for case in EVERY if "dtype" in PRESETS[case[0]].settings and case[1] != "gibbs"],
)
def test_an_optimizer_in_float32_follows_its_path_in_float64(preset, method):
    """Its proofs need float64. Those of the samplers run in float32."""
    rng, shape = np.random.default_rng(0), (40, 30)
    cells = some_cells(shape, 1 if method == COMPLETE else 0.8, rng)
    values, objectives = ORACLES[preset].planted(preset, cells, shape, rng)[0], []
    for dtype in ("float32", "float64"):
        absent = PRESETS[preset].absents[0]
        model = build_model(preset, method, 2, facts_of(shape, values), absent, 4, dtype=dtype)
        objectives.append(model.score(Chain(model, shape, cells, values).sweep(12).params))
    assert objectives[0] == pytest.approx(objectives[1], abs=1e-4 * len(cells))


@pytest.mark.parametrize(
    ("preset", "method", "shape"),
    [
        (preset, method, shape)
        for preset, method in EVERY
        for shape in [(9, 7), (5, 4, 3)]
        if len(PRESETS[preset].absents) == 2 and fits(preset, shape) == shape
    ],
)
def test_absent_zeros_equal_stored_zeros(preset, method, shape):
    rng, cells = np.random.default_rng(0), all_cells(shape)
    values = ORACLES[preset].planted(preset, cells, shape, rng)[0] * (rng.random(len(cells)) < 0.5)
    masked = rng.random(len(cells)) < 0.15 * (method != COMPLETE)
    stored = masked | (values != 0)
    chains = []
    for absent, kept in (("missing", slice(None)), ("zero", stored)):
        facts = facts_of(shape, values[kept][~masked[kept]], masked.sum())
        model = build_model(preset, method, 3, facts, absent, warmup=2)
        chains.append(Chain(model, shape, cells[kept], values[kept], masked[kept]).sweep(6))
    dense, sparse = chains
    if method == COMPLETE:  # its basis may differ in sign, and its units
        np.testing.assert_allclose(fitted(sparse), fitted(dense), atol=1e-7)
        return
    for name in dense.rows:
        np.testing.assert_allclose(sparse.rows[name], dense.rows[name], rtol=1e-6, atol=1e-9)
    for name, value in dense.watch(cells).items():
        np.testing.assert_allclose(sparse.watch(cells)[name], value, rtol=1e-6, atol=1e-9)
