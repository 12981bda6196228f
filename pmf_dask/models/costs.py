"""What an update costs in each family, as curves through `benchmarks.limits` and whole sweeps."""

from __future__ import annotations

import numpy as np

from pmf_dask.kernels.row_kernel import record_size
from pmf_dask.models.protocol import Costs, TileCosts

_LATENT = 15.0  # for an entry


def joint_costs(rank: int, others: int = 1) -> Costs:
    """Of a draw by a Cholesky factor. Each entry has `others` rows."""
    return Costs(0.02 * rank**2 + 0.3 * rank * others, 0.003 * rank**3 + 0.7 * rank**2)


def gaussian_costs(
    rank: int, others: int, dtype: str, by_coordinate: bool, q: str | None, has_latents: bool
) -> Costs:
    """`q` is the kind of a row's covariance, if it has one."""
    more = (
        _LATENT * has_latents + others * {None: 0, "diagonal": 0.3, "full": 0.06 * rank}[q] * rank
    )
    joint, record = joint_costs(rank, others), record_size(rank)
    own = Costs(0.52 * rank, 0.3 * rank**2 + 10 * rank) if by_coordinate and q != "full" else joint
    tiles = TileCosts(joint.entry + more, joint.row + 2 * record, record * np.dtype(dtype).itemsize)
    return Costs(own.entry + more, own.row * (3 if q == "full" else 1), tiles)


def allocation_costs(rank: int, others: int, dtype: str, draws: bool, has_gaps: bool) -> Costs:
    entry, row = (0.75, 40) if draws else (0.22, 25)
    entry = rank * (entry + 0.15 * (others - 1))
    statistics = rank * (np.dtype(dtype).itemsize + 8 * has_gaps)
    return Costs(entry, row * rank, TileCosts(entry, 8 * rank, statistics))
