"""Rows as a run's `factors` group summarizes them: means and variances in one basis."""

from __future__ import annotations

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models.protocol import Rows
from pmf_dask.storage.run import FACTORS, RunReader

_MEANS = {"factors": "variance", "bias": "bias_variance", "opposing_factors": "opposing_variance"}


def summary_rows(run: RunReader, mode: int, positions: Array) -> Rows:
    """Those of `_MEANS` that the run has, with their variances. A row of -1 is like the others."""
    distinct, inverse = np.unique(positions, return_inverse=True)
    rows = _read(run, mode, distinct[distinct >= 0])
    if len(distinct) and distinct[0] < 0:
        some = _read(run, mode, np.arange(min(len(run.labels[mode]), run.manifest.chunk_rows)))
        new = {name: lines.mean(axis=0) for name, lines in some.items()}
        new |= {_MEANS[n]: new[_MEANS[n]] + some[n].var(axis=0) for n in _MEANS if n in some}
        rows = {name: np.concatenate([new[name][None], lines]) for name, lines in rows.items()}
    return {name: lines[inverse] for name, lines in rows.items()}


def _read(run: RunReader, mode: int, positions: Array) -> Rows:
    prefix, rows = f"{FACTORS}/{run.mode_names[mode]}_", {}
    for mean, variance in _MEANS.items():
        if mean in run.manifest.row_names:
            rows[mean] = run.rows(prefix + mean, positions)[0]
            rows[variance] = np.zeros_like(rows[mean])  # a point estimate has none
            if run.has(prefix + variance):
                rows[variance] = run.rows(prefix + variance, positions)[0]
    if run.has(prefix + "covariance"):
        rows["variance"] = np.einsum("ikk->ik", run.rows(prefix + "covariance", positions)[0])
    return rows
