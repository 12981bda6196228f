"""One attempt at an ingest, in stages of Dask tasks that meet in the store.

scan -> merge labels -> place -> drop rare rows -> combine repeats and replicates -> hold out
-> plan -> scatter -> write blocks
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from distributed import Client, Future

from pmf_dask.engine.preflight import build
from pmf_dask.engine.tasks import Failure, unwrap
from pmf_dask.errors import InputError
from pmf_dask.ingestion.duplicates import (
    combine_bucket,
    number_by_content,
    split_by_cell,
    sum_bucket,
    write_replicates,
)
from pmf_dask.ingestion.entries import (
    Bucket,
    CellError,
    Pile,
    Piles,
    Tally,
    buckets_of,
    entry_type,
    find_cell,
)
from pmf_dask.ingestion.holdout import hold_out_last, split_by_row
from pmf_dask.ingestion.journal import Journal
from pmf_dask.ingestion.label_names import Names, write_names
from pmf_dask.ingestion.label_ranges import vocabulary_in_ranges
from pmf_dask.ingestion.labels import ModeTotals, Vocabulary, build_vocabulary, place_chunk
from pmf_dask.ingestion.layout import Layout
from pmf_dask.ingestion.new_data import UnknownLabels
from pmf_dask.ingestion.options import MAX_ROWS, TASK_ENTRIES
from pmf_dask.ingestion.partitioning import (
    AbsentSearch,
    BlockJob,
    HeldOutPart,
    ModePlan,
    Moments,
    Span,
    count_held_out,
    cut_rows,
    draw_candidates,
    plan_mode,
    regroup,
    scatter_pile,
    split_held_out,
    store_counts,
    summarize,
    write_block,
    write_part,
)
from pmf_dask.ingestion.rare_rows import distinct_cells, find_rare, without_rare
from pmf_dask.ingestion.readers.text import OpenQuoteError
from pmf_dask.ingestion.scan import Chunk, scan_notes, scan_piece
from pmf_dask.ingestion.scratch import ScratchError
from pmf_dask.storage.arrays import write_group
from pmf_dask.storage.checkpoints import CHUNK_ROWS, WORK, Packet
from pmf_dask.storage.checks import Part, check_parts, dataset_parts
from pmf_dask.storage.dataset import REPLICATES, BlockInfo, DatasetManifest
from pmf_dask.storage.labels import Labels, read_labels
from pmf_dask.storage.manifest import header
from pmf_dask.storage.store import Store

log = logging.getLogger(__name__)

T = TypeVar("T")

_LARGE = 2**26  # entries
_CHECKS = 64  # arrays that one task reads back
_MOST_PARTS = 2**21  # of a shuffle in one step, each of which is a request


@dataclass(frozen=True)
class Blocks:
    """What writing them has found."""

    infos: list[list[BlockInfo]]
    degree_checksums: list[str]
    moments: list[Moments]
    entry_sum: int
    missing: int


class Attempt:
    """One attempt. The driver holds only counts and offsets; labels and entries stay away."""

    needs_entries = True

    def __init__(self, client: Client, out: Store, layout: Layout, base: str = "") -> None:
        """`base` tells it from other attempts at the same recipe."""
        self.out, self.layout, self.holdout = out, layout, layout.holdout
        name = hashlib.sha256(f"{build()} {base} {len(layout.pieces)}".encode()).hexdigest()[:16]
        self.work, self.resumes = out / f"{WORK}/{name}", name in (out / WORK).children()
        if self.resumes:
            log.info("Resuming the ingest at %s.", out)
        for folder in () if self.resumes else (WORK, "blocks", "heldout"):
            out.delete(folder)
        self._client, self.journal = client, Journal(client, self.work)
        self.notes = list(layout.notes)
        self.skipped: Counter[str] = Counter(layout.reading.skipped)
        self.pieces = layout.pieces
        self.has_test = any(piece.is_test for piece in self.pieces)
        self.drops_rows = any(mode.min_entries for mode in layout.modes)
        try:
            self.chunks = self._scan()
        except OpenQuoteError:  # a file was cut inside a quoted field, so each is read in one go
            self.pieces = [replace(own, number=None) for own in self.pieces if own.number == 0]
            self.work /= "whole"
            self.journal = Journal(client, self.work)
            self.chunks = self._scan()
        self._adopt(self._vocabularies())
        self.replicate_checksums: list[dict[str, str]] = []
        self.replicate_sums: list[int] = []  # what the replicates add to the fingerprint
        if sum(self.shape) > MAX_ROWS:
            raise InputError(
                f"The modes have {sum(self.shape):,} rows in all, and the limit is {MAX_ROWS:,}. "
                "Drop rare labels, or split the data."
            )
        self.notes += [note for mode in self.modes for note in mode.notes]
        self.notes += [
            f"The ordered mode {mode.info.name} holds text: check that it sorts as you mean."
            for mode in self.modes
            if mode.info.ordered and mode.info.label_type == "string"
        ]
        self.keeps_values = layout.duplicates == "error" and not layout.rules.transform
        value = np.float32 if self._fits_float32() else np.float64
        fields = layout.duplicates, layout.weight_name is not None, len(layout.rules.context)
        self.placed = Piles(self.work, entry_type(len(self.labelled), value, *fields))
        sums = Piles(self.work, entry_type(len(layout.modes), np.float64))
        self.piles = sums if layout.replicates else self.placed

    def _vocabularies(self) -> list[Future[Any]]:
        """Labels that are not final, and the names of replicates, are written to scratch."""
        vocabularies = []
        for mode in self.layout.labelled:
            out = self.work if self.drops_rows or mode is self.layout.replicates else self.out
            params: dict[str, Any] = {"chunks": self.chunks, "work": self.work, "out": out}
            vocabularies.append(
                vocabulary_in_ranges(self.journal, mode, **params)
                or self.journal.submit(build_vocabulary, [mode], **params)[0]
            )
        return vocabularies

    def _fits_float32(self) -> bool:
        return self.keeps_values and all(chunk.fits_float32 for chunk in self.chunks)

    def build(self, block_work: int | None) -> DatasetManifest:
        placed = self._place()
        try:
            if self.drops_rows:
                self._drop_rare(placed)
                placed = self._place()
            self.journal.discard("scanned", "labels", "codes")
            if self.layout.replicates:
                tallies = self._sum_replicates(placed)
            elif self.keeps_values and not self.drops_rows:
                tallies = placed
            else:
                tallies = self._combine(placed, self.layout.rules.transform)
            if self.holdout.last:
                tallies = self._hold_out_last(tallies)
            return self._store(tallies, block_work)
        except CellError as error:
            raise InputError(
                f"{' and '.join(self._places(placed, error))} {error.problem}"
            ) from None

    def _scan(self) -> list[Chunk]:
        params: dict[str, Any] = {"work": self.work, "rules": self.layout.rules}
        pieces = list(enumerate(self.pieces))
        # What the caller holds in memory is encoded here, which costs less than sending it.
        scans = [
            self.journal.here(scan_piece, own, **params)
            for own in pieces
            if own[1].reader.in_memory
        ]
        stored = [item for item in pieces if not item[1].reader.in_memory]
        scans += self.journal.run(scan_piece, stored, **params)
        chunks = sorted(itertools.chain(*scans), key=lambda chunk: (chunk.piece, chunk.batch))
        self.notes += scan_notes(self.pieces, chunks, self.layout.rules, self.needs_entries)
        for chunk in chunks:
            self.skipped.update(chunk.skipped)
        return [chunk for chunk in chunks if chunk.rows]

    def _adopt(self, labelled: list[Future[Any]]) -> None:
        """Take these vocabularies: those of the modes, then that of the replicates."""
        order = len(self.layout.modes)
        self.labelled, self.vocabularies = labelled, labelled[:order]
        totals = self.journal.run(_totals, range(len(labelled)), vocabularies=labelled)
        self.modes: list[ModeTotals] = totals[:order]
        self.replicates = totals[order].info.size if self.layout.replicates else 1
        self.shape = [mode.info.size for mode in self.modes]

    def _place(self) -> list[Tally]:
        return self._run(
            place_chunk,
            self.chunks,
            piles=self.placed,
            vocabularies=self.labelled,
            order=len(self.shape),
            holdout=self.holdout,
        )

    def _drop_rare(self, placed: list[Tally]) -> None:
        order, least = len(self.shape), [mode.min_entries for mode in self.layout.modes]
        buckets = self._split_by_cell(placed)
        cells = self._run(
            distinct_cells, buckets, piles=self.placed, order=order, has_test=self.has_test
        )
        (dropped,) = self._run(find_rare, [cells], piles=self.placed, shape=self.shape, least=least)
        self.journal.discard("repeats")
        params = {"vocabularies": self.vocabularies, "work": self.work, "out": self.out}
        kept = self.journal.submit(without_rare, range(order), **params)
        self._adopt(kept + self.labelled[order:])
        self.skipped["entries_of_dropped_rows"] += dropped.entries
        self.notes += [
            f"Dropped {rows:,} row(s) of {mode.name} with fewer than {mode.min_entries} entries."
            for mode, rows in zip(self.layout.modes, dropped.rows, strict=True)
            if rows
        ]

    def _split_by_cell(self, placed: list[Tally]) -> list[Bucket]:
        layout = self.layout
        counts = layout.events and layout.duplicates == "sum" and not layout.weight_name
        split = self._with_labels(
            split_by_cell,
            [tally.pile for tally in placed],
            piles=self.placed,
            buckets=math.ceil(_count(placed) / TASK_ENTRIES),
            counting=counts and self.holdout.after is None,
            has_test=self.has_test,
        )
        self.lines = sum(own.lines for own in split)
        return buckets_of([own.pile for own in split])

    def _combine(self, placed: list[Tally], transform: str | None) -> list[Tally]:
        combined = self._run(
            combine_bucket,
            self._split_by_cell(placed),
            rule=self.layout.duplicates,
            transform=transform,
            by_time=self.holdout.after is not None,
        )
        self._close_repeats(self.lines - _count(combined))
        return combined

    def _hold_out_last(self, tallies: list[Tally]) -> list[Tally]:
        buckets = math.ceil(_count(tallies) / TASK_ENTRIES)
        split = self._run(split_by_row, [tally.pile for tally in tallies], buckets=buckets)
        return self._run(hold_out_last, buckets_of(split), last=self.holdout.last)

    def _close_repeats(self, repeats: int) -> None:
        self.journal.discard("repeats")
        if repeats:
            rule = self.layout.duplicates
            self.notes.append(f"Combined {repeats:,} repeat(s) of a cell, by the rule '{rule}'.")

    def _sum_replicates(self, placed: list[Tally]) -> list[Tally]:
        summed = self._with_labels(
            sum_bucket,
            self._split_by_cell(placed),
            piles=self.placed,
            rule=self.layout.duplicates,
            transform=self.layout.rules.transform,
            replicates=self.replicates,
            sums=self.piles,
        )
        self._close_repeats(self.lines - sum(own.entries for own in summed))
        if self.replicates == 1:
            self.notes.append("--replicates found only one replicate.")
        else:
            numbers, content = number_by_content(summed)
            kept = enumerate(own.kept for own in summed if len(own.kept))
            self.replicate_checksums = self._run(
                write_replicates, kept, piles=self.placed, numbers=numbers, out=self.out
            )
            write_group(self.out, REPLICATES)
            self.replicate_sums = [self.replicates, content]
        self.journal.discard("replicates")
        return [own.sums for own in summed]

    def _hold_out(self, tallies: list[Tally]) -> tuple[list[HeldOutPart], float]:
        """The stored parts, and the weight of an absent cell."""
        held = sum(tally.held_out for tally in tallies)
        if not held:
            if flag := self.holdout.flag:
                self.notes.append(f"{flag} picked no entry, so nothing is held out.")
            return [], 1.0
        search, candidates = None, []
        if fraction := self.holdout.fraction:
            search = AbsentSearch.plan(self.shape, fraction, _count(tallies), held)
            starts = range(0, search.draws, TASK_ENTRIES)
            candidates = self._with_labels(draw_candidates, starts, search=search)
        piles = [tally.pile for tally in tallies if tally.held_out] + candidates
        buckets = self._split_held_out(piles, held + sum(map(len, candidates)))
        drop = self.layout.unknown == "drop"
        parts = self._with_labels(write_part, buckets, out=self.out, drop=drop)
        self._report_unknown(parts)
        return parts, search.weight(sum(len(part.absent) for part in parts)) if search else 1.0

    def _split_held_out(self, piles: list[Pile], cells: int) -> list[Bucket]:
        """By ranges of a very long mode, so that scoring a part reads only some of each draw."""
        count, mode = math.ceil(cells / TASK_ENTRIES), int(np.argmax(self.shape))
        parts = [Span(0, 1, piece, count) for piece in range(count)]
        if count > 1 and self.shape[mode] > TASK_ENTRIES:
            chunks = math.ceil(self.shape[mode] / CHUNK_ROWS)
            counts = self._run(count_held_out, piles, mode=mode, chunks=chunks)
            parts = cut_rows(np.sum(counts, axis=0), TASK_ENTRIES)
        split = self._with_labels(split_held_out, piles, mode=mode, parts=parts)
        return [Bucket(*own) for own in enumerate(b.parts for b in buckets_of(split) if b.parts)]

    def _report_unknown(self, parts: list[HeldOutPart]) -> None:
        count, rule = UnknownLabels(), self.layout.unknown
        for part in parts:
            count.merge(part.unknown)
        count.enforce(rule, "test cell(s)", self._labels)
        if count.unknown_rows:
            fate = " They are left out." if rule == "drop" else ""
            self.notes.append(count.sentence("test cell(s)") + fate)
        if later := sum(part.forecast for part in parts):
            self.notes.append(f"{later:,} test cell(s) are of a time after the source's last.")

    def _labels(self, name: str) -> Labels:
        at = [mode.info.name for mode in self.modes].index(name)
        return read_labels(self.out, f"modes/{at}/labels", self.modes[at].info)

    def _store(self, tallies: list[Tally], block_work: int | None) -> DatasetManifest:
        parts, absent_weight = self._hold_out(tallies)
        stored = [tally.pile for tally in tallies] + [part.absent for part in parts]
        blocks = self._write_blocks([pile for pile in stored if len(pile)], block_work)
        if not blocks.moments:
            raise InputError(
                f"No entry of {self.layout.pieces[0].reader.name} is left to train on: each is "
                "held out or has no value. Check --value, or hold out less."
            )
        checksums, held = [part.checksums for part in parts], sum(part.entries for part in parts)
        return self._manifest(blocks, checksums, held, absent_weight)

    def _write_blocks(self, stored: list[Pile], block_work: int | None) -> Blocks:
        """Large data goes a mode at a time, so that its scattered entries are on disk only once."""
        modes, plans = range(len(self.shape)), self._plan(stored, block_work)
        parts = len(stored) * max(len(plan.spans) for plan in plans)
        together = math.isqrt(parts // len(stored)) if parts > _MOST_PARTS else 1
        is_large, written, totals = sum(map(len, stored)) > _LARGE, [], []
        for some in [[mode] for mode in modes] if is_large else [list(modes)]:
            params: dict[str, Any] = {"plans": plans, "modes": some, "together": together}
            scattered, jobs = self._with_labels(scatter_pile, stored, **params), []
            for mode in some:
                buckets, spans = (
                    buckets_of([own.by_mode[mode] for own in scattered]),
                    plans[mode].spans,
                )
                if together > 1:
                    runs = [run for own in buckets for run in own.divided(TASK_ENTRIES)]
                    buckets = buckets_of(self._with_labels(regroup, runs, mode=mode, spans=spans))
                jobs += [BlockJob(mode, spans[own.number], own) for own in buckets]
            written += self._run(write_block, jobs, out=self.out)
            totals += [(own.entry_sum, own.missing) for own in scattered]
            self.journal.discard("scattered", "regrouped")
        infos = iter(info for info, _ in written)
        return Blocks(
            [[next(infos) for _ in plan.spans] for plan in plans],
            [plan.degree_checksum for plan in plans],
            [own for _, own in written if own],
            *map(sum, zip(*totals, strict=True)),
        )

    def _plan(self, stored: list[Pile], block_work: int | None) -> list[ModePlan]:
        """Where there are many entries for each row, several tasks count them."""
        entries, modes = sum(map(len, stored)), range(len(self.shape))
        tasks = max(min(entries // max(_LARGE, 16 * max(self.shape)), len(stored)), 1)
        jobs = [(mode, stored[task::tasks]) for mode in modes for task in range(1, tasks)]
        counted = iter(self._run(store_counts, jobs, shape=self.shape))
        jobs = [(mode, [next(counted) for _ in range(1, tasks)]) for mode in modes]
        params = {"shape": self.shape, "out": self.out, "block_work": block_work}
        return self._run(plan_mode, jobs, stored=stored[::tasks], **params)

    def check(self, manifest: DatasetManifest) -> None:
        """After a power cut, a task's record may have reached the disk and its arrays not."""
        parts: list[Part | Packet] = list(dataset_parts(manifest)) if self.resumes else []
        batches = [parts[at : at + _CHECKS] for at in range(0, len(parts), _CHECKS)]
        journal = Journal(self._client, self.work / uuid.uuid4().hex)  # so that none is skipped
        for _, problems in journal.run(_check, batches, out=self.out):
            if problems:
                raise ScratchError(problems[0])

    def _manifest(
        self, written: Blocks, parts: list[dict[str, str]], held: int, absent_weight: float
    ) -> DatasetManifest:
        blocks, moments, modes = written.infos, written.moments, range(len(self.shape))
        if missing := written.missing:
            self.notes.append(f"{missing:,} cell(s) have an empty or NaN value: they are missing.")
            self.skipped["empty_values"] = missing
        weighted = self.layout.weight_name is not None
        for group in ("modes", "blocks"):
            for path in (group, *(f"{group}/{mode}" for mode in modes)):
                write_group(self.out, path)
        write_group(self.out, "heldout")
        write_group(self.out, "")
        return DatasetManifest(
            **header("data set"),
            modes=[mode.info for mode in self.modes],
            degree_checksums=written.degree_checksums,
            value_name=self.layout.value_name,
            fingerprint=self._fingerprint(written.entry_sum),
            entry_sum=written.entry_sum % 2**64,
            duplicates=self.layout.duplicates,
            training_entries=sum(block.entries for block in blocks[0]),
            heldout_entries=held,
            masked_cells=sum(block.masked for block in blocks[0]),
            absent_weight=absent_weight,
            values=summarize(moments),
            blocks=blocks,
            heldout_checksums=parts,
            notes=self.notes,
            replicates=self.replicates,
            replicate_checksums=self.replicate_checksums,
            transform=self.layout.rules.transform,
            weight_name=self.layout.weight_name,
            weight_sum=math.fsum(own.weight_sum for own in moments) if weighted else None,
            log_weight_sum=math.fsum(own.log_weight_sum for own in moments) if weighted else None,
            absent=self.layout.absent,
            context=list(self.layout.rules.context),
            name_checksums=self._write_names(),
            reading=self.layout.reading.model_copy(update={"skipped": dict(+self.skipped)}),
        )

    def _given_names(self, mode: int) -> list[Names]:
        return [own] if (own := self.layout.label_names.get(mode)) else []

    def _write_names(self) -> dict[str, str]:
        checksums = {}
        for mode, name in enumerate(own.info.name for own in self.modes):
            if given := self._given_names(mode):
                if checksum := write_names(self.out, mode, self._labels(name), given):
                    checksums[name] = checksum
                else:
                    self.notes.append(f"No name is of any label of {name}, so none is kept.")
        return checksums

    def _fingerprint(self, entry_sum: int) -> str:
        sums = [entry_sum % 2**64, *(mode.label_sum for mode in self.modes), *self.shape]
        sums += self.replicate_sums
        return hashlib.sha256(" ".join(map(str, sums)).encode()).hexdigest()[:32]

    def _places(self, placed: list[Tally], error: CellError) -> list[str]:
        """The first and the last line that hold the cell."""
        piles = [tally.pile for tally in placed]
        found = self._run(find_cell, piles, piles=self.placed, cell=error.cell)
        rows = [(chunk, row) for chunk, own in zip(self.chunks, found, strict=True) for row in own]
        return [self.pieces[own.piece].place(own.batch, row) for own, row in (rows[0], rows[-1])]

    def _run(self, function: Callable[..., T], items: Iterable[Any], **params: Any) -> list[T]:
        return self.journal.run(function, items, **{"piles": self.piles, **params})

    def _with_labels(
        self, function: Callable[..., T], items: Iterable[Any], **params: Any
    ) -> list[T]:
        return self._run(function, items, vocabularies=self.vocabularies, **params)


def _totals(mode: int, vocabularies: list[Vocabulary | Failure]) -> ModeTotals:
    return unwrap(vocabularies[mode]).totals


def _check(parts: list[Part | Packet], out: Store) -> tuple[int, list[str]]:
    return check_parts(out, parts)


def _count(tallies: list[Tally]) -> int:
    return sum(len(tally.pile) for tally in tallies)
