import numpy as np
import pytest
from numba import njit
from scipy import stats

from pmf_dask.kernels.random import (
    _EDGES,
    _HEIGHTS,
    fill_log_gamma,
    fill_normal,
    make_key,
    poisson,
    row_stream,
)


@njit
def fill_poisson(key, mean, out):
    for row in range(len(out)):
        out[row], _ = poisson(mean, 0.0, row_stream(key, row))


def normals(key, rows, columns, first_row=0):
    out = np.empty((rows, columns))
    fill_normal(key, first_row, out)
    return out


def test_the_ziggurat_closes_at_the_top():
    areas = _EDGES[1:-1] * np.diff(_HEIGHTS[1:])
    assert areas[-1] == pytest.approx(areas[0], rel=1e-8)


def test_normals_follow_the_normal_law_into_the_tails():
    draws = normals(make_key(0), 500_000, 16).ravel()
    edges = np.concatenate([[-np.inf, -4.5], np.linspace(-4.04, 4.04, 400), [4.5, np.inf]])
    expected = np.diff(stats.norm.cdf(edges)) * len(draws)
    assert stats.chisquare(np.histogram(draws, edges)[0], expected).pvalue > 1e-3


def test_neighbouring_rows_columns_and_keys_are_uncorrelated():
    first, second = (normals(make_key(0, sweep), 100_001, 3) for sweep in (1, 2))
    columns = np.column_stack([first[1:], first[:-1], second[1:]])
    for values in (columns, columns**2):
        assert np.abs(np.corrcoef(values.T) - np.eye(9)).max() < 4.5 / np.sqrt(len(values))


def test_a_rows_numbers_depend_on_its_position_alone():
    whole = normals(make_key(3), 10, 4)
    np.testing.assert_array_equal(normals(make_key(3), 3, 4, first_row=7), whole[7:])


@pytest.mark.parametrize("shape", [0.001, 0.3, 1.0, 7.5, 1e6])
def test_log_gamma_draws_follow_their_law_without_underflow(shape):
    out = np.empty((5000, 8))
    fill_log_gamma(make_key(0), 0, np.full(out.shape, shape), out)
    assert np.isfinite(out).all()
    assert stats.kstest(out.ravel(), stats.loggamma(shape).cdf).pvalue > 1e-3


@pytest.mark.parametrize("mean", [0.0, 0.2, 30.0])
def test_poisson_draws_have_the_right_moments(mean):
    fill_poisson(make_key(0), mean, out := np.empty(160_000))
    assert (out.mean(), out.var()) == pytest.approx((mean, mean), rel=0.02)
