"""The scheduler's end of the ZeroMQ connections to its worker's ranks."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from typing import NoReturn

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from headrace_protocol.errors import HeadraceError
from headrace_protocol.replica.adapters import AdapterLoaded, AdapterPiece, LoadAdapter
from headrace_protocol.replica.curve import admit_only
from headrace_protocol.replica.plan import (
    MAX_MESSAGE_BYTES,
    Gap,
    Leaving,
    Memory,
    Message,
    Plan,
    Prepare,
    Prepared,
    Ready,
    Reset,
    StepDone,
    StepResult,
    decode,
    encode,
    rank_identity,
)
from headrace_protocol.replica.plan_keys import plan_keys
from headrace_protocol.replica.transfers import Pulled
from headrace_protocol.settings.scheduler import SchedulerSettings
from headrace_scheduler.frames import Frames

_RETRY_S = 0.05
_READY_TIMEOUT_S = 5.0
_WATCH_MS = 100
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL  # a peer without a key may see that first, and hang up
)
_log = logging.getLogger(__name__)


class WorkerLostError(Exception):
    """The worker's state is no longer known, so this epoch is over."""


class WorkerLink:
    def __init__(self, settings: SchedulerSettings) -> None:
        keys = plan_keys(settings)
        self.leaving = asyncio.Event()
        self.readies: list[Ready] = []  # of each rank, for the epoch that is open
        self._grid, self._role = settings.grid, settings.role
        self._ranks = {rank_identity(rank): rank for rank in range(self._grid.ranks)}
        self._step_timeout_s = settings.step_timeout_s
        self._context = zmq.asyncio.Context()
        self._socket = _router(self._context, round(settings.lease_s * 1000))
        self._events = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | _REFUSALS)
        self._frames = Frames(self._socket)
        self._warned_of: set[int] = set()  # once a kind, so a port scan hides no wrong secret
        self._start_counting()
        self._authenticator = admit_only(self._socket, keys) if keys else None
        try:
            self._socket.bind(settings.plan_address)
        except zmq.ZMQError as error:
            self.close()
            reason = zmq.strerror(error.errno or 0).lower()
            message = f"Cannot listen for a worker on {settings.plan_address}: {reason}."
            raise HeadraceError(message) from None

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._frames.close()
        self._context.destroy(linger=0)

    async def open_epoch(self) -> Ready:
        """Wait, for as long as a model takes to load, for ranks with every slot empty."""
        while True:
            while await self._events.poll(0):
                await self._next_disconnection()
            self._start_counting()
            with suppress(WorkerLostError, TimeoutError):
                async with asyncio.timeout(_READY_TIMEOUT_S):
                    await self.send(Reset(self._epoch, self._grid, self._role))
                    self.readies = await self._receive_readies()
                    memory = _total(each.memory for each in self.readies)
                    return self.readies[self._grid.sampler]._replace(memory=memory)
            await asyncio.sleep(_RETRY_S)

    async def send(self, message: Reset | Plan | Prepare | AdapterPiece | LoadAdapter) -> None:
        """To every rank, except that only the one that samples needs a grammar."""
        if isinstance(message, Plan):
            if self._sent == self._returned:
                self._waiting_since = time.monotonic()
            self._sent += 1
        packed = encode(message)
        ranks = [self._grid.sampler] if isinstance(message, Prepare) else self._ranks.values()
        for rank in ranks:
            try:
                await self._frames.send(rank_identity(rank), packed)
            except zmq.ZMQError:
                raise WorkerLostError(f"{self._name(rank)} is not connected") from None

    async def next_result(self) -> StepResult | Prepared | Pulled | AdapterLoaded:
        """A step's result is held back until every rank is done, as is a pull's or a load's."""
        while not all(self._reports):
            rank, message = await self._receive()
            reports = self._reports[rank]
            match message:
                case Leaving():
                    self.leaving.set()
                case Prepared():
                    return message
                case Pulled(ticket=ticket):
                    self._pulled[ticket].append(message)
                    if len(self._pulled[ticket]) == len(self._ranks):
                        return reduce(Pulled.joined, self._pulled.pop(ticket))
                case AdapterLoaded(digest=digest):
                    self._loaded[digest].append(message)
                    if len(self._loaded[digest]) == len(self._ranks):
                        return reduce(AdapterLoaded.joined, self._loaded.pop(digest))
                case StepResult() | StepDone() if message.step == self._returned + len(reports):
                    reports.append(message)
                case _:
                    lost = "plan" if isinstance(message, Gap) else "result"
                    raise WorkerLostError(f"a {lost} went missing")
        self._returned += 1
        self._waiting_since = time.monotonic()
        return _of_all_ranks([each.popleft() for each in self._reports], self._grid.sampler)

    async def watch(self) -> NoReturn:
        """A connection that comes back may have dropped messages, so any break ends the epoch."""
        while True:
            has_event = await self._events.poll(_WATCH_MS)
            if has_event and (fd := await self._next_disconnection()) in self._ranks_by_fd:
                name = self._name(self._ranks_by_fd[fd])
                raise WorkerLostError(f"{name} disconnected, or stopped answering")
            waited_s = time.monotonic() - self._waiting_since
            if self._sent > self._returned and waited_s > self._step_timeout_s:
                raise WorkerLostError(f"the worker finished no step in {self._step_timeout_s:g} s")

    def _name(self, rank: int) -> str:
        return f"rank {rank}" if len(self._ranks) > 1 else "the worker"

    def _start_counting(self) -> None:
        self._epoch, self._sent, self._returned = secrets.randbits(63), 0, 0
        self._reports = [deque[StepResult | StepDone]() for _ in self._ranks]
        self._pulled = defaultdict[str, list[Pulled]](list)  # by ticket
        self._loaded = defaultdict[str, list[AdapterLoaded]](list)  # by digest
        self._ranks_by_fd: dict[object, int] = {}
        self._waiting_since = time.monotonic()
        self.leaving.clear()

    async def _next_disconnection(self) -> int | None:
        """Its file descriptor, or None for another event. Strangers come and go too."""
        event = parse_monitor_message(await self._events.recv_multipart())
        if event["event"] == zmq.EVENT_DISCONNECTED:
            return event["value"]
        if event["event"] not in self._warned_of:
            self._warned_of.add(event["event"])
            _log.warning("Refused a peer on the plan address; a worker needs the same plan_secret.")
        return None

    async def _receive_readies(self) -> list[Ready]:
        readies: dict[int, Ready] = {}
        while len(readies) < len(self._ranks):
            rank, message = await self._receive()
            if not isinstance(message, Ready):
                raise WorkerLostError(f"{self._name(rank)} is not ready")
            readies[rank] = message
        return [readies[rank] for rank in sorted(readies)]

    async def _receive(self) -> tuple[int, Message]:
        """The next message of this epoch, and the rank that sent it."""
        while True:
            identity, frame = await self._frames.receive()
            message, rank = decode(frame.bytes), self._ranks.get(identity)
            if message.epoch == self._epoch and rank is not None:
                if isinstance(message, Ready):
                    self._ranks_by_fd[frame.get(zmq.SRCFD)] = rank
                return rank, message


def _of_all_ranks(reports: list[StepResult | StepDone], sampler: int) -> StepResult:
    result = reports[sampler]
    assert isinstance(result, StepResult)
    if len(reports) == 1:
        return result
    return result._replace(
        busy_ms=max(each.busy_ms for each in reports),
        memory=_total(each.memory for each in reports),
        onloaded_step=min(each.onloaded_step for each in reports),
    )


def _total(memories: Iterable[Memory]) -> Memory:
    return Memory._make(map(sum, zip(*memories, strict=True)))


def _router(context: zmq.asyncio.Context, silence_ms: int) -> zmq.asyncio.Socket:
    socket = context.socket(zmq.ROUTER)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
    socket.setsockopt(zmq.HEARTBEAT_IVL, silence_ms // 5)
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, silence_ms)
    return socket
