"""Open Redis, and turn its failures into one sentence."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from redis.asyncio import (
    BlockingConnectionPool,
    Connection,
    ConnectionPool,
    Redis,
    SSLConnection,
    UnixDomainSocketConnection,
)
from redis.exceptions import AskError, MovedError, RedisError, TryAgainError

from headrace_protocol.errors import UnavailableError
from headrace_protocol.queue.following_redis import FollowingRedis, MovablePool
from headrace_protocol.queue.keys import QueueKeys
from headrace_protocol.queue.pipelined_redis import PipelinedRedis
from headrace_protocol.queue.primary_search import ClusterSearch, PrimarySearch, SentinelSearch
from headrace_protocol.queue.redis_url import Address, RedisUrl, parse_redis_url

# A blocking read must be shorter than this.
TIMEOUT_S = 5.0
_GUIDE_TIMEOUT_S = 1.0  # a search for the primary waits for its slowest guide
_MAX_CONNECTIONS = 64


async def connect(url: str, name: str) -> Redis:
    """A client of the server that holds the queue `name`, which has answered a ping.

    A failed command is not sent again unasked.
    """
    async with AsyncExitStack() as on_failure:
        with explaining_failures():
            redis = await _open(parse_redis_url(url), name)
            on_failure.push_async_callback(redis.aclose)
            await redis.ping()
        on_failure.pop_all()
    return redis


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Raise UnavailableError for a Redis error, without the URL, which may hold a password."""
    try:
        yield
    except RedisError as error:
        raise UnavailableError(f"Redis is unavailable: {_reason(error)}.") from None


async def _open(url: RedisUrl, name: str) -> Redis:
    options = _options(url, TIMEOUT_S) | url.login
    options |= {"db": url.db, "max_connections": _MAX_CONNECTIONS}
    if url.kind == "unix":
        options |= {"connection_class": UnixDomainSocketConnection, "path": url.name}
        return PipelinedRedis(BlockingConnectionPool(**options))
    if url.kind == "server":
        return PipelinedRedis(BlockingConnectionPool(**url.addresses[0]._asdict(), **options))
    search = _primary_search(url, name)
    try:
        return FollowingRedis(MovablePool(await search.find(), **options), search)
    except BaseException:
        await search.aclose()
        raise


def _primary_search(url: RedisUrl, name: str) -> PrimarySearch:
    login = url.sentinel_login if url.kind == "sentinel" else url.login
    options = _options(url, _GUIDE_TIMEOUT_S) | login

    def open_guide(address: Address) -> Redis:
        return Redis.from_pool(ConnectionPool(**address._asdict(), **options))

    if url.kind == "sentinel":
        return SentinelSearch(url.addresses, open_guide, url.name)
    return ClusterSearch(url.addresses, open_guide, QueueKeys(name).requests)


def _options(url: RedisUrl, timeout_s: float) -> dict[str, Any]:
    return {
        "connection_class": Connection if url.tls is None else SSLConnection,
        "protocol": 2,
        "driver_info": None,  # an ACL would have to allow CLIENT SETINFO, or log each refusal
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
        **(url.tls or {}),
    }


def _reason(error: RedisError) -> str:
    if isinstance(error, MovedError):
        return "it is a node of a Cluster, so redis_url must begin with redis+cluster://"
    if isinstance(error, AskError | TryAgainError):
        return "the queue's slot is being moved"
    return str(error).rstrip(".")
