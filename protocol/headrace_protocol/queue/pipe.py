"""One connection to Redis, on which any number of commands await their replies."""

import asyncio
import copy
from collections import deque
from typing import Any

import hiredis
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import DefaultParser
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError
from redis.exceptions import TimeoutError as RedisTimeoutError

from headrace_protocol.service.waiting import first_of


class Pipe(asyncio.Protocol):
    """redis-py connects and logs in, and then this takes over the socket. It never reconnects."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout_s: float = pool.connection_kwargs["socket_timeout"]
        self._reader = hiredis.Reader(
            protocolError=RedisConnectionError, replyError=DefaultParser.parse_error
        )
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._waiting_since = 0.0
        self._closed = asyncio.Event()
        self.life = self._loop.create_task(first_of(self._closed.wait(), self._run(pool)))

    @property
    def is_closed(self) -> bool:
        """The pool can close it too, which over TLS takes as long as the server likes."""
        return self._closed.is_set() or bool(self._transport and self._transport.is_closing())

    def call(self, command: bytes) -> asyncio.Future[Any]:
        """Behind other commands, it leaves with all that are given in this turn of the loop."""
        self._unsent.append(command)
        if not self._replies:
            self._waiting_since = self._loop.time()
            self._flush()
        elif len(self._unsent) == 1:
            self._loop.call_soon(self._flush)
        self._replies.append(reply := self._loop.create_future())
        return reply

    def close(self, error: Exception | None = None) -> None:
        """Every command that has no reply fails, though it may have run."""
        self._closed.set()
        self._unsent.clear()
        if self._transport:
            self._transport.abort()
        error = error or RedisConnectionError("the connection was closed")
        while self._replies:
            if not (reply := self._replies.popleft()).cancelled():
                reply.set_exception(copy.copy(error))  # one traceback would hold every command

    def data_received(self, data: bytes) -> None:
        self._waiting_since = self._loop.time()
        self._reader.feed(data)
        while (value := self._reader.gets()) is not False:
            if isinstance(value, RedisConnectionError):  # such as a login that no longer holds
                self.close(value)
            if self.is_closed:
                return
            if (reply := self._replies.popleft()).cancelled():
                continue
            if isinstance(value, RedisError):
                reply.set_exception(value)
            else:
                reply.set_result(value)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def _flush(self) -> None:
        if self._transport and self._unsent and not self.is_closed:
            commands, self._unsent = self._unsent, []
            self._transport.write(b"".join(commands))

    async def _run(self, pool: ConnectionPool) -> None:
        try:
            connection = await pool.get_connection()
        except Exception as error:  # each caller raises it
            self.close(error)
            return
        try:
            self._transport = connection._writer.transport
            self._transport.set_protocol(self)
            self._waiting_since = self._loop.time()
            self._flush()
            await self._wait_for_silence()
            self.close(RedisTimeoutError("it does not answer"))
        finally:
            self.close()
            await connection.disconnect(nowait=True)
            await pool.release(connection)

    async def _wait_for_silence(self) -> None:
        while True:
            waited_s = self._loop.time() - self._waiting_since if self._replies else 0
            if waited_s >= self._timeout_s:
                return
            await asyncio.sleep(self._timeout_s - waited_s)
