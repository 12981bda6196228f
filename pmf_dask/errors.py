"""The failures that a user is meant to read. Each maps to an exit code."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Bad input or usage. The message gives the place and the cure."""


class StoreError(InputError):
    """A store is damaged, unfinished, or not the kind that was asked for."""


class FitError(RuntimeError):
    """A fit stopped early. Its last good checkpoint is kept."""


class DivergenceError(FitError):
    """The numbers went wrong, and would again."""


class GateError(RuntimeError):
    """A run was fitted but not published, because it failed a gate."""

    def __init__(self, message: str, summary: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.summary = summary or {}  # of the run


def is_passing(error: object) -> bool:
    """Whether another try may succeed: the trouble is with the cluster or the store."""
    return isinstance(error, FitError | OSError) and not isinstance(error, DivergenceError)


def unknown_name(
    kind: str, name: str, known: Iterable[str], cure: str = "Choose from"
) -> InputError:
    known = list(known)
    close = difflib.get_close_matches(name, known, 1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"There is no {kind} {name!r}.{guess} {cure}: {', '.join(known)}.")
