"""The verbs of the command line, for Python. Options have the flags' names.

Each imports what it needs when it is called, so that a command waits for no other's libraries.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from pmf_dask.engine.options import USUAL_LINK, ClusterOptions, LinkOptions, M, validated
from pmf_dask.errors import InputError, unknown_name
from pmf_dask.fitting.options import FitOptions
from pmf_dask.ingestion.options import IngestOptions, ViewOptions
from pmf_dask.results.options import (
    EntryOptions,
    EvaluateOptions,
    ExplainOptions,
    RecommendOptions,
    ScoredEntryOptions,
    SimilarOptions,
    TableOptions,
)

if TYPE_CHECKING:
    from distributed import Client

    from pmf_dask.ingestion.new_data import UnknownLabels
    from pmf_dask.ingestion.sources import Source
    from pmf_dask.results.run import Run
    from pmf_dask.storage.dataset import Dataset
    from pmf_dask.storage.run import RunReader
    from pmf_dask.storage.store import Location
    from pmf_dask.storage.table_folders import Table


def ingest(
    source: Source | None,
    out: Location,
    *,
    test: Source | None = None,
    append_to: Location | None = None,
    overwrite: bool = False,
    client: Client | None = None,
    **options: Any,
) -> Dataset:
    """Store files, a table or an array as a data set at `out`.

    With `append_to`, it also has that data set's entries, and `source` may be None.
    In its place, `view` maps names to sources, or to dicts of a "source" and its own options.
    Options: the flags of `pmf-dask ingest`, such as modes, value, layout and holdout; and without
    a client, scheduler, cluster, or workers, threads and memory_limit.
    """
    from pmf_dask.ingestion import pipeline, views
    from pmf_dask.storage.dataset import DatasetReader
    from pmf_dask.storage.store import Store

    named = validated(ViewOptions, _take_options(ViewOptions, options)).view
    if append_to is not None:
        if named:
            raise InputError("--view rules out --append-to. Ingest all views afresh.")
        if test is not None:
            raise InputError("--test rules out --append-to. Give it to `evaluate` instead.")
        given, old = _take_options(IngestOptions, options), DatasetReader.open(append_to)
        with _split_options(_NoOptions, options, client, IngestOptions)[1] as client:
            return pipeline.append(source, old, Store.at(out), given, client, overwrite)
    if source is None and not named:
        raise InputError("There is nothing to ingest. Give a SOURCE.")
    own, cluster = _split_options(IngestOptions, options, client)
    several = {name: view.fetched() for name, view in views.views_in(source, named, own).items()}
    if several and test is not None:
        raise InputError("test is of one array. Give it for each view, or use holdout.")
    with cluster as client:
        if several:
            return views.ingest(several, Store.at(out), own, client, overwrite)
        return pipeline.ingest(source, Store.at(out), own, client, test=test, overwrite=overwrite)


def verify(path: Location, *, client: Client | None = None, **options: Any) -> dict[str, Any]:
    """Read all of a data set or a run. Raises an `InputError` that names whatever is damaged."""
    from pmf_dask.engine.cluster import connect
    from pmf_dask.results import verification
    from pmf_dask.storage.store import Store

    with connect(client, **dict(validated(ClusterOptions, options))) as client:
        return verification.verify(Store.at(path), client)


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
    from pmf_dask.fitting import job
    from pmf_dask.fitting.progress import show_progress
    from pmf_dask.results.basis import keep_basis
    from pmf_dask.results.run import Run
    from pmf_dask.storage.run import RunReader
    from pmf_dask.storage.store import Store
    from pmf_dask.storage.views import open_dataset

    own, cluster = _split_options(FitOptions, options, client)
    with show_progress() as report:
        job.fit(open_dataset(dataset), Store.at(out), own, cluster, report, overwrite)
    if own.init is not None:
        keep_basis(RunReader.open(out), RunReader.open(own.init))
    return Run(out)


def memory_plan(
    dataset: Location, *, link: float = USUAL_LINK, client: Client | None = None, **options: Any
) -> dict[str, Any]:
    """What `fit` with these options would hold and take. Raises if there is no room."""
    from pmf_dask.engine.cluster import embedded_capacities
    from pmf_dask.fitting import job
    from pmf_dask.storage.views import open_dataset

    own, cluster = _split_options(FitOptions, options, client)
    where = validated(ClusterOptions, {k: v for k, v in options.items() if k not in dict(own)})
    data, link = open_dataset(dataset), validated(LinkOptions, {"link": link}).link
    if client or where.scheduler or where.cluster:
        with cluster as client:
            return job.memory_plan(data, own, client, link)
    capacities = embedded_capacities(where.workers, where.threads, where.memory_limit)
    return job.memory_plan(data, own, capacities, link)


class _NoOptions(BaseModel):
    pass


def open_run(run: Location) -> Run:
    """Open a run, or the one that is published in a flow's folder."""
    from pmf_dask.results.run import Run

    return Run(run)


def predict(
    run: Location,
    cells: Source,
    out: Location,
    *,
    level: float = 0.9,
    unknown: str | None = None,
    modes: list[str] | None = None,
    probabilities: bool = False,
    exact_labels: bool = False,
    client: Client | None = None,
    **options: Any,
) -> int:
    """Write predictions to a Parquet or CSV file, and return how many. See `Run.predict`."""
    asked = level, unknown, modes, probabilities
    return write_predictions(run, cells, out, *asked, exact_labels, client, options)[0]


def write_predictions(
    run: Location,
    cells: Source,
    out: Location,
    level: float,
    unknown: str | None,
    modes: list[str] | None,
    probabilities: bool,
    exact_labels: bool,
    client: Client | None,
    options: dict[str, Any],
) -> tuple[int, UnknownLabels]:
    from pmf_dask.engine.cluster import connect
    from pmf_dask.ingestion.new_data import UnknownLabels
    from pmf_dask.results.predict import COLUMNS, predict_tables

    reader, file, count = _view_of(run, options), _table_at(out, COLUMNS, options), UnknownLabels()
    with connect(client, **dict(validated(ClusterOptions, options))) as client:
        tables = predict_tables(reader, cells, level, unknown, modes, client, count, probabilities)
        return file.write(tables, exact_labels), count


def recommend(
    run: Location,
    out: Location,
    *,
    for_: Source | None = None,
    candidates: Source | None = None,
    exact_labels: bool = False,
    client: Client | None = None,
    **options: Any,
) -> int:
    """Write top lists to a Parquet or CSV file, and return its rows. See `Run.recommend`."""
    return write_lists(run, out, for_, candidates, exact_labels, client, options)[0]


def write_lists(
    run: Location,
    out: Location,
    for_: Source | None,
    candidates: Source | None,
    exact_labels: bool,
    client: Client | None,
    options: dict[str, Any],
) -> tuple[int, UnknownLabels]:
    from pmf_dask.ingestion.new_data import UnknownLabels
    from pmf_dask.results import recommend as lists

    reader, count = _view_of(run, options), UnknownLabels()
    file = _table_at(out, lists.COLUMNS, options)
    own, cluster = _split_options(RecommendOptions, options, client)
    with cluster as client:
        tables = lists.recommend_tables(reader, own, for_, candidates, client, count)
        return file.write(tables, exact_labels), count


def similar(
    run: Location,
    out: Location,
    *,
    for_: Source | None = None,
    candidates: Source | None = None,
    exact_labels: bool = False,
    client: Client | None = None,
    **options: Any,
) -> int:
    """Write each row's nearest rows to a table, and return how many. See `Run.similar`."""
    from pmf_dask.results.similar import COLUMNS, similar_tables
    from pmf_dask.storage.run import RunReader

    file, reader = _table_at(out, COLUMNS, options), RunReader.open(run)
    own, cluster = _split_options(SimilarOptions, options, client)
    with cluster as client:
        return file.write(similar_tables(reader, own, for_, candidates, client), exact_labels)


def evaluate(
    run: Location, cells: Source | None = None, *, client: Client | None = None, **options: Any
) -> dict[str, Any]:
    """Score a run on `cells`, or else on its held-out cells. Returns what `--json` prints.

    Options: top, liked, dataset and unknown; those of `ingest` that say how to read a source; and
    those of a cluster.
    """
    from pmf_dask.results import evaluate as scoring

    reader, own = _view_of(run, options), _take_options(EvaluateOptions, options)
    reading, cluster = _split_options(IngestOptions, options, client, ScoredEntryOptions)
    asked = validated(EvaluateOptions, own)
    with cluster as client:
        return scoring.evaluate(reader, cells, asked, reading, client)


def fold_in(
    run: Location,
    entries: Source | None,
    out: Location,
    *,
    mode: str,
    side: dict[str, Source] | None = None,
    merge: bool = False,
    overwrite: bool = False,
    client: Client | None = None,
    **options: Any,
) -> Run:
    """Store at `out` a run whose `mode` has the rows of `entries`, with all else as in `run`.

    With `merge` it has the old rows too. For a run with views, `view` may take the place of
    `entries`, as in `ingest`.
    For a run with features, `side={mode: table}` gives features that the fit's table lacks.
    Options: those of `ingest` that say how to read a source, and those of a cluster.
    """
    from pmf_dask.results import fold_in as folding
    from pmf_dask.results.new_entries import NewEntries
    from pmf_dask.results.run import Run
    from pmf_dask.storage.run import RunReader
    from pmf_dask.storage.store import Store

    named = validated(ViewOptions, _take_options(ViewOptions, options)).view
    own, cluster = _split_options(IngestOptions, options, client, EntryOptions)
    parent, tables = RunReader.open(run), validated(FitOptions, {"side": side or {}}).side
    given = NewEntries.of(parent, entries, named, own)
    folding.fold_in(parent, given, mode, Store.at(out), cluster, overwrite, tables, merge)
    return Run(out)


def outliers(
    run: Location,
    out: Location,
    *,
    top: int | None = None,
    dataset: Location | None = None,
    exact_labels: bool = False,
    client: Client | None = None,
    **options: Any,
) -> int:
    """Write how suspect each training entry is, and return how many. See `Run.outliers`."""
    from pmf_dask.results import outliers as suspects

    reader, file = _view_of(run, options), _table_at(out, suspects.COLUMNS, options)
    _, cluster = _split_options(_NoOptions, options, client)
    with cluster as client:
        return file.write(suspects.outlier_tables(reader, dataset, top, client), exact_labels)


def export(run: Location, out: Location, *, view: str | None = None) -> dict[str, Any]:
    """Write MODE.parquet for each mode in the folder `out`. Returns what `--json` prints."""
    from pmf_dask.results import export as exporting
    from pmf_dask.storage.run import RunReader
    from pmf_dask.storage.store import Store

    return exporting.export(RunReader.open(run).view(view), Store.at(out))


def explain(run: Location, out: Location, **options: Any) -> dict[str, Any]:
    """Write tables and pictures of a run's components in the folder `out`. Options: top, level."""
    from pmf_dask.results import explain as explaining
    from pmf_dask.storage.run import RunReader
    from pmf_dask.storage.store import Store

    own = validated(ExplainOptions, options)
    return explaining.explain(RunReader.open(run), Store.at(out), own)


def report(
    run: Location,
    out: Location,
    *,
    dataset: Location | None = None,
    client: Client | None = None,
    **options: Any,
) -> None:
    """Write one HTML page about a run. `dataset` says where its data set is, if it has moved."""
    from pmf_dask.results.baseline import baseline_rmse
    from pmf_dask.results.entries import dataset_of
    from pmf_dask.results.report.page import PageFile, render
    from pmf_dask.storage.run import RunReader

    _, cluster = _split_options(_NoOptions, options, client)
    reader, file, data, baseline = RunReader.open(run), PageFile(out), None, None
    with suppress(InputError) if dataset is None else nullcontext():
        data = dataset_of(reader, dataset)
    if data and reader.manifest.summary["heldout"]:
        with cluster as client:
            baseline = baseline_rmse(client, reader, data)
    file.write(render(reader, data, baseline))


def run(source: Location | None, out: Location, **options: Any) -> Run:
    """Run the Prefect flow: ingest, fit, check the gates, and publish in the folder `out`.

    Options: the flags of `pmf-dask run`. Returns the fitted run, which a newer publication may
    have kept from being published.
    """
    from pmf_dask.flows import launch
    from pmf_dask.flows.options import RunOptions
    from pmf_dask.results.run import Run

    return Run(launch("" if source is None else source, out, validated(RunOptions, options)))


def publish(run: Location, to: Location) -> dict[str, Any]:
    """Point the `latest.json` of the folder `to` at a run, whatever the gates would say."""
    from pmf_dask.flows.folder import Folder
    from pmf_dask.storage.run import RunReader

    store, folder = RunReader.open(run).store, Folder.at(to)
    if moved := folder.publish(store):
        from pmf_dask.flows.server import announce_publication

        announce_publication(folder.store, moved)
    return {"run": store.url, "folder": folder.store.url, "published": True, "changed": bool(moved)}


def _view_of(run: Location, options: dict[str, Any]) -> RunReader:
    """Takes the view's name out of `options`."""
    from pmf_dask.storage.run import RunReader

    return RunReader.open(run).view(options.pop("view", None))


def _table_at(out: Location, columns: list[str], options: dict[str, Any]) -> Table:
    """Takes its own options out of `options`."""
    from pmf_dask.storage.table_folders import table_at

    own = _take_options(TableOptions, options)
    return table_at(out, columns, **dict(validated(TableOptions, own)))


def _take_options(kind: type[BaseModel], options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in kind.model_fields if name in options}


def _split_options(
    kind: type[M],
    options: dict[str, Any],
    client: Client | None,
    offered: type[BaseModel] | None = None,
) -> tuple[M, AbstractContextManager[Client]]:
    """A verb's own options, and the cluster that the others describe."""
    from pmf_dask.engine.cluster import connect

    known = [*(offered or kind).model_fields, *ClusterOptions.model_fields]
    for name in options:
        if name not in known:
            raise unknown_name("option", name, known)
    own = {name: value for name, value in options.items() if name in kind.model_fields}
    cluster = validated(ClusterOptions, {k: v for k, v in options.items() if k not in own})
    return validated(kind, own), connect(client, **dict(cluster))
