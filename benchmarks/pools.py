"""Simulate eight H100s as mixed replicas and as pools, and compare the time between tokens.

    python -m benchmarks.pools

Each replica is the real scheduler core, and a stand-in that is timed as in `benchmarks.pipeline`.
The link between them is assumed, and a transfer takes nothing from the steps beside it.
"""

import heapq
import json
import random
from array import array
from itertools import count
from typing import NamedTuple

import numpy as np

from benchmarks.pipeline import CACHE_TOKENS, LAYERS, PAGE, STEP_TOKENS, TRIP_MS, Stages
from headrace_protocol.replica.plan import Capacity, Memory, StepResult
from headrace_protocol.replica.transfers import Offer, Pulled
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from tests.support.bare_replica import DEFAULT_POLICY, new_sequence

GPUS, SLOTS, WARM_MS, END_MS = 8, 1024, 20_000, 80_000
PAGE_BYTES, LINK_BYTES_PER_MS = PAGE * LAYERS * 2 * 1024 * 2, 25e6  # into each replica
HANDOVER_MS = 2.0  # through Redis


class Load(NamedTuple):
    input_len: int
    output_len: int
    per_s: float
    context_replicas: int  # when there are pools


LOADS = [Load(1000, 1000, 40, 2), Load(2048, 128, 80, 6), Load(8000, 256, 16, 5)]


class Replica:
    def __init__(self, step_tokens):
        capacity = Capacity(SLOTS, step_tokens, CACHE_TOKENS // PAGE, PAGE, 65_536)
        self.core = Scheduler(capacity, DEFAULT_POLICY._replace(prefix_reuse=False), epoch=0)
        self.gpu, self.link_free_at = Stages([LAYERS], SLOTS), 0.0

    def load(self):
        """As claims go: to one that has no prompt left to read, and then to the lightest."""
        return len(self.core.batch.waiting) + len(self.core.batch.in_context), self.count()

    def count(self):
        return self.core.num_sequences()


class Run:
    def __init__(self, load, num_context, step_tokens):
        replicas = [Replica(step_tokens) for _ in range(GPUS)]
        self.load, self.context, self.others = load, replicas[:num_context], replicas[num_context:]
        self.draw, self.events, self.order, self.now = random.Random(0), [], count(), 0.0
        self.last_at, self.sources = {}, {}  # by request; by ticket
        self.firsts, self.gaps = [], []

    def figures(self):
        self.at(0, self.arrive)
        while self.now < END_MS:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        return {
            "tokens_per_s": round(len(self.firsts + self.gaps) * 1000 / (END_MS - WARM_MS)),
            "first_token_ms": np.percentile(self.firsts, [50, 99]).round().tolist(),
            "between_tokens_ms": np.percentile(self.gaps, [50, 99]).round(1).tolist(),
        }

    def at(self, time, action, *arguments):
        heapq.heappush(self.events, (time, next(self.order), action, arguments))

    def arrive(self):
        prompt, tokens = (round(n * self.draw.uniform(0.5, 1.5)) for n in self.load[:2])
        sequence = new_sequence([0] * prompt, tokens)
        self.last_at[id(sequence.request)] = self.now
        if self.context:
            sequence.is_offered = True
            sequence.stop_after_prompt()
        self.give(min(self.context or self.others, key=Replica.load), sequence)
        self.at(self.now + 1000 * self.draw.expovariate(self.load.per_s), self.arrive)

    def hand_over(self, source, begun):
        ticket = f"{id(source)} {begun.ticket}"
        self.sources[ticket] = source, begun.ticket
        rest = Sequence("", begun.request, list(begun.tokens), offer=Offer(ticket, b"", []))
        self.give(min(self.others, key=Replica.count), rest)

    def give(self, replica, sequence):
        replica.core.add(sequence)
        self.plan(replica)

    def plan(self, replica):
        core = replica.core
        core.set_time(self.now / 1000)
        while plan := core.plan():
            for offer, pages in plan.transfers.pulls if plan.transfers else []:
                start = max(replica.link_free_at, replica.gpu.free_at[0], self.now + TRIP_MS)
                replica.link_free_at = start + len(pages) // 3 * PAGE_BYTES / LINK_BYTES_PER_MS
                self.at(replica.link_free_at + TRIP_MS, self.land, replica, offer.ticket)
            ends = zip(plan.chunks[::4], plan.chunks[3::4], strict=True)
            slots = array("i", [slot for slot, is_end in ends if is_end]) + plan.decodes[::2]
            generations = array("i", (core.batch.in_generation[n].generation for n in slots))
            end, busy_ms = max(replica.gpu.free_at[0], self.now), 0.0
            if plan.chunk_tokens or plan.decodes:
                end, busy_ms = replica.gpu.run(plan, slots, self.now)
            result = StepResult(0, plan.step, slots, generations, slots, busy_ms, Memory(0, 0, 0))
            self.at(end + TRIP_MS, self.take_result, replica, result)

    def land(self, replica, ticket):
        replica.core.batch.pulls.finish(Pulled(0, ticket, "", 0, 0, 0))
        source, own_ticket = self.sources.pop(ticket)
        source.core.batch.offers.withdraw(own_ticket)
        self.plan(replica)
        self.plan(source)

    def take_result(self, replica, result):
        for sequence in replica.core.take_result(result)[1]:
            key, is_first = (
                id(sequence.request),
                len(sequence.tokens) == len(sequence.request.prompt) + 1,
            )
            if self.now >= WARM_MS:
                (self.firsts if is_first else self.gaps).append(self.now - self.last_at[key])
            self.last_at[key] = self.now
            if sequence.has_left:
                self.at(self.now + HANDOVER_MS, self.hand_over, replica, sequence)
        self.plan(replica)


if __name__ == "__main__":
    for load in LOADS:
        setups = (0, STEP_TOKENS), (0, 512), (load.context_replicas, STEP_TOKENS)
        for num_context, step_tokens in setups:
            case = {"load": load[:3], "context_replicas": num_context, "step_tokens": step_tokens}
            print(json.dumps(case | Run(load, num_context, step_tokens).figures()), flush=True)
