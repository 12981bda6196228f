"""Sorting a verb's keyword arguments."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from pmf_dask.engine.cluster import connect
from pmf_dask.errors import unknown_name
from pmf_dask.options import (
    ClusterOptions,
    M,
    validated,
)

if TYPE_CHECKING:
    from distributed import Client


def split_options(
    kind: type[M],
    options: dict[str, Any],
    client: Client | None,
    offered: type[BaseModel] | None = None,
) -> tuple[M, AbstractContextManager[Client]]:
    """A verb's own options, and the cluster that the others describe."""
    known = [*(offered or kind).model_fields, *ClusterOptions.model_fields]
    for name in options:
        if name not in known:
            raise unknown_name("option", name, known)
    own = {name: value for name, value in options.items() if name in kind.model_fields}
    cluster = validated(ClusterOptions, {k: v for k, v in options.items() if k not in own})
    return validated(kind, own), connect(client, **dict(cluster))
