"""What a job may do at its `--out` (reuse, resume, replace or refuse), with one writer at a time.

The lease works on a disk or in a bucket, and compares no clocks. Jobs take numbered fencing tokens
by an atomic create, and the highest holds the store. Its holder keeps rewriting a heartbeat. If
that changes a newcomer is refused, and if it stands still for a whole lease the newcomer takes the
next token. Every write checks its token first, which shuts out tasks that a dead job left running.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from pmf_dask.errors import AccessError, InputError, StoreError
from pmf_dask.storage import config
from pmf_dask.storage.checkpoints import STATE, WORK
from pmf_dask.storage.manifest import (
    JOB,
    MANIFEST,
    Job,
    Kind,
    Record,
    header,
    read_record,
    write_record,
)
from pmf_dask.storage.store import Lease, Store

log = logging.getLogger(__name__)

# All that a data set or a run has at its top. A file that a user put beside these is spared.
_OUR_NAMES = {
    *("zarr.json", WORK, STATE, "modes", "blocks", "heldout", "views"),
    *("sources.json", "basis.json"),
    *("posterior", "sample_stats", "warmup_sample_stats", "factors", "diagnostics"),
}


TOKENS = ".pmf-dask-claim"
_BEATS_PER_LEASE = 10
_LOOK_SECONDS = 0.25
_MOST_ATTEMPTS = 40
_WRITE_SECONDS = 5.0  # for the content of a new token to reach a mounted bucket


class Claim:
    """A job and its place. Anything else there is refused, unless `overwrite` may delete it."""

    def __init__(self, store: Store, kind: Kind, recipe: dict[str, Any], overwrite: bool) -> None:
        self._store, self._overwrite = store, overwrite
        self._job = Job(**header(kind), recipe=json.loads(json.dumps(recipe)))

    def is_finished(self) -> bool:
        """Whether the job's result is already there. Raises if something else is."""
        earlier = job_at(self._store)
        if earlier is None or self._overwrite:
            return False
        self._require_same(earlier)
        if self._store.get(MANIFEST) is None:
            return False
        self._tidy()  # after a job that was killed at its very end
        return True

    @contextlib.contextmanager
    def held(self) -> Iterator[Store | None]:
        """The store, for this job alone to write to, or None if the job is finished there.

        The job ends by writing its manifest. What it keeps under `work/` is then deleted.
        """
        if self.is_finished():
            yield None
            return
        self._store.make_folder()
        with leased(self._store) as own:
            if self.is_finished():  # by the job that we waited for
                yield None
                return
            if self._overwrite:
                discard(own)
            write_record(own, JOB, self._job, sealed=False)
            yield own
        self._tidy()

    def _tidy(self) -> None:
        """A finished store needs neither scratch files nor a claim."""
        with contextlib.suppress(AccessError):  # reusing a result needs no right to write
            if MANIFEST in (names := self._store.children()):
                for name in {WORK, TOKENS}.intersection(names):
                    self._store.delete(name)

    def _require_same(self, earlier: Job) -> None:
        job = self._job
        if (earlier.kind, earlier.recipe) != (job.kind, job.recipe):
            keys = sorted({*earlier.recipe, *job.recipe})
            changed = [key for key in keys if earlier.recipe.get(key) != job.recipe.get(key)]
            detail = f" that differs in: {', '.join(changed)}" if earlier.kind == job.kind else ""
            raise InputError(
                f"{self._store} already holds a {earlier.kind}{detail}. Choose another --out, or "
                "replace it with --overwrite."
            )


def discard(store: Store) -> None:
    """Delete a store of ours, in an order that leaves it unfinished, but ours, if we are killed."""
    store.delete(MANIFEST)
    for name in store.children():
        if name in _OUR_NAMES:
            store.delete(name)
    store.delete(JOB)


def remove(store: Store) -> None:
    """The same, with its folder. Raises if it is not ours, or if a living job is writing it."""
    if job_at(store) is not None:
        with leased(store) as own:
            discard(own)


def job_at(store: Store) -> Job | None:
    names = store.children()  # first, or a job that starts just now would pass for foreign files
    with contextlib.suppress(StoreError):
        if job := read_record(store, JOB, Job):
            return job
    # A write of job.json that was killed leaves a temporary file named after it.
    if any(name != TOKENS and not name.startswith(f"{JOB}#") for name in names):
        raise InputError(
            f"{store} holds files that are not a pmf-dask store, so it is left alone, even with "
            "--overwrite. Choose a new or empty folder for --out."
        )
    return None


def holds_another(store: Store, recipe: dict[str, Any]) -> bool:
    return (job := job_at(store)) is not None and job.recipe != json.loads(json.dumps(recipe))


class BusyError(InputError):
    """A living job is writing there."""


class Token(Record):
    token: str
    host: str
    pid: int
    pid_space: str | None  # equal where pids name the same processes
    lease_seconds: float

    def is_surely_dead(self) -> bool:
        if self.pid_space is None or self.pid_space != _pid_space():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


@contextlib.contextmanager
def leased(store: Store) -> Iterator[Store]:
    """Hold `store`. Yields it with a lease that ends when the hold does."""
    token = Token(
        token=uuid.uuid4().hex,
        host=socket.gethostname(),
        pid=os.getpid(),
        pid_space=_pid_space(),
        lease_seconds=config.seconds("claim-lease"),
    )
    lease, ended = _acquire(store, token), threading.Event()
    heartbeat = threading.Thread(
        target=_beat, args=(lease, token.lease_seconds / _BEATS_PER_LEASE, ended), daemon=True
    )
    heartbeat.start()
    try:
        yield Store(store.url, lease)
    finally:
        ended.set()
        heartbeat.join(token.lease_seconds / _BEATS_PER_LEASE)
        # A heartbeat that hangs means that the store is down. The token will then lapse by itself.
        if not heartbeat.is_alive():
            _release(store, lease)


def _acquire(store: Store, token: Token) -> Lease:
    content = token.model_dump_json().encode()
    for attempt in range(_MOST_ATTEMPTS):
        time.sleep(_LOOK_SECONDS if attempt > 1 else 0)
        last = max(_numbers(store), default=0)
        if last:
            _outwait(store, last)
        if not store.put_if_absent(_key(last + 1), content):
            continue
        numbers = _numbers(store)
        if max(numbers, default=0) == last + 1:
            older = [_key(number) for number in numbers if number <= last]
            store.delete_objects(older + [_heartbeat_key(key) for key in older])
            return Lease(store, _key(last + 1), content)
        store.delete_objects([_key(last + 1)])
    raise AccessError(
        f"Cannot claim {store}: its listing does not show what is written to it. Check the "
        "server, or turn off the mount's cache of listings, then repeat the command."
    )


def _outwait(store: Store, number: int) -> None:
    """Returns once that token is given up or its holder is dead. Raises if the holder lives."""
    key = _key(number)
    holder = _holder(store, key)
    if holder is None or holder.is_surely_dead():
        return
    who = f"process {holder.pid} on {holder.host}"
    log.info("%s is claimed by %s. Checking whether that job is alive.", store, who)
    before, deadline = store.get(_heartbeat_key(key)), time.monotonic() + holder.lease_seconds
    while time.monotonic() < deadline and not holder.is_surely_dead():
        time.sleep(_LOOK_SECONDS)
        heartbeat = store.get(_heartbeat_key(key))
        if store.get(key) is None:
            return
        if heartbeat is not None and heartbeat != before:
            raise BusyError(
                f"Another job ({who}) is writing to {store}. Wait for it to end, or choose "
                "another --out."
            )
    log.info("It shows no sign of life, so this job takes over.")


def _holder(store: Store, key: str) -> Token | None:
    """A token that stays unreadable was cut short by a failure that its holder did not survive."""
    deadline = time.monotonic() + _WRITE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(StoreError):
            return read_record(store, key, Token)
        time.sleep(_LOOK_SECONDS)
    return None


def _beat(lease: Lease, interval: float, ended: threading.Event) -> None:
    for count in itertools.count():
        if ended.wait(interval):
            return
        with contextlib.suppress(AccessError):  # the job's own reads and writes will report it
            Store(lease.folder.url, lease).put(_heartbeat_key(lease.key), str(count).encode())


def _release(store: Store, lease: Lease) -> None:
    with contextlib.suppress(OSError):
        if lease.is_valid():
            store.delete_objects([_heartbeat_key(lease.key), lease.key])
        if store.is_local:  # each goes only if it is empty
            os.rmdir(Path(store.url, TOKENS))
            os.rmdir(store.url)


def _numbers(store: Store) -> list[int]:
    return [int(name) for name in (store / TOKENS).children() if name.isdigit()]


def _key(number: int) -> str:
    return f"{TOKENS}/{number}"


def _heartbeat_key(key: str) -> str:
    return f"{key}.pulse"


def _pid_space() -> str | None:
    """A host's name will not do: containers share names, and restart with new pids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None
