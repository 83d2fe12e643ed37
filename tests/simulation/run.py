"""One run: arrivals, cancellations, plans and results in a random order, and every check."""

import random
from collections import Counter
from unittest.mock import patch

from headrace_protocol.replica.plan import MAX_PLANS_IN_FLIGHT
from headrace_scheduler.core.beams import BeamSearch
from headrace_scheduler.core.searches import add_search
from headrace_scheduler.core.sequence import Sequence
from tests.simulation.draws import draw_capacity, draw_policy, draw_sequence, draw_state_capacity
from tests.simulation.remote import Remote
from tests.support.bare_replica import BareReplica, forks_of, undisturbed, undisturbed_search


class Run:
    replica_kind = BareReplica
    draw_capacity, draw_sequence = staticmethod(draw_capacity), staticmethod(draw_sequence)

    def __init__(self, seed, speculates, holds_states):
        self.draw = draw = random.Random(seed)
        self.replica = self.replica_kind(
            draw_state_capacity(draw) if holds_states else self.draw_capacity(draw, speculates),
            lambda: draw.choice([0, 1, 5, 20]),
            lambda places: sorted(draw.sample(places, draw.randint(0, len(places)))),
            adaptive_drafts=speculates and draw.random() < 0.3,
            **draw_policy(draw),
        )
        self.core, self.remote = self.replica.core, Remote(self.replica)
        self.offering_share, self.pulling_share = draw.choice(
            [(0, 0), (0.6, 0), (0, 0.6), (0.3, 0.3)][: 1 if holds_states else None]
        )
        self.sequences, self.searches, self.seen = [], [], Counter()
        self.now, self.timed_out = 0.0, {}
        self.announced = {}  # the cache, as a reader of its events knows it
        self.next_event = 0
        self.first, self.passed_over = (
            None,
            0,
        )  # the best rank's progress, and the steps without any

    def arrive(self):
        if self.core.batch.room(1).slots > 0 and len(self.core.batch.waiting) < 12:
            first = self.draw_sequence(self.draw, self.core, self.sequences, self.now)
            if first.request.beams:
                self.searches.append(BeamSearch(first))
                self.choose_pool([first])
                add_search(self.core, self.searches[-1])
                return
            family = [first, *forks_of(first, self.draw.choice([1] * 9 + [3]))]
            first.request.num_sequences = len(family)
            self.choose_pool(family)
            for sequence in family:
                self.sequences.append(sequence)
                self.core.add(sequence)

    def choose_pool(self, family):
        first, chance = family[0], self.draw.random()
        if chance < self.offering_share and first.request.max_tokens > 1:
            first.is_offered = True
            for sequence in family:
                sequence.stop_after_prompt()
        elif chance > 1 - self.pulling_share:
            offer = self.remote.offer(first)
            for sequence in family:
                sequence.offer = offer
            if self.draw.random() < 0.3:  # and the expected one may never come
                offer = self.draw.choice([offer, offer, self.remote.offer(first)])
                self.core.batch.pull_ahead(
                    Sequence("", first.request, first.tokens[:], offer=offer)
                )

    def transfer(self):
        if self.remote.pulls:
            fails = self.draw.random() < 0.2
            self.remote.finish_pull(self.draw.choice(list(self.remote.pulls)), fails)
            self.seen["failed pulls" if fails else "pulls"] += 1
        if held := self.core.batch.offers.held():
            sequence = self.draw.choice(held)
            if sequence.has_left:
                self.remote.check_whole(sequence)
                self.seen["offers"] += 1
            self.core.batch.offers.withdraw(sequence.ticket)

    def holders(self):
        """Of pages, without being among the core's sequences."""
        return self.core.batch.offers.held() + self.core.batch.pulls.holders()

    def cancel(self):
        if self.searches and self.searches[-1].beams and self.draw.random() < 0.1:
            self.core.end(self.searches.pop().beams[-1], "cancelled")
        elif self.sequences:
            loading = list(filter(self.core.cache.is_loading, self.sequences))
            chosen = self.draw.choice(loading or self.sequences[-2 * self.core.capacity.slots :])
            self.seen["cancelled in flight"] += (
                chosen in self.core.batch.in_generation.values()
                and bool(self.replica.worker.unreturned)
            )
            self.seen["cancelled in an onload"] += self.core.cache.is_loading(chosen)
            self.core.end(chosen, "cancelled")

    def plan(self):
        self.now += 0.001
        self.timed_out |= {id(each.request): each for each in self.core.set_time(self.now)}
        pauses = {each: each.num_pauses for each in self.core.batch.running()}
        if not (plan := self.replica.plan()):
            assert self.is_waiting() or not self.core.sequences(), "deadlock"
            return
        self.remote.take(plan, self.core.sequences())
        if not (plan.chunks or plan.decodes):
            return
        self.seen["steps"] += 1
        self.seen["mixed steps"] += bool(plan.chunks and plan.decodes)
        self.seen["deep run-ahead"] += len(self.replica.worker.unreturned) > 2
        is_pipelined = self.core.capacity.stages > 1 and not plan.chunks
        left_out = len(self.core.batch.decodes.unhalted()) - len(plan.decodes) // 2
        self.seen["micro-batches"] += is_pipelined and left_out > 0
        self.seen["full pipelines"] += len(self.replica.worker.unreturned) > MAX_PLANS_IN_FLIGHT
        if moves := plan.moves:
            self.seen.update(name for name in moves._fields[:3] if getattr(moves, name))
            self.seen["awaited onloads"] += moves.awaited_step >= 0
        for sequence, before in pauses.items():
            if sequence.num_pauses > before:
                self.check_pause(sequence)
        self.check_nobody_starves()

    def is_waiting(self):
        return self.replica.worker.unreturned or self.remote.pulls or self.core.batch.offers.held()

    def result(self, busy_ms):
        if self.replica.worker.unreturned:
            step = self.replica.finish_step(busy_ms)
            self.seen["accepted drafts"] += step.num_accepted
            self.seen["rejected drafts"] += step.num_drafts - step.num_accepted
            assert not step.paused & {*step.in_context, *step.in_generation}, "paused and chosen"

    def check_pause(self, sequence):
        policy = self.core.policy
        self.seen["pauses"] += 1
        is_outranked = any(each.priority > sequence.priority for each in self.core.sequences())
        is_preempted = policy.preemption and is_outranked
        is_unpromised = policy.overcommits or sequence.request.open_ended or sequence.request.beams
        assert is_preempted or is_unpromised, "no guarantee"

    def check_nobody_starves(self):
        """The best rank waits for no longer than those that run could take to finish."""
        best, capacity = min(self.core.sequences(), key=lambda each: each.rank), self.core.capacity
        progress = best.request, len(best.tokens), best.index
        self.passed_over = self.passed_over + 1 if progress == self.first else 0
        self.first = progress
        assert self.passed_over <= (capacity.slots + 1) * (capacity.max_seq_len + 10), "starvation"

    def check_pages(self):
        """Every page is empty, idle or in use, and only one of those; and the events agree."""
        cache, capacity = self.core.cache, self.core.capacity
        holders = self.core.sequences() + self.holders()
        held = [p for s in holders for table in s.tables for p in table.values()]
        assert all(page.users == count for page, count in Counter(held).items())
        indexed = [page for index in cache.pool.indexes for page in index.pages.values()]
        for level, size in enumerate([capacity.pages, capacity.host_pages]):
            numbers = [page.number for page in {*held, *indexed} if page.tier == level]
            if level:  # a pull that begins between two plans onloads these in the next
                numbers += cache.pool._onloads[::2]
            assert sorted(numbers + cache.pool.tiers[level].empty) == list(range(size)), "leak"
        assert cache.stats().used_pages == len(set(held)) <= capacity.pages - cache.unreserved
        self.read_events()
        tiers = "device", "host"
        assert self.announced == {
            (p.group, p.key.hex()): (tiers[p.tier], p.priority) for p in indexed
        }

    def read_events(self):
        while events := self.core.cache.changes.take_events():
            for event in events:
                assert event["event_id"] == self.next_event
                self.next_event += 1
                self.seen[event["kind"]] += 1
                for page in event["pages"]:
                    name = page["group"], page["hash"]
                    assert (self.announced.pop(name, None) is None) == (event["kind"] == "stored")
                    if event["kind"] != "removed":
                        self.announced[name] = page["tier"], page["priority"]

    def finish(self):
        while self.core.sequences() or self.replica.worker.unreturned or self.holders():
            self.plan()
            self.transfer()
            self.now += 0.1 * (not self.core.sequences())
            self.result(10.0)
        self.check_pages()
        assert self.core.cache.unreserved == self.core.capacity.pages, "reservations leaked"
        assert self.core.batch.room(0).slots == self.core.budget.batch_size, "slots leaked"
        for sequence in self.sequences:
            tokens, reason = undisturbed(sequence)
            if sequence.finish_reason in ("cancelled", "timed_out"):
                tokens, reason = tokens[: len(sequence.tokens)], sequence.finish_reason
            elif sequence.has_left:
                tokens, reason = tokens[: len(sequence.request.prompt) + 1], None
            assert (sequence.tokens, sequence.finish_reason) == (tokens, reason)
            self.seen[reason or "handed on"] += 1
            self.seen["reuses"] += sequence.cached_tokens > 0
            self.seen["forks"] += sequence.source is not None
        for search in self.searches:
            if id(search.first.request) not in self.timed_out and not search.first.has_left:
                self.check_search(search)

    def check_search(self, search):
        expected = undisturbed_search(search.first.request)
        assert [(s.tokens, s.score) for s in search.results] == [
            (s.tokens, s.score) for s in expected
        ]
        self.seen["searches"] += 1


def simulate(seed, events=1500, speculates=False, holds_states=False, kind=Run):
    """Returns what came to pass."""
    run = kind(seed, speculates, holds_states)
    busy_ms = run.draw.choice([0.1, 3.0, 50.0])
    acts = [
        run.arrive,
        run.cancel,
        run.plan,
        lambda: run.result(busy_ms),
        run.check_pages,
        run.transfer,
    ]
    with (
        patch("headrace_scheduler.core.policy.INSTALMENT_TOKENS", 5),
        patch("headrace_scheduler.core.budget._MIN_CHUNK_TOKENS", 2),
        patch("headrace_scheduler.core.chunks._MIN_SPREAD_TOKENS", 6),
        patch("headrace_scheduler.core.lazy_heap._SLACK", 4),
    ):
        for act in run.draw.choices(acts, [3, 1, 20, 14, 1, 3], k=events):
            act()
        run.finish()
    return run.seen
