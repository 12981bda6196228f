"""Tucker: the signal is a core with each of its axes contracted with one mode's row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmf_dask.errors import InputError
from pmf_dask.kernels.layout import Array
from pmf_dask.models.structures.base import Lines, Whole
from pmf_dask.models.structures.network import Network

CORE, CORE_VARIANCE = "core", "core_variance"  # under q, the core's values are independent
MAX_CORE = 2**18  # every entry visits each of its values, and every stored draw has a copy
_DEFAULT_CORE = 640


@dataclass(frozen=True)
class Tucker(Network):
    name = "tucker"
    ranks_are_of = "each mode"

    @staticmethod
    def useful_ranks(shape: Sequence[int]) -> list[int]:
        return [min(size, math.prod(shape) // size) for size in shape]

    @property
    def size(self) -> int:
        return math.prod(self.ranks)

    @property
    def is_cheap(self) -> bool:
        return self.size <= _DEFAULT_CORE

    def require_fit(self) -> None:
        if self.size > MAX_CORE:
            raise InputError(
                f"--rank {self.spelled} makes a core of {self.size:,} values, and at most "
                f"{MAX_CORE:,} fit. Lower the ranks, or use --model tt or bayesian-cp, which have "
                "no core."
            )

    @property
    def widths(self) -> tuple[int, ...]:
        return self.ranks

    def scratch(self, uncertain: bool) -> int:
        per_core = self.size if uncertain else self.size // min(self.ranks)
        return per_core + super().scratch(uncertain)

    def design(self, whole: Whole, mode: int, others: Sequence[Array]) -> Array:
        tensor = _own_axis_last(whole[CORE], mode, others[0])
        for rows in others:
            tensor = _contract(tensor, rows)
        return tensor

    def covariance(self, whole: Whole, mode: int, others: Sequence[Lines]) -> Array:
        """Term n has the means of the modes before it, its covariance, and the later moments."""
        rank, tensor = self.ranks[mode], _own_axis_last(whole[CORE], mode, others[0].mean)
        seconds = [lines.second for lines in others]
        total = np.zeros((len(seconds[0]), rank, rank), tensor.dtype)
        for number, lines in enumerate(others):
            mapped = each_axis_times(tensor, [lines.covariance, *seconds[number + 1 :]])
            total += mapped.reshape(len(total), rank, -1) @ tensor.reshape(len(tensor), -1, rank)
            tensor = _contract(tensor, lines.mean)
        if CORE_VARIANCE in whole:
            squares = [np.einsum("nkk->nk", second) for second in seconds]
            own = self.design({CORE: whole[CORE_VARIANCE]}, mode, squares)
            np.einsum("nkk->nk", total)[:] += own
        return total

    def bond_modes(self, bond: int) -> list[int]:
        return [bond]

    def near_sides(self, moments: Sequence[Array]) -> list[Array]:
        return list(moments)

    def far_sides(self, whole: Whole, seconds: Sequence[Array]) -> list[Array]:
        lines = [Lines(np.zeros((1, len(second))), second[None]) for second in seconds]
        return [
            self.covariance({CORE: whole[CORE]}, mode, [lines[m] for m in self.others(mode)])[0]
            for mode in range(self.order)
        ]

    def row_bases(self, bonds: Sequence[Array]) -> list[Array]:
        return list(bonds)

    def turned(self, whole: Whole, bases: Sequence[Array]) -> dict[str, Array]:
        return {CORE: times_kronecker(whole[CORE], [np.linalg.inv(basis).T for basis in bases])}


def each_axis_times(tensor: Array, matrices: Sequence[Array]) -> Array:
    """(n or 1, values) with its leading axes multiplied by (n, R, R) matrices, and moved last."""
    for matrix in matrices:
        lying = tensor.reshape(len(tensor), matrix.shape[1], -1).swapaxes(1, 2)
        tensor = lying @ matrix
    return tensor


def times_kronecker(core: Array, matrices: Sequence[Array]) -> Array:
    """The flat core times the Kronecker product of the matrices, in the core's shape."""
    return each_axis_times(core[None], [matrix[None] for matrix in matrices]).reshape(core.shape)


def kronecker_rows(factors: Sequence[Array]) -> Array:
    """The Kronecker product of each line of some (n, width) arrays."""
    product = factors[0]
    for rows in factors[1:]:
        product = np.einsum("na,nb->nab", product, rows).reshape(len(rows), -1)
    return product


def _own_axis_last(core: Array, mode: int, like: Array) -> Array:
    return np.moveaxis(core, mode, -1).astype(like.dtype).reshape(1, -1)


def _contract(tensor: Array, rows: Array) -> Array:
    """(n or 1, values) with its first axis summed against (n, R) rows."""
    if len(tensor) == 1:
        return rows @ tensor.reshape(rows.shape[1], -1)
    return (rows[:, None] @ tensor.reshape(*rows.shape, -1))[:, 0]
