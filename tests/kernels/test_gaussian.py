"""The Gaussian kernel against the mathematics, written out in NumPy."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmf_dask.kernels.gaussian import RowProblem, solve_rows, sum_rows, update_rows
from pmf_dask.kernels.gaussian_records import Table
from pmf_dask.kernels.layout import Entries, padded, tile, tiled_size, untile
from pmf_dask.kernels.random import fill_normal, make_key
from pmf_dask.kernels.wide import HAS_AVX512

OTHERS = 40  # rows of the other modes; the rows to update follow them
POSITION = 1000


def make_case(
    degrees, rank, order=2, method="draw", biased=True, weights="unit", dtype="f8", own=""
):
    rng = np.random.default_rng(0)
    rows, entries, unknowns = OTHERS + len(degrees), sum(degrees), rank + biased
    mean = np.zeros((rows, padded(rank)))
    mean[:, :rank] = rng.normal(size=(rows, rank)) / rank**0.25
    root = rng.normal(size=(rows, rank, rank)) / rank
    spread = {
        "full": tile(root @ root.swapaxes(1, 2)),
        "diagonal": mean**2,
    }.get(method, np.empty((rows, 0)))
    scale = rng.uniform(0.5, 2, rows * ("scale" in own))
    arrays = mean, spread, biased * rng.normal(size=rows), biased * rng.random(rows), scale
    weight = np.empty(0) if weights in ("unit", "zero") else rng.choice([1, 1.5, 3], entries)
    root = rng.normal(size=(unknowns, unknowns))
    return (
        Entries(
            np.cumsum([0, *degrees]),
            rng.integers(OTHERS, size=(entries, order - 1), dtype=np.int32),
            rng.normal(size=entries).astype(dtype),
            weight.astype(dtype),
        ),
        Table(*(array.astype(dtype) for array in arrays)),
        RowProblem(
            precision=root @ root.T / unknowns + np.eye(unknowns),
            shift=rng.normal(size=unknowns),
            rank=rank,
            noise_precision=1.7,
            intercept=0.3,
            absent_weight=float("zero" in weights),
            base_weight=2.0,
            key=make_key(1) if method in ("draw", "relaxed") else None,
            relaxation=-0.5 * (method == "relaxed"),
            shifts=rng.normal(size=(len(degrees), unknowns)) if "shift" in own else None,
            by_row="shift" in own,
        ),
    )


def covariances(table, rank):
    spread = table.spread.astype(float)
    if spread.shape[1] == tiled_size(rank):
        return untile(spread, rank)
    variances = spread[:, :rank] if spread.shape[1] else np.zeros((len(spread), rank))
    return variances[:, :, None] * np.eye(rank)


def twin(entries, table, problem):
    """New rows with their biases, their posterior sd, their covariances, and the totals."""
    rank, unknowns, tau = problem.rank, len(problem.shift), problem.noise_precision
    mean, bias = table.mean[:, :rank].astype(float), table.bias.astype(float)
    second = covariances(table, rank) + mean[:, :, None] * mean[:, None, :]
    noise = np.zeros((len(entries.indptr) - 1, unknowns))
    if problem.key is not None:
        fill_normal(problem.key, POSITION, noise)
    rows, sds, spreads, totals = [], [], [], np.zeros((len(noise), 4))
    scale = table.scale if len(table.scale) else np.ones(len(mean))
    for row, z in enumerate(noise / np.sqrt(scale[OTHERS:, None])):
        here = slice(*entries.indptr[row : row + 2])
        index, x = entries.others[here], entries.value[here]
        w, w0 = entries.weight[here] if len(entries.weight) else 1 + 0 * x, problem.absent_weight
        w, w0 = (weight * scale[index].prod(axis=1, dtype=float) for weight in (w, w0))
        h = np.column_stack([mean[index].prod(axis=1), np.ones(len(x))])
        offset = problem.intercept + bias[index].sum(axis=1)
        d, y = w.astype(float) - w0, w * (x - offset) + w0 * offset
        gram = (h.T * d) @ h
        gram[:rank, :rank] = np.tensordot(d, reduce(np.multiply, second[index.T]), 1)
        precision = problem.precision + tau * gram[:unknowns, :unknowns]
        shift = problem.shift + tau * (y @ h)[:unknowns]
        shift += 0 if problem.shifts is None else problem.shifts[row]
        centre, alpha = np.linalg.solve(precision, shift), problem.relaxation
        old = np.append(mean[OTHERS + row], bias[OTHERS + row])[:unknowns]
        step = np.linalg.solve(np.linalg.cholesky(precision).T, z)
        new = centre + alpha * (old - centre) + np.sqrt(1 - alpha**2) * step
        squares = (w * (x - offset) ** 2 - w0 * offset**2).sum()
        totals[row, 0] = tau * squares - 2 * shift @ new + new @ precision @ new
        totals[row, [1, 3]] = y.sum() - d @ h[:, :unknowns] @ new, d.sum()
        spread = np.zeros((rank, rank))
        if table.spread.shape[1]:
            full = table.spread.shape[1] == tiled_size(rank)
            spread = np.linalg.inv(precision[:rank, :rank] * (1 if full else np.eye(rank)))
            totals[row, 0] += tau * d @ table.bias_variance[index].sum(axis=1)
            totals[row, 2] = np.linalg.slogdet(spread)[1]
            totals[row, 2] -= problem.biased * np.log(precision[-1, -1])
        rows.append(new), spreads.append(spread), sds.append(np.diag(precision) ** -0.5)
    totals = totals if problem.by_row else totals.sum(axis=0)
    return np.array(rows), np.array(sds), np.array(spreads), totals


def updated_rows(table, problem):
    rows = np.column_stack([table.mean[OTHERS:, : problem.rank], table.bias[OTHERS:]])
    return rows[:, : len(problem.shift)]


CASES = {
    "rank": st.integers(1, 35),
    "order": st.integers(2, 4),
    "method": st.sampled_from(["draw", "relaxed", "mean", "diagonal", "full"]),
    "biased": st.booleans(),
    "weights": st.sampled_from(["unit", "given", "zero", "given, zero"]),
    "dtype": st.sampled_from(["f4", "f8"]),
    "own": st.sampled_from(["", "scale", "shift", "scale, shift"]),
}


def assert_matches(expected, table, problem, totals):
    rows, _, spreads, expected_totals = expected
    tolerance = 5e-4 if table.mean.dtype == np.float32 else 1e-9
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(updated_rows(table, problem), rows, **close)
    np.testing.assert_allclose(covariances(table, problem.rank)[OTHERS:], spreads, **close)
    np.testing.assert_allclose(totals, expected_totals, rtol=tolerance, atol=100 * tolerance)
    assert not table.mean[:, problem.rank :].any()


@settings(max_examples=150)
@given(degrees=st.lists(st.sampled_from([0, 1, 5, 64, 65, 1100]), min_size=1, max_size=19), **CASES)
def test_rows_equal_the_twin(degrees, **case):
    entries, table, problem = make_case(degrees, **case)
    expected = twin(entries, table, problem)
    totals = update_rows(entries, OTHERS, POSITION, table, problem)
    assert_matches(expected, table, problem, totals)


@settings(max_examples=60)
@given(cut=st.integers(0, 200), **CASES)
def test_a_row_in_pieces_equals_the_whole_row(cut, **case):
    entries, table, problem = make_case([200], **case)
    expected = twin(entries, table, problem)
    pieces = [
        Entries(np.array([0, stop - start]), *(array[start:stop] for array in entries[1:]))
        for start, stop in [(0, cut), (cut, 200)]
    ]
    record = sum(sum_rows(piece, table, problem) for piece in pieces)
    totals = solve_rows(record, OTHERS, POSITION, table, problem)
    assert_matches(expected, table, problem, totals)


@pytest.mark.parametrize(
    ("degrees", "noise_precision"),
    [([3, 10, 20] * 3, 1e6), ([500] * 3, 1e6), ([300_000], 300.0)],
    ids=["tiny pivots", "high signal to noise", "very long row"],
)
def test_float32_stays_within_a_sliver_of_the_posterior_sd(degrees, noise_precision):
    entries, table, problem = make_case(degrees, rank=8 if len(degrees) == 1 else 32, dtype="f4")
    signal = table.mean[entries.others[:, 0]].sum(axis=1) / 3 + table.bias[entries.others[:, 0]]
    entries = entries._replace(value=signal + entries.value / np.float32(noise_precision**0.5))
    problem = replace(problem, noise_precision=noise_precision)
    rows, sds, _, expected = twin(entries, table, problem)
    totals = update_rows(entries, OTHERS, POSITION, table, problem)
    assert np.abs((updated_rows(table, problem) - rows) / sds).max() < 0.02
    assert totals[0] == pytest.approx(expected[0], rel=1e-3)


@pytest.mark.parametrize(
    ("difference", "noise_sd"), [(1e-4, 0.1), (1.0, 1e-3)], ids=["collinear", "precise"]
)
def test_pieces_that_float32_is_not_trusted_with_are_summed_again(difference, noise_sd):
    entries, table, problem = make_case([40_000], rank=8, dtype="f4")
    table.mean[:, 1] = table.mean[:, 0] + difference * table.mean[:, 1]
    signal = table.mean[entries.others[:, 0]].sum(axis=1) / 3 + table.bias[entries.others[:, 0]]
    entries = entries._replace(value=signal + entries.value * np.float32(noise_sd))
    problem = replace(problem, noise_precision=noise_sd**-2)
    rows, sds, _, expected = twin(entries, table, problem)
    pieces = sum_rows(entries._replace(indptr=np.arange(5) * 10_000), table, problem)
    totals = solve_rows(pieces.sum(axis=0, keepdims=True), OTHERS, POSITION, table, problem)
    assert np.abs((updated_rows(table, problem) - rows) / sds).max() < 0.2
    assert totals[0] == pytest.approx(expected[0], rel=1e-3)


def test_a_row_does_not_depend_on_the_rows_beside_it():
    entries, table, problem = make_case([4, 70, 0, 9] * 5, rank=12, method="relaxed", dtype="f4")
    alone = Table(*(array.copy() for array in table))
    update_rows(entries, OTHERS, POSITION, table, problem)
    for row in range(20):
        one = entries._replace(indptr=entries.indptr[row : row + 2])
        update_rows(one, OTHERS + row, POSITION + row, alone, problem)
    np.testing.assert_array_equal(alone.mean, table.mean)


def test_a_row_that_float32_fails_on_does_not_spoil_the_next_in_its_lane():
    entries, table, problem = make_case([1] * 16 + [9] * 16, 8, 2, "relaxed", True, "given", "f4")
    entries.weight[:16] = 1e10
    expected = twin(entries, table, problem)[0]
    update_rows(entries, OTHERS, POSITION, table, problem)
    np.testing.assert_allclose(updated_rows(table, problem)[16:], expected[16:], atol=1e-3)


def some_new_rows():
    for order, method in ((2, "relaxed"), (3, "diagonal"), (2, "full")):
        entries, table, problem = make_case([4, 70, 0, 9] * 5, 41, order, method, dtype="f4")
        update_rows(entries, OTHERS, POSITION, table, problem)
        yield np.column_stack([table.mean, table.spread]).ravel()


@pytest.mark.slow
@pytest.mark.skipif(not HAS_AVX512, reason="the other tests already use narrow vectors")
def test_narrow_vectors_give_the_rows_that_wide_ones_do(tmp_path):
    code = f"from {__name__} import *; np.hstack([*some_new_rows()]).tofile(sys.argv[1])"
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "rows"], env=os.environ | avx2, check=True
    )
    np.testing.assert_array_equal(
        np.fromfile(tmp_path / "rows", "f4"), np.hstack([*some_new_rows()])
    )


def test_the_callers_floating_point_mode_is_restored():
    entries, table, problem = make_case([3], rank=2)
    update_rows(entries, OTHERS, POSITION, table, problem)
    assert np.float64(1e-308) / np.float64(100) > 0
