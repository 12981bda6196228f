"""The shuffle that stores every entry once per mode, in sorted blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from pmf_dask.ingestion.entries import cell_hashes, is_inside, refuse_repeats, sort_by_cell
from pmf_dask.ingestion.hashing import Hashes, hash_entries, spread
from pmf_dask.ingestion.moments import Moments
from pmf_dask.ingestion.partition import Span, cut_rows
from pmf_dask.ingestion.scratch import Bucket, Entries, Pile, Piles, has_weights, pick
from pmf_dask.ingestion.values import narrowed
from pmf_dask.ingestion.vocabulary import Vocabulary
from pmf_dask.storage.arrays import write_array
from pmf_dask.storage.dataset import BlockInfo, Role, StoredBlock, write_arrays
from pmf_dask.storage.store import Store


@dataclass(frozen=True)
class ModePlan:
    spans: list[Span]
    degree_checksum: str


@dataclass(frozen=True)
class Scattered:
    by_mode: list[Pile]
    entry_sum: int  # of the entries' hashes, for the fingerprint
    missing: int


@dataclass(frozen=True)
class BlockJob:
    mode: int
    span: Span
    bucket: Bucket


def plan_mode(
    mode: int,
    stored: Sequence[Pile],
    piles: Piles,
    shape: Sequence[int],
    out: Store,
    block_work: int | None,
) -> ModePlan:
    """Count each row's cells, store its degree, and cut the rows into blocks."""
    cells, masked = np.zeros((2, shape[mode]), np.int64)
    for pile in stored:
        entries = piles.get(pile)
        if entries["role"].any():
            entries = pick(entries, is_inside(entries, shape))
        rows = entries["index"][:, mode].astype(np.intp)
        np.add.at(cells, rows, 1)
        np.add.at(masked, rows[_stored_roles(entries) != Role.TRAINING], 1)
    checksum = write_array(out, f"modes/{mode}/degree", cells - masked)
    return ModePlan(cut_rows(cells, block_work), checksum)


def scatter_pile(
    pile: Pile, piles: Piles, vocabularies: Sequence[Vocabulary], plans: Sequence[ModePlan]
) -> Scattered:
    entries = piles.get(pile)
    hashes, roles = cell_hashes(entries, vocabularies), _stored_roles(entries)
    is_sample = (roles == Role.HELD_OUT_ABSENT).any()  # a pile of these has nothing else
    content = hashes
    if has_weights(entries):
        content = hash_entries(hashes, entries["weight"], roles)
    entry_sum = 0 if is_sample else int(hash_entries(content, entries["value"], roles).sum())
    inside = is_inside(entries, [plan.spans[-1].stop for plan in plans])
    if not inside.all():
        entries, hashes = pick(entries, inside), hashes[inside]
    by_mode = []
    for mode, plan in enumerate(plans):
        block = _block_numbers(entries["index"][:, mode], hashes, plan.spans)
        by_mode.append(piles.put_grouped(f"{mode}/{pile.key}", entries, block, len(plan.spans)))
    return Scattered(by_mode, entry_sum, int(np.count_nonzero(roles == Role.MISSING)))


def write_block(job: BlockJob, piles: Piles, out: Store) -> tuple[BlockInfo, Moments | None]:
    """The first mode's blocks also report on their values, each of which they hold once."""
    entries, repeats = sort_by_cell(piles.collect(job.bucket), job.mode)
    refuse_repeats(entries, repeats)
    index, role = entries["index"], _stored_roles(entries)
    counts = np.bincount(
        index[:, job.mode] - job.span.start, minlength=job.span.stop - job.span.start
    )
    block = StoredBlock(
        indptr=np.append(0, np.cumsum(counts)),
        index=np.stack([own for mode, own in enumerate(index.T) if mode != job.mode], axis=1),
        value=narrowed(np.where(role == Role.MISSING, 0, entries["value"])),
        role=role,
        weight=narrowed(entries["weight"]) if has_weights(entries) else None,
    )
    checksums = write_arrays(out, f"blocks/{job.mode}/{job.bucket.number}", block)
    masked = int(np.count_nonzero(role))
    info = BlockInfo(
        **asdict(job.span), entries=len(role) - masked, masked=masked, checksums=checksums
    )
    if job.mode > 0 or not info.entries:
        return info, None
    trained = role == Role.TRAINING
    weights = entries["weight"][trained] if has_weights(entries) else np.empty(0)
    return info, Moments.of(block.value[trained], weights)


def _stored_roles(entries: Entries) -> NDArray[np.uint8]:
    return np.where(np.isnan(entries["value"]), np.uint8(Role.MISSING), entries["role"])


def _block_numbers(rows: NDArray[np.int32], cells: Hashes, spans: list[Span]) -> NDArray[np.int32]:
    lengths = [span.stop - span.start if span.piece == 0 else 0 for span in spans]
    numbers = np.repeat(np.arange(len(spans), dtype=np.int32), lengths).take(rows)
    pieces = np.array([span.pieces for span in spans])
    if pieces.max() > 1:
        numbers += spread(cells, pieces.take(numbers))
    return numbers
