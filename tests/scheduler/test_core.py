"""How the core fills its steps, against the stand-in worker."""

import pytest

from headrace_protocol.errors import InvalidRequestError
from tests.support.bare_replica import ROOMY, BareReplica, undisturbed
from tests.support.stand_in_worker import grouped


def chunks(plan):
    """Each one's slot, start and length."""
    return [chunk[:3] for chunk in grouped(plan.chunks, 4)]


def started(steps):
    return [sequence for step in steps for sequence in step.started]


def test_the_next_step_is_planned_before_the_last_returns():
    replica = BareReplica()
    replica.add([1, 2, 3], 10)

    first, second = replica.plan(), replica.plan()

    assert (first.step, list(first.chunk_tokens)) == (0, [1, 2, 3])
    assert (second.step, list(second.decodes)) == (1, [0, 3])
    assert replica.plan() is None


@pytest.mark.parametrize(("prompt", "last", "ahead"), [(100, "decode", 2), (1, "prompt", 4)])
def test_plans_run_ahead_by_their_own_times_whatever_the_last_step_took(prompt, last, ahead):
    replica = BareReplica()
    lengths_and_times = {"decode": (1, 1.0), "prompt": (16, 25.0)}
    for length, busy_ms in *lengths_and_times.values(), lengths_and_times[last]:
        replica.add([length] * length, 1, cache_salt=str(replica.core.cache.pool.step))
        replica.step(busy_ms)
    replica.add([2] * prompt, 10)

    assert len(list(iter(replica.plan, None))) == ahead


def test_a_long_prompt_takes_the_budget_that_decodes_leave():
    replica = BareReplica()
    replica.add([1], 20)
    replica.plan()
    replica.add([2] * 40, 1)

    plans = [step.plan for step in replica.run_to_end()[1:4]]

    assert [grouped(plan.chunks, 4) for plan in plans] == [
        [(1, 0, 15, 0)],
        [(1, 15, 15, 0)],
        [(1, 30, 10, 1)],
    ]
    assert all(len(plan.decodes) == 2 for plan in plans)


def test_equal_progress_shares_a_step_among_the_prompts_of_a_priority():
    replica = BareReplica(ROOMY._replace(step_tokens=26), chunking_policy="equal_progress")
    for token, length, priority in [(1, 90, 0.5), (2, 2, 0.5), (3, 90, 0.5), (4, 90, 0.1)]:
        replica.add([token] * length, 1, priority=priority)

    assert chunks(replica.plan()) == [(0, 0, 12), (1, 0, 2), (2, 0, 12)]


def test_with_chunking_off_a_prompt_waits_for_a_step_that_holds_it_whole():
    replica = BareReplica(chunking_policy="off")
    for token in (1, 2):
        replica.add([token] * 10, 1)

    assert [chunks(step.plan) for step in replica.run_to_end()] == [[(0, 0, 10)], [(1, 0, 10)]]
    with pytest.raises(InvalidRequestError, match=r"17 tokens.*chunking off.*16"):
        replica.add([1] * 17, 1)


def test_with_chunking_off_a_prompt_that_waits_for_decodes_to_end_is_not_idle():
    replica = BareReplica(chunking_policy="off", max_seq_idle_s=2)
    replica.add([1], 10)
    replica.step()
    whole_step = replica.add([2] * 16, 1)

    for now in range(10):
        replica.core.set_time(now)
        replica.step()

    assert whole_step.finish_reason == "length"


def test_higher_priority_starts_first_and_equal_priority_in_order_of_arrival():
    replica = BareReplica(ROOMY._replace(slots=1))
    low, first, urgent, second = (replica.add([1], 2, priority=p) for p in (0.1, 0.5, 0.9, 0.5))

    assert started(replica.run_to_end()) == [urgent, first, second, low]


def test_a_small_request_does_not_overtake_one_that_waits_for_pages():
    replica = BareReplica(ROOMY._replace(pages=10, max_seq_len=40))
    sequences = [replica.add([1], 20), replica.add([1], 39), replica.add([1], 2)]

    assert started(replica.run_to_end()) == sequences


def test_requests_with_no_max_tokens_run_side_by_side_in_a_cache_of_one_context():
    replica = BareReplica(ROOMY._replace(pages=512, max_seq_len=2048))
    for _ in range(4):
        replica.add([1, 2], 2046, open_ended=True)

    assert len(replica.plan().starts) == 4


def test_a_request_longer_than_this_replicas_context_is_refused_with_both_numbers():
    with pytest.raises(InvalidRequestError, match=r"401.*400"):
        BareReplica().add([1], 400)


@pytest.mark.parametrize(
    ("policy", "first_batch", "pauses"),
    [("guaranteed_no_evict", 2, False), ("max_utilization", 4, True)],
)
def test_maximum_utilization_starts_more_and_pauses_the_latest(policy, first_batch, pauses):
    replica = BareReplica(ROOMY._replace(pages=20, max_seq_len=40), scheduler_policy=policy)
    sequences = [replica.add([token], 39) for token in range(4)]

    steps = replica.run_to_end()

    assert len(steps[0].started) == first_batch
    assert [each.num_pauses > 0 for each in sequences] == [False, False, pauses, pauses]
    assert all(each.tokens == undisturbed(each)[0] for each in sequences)


def test_a_static_batch_takes_nobody_until_all_of_it_has_finished():
    replica = BareReplica(scheduler_policy="static_batch")
    batch = [replica.add([1] * 20, 2), replica.add([2] * 20, 9)]
    steps = [replica.step() for _ in range(4)]
    late = replica.add([3], 1, priority=1)

    steps += replica.run_to_end()

    assert not any(step.in_context and step.in_generation for step in steps)
    assert started(steps) == [*batch, late]
    assert steps[-1].started == [late]
    assert not steps[-1].in_generation


@pytest.mark.parametrize("full", [{"slots": 2}, {"pages": 20}], ids=["batch", "cache"])
def test_an_urgent_request_starts_in_the_next_step_and_the_paused_one_ends_unchanged(full):
    replica = BareReplica(ROOMY._replace(max_seq_len=40, **full))
    earlier, later = replica.add([1], 39), replica.add([2], 39)
    for _ in range(10):
        replica.step()
    replica.plan()
    urgent = replica.add([3] * 5, 3, priority=0.9)

    replica.plan()
    _, step, *rest = replica.run_to_end()

    assert (step.started, step.paused, step.in_generation) == ([urgent], {later}, [earlier])
    assert all(each.tokens == undisturbed(each)[0] for each in (earlier, later, urgent))
    assert sum(len(each.plan.chunk_tokens) for each in rest) == 1, "its pages were still cached"


def test_nothing_is_paused_without_preemption_or_when_that_would_not_be_enough():
    for policy, blocker in [({"preemption": False}, 0.5), ({}, 1.0)]:
        replica = BareReplica(ROOMY._replace(pages=20, max_seq_len=80), **policy)
        running = [replica.add([1], 60, priority=blocker), replica.add([2], 20)]
        replica.step()
        replica.add([3], 60, priority=0.9)

        replica.run_to_end()

        assert [each.num_pauses for each in running] == [0, 0]


def test_steps_are_kept_short_only_while_a_higher_priority_comes():
    replica = BareReplica(ROOMY._replace(step_tokens=2000, pages=9000, max_seq_len=30_000))
    replica.add(range(1, 20_000), 1)

    def step():
        tokens = len(replica.plan().chunk_tokens)
        replica.finish_step(busy_ms=5 + tokens / 20)
        return tokens

    assert [step(), step()] == [2000, 2000]
    replica.add([0] * 1000, 1, priority=1)
    assert step() == 1000
    assert 600 <= [step() for _ in range(3)][-1] <= 610
    replica.core.set_time(100)
    assert step() <= 610
    replica.core.batch.in_context[0].planned_at = 601
    replica.core.set_time(601)
    assert step() == 2000


@pytest.mark.parametrize(
    ("prompt", "output", "batch", "tokens"),
    [(30, 2, 375, 8192), (2, 2, 3000, 8192), (20, 20, 300, 4096), (2, 10, 1000, 2048)],
)
def test_the_tuner_follows_the_recent_requests(prompt, output, batch, tokens):
    capacity = ROOMY._replace(slots=4000, step_tokens=16_384, pages=3000)
    advised = BareReplica(capacity)
    tuned = BareReplica(capacity, tune_batch_size=True, tune_num_tokens=True)
    for replica in advised, tuned:
        replica.run([1] * 300, 1)  # forgotten after 128 more
        for _ in range(128):
            replica.add([1] * prompt, output)
        replica.run_to_end()

    assert (tuned.core.budget.batch_size, tuned.core.budget.num_tokens) == (batch, tokens)
    assert advised.core.budget.recommended_batch_size == batch
    assert (advised.core.budget.batch_size, advised.core.budget.num_tokens) == (4000, 16_384)


@pytest.mark.parametrize(("window", "tokens"), [(1, 2048), (2, 8192)])
def test_the_tuner_forgets_what_leaves_its_window(window, tokens):
    replica = BareReplica(ROOMY._replace(slots=8, step_tokens=16_384), tune_window=window)

    replica.run([1] * 100, 1)
    replica.run([2], 8)

    assert replica.core.budget.recommended_num_tokens == tokens


def test_tuned_limits_bound_the_steps():
    capacity = ROOMY._replace(slots=64, step_tokens=8192, pages=3000, max_seq_len=8000)
    replica = BareReplica(capacity, tune_batch_size=True, tune_num_tokens=True, prefix_reuse=False)
    replica.run([1] * 400, 800)
    for _ in range(12):
        replica.add([1] * 300, 9)

    steps = [replica.step() for _ in range(3)]

    assert steps[0].num_tokens == 2048
    assert len(steps[2].in_generation) == 10


def test_time_runs_out_for_the_waiting_the_running_and_the_idle():
    replica = BareReplica(ROOMY._replace(slots=3, pages=200), max_seq_idle_s=10)
    running, idle = replica.add([1], 99, deadline=2), replica.add([2] * 99, 1)
    replica.step()
    ahead, waiting = replica.add([3] * 300, 1, priority=1), replica.add([4], 1, deadline=1)

    ended = []
    for now in (0.9, 1, 2, 10, 10.1):
        ended.append(replica.core.set_time(now))
        replica.step()

    assert ended == [[], [waiting], [running], [], [idle]]
    assert {each.finish_reason for each in (waiting, running, idle)} == {"timed_out"}
    assert replica.core.sequences() == [ahead]
