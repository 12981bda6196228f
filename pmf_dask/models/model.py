"""A model with Gaussian rows: a view, a prior for each mode, and an algorithm.

    x ~ likelihood(intercept + Σ_m b_m + the structure's product of the u_m)

Mode m has factors u_m of shape (rows, width) and may have biases b_m of shape (rows,), each under a
prior. Given the other modes and the likelihood's latents, a mode's rows are normal, and the
algorithm draws them, keeps their moments or takes their means. With Gaussian noise, CP and
Normal-Wishart priors it is the model of Salakhutdinov and Mnih (2008).

Any parts may meet, but for those that `_unsupported` names.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pmf_dask.errors import InputError
from pmf_dask.kernels.coordinate import BUFFER_BYTES, design_width
from pmf_dask.kernels.layout import Array, padded, tiled_size
from pmf_dask.kernels.row_kernel import record_size
from pmf_dask.models import domains, report
from pmf_dask.models.algorithms import GIBBS, VB, Algorithm
from pmf_dask.models.costs import gaussian_costs
from pmf_dask.models.domains import Domain
from pmf_dask.models.inference import start
from pmf_dask.models.inference.context import ContextSteps
from pmf_dask.models.inference.coupled import CoupledSteps
from pmf_dask.models.inference.latents import learning_step
from pmf_dask.models.inference.networks import network_steps
from pmf_dask.models.inference.parts import FOLD_IN_PASSES, ModelParts
from pmf_dask.models.inference.regrouping import RegroupingSteps
from pmf_dask.models.inference.rotation import RotationSteps
from pmf_dask.models.inference.svi import Batch
from pmf_dask.models.inference.updates import BringsSteps, ModeUpdate, PartSteps, move_priors
from pmf_dask.models.likelihoods.base import STATE, LearnedLikelihood
from pmf_dask.models.priors.scales import shape_slot
from pmf_dask.models.priors.side import NewFeatures, Regression
from pmf_dask.models.protocol import (
    Costs,
    EntryStep,
    Globals,
    GlobalStep,
    Layout,
    Rows,
    RowStep,
    Step,
    keep_globals,
)
from pmf_dask.models.view import view_state


@dataclass(frozen=True)
class GaussianModel(ModelParts):
    """The steps that the engine runs for these parts."""

    def __post_init__(self) -> None:
        if reason := _unsupported(self):
            raise InputError(f"These parts do not combine: {reason}.")

    @cached_property
    def _parts(self) -> list[PartSteps]:
        """In the order in which a sweep takes their steps."""
        parts: list[PartSteps] = [RegroupingSteps(self)] * self.warmup.regroups
        if isinstance(self.view.likelihood, BringsSteps):
            parts.append(self.view.likelihood.steps(self))
        parts.append(RotationSteps(self) if self.view.is_cp else network_steps(self))
        if self.context:
            parts.append(ContextSteps(self, self.context))
        return parts + [CoupledSteps(self, *own) for own in self.couplings.items()]

    @property
    def likelihood(self) -> str:
        view = self.view
        if view.likelihood:
            return view.likelihood.name
        return view.confidence.name if view.confidence else "gaussian"

    @property
    def domain(self) -> Domain:
        view = self.view
        if view.likelihood:
            return view.likelihood.domain
        if view.confidence:
            return view.confidence.domain
        return domains.NON_NEGATIVE if self.algorithm.multiplicative else domains.REAL

    @property
    def layout(self) -> Layout:
        numerics, likelihood = self.numerics, self.view.likelihood
        shapes = {"mean": (padded(self.rank),), "bias": ()}
        if not self.algorithm.samples:
            size = tiled_size(self.rank) if numerics.covariance == "full" else padded(self.rank)
            shapes |= {"spread": (size,), "bias_variance": ()}
        if numerics.stochastic:
            shapes["record"] = (record_size(self.rank),)
        if self.scales:
            shapes |= dict.fromkeys(self.scales.arrays, ())
        if likelihood and likelihood.tail_name:
            shapes["tail"] = (2,)
        layout = Layout(
            {name: (shape, np.dtype(numerics.dtype)) for name, shape in shapes.items()},
            private=frozenset({"record", "scale_shape"}),
            reads_zeros=self.view.reads_zeros,
            constant_bytes=sum(design.bytes for design in self.designs.values()),
            costs=self._costs,
        )
        if any(map(self.moves_by_coordinate, self.modes)):
            line = design_width(self.rank) * np.dtype(numerics.dtype).itemsize
            buffer = min(BUFFER_BYTES, line * max(self.view.shape))
            layout = layout._replace(scratch_bytes=2 * buffer, copied_row_bytes=line)
        for part in self._parts:
            layout = part.layout(layout)
        return layout

    @cached_property
    def _costs(self) -> Costs:
        numerics, view = self.numerics, self.view
        costs = gaussian_costs(
            self.rank,
            len(self.modes) - 1,
            numerics.dtype,
            by_coordinate=any(map(self.moves_by_coordinate, self.modes)),
            q=numerics.covariance if self.algorithm.variational else None,
            has_latents=view.likelihood is not None,
        )
        needs_whole_rows = (
            not view.is_cp
            or numerics.stochastic
            or self.couplings
            or isinstance(view.likelihood, BringsSteps)
            or any(design.steps(self.algorithm) for design in self.designs.values())
        )
        return costs._replace(tiles=None) if needs_whole_rows else costs

    def choices(self) -> dict[str, Any]:
        chosen = {"biases": self.biased} | super().choices()
        if self.algorithm.variational:
            chosen["covariance"] = self.numerics.covariance
        return chosen

    def start(self) -> list[Step]:
        return start.first_steps(self) + [step for part in self._parts for step in part.start()]

    def sweep(self, number: int) -> list[Step]:
        phase = self.phase(number)
        algorithm, learn, starting = phase
        steps: list[Step] = []
        if algorithm.point and number == self.warmup.sweeps + 1:
            steps += start.point_steps(self)
            steps += [GlobalStep(partial(move_priors, self, self.modes, algorithm))] * self.flat
        for part in self._parts:
            steps += part.before_rows(number, phase)
        for design in self.designs.values():
            steps += design.steps(algorithm)
        passes = [(mode, Batch()) for mode in self.order]
        if self.numerics.stochastic:
            passes = self.numerics.stochastic.passes(number, self.modes)
        for mode, batch in passes:
            steps += self._mode_steps(ModeUpdate(self, mode, algorithm, learn, batch, starting))
        steps += [step for part in self._parts for step in part.after_rows(phase)]
        own, warms_up = self.view.likelihood, number <= self.warmup.sweeps
        if learn and isinstance(own, LearnedLikelihood) and own.is_due(number, warms_up):
            steps.append(learning_step(self, own, algorithm, warms_up))
        if not self.algorithm.samples:
            steps.append(GlobalStep(partial(self._record_objective, algorithm, number)))
        return steps

    def warm_start(self, old: Globals) -> list[Step]:
        model = self._for_new_rows()
        algorithm = GIBBS if model.algorithm.samples else VB

        def take_over(params: Globals, rng: np.random.Generator) -> Globals:
            names = ["intercept", *["noise"] * (model.view.noise.known is None)]
            if model.view.likelihood and model.view.likelihood.takes_over(old):
                names.append(STATE)
            if model.scales and model.scales.learns_shape:
                names += [shape_slot(mode).key for mode in model.scaled_modes]
            params = params | {name: old[name] for name in names if name in old}
            for own in model.priors:
                params[own.name] = own.prior.warm_state(own.state(params), old.get(own.name, {}))
            return move_priors(model, model.modes, algorithm, params, rng)

        steps = [step for part in self._parts for step in part.warm_start(old)]
        steps += [*start.moment_steps(model), GlobalStep(take_over)]
        for mode in model.order if algorithm.samples else ():
            steps += self._mode_steps(ModeUpdate(model, mode, algorithm, learn=False))
        return steps

    def fold_in(self, mode: int) -> list[Step]:
        model = self._for_new_rows()
        iterates = model.nonnegative or model.view.likelihood or mode in model.scaled_modes
        passes = FOLD_IN_PASSES if iterates else 1
        updates = [
            ModeUpdate(model, mode, model.algorithm, True, starting=number < passes // 5)
            for number in range(passes)
        ]
        begin = RowStep(mode, partial(start.fresh_rows, model, mode), keep_globals)
        return [begin, *(EntryStep(mode, update.prepare, keep_globals) for update in updates)]

    def without_features(self) -> GaussianModel:
        priors = (
            replace(p, prior=p.prior.without_features()) if isinstance(p.prior, Regression) else p
            for p in self.priors
        )
        return replace(self, priors=tuple(priors))

    def with_new_features(self, mode: int, centred: Array) -> GaussianModel:
        """For a model that was built again from a run, and so has no features of its own."""
        new = NewFeatures(centred, report.row_units(self, mode))
        return self.with_priors(mode, partial(Regression, new, np.empty(0)))

    def watch(self, params: Globals, rows: Rows, cells: Array) -> dict[str, Any]:
        view, state = self.view, view_state(params)
        traced = {}
        if view.noise.known is None:
            traced["noise_sd"] = report.noise_unit(self, params) / math.sqrt(state["noise"]["mean"])
        if not self.algorithm.samples:
            return traced | self.traced_score(params)
        signal = view.structure.values(params, cells, rows["mean"], rows["bias"])
        return traced | {
            "log_likelihood": self.log_likelihood(params) - view.cells * math.log(view.scale),
            "prediction": view.centre + view.scale * (signal + state["intercept"]),
        }

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        return report.components_in_use(self, params, strengths)

    def report_rows(self, rows: Rows, params: Globals, mode: int) -> dict[str, Array]:
        return report.report_rows(self, rows, params, mode)

    def rounded_draw(self, rows: Rows, params: Globals, mode: int, degree: Array) -> Rows:
        return report.rounded_draw(self, rows, params, mode, degree)

    def recover_rows(self, reported: Rows, params: Globals, mode: int, rows: Rows) -> None:
        report.recover_rows(self, reported, params, mode, rows)

    def report_globals(self, params: Globals) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        whole, modes = report.report_globals(self, params)
        for part in self._parts:
            part.report(params, whole, modes)
        return whole, modes

    def report_side(self, params: Globals, mode: int) -> Array:
        return report.report_side(self, params, mode)

    def draw_scalars(
        self, params: Globals, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        return report.draw_scalars(self, params, draws, rng)

    def total_variance(self, params: Globals) -> tuple[int, float] | None:
        view = self.view
        return None if view.samples is None else (view.samples, view.scale**2)

    def _mode_steps(self, update: ModeUpdate) -> list[Step]:
        return [step for part in self._parts for step in part.mode_steps(update)] or [update.step]

    def _for_new_rows(self) -> ModelParts:
        """Their first update must leave their random start wholly behind."""
        model = self.with_numerics(relaxation=0.0, by_coordinate=False)
        for part in self._parts:
            model = part.for_new_rows(model)
        return model

    def _record_objective(
        self, algorithm: Algorithm, number: int, params: Globals, rng: np.random.Generator
    ) -> Globals:
        view = self.view
        objective = self.elbo(params) if algorithm.variational else self.log_posterior(params)
        objective -= view.cells * math.log(view.scale)
        return self.with_objective(params, objective, may_stop=number > self.warmup.sweeps + 1)


def _unsupported(model: ModelParts) -> str | None:
    """Why no update is right for this meeting of parts, if none is."""
    has_q, is_full = not model.algorithm.samples, model.numerics.covariance == "full"
    differs = model.scales or model.designs or model.couplings or model.numerics.point_modes
    is_learned = isinstance(model.view.likelihood, LearnedLikelihood)
    if model.numerics.stochastic and (
        differs or is_learned or model.nonnegative or not model.view.is_cp
    ):
        return "SVI takes CP, a fixed likelihood, and one normal prior for all of a mode's rows"
    is_special = model.couplings or model.numerics.stochastic or model.view.absent == "zero"
    if model.context and (is_special or not model.view.is_cp):
        return "context effects take CP with missing cells, and neither SVI nor a random walk"
    if has_q and not is_full and not model.view.is_cp:
        return "Tucker and the tensor train need full covariances"
    for mode in model.modes:
        priors, is_scaled = model.priors_of(mode), mode in model.scaled_modes
        if model.is_nonnegative(mode) and (
            len(priors) > 1 or is_scaled or model.view.intercept.learned or (has_q and is_full)
        ):
            return "non-negative rows take no bias, scale, learned intercept or full covariance"
        if mode in model.designs or mode in model.couplings:
            if len({type(p.prior) for p in priors}) > 1 or any(len(p.modes) > 1 for p in priors):
                return "a side prior or a random walk covers one mode, its factors and its bias"
            if is_scaled and not model.has_noise_scales(mode):
                return "a side prior or a random walk takes noise scales, but no scales on itself"
    return None
