"""From the signal's posterior mean and variance at a cell to the law of a new observation there.

The signal is given the usual law with those two moments, and the likelihood is averaged over it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from pmf_dask.kernels.layout import Array
from pmf_dask.models import heavy_tails
from pmf_dask.models.counts.beta import MARGIN

COLUMNS = ["mean", "sd", "lower", "upper", "signal_sd", "signal_lower", "signal_upper"]
_LEAST_RATE = 1e-12  # a point estimate can be exactly zero, and then finds a count impossible
_SURE = 1e9  # a Gamma law with a larger shape is taken as a point


@dataclass(frozen=True)
class Signal:
    mean: Array
    variance: Array
    mean_squares: dict[str, Any]  # of each of the model's scalars; by cell where rows differ in it
    views: Sequence[tuple[Array, Array]] = ()  # the mean and variance under each of `views`


class Predictive(ABC):
    mean_is_signal = False

    def views(self, rows: dict[str, Array], prior: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Further rows and priors for a variational run's first mode, if one signal is too few."""
        return []

    def target(self, value: Array) -> Array:
        """What the model predicts of a stored value."""
        return value

    def mean(self, signal: Signal) -> Array:
        """The first of `columns`, which most likelihoods have at no cost."""
        return signal.mean if self.mean_is_signal else self._columns(signal, (0.25, 0.75))[0]

    def columns(self, signal: Signal, level: float) -> dict[str, Array]:
        """Those of `COLUMNS`, with central intervals that hold at least `level` of the mass."""
        return dict(
            zip(COLUMNS, self._columns(signal, (0.5 - level / 2, 0.5 + level / 2)), strict=True)
        )

    @abstractmethod
    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]: ...

    @abstractmethod
    def log_density(self, signal: Signal, value: Array) -> Array: ...


class Normal(Predictive):
    mean_is_signal = True

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        columns = [signal.mean]
        for sd in np.sqrt([self._variance(signal), signal.variance]):
            columns += [sd, *(signal.mean + special.ndtri(tail) * sd for tail in tails)]
        return columns

    def log_density(self, signal: Signal, value: Array) -> Array:
        variance, error = self._variance(signal), self.target(value) - signal.mean
        return -(np.log(2 * np.pi * variance) + error**2 / variance) / 2

    def _variance(self, signal: Signal) -> Array:
        return signal.variance + signal.mean_squares["noise_sd"]

    def surprise(self, signal: Signal, value: Array) -> Array:
        """The residual's size, in units of the noise's scale and the signal's sd together."""
        return np.abs(self.target(value) - signal.mean) / np.sqrt(self._variance(signal))


class HeavyTailed(Normal):
    """`noise_sd` is the noise law's scale, or the sd of the entries that are no outliers."""

    def __init__(self, tails: heavy_tails.NormalMixture) -> None:
        self._tails = tails

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        scalars, unit, variance = self._standardized(signal)
        sd = unit * np.sqrt(self._tails.variance(scalars) + variance)
        width = unit * self._tails.half_width(scalars, variance, tails[0])
        of_signal = super()._columns(signal, tails)[4:]
        return [signal.mean, sd, signal.mean - width, signal.mean + width, *of_signal]

    def log_density(self, signal: Signal, value: Array) -> Array:
        scalars, unit, variance = self._standardized(signal)
        return self._tails.log_density(scalars, variance, (value - signal.mean) / unit) - np.log(
            unit
        )

    def _standardized(self, signal: Signal) -> tuple[heavy_tails.Scalars, Any, Array]:
        scalars = {name: np.sqrt(square) for name, square in signal.mean_squares.items()}
        return scalars, scalars["noise_sd"], signal.variance / signal.mean_squares["noise_sd"]


class Linked(Predictive):
    """1 with the chance link(f), for a normal f. The signal's columns are of that chance."""

    def __init__(self, log_link: Any, slopes: Sequence[tuple[float, float]]) -> None:
        """The link is the mixture of Φ(slope · f) with these (weight, slope)."""
        self._log_link, self._slopes = log_link, slopes

    def mean(self, signal: Signal) -> Array:
        return np.exp(self.log_density(signal, np.array(1)))

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        sd = np.sqrt(signal.variance)
        one, zero = (np.exp(self.log_density(signal, np.array(x))) for x in (1, 0))
        nodes, weights = special.roots_hermitenorm(24)
        variance = sum(
            weight * (np.exp(self._log_link(signal.mean + node * sd)) - one) ** 2
            for node, weight in zip(nodes, weights / weights.sum(), strict=True)
        )
        outcomes = [(zero < tail).astype(float) for tail in tails]
        chances = [np.exp(self._log_link(signal.mean + special.ndtri(t) * sd)) for t in tails]
        spread = np.sqrt(np.minimum(variance, one * zero))
        return [one, np.sqrt(one * zero), *outcomes, spread, *chances]

    def log_density(self, signal: Signal, value: Array) -> Array:
        margin = np.where(value > 0, signal.mean, -signal.mean)
        found = np.full(len(margin), -np.inf)
        for weight, slope in self._slopes:
            own = special.log_ndtr(margin / np.sqrt(slope**-2 + signal.variance))
            found = np.logaddexp(found, np.log(weight) + own)
        return found


def _logistic_slopes() -> list[tuple[float, float]]:
    """A logistic variable is a normal whose sd is twice a Kolmogorov variable."""
    sizes = np.exp(np.arange(-1.2, 1.5, 0.18))
    terms = np.arange(1, 40)[:, None]
    density = ((-1.0) ** (terms - 1) * terms**2 * np.exp(-2 * (terms * sizes) ** 2)).sum(axis=0)
    weights = density * sizes**2
    return list(zip(weights / weights.sum(), 0.5 / sizes, strict=True))


class Preference(Normal):
    """Under confidence weights the model is of whether a cell has a positive entry."""

    def target(self, value: Array) -> Array:
        return np.sign(value)


class NegativeBinomial(Predictive):
    """Poisson, with a Gamma rate."""

    mean_is_signal = True

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        mean, shape = _gamma(signal)
        sd = np.sqrt(mean + signal.variance)
        counts = [self._quantile(mean, shape, sd, tail) for tail in tails]
        return [signal.mean, sd, *counts, np.sqrt(signal.variance), *_rates(mean, shape, tails)]

    def log_density(self, signal: Signal, value: Array) -> Array:
        mean, shape = _gamma(signal)
        poisson = special.xlogy(value, mean) - special.gammaln(value + 1)
        some = np.maximum(value, 1e-300)
        # ln Γ(shape + x) - ln Γ(shape), without cancellation
        rising = np.where(value > 0, special.gammaln(some) - special.betaln(shape, some), 0)
        mixed = rising - value * np.log(shape) - (shape + value) * np.log1p(mean / shape)
        return poisson + np.where(shape < _SURE, mixed, -mean)

    def _quantile(self, mean: Array, shape: Array, sd: Array, tail: float) -> Array:
        """By bisection, between Cantelli's bounds. Most cells of sparse data need none."""
        low = np.maximum(np.ceil(mean - sd * np.sqrt((1 - tail) / tail)) - 1, 0)
        high = np.ceil(mean + sd * np.sqrt(tail / (1 - tail)))
        high[-shape * np.log1p(mean / shape) >= np.log(tail)] = 0
        while len(at := np.flatnonzero(low < high)):
            middle = np.floor((low[at] + high[at]) / 2)
            enough = (
                special.betainc(middle + 1, shape[at], mean[at] / (mean + shape)[at]) <= 1 - tail
            )
            low[at], high[at] = (
                np.where(enough, low[at], middle + 1),
                np.where(enough, middle, high[at]),
            )
        return high


class Bernoulli(Predictive):
    """1 with probability 1 - e^(-f), for a Gamma f. The signal's columns are of that chance."""

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        mean, shape = _gamma(signal)
        log_zero = -shape * np.log1p(mean / shape)
        zero, one = np.exp(log_zero), -np.expm1(log_zero)
        log_square = -shape * np.log1p(2 * mean / shape)
        variance = np.maximum(-np.exp(log_square) * np.expm1(2 * log_zero - log_square), 0)
        outcomes = [(zero < tail).astype(float) for tail in tails]
        chances = [-np.expm1(-rate) for rate in _rates(mean, shape, tails)]
        return [
            one,
            np.sqrt(one * zero),
            *outcomes,
            np.sqrt(np.minimum(variance, one * zero)),
            *chances,
        ]

    def log_density(self, signal: Signal, value: Array) -> Array:
        mean, shape = _gamma(signal)
        log_zero = -shape * np.log1p(mean / shape)
        return np.where(value > 0, np.log(-np.expm1(log_zero)), log_zero)


class Lomax(Predictive):
    """Exponential, with an inverse Gamma mean."""

    mean_is_signal = True

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        shape, scale = self._law(signal)
        values = [scale * np.expm1(-np.log1p(-tail) / shape) for tail in tails]
        means = [scale / special.gammainccinv(shape, tail) for tail in tails]
        sd = np.sqrt(2 * signal.variance + signal.mean**2)
        return [signal.mean, sd, *values, np.sqrt(signal.variance), *means]

    def log_density(self, signal: Signal, value: Array) -> Array:
        shape, scale = self._law(signal)
        return np.log(shape / scale) - (shape + 1) * np.log1p(value / scale)

    def _law(self, signal: Signal) -> tuple[Array, Array]:
        shape = 2 + 1 / np.maximum(signal.variance / signal.mean**2, 1 / _SURE)
        return shape, signal.mean * (shape - 1)


class Beta(Predictive):
    """The signal is α / (α + β), whose variance is taken to first order."""

    def views(self, rows: dict[str, Array], prior: dict[str, Any]) -> list[tuple[Any, Any]]:
        """β, and rows whose signal has the covariance of α and β as its variance."""

        def opposing(arrays: dict[str, Any]) -> dict[str, Any]:
            return {
                name: arrays.get(f"opposing_{name}") for name in arrays if "opposing" not in name
            }

        def shared(arrays: dict[str, Any], mean: str, spread: str) -> dict[str, Any]:
            return {
                mean: np.sqrt(arrays[mean] * opposing(arrays)[mean]),
                spread: 0 * arrays[spread],
            }

        both = shared(rows, "factors", "variance"), shared(prior, "prior_mean", "prior_covariance")
        return [(opposing(rows), opposing(prior)), both]

    def _columns(self, signal: Signal, tails: tuple[float, float]) -> list[Array]:
        mean, *variances = self._moments(signal)
        columns = [mean]
        for variance in variances:
            parameters = _beta_parameters(mean, variance)
            columns += [
                np.sqrt(variance),
                *(special.betaincinv(*parameters, tail) for tail in tails),
            ]
        return columns

    def log_density(self, signal: Signal, value: Array) -> Array:
        a, b = _beta_parameters(*self._moments(signal)[:2])
        x = np.clip(value, MARGIN, 1 - MARGIN)
        return (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - special.betaln(a, b)

    def _moments(self, signal: Signal) -> tuple[Array, Array, Array]:
        """The mean, the variance of an observation, and that of the signal."""
        (beta, beta_variance), (_, covariance) = signal.views
        size = signal.mean + beta
        mean, rest = signal.mean / size, beta / size
        spread = rest**2 * signal.variance + mean**2 * beta_variance - 2 * mean * rest * covariance
        variance = np.clip(spread / size**2, mean * rest / _SURE, mean * rest / 2)
        return mean, variance + (mean * rest - variance) / (size + 1), variance


def _beta_parameters(mean: Array, variance: Array) -> tuple[Array, Array]:
    size = mean * (1 - mean) / variance - 1
    return mean * size, (1 - mean) * size


def _gamma(signal: Signal) -> tuple[Array, Array]:
    """The mean and the shape."""
    mean = np.maximum(signal.mean, _LEAST_RATE)
    return mean, 1 / np.maximum(signal.variance / mean**2, 0.5 / _SURE)


def _rates(mean: Array, shape: Array, tails: tuple[float, float]) -> list[Array]:
    unsure, quantiles = shape < _SURE, [mean.copy(), mean.copy()]
    for quantile, tail in zip(quantiles, tails, strict=True):
        quantile[unsure] *= special.gammaincinv(shape[unsure], tail) / shape[unsure]
    return quantiles


PREDICTIVES: dict[str, Predictive] = {
    "gaussian": Normal(),
    "preference": Preference(),
    "laplace": HeavyTailed(heavy_tails.LaplaceTails()),
    "laplace-gig": HeavyTailed(heavy_tails.LaplaceGigTails()),
    "student": HeavyTailed(heavy_tails.StudentTails()),
    "contaminated": HeavyTailed(heavy_tails.Contamination()),
    "logistic": Linked(special.log_expit, _logistic_slopes()),
    "probit": Linked(special.log_ndtr, [(1.0, 1.0)]),
    "poisson": NegativeBinomial(),
    "bernoulli-poisson": Bernoulli(),
    "exponential": Lomax(),
    "beta": Beta(),
}
