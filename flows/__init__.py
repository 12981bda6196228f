"""Prefect flows. Nothing else in pmf-dask imports Prefect."""

from . import quiet as quiet  # must come before Prefect is imported
from .factorize import factorize, launch
from .notices import announce_publication as announce_publication
from .selection import select_rank

__all__ = ["factorize", "launch", "select_rank"]
