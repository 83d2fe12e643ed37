"""Encoder-only models behind the scheduler's core, against `transformers`."""

import json
import random
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace_protocol.admission.admit import Admission
from headrace_protocol.errors import HeadraceError, InvalidRequestError
from headrace_protocol.replica.plan import Memory
from headrace_scheduler.core.scheduler import Scheduler
from headrace_scheduler.core.sequence import Sequence
from headrace_scheduler.output.prompt_outputs import first_position_wanted
from tests.support.backends import DEVICE, FORMS, HAS_GPU
from tests.support.bare_replica import DEFAULT_POLICY
from tests.support.encoders import (
    LANGUAGES,
    WITH_HIDDEN,
    embedding_request,
    reference_hidden_states,
    save_modules,
    save_tiny_encoder,
)
from tests.support.engine import run_to_end
from tests.support.speculation import loaded

TOKENS = [5, 1, 200, 17, 99, 3, 42]
MODELS = {
    "bert": ("bert", {}),
    "bert with a head": ("bert", {"auto": transformers.AutoModelForPreTraining}),
    "roberta": ("roberta", {"auto": transformers.AutoModelForMaskedLM, "hidden_act": "relu"}),
    "xlm-roberta": ("xlm-roberta", {"hidden_act": "gelu_new"}),
    "xmod": ("xmod", {}),
    "xmod with norms first": (
        "xmod",
        {"pre_norm": True, "adapter_layer_norm": True, "ln_before_adapter": False},
    ),
    "xmod with no norm in adapters": ("xmod", {"adapter_reuse_layer_norm": False}),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def xmod(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("xmod"), "xmod")


def mixed_requests(lengths, languages):
    """They share a prefix, which must not be reused. It has RoBERTa's padding token."""
    draw = random.Random(0)
    prefix = [7, 1, *(draw.randrange(259) for _ in range(30))]
    return [
        embedding_request(
            [*prefix, *(draw.randrange(259) for _ in range(length))][:length],
            output=WITH_HIDDEN if index % 2 else {"embedding": True},
            language_adapter_uid=index % len(languages) if languages else None,
        )
        for index, length in enumerate(lengths)
    ]


def new_sequence(*fields):
    """As a lease makes it."""
    sequence = Sequence(*fields)
    sequence.context_end = first_position_wanted(sequence, [])
    return sequence


def finished(worker, requests, **options):
    with patch("tests.support.engine.Sequence", new_sequence):
        return run_to_end(worker.runner, worker.card, requests, **options)


def floats(data):
    return torch.frombuffer(bytearray(data), dtype=torch.float32)


def assert_as_transformers(model, requests, sequences):
    for request, sequence in zip(requests, sequences, strict=True):
        tokens, [output] = request.input_token_ids, sequence.context
        expected = reference_hidden_states(model, tokens, request.language_adapter_uid)
        assert (sequence.tokens, sequence.finish_reason) == (tokens, "length")
        torch.testing.assert_close(floats(output.embedding), expected.mean(0), atol=5e-5, rtol=0)
        assert bool(output.tensors) == bool(request.output.tensors)
        for data in output.tensors.values():
            torch.testing.assert_close(floats(data), expected.flatten(), atol=5e-5, rtol=0)


def embedding_of(worker, prompt=TOKENS, **fields):
    [sequence] = finished(worker, [embedding_request(prompt, **fields)])
    return floats(sequence.context[0].embedding)


@pytest.mark.parametrize(("family", "changes"), MODELS.values(), ids=MODELS)
def test_a_mixed_batch_gives_what_transformers_gives_for_each(tmp_path, family, changes):
    model = save_tiny_encoder(tmp_path, family, **changes)
    worker = loaded(model, max_num_tokens=100, **DEVICE)
    lengths = [40, 1, 33, worker.card.max_seq_len, 2, 50, 17, 40]
    requests = mixed_requests(lengths, worker.card.encoder.languages)

    with patch.object(worker.runner, "launch", wraps=worker.runner.launch) as launch:
        sequences = finished(worker, requests, arrivals=8)

    assert launch.call_args_list[0].args[0].chunks[2::4].tolist() == [40, 1, 33]
    assert worker.card.max_seq_len == (82 if family == "bert" else 80)
    assert_as_transformers(model, requests, sequences)


@pytest.mark.parametrize(
    "policy",
    [
        {"scheduler_policy": "max_utilization", "chunking_policy": "equal_progress"},
        {"scheduler_policy": "static_batch"},
        {"tune_batch_size": True, "tune_num_tokens": True},
    ],
    ids=str,
)
def test_no_policy_splits_a_prompt(bert, policy):
    worker = loaded(bert, max_num_tokens=90, max_batch_size=3, kv_cache_tokens=128)
    requests = mixed_requests([60, 48, 33, 17, 81, 49, 1], [])

    sequences = finished(worker, requests, arrivals=3, **policy)

    assert_as_transformers(bert, requests, sequences)


@torch.inference_mode()
def test_a_prompt_that_is_paused_while_its_step_runs_is_read_again(xmod):
    worker = loaded(xmod, max_batch_size=1)
    requests = [
        embedding_request(TOKENS, output=WITH_HIDDEN, language_adapter_uid=2, priority=0.1),
        embedding_request(TOKENS[:4], language_adapter_uid=0, priority=0.9),
    ]
    admitted = map(Admission(worker.card).admit, requests)
    sequences = [new_sequence(str(n), each, list(each.prompt)) for n, each in enumerate(admitted)]
    core = Scheduler(worker.runner.capacity, DEFAULT_POLICY, epoch=0)

    for sequence in sequences:
        core.add(sequence)
        worker.runner.launch(core.plan())
    while result := worker.runner.take_result(Memory(0, 0, 0)):
        core.take_result(result)
        while plan := core.plan():
            worker.runner.launch(plan)

    assert sequences[0].num_pauses == 1
    assert_as_transformers(xmod, requests, sequences)


@pytest.mark.skipif(HAS_GPU or "triton-float32" not in FORMS, reason="needs Triton's interpreter")
def test_a_gpus_graphs_wait_for_nothing_and_compile_nothing_late(tmp_path):
    from tests.support.mock_gpu import mock_gpu

    model = save_tiny_encoder(tmp_path, "xmod", num_hidden_layers=1, num_attention_heads=1)
    save_modules(tmp_path, Pooling={"pooling_mode": ["mean", "weightedmean", "max", "cls"]})
    requests = mixed_requests([3, 9, 2, 35, 1], LANGUAGES)
    cpu = loaded(model)
    expected = finished(cpu, requests)

    with (
        patch("headrace_worker.embedding.runner.MAX_CHUNKS_PER_PLAN", 4),
        patch("headrace_worker.step.graphs._MAX_MIXED_ROWS", 16),
        mock_gpu(model, max_num_tokens=40) as gpu,
    ):
        sequences = finished(gpu, requests[:3], arrivals=3)
        sequences += finished(gpu, requests[3:])

    for [ours], [theirs] in (
        (a.context, b.context) for a, b in zip(sequences, expected, strict=True)
    ):
        pairs = zip(
            *([each.embedding, *each.tensors.values()] for each in (ours, theirs)), strict=True
        )
        for pair in pairs:
            torch.testing.assert_close(*map(floats, pair), atol=5e-5, rtol=0)


def test_every_pooling_mode_then_dense_layers_then_normalizing(tmp_path):
    model = save_tiny_encoder(tmp_path)
    flags = ["lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens"]
    identity = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    save_modules(
        tmp_path,
        Pooling={f"pooling_mode_{each}": True for each in [*flags, "max_tokens", "cls_token"]},
        Dense1={"in_features": 192, "out_features": 20},
        Dense2={"in_features": 20, "out_features": 7} | identity,
        Normalize=None,
    )
    first, second = torch.nn.Linear(192, 20), torch.nn.Linear(20, 7, bias=False)
    for name, layer in ("Dense1", first), ("Dense2", second):
        save_file(layer.state_dict(prefix="linear."), tmp_path / name / "model.safetensors")
    worker, requests = loaded(model, **DEVICE), mixed_requests([9, 1, 20], [])

    sequences = finished(worker, requests, arrivals=3)

    assert worker.card.encoder.dimensions == 7
    for sequence in sequences:
        rows = reference_hidden_states(model, sequence.tokens)
        ranks = torch.arange(1.0, len(rows) + 1)
        means = rows.mean(0), rows.sum(0) / len(rows) ** 0.5, ranks @ rows / ranks.sum()
        dense = second(first(torch.cat([rows[0], rows.amax(0), *means, rows[-1]])).tanh())
        actual = floats(sequence.context[0].embedding)
        torch.testing.assert_close(actual, dense / dense.norm(), atol=5e-5, rtol=0)


def test_the_checkpoint_says_how_texts_are_read_and_pooling_is_in_its_fingerprint(tmp_path):
    model = save_tiny_encoder(tmp_path)
    plain = loaded(model)
    save_modules(tmp_path, Pooling={"pooling_mode": "cls"})
    texts = {"max_seq_length": 12, "do_lower_case": True}
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(texts), "utf-8-sig")
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    tokens = Admission(plain.card).tokenizer.encode("q: tide").ids

    worker, longer = loaded(model), loaded(model, max_seq_len=70)

    expected = reference_hidden_states(model, tokens)[0]
    torch.testing.assert_close(embedding_of(worker, "TIDE"), expected, atol=5e-5, rtol=0)
    assert (worker.card.max_seq_len, longer.card.max_seq_len) == (12, 70)
    assert plain.card.fingerprint != worker.card.fingerprint == longer.card.fingerprint


def test_the_first_berts_names_for_norms_are_read(tmp_path):
    model = save_tiny_encoder(tmp_path, auto=transformers.AutoModelForPreTraining)
    expected, path = embedding_of(loaded(model)), tmp_path / "model.safetensors"
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(renamed, path)

    assert torch.equal(embedding_of(loaded(model)), expected)


def test_fp8_weights_give_nearly_the_same_embedding(bert):
    exact, rounded = (embedding_of(loaded(bert, quantization=each)) for each in ("none", "fp8"))

    assert 0.99 < torch.cosine_similarity(exact, rounded, dim=0) < 0.99999


def test_a_request_with_no_language_gets_the_checkpoints_default(tmp_path):
    model = save_tiny_encoder(tmp_path, "xmod", default_language="de_DE")

    expected = reference_hidden_states(model, TOKENS).mean(0)
    torch.testing.assert_close(embedding_of(loaded(model)), expected, atol=5e-5, rtol=0)


def test_what_a_model_cannot_use_is_refused_by_name(bert, xmod, tiny_model):
    of_bert, of_xmod, of_llama = (Admission(loaded(each).card) for each in (bert, xmod, tiny_model))
    last_only = {"embedding": True, "additional_model_outputs": [{"name": "hidden_states"}]}
    cases = [
        (of_bert, {"output": {}, "max_tokens": 4}, "makes embeddings, and cannot generate"),
        (of_bert, {"max_tokens": 4}, "max_tokens: .* send null"),
        (of_bert, {"sampling": {"temperature": 0.5}}, "sampling: "),
        (of_bert, {"position_ids": [0] * len(TOKENS)}, "position_ids: "),
        (of_bert, {"output": {"embedding": True, "context_logits": True}}, "output.context_logits"),
        (of_bert, {"output": last_only}, "set gather_context"),
        (of_bert, {"input_token_ids": [0] * 83}, "83 tokens, but the model reads at most 82"),
        (of_bert, {"input_token_ids": [259]}, "outside the vocabulary"),
        (of_bert, {"input_token_ids": []}, "input_token_ids: it is empty"),
        (of_bert, {"language_adapter_uid": 0}, "no language adapters"),
        (of_xmod, {}, r"no default language; send 0 \(en_XX\) to 2 \(sw_KE\)"),
        (of_xmod, {"language_adapter_uid": 3}, "there is no adapter 3"),
        (of_llama, {}, "output.embedding: this model generates text"),
        (of_llama, {"output": {}, "language_adapter_uid": 0}, "no language adapters"),
    ]
    for admission, fields, cause in cases:
        with pytest.raises(InvalidRequestError, match=cause):
            admission.admit(embedding_request(TOKENS, **fields))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"speculation": "ngram"}, "speculation is ngram, which cannot go with this encoder"),
        ({"sink_tokens": 4}, "sink_tokens is 4"),
        ({"max_seq_len": 83}, "only 82 positions"),
    ],
)
def test_settings_that_an_encoder_cannot_use_are_refused(bert, settings, cause):
    with pytest.raises(HeadraceError, match=cause):
        loaded(bert, **settings)


def test_modules_that_would_give_another_embedding_are_refused(tmp_path):
    model, mean = save_tiny_encoder(tmp_path), {"pooling_mode": "mean"}
    dense = {"in_features": 32, "out_features": 4}
    cases = [
        ({"Pooling": mean, "LayerNorm": {}}, "lists Transformer, Pooling, LayerNorm"),
        ({"Pooling": {"pooling_mode": "median"}}, "pooling_mode.0: input should be 'cls'"),
        ({"Pooling": {}}, "pooling_mode: .* at least 1"),
        ({"Pooling": mean, "Dense": dense | {"in_features": 9}}, "takes 9 values, but is given 32"),
        ({"Pooling": mean, "Dense": dense | {"activation_function": "os.x"}}, "activation_func"),
        ({"Pooling": mean, "Dense": dense}, "Cannot read the safetensors weights in .*Dense"),
    ]
    for configs, cause in cases:
        save_modules(tmp_path, **configs)
        with pytest.raises(HeadraceError, match=cause):
            loaded(model)
