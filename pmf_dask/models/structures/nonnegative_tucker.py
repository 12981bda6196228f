"""Tucker with non-negative parts, which a summary may scale and reorder but not rotate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmf_dask.kernels.layout import Array
from pmf_dask.models.structures.base import Whole
from pmf_dask.models.structures.tucker import Tucker


@dataclass(frozen=True)
class NonNegativeTucker(Tucker):
    def balanced(self, whole: Whole, seconds: Sequence[Array]) -> list[Array]:
        """Each column gets a root mean square of 1."""
        bases = []
        for near, far in zip(seconds, self.far_sides(whole, seconds), strict=True):
            squares = np.maximum(np.diag(near), 1e-60)
            order = np.argsort(-squares * np.diag(far), kind="stable")
            bases.append(np.diag(squares**-0.5)[:, order])
        return bases

    def aligned(
        self, whole: Whole, seconds: Sequence[Array], crosses: Sequence[Array], target: list[Array]
    ) -> list[Array]:
        from scipy.optimize import linear_sum_assignment  # slow to import

        triples = zip(self.balanced(whole, seconds), crosses, target, strict=True)
        return [
            own[:, linear_sum_assignment(other.T @ cross.T @ own, maximize=True)[1]]
            for own, cross, other in triples
        ]
