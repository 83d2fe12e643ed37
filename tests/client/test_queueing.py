"""The executor against a real Redis with no replica. Tests write the log and publish by hand."""

import asyncio
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import (
    AsyncExecutor,
    Executor,
    HeadraceError,
    IdConflictError,
    InvalidRequestError,
    Message,
    Request,
    Response,
    UnavailableError,
    UnknownRequestError,
)
from headrace.inbox import STREAM_CAPACITY, Inbox
from headrace.queue_client import QueueClient
from headrace_protocol.fields import MAX_PROMPT_CHARACTERS
from headrace_protocol.queue.connection import connect
from headrace_protocol.queue.keys import QueueKeys
from headrace_protocol.request import MAX_REQUEST_BYTES
from headrace_protocol.wire import pack
from tests.support.lossy_link import LossyLink
from tests.support.processes import free_port, wait_until

KEYS = QueueKeys("idle")


def request_for(prompt="a", **fields):
    return Request(prompt=prompt, max_tokens=4, **fields)


def responses_of(request_id, length):
    return (
        Response(request_id=request_id, offset=n, is_final=n == length - 1, token_ids=[n])
        for n in range(length)
    )


def append(raw, responses):
    with raw.pipeline() as transaction:
        for each in responses:
            fields = {"response": pack(each.to_map())}
            transaction.xadd(KEYS.log(each.request_id), fields, f"{each.offset}-1")
            if each.is_final:
                transaction.hset(KEYS.record(each.request_id), "stage", "generation_complete")
        transaction.execute()


def write_log(raw, request_id, length):
    responses = list(responses_of(request_id, length))
    append(raw, responses)
    return responses


def publish(raw, request_id, responses):
    raw.publish(channel_of(raw, request_id), pack([each.to_map() for each in responses]))


def wait_for_a_read(raw):
    """Of a log by the executor, which runs no other script unasked."""

    def count():
        return raw.info("commandstats")["cmdstat_evalsha"]["calls"]

    earlier = count()
    raw.client_kill_filter(_type="pubsub")
    wait_until(lambda: count() > earlier)


def channel_of(raw, request_id):
    return raw.hget(KEYS.record(request_id), "channel")


@pytest.mark.parametrize(
    "published",
    [[0, 0, 1, 0, 2, 3, 3], [0, 3], [3, 2, 1, 0], [0, 1, 2], []],
    ids=["repeats", "a gap", "backwards", "no final", "nothing"],
)
def test_responses_come_once_and_in_order_whatever_was_published(unserved, raw, published):
    request_id = unserved.enqueue_request(request_for())
    logged = write_log(raw, request_id, 4)

    for offset in published:
        raw.publish(channel_of(raw, request_id), pack([logged[offset].to_map()]))

    assert list(unserved.stream(request_id)) == logged


def test_a_log_longer_than_one_read_comes_whole(unserved, raw):
    request_id = unserved.enqueue_request(request_for())
    logged = write_log(raw, request_id, 5000)
    raw.client_kill_filter(_type="pubsub")

    assert list(unserved.stream(request_id)) == logged


def test_a_stranger_on_the_channel_disturbs_nothing(unserved, raw):
    request_id = unserved.enqueue_request(request_for(reply_to="ours"))
    wait_until(lambda: raw.pubsub_channels("ours"))
    for message in (b"\xc1", pack({"a": 1}), pack([{"offset": "x"}])):
        raw.publish("ours", message)

    unserved.cancel_request(request_id)

    assert unserved.await_responses(request_id)[0].finish_reason == "cancelled"
    wait_until(lambda: not raw.pubsub_channels("ours"))


def test_what_redis_lost_for_good_ends_in_an_error(unserved, raw):
    vanished, shortened = unserved.enqueue_requests([request_for()] * 2)
    publish(raw, shortened, list(responses_of(shortened, 4))[:2])
    assert len(unserved.await_responses(shortened)) == 2
    raw.delete(KEYS.record(vanished))

    [[first], [second]] = unserved.await_responses([vanished, shortened])

    assert (first.is_final, first.error.code) == (True, "unknown_request")
    assert (second.is_final, second.error.code, second.offset) == (True, "unavailable", 2)


def test_what_redis_lost_and_got_back_disturbs_no_stream(unserved, raw):
    request_id = unserved.enqueue_request(request_for())
    expected, stream = list(responses_of(request_id, 4)), unserved.stream(request_id)
    publish(raw, request_id, expected[:2])
    heard = [next(stream), next(stream)]

    raw.rename(KEYS.record(request_id), "aside")
    wait_for_a_read(raw)
    raw.rename("aside", KEYS.record(request_id))
    wait_for_a_read(raw)
    append(raw, expected)

    assert [*heard, *stream] == expected


@pytest.mark.parametrize("length", [1, 2, 5], ids=["shorter", "as long", "longer"])
def test_a_log_that_was_rewritten_differently_is_not_read_on(unserved, raw, length):
    request_id = unserved.enqueue_request(request_for())
    stream = unserved.stream(request_id)
    first, second, _ = responses_of(request_id, 3)
    publish(raw, request_id, [first, second.model_copy(update={"token_ids": [1, 2]})])
    next(stream), next(stream)

    write_log(raw, request_id, length)
    wait_for_a_read(raw)

    assert [(each.is_final, each.error.code) for each in stream] == [(True, "unavailable")]


def test_a_slow_reader_holds_little_delays_nobody_and_misses_nothing(unserved, raw):
    slow, other = unserved.enqueue_requests([request_for(), request_for()])
    stream = unserved.stream(slow)
    publish(raw, slow, [next(responses_of(slow, 5000))])
    first = next(stream)
    append(raw, responses_of(slow, 5000))

    publish(raw, slow, responses_of(slow, 5000))
    unserved.cancel_request(other)

    assert unserved.await_responses(other)[0].is_final
    held = [each for each in gc.get_objects() if type(each) is Response and each.request_id == slow]
    assert len(held) <= 2 * STREAM_CAPACITY
    assert [first, *stream] == list(responses_of(slow, 5000))


def test_shutdown_does_not_wait_for_a_reader_that_has_stopped_reading(unserved, raw):
    request_id = unserved.enqueue_request(request_for())
    stream = unserved.stream(request_id)
    write_log(raw, request_id, 5000)
    wait_for_a_read(raw)
    next(stream)

    unserved.shutdown(timeout=None)

    assert not unserved.can_enqueue_requests()


def test_after_a_lost_reply_a_retry_runs_once_and_an_unnamed_request_not_at_all(redis_url, raw):
    with LossyLink(redis_url) as link, Executor.connect(link.url, "idle") as executor:
        executor.cancel_request(executor.enqueue_request(request_for()))  # loads the scripts
        link.lose_reply_to(b"marked")
        with pytest.raises(UnavailableError):
            executor.enqueue_requests([request_for(id="marked"), request_for()])
        assert raw.exists(KEYS.record("marked"))

        executor.enqueue_request(request_for(id="marked"))

        wait_until(lambda: executor.get_queue_stats().queued == 1)
        logged = write_log(raw, "marked", 3)
        assert list(executor.stream("marked")) == logged


def test_all_requests_share_one_channel_and_one_connection(unserved, raw):
    ids = unserved.enqueue_requests([request_for()] * 20)

    assert len(set(ids)) == 20
    assert len({channel_of(raw, each) for each in ids}) == len(raw.client_list("pubsub")) == 1


def test_waiting_ends_at_the_timeout_with_no_responses(unserved):
    ids = unserved.enqueue_requests([request_for()] * 2)

    assert unserved.await_responses(timeout=0.01) == []
    assert unserved.await_responses(ids[0], timeout=0.01) == []
    assert unserved.await_responses(ids, timeout=0.01) == [[], []]


def test_a_repeat_is_queued_once_and_heard_by_both_submitters(unserved, redis_url):
    assert unserved.enqueue_requests([request_for(id="same")] * 2) == ["same", "same"]
    with Executor.connect(redis_url, "idle") as other:
        other.enqueue_request(request_for(id="same"))
        assert other.get_queue_stats().queued == 1

        other.cancel_request("same")

        [response] = other.await_responses()
    assert unserved.await_responses() == [response]


@pytest.mark.parametrize("taken", ["stored", "new"])
def test_a_different_request_under_a_taken_id_refuses_its_whole_batch(unserved, taken):
    unserved.enqueue_request(request_for(id="stored"))

    with pytest.raises(IdConflictError, match=taken):
        unserved.enqueue_requests([request_for(id="new"), request_for("b", id=taken)])

    assert unserved.get_queue_stats().queued == 1
    assert unserved.await_responses("new")[0].error.code == "unknown_request"


@pytest.mark.parametrize(
    ("last", "error"),
    [({"id": "stored"}, IdConflictError), ({"reply_to": KEYS.stats_channel}, InvalidRequestError)],
)
def test_the_last_request_of_a_long_batch_refuses_all_of_it(unserved, last, error):
    unserved.enqueue_request(request_for(id="stored"))
    batch = [Request(input_token_ids=[n], max_tokens=1) for n in range(100)]

    with pytest.raises(error):
        unserved.enqueue_requests([*batch, Request(input_token_ids=[1], max_tokens=1, **last)])

    assert unserved.get_queue_stats().queued == 1


@pytest.mark.parametrize("limit", ["MAX_REQUEST_BYTES", "MAX_BATCH_BYTES"])
def test_token_ids_count_against_a_limit_with_the_bytes_that_they_take(
    unserved, monkeypatch, limit
):
    monkeypatch.setattr(f"headrace.submission.{limit}", 5000)
    unserved.enqueue_request(Request(input_token_ids=[1] * 4000, max_tokens=1))

    with pytest.raises(InvalidRequestError, match="limit is 5000"):
        unserved.enqueue_request(Request(input_token_ids=[2**30] * 1000, max_tokens=1))


def test_an_oversized_request_is_refused(unserved):
    messages = [Message(role="user", content="a" * MAX_PROMPT_CHARACTERS)] * 4

    with pytest.raises(InvalidRequestError, match=str(MAX_REQUEST_BYTES)):
        unserved.enqueue_request(Request(messages=messages, max_tokens=1))


def test_an_unknown_request_cannot_be_streamed_and_cancelling_it_does_nothing(unserved):
    unserved.cancel_request("nobody")
    with pytest.raises(UnknownRequestError, match="nobody"):
        list(unserved.stream("nobody"))


def test_shutdown_ends_a_stream_but_leaves_its_request_queued(unserved, raw):
    request_id = unserved.enqueue_request(request_for())
    with ThreadPoolExecutor(1) as threads:
        streamed = threads.submit(list, unserved.stream(request_id))
        # The stream has begun once it has taken the request over from `await_responses`.
        wait_until(lambda: unserved.await_responses(request_id, timeout=0))

        unserved.shutdown(timeout=0)

        assert [each.error.code for each in streamed.result()] == ["unavailable"]
    assert raw.xlen(KEYS.requests) == 1


def test_shutdown_ends_waits_and_may_be_called_twice_but_nothing_else_may(unserved):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(unserved.await_responses)
        wait_until(lambda: unserved._loop._calls)  # the wait has begun
        unserved.shutdown()
        assert waiting.result() == []

    unserved.shutdown()

    for call in (
        lambda: unserved.enqueue_request(request_for()),
        lambda: unserved.await_responses(timeout=0),
        lambda: unserved.cancel_request("any"),
        unserved.get_num_responses_ready,
        unserved.get_latest_iteration_stats,
        unserved.get_latest_request_stats,
    ):
        with pytest.raises(HeadraceError, match="shut down"):
            call()


def test_an_unreachable_redis_is_one_sentence():
    with pytest.raises(UnavailableError, match="Redis is unavailable"):
        Executor.connect(f"redis://127.0.0.1:{free_port()}", "idle")


@pytest.mark.parametrize("name", ["a}:log:b", "{a"])
def test_a_served_name_with_a_brace_is_refused(redis_url, name):
    with pytest.raises(HeadraceError, match="has a brace"):
        Executor.connect(redis_url, name)


def test_the_client_and_the_gateway_load_no_tensor_library():
    program = "import sys, headrace, headrace_gateway.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert not {"torch", "transformers"} & set(modules)


@pytest.mark.parametrize("turns", range(8))
def test_a_client_closes_at_any_point_of_its_own_calls_to_redis(redis_url, turns):
    """Under Python 3.11, redis-py swallows a cancellation that comes just as a write ends."""

    async def close_while_cancelling():
        async with await connect(redis_url, "idle") as redis:
            client, inbox = QueueClient(redis, "idle"), Inbox()
            async with client.running():
                [request_id] = await client.enqueue([Request(prompt="a", max_tokens=1)], inbox)
                client.abandon(inbox)
                for _ in range(turns):
                    await asyncio.sleep(0)
            return await client.queue.find(request_id)

    assert asyncio.run(asyncio.wait_for(close_while_cancelling(), 30)).is_final


def test_a_burst_of_calls_shares_few_connections_and_each_gets_its_own_outcome(redis_url, raw):
    requests = [Request(id=f"r{n}", prompt="a", max_tokens=1) for n in range(1000)]
    requests[500] = Request(id="taken", prompt="b", max_tokens=1)

    async def burst():
        executor = await AsyncExecutor.connect(redis_url, "idle")
        await executor.enqueue_request(Request(id="taken", prompt="a", max_tokens=1))
        calls = [asyncio.create_task(executor.enqueue_request(each)) for each in requests]
        await asyncio.sleep(0)
        calls[0].cancel()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        connections = len(raw.client_list())
        await executor.shutdown(0)
        return outcomes, connections

    outcomes, connections = asyncio.run(burst())

    expected = [each.id for each in requests]
    expected[0], expected[500] = asyncio.CancelledError, IdConflictError
    assert [each if isinstance(each, str) else type(each) for each in outcomes] == expected
    assert connections < 10
