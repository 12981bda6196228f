"""A finished run: a Zarr tree that xarray opens, a manifest of its checksums, and `latest.json`,
which points from a flow's folder to its published run.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmf_dask.errors import InputError, unknown_name
from pmf_dask.names import in_view
from pmf_dask.storage.arrays import (
    StoredArray,
    open_array,
    read_array,
    read_at,
    read_part,
    write_group,
    write_root,
)
from pmf_dask.storage.checkpoints import RunState
from pmf_dask.storage.dataset import ContextColumn
from pmf_dask.storage.labels import Labels, ModeInfo, read_labels
from pmf_dask.storage.manifest import (
    MANIFEST,
    Header,
    Record,
    read_manifest,
    read_record,
    write_record,
)
from pmf_dask.storage.store import Location, Store

POSTERIOR, FACTORS = "posterior", "factors"
GROUPS = (POSTERIOR, "sample_stats", "warmup_sample_stats", FACTORS, "diagnostics")

LATEST = "latest.json"
BASIS = "basis.json"  # added to a finished run, once the run before it is known


class RunManifest(Header):
    modes: list[ModeInfo]
    likelihood: str
    absent: str
    dataset: str  # relative to the run
    sampled: bool  # predictions come from the draws in `posterior`, not from `factors`
    chains: int  # in `posterior`
    draws: int  # per chain
    chunk_draws: int
    chunk_rows: int
    row_names: list[str]  # what each mode has for every row, as in MODE_factors
    mode_names: list[str]  # what each mode has once, as in MODE_prior_mean
    whole_names: list[str]  # what the model has once
    checksums: dict[str, str]  # by array, or by `chunk_key`
    summary: dict[str, Any] = {}
    heldout_detail: dict[str, Any] | None = None  # if the run went on to learn those cells
    value_name: str | None = None
    transform: str | None = None  # of the data set's values
    state: RunState | None = None
    structure: str = "cp"
    ranks: list[int] = []  # of the structure; a run without them is CP
    log_scale: bool = False  # the model is of the values' logarithms
    bounds: tuple[float | None, float | None] = (None, None)  # no prediction lies outside them
    # Learned on unseen cells. They multiply the sd of a new observation, and that of the signal.
    widening: float = 1.0
    signal_widening: float = 1.0
    noise_narrowing: float = 1.0  # the noise gives back what it held of the signal's variance
    signal_intervals: bool = True  # whether `predict` gives them at known cells
    context: list[ContextColumn] = []  # those that have effects
    liked: float | None = None  # the least level that counts as liked, if lists go by that
    log_shift: float = 0.0  # added to the values before their logarithm
    # By name, the fields in which each view differs. Its `modes` are numbers among those above.
    views: dict[str, dict[str, Any]] = {}
    columns: list[str] = []  # what a view's source called its modes

    @property
    def is_point(self) -> bool:
        """Whether the rows are a point estimate, and so say nothing of the signal's uncertainty."""
        return not self.sampled and not {"variance", "covariance"} & {*self.row_names}

    @property
    def draw_groups(self) -> list[tuple[int, int]]:
        """The chain and the first draw of each chunk of draws."""
        starts = range(0, self.draws, self.chunk_draws)
        return [(chain, start) for chain in range(self.chains) for start in starts]


def chunk_key(path: str, *corner: int) -> str:
    """Names a chunk by the index of its first element along the chunked dimensions."""
    return f"{path}@{','.join(map(str, corner))}"


def split_key(key: str) -> tuple[str, tuple[int, ...]]:
    """The inverse of `chunk_key`. An array that is stored whole has no corner."""
    path, is_chunk, corner = key.rpartition("@")
    if is_chunk and corner.replace(",", "").isdigit():  # a mode's name may hold an @ too
        return path, tuple(map(int, corner.split(",")))
    return key, ()


def array_of(key: str) -> str:
    return split_key(key)[0]


def finish_run(store: Store, manifest: RunManifest) -> None:
    for group in GROUPS:
        write_group(store, group)
    keys = ("model", "method", "rank", "absent", "seed", "verdict")
    attributes = {key: manifest.summary[key] for key in keys}
    arrays = sorted(set(map(array_of, manifest.checksums)))
    write_root(store, GROUPS, arrays, attributes | {"format_version": manifest.format_version})
    write_record(store, MANIFEST, manifest)


@dataclass(frozen=True)
class RunReader:
    """The inside of a run. Every read is checked."""

    store: Store
    manifest: RunManifest
    view_name: str | None = None  # if it stands for one view of the run

    @classmethod
    def open(cls, location: Location) -> RunReader:
        """`location` is a run, or a folder in which one is published."""
        store = resolve(Store.at(location))
        return cls(store, read_manifest(store, "run", RunManifest))

    def __reduce__(self) -> tuple[Any, ...]:
        return RunReader, (self.store, self.manifest, self.view_name)  # without what is cached

    def view(self, name: str | None) -> RunReader:
        """One view, as if it were a run of its own. Without a name, the only one."""
        manifest = self.manifest
        if name is not None and name == self.view_name:
            return self
        if name is None and len(manifest.views) > 1:
            raise InputError(
                f"{self.store} has the views {', '.join(manifest.views)}. Name one with --view."
            )
        if (name := name or next(iter(manifest.views), None)) is None:
            return self
        if not manifest.views:
            raise InputError(f"{self.store} has no views. Leave out --view.")
        if name not in manifest.views:
            raise unknown_name("view", name, manifest.views, "The run has")
        own = manifest.views[name]
        modes = [manifest.modes[mode] for mode in own["modes"]]
        summary = manifest.summary | manifest.summary.get("views", {}).get(name, {})
        summary = {key: value for key, value in summary.items() if key != "views"}
        summary |= {"view": name, "shape": [mode.size for mode in modes]}
        changes = own | {"modes": modes, "views": {}, "summary": summary}
        return RunReader(self.store, manifest.model_copy(update=changes), name)

    def by_view(self) -> dict[str | None, RunReader]:
        """A plain run is its own only view, which has no name."""
        return {name: self.view(name) for name in self.manifest.views} or {None: self}

    @property
    def mode_names(self) -> list[str]:
        return [mode.name for mode in self.manifest.modes]

    @cached_property
    def labels(self) -> list[Labels]:
        return [read_labels(self.store, f"{FACTORS}/{m.name}", m) for m in self.manifest.modes]

    def summary(self) -> dict[str, Any]:
        """The stored one, with its paths made whole."""
        store, manifest = self.store, self.manifest
        places = {"run": store.url, "dataset": store.follow(manifest.dataset).url}
        summary: dict[str, Any] = places | copy.deepcopy(manifest.summary)
        for origin in filter(None, map(summary.get, ("init", "fold_in"))):
            origin["run"] = store.follow(origin["run"]).url
        return summary

    def find_mode(self, name: str) -> int:
        """By its name, or by its position from 1."""
        numbers = [str(mode + 1) for mode in range(len(self.mode_names))]
        for spellings in (self.mode_names, numbers):
            if str(name) in spellings:
                return spellings.index(str(name))
        raise unknown_name("mode", str(name), self.mode_names, "The run has")

    def has(self, path: str) -> bool:
        return self._stored(path) in self._arrays

    def row_names(self, mode: int) -> list[str]:
        """Those that the mode has. They differ among the modes of several views."""
        prefix = f"{POSTERIOR if self.manifest.sampled else FACTORS}/{self.mode_names[mode]}_"
        return [name for name in self.manifest.row_names if self.has(prefix + name)]

    def _stored(self, path: str) -> str:
        return own if (own := in_view(path, self.view_name)) in self._arrays else path

    @cached_property
    def _arrays(self) -> set[str]:
        return set(map(array_of, self.manifest.checksums))

    def require_state(self, purpose: str) -> RunState:
        if self.manifest.state is not None:
            return self.manifest.state
        if folded := self.manifest.summary.get("fold_in"):
            origin = self.store.follow(folded["run"])
            cure = f"It was made by fold-in, so give the run that it came from, {origin}."
        else:
            cure = "Fit it again with this release."
        raise InputError(f"{self.store} keeps no state, which {purpose} needs. {cure}")

    def array(self, path: str) -> NDArray[Any]:
        """An array that was stored whole."""
        return read_array(self.store, path := self._stored(path), self.manifest.checksums[path])

    def array_at(self, path: str, positions: NDArray[Any]) -> NDArray[Any]:
        """Of such an array of one dimension."""
        path = self._stored(path)
        return read_at(self.store, path, self.manifest.checksums[path], positions)

    def rows(
        self, path: str, positions: NDArray[Any], draws: tuple[int, int] | None = None
    ) -> NDArray[Any]:
        """The rows at sorted `positions`, as (draws, rows, ...). A summary counts as one draw."""
        if (path := self._stored(path)) not in self._opened:
            self._opened[path] = open_array(self.store, path)
        array, size = self._opened[path], self.manifest.chunk_rows
        leading: tuple[Any, ...] = ()
        count = 1
        if draws is not None:
            count = min(self.manifest.chunk_draws, self.manifest.draws - draws[1])
            leading = (draws[0], slice(draws[1], draws[1] + count))
        out = np.empty((count, len(positions), *array.shape[len(leading) + 1 :]), array.dtype)
        at = 0
        while at < len(positions):
            start = int(positions[at]) // size * size
            end = int(np.searchsorted(positions, start + size))
            key = chunk_key(path, *(draws or ()), start)
            where = (*leading, slice(start, start + size))
            chunk = read_part(self.store, key, array, where, self.manifest.checksums[key])
            chunk = chunk if leading else chunk[None]
            is_whole = np.array_equal(positions[at:end], np.arange(start, start + chunk.shape[1]))
            if is_whole and end - at == len(positions):
                return chunk
            out[:, at:end] = chunk if is_whole else chunk.take(positions[at:end] - start, axis=1)
            at = end
        return out

    @cached_property
    def _opened(self) -> dict[str, StoredArray]:
        return {}


class Publication(Record):
    """Paths are relative to the folder."""

    format_version: int
    run: str
    published_at: datetime
    as_of: datetime | None = None  # when its job began, or when it was published by hand
    ticket: int = 0  # its place in the order of jobs
    report: str | None = None
    earlier: list[str] = []  # published before it, the latest first
    withdrawn: list[str] = []  # replaced by hand, since the flow last published


def publication_in(folder: Store) -> Publication | None:
    return read_record(folder, LATEST, Publication)


def published(folder: Store) -> Store | None:
    pointer = publication_in(folder)
    return None if pointer is None else folder.follow(pointer.run)


def resolve(location: Store) -> Store:
    """The run that is published at `location`, if there is one, or else `location` itself."""
    return published(location) or location
