"""Finding the values of a data set that a likelihood cannot have."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pmf_dask.errors import InputError
from pmf_dask.kernels.layout import Array
from pmf_dask.models.domains import BINARY, Domain
from pmf_dask.storage.dataset import DatasetReader, Role, ValueSummary


def require_suitable(data: DatasetReader, domain: Domain, model: str, method: str) -> None:
    if found := misfit(data, domain):
        raise InputError(
            f"{found[0]}, but {model} by {method} takes only {domain.description}. "
            f"{_cure(data.manifest.values, found[1], domain)}"
        )


def misfit(data: DatasetReader, domain: Domain) -> tuple[str, float] | None:
    """The first cell that the domain excludes, in words, and its value."""
    if domain.levels or domain.excludes(np.array([-1e300, 0.5, 1e300])).any():
        for index, values in _suspects(data, domain):
            for at in np.flatnonzero(domain.excludes(values)):
                value = float(values[at])
                return f"The cell {_describe(data, index[at])} has the value {value:.9g}", value
    return None


def _suspects(data: DatasetReader, domain: Domain) -> Iterator[tuple[Array, Array]]:
    """Cells and their values. Training entries are read only if their summary leaves a doubt."""
    summary = data.manifest.values
    extremes = np.array([summary.minimum, summary.maximum])
    if domain.levels or domain.excludes(extremes).any() or (domain.whole and not summary.whole):
        for number in range(len(data.manifest.blocks[0])):
            index, block = data.cells(0, number)
            trained = block.role == Role.TRAINING.value
            yield index[trained], block.value[trained]
    for part in range(len(data.manifest.heldout_checksums)):
        cells = data.heldout(part)
        yield cells.index[~cells.absent], cells.value[~cells.absent]


def _describe(data: DatasetReader, cell: Array) -> str:
    labels = [
        f"{mode.name} {data.labels(number).take([at])[0].as_py()!r}"
        if at >= 0
        else f"a new {mode.name}"
        for number, (mode, at) in enumerate(zip(data.manifest.modes, cell.tolist(), strict=True))
    ]
    return f"({', '.join(labels)})"


def _cure(summary: ValueSummary, value: float, domain: Domain) -> str:
    if domain.levels:
        return "Correct the value, or fit again on data that has this level too."
    if domain == BINARY and value in (-1, 2):
        model = "bpmf" if min(summary.minimum, value) < 0 else "poisson-nmf"
        return f"Use --model {model}, or recode the values as --transform binarize does."
    if min(summary.minimum, value) < 0:
        return "Use --model bpmf, or --model gaussian-nmf --method vb for non-negative factors."
    if domain.whole and domain.high > 1:
        return "Use --model poisson-nmf --method vb, which takes fractions."
    return "Use --model poisson-nmf --method vb, or --model gaussian-nmf."
