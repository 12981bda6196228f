"""Bayesian low-rank factorization of large sparse matrices and tensors, on Dask."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pmf_dask.errors import FitError, GateError, InputError

if TYPE_CHECKING:
    from pmf_dask.api import (
        Dataset,
        Run,
        export,
        fit,
        fold_in,
        ingest,
        memory_plan,
        open_run,
        outliers,
        predict,
        publish,
        recommend,
        report,
        run,
        select_rank,
        verify,
    )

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


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `pmf-dask --help` does not wait for Dask and Numba."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("pmf_dask.api"), name)


def __dir__() -> list[str]:
    return __all__
