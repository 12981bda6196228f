"""A finished run, as users hold it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pmf_dask.results.predict import predict_tables
from pmf_dask.storage.arrays import zarr_store
from pmf_dask.storage.run import RunReader
from pmf_dask.storage.store import Location

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from distributed import Client

    from pmf_dask.ingestion.sources import Source


class Run:
    """A fitted model. `fit` and `open_run` return one; it needs no data set to predict."""

    def __init__(self, location: Location) -> None:
        self._reader = RunReader.open(location)

    def __fspath__(self) -> str:
        return self._reader.store.url

    def __repr__(self) -> str:
        facts = "{model} by {method}, rank {rank}, {verdict}".format_map(self.summary())
        return f"<Run {self._reader.store}: {facts}>"

    def summary(self) -> dict[str, Any]:
        """What `pmf-dask info --json` prints."""
        store, manifest = self._reader.store, self._reader.manifest
        places = {"run": store.url, "dataset": store.follow(manifest.dataset).url}
        summary: dict[str, Any] = places | copy.deepcopy(manifest.summary)
        for origin in filter(None, map(summary.get, ("init", "fold_in"))):
            origin["run"] = store.follow(origin["run"]).url
        return summary

    def predict(
        self,
        cells: Source,
        *,
        level: float = 0.9,
        unknown: str = "prior",
        modes: list[str] | None = None,
        client: Client | None = None,
    ) -> pd.DataFrame:
        """Predictions with intervals, in the order of `cells`: a DataFrame, or files.

        `unknown` says what a label unseen in training gets: the prior's prediction, "drop" or
        "error". `modes` names the columns of `cells`, if they are not named after the modes.
        """
        tables = predict_tables(self._reader, cells, level, unknown, modes, client)
        return pa.concat_tables(tables).to_pandas()

    def to_datatree(self) -> xr.DataTree:
        """The stored posterior, traces, factors and diagnostics. Arrays are read when used."""
        import xarray as xr

        return xr.open_datatree(zarr_store(self._reader.store), engine="zarr")  # type: ignore[arg-type]
