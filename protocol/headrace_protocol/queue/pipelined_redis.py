"""A Redis client whose callers share a few open connections.

Taking a connection from redis-py's pool for each command costs as much as Redis takes to run one of
our scripts, and a burst of thousands would wait for the pool, and time out there.
"""

import asyncio
from typing import Any, Literal

from hiredis import pack_command
from redis.asyncio import ConnectionPool, Redis

from headrace_protocol.queue.pipe import Pipe

_LARGE_BYTES = 2**18

# Replies come in order, so a command that waits, or takes long to send, must keep from the rest.
Kind = Literal["usual", "large", "blocking"]


class PipelinedRedis(Redis):
    """It owns its pool. Subscriptions and redis-py's own pipelines take connections as ever."""

    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__(connection_pool=pool)
        self._pipes: dict[Kind, Pipe] = {}

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        name = args[0]
        command = pack_command((*name.split(), *args[1:]))
        is_large = len(command) > _LARGE_BYTES
        kind: Kind = "blocking" if name == "XREADGROUP" else "large" if is_large else "usual"
        pipe = self._pipes.get(kind)
        if pipe is None or pipe.is_closed:
            pipe = self._pipes[kind] = Pipe(self.connection_pool)
        try:
            reply = await pipe.call(command)
        except asyncio.CancelledError:
            if kind == "blocking":  # or it would take entries that nobody reads
                pipe.close()
            raise
        parse = self.response_callbacks.get(name)
        options.pop("keys", None)
        return parse(reply, **options) if parse else reply

    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        for pipe in self._pipes.values():
            pipe.close()
        await asyncio.gather(*(pipe.life for pipe in self._pipes.values()))
        await super().aclose(close_connection_pool=True)
