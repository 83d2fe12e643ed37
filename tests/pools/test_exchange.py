"""KV goes from ranks to ranks of any other shape, by either transport, or is not trusted."""

import os
import signal
import time
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import zmq.asyncio

from headrace_protocol.replica.plan_keys import keys_from_secret
from headrace_protocol.replica.transfers import KvSource, Offer, Pull, Transfers
from headrace_protocol.settings.worker import WorkerSettings
from headrace_worker.transfer import nixl_agents
from headrace_worker.transfer.pages import joined
from headrace_worker.transfer.source_link import SourceLink
from tests.pools.kv_source import (
    FP8_TRUTH,
    HEADS,
    LAYERS,
    PAGES,
    SECRET,
    TRUTH,
    Rank,
    source_apart,
    whole_source,
)
from tests.support.backends import UCX_OVER_TCP
from tests.support.processes import free_port, stop_process, wait_until

_NIXL = pytest.mark.skipif(not find_spec("nixl_cu13"), reason="NIXL is for Linux")
_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
each_transport = pytest.mark.parametrize("transport", ["zmq", pytest.param("nixl", marks=_NIXL)])
OURS = [[1, 2, 20, 9, 8], [15, 14, 6, 0, 3]]


@pytest.fixture(autouse=True)
def _as_in_a_gpu_worker():
    """UCX wants all of a process's agents set up alike, whichever memory they have."""
    nixl_agents.uses_nixl(WorkerSettings(model="none"), is_gpu=torch.cuda.is_available())


def puller(layers=range(LAYERS), heads=range(HEADS), **settings):
    return Rank(layers, heads, OURS, "generation", **{"kv_silence_s": 60} | settings)


def begin_pull(rank, sources):
    pull = Pull(Offer("ticket", b"", sources), rank.triples())
    rank.exchange.begin_step(0, Transfers([], [], [pull]))


def end_of_pull(rank):
    [pulled] = wait_until(rank.exchange.take_pulled, interval=0.002)
    return pulled


def pull(rank, sources):
    begin_pull(rank, sources)
    return end_of_pull(rank)


@each_transport
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=_GPU)])
@pytest.mark.parametrize("truth", [TRUTH, FP8_TRUTH], ids=["by token", "by head"])
def test_ranks_of_one_shape_fill_those_of_another(transport, device, truth):
    settings = {"kv_transport": transport, "device": device, "dtype": truth.dtype}
    stages, halves = (range(1), range(1, 4)), (range(2), range(2, 4), range(2, 4))  # one is a copy
    sources = [
        Rank(layers, heads, [[7, 3, 30, 4, 5], [0, 12, 11, 10, 31]], "context", **settings)
        for layers in stages
        for heads in halves
    ]
    addresses = [each.offer("ticket") for each in sources]

    for layers, heads in (range(4), range(4)), (range(2), range(1, 2)), (range(2, 4), range(2)):
        rank = puller(layers, heads, **settings)
        pulled = pull(rank, addresses)

        assert not pulled.error
        assert all(map(rank.has, layers))
        assert pulled.num_bytes == truth.nbytes * len(layers) * len(heads) // (LAYERS * HEADS)
        written = rank.cache.float().count_nonzero() * truth.itemsize
        assert written == pulled.num_bytes, "other pages were written"


@each_transport
def test_a_layer_leaves_as_soon_as_it_is_computed_and_no_sooner(transport):
    source, rank = whole_source(kv_transport=transport), puller(kv_transport=transport)
    compute = source.begin_offering("ticket")
    begin_pull(rank, [source.exchange.source])

    for layer in range(LAYERS):
        assert not rank.exchange.take_pulled()
        compute(layer)
        wait_until(lambda layer=layer: rank.has(layer), interval=0.002)

    assert not end_of_pull(rank).error


@each_transport
def test_a_drafters_kv_comes_whole_once_the_step_that_writes_it_is_over(transport):
    pages = [[7, 3, 30, 4, 5], [0, 12, 11, 10, 31]]
    other, sampler = (
        Rank(range(LAYERS), heads, pages, "context", kv_transport=transport, drafter=drafter)
        for heads, drafter in [(range(2, 4), ""), (range(2), "same")]
    )
    rank, compute = puller(kv_transport=transport, drafter="same"), sampler.begin_offering("ticket")
    begin_pull(rank, [other.offer("ticket"), sampler.exchange.source])
    for layer in range(LAYERS):
        compute(layer)
    wait_until(lambda: all(map(rank.has, range(LAYERS))), interval=0.002)

    sampler.drafts.uniform_(1, 2)
    sampler.exchange.end_step()

    pulled, expected = end_of_pull(rank), sampler.drafts[:, :, pages[0]]
    assert (pulled.error, pulled.num_bytes) == ("", TRUTH.nbytes + expected.nbytes)
    assert torch.equal(rank.drafts[:, :, OURS[0]], expected)
    assert (rank.drafts != -1).sum() == expected.numel(), "other pages were written"


@pytest.mark.parametrize("theirs", ["", "another"])
def test_a_source_without_the_same_drafter_leaves_it_nothing_stale(theirs, caplog):
    rank = puller(drafter="ours")

    assert not pull(rank, [whole_source(drafter=theirs).offer("ticket")]).error

    assert all(map(rank.has, range(LAYERS)))
    assert not rank.drafts[:, :, OURS[0]].any()
    assert rank.drafts[:, :, sorted({*range(PAGES)} - {*OURS[0], *OURS[1]})].all()
    assert "lacks this one's draft_model" in caplog.text


@each_transport
def test_an_offer_that_ends_during_the_reads_is_not_trusted(transport, monkeypatch):
    source, rank = whole_source(kv_transport=transport), puller(kv_transport=transport)
    ask = SourceLink.ask

    def withdraw_at_the_last_moment(link, *question):
        if question[0] == "confirm":
            source.exchange.withdraw(Transfers(["ticket"], [], []))
        return ask(link, *question)

    monkeypatch.setattr(SourceLink, "ask", withdraw_at_the_last_moment)

    assert pull(rank, [source.offer("ticket")]).error == "the offer was withdrawn"


@each_transport
def test_a_source_that_wakes_too_late_writes_nothing(transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", UCX_OVER_TCP)  # through shared memory, a read needs no source
    with source_apart(transport) as (pid, source):
        rank, ask = puller(kv_transport=transport, kv_silence_s=2), SourceLink.ask
        wait_until(lambda: not pull(rank, [source]).error)
        rank.cache.zero_()

        async def stop_before_the_reads(link, *question):
            reply = await ask(link, *question)
            if question[0] == "wait":
                stop_process(pid)
            return reply

        monkeypatch.setattr(SourceLink, "ask", stop_before_the_reads)
        pulled = pull(rank, [source])
        os.kill(pid, signal.SIGCONT)
        time.sleep(1)

        assert " 2 s" in pulled.error
        assert not rank.cache.any()
    monkeypatch.undo()
    another = whole_source(kv_transport=transport)
    source = another.offer("ticket")
    wait_until(lambda: not pull(rank, [source]).error)  # a new agent may need over 2 s to connect


@_NIXL
def test_a_dead_source_is_forgotten_and_another_is_not(monkeypatch):
    forgotten = []

    def noting_agent(make=nixl_agents._sleeping_agent):
        agent = make()
        remove = agent.remove_remote_agent
        agent.remove_remote_agent = lambda name: forgotten.append(remove(name))
        return agent

    monkeypatch.setattr(nixl_agents, "_sleeping_agent", noting_agent)
    rank, other = puller(kv_transport="nixl"), whole_source(kv_transport="nixl")
    living = other.offer("ticket")
    with source_apart("nixl") as (_, source):
        assert not any(pull(rank, [each]).error for each in (source, living))
        assert not forgotten

    wait_until(lambda: forgotten)
    assert not pull(rank, [living]).error
    assert len(forgotten) == 1


@_NIXL
@_GPU
def test_the_gpu_memory_of_a_dead_source_is_freed():
    settings = {"kv_transport": "nixl", "device": "cuda"}
    rank, size = puller(**settings), 2**20
    with source_apart("nixl", device="cuda", size=size) as (_, source):
        assert not pull(rank, [source]).error
        assert all(map(rank.has, range(LAYERS)))
        free, _ = torch.cuda.mem_get_info()

    cache_bytes = rank.cache.nbytes // PAGES * size
    wait_until(lambda: torch.cuda.mem_get_info()[0] >= free + cache_bytes, timeout=10)


def test_runs_are_joined_only_where_they_adjoin_on_both_sides():
    ours = np.array([[start, 10, 0] for start in (130, 100, 120, 110, 150)], np.uint64)
    theirs = np.array([[start, 10, 1] for start in (710, 500, 700, 510, 720)], np.uint64)

    targets, origins = joined(ours, theirs)

    assert targets.tolist() == [[100, 20, 0], [120, 20, 0], [150, 10, 0]]
    assert origins.tolist() == [[500, 20, 1], [700, 20, 1], [720, 10, 1]]


def test_a_puller_may_come_before_the_plan_of_its_offer():
    source, rank = whole_source(kv_silence_s=3600), puller()
    begin_pull(rank, [source.exchange.source])
    time.sleep(0.2)

    source.offer("ticket")

    assert not end_of_pull(rank).error


def test_a_new_epoch_waits_until_the_last_ones_pulls_have_stopped():
    source, rank = whole_source(), puller()
    compute = source.begin_offering("ticket")
    begin_pull(rank, [source.exchange.source])
    compute(0)
    wait_until(lambda: rank.has(0))

    rank.exchange.settle()

    assert [each.error for each in rank.exchange.take_pulled()] == ["its epoch has ended"]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"plan_secret": "that of some other fleet"}, "another plan_secret"),
        ({"dtype": torch.bfloat16}, "torch.float32, but this replica has pages of 16 tokens"),
        pytest.param({"kv_transport": "nixl"}, "does not serve by NIXL", marks=_NIXL),
    ],
)
def test_a_puller_that_does_not_match_its_source_says_how(settings, complaint):
    rank = puller(**settings)

    assert complaint in pull(rank, [whole_source().offer("ticket")]).error
    assert not rank.cache.any()


def test_fp8_pages_that_are_laid_out_by_token_are_not_pulled():
    source, rank = whole_source(dtype=FP8_TRUTH.dtype), puller(dtype=FP8_TRUTH.dtype)
    source.exchange._pages.geometry.shape[:] = source.cache.shape  # as an earlier release has them

    assert "16 tokens of 8 bytes a head" in pull(rank, [source.offer("ticket")]).error
    assert not rank.cache.float().any()


def test_a_link_may_open_as_soon_as_another_has_closed():
    keys = keys_from_secret(WorkerSettings(model="none", plan_secret=SECRET))
    address = whole_source().exchange.source.address

    with zmq.asyncio.Context() as context:
        for _ in range(100):
            SourceLink(context, address, keys, silence_s=60).close()


def test_a_source_that_is_gone_is_not_waited_for():
    source = KvSource(f"tcp://127.0.0.1:{free_port()}", 0, LAYERS, 0, HEADS)

    assert "is gone" in pull(puller(kv_silence_s=3600), [source]).error
