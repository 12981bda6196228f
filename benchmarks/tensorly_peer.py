"""TensorLy's masked CP and Tucker at several ranks. Run it with a Python that has TensorLy.

Its argument is an .npz file with `tensor` and `trained`. It prints each fit's RMSE on the rest.
"""

from __future__ import annotations

import json
import sys

import numpy as np
import tensorly
from tensorly.decomposition import parafac, tucker

CP_RANKS, TUCKER_RANKS = (5, 10, 20, 40), (4, 8, 16)
OPTIONS = {"n_iter_max": 300, "tol": 1e-8, "random_state": 0}


def main() -> None:
    with np.load(sys.argv[1]) as file:
        tensor, trained = file["tensor"], file["trained"]
    tested = ~trained & ~np.isnan(tensor)
    filled, mask = np.where(trained, tensor, tensor[trained].mean()), trained.astype(float)

    def rmse(fitted: np.ndarray) -> float:
        return float(np.sqrt(np.mean((fitted - tensor)[tested] ** 2)))

    errors = {}
    for rank in CP_RANKS:
        fit = parafac(filled, rank, mask=mask, **OPTIONS)
        errors[f"CP, rank {rank}"] = rmse(tensorly.cp_to_tensor(fit))
    for rank in TUCKER_RANKS:
        ranks = np.minimum(rank, tensor.shape).tolist()
        fit = tucker(filled, ranks, mask=mask, **OPTIONS)
        errors[f"Tucker, rank {rank}"] = rmse(tensorly.tucker_to_tensor(fit))
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
