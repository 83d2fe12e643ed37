"""A connection to one rank of the replica that made an offer."""

import asyncio
from itertools import count
from typing import Any

import zmq
import zmq.asyncio

from headrace_protocol.replica.curve import present_key
from headrace_protocol.replica.plan_keys import PlanKeys
from headrace_protocol.wire import pack

_BREAKS = (
    zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_numbers = count()  # ZeroMQ frees a closed socket's name only later, so none is used twice


class TransferError(Exception):
    """The pull cannot go on, and writes no more."""


class SourceLink:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        address: str,
        keys: PlanKeys,
        silence_s: float,
        topic: str = "",  # comes before the name of every question
    ) -> None:
        self._address, self._topic = address, topic
        self._silence_s = silence_s
        self._socket = context.socket(zmq.REQ)
        present_key(self._socket, keys)
        self._breaks = self._socket.get_monitor_socket(_BREAKS, f"inproc://breaks-{next(_numbers)}")
        self._poller = zmq.asyncio.Poller()
        for socket in self._socket, self._breaks:
            self._poller.register(socket, zmq.POLLIN)
        self._socket.connect(address)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._breaks.close(linger=0)
        self._socket.close(linger=0)

    async def until_gone(self) -> None:
        await self._breaks.poll()

    async def ask(self, name: str, *arguments: Any) -> bytes:
        try:
            async with asyncio.timeout(self._silence_s):
                await self._socket.send(pack([self._topic + name, *arguments]))
                ready = dict(await self._poller.poll())
        except TimeoutError:
            raise TransferError(f"{self._address} was silent for {self._silence_s:g} s") from None
        if self._socket not in ready:
            raise TransferError(f"{self._address} is gone, or has another plan_secret")
        if not (reply := await self._socket.recv()):
            raise TransferError("the offer was withdrawn")
        return reply
