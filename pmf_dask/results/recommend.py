"""Top lists: who gets one, what may be on it, and making them in blocks of queries."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pmf_dask.errors import InputError
from pmf_dask.ingestion.new_data import UnknownLabels, read_cells
from pmf_dask.ingestion.sources import Source
from pmf_dask.kernels.layout import Array
from pmf_dask.results.entries import RunEntries, entries_of
from pmf_dask.results.options import RecommendOptions
from pmf_dask.results.parts import bounds_of
from pmf_dask.results.predict import report_unknown, typed_labels
from pmf_dask.results.ranking import Picks, seen_candidates
from pmf_dask.results.shortlist import Shortlisting, queries_at_once, usual_score
from pmf_dask.results.side import positions_in
from pmf_dask.results.tasks import map_in_order
from pmf_dask.results.thompson import Thompson
from pmf_dask.storage.labels import Labels, label_key, one_array, with_others
from pmf_dask.storage.run import RunReader

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Queries:
    """Each is a label for every mode but the ranked one."""

    labels: pa.Table
    at: Array  # (queries, order): as `positions_in` gives them, and -1 in the ranked mode


def find_queries(
    run: RunReader,
    ranked: int,
    fixed: dict[str, str],
    given: Source | None,
    rule: str | None,
    count: UnknownLabels,
) -> Iterator[Queries]:
    """In parts, sorted by position, so that neighbours read the same chunks of the run."""
    columns = {mode: _fixed_label(run, mode, text) for mode, text in _by_mode(run, fixed).items()}
    if ranked in columns:
        raise InputError(
            f"--fix names {run.mode_names[ranked]}, the mode that is ranked. Choose another --mode."
        )
    free = [mode for mode in range(len(run.labels)) if mode != ranked and mode not in columns]
    if given is not None and free:
        table = _distinct(run, free, given)
        found = [positions_in(run, *own) for own in zip(free, table.columns, strict=True)]
        parts: Iterable[tuple[list[pa.Array], list[Array]]] = [(table.columns, found)]
    elif len(free) == 1:
        parts = _every_row(run.labels[free[0]])
    elif free or given is not None:
        raise InputError(_too_open(run, ranked, free))
    else:
        parts = [([], [])]
    held = {mode: positions_in(run, mode, label) for mode, label in columns.items()}

    def queries(labels: list[pa.Array], positions: list[Array]) -> Queries:
        at = np.full((len(labels[0]) if free else 1, len(run.labels)), -1, np.int32)
        for mode, own in (held | dict(zip(free, positions, strict=True))).items():
            at[:, mode] = own
        named = {mode: label.take(np.zeros(len(at), int)) for mode, label in columns.items()}
        named = dict(sorted((named | dict(zip(free, labels, strict=True))).items()))
        table = pa.table({run.mode_names[mode]: column for mode, column in named.items()})
        count.add_table(table, is_unknown := at[:, list(named)] == -1)
        report_unknown(run, count, rule, "row(s) of --for", rule == "drop")
        order = np.lexsort(at.T[::-1])
        if rule == "drop":
            order = order[~is_unknown.any(axis=1)[order]]
        return Queries(table.take(order), at[order])

    each = starmap(queries, parts)
    return chain([next(each)], each)


def _every_row(labels: Labels) -> Iterator[tuple[list[pa.Array], list[Array]]]:
    start = 0
    for part in labels.parts():
        yield [part], [np.arange(start, start := start + len(part))]


def find_candidates(
    run: RunReader,
    ranked: int,
    given: Source | None,
    rule: str | None,
    count: UnknownLabels,
    flag: str = "--candidates",
) -> tuple[Array, pa.Array]:
    """Their sorted positions, and their labels. Only those given can lack a row of their own."""
    own = run.labels[ranked]
    if given is None:
        return np.arange(len(own), dtype=np.int32), own.values()
    table = _distinct(run, [ranked], given)
    labels = one_array(table.column(0))
    found = positions_in(run, ranked, labels)
    count.add_table(table, found[:, None] == -1)
    if (found == -1).all():
        given_one = f"It starts with {labels[0].as_py()!r}" if len(labels) else "It is empty"
        raise InputError(
            f"{flag} has no {run.mode_names[ranked]} that the run knows. {given_one}, and "
            f"the run has such as {own.values()[0].as_py()!r}. Give a column of such labels, or "
            "choose another --mode."
        )
    report_unknown(run, count, rule, f"row(s) of {flag}", is_dropped=True)
    numbers, places = np.unique(found, return_index=True)
    others, known = labels.take(places[numbers < -1]), numbers[numbers >= 0]
    order = np.append(len(own) + np.arange(len(others)), known)
    return numbers[numbers != -1], with_others(own, others).take(order)


def _distinct(run: RunReader, modes: list[int], source: Source) -> pa.Table:
    tables = list(read_cells(source, [run.manifest.modes[mode] for mode in modes]))
    typed = typed_labels([run.labels[mode] for mode in modes], lambda: iter(tables))
    table = pa.concat_tables(typed)
    keys = {str(at): label_key(one_array(column)) for at, column in enumerate(table.columns)}
    groups = pa.table(keys | {"row": np.arange(len(table))}).group_by([*keys], use_threads=False)
    return table.take(groups.aggregate([("row", "min")])["row_min"])


def _by_mode(run: RunReader, fixed: dict[str, str]) -> dict[int, str]:
    return {run.find_mode(name): text for name, text in fixed.items()}


def _fixed_label(run: RunReader, mode: int, text: str) -> pa.Array:
    info, labels = run.manifest.modes[mode], run.labels[mode]
    (cell,) = read_cells(pa.table({info.name: [text]}), [info])
    (position,) = positions_in(run, mode, cell.column(0))
    if position < -1:
        return labels.as_given(cell.column(0))
    if position < 0:
        raise InputError(
            f"--fix {info.name}={text}: the run has no such {info.name}. Give one of its labels, "
            f"such as {labels.take([len(labels) - 1])[0]}."
        )
    return labels.take([position])


def _too_open(run: RunReader, ranked: int, free: list[int]) -> str:
    if not free:
        return "--fix leaves no mode for --for to list. Leave out one of them."
    names = [run.mode_names[mode] for mode in free]
    return (
        f"A list of {run.mode_names[ranked]} needs a label for each of {', '.join(names)}. Give "
        f"--for a table with these columns, or hold all but one with --fix {names[-1]}=LABEL."
    )


log = logging.getLogger(__name__)

COLUMNS = ["position", "score"]


def recommend_tables(
    run: RunReader,
    options: RecommendOptions,
    for_: Source | None,
    candidates: Source | None,
    client: Client | None,
    count: UnknownLabels | None = None,
) -> Iterator[pa.Table]:
    """One or more tables of one schema. It adds the labels that the run lacks to `count`."""
    ranked = 1 if options.mode is None else run.find_mode(options.mode)
    count, listed = count or UnknownLabels(), UnknownLabels()
    queries = find_queries(run, ranked, options.fix, for_, options.unknown, count)
    positions, names = find_candidates(run, ranked, candidates, options.unknown, listed)
    entries = entries_of(run, options.dataset)
    ranker: Thompson | Shortlisting = Thompson(run, ranked, positions, options.seed)
    if (score := options.score or usual_score(run)) == "chance" != usual_score(run):
        raise InputError(
            "--score chance needs a run of --model ratings on ordered levels. Use --score mean."
        )
    if score != "thompson":
        ranker = Shortlisting(run, ranked, positions, score, options.level)
    if run.manifest.is_point and score != "mean":
        log.warning("This run is a point estimate, so --score %s ranks by the mean.", score)
    step = queries_at_once(options.top, len(positions))
    waiting: deque[pa.Table] = deque()

    def blocks() -> Iterator[Array]:
        for own in queries:
            for start in range(0, max(len(own.at), 1), step):
                waiting.append(own.labels[start : start + step])
                yield own.at[start : start + step]

    for picks in map_in_order(client, partial(_lists, ranker, entries, options.top), blocks()):
        query, place = np.nonzero(picks.score > -np.inf)
        labels = names.take(picks.candidate[query, place])
        table = waiting.popleft().take(query).append_column(run.mode_names[ranked], labels)
        table = table.append_column("position", pa.array(place + 1))
        yield table.append_column(
            "score", pa.array(picks.score[query, place].clip(*bounds_of(run)))
        )
    count.merge(listed)


def _lists(ranker: Thompson | Shortlisting, entries: RunEntries, top: int, queries: Array) -> Picks:
    if not len(queries):
        return Picks(np.empty((0, 0), np.int32), np.empty((0, 0)))
    seen = seen_candidates(entries, queries, ranker.ranked, ranker.candidates)
    return ranker.best(queries, seen, top)
