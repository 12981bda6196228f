"""Run by `mixing` in the peers' Python: replaces a file of entries by SMURFF's predictions."""

from __future__ import annotations

import os
import sys
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # SMURFF threads over rows

import numpy as np
import smurff
from scipy import sparse

given = dict(np.load(sys.argv[1]))
shape, value = tuple(given["shape"]), given["value"].astype(float)
sampler = smurff.TrainSession(
    priors=["normal"] * 2,
    num_latent=32,
    num_threads=2,
    burnin=0,
    nsamples=int(given["sweeps"]),
    seed=1,
    verbose=0,
)
sampler.addTrainAndTest(
    sparse.csr_matrix((value - value.mean(), given["at"]), shape),
    sparse.csr_matrix((np.ones(given["cells"].shape[1]), given["cells"]), shape),
    smurff.AdaptiveNoise(1.0, 100.0),
)
sampler.init()
trace, seconds, began = [], [], time.perf_counter()
while smurff.wrapper.PythonSession.step(sampler):  # the public one adds a pass over the entries
    seconds.append(time.perf_counter() - began)
    cells = sorted(sampler.getTestPredictions(), key=lambda cell: tuple(cell.coords))
    trace.append([cell.pred_1sample for cell in cells])
    began = time.perf_counter()
np.savez(sys.argv[1], trace=trace, seconds_per_sweep=np.median(seconds))
