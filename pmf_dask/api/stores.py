"""Making a data set, and checking a store."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pmf_dask import verification
from pmf_dask.api.arguments import split_options
from pmf_dask.engine.cluster import connect
from pmf_dask.ingestion import pipeline
from pmf_dask.ingestion.options import IngestOptions
from pmf_dask.options import (
    ClusterOptions,
    validated,
)
from pmf_dask.storage.dataset import Dataset
from pmf_dask.storage.store import Location, Store

if TYPE_CHECKING:
    from distributed import Client

    from pmf_dask.ingestion.sources import Source


def ingest(
    source: Source,
    out: Location,
    *,
    test: Source | None = None,
    overwrite: bool = False,
    client: Client | None = None,
    **options: Any,
) -> Dataset:
    """Store files, a table or an array as a data set at `out`.

    Options: the flags of `pmf-dask ingest`, such as modes, value, layout and holdout; and without
    a client, scheduler, cluster, or workers, threads and memory_limit.
    """
    own, cluster = split_options(IngestOptions, options, client)
    with cluster as client:
        return pipeline.ingest(source, Store.at(out), own, client, test=test, overwrite=overwrite)


def verify(path: Location, *, client: Client | None = None, **options: Any) -> dict[str, Any]:
    """Read all of a data set or a run. Raises an `InputError` that names whatever is damaged."""
    with connect(client, **dict(validated(ClusterOptions, options))) as client:
        return verification.verify(Store.at(path), client)
