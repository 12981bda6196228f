"""Tiles, the cost model, chains side by side, and slow workers."""

import itertools
import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st

import pmf_dask as pmf
from pmf_dask.engine import balance, epoch, rounds
from pmf_dask.engine.communication import Mailbox
from pmf_dask.engine.cost import Workload
from pmf_dask.engine.partition import Partition
from pmf_dask.engine.shard import Shard
from pmf_dask.engine.sweep import Sweeper
from pmf_dask.engine.tree import TreeSum
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.plan import make_plan
from pmf_dask.ingestion import pipeline
from pmf_dask.ingestion.options import IngestOptions
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.store import Store
from tests.operations.rig import IN_PROCESS, bits
from tests.runs import command


@given(st.integers(1, 40), st.randoms())
def test_a_tree_sum_is_the_same_however_its_terms_are_shared(count, random):
    terms = [{"sum": 10 ** random.uniform(-9, 9), "order": [n]} for n in range(count)]
    alone, shared, members = TreeSum(count), TreeSum(count), [TreeSum(count) for _ in range(3)]
    for number in random.sample(range(count), count):
        random.choice(members).add(number, terms[number])
    for number, term in enumerate(terms):
        alone.add(number, term)
    for member in members:
        shared.merge(member.nodes)
    assert shared.total == alone.total
    assert alone.total["order"] == list(range(count))


@pytest.fixture(scope="module")
def tall(client, tmp_path_factory):
    """Rows differ in popularity, and each mode has one that is cut into pieces."""
    rng, shape = np.random.default_rng(0), (6000, 1500)
    rates = [1 / (rng.permutation(size) + size / 100) for size in shape]
    cells = np.column_stack([rng.choice(len(own), 60_000, p=own / own.sum()) for own in rates])
    full = [[(7, n) for n in range(1500)], [(n, 9) for n in range(3000)]]
    cells = np.unique(np.vstack([cells, *full]), axis=0)
    frame = pd.DataFrame(cells, columns=["user", "item"]).assign(count=1 + cells.sum(axis=1) % 3)
    out, options = Store.at(tmp_path_factory.mktemp("tall")), IngestOptions(holdout=0.1)
    pipeline.ingest(frame, out, options, client, block_work=1500)
    data = DatasetReader.open(out.url)
    assert all(max(own.pieces for own in mode) > 1 for mode in data.manifest.blocks)
    return data


class Member:
    """Talks to the other threads of this process."""

    def __init__(self, me, mailboxes):
        self.me, self.size, self.mailboxes = me, len(mailboxes), mailboxes
        self.open, self.deadline = itertools.count().__next__, time.monotonic() + 120

    def send(self, member, channel, turn, message):
        self.mailboxes[member].put(("", self.me, channel, turn), message)

    def receive(self, member, channel, turn):
        return self.mailboxes[self.me].take(("", member, channel, turn), self.check)

    def check(self):
        assert time.monotonic() < self.deadline


def swept(model, data, partition):
    """The first mode's rows, and the bytes that each member has received in a late sweep."""
    mailboxes = [Mailbox() for _ in partition.members]

    def run(member):
        with ThreadPoolExecutor(1) as pool:
            shard = Shard(model, partition, member, data.view_block, np.empty((0, 2), int), pool)
            sweeper, rows = Sweeper(shard, Member(member, mailboxes), pool, 1), shard.zeroed_rows()
            params = sweeper.run(model.start(), rows, {}, (0, 0, 0))
            for number in (1, 2, 101):
                before = sweeper.received_bytes
                params = sweeper.run(model.sweep(number), rows, params, (0, 0, number))
            received = sweeper.received_bytes - before
            return rows["mean"][shard.held_within(0, partition.rows(0, member))], received

    with ThreadPoolExecutor(len(mailboxes)) as members:
        rows, received = zip(*members.map(run, partition.members), strict=True)
    return np.vstack(rows), np.array(received)


@pytest.mark.parametrize(
    ("name", "bands"), [("bpmf", 1), ("bpmf", 5), ("vbmf", 4), ("poisson-nmf", 8)]
)
def test_any_partition_gives_the_same_bits_and_the_predicted_bytes(name, bands, tall, monkeypatch):
    monkeypatch.setattr(rounds, "MESSAGE_BYTES", 20_000)
    model = make_plan(FitOptions(model=name, rank=8), tall).model
    workload = Workload.of(model, tall, bands)
    alone, _ = swept(model, tall, Partition(workload.grid, (1,)))
    for speeds in [(1, 30, 2), (1,) * 8]:
        rows, received = swept(model, tall, partition := Partition(workload.grid, speeds))
        np.testing.assert_array_equal(rows, alone)
        predicted = workload.predict(partition, 10).received
        assert received.sum() == pytest.approx(predicted.sum(), rel=0.2)


def test_the_rows_of_a_band_stay_with_its_worker(tall):
    model, nothing = make_plan(FitOptions(model="bpmf", rank=2), tall).model, np.empty((0, 2), int)
    partition = Partition(Workload.of(model, tall, bands=4).grid, (1, 1))
    with ThreadPoolExecutor(1) as pool:
        shard = Shard(model, partition, 1, tall.view_block, nothing, pool)
    assert shard.held[0].tolist() == list(partition.rows(0, 1))


def test_bands_are_refused_where_rows_must_stay_whole(data, client, tmp_path):
    with pytest.raises(pmf.InputError, match="Drop --bands"):
        pmf.fit(data, tmp_path / "run", model="vbmf", method="svi", bands=2, client=client)


@pytest.mark.parametrize("name", ["bpmf", "poisson-nmf"])
def test_chains_run_side_by_side(name, data, client, two_workers, tmp_path, caplog):
    options = {"model": name, "rank": 3, "sweeps": 40, "chains": 4, "validation": 0}
    options["set"] = {"tolerance": 3e-3} if name != "bpmf" else {}  # so that some starts end early
    with caplog.at_level(logging.INFO, "pmf_dask"):
        run = pmf.fit(data, tmp_path / "two", client=two_workers, **options)
    assert "2 groups of workers run chains side by side" in caplog.text
    assert bits(run) == bits(pmf.fit(data, tmp_path / "one", client=client, **options))


def test_blocks_move_away_from_a_slow_worker(tall, client, tmp_path, monkeypatch):
    options = {"model": "bpmf", "rank": 2, "sweeps": 12, "chains": 1}
    expected = bits(pmf.fit(tall.store.url, tmp_path / "alone", client=client, **options))
    entries, shares = Shard.entries, []

    def slowly(shard, mode, number):
        if shard.member == 1:
            shares.append(shard.partition.shares[1])
            time.sleep(0.005)
        return entries(shard, mode, number)

    monkeypatch.setattr(Shard, "entries", slowly)
    monkeypatch.setattr(balance, "_LEAST_LOSS", 0)
    monkeypatch.setattr("pmf_dask.engine.driver.Driver._next_length", lambda *_: 1)
    with (
        LocalCluster(**IN_PROCESS | {"n_workers": 2}) as cluster,
        Client(cluster, set_as_default=False) as two,
    ):
        assert bits(pmf.fit(tall.store.url, tmp_path / "run", client=two, **options)) == expected
    assert shares[0] == pytest.approx(0.5, abs=0.02)
    assert shares[-1] < 0.4


def test_a_plan_follows_the_link_and_suggests_a_size(tall):
    def plan(link):
        flags = "--model", "bpmf", "--chains", 1, "--workers", 4, "--link", link, "--json"
        return json.loads(command("memory-plan", tall.store.url, *flags).stdout)

    slow = plan(0.001)
    seconds = max(own["received_per_sweep"] for own in slow["workers"]) * 8 / 10**6
    assert seconds < slow["seconds_per_sweep"] < 1.5 * seconds
    assert slow["suggested"]["workers"] == 1
    with pytest.raises(pmf.InputError, match="--link is 0"):
        pmf.memory_plan(tall.store.url, link=0)


def test_a_chain_keeps_its_rows_between_checkpoints(data, client, tmp_path, monkeypatch):
    options = {"model": "bpmf", "rank": 2, "sweeps": 4, "chains": 1, "validation": 0}
    monkeypatch.setattr("pmf_dask.engine.driver.Driver._next_length", lambda *_: 1)
    with monkeypatch.context() as patch:
        patch.setattr(epoch._ChainRunner, "holds", lambda *_: False)
        expected = bits(pmf.fit(data, tmp_path / "read", client=client, **options))
    monkeypatch.delattr(epoch, "read_rows")
    assert bits(pmf.fit(data, tmp_path / "kept", client=client, **options)) == expected
