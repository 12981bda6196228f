"""The conditional of a Tucker core g, whose values have the prior N(0, 1/λ) with λ their number.

The entries give the sums A = Σ d⟨kkᵀ⟩ and b = Σ y⟨k⟩. k is the Kronecker product of an entry's
rows, and d and y are those of the row kernel. Absent zeros add sums over all cells, which come from
the modes' moments.

The core's precision is P = λ + τA. A small core is solved by Cholesky after one pass over the
entries, and a large one by conjugate gradients. Under q its values are independent, with variances
1 / P_kk.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pmf_dask.kernels.latents import Law, draw_latents
from pmf_dask.kernels.layout import Array
from pmf_dask.kernels.random import subkey
from pmf_dask.models import conjugate_gradients as conjugate
from pmf_dask.models.algorithms import Algorithm
from pmf_dask.models.entries import NamedEntries
from pmf_dask.models.inference.latents import Observer
from pmf_dask.models.inference.lift import GaussianLift, lifted, lines_of, portions
from pmf_dask.models.inference.parts import CORE_PENALTY, ModelParts
from pmf_dask.models.priors.base import LOG_2PI, mode_sums
from pmf_dask.models.protocol import EntryStep, Globals, GlobalStep, Rows, Slot, Span, Step, Sums
from pmf_dask.models.structures.tucker import (
    CORE,
    CORE_VARIANCE,
    each_axis_times,
    from_triangles,
    kronecker_sum,
    times_kronecker,
    triangle_of,
    triangle_sizes,
)
from pmf_dask.models.view import view_state

SUMS = "core sums"
_SOLVE = Slot[Globals]("core solve")
_KEY = Slot[int]("core key")  # of the latents, which all passes of a solve share


class Run(NamedTuple):
    """Some rows' entries. The pass's own mode has a line for each row, not for each entry."""

    span: Span
    entries: NamedEntries
    means: list[Array]
    covariances: list[Array] | list[None]
    d: Array
    y: Array


@dataclass(frozen=True)
class CorePass(ABC):
    """Passes with the same observer see the same latents."""

    observer: Observer

    @property
    def model(self) -> ModelParts:
        return self.observer.model

    def block(self, rows: Rows, span: Span, entries: NamedEntries) -> Sums:
        return {SUMS: self.piece(rows, span, entries)}

    def piece(self, rows: Rows, span: Span, entries: NamedEntries) -> Array:
        parts = portions(span, entries, self._lift.at_once)
        each = (self._sums(self._run(rows, *part)) for part in parts)
        return reduce(np.add, each, np.zeros(self.size))

    def from_pieces(self, rows: Rows, span: Span, statistics: Array) -> Sums:
        return {SUMS: statistics}

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def _sums(self, run: Run) -> Array: ...

    @property
    def _lift(self) -> GaussianLift:
        observer = self.observer
        return GaussianLift(
            self.model, observer.mode, observer.params, observer.algorithm.variational
        )

    def _summed(self, run: Run, lines: list[Array], weights: Array) -> Array:
        return kronecker_sum(lines, self.observer.mode, run.entries.indptr, weights).ravel()

    def _run(self, rows: Rows, span: Span, entries: NamedEntries) -> Run:
        lift, (value, weight) = self._lift, entries[2:4]
        if likelihood := self.model.view.likelihood:
            weighed, _ = self.observer.weigh(likelihood, *lifted(lift, rows, span, entries))
            value, weight = weighed.value, weighed.weight
        weight = weight.astype(np.float64) if len(weight) else np.ones(len(value))
        places = list(entries.others.T)
        offset = np.repeat(rows["bias"][span.in_table], np.diff(entries.indptr)).astype(np.float64)
        offset += sum(rows["bias"].take(at) for at in places) + view_state(lift.params)["intercept"]
        places.insert(lift.mode, np.arange(span.first, span.first + span.count))
        means = [lift.means(rows, mode, at) for mode, at in enumerate(places)]
        covariances: list[Array] | list[None] = [None] * len(means)
        if lift.variational:
            pairs = zip(means, places, strict=True)
            covariances = [lines_of(rows, mean, at).covariance for mean, at in pairs]
        d = weight - self.model.view.absent_weight
        y = weight * value - d * offset
        if self.model.scales:
            scale = np.repeat(rows["scale"][span.in_table], np.diff(entries.indptr))
            scale = scale * rows["scale"].take(entries.others).prod(axis=1, dtype=np.float64)
            d, y = scale * d, scale * y
        return Run(span, entries, means, covariances, d, y)


@dataclass(frozen=True)
class WholeSums(CorePass):
    """b, and then A as triangles."""

    values: int

    @property
    def size(self) -> int:
        return self.values

    def _sums(self, run: Run) -> Array:
        triangles = list(map(triangle_of, run.means, run.covariances))
        means = [mean.astype(np.float64) for mean in run.means]
        return np.r_[self._summed(run, means, run.y), self._summed(run, triangles, run.d)]


@dataclass(frozen=True)
class Product(CorePass):
    """A times a vector."""

    vector: Array  # in the core's shape

    @property
    def size(self) -> int:
        return self.vector.size

    def _sums(self, run: Run) -> Array:
        return -self._pull(run, 0.0)

    def _pull(self, run: Run, y: Array | float) -> Array:
        """Σ y⟨k⟩ - A vector."""
        mode, counts = self.observer.mode, np.diff(run.entries.indptr)
        if not self.observer.algorithm.variational:
            others = [*run.means[:mode], *run.means[mode + 1 :]]
            design = self.model.view.structure.design({CORE: self.vector}, mode, others)
            signal = np.einsum("nk,nk->n", design, np.repeat(run.means[mode], counts, 0))
            return self._summed(run, run.means, y - run.d * signal)
        pairs = zip(run.means, run.covariances, strict=True)
        seconds = [covariance + mean[:, :, None] * mean[:, None] for mean, covariance in pairs]
        seconds[mode] = np.repeat(seconds[mode], counts, 0)
        each = each_axis_times(self.vector.astype(seconds[0].dtype)[None], seconds)
        product = run.d.astype(each.dtype) @ each.reshape(len(each), -1)
        return (self._summed(run, run.means, y) if isinstance(y, np.ndarray) else y) - product


@dataclass(frozen=True)
class Gradient(Product):
    """b less A times a vector, and then for VB the diagonal of A.

    For a draw, b has noise whose covariance is A / τ.
    """

    @property
    def size(self) -> int:
        return self.vector.size * (1 + (self.observer.algorithm.variational))

    def _sums(self, run: Run) -> Array:
        observer, entries = self.observer, run.entries
        if observer.algorithm.samples:
            key, at = subkey(observer.key, CORE), run.span.position
            normals = draw_latents(Law.NORMAL, run.d, key, at, entries.indptr, entries.cell)
            noise = view_state(observer.params)["noise"]["mean"]
            return self._pull(run, run.y + np.sqrt(run.d / noise) * normals)
        if not observer.algorithm.variational:
            return self._pull(run, run.y)
        pairs = zip(run.means, run.covariances, strict=True)
        squares = [
            mean**2 + np.einsum("nkk->nk", np.asarray(covariance)) for mean, covariance in pairs
        ]
        return np.r_[self._pull(run, run.y), self._summed(run, squares, run.d)]


@dataclass(frozen=True)
class CoreUpdate:
    model: ModelParts
    algorithm: Algorithm

    @property
    def mode(self) -> int:
        """Whose blocks are read. The fewer its rows, the larger the matrix products."""
        return int(np.argmin(self.model.view.shape))

    @property
    def size(self) -> int:
        return math.prod(self.model.view.structure.ranks)

    def observer(self, params: Globals, key: np.uint64) -> Observer:
        return Observer(self.model, self.mode, self.algorithm, params, key)

    def moved(self, params: Globals, change: Array, pulls: Array, diagonal: Array) -> Globals:
        """`pulls` is b - Ag, summed over the old core and the new, and `diagonal` is that of A."""
        core, noise = params[CORE], view_state(params)["noise"]["mean"]
        variance = None
        squares = view_state(params)["squared_error"] - np.vdot(change, pulls)
        if self.algorithm.variational:
            variance = 1 / (self.size + noise * diagonal.reshape(core.shape))
            squares += np.vdot(diagonal, variance - params.get(CORE_VARIANCE, 0.0))
        new = with_core(params, core + change.reshape(core.shape), variance)
        return new | {"squared_error": squares}

    def all_cells(self, params: Globals) -> tuple[Array, list[Array]]:
        """What absent zeros add to b, and the factors of the Kronecker product they add to A."""
        modes = [mode_sums(params, mode) for mode in self.model.modes]
        firsts = [sums["first"][:-1] for sums in modes]
        linear = view_state(params)["intercept"] * reduce(np.kron, firsts)
        for mode, sums in enumerate(modes):
            linear += reduce(
                np.kron, [*firsts[:mode], sums["second"][-1, :-1], *firsts[mode + 1 :]]
            )
        return -linear, [sums["second"][:-1, :-1] for sums in modes]


@dataclass(frozen=True)
class DirectUpdate(CoreUpdate):
    with_gram: Callable[[Globals, Array, np.random.Generator], Globals] | None = None  # comes after

    @property
    def steps(self) -> list[Step]:
        return [EntryStep(self.mode, self.prepare, self.finish, writes=False)]

    @property
    def sums_size(self) -> int:
        return self.size + math.prod(triangle_sizes(self.model.view.structure.ranks))

    def prepare(self, params: Globals, key: np.uint64) -> CorePass:
        return WholeSums(self.observer(params, key), self.sums_size)

    def system(self, params: Globals, sums: Sums) -> tuple[Array, Array]:
        """A and b."""
        ranks, (linear, triangles) = (
            self.model.view.structure.ranks,
            np.split(sums[SUMS], [self.size]),
        )
        gram = from_triangles(triangles.reshape(triangle_sizes(ranks)), ranks)
        if not self.model.view.absent_weight:
            return gram, linear
        more, seconds = self.all_cells(params)
        return gram + reduce(np.kron, seconds), linear + more

    def finish(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        (gram, linear), old = self.system(params, sums), params[CORE].ravel()
        noise, pull = view_state(params)["noise"]["mean"], linear - gram @ old
        root = np.linalg.cholesky(noise * gram + self.size * np.eye(self.size))
        whitened = linalg.solve_triangular(root, noise * pull - self.size * old, lower=True)
        if self.algorithm.samples:
            relaxation = self.model.numerics.relaxation
            whitened *= 1 - relaxation
            whitened += math.sqrt(1 - relaxation**2) * rng.standard_normal(self.size)
        change = linalg.solve_triangular(root, whitened, lower=True, trans="T")
        params = self.moved(params, change, 2 * pull - gram @ change, np.diag(gram))
        return self.with_gram(params, gram, rng) if self.with_gram else params


@dataclass(frozen=True)
class IterativeUpdate(CoreUpdate):
    """An optimizer gains from every pass, so it makes few. A draw must be solved for."""

    tolerance: float = 1e-2  # of the residual: for a draw, about its error in posterior sds

    @property
    def steps(self) -> list[Step]:
        passes = 60 if self.algorithm.samples else 3
        products = (
            EntryStep(
                self.mode, self._product, partial(self._advance, n == passes - 1), False, _done
            )
            for n in range(passes)
        )
        return [
            GlobalStep(_new_key),
            EntryStep(self.mode, self._gradient, self._begin, False),
            *products,
        ]

    @property
    def sums_size(self) -> int:
        return 2 * self.size

    def _observer(self, params: Globals) -> Observer:
        """The core stays as it was until the solve ends, and so do the latents."""
        return self.observer(params, np.uint64(_KEY.of(params)))

    def _gradient(self, params: Globals, key: np.uint64) -> CorePass:
        return Gradient(self._observer(params), params[CORE])

    def _product(self, params: Globals, key: np.uint64) -> CorePass:
        direction = _SOLVE.of(params)["direction"].reshape(params[CORE].shape)
        return Product(self._observer(params), direction)

    def _begin(self, params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
        (pull, diagonal), core = np.split(sums[SUMS], [self.size]), params[CORE]
        if self.model.view.absent_weight:
            linear, seconds = self.all_cells(params)
            pull = pull + linear - times_kronecker(core, seconds).ravel()
            diagonal = diagonal + reduce(np.kron, map(np.diag, seconds))[: len(diagonal)]
        residual = view_state(params)["noise"]["mean"] * pull - self.size * core.ravel()
        if self.algorithm.samples:
            residual += math.sqrt(self.size) * rng.standard_normal(self.size)
        solve = conjugate.begin(residual[:, None], self._preconditioner(params), self.tolerance)
        kept = {"change": np.zeros(self.size), "pulls": 2 * pull, "diagonal": diagonal}
        return _SOLVE.put(params, solve | kept)

    def _advance(
        self, last: bool, params: Globals, sums: Sums, rng: np.random.Generator
    ) -> Globals:
        solve, product = _SOLVE.of(params), sums[SUMS][:, None]
        direction = solve["direction"]
        if self.model.view.absent_weight:
            product = product + times_kronecker(direction, self.all_cells(params)[1])
        noise = view_state(params)["noise"]["mean"]
        image = noise * product + self.size * direction
        new, change = conjugate.advance(solve, image, self._preconditioner(params))
        moved = (solve["residual"] - new["residual"] - self.size * change) / noise
        new |= {"change": solve["change"] + change[:, 0], "pulls": solve["pulls"] - moved[:, 0]}
        if not (last or conjugate.is_solved(new)):
            return _SOLVE.put(params, new)
        return self.moved(_SOLVE.drop(params), new["change"], new["pulls"], new["diagonal"])

    def _preconditioner(self, params: Globals) -> conjugate.Preconditioner:
        """The inverse of P, were the entries' weight spread evenly over all cells."""
        density = view_state(params)["total_weight"] / math.prod(self.model.view.shape)
        values, vectors = zip(*map(np.linalg.eigh, self.all_cells(params)[1]), strict=True)
        noise = view_state(params)["noise"]["mean"]
        spectrum = self.size + noise * density * np.abs(reduce(np.kron, values))

        def precondition(residual: Array) -> Array:
            scaled = times_kronecker(residual, vectors) / spectrum[:, None]
            return times_kronecker(scaled, [own.T for own in vectors])

        return precondition


def core_update(model: ModelParts, algorithm: Algorithm) -> DirectUpdate | IterativeUpdate:
    return (IterativeUpdate if model.has_large_core else DirectUpdate)(model, algorithm)


def with_core(params: Globals, core: Array, variance: Array | None) -> Globals:
    """And with its penalty."""
    precision = core.size
    penalty = precision * np.vdot(core, core) + core.size * (LOG_2PI - math.log(precision))
    params = {name: value for name, value in params.items() if name != CORE_VARIANCE}
    if variance is not None:
        penalty += np.sum(precision * variance - np.log(variance) - 1 - LOG_2PI)
        params[CORE_VARIANCE] = variance
    return CORE_PENALTY.put(params | {CORE: core}, penalty / 2)


def _new_key(params: Globals, rng: np.random.Generator) -> Globals:
    return _KEY.put(params, int(rng.integers(2**53)))


def _done(params: Globals) -> bool:
    return _SOLVE.get(params) is None
