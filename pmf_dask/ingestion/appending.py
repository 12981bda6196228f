"""An append: a data set that names the segments of an old one, and stores only what changed.

Labels keep their positions, and blocks their rows. So a block is its segments, of which a later
one overrules an earlier. Once they are many, all but the oldest are joined. Once the later ones
hold much of the data, or a label is forgotten, everything is written anew.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import Client, Future

from pmf_dask.errors import CannotAppendError, InputError
from pmf_dask.ingestion import segments
from pmf_dask.ingestion.entries import CellError, Pile, Tally, buckets_of, new_entries
from pmf_dask.ingestion.label_names import Names
from pmf_dask.ingestion.layout import Layout
from pmf_dask.ingestion.new_labels import extend_vocabulary
from pmf_dask.ingestion.options import TASK_ENTRIES
from pmf_dask.ingestion.partitioning import MAX_BLOCK_WORK, Span, count_rows, cut_rows
from pmf_dask.ingestion.segments import Resolved, Rules
from pmf_dask.ingestion.stages import Attempt, Blocks
from pmf_dask.storage.dataset import ROW_WORK, DatasetManifest, DatasetReader
from pmf_dask.storage.store import Store

MOST_SEGMENTS = 6  # of a block
_MOST_LATER = 1 / 3  # of the oldest segments' entries
_MOST_NEW = 2**24  # entries, since one task for each mode holds them
_OVERGROWN = 2 * MAX_BLOCK_WORK


class Appending(Attempt):
    needs_entries = False

    def __init__(self, client: Client, out: Store, layout: Layout, old: DatasetReader) -> None:
        _require_alike(layout, old)
        self.old = old
        super().__init__(client, out, layout, old.manifest.digest())

    def _vocabularies(self) -> list[Future[Any]]:
        old, forgotten, empty = self.old, self.layout.forgotten, None
        modes = enumerate(old.manifest.modes)
        self.forgets = any(forgotten.of_mode(m.name, old.labels(n)).any() for n, m in modes)
        if self.forgets:  # a label that loses all its entries goes too
            shares = _shares(len(old.manifest.blocks[0]), old.manifest.training_entries)
            found = self.journal.run(segments.rows_that_stay, shares, old=old, forgotten=forgotten)
            before, after = (
                [np.any(m, 0) for m in zip(*own, strict=True)] for own in zip(*found, strict=True)
            )
            empty = [had & ~has for had, has in zip(before, after, strict=True)]
        params = {"chunks": self.chunks, "work": self.work, "out": self.out, "old": old}
        return self.journal.submit(
            extend_vocabulary,
            self.layout.modes,
            **params,
            forgotten=forgotten,
            empty=empty,
        )

    def _given_names(self, mode: int) -> list[Names]:
        names = self.old.names(mode)
        old = [] if names is None else [(self.old.labels(mode).values(), pa.array(names.tolist()))]
        return old + super()._given_names(mode)

    def _fits_float32(self) -> bool:
        return False

    def build(self, block_work: int | None) -> DatasetManifest:
        layout = self.layout
        placed = self._place() or [
            Tally(self.placed.put("none", new_entries(0, self.placed.dtype)), 0)
        ]
        try:
            combined = placed
            if layout.duplicates != "error" and self.chunks:
                combined = self._combine(placed, transform=None)
            return self._append([tally.pile for tally in combined], block_work)
        except CellError as error:
            places = dict.fromkeys(self._places(placed, error))
            both = " and ".join([*places, str(self.old.store)][:2])
            raise InputError(f"{both} {error.problem}") from None

    def _append(self, new: list[Pile], block_work: int | None) -> DatasetManifest:
        old, count = self.old.manifest, sum(map(len, new))
        (rows,) = self._run(count_rows, [new], shape=self.shape)
        spans = [self._spans(mode, own) for mode, own in enumerate(rows)]
        later = old.later_entries + count
        rewrites = (
            self.forgets
            or later
            > _MOST_LATER * (old.training_entries + old.heldout_entries - old.later_entries)
            or count > _MOST_NEW
            or any(self._is_overgrown(mode, own) for mode, own in enumerate(rows))
        )
        grouped = self._with_labels(segments.group_by_block, new, spans=spans[0])
        buckets, layout = buckets_of(grouped), self.layout
        by_time = self.holdout.after is not None
        resolved = self._with_labels(
            segments.resolve,
            [buckets[own.start : own.stop] for own in _shares(len(buckets), old.training_entries)],
            old=self.old,
            rules=Rules(layout.duplicates, layout.rules.transform, by_time, rewrites),
        )
        if not (moments := [part for own in resolved for part in own.moments]):
            raise InputError(f"No entry of {self.old.store} would be left to train on.")
        total = sum(own.entry_sum for own in resolved)
        total += 0 if rewrites else old.entry_sum or 0
        if rewrites:
            whole = [pile for own in resolved for pile in own.written if len(pile)]
            blocks = replace(self._write_blocks(whole, block_work), entry_sum=total)
        else:
            missing = sum(own.missing for own in resolved)
            blocks = Blocks(*self._write_segments(spans, resolved), moments, total, missing)
        self._note(resolved, count)
        return self._with_held_out(blocks, resolved, later * (not rewrites))

    def _spans(self, mode: int, added: Any) -> list[Span]:
        """The old blocks, and more for the new rows, unless the last one has room for them."""
        infos, size = self.old.manifest.blocks[mode], self.old.shape[mode]
        spans = [Span(own.start, own.stop, own.piece, own.pieces) for own in infos]
        if self.forgets:  # all is cut anew, and the new rows only pass through one more
            return [*spans, Span(size, size + 1)]
        works = [own.entries + own.masked + ROW_WORK * (own.stop - own.start) for own in infos]
        if not len(added := added[size:]):
            return spans
        if infos[-1].pieces == 1 and works[-1] + (added + ROW_WORK).sum() <= max(works) * 1.25:
            return [*spans[:-1], Span(spans[-1].start, size + len(added))]
        more = cut_rows(added, max(*works, TASK_ENTRIES // 16))
        return spans + [replace(own, start=own.start + size, stop=own.stop + size) for own in more]

    def _is_overgrown(self, mode: int, added: Any) -> bool:
        return any(
            own.entries + own.masked + added[own.start : own.stop].sum() / own.pieces > _OVERGROWN
            for own in self.old.manifest.blocks[mode]
        )

    def _write_segments(self, spans: list[list[Span]], resolved: list[Resolved]) -> tuple[Any, Any]:
        most = max(len(own.segments) for mode in self.old.manifest.blocks for own in mode)
        params = {"old": self.old, "resolved": resolved, "out": self.out}
        written = self._with_labels(
            segments.write_segments, enumerate(spans), **params, joins=most >= MOST_SEGMENTS
        )
        return [own.blocks for own in written], [own.degree_checksum for own in written]

    def _note(self, resolved: list[Resolved], count: int) -> None:
        self.notes.append(f"Appended {count:,} cell(s) to {self.old.store.relative_to(self.out)}.")
        if repeats := sum(own.repeats for own in resolved):
            rule = self.layout.duplicates
            self.notes.append(f"{repeats:,} of them were there, and follow the rule '{rule}'.")
        self.skipped["forgotten_entries"] += sum(own.forgotten for own in resolved)

    def _with_held_out(
        self, blocks: Blocks, resolved: list[Resolved], later: int
    ) -> DatasetManifest:
        """Those cells are read from the first mode's blocks, which hold them anyway."""
        old, held = self.old.manifest, sum(count for own in resolved for count in own.held_out)
        absent, fraction = sum(own.absent for own in resolved), self.holdout.fraction
        parts = _shares(len(blocks.infos[0]), held, len(blocks.infos[0])) if held else []
        checksums: list[dict[str, str]] = [{} for _ in parts]
        if any("new_labels" in own for own in old.heldout_checksums):
            params = {"old": self.old, "forgotten": self.layout.forgotten, "out": self.out}
            ((carried, count),) = self.journal.run(
                segments.carry_outside_cells,
                [len(parts)],
                vocabularies=self.vocabularies,
                **params,
            )
            checksums, held = checksums + [carried] * bool(count), held + count
        stored = sum(own.entries + own.masked for own in blocks.infos[0]) - absent
        weight = (fraction or 0) * (math.prod(self.shape) - stored) / max(absent, 1)
        manifest = self._manifest(blocks, checksums, held, max(weight, 1.0) if absent else 1.0)
        changes = {
            "heldout_blocks": [(own.start, own.stop) for own in parts],
            "later_entries": later,
        }
        changes |= {"value_name": old.value_name, "context": old.context}
        return manifest.model_copy(update=changes | {"absent": self.layout.absent or old.absent})


def _shares(blocks: int, entries: int, most: int = 64) -> list[range]:
    tasks = max(min(math.ceil(entries / TASK_ENTRIES), blocks, most), 1)
    return [range(*ends) for ends in pairwise(task * blocks // tasks for task in range(tasks + 1))]


def _require_alike(layout: Layout, data: DatasetReader) -> None:
    old = data.manifest
    pairs = {
        "modes": ([(m.name, m.ordered, m.period) for m in own.modes] for own in (layout, old)),
        "--transform": (layout.rules.transform, old.transform),
        "--weight": (layout.weight_name is None, old.weight_name is None),
        "--time or --context": (
            [c.is_time for c in own] for own in (layout.rules.context, old.context)
        ),
    }
    for name, (ours, theirs) in pairs.items():
        if ours != theirs:
            names = ", ".join(mode.name for mode in old.modes)
            raise CannotAppendError(
                f"The new entries differ from {data.store}, which has the modes {names}, in their "
                f"{name}. Give them the same columns and options, or ingest everything afresh."
            )
