"""Rank-normalized split R-hat and effective sample sizes (Vehtari et al. 2021, arXiv:1903.08008).

They are ArviZ's figures. But it takes one quantity at a time, and seconds to import, which is
longer than a small fit. Chains here are (quantity, chain, sweep).
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Chains = NDArray[Any]
FEWEST_SWEEPS = 4  # from which R-hat and ESS can be computed at all
_TAILS = (0.05, 0.95)


def measure_mixing(chains: Chains) -> dict[str, NDArray[Any]]:
    """NaN, which passes no threshold, stands for whatever cannot be computed."""
    count, several, sweeps = len(chains), chains.shape[1] > 1, chains.shape[2]
    r_hat, bulk, tail = np.full((3, count), np.nan)
    known = np.isfinite(chains).all(axis=(1, 2)) & (sweeps >= FEWEST_SWEEPS)
    if known.any():
        chains = chains[known]
        halves = np.concatenate([chains[..., : sweeps // 2], chains[..., -(sweeps // 2) :]], 1)
        scores = _normal_scores(halves)
        cuts = np.quantile(chains, _TAILS, axis=(1, 2), keepdims=True)
        with np.errstate(invalid="ignore", divide="ignore"):  # of a constant trace
            bulk[known] = _effective_size(scores)
            tail[known] = np.minimum(*(_effective_size((halves <= cut) * 1.0) for cut in cuts))
            if several:
                folded = abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
                r_hat[known] = np.fmax(_r_hat(scores), _r_hat(_normal_scores(folded)))
    return {"r_hat": r_hat, "ess_bulk": bulk, "ess_tail": tail}


def _normal_scores(chains: Chains) -> Chains:
    """The normal quantile at each value's rank. Equal values share the mean of their ranks."""
    from scipy.special import ndtri  # most commands need no SciPy

    flat = chains.reshape(len(chains), -1)
    order, size = flat.argsort(axis=1), flat.shape[1]
    ordered, is_new = np.take_along_axis(flat, order, 1), np.ones(flat.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_new)
    ties = np.diff(starts, append=flat.size)
    at_half_ranks = ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    ranked = np.repeat(at_half_ranks[2 * (starts % size) + ties - 1], ties)
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, ranked.reshape(flat.shape), 1)
    return scores.reshape(chains.shape)


def _variances(chains: Chains) -> tuple[NDArray[Any], NDArray[Any]]:
    """Within chains, and of all chains pooled."""
    within = chains.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (1 - 1 / chains.shape[2]) + chains.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(chains: Chains) -> NDArray[Any]:
    within, pooled = _variances(chains)
    return np.sqrt(pooled / within)


def _effective_size(chains: Chains) -> NDArray[Any]:
    """By Geyer's rule: add autocorrelations in pairs, for as long as those are positive."""
    sweeps, size, each = chains.shape[2], chains[0].size, np.arange(len(chains))
    length = 1 << (2 * sweeps - 1).bit_length()
    spectrum = np.fft.rfft(chains - chains.mean(axis=2, keepdims=True), length)
    covariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), length) / sweeps
    within, pooled = _variances(chains)
    lags = 2 * max((sweeps - 1) // 2, 1)
    correlation = 1 - (within[:, None] - covariance[:, :lags]) / pooled[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, ::2] + correlation[:, 1::2]
    counts = np.logical_and.accumulate(pairs > 0, axis=1)
    counts[:, -1] = False
    stop = counts.sum(axis=1)
    after = correlation[each, 2 * stop]
    after = np.where(pairs[each, stop] >= 0, after, np.maximum(after, 0))
    time = 2 * np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=counts) - 1 + after
    return np.where(pooled > 0, size / np.maximum(time, 1 / np.log10(size)), size)
