"""Transforms of the values. They come after repeats are combined, so events are counted first."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.values import Place


def transformed(values: NDArray[Any], transform: str | None) -> NDArray[Any]:
    """A missing value stays NaN."""
    if transform == "log1p":
        return np.log1p(values)
    if transform == "binarize":
        return np.where(np.isnan(values), np.nan, values > 0)
    return values


def require_domain(values: NDArray[Any], transform: str | None, place: Place) -> None:
    if transform == "log1p" and (negative := values < 0).any():
        row = int(negative.argmax())
        raise InputError(
            f"{place(row)}: the value is {values[row]:g}, and --transform log1p takes none below "
            "0. Correct it, or leave the values as they are."
        )
