"""The scheduler's link, with sockets standing in for three ranks."""

import asyncio
from array import array
from contextlib import closing

import pytest
import zmq
import zmq.asyncio

from headrace_protocol.replica.plan import (
    Memory,
    Plan,
    Prepare,
    Prepared,
    Ready,
    StepDone,
    StepResult,
    decode,
    encode,
    rank_identity,
)
from headrace_protocol.settings.scheduler import SchedulerSettings
from headrace_scheduler.worker_link import WorkerLink, WorkerLostError
from tests.support.bare_replica import ROOMY


async def opened(link, ranks):
    async def answer(number, rank):
        while True:  # the link may give up on an epoch before every rank has connected
            epoch = decode(await rank.recv()).epoch
            await rank.send(encode(Ready(epoch, ROOMY, Memory(1, 2, 3), {"rank": number})))

    answering = [asyncio.create_task(answer(*each)) for each in enumerate(ranks)]
    ready = await link.open_epoch()
    for task in answering:
        task.cancel()
    return ready


def with_three_stages(scene, folder):
    async def run():
        settings = SchedulerSettings(model="m", pp=3, plan_address=f"ipc://{folder}/p", lease_s=60)
        context = zmq.asyncio.Context()
        ranks = [context.socket(zmq.DEALER) for _ in range(3)]
        try:
            with closing(WorkerLink(settings)) as link:
                for number, rank in enumerate(ranks):
                    rank.identity = rank_identity(number)
                    rank.connect(settings.plan_address)
                await scene(link, ranks, await opened(link, ranks))
        finally:
            context.destroy(linger=0)

    asyncio.run(run())


def test_a_result_waits_for_every_rank_and_reports_the_onloads_of_the_slowest(tmp_path):
    async def scene(link, ranks, ready):
        epoch, one = ready.epoch, array("i", [7])
        assert [each.card["rank"] for each in link.readies] == [0, 1, 2]
        assert ready.memory == Memory(3, 6, 9)
        await link.send(Prepare(epoch, 1, b""))
        await link.send(plan := Plan(epoch, 0, [], *[one] * 4))
        assert decode(await ranks[2].recv()) == Prepare(epoch, 1, b"")
        assert [decode(await rank.recv()) for rank in ranks] == [plan] * 3

        result = StepResult(epoch, 0, one, one, one, 2.0, Memory(1, 1, 1), onloaded_step=0)
        await ranks[0].send(encode(StepDone(epoch, 0, 5.0, Memory(1, 1, 1), 0)))
        await ranks[2].send(encode(result))
        await ranks[2].send(encode(Prepared(epoch, 1, "")))
        assert await link.next_result() == Prepared(epoch, 1, "")
        await ranks[1].send(encode(StepDone(epoch, 0, 3.0, Memory(1, 1, 1), -1)))

        whole = result._replace(busy_ms=5.0, memory=Memory(3, 3, 3), onloaded_step=-1)
        assert await link.next_result() == whole

    with_three_stages(scene, tmp_path)


def test_any_rank_that_goes_ends_the_epoch(tmp_path):
    async def scene(link, ranks, _):
        ranks[1].close(linger=0)

        with pytest.raises(WorkerLostError, match="rank 1 disconnected"):
            await link.watch()

    with_three_stages(scene, tmp_path)


def test_a_rank_that_reads_late_misses_nothing_and_is_heard_meanwhile(tmp_path):
    async def scene(link, ranks, ready):
        messages = [Prepare(ready.epoch, ticket, bytes(2000)) for ticket in range(4000)]

        async def send_all():
            for message in messages:
                await link.send(message)

        sending = asyncio.create_task(send_all())
        await ranks[2].send(encode(prepared := Prepared(ready.epoch, 0, "")))
        assert await link.next_result() == prepared
        assert not sending.done()  # ZeroMQ holds a thousand at each end

        assert [decode(await ranks[2].recv()) for _ in messages] == messages
        await sending

    with_three_stages(scene, tmp_path)
