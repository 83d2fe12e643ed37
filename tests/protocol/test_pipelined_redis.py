"""The client whose callers share connections, against a real Redis."""

import asyncio

import pytest
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ResponseError

from headrace_protocol.queue.connection import connect


def run(scene, redis_url):
    async def connected():
        async with (
            await connect(redis_url, "any") as ours,
            await connect(redis_url, "any") as other,
        ):
            await ours.xgroup_create("stream", "group", mkstream=True)
            await scene(ours, other)

    asyncio.run(connected())


async def blocked_read(ours, other):
    reading = asyncio.create_task(ours.xreadgroup("group", "me", {"stream": ">"}, block=4000))
    await until_blocked(other, 1)
    return reading


async def until_blocked(redis, count):
    while (await redis.info("clients"))["blocked_clients"] != count:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def test_each_caller_gets_its_own_reply_among_errors_large_values_and_cancellations(redis_url):
    async def scene(ours, _):
        values = [b"%d" % n * (100_000 if n % 50 == 7 else 1) for n in range(300)]
        calls = [ours.incr("stream") if n % 9 == 0 else ours.echo(v) for n, v in enumerate(values)]
        tasks = [asyncio.create_task(each) for each in calls]
        await asyncio.sleep(0)
        for task in tasks[::4]:
            task.cancel()

        found = await asyncio.gather(*tasks, return_exceptions=True)

        values[::9] = [ResponseError] * len(values[::9])
        values[::4] = [asyncio.CancelledError] * len(values[::4])
        assert [each if isinstance(each, bytes) else type(each) for each in found] == values

    run(scene, redis_url)


def test_a_blocked_read_holds_up_no_other_command(redis_url):
    async def scene(ours, other):
        reading = await blocked_read(ours, other)

        entry = await ours.xadd("stream", {"a": "b"})

        assert await reading == [[b"stream", [(entry, {b"a": b"b"})]]]

    run(scene, redis_url)


def test_a_cancelled_read_takes_no_entry(redis_url):
    async def scene(ours, other):
        (await blocked_read(ours, other)).cancel()

        async with asyncio.timeout(3):  # sooner than the read would end by itself
            await until_blocked(other, 0)
        await other.xadd("stream", {"a": "b"})

        assert await ours.xreadgroup("group", "me", {"stream": ">"})

    run(scene, redis_url)


def test_a_break_fails_what_waited_and_nothing_after_it_however_often(redis_url):
    async def scene(ours, other):
        for _ in range(70):  # more than the pool has connections
            reading = await blocked_read(ours, other)
            await other.client_kill_filter(_type="normal", skipme=True)

            with pytest.raises(RedisConnectionError):
                await reading
            await other.ping()  # by when the loop has heard of every break
            assert await ours.ping()

    run(scene, redis_url)


def test_a_command_just_after_the_pool_has_dropped_its_connections_gets_a_new_one(redis_url):
    async def scene(ours, _):
        first = await ours.client_id()

        for connection in ours.connection_pool._in_use_connections:  # as in a failover
            await connection.disconnect(nowait=True)

        assert await ours.client_id() != first

    run(scene, redis_url)


def test_closing_fails_what_waits_and_leaves_no_connection(redis_url):
    async def scene(ours, other):
        reading = await blocked_read(ours, other)

        await ours.aclose()

        with pytest.raises(RedisConnectionError):
            await reading
        await until_blocked(other, 0)
        assert len(await other.client_list()) == 1

    run(scene, redis_url)
