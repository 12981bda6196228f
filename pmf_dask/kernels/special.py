"""Functions of the rows of Gamma models, where SciPy and NumPy would take most of a sweep."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmf_dask.kernels.jit import kernel
from pmf_dask.kernels.layout import Array
from pmf_dask.kernels.vectors import logarithm

_SHIFT = 8  # steps of the recurrence, after which the asymptotic series is good to 1e-13
_LOG_ROOT_2PI = 0.9189385332046728


def digamma_and_log_gamma(x: Array) -> tuple[Array, Array]:
    """For 1e-100 < x < 1e30."""
    x = np.ascontiguousarray(x, np.float64)
    digamma, log_gamma = np.empty((2, *x.shape))
    _digamma_and_log_gamma(x.ravel(), digamma.ravel(), log_gamma.ravel())
    return digamma, log_gamma


@kernel
def _digamma_and_log_gamma(x: Array, digamma: Array, log_gamma: Array) -> None:
    for i in range(len(x)):
        product, slope = x[i], 1.0  # of x (x + 1) ... (x + 7)
        for step in range(1, _SHIFT):
            product, slope = product * (x[i] + step), slope * (x[i] + step) + product
        y = x[i] + _SHIFT
        both = 1 / (y * product)  # one division serves for two
        r, log_y = both * product, logarithm(y)
        s = r * r
        psi = 1 / 240 - s * (1 / 132 - s * (691 / 32760 - s * (1 / 12)))
        psi = s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * psi)))
        gamma = 1 / 1680 - s * (1 / 1188 - s * (691 / 360360))
        gamma = r * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * gamma)))
        digamma[i] = log_y - r / 2 - psi - slope * y * both
        log_gamma[i] = _LOG_ROOT_2PI - y + gamma + (y - 0.5) * log_y - logarithm(product)


def below_largest(logs: Array, least: float, dtype: Any) -> tuple[Array, Array]:
    """Each row less its largest value, and that value, which is taken to be at least `least`."""
    out, largest = np.empty(logs.shape, dtype), np.empty(len(logs))
    _below_largest(np.ascontiguousarray(logs), least, out, largest)
    return out, largest


@kernel
def _below_largest(logs: Array, least: float, out: Array, largest: Array) -> None:
    for row in range(len(logs)):
        top = least
        for k in range(logs.shape[1]):
            top = max(top, logs[row, k])
        for k in range(logs.shape[1]):
            out[row, k] = logs[row, k] - top
        largest[row] = top
