"""Batches that mix adapters give the tokens that `peft` does."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch

from headrace_kernels import plain
from headrace_protocol.replica.adapters import ADAPTERS
from headrace_protocol.request import Request
from headrace_worker.step.graphs import Graphs
from tests.support.adapted_engine import finished_with_adapters
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.checkpoints import FAMILIES, save_tiny_model
from tests.support.experts import save_mixture
from tests.support.peft_adapters import (
    STYLES,
    assert_as_peft,
    assert_greedy,
    mixed_requests,
    save_adapter,
    save_each_style,
)
from tests.support.speculation import drafts_of, loaded, scripted, tokens_of


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_chunked_prompts_and_too_few_slots(tmp_path, family):
    model = save_tiny_model(tmp_path / "model", family)
    adapters = save_each_style(tmp_path / "adapters", model)
    worker = loaded(model, lora_dir=adapters, lora_device_slots=2, max_num_tokens=24, **DEVICE)
    requests = mixed_requests(4, 40, 8)

    sequences = finished_with_adapters(worker, requests)

    assert_as_peft(model, adapters, requests, sequences)
    with pytest.raises(AssertionError):  # so the adapter matters
        assert_greedy(model, None, requests[0].input_token_ids, sequences[0].tokens[40:])


def test_the_attention_of_a_mixture_of_experts(tmp_path):
    model, requests = save_mixture(tmp_path / "model"), mixed_requests(4, 10, 6)[::3]
    attention = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    folder = save_adapter(tmp_path / "whole", model, **STYLES["whole"] | attention)
    worker = loaded(model, lora=f"whole={folder}", **DEVICE)

    assert_as_peft(model, tmp_path, requests, finished_with_adapters(worker, requests))


def test_after_a_pause(tiny_model, adapters):
    worker, seen = loaded(tiny_model, lora_dir=adapters, kv_cache_tokens=96), Counter()
    requests = mixed_requests(4, 14, 48)  # no two can end side by side

    sequences = finished_with_adapters(worker, requests, seen, scheduler_policy="max_utilization")

    assert seen["pauses"]
    assert_as_peft(tiny_model, adapters, requests, sequences)


def test_with_trees_of_drafts(tiny_model, adapters):
    requests = mixed_requests(4, 10, 10)
    texts = tokens_of(finished_with_adapters(loaded(tiny_model, lora_dir=adapters), requests))

    sequences = finished_with_adapters(scripted(tiny_model, texts, lora_dir=adapters), requests)

    assert drafts_of(sequences)["accepted"] > 10
    assert_as_peft(tiny_model, adapters, requests, sequences)


def test_fp8_weights_add_the_same_to_a_product(tiny_model, adapters):
    """Only the model's own weights are rounded, so an adapter's part stays exact."""
    added = []
    for quantization in ("none", "fp8"):
        worker = loaded(tiny_model, lora_dir=adapters, quantization=quantization)
        finished_with_adapters(worker, mixed_requests(1, 4, 2))
        kernels, down = worker.model.kernels, worker.model.layers[0].down
        x = torch.linspace(-1, 1, 320).view(2, 160)
        kernels.use(torch.zeros(2, dtype=torch.int32))
        added.append(kernels.branch(x, down) - plain.branch(x, down))

    assert down.scales is not None and added[0].abs().max() > 0.1
    torch.testing.assert_close(*added)


def test_a_step_with_no_adapter_runs_none_of_their_kernels(tiny_model, adapters):
    worker = loaded(tiny_model, lora_dir=adapters)
    finished_with_adapters(worker, mixed_requests(2, 4, 2))
    requests = [Request(input_token_ids=[5, 6, 7], max_tokens=3, ignore_eos=True)]

    with patch.object(plain, "shrink", side_effect=AssertionError):
        assert_as_peft(tiny_model, adapters, requests, finished_with_adapters(worker, requests))


@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
def test_padded_graphs_on_a_mock_gpu(tmp_path):
    mock_gpu = pytest.importorskip("tests.support.mock_gpu").mock_gpu
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    adapters = save_each_style(tmp_path / "adapters", model)
    sizes = {"max_batch_size": 2, "max_num_tokens": 8, "lora_device_slots": 2}
    requests = [
        Request(input_token_ids=[5, 6, 7], max_tokens=tokens, ignore_eos=True, lora=name)
        for name, tokens in [("patterned", 2), ("sparse", 2), (None, 3)]
    ]

    with (
        mock_gpu(model, lora_dir=adapters, **sizes) as worker,
        patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay) as replay,
    ):
        sequences = finished_with_adapters(worker, requests)

    assert {call.args[1].variant for call in replay.call_args_list} == {"", ADAPTERS}
    assert_as_peft(model, adapters, requests, sequences)
