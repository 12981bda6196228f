"""The kernel that moves one coordinate at a time, against its twin and through the proofs."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import pmf_dask as pmf
from pmf_dask.kernels import coordinate, coordinate_steps
from pmf_dask.kernels.coordinate import CoordinateKernel
from pmf_dask.kernels.fitted import fitted_moments
from pmf_dask.kernels.latents import Law, draw_latents
from pmf_dask.kernels.layout import Entries, aligned_zeros, padded
from pmf_dask.kernels.random import make_key
from pmf_dask.kernels.row_kernel import RowProblem, Table
from pmf_dask.kernels.truncated import truncate
from pmf_dask.models import builders
from tests.contract import test_calibration as calibration
from tests.contract import test_optimizers as optimizers
from tests.contract import test_samplers as samplers
from tests.contract.context import OrdinalWithoutContextOracle
from tests.harness import matrix_chain
from tests.kernels.twin import NumpyCoordinateKernel, NumpyKernel
from tests.models.planted import low_rank, noisy
from tests.runs import Interrupted, fit_until

OTHERS, POSITION = 50, 7
LENGTHS = [0, 1, 3, 3, 8, 9, 47, 48, 49, 60, 96, 97, 150, 192, 193, 700, 2, 5, 50]
slow = pytest.mark.slow


def block(rank, biased, method, weighted, scaled, zeros, dtype, lengths=LENGTHS):
    """A table of the other mode's rows and then the block's, its entries, and their problem."""
    rng, size, count = np.random.default_rng(rank), rank + biased, OTHERS + len(lengths)
    mean, variance = aligned_zeros((2, count, padded(rank)), dtype)
    mean[:, :rank] = rng.normal(0.2, rank**-0.5, (count, rank))
    variance[:, :rank] = rng.random((count, rank)) / rank
    bias, bias_variance, scale = rng.uniform(0.5, 1.5, (3, count)).astype(dtype)
    bias[OTHERS:] *= biased
    if method != "vb":
        variance, bias_variance = variance[:0, :0], bias[:0]
    table = Table(mean, variance, bias, bias_variance, scale[: count * scaled])
    value, weight = rng.uniform(1, 3, (2, sum(lengths))).astype(dtype)
    others = rng.integers(0, OTHERS, (len(value), 1), np.int32)
    entries = Entries(np.r_[0, np.cumsum(lengths)], others, value, weight[: len(value) * weighted])
    root, gram = rng.normal(size=(2, size, 3 * size))
    precision = np.diag(rng.uniform(1, 4, size)) if method == "vb" else root @ root.T
    key = make_key(1) if method == "gibbs" else None
    problem = RowProblem(
        precision, rng.normal(size=size), rank, 1.7, 0.3, float(zeros), key=key, relaxation=-0.8
    )
    return table, entries, CoordinateKernel(problem, None if method == "vb" else gram @ gram.T)


def assert_agree(kernel, twin, table, entries, tolerance, **options):
    other = Table(*(array.copy() for array in table))
    found = kernel.update(entries, OTHERS, POSITION, table, by_row=True, **options)
    expected = twin.update(entries, OTHERS, POSITION, other, by_row=True, **options)
    for own, wanted in zip((found, *table), (expected, *other), strict=True):
        np.testing.assert_allclose(
            own, wanted, rtol=tolerance, atol=tolerance * np.max(wanted, initial=1)
        )


@pytest.mark.parametrize("method", ["gibbs", "map", "vb"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float64", 1e-10)])
@given(st.sampled_from([1, 4, 5, 6, 8, 13, 32, 38]), st.tuples(*[st.booleans()] * 5))
def test_it_equals_its_twin(method, dtype, tolerance, rank, flags):
    biased, weighted, scaled, zeros, shifted = flags
    zeros &= method != "vb"
    table, entries, kernel = block(rank, biased, method, weighted, scaled, zeros, dtype)
    shifts = np.random.default_rng(0).normal(size=(len(LENGTHS), rank + biased))
    twin = NumpyCoordinateKernel(kernel.problem, kernel.basis[0])
    assert_agree(kernel, twin, table, entries, tolerance, shifts=shifts if shifted else None)


@pytest.mark.parametrize("method", ["gibbs", "vb"])
@pytest.mark.parametrize("lengths", [[4], [3, 0, 11] * 343], ids=["one row", "several windows"])
def test_any_number_of_rows(method, lengths):
    table, entries, kernel = block(5, True, method, True, True, False, "float64", lengths)
    twin = NumpyCoordinateKernel(kernel.problem, kernel.basis[0])
    assert_agree(kernel, twin, table, entries, 1e-10)


@pytest.mark.parametrize("lengths", [LENGTHS, [4]], ids=["all lanes", "one row"])
def test_levels_and_row_weights_are_entries_drawn_and_weighed_beforehand(lengths):
    table, entries, kernel = block(5, True, "gibbs", False, True, False, "float64", lengths)
    between, ends, key = np.array([1.7, 2.4]), np.array([-np.inf, 1.0, 2.5, np.inf]), make_key(2)
    row = np.repeat(np.arange(len(lengths)), lengths)
    weights, level = np.linspace(0.5, 2, len(lengths)), np.searchsorted(between, entries.value)
    precision = 1.7 * weights[row] * table.scale[OTHERS + row] * table.scale[entries.others[:, 0]]
    signal = fitted_moments(entries, OTHERS, table)[0] + 0.3
    place = (np.arange(len(row)) - entries.indptr[row]).astype(np.int32)
    shares = draw_latents(Law.UNIFORM, signal, key, POSITION, entries.indptr, place)
    y = truncate(ends[level], ends[level + 1], signal, precision, shares, means=False)
    drawn = entries._replace(value=signal + y.residual, weight=weights[row])
    other, draws = Table(*map(np.copy, table)), coordinate.level_draws(entries, between, ends, key)
    twin = NumpyCoordinateKernel(kernel.problem, kernel.basis[0])
    expected = twin.update(drawn, OTHERS, POSITION, other, by_row=True)
    more = {"row_weights": weights, "levels": draws}
    found = kernel.update(entries, OTHERS, POSITION, table, by_row=True, **more)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(table.mean, other.mean, atol=1e-9)
    terms = y.log_mass + precision * y.residual**2 / 2
    np.testing.assert_allclose(draws.terms, np.bincount(row, terms, len(lengths)), atol=1e-8)


def test_the_basis_whitens_the_prior_and_makes_the_gram_diagonal():
    kernel = block(6, True, "gibbs", False, False, False, "float64")[2]
    basis, inverse = kernel.basis
    np.testing.assert_allclose(basis @ inverse, np.eye(7), atol=1e-12)
    np.testing.assert_allclose(basis.T @ kernel.problem.precision @ basis, np.eye(7), atol=1e-12)
    gram = basis.T @ kernel.gram @ basis
    np.testing.assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-12)


@pytest.mark.parametrize("method", ["gibbs", "vb"])
def test_rows_too_long_for_the_buffer_get_the_joint_update(method, monkeypatch):
    monkeypatch.setattr(coordinate, "CACHED_BYTES", 1000)
    table, entries, kernel = block(5, True, method, True, True, False, "float64", [40, 300])
    assert_agree(kernel, NumpyKernel(kernel.problem), table, entries, 1e-10)


@pytest.fixture
def passes(monkeypatch):
    """The compiled kernel's calls."""
    calls, update = [], coordinate_steps.update
    monkeypatch.setattr(coordinate_steps, "update", lambda *given: calls.append(update(*given)))
    return calls


@pytest.mark.parametrize(("sd", "is_taken"), [(1.0, True), (0.02, False)])
def test_the_plan_takes_it_unless_the_entries_are_precise(passes, sd, is_taken):
    chain = matrix_chain("bpmf", "gibbs", noisy(low_rank((300, 200)), sd), 12).sweep(10)
    passes.clear()
    chain.sweep()
    assert bool(passes) == is_taken


def test_long_rows_that_refer_to_many_others_get_the_joint_draw(monkeypatch):
    monkeypatch.setattr(coordinate, "FAR_ROWS", 300)
    model = matrix_chain("bpmf", "gibbs", noisy(low_rank((300, 200)), 1.0), 12).model
    assert [model.moves_by_coordinate(mode) for mode in (0, 1)] == [True, False]


@pytest.fixture
def everywhere(monkeypatch, passes):
    """Tiny problems take it too, however precise their entries are."""
    monkeypatch.setattr(builders, "COORDINATE_RANK", 0)
    monkeypatch.setattr(builders, "COORDINATE_ENTRIES", 0)
    monkeypatch.setattr(coordinate, "MAX_SIGNAL_TO_NOISE", np.inf)
    yield
    assert passes


@pytest.mark.usefixtures("everywhere")
class TestProofs:
    @pytest.mark.parametrize(
        "preset",
        ["bpmf", *(pytest.param(p, marks=slow) for p in ("side-mf", "robust-fa-t", "rbmf"))],
    )
    def test_joint_distribution(self, preset):
        samplers.test_joint_distribution(preset, "gibbs")

    @slow
    def test_latents_that_it_draws_itself(self):
        variant = {"family": OrdinalWithoutContextOracle, "likelihood": "ordinal", "context": False}
        oracle, cells = samplers.tiny_problem("ratings", **variant)
        z = samplers.joint_distribution_z(oracle, oracle.model, samplers.SHAPE, cells, 1000)
        assert z < samplers.FAILING_Z
        calibration.test_simulation_based_calibration("ratings", "gibbs", **variant)

    @slow
    def test_calibration(self):
        calibration.test_simulation_based_calibration("bpmf", "gibbs")

    @pytest.mark.parametrize("case", [("vbmf", "vb"), ("pmf", "map"), ("rbmf", "vb")], ids=str)
    def test_no_block_update_lowers_the_objective(self, case):
        optimizers.test_no_block_update_lowers_the_objective(*case)

    def test_the_objectives_are_right(self):
        optimizers.test_elbo_equals_its_monte_carlo_estimate("vbmf", "vb")
        optimizers.test_the_gradient_vanishes_at_the_end("pmf", "map")

    @slow
    def test_joint_distribution_with_absent_zeros(self):
        oracle, cells = samplers.tiny_problem("bpmf", absent="zero")
        z = samplers.joint_distribution_z(oracle, oracle.model, samplers.SHAPE, cells)
        assert z < samplers.FAILING_Z


def test_workers_and_resuming_change_no_bit(client, two_workers, passes, tmp_path):
    matrix = noisy(low_rank((5000, 300)), 1.0, missing=0.95)
    data = pmf.ingest(matrix, tmp_path / "data", client=client)
    options = {"rank": 12, "sweeps": 12, "validation": 0}
    straight = pmf.fit(data, tmp_path / "straight", client=client, **options)
    with pytest.raises(Interrupted):
        fit_until(data, tmp_path / "paused", two_workers, **options)
    resumed = pmf.fit(data, tmp_path / "paused", client=two_workers, **options)
    assert passes
    xr.testing.assert_equal(resumed.to_datatree(), straight.to_datatree())
