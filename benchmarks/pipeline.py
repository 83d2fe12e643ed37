"""Simulate a pipeline of H100s, and say how busy the scheduler's plans keep each stage.

    python -m benchmarks.pipeline

The scheduler's core is the real one. The stages are stand-ins on a simulated clock, which take as
long as docs/performance.md says that Llama-3.1-8B's layers and head take in bf16. What it costs to
pass anything between processes is assumed, since no two GPUs have run together.
"""

import json
import random
from array import array
from collections import deque
from typing import NamedTuple

import numpy as np

from headrace_protocol.replica.plan import Capacity, Memory, StepResult
from headrace_scheduler.core.scheduler import Scheduler
from tests.support.bare_replica import DEFAULT_POLICY, new_sequence

LAYERS, ROW_BYTES, PAGE = 32, 4096 * 2, 16
STEP_TOKENS = 8448
CACHE_TOKENS = 400_000  # of 32 layers, on one card
TRIP_MS = 0.5  # of a plan or a result, with the scheduler's work on it
HOP_MS, HOP_BYTES_PER_MS = 0.05, 100e6  # between two stages


class Load(NamedTuple):
    name: str
    running: int  # callers, each of whom sends a new request when the last is answered
    requests: int
    input_len: int
    output_len: int


LOADS = [
    Load("short", 1024, 8192, 128, 128),
    Load("chat", 384, 1536, 1000, 1000),
    Load("long", 384, 1536, 2048, 128),
    Load("one long prompt at a time", 1, 8, 32_768, 1),
]
# The last two are as deep as Llama-3.1-70B, though of the same layers.
SPLITS = [[32], [16] * 2, [8] * 4, [20] * 4, [10] * 8]


def layer_ms(plan):
    _, starts, lengths, _ = np.frombuffer(plan.chunks, np.int32).reshape(-1, 4).T.astype(float)
    contexts = np.frombuffer(plan.decodes, np.int32)[1::2]
    rows = lengths.sum() + len(contexts)
    products_and_norms = np.interp(rows, [1, 192, STEP_TOKENS], [141, 178 + 7, 4903 + 87])
    decode_attention = 378 * contexts.sum() / (192 * 1500)
    # 716 µs, less 293 for the decodes. That step's chunks had 8.57 million pairs of query and key.
    prompt_attention = 423 * (lengths * (starts + lengths / 2)).sum() / 8.57e6
    return (products_and_norms + max(decode_attention + prompt_attention, 7)) / 1000


def head_ms(samples):
    return samples and max(np.interp(samples, [1, 192], [0.32, 0.39]), 0.39 * samples / 192)


class Stages:
    def __init__(self, split, slots):
        self.split = split
        self.free_at = [0.0] * len(split)
        self.token_back_at = np.zeros(slots)
        self.spans = [[] for _ in split]

    def run(self, plan, sampled_slots, now):
        """Returns when the step leaves the last stage, and the longest that any took."""
        ready = self.token_back_at[np.asarray(plan.decodes[::2], int)].max(initial=now + TRIP_MS)
        hop_ms = (
            HOP_MS + (len(plan.chunk_tokens) + len(sampled_slots)) * ROW_BYTES / HOP_BYTES_PER_MS
        )
        times = [layers * layer_ms(plan) for layers in self.split]
        times[-1] += head_ms(len(sampled_slots))
        for stage, busy_ms in enumerate(times):
            start = max(ready, self.free_at[stage]) + (hop_ms if stage else 0)
            ready = self.free_at[stage] = start + busy_ms
            self.spans[stage].append((start, ready))
        self.token_back_at[np.asarray(sampled_slots, int)] = ready + HOP_MS * (len(times) > 1)
        return ready, max(times)

    def busy_shares(self, start, end):
        clipped = (np.clip(spans, start, end) for spans in self.spans)
        return [float(np.diff(each).sum() / (end - start)) for each in clipped]


def simulate(load, split):
    """Measured from the first answer until the last request is sent: while the load is whole."""
    draw, pages = random.Random(0), CACHE_TOKENS * len(split) * LAYERS // sum(split) // PAGE
    capacity = Capacity(1024, STEP_TOKENS, pages, PAGE, 65_536, stages=len(split))
    core = Scheduler(capacity, DEFAULT_POLICY._replace(prefix_reuse=False), epoch=0)
    stages, results, unsent = Stages(split, capacity.slots), deque(), load.requests
    now, start, tokens = 0.0, None, 0
    while unsent:
        for _ in range(min(load.running - core.num_sequences(), unsent)):
            # Lengths vary by half either way, or the callers would move in step for ever.
            lengths = (max(round(n * draw.uniform(0.5, 1.5)), 1) for n in load[3:])
            core.add(new_sequence([0] * next(lengths), next(lengths)))
            unsent -= 1
        while plan := core.plan():
            ends = zip(plan.chunks[::4], plan.chunks[3::4], strict=True)
            slots = array("i", [slot for slot, is_end in ends if is_end]) + plan.decodes[::2]
            generations = array("i", (core.batch.in_generation[n].generation for n in slots))
            end, busy_ms = stages.run(plan, slots, now)
            fields = slots, generations, slots, busy_ms, Memory(0, 0, 0)
            results.append((end + TRIP_MS, StepResult(0, plan.step, *fields)))
        now, result = results.popleft()
        _, advanced = core.take_result(result)
        tokens += len(advanced) if start else 0
        start = start or (now if any(each.finish_reason for each in advanced) else None)
    return stages.busy_shares(start, now), float(1000 * tokens / (now - start))


if __name__ == "__main__":
    for load in LOADS:
        for split in SPLITS:
            shares, rate = simulate(load, split)
            figures = {"busy": [round(each, 3) for each in shares], "tokens_per_s": round(rate, 1)}
            print(json.dumps({"load": load.name, "pp_layers": split} | figures), flush=True)
