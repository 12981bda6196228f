"""Bayesian low-rank factorization of large sparse matrices and tensors, on Dask."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pmf_dask.errors import FitError, GateError, InputError

if TYPE_CHECKING:
    from pmf_dask.api.fits import fit, memory_plan
    from pmf_dask.api.flow import publish, run
    from pmf_dask.api.results import export, fold_in, open_run, outliers, predict, recommend, report
    from pmf_dask.api.stores import ingest, verify
    from pmf_dask.run_handle import Run
    from pmf_dask.selection.search import select_rank
    from pmf_dask.storage.dataset import Dataset

__all__ = [
    "Dataset",
    "FitError",
    "GateError",
    "InputError",
    "Run",
    "export",
    "fit",
    "fold_in",
    "ingest",
    "memory_plan",
    "open_run",
    "outliers",
    "predict",
    "publish",
    "recommend",
    "report",
    "run",
    "select_rank",
    "verify",
]

_HOMES = {
    "api.fits": ("fit", "memory_plan"),
    "api.flow": ("publish", "run"),
    "api.results": ("export", "fold_in", "open_run", "outliers", "predict", "recommend", "report"),
    "api.stores": ("ingest", "verify"),
    "run_handle": ("Run",),
    "selection.search": ("select_rank",),
    "storage.dataset": ("Dataset",),
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a command waits only for the libraries that it needs."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pmf_dask.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
