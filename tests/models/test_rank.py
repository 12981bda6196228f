"""The presets that learn their rank find it at any scale, and find none in noise."""

import numpy as np
import pytest

from pmf_dask.sklearn import Imputer
from tests.models.planted import low_rank, noisy, predicted

QUICK = ["bpca", "vbmf-analytic"]
OTHERS = ["vbmf", "sparse-bmc", "factor-analysis", "robust-fa-t", "robust-fa-laplace"]
OTHERS += ["rbmf", "rbmf-structured", "brpca", "sb-rpca"]
LEARNERS = [*QUICK, *(pytest.param(model, marks=pytest.mark.slow) for model in OTHERS)]
OPTIONS = {"rank": 10, "sweeps": 200, "chains": 1}


@pytest.mark.parametrize("model", LEARNERS)
def test_a_planted_rank_is_found_at_any_scale(fit, model):
    matrix = noisy(low_rank((90, 60), 4), 0.3)
    runs = {c: fit(c * matrix, f"{c}", model=model, **OPTIONS) for c in (1e-6, 1e6)}
    assert [run.summary()["effective_rank"] for run in runs.values()] == [4, 4]
    small, large = (predicted(run, matrix.shape) / c for c, run in runs.items())
    np.testing.assert_allclose(small, large, atol=0.1 if model == "brpca" else 0.01)


@pytest.mark.parametrize("model", LEARNERS)
def test_pure_noise_has_rank_zero_and_says_so(fit, model):
    summary = fit(noisy(np.zeros((90, 60)), 1.0), model=model, **OPTIONS).summary()
    assert summary["effective_rank"] == 0
    assert "no component stands out" in summary["reasons"][-1]


def test_large_means_of_features_take_no_component(fit):
    matrix = noisy(low_rank((90, 60), 4), 0.3, missing=0.2) + np.linspace(0, 3000, 60)
    assert fit(matrix, model="bpca", **OPTIONS).summary()["effective_rank"] == 4
    filled = Imputer(10, model="bpca", threads=1).fit_transform(matrix)
    assert np.std(filled - low_rank((90, 60), 4) - np.linspace(0, 3000, 60)) < 0.3
