"""The main job: ingest, fit, diagnose, check the gates, publish, score and tidy up."""

import logging
import os
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from pmf_dask import config
from pmf_dask.engine.cluster import LazyCluster
from pmf_dask.errors import InputError, is_passing
from pmf_dask.options import ClusterOptions, RunOptions
from pmf_dask.progress import show_progress
from pmf_dask.publishing import pointer, retention
from pmf_dask.publishing.stages import Stages, check
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.publication import published
from pmf_dask.storage.store import Location, Store

from . import notices

log = logging.getLogger(__name__)


@flow(name="pmf-dask", persist_result=False)
def factorize(source: str, out: str, options: RunOptions | None = None) -> str:
    """Keep data sets and runs under `out`, and point `out/latest.json` at the run that passes.

    Both are named after what they are made from, so a repeat reuses or resumes them.
    """
    options = options or RunOptions()
    patiently: dict[str, Any] = {
        "retries": options.retries,
        "retry_delay_seconds": config.seconds("retry-delay"),
        "retry_condition_fn": _is_worth_another_try,
    }
    with LazyCluster(options.part(ClusterOptions)) as cluster:
        stages = Stages(check(source, out, options), options, cluster)
        data = ingest.with_options(**patiently)(stages, source)
        check_columns(stages, data)
        run = fit.with_options(**patiently)(stages, data)
        baseline = diagnose.with_options(**patiently)(stages, data, run)
        gate.with_options(**patiently)(stages, data, run, baseline)
        is_published = publish.with_options(**patiently)(stages, run)
        if is_published and (options.predict or options.recommend):
            score.with_options(**patiently)(stages, run)
    if is_published and options.keep:
        prune(stages, options.keep)
    return run.url


def launch(source: Location, out: Location, options: RunOptions) -> str:
    """Run the flow in this process, but refuse bad options before waiting for a server."""
    if not isinstance(source, str | os.PathLike):
        raise InputError("The flow reads files. Save the data, or call ingest and fit instead.")
    check(os.fspath(source), os.fspath(out), options)
    return factorize(os.fspath(source), os.fspath(out), options)


def _is_worth_another_try(task: Any, run: Any, state: Any) -> bool:
    if worth := is_passing(state.data):
        log.warning("%s Trying again.", state.data)
    return worth


stage = task(cache_policy=NO_CACHE)


@stage
def ingest(stages: Stages, source: str) -> DatasetReader:
    return stages.ingest(source)


@stage
def check_columns(stages: Stages, data: DatasetReader) -> None:
    stages.check_columns(data)


@stage
def fit(stages: Stages, data: DatasetReader) -> Store:
    with show_progress() as show, notices.progress_artifact(show) as report:
        return stages.fit(data, report)


@stage
def diagnose(stages: Stages, data: DatasetReader, run: Store) -> float | None:
    baseline = stages.diagnose(data, run)
    notices.summary_artifacts(stages.summary(run), baseline)
    return baseline


@stage
def gate(stages: Stages, data: DatasetReader, run: Store, baseline: float | None) -> None:
    stages.gate(data, run, baseline)


@stage
def publish(stages: Stages, run: Store) -> bool:
    if moved := pointer.publish(stages.folder, run, stages.began):
        notices.announce_publication(stages.folder.store, moved)
    return published(stages.folder.store) == run


@stage
def score(stages: Stages, run: Store) -> None:
    if written := stages.score(run):
        notices.announce("scored", stages.folder.store, {"run": run.url} | written)


@stage
def prune(stages: Stages, keep: int) -> None:
    retention.prune(stages.folder, keep, stages.began)
