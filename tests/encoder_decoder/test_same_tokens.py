"""T5, BART and Whisper give what `transformers` gives, however their steps are planned."""

from collections import Counter

import pytest
import torch

from headrace_protocol.drafts import ExternalDraftTokens
from headrace_protocol.request import Request
from tests.support.backends import DEVICE
from tests.support.encoder_decoders import (
    FAMILIES,
    assert_greedy,
    mixed_requests,
    reference_logits,
    reference_model,
)
from tests.support.engine import run_to_end
from tests.support.oracle import reference_tokenizer
from tests.support.speculation import drafts_of, finished, loaded


def logits_of(sequence):
    rows = b"".join(each.tensors["generation_logits"] for each in sequence.outputs)
    return torch.frombuffer(bytearray(rows), dtype=torch.float32)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_with_chunks_masks_skips_and_pauses(tiny, family):
    worker = loaded(
        tiny(family), max_num_tokens=20, kv_cache_tokens=384, cross_kv_cache_fraction=0.8, **DEVICE
    )
    requests, seen = mixed_requests(family, 12), Counter()

    sequences = run_to_end(
        worker.runner, worker.card, requests, seen, scheduler_policy="max_utilization"
    )

    assert_greedy(tiny(family), requests, sequences)
    assert seen["pauses"] > 0
    assert len({token for each in sequences for token in each.tokens[-10:]}) > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_at_every_position(tiny, family):
    worker = loaded(tiny(family), **DEVICE)
    wanted = {"generation_logits": True}
    requests = mixed_requests(family, 6, most_tokens=4, output=wanted)

    for request, sequence in zip(
        requests, run_to_end(worker.runner, worker.card, requests), strict=True
    ):
        exact = reference_logits(tiny(family), request, sequence.tokens[:-1])
        start = len(sequence.request.prompt) - 1
        torch.testing.assert_close(
            logits_of(sequence), exact[start:].flatten(), atol=2e-4, rtol=1e-4
        )


@pytest.mark.parametrize("model", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_text_prompt_to_a_real_t5(model):
    prompts = [
        "translate English to German: The house is wonderful.",
        "summarize: " + "The mill stands by the river, and a channel feeds its wheel. " * 10,
    ]
    requests = [Request(prompt=each, max_tokens=10) for each in prompts]
    worker = loaded(model, **DEVICE)

    sequences = run_to_end(worker.runner, worker.card, requests)

    tokenizer = reference_tokenizer(model)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        assert (
            sequence.tokens
            == reference_model(model).generate(**given, max_new_tokens=10)[0].tolist()
        )
    assert "Haus" in tokenizer.decode(sequences[0].tokens)
    reference_model.cache_clear()


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_drafts_change_no_token(tiny, family):
    requests = mixed_requests(family, 6, most_tokens=12)
    plain = finished(loaded(tiny(family), **DEVICE), requests)
    made = (each.tokens[len(each.request.prompt) :] for each in plain)
    drafts = (ExternalDraftTokens(tokens=[*each[:5], 0]) for each in made)
    requests = [
        request.model_copy(update={"external_draft_tokens": own})
        for request, own in zip(requests, drafts, strict=True)
    ]

    sequences = finished(loaded(tiny(family), speculation="external", **DEVICE), requests)

    assert_greedy(tiny(family), requests, sequences)
    assert drafts_of(sequences)["made"] > drafts_of(sequences)["accepted"] > 10


@pytest.mark.parametrize(
    "settings",
    [
        {"speculation": "ngram"},
        {"gpu_weights_fraction": 0.0},
        {"host_cache_tokens": 512, "kv_cache_tokens": 192},
        {"debug_tensor_names": "layers.1.attention"},
    ],
    ids=str,
)
def test_a_setting_that_changes_no_token(tiny, settings):
    worker = loaded(tiny("t5"), **DEVICE | settings)
    requests = mixed_requests("t5", 4, most_tokens=8) * 2

    assert_greedy(tiny("t5"), requests, finished(worker, requests))


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_fp8_moves_the_logits_a_little(tiny, setting):
    worker = loaded(tiny("whisper"), **{setting: "fp8"})
    [request] = mixed_requests("whisper", 1, most_tokens=4, output={"generation_logits": True})

    [sequence] = finished(worker, [request])

    exact = reference_logits(tiny("whisper"), request, sequence.tokens[:-1]).flatten()
    assert 1e-3 < (logits_of(sequence) - exact).norm() / exact.norm() < 0.15
