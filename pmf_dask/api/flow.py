"""Running the flow, and moving its pointer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pmf_dask.options import (
    RunOptions,
    validated,
)
from pmf_dask.publishing import pointer
from pmf_dask.publishing.folder import Folder
from pmf_dask.run_handle import Run
from pmf_dask.storage.run import RunReader
from pmf_dask.storage.store import Location

if TYPE_CHECKING:
    pass


def run(source: Location, out: Location, **options: Any) -> Run:
    """Run the Prefect flow: ingest, fit, check the gates, and publish in the folder `out`.

    Options: the flags of `pmf-dask run`. Returns the fitted run, which a newer publication may
    have kept from being published.
    """
    from pmf_dask.flows import launch  # Prefect takes seconds to import

    return Run(launch(source, out, validated(RunOptions, options)))


def publish(run: Location, to: Location) -> dict[str, Any]:
    """Point the `latest.json` of the folder `to` at a run, whatever the gates would say."""
    store, folder = RunReader.open(run).store, Folder.at(to)
    if moved := pointer.publish(folder, store):
        from pmf_dask.flows import announce_publication  # Prefect takes seconds to import

        announce_publication(folder.store, moved)
    return {"run": store.url, "folder": folder.store.url, "published": True, "changed": bool(moved)}
