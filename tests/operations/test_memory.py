"""The memory plan, and streaming."""

import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import pmf_dask as pmf
from pmf_dask.engine import memory, scratch
from pmf_dask.engine import worker_group as group
from pmf_dask.engine.memory import Capacity
from pmf_dask.engine.placement import Planner
from pmf_dask.engine.scratch import ScratchFile
from pmf_dask.engine.shard import Shard
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.plan import make_plan
from pmf_dask.ingestion import pipeline
from pmf_dask.ingestion.options import IngestOptions
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.store import Store
from tests.operations.rig import FITS, bits
from tests.runs import command


@pytest.fixture(scope="module")
def sparse(client, tmp_path_factory):
    """So few entries a row that a share refers to only a part of them."""
    cells = np.unique(np.random.default_rng(0).integers(0, (9000, 3000), (30_000, 2)), axis=0)
    frame = pd.DataFrame(cells, columns=["user", "item"]).assign(count=1 + cells.sum(axis=1) % 3)
    out, options = Store.at(tmp_path_factory.mktemp("sparse")), IngestOptions(holdout=0.1)
    pipeline.ingest(frame, out, options, client, block_work=8000)
    return DatasetReader.open(out.url)


def roomy(workers):
    return [Capacity(str(number), 1, 10**10, 10**10) for number in range(workers)]


@pytest.mark.parametrize("name", FITS)
def test_the_plan_matches_what_a_worker_holds_and_that_falls_with_more(name, sparse):
    model, held = make_plan(FitOptions(model=name, rank=4), sparse).model, []
    for workers in (1, 4, 8):
        (plan,) = Planner.of(model, sparse, None).place(roomy(workers), chains=1).plans
        with ThreadPoolExecutor(1) as pool:
            cells = np.empty((0, 2), np.int32)
            share = Shard(model, plan.partition, 0, sparse.view_block, cells, pool)
        held.append(sum(array.nbytes for array in share.zeroed_rows().values()))
        planned = plan.budgets[0].rows * model.layout.row_bytes / (model.layout.row_bytes + 4)
        assert held[-1] == pytest.approx(planned, rel=0.15)
        assert share.block_bytes == pytest.approx(plan.budgets[0].blocks, rel=0.01)
    assert held[2] < held[1] < held[0]
    assert held[2] < 0.6 * held[0]


@pytest.fixture
def streaming(data, monkeypatch):
    """Leaves room for half the blocks. Lists those read from the data set, and from scratch."""

    def tighten(options):
        (needs,) = pmf.memory_plan(data, **options)["workers"]
        tight = needs["total"] - needs["process"] - needs["blocks"] // 2

        def capacities(addresses, surveys):
            return [Capacity(addresses[0], 2, 10**12, 10**12, taken=10**12 - tight)]

        reads, load = [], Shard._load
        streams, read = [], ScratchFile._read
        monkeypatch.setattr(scratch, "_is_in_memory", lambda _: False)
        monkeypatch.setattr(ScratchFile, "_read", lambda *a: streams.append(a[1]) or read(*a))
        monkeypatch.setattr(memory, "_result_bytes", lambda *_: 0)  # more than tiny blocks take
        monkeypatch.setattr(group, "_capacities", capacities)
        monkeypatch.setattr(Shard, "_load", lambda *a: reads.append(a[1:]) or load(*a))
        return reads, streams

    return tighten


@pytest.mark.parametrize("name", FITS)
def test_streaming_changes_no_bit(name, streaming, data, client, tmp_path):
    options = {"model": name, "rank": 3, "sweeps": 4, "chains": 1, "client": client}
    whole = pmf.fit(data, tmp_path / "whole", **options)
    reads, streams = streaming(options)
    assert bits(pmf.fit(data, tmp_path / "streamed", **options)) == bits(whole)
    assert len(reads) == len(set(reads)) > len(set(streams)) > 0
    assert len(streams) >= 3 * len(set(streams))


def test_a_fit_without_room_is_refused_before_anything_is_written(sparse, tmp_path):
    options = {"model": "vbmf", "rank": 256, "set": {"covariance": "full"}, "memory_limit": "1GB"}
    with pytest.raises(pmf.InputError, match=r"needs [\d.]+ GB .* of its 1.00 GB .*--memory-limit"):
        pmf.fit(sparse.store.url, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_the_limit_that_a_refusal_suggests_is_enough(sparse):
    options = {"model": "vbmf", "rank": 256, "set": {"covariance": "full"}}
    with pytest.raises(pmf.InputError) as caught:
        pmf.memory_plan(sparse.store.url, memory_limit="1GB", **options)
    limit = str(caught.value).partition("Give each worker ")[2].split()[0]
    (worker,) = pmf.memory_plan(sparse.store.url, memory_limit=limit, **options)["workers"]
    assert 0.95 < worker["total"] / worker["usable"] <= 1


def test_the_command_plans_for_a_cluster_that_does_not_exist(data):
    done = command("memory-plan", data, "--workers", 64, "--memory-limit", "8GB", "--json")
    assert [worker["limit"] for worker in json.loads(done.stdout)["workers"]] == [8 * 10**9] * 64


PAGE_FAULTS = """
import resource
import numpy as np
from pmf_dask.engine.allocator import reusing_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        np.ones(2**18)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with reusing_freed_memory():
    with reusing_freed_memory():
        pass
    print(faults())
print(faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="another allocator")
def test_under_a_nanny_freed_arrays_are_reused_while_a_fit_runs():
    nanny = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    counts = subprocess.check_output([sys.executable, "-c", PAGE_FAULTS], env=nanny)
    during, after = map(int, counts.split())
    assert after > 10 * during


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_streamed_blocks_that_a_full_disk_refuses_come_from_the_data_set(
    streaming, data, client, tmp_path, monkeypatch
):
    options = {"model": "bpmf", "rank": 3, "sweeps": 4, "chains": 1, "client": client}
    whole = pmf.fit(data, tmp_path / "whole", **options)
    reads, streams = streaming(options)
    with Path("/dev/full").open("r+b") as full:
        monkeypatch.setattr(scratch, "tempfile", SimpleNamespace(TemporaryFile=lambda dir: full))
        assert bits(pmf.fit(data, tmp_path / "streamed", **options)) == bits(whole)
    assert len(reads) > len(set(reads))
    assert not streams
