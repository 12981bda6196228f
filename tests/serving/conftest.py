import pytest

import pmf_dask as pmf
from tests.runs import ingest_in_small_blocks, ratings

NASTY = ["=1+1", "<script>alert(1)</script>", '"><img src=x>', "@SUM(A1)", "$\\frac$", "007"]


@pytest.fixture(scope="package")
def frame():
    """Some items have labels that a page or a spreadsheet could take for code."""
    frame = ratings(users=80, items=120, share=0.3)
    return frame.assign(item=[NASTY[n] if n < len(NASTY) else f"i{n}" for n in frame["item"]])


@pytest.fixture(scope="package")
def data(frame, client, tmp_path_factory):
    return ingest_in_small_blocks(frame, tmp_path_factory.mktemp("data"), client, holdout=0.1)


@pytest.fixture(scope="package")
def gibbs(data, client, tmp_path_factory):
    return pmf.fit(data, tmp_path_factory.mktemp("gibbs"), rank=4, sweeps=100, client=client)


@pytest.fixture(scope="package")
def vb(data, client, tmp_path_factory):
    return pmf.fit(data, tmp_path_factory.mktemp("vb"), model="vbmf", rank=4, client=client)
