import numpy as np
import pandas as pd
import pytest

import pmf_dask as pmf
from tests.runs import ratings, summary_of

CELL = ["user", "item"]


def entries_of(frame, users):
    return frame[frame.user.isin(users)].assign(user=lambda own: own.user + 1000)


def test_each_draw_follows_the_exact_conditional(gibbs, frame, client, tmp_path):
    new = entries_of(frame, range(12))
    folded = pmf.fold_in(gibbs, new, tmp_path / "new", mode="user", client=client)
    draws, whitened = folded.to_datatree()["posterior"].to_dataset().load(), []
    assert draws.user.values.tolist() == list(range(1000, 1012))
    for chain, number in np.ndindex(2, 25):
        draw = draws.isel(chain=chain, draw=number)
        prior = np.diag(np.full(5, 1 / float(draw.user_bias_prior_variance)))
        prior[:4, :4] = np.linalg.inv(draw.user_prior_covariance.values)
        shift = prior @ np.append(draw.user_prior_mean, draw.user_bias_prior_mean)
        rows = np.column_stack([draw.user_factors, draw.user_bias])
        items = pd.DataFrame(
            np.column_stack([draw.item_factors, draw.item_bias]), draw["item"].values
        )
        for row, (_, own) in zip(rows, new.groupby("user"), strict=True):
            h, tau = items.loc[own["item"]].to_numpy(float, copy=True), float(draw.noise_sd) ** -2
            y, h[:, 4] = own.rating.values - h[:, 4] - float(draw.intercept), 1
            precision = prior + tau * h.T @ h
            mean = np.linalg.solve(precision, shift + tau * h.T @ y)
            whitened.append((row - mean) @ np.linalg.cholesky(precision))
    assert np.abs(np.mean(whitened, axis=0)).max() < 4 / np.sqrt(len(whitened))
    assert np.abs(np.cov(np.transpose(whitened)) - np.eye(5)).max() < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {"model": "vbmf"},
        {"model": "vbmf", "absent": "zero"},
        {"model": "poisson-nmf"},
        {"model": "hpf", "method": "gibbs", "sweeps": 150},
        {"model": "bpmf", "sweeps": 150},
    ],
)
@pytest.mark.parametrize("mode", CELL)
def test_rows_that_were_fitted_fold_in_to_where_they_are(options, mode, fit, client, tmp_path):
    frame = ratings(users=40, items=30, share=0.7)
    frame["rating"] = np.exp(frame.rating.clip(0, 4)).round()
    run = fit(frame, rank=2, **options)
    some = frame[frame[mode] < 9]
    folded = pmf.fold_in(run, some, tmp_path / "new", mode=mode, client=client)
    old, new = run.predict(some[CELL]), folded.predict(some[CELL])
    assert new.known.all()
    assert ((new["mean"] - old["mean"]) / old.signal_sd).std() < 0.4
    assert (new.signal_sd / old.signal_sd).median() == pytest.approx(1, abs=0.1)
    factors = [own.to_datatree()[f"factors/{mode}_factors"].values[:9] for own in (run, folded)]
    assert np.abs(factors[0] - factors[1]).mean() < 0.15 * factors[0].std()  # the same basis


def test_the_command_reuses_its_run_and_counts_what_it_skips(gibbs, frame, tmp_path, two_workers):
    new = entries_of(frame, [1, 2])[["item", "user", "rating"]]
    new.loc[len(frame)] = ["unheard of", 1001, 3.0]
    new.to_csv(tmp_path / "new.csv", index=False)
    line = ["fold-in", gibbs.summary()["run"], "new.csv", "--mode", "user", "--out", "new"]
    summary = summary_of(*line, cwd=tmp_path)
    assert summary["shape"] == [2, 120]
    assert (summary["fold_in"]["entries"], summary["fold_in"]["skipped_entries"]) == (
        len(new) - 1,
        1,
    )
    here = {"mode": "user", "client": two_workers}
    written = (tmp_path / "new/manifest.json").stat().st_mtime_ns
    folded = pmf.fold_in(gibbs, tmp_path / "new.csv", tmp_path / "new", **here)
    assert (tmp_path / "new/manifest.json").stat().st_mtime_ns == written
    again = pmf.fold_in(gibbs, new, tmp_path / "again", **here)
    pd.testing.assert_frame_equal(again.recommend(), folded.recommend())
    assert folded.recommend(200).merge(new).empty
    assert "entries" not in str(folded.to_datatree().groups)
    with pytest.raises(pmf.InputError, match="made by fold-in"):
        pmf.fold_in(folded, new, tmp_path / "more", **here)


def test_later_entries_get_the_data_sets_transform(client, tmp_path):
    frame = ratings().assign(rating=lambda own: np.expm1(own.rating.clip(0)))
    data = pmf.ingest(frame, tmp_path / "data", transform="log1p", client=client)
    run = pmf.fit(data, tmp_path / "run", model="vbmf", rank=2, client=client)
    new = entries_of(frame, [5])
    folded = pmf.fold_in(run, new, tmp_path / "new", mode="user", client=client)
    assert (folded.predict(new[CELL])["mean"] - new.signal.values).abs().mean() < 0.3


def test_bad_entries_leave_nothing_behind(fit, client, tmp_path):
    run = fit(ratings().assign(rating=2), model="poisson-nmf", rank=2, sweeps=3)
    for row, message in (
        ((1, 999, 1), "No entry is of any item"),
        ((1, 1, -1), "values of 0 or more"),
    ):
        entries = pd.DataFrame([row], columns=[*CELL, "rating"])
        with pytest.raises(pmf.InputError, match=message):
            pmf.fold_in(run, entries, tmp_path / "new", mode="user", client=client)
        assert not (tmp_path / "new").exists()
    with pytest.raises(pmf.InputError, match="overlaps"):
        pmf.fold_in(run, ratings(), tmp_path / "run", mode="user", overwrite=True, client=client)
