"""A store as Zarr's library sees it, which is how xarray reads a run."""

from __future__ import annotations

import re
from typing import Any

import zarr.abc.store
from zarr.storage import LocalStore, ObjectStore, WrapperStore

from pmf_dask.errors import StoreError
from pmf_dask.storage.store import Store

_CHUNK_KEY = re.compile(r"(^|/)c(/\d+)*$")


class _NoHoles(WrapperStore[Any]):
    """We store every chunk, so one that is absent is lost. Zarr would read it as fill values."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        found = await self._store.get(key, prototype, byte_range)
        if found is None and _CHUNK_KEY.search(key):
            raise StoreError(f"The chunk {key} is missing. Restore it from a copy.")
        return found


def zarr_store(store: Store) -> zarr.abc.store.Store:
    if store.is_local:  # obstore fails where Zarr looks for metadata below a plain file
        return _NoHoles(LocalStore(store.url, read_only=True))
    return _NoHoles(ObjectStore(store.objects(), read_only=True))
