"""Reading a whole store against its checksums."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pmf_dask.errors import StoreError
from pmf_dask.results.tasks import map_in_order
from pmf_dask.storage.checkpoints import Packet
from pmf_dask.storage.checks import Part, check_parts, dataset_parts
from pmf_dask.storage.dataset import VIEWS
from pmf_dask.storage.manifest import Record, kind_of, read_record
from pmf_dask.storage.run import BASIS, RunReader, resolve, split_key
from pmf_dask.storage.store import Store
from pmf_dask.storage.views import as_stored, by_view, open_dataset

if TYPE_CHECKING:
    from distributed import Client

_PARTS_PER_TASK = 16
_PROBLEMS_SHOWN = 20


def verify(location: Store, client: Client | None) -> dict[str, Any]:
    """Raises a `StoreError` that names all that is damaged."""
    store = resolve(location)
    kind = kind_of(store)
    if kind == "run":
        read_record(store, BASIS, Record)  # which has its own checksum
        manifest = RunReader.open(store.url).manifest
        parts: list[Part | Packet] = [_run_part(*item) for item in manifest.checksums.items()]
        parts += manifest.state.packets() if manifest.state else []
    else:
        data = open_dataset(store.url)
        parts = list(dataset_parts(data.manifest))
        for number, view in enumerate(by_view(data).values() if data.manifest.views else ()):
            own = dataset_parts(as_stored(view).manifest)
            parts += [replace(part, path=f"{VIEWS}/{number}/{part.path}") for part in own]
    batches = [parts[at : at + _PARTS_PER_TASK] for at in range(0, len(parts), _PARTS_PER_TASK)]
    checked = list(map_in_order(client, partial(check_parts, store), batches))
    problems = sorted({problem for _, found in checked for problem in found})
    if len(problems) == 1:
        raise StoreError(problems[0])
    if problems:
        shown = [problem.rpartition(" Restore ")[0] for problem in problems[:_PROBLEMS_SHOWN]]
        raise StoreError(
            f"{len(problems)} objects of {store} are damaged. Restore them from a copy, or make "
            f"the store again with --overwrite. The first {len(shown)}:\n" + "\n".join(shown)
        )
    total = sum(count for count, _ in checked)
    return {"verified": store.url, "kind": kind, "checksums": len(parts), "bytes": total}


def _run_part(key: str, checksum: str) -> Part:
    path, corner = split_key(key)
    return Part(path, checksum, corner)
