"""The cost model against measured bytes and seconds, and what it says of ten billion entries.

The links are shaped in a network namespace of their own, which needs Linux, `unshare` and `tc`.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dask.utils import parse_bytes
from distributed import Client

from benchmarks.bench import Bench, print_head, print_row
from benchmarks.speed import GIBBS, POISSON, sweep
from deploy.local_stack import HOST, Processes, scheduler_command, worker_command
from pmf_dask.engine.cost import Workload
from pmf_dask.engine.partition import Grid, Partition
from pmf_dask.fitting.options import FitOptions
from pmf_dask.fitting.plan import make_plan
from pmf_dask.storage.dataset import BlockInfo, DatasetReader

TRAFFIC = [
    ("ratings tall", GIBBS),
    ("ratings tall", f"{GIBBS} --bands 4"),
    ("ratings tall", f"{GIBBS} --bands 16"),
    ("counts tall", POISSON),
    ("counts tall", f"{POISSON} --bands 16"),
]
LINKS = [  # the data, its fit on two workers of one thread, and its sweeps
    ("ratings 10m", FitOptions(model="bpmf"), 10),
    ("ratings tall", FitOptions(model="bpmf"), 5),
    ("ratings 10m", FitOptions(model="vbmf"), 8),
    ("counts tall", FitOptions(model="poisson-nmf"), 5),
    ("counts tall", FitOptions(model="poisson-nmf", bands=2), 5),
]
FREE, SHAPED = 100, (0.6, 0.15)  # Gbit/s. 0.6 is to one core as 10 is to sixteen
TEN_BILLION = [(50_000_000, 500_000), (50_000_000, 1_000_000), (10_000_000, 200_000)]
# Dask's monitors, in the scheduler and the nannies too, would take from the two workers' cores.
_UNWATCHED = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
}
_PORT, _HOSTS = 8786, ("127.0.0.10", "127.0.0.11")  # in our own namespace


def predicted(bench: Bench, data: str, flags: str) -> dict:
    return bench.product("memory-plan", bench.dataset(data), *f"--chains 1 {flags}".split())


def traffic(bench: Bench) -> None:
    print_head("Data", "Fit on 16 workers", "MB of rows held", "MB received a sweep", "Predicted")
    for data, flags in (own for own in TRAFFIC if bench.wants("traffic {} {}".format(*own))):
        flags_on_many = f"{flags} --workers 16 --threads 1"
        fit = f"--sweeps 3 --chains 1 --validation 0 --overwrite {flags_on_many}".split()
        line = [sys.executable, "-m", "pmf_dask", "fit", bench.dataset(data), *fit]
        log = subprocess.run(
            [*line, "--out", bench.work / "run.zarr"], capture_output=True, text=True
        )
        found = re.findall(r"held (.*) of rows .* received (.*) a sweep", log.stderr)
        held, received = (max(map(parse_bytes, own)) / 1e6 for own in zip(*found, strict=True))
        workers = predicted(bench, data, flags_on_many)["workers"]
        print_row(data, flags, held, received, max(w["received_per_sweep"] for w in workers) / 1e6)


def shape_links(link: float) -> None:
    for number in range(1, len(_HOSTS) + 1):
        line = f"tc class replace dev lo parent 1: classid 1:{number} htb rate {link}gbit"
        subprocess.run(f"{line} burst 128k cburst 128k quantum 60000".split(), check=True)


@contextmanager
def shaped_cluster(bench: Bench) -> Iterator[str]:
    """Each worker has an address on loopback, and a queue that limits what reaches it."""
    lines = ["ip link set lo up mtu 1500", "tc qdisc add dev lo root handle 1: htb"]
    lines += [
        f"tc filter add dev lo parent 1: protocol ip u32 match ip dst {host} flowid 1:{number}"
        for number, host in enumerate(_HOSTS, 1)
    ]
    for line in lines:
        subprocess.run(line.split(), check=True)
    with Processes(bench.work / "logs", grace_seconds=0) as processes:
        processes.start("scheduler", scheduler_command(_PORT), _UNWATCHED)
        address, sizes = f"tcp://{HOST}:{_PORT}", ("--nthreads", 1, "--memory-limit", "4GB")
        for host in _HOSTS:
            processes.start(host, worker_command(address, *sizes, host=host), _UNWATCHED)
        with Client(address, timeout=60) as client:
            client.wait_for_workers(len(_HOSTS))
        yield address


def links(bench: Bench) -> None:
    """Cores drift, so the model also gets the speed that they had just before, on a free link."""
    if "shaped" not in bench.only:
        line = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __spec__.name]
        places = "--work", str(bench.work), "--scale", str(bench.scale)
        subprocess.run([*line, "shaped", *places], check=True)
        return
    print_head("Data", "Fit", "Gbit/s", "Seconds", "Error", "Error at the cores' speed")
    with shaped_cluster(bench) as address:
        for name, options, sweeps in LINKS:
            data = DatasetReader.open(bench.dataset(name))
            workload = Workload.of(make_plan(options, data).model, data, options.bands)
            fit = f"--model {options.model} --bands {workload.grid.bands}"
            flags, speed = f"{fit} --warmup {sweeps - 1} --scheduler {address}", 1.0
            for link in (FREE, *SHAPED):
                shape_links(link)
                own = sweep(bench, name, 32, sweeps, flags)["seconds_per_sweep"]
                models = [
                    workload.predict(Partition(workload.grid, (each,) * len(_HOSTS)), link).seconds
                    for each in (1.0, speed)
                ]
                speed = models[0] / own if link == FREE else speed
                print_row(name, fit, link, own, *(f"{model / own - 1:+.0%}" for model in models))


def ten_billion(bench: Bench) -> None:
    """Rows are as unequally popular as those of the tall matrix."""
    print_head("Shape", "Fit", "Threads", "Bands", "Seconds", "MB received", "Efficiency")
    for name, data in (("bpmf", "ratings"), ("vbmf", "ratings"), ("poisson-nmf", "counts")):
        small = DatasetReader.open(bench.dataset(f"{data} tall"))
        like = Workload.of(make_plan(FitOptions(model=name), small).model, small)
        for shape in TEN_BILLION:
            workload = replace(like, grid=Grid([_even_blocks(size, 10**10) for size in shape]))
            own = workload.in_bands(workload.usual_bands())
            for threads in (8, 16):
                alone, (seconds, received) = own.on(1, threads).seconds, own.on(64, threads)
                figures = seconds, received.max() / 1e6, f"{alone / 64 / seconds:.0%}"
                print_row("{:,} x {:,}".format(*shape), name, threads, own.grid.bands, *figures)


def _even_blocks(rows: int, entries: int, count: int = 2**14) -> list[BlockInfo]:
    each = {"entries": entries // count, "masked": 0, "checksums": {}}
    return [
        BlockInfo(start=rows * n // count, stop=rows * (n + 1) // count, **each)
        for n in range(count)
    ]


if __name__ == "__main__":
    bench = Bench.from_arguments(__doc__)
    if any(bench.wants("traffic {} {}".format(*own)) for own in TRAFFIC):
        traffic(bench)
    if bench.wants("links shaped"):
        links(bench)
    if bench.wants("ten billion"):
        ten_billion(bench)
