"""Ingest: from a source to a data set, which is reused while source and options stay the same."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
from distributed import Client

from pmf_dask.engine.options import validated
from pmf_dask.engine.preflight import check_workers
from pmf_dask.engine.watch import RetryableError, Watch
from pmf_dask.errors import CannotAppendError, InputError
from pmf_dask.ingestion.appending import Appending
from pmf_dask.ingestion.databases import queried
from pmf_dask.ingestion.files import File, Folder
from pmf_dask.ingestion.forgetting import Forgotten
from pmf_dask.ingestion.identity import part_names, source_identity
from pmf_dask.ingestion.layout import Layout, understand
from pmf_dask.ingestion.new_data import read_cells
from pmf_dask.ingestion.options import IngestOptions, one_holdout
from pmf_dask.ingestion.readers.tables import SnapshotReader
from pmf_dask.ingestion.scratch import ScratchError
from pmf_dask.ingestion.sources import Source, source_parts
from pmf_dask.ingestion.stages import Attempt
from pmf_dask.storage.checkpoints import WORK
from pmf_dask.storage.claims import Claim, discard, job_at
from pmf_dask.storage.dataset import Dataset, DatasetManifest, DatasetReader
from pmf_dask.storage.labels import ModeInfo, label_text, one_array
from pmf_dask.storage.manifest import MANIFEST, write_record
from pmf_dask.storage.store import Store

log = logging.getLogger(__name__)

_SOURCES = "sources.json"  # the names of the parts that a data set holds
_NEED_ALL = ("min_entries", "replicates", "holdout_last")  # of the entries at once
_OF_ONE_CALL = {"test", "forget", "names", "query", "table_version"}


def ingest(
    source: Source,
    out: Store,
    options: IngestOptions,
    client: Client,
    *,
    test: Source | None = None,
    overwrite: bool = False,
    block_work: int | None = None,
    earlier: DatasetReader | None = None,
) -> Dataset:
    """Store `source` as a data set at `out`, or return the one that the same call left there.

    If the source has only gained files since `earlier` was made from it, just those are read.
    """
    test = options.test if test is None else test
    if test is not None and len(flags := sorted({*options.holdouts, "--test"})) > 1:
        raise InputError(one_holdout(flags))
    source, options = fetched(source, options)
    layout = layout_of(source, options, test)
    recipe = recipe_of(source, options, test)
    if block_work is not None:
        recipe["block_work"] = block_work

    def attempt(own: Store) -> Attempt:
        parts = source_parts(source)
        if test is not None or not all(isinstance(part, File | Folder) for part in parts):
            return Attempt(client, own, layout)
        if any(getattr(options, name) for name in _NEED_ALL):
            return Attempt(client, own, layout)
        names = part_names(parts, layout.readers)
        own.put(_SOURCES, json.dumps([name for part in names for name in part]).encode())
        if earlier and (gained := _gained(layout, names, recipe, earlier)):
            try:
                return Appending(client, own, gained, earlier)
            except CannotAppendError as error:
                log.info("%s", error)
        return Attempt(client, own, layout)

    return _build(attempt, out, recipe, client, overwrite, block_work)


def append(
    source: Source | None,
    old: DatasetReader,
    out: Store,
    given: dict[str, Any],
    client: Client,
    overwrite: bool = False,
) -> Dataset:
    """`old` and these entries. Options that are not `given` are those of `old`."""
    if any(out.contains(home) or home.contains(out) for home in {old.store, *old.homes()}):
        raise InputError(
            f"--out {out} overlaps {old.store}, or a data set that it needs. Choose another."
        )
    before = _options_of(old)
    options = validated(IngestOptions, before | given)
    for name in (*_NEED_ALL, "test"):
        if getattr(options, name):
            raise CannotAppendError(
                f"--{name.replace('_', '-')} needs all entries at once, so it rules out "
                "--append-to. Ingest everything afresh."
            )
    for name in ("holdout", "holdout_after"):
        if getattr(options, name) != before.get(name):
            raise CannotAppendError(
                f"{old.store} has another --{name.replace('_', '-')}. Leave it out."
            )
    recipe = {"append_to": old.manifest.digest()}
    if source is None:
        layout = layout_of(*_no_entries(old, options))
        recipe |= recipe_of(None, options)
    else:
        source, options = fetched(source, options)
        layout, recipe = layout_of(source, options), recipe | recipe_of(source, options)
    return _build(lambda own: Appending(client, own, layout, old), out, recipe, client, overwrite)


def _build(
    attempt: Callable[[Store], Attempt],
    out: Store,
    recipe: dict[str, Any],
    client: Client,
    overwrite: bool,
    block_work: int | None = None,
) -> Dataset:
    def built(own: Store) -> DatasetManifest:
        work = attempt(own)
        work.check(manifest := work.build(block_work))
        return manifest

    with Claim(out, "data set", recipe, overwrite).held() as own:
        if own is not None:
            watch = Watch(client)
            with suppress(RetryableError):  # a worker that is leaving does no harm
                check_workers(watch, list(watch.workers()), [own])
            try:
                try:
                    manifest = built(own)
                except ScratchError as error:
                    log.warning("%s Starting over.", str(error).partition(". ")[0] + ".")
                    own.delete(WORK)
                    manifest = built(own)
            except InputError:
                discard(own)
                raise
            write_record(own, MANIFEST, manifest)
    return Dataset(out.url)


def fetched(source: Source, options: IngestOptions) -> tuple[Source, IngestOptions]:
    """A database is asked once, and its rows are then the source."""
    return queried(source, options.query), options.model_copy(update={"query": None})


def layout_of(source: Source, options: IngestOptions, test: Source | None = None) -> Layout:
    return understand(source, test, options, forgotten_by(options))


def forgotten_by(options: IngestOptions) -> Forgotten:
    labels: dict[str, list[pa.Array]] = {}
    for name, _, file in (pair.partition("=") for pair in options.forget):
        mode = ModeInfo(name=name, size=0, label_type="string", ordered=False, checksum="")
        tables = read_cells(file, [mode]) if any(own.size for own in source_parts(file)) else ()
        labels.setdefault(name, [pa.array([], pa.string())]).extend(
            label_text(one_array(own[0])) for own in tables
        )
    return Forgotten.of({name: pa.concat_arrays(own) for name, own in labels.items()})


def recipe_of(source: Source, options: IngestOptions, test: Source | None = None) -> dict[str, Any]:
    """What a data set is made from. It changes when the input is rewritten."""
    test = options.test if test is None else test
    # Without defaults, so that an option added later does not set old stores apart.
    recipe = options.model_dump(exclude_defaults=True)
    recipe["source"] = None if source is None else source_identity(source, options.table_version)
    if options.forget:
        recipe["forget"] = forgotten_by(options).digest()
    if options.names:
        pairs = (pair.partition("=") for pair in options.names)
        recipe["names"] = {name: source_identity(file) for name, _, file in pairs}
    return recipe if test is None else recipe | {"test": source_identity(test)}


def _options_of(data: DatasetReader) -> dict[str, Any]:
    recipe = job.recipe if (job := job_at(data.store)) else {}
    return {
        name: recipe[name] for name in (recipe.keys() & IngestOptions.model_fields) - _OF_ONE_CALL
    }


def _gained(
    layout: Layout, names: list[list[str]], recipe: dict[str, Any], earlier: DatasetReader
) -> Layout | None:
    """That of the files which are new, if nothing else has changed."""
    job, stored = job_at(earlier.store), earlier.store.get(_SOURCES)
    free = dict.fromkeys(("source", "table_version"))
    if job is None or stored is None or job.recipe | free != recipe | free:
        return None
    known, pieces = Counter(json.loads(bytes(stored))), []
    for reader, own in zip(layout.readers, names, strict=True):
        new, known = Counter(own) - known, known - Counter(own)
        of_part = [piece for piece in layout.pieces if new and piece.reader is reader]
        if of_part and isinstance(reader, SnapshotReader):
            only = reader.only(set(new))
            of_part = [replace(of_part[0], reader=only, number=n) for n in range(only.pieces())]
        pieces += of_part
    if known:
        return None
    log.info("The source has only gained entries, so they are appended to %s.", earlier.store)
    return replace(layout, pieces=pieces)


def _no_entries(old: DatasetReader, options: IngestOptions) -> tuple[Source, IngestOptions]:
    """An empty table with the data set's columns, and the options that read it alike."""
    manifest = old.manifest
    modes, context = (
        [own.name for own in manifest.modes],
        [f"/{n}" for n in range(len(manifest.context))],
    )
    time = context.pop(0) if context and manifest.context[0].is_time else None
    rule = {"latest": "latest:/latest"}.get(manifest.duplicates or "", manifest.duplicates)
    own = IngestOptions(
        modes=modes,
        value="/value",
        weight=manifest.weight_name and "/weight",
        time=time,
        context=context,
        duplicates=rule,
        ordered=[own.name for own in manifest.modes if own.ordered],
        period=[f"{own.name}={own.period}" for own in manifest.modes if own.period],
        **options.model_dump(include={"transform", "holdout", "holdout_after", "forget", "absent"}),
    )
    names = [*modes, "/value", "/weight", "/latest", *context, *[time] * bool(time)]
    return pa.table(dict.fromkeys(names, pa.array([], pa.int64()))), own
