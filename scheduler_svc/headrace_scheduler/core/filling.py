"""Choose what a step holds: whose turn it is to decode, and whether prompts come with that."""

from collections.abc import Callable
from functools import partial

from headrace_protocol.replica.plan import Capacity
from headrace_scheduler.core.batch import Batch
from headrace_scheduler.core.budget import Budget
from headrace_scheduler.core.chunks import Chunker
from headrace_scheduler.core.kv.cache import KvCache
from headrace_scheduler.core.micro_batches import MicroBatches, Slots
from headrace_scheduler.core.policy import Policy
from headrace_scheduler.core.step import Step


class Filler:
    """A replica has a few ways to fill a step, and takes the first that gives it any token."""

    def __init__(
        self, capacity: Capacity, policy: Policy, batch: Batch, cache: KvCache, budget: Budget
    ) -> None:
        self._capacity = capacity
        self._batch = batch
        self._cache = cache
        self._chunker = Chunker(capacity, policy.chunking_policy, batch, cache, budget)
        self._micro_batches = MicroBatches(capacity.slots, capacity.stages)
        self._ways = [self._prompts_until_closed] if policy.is_static else []
        if capacity.stages == 1:
            self._ways.append(self._decodes_and_prompts)
        else:
            self._ways += self._micro_batch_and_prompts, self._early_micro_batch
        self._ways.append(self._out_of_deadlock)

    def fill(self, step: Step, in_flight: int) -> None:
        for way in self._ways:
            way(step, in_flight)
            if step.num_tokens:
                break
        if self._capacity.stages > 1:
            self._micro_batches.note(step)

    def _prompts_until_closed(self, step: Step, in_flight: int) -> None:
        """A static batch closes when it has only decodes left. A group's members have none."""
        if not (batch := self._batch).is_closed:
            self._chunker.fill(step)
            decodes = (not each.group for each in batch.in_generation.values())
            batch.is_closed = not step.num_tokens and any(decodes)

    def _decodes_and_prompts(self, step: Step, in_flight: int) -> None:
        if self._batch.in_generation:
            self._add_decodes(step, None)
        else:
            self._batch.preempt(step)
        self._chunker.fill(step)

    def _micro_batch_and_prompts(self, step: Step, in_flight: int) -> None:
        due = partial(self._micro_batches.due, step=step.plan.step, in_flight=in_flight)
        self._add_micro_batch(step, due)
        self._chunker.fill(step)

    def _early_micro_batch(self, step: Step, in_flight: int) -> None:
        self._add_micro_batch(step, partial(self._micro_batches.soonest, in_flight=in_flight))

    def _out_of_deadlock(self, step: Step, in_flight: int) -> None:
        if self._batch.waiting and not in_flight:
            self._batch.make_way()
            step.paused.clear()  # one that paused for lack of that room may be first in line
            self._chunker.fill(step)

    def _add_micro_batch(self, step: Step, choose: Callable[[Slots], Slots]) -> None:
        self._batch.preempt(step)
        # All those chosen may have ended, or been paused.
        while not step.num_tokens and len(slots := choose(self._batch.decodes.unhalted())):
            self._add_decodes(step, slots)

    def _add_decodes(self, step: Step, among: Slots | None) -> None:
        """Every pause comes before any page is taken, so that none undoes part of this plan."""
        batch, size = self._batch, self._capacity.page_size
        draft_depth, draft_reach = self._capacity.draft_depth, self._capacity.draft_reach
        at_horizon = []
        for slot, position in batch.decodes.halt_at_horizon(among):
            sequence = batch.in_generation[slot]
            sequence.note_position(position, draft_depth)
            if position < sequence.max_length - 1:  # else its last token is on the way
                end = min(position + 1 + draft_reach, sequence.max_length)  # of its rows
                at_horizon.append((sequence, position, end))
        for sequence, position, end in at_horizon:
            if end > sequence.reserved_tokens:
                batch.secure_pages(sequence, position, step)
        batch.preempt(step)
        growing = []
        for sequence, position, end in at_horizon:
            if sequence.slot is not None:
                pages = -(-end // size)
                for depth in range(position // size, pages):
                    if depth not in sequence.tables[0]:
                        growing.append((sequence, depth))
                is_whole = pages * size >= sequence.max_length
                horizon = sequence.max_length - 1 if is_whole else pages * size - draft_reach
                batch.decodes.allow(sequence.slot, position, horizon)
        self._cache.grow(growing)
        slots = batch.decodes.advance(step.plan.decodes, among)
        step.in_generation = list(map(batch.in_generation.__getitem__, slots))
