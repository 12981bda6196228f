"""What every factorization has, and those of one with Gaussian rows, with its objective."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np

from pmf_dask.kernels.coordinate import joint_is_faster
from pmf_dask.kernels.gaussian import CholeskyKernel
from pmf_dask.kernels.layout import Entries
from pmf_dask.kernels.row_kernel import RowKernel, RowProblem
from pmf_dask.models.algorithms import GIBBS, VB, Algorithm, has_converged, record_objective
from pmf_dask.models.context import ContextEffects
from pmf_dask.models.entries import NamedEntries, cell_names
from pmf_dask.models.inference.svi import Stochastic
from pmf_dask.models.inference.warmup import Phase, Stages, Warmup
from pmf_dask.models.priors.base import (
    LOG_2PI,
    Coupling,
    Design,
    PlacedPrior,
    Prior,
    PriorState,
    sums_slot,
)
from pmf_dask.models.priors.scales import RowScales
from pmf_dask.models.protocol import Globals, RawBlock, Slot
from pmf_dask.models.structures.base import Structure
from pmf_dask.models.structures.tucker import Tucker
from pmf_dask.models.view import GaussianView, View, squared_error, view_state

MAX_DIRECT = 2048  # values of a core that is solved by Cholesky
# What the objective loses by a core: the divergence of q, or minus the point's log prior.
CORE_PENALTY = Slot[float]("core penalty")
FOLD_IN_PASSES = 50  # for rows that one solve does not settle

V = TypeVar("V", bound=View[Any])
P = TypeVar("P")


@dataclass(frozen=True)
class Numerics:
    """How the algorithm is carried out."""

    dtype: str
    covariance: str  # full or diagonal, wherever rows are variational
    tolerance: float  # nats per entry and sweep
    stochastic: Stochastic | None = None
    relaxation: float = -0.8  # over-relaxed draws cancel much of each other's noise
    point_modes: tuple[int, ...] = ()  # VB keeps only their means
    max_direct: int = MAX_DIRECT
    by_coordinate: bool = False  # a matrix's rows may move one unknown at a time
    kernel: Callable[[RowProblem], RowKernel] = CholeskyKernel


@dataclass(frozen=True)
class Factorization(Generic[V, P]):
    """A view, the priors of its modes and an algorithm."""

    view: V
    priors: tuple[P, ...]
    algorithm: Algorithm
    numerics: Numerics

    is_exact = False

    def with_view(self, **changes: Any) -> Self:
        return replace(self, view=replace(self.view, **changes))

    def with_numerics(self, **changes: Any) -> Self:
        return replace(self, numerics=replace(self.numerics, **changes))

    @property
    def structure(self) -> Structure:
        return self.view.structure

    @property
    def modes(self) -> range:
        return range(len(self.view.shape))

    @cached_property
    def rank(self) -> int:
        """The length of the widest mode's factors."""
        return max(self.view.structure.widths)

    @property
    def batches(self) -> int:
        return self.numerics.stochastic.batches if self.numerics.stochastic else 1

    def choices(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {"dtype": self.numerics.dtype}
        if not self.algorithm.samples:
            chosen["tolerance"] = self.numerics.tolerance
        if self.numerics.stochastic:
            chosen["batches"] = self.batches
        return chosen

    def with_objective(self, params: Globals, objective: float, may_stop: bool) -> Globals:
        small_gain = self.numerics.tolerance * self.view.entry_count if may_stop else None
        return record_objective(params, objective, small_gain)

    def score(self, params: Globals) -> float:
        return float(params["objective"])

    def traced_score(self, params: Globals) -> dict[str, Any]:
        return {"elbo" if self.algorithm.variational else "objective": self.score(params)}

    def finished(self, params: Globals) -> bool:
        return has_converged(params)


@dataclass(frozen=True)
class ModelParts(Factorization[GaussianView, PlacedPrior]):
    warmup: Warmup
    scales: RowScales | None = None
    unit_loadings: bool = False  # and centred scores, as a run stores them, despite priors
    context: ContextEffects | None = None

    def with_warmup(self, **changes: Any) -> Self:
        return replace(self, warmup=replace(self.warmup, **changes))

    def with_priors(self, mode: int, change: Callable[[Any], Prior[Any]]) -> Self:
        """Change the priors that are a mode's own: that of its factors, and that of its bias."""
        priors = (
            replace(p, prior=change(p.prior)) if p.modes == (mode,) else p for p in self.priors
        )
        return replace(self, priors=tuple(priors))

    def width(self, mode: int) -> int:
        return self.view.structure.widths[mode]

    def unknowns(self, mode: int) -> int:
        return self.width(mode) + any(placed.on_bias for placed in self.priors_of(mode))

    def priors_of(self, mode: int) -> list[PlacedPrior]:
        """That of its factors, and then that of any bias."""
        return sorted((p for p in self.priors if mode in p.modes), key=lambda p: p.on_bias)

    def prior_states(self, params: Globals, mode: int) -> list[PriorState]:
        return [placed.state(params) for placed in self.priors_of(mode)]

    def factor_prior(self, mode: int) -> PlacedPrior:
        return next(placed for placed in self.priors_of(mode) if not placed.on_bias)

    @property
    def biased(self) -> bool:
        return any(placed.on_bias for placed in self.priors)

    @cached_property
    def flat(self) -> bool:
        """If so, the first priors hold through the warm-up, and become flat at its end."""
        return all(placed.prior.is_flat for placed in self.priors)

    @cached_property
    def nonnegative(self) -> bool:
        return any(placed.prior.nonnegative for placed in self.priors)

    def is_nonnegative(self, mode: int) -> bool:
        return self.factor_prior(mode).prior.nonnegative

    @cached_property
    def designs(self) -> dict[int, Design]:
        """By mode, for side priors."""
        return {p.modes[0]: p.prior.design for p in self.priors if p.prior.design}

    @cached_property
    def couplings(self) -> dict[int, Coupling]:
        """By mode, for priors under which its rows depend on each other."""
        return {p.modes[0]: p.prior.coupling for p in self.priors if p.prior.coupling}

    def moves_by_coordinate(self, mode: int) -> bool:
        """Whether its update may. One basis for all rows needs a matrix, and a proper prior."""
        numerics, view = self.numerics, self.view
        is_plain = not (numerics.stochastic or self.flat or mode in self.couplings)
        is_matrix = view.is_cp and len(view.shape) == 2
        if not (numerics.by_coordinate and is_matrix and is_plain):
            return False
        sizes = self.rank, view.entry_count / view.shape[mode], view.shape[1 - mode]
        return self.is_general or not joint_is_faster(*sizes)

    @property
    def order(self) -> list[int]:
        """Of the modes' updates. Coupled rows lead, since a warm start's new rows are of time."""
        first = self.couplings if self.view.samples is None else [self.view.samples]
        return sorted(self.modes, key=lambda mode: mode not in first)

    @property
    def scaled_modes(self) -> tuple[int, ...]:
        return self.scales.modes if self.scales else ()

    def has_noise_scales(self, mode: int) -> bool:
        return self.scales is not None and self.scales.noise_only and mode in self.scales.modes

    @property
    def has_large_core(self) -> bool:
        """One that is solved by conjugate gradients, where a draw needs noise for each entry."""
        structure = self.view.structure
        return isinstance(structure, Tucker) and structure.size > self.numerics.max_direct

    @cached_property
    def is_general(self) -> bool:
        """Whether the rows of a mode differ in more than their entries."""
        has_parts = self.view.likelihood or self.scales or self.designs or self.context
        return bool(has_parts or self.numerics.point_modes or self.has_large_core)

    def entries(self, block: RawBlock) -> Entries | NamedEntries:
        view = self.view
        entries = view.standardized(block, self.batches, self.numerics.dtype)
        if not self.is_general:
            return entries
        has_latents = view.likelihood is not None or self.has_large_core
        draws = has_latents and (self.algorithm.samples or self.searches)
        named = NamedEntries(*entries, np.zeros(0, np.int32))
        if draws or self.warmup.algorithm.samples:
            sizes = np.delete(view.shape, block.mode)
            named = named._replace(cell=cell_names(entries.others, sizes))
        if self.context and block.context is not None:
            return named._replace(context=block.context[~block.masked])
        if self.context:
            none = np.full((len(entries.value), len(self.context.levels)), -1, np.int32)
            return named._replace(context=none)
        return named

    @property
    def searches(self) -> bool:
        """Whether it warms up by Gibbs, at first with a third of the data's variance as noise.

        If a tensor's noise falls before its structure is found, the rows overfit and stay so.
        """
        scales_priors = self.scales and not self.scales.noise_only
        is_special = (
            self.nonnegative
            or self.flat
            or self.numerics.stochastic
            or scales_priors
            or self.designs
        )
        is_tensor = len(self.modes) > 2 or not self.view.is_cp
        return is_tensor and self.warmup.sweeps > 0 and (self.algorithm.samples or not is_special)

    @cached_property
    def stages(self) -> Stages:
        warmup, likelihood = self.warmup, self.view.likelihood
        if warmup.regroups and self.algorithm.variational and warmup.sweeps > 1:
            return warmup.sampling_before_vb()
        if self.searches:
            return warmup.searching(GIBBS if likelihood is None or likelihood.has_draws else VB)
        robust = likelihood is not None and likelihood.for_warmup is not likelihood
        return warmup.holding(self.algorithm, robust)

    def phase(self, number: int) -> Phase:
        """A joint mode over the noise and the priors has no use: it fits the noise away.

        So a point method learns them during its warm-up, and then holds them.
        """
        during = (phase for phase, last in self.stages.items() if number <= last)
        return next(during, Phase(self.algorithm, learn=not self.algorithm.point))

    def changes_basis(self, number: int) -> bool:
        """VB does, from the sums of a sweep of VB."""
        phase = self.phase(number)
        follows_vb = number > 1 and self.phase(number - 1).algorithm.variational
        return phase.algorithm.variational and phase.learn and follows_vb

    def log_likelihood(self, params: Globals) -> float:
        """Its mean under q where there is a q."""
        state = view_state(params)
        noise = state["noise"]
        constant = self.view.cells * (noise["log_mean"] - LOG_2PI) + state.get("log_weights", 0.0)
        constant += self._over_modes(params, "cell_log_scales")
        return float(constant - noise["mean"] * squared_error(params)) / 2

    def log_posterior(self, params: Globals) -> float:
        """⟨ln p(data, rows, intercept)⟩, less the hyperparameters' penalties."""
        state, intercept = view_state(params), self.view.intercept
        total = self.log_likelihood(params) - state["noise"]["penalty"]
        total -= self._over_modes(params, "scale_penalty") + (CORE_PENALTY.get(params) or 0.0)
        if self.view.likelihood:
            total -= self.view.likelihood.state(params)["penalty"]
        if self.context:
            total -= sum(own["penalty"] for own in self.context.states(params))
        if intercept.learned:
            distance = (state["intercept"] - intercept.prior_mean) ** 2
            total -= (LOG_2PI + distance + state["intercept_variance"]) / 2
        for placed in self.priors:
            moments = placed.moments(params, self.width(placed.modes[0]))
            total += placed.prior.log_density(placed.state(params), moments)
        return float(total)

    def elbo(self, params: Globals) -> float:
        log_volume = self._over_modes(params, "log_determinant")
        uncertain = [mode for mode in self.modes if mode not in self.numerics.point_modes]
        dimensions = sum(self.view.shape[mode] * self.unknowns(mode) for mode in uncertain)
        if self.view.intercept.learned:
            log_volume += math.log(view_state(params)["intercept_variance"])
            dimensions += 1
        return self.log_posterior(params) + float(log_volume + dimensions * (1 + LOG_2PI)) / 2

    def _over_modes(self, params: Globals, name: str) -> float:
        return float(sum(sums_slot(mode).of(params).get(name, 0.0) for mode in self.modes))


Parts = TypeVar("Parts", bound=ModelParts)
