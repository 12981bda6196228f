"""What the rest of ingest asks of a reader."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True)
class Hints:
    """What the caller knows, for a format that does not say whether it has a header."""

    names: Sequence[str] = ()  # a line that holds one of these is the header
    header: bool | None = None
    must_be_sure: bool = True  # refuse a doubtful first line, instead of reading it as data
    may_be_one_column: bool = False  # a list of labels, in which spaces separate nothing


@dataclass(frozen=True)
class Batch:
    columns: list[pa.Array]
    place: Callable[[int], str]  # a row's file and line, for a message; may be slow
    skipped: Mapping[str, int] = field(default_factory=dict)  # lines, by reason
    notes: Sequence[str] = ()
    lists_all_labels: bool = False  # its dictionaries' labels are rows, even without entries

    def __len__(self) -> int:
        return len(self.columns[0])


@dataclass(frozen=True)
class Extent:
    """The integer labels that a mode has even without entries."""

    first: int
    last: int | None = None  # None for the largest that occurs


class Reader(ABC):
    """Opening one reads only the start of its source. Unless `in_memory`, it travels to workers."""

    name: str
    format = ""  # as the summary describes it
    layout = "long"
    width: int
    header: list[str] | None = None
    typed = True  # False if everything arrives as text, so the labels' type has to be inferred
    in_memory = False
    # Set by formats whose columns are the modes, then a value. A mode with names has None.
    extents: Sequence[Extent | None] | None = None
    notes: Sequence[str] = ()

    def pieces(self) -> int:
        """How many parts can be read independently."""
        return 1

    @abstractmethod
    def read(self, piece: int, columns: Sequence[int]) -> Iterator[Batch]:
        """These columns of a piece, in source order, and in the same batches every time."""

    def stream(self, columns: Sequence[int]) -> Iterator[Batch]:
        """All pieces in turn."""
        for piece in range(self.pieces()):
            yield from self.read(piece, columns)

    def sample(self, columns: Sequence[int]) -> Batch | None:
        """The first rows, if there are any, for checks that cost little."""
        return next(self.read(0, columns), None)


def default_name(mode: int) -> str:
    return ("row", "col")[mode] if mode < 2 else f"mode{mode + 1}"
