"""Every service and the Python client, on each kind of Redis in docs/redis-setups.md."""

import asyncio
import re
import socket
import subprocess
from contextlib import contextmanager, suppress
from itertools import islice

import httpx
import pytest
import redis
from redis.crc import key_slot

from headrace import Executor, Request
from headrace.request_queue import RequestQueue
from headrace_protocol.errors import UnavailableError
from headrace_protocol.queue.connection import connect
from tests.durability.redis_servers import (
    ENCODED_PASSWORD,
    LOGIN,
    PASSWORD,
    SECRET,
    SERVICE,
    cluster,
    data_server,
    documented_rule,
    make_certificate,
    sentinel,
    sentinel_url,
)
from tests.support.doc_examples import ROOT
from tests.support.fleet import Fleet
from tests.support.front import events, final_output, submit
from tests.support.plain_redis import PlainQueue
from tests.support.processes import wait_until
from tests.support.scenes import seeded, undisturbed, wait_for_responses

ENDLESS = seeded(60_000)
ALL_SLOTS = 0, 16_383


@pytest.fixture(scope="module")
def expected():
    """The first so many tokens of the seeded request, from a Redis to which nothing happens."""
    with Fleet() as fleet, PlainQueue(fleet.redis_url, fleet.name) as queue:
        fleet.add_replica("--step-ms", 0)
        yield lambda count: undisturbed(queue, seeded(count))[0]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def dead_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


@contextmanager
def serving(fleet, url, **gateway_settings):
    """Yields a client of a gateway, and an executor. No service may have printed the password."""
    fleet.redis_url = url
    replica = fleet.add_replica(log_level="debug")
    gateway = fleet.add_gateway(log_level="debug", **gateway_settings)
    wait_until(lambda: gateway.answers(f"/readyz?model={fleet.name}"))
    with (
        httpx.Client(base_url=gateway.url, params={"model": fleet.name}, timeout=60) as http,
        Executor.connect(url, fleet.name) as executor,
    ):
        yield http, executor
    for service in (*replica, gateway.service):
        assert service.is_alive
        assert SECRET not in service.output()
        assert "Traceback" not in service.output()


def tokens_of(responses):
    return [token for response in responses for token in response["token_ids"]]


def generated(executor, **fields):
    request_id = executor.enqueue_request(Request.from_map(seeded(8, **fields)))
    return tokens_of(response.model_dump() for response in executor.stream(request_id))


def eventually(call):
    def attempt():
        with suppress(UnavailableError, httpx.HTTPStatusError, redis.RedisError):
            return [call()]

    return wait_until(attempt)[0]


@contextmanager
def streams_that_outlast(http, executor, queue, expected):
    """Over HTTP and in Python, one request streams before the block and goes on after it, in the
    Redis of `queue`. Both readers must get just what its log has, and what was expected."""
    request_id = submit(http, **ENDLESS)
    with http.stream("GET", f"/v1/requests/{request_id}/events") as reply:
        readers = events(reply), (each.model_dump() for each in executor.stream(request_id))
        heard = [list(islice(reader, 10)) for reader in readers]

        yield request_id

        length = eventually(lambda: len(queue.log(request_id)))
        eventually(lambda: wait_for_responses(queue, request_id, length + 10))
        for responses, reader in zip(heard, readers, strict=True):
            responses += islice(reader, length)
        # The gateway can be a second behind the scheduler, and the old primary would lose a cancel.
        only_here = eventually(lambda: queue.submit(**seeded(8)))
        assert eventually(lambda: final_output(http, only_here))["token_ids"] == expected(8)
        eventually(lambda: http.delete(f"/v1/requests/{request_id}").raise_for_status())
        for responses, reader in zip(heard, readers, strict=True):
            responses += reader

    tokens = queue.tokens(request_id)
    assert tokens == expected(len(tokens))
    for responses in heard:
        assert [response["offset"] for response in responses] == list(range(len(responses)))
        assert (tokens_of(responses), responses[-1]["finish_reason"]) == (tokens, "cancelled")
    assert eventually(lambda: generated(executor)) == expected(8)


def refusal(url):
    with pytest.raises(UnavailableError) as caught:
        Executor.connect(url, "fleet")
    assert SECRET not in str(caught.value)
    return str(caught.value)


def test_a_password_alone(fleet, expected):
    fleet.client.config_set("requirepass", PASSWORD)
    address = fleet.redis_url.removeprefix("redis://")

    with serving(fleet, f"redis://:{ENCODED_PASSWORD}@{address}/3") as (http, executor):
        assert final_output(http, submit(http, **seeded(8)))["token_ids"] == expected(8)
        assert generated(executor) == expected(8)

    assert list(fleet.client.info("keyspace")) == ["db3"]
    assert "Authentication required" in refusal(f"redis://{address}")
    assert "invalid username-password pair" in refusal(f"redis://:{SECRET}@{address}")


def test_the_documented_rule_over_tls(fleet, tls, expected):
    server = data_server(fleet, tls=tls)
    url = f"rediss://{LOGIN}{server.address}?{server.tls_query}"

    with serving(fleet, url) as (http, executor), PlainQueue(server.admin_url, "fleet") as queue:
        with streams_that_outlast(http, executor, queue, expected):
            once = submit(http, {"Idempotency-Key": "k"}, **seeded(8))
            assert final_output(http, once)["token_ids"] == expected(8)
            queue.add_entry(json="{")
            wait_until(queue.dead_letters)
        body = {"model": "fleet", "prompt": "a", "max_tokens": 2}
        assert http.post("/v1/completions", json=body).is_success
        assert all(http.get(route).is_success for route in ("/metrics", "/v1/stats", "/v1/models"))

    assert server.admin.acl_log() == []


def test_the_documented_rule_has_the_commands_of_the_scripts_and_no_idle_one():
    scripts = "".join(path.read_text() for path in ROOT.glob("protocol/**/*.lua"))
    calls = re.findall(r"redis\.p?call\('(XGROUP', '\w+|\w+)'", scripts)
    in_scripts = {call.lower().replace("', '", "|") for call in calls}
    in_python = {"ping", "evalsha", "script|load", "subscribe", "unsubscribe", "xautoclaim"}
    in_python |= {"xreadgroup"}

    allowed = {word[1:] for word in documented_rule() if word.startswith("+")}

    assert allowed == in_scripts | in_python


def test_tls_checks_both_ends(fleet, tls):
    server = data_server(fleet, tls=tls)
    authority, client = server.tls_query.split("&", 1)
    by_name = f"rediss://{LOGIN}localhost:{server.port}?{server.tls_query}"

    assert "certificate verify failed" in refusal(f"rediss://{LOGIN}{server.address}?{client}")
    assert "Hostname mismatch" in refusal(by_name)
    refusal(f"rediss://{LOGIN}{server.address}?{authority}")
    with Executor.connect(by_name + "&ssl_check_hostname=false", "fleet") as executor:
        assert executor.get_queue_stats().queued == 0


def test_a_client_key_may_have_a_password(fleet, tls):
    server, locked = data_server(fleet, tls=tls), fleet.folder / "locked.pem"
    encrypting = ["-aes256", "-passout", f"pass:{PASSWORD}"]
    subprocess.check_call(["openssl", "pkey", "-in", tls[1], "-out", locked, *encrypting])
    url = f"rediss://{LOGIN}{server.address}?{server.tls_query}&ssl_keyfile={locked}"

    refusal(url)
    with Executor.connect(f"{url}&ssl_password={ENCODED_PASSWORD}", "fleet") as executor:
        assert executor.get_queue_stats().queued == 0


def test_a_forbidden_reply_channel_harms_no_request(fleet, expected):
    server = data_server(fleet)

    with (
        serving(fleet, f"redis://{LOGIN}{server.address}") as (http, executor),
        PlainQueue(server.admin_url, "fleet") as queue,
    ):
        queue.subscribe("headrace:{fleet}:responses:mate")
        forbidden = queue.submit(**ENDLESS, reply_to="forbidden")
        with http.stream("GET", f"/v1/requests/{forbidden}/events") as reply:
            following = events(reply)
            first = next(following)
            invalid = queue.submit(max_tokens=-1, reply_to="forbidden")
            queue.submit(**seeded(50, id="mate"))
            published = queue.next_message()
            while not published[-1]["is_final"]:
                published += queue.next_message()
            assert generated(executor, reply_to="forbidden") == expected(8)
            queue.add_entry(cancel=forbidden)
            assert tokens_of([first, *following]) == queue.tokens(forbidden)

        assert tokens_of(published) == expected(50)
        assert queue.finished_log(invalid)[0]["error"]["code"] == "invalid_request"
    assert {entry["object"] for entry in server.admin.acl_log()} == {"forbidden"}
    assert not any("Lost Redis" in service.output() for service in fleet.services)


@pytest.mark.parametrize("old_primary", ["dies", "lives on"])
def test_a_stream_outlasts_a_sentinel_failover(fleet, tls, expected, dead_address, old_primary):
    tls = tls if old_primary == "dies" else None
    old = data_server(fleet, tls=tls)
    new = data_server(fleet, f"replicaof 127.0.0.1 {old.port}", tls=tls)
    wait_until(new.is_in_step)
    watcher = sentinel(fleet, old, tls=tls)
    wait_until(lambda: any("ok" in each for each in watcher.run("SENTINEL", "REPLICAS", SERVICE)))
    url = sentinel_url(dead_address, watcher.address, tls_query=watcher.tls_query)

    with (
        serving(fleet, url) as (http, executor),
        PlainQueue(old.admin_url, "fleet") as before,
        PlainQueue(new.admin_url, "fleet") as after,
        streams_that_outlast(http, executor, after, expected) as request_id,
    ):
        # From here on the replica hears nothing, so the failover loses the end of the log.
        new.admin.config_set("masterauth", "wrong", "masteruser", "nobody")
        new.admin.client_kill_filter(_type="master")
        wait_for_responses(before, request_id, len(after.log(request_id)) + 10)
        if old_primary == "dies":
            old.service.kill()
            watcher.run("SENTINEL", "SET", SERVICE, "down-after-milliseconds", 1500)
        else:
            old.run("ACL", "SETUSER", "default", "-replicaof", "-slaveof")  # nobody demotes it
            watcher.run("SENTINEL", "FAILOVER", SERVICE)


def test_the_sentinel_with_the_newest_epoch_is_believed(fleet):
    old, new = data_server(fleet), data_server(fleet)
    new.admin.set("headrace:which", "new")
    stale = sentinel(fleet, old)
    informed = sentinel(fleet, new, f"sentinel config-epoch {SERVICE} 2")

    async def which(url):
        async with await connect(url, "fleet") as client:
            return await client.get("headrace:which")

    assert asyncio.run(which(sentinel_url(stale.address, informed.address))) == b"new"
    assert asyncio.run(which(sentinel_url(informed.address, stale.address))) == b"new"
    assert "No such master" in refusal(sentinel_url(stale.address).replace(SERVICE, "other"))


def test_a_stream_outlasts_a_cluster_failover(fleet, tls, expected):
    old, new = cluster(fleet, ALL_SLOTS, None, tls=tls)
    wait_until(lambda: new.id in str(old.run("CLUSTER", "SLOTS")))
    url = f"rediss+cluster://{LOGIN}{old.address}?{old.tls_query}"

    with (
        serving(fleet, url) as (http, executor),
        PlainQueue(new.admin_url, "fleet") as after,
        streams_that_outlast(http, executor, after, expected),
    ):
        old.service.kill()
        new.run("CLUSTER", "FAILOVER", "TAKEOVER")  # an election needs three primaries


def test_a_stream_outlasts_a_slot_move_while_another_node_serves_another_model(fleet, expected):
    slot = key_slot(b"fleet")
    other = next(name for name in "abcdefgh" if key_slot(name.encode()) > slot)
    source, target = cluster(fleet, (0, slot), (slot + 1, ALL_SLOTS[1]))
    fleet.redis_url = url = f"redis+cluster://{LOGIN}{source.address}"
    fleet.add_replica(served_name=other).wait_until_serving()
    with (
        Executor.connect(f"redis://{LOGIN}{target.address}", "fleet") as misled,
        pytest.raises(UnavailableError, match=r"must begin with redis\+cluster://"),
    ):
        misled.get_queue_stats()

    def move(keys):
        source.run("MIGRATE", "127.0.0.1", target.port, "", 0, 60_000, "KEYS", *keys)

    async def cancel(request_id):
        async with await connect(url, "fleet") as client:
            await RequestQueue(client, "fleet").cancel(request_id)

    with (
        serving(fleet, url, more_models=other) as (http, executor),
        PlainQueue(target.admin_url, "fleet") as after,
        streams_that_outlast(http, executor, after, expected) as request_id,
    ):
        target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        move(["headrace:{fleet}:leases"])
        assert http.post("/v1/requests", json=seeded(8)).status_code == 503
        # Even a script that would find all of its keys is refused, so none can stop halfway.
        with pytest.raises(UnavailableError, match="slot is being moved"):
            asyncio.run(cancel(request_id))
        with httpx.Client(base_url=http.base_url, params={"model": other}, timeout=60) as its_http:
            assert final_output(its_http, submit(its_http, **seeded(8)))["token_ids"] == expected(8)
        move(source.run("CLUSTER", "GETKEYSINSLOT", slot, 1000))
        for node in (target, source):
            node.run("CLUSTER", "SETSLOT", slot, "NODE", target.id)

    assert source.admin.acl_log() == target.admin.acl_log() == []
