"""Columns as times: to order repeats by, and to cut into the days, weeks or months of a mode."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pmf_dask.errors import InputError
from pmf_dask.ingestion.values import Place, cast_or_none, first_failure, plain
from pmf_dask.storage.labels import is_text

Days = NDArray[np.datetime64]

_INSTANTS = (pa.timestamp("us"), pa.timestamp("us", "UTC"))
_UNITS = {"day": "D", "month": "M", "year": "Y"}
_A_MONDAY = np.datetime64("1970-01-05")
# From 1973 to 2200. Within these, a Unix time's size tells its unit, and no serial date fits.
_UNIX_SECONDS = (1e8, 7.3e9)


def read_times(column: pa.Array, place: Place) -> NDArray[np.float64]:
    """Numbers that order the rows in time."""
    column = plain(column)
    kinds = _INSTANTS if pa.types.is_temporal(column.type) else (pa.float64(), *_INSTANTS)
    kind = next((kind for kind in kinds if cast_or_none(column[:1], kind) is not None), kinds[0])
    typed = cast_or_none(column, kind)
    if typed is None:
        row = first_failure(column, kind)
    else:
        numbers = typed if kind == pa.float64() else typed.cast(pa.int64())
        times = numbers.to_numpy(zero_copy_only=False).astype(np.float64)
        if np.isfinite(times).all():
            return times
        row = int(np.isfinite(times).argmin())
    raise InputError(
        f"{place(row)}: --duplicates latest cannot order by {column[row].as_py()!r}. Give a "
        "number, or a time written like 2024-01-31 12:00:00."
    )


def period_starts(column: pa.Array, period: str, place: Place) -> pa.Array:
    """The first day of the period that each time lies in. A time with a zone counts in UTC."""
    column = plain(column)
    days = _days(column)
    if (unread := np.isnat(days)).any():
        row = int(unread.argmax())
        raise InputError(
            f"{place(row)}: cannot tell which {period} {str(column[row].as_py())[:60]!r} lies in. "
            "Write times year first, like 2024-01-31 12:00:00, or as Unix times from 1973 on."
        )
    return period_labels(period_numbers(days, period), period)


def period_numbers(days: Days, period: str) -> NDArray[np.int64]:
    """Consecutive periods have consecutive numbers."""
    if period == "week":
        return (days - _A_MONDAY).astype(np.int64) // 7
    return days.astype(f"datetime64[{_UNITS[period]}]").astype(np.int64)


def period_labels(numbers: NDArray[np.int64], period: str) -> pa.Array:
    if period == "week":
        return pa.array(_A_MONDAY + 7 * numbers)
    return pa.array(numbers.astype(f"datetime64[{_UNITS[period]}]").astype("datetime64[D]"))


def _days(column: pa.Array) -> Days:
    """NaT where there is no time."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column.to_numpy(zero_copy_only=False).astype("datetime64[D]")
    for kind in (pa.float64(), *_INSTANTS) if is_text(column.type) else (pa.float64(),):
        if (typed := cast_or_none(column, kind)) is not None:
            return _of_numbers(typed) if kind == pa.float64() else _days(typed)
    if not is_text(column.type):
        return np.full(len(column), np.datetime64("NaT", "D"))
    is_number = pc.match_substring_regex(column, r"^\d+(\.\d*)?$")
    days = _of_numbers(pc.if_else(is_number, column, None).cast(pa.float64()))
    words = pc.if_else(is_number, None, column)
    for spelling in ("ISO8601", "%d %b %Y", "%d-%b-%Y", "%d %b %Y %H:%M:%S", "%d %b %Y %H:%M"):
        if np.isnat(days).any():
            days = np.where(np.isnat(days), _parsed(words.to_pandas(), spelling), days)
    return days


def _of_numbers(column: pa.Array) -> Days:
    """Unix times in seconds or a thousandth part of them, and dates such as 20240131."""
    numbers = column.to_numpy(zero_copy_only=False)
    days = np.full(len(numbers), np.datetime64("NaT", "D"))
    for per_second in (1, 10**3, 10**6, 10**9):
        fits = (numbers >= _UNIX_SECONDS[0] * per_second) & (
            numbers < _UNIX_SECONDS[1] * per_second
        )
        days[fits] = (numbers[fits] // (86_400 * per_second)).astype(np.int64)
    if (dated := (numbers >= 1900_00_00) & (numbers < 2200_00_00)).any():
        days[dated] = _parsed(numbers[dated].astype(np.int64).astype(str), "%Y%m%d")
    return days


def _parsed(text: Any, spelling: str) -> Days:
    import pandas as pd

    times = pd.to_datetime(pd.Series(text), format=spelling, utc=True, errors="coerce")
    return times.dt.tz_localize(None).to_numpy().astype("datetime64[D]")
