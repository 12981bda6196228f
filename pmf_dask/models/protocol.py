"""What a model tells the engine. The engine knows nothing else about it.

A model's state has two parts: `Rows`, which workers divide among them, and `Globals`, the few
global values that all of them hold. A sweep is a list of steps on that state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from pmf_dask.errors import InputError
from pmf_dask.kernels.layout import Array
from pmf_dask.models.domains import Domain
from pmf_dask.models.structures.base import Structure

Rows = dict[str, Array]  # one line per row, all modes in one table
Globals = dict[str, Any]  # numbers, arrays and dicts of these; never changed in place
Sums = dict[str, Any]  # arrays that add up over blocks
Statistics = Any  # an array, or `Sums`, that adds up over the pieces of some rows
BlockEntries = Any  # a NamedTuple of arrays, of which `others` gives each entry's other rows
SIDE_WEIGHTS = "side weights"


Record = TypeVar("Record")


@dataclass(frozen=True)
class Slot(Generic[Record]):
    """The place of one part's record among the global values. Checkpoints store it by `key`."""

    key: str

    def of(self, params: Globals) -> Record:
        record: Record = params[self.key]
        return record

    def get(self, params: Globals) -> Record | None:
        return params.get(self.key)

    def put(self, params: Globals, record: Record) -> Globals:
        return params | {self.key: record}

    def drop(self, params: Globals) -> Globals:
        return {key: value for key, value in params.items() if key != self.key}


@dataclass(frozen=True)
class DataFacts:
    """All that a model may know about the data before it sees a block."""

    shape: tuple[int, ...]
    entries: int  # training entries
    masked: int  # cells that are neither training entries nor absent
    mean: float
    sd: float
    maximum: float
    replicates: int = 1  # each value is a sum over this many
    # From a sample of the features, for the presets that ask.
    centre: float | None = None  # the median if the preset is robust, else the mean
    spread: float | None = None  # an sd to match, about each feature's own centre if it has one
    weight: float | None = None  # the mean weight, if entries have weights
    # For a likelihood that needs them: the distinct values in order, unless there are too many.
    levels: Sequence[float] = ()
    level_counts: Sequence[int] = ()  # of training entries
    # For a censored likelihood: the values at which entries pile up, on the model's scale.
    floor: float | None = None
    cap: float | None = None
    context_levels: Sequence[int] = ()  # of each group of context effects
    views: Sequence[ViewFacts] = ()

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> DataFacts:
        """The inverse of `asdict`."""
        views = [
            ViewFacts(**own | {"facts": cls.of(own["facts"])}) for own in stored.get("views", ())
        ]
        return cls(**{**stored, "shape": tuple(stored["shape"]), "views": tuple(views)})

    def modelled_cells(self, absent: str) -> int:
        return math.prod(self.shape) - self.masked if absent == "zero" else self.entries

    def evidence(self, of_counts: bool, counts: float = 1) -> float:
        """In entries, of which one is worth so many counts: a log-likelihood grows with those."""
        return self.entries * (max(self.mean / counts, 1) if of_counts else 1)

    def moments_over(self, cells: int) -> tuple[float, float]:
        """The mean and sd of this many cells, of which those without an entry are zeros."""
        filled = self.entries / cells
        sd = math.sqrt(filled) * math.hypot(self.sd, self.mean * math.sqrt(1 - filled))
        return filled * self.mean, sd


@dataclass(frozen=True)
class ViewFacts:
    """Of one of several arrays that share modes."""

    name: str | None
    modes: Sequence[int]
    facts: DataFacts  # on the scale that is modelled, and with only the rows that it has
    likelihood: str
    absent: str
    is_table: bool = False  # most cells are known, so each feature has its own centre and unit
    centre_sd: float = 0.0  # among a table's features


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one mode."""

    first: int  # in the table
    position: int  # in the mode
    count: int

    @property
    def in_table(self) -> slice:
        return slice(self.first, self.first + self.count)


class RawBlock(NamedTuple):
    """A block as it is stored."""

    mode: int
    indptr: Array
    others: Array  # (entries, order - 1): positions in the other modes
    value: Array
    masked: Array
    weight: Array | None = None
    context: Array | None = None  # (entries, groups): each one's level, or -1
    view: int = 0  # of several, among whose own modes `mode` then counts


class EntryUpdate(Protocol):
    """Updates rows from their entries. It writes only the span's rows."""

    def block(self, rows: Rows, span: Span, entries: BlockEntries) -> Sums: ...

    def piece(self, rows: Rows, span: Span, entries: BlockEntries) -> Statistics:
        """Of some of the span's entries. It is one long row, unless the model has `TileCosts`."""

    def from_pieces(self, rows: Rows, span: Span, statistics: Statistics) -> Sums: ...


@dataclass(frozen=True)
class EntryStep:
    """Update a mode's rows from their entries, then the global values from the rows' sums."""

    mode: int
    prepare: Callable[[Globals, np.uint64], EntryUpdate]
    finish: Callable[[Globals, Sums, np.random.Generator], Globals]
    writes: bool = True  # if not, no rows travel after it
    skip: Callable[[Globals], bool] | None = None  # lets a solve end before its last step


@dataclass(frozen=True)
class RowStep:
    """The same for an update that needs no entries."""

    mode: int
    update: Callable[[Globals, np.uint64, Rows, Span], Sums]
    finish: Callable[[Globals, Sums, np.random.Generator], Globals]


@dataclass(frozen=True)
class GlobalStep:
    """Update global values alone."""

    update: Callable[[Globals, np.random.Generator], Globals]


Step = EntryStep | RowStep | GlobalStep


def add_sums(left: Any, right: Any) -> Any:
    """Of `Sums` or `Statistics`. Lists are joined, so they keep the order of the blocks."""
    if not isinstance(left, dict):
        return left + right
    return {name: add_sums(left[name], right[name]) for name in left}


def keep_globals(params: Globals, sums: Sums, rng: np.random.Generator) -> Globals:
    """The conclusion of a step that changes no global value."""
    return params


class TileCosts(NamedTuple):
    """Of a mode whose rows are updated from the statistics of tiles."""

    entry: float
    row: float  # in each tile
    statistics_bytes: int  # of a row


class Costs(NamedTuple):
    """Nanoseconds of a mode's update, on one core of the machine in docs/performance.md."""

    entry: float
    row: float
    tiles: TileCosts | None = None  # if all its updates take pieces of several rows


class Layout(NamedTuple):
    """What a model needs of the workers."""

    arrays: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # of `Rows`: a line's shape and type
    private: frozenset[str] = frozenset()  # only their own row reads them, so they do not travel
    holds_every_row: bool = False  # its updates read rows that their entries do not refer to
    reads_zeros: bool = False  # its blocks must list the absent cells too, as entries of 0
    reads_mirrored: bool = False  # and each entry also with its last two labels swapped
    scratch_bytes: int = 0  # on each thread
    copied_row_bytes: int = 0  # during a step, for each row of one mode
    block_sums_bytes: int = 0  # for what one block returns
    leader_bytes: int = 0  # once, where the global values are computed
    constant_bytes: int = 0  # on each worker, whatever its share
    # Each view's modes. With these, an update gets a list: the entries of each view of its mode.
    views: tuple[tuple[int, ...], ...] = ()
    costs: Costs | None = None  # by default those of a joint draw

    @property
    def row_bytes(self) -> int:
        return self._bytes(self.arrays.keys())

    @property
    def travelling_bytes(self) -> int:
        return self._bytes(self.arrays.keys() - self.private)

    @property
    def tile_costs(self) -> TileCosts:
        assert self.costs
        assert self.costs.tiles
        return self.costs.tiles

    def _bytes(self, names: Iterable[str]) -> int:
        lines = (self.arrays[name] for name in names)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in lines)


class Model(Protocol):
    """Travels to workers, so it is small and holds no data."""

    @property
    def rank(self) -> int:
        """The length of the widest mode's factors."""

    @property
    def structure(self) -> Structure: ...

    @property
    def likelihood(self) -> str:
        """The name under which `predictive` knows it."""

    @property
    def domain(self) -> Domain:
        """The values that it can be fitted to."""

    @property
    def is_exact(self) -> bool:
        """Whether it decomposes a matrix with every cell known, which leaves none to predict."""

    @property
    def layout(self) -> Layout: ...

    def choices(self) -> dict[str, Any]:
        """The settings in force, those chosen from the data included."""

    def entries(self, block: RawBlock) -> BlockEntries:
        """A block as this model's steps read it. The engine then renumbers its `others`."""

    def start(self) -> list[Step]:
        """Steps that lead from zeroed rows and no global values to the first state."""

    def sweep(self, number: int) -> list[Step]:
        """The steps of a sweep, counted from 1."""

    def warm_start(self, old: Globals) -> list[Step]:
        """Steps that follow `start` in a warm start, once an earlier run's rows are in place.

        `old` is that run's global values. It had this preset and rank, but maybe another method.
        """

    def fold_in(self, mode: int) -> list[Step]:
        """Steps from zeroed rows of a mode to their posterior, given all else as it is."""

    def watch(self, params: Globals, rows: Rows, cells: Array) -> dict[str, Any]:
        """What to trace after each sweep. `cells` is (n, order), as rows of the table."""

    def score(self, params: Globals) -> float:
        """What an optimizing method raises. Of several starts, the highest is kept."""

    def finished(self, params: Globals) -> bool:
        """Whether an optimizing method has met its tolerance."""

    def effective_rank(self, params: Globals, strengths: Array) -> int:
        """How many components of one of its ranks are in use, given the structure's strengths."""

    def report_rows(self, rows: Rows, params: Globals, mode: int) -> dict[str, Array]:
        """Rows as a run stores them: unpadded, and in the data's units."""

    def recover_rows(self, report: Rows, params: Globals, mode: int, rows: Rows) -> None:
        """Fill zeroed `rows` from what `report_rows` gave for a sampler's draw."""

    def report_globals(self, params: Globals) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Global values as a run stores them: those of the whole model, then those of each mode."""

    def draw_scalars(
        self, params: Globals, draws: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Draws of the model's scalars from an optimizing method's approximate posterior."""


@runtime_checkable
class ExplainsVariance(Protocol):
    def total_variance(self, params: Globals) -> tuple[int, float] | None:
        """For PCA: the mode of samples, and the mean over features of their sample variance."""


@runtime_checkable
class RoundsDraws(Protocol):
    def rounded_draw(self, rows: Rows, params: Globals, mode: int, degree: Array) -> Rows:
        """As `report_rows`, to the digits that matter for rows with so many entries."""


@runtime_checkable
class HasSideWeights(Protocol):
    def report_side(self, params: Globals, mode: int) -> Array:
        """What each feature adds to the prior mean of a row's factors, and then its bias."""

    def without_features(self) -> Model:
        """Enough to report its rows, and small to send."""

    def with_new_features(self, mode: int, centred: Array) -> Model:
        """For fold-in, whose global values must have `report_side`'s result as `SIDE_WEIGHTS`."""


MAX_CELLS = 2**25


def require_few_cells(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_CELLS:
        raise InputError(
            "With --absent zero the logistic link needs a latent for every cell. There are "
            f"{math.prod(shape):,} ({' x '.join(map(str, shape))}), and it takes {MAX_CELLS:,}. "
            "Use --model ztp-cp, whose zeros cost nothing."
        )


def with_zeros(facts: DataFacts) -> DataFacts:
    """The facts of the same data with its zeros written out."""
    require_few_cells(facts.shape)
    mean, sd = facts.moments_over(cells := facts.modelled_cells("zero"))
    return replace(facts, entries=cells, mean=mean, sd=sd)
