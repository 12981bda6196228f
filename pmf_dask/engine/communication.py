"""How the workers of a fit talk to each other.

Messages go over Dask's connections, one to each peer. A task for each would cost milliseconds of
the scheduler's time, several times a sweep.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Protocol, Self

from pmf_dask.engine.watch import RetryableError

if TYPE_CHECKING:
    from distributed import Worker
    from distributed.comm import Comm

LEADER = 0  # computes the global values, so that workers with different CPUs cannot disagree


class Communicator(Protocol):
    """Every member opens the same channels in the same order."""

    @property
    def size(self) -> int: ...

    @property
    def me(self) -> int: ...

    def open(self) -> int:
        """A new channel."""

    def send(self, member: int, channel: int, turn: int, message: Any) -> None:
        """It does not wait for a receipt, so the message must not change."""

    def receive(self, member: int, channel: int, turn: int) -> Any: ...


class SingleWorker:
    size, me = 1, LEADER

    def open(self) -> int:
        return 0

    def send(self, member: int, channel: int, turn: int, message: Any) -> None:
        raise LookupError(member)

    def receive(self, member: int, channel: int, turn: int) -> Any:
        raise LookupError(member)


def all_to_all(comm: Communicator, messages: list[Any]) -> list[Any]:
    channel = comm.open()
    for member, message in enumerate(messages):
        if member != comm.me:
            comm.send(member, channel, 0, message)
    return [own if m == comm.me else comm.receive(m, channel, 0) for m, own in enumerate(messages)]


def from_leader(comm: Communicator, value: Any) -> Any:
    channel = comm.open()
    if comm.me != LEADER:
        return comm.receive(LEADER, channel, 0)
    for member in range(LEADER + 1, comm.size):
        comm.send(member, channel, 0, value)
    return value


HANDLER = "pmf_dask_message"
_PATIENCE = 0.2  # seconds between looks at whether the epoch was called off


Key = tuple[str, int, int, int]


class Mailbox:
    """Messages are keyed by their epoch, sender, channel and turn."""

    def __init__(self) -> None:
        self._messages: dict[Key, Any] = {}
        self._arrival = threading.Condition()

    def put(self, key: Key, message: Any) -> None:
        with self._arrival:
            self._messages[key] = message
            self._arrival.notify_all()

    def take(self, key: Key, check: Callable[[], None]) -> Any:
        with self._arrival:
            while key not in self._messages:
                check()
                self._arrival.wait(_PATIENCE)
            return self._messages.pop(key)


class WorkerCommunicator:
    """Among the workers at `addresses`, for one epoch. `check` raises once it is off."""

    def __init__(
        self,
        worker: Worker,
        addresses: tuple[str, ...],
        group: str,
        epoch: str,
        mailbox: Mailbox,
        check: Callable[[], None],
    ) -> None:
        self.size, self.me = len(addresses), addresses.index(worker.address)
        self._worker, self._addresses, self._group, self._epoch = worker, addresses, group, epoch
        self._mailbox, self._check = mailbox, check
        self._channels = itertools.count()
        self._sending: list[concurrent.futures.Future[None]] = []
        self._connections: dict[int, Comm] = {}
        self._locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def open(self) -> int:
        self._look()
        return next(self._channels)

    def send(self, member: int, channel: int, turn: int, message: Any) -> None:
        self._start(self._send(member, (self._epoch, self.me, channel, turn), message))

    def receive(self, member: int, channel: int, turn: int) -> Any:
        return self._mailbox.take((self._epoch, member, channel, turn), self._look)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Dask goes on dialling a dead peer, so this does not simply wait for the last messages."""
        try:
            for member in range(self.size) if kind is None else ():
                self._start(self._await_receipt(member))
            while self._sending and kind is None:
                concurrent.futures.wait(self._sending, _PATIENCE)
                self._look()
        finally:
            for sending in self._sending:
                sending.cancel()
            self._start(self._hang_up())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        loop = self._worker.loop.asyncio_loop  # type: ignore[attr-defined]
        self._sending.append(asyncio.run_coroutine_threadsafe(work, loop))

    def _look(self) -> None:
        self._check()
        try:
            for sending in [own for own in self._sending if own.done()]:
                self._sending.remove(sending)
                sending.result()
            if any(own.closed() for own in list(self._connections.values())):
                raise ConnectionError("the connection has closed")
        except (OSError, RuntimeError, concurrent.futures.CancelledError) as error:
            raise RetryableError(
                f"The worker at {self._worker.address} cannot reach another: {error}"
            ) from error

    async def _send(self, member: int, key: Key, message: Any) -> None:
        """A reply to each would cost both ends half as much again."""
        from distributed.comm import connect  # a chain in memory never imports Dask
        from distributed.protocol import Serialize

        content = {"group": self._group, "key": key, "message": Serialize(Envelope(message))}
        async with self._locks[member]:
            if member not in self._connections:
                security = self._worker.connection_args
                self._connections[member] = await connect(self._addresses[member], **security)
            await self._connections[member].write({"op": HANDLER, "reply": False, **content})

    async def _await_receipt(self, member: int) -> None:
        async with self._locks[member]:
            if connection := self._connections.get(member):
                await connection.write({"op": "echo"})
                await connection.read()
                self._connections.pop(member).abort()

    async def _hang_up(self) -> None:
        for connection in self._connections.values():
            connection.abort()


class Envelope:
    """Makes Dask pickle a message whole, its arrays uncopied, rather than walk through it."""

    def __init__(self, content: Any) -> None:
        self.content = content
