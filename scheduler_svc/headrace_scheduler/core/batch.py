"""Which sequences hold a slot and pages, which wait, and which give way."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple

from headrace_protocol.replica.plan import MAX_CHUNKS_PER_PLAN, MAX_RESULT_BYTES, Capacity
from headrace_scheduler.core.budget import Budget
from headrace_scheduler.core.decodes import Decodes
from headrace_scheduler.core.kv.cache import KvCache
from headrace_scheduler.core.kv.match import Match
from headrace_scheduler.core.kv.prefix import Chain
from headrace_scheduler.core.offers import Offers
from headrace_scheduler.core.policy import Policy
from headrace_scheduler.core.pulls import Pulls
from headrace_scheduler.core.resources import all_resources
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.core.step import Step

Running = Collection[Sequence]

RANK = attrgetter("rank")
_NO_MATCH = Match(0, [])


class Room(NamedTuple):
    """How much more a replica can start soon."""

    slots: int
    pages: int
    prompt_tokens: int


class Batch:
    def __init__(
        self, capacity: Capacity, policy: Policy, cache: KvCache, budget: Budget, epoch: int
    ) -> None:
        self.waiting: list[Sequence] = []  # by rank
        self.in_context: list[Sequence] = []  # by rank
        self.in_generation: dict[int, Sequence] = {}  # by slot
        self.decodes = Decodes(capacity.slots)
        self.offers = Offers(capacity, cache, epoch, policy.kv_hold_s)
        self.pulls = Pulls(cache, capacity.page_size)
        self.resources = all_resources(capacity, policy, self)
        self.claim_tokens = 2 * capacity.step_tokens * capacity.stages  # the prompt of two turns
        self.is_closed = False  # none starts until all have left
        self.num_paused = self.total_pauses = 0
        self._capacity = capacity
        self._draft_reach = capacity.draft_reach
        self._policy = policy
        self._cache = cache
        self._budget = budget
        self._preempts = policy.preempts
        self._free_slots = list(reversed(range(capacity.slots)))
        self._generations = [0] * capacity.slots
        self._priorities = Counter[float]()  # of those that hold slots
        self._arrivals = count()
        self._taken = 0  # slots that are held or kept
        self._row_bytes = 0  # of the tensors that come with one token of each

    @property
    def num_running(self) -> int:
        return len(self.in_context) + len(self.in_generation)

    def set_time(self, now: float) -> None:
        self.offers.set_time(now)
        self.pulls.set_time(now)

    def running(self) -> list[Sequence]:
        return [*self.in_generation.values(), *self.in_context]

    def add(self, sequence: Sequence) -> None:
        sequence.resources = [each for each in self.resources if each.concerns(sequence)]
        sequence.chain = Chain(sequence.request, sequence.tokens, self._capacity.page_size)
        sequence.rank = (-sequence.priority, next(self._arrivals), 0)
        if source := sequence.source:
            sequence.chain.share_keys(source.chain, sequence.fork_length)
        if source and sequence.request.beams:  # before its source, which is about to write again
            sequence.rank = (*source.rank[:2], -sequence.rank[1])
            source.source = None  # or a beam would keep all its ancestors in memory
        insort(self.waiting, sequence, key=RANK)

    def continue_beam(self, beam: Sequence) -> None:
        """It has one more token to read."""
        self._taken -= (beam.slots - 1) if beam.slot is not None else 0
        beam.slots = 1
        tokens = self._tokens_to_start(beam)
        if beam.slot is not None and self._cache.reserve_to_decode(beam, tokens):
            del self.in_generation[beam.slot]
            self.decodes.halt(beam.slot)
            insort(self.in_context, beam, key=RANK)
        else:
            self.set_aside(beam)
            beam.num_pauses += 1
            insort(self.waiting, beam, key=RANK)

    def set_aside(self, beam: Sequence) -> None:
        """Free a beam that has reported. It is in no list until its search goes on."""
        if beam.slot is not None:
            self.remove(beam)

    def make_way(self) -> None:
        """If nothing can run, beams that hold room while they wait for siblings must yield it."""
        for sequence in self.running():
            if sequence.has_reported:
                self.remove(sequence)
        self.is_closed = False

    def remove(self, sequence: Sequence) -> None:
        if (slot := sequence.slot) is None:
            if not sequence.has_left:
                self._stop_waiting(sequence)
                self.pulls.abandon(sequence)
                for resource in sequence.resources:
                    resource.abandon(sequence)
            return
        if self.in_generation.pop(slot, None):
            sequence.note_position(self.decodes.halt(slot), self._capacity.draft_depth)
        else:
            self.in_context.remove(sequence)
        (self.offers.hold if sequence.ticket else self._cache.release)(sequence)
        for resource in sequence.resources:
            resource.release(sequence)
        self._free_slots.append(slot)
        self._taken -= sequence.slots
        self._row_bytes -= sequence.request.generation_row_bytes
        sequence.slot = None
        self._priorities[sequence.priority] -= 1
        if not self._priorities[sequence.priority]:
            del self._priorities[sequence.priority]
        self.is_closed &= self.num_running > 0

    def pull(self, sequence: Sequence) -> None:
        """Begin to pull the KV that it was offered, if there is room. It needs no slot for that."""
        if not (sequence.source or self.pulls.holder(sequence)) and (match := self._fit(sequence)):
            self.pulls.begin(sequence, self._tokens_to_start(sequence), match)

    def pull_ahead(self, sequence: Sequence) -> None:
        """Pull for a sequence that is expected, while another replica still reads its prompt."""
        if sequence.max_length <= self._capacity.max_seq_len and not self.waiting:
            sequence.chain = Chain(sequence.request, sequence.tokens, self._capacity.page_size)
            self.pull(sequence)

    def is_ready(self, sequence: Sequence, step: Step) -> bool:
        """Others overtake a waiting sequence that is not."""
        resources = sequence.resources
        return sequence.is_prepared and all(each.is_ready(sequence, step) for each in resources)

    def start(self, sequence: Sequence, step: Step) -> bool:
        """Give it a slot, its reservation and its cached prefix, if there is room."""
        if self._free() < self._slots_to_start(sequence) or sequence in step.paused:
            return False
        if self._row_bytes + sequence.request.generation_row_bytes > MAX_RESULT_BYTES:
            return False
        if not (_has_room(sequence) and (match := self._fit(sequence))):
            return False
        self._stop_waiting(sequence)
        insort(self.in_context, sequence, key=RANK)
        sequence.slot = slot = self._free_slots.pop()
        self._generations[slot] = sequence.generation = (self._generations[slot] + 1) % 2**31
        self._priorities[sequence.priority] += 1
        self._taken += sequence.slots
        self._row_bytes += sequence.request.generation_row_bytes
        sequence.planned_at = step.planned_at
        step.add_start(sequence, slot, speculates=bool(self._capacity.draft_counts))
        self._cache.start(sequence, self._tokens_to_start(sequence))
        if holder := self.pulls.take(sequence):
            self._cache.adopt(sequence, holder)
        else:
            self._cache.reuse(sequence, match)
        for resource in sequence.resources:
            resource.reserve(sequence, step)
        return True

    def begin_generation(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.in_context.remove(sequence)
        self.in_generation[sequence.slot] = sequence
        self.decodes.allow(sequence.slot, sequence.scheduled, horizon=sequence.scheduled)

    def secure_pages(self, sequence: Sequence, position: int, step: Step) -> None:
        """Reserve for a decode there, pausing those that rank below it, or at last itself."""
        tokens = self._tokens_to_reserve(sequence, position + 1)
        while sequence.slot is not None and not self._cache.reserve_to_decode(sequence, tokens):
            yielding = (each for each in self.running() if self._yields(each, sequence))
            self._pause(max(yielding, key=RANK), step)

    def preempt(self, step: Step) -> None:
        """Pause the lowest priorities, as far as that lets higher ones start."""
        slots = pages = 0  # what the waiting need, down to this one
        for sequence in self.waiting[:MAX_CHUNKS_PER_PLAN]:
            if not self.could_preempt(sequence.priority) or sequence in step.paused:
                return
            if not self.is_ready(sequence, step):
                continue
            slots += self._slots_to_start(sequence)
            pages += self._pages_lacking(sequence, self._cache.match(sequence))
            if self._fits(sequence, slots, pages):
                continue
            lower = sorted(self._below(sequence.priority), key=RANK)
            if not self._fits(sequence, slots, pages, lower):
                return
            first = {s for each in sequence.resources for s in each.in_the_way(sequence)}
            lower.sort(key=first.__contains__)
            while lower and not self._fits(sequence, slots, pages):
                self._pause(lower.pop(), step)

    def holds_lower_than(self, priority: float) -> bool:
        last_waiting = (each.priority for each in self.waiting[-1:])
        return priority > min(chain(self._priorities, last_waiting), default=1)

    def could_preempt(self, priority: float) -> bool:
        return self._preempts and priority > min(self._priorities, default=1)

    def next_victim(self) -> Sequence | None:
        return max(self.running(), key=RANK, default=None) if self._preempts else None

    def startable(self) -> list[Sequence]:
        """The first of the waiting, as many as fit without any reuse."""
        pages = self._spare_pages()
        first = self.waiting[: min(max(self._free(), 0), MAX_CHUNKS_PER_PLAN)]
        return [each for each in first if (pages := pages - self._pages_to_start(each)) >= 0]

    def room(self, priority: float) -> Room:
        """For requests of this priority, which go before lower ones and may pause them."""
        waiting = [each for each in self.waiting if each.priority >= priority]
        reading = (each for each in chain(self.in_context, waiting) if each.priority >= priority)
        lower = self._below(priority) if self.could_preempt(priority) else []
        yielding = lower + self.pulls.holders()  # each is for one of the waiting, or is only a hope
        return Room(
            slots=self._free(lower) - sum(each.slots for each in waiting),
            pages=self._spare_pages(yielding) - sum(map(self._pages_to_start, waiting)),
            prompt_tokens=self.claim_tokens - sum(map(_unplanned, reading)),
        )

    def _fits(self, sequence: Sequence, slots: int, pages: int, without: Running = ()) -> bool:
        has_enough = self._free(without) >= slots and self._spare_pages(without) >= pages
        return has_enough and _has_room(sequence, without)

    def _free(self, without: Running = ()) -> int:
        free = self._budget.batch_size - self._taken + sum(each.slots for each in without)
        return 0 if self.is_closed else free

    def _slots_to_start(self, sequence: Sequence) -> int:
        return min(sequence.slots, self._budget.batch_size)

    def _spare_pages(self, without: Running = ()) -> int:
        """When overcommitted, a start leaves each sequence a page, lest it be paused at once."""
        pages = self._cache.unreserved + sum(each.reserved_pages for each in without)
        if self._policy.overcommits:
            staying = self.num_running - sum(each.slot is not None for each in without)
            pages -= staying * self._cache.growth
        return pages

    def _fit(self, sequence: Sequence) -> Match | None:
        """What is cached of it, if there are pages for the rest."""
        match = self._cache.match(sequence)
        if self._pages_lacking(sequence, match) <= self._spare_pages():
            return match
        return self._fit(sequence) if self.pulls.give_way(to=sequence) else None

    def _pages_lacking(self, sequence: Sequence, match: Match) -> int:
        if (holder := self.pulls.holder(sequence)) and holder.tables:
            return self._pages_to_start(sequence) - holder.reserved_pages
        return self._pages_to_start(sequence, match)

    def _tokens_to_start(self, sequence: Sequence) -> int:
        if sequence.is_prompt_only:
            return len(sequence.tokens)
        return self._tokens_to_reserve(sequence, len(sequence.tokens))

    def _tokens_to_reserve(self, sequence: Sequence, length: int) -> int:
        tokens = self._policy.tokens_to_reserve(sequence.request, length)
        return min(tokens + self._draft_reach, sequence.max_length)

    def _pages_to_start(self, sequence: Sequence, match: Match = _NO_MATCH) -> int:
        return self._cache.pages_to_start(self._tokens_to_start(sequence), match)

    def _below(self, priority: float) -> list[Sequence]:
        return [each for each in self.running() if each.request.priority < priority]

    def _yields(self, sequence: Sequence, to: Sequence) -> bool:
        has_no_guarantee = self._policy.overcommits or sequence.request.open_ended
        is_outranked = self._preempts and sequence.priority < to.priority
        # A beam that has reported waits for siblings, which may be in line behind `to`.
        return sequence is to or has_no_guarantee or is_outranked or sequence.has_reported

    def _pause(self, sequence: Sequence, step: Step) -> None:
        """It keeps its rank. Its pages stay cached, and what is evicted is recomputed."""
        self.remove(sequence)
        self.offers.withdraw(sequence.ticket)
        if sequence.has_reported:
            return
        sequence.paused = True
        sequence.num_pauses += 1
        self.num_paused += 1
        self.total_pauses += 1
        step.paused.add(sequence)
        insort(self.waiting, sequence, key=RANK)

    def _stop_waiting(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.rank, key=RANK)]
        self.num_paused -= sequence.paused
        sequence.paused = False


def _unplanned(sequence: Sequence) -> int:
    return sequence.unplanned + sum(each.unplanned(sequence) for each in sequence.resources)


def _has_room(sequence: Sequence, without: Running = ()) -> bool:
    return all(each.has_room(sequence, without) for each in sequence.resources)
