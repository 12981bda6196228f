"""Every preset and method joins the contract suite through its family's oracle.

An oracle restates the model's mathematics with SciPy's densities, apart from the product's own.
"""

import numpy as np
import pytest

from pmf_dask.models.catalogue import ALIASES, PRESETS
from tests.contract.counts import CountOracle
from tests.contract.gaussian import GaussianOracle
from tests.contract.noise import BinaryOracle, MixtureOracle, OutlierOracle
from tests.contract.rows import ScaledOracle, SideOracle, WeightedOracle

ORACLES = {
    "bpmf": GaussianOracle,
    "vbmf": GaussianOracle,
    "sparse-bmc": GaussianOracle,
    "pmf": GaussianOracle,
    "gaussian-nmf": GaussianOracle,
    **dict.fromkeys(["pmf-adaptive", "pca", "svd", "ppca", "bpca"], GaussianOracle),
    # These two have no variant that the oracle can restate, and are proven in models/test_pca.py.
    **dict.fromkeys(["mixture-ppca", "vbmf-analytic"], GaussianOracle),
    **dict.fromkeys(["rbmf", "rbmf-structured", "factor-analysis"], ScaledOracle),
    **dict.fromkeys(["side-mf", "pmf-constrained"], SideOracle),
    **dict.fromkeys(["l1-mf", "prmf", "l1-vbmf", "brmf", "brmf-markov"], MixtureOracle),
    **dict.fromkeys(["l1-pca", "robust-fa-t", "robust-fa-laplace"], MixtureOracle),
    **dict.fromkeys(["brpca", "vb-rpca", "sb-rpca"], OutlierOracle),
    **dict.fromkeys(["logistic-mf", "probit-mf"], BinaryOracle),
    "weighted-mf": WeightedOracle,
    "poisson-nmf": CountOracle,
    "hpf": CountOracle,
    "lda-nmf": CountOracle,
    "correlated-nmf": CountOracle,
    "ztp-cp": CountOracle,
    "gap-nmf": CountOracle,
    "beta-gamma-nmf": CountOracle,
}
EVERY = [
    (name, m) for name, preset in PRESETS.items() if name not in ALIASES for m in preset.methods
]


def cases(*methods, once=(), but=()):
    """(preset, method) pairs. Those in `once` prove their part in the quick tests too."""
    return [
        pytest.param(name, method, marks=() if (name, method) in once else pytest.mark.slow)
        for name, method in EVERY
        if (method in methods or not methods) and name not in but
    ]


def fits(preset, shape):
    """The shape, cut to as many modes as the preset takes."""
    return shape[: PRESETS[preset].max_order]


def all_cells(shape):
    return np.argwhere(np.ones(shape))


def some_cells(shape, share, rng):
    cells = all_cells(shape)
    return cells[np.sort(rng.permutation(len(cells))[: round(share * len(cells))])]
