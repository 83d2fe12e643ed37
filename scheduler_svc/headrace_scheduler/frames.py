"""Send and receive on a ROUTER socket, in less time than pyzmq's own asyncio calls take."""

import asyncio
from typing import Any

import zmq

from headrace_protocol.service.waiting import next_time

_FULL_RETRY_S = 0.001
# As plain numbers, since combining pyzmq's flags is slow.
_NOW, _NOW_AND_MORE, _READABLE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)


class Frames:
    """ZeroMQ's descriptor says only that something has changed, and any call may use that up."""

    def __init__(self, router: zmq.Socket[Any]) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Socket.shadow(router)
        self._descriptor = router.fileno()
        self._has_message = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._look)

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)

    async def send(self, identity: bytes, body: bytes) -> None:
        """Waits while that peer's queue is full. Raises ZMQError if it is not connected."""
        while True:
            try:
                self._socket.send(identity, _NOW_AND_MORE)
                self._socket.send(body, _NOW)
                return
            except zmq.Again:
                pass
            finally:
                self._look()
            await asyncio.sleep(_FULL_RETRY_S)

    async def receive(self) -> tuple[bytes, zmq.Frame]:
        while not self._look():
            await next_time(self._has_message)
        identity, body = self._socket.recv_multipart(_NOW, copy=False)
        return identity.bytes, body

    def _look(self) -> bool:
        if has_message := bool(int(self._socket.get(zmq.EVENTS)) & _READABLE):
            self._has_message.set()
        return has_message
