"""Ingest of several views: each as a data set of its own, and then the modes that join them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import Client

from pmf_dask.engine.options import validated
from pmf_dask.errors import InputError, unknown_name
from pmf_dask.ingestion import pipeline
from pmf_dask.ingestion.databases import is_database
from pmf_dask.ingestion.label_names import read_names, write_names
from pmf_dask.ingestion.layout import hints_of, name_problem
from pmf_dask.ingestion.options import IngestOptions
from pmf_dask.ingestion.readers.base import Reader, named_column
from pmf_dask.ingestion.readers.formats import open_reader
from pmf_dask.ingestion.shared_modes import SharedMode, joined, shared_modes
from pmf_dask.ingestion.sources import Source, source_parts
from pmf_dask.storage.arrays import write_array, write_group
from pmf_dask.storage.claims import Claim, discard, holds_another
from pmf_dask.storage.dataset import VIEWS, Dataset, DatasetManifest, DatasetReader, ViewInfo
from pmf_dask.storage.labels import ModeInfo, label_key, write_labels
from pmf_dask.storage.manifest import MANIFEST, header, write_record
from pmf_dask.storage.store import Store
from pmf_dask.storage.views import shared_blocks

MOST_VIEWS = 64
_LONG_COLUMNS = ("sample", "feature", "view", "value")  # of MOFA's table
_BY_MODE = ("forget", "names")  # these name a mode of the whole
_NOT_IN_NAMES = r"[^\w.+-]+"


@dataclass(frozen=True)
class ViewSource:
    source: Source
    options: IngestOptions

    def fetched(self) -> ViewSource:
        """With its layout settled. A view is more often wide than long."""
        source, options = pipeline.fetched(self.source, self.options)
        try:
            pipeline.layout_of(source, options, options.test)
        except InputError as error:
            if options.layout or options.value or options.where:
                raise
            options = options.model_copy(update={"layout": "wide"})
            try:
                pipeline.layout_of(source, options, options.test)
            except InputError as other:
                raise InputError(f"{error} Read as a wide table: {other}") from None
        return ViewSource(source, options)


def views_in(
    source: Source | None, given: Mapping[str, Any], options: IngestOptions
) -> dict[str, ViewSource]:
    """Those that are given, or those of a long table with a column of views, or else none."""
    if given and source is not None:
        raise InputError("--view takes the place of SOURCE. Give that as a view too.")
    if given and options.test:
        raise InputError(
            "--test is of one array. Give it for each view in --config, or use --holdout."
        )
    common = options.model_dump(exclude_defaults=True, exclude=set(_BY_MODE))
    views = {}
    for name, own in (given or _of_long_table(source, options)).items():
        if not name or re.search(_NOT_IN_NAMES, name) or len(name.encode()) > 40:
            raise InputError(
                f"{name[:60]!r} cannot name a view. Use up to 40 letters, digits and _.+-"
            )
        own = own if isinstance(own, dict) and "source" in own else {"source": own}
        more = {key.replace("-", "_"): value for key, value in own.items() if key != "source"}
        for key in more.keys() - IngestOptions.model_fields:
            raise unknown_name("option", key, IngestOptions.model_fields, f"The view {name} takes")
        views[name] = ViewSource(own["source"], validated(IngestOptions, common | more))
    if len(views) > MOST_VIEWS or len(set(map(str.casefold, views))) < len(views):
        raise InputError(f"Give up to {MOST_VIEWS} views, whose names differ in more than case.")
    return views


def _of_long_table(source: Source | None, options: IngestOptions) -> dict[str, Any]:
    if source is None or options.modes or options.where or options.layout not in (None, "long"):
        return {}
    if is_database(source, options.query):
        return {}

    def opened(part: Any) -> Reader:
        return open_reader(part, replace(hints_of(options, _LONG_COLUMNS), must_be_sure=False))

    first, *others = source_parts(source)
    reader = opened(first)
    header_of = {name.strip().casefold() for name in reader.header or ()}
    if reader.extents is not None or not header_of.issuperset(_LONG_COLUMNS):
        return {}
    labels: dict[str, str] = {}
    for own in (reader, *map(opened, others)):
        for batch in own.stream([at] if (at := named_column(own, "view")) is not None else []):
            for label in label_key(batch.columns[0].unique()).to_pylist():
                name = re.sub(_NOT_IN_NAMES, "_", (label or "").strip())[:40]
                if not name or labels.setdefault(name, label) != label or len(labels) > MOST_VIEWS:
                    raise InputError(
                        f"{own.name}: cannot take {label!r} as a view. Give each line one of up to "
                        f"{MOST_VIEWS} views with plain names, or pick the columns with --modes."
                    )
    read = {"source": source, "modes": _LONG_COLUMNS[:2], "value": options.value or "value"}
    return {
        name: read | {"where": f"view={label}", "rename": [f"feature={_feature_mode(name)}"]}
        for name, label in sorted(labels.items())
    }


def _feature_mode(view: str) -> str:
    """Each view has its own features, even if their labels are alike."""
    return f"{view}_feature" if name_problem(view, ["sample"]) else view


def recipe_of(views: Mapping[str, ViewSource], options: IngestOptions) -> dict[str, Any]:
    common = IngestOptions(**options.model_dump(include=set(_BY_MODE)))
    each = {name: pipeline.recipe_of(own.source, own.options) for name, own in views.items()}
    return pipeline.recipe_of(None, common) | {"views": list(map(list, each.items()))}


def ingest(
    views: Mapping[str, ViewSource],
    out: Store,
    options: IngestOptions,
    client: Client,
    overwrite: bool = False,
    join: Callable[[dict[str, DatasetReader]], list[SharedMode]] = shared_modes,
) -> Dataset:
    """`views` are fetched. `options` gives what names a mode of the whole."""
    with Claim(out, "data set", recipe_of(views, options), overwrite).held() as own:
        if own is not None:
            try:
                write_record(
                    own, MANIFEST, _Joining(dict(views), own, options, client, join).build()
                )
            except InputError:
                discard(own)
                raise
    return Dataset(out.url)


@dataclass(frozen=True)
class _Joining:
    views: dict[str, ViewSource]
    out: Store
    options: IngestOptions
    client: Client
    join: Callable[[dict[str, DatasetReader]], list[SharedMode]]

    def build(self) -> DatasetManifest:
        stored = {name: self._ingest(name, []) for name in self.views}
        modes, forgets = self.join(stored), dict[str, list[str]]()
        # Only now is it known what each view calls the mode.
        for name, _, file in (pair.partition("=") for pair in self.options.forget):
            for view, mode in _named(modes, name, "--forget").members:
                forgets.setdefault(view, []).append(
                    f"{stored[view].manifest.modes[mode].name}={file}"
                )
        if forgets:
            names = {member: str(own.name) for own in modes for member in own.members}
            stored |= {view: self._ingest(view, pairs) for view, pairs in forgets.items()}
            modes = joined(
                stored,
                {v: [names[v, m] for m in range(len(own.shape))] for v, own in stored.items()},
            )
        return self._manifest(stored, modes)

    def _ingest(self, name: str, forget: list[str]) -> DatasetReader:
        view, store = self.views[name], self.out / f"{VIEWS}/{list(self.views).index(name)}"
        options = view.options.model_copy(update={"forget": view.options.forget + forget})
        try:
            replaces = holds_another(store, pipeline.recipe_of(view.source, options))
            pipeline.ingest(view.source, store, options, self.client, overwrite=replaces)
        except InputError as error:
            raise InputError(f"The view {name}: {error}") from error
        return DatasetReader.open(store.url)

    def _manifest(
        self, views: dict[str, DatasetReader], modes: list[SharedMode]
    ) -> DatasetManifest:
        infos, degrees, blocks, names = [], [], [], {}
        files = [
            (_named(modes, name, "--names"), file)
            for name, _, file in (pair.partition("=") for pair in self.options.names)
        ]
        for number, own in enumerate(modes):
            members = [(views[view], mode) for view, mode in own.members]
            placed = [(v, m, own.labels.positions(v.labels(m).values())) for v, m in members]
            degree, name = np.zeros(len(own.labels), np.int64), str(own.name)
            for view, mode, positions in placed:
                degree[positions] += view.degree(mode)
            first = members[0][0].manifest.modes[members[0][1]]
            checksum = write_labels(self.out, f"modes/{number}/labels", own.labels, name)
            facts = {"size": len(own.labels), "label_type": own.labels.label_type}
            infos.append(ModeInfo(**dict(first) | facts | {"name": name, "checksum": checksum}))
            degrees.append(write_array(self.out, f"modes/{number}/degree", degree))
            blocks.append(shared_blocks(len(own.labels), placed))
            given = [
                (v.labels(m).values(), pa.array(n.tolist()))
                for v, m in members
                if (n := v.names(m)) is not None
            ]
            given += [read_names(file) for mode, file in files if mode is own]
            if given and (written := write_names(self.out, number, own.labels, given)):
                names[name] = written
            write_group(self.out, f"modes/{number}")
        for group in ("modes", VIEWS, ""):
            write_group(self.out, group)
        places = {member: number for number, own in enumerate(modes) for member in own.members}
        described = [
            ViewInfo(
                name=name,
                modes=[places[name, m] for m in range(len(own.shape))],
                digest=own.manifest.digest(),
            )
            for name, own in views.items()
        ]
        prints = [(own.name, own.modes, views[own.name].manifest.fingerprint) for own in described]
        counts = ("training_entries", "heldout_entries", "masked_cells")
        return DatasetManifest(
            **header("data set"),
            **{key: sum(getattr(own.manifest, key) for own in views.values()) for key in counts},
            modes=infos,
            degree_checksums=degrees,
            value_name="value",
            fingerprint=hashlib.sha256(repr(prints).encode()).hexdigest()[:32],
            absent_weight=1.0,
            values=next(iter(views.values())).manifest.values,
            blocks=blocks,
            heldout_checksums=[],
            notes=[
                f"The views {', '.join(view for view, _ in own.members)} share {own.name}."
                for own in modes
                if len(own.members) > 1
            ],
            absent=None,
            views=described,
            name_checksums=names,
        )


def _named(modes: list[SharedMode], name: str, flag: str) -> SharedMode:
    names = [str(own.name) for own in modes]
    if name.strip() not in names:
        raise InputError(f"{flag}: {unknown_name('mode', name, names)}")
    return modes[names.index(name.strip())]
