"""Fitting a model, and planning a fit's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pmf_dask import fitting
from pmf_dask.api.arguments import split_options
from pmf_dask.engine.cluster import embedded_capacities
from pmf_dask.options import (
    ClusterOptions,
    FitOptions,
    validated,
)
from pmf_dask.progress import show_progress
from pmf_dask.run_handle import Run
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.store import Location, Store

if TYPE_CHECKING:
    from distributed import Client


def fit(
    dataset: Location,
    out: Location,
    *,
    overwrite: bool = False,
    client: Client | None = None,
    **options: Any,
) -> Run:
    """Fit a model and store the run at `out`. Repeating the call resumes or reuses the run.

    Options: model, method, rank, absent, sweeps, warmup, chains, seed, init, set (a dict); and
    without a client, scheduler, cluster, or workers, threads and memory_limit.
    """
    own, cluster = split_options(FitOptions, options, client)
    with show_progress() as report:
        fitting.fit(DatasetReader.open(dataset), Store.at(out), own, cluster, report, overwrite)
    return Run(out)


def memory_plan(
    dataset: Location, *, client: Client | None = None, **options: Any
) -> dict[str, Any]:
    """The bytes that each worker would hold in `fit` with these options. Raises if it cannot."""
    own, cluster = split_options(FitOptions, options, client)
    where = validated(ClusterOptions, {k: v for k, v in options.items() if k not in dict(own)})
    data = DatasetReader.open(dataset)
    if client or where.scheduler or where.cluster:
        with cluster as client:
            return fitting.memory_plan(data, own, client)
    capacities = embedded_capacities(where.workers, where.threads, where.memory_limit)
    return fitting.memory_plan(data, own, capacities)
