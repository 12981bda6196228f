"""An ingest's stages, whose tasks record their results, so that a repeat skips what is done.

A record is JSON followed by the bytes of its arrays. Unlike a pickle, it cannot name code to run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from distributed import Client, Future

from pmf_dask.engine.allocator import release_freed_memory
from pmf_dask.engine.tasks import in_turn, stage_name, submit, unwrap
from pmf_dask.engine.watch import Watch
from pmf_dask.ingestion.scratch import ScratchError, as_bytes, as_columns, get_sealed, sealed
from pmf_dask.storage.manifest import Record
from pmf_dask.storage.store import Store

T = TypeVar("T")

_WORD = 8
_LARGE = 2**26  # bytes of a result, whose making has left much freed memory
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_OURS = ("pmf_dask.ingestion.", "pmf_dask.storage.")


class Journal:
    """Attempts that share `work` must take the same steps in the same order."""

    def __init__(self, client: Client, work: Store) -> None:
        self._client, self._done, self._steps = client, work / "done", itertools.count()
        self._work = work

    def submit(
        self, function: Callable[..., Any], items: Iterable[Any], **params: Any
    ) -> list[Future[Any]]:
        """A task of `function(item, **params)` for each item. `vocabularies` may hold futures."""
        remote = {name: params.pop(name) for name in ("vocabularies",) if name in params}
        stage, step, futures = stage_name(function.__name__.strip("_")), next(self._steps), []
        for number, item in enumerate(items):
            call = partial(_once, self._done, f"{step}-{number}", partial(function, item, **params))
            futures.append(submit(self._client, partial(in_turn, call), (stage, number), **remote))
        return futures

    def run(self, function: Callable[..., T], items: Iterable[Any], **params: Any) -> list[T]:
        """Raises the first failure, once no task is left that could write after the clean-up."""
        futures = self.submit(function, items, **params)
        try:
            return [unwrap(outcome) for outcome in Watch(self._client).gather(futures)]
        finally:
            for future in futures:
                future.release()

    def here(self, function: Callable[..., T], *arguments: Any, **params: Any) -> T:
        return _once(self._done, str(next(self._steps)), partial(function, *arguments, **params))

    def discard(self, *names: str) -> None:
        """Only once, since a later stage may use the same name."""
        for name in names:
            self.here(self._work.delete, name)


def _once(store: Store, key: str, call: Callable[..., T], **remote: Any) -> T:
    with contextlib.suppress(ScratchError):
        stored = get_sealed(store, key)
        end = _WORD + int.from_bytes(stored[:_WORD], "little")
        return _decoded(json.loads(bytes(stored[_WORD:end])), stored[end:])
    result, buffers = call(**remote), list[Any]()
    text = json.dumps(_encoded(result, buffers)).encode()
    text += b" " * (-len(text) % _WORD)
    store.put(key, *sealed(len(text).to_bytes(_WORD, "little"), text, *buffers))
    if sum(map(len, buffers)) > _LARGE:
        release_freed_memory()
    return result


def _encoded(value: Any, buffers: list[Any]) -> Any:
    """A plain value, or a list of a kind and its content."""

    def stored(content: memoryview) -> list[int]:
        start = sum(map(len, buffers))
        buffers.extend([content, bytes(-len(content) % _WORD)])
        return [start, start + len(content)]

    def each(values: Iterable[Any]) -> list[Any]:
        return [_encoded(own, buffers) for own in values]

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        return ["array", value.dtype.str, value.shape, stored(content)]
    if isinstance(value, pa.Array):
        return ["column", stored(as_bytes({"": value}))]
    if isinstance(value, pa.DataType):
        return ["type", stored(memoryview(pa.schema({"": value}).serialize()).cast("B"))]
    if isinstance(value, dict):
        return ["counter" if kind is Counter else "dict", each(value), each(value.values())]
    if kind.__name__ in _COLLECTIONS:
        return [kind.__name__, each(value)]
    fields = dict(value) if isinstance(value, Record) else vars(value)
    return ["record", kind.__module__, kind.__name__, _encoded(fields, buffers)]


def _decoded(value: Any, stored: memoryview) -> Any:
    def each(values: list[Any]) -> list[Any]:
        return [_decoded(own, stored) for own in values]

    match value:
        case ["array", dtype, shape, ends]:
            return np.frombuffer(stored[slice(*ends)], dtype).reshape(shape)
        case ["column", ends]:
            return as_columns(stored[slice(*ends)])[0]
        case ["type", ends]:
            return pa.ipc.read_schema(pa.py_buffer(stored[slice(*ends)]))[0].type
        case ["dict" | "counter" as name, keys, values]:
            pairs = dict(zip(each(keys), each(values), strict=True))
            return Counter(pairs) if name == "counter" else pairs
        case ["record", module, name, fields]:
            kind: Any = getattr(sys.modules[module], name)
            is_data = dataclasses.is_dataclass(kind) or issubclass(kind, Record)
            if not (is_data and kind.__module__.startswith(_OURS)):
                raise ScratchError(f"{module}.{name} is no result of an ingest.")
            return kind(**_decoded(fields, stored))
        case [name, values]:
            return _COLLECTIONS[name](each(values))
    return value
