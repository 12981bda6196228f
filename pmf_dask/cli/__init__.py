"""The command line: argument parsing and printing, nothing else."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys

from pmf_dask.cli.commands import app
from pmf_dask.errors import FitError, GateError, InputError

# isort: split
# Importing these adds their commands, which are listed in this order.
from pmf_dask.cli import results as results  # isort: skip
from pmf_dask.cli import selection as selection  # isort: skip
from pmf_dask.cli import operations as operations  # isort: skip

_EXIT_CODES: dict[type[Exception], int] = {InputError: 2, GateError: 3, FitError: 1, OSError: 1}


def main() -> None:
    handler = logging.StreamHandler(sys.stderr)
    log = logging.getLogger("pmf_dask")
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
    # Prefect still records its logs. On the console they would repeat ours, with tracebacks.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    # Arrow's allocator would reserve 1 GiB of addresses at once, which fails under `ulimit -v`.
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "64MiB")
    # Imports make half a million lasting objects, which the collector would visit over and over.
    gc.set_threshold(50_000)
    # Leave through the `finally` blocks, which close a cluster that we started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except tuple(_EXIT_CODES) as error:
        if not isinstance(error, GateError):  # `run` has reported it, before its JSON line
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    finally:
        gc.freeze()  # spares Python's exit the same visits
