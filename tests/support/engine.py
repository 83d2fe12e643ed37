"""The scheduler core and a runner in one process, for tests of the model rather than the queue."""

import random

import torch

from headrace_kernels.operands import Layout
from headrace_protocol.admission.admit import Admission
from headrace_protocol.replica.plan import Memory
from headrace_protocol.request import Request
from headrace_protocol.settings.worker import WorkerSettings
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from headrace_worker.kv_cache import PAGE_SIZE, allocate_cache
from headrace_worker.loading import load
from tests.support.bare_replica import DEFAULT_POLICY


def random_requests(count, vocabulary, longest_prompt, most_tokens, **fields):
    draw = random.Random(count)
    return [
        Request(
            input_token_ids=[
                draw.randrange(vocabulary) for _ in range(draw.randint(1, longest_prompt))
            ],
            max_tokens=draw.randint(1, most_tokens),
            ignore_eos=True,
            **fields,
        )
        for _ in range(count)
    ]


def generate(runner, card, requests, seen=None, **policy):
    """Each request's new tokens."""
    sequences = run_to_end(runner, card, requests, seen, **policy)
    return [sequence.tokens[len(sequence.request.prompt) :] for sequence in sequences]


@torch.inference_mode()
def run_to_end(runner, card, requests, seen=None, arrivals=1, core=None, **policy):
    """Each request's sequence. Some arrive after each step, to join and leave in mid-batch."""
    core = core or Scheduler(runner.capacity, DEFAULT_POLICY._replace(**policy), epoch=0)
    admission = Admission(card)
    admitted = [admission.admit(request) for request in requests]
    sequences = [Sequence(str(n), each, list(each.prompt)) for n, each in enumerate(admitted)]
    to_arrive = sequences[::-1]
    while to_arrive or core.sequences() or runner.is_busy:
        for _ in to_arrive[:arrivals]:
            core.add(to_arrive.pop())
        while plan := core.plan():
            runner.launch(plan)
            if seen is not None and plan.moves:
                seen.update(kind for kind in plan.moves._fields[:3] if getattr(plan.moves, kind))
        while not (result := runner.take_result(Memory(0, 0, 0))):
            pass
        core.take_result(result)
    assert core.cache.stats().used_pages == 0
    if seen is not None:
        seen["pauses"] += sum(each.num_pauses for each in sequences)
        seen["cached tokens"] += sum(each.cached_tokens for each in sequences)
    return sequences


def whole_logits(folder, tokens, **settings):
    """The CPU's logits at every position of one sequence."""
    settings = WorkerSettings(model=str(folder), device="cpu", kv_cache_tokens=4096, **settings)
    return logits_of(load(settings).model, tokens)


@torch.inference_mode()
def logits_of(model, tokens):
    count, pages = len(tokens), -(-len(tokens) // PAGE_SIZE)
    sections = [[0] * count, range(count), [range(pages)], [0, count], [0], [count], []]
    layout = Layout(*(torch.tensor(each, dtype=torch.int32) for each in sections))
    kernels, tokens = model.kernels, torch.tensor(tokens)
    inputs = model.embed(tokens, tokens, layout)
    tables = [layout.page_table + group * pages for group in range(len(model.groups.windows))]
    caches = model.attention_layers(allocate_cache(model, pages * len(tables)))
    attends = [kernels.attention(layout._replace(page_table=each), False) for each in tables]
    return model.logits(inputs, attends, caches, None)
