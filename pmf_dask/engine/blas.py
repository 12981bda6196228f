"""Keeping BLAS to one thread, so that it neither competes with ours nor changes a sum's order."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any, cast

from threadpoolctl import ThreadpoolController

from pmf_dask.engine.process_wide import process_wide


@process_wide
def one_blas_thread() -> AbstractContextManager[Any]:
    return cast(AbstractContextManager[Any], _controller().limit(limits=1, user_api="blas"))


@cache
def _controller() -> ThreadpoolController:
    import numpy  # noqa: F401  # the controller sees only libraries that are loaded

    return ThreadpoolController()
