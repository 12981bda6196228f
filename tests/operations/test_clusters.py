"""Borrowed clusters, configured ones, and workers that are unfit to work."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import dask
import psutil
import pytest
from distributed import Client, LocalCluster, Security

import pmf_dask as pmf
from deploy.local_stack import HOST, free_ports, scheduler_command, worker_command
from pmf_dask.engine import worker_group
from pmf_dask.engine.cluster import connect
from pmf_dask.fitting import job as fitting
from pmf_dask.fitting.options import FitOptions
from pmf_dask.storage import config
from pmf_dask.storage.dataset import DatasetReader
from pmf_dask.storage.store import Store
from tests.operations.rig import (
    IN_PROCESS,
    StockCluster,
    bits,
    counts,
    fit_arguments,
    get_under_way,
    last_checkpoint,
    leftovers,
    wait_until,
)
from tests.runs import Interrupted

QUICK = {"rank": 3, "sweeps": 6}
DESCRIBED = {"mine": {"class": "distributed.LocalCluster", "options": IN_PROCESS}}


def test_two_fits_share_a_cluster_and_leave_nothing_on_it(data, client, two_workers, tmp_path):
    def fit(seed):
        return pmf.fit(data, tmp_path / str(seed), client=two_workers, seed=seed, **QUICK)

    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(fit, range(2)))
    assert bits(runs[0]) == bits(pmf.fit(data, tmp_path / "alone", client=client, **QUICK))
    assert bits(runs[1]) != bits(runs[0])
    wait_until(lambda: not leftovers(two_workers), "the cluster to be clean")


@pytest.mark.parametrize(
    "workers", [3, pytest.param(14, marks=pytest.mark.slow, id="more than blocks")]
)
def test_a_configured_cluster_that_sends_rows_in_portions(
    workers, data, client, tmp_path, monkeypatch
):
    monkeypatch.setattr("pmf_dask.engine.rounds.MESSAGE_BYTES", 500)
    with dask.config.set({"pmf-dask.clusters": DESCRIBED}):
        run = pmf.fit(data, tmp_path / "run", cluster="mine", workers=workers, **QUICK)
    assert bits(run) == bits(pmf.fit(data, tmp_path / "alone", client=client, **QUICK))


def test_an_adaptive_cluster_is_woken_from_no_workers(data, tmp_path):
    with LocalCluster(**IN_PROCESS) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert pmf.fit(data, tmp_path / "run", client=client, **QUICK).summary()["sweeps"] == 6


def test_an_adaptive_cluster_grows_to_what_the_fit_can_use(data, tmp_path, monkeypatch):
    manifest, sizes = DatasetReader.open(data).manifest, []
    monkeypatch.setattr(worker_group, "ENTRIES_PER_THREAD", manifest.training_entries // 3 + 1)

    def report(progress):
        sizes.append(len(cluster.workers))
        if sizes.count(3) > 20 or len(sizes) > 500:
            raise Interrupted

    with (
        dask.config.set({"pmf-dask.checkpoint-interval": 0.05}),
        LocalCluster(**IN_PROCESS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=0, maximum=8, interval="100ms", wait_count=100)
        options = FitOptions(rank=3, sweeps=10**6)
        with pytest.raises(Interrupted):
            fitting.fit(
                DatasetReader.open(data), Store.at(tmp_path), options, nullcontext(client), report
            )
        assert max(sizes) == 3
        wait_until(lambda: not leftovers(client), "the cluster to be clean")


def test_a_cluster_that_we_started_is_closed_after_a_failure():
    def fail():
        with connect(cluster="mine", workers=1) as client:
            raise KeyError(client.cluster)

    with dask.config.set({"pmf-dask.clusters": DESCRIBED}), pytest.raises(KeyError) as caught:
        fail()
    assert caught.value.args[0].status.name == "closed"


@pytest.mark.parametrize(
    ("clusters", "options", "words"),
    [
        ({}, {}, "DASK_CONFIG"),
        ({"other": {}}, {}, "no cluster 'mine'"),
        ({"mine": {"klass": "x"}}, {}, r"pmf-dask\.clusters\.mine\.class"),
        ({"mine": {"class": "dask_jobqueue.Nope"}}, {}, r"extra \[jobqueue\]"),
        ({"mine": {"class": "distributed.Security", "options": {"x": 1}}}, {}, r"mine\.options"),
        (DESCRIBED, {"threads": 2}, "Give either"),
    ],
)
def test_a_badly_described_cluster_is_refused(clusters, options, words, data, tmp_path):
    with (
        dask.config.set({"pmf-dask.clusters": clusters}),
        pytest.raises(pmf.InputError, match=words),
    ):
        pmf.fit(data, tmp_path / "run", cluster="mine", **options)


@pytest.mark.parametrize("given", ["soon", "", 0, "-1s", None])
def test_a_bad_wait_is_refused(given):
    with (
        dask.config.set({"pmf-dask.worker-wait": given}),
        pytest.raises(pmf.InputError, match="worker-wait"),
    ):
        config.seconds("worker-wait")


def test_nothing_waits_for_ever_on_an_empty_cluster(data, tmp_path):
    with (
        dask.config.set({"pmf-dask.worker-wait": "0.2s"}),
        LocalCluster(**IN_PROCESS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for verb, source in ((pmf.ingest, counts()), (pmf.fit, data)):
            with pytest.raises(pmf.FitError, match=r"no workers.*WORKER_WAIT"):
                verb(source, tmp_path / "out", client=client)


@pytest.mark.slow
def test_unfit_workers_are_reported_before_work_starts(launch, processes, data, tmp_path):
    cluster, out = StockCluster(processes, workers=1), tmp_path / "run"
    fit = fit_arguments("bpmf", data, out, "--scheduler", cluster.address)

    (record := tmp_path / "old/pmf_dask-0.0.1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: pmf-dask\nVersion: 0.0.1\n")
    cluster.add_worker(PYTHONPATH=str(record.parent))
    cluster.wait_for_workers(2)
    assert "has pmf-dask 0.0.1, and this job has" in launch(*fit).end(2)
    assert not out.exists()


@pytest.mark.slow
def test_a_worker_that_cannot_see_a_store_is_reported(launch, processes, data, tmp_path):
    """Each process has a /proc/self/cwd of its own, as each machine has its own disk."""
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("needs /proc")
    cluster, local = StockCluster(processes, workers=1), "/proc/self/cwd"
    (tmp_path / "data").symlink_to(data)
    counts().to_csv(tmp_path / "counts.csv", index=False)
    here = {"prefix": ["env", "-C", tmp_path]}
    for unseen, arguments in {
        "data": ["fit", f"{local}/data", "--out", tmp_path / "run"],
        "b": ["fit", data, "--out", f"{local}/b"],
        "c": ["ingest", tmp_path / "counts.csv", "--out", f"{local}/c"],
    }.items():
        output = launch(*arguments, "--scheduler", cluster.address, **here).end(2)
        assert f"cannot see {local}/{unseen}" in output


@pytest.mark.slow
def test_workers_join_and_retire_during_a_fit(cluster, launch_fits, undisturbed):
    jobs = launch_fits("--scheduler", cluster.address)
    get_under_way(jobs.values())
    for job in jobs.values():
        job.process.send_signal(signal.SIGSTOP)
    with cluster.client() as client:
        leaving = min(client.nthreads())
        cluster.add_worker()
        cluster.add_worker()
        cluster.wait_for_workers(4)
        for job in jobs.values():
            job.process.send_signal(signal.SIGCONT)
        client.retire_workers([leaving], close_workers=True)
        for model, job in jobs.items():
            job.end()
            assert bits(job.out) == undisturbed(model)
        assert any("Worker 2 held" in job.output for job in jobs.values())
        wait_until(lambda: not leftovers(client), "the cluster to be clean")


@pytest.mark.slow
def test_workers_with_different_cpus_give_a_sound_fit(processes, launch_fits, undisturbed):
    cluster = StockCluster(processes, workers=1)
    cluster.add_worker(NUMBA_CPU_NAME="generic")
    cluster.wait_for_workers(2)
    for model, job in launch_fits("--scheduler", cluster.address).items():
        job.end()
        scores, expected = bits(job.out)[1], undisturbed(model)[1]
        assert scores["rmse"] == pytest.approx(expected["rmse"], rel=0.02)
        assert scores["coverage_90"] == pytest.approx(expected["coverage_90"], abs=0.02)


@pytest.mark.slow
def test_memory_stays_flat_over_two_thousand_sweeps(cluster, launch, data, tmp_path):
    def resident():
        tops = [psutil.Process(process.pid) for process in cluster.processes.running.values()]
        return [sum(p.memory_info().rss for p in [top, *top.children()]) for top in tops]

    options = ["--sweeps", 10**6, "--chains", 1, "--rank", 4, "--scheduler", cluster.address]
    often = {"DASK_PMF_DASK__CHECKPOINT_INTERVAL": "1s"}  # Dask's scheduler logs every task
    job, sizes = launch("fit", data, "--out", tmp_path / "run", *options, environment=often), []
    for sweep in (500, 2500):
        job.wait_for(lambda sweep=sweep: last_checkpoint(job.out) >= sweep, f"sweep {sweep}")
        sizes.append(resident())
    assert max(late - early for early, late in zip(*sizes, strict=True)) < 15 * 10**6
    assert len(list((tmp_path / "run/work/checkpoints").iterdir())) <= 3


@pytest.mark.slow
def test_tls_settings_pass_through(processes, launch, data, undisturbed, tmp_path):
    keys, (port,) = Security.temporary(), free_ports(1)
    (tmp_path / "cert.pem").write_text(keys.tls_client_cert)
    (tmp_path / "key.pem").write_text(keys.tls_client_key)
    comm, address = "DASK_DISTRIBUTED__COMM__", f"tls://{HOST}:{port}"
    tls = {f"{comm}REQUIRE_ENCRYPTION": "True", f"{comm}TLS__CA_FILE": str(tmp_path / "cert.pem")}
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        for part in ("cert", "key"):
            tls[f"{comm}TLS__{role}__{part.upper()}"] = str(tmp_path / f"{part}.pem")
    processes.start("scheduler", [*scheduler_command(port), "--protocol", "tls"], tls)
    options = ("--protocol", "tls", "--nworkers", 2, "--nthreads", 1)
    processes.start("workers", worker_command(address, *options), tls)
    for name, where in {"borrowed": ["--scheduler", address], "own": ["--workers", 2]}.items():
        launch(*fit_arguments("vbmf", data, tmp_path / name, *where), environment=tls).end()
        assert bits(tmp_path / name) == undisturbed("vbmf")
    keyless = launch(*fit_arguments("vbmf", data, tmp_path / "no", "--scheduler", address))
    assert "TLS" in keyless.end(2)
