"""The scheduler's care of states, against a stand-in that checks each one that is read."""

import random
from collections import Counter
from unittest.mock import patch

import pytest

from headrace_protocol.admitted import BeamSettings
from headrace_protocol.replica.controls import Controls
from headrace_protocol.replica.plan import Capacity
from headrace_scheduler.core.beams import BeamSearch
from headrace_scheduler.core.kv.pool import PagePool
from headrace_scheduler.core.kv.state_index import StateIndex
from headrace_scheduler.core.kv.states import StateCache
from headrace_scheduler.core.searches import add_search
from tests.simulation.run import simulate
from tests.support.bare_replica import BareReplica, forks_of, new_sequence, undisturbed

STATES = Capacity(4, 64, pages=8, page_size=400, max_seq_len=400, holds_states=True)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(97), k=count)


def num_read(steps):
    return sum(len(step.plan.chunk_tokens) for step in steps)


def simulate_states(seeds):
    with patch("headrace_scheduler.core.kv.states._MIN_SHARED_TOKENS", 4):
        return sum((simulate(seed, events=600, holds_states=True) for seed in seeds), Counter())


def test_no_wrong_state_leak_deadlock_starvation_or_lost_request():
    seen = simulate_states(range(10))

    wanted = {"pauses", "forks", "searches", "reuses", "copies", "offloads", "onloads"}
    wanted |= {"cancelled in flight", "cancelled in an onload", "deep run-ahead", "micro-batches"}
    assert wanted <= {kind for kind, count in seen.items() if count >= 3}


def _any_neighbour(index, root, tokens):
    return next((each for each in index._children.get(root, []) if each.tokens <= tokens), None)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (StateIndex, "longest", _any_neighbour),
        (PagePool, "copy", lambda pool, pages: [pool.take(0)]),
        (StateCache, "is_loading", lambda cache, sequence: False),
        (StateCache, "_is_arriving", lambda cache, page: False),
    ],
)
def test_a_fault_with_states_is_noticed(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)

    with pytest.raises(AssertionError, match=r"wrong state|onloaded"):
        simulate_states(range(30))


def test_a_conversation_goes_on_from_its_last_turn():
    replica = BareReplica(STATES)
    first = replica.run(tokens(30), 10)

    assert replica.run([*first.tokens, 1, 2]).cached_tokens == 39
    assert replica.run([*first.tokens[:33], 96, 96]).cached_tokens == 30
    assert replica.run([*first.tokens, 1, 2], cache_salt="other").cached_tokens == 0


@pytest.mark.parametrize(("policy", "third"), [({}, 100), ({"partial_reuse": False}, 0)])
def test_a_state_is_kept_where_two_prompts_part(policy, third):
    replica = BareReplica(STATES, **policy)

    cached = [replica.run([*tokens(100), n, *tokens(20, n)]).cached_tokens for n in range(3)]

    assert cached == [0, 0, third]


@pytest.mark.parametrize(
    "policy", [{}, {"prefix_reuse": False}, {"chunking_policy": "equal_progress"}]
)
def test_forks_read_only_the_last_token_of_their_prompt(policy):
    replica, first = BareReplica(STATES, **policy), new_sequence(tokens(150), 5, num_sequences=4)
    family = [first, *forks_of(first, 4)]
    for sequence in family:
        replica.core.add(sequence)

    assert num_read(replica.run_to_end()) == 150 + 3
    assert [each.tokens for each in family] == [undisturbed(each)[0] for each in family]


def test_a_beam_reads_one_token_a_step():
    replica = BareReplica(STATES, prefix_reuse=False)
    beams = BeamSettings(widths=[4], length_penalty=1, early_stopping=1, diversity_rate=0)
    first = new_sequence(tokens(50), 12, beams=beams, controls=Controls(candidates=6))
    add_search(replica.core, BeamSearch(first))

    assert num_read(replica.run_to_end()) == 50 + 4 * 11


@pytest.mark.parametrize(("pages", "host_pages", "again"), [(4, 0, 1), (1, 4, 1), (1, 0, 17)])
def test_a_sequence_that_is_paused_with_plans_in_flight_keeps_its_state(pages, host_pages, again):
    replica = BareReplica(STATES._replace(slots=1, pages=pages, host_pages=host_pages))
    paused = replica.add(tokens(10), 30)
    for _ in range(5):
        replica.step(busy_ms=0.1)
    assert replica.plan() and replica.plan()
    urgent = replica.add(tokens(10, seed=1), 5, priority=1.0)

    assert num_read(replica.run_to_end()) == 10 + again
    assert paused.num_pauses == 1
    assert [paused.tokens, urgent.tokens] == [undisturbed(paused)[0], undisturbed(urgent)[0]]


def test_every_state_is_used_when_pages_are_overcommitted_and_prompts_share_a_step():
    policy = {"scheduler_policy": "max_utilization", "chunking_policy": "equal_progress"}
    replica = BareReplica(STATES._replace(pages=4), **policy)
    for seed in range(4):
        replica.add(tokens(100, seed), 5)

    assert list(replica.plan().chunks[2::4]) == [16] * 4
    assert replica.core.cache.stats().used_pages == 4
