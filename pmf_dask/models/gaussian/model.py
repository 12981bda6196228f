"""A Gaussian model as the engine sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pmf_dask.kernels.cells import point_values
from pmf_dask.kernels.gaussian import record_size
from pmf_dask.kernels.layout import Array, Entries, padded, tiled_size, untile
from pmf_dask.models import domains, gamma
from pmf_dask.models.batches import Batch, group_by_batch, without_masked
from pmf_dask.models.domains import Domain
from pmf_dask.models.gaussian.rotation import rotation_steps
from pmf_dask.models.gaussian.rows import moment_sums, start_rows
from pmf_dask.models.gaussian.spec import GaussianSpec
from pmf_dask.models.gaussian.updates import ModeUpdate, move_priors
from pmf_dask.models.protocol import (
    EntryStep,
    GlobalStep,
    RawBlock,
    Rows,
    RowStep,
    Shared,
    Span,
    Step,
    Sums,
    keep_shared,
)
from pmf_dask.models.stopping import has_converged, record_objective
from pmf_dask.models.totals import total_step

HELD_SWEEPS = 10  # VB prunes for good, so it holds the noise and priors until the rows fit
START_BIAS_VARIANCE = 0.25
FOLD_IN_PASSES = 50  # for rows that are solved one component at a time
LIVE_STRENGTH = 0.03  # of the data's sd: a weaker component does not count in the effective rank


@dataclass(frozen=True)
class GaussianModel:
    spec: GaussianSpec

    @property
    def rank(self) -> int:
        return self.spec.rank

    @property
    def rotates(self) -> bool:
        return len(self.spec.shape) == 2 and not self.spec.nonnegative

    @property
    def likelihood(self) -> str:
        return "gaussian" if self.spec.confidence is None else "preference"

    @property
    def domain(self) -> Domain:
        signed = self.spec.confidence is None and self.spec.method != "multiplicative"
        return domains.REAL if signed else domains.NON_NEGATIVE

    def choices(self) -> dict[str, Any]:
        spec = self.spec
        chosen: dict[str, Any] = {"biases": spec.biased, "dtype": spec.dtype}
        if spec.method != "gibbs":
            chosen["tolerance"] = spec.tolerance
        if spec.method == "vb":
            chosen["covariance"] = spec.covariance
        if spec.stochastic:
            chosen["batches"] = spec.stochastic.batches
        return chosen

    def row_arrays(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        spec = self.spec
        shapes = {"mean": (padded(spec.rank),), "bias": ()}
        if spec.method != "gibbs":
            size = tiled_size(spec.rank) if spec.covariance == "full" else padded(spec.rank)
            shapes |= {"spread": (size,), "bias_variance": ()}
        if spec.stochastic:
            shapes["record"] = (record_size(spec.rank),)
        return {name: (shape, np.dtype(spec.dtype)) for name, shape in shapes.items()}

    def private_arrays(self) -> set[str]:
        return {"record"}

    def entries(self, block: RawBlock) -> Entries:
        spec = self.spec
        block = block if spec.absent_weight else without_masked(block)
        indptr, order = group_by_batch(block, spec.stochastic.batches if spec.stochastic else 1)
        value, kept = block.value[order].astype(np.float64), ~block.masked[order]
        # A weight of 0 takes a masked cell back out of the sums over all cells.
        weight = np.empty(0) if kept.all() else kept
        if spec.confidence is not None:
            value, weight = np.sign(value), kept * (1 + spec.confidence * value)
        value = kept * (value - spec.centre) / spec.scale
        return Entries(
            indptr, block.others[order], value.astype(spec.dtype), weight.astype(spec.dtype)
        )

    def start(self) -> list[Step]:
        steps: list[Step] = [GlobalStep(self._start_shared)]
        steps += [RowStep(m, self._start_rows, partial(_keep_sums, m)) for m in self.spec.modes]
        if self.spec.confidence is not None:
            steps.append(total_step("log_weights", _log_weights))
        return steps

    def sweep(self, number: int) -> list[Step]:
        spec = self.spec
        method, learn = self._phase(number)
        passes = [(mode, Batch()) for mode in spec.modes]
        if spec.stochastic:
            passes = spec.stochastic.passes(number, spec.modes)
        updates = [ModeUpdate(spec, mode, method, learn, batch) for mode, batch in passes]
        steps: list[Step] = [EntryStep(u.mode, u.prepare, u.conclude) for u in updates]
        if method == "gibbs":
            return steps
        if method == "vb" and learn and number > 1 and not spec.stochastic:
            steps = rotation_steps(spec) + steps
        if method != "vb" and number == spec.warmup + 1:
            steps = [
                RowStep(m, self._drop_spread, partial(_keep_sums, m)) for m in spec.modes
            ] + steps
        return [*steps, GlobalStep(partial(self._judge, method, number))]

    def inherit(self, old: Shared) -> list[Step]:
        spec = self.spec
        method = "gibbs" if spec.method == "gibbs" else "vb"

        def take_over(shared: Shared, rng: np.random.Generator) -> Shared:
            names = ["intercept", *["noise"] * (spec.fixed_noise_precision is None)]
            shared = shared | {name: old[name] for name in names}
            return move_priors(spec, shared, tuple(spec.modes), method, rng)

        steps: list[Step] = [RowStep(m, self._moments, partial(_keep_sums, m)) for m in spec.modes]
        steps.append(GlobalStep(take_over))
        if method == "gibbs":  # over-relaxation would swing new rows about their random start
            plain = [
                ModeUpdate(replace(spec, relaxation=0.0), m, method, False) for m in spec.modes
            ]
            steps += [EntryStep(u.mode, u.prepare, u.conclude) for u in plain]
        return steps

    def fold_in(self, mode: int) -> list[Step]:
        spec = replace(self.spec, relaxation=0.0)
        solve = EntryStep(mode, ModeUpdate(spec, mode, spec.method, False).prepare, keep_shared)
        passes = FOLD_IN_PASSES if spec.nonnegative else 1
        return [RowStep(mode, self._start_rows, keep_shared), *[solve] * passes]

    def _phase(self, number: int) -> tuple[str, bool]:
        """The method of a sweep, and whether it learns the noise and the priors.

        A joint mode over these has no use: it fits the noise away. So a point method learns them
        by VB during its warm-up, and then holds them.
        """
        spec = self.spec
        if spec.method == "gibbs":
            return "gibbs", True
        if spec.method == "vb":
            return "vb", number > spec.warmup
        if number > spec.warmup:
            return spec.method, False
        return "vb", number > min(HELD_SWEEPS, spec.warmup // 2)

    def _judge(self, method: str, number: int, shared: Shared, rng: np.random.Generator) -> Shared:
        spec = self.spec
        objective = spec.elbo(shared) if method == "vb" else spec.log_posterior(shared)
        small_gain = spec.tolerance * spec.entry_count if number > spec.warmup + 1 else None
        return record_objective(shared, objective - spec.cells * math.log(spec.scale), small_gain)

    def _start_shared(self, shared: Shared, rng: np.random.Generator) -> Shared:
        spec = self.spec
        priors = {
            placed.name: placed.prior.first_state(1, START_BIAS_VARIANCE)
            if placed.on_bias
            else placed.prior.first_state(spec.rank, spec.start_variance)
            for placed in spec.priors
        }
        return priors | {
            "noise": gamma.fixed(spec.fixed_noise_precision or spec.start_noise_precision),
            "intercept": spec.intercept_prior_mean,
            "intercept_variance": 0.0,
        }

    def _start_rows(self, shared: Shared, key: np.uint64, rows: Rows, span: Span) -> Sums:
        sd = math.sqrt(self.spec.start_variance)
        return start_rows(rows, span, self.rank, sd, self.spec.nonnegative, key)

    def _moments(self, shared: Shared, key: np.uint64, rows: Rows, span: Span) -> Sums:
        return moment_sums(rows, span, self.rank)

    def _drop_spread(self, shared: Shared, key: np.uint64, rows: Rows, span: Span) -> Sums:
        rows["spread"][span.in_table] = rows["bias_variance"][span.in_table] = 0
        return moment_sums(rows, span, self.rank)

    def watch(self, shared: Shared, rows: Rows, cells: Array) -> dict[str, Any]:
        spec = self.spec
        traced = {}
        if spec.fixed_noise_precision is None:
            traced["noise_sd"] = spec.scale / math.sqrt(shared["noise"]["mean"])
        if spec.method != "gibbs":
            return traced | {"elbo" if spec.method == "vb" else "objective": shared["objective"]}
        signal = point_values(cells, rows["mean"], rows["bias"]) + shared["intercept"]
        return traced | {
            "log_likelihood": spec.log_likelihood(shared) - spec.cells * math.log(spec.scale),
            "prediction": spec.centre + spec.scale * signal,
        }

    def score(self, shared: Shared) -> float:
        return float(shared["objective"])

    def finished(self, shared: Shared) -> bool:
        return has_converged(shared)

    def effective_rank(self, shared: Shared, strengths: Array) -> int:
        return int((strengths > LIVE_STRENGTH * self.spec.scale).sum())

    @property
    def _factor_scale(self) -> float:
        return self.spec.scale ** (1 / len(self.spec.shape))

    def report_rows(self, rows: Rows, shared: Shared, mode: int) -> dict[str, Array]:
        spec, rank, unit = self.spec, self.rank, self._factor_scale
        # The data's units can be beyond float32's range even when the standardized ones are not.
        dtype = spec.dtype if 1e-15 < spec.scale < 1e15 else "float64"

        def scaled(array: Array, factor: float) -> Array:
            return np.multiply(array, factor, dtype=dtype)

        report = {"factors": scaled(rows["mean"][:, :rank], unit)}
        if spec.biased:
            report["bias"] = scaled(rows["bias"], spec.scale)
        if spec.method == "vb":
            if spec.covariance == "full":
                report["covariance"] = scaled(untile(rows["spread"], rank), unit**2)
            else:
                report["variance"] = scaled(rows["spread"][:, :rank], unit**2)
            if spec.biased:
                report["bias_variance"] = scaled(rows["bias_variance"], spec.scale**2)
        return report

    def recover_rows(self, report: Rows, shared: Shared, mode: int, rows: Rows) -> None:
        rows["mean"][:, : self.rank] = report["factors"] / self._factor_scale
        rows["bias"][:] = report.get("bias", 0.0) / self.spec.scale

    def report_shared(self, shared: Shared) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        spec, unit = self.spec, self._factor_scale
        whole = {
            "intercept": spec.centre + spec.scale * shared["intercept"],
            "noise_sd": spec.scale * math.sqrt(shared["noise"]["inverse_mean"]),
        }
        if spec.method == "vb":
            whole["intercept_variance"] = spec.scale**2 * shared["intercept_variance"]
        modes: list[dict[str, Any]] = [{} for _ in spec.modes]
        for placed in spec.priors:
            mean, covariance = shared[placed.name]["mean"], shared[placed.name]["covariance"]
            report = {"prior_mean": unit * mean, "prior_covariance": unit**2 * covariance}
            if placed.on_bias:
                report = {
                    "bias_prior_mean": spec.scale * mean[0],
                    "bias_prior_variance": spec.scale**2 * covariance[0, 0],
                }
            for mode in placed.modes:
                modes[mode] |= report
        return whole, modes

    def draw_scalars(
        self, shared: Shared, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        spec, noise = self.spec, shared["noise"]
        intercept = rng.normal(shared["intercept"], math.sqrt(shared["intercept_variance"]), draws)
        precision = np.full(draws, noise["mean"])
        if spec.method == "vb" and "shape" in noise:
            precision *= rng.standard_gamma(noise["shape"], draws) / noise["shape"]
        return {
            "intercept": spec.centre + spec.scale * intercept,
            "noise_sd": spec.scale / np.sqrt(precision),
        }


def _log_weights(entries: Entries) -> float:
    return float(np.log(entries.weight[entries.weight > 0], dtype=np.float64).sum())


def _keep_sums(mode: int, shared: Shared, sums: Sums, rng: np.random.Generator) -> Shared:
    return shared | {f"mode {mode}": sums}
