"""Matrices whose truth is known."""

import numpy as np
import pandas as pd


def low_rank(shape=(120, 100), rank=5, seed=0):
    """Of unit variance."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) / np.sqrt(rank)


def noisy(signal, sd=0.1, missing=0.0, seed=1):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(signal.shape) < missing, np.nan, rng.normal(signal, sd))


def with_outliers(matrix, size=10.0, share=0.1, seed=2):
    """Also returns where they are."""
    rng, shape = np.random.default_rng(seed), matrix.shape
    where = rng.random(shape) < share
    return matrix + where * rng.choice([-1, 1], shape) * rng.uniform(size / 2, size, shape), where


def rms(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def predicted(run, shape, column="mean"):
    """At every cell of a run of an array."""
    cells = pd.DataFrame(np.argwhere(np.ones(shape)), columns=run.summary()["modes"])
    return run.predict(cells)[column].to_numpy().reshape(shape)
