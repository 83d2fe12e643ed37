"""Beams and their scores are those of `transformers`."""

import pytest
import torch

from headrace import Request, SamplingConfig
from headrace.generation import join_sequences
from headrace_protocol.admission.admit import Admission
from headrace_protocol.admitted import BeamSettings
from headrace_protocol.replica.controls import Controls
from headrace_protocol.replica.plan import Capacity, Memory
from headrace_scheduler.core.beams import BeamSearch
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.searches import add_search
from headrace_scheduler.core.sequence import Sequence
from tests.support.bare_replica import DEFAULT_POLICY, BareReplica, new_sequence, undisturbed
from tests.support.checkpoints import DISTILGPT2
from tests.support.controlled import load
from tests.support.oracle import reference_model, reference_tokenizer

PROMPT = list(range(50, 80))
MODES = {1: True, 0: False, 2: "never"}


def expected_beams(model, prompt, max_tokens, width, end_id, **options):
    found = reference_model(model).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        **{"length_penalty": 0.0, "early_stopping": True, "num_return_sequences": width} | options,
        max_new_tokens=max_tokens,
        num_beams=width,
        do_sample=False,
        eos_token_id=end_id,
        pad_token_id=end_id,
        output_scores=True,
        return_dict_in_generate=True,
    )
    rows = [row[len(prompt) :] for row in found.sequences.tolist()]
    rows = [row[: row.index(end_id) + 1] if end_id in row else row for row in rows]
    return rows, pytest.approx(found.sequences_scores.tolist(), rel=1e-4)


def found(outputs):
    return [each.token_ids for each in outputs], [each.score for each in outputs]


@torch.inference_mode()
def searched_in_one_batch(model, beam_requests, other_request):
    """In this process, since a stack of its own would cost more than the searches."""
    _, card, runner = load(model, "cpu", max_batch_size=48, max_seq_len=16)
    core, admission = Scheduler(runner.capacity, DEFAULT_POLICY, epoch=0), Admission(card)
    admitted = map(admission.admit, [other_request, *beam_requests])
    other, *firsts = (Sequence("", each, list(each.prompt)) for each in admitted)
    searches = list(map(BeamSearch, firsts))
    core.add(other)
    for search in searches:
        add_search(core, search)
    while core.sequences() or runner.is_busy:
        while plan := core.plan():
            runner.launch(plan)
        core.take_result(runner.take_result(Memory(0, 0, 0)))
    return [search.results for search in searches]


def test_widths_and_early_stopping_modes_in_one_batch_with_a_sampled_request():
    tokenizer = reference_tokenizer(DISTILGPT2)
    prompt, [full_stop] = tokenizer.encode("See www"), tokenizer.encode(".")
    cases = [(width, mode) for width in (2, 4, 8) for mode in MODES]
    fields = {"input_token_ids": prompt, "max_tokens": 8, "end_id": full_stop}
    requests = [
        Request(
            **fields, sampling={"beam_width": width, "early_stopping": mode, "length_penalty": 1.5}
        )
        for width, mode in cases
    ]
    sampled = Request(**fields, sampling={"temperature": 1.0, "min_tokens": 8})

    results = searched_in_one_batch(DISTILGPT2, requests, sampled)

    tokens = [[beam.tokens[len(prompt) :] for beam in beams] for beams in results]
    for (width, mode), rows, beams in zip(cases, tokens, results, strict=True):
        options = {"early_stopping": MODES[mode], "length_penalty": 1.5}
        expected = expected_beams(DISTILGPT2, prompt, 8, width, full_stop, **options)
        assert (rows, [beam.score for beam in beams]) == expected
    assert tokens[0::3] != tokens[1::3] != tokens[2::3], "two modes made no difference"


def test_penalties_and_fewer_results_than_beams(generate, stack):
    options = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "num_return_sequences": 2}

    outputs = generate(PROMPT, 40, SamplingConfig(beam_width=5, **options), end_id=7)

    assert found(outputs) == expected_beams(stack.model, PROMPT, 40, 5, 7, **options)


@pytest.mark.parametrize(("widths", "rate"), [([1, 2, 4, 3], 0.0), ([3], 0.4)])
@torch.inference_mode()
def test_a_width_for_each_step_and_the_diversity_rate(generate, stack, widths, rate):
    beams = [(0.0, [])]
    for step in range(6):
        logits = reference_model(stack.model)(torch.tensor([PROMPT + b for _, b in beams])).logits
        log_probs = logits[:, -1].double().log_softmax(-1).tolist()
        ranked = sorted(
            (-(score + value + rate * number), score + value, [*tokens, token])
            for number, (score, tokens) in enumerate(beams)
            for token, value in enumerate(log_probs[number])
        )
        beams = [each[1:] for each in ranked[: widths[min(step, len(widths) - 1)]]]
    scores, rows = zip(*sorted(beams, reverse=True), strict=True)
    sampling = SamplingConfig(beam_width_array=widths, beam_search_diversity_rate=rate)

    outputs = generate(PROMPT, 6, sampling, ignore_eos=True, output={"log_probs": True})

    assert found(outputs) == (list(rows), pytest.approx(scores, rel=1e-4))
    assert [sum(each.log_probs) for each in outputs] == pytest.approx(scores, rel=1e-4)


def test_streamed_beams_replace_each_other_and_end_as_unstreamed_ones(generate):
    fields = {"input_token_ids": PROMPT, "max_tokens": 30, "sampling": {"beam_width": 3}}
    request = Request(**fields, streaming=True, return_all_generated_tokens=True)

    heard = list(generate.executor.stream(generate.executor.enqueue_request(request)))

    assert len(heard) > 3 and all(each.replaces for each in heard)
    assert join_sequences(heard) == generate(PROMPT, 30, SamplingConfig(beam_width=3))


def test_stats_count_every_beam_as_generating(generate, stack):
    def totals():
        stack.wait_until_idle()
        [stats] = stack.stats()["replicas"]
        return stats["total_context_tokens"], stats["total_generated_tokens"]

    context, generated = totals()

    generate(PROMPT, 6, SamplingConfig(beam_width=3), ignore_eos=True, cache_salt="counted")

    assert totals() == (context + len(PROMPT), generated + 1 + 3 * 5)


@pytest.mark.parametrize("plans_ahead", [1, 2])
def test_beams_that_wait_for_siblings_do_not_hold_up_a_growing_sequence(monkeypatch, plans_ahead):
    monkeypatch.setattr("headrace_scheduler.core.policy.INSTALMENT_TOKENS", 5)
    settings = BeamSettings(widths=[4], length_penalty=0, early_stopping=1, diversity_rate=0)
    beams = {"beams": settings, "num_sequences": 4, "controls": Controls(candidates=6)}
    for pages in range(24, 40):
        replica = BareReplica(Capacity(8, 32, pages, 1, max_seq_len=24))
        growing = replica.add([1], 23, open_ended=True)
        add_search(replica.core, search := BeamSearch(new_sequence([2, 3], 20, **beams)))

        for _ in range(600):
            while len(replica.worker.unreturned) < plans_ahead and replica.plan():
                pass
            if not replica.worker.unreturned:
                break
            replica.finish_step()

        assert growing.tokens == undisturbed(growing)[0] and len(search.results) == 4
