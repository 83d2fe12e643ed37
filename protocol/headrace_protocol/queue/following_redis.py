"""A Redis client that follows a queue's primary from one server to another."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import MovedError, RedisError

from headrace_protocol.queue.pipelined_redis import PipelinedRedis
from headrace_protocol.queue.primary_search import PrimarySearch
from headrace_protocol.queue.redis_url import Address
from headrace_protocol.service.waiting import first_of

# A primary that has been replaced can go on taking writes, which are lost, so it is not enough to
# search after a failure.
_SEARCH_INTERVAL_S = 1.0
_LEAST_INTERVAL_S = 0.1
_log = logging.getLogger(__name__)


class MovablePool(BlockingConnectionPool):
    def __init__(self, address: Address, **options: Any) -> None:
        super().__init__(**address._asdict(), **options)
        self.address = address

    async def move_to(self, address: Address) -> None:
        """Breaks every connection, which tells each subscriber that writes may have been lost."""
        self.address = address
        connections = [*self._available_connections, *self._in_use_connections]
        await asyncio.gather(*(each.disconnect(nowait=True) for each in connections))

    async def ensure_connection(self, connection: Any) -> None:
        if (connection.host, connection.port) != self.address:
            await connection.disconnect(nowait=True)
            connection.host, connection.port = self.address
        await super().ensure_connection(connection)
        if (connection.host, connection.port) != self.address:
            raise RedisConnectionError("the queue's primary has just changed")


class FollowingRedis(PipelinedRedis):
    def __init__(self, pool: MovablePool, search: PrimarySearch) -> None:
        super().__init__(pool)
        self._pool = pool
        self._search = search
        self._has_failed = asyncio.Event()
        self._closing = asyncio.Event()
        self._following = asyncio.create_task(first_of(self._follow(), self._closing.wait()))

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().execute_command(*args, **options)
        except RedisError as error:
            self._has_failed.set()
            if isinstance(error, MovedError):
                raise RedisConnectionError("the queue's slot has just moved") from None
            raise

    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        self._closing.set()
        await asyncio.wait([self._following])
        await self._search.aclose()
        await super().aclose()

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_LEAST_INTERVAL_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(_SEARCH_INTERVAL_S - _LEAST_INTERVAL_S):
                    await self._has_failed.wait()
            self._has_failed.clear()
            with suppress(RedisError):  # with no guide, the last known primary is the best guess
                if (primary := await self._search.find()) != self._pool.address:
                    _log.info("The queue's Redis is now %s.", primary)
                    await self._pool.move_to(primary)
