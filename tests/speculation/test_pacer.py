"""The number of drafts follows acceptance and load, on a worker whose costs are a formula."""

import random
from collections import Counter, deque

import pytest

from headrace_protocol.replica.plan import Capacity
from headrace_scheduler.core.draft_pacer import DraftPacer
from headrace_scheduler.core.step import Step

CAPACITY = Capacity(1024, 8192, 1, 16, 4096, draft_counts=(1, 3, 7), draft_depth=7)


def milliseconds(decodes, drafts):
    """Rows are nearly free until there are many, and each draft takes a small model's pass."""
    return max(5, decodes * (1 + drafts) / 40) + decodes * 0.01 + drafts * 0.3


def best_rate(decodes, chance):
    counts = [n for n in (0, *CAPACITY.draft_counts) if decodes <= CAPACITY.most_trees(n)]
    return max(
        decodes * sum(chance**depth for depth in range(n + 1)) / milliseconds(decodes, n)
        for n in counts
    )


class Paced:
    def __init__(self, adapts=True):
        self._pacer, self._draw = DraftPacer(CAPACITY, adapts), random.Random(0)
        self._in_flight, self._drafted = deque(), 0

    def run(self, steps, decodes, chance, mixed_share=0.0, stall_ms=0):
        """The share of the best fixed count's rate that it reached, and the usual count."""
        least_ms, total_ms, counts, draw = 0, 0, Counter(), self._draw
        for _ in range(steps):
            self._in_flight.append(step := Step(0, 0, 0))
            step.in_generation = [None] * decodes
            step.in_context = [None] * (draw.random() < mixed_share)
            step.plan = step.plan._replace(drafts=self._pacer.choose(step))
            if len(self._in_flight) < 3:
                continue
            step = self._in_flight.popleft()
            size, count = len(step.in_generation), step.plan.drafts
            checked, self._drafted = min(count, self._drafted) * (not step.in_context), count
            mean = size * sum(chance**depth for depth in range(1, checked + 1))
            step.num_accepted = round(mean * draw.uniform(0, 2) ** (size == 1))
            prompt_ms = 30 * len(step.in_context)
            busy_ms = milliseconds(size, count) * draw.uniform(0.97, 1.03) + prompt_ms
            if count and stall_ms:  # once, as when a kernel is compiled
                busy_ms, stall_ms = busy_ms + stall_ms, 0
            self._pacer.note_step(step, busy_ms)
            least_ms += (size + step.num_accepted) / best_rate(decodes, chance) + prompt_ms
            total_ms += busy_ms
            counts[count] += 1
        return least_ms / total_ms, counts.most_common(1)[0][0]


@pytest.mark.parametrize("decodes", [1, 16, 100, 256, 600])
@pytest.mark.parametrize("mixed_share", [0, 0.3])
def test_useless_drafts_cost_under_two_percent(decodes, mixed_share):
    share, count = Paced().run(4000, decodes, 0, mixed_share)

    assert (share > 0.98, count) == (True, 0)


def test_trials_of_many_requests_take_half_the_time():
    few, many = (1 - Paced().run(4000, decodes, 0)[0] for decodes in (40, 192))

    assert many < 0.7 * few


@pytest.mark.parametrize(
    ("decodes", "chance", "best"), [(1, 0.9, 7), (48, 0.8, 3), (100, 0.6, 1), (256, 0.4, 0)]
)
def test_it_finds_the_count_that_pays_most(decodes, chance, best):
    share, count = Paced().run(2000, decodes, chance)

    assert (share > 0.95, count) == (True, best)


def test_a_first_request_gains_within_its_first_steps():
    assert Paced().run(40, 1, 0.9)[0] > 0.6


def test_it_goes_down_to_none_and_back():
    paced = Paced()
    phases = [(4, 0.9), (4, 0), (4, 0.9), (256, 0.4), (4, 0.9)]

    assert [paced.run(800, *phase)[1] for phase in phases] == [7, 0, 7, 0, 7]


def test_without_adapting_it_drafts_the_most_that_fit_in_a_step():
    assert [Paced(adapts=False).run(9, n, 0)[1] for n in (1, 200, 500, 600)] == [7, 3, 1, 0]


def test_it_stops_soon_after_the_text_turns_hard():
    paced = Paced()
    assert paced.run(300, 1, 1.0)[1] == 7

    share, count = paced.run(100, 1, 0)

    assert (share > 0.88, count) == (True, 0)


def test_it_starts_soon_though_its_first_trials_found_nothing():
    paced = Paced()
    paced.run(30, 1, 0)

    assert paced.run(100, 1, 0.9)[0] > 0.5


def test_a_stall_in_a_trial_does_not_hold_drafting_off_for_long():
    paced = Paced()
    paced.run(2000, 1, 0.9, stall_ms=2000)

    assert paced.run(100, 1, 0.9)[1] == 7
