"""`latest.json`: the pointer from a flow's folder to its published run."""

from __future__ import annotations

from datetime import datetime

from pmf_dask.storage.manifest import Record, read_record
from pmf_dask.storage.store import Store

LATEST = "latest.json"


class Publication(Record):
    """Paths are relative to the folder."""

    format_version: int
    run: str
    published_at: datetime
    as_of: datetime | None = None  # when its job began, or when it was published by hand
    report: str | None = None
    earlier: list[str] = []  # published before it, the latest first
    withdrawn: list[str] = []  # replaced by hand, since the flow last published


def publication_in(folder: Store) -> Publication | None:
    return read_record(folder, LATEST, Publication)


def published(folder: Store) -> Store | None:
    pointer = publication_in(folder)
    return None if pointer is None else folder.follow(pointer.run)


def resolve(location: Store) -> Store:
    """The run that is published at `location`, if there is one, or else `location` itself."""
    return published(location) or location
