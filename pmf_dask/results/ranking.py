"""Scoring every candidate for many queries by matrix products, and keeping the best."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from pmf_dask.kernels.layout import Array
from pmf_dask.models.likelihoods.predictive import Predictive, Signal
from pmf_dask.models.protocol import Rows
from pmf_dask.models.structures.base import Structure, Whole
from pmf_dask.results.entries import RunEntries
from pmf_dask.results.signal import Draw
from pmf_dask.storage.dataset import Role

_TILE_CELLS = 2**20  # scored at a time
_GROUPS = 4  # of candidates, for each place in a list


@dataclass(frozen=True)
class Picks:
    """Each (queries, n), the best first. Where a list has ended, the score is -inf."""

    candidate: Array  # as places in the list of candidates
    score: Array


def seen_candidates(
    entries: RunEntries,
    queries: Array,
    ranked: int,
    candidates: Array,
    roles: Sequence[Role] = (Role.TRAINING, Role.HELD_OUT),
) -> sparse.csr_array:
    """(queries, candidates): true where that cell has an entry in one of these roles."""
    others = [mode for mode in range(queries.shape[1]) if mode != ranked]
    lead = max(others, key=lambda mode: len(np.unique(queries[:, mode])))
    cells = entries.in_rows(lead, queries[queries[:, lead] >= 0, lead])
    is_seen = reduce(np.logical_or, (cells.role == role.value for role in roles))
    if len(others) == 1:
        query = _places(cells.at[:, lead], queries[:, lead])
    else:
        _, keys = np.unique(np.r_[queries, cells.at][:, others], axis=0, return_inverse=True)
        query = _places(keys[len(queries) :], keys[: len(queries)])
    candidate = _places(cells.at[:, ranked], candidates)
    is_seen &= (query >= 0) & (candidate >= 0)
    marks = np.ones(np.count_nonzero(is_seen), bool), (query[is_seen], candidate[is_seen])
    return sparse.csr_array(marks, (len(queries), len(candidates)))


def _places(wanted: Array, among: Array) -> Array:
    """Where each position is in a list, or -1. Only the list has negative ones."""
    known = among[among >= 0]
    end = max(wanted.max(initial=0), known.max(initial=0))
    first = min(wanted.min(initial=end), known.min(initial=end))
    table = np.full(end - first + 1, -1, np.int32)
    table[known - first] = np.flatnonzero(among >= 0)
    return table[wanted - first]


def best_unseen(scores: Callable[[slice], Array], seen: sparse.csr_array, count: int) -> Picks:
    """`scores` gives some queries' scores for all candidates, in an array that may be changed."""
    (queries, candidates), count = seen.shape, min(count, seen.shape[1])
    picks = Picks(np.empty((queries, count), np.int32), np.empty((queries, count)))
    step = max(_TILE_CELLS // candidates, 16)
    for part in (slice(start, start + step) for start in range(0, queries, step)):
        tile = scores(part)
        ends = seen.indptr[part.start : part.stop + 1]
        line = np.repeat(np.arange(len(tile)), np.diff(ends))
        tile[line, seen.indices[ends[0] : ends[-1]]] = -np.inf
        best = in_order(_contenders(tile, count))[0]
        picks.candidate[part], picks.score[part] = best.candidate[:, :count], best.score[:, :count]
    return picks


def _contenders(tile: Array, count: int) -> Picks:
    """At least each line's `count` best, in the order of the candidates.

    Of several groups' maxima, the `count`-th is a floor that few other scores reach.
    """
    groups = _GROUPS * count
    if tile.shape[1] >= _GROUPS * groups:
        grouped = tile[:, : tile.shape[1] // groups * groups].reshape(len(tile), -1, groups)
        floor = np.partition(grouped.max(axis=1), groups - count)[:, groups - count, None]
        line, candidate = np.divmod(np.flatnonzero(tile >= floor), tile.shape[1])
        place = np.arange(len(line)) - np.searchsorted(line, np.arange(len(tile)))[line]
        if (most := place.max(initial=count) + 1) <= groups:  # or there are many ties
            chosen, score = np.zeros((len(tile), most), int), np.full((len(tile), most), -np.inf)
            chosen[line, place], score[line, place] = candidate, tile[line, candidate]
            return Picks(chosen, score)
    chosen = np.sort(np.argpartition(tile, tile.shape[1] - count)[:, -count:])
    return Picks(chosen, np.take_along_axis(tile, chosen, 1))


def in_order(picks: Picks) -> tuple[Picks, Array]:
    """Also returns where each one stood. Ties keep their order."""
    order = np.argsort(-picks.score, kind="stable")
    taken = (np.take_along_axis(array, order, 1) for array in (picks.candidate, picks.score))
    return Picks(*taken), order


def product_of(structure: Structure, whole: Whole, ranked: int, modes: list[Rows]) -> Rows:
    """The other modes' rows as one, whose factors multiply those of the ranked mode.

    Their variance is exact for CP. For the others it takes terms that share a row as independent.
    """

    def design(values: Whole, lines: Iterable[Array]) -> Array:
        return structure.design(values, ranked, list(lines))

    joined = {
        name: design(whole, (own[name] for own in modes))
        if name.endswith("factors")
        else reduce(np.add, (own[name] for own in modes))
        for name in modes[0]
        if name != "variance"
    }
    if "variance" in modes[0]:
        squared = {name: np.square(value) for name, value in whole.items()}
        means = [own["factors"] ** 2 for own in modes]
        seconds = [mean + own["variance"] for mean, own in zip(means, modes, strict=True)]
        joined["variance"] = reduce(
            np.add,
            (
                design(squared, [*means[:n], own["variance"], *seconds[n + 1 :]])
                for n, own in enumerate(modes)
            ),
        )
    return joined


def signal_tile(queries: Rows, candidates: Rows, part: slice) -> Array:
    """The signal, without the terms that all of a query's candidates share."""
    tile = queries["factors"][part] @ candidates["factors"].T
    if "bias" in candidates:
        tile += candidates["bias"]
    if "opposing_factors" in candidates:
        tile /= tile + queries["opposing_factors"][part] @ candidates["opposing_factors"].T
    return tile


def expected_values(predictive: Predictive, draw: Draw, queries: Rows, tile: Array) -> Array:
    """The mean observation, given these values of `signal_tile`. A -inf stays as it is."""
    tile, listed = tile.astype(np.float64), tile > -np.inf
    if "opposing_factors" not in queries:
        tile += np.reshape(queries.get("bias", 0.0), (-1, 1)) + draw.whole.get("intercept", 0.0)
        squares = {name: x**2 for name, x in draw.whole.items() if np.ndim(x) == 0}
        signal = Signal(tile[listed], 0 * tile[listed], squares, arrays=draw.whole)
        tile[listed] = predictive.mean(signal)
    return tile
